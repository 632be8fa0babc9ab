"""The real command, in a folder that holds a user's own graph.py."""

import json
import os
import pty
import re
import shlex
import signal
import socket
import subprocess
import sys
import urllib.request
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import httpx
import openai
import pytest
from click.testing import CliRunner

from sluiceway.cli.main import main
from sluiceway.demo import messages, story
from sluiceway.demo.loopback import on_loopback
from sluiceway.demo.stand_in import StandIn
from sluiceway.demo.stand_in_rules import answer, read
from tests.support.processes import python
from tests.support.upstream import Say, json_reply

COMMAND = [sys.executable, "-m", "sluiceway"]
PERSONAL = re.compile(
    r"\w@(example\.com|studio|elsewhere)|13800138000|202-555-01|Maria Keller|王芳|李娜".encode()
)
PAGES = {
    "": ["acme", "globex"],
    "runs": ["Where is order", "快递"],
    "users": ["customer-1"],
    "scores": ["答非所问"],
    "approvals": ["pay_back", "send_invoice", "请把发票发给我"],
    "waste": ["order_lookup", "after_sales"],
    "routing": ["handover"],
    "denials": ["budget.run", "allow.models"],
    "graph?name=support": ["order_lookup", "/console/graph/edit"],
}


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


def query(folder, *arguments):
    finished = command(*arguments, "--config", folder / "sluiceway.yaml", "--json")
    assert finished.exit_code == 0, finished.output
    return json.loads(finished.stdout)


def paste(printed, containing):
    """Send the printed curl line's request."""
    line = next(each for each in printed.splitlines() if "curl" in each and containing in each)
    _, url, _, header, _, body = shlex.split(line)
    with urllib.request.urlopen(
        urllib.request.Request(url, body.encode(), dict([header.split(": ")]))
    ) as reply:
        return json.load(reply)


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """One demo: what it printed and had recorded by then, and what it answered until Ctrl-C."""
    home = tmp_path_factory.mktemp("home")
    (home / "graph.py").write_text("raise SystemExit('the wrong graph')")
    seen = SimpleNamespace(folder=home / "my 演示", printed="")
    arguments = [*COMMAND, "demo", "--dir", seen.folder.name, "--port", "0"]
    with subprocess.Popen(arguments, cwd=home, stdout=-1, stderr=subprocess.STDOUT, text=True) as process:
        try:
            while "Serving until" not in seen.printed:
                seen.printed += (line := process.stdout.readline())
                assert line, seen.printed
            seen.costs = query(seen.folder, "costs")
            seen.waiting = query(seen.folder, "runs", "--status", "waiting")
            seen.second = command("demo", "--once", "--dir", seen.folder)
            browser = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
            url = re.search(r"http://[\d.:]+", seen.printed)[0]
            seen.first_run = browser.open(re.search(r"http\S+/console\S+", seen.printed)[0]).read().decode()
            seen.pages = {page: browser.open(f"{url}/console/{page}").read().decode() for page in PAGES}
            seen.answer = paste(seen.printed, "chat/completions")
            key = json.loads((seen.folder / "keys.json").read_text())["globex"]
            with openai.OpenAI(base_url=f"{url}/v1", api_key=key) as client:
                events = client.responses.create(
                    model="graph/support", input="太差了！A1002到哪了？", stream=True
                )
                seen.streamed = "".join(each.delta for each in events if each.type.endswith("text.delta"))
        finally:
            process.send_signal(signal.SIGINT)
        seen.farewell, seen.code = process.stdout.read(), process.wait()
    return seen


def part(session, number):
    """What it printed under a heading, on one line."""
    return " ".join(re.search(rf"^{number}\. .*?\n\n", session.printed, re.DOTALL | re.MULTILINE)[0].split())


def of_run(session, order, columns, view):
    """Rows of the run that asked about this order."""
    run = f"SELECT run_id FROM snapshots WHERE step_id = 'input' AND contains(body, '{order}')"
    rows = query(session.folder, "sql", f"SELECT {columns} FROM {view.replace('RUN', f'run_id = ({run})')}")
    return [tuple(row.values()) for row in rows]


def test_a_request_crosses_agents_and_an_mcp_tool_as_one_run(session):
    calls = of_run(session, "A1007", "DISTINCT agent, kind", "calls WHERE RUN ORDER BY ALL")

    assert calls == [
        *(("after_sales", "llm"), ("after_sales", "mcp")),
        *(("order_lookup", "a2a"), ("order_lookup", "llm"), ("order_lookup", "mcp")),
        ("supervisor", "llm"),
    ]
    path = "`supervisor` → `order_lookup` (remote agent) → `track_parcel` (MCP tool) → `after_sales`"
    assert path in part(session, 1)
    assert "Only the model's answers are scripted" in session.printed


def test_the_name_is_masked_for_the_model_and_on_the_disk(session):
    files = [each for each in session.folder.rglob("*") if each.is_file()]

    assert re.search(r"model was sent: .I'm \[PERSON_p.*records hold: .I'm \[PERSON_s", part(session, 2))
    assert any(each.suffix == ".duckdb" for each in files)
    assert [each for each in files if PERSONAL.search(each.read_bytes())] == []
    assert not PERSONAL.search(session.printed.replace(story.REQUEST, "").encode())


def test_a_send_is_held_after_an_untrusted_read(session):
    read, held = re.findall(r"\[EMAIL_\w+", part(session, 3))

    assert read == held
    assert "calls `send_invoice`, and the gateway holds" in part(session, 3)
    assert "has read the untrusted `track_parcel`" in part(session, 3)
    assert of_run(session, "A1008", "model", "calls WHERE RUN AND kind = 'mcp'") == [("track_parcel",)]


def test_the_send_goes_once_and_only_after_its_approval(session):
    [(approved, key)] = of_run(
        session, "A1007", "happened_at, key", "audit WHERE RUN AND action = 'approved'"
    )
    [(sent,)] = of_run(session, "A1007", "started_at", "calls WHERE RUN AND model = 'send_invoice'")

    assert (approved < sent, key) == (True, "ops")
    assert re.search("Nobody is at the keyboard.*approved by `ops`.*sends 1 invoice", part(session, 4))


def test_the_link_opens_the_first_run_which_shows_the_send_after_its_approval(session):
    text = " ".join(re.sub("<[^>]+>", "", session.first_run).split())

    assert "The rule tools.send_invoice.targets held it. It was approved by ops." in text
    assert text.index("send_invoice was held") < text.index("after_sales called send_invoice")


def test_a_graphs_mcp_call_lies_within_its_step_so_that_it_shows_as_one(session):
    [(parent,)] = of_run(session, "A1007", "parent_span_id", "calls WHERE RUN AND model = 'send_invoice'")

    assert of_run(session, "A1007", "span_id", "steps WHERE RUN AND kind = 'tool'") == [(parent,)]


def test_a_cap_stops_a_loop(session):
    [(times, cost)] = of_run(
        session, "A1009", "count(*) FILTER (kind = 'mcp'), sum(cost_usd)", "calls WHERE RUN"
    )

    assert (times > 5, 0.07 < cost <= 0.1) == (True, True)
    assert of_run(session, "A1009", "DISTINCT kind", "waste WHERE RUN") == [("loop",)]
    assert re.search(rf"{times} times.*`budget.run` refuses.*\${cost:.3g}0* of its \$0.1", part(session, 5))


def test_the_bill_adds_up(session):
    said, total = part(session, 6), sum(Decimal(str(row["cost_usd"])) for row in session.costs)
    sums = [[Decimal(each) for each in re.findall(r"\$([\d.]+)", half)] for half in said.split("By agent")]
    tokens = sum(row["input_tokens"] + row["output_tokens"] for row in session.costs)

    assert [(len(parts), sum(parts), whole) for *parts, whole in sums] == [
        (2, total, total),
        (5, total, total),
    ]
    assert f"ledger has {tokens:,} tokens. The model's own meter has {tokens:,}." in said


def test_an_eval_finds_the_misroute(session):
    score = query(session.folder, "eval", "routes", "--version", "model")

    assert (score["exact"]["right"], score["scored"], score["failed"]) == (19, 20, 0)
    assert re.search("19 of 20.*cracked lid.. went to `order_lookup`.*to `after_sales`", part(session, 7))
    assert not {row.input for row in messages.customers()} & {row.input for row in messages.training()}


def test_each_page_of_the_console_has_something_to_see(session):
    missing = [
        (page, each) for page, words in PAGES.items() for each in words if each not in session.pages[page]
    ]

    assert (missing, len(session.waiting)) == ([], 2)


def test_it_serves_what_it_invites_to_and_stops_cleanly(session):
    program, *arguments = shlex.split(re.search(r".* costs .*", session.printed)[0])

    assert session.answer["choices"][0]["message"]["content"] == "Order A1002 should arrive in 2 days."
    assert re.fullmatch("非常抱歉.*2 天后送达。", session.streamed)
    assert (Path(program).exists(), arguments[-1]) == (True, "my 演示/sluiceway.yaml")
    assert (session.code, session.farewell, "WARNING" in session.printed) == (0, "", False)
    assert (session.second.exit_code, "Another demo is running" in session.second.output) == (2, True)


def test_the_stand_in_goes_by_descriptions_so_that_an_edit_fixes_the_misroute():
    def chosen(description):
        members = {"order_lookup": "Where an order is", "after_sales": description}
        schema = {"properties": {"task": {"type": "string"}}}
        tools = [
            {"function": {"name": n, "description": d, "parameters": schema}} for n, d in members.items()
        ]
        said = {"role": "user", "content": "Order A1001 arrived with a cracked lid."}
        return answer(read({"messages": [said], "tools": tools})).name

    assert (chosen("Refunds"), chosen("Refunds, cracked")) == ("order_lookup", "after_sales")


@pytest.mark.slow  # a demo for each answer
@pytest.mark.parametrize(
    ("typed", "told"),
    [
        ("y", "keyboard.*approved by `ops`.*1 invoice"),
        ("n", "keyboard.*rejected by `ops`.*0 invoices"),
        ("", "in the console.*approved by `ops`.*1 invoice"),
        (None, "Nobody is at the keyboard.*approved by `ops`.*1 invoice"),
    ],
)
def test_a_person_at_a_terminal_decides(tmp_path, typed, told):
    terminal, its_end = pty.openpty()
    take_terminal = (
        "import os; os.login_tty(0); from sluiceway.demo import keyboard;"
        f"keyboard.PATIENCE_SECONDS = {0 if typed is None else 120};"
        "from sluiceway.cli.main import main; main()"
    )
    arguments = [sys.executable, "-c", take_terminal, "demo", "--port", "0", "--dir", tmp_path]

    printed = bytearray()

    def read_until(words):
        while words.encode() not in printed:
            printed.extend(os.read(terminal, 4096))
        return " ".join(re.sub(r"\x1b\[[\d;]*m", "", printed.decode(errors="replace")).split())

    with subprocess.Popen(arguments, stdin=its_end, stdout=its_end, stderr=its_end) as process:
        os.close(its_end)
        try:
            question = read_until("seconds.")
            if typed is not None:
                os.write(terminal, f"{typed}\n".encode())
            if typed == "":
                key = json.loads((tmp_path / "keys.json").read_text())["acme-ops"]
                url = re.search(r"http://[\d.:]+", question)[0]
                with httpx.Client(
                    base_url=url, headers={"authorization": f"Bearer {key}"}, timeout=60
                ) as http:
                    [waiting] = http.get("/v1/approvals").json()["data"]
                    http.post(f"/v1/approvals/{waiting['id']}", json={"approve": True}).raise_for_status()
            assert "accounts@studio.example?" in question
            assert re.search(told, read_until("5. A cap"))
        finally:
            process.send_signal(signal.SIGINT)
            process.wait()
            os.close(terminal)
    assert process.returncode == 1  # stopped before the story's end


def test_the_manuals_commands_work_on_what_it_leaves(session, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs" / "start/demo.md").read_text()
    lines = re.search(r"export SLUICEWAY_CONFIG=.*?\n(.*?)```", manual, re.DOTALL)[1].splitlines()
    monkeypatch.setenv("SLUICEWAY_CONFIG", str(session.folder / "sluiceway.yaml"))

    finished = [command(*shlex.split(line)[1:]) for line in lines]

    assert [each.exit_code for each in finished] == [0] * 5
    assert "Compared version model with version router on 20 inputs" in finished[3].stdout


async def run_demo(*arguments, **environment):
    process = await python(
        *COMMAND[1:],
        "demo",
        "--once",
        *map(str, arguments),
        stdout=-1,
        stderr=-1,
        env=os.environ | environment,
    )
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


@pytest.mark.slow  # a second whole demo
async def test_again_in_the_same_folder_with_a_real_model_whose_price_is_unknown(session, upstream):
    upstream.answer = lambda received: Say("Hello.", tokens=(10, 1))
    notes = session.folder / "policies" / "notes.txt"
    notes.write_text("Mine.")

    code, printed, _ = await run_demo(
        "--dir", session.folder, "--upstream", upstream.url, "--model", "my-own", OPENAI_API_KEY="sk-mine"
    )

    sent = {(each.body["model"], each.headers["authorization"]) for each in upstream.requests}
    assert (code, sent, notes.read_text()) == (0, {("my-own", "Bearer sk-mine")}, "Mine.")
    for words in "Nothing was held", "before it reaches a cap", "price is not known", "0 of 20":
        assert words in printed
    assert "stand-in" not in printed
    assert "sk-mine" not in (session.folder / "sluiceway.yaml").read_text()


@pytest.mark.slow  # a second whole demo
async def test_with_no_price_the_limit_on_calls_stops_the_loop():
    model = StandIn()
    async with on_loopback(lambda _: model.app) as origin:
        code, printed, _ = await run_demo("--upstream", f"{origin}/v1", "--model", "my-own")

    assert (code, "`limits.run_calls` refuses" in printed, "sends 1 invoice" in printed) == (0, True, True)
    assert f"ledger has {model.tokens:,} tokens" in printed


@pytest.mark.slow  # it starts a demo
def test_a_reader_that_leaves_ends_it_quietly():
    with subprocess.Popen([*COMMAND, "demo", "--port", "0"], stdout=-1, stderr=-1) as process:
        next(line for line in process.stdout if b"scripted" in line)
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 1)


async def test_a_model_that_refuses_is_one_clear_line(upstream):
    upstream.script(json_reply({"error": {"message": "No such model."}}, 404))

    code, _, said = await run_demo("--upstream", upstream.url, "--model", "gpt-4o-mini")

    assert (code, len(upstream.requests), said.count("\n")) == (2, 1, 1)
    assert "failed with 404: No such model." in said


def test_bad_options_are_named_and_nothing_is_written(tmp_path):
    (tmp_path / "sluiceway.yaml").write_text("mine")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {
            "go together": ["--model", "m"],
            "must be a URL": ["--upstream", "localhost:1", "--model", "m"],
            "already in use": ["--port", taken.getsockname()[1], "--dir", tmp_path / "new"],
            "not the demo's own": ["--dir", tmp_path],
            "Cannot write": ["--dir", tmp_path / "sluiceway.yaml"],
        }
        for cause, arguments in cases.items():
            finished = command("demo", "--once", *arguments)
            assert (finished.exit_code, cause in finished.output) == (2, True), finished.output

    assert {each.name: each.read_text() for each in tmp_path.iterdir()} == {"sluiceway.yaml": "mine"}
