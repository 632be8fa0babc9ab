"""`eval run --command`, with applications that know nothing of Sluiceway."""

import os
import shlex
import sys
from pathlib import Path

import pytest

from tests.evals.desk import CALL_COST, ROWS, by_last_keyword, command, conversation, write_rows
from tests.support.upstream import Say

EXAMPLES = Path(__file__).parents[3] / "examples"
START = f"{shlex.quote(sys.executable)} -S app.py"
# It wraps its input in a prompt, and calls each member as a tool.
APP = """
import json, os, sys, urllib.request

def chat(messages, **more):
    body = json.dumps({"model": "fast", "messages": messages, **more}).encode()
    headers = {"authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "content-type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return json.load(opener.open(request))["choices"][0]["message"]

schema = {"type": "object", "properties": {"task": {"type": "string"}}}
names = "billing", "refunds", "shipping"
tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in names]
asked = {"role": "user", "content": "A customer writes: " + sys.stdin.read()}
reply = chat([*json.load(open(os.environ["SLUICEWAY_HISTORY"])), asked], tools=tools)
for call in reply["tool_calls"]:
    role = {"role": "system", "content": "You are " + call["function"]["name"]}
    task = json.loads(call["function"]["arguments"])["task"]
    print(chat([role, {"role": "user", "content": task}])["content"])
"""


@pytest.fixture
def run(site, upstream):
    (site.folder / "policies" / "globex.yaml").unlink()
    (site.folder / "app.py").write_text(APP)
    upstream.answer = by_last_keyword

    async def run(*options, rows=ROWS[:2], app=START):
        return await command(site, "eval", "run", write_rows(site, rows), "--command", app, *options)

    return run


async def test_an_apps_batches_are_scored_and_compared_like_a_graphs(site, upstream, run):
    good = await run("--batch", "old", "--min-accuracy", "1")
    upstream.answer = lambda got: (
        Say(tools=[("billing", {"task": "x"})]) if "tools" in got.body else Say("Done.")
    )
    bad = await run("--batch", "new", "--min-accuracy", "1")
    result = (await command(site, "eval", "compare", "old", "new", "--labels", "labels.jsonl", "--json")).json

    assert (good.code, bad.code, result["scored"]) == (0, 1, 2)
    totals = (await command(site, "costs", "--by", "tenant", "--json")).json
    assert [(float(row["cost_usd"]) > 0, float(row["charge"])) for row in totals] == [(True, 0)]
    assert [(each["input"], each["before"], each["after"]) for each in result["flips"]] == [
        ("refunds question 0", ["refunds"], ["billing"])
    ]


async def test_an_app_gets_its_own_earlier_answers(upstream, run):
    done = await run("--json", rows=conversation("1", ("refunds?", "refunds"), ("是的", "refunds")))

    said = [each["content"] for each in upstream.requests[-2].body["messages"]]
    assert (done.json["accuracy"], said) == (1, ["refunds?", "Shall I?", "A customer writes: 是的"])


async def test_agents_that_one_reply_called_have_no_order(upstream, run):
    both = Say(tools=[("shipping", {"task": "Find it."}), ("billing", {"task": "Invoice it."})])
    upstream.answer = lambda got: both if "tools" in got.body else Say("Done.")

    done = await run("--json", rows=[{"input": "both", "expected": ["billing", "shipping"]}])

    assert done.json["accuracy"] == 1


@pytest.mark.parametrize(
    ("app", "said"),
    [
        ("echo KeyError >&2; exit 3", "The command exited with 3: KeyError"),
        ("no-such-program", "Stopped with 1 input left. The command exited with 127"),
        ("echo hello", "made no call through the gateway"),
    ],
)
async def test_an_app_that_does_not_work_never_passes(run, app, said):
    rows = [{"input": text, "expected": []} for text in ("hi", "hello")]

    done = await run("--min-accuracy", "0", "--concurrency", 1, app=app, rows=rows)

    assert (done.code, said in done.err) == (1, True)


async def test_an_app_that_swallows_errors_is_stopped_at_the_cap(site, upstream, run):
    loop = "for _ in range(30):\n    try: chat([asked])\n    except OSError: pass\n"
    (site.folder / "app.py").write_text(APP + loop)

    done = await run("--max-cost", "0.002")

    assert (done.code, "Stopped with 1 input left" in done.err, "--max-cost" in done.err) == (1, True, True)
    assert 0.001 < len(upstream.requests) * CALL_COST <= 0.002


async def test_a_command_that_hangs_is_ended_with_its_children(site, run):
    os.mkfifo(site.folder / "pipe")
    pipe = os.open(site.folder / "pipe", os.O_RDONLY | os.O_NONBLOCK)

    done = await run("--timeout", 0.3, app="sleep 60 > pipe & wait", rows=ROWS[:1])

    assert (done.code, "ran for over 0.3 s" in done.err) == (1, True)
    assert os.read(pipe, 1) == b""  # with a writer still alive, this would raise
    os.close(pipe)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "route"),
    [("openai_agents_triage/triage.py", ["shipping"]), ("langgraph_support/support.py", ["draft", "send"])],
)
async def test_the_example_apps_run_unchanged(site, upstream, run, example, route):
    site.configure(models={"*": {"upstream": "main"}})
    site.policy("acme", allow={"models": ["*"], "tools": ["*"]}, state={"read": ["*"], "write": ["*"]})
    upstream.answer = lambda got: (
        Say(tools=[("transfer_to_shipping", {})]) if got.body.get("tools") else Say("It ships today.")
    )
    app = f'{shlex.join([sys.executable, str(EXAMPLES / example)])} "$(cat)"'

    done = await run("--json", app=app, rows=[{"input": "Where's my $PARCEL?", "expected": route}])

    assert (done.json["runs"], done.json["accuracy"], done.json["failures"]["runs"]) == (1, 1, 0)
    assert "Where's my $PARCEL?" in str(upstream.requests[0].body)
    assert await site.sql("SELECT count(*) AS runs FROM runs") == [{"runs": 1}]


async def test_a_batch_may_have_a_chinese_name_and_the_app_may_send_its_thread_in_a_header(site, run):
    sends = 'headers = {"x-session-id": os.environ["SLUICEWAY_THREAD"], '
    (site.folder / "app.py").write_text(APP.replace("headers = {", sends))
    for name in "改版前", "改版后（双11）":
        assert (await run("--batch", name, "--json")).json["accuracy"] == 1
    resumed = await run("--batch", "改版前", "--resume", "--json")
    compared = await command(
        site, "eval", "compare", "改版前", "改版后（双11）", "--labels", "labels.jsonl", "--json"
    )

    assert (resumed.json["batch"]["earlier"], compared.json["scored"]) == (2, 2)
    assert (await run("--batch", "改版前.2")).code == 2
