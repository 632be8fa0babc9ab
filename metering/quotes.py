"""The most that a request can cost. What cannot be counted is limited, or taken at the model's maximum."""

import functools
import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import NamedTuple

import msgspec

from sluiceway.metering.budgets import Quote, Terms
from sluiceway.metering.models import Model
from sluiceway.metering.prices import ZERO, Tariff
from sluiceway.store.errors import Refusal

CHAT_TEMPLATE_TOKENS = 80
TOOL_USES = (5, 3, 2, 1)
"""The uses of hosted tools that a budget allows, as it gets tighter."""
SERVER_TURNS = 10
"""How often Anthropic's server runs the model for one request before it pauses."""
UNLIMITED = 2**31
TOKENS_PER_TOOL_CALL = 20
"""The least that a model writes in order to call a tool."""


class HostedTool(msgspec.Struct, frozen=True):
    """A tool that the provider runs."""

    name: str
    result_tokens: int | None = None
    """The most that one use adds to the input. None where only the context window limits that."""
    has_fee: bool = True
    max_uses: int | None = None
    """The caller's own limit."""
    takes_max_uses: bool = True
    model: str | None = None
    """The model that it consults with the whole conversation."""


class CostFactors(msgspec.Struct, kw_only=True):
    """What a request asks of a model, as far as that affects its price."""

    generates: bool = True
    output_tokens: int = 0
    """What the caller's own limits allow, over those of every model that it names."""
    needs_output_limit: bool = False
    takes_no_limit: bool = False
    """The endpoint has no field that limits its output."""
    choices: int = 1
    hidden_tokens: int = 0
    """Input that the provider adds."""
    tier: str | None = None
    tools: list[HostedTool] = []
    max_tool_uses: int | None = None
    """The caller's own limit on all hosted tools together."""
    limits_each_turn: bool = False
    """The output limit applies anew each time that the provider runs the model, and tools one by one."""
    certain_tool_uses: dict[str, int] = {}
    """Uses that happen on every such request, and that its reply does not list."""
    compacts_above: int | None = None
    other_models: list[str] = []
    """Models that the upstream may use instead, each as the start of its name."""
    bills_every_model: bool = False
    """Each of those that is tried is billed, and not only the one that answers."""
    long_cache_write: str | None = None
    """The kind of price, where the request asks for a cache that lasts longer than usual."""
    hears: bool = False
    may_hear: bool = False
    """It has a file or a video, or continues something stored, any of which may hold audio."""
    speaks: bool = False
    thinks: bool = False
    continues_unseen: bool = False
    """It stands for earlier text whose size it does not show."""
    surcharge: Decimal | int = 1
    """The most that the provider may multiply its prices by."""
    wait_seconds: int = 0
    discount: Decimal = Decimal(1)
    unbounded: str | None = None
    """A field that lets the provider work with no limit at all."""


class Candidate(NamedTuple):
    """A model that may work on a request."""

    tariff: Tariff
    model: Model
    counted: int
    """The most tokens that the request's own text comes to."""
    uncounted: int
    """Likewise for its media, and for what the provider has stored."""


def quote(
    factors: CostFactors,
    own: Sequence[Candidate],
    others: Sequence[Candidate],
    consulted: Callable[[str], Candidate],
    output_limit: int,
) -> Quote:
    """`own` has each price at which the model that was asked for may answer."""
    if factors.unbounded:
        message = f"Nothing limits what {factors.unbounded} can cost, so it cannot be used under a budget."
        raise Refusal(403, "cost_unbounded", message, rule="budget")
    total = sum if factors.bills_every_model else max
    terms = []
    for uses in TOOL_USES if factors.tools else [0]:
        bounds = [_most(factors, each, consulted, uses) for each in (*own, *others)]
        fixed, per_output_token = [
            Decimal(total([max(part[: len(own)]), *part[len(own) :]])) for part in zip(*bounds, strict=True)
        ]
        output = per_output_token * factors.output_tokens
        terms.append(Terms(math.ceil(fixed + output), per_output_token, uses or None, int(output)))
    return Quote(terms, output_limit if factors.needs_output_limit else 0)


def uses_for_each(allowed: int, tools: int) -> int:
    """Where each tool has a limit of its own, they share the uses that a budget allows."""
    return max(allowed // max(tools, 1), 1)


def unpriced(what: str, remedy: str = "`price`") -> Refusal:
    message = (
        f"No price is known for {what}, so it cannot be used under a budget. Set {remedy} in the config."
    )
    return Refusal(403, "price_unknown", message, rule="budget")


def _most(
    factors: CostFactors, by: Candidate, consulted: Callable[[str], Candidate], allowed: int
) -> tuple[Decimal, Decimal]:
    """Picodollars for the input and the tools, and for each token of the output limit.

    After each use of a hosted tool, the provider runs the model again, and bills all that it reads again.
    """
    counted = by.counted + factors.hidden_tokens + CHAT_TEMPLATE_TOKENS
    window = max((by.model.context_window or 0), counted)
    read = longest = first = min(counted + by.uncounted, window)
    counts = _tool_uses(factors, allowed) if factors.tools else []
    over_tools = sum if factors.limits_each_turn else max
    turns = 1 + over_tools([0, *counts])
    if factors.limits_each_turn:
        turns = min(turns, SERVER_TURNS)
    if turns > 1:
        results = [_result_tokens(tool, window, consulted) for tool in factors.tools]
        uses = over_tools([0, *(count for count, tokens in zip(counts, results, strict=True) if tokens)])
        longest = min(first + max(results) * uses, window)
        read += (turns - 1) * min(first + math.ceil(max(results) * max(uses + 1 - turns / 2, 0)), window)
    replies = turns if factors.limits_each_turn else 1
    rereads = turns * (turns - 1) // 2 if factors.limits_each_turn else turns - 1
    if factors.compacts_above is not None and (turns > 1 or longest >= factors.compacts_above):
        read, replies, rereads = read * 2, replies + turns, rereads * 2 + turns  # a summary before each turn
    rereads += factors.bills_every_model * replies
    per_input, per_output = _token_rates(factors, by.tariff, math.inf if rereads else read)
    per_output_token = (per_output * replies + per_input * rereads) * factors.choices
    fees = [ZERO]
    for tool, count in zip(factors.tools, counts, strict=True):
        fee = _fee(factors, tool, by.tariff, consulted, longest)
        if count == UNLIMITED:
            per_output_token += fee * replies / TOKENS_PER_TOOL_CALL
        else:
            fees.append(fee * count)
        if tool.model:  # it also reads what the model has written so far
            per_output_token += _token_rates(factors, consulted(tool.model).tariff)[0] * replies * count
    return per_input * read + by.tariff.per_request.scaleb(12) + over_tools(fees), per_output_token


def _tool_uses(factors: CostFactors, allowed: int) -> list[int]:
    if not factors.limits_each_turn:
        return [allowed if factors.max_tool_uses is None else factors.max_tool_uses] * len(factors.tools)
    share = uses_for_each(allowed, sum(tool.takes_max_uses for tool in factors.tools))
    return [(tool.max_uses or share) if tool.takes_max_uses else UNLIMITED for tool in factors.tools]


def _result_tokens(tool: HostedTool, window: int, consulted: Callable[[str], Candidate]) -> int:
    if tool.model:
        return tool.result_tokens or consulted(tool.model).model.max_output
    return window if tool.result_tokens is None else tool.result_tokens


def _fee(
    factors: CostFactors, tool: HostedTool, tariff: Tariff, consulted: Callable[[str], Candidate], read: int
) -> Decimal:
    if tool.model:
        other = consulted(tool.model)
        per_input, per_output = _token_rates(factors, other.tariff)
        return per_input * read + per_output * (tool.result_tokens or other.model.max_output)
    if tool.has_fee and tool.name not in tariff.per_tool_use:
        raise unpriced(f"the tool `{tool.name[:64]}`", f"`price.tools.{tool.name[:64]}`")
    return tariff.per_tool_use.get(tool.name, ZERO).scaleb(12)


def _token_rates(factors: CostFactors, tariff: Tariff, size: float = math.inf) -> tuple[Decimal, Decimal]:
    """The most picodollars for one token of input, and for one of output."""
    per_input, per_output = _dearest(
        tariff,
        tariff.reached(size),
        factors.long_cache_write,
        factors.hears,
        factors.may_hear,
        factors.speaks,
    )
    return per_input * factors.surcharge, per_output * factors.surcharge


@functools.lru_cache(maxsize=4096)
def _dearest(
    tariff: Tariff, reached: int, long_cache_write: str | None, hears: bool, may_hear: bool, speaks: bool
) -> tuple[Decimal, Decimal]:
    inputs = ("input", "cached_input", "cache_write", "image_input", long_cache_write or "input")
    outputs = ("output", "reasoning", "image_output")
    for kind, is_used in (("audio_input", hears), ("audio_output", speaks)):
        if is_used and kind not in tariff.kinds:
            raise unpriced("this model's audio", f"`price.{kind}`")
    per_input = tariff.dearest((*inputs, "audio_input") if may_hear else inputs, reached)
    per_output = tariff.dearest((*outputs, "audio_output") if speaks else outputs, reached)
    return per_input.scaleb(6), per_output.scaleb(6)
