"""A reply that the gateway writes, whole or streamed, in each model API. Its blocks come in order."""

import itertools
import time
from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from sluiceway.conversation.messages import arguments_object
from sluiceway.conversation.prompts import Declined, Said, Text, Thinking, ToolCall
from sluiceway.conversation.replies import FinishReason
from sluiceway.conversation.values import Object, field
from sluiceway.gateway.http.sse import encode_event, json_event, typed_event
from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.metering.usage import Usage
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.records.base import new_id


class Ending(NamedTuple):
    reason: FinishReason
    usage: Usage
    extra: Object = {}
    """Further fields of the reply."""


class ReplyEncoder(ABC):
    """The methods that take a block return its events. A reply that is not streamed ignores them."""

    id_prefix: ClassVar[str]
    has_refusals: ClassVar[bool] = True
    """It has a place for a refusal's words. Otherwise they are the text."""

    def __init__(self, request: ModelRequest) -> None:
        self.id, self.created = new_id(self.id_prefix), int(time.time())
        self.request, self.body, self.model = request, request.body, request.model
        self.blocks: list[Said] = []
        self._fragments: list[str] | None = None
        """Of the last block, while it is open."""

    def begin(self, block: Said) -> bytes:
        ended = self.end()
        self.blocks.append(block)
        self._fragments = []
        return ended + self._begin(block)

    def add(self, text: str) -> bytes:
        assert self._fragments is not None
        self._fragments.append(text)
        return self._add(self.blocks[-1], text) if text else b""

    def end(self) -> bytes:
        if self._fragments is None:
            return b""
        self.blocks[-1].text, self._fragments = "".join(self._fragments), None
        return self._end(self.blocks[-1])

    def text(self, piece: str) -> bytes:
        return (b"" if self._fragments is not None else self.begin(Text())) + self.add(piece)

    @abstractmethod
    def opening(self, usage: Usage | None = None) -> bytes: ...

    @abstractmethod
    def closing(self, ending: Ending) -> bytes: ...

    @abstractmethod
    def whole(self, ending: Ending) -> Object: ...

    @abstractmethod
    def ping(self) -> bytes: ...

    def failure(self, refusal: Refusal) -> bytes:
        return self.request.error_event(refusal)

    def aside(self, event: Object) -> bytes:
        """What happens inside a graph's run, where the API has room for it."""
        return b""

    def continuable_id(self) -> str | None:
        """The id by which a later request may continue from this reply."""
        return None

    @abstractmethod
    def _begin(self, block: Said) -> bytes: ...

    @abstractmethod
    def _add(self, block: Said, text: str) -> bytes: ...

    @abstractmethod
    def _end(self, block: Said) -> bytes: ...


class ChatEncoder(ReplyEncoder):
    id_prefix = "chatcmpl"
    _FIELDS = {Text: "content", Declined: "refusal", Thinking: "reasoning_content"}
    _calls = _signatures = 0

    def opening(self, usage: Usage | None = None) -> bytes:
        return self._chunk({"role": "assistant", "content": ""})

    def closing(self, ending: Ending) -> bytes:
        events = self._chunk({}, self._finish(ending), **ending.extra)
        if field(self.body, "stream_options", "include_usage"):
            events += self._chunk({}, choices=[], usage=_openai_usage(ending.usage, "prompt", "completion"))
        return events + encode_event(b"[DONE]")

    def whole(self, ending: Ending) -> Object:
        message: Object = {"role": "assistant", "content": None, "refusal": None}
        for block in self.blocks:
            if isinstance(block, ToolCall):
                message.setdefault("tool_calls", []).append(self._call(block, block.text))
            elif block.text or type(block) is Text:
                name = self._FIELDS[type(block)]
                message[name] = (message.get(name) or "") + block.text
        if signed := list(filter(_is_signed, self.blocks)):
            message["reasoning_details"] = list(map(self._detail, signed, itertools.count()))
        choice = {"index": 0, "message": message, "finish_reason": self._finish(ending), "logprobs": None}
        usage = _openai_usage(ending.usage, "prompt", "completion")
        return self._head("chat.completion") | {"choices": [choice], "usage": usage} | ending.extra

    def ping(self) -> bytes:
        return b": working\n\n"

    def aside(self, event: Object) -> bytes:
        return self._chunk({}, sluiceway_event=event)

    def _begin(self, block: Said) -> bytes:
        if not isinstance(block, ToolCall):
            return b""
        self._calls += 1
        return self._chunk({"tool_calls": [{"index": self._calls - 1, **self._call(block, "")}]})

    def _add(self, block: Said, text: str) -> bytes:
        if not isinstance(block, ToolCall):
            return self._chunk({self._FIELDS[type(block)]: text})
        more = {"custom": {"input": text}} if block.is_custom else {"function": {"arguments": text}}
        return self._chunk({"tool_calls": [{"index": self._calls - 1, **more}]})

    def _end(self, block: Said) -> bytes:
        if not _is_signed(block):
            return b""
        self._signatures += 1
        return self._chunk({"reasoning_details": [self._detail(block, self._signatures - 1)]})

    def _call(self, call: ToolCall, text: str) -> Object:
        kind, given = ("custom", "input") if call.is_custom else ("function", "arguments")
        return {"id": call.id, "type": kind, kind: {"name": call.name, given: text}}

    def _detail(self, block: Said, index: int) -> Object:
        """In OpenRouter's form, which many clients know to send back."""
        assert isinstance(block, Thinking)
        return {"type": "reasoning.encrypted", "data": block.signature, "index": index}

    def _finish(self, ending: Ending) -> str:
        return "tool_calls" if ending.reason == "tool_call" else ending.reason

    def _head(self, kind: str) -> Object:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.model}

    def _chunk(self, delta: Object, finish: str | None = None, **fields: object) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return json_event(self._head("chat.completion.chunk") | {"choices": [choice]} | fields)


class ResponsesEncoder(ReplyEncoder):
    """Each block is an item."""

    id_prefix = "resp"
    _TEXTS = {Text: "output_text", Declined: "refusal", Thinking: "reasoning_summary_text"}

    def __init__(self, request: ModelRequest) -> None:
        super().__init__(request)
        self._numbers = itertools.count()
        self._items: list[Object] = []
        self._place: Object = {}
        self._kind = ""
        """Of the open block's events."""

    def opening(self, usage: Usage | None = None) -> bytes:
        return self._event("created", response=self._begun()) + self.ping()

    def closing(self, ending: Ending) -> bytes:
        whole = self.whole(ending)
        return self._event(whole["status"], response=whole)

    def whole(self, ending: Ending) -> Object:
        reason = {"length": "max_output_tokens", "content_filter": "content_filter"}.get(ending.reason)
        if reason and self._items:
            self._items[-1]["status"] = "incomplete"
        return self._begun() | {
            "status": "incomplete" if reason else "completed",
            "incomplete_details": reason and {"reason": reason},
            "output": self._items,
            "usage": _openai_usage(ending.usage, "input", "output"),
            **ending.extra,
        }

    def ping(self) -> bytes:
        return self._event("in_progress", response=self._begun())

    def failure(self, refusal: Refusal) -> bytes:
        """The SDK raises on the first event, and Codex reads only the second."""
        failed = {"status": "failed", "error": {"code": refusal.code, "message": refusal.message}}
        return super().failure(refusal) + self._event("failed", response=self._begun() | failed)

    def continuable_id(self) -> str | None:
        return None if self.body.get("store") is False else self.id

    def _begin(self, block: Said) -> bytes:
        index = len(self._items)
        if isinstance(block, ToolCall):
            self._kind = "custom_tool_call_input" if block.is_custom else "function_call_arguments"
            prefix = "ctc" if block.is_custom else "tsc" if block.is_search else "fc"
            if block.is_search:  # it has no fragments
                self._kind = ""
            self._place = {"item_id": new_id(prefix), "output_index": index}
        else:
            self._kind = self._TEXTS[type(block)]
            prefix, within = (
                ("rs", "summary_index") if isinstance(block, Thinking) else ("msg", "content_index")
            )
            self._place = {"item_id": new_id(prefix), "output_index": index, within: 0}
        item = self._item(block, "", []) | {"status": "in_progress"}
        events = self._event("output_item.added", output_index=index, item=item)
        return events + self._part_event("added", block, "")

    def _add(self, block: Said, text: str) -> bytes:
        more: Object = {"logprobs": []} if type(block) is Text else {}
        return self._event(f"{self._kind}.delta", **self._place, delta=text, **more) if self._kind else b""

    def _end(self, block: Said) -> bytes:
        item = self._item(block, block.text, [self._part(block, block.text)]) | {"status": "completed"}
        if isinstance(block, Thinking):
            item["encrypted_content"] = block.signature
        if isinstance(block, ToolCall):
            whole: Object = {"name": block.name, "input" if block.is_custom else "arguments": block.text}
        else:
            whole = {"refusal" if isinstance(block, Declined) else "text": block.text, "logprobs": []}
        self._items.append(item)
        return (
            (self._event(f"{self._kind}.done", **self._place, **whole) if self._kind else b"")
            + self._part_event("done", block, block.text)
            + self._event("output_item.done", output_index=self._place["output_index"], item=item)
        )

    def _item(self, block: Said, text: str, parts: list[Object]) -> Object:
        item = {"id": self._place["item_id"]}
        if isinstance(block, Thinking):
            return item | {"type": "reasoning", "summary": parts}
        if not isinstance(block, ToolCall):
            return item | {"type": "message", "role": "assistant", "content": parts}
        if block.is_search:
            search = {"type": "tool_search_call", "execution": "client", "arguments": arguments_object(text)}
            return {**item, **search, "call_id": block.id}
        kind, given = ("custom_tool_call", "input") if block.is_custom else ("function_call", "arguments")
        item |= {"namespace": block.namespace} if block.namespace else {}
        return item | {"type": kind, "call_id": block.id, "name": block.name, given: text}

    def _part(self, block: Said, text: str) -> Object:
        if isinstance(block, Declined):
            return {"type": "refusal", "refusal": text}
        if isinstance(block, Thinking):
            return {"type": "summary_text", "text": text}
        return {"type": "output_text", "text": text, "annotations": []}

    def _part_event(self, stage: str, block: Said, text: str) -> bytes:
        if isinstance(block, ToolCall):
            return b""
        kind = "reasoning_summary_part" if isinstance(block, Thinking) else "content_part"
        return self._event(f"{kind}.{stage}", **self._place, part=self._part(block, text))

    def _begun(self) -> Object:
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "previous_response_id": self.body.get("previous_response_id"),
            "output": [],
            "tools": [],
            "tool_choice": self.body.get("tool_choice") or "auto",
            "parallel_tool_calls": self.body.get("parallel_tool_calls") is not False,
        }

    def _event(self, kind: str, **fields: object) -> bytes:
        return typed_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


class MessagesEncoder(ReplyEncoder):
    id_prefix = "msg"
    has_refusals = False
    _STOPS = {"length": "max_tokens", "tool_call": "tool_use", "content_filter": "refusal"}

    def opening(self, usage: Usage | None = None) -> bytes:
        return typed_event("message_start", message=self._begun() | {"usage": self._usage(usage or Usage())})

    def closing(self, ending: Ending) -> bytes:
        delta = {"stop_reason": self._stop(ending), "stop_sequence": None}
        totals = typed_event("message_delta", delta=delta, usage=self._usage(ending.usage), **ending.extra)
        return totals + typed_event("message_stop")

    def whole(self, ending: Ending) -> Object:
        content = [self._block(each, is_whole=True) for each in self.blocks]
        fields = {"content": content, "stop_reason": self._stop(ending), "usage": self._usage(ending.usage)}
        return self._begun() | fields | ending.extra

    def ping(self) -> bytes:
        return typed_event("ping")

    def _begin(self, block: Said) -> bytes:
        empty = self._block(block, is_whole=False)
        return typed_event("content_block_start", index=len(self.blocks) - 1, content_block=empty)

    def _add(self, block: Said, text: str) -> bytes:
        if isinstance(block, Text):
            return self._delta({"type": "text_delta", "text": text})
        if isinstance(block, Thinking):
            return self._delta({"type": "thinking_delta", "thinking": text})
        return self._delta({"type": "input_json_delta", "partial_json": text})

    def _end(self, block: Said) -> bytes:
        signature = b""
        if isinstance(block, Thinking):
            signature = self._delta({"type": "signature_delta", "signature": block.signature})
        return signature + typed_event("content_block_stop", index=len(self.blocks) - 1)

    def _delta(self, delta: Object) -> bytes:
        return typed_event("content_block_delta", index=len(self.blocks) - 1, delta=delta)

    def _block(self, block: Said, is_whole: bool) -> Object:
        text = block.text * is_whole
        if isinstance(block, Thinking):
            return {"type": "thinking", "thinking": text, "signature": block.signature * is_whole}
        if isinstance(block, ToolCall):
            return {"type": "tool_use", "id": block.id, "name": block.name, "input": arguments_object(text)}
        return {"type": "text", "text": text}

    def _stop(self, ending: Ending) -> str:
        has_refused = any(isinstance(each, Declined) for each in self.blocks)
        return self._STOPS.get(ending.reason) or ("refusal" if has_refused else "end_turn")

    def _begun(self) -> Object:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return head | {"content": [], "stop_reason": None, "stop_sequence": None}

    def _usage(self, usage: Usage) -> Object:
        """Here the input leaves out what was read from the cache or written to it."""
        return {
            "input_tokens": usage.input - usage.cached - usage.cache_write,
            "cache_read_input_tokens": usage.cached,
            "cache_creation_input_tokens": usage.cache_write,
            "output_tokens": usage.output,
            "output_tokens_details": {"thinking_tokens": usage.reasoning},
        }


_ENCODERS: dict[str, type[ReplyEncoder]] = {
    "chat": ChatEncoder,
    "responses": ResponsesEncoder,
    "messages": MessagesEncoder,
}


def encoder_for(request: ModelRequest) -> ReplyEncoder:
    if request.endpoint not in _ENCODERS:
        raise bad_request(
            f"A graph answers at /v1/chat/completions, /responses and /messages, not {request.path}."
        )
    return _ENCODERS[request.endpoint](request)


def _is_signed(block: Said) -> bool:
    return isinstance(block, Thinking) and bool(block.signature)


def _openai_usage(usage: Usage, read: str, written: str) -> Object:
    return {
        f"{read}_tokens": usage.input,
        f"{read}_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": usage.cache_write},
        f"{written}_tokens": usage.output,
        f"{written}_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.input + usage.output,
    }
