"""Reading the requests and replies of Anthropic's Messages API."""

import contextlib
from collections import defaultdict
from collections.abc import Hashable, Iterator

from sluiceway.conversation.messages import is_signed
from sluiceway.conversation.replies import Delta, DeltaKind, PlainText, finish_reason
from sluiceway.conversation.values import Object, count, field, objects, string
from sluiceway.gateway.http.json import decode_object
from sluiceway.gateway.http.sse import json_event
from sluiceway.gateway.llm.decoding import ModelDecoder, index_of
from sluiceway.gateway.llm.request import SEARCH_TOKENS, Count, Fields, Limits, ModelRequest
from sluiceway.gateway.llm.signatures import signed_id
from sluiceway.gateway.llm.slices import Layout
from sluiceway.gateway.llm.stored_ids import issued_by_block
from sluiceway.gateway.llm.thinking import withheld
from sluiceway.gateway.llm.tools import OfferedTool, anthropic_definitions, anthropic_kind, messages_tools
from sluiceway.metering.quotes import CostFactors, HostedTool, uses_for_each
from sluiceway.metering.usage import REGIONAL_SURCHARGE, anthropic_usage
from sluiceway.policy.decisions import Kind
from sluiceway.policy.model import LONGEST_NAME
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import TenantKeys

DELTA_FIELDS = {
    "text_delta": "text",
    "input_json_delta": "partial_json",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "compaction_delta": "content",
}
DELTA_KINDS: dict[str, DeltaKind] = {"text_delta": "text", "input_json_delta": "arguments"}
"""Those that the gateway may change. Thinking is signed, and a compaction comes in one piece."""
COUNTED_TOOLS = ("web_search", "web_fetch", "advisor")
"""The built-in tools that take `max_uses`."""
FETCHED_TOKENS = 50_000
LONGER_TOOL_PROMPT = 350
BUILT_IN_TOOL_TOKENS = 1000
COMPACTION_TRIGGER = 150_000

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def anthropic_error(refusal: Refusal) -> Object:
    kind = _ERROR_TYPES.get(refusal.status, "api_error" if refusal.status >= 500 else "invalid_request_error")
    error = {"type": kind, "message": refusal.message, "code": refusal.code, **refusal.fields}
    return {"type": "error", "error": error}


class _Fields(Fields):
    speed: str | None = None
    mcp_servers: list[Object] | None = None
    fallbacks: str | list[Json] | None = None
    thread: Object | None = None
    diagnostics: Object | None = None
    max_tokens: Count = None


class Messages(ModelRequest):
    layout = Layout("messages", messages_tools, "messages", "system")
    path = "/messages"
    fields = _Fields
    output_limit_fields = ("max_tokens",)
    key_header = "x-api-key"
    passed_headers = ("anthropic-version", "anthropic-beta")
    default_headers = {"anthropic-version": "2023-06-01"}
    error_body = staticmethod(anthropic_error)

    @property
    def wants_json(self) -> bool:
        return bool(field(self.body, "output_config", "format") or self.body.get("output_format"))

    @property
    def keeps_history(self) -> bool:
        return bool(self.body.get("thread"))

    def tier(self) -> str | None:
        is_fast = any(
            each.get("speed") == "fast" for each in (self.body, *objects(self.body.get("fallbacks")))
        )
        return "fast" if is_fast else super().tier()

    def permissions(self) -> Iterator[tuple[Kind, str]]:
        yield from super().permissions()
        advisors = [string(tool.definition, "model") for tool in self._built_in() if tool.name == "advisor"]
        for model in (*self._fallback_models(), *advisors):
            yield "models", model or "*"

    def add_cost_factors(self, factors: CostFactors) -> None:
        body, built_in = self.body, self._built_in()
        factors.hidden_tokens += LONGER_TOOL_PROMPT * bool(self.tools) + BUILT_IN_TOOL_TOKENS * len(built_in)
        if not factors.certain_tool_uses:
            factors.tools, factors.limits_each_turn = list(filter(None, map(_hosted, built_in))), True
        factors.other_models = [*factors.other_models, *self._fallback_models()]
        factors.bills_every_model = bool(body.get("fallbacks"))
        factors.output_tokens = max(
            [0, *(count(each.get("max_tokens")) or 0 for each in objects(body.get("fallbacks")))]
        )
        factors.thinks = string(body, "thinking", "type") not in (None, "disabled")
        factors.continues_unseen = bool(string(body, "resumption", "token"))
        # Without the field, the workspace's own default applies.
        factors.surcharge = 1 if body.get("inference_geo") == "global" else REGIONAL_SURCHARGE
        for edit in objects(field(body, "context_management", "edits")):
            if (string(edit, "type") or "").startswith("compact"):
                factors.compacts_above = count(field(edit, "trigger", "value")) or COMPACTION_TRIGGER

    def limit_tools(self, part: Object, limits: Limits) -> None:
        share = uses_for_each(
            limits.tool_uses or 0, sum(tool.name in COUNTED_TOOLS for tool in self._built_in())
        )
        for tool in anthropic_definitions(part):
            if anthropic_kind(tool) in COUNTED_TOOLS:
                tool["max_uses"] = count(tool.get("max_uses")) or share
            if anthropic_kind(tool) == "web_fetch":
                tool["max_content_tokens"] = count(tool.get("max_content_tokens")) or FETCHED_TOKENS

    def decoder(self, is_masked: bool) -> "MessagesDecoder":
        return MessagesDecoder(
            {string(tool.definition, "name"): tool.name for tool in self._built_in()},
            issues_id=self.keeps_history or self.body.get("diagnostics") is not None,
            issues_signed=is_masked,
            withholding_keys=self.withholding_keys,
        )

    def error_event(self, refusal: Refusal) -> bytes:
        return json_event(anthropic_error(refusal), "error")

    def _built_in(self) -> list[OfferedTool]:
        return [
            tool for tool in self.tools if tool.name == "mcp" or anthropic_kind(tool.definition) != "custom"
        ]

    def _fallback_models(self) -> list[str]:
        """Those that Anthropic turns to when a model declines. With `default` it may be any, named as ""."""
        if isinstance(fallbacks := self.body.get("fallbacks"), str):
            return [""]
        return [(string(each, "model") or "")[:LONGEST_NAME] for each in objects(fallbacks)]


class MessagesDecoder(ModelDecoder):
    def __init__(
        self,
        built_in_tools: dict[str | None, str],
        *,
        issues_id: bool,
        issues_signed: bool,
        withholding_keys: TenantKeys | None = None,
    ) -> None:
        """A policy names a built-in tool by its type, and a reply by its name.

        With `issues_signed`, the provider was sent no personal data, so what it signs may return unmasked.
        """
        super().__init__()
        self._built_in_tools = built_in_tools
        self._issues_id = issues_id
        self._issues_signed = issues_signed
        self._withholding_keys = withholding_keys
        self._counts: Object = {}
        self._code_runs = 0
        self._refusals: dict[str | None, str | None] = {}
        self._blocks: dict[int, Object] = {}
        self._fragments: defaultdict[int, defaultdict[str, list[str]]] = defaultdict(
            lambda: defaultdict(list)
        )

    def read_body(self, body: Object) -> None:
        self.model = string(body, "model")
        self.response_id = string(body, "id") if self._issues_id else None
        if body.get("type") == "error" or body.get("error"):
            self._fail(body.get("error"))
        elif field(body, "base_resp", "status_code"):  # MiniMax
            self._fail(body["base_resp"])
        for index, block in enumerate(objects(body.get("content"))):
            self._open_block(index, block)
            self._close_block(index)
        self._read_totals(body, body)

    def read_event(self, event: Object) -> list[Delta]:
        match event.get("type"):
            case "content_block_delta" if isinstance(event.get("delta"), dict):
                return self._read_delta(index_of(event), event["delta"])
            case "message_start" if isinstance(event.get("message"), dict):
                self.read_body(event["message"])
                self.usage_is_partial = True
            case "content_block_start" if isinstance(event.get("content_block"), dict):
                self._open_block(index_of(event), event["content_block"])
            case "content_block_stop":
                self._close_block(index_of(event))
            case "message_delta":
                self._read_totals(event, event.get("delta"))
                self.usage_is_partial &= not isinstance(event.get("usage"), dict)
            case "message_stop":
                self.has_ended = True
            case kind if kind == "error" or event.get("error"):
                self._fail(event.get("error"))
            case _ if field(event, "base_resp", "status_code"):
                self._fail(event["base_resp"])
            case None:
                self._read_bare_error(event)
        return []

    def is_whole(self) -> bool:
        return self.has_ended or self.finish_reason is not None

    def messages(self) -> list[Json]:
        blocks = [self.block(index) for index in {**self._blocks, **self._fragments}]
        return [{"role": "assistant", "content": blocks}] if blocks else []

    def rewrite(self, value: Object) -> bool:
        if (keys := self._withholding_keys) is None:
            return super().rewrite(value)
        for block in (*objects(value.get("content")), *objects([value.get("content_block")])):
            if is_signed(block):
                block |= withheld(keys, block)
        kind = string(value, "delta", "type")
        if kind == "thinking_delta":
            value["delta"]["thinking"] = ""
        elif kind == "signature_delta" and is_signed(block := self.block(index_of(value))):
            value["delta"]["signature"] = withheld(keys, block)["signature"]
        return True

    def closes(self, event: Object, channel: Hashable) -> bool:
        assert isinstance(channel, tuple)
        return self.is_whole() or (
            event.get("type") == "content_block_stop" and index_of(event) == channel[0]
        )

    def encode(self, channel: Hashable, text: str) -> bytes:
        assert isinstance(channel, tuple)
        delta = {"type": channel[1], DELTA_FIELDS[channel[1]]: text}
        return json_event(
            {"type": "content_block_delta", "index": channel[0], "delta": delta}, "content_block_delta"
        )

    def _read_totals(self, holder: Object, message: Json) -> None:
        if stated := string(message, "stop_reason"):
            self.finish_reason = finish_reason(stated, self.has_calls)
        if stated == "refusal":
            self._refusals[None] = string(message, "stop_details", "category")
        if isinstance(holder.get("usage"), dict):  # later counts are cumulative, so they overwrite
            self._counts |= {name: each for name, each in holder["usage"].items() if each is not None}
            self.usage, self.usage_report = anthropic_usage(self._counts, self._refusals), self._counts
            self._note_code_runs()
            self.tier = (
                "fast" if self._counts.get("speed") == "fast" else string(self._counts, "service_tier")
            )
            for iteration in objects(self._counts.get("iterations")):
                if iteration.get("type") == "fallback_message":
                    self.model = string(iteration, "model")
        # Its id is claimed again with each total, which a later hold takes for the size of the thread.
        self._issue(string(message, "container", "id"), self.response_id)

    def _open_block(self, index: int, block: Object) -> None:
        self._blocks[index], self.has_content = block, True
        if block.get("type") == "tool_use":
            name, toolset = string(block, "name") or "", string(block, "toolset_name")
            self._call_tool(f"{toolset}_toolset" if toolset else self._built_in_tools.get(name, name))
        elif block.get("type") == "server_tool_use" and "code_execution" in (string(block, "name") or ""):
            self._code_runs += 1
            self._note_code_runs()
        elif block.get("type") == "fallback":
            self._refusals[string(block, "from", "model") or ""] = string(block, "trigger", "category")
        self._issue(*issued_by_block(block))

    def _note_code_runs(self) -> None:
        """The provider's totals count searches, but not these."""
        if self.usage and self._code_runs:
            self.usage.tool_uses = self.usage.tool_uses | {"code_execution": self._code_runs}

    def _read_delta(self, index: int, delta: Object) -> list[Delta]:
        kind, self.has_content = string(delta, "type") or "", True
        if (key := DELTA_FIELDS.get(kind)) and (fragment := string(delta, key)):
            self._fragments[index][key].append(fragment)
            self.plain = PlainText(key, self._fragments[index][key]) if kind in DELTA_KINDS else None
            return [Delta(DELTA_KINDS[kind], (index, kind), delta, key)] if kind in DELTA_KINDS else []
        if kind == "citations_delta" and (block := self._blocks.get(index)):
            block["citations"] = [*objects(block.get("citations")), delta.get("citation")]
        return []

    def _close_block(self, index: int) -> None:
        if self._issues_signed and is_signed(block := self.block(index)):
            self._issue(signed_id(block))

    def block(self, index: int) -> Object:
        block = dict(self._blocks.get(index, {}))
        for key, fragments in self._fragments.get(index, {}).items():
            block[key] = (string(block, key) or "") + "".join(fragments)
        if given := block.pop("partial_json", None):
            with contextlib.suppress(RecursionError):
                block["input"] = given  # as it was written, unless it can be read
                block["input"] = given if (read := decode_object(given.encode())) is None else read
        return block


def _hosted(tool: OfferedTool) -> HostedTool | None:
    kind, given = tool.name, tool.definition
    uses = count(given.get("max_uses"))
    if kind == "web_search":
        return HostedTool(kind, SEARCH_TOKENS, max_uses=uses)
    if kind == "web_fetch":  # `max_content_tokens` does not apply to a PDF, so it bounds nothing
        return HostedTool(kind, has_fee=False, max_uses=uses)
    if kind == "advisor":
        return HostedTool(
            kind, count(given.get("max_tokens")), max_uses=uses, model=string(given, "model") or "?"
        )
    if kind.startswith("tool_search"):  # it finds only tools that are in the request
        return HostedTool(kind, 0, has_fee=False, takes_max_uses=False)
    if kind in ("code_execution", "mcp"):
        return HostedTool(kind, has_fee=kind != "mcp", takes_max_uses=False)
    return None
