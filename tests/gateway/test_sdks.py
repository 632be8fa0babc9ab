"""The official clients and frameworks, with only the URL and the key changed."""

import json

import agents
import anthropic
import openai
import pytest
from langchain_openai import ChatOpenAI

from tests.support.site import HELLO
from tests.support.upstream import Say, json_reply

streamed_or_plain = pytest.mark.parametrize("stream", [False, True])


@streamed_or_plain
async def test_openai_chat_with_a_tool_call(site, upstream, stream):
    await site.start()
    upstream.script(Say("订单已发货✅", tools=[("track", {"order": 7})]))
    completions = site.openai().chat.completions

    if stream:
        async with completions.stream(model="fast", messages=HELLO) as events:
            reply = await events.get_final_completion()
    else:
        reply = await completions.create(model="fast", messages=HELLO)

    message = reply.choices[0].message
    assert (message.content, json.loads(message.tool_calls[0].function.arguments)) == (
        "订单已发货✅",
        {"order": 7},
    )
    assert reply.model == "small-1"
    assert await site.calls("model, alias, input_tokens, output_tokens, usage_source") == [
        {
            "model": "small-1",
            "alias": "fast",
            "input_tokens": 100,
            "output_tokens": 20,
            "usage_source": "reported",
        }
    ]


async def test_openai_completions_embeddings_and_models(site):
    site.policy("acme", allow={"models": ["fast", "gpt-4o"]})
    await site.start()
    client = site.openai()

    pieces = [
        each.choices[0].text
        async for each in await client.completions.create(model="fast", prompt="Hi", stream=True)
    ]
    embedding = await client.embeddings.create(model="fast", input=["a"], encoding_format="float")

    assert "".join(pieces) == "Hello."
    assert embedding.data[0].embedding == [0.25, -0.5]
    assert [model.id async for model in client.models.list()] == ["fast", "gpt-4o"]
    assert [model.id async for model in site.anthropic().models.list()] == ["fast", "gpt-4o"]
    assert (await client.models.retrieve("fast")).id == "fast"
    with pytest.raises(openai.NotFoundError):
        await client.models.retrieve("gpt-5")
    assert await site.calls("endpoint, output_tokens") == [
        {"endpoint": "completions", "output_tokens": 20},
        {"endpoint": "embeddings", "output_tokens": 0},
    ]


async def test_openai_responses_are_made_retrieved_cancelled_and_deleted(site, upstream):
    await site.start()
    responses = site.openai().responses
    async with responses.stream(model="fast", input="Hi") as events:
        made = await events.get_final_response()
    upstream.answer = json_reply(made.to_dict(warnings=False))

    assert (
        await responses.retrieve(made.id, include=["reasoning.encrypted_content"])
    ).output_text == "Hello."
    await responses.cancel(made.id)
    await responses.delete(made.id)

    assert [(each.method, each.path) for each in upstream.requests[1:]] == [
        ("GET", f"/v1/responses/{made.id}"),
        ("POST", f"/v1/responses/{made.id}/cancel"),
        ("DELETE", f"/v1/responses/{made.id}"),
    ]
    assert upstream.requests[1].query == {"include[]": "reasoning.encrypted_content"}
    assert [row["input_tokens"] for row in await site.calls()] == [100, 0, 0, 0]


@streamed_or_plain
async def test_anthropic_messages(site, upstream, stream):
    await site.start()
    upstream.script(Say("Hello.", tools=[("track", {"order": 7})]))
    messages, request = site.anthropic().messages, {"model": "fast", "max_tokens": 50, "messages": HELLO}

    if stream:
        async with messages.stream(**request) as events:
            reply = await events.get_final_message()
    else:
        reply = await messages.create(**request)

    assert (reply.content[0].text, reply.content[1].input) == ("Hello.", {"order": 7})
    assert upstream.requests[0].headers["x-api-key"].startswith("sk-upstream")
    assert await site.calls("input_tokens, output_tokens") == [{"input_tokens": 100, "output_tokens": 20}]
    with pytest.raises(anthropic.AuthenticationError) as refused:
        await site.anthropic("wrong").messages.create(**request)
    assert refused.value.body["error"]["type"] == "authentication_error"


@streamed_or_plain
async def test_the_agents_sdk_sends_item_ids_back_on_its_next_turn(site, upstream, stream):
    @agents.function_tool
    def track(order: int) -> str:
        return f"order {order} has shipped"

    await site.start()
    upstream.script(Say("Checking.", tools=[("track", {"order": 7})]), Say("It has shipped."))
    agent = agents.Agent(
        name="Support", tools=[track], model=agents.OpenAIResponsesModel("fast", site.openai())
    )

    if stream:
        result = agents.Runner.run_streamed(agent, "Where is order 7?")
        async for _ in result.stream_events():
            pass
    else:
        result = await agents.Runner.run(agent, "Where is order 7?")

    assert result.final_output == "It has shipped."
    assert any(item.get("id", "").startswith("fc_") for item in upstream.requests[1].body["input"])
    assert [row["history_tokens"] > 0 for row in await site.calls()] == [False, True]


async def test_langchain(site):
    await site.start()
    model = ChatOpenAI(model="fast", base_url=f"{site.url}/v1", api_key="acme-key")

    assert (await model.ainvoke("Hi")).content == "Hello."
    assert "".join([piece.content async for piece in model.astream("Hi")]) == "Hello."
    assert [row["usage_source"] for row in await site.calls()] == ["reported", "reported"]
