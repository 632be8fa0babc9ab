import asyncio
import json

import pytest

from sluiceway.evals.scoring.routes import score_routes
from tests.evals.desk import CALL_COST, ask, by_keyword, command, supervisor, write_rows
from tests.evals.recording import labels
from tests.support.environment import shared_path
from tests.support.stored_text import places_showing
from tests.support.upstream import Say, json_reply


@pytest.fixture(autouse=True)
def support(site, upstream):
    site.configure(graphs={"support": supervisor()})
    upstream.answer = by_keyword


@pytest.mark.slow
async def test_a_thousand_clinc_rows_go_through_a_ten_member_supervisor(site, upstream):
    lines = shared_path("data", "routing", "clinc150_val.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines[:3000:3]]
    domains = sorted({row["expected"][0] for row in rows})
    site.configure(graphs={"support": supervisor(domains, final=True)})

    def guess(text):
        return domains[len(text) % len(domains)]

    def answer(received):
        text = received.body["messages"][-1]["content"]
        return Say(tools=[(guess(text), {"task": text})]) if "tools" in received.body else Say("Done.")

    upstream.answer = answer
    await site.start()
    for start in range(0, len(rows), 50):
        await asyncio.gather(*(ask(site, row["input"]) for row in rows[start : start + 50]))
    file = write_rows(site, [row | {"expected": row["expected"][:1]} for row in rows])

    report = (await command(site, "eval", "routes", "--labels", file, "--json")).json

    assert (len(domains), report["scored"], report["labels"]["unmatched"]) == (10, 1000, 0)
    assert report["accuracy"] == sum(guess(row["input"]) == row["expected"][0] for row in rows) / 1000
    assert report["confusion"]["names"] == domains
    assert report["spend"]["cost_usd"] == pytest.approx(2000 * CALL_COST)


async def test_a_planted_regression_fails_the_gate_and_the_comparison(site):
    site.configure(
        graphs={"support": {"versions": {"v1": supervisor(), "v2": supervisor(instruction="careless")}}}
    )
    file = write_rows(site)
    run = ("eval", "run", file, "--tenant", "acme", "--min-accuracy", "95%", "--json")

    good = await command(site, *run, "--version", "v1", "--batch", "old")
    bad = await command(site, *run, "--version", "v2", "--batch", "new")
    gate = await command(
        site, "eval", "routes", "--labels", file, "--version", "v2", "--min-accuracy", "0.95"
    )
    compared = await command(site, "eval", "compare", "old", "v2", "--labels", file, "--fail-if-worse")
    unlabelled = await command(site, "eval", "compare", "old", "new")

    assert (good.json["scored"], good.json["accuracy"], good.json["batch"]["ran"]) == (24, 1, 24)
    assert (bad.code, json.loads(bad.out)["accuracy"]) == (1, 16 / 24)
    assert (gate.code, gate.err) == (
        1,
        "Error: Accuracy is 66.67% (16 of 24), below the minimum of 95.00%.\n",
    )
    assert "Expected refunds, got billing: 8 runs" in gate.out
    assert (unlabelled.code, "with --labels" in unlabelled.err) == (1, True)
    assert compared.code == 1
    assert "Worse: -33.3 points" in compared.out
    assert "0 fixed, 8 broken; p = 0.0078" in compared.out
    assert "refunds question 7" in compared.out


@pytest.mark.parametrize(
    ("threads", "broken", "cause"),
    [(5, 1, "too small to tell"), (6, 1, None), (10, 3, None), (6, 2, "by 11.1 points"), (6, 5, "by 27.8")],
)
async def test_a_fall_that_is_not_significant_fails_if_it_is_large_or_the_set_is_small(
    site, threads, broken, cause
):
    site.configure(
        graphs={"support": {"versions": {"v1": supervisor(), "v2": supervisor(instruction="careless")}}}
    )
    topics = ["refunds"] * broken + ["shipping"] * (threads * 3 - broken)
    rows = [
        {"input": f"{topic} question {n}", "expected": [topic], "thread": f"c{n % threads}", "reply": "Done."}
        for n, topic in enumerate(topics)
    ]
    file = write_rows(site, rows)
    for version in "v1", "v2":
        await command(site, "eval", "run", file, "--tenant", "acme", "--version", version, "--router-only")
    options = "--labels", file, "--fail-if-worse"

    fell = await command(site, "eval", "compare", "v1", "v2", *options)
    rose = await command(site, "eval", "compare", "v2", "v1", *options)

    assert (fell.code, cause in fell.err) == (1, True) if cause else fell.code == 0
    assert f"0 fixed, {broken} broken" in fell.out
    assert "does not show that it is as good" in fell.out
    assert (rose.code, "does not show" in rose.out) == (0, False)


@pytest.mark.parametrize("depth", [(), ("--depth", "1")])
async def test_a_router_only_batch_says_when_its_labels_go_further_than_it_can(site, depth):
    file = write_rows(site, [{"input": "refunds question", "expected": ["refunds", "shipping"]}])

    ran = await command(site, "eval", "run", file, "--tenant", "acme", "--router-only", *depth)

    assert ("Add --depth 1" in ran.out) == (not depth)


async def test_a_refused_batch_name_says_which_letters_are_allowed(site):
    refused = await command(site, "eval", "run", write_rows(site), "--batch", "新版.2")

    assert (refused.code, "letters of any language" in refused.err) == (2, True)


async def test_runs_that_fail_say_why_and_are_never_right(site, upstream):
    upstream.answer = json_reply({"error": {"message": "Down."}}, 500)
    file = write_rows(site, [{"input": "a joke", "expected": []}])

    done = await command(site, "eval", "run", file, "--tenant", "acme")

    assert (done.code, done.err.splitlines()[-1]) == (1, "Error: Every run failed. The last: Down.")
    assert "Expected (none), got (failed): 1 run" in done.out
    assert "Agents, weakest first" not in done.out


async def test_an_unknown_cost_is_not_given_as_zero_nor_a_pause_as_a_fault(site):
    site.configure(
        models={"fast": {"upstream": "main", "model": "unheard-of"}},
        graphs={"support": supervisor(approval=True)},
    )
    file = write_rows(site, [{"input": "billing", "expected": ["refunds"]}])

    done = await command(site, "eval", "run", file, "--tenant", "acme")

    assert done.out.startswith("Ran 1 of 1 input.\nPaused for a person, and cancelled there: 1.")
    assert "Calls with no known price, left out of the costs: 1." in done.out
    assert [each for each in ("$", "took -", "run, -", "failed or") if each in done.out] == []


async def test_while_the_server_runs_a_masked_record_matches_and_is_shown_masked(site):
    text = "billing 发票 to d@example.com <script>alert(1)</script>"
    await site.start()
    await ask(site, text)
    await site.chat(run="tagged", route="shipping")
    await site.gateway.redactor.flush()
    (site.folder / "labels.csv").write_text(
        f"\ufeffSample\n\nRun;Input;Expected\n;{text};Refunds\n;;\ntagged;;SHIPPING\n"
    )

    done = await site.cli("eval", "routes", "--labels", "labels.csv", "--json", "--html", "report.html")

    assert (done.json["scored"], done.json["accuracy"]) == (2, 0.5)
    page = (site.folder / "report.html").read_text()
    assert "billing 发票 to" in page
    assert "<script" not in page
    assert "d@example.com" not in page + done.out
    assert not places_showing(site.data, "d@example.com")


async def test_a_run_inferred_from_the_wire_is_scored_by_its_input(site, upstream):
    tools = [
        {"type": "function", "function": {"name": f"transfer_to_{name}"}} for name in ("billing", "refunds")
    ]
    upstream.script(Say(tools=[("transfer_to_billing", {})]))
    await site.start()
    first = await site.chat("I want my money back", body={"tools": tools})
    handoff = first.json["choices"][0]["message"]
    result = {
        "role": "tool",
        "tool_call_id": handoff["tool_calls"][0]["id"],
        "content": '{"assistant": "billing"}',
    }
    await site.chat(body={"messages": [{"role": "user", "content": "I want my money back"}, handoff, result]})
    await site.gateway.redactor.flush()

    report = await score_routes(site.gateway.store, labels((["refunds"], {"input": "I want my money back"})))

    [pair] = report.confused
    assert (pair.expected, pair.chosen, pair.examples[0].input) == (
        "refunds",
        "billing",
        "I want my money back",
    )


async def test_a_hand_back_and_resent_history_show_with_no_labels(site, upstream):
    site.configure(graphs={"support": supervisor(hand_back=True)})
    upstream.script(
        Say(tools=[("billing", {"task": "parcel"})]),
        Say(tools=[("hand_back", {"reason": "Not mine."})]),
        Say(tools=[("shipping", {"task": "parcel"})]),
        Say("On its way."),
        Say("On its way."),
    )
    await site.start()
    await ask(site, "Where is my parcel?")

    health = {each.agent: each for each in (await score_routes(site.gateway.store)).health}

    assert {name: each.handbacks for name, each in health.items()} == {
        "billing": 1,
        "shipping": 0,
        "supervisor": 0,
    }
    assert health["supervisor"].history_share > health["shipping"].history_share == 0


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["routes", "--labels", "labels.jsonl", "--min-accuracy", "0"], 1, "Nothing was scored"),
        (["routes", "--labels", "absent.jsonl"], 2, "Cannot read absent.jsonl"),
        (["routes", "--min-accuracy", "95"], 2, "Write 0.95 or 95%"),
        (["run", "labels.jsonl"], 2, "Choose a tenant with --tenant: acme, globex."),
    ],
)
async def test_exit_codes(site, arguments, code, message):
    write_rows(site)

    done = await command(site, "eval", *arguments)

    assert (done.code, message in done.err) == (code, True), done.err
