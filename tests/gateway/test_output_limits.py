"""Under a budget, each request goes out with limits that its provider obeys and its hold covers."""

import asyncio
from decimal import Decimal

import pytest

from tests.support import billing
from tests.support.site import EVERYTHING, HELLO, eventually
from tests.support.upstream import Raw, Say, chunk, json_reply

PRICE = {"input": 1, "output": 2}
LIMITS = ("max_tokens", "max_completion_tokens", "thinking_budget", "n_predict")


def serve(site, provider=None, cap=100, **model):
    site.configure(
        upstreams={"main": {"base_url": site.upstream.url, "provider": provider, "retries": 0}},
        models={"*": {"upstream": "main", **model}},
    )
    site.policy("acme", budget={"day": cap}, allow=EVERYTHING | {"ids": ["*"]}, pii={"capture": "none"})
    return site.start()


async def held_for(site, path, body):
    """The dollars that are held while the request is in flight."""
    answered = asyncio.Event()

    async def answer(_):
        await answered.wait()
        return Say("Hi", tokens=(1, 1))

    site.upstream.script(answer)
    call = asyncio.create_task(site.request("POST", f"/v1/{path}", body))
    await eventually(lambda: site.upstream.open_requests or call.done())
    assert not call.done(), call.result().raw
    ((held,),) = await site.table("SELECT max(held) FROM spend")
    answered.set()
    await call
    return Decimal(held).scaleb(-12)


@pytest.mark.parametrize(
    ("provider", "model", "given", "sent"),
    [
        (None, "house", {}, {"max_tokens": 16_384}),
        (None, "house", {"max_completion_tokens": 9}, {"max_completion_tokens": 9}),
        (None, "house", {"max_tokens": 0}, {"max_tokens": 0}),
        (None, "house", {"max_tokens": 9, "n_predict": -1}, {"max_tokens": 9}),
        (None, "openai/gpt-5-mini", {}, {"max_completion_tokens": 128_000}),
        ("openai", "gpt-4-turbo", {}, {"max_completion_tokens": 4096}),
        ("openai", "gpt-4o", {"max_tokens": 9}, {"max_tokens": 9}),
        ("ollama", "llama3", {"max_completion_tokens": 9}, {"max_tokens": 9}),
        ("ollama", "llama3", {"max_tokens": 0}, {"max_tokens": 16_384}),
        ("deepseek", "deepseek-chat", {"max_completion_tokens": 9}, {"max_tokens": 9}),
        ("vllm", "house", {"max_tokens": -1}, {"max_tokens": 16_384}),
        ("dashscope", "qwen-plus", {}, {"max_completion_tokens": 32_768, "thinking_budget": 24_576}),
        ("dashscope", "qwen-plus", {"max_tokens": 9}, {"max_tokens": 9, "thinking_budget": 32_768}),
        ("dashscope", "qwen-plus", {"max_tokens": 9, "enable_thinking": False}, {"max_tokens": 9}),
        (
            "dashscope",
            "qwen-plus",
            {"max_tokens": 9, "thinking_budget": 5},
            {"max_tokens": 9, "thinking_budget": 5},
        ),
    ],
)
async def test_the_limit_goes_under_a_name_that_the_provider_obeys(
    site, upstream, provider, model, given, sent
):
    await serve(site, provider, price=PRICE)

    await site.chat(body={"model": model, **given})
    await site.chat(body={"model": model, **given}, key="globex-key")

    capped, uncapped = ({k: v for k, v in each.body.items() if k in LIMITS} for each in upstream.requests)
    assert (capped, uncapped) == (sent, {k: v for k, v in given.items() if k in LIMITS})


async def test_a_call_that_only_warms_the_cache_keeps_its_limit_of_zero(site, upstream):
    await serve(site, "anthropic", cap="0.001")

    await site.anthropic().messages.create(model="claude-haiku-4-5", max_tokens=0, messages=HELLO)

    assert upstream.requests[0].body["max_tokens"] == 0


@pytest.mark.parametrize(
    ("error", "sent"),
    [
        (
            "max_tokens is too large: 16384. This model supports at most 4096 completion tokens",
            {"max_tokens": 4096},
        ),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", {"max_tokens": 8192}),
        ("max_tokens参数非法：限制数值范围[1,4095]", {"max_tokens": 4095}),
        ("invalid params, model[M] does not support max tokens > 8000 (2013)", {"max_tokens": 8000}),
        (
            "Unsupported parameter: 'max_tokens' is not supported with this model.",
            {"max_completion_tokens": 16_384},
        ),
        ("This model's maximum context length is 8192 tokens. You requested 16404.", {"max_tokens": 7930}),
    ],
)
async def test_a_limit_that_the_model_refuses_is_corrected_once_and_remembered(site, upstream, error, sent):
    await serve(site, price=PRICE)
    upstream.script(json_reply({"error": {"message": error}}, 400))

    replies = [await site.chat(body={"model": "house"}) for _ in range(2)]

    assert [each.status for each in replies] == [200, 200]
    limits = [{k: v for k, v in each.body.items() if k in LIMITS} for each in upstream.requests]
    assert limits == [{"max_tokens": 16_384}, *[pytest.approx(sent, abs=8 * ("context" in error))] * 2]


async def test_an_error_about_the_callers_own_limit_or_anything_else_is_passed_on(site, upstream):
    await serve(site, price=PRICE)
    errors = ("max_tokens is too large: 9000. At most 4096.", "`messages[2048]` has no role")
    upstream.script(*(json_reply({"error": {"message": each}}, 400) for each in errors))

    replies = [await site.chat(body={"model": "house", **more}) for more in ({"max_tokens": 9000}, {})]

    assert ([each.json["error"]["message"] for each in replies], len(upstream.requests)) == (list(errors), 2)


async def test_callers_with_no_limit_share_a_small_cap_at_once(site, upstream):
    await serve(site, cap=1)
    everyone_is_in = asyncio.Event()

    async def answer(_):
        if upstream.open_requests == 12:
            everyone_is_in.set()
        await everyone_is_in.wait()
        return Say("Hi")

    upstream.answer = answer
    replies = await asyncio.wait_for(
        asyncio.gather(*(site.chat(body={"model": "gpt-5-mini"}) for _ in range(12))), 20
    )

    assert {each.status for each in replies} == {200}
    assert min(each.body["max_completion_tokens"] for each in upstream.requests) >= 16_384


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


PHOTO, PDF, WAV = "data:image/jpeg;base64," + "/9j/" * 100_000, billing.pdf(3), billing.wav(20)
WINDOW = 128_000


@pytest.mark.parametrize(
    ("path", "model", "part", "tokens"),
    [
        ("chat", "gpt-4o", {"type": "image_url", "image_url": {"url": PHOTO}}, 1445),
        ("chat", "gpt-4o", {"type": "image_url", "image_url": {"url": PHOTO, "detail": "low"}}, 85),
        ("chat", "gpt-4o-mini", {"type": "image_url", "image_url": "https://a.test/a"}, 48_169),
        ("chat", "gpt-5.6-sol", {"type": "image_url", "image_url": {"url": PHOTO}}, 36_000),
        ("chat", "qwen-vl-max", {"image_url": PHOTO}, 16_384),
        (
            "chat",
            "gpt-4o",
            {"type": "file", "file": {"file_data": f"data:application/pdf;base64,{PDF}"}},
            5300,
        ),
        (
            "chat",
            "gemini-3",
            {"type": "image_url", "image_url": {"url": f"data:application/pdf;base64,{PDF}"}},
            14_000,
        ),
        ("chat", "gpt-4o", {"type": "file", "file": {"file_data": "JVBERi0xLjQK" * 1000}}, WINDOW),
        ("chat", "gpt-4o", {"type": "file", "file": {"file_id": "file-1"}}, WINDOW),
        ("chat", "gpt-4o", {"type": "document_url", "document_url": "https://a.test/a"}, WINDOW),
        ("chat", "gpt-4o", {"type": "video_url", "video_url": {"url": "https://a.test/a.mp4"}}, WINDOW),
        ("chat", "gpt-4o", {"type": "video", "video": [PHOTO, PHOTO]}, WINDOW),
        ("chat", "gpt-audio", {"type": "input_audio", "input_audio": {"data": WAV, "format": "wav"}}, 200),
        ("chat", "voxtral", {"type": "input_audio", "input_audio": WAV}, 640),
        (
            "chat",
            "qwen-omni",
            {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{WAV}"}},
            640,
        ),
        ("responses", "gpt-4o", {"type": "input_image", "image_url": PHOTO}, 1445),
        ("responses", "gpt-4o", {"type": "input_file", "file_data": PDF}, 5300),
        ("responses", "gpt-4o", {"type": "input_file", "file_url": "https://a.test/a.pdf"}, WINDOW),
        ("responses", "gpt-4o", {"type": "input_audio", "audio_url": f"data:audio/wav;base64,{WAV}"}, 200),
        (
            "messages",
            "claude-opus-5",
            {"type": "image", "source": {"type": "base64", "data": PHOTO[23:]}},
            4784,
        ),
        (
            "messages",
            "claude-haiku-4-5",
            {"type": "document", "source": {"type": "base64", "data": PDF}},
            6500,
        ),
        (
            "messages",
            "claude-haiku-4-5",
            {"type": "document", "source": {"type": "url", "url": "https://a.test"}},
            200_000,
        ),
        ("messages", "claude-haiku-4-5", {"type": "document", "source": {"type": "text", "data": "Hi"}}, 0),
        (
            "messages",
            "claude-haiku-4-5",
            {
                "type": "tool_result",
                "content": [{"type": "image", "source": {"type": "url", "url": "https://a.test"}}],
            },
            1600,
        ),
        (
            "messages",
            "claude-haiku-4-5",
            {"type": "thinking", "thinking": "", "signature": "Eq4B" * 2500},
            7500,
        ),
    ],
    ids=lambda each: str(each.get("type") if isinstance(each, dict) else each),
)
async def test_media_is_held_by_what_the_model_bills_and_never_as_text(site, path, model, part, tokens):
    await serve(site, price={"input": 1, "audio_input": 1, "output": 0})
    body = {
        "model": model,
        "input" if path == "responses" else "messages": user(part),
        "inference_geo": "global",
    }

    held = await held_for(site, "chat/completions" if path == "chat" else path, body)

    assert tokens <= held * 10**6 <= tokens * 1.3 + 200


async def test_a_prompts_variables_and_what_the_provider_stores_are_held_at_the_context_window(site):
    await serve(site, price={"input": 1, "output": 0}, context_window=50_000)

    for more in (
        {"conversation": "conv_1"},
        {"previous_response_id": "resp_made_elsewhere"},
        {"input": [{"type": "reasoning", "id": "rs_1", "summary": []}]},
    ):
        assert await held_for(site, "responses", {"model": "house", "input": "Hi", **more}) == Decimal("0.05")
    resumed = {"model": "house", "messages": HELLO, "inference_geo": "global", "resumption": {"token": "t"}}
    assert await held_for(site, "messages", resumed) == Decimal("0.05")


@pytest.mark.parametrize("tiktoken", [True, False])
@pytest.mark.parametrize(("text", "least"), [("8237461920,", 11), ("请耐心等待", 7)])
async def test_text_is_held_for_any_tokenizer_and_with_none(site, tiktoken, text, least):
    site.configure(tiktoken=tiktoken and site.config["tiktoken"])
    await serve(site, cap=2, price={"input": 1, "output": 0})

    held = await held_for(site, "chat/completions", {"model": "house", "messages": user(text * 8000)})

    assert least * 8000 <= held * 10**6 <= len(text.encode()) * 8000 + 200


async def test_hosted_tools_get_limits_that_shrink_with_the_budget_and_keep_the_callers_own(site, upstream):
    await serve(site, "anthropic", cap=50)
    site.policy("globex", budget={"day": "0.4"})
    await eventually(lambda: site.gateway.authority.policy("globex").budget.day)
    fetch = {"type": "web_fetch_20260318", "name": "web_fetch"}
    own = fetch | {"max_uses": 8, "max_content_tokens": 900}

    for key, tool in (("acme-key", fetch), ("globex-key", fetch), ("acme-key", own)):
        await site.anthropic(key).messages.create(
            model="claude-haiku-4-5", max_tokens=99, messages=HELLO, tools=[tool]
        )

    sent = [
        (tool["max_uses"], tool["max_content_tokens"])
        for each in upstream.requests
        for tool in each.body["tools"]
    ]
    assert sent == [(5, 50_000), (1, 50_000), (8, 900)]


async def test_a_compaction_and_each_turn_of_the_servers_loop_are_held(site):
    await serve(site, price={"input": 0, "output": 1, "tools": {"code_execution": 0}})
    request = {
        "model": "house",
        "max_tokens": 1000,
        "messages": user("word " * 3000),
        "inference_geo": "global",
    }
    compacting = {"context_management": {"edits": [{"type": "compact_20260112", "trigger": {"value": 1000}}]}}
    coding = {"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]}

    held = [await held_for(site, "messages", request | more) for more in ({}, compacting, coding)]

    assert held == [Decimal("0.001"), Decimal("0.002"), Decimal("0.01")]


@pytest.mark.parametrize(
    ("provider", "more"),
    [
        ("openai", {"multi_agent": {"enabled": True}}),
        ("openai", {"reasoning": {"mode": "pro"}}),
        ("x-ai", {"model": "grok-4.5", "tools": [{"type": "web_search"}]}),
    ],
)
async def test_work_that_nothing_limits_is_refused_under_a_budget(site, upstream, provider, more):
    await serve(site, provider)
    request = {"model": "gpt-5", "input": "Hi", **more}

    refused = await site.request("POST", "/v1/responses", request)

    assert (refused.status, refused.json["error"]["code"], upstream.requests) == (403, "cost_unbounded", [])
    assert (await site.request("POST", "/v1/responses", request, key="globex-key")).status == 200


async def test_thinking_that_no_field_limits_is_held_in_full(site):
    await serve(site, "x-ai", price={"input": 0, "output": 1})
    request = {"messages": HELLO, "max_tokens": 100}

    held = [
        await held_for(site, "chat/completions", request | {"model": f"grok-4-{each}reasoning"})
        for each in ("", "non-")
    ]

    assert held == [Decimal("0.1281"), Decimal("0.0001")]


async def test_openrouter_is_kept_from_hosts_that_are_dearer_than_was_held(site, upstream):
    await serve(site, "openrouter")
    routing = {"sort": "latency", "max_price": {"prompt": 0.2}}

    await site.chat(body={"model": "openai/gpt-4o-mini", "provider": routing})

    assert upstream.requests[0].body["provider"] == {
        "sort": "latency",
        "max_price": {"prompt": 0.2, "completion": 1.8},
    }


async def test_a_deployment_is_asked_which_model_it_is_before_a_call_to_it_is_held(site, upstream):
    site.configure(**billing.settings(upstream))
    site.policy("acme", budget={"day": "0.1"}, limits={"run_calls": 1})
    await site.start()
    upstream.answer = biller = billing.Biller()

    reply = await site.chat("Write a lot.", body={"model": "deployed"}, run="r")

    probe, real = (each.body for each in upstream.requests)
    assert (reply.status, probe["max_completion_tokens"], probe["messages"][0]["content"]) == (200, 16, "Hi")
    assert 7000 < real["max_completion_tokens"] < 10_000
    rows = await site.calls("attempt, cost_usd")
    assert ([row["attempt"] for row in rows], sum(row["cost_usd"] for row in rows)) == ([0, 1], biller.bill)


async def test_a_deployment_with_a_base_model_is_not_asked(site, upstream):
    await serve(site, "azure", base_model="gpt-4o")

    await site.chat(body={"model": "support-prod"})

    assert [each.body["max_completion_tokens"] for each in upstream.requests] == [16_384]
    assert await site.calls("cost_usd") == [{"cost_usd": Decimal("0.00045")}]


@pytest.mark.parametrize("stream", [False, True])
async def test_a_caller_who_gives_up_is_charged_what_the_provider_goes_on_to_bill(site, upstream, stream):
    await serve(site, cap="0.1")
    request, finish = {"model": "gpt-5", "max_completion_tokens": 8000, "stream": stream}, asyncio.Event()

    async def answer(_):
        await finish.wait()
        return Say("Done", tokens=(20, 7000))

    upstream.answer = answer
    call = asyncio.create_task(site.chat(body=request))
    await eventually(lambda: upstream.open_requests)
    call.cancel()
    await eventually(lambda: not site.gateway.limiter.traffic["acme"].in_flight)
    retry = asyncio.create_task(site.chat(body=request))
    finish.set()

    assert ((await retry).json["error"]["code"], len(upstream.requests)) == ("budget_exceeded", 1)
    assert await site.calls("status, usage_source, cost_usd") == [
        {"status": 499, "usage_source": "reported", "cost_usd": Decimal("0.070025")}
    ]


async def test_a_stream_that_shows_all_of_its_work_is_hung_up_on_with_its_caller(site, upstream):
    await serve(site, "vllm", price=PRICE)
    upstream.script(Raw([chunk({"content": "one two three four"}), asyncio.sleep(60)]))
    body = {"model": "house", "messages": HELLO, "stream": True}

    async with site.http.post(f"{site.url}/v1/chat/completions", json=body, headers=site.headers()) as reply:
        await reply.content.readany()
        reply.close()

    await site.assert_books_balance()
    (row,) = await site.calls()
    assert (upstream.open_requests, row["output_tokens"] >= 4, row["cost_usd"] < Decimal("0.0001")) == (
        0,
        True,
        True,
    )


async def test_work_that_the_gateway_could_not_see_to_its_end_is_charged_its_hold(site, upstream):
    await serve(site, price={"input": 0, "output": 1}, timeout=0.2)
    upstream.script(Say(delay=60), Raw([chunk({"content": "Hi"}, "stop")]), Say(delay=60))
    request = {"model": "gpt-5", "max_completion_tokens": 1000}

    assert (await site.chat(body=request)).status == 504
    await site.chat(body=request | {"stream": True})  # its thinking is hidden, and no usage comes
    left = asyncio.create_task(site.chat(body=request))
    await eventually(lambda: len(upstream.requests) == 3)
    left.cancel()
    await site.stop()
    await site.start()

    assert (
        await site.calls("usage_source, cost_usd")
        == [{"usage_source": "estimated", "cost_usd": Decimal("0.001")}] * 3
    )


async def test_a_long_input_is_held_at_the_price_of_its_tier(site):
    await serve(site, price={"input": 0, "output": 1, "tiers": [{"above": 5000, "input": 0, "output": 3}]})
    requests = [{"model": "house", "max_tokens": 1000, "messages": user("word " * n)} for n in (10, 6000)]

    assert [await held_for(site, "chat/completions", each) for each in requests] == [
        Decimal("0.001"),
        Decimal("0.003"),
    ]
