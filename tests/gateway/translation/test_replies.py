"""Replies as odd as real servers' are, read by the official SDKs in another API."""

import asyncio

import pytest

from sluiceway.gateway.llm.translation import replies
from tests.gateway.test_dialects import call
from tests.support.apis import PATHS, Client, ask, assert_well_formed, request
from tests.support.upstream import DONE, Raw, Say, chunk, json_reply, sse

CALLERS = ("messages", "responses")
TWO = [("bill", {"n": 1}), ("ship", {"n": 2})]
USED = chunk(choices=[], usage={"prompt_tokens": 7, "completion_tokens": 3})


def stream(*deltas, finish="stop"):
    return Raw([*map(chunk, deltas), chunk({}, finish), USED, DONE])


STREAMS = {
    "mixed fragments": (
        [
            call("bill", '{"n"', id="a", index=0),
            call("ship", '{"n"', id="b", index=1),
            call(None, ":1}", index=0),
            call(None, ":2}", index=1),
        ],
        "",
        TWO,
    ),
    "no index, and one id": (
        [call("bill", '{"n":1}', id="a"), call("ship", '{"n":2}', id="a", index=1)],
        "",
        TWO,
    ),
    "a split name": (
        [call("bi", id="a", index=0), call("ll", index=0), call(None, '{"n":1}', index=0)],
        "",
        TWO[:1],
    ),
    "no arguments first": (
        [call("now", id="a", index=0), call("ship", '{"n":2}', id="b", index=1)],
        "",
        [("now", {}), TWO[1]],
    ),
    "arguments as an object": ([call("bill", {"n": 1}, id="a", index=0)], "", TWO[:1]),
    "line breaks between calls": (
        [
            {"content": "\n"},
            call("bill", '{"n":1}', id="a"),
            {"content": "\n"},
            call("ship", '{"n":2}', id="b"),
        ],
        "",
        TWO,
    ),
    "text inside a call": (
        [call("bill", '{"n"', id="a", index=0), {"content": "Wait"}, call(None, ":1}", index=0)],
        "Wait",
        TWO[:1],
    ),
    "thinking again and again": (
        [{"content": "A"}, {"reasoning": "Hm"}, {"content": " "}, {"content": "B", "reasoning": "m"}],
        "A B",
        [],
    ),
}


async def test_odd_chat_streams(apis, upstream, subtests):
    await apis.start()
    for name, (deltas, text, calls) in STREAMS.items():
        upstream.answer = stream(*deltas)
        for caller in CALLERS:
            with subtests.test(f"{name} for {caller}"):
                answer = await Client(apis, caller, "chat").next()
                events = (await ask(apis, caller, "chat", stream=True)).events

                assert (answer.text, [each[1:] for each in answer.calls]) == (text, calls)
                assert len({each[0] for each in answer.calls}) == len(calls)
                assert answer.stop in ("completed", "tool_use" if calls else "end_turn")
                assert_well_formed(caller, events)


@pytest.mark.parametrize("is_streamed", [True, False])
async def test_stop_reasons(apis, upstream, is_streamed):
    await apis.start()
    for say, stops in [
        (Say("Cut", [("bill", {})], finish="length"), ("max_tokens", "max_output_tokens")),
        (Say("No no no", finish="repetition"), ("max_tokens", "max_output_tokens")),
        (Say("No", finish="content_filter"), ("refusal", "content_filter")),
        (Say("No", finish="content_filter: OTHER"), ("refusal", "content_filter")),
        (Say("No", finish="RECITATION"), ("refusal", "content_filter")),
        (Say("", more={"refusal": "No."}), ("refusal", "completed")),
        (Say("Hi", finish="tool_calls"), ("end_turn", "completed")),
    ]:
        upstream.answer = say
        assert [(await Client(apis, each, "chat", stream=is_streamed).next()).stop for each in CALLERS] == [
            *stops
        ]
    for stop in ("model_context_window_exceeded", "pause_turn"):
        usage = {"input_tokens": 1, "output_tokens": 1}
        upstream.answer = json_reply({"content": [], "stop_reason": stop, "usage": usage})
        assert (await Client(apis, "chat", "messages", stream=is_streamed).next()).stop == "length"
    for reason in ("max_messages", "reasoning_deadline_exceeded", None):
        cut = {"id": "resp_1", "status": "incomplete", "incomplete_details": {"reason": reason}, "output": []}
        upstream.answer = json_reply(cut)
        assert (await Client(apis, "chat", "responses", stream=is_streamed).next()).stop == "length"


@pytest.mark.parametrize("is_streamed", [True, False])
async def test_a_reply_that_its_server_disowns_is_an_error(apis, upstream, is_streamed):
    await apis.start()
    use = {"type": "tool_use", "id": "toolu_1", "name": "bill", "input": {}}
    failed = [("messages", json_reply({"content": [use], "stop_reason": "schema_enforcement_failed"}))]
    for stop in ("abort", "network_error", "function_call_filter: MALFORMED_FUNCTION_CALL"):
        failed.append(("chat", Say("Half", finish=stop)))
    for api, upstream.answer in failed:
        reply = await ask(apis, "responses", api, stream=is_streamed)

        assert b"upstream_error" in reply.raw and b"response.completed" not in reply.raw


@pytest.mark.parametrize("is_streamed", [True, False])
async def test_geminis_and_openrouters_signatures_come_back(apis, upstream, is_streamed):
    await apis.start()
    upstream.strict = False
    extra = {"google": {"thought_signature": "c2ln"}}
    details = [{"type": "reasoning.text", "text": "Hm.", "signature": "c2ln", "index": 0}]
    for caller in CALLERS:
        more = {"reasoning": "Hm.", "reasoning_details": details}
        upstream.script(Say("", TWO[:1], more=more, call_fields={"extra_content": extra}))
        client = Client(apis, caller, "chat", tools=["bill"], stream=is_streamed)
        answer = await client.next()
        client.answer({answer.calls[0][0]: "Paid"})
        await client.next()

        said = upstream.requests[-1].body["messages"][1]
        assert answer.thinking == said["reasoning_content"] == "Hm."
        assert (said["reasoning_details"], said["tool_calls"][0]["extra_content"]) == (details, extra)


async def test_blocks_that_hold_only_a_signature_come_back_in_order(apis, upstream):
    await apis.start()
    upstream.strict = False
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "c2ln"},
        {"type": "redacted_thinking", "data": "ZGF0YQ"},
        {"type": "tool_use", "id": "toolu_1", "name": "bill", "input": {}},
    ]
    for caller in ("chat", "responses"):
        usage = {"input_tokens": 1, "output_tokens": 1}
        upstream.script(json_reply({"content": blocks, "stop_reason": "tool_use", "usage": usage}))
        client = Client(apis, caller, "messages", tools=["bill"])
        client.answer({(await client.next()).calls[0][0]: "Paid"})
        await client.next()

        assert upstream.requests[-1].body["messages"][1]["content"] == blocks


async def test_text_whose_block_was_never_opened_arrives(apis, upstream):
    await apis.start()
    said = {"type": "content_block_delta", "index": 5, "delta": {"type": "text_delta", "text": "Done"}}
    upstream.script(Raw([sse(said), sse({"type": "message_stop"})]))

    assert (await Client(apis, "chat", "messages").next()).text == "Done"


async def test_a_responses_stream_with_no_fragments_or_cancelled(apis, upstream):
    await apis.start()
    item = {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "bill", "arguments": '{"n":1}'}
    last = {"id": "resp_1", "status": "completed", "output": [item]}
    upstream.script(Raw([sse({"type": "response.completed", "response": last})]))
    upstream.script(Raw([sse({"type": "response.cancelled", "response": last | {"status": "cancelled"}})]))

    answer = await Client(apis, "messages", "responses").next()
    cancelled = await ask(apis, "messages", "responses", stream=True)

    assert (answer.calls, answer.stop, answer.usage[0] > 0) == ([("a", *TWO[0])], "tool_use", True)
    assert (cancelled.status, cancelled.json["error"]["code"]) == (502, "upstream_error")


@pytest.mark.parametrize(("caller", "ping"), [("messages", b"ping"), ("responses", b"response.in_progress")])
async def test_a_silent_upstream_is_covered_by_events_and_still_times_out(
    apis, upstream, monkeypatch, caller, ping
):
    monkeypatch.setattr(replies, "QUIET_SECONDS", 0.02)
    apis.configure(models={"chat": apis.config["models"]["chat"] | {"timeout": 0.4}})
    await apis.start()
    upstream.script(Raw([chunk({"content": "Hi"}), asyncio.Event().wait()]))

    reply = await apis.request("POST", PATHS[caller], request(caller, "chat", stream=True))

    assert reply.raw.count(b"event: " + ping) > 2
    assert [each["type"] for each in reply.events].count("error") == 1
    assert await apis.calls("status") == [{"status": 504}]
