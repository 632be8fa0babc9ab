"""The stages that hold a call's cost against its budgets, until the upstream has finished with it."""

import asyncio
import contextlib
import functools
from collections.abc import Iterator
from datetime import datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

from sluiceway.gateway.http.memory import current_reservation
from sluiceway.gateway.pipeline.settling import Settler
from sluiceway.gateway.pipeline.sinks import Discard
from sluiceway.gateway.pipeline.state import Attempt, Failure, NextAttemptStage
from sluiceway.metering.alerts import Watch
from sluiceway.metering.books import OpenCall
from sluiceway.metering.budgets import FREE, Cap
from sluiceway.metering.charges import Rate
from sluiceway.metering.ledger import Ledger
from sluiceway.metering.periods import LENGTHS, period_at
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.policy.model import PeriodBudget, Policy
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import now


class Holds:
    def __init__(self, authority: Authority, ledger: Ledger, settler: Settler) -> None:
        self._authority = authority
        self._ledger = ledger
        self._settler = settler
        self._unattended: set[asyncio.Task[Failure | None]] = set()

    def is_capped(self, caller: Caller) -> bool:
        policy = self._authority.policy(caller.tenant)
        return _is_enforced(policy, caller) and any(_budgets(policy, caller, now()))

    async def hold(self, attempt: Attempt, proceed: NextAttemptStage) -> Failure | None:
        """Open the call in the ledger, with a hold on every budget that applies."""
        _bill(attempt.entry, self._authority.policy(attempt.call.tenant), attempt.state.caller)
        if not attempt.target.request.is_recorded:
            attempt.is_settled = True
            return await proceed(attempt)
        try:
            await self._open(attempt)
        except asyncio.CancelledError:  # the hold may have been taken all the same
            await self._settler.settle_left(attempt)
            raise
        return await proceed(attempt)

    async def outlast_caller(self, attempt: Attempt, proceed: NextAttemptStage) -> Failure | None:
        """An upstream may work on after its caller has left. Only the reply's end tells what it bills."""
        if not (attempt.hold and attempt.hold.amount):
            return await proceed(attempt)
        sending = asyncio.ensure_future(proceed(attempt))
        try:
            return await asyncio.shield(sending)
        except asyncio.CancelledError:
            attempt.caller_left, attempt.sink = True, Discard()
            self._unattended.add(sending)
            sending.add_done_callback(self._forget)
            if reservation := current_reservation.get():
                reservation.keep_for(sending)
            if not (attempt.was_sent and attempt.target.outlives_caller()):
                sending.cancel()
                await asyncio.wait([sending])
                await self._settler.settle_left(attempt)  # in case it had not begun
            raise

    async def close(self) -> None:
        """A call that is still being read for a caller who has left is charged its hold."""
        for each in self._unattended:
            each.cancel()
        await asyncio.gather(*self._unattended, return_exceptions=True)

    def _forget(self, sending: asyncio.Task[Failure | None]) -> None:
        self._unattended.discard(sending)
        # The ledger has the error. Until it is asked for, a cancellation keeps the call's body in a cycle.
        with contextlib.suppress(asyncio.CancelledError):
            sending.exception()

    async def _open(self, attempt: Attempt) -> None:
        caller, target, entry = attempt.state.caller, attempt.target, attempt.entry
        policy, starts_work = self._authority.policy(caller.tenant), target.request.starts_work
        caps = list(_budgets(policy, caller, entry.call.started_at)) if starts_work else []
        budgets = [cap.dollars for cap in caps if cap.dollars is not None]
        is_enforced, is_counted = _is_enforced(policy, caller), starts_work and entry.call.attempt == 1
        if is_counted and policy.limits.run_calls is not None and not _is_only_capped(policy, caller):
            caps.append(Cap(_run_scope(caller), "limits.run_calls", calls=policy.limits.run_calls))
        if alert := policy.budget.alert:
            watched = (cap for cap in caps if cap.scope.startswith(("tenant", "agent:")))
            entry.watches = [Watch(cap, tuple(sorted(set(alert.at))), entry.rate) for cap in watched]
        target.estimate(entry)
        try:
            quote = await target.quote(min(budgets)) if budgets else FREE
            await self._ledger.open(entry, quote, caps, is_enforced=is_enforced)
        except Refusal as refusal:
            state, authority = attempt.state, self._authority
            if is_enforced:
                denial = authority.entry(caller, "denied", refusal.code, refusal.rule)
                state.audit_denial = state.audit_denial or functools.partial(
                    authority.denials.write, denial, can_be_retried=refusal.retry_after is not None
                )
                raise
            if not state.would_be_denied:
                state.would_be_denied = True
                await authority.refuse(caller, refusal)  # returns if observed
            await self._ledger.open(entry, FREE, [Cap(cap.scope, cap.rule, None, cap.period) for cap in caps])
        if budgets and is_enforced:
            attempt.hold = entry.hold


def _bill(entry: OpenCall, policy: Policy, caller: Caller) -> None:
    call = entry.call
    if billing := policy.billing:
        offset = call.started_at.astimezone(ZoneInfo(billing.timezone)).utcoffset() or timedelta()
        call.utc_offset_minutes = offset // timedelta(minutes=1)
        entry.rate = Rate(billing.currency, billing.per_dollar)
    if caller.is_eval:
        call.charge, call.currency = Decimal(0), billing.currency if billing else None
        entry.rate = None  # the operator reads its refusals, in dollars
        entry.counters = [(_scope(policy, caller, scope), row) for scope, row in entry.counters]


def _scope(policy: Policy, caller: Caller, scope: str) -> str:
    """A billed tenant's budget is the customer's money. Evals are held to its amounts, but counted apart."""
    return f"eval:{scope}" if caller.is_eval and policy.billing else scope


def _is_enforced(policy: Policy, caller: Caller) -> bool:
    return policy.mode == "enforce" or caller.cost_cap is not None


def _is_only_capped(policy: Policy, caller: Caller) -> bool:
    """An eval's cost cap holds even where the policy's own limits are only observed."""
    return policy.mode != "enforce" and caller.cost_cap is not None


def _budgets(policy: Policy, caller: Caller, moment: datetime) -> Iterator[Cap]:
    if cap := caller.cost_cap:
        yield Cap(f"cap:{cap.id}", "--max-cost", cap.dollars)
    if _is_only_capped(policy, caller):
        return
    budgets: list[tuple[str, str, PeriodBudget]] = [("tenant", "budget", policy.budget)]
    for agent in caller.agents:
        if agent in policy.agents:
            budgets.append((f"agent:{agent}", f"agents.{agent}.budget", policy.agents[agent].budget))
    if caller.paying_user:
        budgets.append((f"user:{caller.paying_user}", "budget.user", policy.budget.user))
    for scope, rule, budget in budgets:
        for length in LENGTHS:
            if (most := getattr(budget, length)) is not None:
                period = period_at(length, moment, policy.timezone)
                yield Cap(_scope(policy, caller, scope), f"{rule}.{length}", most, period)
    if policy.budget.run is not None:
        yield Cap(_run_scope(caller), "budget.run", policy.budget.run)


def _run_scope(caller: Caller) -> str:
    return f"run:{caller.outer_run or caller.run_id}"
