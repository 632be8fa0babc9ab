import asyncio
import json
from decimal import Decimal

import pytest

from sluiceway.evals.batch import Plan, run_batch
from sluiceway.evals.routes import score_routes
from sluiceway.evals.selection import Selection
from sluiceway.store.errors import SluicewayError
from tests.evals.desk import CALL_COST, ROWS, ask, by_keyword, supervisor, write_rows
from tests.support.environment import files_holding, shared_path
from tests.support.upstream import Say, json_reply

INPUTS = [row["input"] for row in ROWS]


@pytest.fixture(autouse=True)
def support(site, upstream):
    site.configure(graphs={"support": supervisor()})
    upstream.answer = by_keyword


async def batch(site, inputs=INPUTS, **plan):
    gateway = site.gateway or (await site.start()).gateway
    [version] = gateway.runtime.versions("support")
    plan = Plan(**{"name": "trial", "tenant": "acme", "graph": "support", "version": version} | plan)
    return await run_batch(gateway.store, gateway.authority, gateway.runtime, plan, inputs, lambda *_: None)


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
    labels = write_rows(site, [row | {"expected": row["expected"][:1]} for row in rows])

    report = (await site.cli("eval", "routes", "--labels", labels, "--json")).json

    assert (len(domains), report["scored"], report["labels"]["unmatched"]) == (10, 1000, 0)
    assert report["accuracy"] == sum(guess(row["input"]) == row["expected"][0] for row in rows) / 1000
    assert report["confusion"]["names"] == domains
    assert report["spend"]["cost_usd"] == pytest.approx(2000 * CALL_COST)


async def test_a_planted_regression_fails_the_gate_and_the_comparison(site):
    site.configure(
        graphs={"support": {"versions": {"v1": supervisor(), "v2": supervisor(instruction="careless")}}}
    )
    labels = write_rows(site)
    run = ("eval", "run", labels, "--tenant", "acme", "--min-accuracy", "95%", "--json")

    good = await site.cli(*run, "--version", "v1", "--name", "old")
    bad = await site.cli(*run, "--version", "v2", "--name", "new")
    gate = await site.cli("eval", "routes", "--labels", labels, "--version", "v2", "--min-accuracy", "0.95")
    compared = await site.cli("eval", "compare", "old", "v2", "--labels", labels, "--fail-if-worse")

    assert (good.json["scored"], good.json["accuracy"], good.json["batch"]["ran"]) == (24, 1, 24)
    assert (bad.code, json.loads(bad.out)["accuracy"]) == (1, 16 / 24)
    assert (gate.code, gate.err) == (
        1,
        "Error: Accuracy is 66.67% (16 of 24), below the minimum of 95.00%.\n",
    )
    assert "refunds went to billing: 8 runs" in gate.out
    assert compared.code == 1
    assert "Worse: -33.3 points" in compared.out
    assert "0 fixed, 8 broken; p = 0.0078" in compared.out
    assert "refunds question 7" in compared.out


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
    assert not files_holding(site.data, "d@example.com")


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

    done = await site.cli("eval", *arguments)

    assert (done.code, message in done.err) == (code, True), done.err


async def test_the_cost_cap_holds_and_a_resume_runs_only_the_rest(site, upstream):
    first = await batch(site, max_cost=Decimal("0.0045"))
    calls = len(upstream.requests)
    second = await batch(site, resume=True)

    assert (first.ran, first.left, first.cost_usd, calls) == (10, 14, Decimal("0.0042"), 30)
    assert "cost cap of $0.0045" in first.stopped
    assert (second.earlier, second.ran, second.stopped, len(upstream.requests)) == (10, 14, None, 72)
    with pytest.raises(SluicewayError, match="already a batch `trial`"):
        await batch(site)
    with pytest.raises(SluicewayError, match="without --router-only"):
        await batch(site, resume=True, router_only=True)


async def test_a_cost_cap_stops_at_a_model_with_no_price(site):
    site.configure(models={"fast": {"upstream": "main", "model": "unheard-of"}})

    result = await batch(site, max_cost=Decimal(5))

    assert (result.ran, "No price is known for `unheard-of`" in result.stopped) == (1, True)


async def test_router_only_calls_no_member_and_concurrency_is_bounded(site, upstream):
    at_once = []

    async def slowly(received):
        at_once.append(upstream.open_requests)
        await asyncio.sleep(0.05)
        return by_keyword(received)

    upstream.answer = slowly

    result = await batch(site, [*INPUTS, INPUTS[0]], router_only=True, concurrency=4)

    assert (result.ran, len(upstream.requests), max(at_once)) == (24, 24, 4)


async def test_an_outage_stops_the_batch_and_only_the_last_try_is_scored(site, upstream):
    upstream.answer = json_reply({"error": {"message": "Down."}}, 500)
    broken = await batch(site, concurrency=1)
    upstream.answer = by_keyword
    mended = await batch(site, resume=True)

    assert (broken.ran, broken.failed, mended.ran, mended.failed) == (10, 10, 24, 0)
    report = await score_routes(site.gateway.store, selection=Selection(batch="trial"))
    assert report.runs == 24


async def test_a_batch_obeys_the_budget_and_leaves_nothing_to_approve(site):
    site.configure(graphs={"support": supervisor(approval=True)})
    site.policy("globex", budget={"day": 0.0000001})

    paused = await batch(site, INPUTS[:3])
    refused = await batch(site, tenant="globex", concurrency=1)

    assert (paused.paused, await site.gateway.runtime.inbox(None)) == (3, [])
    assert sorted(row["route"] for row in await site.sql("SELECT route FROM runs WHERE tenant = 'acme'")) == [
        row["expected"] for row in ROWS[:3]
    ]
    assert (refused.ran, "budget" in refused.stopped) == (1, True)
