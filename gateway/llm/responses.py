"""Reading the requests and replies of the Responses API, also those about a stored response."""

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable
from decimal import Decimal
from urllib.parse import quote

import msgspec
from multidict import MultiMapping

from sluiceway.conversation.replies import Delta, DeltaKind, finish_reason
from sluiceway.conversation.values import Object, count, field, objects, string
from sluiceway.gateway.http.errors import openai_error
from sluiceway.gateway.http.sse import json_event
from sluiceway.gateway.llm.decoding import ModelDecoder
from sluiceway.gateway.llm.destinations import Destination
from sluiceway.gateway.llm.request import Count, Fields, Limits, ModelRequest, upstream_headers
from sluiceway.gateway.llm.slices import Layout, SliceCache
from sluiceway.gateway.llm.stored_ids import container_of, issued_by_item
from sluiceway.gateway.llm.tools import responses_tools
from sluiceway.gateway.upstreams.client import Outgoing
from sluiceway.metering.quotes import CostFactors, HostedTool
from sluiceway.metering.usage import openai_usage
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import TenantKeys

LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed", "response.done")
POSITION_FIELDS = ("item_id", "output_index", "content_index", "summary_index", "command_index")
DELTA_KINDS: dict[str, DeltaKind] = {
    "output_text": "text",
    "refusal": "refusal",
    **dict.fromkeys(("reasoning_text", "reasoning_summary_text"), "thinking"),
    **dict.fromkeys(("function_call_arguments", "mcp_call_arguments"), "arguments"),
}
BACKGROUND_WINDOWS = {"2h": (2 * 3600, Decimal("0.7")), "8h": (8 * 3600, Decimal("0.6"))}
UNBOUNDED = {"multi_agent.enabled": None, "reasoning.mode": "pro", "reasoning.experimental.persistent": None}
FREE_CALLS = frozenset(
    {"function", "custom_tool", "mcp", "computer", "local_shell", "apply_patch", "tool_search", "video_read"}
)
"""Any other call that a reply lists is billed, so one that is new to the gateway is unpriced."""


class _Fields(Fields):
    previous_response_id: str | None = None
    conversation: str | Object | None = None
    prompt: Object | None = None
    max_tool_calls: Count = None
    max_output_tokens: Count = None


class Responses(ModelRequest):
    layout = Layout("responses", responses_tools, "input", "instructions")
    path = "/responses"
    fields = _Fields
    output_limit_fields = ("max_output_tokens",)
    takes_text, needs_messages = True, False
    probe_body = {"input": "Hi", "store": False}

    @property
    def keeps_history(self) -> bool:
        return True

    @property
    def wants_json(self) -> bool:
        return string(self.body, "text", "format", "type") in ("json_object", "json_schema")

    def add_cost_factors(self, factors: CostFactors) -> None:
        body = self.body
        factors.max_tool_uses = factors.max_tool_uses or self._max_tool_calls()
        if string(body, "prompt", "id"):  # a stored prompt can bring tools of its own
            factors.tools = [*factors.tools, HostedTool("web_search", has_fee=False)]
        if managed := objects(body.get("context_management")):
            factors.compacts_above = min(count(each.get("compact_threshold")) or 0 for each in managed)
        if body.get("background") and (window := string(body, "background_options", "completion_window")):
            factors.wait_seconds, factors.discount = BACKGROUND_WINDOWS.get(window, (0, Decimal(1)))
        for path, value in UNBOUNDED.items():
            if (found := field(body, *path.split("."))) and value in (None, found):
                factors.unbounded = f"`{path}`" if value is None else f"`{path}: {value}`"

    def adapt(self, body: Object, to: Destination, limits: Limits | None) -> None:
        if limits and limits.tool_uses and self._max_tool_calls() is None:
            body["max_tool_calls"] = limits.tool_uses

    def decoder(self, is_masked: bool) -> "ResponsesDecoder":
        return ResponsesDecoder()

    def error_event(self, refusal: Refusal) -> bytes:
        # The SDK raises only on a top-level `error` key, which the API's own flat event lacks.
        flat = {"type": "error", "code": refusal.code, "message": refusal.message, "param": None}
        return json_event(flat | openai_error(refusal), "error")

    def _max_tool_calls(self) -> int | None:
        return 0 if self.body.get("max_tool_calls") == 0 else count(self.body.get("max_tool_calls"))


class StoredResponse(Responses):
    """A request about an earlier response. It names no model, and goes to the upstream that made it."""

    is_conversation = False

    def __init__(
        self,
        action: str,
        response_id: str,
        query: str,
        headers: MultiMapping[str],
        keys: TenantKeys,
        cache: SliceCache,
    ) -> None:
        super().__init__(
            msgspec.json.encode({"model": "-", "previous_response_id": response_id}), headers, keys, cache
        )
        self.endpoint, self.model, self.streams = f"responses.{action}", "", "stream=true" in query
        self._method = {"retrieve": "GET", "cancel": "POST", "delete": "DELETE"}[action]
        self._address = f"/responses/{quote(response_id, safe='')}{'/cancel' * (action == 'cancel')}", query

    def cost_factors(self) -> None:
        return None

    def encode(
        self, to: Destination, tenant: str, limits: Limits | None, unowned: Collection[str]
    ) -> Outgoing:
        headers = upstream_headers(Responses, self.headers, to, tenant)
        return Outgoing(self._method, to.url(*self._address), headers, None)

    def decoder(self, is_masked: bool) -> "ResponsesDecoder":
        return _StoredDecoder()


class ResponsesDecoder(ModelDecoder):
    def __init__(self) -> None:
        super().__init__()
        self._items: dict[Hashable, Object] = {}
        self._fragments: defaultdict[tuple[Json, ...], list[str]] = defaultdict(list)
        """Of the items that are not done yet, by channel."""
        self._seen: set[str | None] = set()
        self._sequence_number = 0

    def read_body(self, body: Object) -> None:
        self.response_id = string(body, "id") or self.response_id
        self._issue_once(self.response_id)
        if output := objects(body.get("output")):  # some servers leave it out of their last event
            self._items, self._fragments = {}, defaultdict(list)
            for position, item in enumerate(output):
                self._read_item(position, item)
        self.model, self.tier = string(body, "model") or self.model, string(body, "service_tier") or self.tier
        status = string(body, "status") or ""
        if status in ("completed", "incomplete", "failed", "cancelled"):
            self.has_ended = self.is_final = True
            is_filtered = string(body, "incomplete_details", "reason") == "content_filter"
            self.finish_reason = "content_filter" if is_filtered else finish_reason(status, self.has_calls)
        if body.get("error"):
            self._fail(body["error"])
        self.is_unfinished = bool(body.get("background")) and status in ("queued", "in_progress")
        self.usage = None if self.is_unfinished else openai_usage(body.get("usage")) or self.usage
        if self.usage:
            self.usage_report = body.get("usage") or self.usage_report
            self.usage.tool_uses = _billed_uses(list(self._items.values()), body)

    def read_event(self, event: Object) -> list[Delta]:
        kind = string(event, "type") or ""
        self._sequence_number = event.get("sequence_number", 0)
        if kind.endswith(".delta") and kind != "response.audio.delta" and (text := string(event, "delta")):
            self._fragments[channel := (kind, *_position(event))].append(text)
            self.has_content = True
            return [Delta(DELTA_KINDS.get(kind[9:-6], "other"), channel, event, "delta")]
        if kind == "response.failed" and not (
            self.has_content or field(event, "response", "error") or field(event, "response", "usage")
        ):
            return []  # Azure gives the reason in the next event
        if isinstance(event.get("response"), dict):
            self.read_body(event["response"])
        elif isinstance(item := event.get("item"), dict):
            self._read_item(_place(event, item), item)
            if kind.endswith(".done"):
                for channel in [each for each in self._fragments if self.closes(event, each)]:
                    del self._fragments[channel]
        if kind == "error" or event.get("error"):
            self._fail(event.get("error") or event)
        elif not kind:
            self._read_bare_error(event)
        self.has_ended |= kind in LAST_EVENTS
        if self.usage and self.has_ended:  # again, now that their size is known
            self._issue(self.response_id, *(string(each, "id") for each in self._items.values()))
        return []

    def messages(self) -> list[Json]:
        """An item that was cut off, or never said to be done, has the text that came of it."""
        items = dict(self._items)
        for (kind, *position), fragments in self._fragments.items():
            at, text = dict(position), "".join(fragments)
            item = items.get(place := at.get("output_index", at.get("item_id")), {"role": "assistant"})
            if "call_id" in item:
                items[place] = item | {"arguments" if "arguments" in kind else "input": text}
            else:
                part = {"type": "output_text" if "output_text" in kind else "reasoning_text", "text": text}
                items[place] = item | {"content": [*objects(item.get("content")), part]}
        return list(items.values())

    def closes(self, event: Object, channel: Hashable) -> bool:
        assert isinstance(channel, tuple)
        kind = string(event, "type") or ""
        if kind == "response.output_item.done":
            places = ("output_index", event.get("output_index")), ("item_id", string(event, "item", "id"))
            return self.has_ended or any(each in channel for each in places)
        return self.has_ended or (
            kind == channel[0].removesuffix("delta") + "done" and _position(event) == channel[1:]
        )

    def citations(self, event: Object) -> list[tuple[list[Object], str]]:
        fragments = self._fragments.get(("response.output_text.delta", *_position(event)), ())
        return [(objects([event.get("annotation")]), "".join(fragments))]

    def encode(self, channel: Hashable, text: str) -> bytes:
        assert isinstance(channel, tuple)
        event = {"type": channel[0], **dict(channel[1:]), "delta": text, "logprobs": []}
        return json_event(event | {"sequence_number": self._sequence_number}, channel[0])

    def _read_item(self, place: Hashable, item: Object) -> None:
        self._items[place], self.has_content = item, True
        self._issue_once(*issued_by_item(item))
        self.has_calls |= "call_id" in item
        if item.get("type") in ("function_call", "custom_tool_call"):
            self._call_tool(string(item, "name") or "")

    def _issue_once(self, *ids: str | None) -> None:
        self._issue(*(each for each in ids if each not in self._seen))
        self._seen.update(ids)


class _StoredDecoder(ResponsesDecoder):
    has_content = True  # the error of a response that once failed is not this call's

    def read_other(self, data: bytes, is_whole_body: bool) -> None:
        if data:
            super().read_other(data, is_whole_body)


def _billed_uses(output: list[Object], response: Object) -> dict[str, int]:
    """A container is billed once however often it runs, and a search only where it is not opening a page."""
    billed = set()
    for number, item in enumerate(output):
        kind = string(item, "type") or ""
        tool = kind.removesuffix("_call")
        container = container_of(item)
        is_free = tool in FREE_CALLS or item.get("status") == "failed" or (tool == "shell" and not container)
        is_page = tool == "web_search" and string(item, "action", "type") not in (None, "search")
        if tool != kind and not (is_free or is_page):
            billed.add((tool, container or number))
    uses = Counter(tool for tool, _ in billed)
    if type(searches := field(response, "tool_usage", "web_search", "num_requests")) is int:
        uses["web_search"] = searches
    return +uses


def _place(event: Object, item: Object) -> Hashable:
    index = event.get("output_index")
    return index if isinstance(index, int) else string(item, "id") or string(item, "call_id")


def _position(event: Object) -> tuple[tuple[str, Json], ...]:
    return tuple([(name, event[name]) for name in POSITION_FIELDS if isinstance(event.get(name), (str, int))])
