"""Anthropic's Messages API."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator

from sluiceway.gateway.destinations import Destination
from sluiceway.gateway.protocols.base import (
    Bounds,
    Demand,
    Object,
    Outgoing,
    Piece,
    Reader,
    Reference,
    field,
    json_event,
    objects,
    string,
)
from sluiceway.gateway.protocols.model_request import ModelRequest, earlier_turns, hosted_tool_name, resources
from sluiceway.metering.usage import anthropic_usage
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json
from sluiceway.store.records.calls import Call
from sluiceway.store.sealing import TenantKeys

API_VERSION = "2023-06-01"
DELTA_FIELDS = {"text_delta": "text", "input_json_delta": "partial_json", "thinking_delta": "thinking"}
BILLED_TOOLS = ("web_search", "code_execution")
"""Its other built-in tools cost only their tokens."""
TOOL_PROMPT_TOKENS = 600
BUILT_IN_TOOL_TOKENS = 1000

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def anthropic_error(refusal: Refusal) -> Object:
    kind = _ERROR_TYPES.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": refusal.message, "code": refusal.code}}


class MessagesReader(Reader):
    def __init__(self, built_in_tools: dict[str, str]) -> None:
        """A policy names a built-in tool by its type, and a reply by its name."""
        super().__init__()
        self._built_in_tools = built_in_tools
        self._counts: Object = {}
        self._blocks: dict[Json, Object] = {}
        self._fragments: defaultdict[Hashable, list[str]] = defaultdict(list)

    def read_body(self, body: Object) -> None:
        self.model = string(body, "model")
        self.failed |= body.get("type") == "error"
        self._read_totals(body, body)
        for index, block in enumerate(objects(body.get("content"))):
            self._read_block(index, block)

    def read_event(self, event: Object) -> bool:
        match event.get("type"):
            case "message_start" if isinstance(event.get("message"), dict):
                self.read_body(event["message"])
                self.usage_is_partial = True
            case "content_block_start" if isinstance(event.get("content_block"), dict):
                self._read_block(_index(event), event["content_block"])
            case "message_delta":
                self._read_totals(event, event.get("delta"))
                self.usage_is_partial = False
            case "message_stop":
                self.ended = True
            case "error":
                self.ended = self.failed = True
        for piece in self.pieces(event):
            self._fragments[piece.channel].append(piece.holder[piece.key])
        return True

    def messages(self) -> list[Json]:
        blocks = {index: dict(block) for index, block in self._blocks.items()}
        for channel, fragments in self._fragments.items():
            assert isinstance(channel, tuple)
            blocks.setdefault(channel[0], {})[DELTA_FIELDS[channel[1]]] = "".join(fragments)
        return [{"role": "assistant", "content": list(blocks.values())}] if blocks else []

    def pieces(self, event: Object) -> Iterator[Piece]:
        kind = string(event, "delta", "type")
        if kind in DELTA_FIELDS and string(event["delta"], DELTA_FIELDS[kind]):
            yield Piece((_index(event), kind), event["delta"], DELTA_FIELDS[kind], kind == "input_json_delta")

    def closes(self, event: Object, channel: Hashable) -> bool:
        assert isinstance(channel, tuple)
        return self.ended or (event.get("type") == "content_block_stop" and _index(event) == channel[0])

    def filler(self, channel: Hashable, held_back: str) -> bytes:
        assert isinstance(channel, tuple)
        delta = {"type": channel[1], DELTA_FIELDS[channel[1]]: held_back}
        return json_event(
            {"type": "content_block_delta", "index": channel[0], "delta": delta}, "content_block_delta"
        )

    def _read_totals(self, holder: Object, message: Json) -> None:
        if isinstance(holder.get("usage"), dict):  # later counts are cumulative, so they overwrite
            self._counts |= {name: count for name, count in holder["usage"].items() if count is not None}
            self.usage = anthropic_usage(self._counts)
            self.tier = (
                "fast" if self._counts.get("speed") == "fast" else string(self._counts, "service_tier")
            )
        if container := string(message, "container", "id"):
            self.issued.append(Reference("container", container))

    def _read_block(self, index: int, block: Object) -> None:
        self._blocks[index] = block
        if block.get("type") == "tool_use":
            name = string(block, "name") or ""
            self.tools_called.append(self._built_in_tools.get(name, name))
        if (string(block, "type") or "").endswith("code_execution_tool_result"):  # files that the model made
            self.issued += resources(block)


def _index(event: Object) -> int:
    index = event.get("index")
    return index if isinstance(index, int) else 0


class Messages(ModelRequest):
    endpoint = "messages"
    path = "/messages"
    required = ("messages",)
    types = {"messages": (list,), "speed": (str,), "mcp_servers": (list,)}
    output_limit_fields = ("max_tokens",)
    key_header = "x-api-key"
    passed_headers = ("anthropic-version", "anthropic-beta")

    @property
    def wants_json(self) -> bool:  # type: ignore[override]
        return bool(field(self.body, "output_config", "format") or self.body.get("output_format"))

    async def outgoing(self, to: Destination, caller: Caller, call: Call, bounds: Bounds) -> Outgoing:
        request = await super().outgoing(to, caller, call, bounds)
        request.headers.setdefault("anthropic-version", API_VERSION)
        return request

    def adapt(self, body: Object, to: Destination, bounds: Bounds) -> None:
        super().adapt(body, to, bounds)
        if bounds.tool_uses:
            body["tools"] = [
                tool | {"max_uses": bounds.tool_uses} if _searches(tool) else tool for tool in body["tools"]
            ]

    def tools(self) -> Iterator[tuple[str, bool]]:
        for tool in self.body.get("tools") or ():
            kind = hosted_tool_name(string(tool, "type") or "custom")
            yield (string(tool, "name") or "", False) if kind == "custom" else (kind, kind in BILLED_TOOLS)
        if self.body.get("mcp_servers"):
            yield "mcp", False

    def tier(self) -> str | None:
        return "fast" if self.body.get("speed") == "fast" else super().tier()

    def references(self) -> Iterable[Reference]:
        return resources(self.body)

    def demand(self) -> Demand:
        demand = super().demand()
        demand.margin = 1.5
        demand.hidden_tokens = 4 * len(self.body["messages"]) + (
            TOOL_PROMPT_TOKENS if demand.hidden_tokens else 0
        )
        built_in = [tool for tool in self.body.get("tools") or () if tool.get("type") not in (None, "custom")]
        demand.hidden_tokens += BUILT_IN_TOOL_TOKENS * len(built_in)
        demand.long_cache_write = _asks_for_long_cache(self.body)
        limits = [tool.get("max_uses") for tool in self.body.get("tools") or () if _searches(tool)]
        if limits and all(isinstance(limit, int) and limit > 0 for limit in limits):
            demand.tool_use_limit = sum(limits)
        return demand

    def messages(self) -> list[Json]:
        system = [{"role": "system", "content": self.body["system"]}] if self.body.get("system") else []
        return [*system, *self.body["messages"]]

    def history(self) -> list[Json]:
        return earlier_turns(self.body["messages"])

    def namespace(self, keys: TenantKeys) -> None:
        if user := string(self.body, "metadata", "user_id"):
            self.body["metadata"]["user_id"] = keys.digest("cache key", user)

    def reader(self) -> Reader:
        kinds = ((string(tool, "name"), string(tool, "type")) for tool in self.body.get("tools") or ())
        return MessagesReader(
            {name: hosted_tool_name(kind) for name, kind in kinds if name and kind and kind != "custom"}
        )

    def error_event(self, refusal: Refusal) -> bytes:
        return json_event(anthropic_error(refusal), "error")


def _searches(tool: Object) -> bool:
    return hosted_tool_name(string(tool, "type") or "") == "web_search"


def _asks_for_long_cache(body: Object) -> bool:
    parts = (part for message in body["messages"] for part in objects(message.get("content")))
    marked = (body, *objects(body.get("system")), *objects(body.get("tools")), *parts)
    return any(string(each, "cache_control", "ttl") == "1h" for each in marked)
