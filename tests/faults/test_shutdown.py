import asyncio
import contextlib
import signal

import aiohttp
import pytest
from mcp import types

from tests.support.a2a_agents import Town, answer_of, task_of
from tests.support.faults import outcomes
from tests.support.mcp_servers import COMMAND, connect
from tests.support.site import eventually
from tests.support.stored_text import places_showing
from tests.support.upstream import DONE, Raw, Say, chunk

USAGE = {"prompt_tokens": 100, "completion_tokens": 20}
NEW_CALL = {"id": 1, "method": "tools/call", "params": {"name": "status"}}


@pytest.fixture
async def town(site):
    async with contextlib.AsyncExitStack() as stack:
        yield Town(site, stack)


async def begin_draining(site):
    async def is_draining():
        reply = await site.readiness()
        return (reply.status, reply.json["status"]) == (503, "draining")

    site.process.send_signal(signal.SIGTERM)
    await eventually(is_draining)


def asks_the_model_after(site, release):
    async def behave(turn):
        await release.wait()
        await turn.answer((await site.ask(key=turn.token)).json["choices"][0]["message"]["content"])

    return behave


async def test_sigterm_finishes_streams_and_tasks_and_turns_new_calls_away(site, upstream, town):
    release = asyncio.Event()
    agent = await town.agent("billing", asks_the_model_after(site, release))
    for _ in range(5):
        upstream.script(
            Raw([chunk({"content": "Half"}), release.wait(), chunk({}, "stop", usage=USAGE), DONE])
        )
    site.mask_and_capture()
    await site.spawn()
    streams = asyncio.gather(*(site.ask(f"Question {n}", stream=True) for n in range(5)))
    task = asyncio.create_task(town.send("billing"))
    await eventually(lambda: len(upstream.requests) == 5 and agent.turns)

    await begin_draining(site)
    refused = await site.ask()
    assert (refused.status, refused.json["error"]["code"]) == (503, "shutting_down")
    assert (refused.headers["retry-after"], refused.headers["connection"]) == ("1", "close")
    assert "x-should-retry" not in refused.headers
    assert (await site.request("GET", "/healthz")).status == 200
    release.set()

    assert [reply.events[-1] for reply in await streams] == ["[DONE]"] * 5
    assert answer_of(task_of(await task)) == "Hello."
    assert await site.process.wait() == 0
    assert outcomes(await site.reconcile()) == {(200, None): 7}
    assert places_showing(site.data, "Question 4")


async def test_a_tool_call_gets_its_answer_and_its_list_of_tools_while_draining(site):
    site.policy("acme", pii={"capture": "none"}, allow={"mcp": ["*"]})
    site.configure(mcp={"crm": {"command": COMMAND}})
    await site.spawn()

    async def answer_while_draining(*_):
        await begin_draining(site)
        assert (await site.request("POST", "/mcp/crm", {"jsonrpc": "2.0"} | NEW_CALL)).status == 503
        return types.ElicitResult(action="accept", content={"reason": "moving"})

    async with connect(site, mode="legacy", elicitation_callback=answer_while_draining) as client:
        assert (await client.call_tool("close_account")).content[0].text == "Closed: moving"
    assert await site.process.wait() == 0


async def test_an_approver_decides_while_draining(site, upstream):
    site.policy("acme", pii={"capture": "none"}, tools={"refund": {"approval": True}}, approval_wait=0)
    await site.start()
    upstream.script(Say(tools=[("refund", {"invoice": 7})]))
    await site.chat()
    site.gateway.server.is_draining = True
    [waiting] = (await site.request("GET", "/v1/approvals", key="acme-ops")).json["data"]
    decided = await site.request("POST", f"/v1/approvals/{waiting['id']}", {"approve": True}, key="acme-ops")
    assert decided.json["status"] == "approved"


async def test_a_run_that_nobody_waits_for_goes_on_while_draining(site, upstream, town):
    release = asyncio.Event()
    agent = await town.agent("billing", asks_the_model_after(site, release))
    members = {"billing": {"description": "Invoices", "agent": "billing"}}
    site.configure(graphs={"support": {"supervisor": {"model": "fast", "members": members}}})
    upstream.script(Say(tools=[("billing", {"task": "Find it."})]))
    await site.spawn()
    await site.request("POST", "/v1/runs", {"graph": "support", "input": "My invoice?", "wait": False})
    await eventually(lambda: agent.turns)

    await begin_draining(site)
    await asyncio.sleep(0.3)
    release.set()

    assert await site.process.wait() == 0
    assert outcomes(await site.reconcile()) == {(200, None): 4}
    assert site.rows("SELECT status FROM graph_runs") == [("done",)]


async def test_calls_that_outlast_the_drain_are_ended_and_settled(site, upstream):
    site.limits["gateway.http.server.DRAIN_SECONDS"] = 0.3
    upstream.answer = lambda got: (
        Raw([chunk({"content": "Half"}), asyncio.Future()]) if got.body["stream"] else Say(delay=60)
    )
    await site.spawn()
    calls = asyncio.gather(site.ask(), site.ask(stream=True), return_exceptions=True)
    await eventually(lambda: len(upstream.requests) == 2)

    site.process.send_signal(signal.SIGTERM)
    plain, stream = await calls

    assert (plain.status, plain.json["error"]["code"]) == (503, "shutting_down")
    assert "payload is not completed" in str(stream)
    assert await site.process.wait() == 0
    assert [row["status"] for row in await site.reconcile()] == [499, 499]
    assert "Traceback" not in site.log_path.read_text()


async def test_a_second_signal_ends_the_process_without_the_drain(site, upstream):
    upstream.answer = lambda _: Say(delay=60)
    await site.spawn()
    call = asyncio.gather(site.ask(), return_exceptions=True)
    await eventually(lambda: upstream.requests)
    await begin_draining(site)

    site.process.send_signal(signal.SIGINT)

    assert await site.process.wait() == 128 + signal.SIGINT
    assert isinstance((await call)[0], aiohttp.ClientError)
    await site.spawn()
    assert outcomes(await site.reconcile()) == {(500, "abandoned"): 1}
