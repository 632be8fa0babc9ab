"""Reading a model's reply: its words without its thinking, its calls, and whether it is an answer at all."""

import contextlib
import re
from typing import NamedTuple

import msgspec

from sluiceway.conversation.replies import FinishReason, finish_reason
from sluiceway.graph.calls import Fault, ModelReply, NoAnswer, OnText
from sluiceway.graph.codec import as_text
from sluiceway.store.records.base import Json

_OPEN, _CLOSE = "<think>", "</think>"
_THINKING = re.compile(rf"\A\s*{_OPEN}.*?({_CLOSE}\s*|\Z)", re.DOTALL)
_QUOTES = tuple("`'\"“”「」")
_LANGUAGE = re.compile(r"\A(json|\w+(?=\r?\n))", re.IGNORECASE)

_FAULTS: dict[FinishReason, Fault] = {
    "length": "reply_cut_off",
    "error": "reply_cut_off",
    "content_filter": "reply_filtered",
}


class FunctionCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """As the model wrote them, which may not be JSON."""

    def parsed(self) -> dict[str, Json] | None:
        try:
            return msgspec.json.decode(self.arguments, type=dict[str, Json])
        except (msgspec.DecodeError, RecursionError):
            return None

    def argument(self, name: str) -> Json:
        """None where the model left it out, or wrote no JSON object."""
        return (self.parsed() or {}).get(name)


def function_calls(reply: ModelReply) -> list[FunctionCall]:
    calls = [(call.get("id"), call.get("function") or {}) for call in reply.message.get("tool_calls") or ()]
    return [
        FunctionCall(id_ or "", function.get("name") or "", _arguments(function.get("arguments")))
        for id_, function in calls
    ]


def text_of(reply: ModelReply) -> str:
    text = _content(reply)
    return text[_untagged_thinking(text) :] if thinks_untagged(reply) else _THINKING.sub("", text)


def thinks_untagged(reply: ModelReply) -> bool:
    """Whether it begins with thinking whose opening tag was in the prompt."""
    return bool(_untagged_thinking(_content(reply)))


def has_closing_tag(reply: ModelReply) -> bool:
    return _CLOSE in _content(reply)


def with_bare_arguments(reply: ModelReply) -> ModelReply:
    """Some models put a call's arguments in a code fence."""

    def bare(call: Json) -> Json:
        function = call.get("function") or {}
        given = function.get("arguments")
        if isinstance(given, str) and "```" in given and _is_json(found := json_in(given)):
            return call | {"function": function | {"arguments": found}}
        return call

    if not (calls := reply.message.get("tool_calls")):
        return reply
    return msgspec.structs.replace(reply, message=reply.message | {"tool_calls": list(map(bare, calls))})


def json_in(text: str) -> str:
    """The JSON in an answer, which may follow thinking whose opening tag was in the prompt, or be fenced."""
    answer = text.rpartition(_CLOSE)[2]
    fenced = answer.split("```")[1::2]
    whole = answer.strip().removeprefix("```").removesuffix("```")  # its own strings may hold a fence
    blocks = [_LANGUAGE.sub("", each) for each in (whole, *(fenced if len(fenced) == 1 else ()))]
    return next(filter(_is_json, (text, answer, *blocks)), blocks[-1])


def fault_of(reply: ModelReply) -> Fault | None:
    stated = (reply.finish_reason or "").lower()
    if reply.message.get("refusal") or stated == "refusal":
        return "reply_refused"
    if "malformed_function_call" in stated:  # Gemini withholds the call, and usually gets the next try right
        return "reply_empty"
    if fault := _FAULTS.get(finish_reason(stated, has_calls=False)):
        return fault
    return None if reply.message.get("tool_calls") or text_of(reply).strip() else "reply_empty"


def require_answer(reply: ModelReply, model: str, *, final: bool) -> None:
    if reply.fault:
        raise NoAnswer(reply.fault, model, text_of(reply), final and not reply.message.get("tool_calls"))


def without_thinking(on_text: OnText, *, untagged: bool = False) -> OnText:
    """Pass on a stream's text as `text_of` would read it. With `untagged`, it begins inside thinking."""
    held, state = "", "thinking" if untagged else "undecided"

    async def hear(piece: str) -> None:
        nonlocal held, state
        held += piece
        if state == "undecided":
            if held.lstrip().startswith(_OPEN):
                state = "thinking"
            elif not _OPEN.startswith(held.lstrip()):
                state = "answering"
        if state == "thinking":
            _, closed, rest = held.partition(_CLOSE)
            held, state = (rest, "thought") if closed else (held[-len(_CLOSE) :], state)
        if state == "thought" and (held := held.lstrip()):
            state = "answering"
        if state == "answering":
            text, held = held, ""
            await on_text(text)

    return hear


def _content(reply: ModelReply) -> str:
    content = reply.message.get("content") or reply.message.get("refusal") or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)


def _untagged_thinking(text: str) -> int:
    """Its length. A closing tag that is quoted, in JSON, or after an opening one is part of the answer."""
    before, closed, after = text.partition(_CLOSE)
    is_quoted = before.endswith(_QUOTES) and after.startswith(_QUOTES)
    is_inline = before.endswith(" ") and after.startswith(" ")
    if (
        not closed
        or _OPEN in before
        or is_quoted
        or is_inline
        or _is_json(text.strip(" \r\n`").removeprefix("json"))
    ):
        return 0
    return len(text) - len(after.lstrip())


def _is_json(text: str) -> bool:
    with contextlib.suppress(msgspec.DecodeError, RecursionError):
        msgspec.json.decode(text, type=msgspec.Raw)
        return True
    return False


def _arguments(given: Json) -> str:
    """A call with no arguments may come with nothing, blanks or `null`."""
    text = as_text(given)
    return "{}" if text.strip() in ("", "null") else text
