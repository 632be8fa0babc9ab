"""An upstream's reply read as neutral blocks, as it arrives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence

import msgspec

from sluiceway.conversation.messages import parts_of
from sluiceway.conversation.prompts import Declined, Said, Text, Thinking, ToolCall
from sluiceway.conversation.replies import Delta
from sluiceway.conversation.values import Object, count, field, objects, string
from sluiceway.gateway.http.json import decode_object
from sluiceway.gateway.llm.chat_decoder import ChatDecoder
from sluiceway.gateway.llm.decoding import ModelDecoder
from sluiceway.gateway.llm.messages import MessagesDecoder
from sluiceway.gateway.llm.signatures import PREFIX
from sluiceway.gateway.llm.translation.chat import MESSAGE_FIELDS
from sluiceway.gateway.llm.translation.losses import Losses
from sluiceway.gateway.llm.translation.ordering import Ordering
from sluiceway.gateway.upstreams.client import UpstreamFailure
from sluiceway.store.records.base import Json


class ReplyReader(ABC):
    def __init__(
        self, decoder: ModelDecoder, blocks: Ordering, seal: Callable[[Object], str], losses: Losses
    ) -> None:
        self.decoder, self.blocks, self.seal, self.losses = decoder, blocks, seal, losses

    @abstractmethod
    def read_event(self, event: Object, deltas: Sequence[Delta]) -> None:
        """Called once the decoder has read it."""

    @abstractmethod
    def finish(self, body: Object | None) -> None:
        """Read whatever has not come in fragments: for a reply that was not streamed, all of `body`."""

    def said(self, part: Json) -> Iterator[Said]:
        for holder in (part, *objects(field(part, "content"))):
            self.losses.update([name for name in ("annotations", "citations") if field(holder, name)])
        for each in parts_of(part):
            match each.kind:
                case "text" | "refusal":
                    yield (Text if each.kind == "text" else Declined)(each.value)
                case "thinking":
                    yield Thinking(each.value, PREFIX)
                case "tool_call":
                    given = each.value or ""
                    text = given if isinstance(given, str) else msgspec.json.encode(given).decode()
                    yield ToolCall(each.id, each.name, text)
                case _:
                    self.losses.add(string(each.value, "type") or each.kind)


class MessagesReplyReader(ReplyReader):
    decoder: MessagesDecoder

    def read_event(self, event: Object, deltas: Sequence[Delta]) -> None:
        index = count(event.get("index")) or 0
        match event.get("type"):
            case "content_block_start":
                for block in self._said(event.get("content_block")):
                    self.blocks.add(index, block, "" if isinstance(block, ToolCall) else block.text)
            case "content_block_delta":
                if text := deltas[0].text if deltas else string(event, "delta", "thinking"):
                    is_text = deltas and deltas[0].kind == "text"  # some servers never open its block
                    self.blocks.add(index, Text() if is_text else None, text)
            case "content_block_stop":
                for block in self._said(self.decoder.block(index)):
                    self.blocks.end(index, block)
            case "message_delta":
                self._read_ending(event.get("delta"))

    def finish(self, body: Object | None) -> None:
        for index, given in enumerate(objects(field(body, "content"))):
            for block in self._said(given):
                self.blocks.end(index, block)
        self._read_ending(body)

    def _said(self, block: Json) -> Iterator[Said]:
        if string(block, "type") in ("thinking", "redacted_thinking"):
            return iter([Thinking(string(block, "thinking") or "", self.seal(block))])
        return self.said(block)

    def _read_ending(self, message: Json) -> None:
        if string(message, "stop_reason") == "pause_turn":  # the nearest word for a turn that is not over
            self.decoder.finish_reason = "length"
            self.losses.add("pause_turn")


class ResponsesReplyReader(ReplyReader):
    _KINDS: dict[str, type[Text | Thinking]] = {"text": Text, "refusal": Declined, "thinking": Thinking}
    _summary: tuple[Json, Json] = None, None

    def read_event(self, event: Object, deltas: Sequence[Delta]) -> None:
        index, item = event.get("output_index"), event.get("item")
        index = index if isinstance(index, int) else string(event, "item_id") or string(item, "id")
        for delta in deltas:
            if kind := self._KINDS.get(delta.kind):
                self.blocks.add((index, kind), kind(), self._break(index, event) + delta.text)
            elif delta.kind == "arguments":
                self.blocks.add((index, ToolCall), None, delta.text)
        _check_not_cancelled(event.get("response"))
        if event.get("type") == "response.output_item.done":
            self._end(index, item)
        elif field(item, "type") == "function_call":
            for call in self.said(item):
                self.blocks.add((index, ToolCall), call, "")

    def finish(self, body: Object | None) -> None:
        _check_not_cancelled(body)
        for index, item in enumerate(self.decoder.messages()):
            if not self.blocks.has_ended(field(item, "id")):  # the last event may number them otherwise
                self._end(index, item)

    def _break(self, index: Json, event: Object) -> str:
        """The parts of a summary are paragraphs."""
        before, self._summary = self._summary, (index, event.get("summary_index"))
        return "\n\n" if before[0] == index and before != self._summary else ""

    def _end(self, index: Json, item: Json) -> None:
        said = list(self.said(item))
        self.losses.update(["phase"] * bool(field(item, "phase")))
        for kind in dict.fromkeys(map(type, said)):
            block = next(each for each in said if type(each) is kind)
            block.text = "".join(each.text for each in said if type(each) is kind)
            if isinstance(block, Thinking) and (item.get("encrypted_content") or item.get("content")):
                block.signature = self.seal({name: item[name] for name in item if name != "status"})
            self.blocks.end((index, kind), block, field(item, "id"))


class ChatReplyReader(ReplyReader):
    """A chat stream never says where a block ends, and may mix the fragments of several calls."""

    decoder: ChatDecoder
    _open: tuple[Hashable, Said] | None = None
    _begun = 0
    _calls = 0
    _thinking_field: Json = None
    _blank = ""
    _signed: Object = {}

    def read_event(self, event: Object, deltas: Sequence[Delta]) -> None:
        for delta in deltas:
            match delta.channel:
                case (0, "delta", "content"):
                    self._add_text(delta.text)
                case (0, "delta", "tool_calls", (int(position), _), "function", "arguments"):
                    self._add_arguments(position, delta.text)
                case (0, "delta", "refusal"):
                    self._add(Declined, delta.text)
                case (0, "delta", name, *_) if delta.kind == "thinking":
                    self._thinking_field = self._thinking_field or name  # some send it under two names
                    if name == self._thinking_field:
                        self._add(Thinking, delta.text)

    def finish(self, body: Object | None) -> None:
        self._close()
        message = next(iter(self.decoder.messages()), Object())
        if not isinstance(message, dict):
            return
        self.losses.add_rest(message, MESSAGE_FIELDS | {"index", "channel", "prefix", "function_call"})
        self.losses.add_rest({name: field(body, name) for name in ("citations", "search_results")}, ())
        said = list(self.said({"role": "assistant", **message}))
        calls = [each for each in said if isinstance(each, ToolCall)]
        signed = _signed_in(message)
        if body is not None:
            thought = "".join(each.text for each in said if isinstance(each, Thinking))
            if thought or signed:
                self.blocks.end("thinking", Thinking(thought, self._signature(signed)))
            for number, each in enumerate(said):
                if isinstance(each, Text) and (each.text.strip() if calls else each.text):
                    self.blocks.end(("text", number), each)
        elif self._blank and not calls:
            self.blocks.end("blank", Text(self._blank))
        for position, call in enumerate(calls):
            self.blocks.end(position, call)
        if signed != self._signed and calls:  # a call's signature comes with it, long after the thinking
            self.blocks.end("signature", Thinking("", self._signature(signed)))
        elif signed != self._signed:  # Claude Code takes a reply's last block for its answer
            self.losses.update(signed)

    def _add_text(self, text: str) -> None:
        """Servers put line breaks between calls, and Anthropic refuses a block of nothing else."""
        if text.isspace() and not (self._open and type(self._open[1]) is Text):
            self._blank += text
        else:
            self._add(Text, self._blank + text)
            self._blank = ""

    def _add(self, kind: type[Text | Thinking], text: str) -> None:
        if not (self._open and type(self._open[1]) is kind):
            self._close()
            self._begun += 1
            self._open = ("begun", self._begun), kind()
        self.blocks.add(*self._open, text)

    def _add_arguments(self, position: int, text: str) -> None:
        if not (self._open and self._open[0] == position):
            self._close()
            calls = self.decoder.so_far().get("tool_calls", [])
            for at in range(self._calls, position + 1):
                name = string(calls[at], "function", "name")
                if not name:  # it is given whole at the end, by when its name has come
                    return
                self.blocks.add(at, ToolCall(string(calls[at], "id") or "", name), "")
                self._calls += 1
            self._open = position, ToolCall("", "")
        self.blocks.add(position, None, text)

    def _close(self) -> None:
        if self._open is None:
            return
        (key, block), self._open = self._open, None
        if isinstance(block, Thinking):
            message = next(iter(self.decoder.messages()), Object())
            block.signature = self._signature(
                _signed_in({"reasoning_details": message.get("reasoning_details")})
            )
        elif isinstance(block, ToolCall) and not _is_whole_object(self.blocks.text(key)):
            return
        self.blocks.end(key, block)

    def _signature(self, signed: Object) -> str:
        self._signed = signed
        return self.seal(signed) if signed else PREFIX


def _check_not_cancelled(response: Json) -> None:
    if string(response, "status") in ("cancelled", "canceled"):
        raise UpstreamFailure(502, "upstream_error", "The upstream cancelled its reply.")


def _signed_in(message: Object) -> Object:
    """OpenRouter's and Gemini's signatures, which have to come back."""
    extras = [each.get("extra_content") for each in objects(message.get("tool_calls"))]
    signed = {"reasoning_details": message.get("reasoning_details"), "extra_content": any(extras) and extras}
    return {name: value for name, value in signed.items() if value}


def _is_whole_object(text: str) -> bool:
    return text.rstrip().endswith("}") and decode_object(text.encode()) is not None
