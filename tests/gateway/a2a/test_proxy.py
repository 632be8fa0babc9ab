"""The official client, through the gateway, to an agent built on the official SDK."""

import asyncio
import json
import re

import pytest
from a2a.types import (
    CancelTaskRequest,
    GetExtendedAgentCardRequest,
    GetTaskRequest,
    Part,
    SubscribeToTaskRequest,
    TaskState,
)
from a2a.utils.errors import TaskNotFoundError

from tests.support.a2a_agents import DIALECTS, answer_of, asking, collect, task_of
from tests.support.site import eventually
from tests.support.upstream import json_reply

CARD = "/a2a/help/.well-known/agent-card.json"


def urls_in(raw):
    return set(re.findall(r'(?:https?://|127\.0\.0\.1)[^"]*', raw.decode()))


async def test_every_url_in_the_card_is_the_gateways_and_works(town, site):
    agent = await town.agent("help")
    await site.start()
    card = await site.request("GET", CARD)
    assert urls_in(card.raw) == {f"{site.url}/a2a/help"}
    assert [
        (i["protocolBinding"], i["protocolVersion"]) for i in card.json["supportedInterfaces"]
    ] == DIALECTS
    assert list(card.json["securitySchemes"]) == ["sluiceway"]
    for dialect in DIALECTS:
        client = await town.client("help", dialect)
        [reply] = await collect(client.send_message(asking("订单 7?")))
        assert answer_of(reply.task) == "You said: 订单 7?"
        assert answer_of(await client.get_task(GetTaskRequest(id=reply.task.id))) == "You said: 订单 7?"
        with pytest.raises(TaskNotFoundError):
            await client.get_task(GetTaskRequest(id="invented"))
        extended = await client.get_extended_agent_card(GetExtendedAgentCardRequest())
        assert {each.url for each in extended.supported_interfaces} == {f"{site.url}/a2a/help"}
    assert {"/inner/rpc", "/inner/rest/message:send", "/inner/rest/v1/message:send"} < set(agent.paths)
    again = await site.request("GET", CARD, headers={"if-none-match": card.headers["etag"]})
    assert again.status == 304


async def test_events_arrive_each_as_it_is_produced(town, site, dialect):
    seen = asyncio.Queue()

    async def stepwise(turn):
        await seen.get()
        await turn.add_artifact([Part(text="one")], artifact_id="a")
        await seen.get()
        await turn.complete()

    await town.agent("help", stepwise)
    await site.start()
    kinds = []
    async for event in (await town.client("help", dialect, streaming=True)).send_message(asking("Go")):
        kinds.append(event.WhichOneof("payload"))
        seen.put_nowait(None)  # the agent goes on only once the client has the last event
    assert kinds == ["task", "artifact_update", "status_update"]
    [row] = await site.calls("kind, alias, endpoint, status, error, cost_usd")
    assert list(row.values()) == ["a2a", "help", "SendStreamingMessage", 200, None, 0]


async def test_a_stream_is_an_event_stream(town, site):
    await town.agent("help")
    await site.start()
    reply = await town.send("help", method="SendStreamingMessage")
    assert reply.headers["content-type"].startswith("text/event-stream")
    assert [each["id"] for each in reply.events] == [7, 7, 7]


async def test_a_long_task_is_polled_followed_and_cancelled_within_one_run(town, site, dialect):
    async def endless(turn):
        await turn.start_work()
        await asyncio.Event().wait()

    agent = await town.agent("help", endless)
    site.policy("acme", limits={"run_calls": 1})
    await site.start()
    client = await town.client("help", dialect)
    [reply] = await collect(client.send_message(asking("Go", {"return_immediately": True})))
    task_id = reply.task.id
    assert (await client.get_task(GetTaskRequest(id=task_id))).status.state == TaskState.TASK_STATE_WORKING
    events = (await town.client("help", dialect, streaming=True)).subscribe(
        SubscribeToTaskRequest(id=task_id)
    )
    assert (await anext(events)).task.id == task_id
    cancelled = await client.cancel_task(CancelTaskRequest(id=task_id))
    assert cancelled.status.state == TaskState.TASK_STATE_CANCELED and agent.cancelled == [task_id]
    assert (await collect(events))[-1].status_update.status.state == TaskState.TASK_STATE_CANCELED
    assert await site.sql("SELECT route, calls FROM runs") == [{"route": ["help"], "calls": 4}]


async def test_a_drain_lets_a_task_be_read_and_no_new_one_begin(town, site):
    await town.agent("help", lambda turn: turn.answer("Done."))
    await site.start()
    task = (await town.send("help")).json["result"]["task"]
    site.gateway.server.is_draining = True
    assert (await town.rpc("help", "GetTask", {"id": task["id"]})).json["result"]["id"] == task["id"]
    assert (await town.send("help")).status == 503


async def test_calls_go_only_to_the_configured_origin(town, site, upstream):
    agent = await town.agent("help")
    for interface in agent.card.supported_interfaces:
        interface.url = interface.url.replace(agent.url, upstream.origin)
    await site.start()
    assert answer_of(task_of(await town.send("help"))) == "You said: Hello?"
    assert upstream.requests == []


async def test_an_endpoint_in_the_config_works_with_a_card_at_the_root_or_none(town, site, upstream):
    agent = await town.agent("help")
    message = {"jsonrpc": "2.0", "id": 7, "result": {"message": {"parts": [{"text": "Hi"}]}}}
    upstream.answer = lambda got: json_reply(message) if got.path == "/rpc" else json_reply({}, 404)
    site.configure(
        agents={"help": {"url": f"{agent.url}/inner/rpc"}, "bare": {"url": f"{upstream.origin}/rpc"}}
    )
    await site.start()
    assert answer_of(task_of(await town.send("help"))) == "You said: Hello?"
    assert (await town.send("bare")).json == message


@pytest.mark.parametrize(
    ("entry", "card_at", "declared", "called"),
    [
        ({"url": "/b"}, "/.well-known/agent-card.json", "ORIGIN/a", "/b"),
        ({"url": "/b"}, "/b/.well-known/agent-card.json", "http://inside:80/rpc", "/b/rpc"),
        ({"url": "/b"}, "/b/.well-known/agent.json", "ORIGIN/rpc", "/rpc"),
        (
            {"url": "", "card": "/.well-known/agent.json/b"},
            "/.well-known/agent.json/b",
            "http://inside/a2a/b",
            "/a2a/b",
        ),
        ({"url": "/"}, "/.well-known/agent.json", "/a2a", "/a2a"),
    ],
)
async def test_the_endpoint_is_found_on_a_server_with_several_agents(
    town, site, upstream, entry, card_at, declared, called
):
    card = {"url": declared.replace("ORIGIN", upstream.origin)}
    upstream.answer = lambda got: json_reply(card if got.path == card_at else {})
    site.configure(agents={"help": entry | {"url": upstream.origin + entry["url"]}})
    await site.start()
    await town.send("help")
    assert [each.path for each in upstream.requests if each.method == "POST"] == [called]


async def test_the_agent_gets_unknown_fields_its_own_key_and_no_tenants(town, site, upstream):
    card = {"supportedInterfaces": [{"url": "http://inside/x", "protocolBinding": "JSONRPC", "tenant": "eu"}]}
    upstream.script(json_reply(card), json_reply({"result": {"message": {"parts": [{"text": "Hi"}]}}}))
    site.configure(agents={"help": {"url": upstream.origin, "api_key": "agents-own"}})
    await site.start()
    trace = f"00-{'a' * 32}-{'b' * 16}-01"
    headers = {"traceparent": trace, "tracestate": "k=v", "cookie": "acme-key", "a2a-extensions": "urn:x"}
    await town.send("help", fields={"novel": {"a": 1}}, params={"tenant": "other"}, headers=headers)
    sent, [row] = upstream.requests[-1], await site.calls()
    assert (sent.path, sent.body["params"]["tenant"]) == ("/x", "eu")
    assert sent.body["params"]["message"]["novel"] == {"a": 1}
    assert sent.headers["authorization"] == "Bearer agents-own" and "acme-key" not in json.dumps(sent.headers)
    assert sent.headers["traceparent"] == f"00-{'a' * 32}-{row['span_id']}-01"
    assert (sent.headers["tracestate"], sent.headers["a2a-extensions"]) == ("k=v", "urn:x")


async def test_spring_ai_alibabas_client_needs_no_headers_and_its_key_is_never_logged(town, site):
    agent = await town.agent("help")
    await site.spawn(SLUICEWAY_LOG_LEVEL="debug")
    card = (await site.request("GET", "/a2a/help/key/acme-key/.well-known/agent.json", key=None)).json
    assert card["preferredTransport"] == "JSONRPC" and card["securitySchemes"]["sluiceway"]["type"] == "http"
    message = {
        "kind": "message",
        "messageId": "1",
        "role": "user",
        "parts": [{"kind": "text", "text": "你好"}],
    }
    params = {"message": message, "metadata": {"threadId": "t1", "userId": "u1"}}
    body = {"jsonrpc": "2.0", "id": "1", "method": "message/send", "params": params}
    path = card["url"].removeprefix(site.url)
    assert answer_of((await site.request("POST", path, body, key=None)).json["result"]) == "You said: 你好"
    streamed = await site.request("POST", path, body | {"method": "message/stream"}, key=None)
    assert [each["result"]["kind"] for each in streamed.events] == [
        "task",
        "artifact-update",
        "status-update",
    ]
    assert (await site.request("POST", "/a2a/help/key/wrong-secret", body, key=None)).status == 401
    assert (await site.request("POST", "/a2a/hlep/key/acme-key", body, key=None)).status == 404
    await site.stop()
    assert "acme-key" not in str([turn.headers for turn in agent.turns]) + site.log_path.read_text()
    stored = b"".join(each.read_bytes() for each in site.data.rglob("*") if each.is_file())
    assert b"/key/" not in stored and b"wrong-secret" not in stored + site.log_path.read_bytes()


async def test_a_tenant_lists_what_it_may_call_and_the_registry_reloads(town, site):
    await town.agent("help")
    await town.agent("billing")
    members = {"a": {"description": "A", "model": "fast"}}
    site.configure(graphs={"support": {"supervisor": {"model": "fast", "members": members}}})
    site.configure(public_url="https://gateway.example/")
    site.policy("globex", allow={"agents": ["help"]})
    await site.start()

    async def names(key):
        return [each["name"] for each in (await site.request("GET", "/a2a", key=key)).json["agents"]]

    assert await names("acme-key") == ["help", "billing", "support"]
    [listed] = (await site.request("GET", "/a2a", key="globex-key")).json["agents"]
    assert listed["card"] == f"https://gateway.example{CARD}"
    for name in ("billing", "support"):
        assert (await town.send(name, key="globex-key")).status == 403
        assert (await site.request("GET", CARD.replace("help", name), key="globex-key")).status == 403
    assert (await site.request("GET", CARD, key=None)).status == 401
    await town.agent("售后")

    async def has_reloaded():
        return "售后" in await names("acme-key")

    await eventually(has_reloaded)
    assert answer_of(task_of(await town.send("售后"))) == "You said: Hello?"
