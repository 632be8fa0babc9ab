"""One trace across the caller, a graph, remote agents and their own calls."""

import asyncio
import contextlib

import pytest

from tests.support.a2a_agents import Town, answer_of, task_of
from tests.support.collector import Collector
from tests.support.prometheus import scrape
from tests.support.upstream import Say

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACED = {"traceparent": f"00-{TRACE}-{CALLER}-01"}
SUPPORT = {
    "supervisor": {"model": "fast", "members": {"invoices": {"description": "Bills", "agent": "billing"}}}
}


@pytest.fixture
async def collector(monkeypatch):
    async with Collector() as receiving:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", receiving.url)
        yield receiving


@pytest.fixture
async def town(site):
    async with contextlib.AsyncExitStack() as stack:
        yield Town(site, stack)


async def test_a_run_with_an_a2a_hop_is_one_connected_tree(collector, site, town):
    async def ask_a_model(turn):  # an agent that knows nothing of tracing, and only uses its token
        await turn.answer((await site.chat(key=turn.token)).json["choices"][0]["message"]["content"])

    billing = await town.agent("billing", ask_a_model)
    site.configure(graphs={"support": SUPPORT})
    await site.start()
    site.upstream.script(Say(tools=[("invoices", {"task": "Find it"})]), Say("Paid."), Say("It is paid."))
    run = await site.request("POST", "/v1/runs", {"graph": "support", "input": "Hi"}, headers=TRACED)
    assert run.json["output"] == "It is paid."
    ledger = await site.calls("call_id, cost_usd")
    await site.stop()

    assert collector.outline(CALLER) == [
        "invoke_workflow support",
        "  decision supervisor",
        "    chat small-1",
        "  invoke_agent invoices",
        "    invoke_agent billing",
        "      chat small-1",
        "  decision supervisor",
        "    chat small-1",
    ]
    (hop,) = collector.named("invoke_agent billing")
    assert (hop.kind, hop.trace) == ("CLIENT", TRACE)
    assert billing.turns[0].headers["traceparent"] == f"00-{TRACE}-{hop.id}-01"
    calls = [span.attributes for span in collector.spans if span.kind == "CLIENT"]
    costs = {each["sluiceway.call.id"]: each.get("sluiceway.cost_usd", 0) for each in calls}
    assert costs == {row["call_id"]: float(row["cost_usd"]) for row in ledger}


async def test_agents_that_call_agents_stay_in_a_trace_that_the_gateway_began(collector, site, town):
    async def pass_on(turn):
        await turn.answer(answer_of(task_of(await town.send("billing", key=turn.token))))

    await town.agent("billing")
    await town.agent("front", pass_on)
    await site.start()
    await town.send("front")
    await site.stop()
    assert collector.outline("") == ["invoke_agent front", "  invoke_agent billing"]


async def test_successes_and_timeouts_of_agents_are_counted(site, town):
    async def never_answer(turn):
        await asyncio.Event().wait()

    await town.agent("billing")
    await town.agent("stuck", never_answer, {"timeout": 0.2})
    await site.start()
    for name in ("billing", "stuck"):
        await town.send(name)
    seen = await scrape(site)
    assert seen.by("outcome", "a2a_calls_total", agent="billing") == {"ok": 1}
    assert seen.total("a2a_calls_total", agent="stuck", outcome="timeout") == 1
    assert not seen.matching("cost_usd_total")
