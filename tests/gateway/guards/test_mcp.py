"""Held calls over MCP, with the official SDK on both sides."""

import asyncio
import re

import pytest
from mcp import types

from tests.support.mcp_servers import connect, crm, over_http
from tests.support.site import eventually
from tests.support.talk import Talk, tool
from tests.support.upstream import Say

SEVEN = "refund", {"invoice": 7}
FLOW = {"find_invoice": {"untrusted": True}, "refund": {"targets": ["invoice"]}}


@pytest.fixture
async def seen(site):
    async with over_http(crm(calls := [])) as url:
        site.configure(mcp={"crm": {"url": url}})
        yield calls


def held_id(result):
    assert result.is_error and result.meta["dev.sluiceway/error"] == "approval_required"
    return re.search(r"apr_\w+", result.content[0].text)[0]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_an_approved_call_runs_once(site, seen, mode):
    await site.start()
    async with connect(site, mode=mode) as client:
        approval = held_id(await client.call_tool(*SEVEN))
        assert held_id(await client.call_tool(*SEVEN)) == approval == (await site.approve_next())["id"]
        assert held_id(await client.call_tool("refund", {"invoice": 8})) != approval
        assert seen == []
        results = await asyncio.gather(*(client.call_tool(*SEVEN) for _ in range(4)))
    assert (sum(not each.is_error for each in results), seen) == (1, [("refund", 7)])


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_call_that_asks_for_input_is_approved_once(site, seen, mode):
    site.guard(tools={"close_account": {"approval": True}}, approval_wait=60)
    await site.start()

    async def give_reason(context, params):
        return types.ElicitResult(action="accept", content={"reason": "搬家"})

    async with connect(site, mode=mode, elicitation_callback=give_reason) as client:
        result, _ = await asyncio.gather(client.call_tool("close_account"), site.approve_next())
    assert result.content[0].text == "Closed: 搬家"
    assert await site.table("SELECT status FROM held_calls") == [("used",)]


@pytest.mark.parametrize(
    ("name", "body"), [("refund", {}), ("mcp__crm__refund", {"user": "ann"}), ("crm_refund", {"user": "ann"})]
)
async def test_an_action_in_a_reply_and_over_mcp_is_asked_about_once(site, seen, upstream, name, body):
    await site.start()
    upstream.script(Say(tools=[(name, SEVEN[1])]))
    await site.chat(body=body)
    await site.approve_next()
    assert (await site.chat(body=body)).status == 200
    async with connect(site) as client, connect(site, key="acme-other") as other:
        assert held_id(await other.call_tool(*SEVEN))
        assert not (await client.call_tool(*SEVEN)).is_error
        assert held_id(await client.call_tool(*SEVEN))
    assert seen == [("refund", 7)]


async def test_a_call_that_a_budget_refuses_keeps_its_approval(site, seen):
    site.guard(tools={"refund": {"approval": True, "price": 1}}, budget={"run": 0.5})
    await site.start()
    async with connect(site) as client:
        await client.call_tool(*SEVEN)
        await site.approve_next()
        assert "budget" in (await client.call_tool(*SEVEN)).content[0].text
    assert (seen, await site.table("SELECT status FROM held_calls")) == ([], [("released",)])


async def test_flow_rules_hold_a_call_in_its_run(site, seen):
    site.guard(tools=FLOW)
    await site.start()
    await site.chat("退7号发票", run="r1")
    async with connect(site, tags={"run": "r1"}) as client, connect(site, tags={"run": "r2"}) as other:
        await client.call_tool("refund", {"invoice": 1})
        await client.call_tool("find_invoice", {"customer": "Ann"})
        assert held_id(await client.call_tool("refund", {"invoice": 2}))
        await client.call_tool(*SEVEN)
        await other.call_tool("refund", {"invoice": 3})
    assert [invoice for tool, invoice in seen if tool == "refund"] == [1, 7, 3]


async def test_calls_in_no_known_run_count_as_one_run(site, seen, upstream):
    site.guard(tools=FLOW)
    await site.start()
    async with connect(site) as client:
        await client.call_tool("find_invoice", {"customer": "Ann"})
        assert held_id(await client.call_tool("refund", {"invoice": 2}))
        upstream.script(Say(tools=[SEVEN]))
        await site.chat("Refund 7", body={"user": "ann"})
        assert not (await client.call_tool(*SEVEN)).is_error


@pytest.mark.parametrize("entry", ["refund", "mcp__crm__refund"])
async def test_a_graphs_call_over_mcp_is_asked_about_once(site, seen, upstream, entry):
    site.guard(tools={entry: {"approval": True}})
    members = {"billing": {"model": "fast", "mcp": ["crm"]}}
    site.configure(graphs={"desk": {"supervisor": {"model": "fast", "members": members}}})
    await site.start()
    upstream.script(Say(tools=[("billing", {"task": "Refund 7"})]), Say(tools=[SEVEN]))
    await site.request("POST", "/v1/runs", {"graph": "desk", "input": "Refund 7"})
    assert seen == []
    assert (await site.approve_next())["tool"] == "refund"
    assert (seen, await site.waiting()) == ([("refund", 7)], [])


async def test_a_held_call_is_answered_with_its_own_run(site, seen):
    await site.start()
    first, later = (Talk(site, text, tools=[tool("refund"), tool("find")]) for text in ("One", "Two"))
    run = await later.ask(("find", {}))
    assert (await later.ask(SEVEN), later.reply.status) == (run, 403)
    assert (await first.ask(SEVEN), first.reply.status) == (await first.ask(SEVEN), 403)


async def test_a_call_that_passed_is_not_held_for_an_equal_one_of_another_run(site, seen):
    site.guard(tools=FLOW)
    await site.start()
    named, other = (Talk(site, text, tools=list(map(tool, FLOW))) for text in ("Refund 7", "Look"))
    for talk in (named, other):
        await talk.ask(("find_invoice", {}))
        await talk.ask(SEVEN)
    assert (named.reply.status, other.reply.status) == (200, 403)
    async with connect(site) as client:
        assert not (await client.call_tool(*SEVEN)).is_error


async def test_a_new_trace_for_each_call_does_not_shed_the_mark(site, seen):
    site.guard(tools=FLOW)
    await site.start()
    first, second = ({"traceparent": f"00-{digit * 32}-{digit * 16}-01"} for digit in "12")
    async with connect(site, headers=first) as reader, connect(site, headers=second) as actor:
        await reader.call_tool("find_invoice", {"customer": "Ann"})
        assert held_id(await actor.call_tool("refund", {"invoice": 2}))


@pytest.mark.parametrize("prefix", ["crm_", "crm-", "crm__", "mcp_crm_", "mcp_crm__"])
async def test_rules_cover_a_tool_that_a_client_offers_under_its_servers_name(site, seen, prefix):
    site.guard(tools=FLOW)
    await site.start()
    tools = [tool(prefix + name) for name in FLOW]
    named, other = (Talk(site, text, tools=tools) for text in ("Refund 7", "Look"))
    for talk in (named, other):
        await talk.ask((f"{prefix}find_invoice", {}))
        await talk.ask((f"{prefix}refund", SEVEN[1]))
    assert (named.reply.status, other.reply.status) == (200, 403)
    async with connect(site) as client:
        assert not (await client.call_tool(*SEVEN)).is_error


async def test_a_name_that_only_ends_like_a_guarded_one_is_not_held(site, seen, upstream):
    await site.start()
    upstream.script(Say(tools=[("check_refund", {})]))
    assert (await site.chat()).status == 200


@pytest.mark.parametrize("entry", ["mcp__crm__refund", "crm_refund", "mcp__crm__*"])
async def test_an_entry_that_names_the_server_holds_a_call_to_that_server_alone(site, entry):
    async with over_http(crm(calls := [])) as url:
        site.configure(mcp={"crm": {"url": url}, "shop": {"url": url}})
        site.guard(tools={entry: {"approval": True}})
        await site.start()
        async with connect(site) as client, connect(site, "shop") as other:
            assert held_id(await client.call_tool(*SEVEN))
            await other.call_tool("refund", {"invoice": 8})
    assert calls == [("refund", 8)]


@pytest.mark.parametrize("tags", [{}, {"run": "r1"}])
async def test_an_observed_approval_lets_each_call_pass_and_is_audited_once(site, seen, upstream, tags):
    site.guard(tools={"refund": {"approval": "observe"}})
    await site.start()
    upstream.script(Say(tools=[SEVEN]))
    assert (await site.chat(**tags)).status == 200
    async with connect(site, tags=tags) as client:
        await client.call_tool(*SEVEN)
        await client.call_tool("refund", {"invoice": 8})
    assert (seen, await site.waiting()) == ([("refund", 7), ("refund", 8)], [])
    rows = await site.sql("SELECT subject, rule FROM audit WHERE action = 'would_hold'")
    assert rows == [{"subject": "tools:refund", "rule": "approval"}] * 2


async def test_an_entry_that_observes_does_not_loosen_one_that_holds(site, seen):
    site.guard(tools={"refund": {"approval": "observe"}, "ref*": {"approval": True}})
    await site.start()
    async with connect(site) as client:
        assert held_id(await client.call_tool(*SEVEN))


async def test_a_held_call_names_the_end_user_of_its_run(site, seen, upstream):
    site.guard(tools={"crm_refund": {"approval": True}})
    await site.start()
    upstream.script(Say(tools=[SEVEN]))
    await site.chat(body={"user": "王芳"})
    async with connect(site) as client:
        assert held_id(await client.call_tool(*SEVEN))
    assert [each["user"] for each in await site.waiting()] == ["王芳"]


@pytest.mark.parametrize("version", ["2025-03-26", "2025-11-25"])
async def test_a_call_that_is_cancelled_while_held_is_not_made_until_it_is_sent_again(site, seen, version):
    site.guard(approval_wait=60)
    await site.start()
    headers = {"accept": "application/json, text/event-stream"}

    def send(method, params, **more):
        body = {"jsonrpc": "2.0", "method": method, "params": params} | more
        return site.request("POST", "/mcp/crm", body, headers=headers)

    hello = {"protocolVersion": version, "capabilities": {}, "clientInfo": {"name": "app", "version": "1"}}
    headers["mcp-session-id"] = (await send("initialize", hello, id=0)).headers["mcp-session-id"]
    await send("notifications/initialized", {})
    call = {"name": "refund", "arguments": SEVEN[1]}
    held = asyncio.ensure_future(send("tools/call", call, id=1))
    await eventually(site.waiting)
    await send("notifications/cancelled", {"requestId": 1})
    await site.approve_next()
    assert (b"cancelled" in (await held).raw, seen) == (True, [])
    await send("tools/call", call, id=2)
    assert seen == [("refund", 7)]


@pytest.mark.parametrize("looser", [{}, {"approval": "observe"}, {"targets": []}])
async def test_passing_looser_rules_in_a_reply_does_not_lift_those_of_the_server(site, seen, looser):
    site.guard(tools={f"crm_{name}": rules for name, rules in FLOW.items()} | {"*": looser})
    await site.start()
    talk = Talk(site, "Look", tools=list(map(tool, FLOW)))
    async with connect(site) as client:
        for call in ("find_invoice", {"customer": "Ann"}), SEVEN:
            await talk.ask(call)
            result = await client.call_tool(*call)
    assert (seen, bool(held_id(result))) == ([("find_invoice", "Ann")], True)
