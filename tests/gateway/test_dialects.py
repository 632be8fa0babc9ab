"""Providers and clients bend the formats. Whatever the official SDKs read, the codecs read the same."""

import asyncio
import copy
import json
import random

import anthropic
import openai
import pytest

from sluiceway.conversation.messages import parts_of
from sluiceway.gateway.llm.chat_decoder import ChatDecoder
from sluiceway.gateway.llm.messages import MessagesDecoder
from sluiceway.gateway.llm.responses import ResponsesDecoder
from sluiceway.gateway.pipeline import relay
from tests.support.apis import Client
from tests.support.site import HELLO
from tests.support.upstream import DONE, Raw, Say, chunk, json_reply, sse


def merged(*deltas):
    decoder = ChatDecoder()
    for delta in deltas:
        decoder.read_event({"choices": [{"index": 0, "delta": delta}]})
    (message,) = decoder.messages()
    return message


def call(name=None, arguments=None, **fields):
    function = {key: value for key, value in (("name", name), ("arguments", arguments)) if value is not None}
    return {"tool_calls": [{**fields, "function": function}]}


TWO = [("a", "bill", '{"n":1}'), ("b", "ship", '{"n":2}')]


@pytest.mark.parametrize(
    ("deltas", "calls"),
    [
        ([call("bill", '{"n":1}', id="a"), call("ship", '{"n":2}', id="b")], TWO),
        ([call("bill", '{"n":1}', id="a", index=0), call("ship", '{"n":2}', id="b", index=0)], TWO),
        (
            [
                call("bill", "", id="a"),
                call(None, '{"n":1}'),
                call("ship", '{"n"', id="b"),
                call(None, ":2}"),
            ],
            TWO,
        ),
        (
            [
                call("bill", "", id="a", index=1),
                call("ship", '{"n":2}', id="b", index=2),
                call("", '{"n":1}', id="", index=1),
            ],
            TWO,
        ),
        ([call("bill", '{"n"', id="a", index=0), call("bill", ":1}", id="a", index=0)], TWO[:1]),
        ([call("bill", '{"n"', id="a", index=0), call(None, ":1}", id="made-up", index=0)], TWO[:1]),
        ([call("bi", id="a", index=0), call("ll", index=0), call(None, '{"n":1}', index=0)], TWO[:1]),
        (
            [call("bill", '{"n":1}', id="a", index=0), call("ship", '{"n":2}', id="a", index=1)],
            [TWO[0], ("a", *TWO[1][1:])],
        ),
        (
            [call("bill", '{"n":1}'), call("bill", '{"n":2}')],
            [("", "bill", '{"n":1}'), ("", "bill", '{"n":2}')],
        ),
        ([call("now", id="a", index=0), {"tool_calls": None}, {"tool_calls": []}], [("a", "now", "")]),
        (
            [
                call("bill", '{"n":1}', id="a", index=0),
                call("ship", "", id="b", index=0),
                call(None, '{"n":2}', index=1),
            ],
            TWO,
        ),
        (
            [
                call("bill", '{"n"', id="a", index=0),
                call("ship", '{"n":2}', id="b", index=1),
                call(None, ":1}", id="a", index=2),
            ],
            TWO,
        ),
        (
            [
                {
                    "tool_calls": [
                        *call("bill", "", id="a", index=0)["tool_calls"],
                        *call(None, '{"n":1}', index=0)["tool_calls"],
                    ]
                }
            ],
            TWO[:1],
        ),
        ([call("bill", "", index=0), call(None, '{"n":1}', index=0)], [("", "bill", '{"n":1}')]),
    ],
    ids=[
        "no index",
        "index 0 for all",
        "fragments with no index",
        "numbered from 1, with empty names and ids",
        "name and id repeated",
        "a new id for each fragment",
        "a split name",
        "one id for all",
        "neither id nor index",
        "no arguments",
        "the tail under another index than the head",
        "a known id under a new index",
        "one index twice in a chunk",
        "an index and no id",
    ],
)
def test_streamed_tool_calls_are_told_apart(deltas, calls):
    assert [(part.id, part.name, part.value) for part in parts_of(merged(*deltas))] == calls

    decoder, arguments = ChatDecoder(), [""] * len(calls)
    for delta in copy.deepcopy(deltas):
        decoder.read_event(event := {"choices": [{"index": 0, "delta": delta}]})
        decoder.rewrite(event)
        for each in delta["tool_calls"] or ():  # as an SDK joins them
            arguments[each["index"]] += each["function"].get("arguments", "")
    assert arguments == [each[2] for each in calls]


async def test_the_sdk_reads_calls_that_have_no_index(site, upstream):
    await site.start()
    calls = [call(name, given, id=id_, type="function") for id_, name, given in TWO]
    upstream.script(Raw([*map(chunk, calls), chunk({}, "tool_calls", usage=USAGE), DONE]))

    assert (await Client(site, "chat", "fast").next()).calls == [
        ("a", "bill", {"n": 1}),
        ("b", "ship", {"n": 2}),
    ]


def thinking(text):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}


def detail(**fields):
    return {"reasoning_details": [{"type": "reasoning.text", "index": 0, **fields}]}


@pytest.mark.parametrize(
    ("deltas", "message"),
    [
        (
            [{"role": "assistant", "content": ""}, {"role": "assistant", "content": "Hi"}, {"content": None}],
            {"content": "Hi"},
        ),
        (
            [
                {"content": [thinking("Hm")]},
                {"content": [thinking("m."), {"type": "text", "text": "H"}]},
                {"content": "i"},
            ],
            {"content": [thinking("Hmm."), {"type": "text", "text": "Hi"}]},
        ),
        ([{"reasoning_content": ""}, {"content": "Hi"}], {"content": "Hi", "reasoning_content": ""}),
        (
            [detail(text="Hm"), detail(text="m"), detail(signature="sig")],
            {"content": None, **detail(text="Hmm", signature="sig")},
        ),
        ([{"refusal": "No"}, {"refusal": "."}], {"content": None, "refusal": "No."}),
        (
            [call("f", "{}", id="a", extra_content={"google": {"thought_signature": "sig"}})],
            {
                "content": None,
                **call(
                    "f", "{}", id="a", type="function", extra_content={"google": {"thought_signature": "sig"}}
                ),
            },
        ),
    ],
)
def test_a_stream_gives_the_message_that_a_plain_reply_would(deltas, message):
    assert merged(*deltas) == {"role": "assistant", **message}


def test_events_that_repeat_the_last_ones_shape_are_read_as_any_other():
    shapes = [
        lambda text: {"content": text},
        lambda text: {"role": "assistant", "content": text, "tool_calls": []},
        lambda text: {"content": None, "reasoning_content": text},
        lambda text: {"content": text, "annotations": [{"type": "url_citation"}]},
        lambda text: {"content": [{"type": "text", "text": text}]},
        lambda text: {"function_call": {"arguments": text}},
        lambda text: call("bill", text, id="a", index=0),
        lambda text: call("ship", text, id="b", index=0),
        lambda text: call(None, text, index=0),
        lambda text: call("", text, id="", index=1),
        lambda text: call(None, text),
    ]
    rng = random.Random(0)
    for _ in range(300):
        quick, thorough = ChatDecoder(), ChatDecoder()
        for shape in rng.choices(shapes, k=4):
            index, reason = rng.choice([0, 0, 1]), rng.choice([None] * 7 + ["stop"])
            for text in rng.choices(["{", "}", "退款", "", None], k=4):
                event = {"choices": [{"index": index, "delta": shape(text), "finish_reason": reason}]}
                event |= rng.choice([{}, {}, {"usage": {"prompt_tokens": rng.randrange(9)}}])
                other = copy.deepcopy(event) | {"finish_reason": None}  # which is always merged
                seen = [
                    (
                        [(each.kind, each.channel, each.text) for each in decoder.read_event(given)],
                        decoder.rewrite(given),
                        given["choices"],
                        decoder.take_unauthorized(),
                        decoder.usage,
                        decoder.closes(given, (index,)),
                    )
                    for decoder, given in ((quick, event), (thorough, other))
                ]
                assert seen[0] == seen[1]
        assert quick.messages() == thorough.messages()


def test_streamed_blocks_and_items_are_those_of_a_plain_reply():
    messages, responses = MessagesDecoder({}, issues_id=False, issues_signed=False), ResponsesDecoder()
    use = {"type": "tool_use", "id": "t", "name": "f", "input": {}}
    item = {"type": "function_call", "id": "fc", "call_id": "t", "name": "f", "arguments": ""}
    messages.read_event({"type": "content_block_start", "index": 0, "content_block": use})
    responses.read_event({"type": "response.output_item.added", "output_index": 0, "item": item})
    for part in ('{"n"', ":1}"):
        delta = {"type": "input_json_delta", "partial_json": part}
        messages.read_event({"type": "content_block_delta", "index": 0, "delta": delta})
        responses.read_event(
            {"type": "response.function_call_arguments.delta", "output_index": 0, "delta": part}
        )
    responses.read_event({"type": "response.completed", "response": {"status": "completed", "output": None}})

    assert messages.messages() == [{"role": "assistant", "content": [use | {"input": {"n": 1}}]}]
    assert (responses.messages(), responses.finish_reason) == ([item | {"arguments": '{"n":1}'}], "tool_call")


@pytest.mark.parametrize(
    "events",
    [
        [chunk({"content": "Hi"}, "length")],
        [chunk({"content": "Hi"}, ""), chunk({}, "length"), chunk({}, None)],
        [chunk({"content": "Hi", "finish_reason": "length"})],
        [chunk({"content": "Hi"}), sse({"choices": [{"index": 0, "finish_reason": "length"}]})],
        [chunk({"content": "Hi"}), sse({"choices": [], "finish_reason": "length"})],
        [chunk({"content": "H"}, "length"), chunk({"content": "i"}, "length")],
    ],
)
async def test_a_finish_reason_ends_a_stream_wherever_it_turns_up(site, upstream, events):
    await site.start()
    upstream.script(Raw(events))

    reply = await site.chat(body={"stream": True})

    assert reply.raw == b"".join(events)
    assert await site.calls("status, error, finish_reason") == [
        {"status": 200, "error": None, "finish_reason": "length"}
    ]


@pytest.mark.parametrize("content_type", ["application/json", "text/plain", "application/x-ndjson"])
async def test_a_stream_is_read_whatever_its_content_type(site, upstream, content_type):
    await site.start()
    usage = {"prompt_tokens": 7, "completion_tokens": 1}
    upstream.script(
        Raw([b"\n", chunk({"content": "Hi"}, "stop", usage=usage), DONE], content_type=content_type)
    )

    stream = await site.openai().chat.completions.create(model="fast", messages=HELLO, stream=True)

    assert [each.choices[0].delta.content async for each in stream] == ["Hi"]
    assert stream.response.headers["content-type"] == "text/event-stream"
    assert await site.calls("input_tokens, usage_source") == [{"input_tokens": 7, "usage_source": "reported"}]


USAGE = {"prompt_tokens": 7, "completion_tokens": 1}
SAID = chunk({"content": "Hi"}, "stop", usage=USAGE) + DONE


@pytest.mark.parametrize(
    ("pieces", "content_type"),
    [
        ([SAID.replace(b"\n", b"\r\n")], "text/event-stream"),
        ([SAID.replace(b"data: ", b"data:")], "text/event-stream"),
        ([b": ping\n\n", b"da", SAID[2:]], "application/json"),
    ],
    ids=["CRLF", "no space", "a comment, then a split field"],
)
async def test_events_are_metered_and_pass_unchanged_however_they_are_framed(
    site, upstream, pieces, content_type
):
    await site.start()
    upstream.script(Raw(pieces, content_type=content_type))

    reply = await site.chat(body={"stream": True, "stream_options": {"include_usage": True}})

    assert reply.raw == b"".join(pieces)
    assert await site.calls("input_tokens, error") == [{"input_tokens": 7, "error": None}]


@pytest.mark.parametrize(
    "opening_usage", [{}, {"usage": None}, {"usage": {"input_tokens": 0, "output_tokens": 0}}]
)
async def test_a_messages_stream_with_late_usage_and_stray_blocks_is_read(site, upstream, opening_usage):
    await site.start()
    use = {"type": "tool_use", "id": "t", "name": "find", "input": {}}
    events = [
        {"type": "message_start", "message": {"id": "msg_1", "content": [], **opening_usage}},
        {"type": "content_block_start", "index": 2, "content_block": use},
        {"type": "content_block_delta", "index": 2, "delta": {"type": "text_delta", "text": "\n"}},
        {
            "type": "content_block_delta",
            "index": 2,
            "delta": {"type": "input_json_delta", "partial_json": '{"n":1}'},
        },
        {"type": "content_block_delta", "index": 5, "delta": {"type": "text_delta", "text": "Done"}},
        {
            "type": "message_delta",
            "delta": {"stop_reason": "tool_use"},
            "usage": {"input_tokens": 7, "output_tokens": 3},
        },
        {"type": "message_stop"},
    ]
    upstream.script(Raw([sse(each, each["type"]) for each in events]))

    await site.request("POST", "/v1/messages", {"model": "fast", "messages": HELLO, "stream": True})

    assert await site.calls("input_tokens, output_tokens, finish_reason") == [
        {"input_tokens": 7, "output_tokens": 3, "finish_reason": "tool_call"}
    ]
    (stored,) = await site.sql("SELECT body FROM messages WHERE body LIKE '%assistant%'")
    assert [part.value for part in parts_of(json.loads(stored["body"]))] == [{"n": 1}, "Done"]


async def test_a_plain_reply_that_is_labelled_as_a_stream_is_read(site, upstream):
    await site.start()
    upstream.script(Raw([json.dumps({"choices": [{"message": {"content": "Hi"}}]}).encode()]))

    assert (await site.chat()).json["choices"][0]["message"]["content"] == "Hi"


BUSY = {"error": {"message": "busy", "type": "server_error", "code": 503}}
OVERLOADED = {"type": "error", "error": {"type": "overloaded_error", "message": "busy"}}
STARTED = {"type": "message_start", "message": {"id": "msg_0", "content": [], "usage": {"input_tokens": 5}}}
FAILED = {
    "id": "resp_0",
    "status": "failed",
    "output": [],
    "error": {"code": "rate_limit_exceeded", "message": "busy"},
}
CREATED = {"type": "response.created", "response": {"id": "resp_0", "status": "in_progress", "output": []}}
EARLY_ERRORS = [
    ("chat/completions", json_reply(BUSY), 503),
    ("chat/completions", json_reply({"choices": None, "base_resp": {"status_code": 1002}}), 502),
    ("chat/completions", Raw([b": OPENROUTER PROCESSING\n\n", sse(BUSY), DONE]), 503),
    ("chat/completions", Raw([chunk({"role": "assistant", "content": ""}), sse({"error": "busy"})]), 502),
    ("chat/completions", Raw([sse({"choices": [{"delta": {}, "finish_reason": "error", **BUSY}]})]), 503),
    (
        "messages",
        Raw([sse(STARTED, "message_start"), sse({"type": "ping"}, "ping"), sse(OVERLOADED, "error")]),
        529,
    ),
    ("messages", json_reply(OVERLOADED), 529),
    ("messages", json_reply({"base_resp": {"status_code": 1002, "status_msg": "busy"}}), 502),
    *((path, json_reply({}), 502) for path in ("chat/completions", "messages", "responses")),
    ("chat/completions", json_reply({"id": "chatcmpl_0", "choices": []}), 502),
    ("responses", json_reply(FAILED), 429),
    ("responses", Raw([sse(CREATED), sse({"type": "response.failed", "response": FAILED})]), 429),
    (
        "responses",
        Raw([sse(CREATED), sse({"type": "error", "code": "server_error", "message": "busy"})]),
        500,
    ),
]


@pytest.mark.parametrize(("path", "failure", "status"), EARLY_ERRORS)
async def test_an_error_under_200_before_any_content_falls_back_like_any_other(
    site, upstream, path, failure, status
):
    site.configure(models={"first": {"upstream": "main", "fallbacks": ["fast"]}})
    await site.start()
    body = {"input": "Hi"} if path == "responses" else {"messages": HELLO}
    body["stream"] = failure.content_type == "text/event-stream"
    upstream.script(failure, Say("Spare", piece=9), failure)

    served, alone = [
        await site.request("POST", f"/v1/{path}", body | {"model": name}) for name in ("first", "fast")
    ]

    assert (served.status, b"Spare" in served.raw, b'_0"' in served.raw or b"busy" in served.raw) == (
        200,
        True,
        False,
    )
    assert (alone.status, alone.headers["content-type"]) == (status, "application/json")
    assert [row["status"] for row in await site.calls()] == [status, 200, status]


async def test_an_error_after_content_or_of_the_callers_own_making_is_relayed_and_not_retried(site, upstream):
    site.configure(models={"first": {"upstream": "main", "fallbacks": ["fast"]}})
    await site.start()
    invalid = {"type": "error", "error": {"type": "invalid_request_error", "message": "too long"}}
    upstream.script(Raw([chunk({"content": "Hi"}), sse(BUSY)]), Raw([sse(invalid, "error")]))

    with pytest.raises(openai.APIError, match="busy"):
        [
            _
            async for _ in await site.openai().chat.completions.create(
                model="first", messages=HELLO, stream=True
            )
        ]
    with pytest.raises(anthropic.APIError, match="too long"):
        [
            _
            async for _ in await site.anthropic().messages.create(
                model="first", max_tokens=9, messages=HELLO, stream=True
            )
        ]

    assert len(upstream.requests) == 2


async def test_a_stream_that_is_slow_to_begin_still_gets_its_headers(site, upstream, monkeypatch):
    monkeypatch.setattr(relay, "OPENING_SECONDS", 0.05)
    await site.start()
    thought = asyncio.Event()
    upstream.script(
        Raw([chunk({"role": "assistant"}), thought.wait(), chunk({"content": "Hi"}, "stop"), DONE])
    )

    stream = await site.openai().chat.completions.create(model="fast", messages=HELLO, stream=True)
    first = await anext(stream)
    thought.set()

    assert (first.choices[0].delta.role, [each.choices[0].delta.content async for each in stream]) == (
        "assistant",
        ["Hi"],
    )


async def test_a_tool_call_is_recorded_when_the_last_event_leaves_the_output_out(site, upstream):
    await site.start()
    item = {"type": "function_call", "id": "fc_1", "call_id": "c", "name": "find", "arguments": "{}"}
    last = {"type": "response.completed", "response": {"id": "resp_1", "status": "completed", "output": []}}
    upstream.script(
        Raw([sse({"type": "response.output_item.done", "output_index": 0, "item": item}), sse(last)])
    )

    await site.request("POST", "/v1/responses", {"model": "fast", "input": "Hi", "stream": True})

    assert item in [json.loads(row["body"]) for row in await site.sql("SELECT body FROM messages")]


async def test_an_item_with_its_own_content_loses_only_an_id_that_is_not_the_callers(site, upstream):
    await site.start()
    request = {"model": "fast", "input": "Hi"}
    own, foreign = [
        (await site.request("POST", "/v1/responses", request, key=key)).json["output"][0]
        for key in ("acme-key", "globex-key")
    ]
    made_up = {"type": "function_call_output", "id": "client-1", "call_id": "c", "output": "ok"}

    reply = await site.request("POST", "/v1/responses", request | {"input": [own, foreign, made_up]})
    bare = await site.request("POST", "/v1/responses", request | {"input": [{"id": foreign["id"]}]})

    without_ids = [{key: value for key, value in each.items() if key != "id"} for each in (foreign, made_up)]
    assert (reply.status, bare.status, upstream.requests[-1].body["input"]) == (200, 404, [own, *without_ids])


async def test_repeated_headers_keep_every_value(site, upstream):
    site.configure(upstreams={"main": {"base_url": upstream.url, "headers": {"Anthropic-Beta": "c"}}})
    await site.start()
    headers = [*site.headers().items(), ("anthropic-beta", "a"), ("anthropic-beta", "b")]
    body = json.dumps({"model": "fast", "messages": HELLO})

    async with site.http.post(f"{site.url}/v1/messages", data=body, headers=headers) as reply:
        assert (reply.status, upstream.requests[0].headers["anthropic-beta"]) == (200, "a, b, c")
    two_users = [*headers, ("x-sluiceway-user", "ann"), ("x-sluiceway-user", "bo")]
    async with site.http.post(f"{site.url}/v1/messages", data=body, headers=two_users) as reply:
        assert reply.status == 400


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("//v1/state/notes/k", 200),
        ("/v1//state/notes/k", 200),
        ("/v1/state//notes/k", 200),
        ("/v1/state/notes//k", 400),
    ],
)
async def test_a_doubled_slash_never_changes_where_a_write_goes(site, path, status):
    await site.start()

    assert (await site.request("PUT", path, {"a": 1})).status == status

    assert (await site.request("GET", "/v1/state/notes")).json["keys"] == ["k"] * (status == 200)
    assert len(await site.table("SELECT 1 FROM state")) == (status == 200)


async def test_a_message_that_is_resent_goes_out_as_we_read_it_whatever_its_bytes(site, upstream):
    await site.start()
    message = b'{"role": "user", "content": "hidden", "content": "\\u4f60\\u597d"}'
    raw = b'{"model": "fast", "messages": [%b], "x": 1}' % message

    for _ in range(2):
        await site.request("POST", "/v1/chat/completions", raw)

    expected = '{"model":"small-1","x":1,"messages":[{"role":"user","content":"你好"}]}'.encode()
    assert [each.raw for each in upstream.requests] == [expected, expected]
