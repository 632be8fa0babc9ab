import asyncio
from decimal import Decimal

import pytest

from sluiceway.evals.changes.batch import Line, Plan, run_batch
from sluiceway.evals.changes.subjects import GraphSubject
from sluiceway.evals.pacing import Pacer
from sluiceway.evals.scoring.routes import score_routes
from sluiceway.evals.selection import Selection
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import SluicewayError
from sluiceway.store.store import open_store
from tests.evals.desk import CALL_COST, ROWS, by_keyword, command, supervisor, write_rows
from tests.evals.recording import call, record
from tests.support.environment import shared_path
from tests.support.upstream import Say, json_reply

INPUTS = [row["input"] for row in ROWS]
TOPIC_FLOW = """
from sluiceway import Graph, Router, State, node


class Ticket(State):
    input: dict[str, str]
    output: str


@node(writes="output")
def answer() -> str:
    return "Done."


def rule(input: dict[str, str]) -> str:
    return input["topic"]


graph = Graph(Ticket, Router({"billing": answer, "refunds": answer}, rule=rule))
"""


@pytest.fixture(autouse=True)
def support(site, upstream):
    site.configure(graphs={"support": supervisor()})
    upstream.answer = by_keyword


async def batch(site, inputs=INPUTS, **plan):
    gateway = site.gateway or (await site.start()).gateway
    [version] = gateway.runtime.versions("support")
    plan = Plan(**{"name": "trial", "tenant": "acme", "graph": "support", "version": version} | plan)
    subject = GraphSubject(gateway.runtime, "support", version, plan.router_only)
    lines = [[Line(each)] for each in inputs]
    return (await run_batch(gateway.store, gateway.authority, subject, plan, lines, lambda *_: None))[0]


async def test_the_cost_cap_holds_and_a_resume_runs_only_the_rest(site, upstream):
    shared_path("tiktoken")  # without it, holds are larger, and the cap cuts the last run short
    first = await batch(site, max_cost=Decimal("0.00461"))
    calls = len(upstream.requests)
    second = await batch(site, resume=True)

    assert (first.ran, first.left, first.cost_usd, calls) == (10, 14, Decimal("0.0042"), 30)
    assert "cost cap of $0.00461" in first.stopped
    assert (second.earlier, second.ran, second.stopped, len(upstream.requests)) == (10, 14, None, 72)
    with pytest.raises(SluicewayError, match="already a batch `trial`"):
        await batch(site)
    with pytest.raises(SluicewayError, match="without --router-only"):
        await batch(site, resume=True, router_only=True)


async def test_the_cost_cap_counts_what_a_remote_agent_spends_through_the_server(store, database_url):
    pacer = Pacer(store.db, 4, Decimal("0.035"))
    for n in range(9):
        pacer.paying(Caller(tenant="acme", key=None, run_id=""), f"ours{n}")
    await record(store, call("ours8"))

    async with open_store(store.folder, database_url) as server:
        ran = await pacer.each(
            range(9), lambda n: record(server, call(f"ours{n}"), call("theirs")), lambda *_: None
        )

    assert (ran, pacer.spent) == (3, Decimal("0.03"))


async def test_a_cost_cap_stops_at_a_model_with_no_price(site, upstream):
    site.configure(models={"fast": {"upstream": "main", "model": "unheard-of"}})

    result = await batch(site, max_cost=Decimal(5))

    assert (result.ran, "price" in result.stopped, upstream.requests) == (1, True, [])


@pytest.mark.parametrize("mode", ["enforce", "observe"])
async def test_runs_far_dearer_than_the_first_cannot_pass_the_cap(site, upstream, mode):
    def endless_on_refunds(received):
        is_endless = "tools" in received.body and "refunds question" in str(received.body["messages"])
        return Say(tools=[("refunds", {"task": "Again."})]) if is_endless else by_keyword(received)

    site.policy("acme", mode=mode)
    upstream.answer, cap = endless_on_refunds, Decimal("0.002")

    result = await batch(site, ["billing", *(f"refunds question {n}" for n in range(3))], max_cost=cap)

    assert cap / 2 < result.cost_usd <= cap
    assert float(result.cost_usd) == pytest.approx(len(upstream.requests) * CALL_COST)
    assert "--max-cost" in result.stopped


async def test_a_batch_is_bound_by_a_customers_budget_but_neither_spends_it_nor_is_charged(site):
    site.policy("acme", budget={"total": 0.002}, billing={"currency": "CNY", "rate": 7})

    result = await batch(site, [f"billing {n}" for n in range(30)], concurrency=1)
    posing = {"x-sluiceway-run": "eval.trial.run_1"}
    own = await site.request("POST", "/v1/runs", {"graph": "support", "input": "billing"}, headers=posing)

    assert "budget.total" in result.stopped and 0 < result.cost_usd <= Decimal("0.002")
    assert (own.json["status"], own.json["charge"]) == ("done", pytest.approx(3 * 7 * CALL_COST))
    [bill] = await site.sql("SELECT currency, sum(charge)::DOUBLE AS charge FROM calls GROUP BY ALL")
    assert bill == {"currency": "CNY", "charge": pytest.approx(own.json["charge"])}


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


async def test_a_rate_limit_slows_a_batch_and_fails_none_of_it(site, monkeypatch):
    monkeypatch.setattr("sluiceway.metering.limits.MINUTE", 1)
    site.policy("acme", limits={"requests_per_minute": 10})

    result = await batch(site, [f"billing {n}" for n in range(12)], router_only=True, concurrency=12)

    [tries] = await site.sql("SELECT count(*) AS runs FROM runs")
    assert (result.ran, result.failed, result.stopped, tries["runs"]) == (12, 0, None, 12)
    assert await site.sql("FROM audit WHERE rule = 'limits.requests_per_minute'")


async def test_inputs_that_are_data_match_however_their_json_is_spaced(site):
    file = write_rows(site, [{"input": '{ "topic":  "refunds" }', "expected": ["refunds"]}])
    (site.folder / "topic_flow.py").write_text(TOPIC_FLOW)
    site.configure(graphs={"topics": {"python": "topic_flow:graph"}})

    done = await command(
        site, "eval", "run", file, "--json-inputs", "--graph", "topics", "--tenant", "acme", "--json"
    )

    assert (done.json["scored"], done.json["accuracy"]) == (1, 1)
