"""Turning placeholders back into values in a reply, and in a stream that may split one across events.

Under `pii.reply: mask`, the same walk masks what the model wrote.
"""

import re
from collections.abc import Hashable, Sequence

import msgspec

from sluiceway.conversation.messages import is_signed
from sluiceway.conversation.replies import Delta
from sluiceway.conversation.values import Object
from sluiceway.gateway.http.sse import Event
from sluiceway.gateway.pipeline.contract import Decoder
from sluiceway.gateway.upstreams.client import reply_object
from sluiceway.redaction.replies import ReplyFilter, ReplyMasker, StreamFilter
from sluiceway.redaction.threads import INLINE_BYTES
from sluiceway.store.records.base import Json

JSON_TEXT = frozenset({"arguments", "partial_json"})
_STRUCTURE = re.compile(
    r"(?:\w+_)?(?:id|type|reason|signature)|\w+Id|object|model|provider|role|name|status|state|kind|code|data"
    r"|service_tier|system_fingerprint|obfuscation|encrypted_\w+|timestamp|b64_json"
)
_IDENTIFIER = re.compile(r"[A-Za-z0-9_./:+=-]*")
_DATA = frozenset({"input", "data", "metadata"})
"""Objects that are a model's or an agent's own, so that their keys may say what a value is."""


class _Restored(str):
    """Text that must not be restored twice, since a value may itself hold a placeholder."""


class EventRestorer:
    def __init__(self, restorer: ReplyFilter, decoder: Decoder, wants_json: bool) -> None:
        self._restorer = restorer
        self._decoder = decoder
        self._wants_json = wants_json
        self._channels: dict[Hashable, StreamFilter] = {}

    def restored(self, event: Event, value: Object, deltas: Sequence[Delta]) -> bytes:
        """The event as the caller gets it, after any held-back text that has to come before it."""
        source = (event.data or b"").decode(errors="replace")
        may_change = self._restorer.may_change(source)
        if "end_index" in source:
            for annotations, cited in self._decoder.citations(value):
                _move_citations(annotations, cited, self._restorer)
            event = Event(event.with_data(data := msgspec.json.encode(value)), data)
        if not (may_change or self._channels or any(self.may_act_on(each.text) for each in deltas)):
            return event.raw
        texts = [self._channel(each).feed(each.text) for each in deltas]
        before = b""
        for channel, stream in list(self._channels.items()):
            if stream.is_idle or self._decoder.closes(value, channel):
                held_back = self._channels.pop(channel).flush()
                if own := [at for at, each in enumerate(deltas) if each.channel == channel]:
                    texts[own[-1]] += held_back
                elif held_back:
                    before += self._decoder.encode(channel, held_back)
        if not may_change and texts == [each.text for each in deltas]:
            return before + event.raw
        original = msgspec.json.encode(value)
        for each, text in zip(deltas, texts, strict=True):
            each.holder[each.key] = _Restored(text) if may_change else text
        data = msgspec.json.encode(restore(value, self._restorer, self._wants_json) if may_change else value)
        return before + (event.raw if data == original else event.with_data(data))

    def may_act_on(self, fragment: str) -> bool:
        restorer = self._restorer
        return bool(self._channels) or restorer.may_hold(fragment) or restorer.may_change(fragment)

    def flush(self) -> bytes:
        """Whatever is still held back when the stream ends."""
        channels, self._channels = self._channels, {}
        remainders = ((channel, stream.flush()) for channel, stream in channels.items())
        return b"".join(self._decoder.encode(channel, text) for channel, text in remainders if text)

    def save(self) -> list[tuple[Hashable, Json]]:
        """What each channel holds back, for a stream of plain text that another process may continue."""
        return [(channel, stream.save()) for channel, stream in self._channels.items()]

    def resume(self, channel: Hashable, saved: Json) -> None:
        self._channels[channel] = self._restorer.stream(False)
        self._channels[channel].resume(saved)

    def _channel(self, delta: Delta) -> StreamFilter:
        if delta.channel not in self._channels:
            is_json = delta.kind == "arguments" or (self._wants_json and delta.kind == "text")
            self._channels[delta.channel] = self._restorer.stream(is_json)
        return self._channels[delta.channel]


async def read_ahead(restorer: ReplyFilter | None, data: bytes | None, wants_json: bool) -> None:
    """Masking a long reply or event on the event loop would hold up every other call."""
    if isinstance(restorer, ReplyMasker) and data and len(data) > INLINE_BYTES:
        await restorer.read_ahead(len(data), lambda: restore(reply_object(data), restorer, wants_json))


def restore(value: Json, restorer: ReplyFilter, wants_json: bool, key: str = "") -> Json:
    """A reply or an event with its placeholders turned back into values, except in signed text."""
    if isinstance(value, str):
        if type(value) is _Restored:
            return str(value)
        if _STRUCTURE.fullmatch(key):
            return _restore_name(value, restorer)
        is_json = key in JSON_TEXT or (wants_json and key in ("content", "text"))
        return restorer.json_text(value) if is_json else restorer.text(value)
    if isinstance(restorer, ReplyMasker):
        if key == "logprobs":  # they spell the text out
            return [] if isinstance(value, list) else None
        if key in _DATA and isinstance(value, dict):
            return restorer.value(value)
        if key == "parts" and isinstance(value, list):
            value = _mended(value, restorer)
    if isinstance(value, list):
        return [restore(each, restorer, wants_json, key) for each in value]
    if not isinstance(value, dict) or is_signed(value) or value.get("type") == "thinking_delta":
        return value
    restored = {
        _restore_name(name, restorer): restore(each, restorer, wants_json, name)
        for name, each in value.items()
    }
    cited = value.get("text") or value.get("content")
    is_whole = cited and type(cited) is str  # and no fragment of a stream
    if is_whole and isinstance(restored.get("annotations"), list):
        _move_citations(restored["annotations"], str(cited), restorer)
    return restored


def _restore_name(name: str, restorer: ReplyFilter) -> str:
    """An id, or the name of a field, a tool or a model, is never masked."""
    if isinstance(restorer, ReplyMasker) and _IDENTIFIER.fullmatch(name):
        return restorer.restorer.text(name) if restorer.restorer else name
    return restorer.text(name)


def _mended(parts: list[Json], masker: ReplyMasker) -> list[Json]:
    """A stored task keeps a text in the pieces that it was streamed in. If they split a value, they join."""
    texts = [each.get("text") if isinstance(each, dict) else None for each in parts]
    pieces = [text for text in texts if type(text) is str]
    if len(pieces) < 2 or masker.text("".join(pieces)) == "".join(map(masker.text, pieces)):
        return parts
    joined = iter(["".join(pieces)])
    return [
        each | {"text": next(joined, "")} if type(text) is str else each
        for each, text in zip(parts, texts, strict=True)
    ]


def _move_citations(annotations: list[Json], masked: str, restorer: ReplyFilter) -> None:
    """Citations point into the masked text, whose length differs."""
    for annotation in annotations:
        span = annotation.get("url_citation", annotation) if isinstance(annotation, dict) else None
        for edge in ("start_index", "end_index"):
            if isinstance(span, dict) and isinstance(span.get(edge), int):
                before = masked[: span[edge]]  # a stream may cite what it has yet to send
                span[edge] += len(restorer.text(before)) - len(before)
