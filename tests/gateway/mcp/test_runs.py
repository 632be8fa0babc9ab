"""How a call finds its run, and what is recorded of it there."""

import pytest
from agents import Agent, OpenAIChatCompletionsModel, Runner
from agents.mcp import MCPServerStreamableHttp

from sluiceway.policy.identity import Tags
from sluiceway.redaction.placeholders import PLACEHOLDER
from tests.gateway.mcp.scripted import call, message, post
from tests.support.collector import Collector
from tests.support.site import ADMIN_TOKEN, EVERYTHING
from tests.support.upstream import Say

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


async def test_an_unchanged_agents_sdk_app_is_one_run(site, server, upstream):
    upstream.script(Say(tools=[("find_invoice", {"customer": "张伟"})]), Say("Found."))
    await site.start()
    address = {"url": f"{site.url}/mcp/crm", "headers": site.headers()}
    async with MCPServerStreamableHttp(address) as crm:
        agent = Agent("clerk", model=OpenAIChatCompletionsModel("fast", site.openai()), mcp_servers=[crm])
        assert (await Runner.run(agent, "Find my invoice")).final_output == "Found."
    asked, used, answered = await site.calls()
    assert asked["run_id"] == used["run_id"] == answered["run_id"]
    assert (used["kind"], used["parent_id"], used["inferred"]) == ("mcp", asked["call_id"], True)
    assert "mcp find_invoice" in (await site.cli("runs", "show", used["run_id"])).out


@pytest.mark.parametrize(
    ("offered", "meta", "headers", "joins"),
    [
        ("mcp__crm__refund", {}, {}, True),
        ("refund", {"traceparent": TRACEPARENT}, {}, True),
        ("mcp__billing__refund", {}, {}, False),
        ("refund", {}, {"x-sluiceway-run": "other"}, False),
        ("refund", {}, {"authorization": "Bearer globex-key"}, False),
    ],
)
async def test_a_call_joins_the_run_whose_model_asked_for_it(site, scripted, offered, meta, headers, joins):
    scripted.script(Say(tools=[(offered, {"a": 1, "b": 2})]))
    await site.start()
    await site.chat(body={"tools": [{"type": "function", "function": {"name": offered}}]})
    await post(
        site, message("tools/call", name="refund", arguments={"b": 2, "a": 1}, _meta=meta), headers=headers
    )
    asked, used = await site.calls()
    assert (used["run_id"] == asked["run_id"]) == joins


async def test_a_call_with_no_end_user_joins_a_users_run_and_budget(site, scripted):
    rules = {"tools": {"refund": {"price": 1}}, "budget": {"run": 1.5}, "pii": {"upstream": "reversible"}}
    site.policy("acme", allow=EVERYTHING | {"mcp": ["*"]}, **rules)
    await site.start()
    scripted.script(Say(tools=[("refund", {"n": 1}), ("refund", {"n": 2})]))
    asked = await site.chat("I am ann@corp.com", body={"user": "ann"})
    run = asked.headers["x-sluiceway-run"]
    hidden = PLACEHOLDER.search(scripted.requests[0].body["messages"][-1]["content"])[0]

    async def refund(n, **tags):
        reply = await post(site, message("tools/call", name="refund", arguments={"n": n}), **tags)
        return reply.headers["x-sluiceway-run"] == run, reply.json["result"].get("isError", False)

    assert await refund(1, user="bob") == (False, False)
    assert [await refund(1), await refund(2)] == [(True, False), (True, True)]
    calls = await site.calls()
    assert calls[-1]["user_id"] == calls[0]["user_id"] is not None

    scripted.script(Say(tools=[("find", {"who": hidden})]))
    await site.chat("Hi", body={"user": "ann"}, run=run)
    await call(site, "find", {"who": hidden})
    assert scripted.requests[-1].body["params"]["arguments"] == {"who": hidden}
    await call(site, "find", {"who": "ann@corp.com"})
    assert (await site.calls())[-1]["run_id"] == run


async def test_a_call_that_several_end_users_wait_for_is_filed_under_none(site, scripted):
    await site.start()
    for name in ("ann", "bob"):
        scripted.script(Say(tools=[("refund", {})]))
        await site.chat(body={"user": name})
    await call(site, "refund")
    await call(site, "refund")
    calls = await site.calls("run_id, user_id")
    assert {each["run_id"] for each in calls[2:]} == {each["run_id"] for each in calls[:2]}
    assert [each["user_id"] for each in calls[2:]] == [None, None]


async def test_a_run_token_names_the_run(site, scripted):
    await site.start()
    authority = site.gateway.authority
    caller = await authority.identify("acme-key", Tags(run="r1"))
    await call(site, "refund", key=await authority.token_for(caller.as_agent("bot"), 60), run="other")
    assert await site.calls("run_id, agent") == [{"run_id": "r1", "agent": "bot"}]


async def test_a_call_is_a_span_in_its_clients_trace_and_is_counted(site, scripted, monkeypatch):
    async with Collector() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        await site.start()
        await post(site, message("tools/call", name="refund", _meta={"traceparent": TRACEPARENT}))
        metrics = (await site.request("GET", "/metrics", key=ADMIN_TOKEN)).raw.decode()
        assert await site.calls("run_id") == [{"run_id": TRACE}]
        await site.stop()
    [span] = collector.spans
    assert (span.name, span.trace, span.parent) == ("tools/call refund", TRACE, PARENT)
    assert span.attributes["gen_ai.tool.name"] == "refund"
    assert scripted.requests[0].body["params"]["_meta"] == {"traceparent": f"00-{TRACE}-{span.id}-01"}
    assert any("mcp_calls_total" in line and 'tool="refund"' in line for line in metrics.splitlines())
