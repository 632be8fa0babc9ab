"""A reply in the form that was asked for, where a server streams unasked, or answers a stream with a body.

It stays in its own API, with its ids, signatures and unknown fields.
"""

import itertools
from collections.abc import Callable, Iterator

import msgspec

from sluiceway.conversation.values import Object, field, objects, string
from sluiceway.gateway.http.sse import EventParser, encode_event, json_event, typed_event
from sluiceway.gateway.llm.chat_decoder import ChatDecoder
from sluiceway.gateway.llm.decoding import ModelDecoder
from sluiceway.gateway.llm.messages import DELTA_FIELDS
from sluiceway.gateway.pipeline.contract import Incoming
from sluiceway.gateway.upstreams.client import empty_reply, reply_object, unfinished_reply


class Reshaped:
    def __init__(self, reply: Incoming, api: str, decoder: ModelDecoder) -> None:
        """`decoder` is one that nothing else uses."""
        self.status, self.is_streaming = reply.status, not reply.is_streaming
        self._reply, self._decoder = reply, decoder
        self._as_events, self._as_body = _FORMS[api]
        self._is_read = False

    async def whole(self) -> bytes:
        decoder, parser, events = self._decoder, EventParser(), []
        chunk = b"first"
        while chunk and not decoder.has_ended:
            chunk = await self._reply.read()
            for event in parser.feed(chunk) if chunk else filter(None, [parser.rest()]):
                if event.data and event.data.startswith(b"[DONE]"):
                    decoder.has_ended = True
                elif event.data and (value := reply_object(event.data)):
                    decoder.read_event(value)
                    if decoder.error:
                        return msgspec.json.encode(value.get("response") or {"error": value} | value)
                    if string(value, "type") in (None, "message_delta") or "delta" not in value:
                        events.append(value)
        if not decoder.is_whole():
            raise unfinished_reply()
        return msgspec.json.encode(self._as_body(events, decoder))

    async def read(self) -> bytes:
        if self._is_read:
            return b""
        self._is_read, data, decoder = True, await self._reply.whole(), self._decoder
        if (body := reply_object(data)) is not None:
            decoder.read_body(body)
        if body is None or decoder.is_empty(body):
            raise empty_reply()
        if decoder.error and not decoder.messages():
            return json_event({"type": "error", "error": body} | body, "error")
        return b"".join(self._as_events(body))

    async def read_within(self, seconds: float) -> bytes:
        return await self.read()


def _chat_events(body: Object) -> Iterator[bytes]:
    head = {name: body[name] for name in body if name != "usage"} | {"object": "chat.completion.chunk"}
    choices = objects(body.get("choices"))
    for choice in choices:
        choice["delta"] = choice.pop("message", {})
        for index, call in enumerate(objects(field(choice, "delta", "tool_calls"))):
            call["index"] = index
    yield json_event(head | {"choices": choices})
    if body.get("usage"):
        yield json_event(head | {"choices": [], "usage": body["usage"]})
    yield encode_event(b"[DONE]")


def _chat_body(events: list[Object], decoder: ModelDecoder) -> Object:
    assert isinstance(decoder, ChatDecoder)
    head = {name: value for event in events for name, value in event.items() if value}
    choices = [
        {"index": index, "message": message, "finish_reason": reason}
        for (index, reason), message in zip(decoder.stated_reasons.items(), decoder.messages(), strict=False)
    ]
    return head | {"object": "chat.completion", "choices": choices, "usage": decoder.usage_report}


def _messages_events(body: Object) -> Iterator[bytes]:
    ending = {name: body[name] for name in body if name.startswith("stop_")}
    yield typed_event("message_start", message=body | {"content": []} | dict.fromkeys(ending))
    for index, block in enumerate(objects(body.get("content"))):
        texts = {kind: block[key] for kind, key in DELTA_FIELDS.items() if string(block, key)}
        texts.pop("compaction_delta", None)  # `content` is no text of a stream in any other block
        empty: Object = {DELTA_FIELDS[kind]: "" for kind in texts}
        if "input" in block:
            texts["input_json_delta"], empty["input"] = msgspec.json.encode(block["input"]).decode(), {}
        yield typed_event("content_block_start", index=index, content_block=block | empty)
        for kind, text in texts.items():
            yield typed_event(
                "content_block_delta", index=index, delta={"type": kind, DELTA_FIELDS[kind]: text}
            )
        yield typed_event("content_block_stop", index=index)
    yield typed_event("message_delta", delta=ending, usage=body.get("usage") or {"output_tokens": 0})
    yield typed_event("message_stop")


def _messages_body(events: list[Object], decoder: ModelDecoder) -> Object:
    body: Object = {}
    for event in events:
        for each in objects([event.get("message"), event.get("delta")]):
            body |= each
    content = [block for each in decoder.messages() for block in each["content"]]
    return body | {"content": content, "usage": decoder.usage_report}


def _responses_events(body: Object) -> Iterator[bytes]:
    numbers = itertools.count()

    def event(kind: str, **fields: object) -> bytes:
        return typed_event(f"response.{kind}", sequence_number=next(numbers), **fields)

    yield event("created", response=body | {"status": "in_progress", "output": [], "usage": None})
    for index, item in enumerate(objects(body.get("output"))):
        is_message = item.get("type") == "message"
        yield event(
            "output_item.added", output_index=index, item=item | {"content": []} if is_message else item
        )
        for number, part in enumerate(objects(item.get("content")) if is_message else ()):
            place = {"item_id": item.get("id"), "output_index": index, "content_index": number}
            text = part.get("text")
            yield event("content_part.added", **place, part=part | {"text": ""} if text else part)
            if text:
                yield event("output_text.delta", **place, delta=text, logprobs=[])
                yield event("output_text.done", **place, text=text, logprobs=[])
            yield event("content_part.done", **place, part=part)
        yield event("output_item.done", output_index=index, item=item)
    yield event(
        status if (status := body.get("status")) in ("incomplete", "failed") else "completed", response=body
    )


def _responses_body(events: list[Object], decoder: ModelDecoder) -> Object:
    responses = objects([event.get("response") for event in events])
    return next(reversed(responses), {}) | {"output": decoder.messages()}


_FORMS: dict[
    str, tuple[Callable[[Object], Iterator[bytes]], Callable[[list[Object], ModelDecoder], Object]]
] = {
    "chat": (_chat_events, _chat_body),
    "responses": (_responses_events, _responses_body),
    "messages": (_messages_events, _messages_body),
}
