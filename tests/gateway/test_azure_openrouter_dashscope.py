"""Azure OpenAI, OpenRouter and DashScope, with their own addresses, streams, errors and prices."""

import json
from decimal import Decimal

import anthropic
import openai
import pytest

from tests.support.apis import APIS, Client, ask
from tests.support.site import HELLO
from tests.support.upstream import DONE, Raw, Say, chunk, json_reply, sse

PRICE = {"input": 1, "output": 2}
USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "total_tokens": 1100}
ROW = "status, usage_source, cost_usd"


def serve(site, provider, api=("chat",), spare=False, **model):
    """Every name but `fast` goes to the provider, which with `spare` has a standby."""
    at = {"base_url": site.upstream.url, "provider": provider, "api": list(api), "retries": 0}
    upstreams = {"at": 1, "main": 0} if spare else "at"
    site.configure(upstreams={"at": at}, models={"*": {"upstream": upstreams, "price": PRICE} | model})
    return site.start()


async def rows(site):
    return [tuple(each.values()) for each in await site.calls(ROW)]


# Azure

OLD, NEW = "2024-10-21", "2025-04-01-preview"


@pytest.mark.parametrize(
    ("base", "version", "api", "path", "sent_version"),
    [
        ("", OLD, "responses", "/openai/v1/responses", None),
        ("/openai/", NEW, "responses", "/openai/responses", NEW),
        ("/openai/deployments/d1", NEW, "responses", "/openai/responses", NEW),
        (f"/openai/deployments/d1?api-version={OLD}", None, "responses", "/openai/v1/responses", None),
        (f"/openai?api-version={NEW}", None, "chat", "/openai/deployments/d1/chat/completions", NEW),
        ("/team/openai/deployments/d2", OLD, "chat", "/team/openai/deployments/d2/chat/completions", OLD),
        ("", "preview", "chat", "/openai/v1/chat/completions", "preview"),
        ("/openai/v1/", OLD, "chat", "/openai/v1/chat/completions", None),
        ("/openai/v1/", None, "chat", "/openai/v1/chat/completions", None),
        (f"/models?api-version={OLD}", None, "chat", "/models/chat/completions", OLD),
        ("/proxy/v1", OLD, "responses", "/proxy/v1/responses", OLD),
    ],
)
async def test_each_form_of_azures_address_leads_to_one_that_it_serves(
    site, upstream, base, version, api, path, sent_version
):
    site.configure(upstreams={"main": {"base_url": upstream.origin + base, "api_version": version}})
    await site.start()

    assert (await ask(site, api, "d1")).status == 200
    assert [(each.path, each.query.get("api-version")) for each in upstream.requests] == [
        (path, sent_version)
    ]


SAFE = {"hate": {"filtered": False, "severity": "safe"}}
NAMELESS = {"id": "", "object": "", "created": 0, "model": ""}


def annotation(finish=None):
    offsets = {"check_offset": 44, "start_offset": 44, "end_offset": 198}
    choice = {"index": 0, "finish_reason": finish, "content_filter_results": SAFE}
    return sse(NAMELESS | {"choices": [choice | {"content_filter_offsets": offsets}], "usage": None})


def filtered_stream(*deltas, finish="stop"):
    """With the asynchronous filter, whose chunks have no `delta` and may follow the last one."""
    first = NAMELESS | {"choices": [], "prompt_filter_results": [{"content_filter_results": SAFE}]}
    said = [each for delta in deltas for each in (chunk(delta, model="gpt-4o-2024-11-20"), annotation())]
    last = [chunk({}, finish, model="gpt-4o-2024-11-20"), annotation()]
    usage = chunk(choices=[], usage=USAGE, model="gpt-4o-2024-11-20")
    return Raw([sse(first), *said, *last, usage, DONE])


def call_delta(index=0, id="", name=None, arguments=None):
    function = {"name": name, "arguments": arguments}
    return {"tool_calls": [{"index": index, "id": id, "type": "function", "function": function}]}


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("stream", [True, False])
async def test_azures_filter_annotations_change_neither_the_answer_nor_the_bill(site, upstream, api, stream):
    await serve(site, "azure", price=None)
    pieces = [call_delta(0, "call_1", "weather", '{"city"'), call_delta(arguments=':"Oslo"}')]
    upstream.script(filtered_stream({"role": "assistant", "content": "So"}, *pieces, finish="tool_calls"))

    answer = await Client(site, api, "support-prod", tools=["weather"], stream=stream).next()

    assert (answer.text, answer.calls) == ("So", [("call_1", "weather", {"city": "Oslo"})])
    assert await rows(site) == [(200, "reported", Decimal("0.0035"))]


async def test_an_annotation_does_not_blank_the_name_of_a_reply_that_was_not_asked_to_stream(site, upstream):
    await serve(site, "azure")
    upstream.script(Raw([chunk({"content": "Hi"}, "stop", model="gpt-4o-2024-11-20"), annotation(), DONE]))

    reply = (await ask(site, "chat", "support-prod")).json

    assert (reply["id"], reply["model"], reply["created"]) == ("chatcmpl-1", "gpt-4o-2024-11-20", 1)


async def test_text_that_was_held_back_survives_an_annotation_that_ends_the_stream(site, upstream):
    site.policy("acme", pii={"reply": "mask"})
    await serve(site, "azure")
    said = chunk({"role": "assistant", "content": "It was a dark night"})
    upstream.script(Raw([said, annotation("content_filter"), DONE]))

    async with site.openai().chat.completions.stream(model="support-prod", messages=HELLO) as stream:
        texts = [each.delta async for each in stream if each.type == "content.delta"]

    assert "".join(texts) == "It was a dark night"
    assert await site.calls("finish_reason") == [{"finish_reason": "content_filter"}]


@pytest.mark.parametrize(
    ("provider", "status", "code", "is_billed"),
    [
        ("azure", 400, "content_filter", True),
        ("azure", 408, "Timeout", True),
        ("azure", 400, "invalid_value", False),
        ("azure", 429, "429", False),
        ("openai", 400, "content_filter", False),
    ],
)
async def test_azure_bills_a_prompt_that_it_has_read_and_refused(
    site, upstream, provider, status, code, is_billed
):
    site.policy("acme", budget={"day": 1})
    await serve(site, provider)
    upstream.script(json_reply({"error": {"message": "No.", "param": "prompt", "code": code}}, status))

    assert (await ask(site, "chat", "support-prod", "word " * 1000, max_tokens=9000)).status == status

    ((_, source, cost),) = await rows(site)
    assert (source, Decimal("0.001") <= cost < Decimal("0.003")) == (
        "estimated" if is_billed else "none",
        is_billed,
    )
    await site.assert_books_balance()


async def test_a_filtered_prompt_does_not_make_a_deployments_name_its_model(site, upstream):
    await serve(site, "azure", price=None)
    upstream.script(json_reply({"error": {"code": "content_filter"}}, 400))

    await ask(site, "chat", "gpt-4o-mini")

    assert await rows(site) == [(400, "estimated", None)]


@pytest.mark.parametrize("api", APIS)
async def test_azures_rate_limit_may_follow_a_failure_that_gives_no_reason(site, upstream, api):
    site.policy("acme", budget={"day": 1})
    await serve(site, "azure", ["responses"], spare=True)
    begun = {"id": "resp_0", "status": "in_progress", "error": None, "output": [], "usage": None}
    error = {"type": "too_many_requests", "code": "rate_limit_exceeded", "message": "Slow down."}
    events = [
        {"type": "response.created", "response": begun},
        {"type": "response.failed", "response": begun | {"status": "failed"}},
        {"type": "error", "error": error},
    ]
    upstream.script(Raw([sse(each, each["type"]) for each in events], headers={"retry-after": "30"}))

    assert (await Client(site, api, "gpt-5").next()).text == "Hello."
    assert (await rows(site))[0] == (429, "none", 0)


@pytest.mark.parametrize(
    ("deployment", "model", "cost"),
    [
        ("support", "gpt-5-chat-2025-08-07", "0.00225"),
        ("support", "gpt-5-nano-2025-08-07", "0.00009"),
        ("model-router", "gpt-5-nano-2025-08-07", "0.00023"),
    ],
)
async def test_azures_own_names_and_its_routers_fee_are_priced(site, upstream, deployment, model, cost):
    await serve(site, "azure", price=None)
    upstream.script(json_reply({"model": model, "usage": USAGE}))

    await ask(site, "chat", deployment)

    assert await rows(site) == [(200, "reported", Decimal(cost))]


# OpenRouter

PROCESSING = b": OPENROUTER PROCESSING\n\n"
TOO_LONG = "This endpoint's maximum context length is 8192 tokens. However, you requested about 9000 tokens."


def failed(code, message="Provider returned error", **more):
    choice = {"index": 0, "delta": {"content": ""}, "finish_reason": "error"}
    return chunk(choices=[choice], error={"code": code, "message": message}, **more)


@pytest.mark.parametrize("api", APIS)
async def test_openrouters_comments_and_last_chunk_give_its_own_cost(site, upstream, api):
    await serve(site, "openrouter")
    last = chunk({"role": "assistant", "content": ""}, usage=USAGE | {"cost": 0.007, "is_byok": False})
    said = [chunk({"role": "assistant", "content": "Hi"}), PROCESSING, chunk({"content": ""}, "stop")]
    upstream.script(Raw([PROCESSING, PROCESSING, *said, last, DONE]))

    assert (await Client(site, api, "a/b").next()).text == "Hi"
    assert await rows(site) == [(200, "reported", Decimal("0.007"))]


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize(("usage", "cost"), [(None, 0), (USAGE | {"cost": 0.007}, Decimal("0.007"))])
async def test_openrouter_does_not_bill_a_reply_that_fails_partway(site, upstream, api, usage, cost):
    site.policy("acme", budget={"day": 1})
    await serve(site, "openrouter")
    upstream.script(Raw([chunk({"content": "Hi"}), failed("server_error", "Provider left", usage=usage)]))

    with pytest.raises((openai.APIError, anthropic.APIError), match="Provider left"):
        await Client(site, api, "a/b").next()

    assert await site.calls("error, cost_usd") == [{"error": "upstream_error", "cost_usd": cost}]


@pytest.mark.parametrize("api", ["chat", "messages"])
async def test_a_reply_from_openrouters_cache_is_free(site, upstream, api):
    site.policy("acme", budget={"day": 1})
    await serve(site, "openrouter")
    body = {
        "choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}],
        "usage": dict.fromkeys(USAGE, 0),
    }
    upstream.script(json_reply(body, **{"X-OpenRouter-Cache-Status": "HIT"}))

    assert (await ask(site, api, "a/b")).status == 200
    assert await site.calls("cost_usd") == [{"cost_usd": 0}]


@pytest.mark.parametrize("variant", [":nitro", ":floor", ":exacto"])
async def test_a_routing_variant_is_held_at_its_models_price(site, upstream, variant):
    site.policy("acme", budget={"day": 1})
    await serve(site, "openrouter", price=None)

    replies = [await ask(site, "chat", f"qwen/qwen3-32b{each}") for each in ("", variant)]

    assert [each.status for each in replies] == [200, 200]
    assert upstream.requests[0].body["provider"] == upstream.requests[1].body["provider"]


@pytest.mark.parametrize(
    ("provider", "path", "asked", "reply"),
    [
        ("openrouter", "rerank", {"query": "a", "documents": ["b"]}, {"usage": {"cost": 0.002}}),
        ("openrouter", "audio/transcriptions", {}, {"text": "Hi", "usage": {"seconds": 9, "cost": 0.002}}),
        ("x-ai", "images/generations", {"prompt": "a"}, {"data": [{}], "usage": {"cost_in_usd_ticks": 2e7}}),
    ],
)
async def test_a_reported_cost_counts_at_every_endpoint(site, upstream, provider, path, asked, reply):
    await serve(site, provider, price=None)
    upstream.script(json_reply(reply))

    assert (await site.request("POST", f"/v1/{path}", {"model": "a/b"} | asked)).status == 200
    assert await rows(site) == [(200, "reported", Decimal("0.002"))]


@pytest.mark.parametrize("raw", ["At most 1 image.", json.dumps({"error": {"message": "At most 1 image."}})])
async def test_a_translated_error_keeps_the_words_of_openrouters_host(site, upstream, raw):
    await serve(site, "openrouter")
    error = {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}
    upstream.script(json_reply({"error": error}, 400))

    reply = await ask(site, "messages", "a/b")

    assert reply.json["error"]["message"] == "Provider returned error: At most 1 image."


async def test_a_402_that_names_a_wait_is_retried(site, upstream):
    site.configure(upstreams={"main": {"base_url": upstream.url, "retries": 1}})
    await site.start()
    error = {"error": {"code": 402, "metadata": {"limit_source": "openrouter_in_flight_budget"}}}
    upstream.script(json_reply(error, 402, **{"retry-after": "0"}), Say("Hi"), json_reply(error, 402))

    assert [(await site.chat()).status for _ in range(2)] == [200, 402]


@pytest.mark.parametrize("api", ["chat", "messages"])
@pytest.mark.parametrize("stream", [True, False])
async def test_a_prompt_that_is_too_long_falls_back_under_a_success_status_too(site, upstream, api, stream):
    await serve(site, "openrouter", context_fallbacks=["fast"])
    body = b"\n   \n" + json.dumps({"error": {"code": 400, "message": TOO_LONG}}).encode()
    upstream.script(
        Raw([PROCESSING, failed(400, TOO_LONG)]) if stream else Raw([body], 200, "application/json")
    )

    assert (await Client(site, api, "a/b", stream=stream).next()).text == "Hello."
    assert [each.body["model"] for each in upstream.requests] == ["a/b", "small-1"]


@pytest.mark.parametrize(
    "unpaid",
    [
        json_reply({"error": {"code": 402, "message": "Insufficient credits"}}),
        json_reply({"error": {"message": "Access denied.", "type": "Arrearage", "code": "Arrearage"}}, 400),
        json_reply({"error": {"message": "Your credit balance is too low to access the API."}}, 400),
        json_reply({"error": {"message": "Limit reached", "code": "billing_hard_limit_reached"}}, 400),
    ],
)
async def test_an_account_with_no_credit_gives_way_to_the_standby_whatever_its_status(site, upstream, unpaid):
    await serve(site, None, spare=True)
    upstream.script(unpaid)

    assert [(await ask(site, "chat", "m")).status for _ in range(2)] == [200, 200]
    assert [each["upstream"] for each in await site.calls("upstream")] == ["at", "main", "main"]


async def test_an_error_that_only_quotes_such_words_goes_to_the_caller(site, upstream):
    await serve(site, None, spare=True)
    upstream.script(json_reply({"error": {"message": 'Unknown role {"code": "Arrearage"}'}}, 400))

    assert ((await ask(site, "chat", "m")).status, len(upstream.requests)) == (400, 1)


# DashScope


@pytest.mark.parametrize("api", APIS)
async def test_qwens_calls_repeat_an_empty_id_and_end_with_an_empty_delta(site, upstream, api):
    await serve(site, "dashscope")
    deltas = [{"role": "assistant", "content": None, "reasoning_content": "嗯"}]
    for index, city in enumerate(("杭州", "北京")):
        deltas += [call_delta(index, f"call_{index}", "weather", ""), call_delta(index, arguments='{"city":')]
        deltas += [call_delta(index, name="", arguments=f' "{city}"}}'), call_delta(index)]
    upstream.script(Raw([*map(chunk, deltas), chunk({}, "tool_calls"), chunk(choices=[], usage=USAGE), DONE]))

    answer = await Client(site, api, "qwen-plus", tools=["weather"]).next()

    assert answer.calls == [("call_0", "weather", {"city": "杭州"}), ("call_1", "weather", {"city": "北京"})]


def bare_error(code):
    data = json.dumps({"request_id": "r1", "code": code, "message": "Not served."})
    return Raw([f"id:1\nevent:error\n:HTTP_STATUS/400\ndata:{data}\n\n".encode()])


@pytest.mark.parametrize(("api", "spoken"), [*zip(APIS, APIS, strict=True), ("chat", "messages")])
async def test_an_error_event_with_no_envelope_is_an_error(site, upstream, api, spoken):
    await serve(site, "dashscope", [spoken], fallbacks=["fast"])
    upstream.script(bare_error("DataInspectionFailed"), bare_error("Throttling.RateQuota"))

    with pytest.raises((openai.APIError, anthropic.APIError), match="Not served"):
        await Client(site, api, "qwen-plus").next()
    assert (await Client(site, api, "qwen-plus").next()).text == "Hello."

    assert (await rows(site))[:2] == [(200, "none", 0), (429, "none", 0)]


def cache(**details):
    return {"prompt_tokens_details": details}


QWEN_PLUS = {"input": 0.4, "output": 1.2, "reasoning": 4}


@pytest.mark.parametrize(
    ("provider", "price", "usage", "cost"),
    [
        ("dashscope", QWEN_PLUS, {}, "0.00052"),
        ("dashscope", QWEN_PLUS, {"completion_tokens_details": {"reasoning_tokens": 60}}, "0.0008"),
        ("dashscope", PRICE, cache(cached_tokens=900), "0.00048"),
        ("dashscope", PRICE, cache(cached_tokens=900, cache_type="ephemeral"), "0.00039"),
        ("dashscope", PRICE, cache(cache_creation_input_tokens=900, cache_type="ephemeral"), "0.001425"),
        ("dashscope", PRICE | {"cached_input": 0.5}, cache(cached_tokens=900), "0.00075"),
        (
            "dashscope",
            PRICE | {"explicit_cached_input": 0.08},
            cache(cached_tokens=900, cache_type="ephemeral"),
            "0.000372",
        ),
        ("anthropic", PRICE, cache(cached_tokens=500, cache_write_tokens=400), "0.00085"),
        (None, PRICE | {"cached_input": 0.5}, cache(cached_tokens=900, cache_type="ephemeral"), "0.00075"),
    ],
)
async def test_a_configured_price_is_applied_by_the_providers_rules(
    site, upstream, provider, price, usage, cost
):
    await serve(site, provider, price=price)
    upstream.script(json_reply({"usage": USAGE | usage}))

    await ask(site, "chat", "qwen-plus")

    assert await rows(site) == [(200, "reported", Decimal(cost))]


def qwen(received):
    body = received.body
    effort, own = body.get("reasoning_effort"), body.get("thinking_budget")
    budget = own or {"none": 0, "low": 8192}.get(effort, 32_768)
    if "reasoning_effort" in body and own:
        return json_reply({"error": {"message": "Set reasoning_effort or thinking_budget, not both."}}, 400)
    if body.get("max_completion_tokens", budget + 1) <= budget:
        message = f"max_completion_tokens must be greater than thinking_budget [{budget}]"
        return json_reply({"error": {"message": message}}, 400)
    return Say(str(budget))


@pytest.mark.parametrize(
    ("api", "asked", "free", "capped"),
    [
        ("messages", {}, 32_768, 32_768),
        ("messages", {"thinking": {"type": "enabled", "budget_tokens": 1024}}, 8192, 8192),
        ("responses", {"reasoning": {"effort": "medium"}, "max_output_tokens": 4000}, 32_768, 32_768),
        ("chat", {"reasoning_effort": "medium"}, 32_768, 24_576),
        ("chat", {"reasoning_effort": "low", "max_tokens": 9}, 8192, 8192),
        ("chat", {"reasoning_effort": "none", "max_tokens": 9}, 0, 0),
    ],
)
async def test_no_limit_that_the_gateway_writes_collides_with_qwens_thinking(
    site, upstream, api, asked, free, capped
):
    site.policy("acme", budget={"day": 1})
    upstream.answer = qwen
    await serve(site, "dashscope")
    client = Client(site, api, "qwen3.8-max", stream=False, **asked)

    assert (await client.next()).text == str(capped)
    client = Client(site, api, "qwen3.8-max", stream=False, **asked)
    client.sdk.api_key = "globex-key"
    assert (await client.next()).text == str(free)
