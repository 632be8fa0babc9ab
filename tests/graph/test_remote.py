"""Remote agents in a graph, when they or the gateway fail."""

import asyncio
import contextlib

import pytest

from sluiceway import END, CallFailed, Graph, Remote, Text, flow, node, then
from tests.support.a2a_agents import Town
from tests.support.environment import free_port
from tests.support.site import eventually


@pytest.mark.parametrize(
    ("idempotent", "outcome", "sends"), [(False, "unknown_outcome", 1), (True, "Paid.", 2)]
)
async def test_a_message_cut_short_is_sent_again_only_to_an_idempotent_agent(
    site, serve, idempotent, outcome, sends
):
    turns = []

    async def billing(turn):
        turns.append(turn)
        await asyncio.sleep(1 if len(turns) == 1 else 0)
        await turn.answer("Paid.")

    async with contextlib.AsyncExitStack() as stack:
        await Town(site, stack).agent("billing", billing)
        graph = Graph(Text, Remote("billing", idempotent=idempotent))
        app = await serve(graph)
        running = asyncio.create_task(app.run("g", "Pay", run_id="r1"))
        await eventually(lambda: turns)
        await app.gateway.runtime.close(0)
        await running
        app = await serve(graph)
        await app.gateway.runtime.housekeep()
        view = await app.wait("r1")
    assert (view.output or view.reason, len(turns)) == (outcome, sends)


async def test_a_dead_agent_takes_the_error_edge(site, run):
    site.configure(agents={"billing": {"url": f"http://127.0.0.1:{free_port()}"}})
    sorry = node(lambda: "Sorry.", writes="output")
    graph = Graph(Text, flow({Remote("billing"): then(END, on_error={CallFailed: sorry}), sorry: END}))
    assert (await run(graph)).output == "Sorry."
