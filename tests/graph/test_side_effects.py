"""A side effect never runs twice, or out of its turn, without a person being asked."""

import asyncio
import itertools
from datetime import timedelta

import httpx
import pytest

from sluiceway import Agent, Context, Graph, Member, Remote, Supervisor, Text, node, parallel, tool
from sluiceway.graph.storage.stored_journal import read_entries
from tests.support.upstream import Raw, Say, json_reply


async def test_an_effect_waits_for_the_approval_before_it(serve, upstream):
    done = []
    refund = tool(lambda: done.append("refund"), name="refund", side_effect=True, approval=True)
    email = tool(lambda: done.append("email"), name="email", side_effect=True)
    upstream.script(Say(tools=[("refund", {}), ("email", {})]))
    app = await serve(Agent("fast", tools=[refund, email]))

    waiting = await app.run("g", "Hi")
    assert done == []
    await app.approve(waiting)

    assert done == ["refund", "email"]


async def test_a_model_cannot_repeat_a_tool_whose_client_timed_out(run, upstream):
    paid = []

    @tool(side_effect=True)
    def pay(order: int) -> str:
        paid.append(order)
        raise httpx.ReadTimeout("No answer")

    upstream.script(*(Say(tools=[("pay", {"order": order})]) for order in (7, 8, 7)))

    view = await run(Agent("fast", tools=[pay]))

    assert (view.reason, paid) == ("unknown_outcome", [7, 8])


async def test_a_supervisor_cannot_repeat_a_message_that_got_no_answer(site, run, upstream):
    def answer(received):
        if received.path.startswith("/v1"):
            return Say(tools=[("billing", {"task": f"Refund 7, try {len(upstream.requests)}"})])
        return json_reply({}, 404) if received.method == "GET" else Raw([b"{"], cut=True)

    upstream.answer = answer
    site.configure(agents={"billing": {"url": f"{upstream.origin}/billing"}})

    view = await run(Supervisor("fast", {"billing": Member(Remote("billing"))}))

    sent = [each for each in upstream.requests if (each.method, each.path) == ("POST", "/billing")]
    assert (view.reason, len(sent)) == ("unknown_outcome", 1)


async def test_a_subgraph_given_other_words_does_not_pay_again(serve):
    paid, clock = [], itertools.count()
    pay = tool(lambda: paid.append(1), name="pay", side_effect=True)

    @node(writes="output")
    async def inner(ctx: Context):
        return str(await ctx.call(pay))

    @node(writes="output")
    async def outer(ctx: Context):
        await ctx.run(Graph(Text, inner), f"At {next(clock)}")
        return await ctx.ask("Anything else?")

    app = await serve(Graph(Text, outer))
    view = await app.answer(await app.run("g", "Hi"), "No")

    assert (view.reason, paid) == ("unknown_outcome", [1])


async def test_a_failing_branch_does_not_hide_an_unknown_outcome(run):
    @node(side_effect=True, timeout=0.05)
    async def pay():
        await asyncio.sleep(5)

    @node(writes="output")
    async def fail():
        raise ValueError

    assert (await run(Graph(Text, parallel(pay, fail)))).reason == "unknown_outcome"


@pytest.mark.parametrize(
    ("prompt", "seconds"), [({"sum": 3}, 1), ("Pay?", timedelta(days=1)), ("Pay?", 1e300)]
)
async def test_a_pause_that_cannot_be_stored_fails_its_run(run, prompt, seconds):
    @node(writes="output")
    async def ask(ctx: Context):
        return await ctx.approve(prompt, seconds=seconds)

    assert (await run(Graph(Text, ask))).reason == "graph_error"


async def test_stop_iteration_in_a_sync_node_fails_its_run(run):
    assert (await run(Graph(Text, node(lambda: next(iter(())), writes="output")))).reason == "RuntimeError"


async def test_the_intent_is_on_the_disk_before_the_effect_begins(serve, monkeypatch):
    order = []
    pay = node(lambda: order.append("paid") or "Paid.", name="pay", writes="output", side_effect=True)
    app = await serve(Graph(Text, pay))
    db, keys = app._gateway.store.db, await app._gateway.store.keyring.of("acme")
    sync = db.sync

    async def noted_sync():
        entries, _ = await db.read(lambda tx: read_entries(tx, keys.for_user(tx, None), "r1"))
        await sync()
        order.append(entries[-1].kind)

    monkeypatch.setattr(db, "sync", noted_sync)
    await app.run("g", "Hi", run_id="r1")

    assert order == ["intent", "paid"]
