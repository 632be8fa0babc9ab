"""What reads a request of one API into the neutral model, and what writes that as a request of another."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, TypeVar

import msgspec

from sluiceway.conversation.prompts import (
    Block,
    CacheMark,
    Function,
    OutputFormat,
    Role,
    Settings,
    Text,
    Thinking,
    ToolCall,
    Turn,
)
from sluiceway.conversation.values import Object, count, field, string
from sluiceway.gateway.llm import signatures
from sluiceway.gateway.llm.request import ModelRequest
from sluiceway.gateway.llm.translation import names
from sluiceway.gateway.llm.translation.losses import Losses, Uncarried, is_set
from sluiceway.gateway.llm.translation.schemas import openai_enforces
from sluiceway.metering.models import Model
from sluiceway.metering.providers import Provider
from sluiceway.store.errors import bad_request
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import TenantKeys

CONTROL, BREAKPOINT = MARKS = "cache_control", "prompt_cache_breakpoint"
ROLES: dict[str, Role] = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
OPENAI_FIELDS = (
    "service_tier",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "moderation",
)
THINKING_BUDGETS = {
    "minimal": 1024,
    "low": 2048,
    "medium": 8192,
    "high": 16_384,
    "xhigh": 24_576,
    "max": 31_999,
}
CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {"input": {"type": "string", "description": "The tool's whole input, as plain text."}},
    "required": ["input"],
    "additionalProperties": False,
}

T = TypeVar("T")


class Reader(ABC):
    refused: ClassVar[dict[str, tuple[Json, ...]]]
    """The settings that change the answer, each with the values at which it does not."""
    spelling: ClassVar[dict[str, str]]
    """The API's names for those of `Settings` that a writer may have to drop or refuse."""

    def __init__(self, losses: Losses) -> None:
        self.losses = losses

    def read_settings(self, body: Object) -> Settings:
        for name in body.keys() & self.refused.keys():
            if is_set(body[name]) and body[name] not in self.refused[name]:
                raise Uncarried(name)
        return self.settings({name: body[name] for name in body if name not in self.refused})

    @abstractmethod
    def settings(self, body: Object) -> Settings: ...

    @abstractmethod
    def functions(self, body: Object) -> Iterator[Function]:
        """Those that a part of a request offers, in `tools` or in a message."""

    @abstractmethod
    def turn(self, message: Json) -> Turn: ...

    def function(self, given: Object, schema: str = "parameters", namespace: str | None = None) -> Function:
        name = need(given, "name", str)
        if "direct" not in (optional(given, "allowed_callers", list) or ["direct"]):
            raise Uncarried("allowed_callers")
        self.losses.add_rest(given, ("type", "name", "description", schema, "strict", *MARKS))
        shape = optional(given, schema, dict) or {}
        return Function(
            names.flat_name(name, namespace),
            optional(given, "description", str) or "",
            shape | {"type": shape.get("type", "object"), "properties": shape.get("properties") or {}},
            given.get("strict") is True,
            ToolCall("", name, namespace=namespace),
            cache=mark_of(given),
        )

    def custom_function(self, given: Object, namespace: str | None = None) -> Function:
        """A tool that takes free text becomes a function of one string. Its grammar is only described."""
        function = self.function({**given, "format": None, "parameters": CUSTOM_SCHEMA}, namespace=namespace)
        function.called.is_custom = True
        if grammar := string(field(given, "format", "grammar") or given.get("format"), "definition"):
            function.description += f"\n\n`input` must follow this grammar:\n{grammar}"
            self.losses.add("grammar")
        return function

    def openai_settings(self, body: Object, output: Json, schema: Json, read: Sequence[str]) -> Settings:
        """What chat completions and Responses have in common."""
        shared = ("temperature", "top_p", "tool_choice", "parallel_tool_calls", "user", CONTROL)
        self.losses.add_rest(body, (*read, *shared, *OPENAI_FIELDS, "model", "stream", "store"))
        self.losses.update(["store"] * bool(body.get("store")))
        settings = Settings(
            temperature=number(body, "temperature"),
            top_p=number(body, "top_p"),
            parallel_calls=optional(body, "parallel_tool_calls", bool),
            user=body.get("user"),
            cache_control=optional(body, CONTROL, dict),
            openai={name: body[name] for name in OPENAI_FIELDS if is_set(body.get(name))},
        )
        match body.get("tool_choice"):
            case None | "auto" | "none" | "required" as choice:
                settings.tool_choice = choice
            case {"type": "function" | "custom" as kind} as choice:
                name = need(optional(choice, kind, dict) or choice, "name", str)
                settings.forced_tool = names.flat_name(name, string(choice, "namespace"))
            case _:
                raise Uncarried("tool_choice")
        match output and string(output, "type"):
            case "json_object":
                settings.format = OutputFormat()
            case "json_schema":
                settings.format = OutputFormat(
                    need(schema, "schema", dict),
                    string(schema, "name") or "output",
                    string(schema, "description"),
                    optional(schema, "strict", bool),
                )
            case kind if output and kind != "text":
                raise Uncarried(self.spelling["format"])
        return settings


class Writer(ABC):
    api: ClassVar[type[ModelRequest]]

    def __init__(
        self, provider: Provider, keys: TenantKeys, losses: Losses, spelling: dict[str, str]
    ) -> None:
        self.provider, self.keys, self.losses, self._spelling = provider, keys, losses, spelling
        self.repeat = 0
        """Set while it writes calls whose ids an earlier turn has used, to a number that tells them apart."""

    @abstractmethod
    def settings(self, settings: Settings, model: Model, may_think: bool) -> Object:
        """`may_think` is False inside a turn that began without signed thinking."""

    @abstractmethod
    def function(self, function: Function) -> Object: ...

    @abstractmethod
    def instructions(self, texts: Sequence[Text]) -> tuple[str, Json]:
        """The field of the request that takes them, and their content."""

    @abstractmethod
    def assistant(self, blocks: Sequence[Block]) -> Iterable[Object]: ...

    @abstractmethod
    def user(self, turns: Sequence[Turn]) -> Iterable[Object]:
        """All that stands between two of the assistant's turns."""

    def spelled(self, setting: str) -> str:
        return self._spelling.get(setting, setting)

    def drop(self, *settings: str) -> None:
        self.losses.update(map(self.spelled, settings))

    def signed(self, thinking: Thinking) -> Object | None:
        return signatures.unsealed(self.keys, self.api.layout.endpoint, thinking.signature)

    def late_instructions(self, turn: Turn) -> list[Block]:
        """As the user's words, where a system message may only come first."""
        self.losses.add("system")
        wrap = "<system-reminder>\n{}\n</system-reminder>".format
        return [Text(wrap(each.text), cache=each.cache) for each in texts_in(turn.blocks) if each.text]


class OpenAIWriter(Writer):
    longest_id: ClassVar[int]

    def call_id(self, given: str) -> str:
        """An upstream never quotes an earlier call's id, so one that it would refuse needs no way back."""
        issued, pattern = names.issued_id(given), self.provider.call_ids
        if pattern:
            return issued if pattern.fullmatch(issued) else names.digest(given, 9)
        return issued if issued != given or len(given) <= self.longest_id else names.digest(given, 32)

    def mark(self, block: Block) -> Object:
        if block.cache is None:
            return {}
        if block.cache.field == BREAKPOINT or self.provider.takes_cache_control:
            return {block.cache.field: block.cache.value}
        self.losses.add(CONTROL)
        return {}

    def unmarked(self, blocks: Iterable[Block]) -> None:
        self.losses.update([each.cache.field for each in blocks if each.cache])

    def described(self, function: Function) -> Object:
        described: Object = {"name": function.name, "parameters": function.schema}
        if function.description:
            described["description"] = function.description
        return described | ({"strict": True} if self.strict(function.is_strict, function.schema) else {})

    def strict(self, is_asked: bool | None, schema: Object) -> bool:
        """Anthropic enforces schemas with optional properties too, which OpenAI refuses to."""
        if is_asked and not openai_enforces(schema):
            self.losses.add("strict")
            return False
        return bool(is_asked)

    def json_schema(self, output: OutputFormat) -> Object:
        assert output.schema is not None
        fields = {"name": output.name, "schema": output.schema, "description": output.description}
        return present(fields | {"strict": self.strict(output.strict, output.schema)})

    def shared_settings(self, settings: Settings, model: Model) -> Object:
        body = {"temperature": settings.temperature, "top_p": settings.top_p}
        if model.needs_new_limit and settings.effort != "none":  # OpenAI's reasoning models refuse both
            self.drop(*(name for name, value in body.items() if value not in (None, 1)))
            body = {}
        if settings.effort and model.never_reasons:
            self.drop("effort")
            settings.effort = None
        if settings.cache_control and not self.provider.takes_cache_control:
            self.drop(CONTROL)
            settings.cache_control = None
        more = {"parallel_tool_calls": settings.parallel_calls, CONTROL: settings.cache_control}
        return body | more | {"user": settings.user} | settings.openai


def need(holder: Json, name: str, kind: type[T]) -> T:
    if not isinstance(value := field(holder, name), kind):
        words = {str: "a string", dict: "an object", list: "an array", bool: "true or false"}
        raise bad_request(f"`{name}` must be {words.get(kind, 'a number')}.")
    return value


def optional(holder: Json, name: str, kind: type[T]) -> T | None:
    return None if field(holder, name) is None else need(holder, name, kind)


def number(body: Object, name: str) -> float | None:
    return body[name] if type(body.get(name)) is int else optional(body, name, float)


def listed(holder: Json, name: str) -> list[Object]:
    """A text stands for a list of one part."""
    if isinstance(text := field(holder, name), str):
        return [{"type": "text", "text": text}]
    items = optional(holder, name, list) or []
    if not all(isinstance(each, dict) for each in items):
        raise bad_request(f"`{name}` must be an array of objects.")
    return items


def role_in(message: Object) -> Role:
    if (role := need(message, "role", str)) not in ROLES:
        raise Uncarried(f"role: {role}")
    return ROLES[role]


def mark_of(part: Object) -> CacheMark | None:
    name = CONTROL if CONTROL in part else BREAKPOINT
    return CacheMark(name, need(part, name, dict)) if part.get(name) else None


def unknown(part: Object, within: str) -> Uncarried:
    return Uncarried(f"{within}[].type: {part.get('type')}")


def effort_for(budget: Json) -> str | None:
    levels = (each for each in ("low", "medium") if budget < 2 * THINKING_BUDGETS[each])
    return next(levels, "high") if count(budget) else None


def custom_arguments(text: str) -> str:
    return msgspec.json.encode({"input": text}).decode()


def texts_in(blocks: Iterable[Block]) -> list[Text]:
    """For a place where the other API takes nothing else."""
    texts = [each for each in blocks if isinstance(each, Text)]
    if len(texts) < len(list(blocks)):
        raise Uncarried("content", "A system message can hold only text.")
    return texts


def joined(texts: Iterable[Text]) -> str:
    return "\n\n".join([each.text for each in texts if each.text])


def present(fields: Object) -> Object:
    return {name: value for name, value in fields.items() if value is not None}
