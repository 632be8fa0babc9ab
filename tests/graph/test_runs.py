"""Runs and threads: who may see them, retries, order, cancelling, ownership and removal."""

import asyncio
import contextlib
import functools
import json
from datetime import timedelta
from typing import Annotated

import msgspec
import pytest

from sluiceway import (
    Agent,
    Context,
    Graph,
    Kept,
    Refusal,
    Route,
    Router,
    Started,
    State,
    Text,
    append,
    embed,
    node,
)
from sluiceway.graph.storage import stored_journal
from sluiceway.policy.erasure import erase
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.records.base import now
from tests.support.site import eventually

pytestmark = pytest.mark.usefixtures("each_database")


class Gate:
    """A graph that logs each input as it enters, and holds it until `open` is set."""

    def __init__(self, is_open=False):
        self.open, self.entered, self.left = asyncio.Event(), [], []
        if is_open:
            self.open.set()

        async def enter(input: str):
            self.entered.append(input)

        async def hold(input: str, ctx: Context):
            await self.open.wait()
            if input == "ask":
                await ctx.ask("Sure?")
            return "/".join([*(each["content"] for each in (await ctx.history())[::2]), input])

        async def leave(input: str):
            self.left.append(input)

        self.graph = Graph(Text, enter, node(hold, writes="output"), leave)


async def refused(awaitable):
    with pytest.raises(Refusal) as caught:
        await awaitable
    return caught.value.status, caught.value.code


async def count(app, table):
    return (await app._gateway.store.db.read(lambda tx: tx.one(f"SELECT count(*) FROM {table}")))[0]


async def test_a_run_is_its_tenants_and_its_end_users_alone(serve, caller, site):
    site.policy("globex", allow={"graphs": []})
    runtime = (await serve(Gate(True).graph))._gateway.runtime
    run = await runtime.run(await caller(user="u1", run="r1"), "g", "ask", thread="t")
    assert json.loads(msgspec.json.encode(run)).keys() >= {"id", "status", "output", "route", "approvals"}
    assert run.id == "r1" and await runtime.get(await caller(), "r1") == run
    for stranger in await caller("globex-ops"), await caller("acme-ops", user="u2"):
        assert await refused(runtime.get(stranger, "r1")) == (404, "not_found")
        assert await refused(runtime.cancel(stranger, "r1")) == (404, "not_found")
        assert await refused(runtime.decide(stranger, "r1", run.approvals[0].id, answer="x")) == (
            404,
            "not_found",
        )
        assert await runtime.waiting_on_thread(stranger, "g", "t") is None
    assert await refused(runtime.run(await caller(user="u2"), "g", "x", thread="t")) == (404, "not_found")
    assert await refused(runtime.run(await caller(user="u2", run="r1"), "g", "x")) == (404, "not_found")
    assert await refused(runtime.get(await caller(), "nul\0")) == (404, "not_found")
    assert await refused(runtime.run(await caller("globex-key"), "g", "x")) == (403, "permission_denied")
    assert await refused(runtime.run(await caller(), "invented", "x")) == (404, "not_found")
    assert await runtime.waiting_on_thread(await caller(user="u1"), "g", "t") == run


async def test_an_idempotency_key_joins_the_first_run(serve):
    gate = Gate()
    app = await serve(gate.graph)
    tries = asyncio.gather(*(app.run("g", "refund", idempotency_key="k") for _ in range(5)))
    await eventually(lambda: gate.entered)
    gate.open.set()
    views = [*await tries, await app.run("g", "refund", idempotency_key="k")]
    assert ({each.id for each in views}, gate.entered) == ({views[0].id}, ["refund"])
    assert await refused(app.run("g", "other", idempotency_key="k")) == (409, "idempotency_conflict")
    assert (await app.for_tenant("globex").run("g", "other", idempotency_key="k")).output == "other"
    assert (await app.run("g", "other", idempotency_key="k", user="u2")).output == "other"


async def test_a_retry_with_no_key_joins_the_latest_run_in_the_same_words(serve, caller):
    runtime = (await serve(Gate(True).graph))._gateway.runtime
    first, second = [await runtime.run(await caller(), "g", "refund") for _ in range(2)]
    assert first.id != second.id == (await runtime.run(await caller(), "g", "refund", retry=True)).id
    assert (await runtime.run(await caller(user="u2"), "g", "refund", retry=True)).id not in (
        first.id,
        second.id,
    )


async def test_a_thread_takes_one_run_at_a_time_in_order(serve):
    gate = Gate()
    app = await serve(gate.graph)
    turns = []
    for text in "abc":
        started = asyncio.Event()
        turns.append(
            asyncio.create_task(app.run("g", text, thread="t1", listen=lambda _, e=started: e.set()))
        )
        await started.wait()
    await eventually(lambda: gate.entered)
    assert gate.entered == ["a"]
    gate.open.set()
    assert [each.output for each in await asyncio.gather(*turns)] == ["a", "a/b", "a/b/c"]
    assert (await app.for_tenant("globex").run("g", "x", thread="t1")).output == "x"


async def test_a_run_behind_a_paused_one_says_so_and_goes_on_after_it(serve):
    app = await serve(Gate(True).graph)
    paused = await app.run("g", "ask", thread="t")
    dropped, behind = await app.run("g", "never", thread="t"), await app.run("g", "next", thread="t")
    assert (behind.status, behind.reason, behind.approvals) == ("waiting", "thread_busy", [])
    await app.cancel(dropped)
    await app.answer(paused, "yes")
    assert (await app.wait(behind)).output == "ask/yes/next"


async def test_kept_fields_carry_over_a_thread(serve):
    class Cart(State):
        input: str
        output: Kept[Annotated[list[str], append]] = []

    app = await serve(Graph(Cart, node(lambda input: [input], writes="output")))
    outputs = [(await app.run("g", item, thread=thread)).output for item, thread in ["a1", "b2", "c1"]]
    assert outputs == [["a"], ["b"], ["a", "c"]]


async def test_a_run_outlives_its_caller_and_its_listeners(serve):
    gate, heard = Gate(), []
    app = await serve(gate.graph)
    leaver = asyncio.create_task(app.run("g", "a", listen=heard.append))
    await eventually(lambda: gate.entered)
    leaver.cancel()
    stuck = asyncio.create_task(app.run("g", "b", listen=lambda _: asyncio.Event().wait()))
    gate.open.set()
    assert (await app.run("g", "c", listen=lambda _: 1 / 0)).status == "done"
    await eventually(lambda: sorted(gate.left) == ["a", "b", "c"])
    stuck.cancel()
    assert isinstance(heard[0], Started) and (await app.wait(heard[0].id)).output == "a"


async def test_cancelling_stops_a_run_and_frees_its_thread(serve, site):
    gate = Gate()
    app = await serve(gate.graph)
    running = asyncio.create_task(app.run("g", "a", run_id="r1", thread="t"))
    await eventually(lambda: gate.entered)
    following = asyncio.create_task(app.run("g", "b", thread="t"))
    assert (await app.cancel("r1")).status == (await running).status == "cancelled"
    gate.open.set()
    assert ((await following).output, gate.left) == ("b", ["b"])
    assert (await app.cancel(await following)).status == "done"
    assert await site.sql("SELECT status FROM runs WHERE run_id = 'r1'") == [{"status": "cancelled"}]


async def test_a_stopped_process_leaves_its_run_for_the_next_to_finish(serve):
    before, after = Gate(), Gate(True)
    app = await serve(before.graph)
    running = asyncio.create_task(app.run("g", "a", run_id="r1"))
    await eventually(lambda: before.entered)
    await app._gateway.runtime.close(0.05)
    assert (await running).status == "running"
    assert await refused(app.run("g", "b")) == (503, "shutting_down")
    app = await serve(after.graph)
    await app._gateway.runtime.housekeep()
    assert ((await app.wait("r1")).output, after.entered) == ("a", [])


async def test_a_run_that_cannot_be_read_does_not_keep_the_others_from_resuming(serve, site):
    before = Gate()
    app = await serve(before.graph)
    running = asyncio.gather(*(app.run("g", name, run_id=name) for name in "abc"))
    await eventually(lambda: len(before.entered) == 3)
    await site.gateway.runtime.close(0)
    await running
    spoil = "UPDATE graph_runs SET start = ? WHERE id = 'b'"
    await site.gateway.store.db.write(lambda tx: tx.run(spoil, b"\x01damaged"))

    app = await serve(Gate(True).graph)
    await site.gateway.runtime.housekeep()

    assert [(await app.wait(name)).output for name in "ac"] == ["a", "c"]


async def test_a_live_owner_keeps_its_run_and_one_that_lost_it_cannot_write(serve, site):
    stalled, other = Gate(), Gate(True)
    app = await serve(stalled.graph)
    running = asyncio.create_task(app.run("g", "a", run_id="r1"))
    await eventually(lambda: stalled.entered)
    async with embed(site.config_path, tenant="acme", graphs={"g": other.graph}) as second:
        await second._gateway.runtime.housekeep()
        await asyncio.sleep(0.05)
        assert other.left == []
        assert (await second._gateway.runtime.advance("acme", "r1")).status == "done"
    rows = await count(app, "graph_journal")
    stalled.open.set()
    assert (await running).output == "a"
    assert (stalled.left, other.left, await count(app, "graph_journal")) == ([], ["a"], rows)


@pytest.fixture
def outage(site, upstream, monkeypatch):
    """From the first model call on, the journal's writes fail at once for that many seconds."""

    def outage(seconds):
        db, clock = site.gateway.store.db, asyncio.get_running_loop().time
        write, ends_at = db.write, functools.cache(lambda: clock() + seconds)

        async def flaky(work, **options):
            if upstream.requests and "take_pending" in work.__qualname__ and clock() < ends_at():
                raise StoreUnavailable("away")
            return await write(work, **options)

        monkeypatch.setattr(db, "write", flaky)
        monkeypatch.setattr(stored_journal, "RETRY_SECONDS", 0.01)

    return outage


async def test_a_finished_call_is_kept_for_the_whole_of_the_promised_outage(
    serve, upstream, outage, monkeypatch
):
    monkeypatch.setattr(stored_journal, "OUTAGE_SECONDS", 0.31)
    app = await serve(Agent("fast"))
    outage(0.3)

    assert ((await app.run("g", "hi")).output, len(upstream.requests)) == ("Hello.", 1)


async def test_a_call_whose_commit_is_cut_short_by_a_timeout_is_written_with_the_next(
    serve, upstream, outage
):
    @node(writes="output")
    async def impatient(ctx: Context):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(ctx.chat("fast", "hi"), 0.3)
        return await ctx.ask("And?")

    app = await serve(Graph(Text, impatient))
    outage(0.5)

    assert ((await app.answer(await app.run("g", "hi"), "No")).output, len(upstream.requests)) == ("No", 1)


async def test_graphs_that_share_a_run_id_are_one_run_with_one_route_and_one_budget(serve, caller, site):
    site.policy("acme", limits={"run_calls": 2})
    authority = None

    @node(writes="output")
    async def call_inner(ctx: Context):
        outer = msgspec.structs.replace(await caller(run=ctx.run_id), run_proven=True)
        holder = await caller(await authority.token_for(outer, 60))
        return (await app._gateway.runtime.run(holder, "inner", "hi")).id

    def one_way(name, to):
        return Graph(Text, Router({name: Route(to)}, rule=lambda: name))

    app = await serve(outer=one_way("out", call_inner), inner=one_way("in", Agent("fast")))
    authority = app._gateway.authority
    view = await app.run("outer", "hi", run_id="r1")
    inner = await app.get(view.output)
    assert (view.id, inner.run_id, inner.output) == ("r1", "r1", "Hello.") and inner.id != "r1"
    assert await site.sql("SELECT run_id, graph, status, route FROM runs") == [
        {"run_id": "r1", "graph": "outer", "status": "done", "route": ["out", "in"]}
    ]
    assert [(await app.run("inner", "hi", run_id="r1")).status for _ in range(2)] == ["done", "failed"]


async def test_retention_removes_finished_runs_whole_and_erasure_a_users_whole_thread(serve):
    app = await serve(Gate(True).graph)
    done = await app.answer(await app.run("g", "ask"), "yes")
    await app.run("g", "a", user="u1", thread="t")
    paused = await app.run("g", "ask", thread="t")  # the tenant's own key, on the user's thread
    runtime = app._gateway.runtime
    assert (
        await runtime.expire("acme", now() - timedelta(days=1)) == await runtime.expire("globex", now()) == 0
    )
    assert await runtime.expire("acme", now()) == 2
    assert await refused(app.get(done)) == (404, "not_found")
    assert (await app.get(paused)).status == "waiting"
    await erase(app._gateway.store, "acme", "u1")
    assert [await count(app, f"graph_{table}") for table in ("runs", "journal", "approvals")] == [0, 0, 0]
