"""The processes of stdio servers: sharing them, and ending them."""

import asyncio
import json

import psutil
import pytest

from sluiceway.gateway.mcp.messages import CAPABILITIES_KEY, FIRST_STATELESS, LISTEN, VERSION_KEY
from tests.gateway.mcp.scripted import OLD_SERVER, call, initialize, message, post, refusal, value_of
from tests.support.mcp_servers import COMMAND, connect
from tests.support.site import Site, eventually


@pytest.fixture
def site(site):
    site.configure(mcp={"crm": {"command": OLD_SERVER, "env": {"CRM_REGION": "eu"}}})
    return site


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def stream(site, session, body=None):
    headers = site.headers() | {"mcp-session-id": session}
    return site.http.request("POST" if body else "GET", f"{site.url}/mcp/crm", json=body, headers=headers)


async def next_message(response):
    while not (line := await response.content.readline()).startswith(b"data:"):
        assert line, "the stream has ended"
    return json.loads(line[5:])


async def test_each_tenant_has_one_process_without_the_gateways_secrets(site, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    await site.start()
    calls = [call(site, "echo", {"n": n}, key="globex-key" if n % 2 else "acme-key") for n in range(20)]
    found = [value_of(each) for each in await asyncio.gather(*calls)]
    assert [each["n"] for each in found] == list(range(20))  # though they all had the id 1
    pids = {(each["env"]["SLUICEWAY_TENANT"], each["pid"]) for each in found}
    assert len(pids) == len(dict(pids)) == len({pid for _, pid in pids}) == 2
    assert "OPENAI_API_KEY" not in found[0]["env"]
    assert (found[0]["env"]["CRM_REGION"], found[0]["cwd"]) == ("eu", str(site.folder))
    await site.stop()
    assert all(has_ended(pid) for _, pid in pids)


async def test_a_long_message_passes(site):
    await site.start()
    assert value_of(await call(site, "echo", {"text": "字\n" * 100_000}))["text"] == "字\n" * 100_000


async def test_an_idle_process_ends_with_its_children_and_its_sessions_go_on(site):
    site.configure(mcp={"crm": {"command": OLD_SERVER, "idle": 0.05}})
    await site.start()
    session = await initialize(site)
    child = value_of(await call(site, "child", session=session))
    await eventually(lambda: has_ended(child))
    assert value_of(await call(site, "echo", {"n": 1}, session=session))["n"] == 1


async def test_a_dead_or_stuck_process_is_replaced(site, caplog):
    site.configure(
        mcp={"crm": {"command": OLD_SERVER, "timeout": 2}, "gone": {"command": ["no-such-program"]}}
    )
    await site.start()
    assert refusal(await call(site, "echo", server="gone")) == "upstream_unreachable"
    assert refusal(await call(site, "crash")) == "upstream_broken"
    await eventually(lambda: "the database is gone" in caplog.text)
    stuck = value_of(await call(site, "echo"))["pid"]
    assert refusal(await call(site, "hang")) == "upstream_timeout"
    assert value_of(await call(site, "echo"))["pid"] != stuck
    await eventually(lambda: has_ended(stuck))
    await site.assert_books_balance()


async def test_a_new_client_falls_back_to_an_old_server_without_a_process_each_time(site, monkeypatch):
    started, start = [], asyncio.create_subprocess_exec
    monkeypatch.setattr(
        asyncio, "create_subprocess_exec", lambda *a, **k: started.append(a) or start(*a, **k)
    )
    await site.start()
    for _ in range(3):
        async with connect(site) as client:
            assert client.protocol_version == "2025-06-18"
    assert len(started) == 2


async def test_a_malformed_probe_does_not_turn_a_new_server_into_an_old_one(site):
    site.configure(mcp={"crm": {"command": COMMAND}})
    await site.start()
    headers = {"mcp-protocol-version": "2026-07-28", "mcp-method": "server/discover"}
    assert (await post(site, message("server/discover", _meta={"a": 1}), headers=headers)).status == 400
    async with connect(site) as client:
        assert client.protocol_version == "2026-07-28"


async def test_a_question_is_never_put_to_a_client_that_it_may_not_be_for(site):
    await site.start()
    first, second = await initialize(site), await initialize(site)
    hold = message("tools/call", name="hold", arguments={"n": 1}, _meta={"progressToken": "mine"})
    async with stream(site, first, hold) as held:
        assert (await next_message(held))["params"] == {"progressToken": "mine"}
        assert value_of(await call(site, "ask", session=second))["code"] == -32601
        await call(site, "echo", session=second)
        assert value_of((await next_message(held))["result"]) == {"n": 1}


async def test_an_answer_may_arrive_at_another_replica(site, upstream, tmp_path):
    other = Site(tmp_path / "other", upstream)
    other.config_path = site.config_path
    await site.start()
    try:
        await other.start()
        session = await initialize(other)
        async with stream(site, session, message("tools/call", name="ask")) as asking:
            answer = {
                "jsonrpc": "2.0",
                "id": (await next_message(asking))["id"],
                "result": {"action": "accept"},
            }
            assert (await post(other, answer, session)).status == 202
            assert value_of((await next_message(asking))["result"]) == {"action": "accept"}
    finally:
        await other.close()


async def test_notifications_reach_their_subscribers_and_do_not_delay_a_shutdown(site):
    await site.start()
    first, second = await initialize(site), await initialize(site)
    await post(site, message("resources/subscribe", uri="file:///a"), first)
    async with stream(site, first) as subscribed, stream(site, second) as other:
        await call(site, "echo")
        assert (await next_message(subscribed))["method"] == "notifications/resources/updated"
        assert (await next_message(other))["method"] == "notifications/tools/list_changed"
        await asyncio.wait_for(site.stop(), 10)
        assert await other.read() == b"\n"


async def test_a_subscription_that_the_server_ends_is_ended_for_its_client(site):
    await site.start()
    meta = {VERSION_KEY: FIRST_STATELESS, CAPABILITIES_KEY: {}}
    body = {"jsonrpc": "2.0", "id": "a", "method": LISTEN, "params": {"_meta": meta, "notifications": {}}}
    headers = {"mcp-protocol-version": FIRST_STATELESS, "mcp-method": LISTEN}

    reply = await asyncio.wait_for(site.request("POST", "/mcp/crm", body, headers=headers), 10)

    assert (reply.json["id"], reply.json["result"]["resultType"]) == ("a", "complete")
