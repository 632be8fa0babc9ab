"""Remote agents in a graph, when they or the gateway fail."""

import asyncio
import contextlib

import pytest

from benchmarks.ports import reserved_port
from sluiceway import END, CallFailed, Graph, Remote, Text, flow, node, then
from tests.support.a2a_agents import Town
from tests.support.environment import connect_sqlite
from tests.support.site import eventually


class Billing:
    """An agent whose first task goes on until the test lets it end."""

    def __init__(self, fails=False):
        self.may_end = asyncio.Event()
        self.is_first = True
        self.fails = fails

    async def __call__(self, turn):
        if self.is_first:
            self.is_first = False
            await turn.start_work()
            await self.may_end.wait()
        await (turn.failed() if self.fails else turn.answer("Paid."))


@pytest.fixture
async def town(site):
    async with contextlib.AsyncExitStack() as stack:
        yield Town(site, stack)


async def begin(site, serve, graph, commits):
    """Starts the run `r1`, and waits until its journal has this many commits."""
    app = await serve(graph)
    running = asyncio.create_task(app.run("g", "Pay", run_id="r1"))

    async def has_committed():
        return len(await site.table("SELECT seq FROM graph_journal")) == commits

    await eventually(has_committed)
    return app, running


async def stop(site, running):
    await site.gateway.runtime.close(0)
    await running


async def resume(site, serve, graph):
    app = await serve(graph)
    await site.gateway.runtime.housekeep()
    return app


@pytest.mark.parametrize(("fails", "outcome"), [(False, "Paid."), (True, "task_failed")])
@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_resumed_run_follows_the_task_that_it_left_running(
    site, serve, town, idempotent, fails, outcome
):
    agent = await town.agent("billing", billing := Billing(fails))
    graph = Graph(Text, Remote("billing", idempotent=idempotent))
    _, running = await begin(site, serve, graph, commits=2 if idempotent else 3)
    await stop(site, running)

    app = await resume(site, serve, graph)
    await eventually(lambda: len(agent.paths) > 1)
    billing.may_end.set()

    view = await app.wait("r1")
    assert (view.output or view.reason, len(agent.turns), agent.cancelled) == (outcome, 1, [])


async def test_a_run_follows_its_task_after_the_gateway_is_killed(site, town):
    agent = await town.agent("billing", billing := Billing())
    (site.folder / "paying.py").write_text("from sluiceway import Remote\ngraph = Remote('billing')")
    site.configure(graphs={"g": {"python": "paying:graph"}})
    await site.spawn()
    await site.request("POST", "/v1/runs", {"graph": "g", "input": "Pay", "wait": False}, run="r1")
    with contextlib.closing(connect_sqlite(site.data / "sluiceway.sqlite")) as db:
        await eventually(lambda: db.execute("SELECT count(*) FROM graph_journal").fetchall() == [(3,)])
    await site.kill()
    requests = len(agent.paths)

    await site.start()
    await eventually(lambda: len(agent.paths) > requests)
    billing.may_end.set()

    run = (await site.request("GET", "/v1/runs/r1?wait=true")).json
    assert (run["output"], len(agent.turns), agent.cancelled) == ("Paid.", 1, [])


@pytest.mark.parametrize("lost", ["never named", "forgotten by the agent"])
@pytest.mark.parametrize(("idempotent", "outcome"), [(False, "unknown_outcome"), (True, "Paid.")])
async def test_a_message_whose_task_is_lost_is_sent_again_only_to_an_idempotent_agent(
    site, serve, town, lost, idempotent, outcome
):
    settings, is_named = {"idempotent": idempotent}, lost != "never named"
    first = await town.agent("billing", billing := Billing(), settings, streaming=is_named)
    graph = Graph(Text, Remote("billing"))
    _, running = await begin(site, serve, graph, commits=1 + is_named + (not idempotent))
    await eventually(lambda: first.turns)
    await stop(site, running)
    restarted = await town.agent("billing", billing, settings)

    view = await (await resume(site, serve, graph)).wait("r1")

    assert (view.output or view.reason, len(restarted.turns)) == (outcome, int(idempotent))


async def test_cancelling_the_run_cancels_its_task(site, serve, town):
    agent = await town.agent("billing", Billing())
    app, running = await begin(site, serve, Graph(Text, Remote("billing")), commits=3)

    await app.cancel("r1")

    assert ((await running).status, agent.cancelled) == ("cancelled", [agent.turns[0].task_id])


async def test_a_dead_agent_takes_the_error_edge(site, run):
    site.configure(agents={"billing": {"url": f"http://127.0.0.1:{reserved_port()}"}})
    sorry = node(lambda: "Sorry.", writes="output")
    graph = Graph(Text, flow({Remote("billing"): then(END, on_error={CallFailed: sorry}), sorry: END}))
    assert (await run(graph)).output == "Sorry."
