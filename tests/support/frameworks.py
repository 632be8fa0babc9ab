"""Apps written with the real frameworks, which know nothing of the gateway but its URL and a key.

One scripted model serves them all. It tells agents by their instructions, and takes its plan from the
user's message: `billing,shipping #7` visits those two. Each agent's calls cost an amount of their own.
"""

import json
import random
from collections import Counter
from decimal import Decimal

from tests.support.upstream import Say

INPUT_TOKENS = {"front": 100, "billing": 200, "shipping": 300, "translator": 500}


def cost(*callers):
    """What these calls cost by agent, at the price of the model `fast`."""
    return {
        name: count * Decimal(INPUT_TOKENS[name] + 2 * 10) / 10**6 for name, count in Counter(callers).items()
    }


def scripted_model(seed=0, jitter=0.0):
    delays = random.Random(seed)

    def answer(received):
        body = received.body
        items = body.get("messages") or [{"role": "system", "content": body["instructions"]}, *body["input"]]
        agent = items[0]["content"].split()[0]
        start = max(n for n, item in enumerate(items) if item.get("role") == "user")
        asked, since = items[start]["content"], json.dumps(items[start + 1 :])
        offered = [each.get("function", each)["name"] for each in body.get("tools") or ()]
        options = {"tokens": (INPUT_TOKENS[agent], 10), "delay": delays.random() * jitter}
        for name in asked.split()[0].split(","):
            if f"transfer_to_{name}" in offered and f"{name} is done" not in since:
                return Say(tools=[(f"transfer_to_{name}", {})], **options)
        if "find_invoice" in offered and "Paid" not in since:
            return Say(tools=[("find_invoice", {"number": 7})], **options)
        if "translator" in offered and "translator is done" not in since:
            return Say(tools=[("translator", {"input": f"Translate {asked}"})], **options)
        return Say(f"{agent} is done", **options)

    return answer


def find_invoice(number: int) -> str:
    """Look an invoice up."""
    return "Paid"


def agents_app(client, api="responses"):
    """Hands to billing, which uses a tool, or to shipping, which calls the translator as a tool."""
    from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, function_tool

    model = (OpenAIResponsesModel if api == "responses" else OpenAIChatCompletionsModel)("fast", client)

    def agent(name, **options):
        return Agent(name=name, instructions=f"{name} is your job.", model=model, **options)

    billing = agent("billing", tools=[function_tool(find_invoice)])
    shipping = agent("shipping", tools=[agent("translator").as_tool("translator", "Translates.")])
    return agent("front", handoffs=[billing, shipping])


async def run_agents(agent, text, stream=False, **options):
    from agents import Runner

    if not stream:
        return await Runner.run(agent, text, **options)
    result = Runner.run_streamed(agent, text, **options)
    async for _ in result.stream_events():
        pass
    return result


def chat_model(site, key="acme-key", **options):
    import openai
    from langchain_openai import ChatOpenAI

    # LangChain's own client is shared by the whole process, and each test has a new event loop.
    client = openai.DefaultAsyncHttpxClient()
    site._running.push_async_callback(client.aclose)
    return ChatOpenAI(
        model="fast", base_url=f"{site.url}/v1", api_key=key, http_async_client=client, **options
    )


def member(model, name, *tools):
    from langchain.agents import create_agent

    return create_agent(model, list(tools), system_prompt=f"{name} is your job.", name=name)


def supervisor_app(model, **options):
    """Not yet compiled."""
    from langgraph_supervisor import create_supervisor

    members = [member(model, "billing", find_invoice), member(model, "shipping")]
    return create_supervisor(members, model=model, prompt="front is your job.", **options)


async def run_graph(graph, text, stream=False, config=None):
    given = {"messages": [("user", text)]}
    if not stream:
        return await graph.ainvoke(given, config)
    return [each async for each in graph.astream(given, config, stream_mode="messages")]


async def recorded_runs(site):
    """Each run, with its input and its cost by agent."""
    runs = await site.sql(
        "SELECT runs.*, body::JSON ->> '$' AS input FROM runs"
        " LEFT JOIN (FROM snapshots WHERE step_id = 'input') USING (tenant, run_id) ORDER BY started_at"
    )
    costs = await site.sql("SELECT tenant, run_id, agent, sum(cost_usd) AS cost FROM calls GROUP BY ALL")
    for run in runs:
        own = (each for each in costs if (each["tenant"], each["run_id"]) == (run["tenant"], run["run_id"]))
        run["costs"] = {each["agent"]: each["cost"] for each in own}
    return runs
