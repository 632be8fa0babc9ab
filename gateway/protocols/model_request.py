"""What requests to a model share, in OpenAI's APIs and in Anthropic's."""

from collections.abc import Iterable, Iterator, Mapping
from typing import ClassVar

import msgspec

from sluiceway.gateway.destinations import Destination
from sluiceway.gateway.protocols.base import (
    Bounds,
    Demand,
    Exchange,
    Object,
    Outgoing,
    Reference,
    json_event,
    objects,
    openai_error,
    string,
)
from sluiceway.metering.prices import STANDARD_TIERS
from sluiceway.policy.decisions import Kind
from sluiceway.policy.identity import Caller
from sluiceway.policy.model import LONGEST_NAME
from sluiceway.store.errors import Refusal, bad_request
from sluiceway.store.records.base import Json
from sluiceway.store.records.calls import Call
from sluiceway.store.sealing import TenantKeys

Types = Mapping[str, tuple[type, ...]]

CACHE_FIELDS = ("prompt_cache_key", "user", "safety_identifier", "cache_salt")
RESOURCE_FIELDS = {
    "file_id": "file",
    "file_ids": "file",
    "vector_store_ids": "vector store",
    "container": "container",
    "container_id": "container",
    "skill_id": "skill",
    "tunnel_id": "MCP tunnel",
}
CALLER_RUN_TOOLS = ("computer", "computer_use", "local_shell", "apply_patch", "tool_search")
TOKENS_PER_MESSAGE = 4
TOOL_PROMPT_TOKENS = 250
LARGEST_COUNT = 2**31 - 1

_TYPE_NAMES = {str: "a string", int: "an integer", bool: "true or false", list: "an array", dict: "an object"}
_SHARED_TYPES: Types = {
    "model": (str,),
    "models": (list,),
    "stream": (bool,),
    "stream_options": (dict,),
    "tools": (list,),
    "service_tier": (str,),
    "n": (int,),
}


class ModelRequest(Exchange):
    path: ClassVar[str]
    required: ClassVar[tuple[str, ...]] = ()
    types: ClassVar[Types] = {}
    """The fields that the gateway acts on. All others pass unchecked."""
    output_limit_fields: ClassVar[tuple[str, ...]] = ()
    key_header: ClassVar[str] = "authorization"
    passed_headers: ClassVar[tuple[str, ...]] = ("openai-beta",)

    def __init__(self, body: Object, headers: Mapping[str, str]) -> None:
        super().__init__(body, headers)
        self._check({**_SHARED_TYPES, **self.types, **dict.fromkeys(self.output_limit_fields, (int,))})
        self.target = body["model"]
        self.streams = bool(body.get("stream"))

    async def outgoing(self, to: Destination, caller: Caller, call: Call, bounds: Bounds) -> Outgoing:
        # Always encoded anew, so that a repeated key cannot mean one thing here and another upstream.
        body = self.body | {"model": to.model}
        self.adapt(body, to, bounds)
        headers = upstream_headers(self, to, caller, self.key_header)
        return Outgoing("POST", to.url(self.path), headers, msgspec.json.encode(body))

    def adapt(self, body: Object, to: Destination, bounds: Bounds) -> None:
        """Change the top level of this attempt's copy of the body."""
        if bounds.output_tokens:
            body[self.output_limit_fields[0]] = bounds.output_tokens

    def tools(self) -> Iterator[tuple[str, bool]]:
        """Each tool offered, and whether the provider runs it. Such a hosted tool is named by its type."""
        return offered_tools(self.body.get("tools"))

    def tier(self) -> str | None:
        return string(self.body, "service_tier")

    def asks(self) -> Iterable[tuple[Kind, str]]:
        for name, _ in self.tools():
            yield "tools", name
        for name in self.body.get("models") or ():
            yield "models", name
        if (tier := self.tier()) and tier not in STANDARD_TIERS:
            yield "service_tiers", tier

    def demand(self) -> Demand:
        limits = [self.body[name] for name in self.output_limit_fields if self.body.get(name) is not None]
        tools = list(self.tools())
        return Demand(
            output_limit=max(limits)
            if limits and min(limits) > 0
            else None,  # some servers read -1 as no limit
            choices=max(self.body.get("n") or 1, 1),
            tier=self.tier(),
            hosted_tools=[name for name, hosted in tools if hosted],
            other_models=self.body.get("models") or [],
            hidden_tokens=TOOL_PROMPT_TOKENS if tools else 0,
        )

    def namespace(self, keys: TenantKeys) -> None:
        for name in CACHE_FIELDS:
            if self.body.get(name) is not None:
                self.body[name] = keys.digest("cache key", str(self.body[name]))

    def error_event(self, refusal: Refusal) -> bytes:
        return json_event(openai_error(refusal))

    def _check(self, types: Types) -> None:
        for name, value in self.body.items():
            if name in types and value is not None and type(value) not in types[name]:
                raise bad_request(
                    f"`{name}` must be {' or '.join(_TYPE_NAMES[each] for each in types[name])}."
                )
            if name in types and type(value) is int and value > LARGEST_COUNT:
                raise bad_request(f"`{name}` must be at most {LARGEST_COUNT}.")
            if name not in types and name.casefold() in types:  # some servers ignore the case of keys
                raise bad_request(f"`{name}` must be spelled `{name.casefold()}`.")
        for name in ("model", *self.required):
            if self.body.get(name) is None:
                raise bad_request(f"`{name}` is required.")
        for model in (self.body["model"], *(self.body.get("models") or ())):
            if not (isinstance(model, str) and 0 < len(model) <= LONGEST_NAME and model.isprintable()):
                raise bad_request(f"A `model` must be a name of 1 to {LONGEST_NAME} printable characters.")
        for name in ("messages", "tools"):
            if name in types and not all(isinstance(each, dict) for each in self.body.get(name) or ()):
                raise bad_request(f"Each item of `{name}` must be an object.")


def upstream_headers(exchange: Exchange, to: Destination, caller: Caller, key_header: str) -> dict[str, str]:
    headers = {name: exchange.headers[name] for name in exchange.passed_headers if name in exchange.headers}
    headers["content-type"] = "application/json"
    return headers | to.upstream.headers | to.credential_header(caller.tenant, key_header)


def offered_tools(tools: Json) -> Iterator[tuple[str, bool]]:
    for tool in objects(tools):
        kind = string(tool, "type") or "function"
        if kind == "namespace":
            yield from offered_tools(tool.get("tools"))
        elif kind in ("function", "custom"):
            names = {string(tool, kind, "name"), string(tool, "name")} - {None}
            yield from ((name or "", False) for name in names or [""])
        else:
            yield hosted_tool_name(kind), not _caller_runs(tool)


def _caller_runs(tool: Object) -> bool:
    """Whether a built-in tool runs on the caller's side, and so costs only its tokens."""
    kind = hosted_tool_name(tool["type"])
    if kind == "shell":
        return string(tool, "environment", "type") in (None, "local")
    return kind in CALLER_RUN_TOOLS or (kind == "video_read" and tool.get("execution") == "client")


def hosted_tool_name(kind: str) -> str:
    """`web_search_preview` and `web_search_20250305` are both `web_search`."""
    return "_".join(word for word in kind.split("_") if word != "preview" and not word.isdigit())


def resources(value: Json) -> Iterator[Reference]:
    """The files, vector stores and containers that any part of a request names."""
    if isinstance(value, list):
        for each in value:
            yield from resources(each)
    elif isinstance(value, dict):
        for key, inner in value.items():
            if key in RESOURCE_FIELDS:
                named = inner if isinstance(inner, list) else [string(inner, "id") or inner]
                yield from (Reference(RESOURCE_FIELDS[key], each) for each in named if isinstance(each, str))
            if isinstance(inner, list | dict) and not _is_users_own(value, key):
                yield from resources(inner)


def _is_users_own(holder: Object, key: str) -> bool:
    """In schemas, tool inputs, notes and citations, `file_id` makes the provider open nothing."""
    own = ("parameters", "input_schema", "schema", "metadata", "annotations", "citations", "results")
    return key in own or (key == "input" and holder.get("type") == "tool_use")


def earlier_turns(messages: list[Json]) -> list[Json]:
    """Everything up to the model's last turn, without the instructions."""
    for position in range(len(messages) - 1, -1, -1):
        if (
            string(messages[position], "role") == "assistant"
            or string(messages[position], "type") == "function_call"
        ):
            return [
                each
                for each in messages[: position + 1]
                if string(each, "role") not in ("system", "developer")
            ]
    return []
