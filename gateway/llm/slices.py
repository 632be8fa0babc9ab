"""A request as slices of raw JSON. An agent resends its history, so each slice is read only once."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import msgspec

from sluiceway.conversation.messages import Message, Outline, Part, Tool, is_observation, parts_of, role_of
from sluiceway.conversation.values import Object, objects, string
from sluiceway.gateway.http.json import DEEPEST_JSON, parse
from sluiceway.gateway.llm.contents import Contents
from sluiceway.gateway.llm.signatures import signed_blocks, signed_id, without_translated_thinking
from sluiceway.gateway.llm.stored_ids import Reference, presented_ids
from sluiceway.gateway.llm.tools import OfferedTool
from sluiceway.metering.media import Media
from sluiceway.metering.providers import LONGEST_ID
from sluiceway.metering.tokens import TextSize
from sluiceway.redaction.cache import Cache
from sluiceway.redaction.messages import RawMessage, message_digest, message_digests
from sluiceway.redaction.unmasked import SHORT_BYTES
from sluiceway.store.errors import bad_request
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import TenantKeys

REMEMBERED_BYTES = 32 << 20
OUTLINE_BYTES = 700
DECODED_PER_BYTE = 8
TOOLS, SETTINGS = "tools", "settings"
REPLY_FIELDS = frozenset(
    {
        "reasoning",
        "reasoning_content",
        "reasoning_details",
        "extra_content",
        "annotations",
        "refusal",
        "audio",
    }
    | {"parsed", "provider_specific_fields", "thinking_blocks"}
)
"""What providers and SDKs add to a chat's reply, and clients send back with it."""


class Layout(NamedTuple):
    """Where one API keeps the parts of a request."""

    endpoint: str
    offered_tools: Callable[[Object], Iterable[OfferedTool]]
    messages: str
    """The field that holds the list of messages, or else a lone text."""
    instructions: str | None = None


class SliceOutline(Outline, kw_only=True):
    """What policy and holds need of a slice."""

    size: TextSize
    references: tuple[Reference, ...] = ()
    tools: tuple[OfferedTool, ...] = ()
    functions: tuple[Tool, ...] = ()
    media: tuple[Media, ...] = ()
    cache_lifetimes: frozenset[str | None] = frozenset()
    signed_ids: tuple[str, ...] = ()
    token_ids: int = 0
    opaque_tokens: int = 0
    has_translated_thinking: bool = False
    has_long_id: bool = False
    reply_fields: frozenset[str] = frozenset()


class Slice(Message, frozen=True):
    """One message, the list of tools, or all other fields together."""

    outline: SliceOutline
    field: str


Name = tuple[bytes, str, str]
"""A slice's digest, endpoint and field."""
_Known = tuple[SliceOutline, RawMessage | None]
"""With our own encoding, where the caller's differs."""


class SliceCache:
    def __init__(self) -> None:
        self._known = Cache[_Known](REMEMBERED_BYTES)

    def read(self, keys: TenantKeys, layout: Layout, field: str, raws: Sequence[bytes]) -> list[Slice]:
        """What goes upstream is our own encoding, so a repeated key cannot mean another thing there."""
        digests = message_digests(keys, raws)
        return self.recognise(keys, layout, raws, [(digest, layout.endpoint, field) for digest in digests])

    def read_opening(self, keys: TenantKeys, layout: Layout, field: str, raw: bytes) -> Slice:
        """Most short openings get no second turn, and would only push histories out of the cache."""
        if len(raw) > SHORT_BYTES:
            return self.read(keys, layout, field, [raw])[0]
        outline, own = _read(keys, layout, field, raw)
        own = own or RawMessage(raw, message_digest(keys, raw))
        return Slice(own.raw, own.digest, outline, field)

    def recognise(
        self, keys: TenantKeys, layout: Layout, raws: Sequence[bytes], names: Sequence[Name]
    ) -> list[Slice]:
        slices = []
        for raw, name, known in zip(raws, names, self._known.get_all(names), strict=True):
            outline, own = known or self._learn(keys, layout, raw, name)
            digest, _, field = name
            slices.append(
                Slice(own.raw, own.digest, outline, field) if own else Slice(raw, digest, outline, field)
            )
        return slices

    def _learn(self, keys: TenantKeys, layout: Layout, raw: bytes, name: Name) -> _Known:
        if known := self._known.get(name):  # it is in this request twice
            return known
        outline, encoded = _read(keys, layout, name[2], raw)
        weight = len(encoded.raw if encoded else raw) * (
            bool(encoded) + DECODED_PER_BYTE * bool(outline.tools)
        )
        weight += OUTLINE_BYTES + sum([len(each.data or "") for each in outline.media])
        if weight <= REMEMBERED_BYTES // 8:
            self._known.put(name, (outline, encoded), weight)
        return outline, encoded

    def forget(self) -> None:
        self._known.clear()


def as_body(layout: Layout, field: str, value: Json) -> Object:
    """A request that holds nothing but this slice."""
    if field == SETTINGS:
        return cast(Object, value)
    return {TOOLS: value} if field == TOOLS else {layout.messages: [value]}


def _read(keys: TenantKeys, layout: Layout, field: str, raw: bytes) -> _Known:
    value = parse(raw, DEEPEST_JSON - 2)
    outline, own = _outline(layout, field, value), msgspec.json.encode(value)
    return outline, None if own == raw else RawMessage(own, message_digest(keys, own))


def _outline(layout: Layout, field: str, value: Json) -> SliceOutline:
    if field in ("messages", TOOLS):
        items = value if field == TOOLS else [value]
        if not (isinstance(items, list) and all(isinstance(each, dict) for each in items)):
            raise bad_request(f"`{field}` must be an array of objects.")
    if field not in (TOOLS, SETTINGS) and (text := _plain_text(value)) is not None:
        observes = is_observation([Part("text", text)])
        return SliceOutline(role=value["role"], is_observation=observes, size=TextSize.of([text]))
    body = as_body(layout, field, value)
    contents = Contents(body)
    outline = SliceOutline(
        role="",
        size=TextSize.of(contents.texts()),
        references=tuple(presented_ids(layout.endpoint, body)),
        tools=tuple(layout.offered_tools(body)),
        media=tuple(contents.media),
        cache_lifetimes=frozenset(contents.cache_lifetimes),
        signed_ids=tuple(map(signed_id, signed_blocks(body))),
        token_ids=contents.token_ids,
        opaque_tokens=contents.opaque_tokens,
    )
    if outline.tools and field != SETTINGS:
        listed = value if field == TOOLS else value.get("tools")
        outline.functions = tuple(filter(None, map(_function, objects(listed))))
    if field not in (TOOLS, SETTINGS):
        parts = list(parts_of(value))
        outline.has_translated_thinking = without_translated_thinking(value) is not value
        outline.role, outline.speaker = role_of(value), string(value, "role") and string(value, "name")
        outline.is_observation = outline.role == "user" and is_observation(parts)
        outline.call_ids = tuple(part.id for part in parts if part.kind == "tool_call" and part.id)
        outline.result_ids = tuple(part.id for part in parts if part.kind == "tool_result")
        outline.has_long_id = any(len(each) > LONGEST_ID for each in outline.call_ids + outline.result_ids)
        if layout.endpoint == "chat" and (found := REPLY_FIELDS.intersection(_keys_of(value))):
            outline.reply_fields = found
    return outline


def _keys_of(message: Object) -> list[str]:
    return [key for each in (message, *objects(message.get("tool_calls"))) for key in each]


def _plain_text(message: Json) -> str | None:
    """Most messages have a role and a text, and nothing else to look for."""
    if type(message) is not dict or len(message) != 2 or type(text := message.get("content")) is not str:
        return None
    return text if message.get("role") in ("user", "assistant", "system") and "://" not in text else None


def _function(tool: Object) -> Tool | None:
    function = tool.get("function") or tool
    if name := string(function, "name"):
        schema = function.get("parameters") or function.get("input_schema")
        return Tool(name, string(function, "description") or "", schema if isinstance(schema, dict) else {})
    return None
