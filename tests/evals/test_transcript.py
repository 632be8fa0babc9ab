"""A run as a conversation, from real SDKs' traffic."""

import pytest
from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner
from agents.mcp import MCPServerStreamableHttp

from sluiceway.evals.trajectory import trajectory
from sluiceway.evals.transcript import transcript
from tests.support.frameworks import chat_model, run_graph, scripted_model, supervisor_app
from tests.support.mcp_servers import crm, over_http
from tests.support.site import EVERYTHING
from tests.support.talk import Talk, tool
from tests.support.upstream import Say

WHY = "The policy asks for approval of each call."


async def read(site, *fields):
    [run] = await site.sql("SELECT run_id FROM runs")
    entries = transcript(await trajectory(site.gateway.store, run["run_id"], "acme"))
    return [tuple(filter(None, (getattr(each, name) for name in fields))) for each in entries]


@pytest.mark.parametrize("api", [OpenAIChatCompletionsModel, OpenAIResponsesModel])
async def test_an_unchanged_app_that_hands_off_and_calls_a_tool_over_mcp(site, upstream, api):
    upstream.script(
        Say(tools=[("transfer_to_clerk", {})]),
        Say("Looking.", tools=[("find_invoice", {"customer": "c7"})]),
        Say("找到了。"),
    )
    site.policy("acme", allow=EVERYTHING | {"mcp": ["*"]})
    async with over_http(crm([])) as url:
        site.configure(mcp={"crm": {"url": url}})
        await site.start()
        model = api("fast", site.openai())
        async with MCPServerStreamableHttp(
            {"url": f"{site.url}/mcp/crm", "headers": site.headers()}
        ) as server:
            clerk = Agent("clerk", "Find it.", model=model, mcp_servers=[server])
            await Runner.run(Agent("triage", model=model, handoffs=[clerk]), "Find my invoice")
    assert await read(site, "kind", "name", "text") == [
        ("request", "Find my invoice"),
        ("handoff", "clerk"),
        ("said", "Looking."),
        ("tool", "find_invoice", {"customer": "c7"}),
        ("answer", "找到了。"),
    ]
    assert "c7" in str((await read(site, "result"))[3])


async def test_anthropics_parallel_tools_each_get_their_own_result_and_a_hold_says_why(site, upstream):
    site.policy("acme", tools={"refund": {"approval": True}}, approval_wait=0)
    await site.start()
    upstream.script(
        Say(tools=[("stock", {"sku": 1}), ("stock", {"sku": 2})]), Say(tools=[("refund", {"sku": 2})])
    )
    messages, tools = [{"role": "user", "content": "Swap it"}], [{"name": "stock"}, {"name": "refund"}]
    ask = {"model": "fast", "max_tokens": 99, "messages": messages, "tools": tools}
    calls = (await site.request("POST", "/v1/messages", ask)).json["content"]
    results = [
        {"type": "tool_result", "tool_use_id": call["id"], "content": f"{call['input']['sku']} left"}
        for call in reversed(calls)
    ]
    messages += [{"role": "assistant", "content": calls}, {"role": "user", "content": results}]
    assert (await site.request("POST", "/v1/messages", ask)).status == 403
    [waiting] = (await site.request("GET", "/v1/approvals", key="acme-ops")).json["data"]
    await site.request("POST", f"/v1/approvals/{waiting['id']}", {"approve": False}, key="acme-ops")
    assert await read(site, "kind", "name", "text", "result", "status", "rule", "reasons") == [
        ("request", "Swap it"),
        ("tool", "stock", {"sku": 1}, "1 left"),
        ("tool", "stock", {"sku": 2}, "2 left"),
        ("tool", "refund", {"sku": 2}),
        ("held", "refund", {"sku": 2}, "acme-ops", "rejected", "tools.refund.approval", [WHY]),
    ]


async def test_tags_show_a_hand_off_and_a_refusal_ends_the_conversation(site):
    site.policy("acme", allow={"models": ["fast"]})
    await site.start()
    talk = Talk(site, "Help", tools=[tool("look")], run="r", agent="front")
    await talk.ask(("look", {}), result="nothing")
    await talk.ask(agent="back")
    await site.chat(run="r", agent="back", body={"model": "large"})
    assert await read(site, "kind", "agent", "name", "result", "rule") == [
        ("request", "front"),
        ("tool", "front", "look", "nothing"),
        ("handoff", "front", "back"),
        ("said", "back"),
        ("refused", "back", "models:large", "allow.models"),
    ]


async def test_a_graph_called_over_a2a_waits_for_approval(site, upstream):
    members = {"refunds": {"description": "Money", "model": "fast", "approval": True}}
    site.configure(graphs={"support": {"supervisor": {"model": "fast", "members": members}}})
    upstream.script(Say(tools=[("refunds", {"task": "Refund 7"})]), Say("Paid."), Say("All done."))
    await site.start()
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "My money, please"}]}
    send = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": {"message": message}}
    await site.request("POST", "/a2a/support", send, headers={"A2A-Version": "1.0"})
    asked = [("request", "My money, please"), ("handoff", "refunds", "Refund 7")]
    assert await read(site, "kind", "name", "text", "status") == [
        *asked,
        ("held", "refunds", {"task": "Refund 7"}, "waiting"),
    ]

    [waiting] = (await site.request("GET", "/v1/approvals", key="acme-ops")).json["data"]
    await site.request("POST", f"/v1/approvals/{waiting['id']}", {"approve": True}, key="acme-ops")
    await site.request("GET", f"/v1/runs/{waiting['run_id']}?wait=true")
    assert await read(site, "kind", "name", "text", "status") == [
        *asked,
        ("held", "refunds", {"task": "Refund 7"}, "approved"),
        ("said", "Paid."),
        ("answer", "All done."),
    ]


@pytest.mark.slow  # imports LangGraph
@pytest.mark.filterwarnings("ignore:create_react_agent")
async def test_a_langgraph_supervisor_gets_the_work_back_from_its_member(site, upstream):
    upstream.answer = scripted_model()
    await site.start()
    await run_graph(supervisor_app(chat_model(site)).compile(), "billing #2")
    assert await read(site, "kind", "agent", "name", "result") == [
        ("request", "supervisor"),
        ("handoff", "supervisor", "billing"),
        ("tool", "billing", "find_invoice", "Paid"),
        ("said", "billing"),
        ("handoff", "billing", "supervisor"),
        ("answer", "supervisor"),
    ]
