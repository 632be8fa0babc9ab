"""What the model APIs share in reading a request, and in writing it for an upstream."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Annotated, ClassVar, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Raw
from multidict import CIMultiDict, MultiMapping

from sluiceway.conversation.messages import INSTRUCTING, Conversation
from sluiceway.conversation.values import LARGEST_COUNT, Object, count, field, string
from sluiceway.gateway.http.errors import openai_error
from sluiceway.gateway.http.json import parse_as, parse_object
from sluiceway.gateway.http.memory import MOST_MESSAGES
from sluiceway.gateway.http.sse import json_event
from sluiceway.gateway.llm.contents import Contents
from sluiceway.gateway.llm.decoding import ModelDecoder
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.end_user import digest_identifiers, named_user
from sluiceway.gateway.llm.signatures import add_required_thinking, without_translated_thinking
from sluiceway.gateway.llm.slices import SETTINGS, TOOLS, Layout, Slice, SliceCache, as_body
from sluiceway.gateway.llm.tools import OfferedTool
from sluiceway.gateway.upstreams.client import Outgoing, passed_on
from sluiceway.metering.prices import STANDARD_TIERS
from sluiceway.metering.quotes import CostFactors, HostedTool
from sluiceway.policy.decisions import Kind
from sluiceway.policy.model import LONGEST_NAME
from sluiceway.redaction.messages import RawMessage
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.sealing import TenantKeys

OPENING_MESSAGES = 2
"""Instructions and a question."""
TOKENS_PER_MESSAGE = 4
TOOL_PROMPT_TOKENS = 250
SEARCH_TOKENS = 128_000
"""The most that OpenAI lets a search add to the input."""
LARGEST_CHUNK_TOKENS = 4096
FREE_TOOLS = ("mcp", "video_read")
"""OpenAI's hosted tools that cost only their tokens."""

T = TypeVar("T")
Count = Annotated[int, Meta(le=LARGEST_COUNT)] | None
ModelName = Annotated[str, Meta(min_length=1, max_length=LONGEST_NAME)]

always_searches = re.compile(r"gpt-.*-search|:online").search
_fields = msgspec.json.Decoder(dict[str, Raw])
_items = msgspec.json.Decoder(list[Raw])


class Fields(msgspec.Struct):
    """The settings that the gateway acts on. All others pass unchecked."""

    model: ModelName
    models: list[ModelName] | None = None
    stream: bool | None = None
    stream_options: Object | None = None
    service_tier: str | None = None
    n: Count = None


class Limits(NamedTuple):
    """What a budget adds to a request, so that it cannot cost more than was held."""

    fields: Object
    """They take the place of the caller's output limits. One that is None is left out."""
    tool_uses: int | None = None


class ModelRequest(ABC):
    layout: ClassVar[Layout]
    path: ClassVar[str]
    fields: ClassVar[type[Fields]]
    output_limit_fields: ClassVar[tuple[str, ...]] = ()
    takes_text: ClassVar[bool] = False
    """A lone text may stand where the messages go."""
    is_conversation: ClassVar[bool] = True
    """If not, whatever stands there is one message of the user's."""
    needs_messages: ClassVar[bool] = True
    probe_body: ClassVar[Object] = {"messages": [{"role": "user", "content": "Hi"}]}
    key_header: ClassVar[str] = "authorization"
    passed_headers: ClassVar[tuple[str, ...]] = ("openai-beta",)
    default_headers: ClassVar[dict[str, str]] = {}
    error_body = staticmethod(openai_error)
    withholding_keys: TenantKeys | None = None
    """Set where replies are masked, to seal signed text, which cannot be."""

    def __init__(self, raw: bytes, headers: MultiMapping[str], keys: TenantKeys, cache: SliceCache) -> None:
        self.headers, self.endpoint = headers, self.layout.endpoint
        self.keys, self._cache = keys, cache
        fields = parse_as(_fields, raw, "The body must be a JSON object.")
        for name in fields:  # some servers ignore the case of keys
            if name != (folded := name.casefold()) and folded in _known_names(type(self)):
                raise bad_request(f"`{name}` must be spelled `{folded}`.")
        self.slices = list(self._take_slices(fields))
        """In the order of the prompt: tools, instructions and messages. The settings come last."""
        self.body = parse_object(settings := msgspec.json.encode(fields))
        """The settings: every field but the tools, the instructions and the messages."""
        self._check()
        listed = self.layout.messages
        if self.needs_messages and not (self._has_list or any(each.field == listed for each in self.slices)):
            raise bad_request(f"`{listed}` is required.")
        self.slices.append(self._slice(SETTINGS, settings))
        self.model: str = self.body["model"]
        self.streams = bool(self.body.get("stream"))
        self.user = named_user(self.endpoint, self.body)
        digest_identifiers(self.endpoint, self.body, keys)  # so `body` no longer holds the user's name

    @property
    def messages(self) -> list[Slice]:
        return self.slices[self.slices[0].field == TOOLS : -1]

    @property
    def wants_json(self) -> bool:
        return False

    @property
    def keeps_history(self) -> bool:
        """The provider stores the conversation, and a later request can continue it by id."""
        return False

    @property
    def tools(self) -> list[OfferedTool]:
        return [tool for each in self.slices for tool in each.outline.tools]

    def conversation(self) -> Conversation | None:
        if not self.is_conversation:
            return None
        previous = string(self.body, "previous_response_id")
        # Codex may offer its tools in the first item.
        functions = next(filter(None, (each.outline.functions for each in self.slices[:2])), ())
        return Conversation(self.messages, functions, previous)

    def history_share(self) -> float:
        """The share of the request, by length, that is earlier turns sent again."""
        history = so_far = 0
        for each in self.messages:
            so_far += 0 if each.outline.role in INSTRUCTING else len(each.raw)
            history = so_far if each.outline.role == "assistant" else history
        return history and history / sum([len(each.raw) for each in self.slices])

    def tier(self) -> str | None:
        tier = string(self.body, "service_tier")
        return tier and tier[:LONGEST_NAME]  # prices are cached under it

    def permissions(self) -> Iterator[tuple[Kind, str]]:
        for tool in self.tools:
            yield "tools", tool.name
        for name in self.body.get("models") or ():
            yield "models", name
        if (tier := self.tier()) and tier not in STANDARD_TIERS:
            yield "service_tiers", tier

    def cost_factors(self) -> CostFactors | None:
        """None for a request that generates nothing, and so costs nothing."""
        tools, lifetimes = self.tools, {ttl for each in self.slices for ttl in each.outline.cache_lifetimes}
        factors = CostFactors(
            choices=max(self.body.get("n") or 1, 1),
            tier=self.tier(),
            tools=[_hosted(tool) for tool in tools if tool.hosted],
            other_models=self.body.get("models") or [],
            hidden_tokens=TOKENS_PER_MESSAGE * len(self.slices) + (TOOL_PROMPT_TOKENS if tools else 0),
            long_cache_write=next((f"cache_write_{ttl}" for ttl in ("12h", "1h") if ttl in lifetimes), None),
        )
        if any(tool.hosted and not tool.definition for tool in tools) or always_searches(self.model):
            add_search(factors)
        if self.body.get("stop_server_tools_when"):  # OpenRouter's, which overrides any limit on tool calls
            factors.unbounded = "`stop_server_tools_when`"
        self.add_cost_factors(factors)
        return factors

    @abstractmethod
    def add_cost_factors(self, factors: CostFactors) -> None: ...

    @abstractmethod
    def decoder(self, is_masked: bool) -> ModelDecoder: ...

    def error_event(self, refusal: Refusal) -> bytes:
        return json_event(openai_error(refusal))

    def texts(self, of: Slice) -> list[str]:
        return list(Contents(as_body(self.layout, of.field, of.decoded())).texts())

    def replace(self, changed: Mapping[int, RawMessage]) -> None:
        """Takes the new JSON of some slices, by position."""
        self.slices, raws = self.slices.copy(), [each.raw for each in changed.values()]
        names = [(each.digest, self.layout.endpoint, self.slices[at].field) for at, each in changed.items()]
        for at, new in zip(changed, self._cache.recognise(self.keys, self.layout, raws, names), strict=True):
            self.slices[at] = new
            if new.field == SETTINGS:
                self.body = parse_object(new.raw)

    def as_probe(self) -> "ModelRequest":
        """The cheapest request of this kind, whose reply will say which model a deployment is."""
        raw = msgspec.json.encode({"model": self.model, **self.probe_body})
        return type(self)(raw, self.headers, self.keys, self._cache)

    def restated(self, api: type["ModelRequest"], body: Object, slices: list[Slice]) -> "ModelRequest":
        """This request in another API, from parts that the gateway wrote and so need not read."""
        other = api.__new__(api)
        vars(other).update(vars(self), endpoint=api.layout.endpoint, _has_list=True)
        other.body, other.slices = body, slices
        return other

    def encode(
        self, to: Destination, tenant: str, limits: Limits | None, unowned: Collection[str]
    ) -> Outgoing:
        """`unowned` are ids of input items that are not the caller's, and are left out."""
        body = self.body | {"model": to.model}
        if limits:
            replaced = {*self.output_limit_fields, *limits.fields}
            body = {name: body[name] for name in body if name not in replaced}
            body |= {name: value for name, value in limits.fields.items() if value is not None}
        self.adapt(body, to, limits)
        listed: list[Raw] = []
        if self._has_list:
            body[self.layout.messages] = listed
        required = to.provider.thinking_with_calls if self.layout.endpoint == "chat" else None
        for each in self.slices[:-1]:
            raw = each.raw
            outline = each.outline
            is_edited = (limits and outline.tools and limits.tool_uses) or (unowned and outline.references)
            lacks_thinking = required and outline.call_ids and f'"{required}":"'.encode() not in raw
            if (is_edited or lacks_thinking or outline.has_translated_thinking) and not (
                raw := self._edited(each, limits, unowned, required)
            ):
                continue
            if each.field == self.layout.messages and self._has_list:
                listed.append(Raw(raw))
            else:
                body[each.field] = Raw(raw if each.field == TOOLS else _content_of(raw))
        headers = upstream_headers(type(self), self.headers, to, tenant)
        return Outgoing("POST", to.url(self.path), headers, msgspec.json.encode(body))

    def adapt(self, body: Object, to: Destination, limits: Limits | None) -> None:  # noqa: B027
        """Change this attempt's copy of the settings."""

    def limit_tools(self, part: Object, limits: Limits) -> None:  # noqa: B027
        """Change a part of the request that offers tools, where each tool carries its own limits."""

    def _edited(
        self, of: Slice, limits: Limits | None, unowned: Collection[str], required: str | None
    ) -> bytes:
        if (value := without_translated_thinking(of.decoded())) is None:
            return b""
        if of.outline.call_ids:
            add_required_thinking(value, required)
        if string(value, "id") in unowned:
            del value["id"]
        if limits:
            self.limit_tools(as_body(self.layout, of.field, value), limits)
        return msgspec.json.encode(value)

    def _take_slices(self, fields: dict[str, Raw]) -> Iterator[Slice]:
        name, instructions = self.layout.messages, self.layout.instructions
        if _is_filled(fields.get(TOOLS)):
            yield self._slice(TOOLS, bytes(fields.pop(TOOLS)))
        if instructions and _is_filled(fields.get(instructions)):
            yield self._slice(instructions, b'{"role":"system","content":%b}' % fields.pop(instructions))
        start = bytes(memoryview(fields[name])[:1]) if name in fields else b"n"
        self._has_list = start == b"[" and self.is_conversation
        if self._has_list:
            if len(items := parse_as(_items, fields.pop(name), "")) > MOST_MESSAGES:
                raise Refusal(413, "too_large", f"`{name}` exceeds the limit of {MOST_MESSAGES} items.")
            raws = list(map(bytes, items))
            opening = raws.pop() if 0 < len(raws) <= OPENING_MESSAGES else None
            yield from self._cache.read(self.keys, self.layout, name, raws) if raws else ()
            if opening:
                yield self._cache.read_opening(self.keys, self.layout, name, opening)
        elif start in (b'"', b"[") and self.takes_text:
            message = b'{"role":"user","content":%b}' % fields.pop(name)
            yield self._cache.read_opening(self.keys, self.layout, name, message)
        elif start != b"n":
            raise bad_request(f"`{name}` must be {'a string or ' * self.takes_text}an array.")

    def _slice(self, name: str, raw: bytes) -> Slice:
        return self._cache.read(self.keys, self.layout, name, [raw])[0]

    def _check(self) -> None:
        given = checked_fields(self.body, self.fields)
        if not all(map(str.isprintable, (given.model, *(given.models or ())))):
            raise bad_request("A `model` must be a name of printable characters.")


def upstream_headers(
    api: type[ModelRequest], given: MultiMapping[str], to: Destination, tenant: str
) -> CIMultiDict[str]:
    headers = passed_on(given, api.passed_headers)
    headers["content-type"] = "application/json"
    for name, value in (to.upstream.headers | to.credential_header(tenant, api.key_header)).items():
        # aiohttp keeps repeated headers only where their names are in one case.
        (headers.add if name.lower().endswith("-beta") else headers.__setitem__)(name.lower(), value)
    for name, value in api.default_headers.items():
        headers.setdefault(name, value)
    return headers


def checked_fields(body: Object, kind: type[T], *, strict: bool = True) -> T:
    try:
        return msgspec.convert(body, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise bad_request(f"The body does not fit: {str(error).replace('`$.', '`')}.") from None


def add_search(factors: CostFactors) -> None:
    """A search that a setting or a model's name turns on runs once, and the reply does not list it."""
    factors.tools = factors.tools or [HostedTool("web_search", SEARCH_TOKENS)]
    if {tool.name for tool in factors.tools} == {"web_search"}:
        factors.max_tool_uses, factors.certain_tool_uses = 1, {"web_search": 1}


@functools.cache
def _known_names(api: type[ModelRequest]) -> set[str | None]:
    return {*api.fields.__struct_fields__, TOOLS, api.layout.messages, api.layout.instructions}


def _content_of(message: bytes) -> bytes:
    """Of a field that `_take_slices` wrapped as a message, such as `system`."""
    return message[message.index(b',"content":') + len(',"content":') : -1]


def _is_filled(raw: Raw | None) -> bool:
    return raw is not None and (len(raw) > len("null") or bytes(raw) not in (b"null", b'""', b"[]"))


def _hosted(tool: OfferedTool) -> HostedTool:
    name, definition = tool.name, tool.definition
    if name == "web_search" and field(definition, "return_token_budget") != "unlimited":
        return HostedTool(name, SEARCH_TOKENS)
    if name == "file_search":
        return HostedTool(name, (count(definition.get("max_num_results")) or 20) * LARGEST_CHUNK_TOKENS)
    return HostedTool(name, has_fee=name not in FREE_TOOLS)
