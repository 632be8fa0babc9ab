"""What is carried, what is dropped and reported, and what is refused."""

import json
import re

import pytest

from tests.support.apis import CITY, PATHS, Client, ask, request
from tests.support.site import ADMIN_TOKEN
from tests.support.upstream import Say, json_reply

MARK = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
PNG = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aGk="}}
HI = {"role": "user", "content": "Hi"}


def text(words, **more):
    return {"type": "text", "text": words, **more}


def called(id_, arguments="{}"):
    call = {"id": id_, "type": "function", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": id_, "content": ""},
    ]


def at(site, model, api, provider=None, **entry):
    upstream = {"base_url": site.upstream.url, "api": [api], "provider": provider}
    site.configure(upstreams={model: upstream}, models={model: {"upstream": model, **entry}})


REFUSED = [
    ("chat", "messages", {"n": 2}, "`n`"),
    ("chat", "responses", {"logprobs": True}, "`logprobs`"),
    ("chat", "responses", {"stop": "END"}, "`stop`"),
    ("chat", "messages", {"web_search_options": {}}, "`web_search_options`"),
    ("chat", "messages", {"response_format": {"type": "json_object"}}, "`response_format`"),
    ("chat", "messages", {"text": [{"type": "input_audio", "input_audio": {}}]}, "input_audio"),
    ("messages", "responses", {"stop_sequences": ["END"]}, "`stop_sequences`"),
    ("messages", "chat", {"inference_geo": "us"}, "`inference_geo`"),
    ("messages", "chat", {"messages": [HI, {"role": "assistant", "content": "{"}]}, "`messages`"),
    ("responses", "chat", {"background": True}, "`background`"),
    ("responses", "messages", {"tool_choice": {"type": "allowed_tools", "tools": []}}, "`tool_choice`"),
    ("responses", "chat", {"input": [{"type": "compaction", "encrypted_content": "x"}]}, "compaction"),
]
REFUSED_TOOLS = [
    ("messages", {"type": "web_search_20250305", "name": "web_search"}, "web_search_20250305"),
    ("responses", {"type": "web_search"}, "web_search"),
    ("responses", {"type": "custom", "name": "run", "allowed_callers": ["programmatic"]}, "allowed_callers"),
]


async def test_what_changes_the_meaning_is_refused_by_name(apis, upstream):
    await apis.start()
    earlier = (await ask(apis, "responses", "chat")).json["id"]
    asked = [(caller, request(caller, api, **more), name) for caller, api, more, name in REFUSED]
    asked += [
        (caller, request(caller, "chat") | {"tools": [tool]}, name) for caller, tool, name in REFUSED_TOOLS
    ]
    asked += [
        ("responses", request("responses", "chat", previous_response_id=earlier), "previous_response_id")
    ]
    for caller, body, name in asked:
        reply = await apis.request("POST", PATHS[caller], body)

        assert (reply.status, reply.json["error"]["code"]) == (400, "not_translatable"), name
        assert name in reply.json["error"]["message"]
    assert len(upstream.requests) == len(await apis.calls()) == 1


async def test_a_dropped_hint_is_in_a_header_and_counted(apis, upstream):
    await apis.start()
    odd = {"top_k": 5, "a\r\nb: c": 1}
    replies = [
        await ask(apis, "messages", "chat", [text("Hi", **MARK)], stream=each, **odd)
        for each in (True, False)
    ]
    clean = await ask(apis, "chat", "messages", n=1, presence_penalty=0, stop=None, logprobs=False)

    assert [each.headers["x-sluiceway-dropped"] for each in replies] == ["cache_control, other, top_k"] * 2
    assert "x-sluiceway-dropped" not in clean.headers
    metrics = (await apis.request("GET", "/metrics", key=ADMIN_TOKEN)).raw.decode()
    assert 'sluiceway_dropped_fields_total{field="top_k",tenant="acme"} 2.0' in metrics


async def test_cache_marks_are_kept_wherever_they_are_read(apis, upstream):
    at(apis, "qwen", "chat", "dashscope")
    await apis.start()
    said, result = called("a")
    said["tool_calls"][0] |= MARK
    messages = [{"role": "system", "content": [text("Be brief.", **MARK)]}, HI, said]
    messages.append(result | {"content": [text("Sunny", **MARK)]})
    tools = [{"type": "function", "function": {"name": "weather"}, **MARK}]

    await apis.request("POST", PATHS["chat"], {"model": "messages", "messages": messages, "tools": tools})
    sent = upstream.requests[0].body
    upstream.strict = False
    await ask(apis, "messages", "qwen", system=[text("Be brief.", **MARK)])

    marked = [sent["system"][0], sent["tools"][0], *(each["content"][0] for each in sent["messages"][1:])]
    assert [each["cache_control"] for each in marked] == [MARK["cache_control"]] * 4
    assert upstream.requests[1].body["messages"][0]["content"] == [text("Be brief.", **MARK)]


async def test_a_result_keeps_its_image_and_its_failure(apis, upstream):
    await apis.start()
    upstream.strict = False  # Mistral refuses a user's message after a tool's
    uses = [{"type": "tool_use", "id": each, "name": "weather", "input": {}} for each in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [PNG]},
        {"type": "tool_result", "tool_use_id": "b", "content": "No such city.", "is_error": True},
    ]
    messages = [
        HI,
        {"role": "assistant", "content": uses},
        {"role": "user", "content": [*results, text("So?")]},
    ]

    for api in ("chat", "responses"):
        await ask(apis, "messages", api, messages=messages)

    chat, responses = upstream.requests[0].body["messages"][2:], upstream.requests[1].body["input"][3:]
    assert [each["role"] for each in chat] == ["tool", "tool", "user"]
    assert chat[2]["content"][1:] == [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,aGk="}},
        text("So?"),
    ]
    assert responses[0]["output"] == [
        {"type": "input_image", "image_url": "data:image/png;base64,aGk=", "detail": "auto"}
    ]
    assert chat[1]["content"] == responses[1]["output"] == "Error: No such city."


async def test_a_history_that_anthropic_would_refuse_is_mended(apis, upstream):
    await apis.start()
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": ""},
        *called("call_0"),
        *called("call_0", '{"cut'),
        *called("functions.weather:1", ""),
        {"role": "developer", "content": "Answer now."},
    ]

    reply = await ask(
        apis,
        "chat",
        "messages",
        messages=messages,
        temperature=1.5,
        top_p=0.9,
        reasoning_effort="high",
        tool_choice="auto",
    )

    sent = upstream.requests[0].body
    assert reply.headers["x-sluiceway-dropped"] == "reasoning_effort, system, temperature, top_p"
    assert [each["content"][0]["input"] for each in sent["messages"][1::2]] == [
        {},
        {"INVALID_JSON": '{"cut'},
        {},
    ]
    assert "Answer now." in sent["messages"][-1]["content"][-1]["text"]


@pytest.mark.parametrize("caller", ["messages", "responses"])
async def test_an_upstream_gets_its_own_ids_back_and_the_caller_never_one_twice(apis, upstream, caller):
    await apis.start()
    upstream.strict = False
    issued = ["functions.weather:0", "call_0", "call_0", "", "call_" + "x" * 60]
    client, given = Client(apis, caller, "chat", tools=["weather"]), []
    for each in issued:
        upstream.script(Say("", [("weather", {})], call_fields={"id": each}))
        given.append((await client.next()).calls[0][0])
        client.answer({given[-1]: "Sunny"})
    await client.next()
    back = [each["tool_call_id"] for each in upstream.requests[-1].body["messages"][2::2]]
    upstream.strict, client.body["model"] = "by the letter", "messages"
    await client.next()

    assert back == [each or own for each, own in zip(issued, given, strict=True)]
    assert len(set(given)) == 5


async def test_ids_fit_a_provider_that_is_known_to_refuse_some(apis, upstream):
    at(apis, "mistral", "chat", "mistral")
    await apis.start()
    client = Client(apis, "messages", "messages", tools=["weather"], metadata={"user_id": "ann"})
    upstream.script(Say("", [("weather", {})], thinking="Hm."))
    client.answer({(await client.next()).calls[0][0]: "Sunny"})
    client.history[-1]["content"].append(text("And tomorrow?"))
    client.body["model"] = "mistral"

    await client.next()

    sent = upstream.requests[-1].body
    assert len(sent["messages"][2]["tool_call_id"]) == 9
    assert ("user" in sent, "reasoning_content" in sent["messages"][1]) == (False, False)


async def test_a_call_without_thinking_has_the_field_where_it_is_required(apis, upstream):
    at(apis, "kimi", "chat", "moonshotai")
    await apis.start()
    client = Client(apis, "responses", "kimi", tools=["weather"])
    upstream.script(Say("", [("weather", {})]))
    client.answer({(await client.next()).calls[0][0]: "Sunny"})

    await client.next()

    assert upstream.requests[-1].body["messages"][1]["reasoning_content"] == ""


async def test_vllm_gets_its_thinking_back_under_the_name_that_it_reads(apis, upstream):
    at(apis, "own", "chat", "vllm")
    await apis.start()
    upstream.strict = False
    client = Client(apis, "messages", "own", tools=["weather"])
    upstream.script(Say("", [("weather", {})], more={"reasoning": "Hm."}))
    client.answer({(await client.next()).calls[0][0]: "Sunny"})

    await client.next()

    assert upstream.requests[-1].body["messages"][1].get("reasoning") == "Hm."


async def test_another_models_calls_get_the_thinking_that_a_fallback_requires(apis, upstream):
    at(apis, "gemini", "chat", "google")
    at(apis, "deepseek", "chat", "deepseek")
    await apis.start()
    upstream.strict = False
    foreign, own = called("a"), called("b")
    foreign[0]["reasoning_content"] = None
    own[0]["reasoning_content"] = "Hm."
    own[0]["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "c2ln"}}
    for model in ("gemini", "deepseek", "chat"):
        await apis.request("POST", PATHS["chat"], {"model": model, "messages": [HI, *foreign, *own]})
    use = {"type": "function_call", "call_id": "a", "name": "weather", "arguments": "{}"}
    result = {"type": "function_call_output", "call_id": "a", "output": "Sunny"}
    await apis.request("POST", PATHS["responses"], {"model": "gemini", "input": [HI, use, result]})

    gemini, deepseek, other, translated = (each.body["messages"] for each in upstream.requests)
    for sent in gemini, translated:
        signed = sent[1]["tool_calls"][0]["extra_content"]
        assert signed == {"google": {"thought_signature": "skip_thought_signature_validator"}}
    assert deepseek[1]["reasoning_content"] == ""
    assert (gemini[3:], deepseek[3:], other) == (own, own, [HI, *foreign, *own])


@pytest.mark.parametrize(
    ("provider", "takes_id", "kept"),
    [
        ("mistral", "[A-Za-z0-9]{9}", set()),
        ("groq", "chatcmpl-.*", {"reasoning"}),
        ("openai", ".{1,40}", {"reasoning", "reasoning_content", "annotations", "extra_content"}),
    ],
)
async def test_a_fallback_gets_no_id_or_field_of_anothers_that_it_refuses(
    apis, upstream, provider, takes_id, kept
):
    at(apis, "spare", "chat", provider)
    apis.configure(models={"first": {"upstream": "main", "fallbacks": ["spare"]}})
    await apis.start()
    upstream.strict = False
    upstream.script(json_reply({"error": {"message": "Busy"}}, 503, **{"retry-after": "60"}))
    said, result = called("chatcmpl-tool-" + "a" * 32)
    said |= {"reasoning": "Hm.", "reasoning_content": "Hm.", "annotations": []}
    said["tool_calls"][0]["extra_content"] = {"google": {"thought_signature": "c2ln"}}
    messages = [HI, said, result, HI]

    assert (await apis.request("POST", PATHS["chat"], {"model": "first", "messages": messages})).status == 200

    first, sent = (each.body["messages"] for each in upstream.requests)
    [call] = sent[1]["tool_calls"]
    assert first == messages
    assert re.fullmatch(takes_id, call["id"])
    assert sent[2]["tool_call_id"] == call["id"]
    assert {*sent[1], *call} - {"role", "content", "tool_calls", "id", "type", "function"} == kept
    assert sent[3]["role"] == ("assistant" if provider == "mistral" else "user")


async def test_a_result_may_fail_by_its_status_and_hold_search_results(apis, upstream):
    await apis.start()
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    found = {"type": "search_result", "title": "Oslo", "source": "kb/7", "content": [text("Stale")]}
    result = {"type": "tool_result", "tool_use_id": "a", "status": "failed", "content": [found]}
    messages = [HI, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]

    reply = await ask(apis, "messages", "chat", messages=messages)

    assert "x-sluiceway-dropped" not in reply.headers
    assert upstream.requests[0].body["messages"][2]["content"] == "Error: Oslo (kb/7)\n\nStale"


async def test_a_chat_may_ask_for_thinking_as_other_gateways_take_it(apis, upstream):
    await apis.start()
    for asked in (
        {"thinking": {"type": "enabled", "budget_tokens": 8000}},
        {"reasoning": {"effort": "medium"}},
    ):
        assert "x-sluiceway-dropped" not in (await ask(apis, "chat", "messages", **asked)).headers
        assert upstream.requests[-1].body["thinking"]["budget_tokens"] == 8192


async def test_a_schema_is_enforced_as_far_as_the_upstream_can(apis, upstream):
    await apis.start()
    schema = {"type": "object", "properties": {"maximum": {"type": "array", "items": CITY, "maxItems": 3}}}
    output = {"type": "json_schema", "json_schema": {"name": "cities", "schema": schema, "strict": True}}

    replies = [await ask(apis, "chat", api, response_format=output) for api in ("messages", "responses")]

    closed = {"additionalProperties": False}
    described = {"type": "array", "items": CITY | closed, "description": "(maxItems: 3)"}
    sent = upstream.requests[0].body["output_config"]["format"]["schema"]
    assert sent == {"type": "object", "properties": {"maximum": described}, **closed}
    assert upstream.requests[1].body["text"]["format"] == {
        "type": "json_schema",
        **output["json_schema"],
        "strict": False,
    }
    assert [each.headers["x-sluiceway-dropped"] for each in replies] == ["maxItems", "strict"]


async def test_schemas_as_pydantic_and_zod_write_them_are_taken(apis, upstream):
    await apis.start()
    closed = {"type": "object", "additionalProperties": False}
    properties = {
        "pet": {"oneOf": [CITY, {"type": "null"}], "discriminator": {"propertyName": "city"}},
        "home": CITY | {"type": ["object", "null"]},
        "loose": CITY | {"additionalProperties": True},
        "file": {"type": "string", "format": "path"},
        "day": {"type": "string", "format": "date"},
    }
    schema = closed | {"properties": properties}
    link = closed | {"properties": {"link": {"type": "string", "format": "uri"}}, "required": ["link"]}
    output = {"type": "json_schema", "json_schema": {"name": "pet", "schema": schema}}

    replies = [
        await ask(apis, "chat", "messages", response_format=output),
        await ask(apis, "messages", "responses", output_config={"format": {"schema": link}}),
    ]

    dropped = [each.headers["x-sluiceway-dropped"] for each in replies]
    assert dropped == ["additionalProperties, discriminator, format", "strict"]
    sent = upstream.requests[0].body["output_config"]["format"]["schema"]["properties"]
    assert (len(sent["pet"]["anyOf"]), sent["day"]) == (2, properties["day"])
    assert sent["file"] == {"type": "string", "description": "(format: path)"}


async def test_a_name_that_is_too_long_comes_back_whole(apis, upstream):
    await apis.start()
    name = "mcp__" + "billing_" * 9 + "_find"
    upstream.answer = lambda received: Say("", [(received.body["tools"][0]["function"]["name"], {})])

    assert (await Client(apis, "messages", "chat", tools=[name]).next()).calls[0][1] == name


async def test_free_text_tools_and_namespaces_are_wrapped_and_unwrapped(apis, upstream):
    await apis.start()
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "definition": "start: hunk+"}}
    crm = {
        "type": "namespace",
        "name": "crm",
        "tools": [{"type": "function", "name": "find", "parameters": CITY}],
    }
    for api in ("chat", "messages"):
        upstream.script(Say("", [("patch", {"input": '+ "a"\n'}), ("crm__find", {"city": "Oslo"})]))
        client = Client(apis, "responses", api)
        client.body["tools"] = [patch, crm]
        await client.next()
        custom, function = client.history[1:]
        client.history.append(
            {"type": "custom_tool_call_output", "call_id": custom["call_id"], "output": "Done"}
        )
        client.answer({function["call_id"]: "None"})
        await client.next()

        assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", '+ "a"\n')
        assert (function["namespace"], function["name"]) == ("crm", "find")
        assert upstream.requests[-1].raw.count(b"crm__find") == 2
        assert b"start: hunk+" in upstream.requests[-1].raw


async def test_a_signature_opens_only_for_its_tenant(apis, upstream):
    await apis.start()
    upstream.script(Say("Yes.", thinking="Acme's plan."))
    message = (await ask(apis, "chat", "messages")).json["choices"][0]["message"]
    body = {"model": "messages", "messages": [HI, message | {"reasoning_content": "Altered."}, HI]}

    own, other = [
        await apis.request("POST", PATHS["chat"], body, key=f"{each}-key") for each in ("acme", "globex")
    ]

    assert [b"Acme's plan." in each.raw for each in upstream.requests[1:]] == [True, False]
    assert [each.headers.get("x-sluiceway-dropped") for each in (own, other)] == [None, "thinking"]


@pytest.mark.parametrize(
    ("model", "api", "given", "sent"),
    [
        ("gpt-4o", "chat", {}, {"max_tokens": 16384, "temperature": 0.2, "reasoning_effort": None}),
        (
            "gpt-5",
            "chat",
            {},
            {"max_completion_tokens": 32000, "temperature": None, "reasoning_effort": "high"},
        ),
        ("house", "chat", {"output_config": {}}, {"max_tokens": 32000, "reasoning_effort": "high"}),
        (
            "gpt-4o",
            "responses",
            {"max_tokens": 1},
            {"max_output_tokens": 16, "include": None, "store": False},
        ),
    ],
)
async def test_settings_fit_the_model(apis, upstream, model, api, given, sent):
    at(apis, model, api)
    await apis.start()
    asked = {"max_tokens": 32000, "temperature": 0.2, "thinking": {"type": "adaptive"}}

    await ask(apis, "messages", model, **asked | {"output_config": {"effort": "max"}} | given)

    assert {name: upstream.requests[0].body.get(name) for name in sent} == sent


async def test_thinking_fits_the_model_and_the_limit(apis, upstream):
    at(apis, "claude-opus-5", "messages")
    await apis.start()
    for model, limit in (("messages", 2000), ("messages", 500), ("claude-opus-5", None)):
        await ask(apis, "chat", model, reasoning_effort="high", max_completion_tokens=limit)

    assert [(each.body["max_tokens"], each.body["thinking"]) for each in upstream.requests] == [
        (2000, {"type": "enabled", "budget_tokens": 1500}),
        (500, {"type": "disabled"}),
        (128_000, {"type": "adaptive", "display": "summarized"}),
    ]


async def test_claude_codes_billing_line_does_not_defeat_the_cache(apis, upstream):
    await apis.start()
    for number in "12":
        await ask(
            apis, "messages", "chat", system=[text(f"x-anthropic-billing-header: cch={number};"), text("Hi")]
        )

    assert upstream.requests[0].raw == upstream.requests[1].raw
    assert json.loads(upstream.requests[0].raw)["messages"][0] == {"role": "system", "content": "Hi"}


@pytest.mark.parametrize(
    ("words", "field", "reported"),
    [
        ('"llama3" does not support thinking', "reasoning_effort", "thinking"),
        ("`reasoning_effort` is not supported with this model", "reasoning_effort", "thinking"),
        (
            "Unsupported parameter: 'temperature' is not supported with this model.",
            "temperature",
            "temperature",
        ),
        ("Unrecognized request argument supplied: user", "user", "metadata.user_id"),
    ],
)
async def test_a_hint_that_a_model_refuses_is_left_out_from_then_on(apis, upstream, words, field, reported):
    await apis.start()
    upstream.answer = lambda sent: (
        json_reply({"error": {"message": words}}, 400) if field in sent.body else Say("Hi")
    )
    hints = {"output_config": {"effort": "high"}, "temperature": 0.2, "metadata": {"user_id": "ann"}}

    replies = [await ask(apis, "messages", "chat", **hints) for _ in range(2)]
    upstream.script(json_reply({"error": {"message": "temperature must be below 0.1"}}, 400))

    assert [(each.status, each.headers["x-sluiceway-dropped"]) for each in replies] == [(200, reported)] * 2
    assert (await ask(apis, "messages", "chat", **hints)).status == 400
    assert len(upstream.requests) == 4
