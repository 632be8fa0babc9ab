"""A message of any API as a role and parts. Its shape says which API it is of, so stored ones read too."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from sluiceway.conversation.values import Object, field, objects, string
from sluiceway.redaction.messages import RawMessage
from sluiceway.store.records.base import Json

UNREADABLE = "INVALID_JSON"
INSTRUCTING = ("system", "developer")
TEXT_PARTS = (None, "text", "input_text", "output_text")
SIGNED_TEXT = {"thinking": "thinking", "compaction": "content"}
"""Anthropic's blocks that may carry a signature, and the key of the text that it covers."""

_OBSERVATION = re.compile(
    r"\s{0,8}(Observation:|Call id: \S+\n|Error:\n"
    r"|Validation feedback:\n|\d+ validation errors?:\n|Analyze the tool result\. If"
    r"|<[a-z_-]{0,24}(reminder|notification|tool_response|tool_result)>)"
)
opens_summary = re.compile(
    r"\s{0,8}(((here|this) is (a|the) )?summary of (the |our )?(earlier |previous )?conversation.{0,80}:"
    r"|This session is being continued from|Another language model started to solve"  # Claude Code, Codex
    r"|You are in the middle of a conversation that has been summarized"  # Deep Agents
    r"|(以下是|这是)?(之前|此前|先前|历史)的?对话的?(摘要|总结)[:：])",
    re.IGNORECASE,
).match


class Part(NamedTuple):
    kind: Literal["text", "thinking", "refusal", "tool_call", "tool_result", "other"]
    value: Json
    """The text, a call's arguments, a result's content, or any other part as it was written."""
    id: str = ""
    """Of the tool call."""
    name: str = ""
    """Of the tool."""

    def arguments(self) -> Object:
        value = self.value
        with contextlib.suppress(msgspec.DecodeError, RecursionError):
            value = msgspec.json.decode(value) if isinstance(value, str) else value
        return value if isinstance(value, dict) else {}


class Outline(msgspec.Struct, kw_only=True):
    """What there is to know of a message without its text."""

    role: str
    speaker: str | None = None
    call_ids: tuple[str, ...] = ()
    result_ids: tuple[str, ...] = ()
    is_observation: bool = False


class Message(RawMessage, frozen=True):
    """It stays bytes, and is decoded only by whoever needs its text."""

    outline: Outline

    def decoded(self) -> Json:
        return msgspec.json.decode(self.raw)

    def parts(self) -> list[Part]:
        return list(parts_of(self.decoded()))

    def text(self) -> str:
        return text_of(self.parts())


class Tool(NamedTuple):
    name: str
    description: str
    schema: Object


class Conversation(NamedTuple):
    messages: Sequence[Message]
    """The instructions come first, whichever field the API has them in."""
    tools: Sequence[Tool]
    previous_response: str | None = None
    """Stands for earlier messages that the provider keeps."""


def role_of(message: Json) -> str:
    """An item of the Responses API may have none."""
    if not isinstance(message, dict):
        return "user"
    if role := string(message, "role"):
        return role
    return "tool" if (string(message, "type") or "").endswith(("_output", "_response")) else "assistant"


def parts_of(message: Json) -> Iterator[Part]:
    if not isinstance(message, dict) or "role" not in message:
        yield from _parts(message)
    elif message["role"] == "tool" and (call := string(message, "tool_call_id")):
        yield Part("tool_result", message.get("content"), call)
    else:
        if thinking := string(message, "reasoning_content") or string(message, "reasoning"):
            yield Part("thinking", thinking)
        yield from _parts(message.get("content"))
        if refusal := string(message, "refusal"):
            yield Part("refusal", refusal)
        for each in objects(message.get("tool_calls")):
            function = each.get("function") or each.get("custom")
            given = field(function, "arguments") or field(function, "input") or ""
            yield Part("tool_call", given, string(each, "id") or "", string(function, "name") or "")
        if name := string(message, "function_call", "name"):
            yield Part("tool_call", message["function_call"].get("arguments"), name=name)


def text_of(parts: Iterable[Part]) -> str:
    return "\n".join([part.value for part in parts if part.kind == "text" and part.value])


def is_observation(parts: Sequence[Part]) -> bool:
    """Whether a framework wrote this user message, to show the model a result or an event."""
    texts = [each.value for each in parts if each.kind == "text"]
    if not (texts and _OBSERVATION.match(texts[0])):
        return False
    # A person's words may follow a note in tags.
    return not texts[0].lstrip().startswith("<") or all(
        _OBSERVATION.match(each) and each.rstrip().endswith(">") for each in texts
    )


def is_summary(part: Part) -> bool:
    """Whether an app or a provider has put it in the place of earlier messages."""
    if part.kind == "text":
        return bool(opens_summary(part.value))
    return part.kind == "other" and part.value.get("type") == "compaction"


def content_text(content: Json) -> str:
    """Of a tool's result, or of anything else that is a text or a list of parts."""
    return text_of(_parts(content))


def arguments_object(arguments: str) -> Object:
    """Arguments that are no JSON object are wrapped, so that no tool is run as if it had been given none."""
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        if isinstance(value := msgspec.json.decode(arguments.strip() or "{}"), dict):
            return value
    return {UNREADABLE: arguments}


def is_signed(block: Object) -> bool:
    return bool(block.get("signature")) and string(block, "type") in SIGNED_TEXT


def _parts(content: Json) -> Iterator[Part]:
    match content:
        case str():
            yield Part("text", content)
        case list():
            for each in content:
                yield from _parts(each)
        case {"text": str(text)} if content.get("type") in TEXT_PARTS:
            yield Part("text", text)
        case {"type": "thinking", "thinking": thinking}:
            yield Part("thinking", content_text(thinking))
        case {"type": "reasoning"}:
            said = objects(content.get("content")) or objects(content.get("summary"))
            yield Part("thinking", "\n".join(string(each, "text") or "" for each in said))
        case {"type": "refusal", "refusal": str(refusal)}:
            yield Part("refusal", refusal)
        case {"type": "tool_use", "name": str(name)}:
            yield Part("tool_call", content.get("input"), string(content, "id") or "", name)
        case {"type": "function_call" | "custom_tool_call", "name": str(name)}:
            given = content.get("arguments") or content.get("input") or ""
            yield Part("tool_call", given, string(content, "call_id") or "", name)
        case {"type": "tool_search_call", "call_id": str(call)}:
            yield Part("tool_call", content.get("arguments"), call, "tool_search")
        case {"type": "tool_search_output", "call_id": str(call)}:
            yield Part("tool_result", content.get("tools"), call)
        case {"call_id": str(call), "output": result}:
            yield Part("tool_result", result, call)
        case {"type": "tool_result", "tool_use_id": str(call)}:
            yield Part("tool_result", content.get("content"), call)
        case dict():
            yield Part("other", content)
