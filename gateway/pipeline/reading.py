"""What the guards read in a conversation: the user's words, and the model's tool calls."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import msgspec

from sluiceway.conversation.messages import (
    INSTRUCTING,
    Message,
    Part,
    arguments_object,
    is_observation,
    is_summary,
    parts_of,
    role_of,
    text_of,
)
from sluiceway.conversation.values import objects, string
from sluiceway.gateway.pipeline.contract import OfferedName
from sluiceway.policy.tool_calls import ToolCall
from sluiceway.redaction.messages import RawMessage
from sluiceway.store.records.base import Json

SHORTEST_TASK = 16
MOST_TASKS = 100
_BOOKKEEPING = ("type", "id", "call_id", "status")


def said_in(messages: Sequence[RawMessage], roles: Sequence[str] = ("user", *INSTRUCTING)) -> Iterator[str]:
    """Frameworks also put results, and other agents' words under their names, into user messages."""
    speakers: list[str | None] = []
    for each in messages:
        if isinstance(each, Message) and (each.outline.role not in roles or each.outline.result_ids):
            continue
        message = msgspec.json.decode(each.raw)
        texts = [part for part in parts_of(message) if part.kind == "text" and not is_summary(part)]
        if role_of(message) == "user":
            speakers.append(speaker := string(message, "name"))
            if speaker not in (None, speakers[0]):
                continue
            texts = [part for part in texts if not is_observation([part])]
        if role_of(message) in roles:
            yield text_of(texts)


def has_summary(messages: Sequence[Message]) -> bool:
    return any(is_summary(part) for each in messages if not each.outline.result_ids for part in each.parts())


def last_asked(messages: Sequence[Message]) -> str:
    return next((each.text().strip() for each in reversed(messages) if _asks(each)), "")


def last_exchange(messages: Sequence[Message]) -> tuple[str, str] | None:
    """The user's message before the last one, and the answer that it got."""
    earlier = list(itertools.dropwhile(lambda each: not _asks(each), reversed(messages)))
    for at, each in enumerate(earlier):
        if each.outline.role == "assistant" and (answer := each.text().strip()):
            return last_asked(earlier[:at:-1]), answer
    return None


def text_in(reply: Sequence[Json]) -> str:
    """Of a reply's last message that has any."""
    return next(filter(None, (text_of(parts_of(each)).strip() for each in reversed(reply))), "")


def calls_in(messages: Iterable[Json], offered: Sequence[OfferedName]) -> Iterator[ToolCall]:
    kinds = {each.name: each.kind for each in offered}
    for message in objects(list(messages)):
        toolsets = {
            string(each, "id"): string(each, "toolset_name") for each in objects(message.get("content"))
        }
        # Some servers leave a chat message's role out.
        for part in parts_of(message if "type" in message else {"role": "assistant"} | message):
            if call := _call(part):
                toolset = toolsets.get(part.id)
                yield call._replace(kind=f"{toolset}_toolset" if toolset else kinds.get(call.tool, ""))


def run_by_provider(messages: Iterable[Json]) -> Iterator[str]:
    """The tools of MCP servers that the provider has called itself."""
    for part in (part for each in messages for part in parts_of(each) if part.kind == "other"):
        if part.value.get("type") in ("mcp_call", "mcp_tool_use"):
            yield string(part.value, "name") or ""


def tools_in_history(
    messages: Sequence[Message], offered: Sequence[OfferedName]
) -> Iterator[tuple[str, ...]]:
    """The names of each tool that was called, also where only a result that bears its name is left."""
    for each in messages:
        if each.outline.speaker and each.outline.role in ("tool", "function"):
            yield (each.outline.speaker,)
    replies = (each for each in messages if each.outline.role == "assistant")
    calling = [each.decoded() for each in replies if b'"name"' in each.raw or b'_call"' in each.raw]
    yield from ((each.tool, each.kind) for each in calls_in(calling, offered))
    yield from zip(run_by_provider(calling))


def tasks_in(calls: Iterable[ToolCall]) -> list[str]:
    """The arguments that are long enough to be a task for another agent."""
    texts = (value.strip() for each in calls for value in each.arguments.values() if isinstance(value, str))
    return [each for each in texts if len(each.encode(errors="replace")) >= SHORTEST_TASK][:MOST_TASKS]


def _asks(message: Message) -> bool:
    return message.outline.role == "user" and not message.outline.result_ids


def _call(part: Part) -> ToolCall | None:
    if part.kind == "tool_call":
        given = part.value
        text = (
            given if isinstance(given, str) else "" if given is None else msgspec.json.encode(given).decode()
        )
        return ToolCall(part.name, arguments_object(text))
    kind = string(part.value, "type") or "" if part.kind == "other" else ""
    if kind.endswith("_call"):  # a built-in tool of the Responses API
        given = {name: value for name, value in part.value.items() if name not in _BOOKKEEPING}
        return ToolCall(kind.removesuffix("_call"), given)
    if kind in ("server_tool_use", "mcp_tool_use"):
        return ToolCall("mcp" if kind == "mcp_tool_use" else string(part.value, "name") or "", {})
    return None
