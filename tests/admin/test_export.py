"""An export has everything that is stored about a person, and nothing of anybody else's."""

import asyncio
import json
from urllib.parse import quote

import aiohttp
import pytest
from langgraph.graph import START, MessagesState, StateGraph

from sluiceway.integrations.langgraph import GatewaySaver, GatewayStore
from sluiceway.policy import user_export
from sluiceway.policy.end_users import find_user
from sluiceway.policy.erasure import erase
from sluiceway.policy.user_export import LEFT_OUT, SEALED, export_user, sections
from sluiceway.store.schema import byte_columns, dependants, tables_with
from tests.support.admin import OPEN, admin
from tests.support.upstream import Say

MEMBERS = {"refunds": {"description": "Money", "model": "fast", "approval": True}}
TOOLS = {"pay": {"approval": True, "targets": ["to"]}, "look_up": {"untrusted": True}}
PHOTO = "https://example.com/parcel.png"
TABLES = {each.table for each in sections()}


def test_no_table_is_forgotten():
    """A table that holds something of a person needs `tenant` and `user_id`, or a cascade from one that has
    them. Export and erasure then find it. Any other table needs a reason in `LEFT_OUT`.
    """
    erased = tables_with("tenant", "user_id")
    assert erased.union(*map(dependants, erased)) >= TABLES
    assert tables_with() - TABLES == LEFT_OUT.keys()
    assert erased & LEFT_OUT.keys() == {"user_keys"}


def test_no_sealed_column_is_forgotten():
    """Add a new one to `SEALED`, and make `leave_traces` fill it, which shows that it opens."""
    assert {
        f"{table}.{column}" for table in TABLES - {"records"} for column in byte_columns(table)
    } == SEALED.keys()


async def leave_traces(site, word, user, key="acme-key"):
    async def post(path, body, method="POST", **tags):
        reply = await site.request(method, path, body, **{"key": key, "user": user} | tags)
        assert reply.status < 300, reply.raw
        return reply.json

    await post(
        "/v1/responses", {"model": "fast", "input": f"{word} {word}@example.com"}, run=f"r-{len(word)}"
    )
    await post("/v1/state/orders/" + word, f"{word} in state", "PUT")
    site.upstream.script(Say(tools=[("look_up", {"order": word})]))
    tools = [{"type": "function", "function": {"name": "look_up", "parameters": {"type": "object"}}}]
    await site.chat(word, body={"tools": tools}, key=key, user=user)
    site.upstream.script(Say(tools=[("pay", {"to": f"{word} held"})]))
    assert (await site.chat(f"Pay {word}", key=key, user=user, run=f"h-{len(word)}")).status == 403

    site.upstream.script(Say(tools=[("refunds", {"task": word})]))
    parts = [{"type": "text", "text": word}, {"type": "image_url", "image_url": {"url": PHOTO}}]
    await site.chat(
        parts, body={"model": "graph/support"}, key=key, user=user, run=f"g-{len(word)}", thread=word
    )
    paused = await post(f"/v1/runs/g-{len(word)}", None, "GET")
    approval = paused["approvals"][0]["id"]
    await post(
        f"/v1/runs/{paused['id']}/approvals/{approval}", {"approve": True}, key=key.replace("key", "ops")
    )
    await post(f"/v1/threads/{word}/messages", {"role": "assistant", "content": f"{word} by hand"})
    await post("/v1/feedback", {"run": paused["id"], "expected": ["refunds"]})

    async def note(state, store):
        await store.aput(("notes",), "last", {"text": f"{word} in the store"})
        return {"messages": [("ai", f"{word} in a checkpoint")]}

    link = {"url": site.url, "api_key": key}
    graph = StateGraph(MessagesState).add_node(note).add_edge(START, "note")
    app = graph.compile(GatewaySaver(**link, user=user), store=GatewayStore(**link, user=user))
    await app.ainvoke({"messages": [word]}, {"configurable": {"thread_id": word}})


async def start(site):
    site.configure(graphs={"support": {"supervisor": {"model": "fast", "members": MEMBERS}}})
    for tenant in "acme", "globex":
        site.policy(
            tenant,
            pii={"upstream": "reversible"},
            state=OPEN["state"],
            tools=TOOLS,
            approval_wait=0,
            billing={"currency": "CNY", "rate": 7},
        )
    return await site.start()


async def test_an_export_has_all_that_erasure_removes_and_nothing_of_others(either_site, monkeypatch):
    monkeypatch.setattr(user_export, "PAGE_ROWS", 3)
    site = await start(either_site)
    await leave_traces(site, "marzipan", "ann")
    await leave_traces(site, "pomegranate", "bo")
    await leave_traces(site, "gooseberry", "ann", "globex-key")
    await site.chat("I want a persimmon")
    await site.gateway.redactor.flush()
    # Stalled to the end, or else recovery might mask it before the export, or between the two counts.
    monkeypatch.setattr("sluiceway.redaction.unmasked.remove", lambda *_: set())
    await site.chat("not masked yet", user="ann")
    await site.gateway.redactor.flush()

    reply = await admin(site, "GET", "tenants/acme/users/ann")

    data, text = reply.json["data"], reply.raw.decode()
    filled = {
        f"{name}.{column}"
        for name, rows in data.items()
        for row in rows
        for column in row
        if row[column] is not None
    }
    assert SEALED.keys() - filled == set()
    for said in "in state", "in the store", "in a checkpoint", "by hand", "held":
        assert f"marzipan {said}" in text
    assert "marzipan@example.com" in str(data["vault"]) and "not masked yet" in str(data["unmasked"])
    assert "marzipan" in str(data["messages"]) and data["ledger"] and data["label_updates"]
    bo = await find_user(site.gateway.store, "acme", "bo")
    assert [each for each in ("pomegranate", "gooseberry", "persimmon", "globex", bo) if each in text] == []
    assert "0.00014" not in text and "cost_usd" not in text and '"charge":"0.00098' in text
    assert "acme-ops" not in str(data["audit"])

    async def counts():
        tables = sorted(tables_with() - LEFT_OUT.keys() - {"records"})
        found = {name: (await site.table(f"SELECT count(*) FROM {name}"))[0][0] for name in tables}
        return found | dict(await site.table("SELECT kind, count(*) FROM records GROUP BY kind"))

    before = await counts()
    assert (await admin(site, "DELETE", "tenants/acme/users/ann")).status == 200
    after, staying = await counts(), ("ledger", "audit")
    assert {name: before.get(name, 0) - after.get(name, 0) for name in data if name not in staying} == {
        name: len(rows) for name, rows in data.items() if name not in staying
    }


@pytest.mark.parametrize("upstream_pii", ["allow", "mask", "reversible"])
async def test_people_who_share_a_run_get_only_their_own_values(site, upstream_pii):
    site.policy("acme", pii={"upstream": upstream_pii})
    await site.start()
    people = [f"person{n}" for n in range(6)]
    await asyncio.gather(*(site.chat(f"I am {each}@example.com", user=each, run="room") for each in people))
    await site.gateway.redactor.flush()
    for person in people:
        text = (await admin(site, "GET", f"tenants/acme/users/{person}")).raw.decode()
        assert [each for each in people if f"{each}@" in text] == [person]


async def test_any_name_can_be_exported_and_erased(site):
    await site.start()
    names = "a/b", "a", "auth0|1 2", "李雷+x@example.com", "50%2F?#", "123", "x" * 300
    for number, name in enumerate(names):
        await site.chat(f"marzipan{number}", body={"user": name})
    for number, name in enumerate(names):
        path = f"tenants/acme/users/{quote(name, safe='')}"
        exported = await admin(site, "GET", path)
        assert exported.json["user"] == name
        assert [n for n in range(len(names)) if f"marzipan{n}".encode() in exported.raw] == [number]
        assert [(await admin(site, "DELETE", path)).status for _ in range(2)] == [200, 404]


async def test_an_export_that_an_erasure_overtakes_does_not_look_whole(site, monkeypatch):
    await site.start()
    await site.chat("marzipan", user="ann")

    async def overtaken(store, *whose):
        async for piece in export_user(store, *whose):
            if b'"messages"' in piece:
                await erase(store, "acme", "ann")
            yield piece

    monkeypatch.setattr("sluiceway.gateway.admin.api.users.export_user", overtaken)
    with pytest.raises((aiohttp.ClientPayloadError, json.JSONDecodeError)):
        (await admin(site, "GET", "tenants/acme/users/ann")).json  # noqa: B018
