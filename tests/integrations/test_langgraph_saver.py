import asyncio
import json
import operator
import pickle
from pathlib import Path
from typing import Annotated, TypedDict

import msgspec
import pytest
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.graph import START, StateGraph
from langgraph.types import Command, Send, interrupt
from msgspec.structs import replace

from sluiceway.gateway.langgraph.messages import Progress, Task
from sluiceway.gateway.langgraph.trail import Trail
from sluiceway.integrations.langgraph import GatewayCallback, GatewaySaver
from sluiceway.policy.erasure import erase, expire
from sluiceway.policy.identity import Tags
from sluiceway.store.errors import Refusal, SluicewayError
from tests.evals.desk import ask, command, supervisor
from tests.support.frameworks import recorded_runs
from tests.support.site import key_entry
from tests.support.stored_text import places_showing
from tests.support.upstream import json_reply

CANARY = "canary.7f3a@example.com"
TABLES = ("threads", "checkpoints", "values", "writes")


class Notes(TypedDict):
    notes: Annotated[list, operator.add]


def chain(saver, **nodes):
    graph = StateGraph(Notes).add_sequence(list(nodes.items()))
    return graph.add_edge(START, next(iter(nodes))).compile(checkpointer=saver)


def echo(saver):
    return chain(saver, echo=lambda state: {"notes": [f"saw {len(state['notes'])}"]})


def refund(saver):
    return chain(
        saver,
        look_up=lambda state: {"notes": [f"Write to {CANARY}"]},
        approve=lambda state: {"notes": [interrupt({"about": state["notes"][-1]})]},
        pay=lambda state: {"notes": [f"Paid: {state['notes'][1]}"]},
    )


def thread(name="t1", user=None):
    return {"configurable": {"thread_id": name} | ({"sluiceway_user": user} if user else {})}


async def row_counts(site):
    count = "SELECT count(*) FROM langgraph_{}"
    return await site.gateway.store.db.read(lambda tx: [tx.one(count.format(each))[0] for each in TABLES])


async def test_the_conformance_suite(either_site, connect):
    await either_site.start()

    @checkpointer_test(name="GatewaySaver")
    async def saver():
        yield connect(GatewaySaver)

    report = await validate(saver)
    assert report.passed_all_base(), [each.failures for each in report.results.values()]
    assert sum(each.tests_passed for each in report.results.values()) > 50


async def test_two_tenants_on_one_thread_have_separate_histories(site, connect):
    await site.start()
    acme, globex = (connect(GatewaySaver, key) for key in ("acme-key", "globex-key"))
    await echo(acme).ainvoke({"notes": ["a"]}, thread())
    assert await echo(globex).ainvoke({"notes": ["g"]}, thread()) == {"notes": ["g", "saw 1"]}
    await globex.adelete_thread("t1")
    assert [each async for each in globex.alist(None)] == []
    assert await echo(acme).ainvoke({"notes": ["b"]}, thread()) == {"notes": ["a", "saw 1", "b", "saw 3"]}


@pytest.mark.parametrize("mode", ["sync", "async"])
async def test_an_interrupted_graph_resumes_with_its_real_values_and_no_canary_is_on_disk(
    site, connect, mode
):
    async def invoke(given):
        graph, config = refund(connect(GatewaySaver)), thread(f"of {CANARY}", user=CANARY)
        return await (
            asyncio.to_thread(graph.invoke, given, config) if mode == "sync" else graph.ainvoke(given, config)
        )

    await site.start()
    paused = await invoke({"notes": [f"I am {CANARY}"]})
    assert paused["__interrupt__"][0].value == {"about": f"Write to {CANARY}"}
    assert await site.sql("SELECT status, route FROM runs") == [
        {"status": "waiting", "route": ["look_up", "approve"]}
    ]
    assert places_showing(site.folder, CANARY) == []

    await site.stop()
    await site.start()
    assert (await invoke(Command(resume="yes")))["notes"][2:] == ["yes", f"Paid: Write to {CANARY}"]
    assert await site.sql("SELECT status, route FROM runs") == [
        {"status": "done", "route": ["look_up", "approve", "pay"]}
    ]
    steps = await site.sql("SELECT node, status, snapshot FROM steps ORDER BY node, seq")
    assert [(each["node"], each["status"]) for each in steps] == [
        ("approve", "waiting"),
        ("approve", "done"),
        ("look_up", "done"),
        ("pay", "done"),
    ]
    assert json.loads(steps[-1]["snapshot"])["notes"][0].startswith("Paid: Write to [EMAIL_")
    await site.stop()
    assert places_showing(site.folder, CANARY) == []


async def test_the_node_path_has_sends_joins_and_failures_and_each_invocation_is_a_run(site, connect):
    await site.start()

    def gather(state):
        if "fail" in state["notes"]:
            raise KeyError(CANARY)

    builder = StateGraph(Notes).add_node("gather", gather).add_node("分析", lambda state: {"notes": ["x"]})
    builder.add_node("side", lambda state: None).add_edge(START, "side").add_edge(["分析", "side"], "gather")
    builder.add_conditional_edges(START, lambda state: [Send("分析", state)] * 2)
    graph = builder.compile(checkpointer=connect(GatewaySaver))
    await graph.ainvoke({"notes": []}, thread())
    with pytest.raises(KeyError):
        await graph.ainvoke({"notes": ["fail"]}, thread())
    assert await site.sql("SELECT status, route FROM runs ORDER BY started_at") == [
        {"status": status, "route": ["side", "分析", "分析", "gather"]} for status in ("done", "failed")
    ]
    assert await site.sql("SELECT error FROM steps WHERE status = 'failed'") == [{"error": "KeyError"}]
    assert places_showing(site.folder, CANARY) == []


def test_writes_may_come_before_their_checkpoint_or_after_the_last():
    def task(checkpoint, node):
        return Task(checkpoint=checkpoint, path=str(node), node=node, status="done", view="{}")

    trail = Trail()
    assert trail.finish(task("2", 0), 0) == []
    trail.begin("run", None, 0)
    trail.reach("1", Progress(begins=True, ends=False, sends=[]), 1)
    assert [each.node for each in trail.reach("2", Progress(begins=False, ends=False, sends=["b"]), 2)] == [
        "b"
    ]
    trail.reach("3", Progress(begins=False, ends=True, sends=[]), 3)
    trail.finish(task("1", "a"), 4)
    assert (trail.route, trail.status) == (["a", "b"], "done")


async def test_going_back_in_time_leaves_the_first_branch_as_it_was(site, connect):
    await site.start()
    graph = echo(connect(GatewaySaver))
    await graph.ainvoke({"notes": ["a"]}, thread())
    last, before, _ = [each async for each in graph.aget_state_history(thread())]
    fork = await graph.aupdate_state(before.config, {"notes": ["b"]})
    assert await graph.ainvoke(None, fork) == {"notes": ["a", "b", "saw 2"]}
    assert (await graph.aget_state(last.config)).values == {"notes": ["a", "saw 1"]}


@pytest.mark.parametrize("durability", ["async", "exit"])
async def test_a_channel_that_is_stored_as_deltas(site, connect, durability):
    def extend(notes, writes):
        return [*(notes or []), *(each for write in writes for each in write)]

    class Deltas(TypedDict):
        notes: Annotated[list, DeltaChannel(extend, snapshot_frequency=3)]

    await site.start()
    builder = StateGraph(Deltas).add_node("count", lambda state: {"notes": [len(state["notes"])]})
    graph = builder.add_edge(START, "count").compile(checkpointer=connect(GatewaySaver))
    for _ in range(3):
        result = await graph.ainvoke({"notes": ["x"]}, thread(), durability=durability)
    assert result == {"notes": ["x", 1, "x", 3, "x", 5]}
    assert await site.sql("SELECT status FROM runs") == [{"status": "done"}] * 3


async def test_a_long_history_is_listed_page_by_page(site, connect, monkeypatch):
    monkeypatch.setattr("sluiceway.integrations.langgraph.saver.LARGEST_PAGE", 2)
    await site.start()
    saver = connect(GatewaySaver)
    for name in ("t1", "t2", "t1"):
        await echo(saver).ainvoke({"notes": []}, thread(name))
    ids = [each.checkpoint["id"] async for each in saver.alist(None)]
    assert len(set(ids)) == 9 and ids == sorted(ids, reverse=True)
    inputs = await asyncio.to_thread(list, saver.list(thread(), filter={"source": "input"}, limit=2))
    assert [each.metadata["step"] for each in inputs] == [2, -1]


async def test_a_thread_belongs_to_the_end_user_who_began_it(site, connect):
    await site.start()
    saver = connect(GatewaySaver)
    graph = echo(saver)
    await graph.ainvoke({"notes": ["private"]}, thread(user="ann"))

    assert (await graph.aget_state(thread(user="bob"))).values == {}
    with pytest.raises(Refusal, match="No such thread"):
        await graph.ainvoke({"notes": []}, thread(user="bob"))
    bobs = connect(GatewaySaver, user="bob")
    await bobs.adelete_thread("t1")
    assert [each async for each in bobs.alist(None)] == []
    for config in (thread(user="ann"), thread()):
        assert (await graph.aget_state(config)).values == {"notes": ["private", "saw 1"]}


async def test_under_a_run_token_a_graph_adds_its_steps_to_that_run(site, connect):
    await site.start()
    await site.chat("Outer", run="outer", route="help")
    authority = site.gateway.authority
    caller = replace(await authority.identify("acme-key", Tags(run="outer")), run_proven=True)
    saver = connect(GatewaySaver, await authority.token_for(caller, 60))
    await echo(saver).ainvoke({"notes": []}, thread())
    assert await site.sql("SELECT run_id, node FROM steps") == [{"run_id": "outer", "node": "echo"}]
    assert [(each["input"], each["route"]) for each in await recorded_runs(site)] == [("Outer", ["help"])]


async def test_threads_follow_the_policys_state_rules(site, connect):
    site.policy(
        "acme",
        keys=[key_entry("bot-key", agent="bot")],
        state={"read": ["*"], "write": ["*"], "per_user": ["chats"]},
        agents={"bot": {"state": {"read": ["orders"]}}},
    )
    await site.start()
    with pytest.raises(Refusal, match=r"agents\.bot\.state\.read"):
        await connect(GatewaySaver, "bot-key").aget_tuple(thread())
    graph = echo(connect(GatewaySaver, namespace="chats")).with_config(callbacks=[GatewayCallback(site.url)])
    with pytest.raises(Refusal, match="per end user"):
        await graph.ainvoke({"notes": []}, thread())
    results = await asyncio.gather(*(graph.ainvoke({"notes": [u]}, thread(user=u)) for u in ("ann", "bob")))
    assert results == [{"notes": [user, "saw 1"]} for user in ("ann", "bob")]
    assert len(await site.sql("SELECT DISTINCT run_id FROM runs")) == 2


async def test_erasure_and_retention_take_a_thread_whole(either_site, connect):
    site = await either_site.start()
    graph, store = echo(connect(GatewaySaver)), site.gateway.store
    await graph.ainvoke({"notes": ["b"]}, thread("t2", user="bob"))
    one_thread = await row_counts(site)
    await graph.ainvoke({"notes": ["a"]}, thread(user="ann"))
    await erase(store, "acme", "ann")
    assert await row_counts(site) == one_thread

    await graph.ainvoke({"notes": ["old"]}, thread())
    await store.db.write(lambda tx: tx.run("UPDATE langgraph_threads SET at = at - 3 * 86400"))
    await graph.ainvoke({"notes": ["new"]}, thread())
    await expire(store, "acme", days=1)
    assert (await graph.aget_state(thread("t2"))).values == {}
    assert len([each async for each in graph.aget_state_history(thread())]) == 6
    await erase(store, "acme")
    assert await row_counts(site) == [0] * 4


async def test_the_gateway_never_opens_a_pickle(site, connect, tmp_path):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "opened",)

    class Opaque:
        def dumps_typed(self, value):
            return "pickle", pickle.dumps(Touches())

        def loads_typed(self, blob):
            return {"bytes": blob[1]}

    await site.start()
    saver = connect(GatewaySaver, serde=Opaque())
    await echo(saver).ainvoke({"notes": ["a"]}, thread())
    saved = await saver.aget_tuple(thread())
    await site.sql("FROM steps")
    assert not (tmp_path / "opened").exists()
    pickle.loads(saved.metadata["bytes"])
    assert (tmp_path / "opened").exists()


async def test_a_provider_is_never_sent_a_checkpoint(upstream):
    upstream.answer = lambda received: json_reply({"error": "no"}, 404)
    saver = GatewaySaver(upstream.url, "key")
    with pytest.raises(SluicewayError, match="not a Sluiceway gateway"):
        await saver.aput_writes(
            {"configurable": {"thread_id": "t", "checkpoint_id": "1"}}, [("a", 1)], "task"
        )
    saver.close()
    assert [each.raw for each in upstream.requests] == [b""]


@pytest.mark.parametrize(
    "body",
    [b"", b"\xc1", b"\x91" * 100_000, msgspec.msgpack.encode({"namespace": "n", "thread": "t", "id": "\0"})],
    ids=len,
)
async def test_a_malformed_body_is_refused(site, body):
    await site.start()
    for name in ("put", "writes", "find", "store"):
        assert (await site.request("POST", f"/v1/langgraph/{name}", body)).status == 400
        assert (await site.request("POST", f"/v1/langgraph/{name}", body, key="other")).status == 401


async def test_an_edit_of_the_state_is_a_run_only_if_a_node_goes_on_from_it(site, connect):
    await site.start()
    graph = chain(connect(GatewaySaver), a=lambda state: None, b=lambda state: None)
    await graph.ainvoke({"notes": []}, thread())
    for node in ("b", "a", "a"):
        await graph.aupdate_state(thread(), {"notes": ["edit"]}, as_node=node)
    assert await site.sql("SELECT route FROM runs") == [{"route": ["a", "b"]}]
    await graph.ainvoke(None, thread())
    assert await site.sql("SELECT status, route FROM runs ORDER BY started_at") == [
        {"status": "done", "route": route} for route in (["a", "b"], ["b"])
    ]


async def test_a_replay_passes_over_its_runs(site, connect):
    site.configure(graphs={"support": supervisor()})
    await site.start()
    await ask(site, "Hello")
    await echo(connect(GatewaySaver)).ainvoke({"notes": []}, thread())

    report = (await command(site, "eval", "replay", "--json")).json

    assert (len(await site.sql("FROM runs")), report["replayed"], report["unavailable"]) == (2, 1, 0)
