"""The LangGraph callback and the Agents SDK hook, with runs that all have the same input."""

import asyncio
import importlib
from unittest import mock

import agents
import msgspec
import openai
import pytest
from agents import RunConfig
from langchain_core.messages import HumanMessage
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from sluiceway.gateway.langgraph.messages import PutPath
from sluiceway.integrations.langgraph import GatewayCallback, GatewaySaver
from sluiceway.integrations.openai_agents import tagged
from sluiceway.integrations.tagging import CLIENTS
from sluiceway.store.errors import SluicewayError
from tests.support.frameworks import (
    agents_app,
    chat_model,
    cost,
    member,
    recorded_runs,
    run_agents,
    run_graph,
    scripted_model,
    supervisor_app,
)
from tests.support.site import HELLO
from tests.support.upstream import Say

pytestmark = pytest.mark.filterwarnings("ignore:create_react_agent")


def summary(run):
    return run["input"], run["route"], run["costs"], run["status"], run["inferred"], bool(run["input_digest"])


@pytest.mark.parametrize("api", ["responses", "chat"])
async def test_the_agents_hook_tags_each_call_exactly(site, api):
    await site.start()
    site.upstream.answer = scripted_model(jitter=0.02)
    app, config = agents_app(site.openai(), api), tagged(url=site.url, user="张三")
    await asyncio.gather(*(run_agents(app, "shipping", n % 2 == 0, run_config=config) for n in range(4)))
    costs = cost("front", "shipping", "translator", "shipping")
    assert (
        list(map(summary, await recorded_runs(site)))
        == [("shipping", ["shipping", "translator"], costs, "done", False, True)] * 4
    )
    assert await site.sql("SELECT DISTINCT agent, route FROM calls WHERE user_id IS NOT NULL ORDER BY 1") == [
        {"agent": "front", "route": None},
        {"agent": "shipping", "route": "shipping"},
        {"agent": "translator", "route": "shipping/translator"},
    ]


async def test_the_agents_hook_keeps_the_apps_config_and_ends_with_the_run(site):
    await site.start()
    site.upstream.answer = scripted_model()
    seen, client = [], site.openai()

    def own_filter(data):
        seen.append(data.agent.name)
        return data.model_data

    config = tagged(RunConfig(call_model_input_filter=own_filter), url=site.url, run="order-7", user="ann")
    assert config.tracing_disabled
    await run_agents(agents_app(client), "billing", run_config=config)
    site.upstream.script(Say("Hello."))
    await client.chat.completions.create(model="fast", messages=HELLO)
    *inside, after = await site.calls()
    assert [each["agent"] for each in inside] == seen == ["front", "billing", "billing"]
    assert {each["run_id"] for each in inside} == {"order-7"}
    assert (after["agent"], after["user_id"]) == (None, None)


async def test_tags_go_to_the_gateway_alone(site):
    await site.start()
    site.upstream.answer = scripted_model()
    async with openai.AsyncOpenAI(base_url=site.upstream.url, api_key="key") as provider:
        await run_agents(agents_app(provider), "billing", run_config=tagged(url=site.url, user="ann"))
    assert not [name for each in site.upstream.requests for name in each.headers if "sluiceway" in name]


def test_the_private_parts_of_the_sdks_that_the_hooks_rely_on():
    """No public hook tells which `Runner.run` a call belongs to, or changes a request's headers."""
    with agents.trace("run", disabled=True) as trace, agents.custom_span("outer") as outer:
        with agents.custom_span("inner") as inner:
            assert inner._prev_span_token.old_value is outer and trace._prev_context_token
        assert inner._prev_span_token is None
    assert trace._prev_context_token is None
    for library, names in CLIENTS.items():
        for name in names:
            assert isinstance(getattr(importlib.import_module(library), name).default_headers, property)


async def test_anthropics_client_is_tagged_too(site):
    async def ask(state):
        await site.anthropic().messages.create(model="fast", max_tokens=10, messages=HELLO)

    await site.start()
    graph = StateGraph(MessagesState).add_node(ask).add_edge(START, "ask").compile()
    await graph.ainvoke({"messages": "Hi"}, {"callbacks": [GatewayCallback(site.url)]})
    assert await site.calls("agent, endpoint") == [{"agent": "ask", "endpoint": "messages"}]


def test_a_hook_needs_the_gateways_url(monkeypatch):
    for name in ("SLUICEWAY_URL", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(SluicewayError, match="SLUICEWAY_URL"):
        tagged()


@pytest.mark.parametrize("given", ["callback", "saver", "callback and saver"])
async def test_the_langgraph_callback_and_saver_tag_each_call_exactly(site, connect, given):
    await site.start()
    site.upstream.answer = scripted_model(jitter=0.02)
    callback = GatewayCallback(site.url)
    graph = supervisor_app(chat_model(site), supervisor_name="front", add_handoff_messages=False)
    graph = graph.compile(checkpointer=connect(GatewaySaver) if "saver" in given else None).with_config(
        callbacks=[callback] if "callback" in given else []
    )

    def run(n):
        config = {"configurable": {"thread_id": n, "sluiceway_user": f"u{n}"}}
        if n == 0:
            return asyncio.to_thread(graph.invoke, {"messages": [HumanMessage("billing")]}, config)
        return run_graph(graph, "billing", n % 2 == 0, config)

    await asyncio.gather(*map(run, range(3)))
    costs = cost("front", "billing", "billing", "front")
    assert (
        list(map(summary, await recorded_runs(site)))
        == [("billing", ["front", "billing", "front"], costs, "done", False, True)] * 3
    )
    assert len(await site.sql("SELECT DISTINCT run_id, user_id FROM calls WHERE user_id IS NOT NULL")) == 3
    assert not callback._open


async def test_an_agent_called_inside_a_tool_goes_by_its_own_name(site):
    await site.start()
    site.upstream.answer = scripted_model()
    model = chat_model(site)
    inner = member(model, "translator")

    async def translator(input: str) -> str:
        """Translates."""
        return (await run_graph(inner, input))["messages"][-1].content

    await run_graph(
        member(model, "front", translator), "hi", config={"callbacks": [GatewayCallback(site.url)]}
    )
    [run] = await recorded_runs(site)
    assert run["costs"] == cost("front", "translator", "front")


async def test_a_resumed_graph_carries_on_its_run_whichever_client_its_nodes_use(site, connect):
    await site.start()

    async def draft(state):
        await site.openai().chat.completions.create(model="fast", messages=HELLO)

    async def send(state):
        interrupt("Send it?")
        await site.anthropic().messages.create(model="fast", messages=HELLO, max_tokens=9)

    for given in ({"messages": "Hello?"}, Command(resume=True)):
        builder = StateGraph(MessagesState).add_sequence([draft, ("发送", send)]).add_edge(START, "draft")
        config = {"configurable": {"thread_id": "t1"}, "callbacks": [GatewayCallback(site.url)]}
        await builder.compile(checkpointer=connect(GatewaySaver)).ainvoke(given, config)
    [run] = await recorded_runs(site)
    assert (run["input"], run["route"], run["status"]) == ("Hello?", ["draft", "发送"], "done")
    assert set(run["costs"]) == {"draft", "发送"}


@pytest.fixture
def traces_kept_at_home():
    agents.set_trace_processors([])
    agents.set_tracing_disabled(False)
    yield
    agents.set_tracing_disabled(True)


@pytest.mark.parametrize("upload", [False, True])
async def test_runs_that_share_a_trace_stay_apart(site, traces_kept_at_home, upload):
    await site.start()
    site.upstream.answer = scripted_model()
    app = agents_app(site.openai())
    with agents.trace("batch"):
        for n, tags in enumerate([{"run": "a", "user": "ann"}, {"run": "b", "user": "bob"}, {}, {}]):
            await run_agents(
                app, "shipping", n % 2, run_config=tagged(url=site.url, upload_traces=upload, **tags)
            )
    runs = await recorded_runs(site)
    assert [(each["route"], each["calls"]) for each in runs] == [(["shipping", "translator"], 4)] * 4
    assert [each["run_id"] for each in runs[:2]] == ["a", "b"]
    assert len({each["user_id"] for each in runs}) == 3


@pytest.mark.parametrize("upload", [False, True])
async def test_the_applications_own_trace_gets_no_tools_text(site, traces_kept_at_home, upload):
    @agents.function_tool
    def find(who: str) -> str:
        return "bob@corp.com"

    await site.start()
    site.upstream.script(Say(tools=[("find", {"who": "ann@corp.com"})]), Say("Done."))
    agents.set_trace_processors([processor := mock.Mock()])
    app = agents.Agent(name="front", model=agents.OpenAIResponsesModel("fast", site.openai()), tools=[find])
    with agents.trace("batch"):
        await agents.Runner.run(app, "Go", run_config=tagged(url=site.url, upload_traces=upload))
    exported = str([each.args[0].export() for each in processor.on_span_end.call_args_list])
    assert ["ann@corp.com" in exported, "bob@corp.com" in exported] == [upload, upload]


async def test_a_call_whose_end_user_cannot_be_tagged_is_not_sent(site, monkeypatch):
    await site.start()
    for name in ("get_current_span", "get_current_trace"):
        monkeypatch.setattr(f"sluiceway.integrations.openai_agents.{name}", lambda: None)
    with pytest.raises(SluicewayError, match="openai-agents"):
        await run_agents(agents_app(site.openai()), "billing", run_config=tagged(url=site.url, user="ann"))
    assert site.upstream.requests == []


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("parallel", [False, True])
async def test_a_guardrails_agent_is_in_the_runs_cost_and_not_in_its_route(site, parallel, stream):
    await site.start()
    site.upstream.answer = scripted_model()
    app, config = agents_app(site.openai()), tagged(url=site.url)

    async def check(context, agent, text):
        guard = agents.Agent(name="translator", instructions="translator", model=app.model)
        await run_agents(guard, text, run_config=config)
        return agents.GuardrailFunctionOutput(None, False)

    app.input_guardrails = [agents.InputGuardrail(check, run_in_parallel=parallel)]
    for text in ("billing", "hello"):
        await run_agents(app, text, stream, run_config=config)
    assert list(map(summary, await recorded_runs(site))) == [
        ("billing", ["billing"], cost("translator", "front", "billing", "billing"), "done", False, True),
        ("hello", ["front"], cost("translator", "front"), "done", False, True),
    ]


@pytest.mark.parametrize("mode", ["sync", "async", "fails"])
async def test_the_callback_records_the_nodes_after_the_last_model_call(site, mode):
    await site.start()
    model = chat_model(site, "globex-key")

    def router(state):
        model.invoke(f"Classify: {state['messages'][0].content}")

    def refunds(state):
        assert mode != "fails"

    graph = StateGraph(MessagesState).add_sequence([router, refunds]).add_edge(START, "router").compile()
    given = {"messages": "Refund me"}, {"callbacks": [GatewayCallback(site.url, user="ann")]}
    invoked = asyncio.to_thread(graph.invoke, *given) if mode == "sync" else graph.ainvoke(*given)
    await asyncio.gather(invoked, return_exceptions=mode == "fails")
    [run] = await recorded_runs(site)
    assert (run["route"], run["status"]) == (["router", "refunds"], "failed" if mode == "fails" else "done")
    assert run["input_digest"] == (await site.gateway.store.keyring.of("globex")).digest("input", "Refund me")


async def test_the_callback_carries_on_a_run_that_the_apps_own_checkpointer_paused(site):
    await site.start()

    def graph_of(tenant):
        def call(state):
            chat_model(site, f"{tenant}-key").invoke(state["messages"])

        nodes = [("a", call), ("ask", lambda state: interrupt("Go on?") and None), ("b", call)]
        return StateGraph(MessagesState).add_sequence(nodes).add_edge(START, "a").compile(InMemorySaver())

    graphs = {tenant: graph_of(tenant) for tenant in ("acme", "globex")}
    for resumes in (False, True):
        for tenant, graph in graphs.items():
            config = {"configurable": {"thread_id": "t1"}, "callbacks": [GatewayCallback(site.url)]}
            await graph.ainvoke(Command(resume=True) if resumes else {"messages": tenant}, config)
    assert [
        (each["tenant"], each["input"], each["route"], each["calls"]) for each in await recorded_runs(site)
    ] == [(tenant, tenant, ["a", "ask", "b"], 2) for tenant in graphs]


@pytest.mark.parametrize("other", [{"key": "globex-key", "user": "ann"}, {"user": "bob"}], ids=str)
async def test_a_path_changes_no_run_of_another_tenant_or_end_user(site, other):
    await site.start()
    await site.chat("Hello", run="r1", user="ann", hops="//a")
    body = msgspec.msgpack.encode(PutPath(["a", "zed@example.com"]))
    assert (await site.request("POST", "/v1/langgraph/path", body, run="r1", **other)).status == 200
    assert await site.sql("SELECT route FROM runs") == [{"route": ["a"]}]
    await site.request("POST", "/v1/langgraph/path", body, run="r1", user="ann")
    assert (await site.sql("SELECT route FROM runs"))[0]["route"][1].startswith("[EMAIL_")


@pytest.mark.parametrize(
    ("first", "route"),
    [("front", ["billing", "shipping"]), ("billing", ["shipping"])],
    ids=["handed to", "first"],
)
async def test_the_hook_carries_on_a_run_and_its_limit_from_a_saved_state(site, first, route):
    site.policy("acme", limits={"run_calls": 3 + (first == "front")})
    await site.start()
    app = agents_app(site.openai())
    billing, shipping = app.handoffs
    billing.tools[0].needs_approval, billing.handoffs = True, [shipping]
    app = app if first == "front" else billing
    steps = [("transfer_to_billing", {}), ("find_invoice", {"number": 7}), ("transfer_to_shipping", {})]
    site.upstream.script(
        *(Say(tools=[each]) for each in [*steps[first != "front" :], ("translator", {"input": "Hi"})])
    )
    paused = await run_agents(app, "Refund it", run_config=tagged(url=site.url))
    state = await agents.RunState.from_string(app, paused.to_state().to_string())
    state.approve(state.get_interruptions()[0])
    with pytest.raises(openai.RateLimitError):
        await run_agents(app, state, run_config=tagged(url=site.url))
    [run] = await recorded_runs(site)
    assert (run["input"], run["route"][: len(route)]) == ("Refund it", route)


async def test_the_callback_carries_on_a_run_that_another_process_paused_at_a_tool(site):
    from sluiceway.integrations.langgraph import callback

    def refund() -> str:
        """Pay it back."""
        return interrupt("May I?")

    await site.start()
    site.upstream.script(Say(tools=[("refund", {})]))
    builder = StateGraph(MessagesState).add_sequence(
        [
            ("greet", lambda _: None),
            ("billing", member(chat_model(site), "billing", refund)),
            ("log", lambda _: None),
        ]
    )
    graph = builder.add_edge(START, "greet").compile(InMemorySaver())
    for given in ({"messages": "Refund it"}, Command(resume="Paid")):
        callback._paused.clear()
        await graph.ainvoke(
            given, {"configurable": {"thread_id": "t1"}, "callbacks": [GatewayCallback(site.url)]}
        )
    [run] = await recorded_runs(site)
    assert (run["input"], run["route"], run["calls"]) == ("Refund it", ["greet", "billing", "log"], 2)
