"""A remote agent as a supervisor's member, or as a node."""

import asyncio

import pytest

from sluiceway.evals.trajectory import trajectory
from sluiceway.evals.transcript import transcript
from tests.support.a2a_agents import DIALECTS
from tests.support.site import eventually
from tests.support.upstream import Raw, Say, Upstream, json_reply, sse


def supervising(site, upstream, task="Find invoice 7"):
    members = {"billing": {"description": "Invoices", "agent": "billing"}}
    site.configure(graphs={"support": {"supervisor": {"model": "fast", "members": members}}})

    def model(received):
        last = received.body["messages"][-1]
        if "tools" not in received.body:
            return Say("Paid.")
        return (
            Say(f"So: {last['content']}")
            if last["role"] == "tool"
            else Say(tools=[("billing", {"task": task})])
        )

    upstream.answer = model


async def run(site, graph="support", **fields):
    return await site.request("POST", "/v1/runs", {"graph": graph, "input": "Hello?"} | fields)


async def test_a_remote_member_may_be_named_in_any_language(town, site, upstream, strict_upstream):
    async def billing(turn):
        await turn.answer(
            (await site.chat(turn.text, key=turn.token)).json["choices"][0]["message"]["content"]
        )

    await town.agent("billing", billing)
    members = {"财务 组": {"description": "发票", "agent": "billing"}}
    site.configure(graphs={"support": {"supervisor": {"model": "fast", "members": members}}})
    upstream.script(lambda got: Say(tools=[(got.body["tools"][0]["function"]["name"], {"task": "查发票"})]))
    await site.start()
    done = (await run(site)).json
    assert (done["status"], done["route"]) == ("done", ["财务 组"])
    assert [call["route"] for call in await site.calls()][1] == "财务 组"


@pytest.mark.parametrize(("dialect", "streaming"), [*zip(DIALECTS, [True, False, False, True], strict=True)])
async def test_a_member_speaks_whichever_dialect_its_agent_does(town, site, upstream, dialect, streaming):
    async def billing(turn):
        reply = await site.chat(turn.text, key=turn.token)
        await turn.answer(reply.json["choices"][0]["message"]["content"], piece=2)

    await town.agent("billing", billing, dialects=[dialect], streaming=streaming)
    supervising(site, upstream)
    site.policy("acme", agents={"billing": {"allow": {"agents": []}}})
    await site.start()
    done = (await run(site)).json
    assert (done["status"], done["output"], done["route"]) == ("done", "So: Paid.", ["billing"])
    decision, hop, model, _ = await site.calls()
    assert (hop["kind"], hop["agent"], hop["route"], hop["parent_id"]) == (
        "a2a",
        "billing",
        "billing",
        decision["call_id"],
    )
    assert (model["agent"], model["parent_id"], model["run_id"]) == (
        "billing",
        hop["call_id"],
        done["run_id"],
    )


async def test_an_agents_question_pauses_the_run_and_the_answer_continues_its_task(
    town, site, upstream, dialect
):
    async def asks(turn):
        if turn.context.current_task is None:
            await turn.requires_input(turn.say("Which year?"))
        else:
            await turn.answer(f"Invoice of {turn.text}")

    agent = await town.agent("billing", asks, dialects=[dialect])
    supervising(site, upstream)
    await site.start()
    waiting = (await run(site)).json
    [question] = waiting["approvals"]
    assert (waiting["status"], question["prompt"]) == ("waiting", "Which year?")
    path = f"/v1/runs/{waiting['id']}/approvals/{question['id']}"
    assert (await site.request("POST", path, {"answer": "2025"})).json["output"] == "So: Invoice of 2025"
    assert len(agent.turns) == 2 and len({turn.task_id for turn in agent.turns}) == 1


async def test_an_agents_text_streams_through_the_run(town, site, upstream):
    async def slowly(turn):
        await turn.answer("one two", piece=4)

    await town.agent("billing", slowly)
    supervising(site, upstream)
    await site.start()
    events = (await run(site, stream=True)).events
    assert [each["text"] for each in events if each["type"] == "token" and not each["final"]] == [
        "one ",
        "two",
    ]


@pytest.mark.parametrize("streaming", [True, False])
async def test_a_task_that_outlasts_its_reply_is_polled(town, site, upstream, streaming):
    def task(state, **fields):
        return {"id": "t", "contextId": "c", "status": {"state": state}} | fields

    async with Upstream() as agent:
        first = {"result": {"task": task("TASK_STATE_WORKING")}}
        agent.script(
            json_reply(
                {
                    "supportedInterfaces": [{"url": agent.origin, "protocolBinding": "JSONRPC"}],
                    "capabilities": {"streaming": streaming},
                }
            ),
            Raw([sse(first)], cut=True) if streaming else json_reply(first),
            json_reply({"result": task("TASK_STATE_WORKING")}),
            json_reply(
                {"result": task("TASK_STATE_COMPLETED", artifacts=[{"parts": [{"data": {"paid": True}}]}])}
            ),
        )
        site.configure(agents={"billing": {"url": agent.origin}})
        supervising(site, upstream)
        await site.start()
        assert (await run(site)).json["output"] == 'So: {"paid":true}'
        assert [each.body["method"] for each in agent.requests[2:]] == ["GetTask", "GetTask"]


async def test_a_task_that_outlasts_the_longest_stream_is_polled(town, site, upstream, monkeypatch):
    async def works_until_polled(turn):
        await turn.start_work()
        await eventually(lambda: len(agent.paths) > 1)
        await turn.answer("Paid.")

    for module in ("upstreams.client", "a2a.graph_calls"):
        monkeypatch.setattr(f"sluiceway.gateway.{module}.LONGEST_CALL_SECONDS", 1)
    agent = await town.agent("billing", works_until_polled)
    supervising(site, upstream)
    await site.start()
    assert (await run(site)).json["output"] == "So: Paid."
    assert agent.cancelled == []


async def endless(turn):
    await turn.start_work()
    await asyncio.Event().wait()


async def test_cancelling_the_run_cancels_the_agents_task(town, site, upstream):
    agent = await town.agent("billing", endless)
    supervising(site, upstream)
    await site.start()
    started = (await run(site, wait=False)).json
    await eventually(lambda: agent.turns)
    await eventually(lambda: site.gateway.store.db.read(lambda tx: tx.one("SELECT 1 FROM owners")))
    await asyncio.sleep(0.1)
    await site.request("POST", f"/v1/runs/{started['id']}/cancel")
    assert await eventually(lambda: agent.cancelled) == [agent.turns[0].task_id]


async def test_an_agents_failure_shows_once_in_the_conversation(town, site, upstream):
    async def broken(turn):
        raise RuntimeError("No ledger")

    await town.agent("billing", broken)
    supervising(site, upstream)
    await site.start()
    await run(site)
    [row] = await site.sql("SELECT run_id FROM runs")
    entries = transcript(await trajectory(site.gateway.store, row["run_id"], "acme"))
    assert [each.text for each in entries if each.kind == "failed"] == ["`billing` failed: No ledger"]
