"""Whether a call fits its budgets, and how much to hold for it. Pure arithmetic in picodollars."""

import math
from collections.abc import Sequence
from decimal import Decimal

import msgspec

from sluiceway.store.errors import Refusal

SHORTEST_REPLY = 16
"""The lowest output limit that every provider accepts."""

Counter = tuple[str, str]
"""A scope and a period, such as ("agent:billing", "2027-01")."""


class Cap(msgspec.Struct, frozen=True):
    counter: Counter
    rule: str
    dollars: Decimal | None = None
    calls: int | None = None


class Standing(msgspec.Struct):
    """A counter as it stands now."""

    spent: int = 0
    held: int = 0
    calls: int = 0


class Quote(msgspec.Struct, frozen=True):
    """The most that a call can cost."""

    fixed: int
    """For the input and for hosted tools."""
    per_output_token: Decimal
    """Over all the choices asked for."""
    output_tokens: int
    may_shorten: bool
    """The caller set no output limit, so the gateway may set one."""

    def amount(self, output_tokens: int) -> int:
        return self.fixed + math.ceil(self.per_output_token * output_tokens)


FREE = Quote(0, Decimal(0), 0, may_shorten=False)


class Hold(msgspec.Struct, frozen=True):
    amount: int
    output_limit: int | None = None
    """Set where the remainder cannot pay for a reply of full length."""


class Crowded(Refusal):
    """The budget has room, but other calls are holding it."""

    def __init__(self, cap: Cap) -> None:
        message = f"Calls in flight are holding the rest of this budget (rule {cap.rule}). Try again shortly."
        super().__init__(429, "budget_busy", message, rule=cap.rule, retry_after=1)
        self.counter = cap.counter


def picodollars(dollars: Decimal) -> int:
    return int(dollars.scaleb(12))


def dollars(amount: int) -> Decimal:
    return Decimal(amount).scaleb(-12)


def decide_hold(quote: Quote, caps: Sequence[tuple[Cap, Standing]]) -> Hold:
    for cap, standing in caps:
        if cap.calls is not None and standing.calls >= cap.calls:
            message = f"This run has made all of its {cap.calls} calls (rule {cap.rule})."
            raise Refusal(429, "run_limit_exceeded", message, rule=cap.rule)
    left = [
        (picodollars(cap.dollars) - now.spent, now.held, cap) for cap, now in caps if cap.dollars is not None
    ]
    if not left:
        return Hold(0)
    remainder, _, tightest = min(left, key=lambda each: each[0])
    hold = Hold(quote.amount(quote.output_tokens))
    if hold.amount > remainder and quote.may_shorten and quote.per_output_token:
        limit = max(int((remainder - quote.fixed) / quote.per_output_token), SHORTEST_REPLY)
        hold = Hold(quote.amount(limit), limit)
    if hold.amount > remainder or remainder <= 0:
        raise _exceeded(tightest, remainder, hold.amount)
    for remainder, held, cap in left:
        if hold.amount > remainder - held:
            raise Crowded(cap)
    return hold


def _exceeded(cap: Cap, remainder: int, needed: int) -> Refusal:
    left = dollars(max(remainder, 0))
    message = (
        f"The budget of ${cap.dollars} (rule {cap.rule}) has ${left.normalize():f} left,"
        f" and this call could cost ${dollars(needed).normalize():f}."
    )
    return Refusal(429, "budget_exceeded", message, rule=cap.rule)
