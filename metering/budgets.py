"""Whether a call fits its budgets, and how much to hold for it. Pure arithmetic in picodollars."""

import itertools
import math
from collections.abc import Sequence
from datetime import datetime
from decimal import Decimal

import msgspec

from sluiceway.metering.charges import Rate, written
from sluiceway.metering.periods import WHOLE_RUN, Period, rows_at
from sluiceway.store.errors import Refusal

SHORTEST_REPLY = 16
"""The lowest output limit that every provider accepts."""
USUAL_REPLY = 4096
"""A call waits for other calls' holds rather than get a lower output limit than this."""
LONG_REPLY = 16_384

Counter = tuple[str, str]
"""A row of `spend`: a scope, and a month or a quarter of an hour, such as ("agent:billing", "2027-01")."""


class Cap(msgspec.Struct, frozen=True):
    scope: str
    rule: str
    dollars: Decimal | None = None
    period: Period = WHOLE_RUN
    calls: int | None = None


class CounterState(msgspec.Struct):
    """A scope's period as it stands now."""

    spent: int = 0
    held: int = 0
    calls: int = 0

    def add(self, spent: int, held: int, calls: int) -> None:
        self.spent += spent
        self.held += held
        self.calls += calls


class Terms(msgspec.Struct, frozen=True):
    """The most that a call can cost under one set of limits on its hosted tools."""

    fixed: int
    per_output_token: Decimal
    """For each token of the output limit that the gateway adds."""
    tool_uses: int | None = None
    own_output: int = 0
    """The part of `fixed` that is for the caller's own output limit."""

    def amount(self, output_limit: int) -> int:
        return self.fixed + math.ceil(self.per_output_token * output_limit)


class Quote(msgspec.Struct, frozen=True):
    terms: Sequence[Terms]
    """The most generous first."""
    output_limit: int = 0
    """The highest that the gateway may add. 0 where the caller's own limits bound the output."""


FREE = Quote([Terms(0, Decimal(0))])


class Hold(msgspec.Struct, frozen=True):
    """An amount, and the limits that a request must carry so as to cost no more."""

    amount: int
    output_limit: int | None = None
    tool_uses: int | None = None


class BudgetBusy(Refusal):
    """The budget has room, but other calls are holding it."""

    def __init__(self, cap: Cap) -> None:
        message = (
            f"Calls in flight are holding the rest of this budget (rule {cap.rule}). Try again shortly."
            " Model calls with a lower output limit hold less."
        )
        super().__init__(429, "budget_busy", message, rule=cap.rule, retry_after=1)
        self.cap = cap


def picodollars(dollars: Decimal) -> int:
    return int(dollars.scaleb(12))


def dollars(amount: int) -> Decimal:
    return Decimal(amount).scaleb(-12)


def decide_hold(quote: Quote, caps: Sequence[tuple[Cap, CounterState]], rate: Rate | None = None) -> Hold:
    """A refusal gives its amounts at the `rate` of a tenant that has one."""
    for cap, state in caps:
        if cap.calls is not None and state.calls >= cap.calls:
            message = f"This run has made all of its {cap.calls} calls (rule {cap.rule})."
            raise Refusal(429, "run_limit_exceeded", message, rule=cap.rule)
    left = [
        (picodollars(cap.dollars) - now.spent, now.held, cap) for cap, now in caps if cap.dollars is not None
    ]
    if not left:
        return Hold(0)
    remainder, _, tightest = min(left, key=lambda each: each[0])
    free = min(unspent - held for unspent, held, _ in left)
    usual = min(quote.output_limit, USUAL_REPLY)
    terms = next((each for each in quote.terms if each.amount(usual) <= free // 2), quote.terms[-1])
    limit = quote.output_limit
    if limit and terms.per_output_token:
        limit = min(limit, _output_limit(terms, free, remainder))
    hold = Hold(terms.amount(limit), limit or None, terms.tool_uses)
    if hold.amount > remainder or remainder <= 0:
        raise _exceeded(tightest, remainder, hold, terms, rate)
    for remainder, held, cap in left:
        if hold.amount > remainder - held:
            raise BudgetBusy(cap)
    return hold


def _output_limit(terms: Terms, free: int, remainder: int) -> int:
    """A share of what is free, so that one call with no limit of its own leaves room for the next."""
    room, last = (int((each - terms.fixed) / terms.per_output_token) for each in (free, remainder))
    return max(room // 8, min(room * 3 // 4, LONG_REPLY), min(last, USUAL_REPLY), SHORTEST_REPLY)


def _exceeded(cap: Cap, remainder: int, hold: Hold, terms: Terms, rate: Rate | None) -> Refusal:
    budget = written(cap.dollars or Decimal(0), rate) if rate else f"${cap.dollars}"
    message = (
        f"The budget of {budget} (rule {cap.rule}) has {written(dollars(max(remainder, 0)), rate)} left,"
        f" and this call could cost {written(dollars(hold.amount), rate)}."
    )
    if remainder > 0 and 2 * terms.own_output > hold.amount:
        message += " Most of that covers its whole output limit, so a lower one would hold less."
    elif remainder > 0 and hold.tool_uses:
        message += " That covers its input and each use of its hosted tools, so fewer uses would hold less."
    elif remainder > 0 and terms.per_output_token and 2 * (terms.fixed - terms.own_output) >= hold.amount:
        message += " Most of that is for its input, so a shorter one would hold less."
    return Refusal(429, "budget_exceeded", message, rule=cap.rule)


def counters(agents: Sequence[str], user_id: str | None, moment: datetime) -> list[Counter]:
    """Kept whether or not a budget is set, so that one set later starts from what was really spent."""
    scopes = ["tenant", *(f"agent:{agent}" for agent in agents)]
    if user_id:
        scopes.append(f"user:{user_id}")
    return list(itertools.product(scopes, rows_at(moment)))
