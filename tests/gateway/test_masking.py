"""PII toward the provider, in each protocol, and the way back."""

import json
import re

import pytest

from sluiceway.redaction.detector import Detector
from sluiceway.redaction.placeholders import PLACEHOLDER
from tests.support.site import key_entry
from tests.support.stored_text import places_showing
from tests.support.upstream import DONE, Raw, Say, chunk, json_reply, sse

ANN, BO = "ann@example.com", "bo@example.com"
PROTOCOLS = ["chat", "responses", "messages"]


def placeholders(received):
    return [match[0] for match in PLACEHOLDER.finditer(received.raw.decode())]


def echo(piece=5):
    """A model that repeats the first placeholder, in its text and in a tool call."""
    return lambda received: Say(f"To {(p := placeholders(received)[0])}.", [("send", {"to": p})], piece=piece)


async def ask(site, protocol, text, stream):
    """The reply's text and its tool call's arguments, as the official SDK puts them together."""
    messages = [{"role": "user", "content": text}]
    if protocol == "chat":
        create, request = site.openai().chat.completions, {"model": "fast", "messages": messages}
        if stream:
            async with create.stream(**request) as events:
                reply = await events.get_final_completion()
        else:
            reply = await create.create(**request)
        message = reply.choices[0].message
        return message.content, json.loads(message.tool_calls[0].function.arguments)
    if protocol == "responses":
        reply = await site.openai().responses.create(model="fast", input=messages, stream=stream)
        if not stream:
            return reply.output_text, json.loads(reply.output[1].arguments)
        events = [event async for event in reply]
        said, arguments = (
            "".join(e.delta for e in events if e.type.endswith(f"{kind}.delta"))
            for kind in ("text", "arguments")
        )
        assert (said, arguments) == (events[-1].response.output_text, events[-1].response.output[1].arguments)
        return said, json.loads(arguments)
    create, request = site.anthropic().messages, {"model": "fast", "max_tokens": 99, "messages": messages}
    if stream:
        async with create.stream(**request) as events:
            reply = await events.get_final_message()
    else:
        reply = await create.create(**request)
    return reply.content[0].text, reply.content[1].input


@pytest.fixture
async def reversible(site):
    for tenant in ("acme", "globex"):
        site.policy(tenant, pii={"upstream": "reversible"}, keys=[key_entry(f"{tenant}-other")])
    return await site.start()


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_values_return_in_text_and_tool_arguments_at_every_split(reversible, upstream, protocol):
    for stream, piece in [(False, 5), *((True, size) for size in (1, 2, 3, 4, 7, 11, 26, 100))]:
        upstream.script(echo(piece))

        assert await ask(reversible, protocol, f"请联系{ANN}谢谢", stream) == (f"To {ANN}.", {"to": ANN})

    sent = upstream.requests[0].raw.decode()
    assert f"请联系{placeholders(upstream.requests[0])[0]}谢谢" in sent
    assert (
        len({each.raw for each in upstream.requests[1:]}) == 1
    )  # so a provider's prompt cache keeps working


async def test_a_placeholder_split_at_each_offset_is_restored(reversible, upstream):
    def split_at(offset):
        def answer(received):
            marker = placeholders(received)[0]
            return Raw(
                [chunk({"content": marker[:offset]}), chunk({"content": marker[offset:]}, "stop"), DONE]
            )

        return answer

    for offset in range(1, 25):
        upstream.script(split_at(offset))
        reply = await reversible.chat(ANN, body={"stream": True})
        assert "".join(event["choices"][0]["delta"]["content"] for event in reply.events[:-1]) == ANN


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_half_a_marker_is_flushed_before_the_finish(reversible, upstream, protocol):
    upstream.script(lambda received: Say(f"See {placeholders(received)[0][:9]}", [("send", {})]))

    said, _ = await ask(reversible, protocol, ANN, stream=True)

    assert said == f"See {placeholders(upstream.requests[0])[0][:9]}"


async def test_in_chat_the_remainder_comes_before_the_finish_event(reversible, upstream):
    upstream.script(Say("Mail [EMA"))

    events = (await reversible.chat(ANN, body={"stream": True})).events

    assert [event["choices"][0]["delta"].get("content") for event in events[-3:-1]] == ["[EMA", None]
    assert events[-2]["choices"][0]["finish_reason"] == "stop"


async def test_each_value_has_one_placeholder_wherever_it_sits(reversible, upstream):
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": "send", "arguments": json.dumps({"to": ANN})},
    }
    messages = [
        {"role": "user", "content": [{"type": "text", "text": ANN}]},
        {"role": "user", "content": BO},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c1", "content": f"Sent to {ANN}"},
    ]
    upstream.script(lambda received: Say(" ".join(placeholders(received))))

    reply = await reversible.chat(body={"messages": messages})

    (sent,) = upstream.requests
    assert (b"example.com" in sent.raw, len(set(placeholders(sent)))) == (False, 2)
    assert json.loads(sent.body["messages"][2]["tool_calls"][0]["function"]["arguments"]) == {
        "to": placeholders(sent)[0]
    }
    assert reply.json["choices"][0]["message"]["content"] == f"{ANN} {BO} {ANN} {ANN}"


async def test_a_value_with_quotes_keeps_json_valid(reversible, upstream):
    name = 'Ann "Red" O\'Hara'
    upstream.answer = lambda received: Say(
        json.dumps({"to": (p := placeholders(received)[0])}), [("send", {"to": p})]
    )
    wants_json = {"response_format": {"type": "json_object"}}

    reply = await reversible.chat(json.dumps({"customer_name": name}), body=wants_json)

    message = reply.json["choices"][0]["message"]
    assert (
        json.loads(message["content"])
        == json.loads(message["tool_calls"][0]["function"]["arguments"])
        == {"to": name}
    )
    assert (await ask(reversible, "chat", json.dumps({"customer_name": name}), stream=True))[1] == {
        "to": name
    }


async def test_an_earlier_turns_value_returns_only_to_whoever_supplied_it(reversible, upstream):
    site = reversible
    await site.chat(ANN, run="r1", user="u1")
    marker = placeholders(upstream.requests[0])[0]
    (stored,) = await site.sql("SELECT body FROM messages WHERE body LIKE '%EMAIL%'")
    from_a_log = PLACEHOLDER.search(stored["body"])[0]
    await site.stop()
    await site.start()
    upstream.answer = Say(f"{marker} {from_a_log}")

    async def said(**options):
        return (await site.chat(f"Say {marker} {from_a_log}", **options)).json["choices"][0]["message"][
            "content"
        ]

    assert await said(run="r1", user="u1") == f"{ANN} {from_a_log}"
    for other in ({"key": "globex-key"}, {"key": "acme-other"}, {"user": "u2"}, {"run": "r2"}):
        assert await said(**{"run": "r1", "user": "u1"} | other) == f"{marker} {from_a_log}"
    await site.sql("SELECT 1")
    assert places_showing(site.data, marker) == []


async def test_a_response_carries_its_values_to_retrieval_and_to_the_next_turn(reversible, upstream):
    site = reversible
    upstream.script(echo())
    made = (await site.request("POST", "/v1/responses", {"model": "fast", "input": ANN})).json
    marker = placeholders(upstream.requests[0])[0]
    upstream.answer = json_reply({"id": "resp_next", "output": [{"content": [{"text": marker}]}]})
    chained = {"model": "fast", "input": "Again?", "previous_response_id": made["id"]}

    for key, expected in (("acme-key", ANN), ("acme-other", marker)):
        replies = [await site.request("GET", f"/v1/responses/{made['id']}", key=key)]
        replies.append(await site.request("POST", "/v1/responses", chained, key=key))
        assert [reply.json["output"][0]["content"][0]["text"] for reply in replies] == [expected] * 2


async def test_citations_follow_the_restored_text(reversible, upstream):
    def cite(received):
        text = f"{placeholders(received)[0]} wrote this"
        note = {
            "type": "url_citation",
            "url_citation": {"start_index": len(text) - 4, "end_index": len(text)},
        }
        return json_reply({"choices": [{"message": {"content": text, "annotations": [note]}}]})

    upstream.script(cite)

    message = (await reversible.chat(ANN)).json["choices"][0]["message"]

    span = message["annotations"][0]["url_citation"]
    assert message["content"][span["start_index"] : span["end_index"]] == "this"


@pytest.mark.parametrize("form", ["alone", "with text", "with no text", "responses"])
async def test_a_streams_citations_follow_the_restored_text(reversible, upstream, form):
    def cite(received):
        text = f"{placeholders(received)[0]} wrote this"
        span = {"start_index": len(text) - 4, "end_index": len(text), "title": text}
        if form == "responses":
            place = {"item_id": "m", "output_index": 0, "content_index": 0}
            events = [
                *({"type": "response.output_text.delta", "delta": each, **place} for each in text),
                {"type": "response.output_text.annotation.added", "annotation": span, **place},
                {"type": "response.completed", "response": {"status": "completed"}},
            ]
            return Raw(list(map(sse, events)))
        last = {"alone": None, "with text": "is", "with no text": ""}[form]
        pieces = [chunk({"content": each}) for each in text.removesuffix(last or "")]
        return Raw([*pieces, chunk({"content": last, "annotations": [{"url_citation": span}]}, "stop"), DONE])

    upstream.script(cite)

    if form == "responses":
        reply = await reversible.request(
            "POST", "/v1/responses", {"model": "fast", "input": ANN, "stream": True}
        )
    else:
        reply = await reversible.chat(ANN, body={"stream": True})

    [(start, end)] = re.findall(rb'"start_index": ?(\d+), ?"end_index": ?(\d+)', reply.raw)
    assert f"{ANN} wrote this"[int(start) : int(end)] == "this"


async def test_structure_and_binary_data_are_left_exactly(reversible, upstream):
    card = "4111111111111111"
    schema = {
        "type": "object",
        "properties": {"email": {"type": "string", "format": "email"}},
        "required": ["email"],
    }
    body = {
        "model": "fast",
        "seed": int(card),
        "tools": [{"type": "function", "name": "Find_Customer", "parameters": schema}],
        "input": [
            {"type": "reasoning", "encrypted_content": f"gAAA+{card}/==", "summary": []},
            {"type": "function_call", "call_id": f"call-{card}", "name": "Find_Customer", "arguments": "{}"},
            {
                "role": "user",
                "content": [{"type": "input_image", "image_url": f"data:image/png;base64,/{card}+"}],
            },
        ],
    }

    await reversible.request("POST", "/v1/responses", body)

    assert upstream.requests[0].body == body | {"model": "small-1"}


async def test_a_masked_message_name_is_still_a_valid_name(reversible, upstream):
    await reversible.chat(body={"messages": [{"role": "user", "name": "13812345678", "content": "Hi"}]})

    name = upstream.requests[0].body["messages"][0]["name"]
    assert name.startswith("PHONE_") and name.isidentifier()


async def test_mask_is_one_way_and_block_refuses(site, upstream):
    site.policy("acme", pii={"upstream": "mask"})
    site.policy("globex", pii={"upstream": "block"}, mode="observe")
    await site.start()
    upstream.script(echo())

    masked, blocked = await site.chat(ANN), await site.chat(ANN, key="globex-key")

    assert placeholders(upstream.requests[0])[0] in masked.json["choices"][0]["message"]["content"]
    assert (blocked.status, blocked.json["error"]["code"], len(upstream.requests)) == (403, "pii_blocked", 1)
    assert "EMAIL" in blocked.json["error"]["message"] and ANN not in blocked.raw.decode()
    assert (await site.chat("Nothing personal", key="globex-key")).status == 200
    token_ids = await site.request("POST", "/v1/embeddings", {"model": "fast", "input": [[1, 2, 3]]})
    assert (token_ids.status, "Send text" in token_ids.json["error"]["message"]) == (403, True)


async def test_a_failing_detector_refuses_the_call_and_stores_nothing_raw(
    site, upstream, monkeypatch, caplog
):
    def fail(self, text, *_, **__):
        raise RuntimeError(f"cannot scan {text}")

    site.policy("acme", pii={"upstream": "mask"})
    await site.start()
    monkeypatch.setattr(Detector, "find", fail)

    refused, passed = await site.chat(ANN), await site.chat(ANN, key="globex-key")

    assert (refused.json["error"]["code"], passed.status, len(upstream.requests)) == (
        "masking_failed",
        200,
        1,
    )
    assert await site.sql("FROM messages WHERE body ->> 'role' = 'user'") == []
    assert (places_showing(site.data, ANN), ANN in caplog.text) == ([], False)


async def test_data_under_a_key_that_usually_holds_structure_is_masked(reversible, upstream):
    result = {"id": "13812345678", "name": ANN, "detail": "call 13812345678"}
    schema = {"type": "json_schema", "name": "reply", "schema": {"description": ANN}}
    items = [
        {"type": "function_call_output", "output": result},
        {
            "type": "function_call_output",
            "output": [{"type": "customer", "name": ANN, "status": f"mail {ANN}"}],
        },
        {"role": "user", "content": [{"type": "input_file", "file_data": f"Write to {ANN}"}]},
    ]

    await reversible.request(
        "POST", "/v1/responses", {"model": "fast", "input": items, "text": {"format": schema}}
    )

    email, phone = sorted(set(placeholders(upstream.requests[0])))
    assert (phone[:7], email[:7]) == ("[PHONE_", "[EMAIL_")
    masked = json.dumps([items, schema]).replace("13812345678", phone).replace(ANN, email)
    sent = upstream.requests[0].body
    assert [sent["input"], sent["text"]["format"]] == json.loads(masked)


async def test_a_signed_url_keeps_its_signature(reversible, upstream):
    query = "?X-Amz-Credential=AKIAIOSFODNN7EXAMPLE%2F1&X-Amz-Signature=ab12"
    image = {"type": "image_url", "image_url": {"url": f"https://files.test/a.png{query}"}}

    await reversible.chat([image, {"type": "text", "text": ANN}])

    assert upstream.requests[0].body["messages"][0]["content"][0] == image


@pytest.mark.parametrize("messages", [1, 3])
@pytest.mark.parametrize("mode", ["reversible", "allow"])
async def test_too_many_values_are_neither_sent_unmasked_nor_stored(
    site, upstream, monkeypatch, mode, messages
):
    monkeypatch.setattr("sluiceway.redaction.masker.MOST_VALUES", 25)
    site.policy("acme", pii={"upstream": mode})
    await site.start()
    texts = [" ".join(f"u{n}@example.com" for n in range(at, 30, messages)) for at in range(messages)]

    reply = await site.chat(body={"messages": [{"role": "user", "content": each} for each in texts]})

    if mode == "reversible":
        assert (reply.status, upstream.requests) == (413, [])
        assert "personal values" in reply.json["error"]["message"]
    else:
        assert reply.status == 200
        await site.gateway.redactor.flush()
        stored = str(await site.sql("FROM messages"))
        assert stored.count("[left out: over 25 personal values]") == 1
        assert "example.com" not in stored
