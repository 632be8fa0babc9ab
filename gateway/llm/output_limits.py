"""A request's limit on output: the caller's own, under a name that the provider obeys, or else a budget's."""

import re
from typing import NamedTuple

import msgspec

from sluiceway.conversation.values import Object, count, string
from sluiceway.metering.providers import NEW_LIMIT, OLD_LIMIT, Provider

DEFAULT_THINKING = 32_768
"""Qwen refuses a limit that is not above its thinking budget, which by default can be this much."""
THINKING_BY_EFFORT = {"minimal": 8192, "low": 8192}
SMALLEST_MAXIMUM = 1024
"""A smaller number in an error is a status, a code or a prompt's size."""

_ABOUT_LIMIT = re.compile(r"max[_ ](completion_|output_|new_)?tokens|context length|max_model_len", re.I)
_UNKNOWN_NAME = re.compile(r"unsupported|not supported|unrecognized|extra_forbidden|unknown", re.I)
_CONTEXT = re.compile(r"(?:context length is|max_model_len)\D{0,30}(\d{4,9})", re.I)


class OutputLimit(NamedTuple):
    stated: Object
    """The caller's limits, as they are sent."""
    tokens: int
    """What those allow."""
    open_field: str | None
    """Where a budget has to add a limit of its own."""


class Corrections(msgspec.Struct, frozen=True):
    """What a model's refusals have shown of what it takes."""

    name: str | None = None
    max_output: int | None = None
    context_window: int | None = None
    hints: tuple[str, ...] = ()
    """Those of a translated request that it has refused."""


def output_limit(body: Object, names: tuple[str, ...], obeyed: tuple[str, ...], by: Provider) -> OutputLimit:
    lowest = 1 if by.zero_is_unlimited else 0  # and servers that take -1 read it as no limit
    stated = {name: body[name] for name in names if body.get(name) is not None and body[name] >= lowest}
    if not stated:
        return OutputLimit({}, 0, obeyed[0])
    tokens = max(stated.values())
    if stated.keys().isdisjoint(obeyed):
        stated = {obeyed[0]: tokens}
    if NEW_LIMIT in names and NEW_LIMIT not in stated and (thinking := _thinking_field(body, by)):
        own = count(body.get(thinking))
        return OutputLimit(stated, tokens + (own or 0), None if own else thinking)
    return OutputLimit(stated, tokens, None)


def added_limits(body: Object, limit: OutputLimit, tokens: int, by: Provider) -> Object:
    """A field that is None is to be left out."""
    added: Object = {limit.open_field: tokens} if limit.open_field else {}
    if not (thinking := _thinking_field(body, by)):
        return added
    if NEW_LIMIT in added and (count(body.get(thinking)) or DEFAULT_THINKING) >= tokens:
        added[thinking] = tokens * 3 // 4
    if thinking in added and (effort := string(body, "reasoning_effort")):  # Qwen refuses the two together
        added[thinking] = min(added[thinking], THINKING_BY_EFFORT.get(effort, tokens))
        added["reasoning_effort"] = None
    return added


def corrected(known: Corrections, error: str, name: str, sent: int) -> Corrections:
    """What a 400 says about the limit that the gateway added. Each provider words that in its own way."""
    if not _ABOUT_LIMIT.search(error):
        return known
    if name in (OLD_LIMIT, NEW_LIMIT) and name in error and _UNKNOWN_NAME.search(error):
        return msgspec.structs.replace(known, name=NEW_LIMIT if name == OLD_LIMIT else OLD_LIMIT)
    if context := _CONTEXT.search(error):
        return msgspec.structs.replace(known, context_window=int(context[1]))
    numbers = (int(each) for each in re.findall(r"\b\d{4,9}\b", error, re.ASCII))
    lower = [each for each in numbers if SMALLEST_MAXIMUM <= each < sent]
    return msgspec.structs.replace(known, max_output=max(lower)) if lower else known


def _thinking_field(body: Object, by: Provider) -> str | None:
    is_off = body.get("enable_thinking") is False or body.get("reasoning_effort") == "none"
    return None if is_off else by.thinking_limit
