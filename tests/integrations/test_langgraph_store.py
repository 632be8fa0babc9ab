import asyncio
import time
from types import SimpleNamespace
from typing import TypedDict

import pytest
from langgraph.config import get_store
from langgraph.graph import START, StateGraph
from langgraph.store.memory import InMemoryStore

from sluiceway.integrations.langgraph import GatewayStore
from sluiceway.policy.erasure import erase
from sluiceway.store.errors import Refusal
from tests.support.environment import files_holding
from tests.support.site import eventually, key_entry

ITEMS = [
    (("docs",), "a/b", {"n": 1, "tags": ["x"]}),
    (("docs", "a"), "b", {"n": 2, "about": {"lang": "zh"}}),
    (("docs", "a/c", "%2F"), "k", {"n": 3}),
    (("docs", "ab"), "k", {"n": 4}),
    (("记忆", "a"), "订单", {"n": 5, "text": "已发货"}),
]


def exercise(store):
    for item in [*ITEMS, (("gone",), "k", {"n": 0})]:
        store.put(*item)
    for _ in range(2):
        store.delete(("gone",), "k")
    filters = [
        None,
        {"n": {"$gte": 2, "$lt": 5}},
        {"n": {"$ne": 1}},
        {"about": {"lang": "zh"}},
        {"tags": ["x"]},
    ]
    searches = [
        store.search(prefix, filter=wanted, **page)
        for prefix in [(), ("docs",), ("docs", "a"), ("none",)]
        for wanted in filters
        for page in [{}, {"limit": 2, "offset": 1}]
    ]
    listings = [
        {},
        {"max_depth": 1},
        {"prefix": ("*", "a")},
        {"suffix": ("a",)},
        {"prefix": ("docs",), "offset": 1, "limit": 2},
    ]
    return (
        [store.get(namespace, key).value for namespace, key, _ in ITEMS],
        store.get(("gone",), "k"),
        [[(each.namespace, each.key, each.value) for each in found] for found in searches],
        # The in-memory store goes on listing a namespace that has been emptied.
        [[each for each in store.list_namespaces(**options) if each != ("gone",)] for options in listings],
    )


async def test_it_answers_as_langgraphs_own_store_does(either_site, connect):
    await either_site.start()
    assert await asyncio.to_thread(exercise, connect(GatewayStore)) == exercise(InMemoryStore())


async def test_items_are_sealed_and_are_the_tenants_own(site, connect):
    await site.start()
    acme, globex, secret = connect(GatewayStore), connect(GatewayStore, "globex-key"), "canary-41d"
    await acme.aput((secret, secret), secret, {"v": secret})
    first = await acme.aget((secret, secret), secret)
    await acme.aput((secret, secret), secret, {"v": 2})
    second = await acme.aget((secret, secret), secret)
    assert second.created_at == first.created_at < second.updated_at
    assert await globex.aget((secret, secret), secret) is None
    assert await globex.asearch(()) == await globex.alist_namespaces() == []
    assert files_holding(site.folder, secret) == []


async def test_grants_quota_and_lifetimes_apply(site, connect):
    site.policy(
        "acme",
        keys=[key_entry("bot-key", agent="bot")],
        state={"read": ["*"], "write": ["*"], "max_bytes": 2000},
        agents={"bot": {"state": {"read": ["orders"], "write": []}}},
    )
    await site.start()
    owner, bot = connect(GatewayStore), connect(GatewayStore, "bot-key")
    for root in ("orders", "salaries"):
        await owner.aput((root,), "k", {})
    assert [each.namespace for each in await bot.asearch(())] == await bot.alist_namespaces() == [("orders",)]
    for refused in (bot.aget(("salaries",), "k"), bot.asearch(("salaries",)), bot.adelete(("orders",), "k")):
        with pytest.raises(Refusal, match=r"agents\.bot\.state"):
            await refused
    with pytest.raises(Refusal, match="quota"):
        await owner.aput(("orders",), "big", {"v": "x" * 2000})

    await owner.aput(("brief",), "k", {}, ttl=0.002)

    async def has_gone():
        return await owner.alist_namespaces() == [("orders",), ("salaries",)]

    await eventually(has_gone)


async def test_a_read_begins_an_items_lifetime_again(site, connect, monkeypatch):
    site.policy("acme", state={"read": ["*"], "write": ["*"]})
    await site.start()
    store, began = connect(GatewayStore), time.time()
    for key in ("got", "found", "peeked", "passed over"):
        await store.aput(("notes",), key, {"key": key}, ttl=60)

    monkeypatch.setattr("sluiceway.policy.state.time", SimpleNamespace(time=lambda: began + 3000))
    assert await store.aget(("notes",), "got")
    assert await store.aget(("notes",), "peeked", refresh_ttl=False)
    assert await store.asearch(("notes",), filter={"key": "found"})

    monkeypatch.setattr("sluiceway.policy.state.time", SimpleNamespace(time=lambda: began + 6000))
    assert [each.key for each in await store.asearch(("notes",))] == ["found", "got"]


async def test_inside_a_graph_each_end_user_has_their_own_memories(site, connect):
    site.policy("acme", state={"read": ["*"], "write": ["*"], "per_user": ["memories"]})
    await site.start()

    class Fact(TypedDict):
        fact: str
        known: list

    async def remember(state):
        await get_store().aput(("memories",), state["fact"], {})
        return {"known": [each.key for each in await get_store().asearch(())]}

    graph = (
        StateGraph(Fact).add_node(remember).add_edge(START, "remember").compile(store=connect(GatewayStore))
    )

    async def tell(user, fact):
        return (await graph.ainvoke({"fact": fact}, {"configurable": {"sluiceway_user": user}}))["known"]

    assert [await tell("ann", "a"), await tell("bob", "b"), await tell("ann", "c")] == [
        ["a"],
        ["b"],
        ["a", "c"],
    ]
    await erase(site.gateway.store, "acme", "ann")
    assert [await tell("ann", "d"), await tell("bob", "e")] == [["d"], ["b", "e"]]
