"""The ledger's transaction: holds and settlements, made in order against counters that are read once.

It takes the same few statements however many calls and tenants it has, since each is a round trip.
"""

import time
from collections.abc import Callable, Sequence
from decimal import Decimal

import msgspec

from sluiceway.metering.alerts import Watch, note_refusal, note_spend
from sluiceway.metering.budgets import (
    Cap,
    Counter,
    CounterState,
    Hold,
    Quote,
    decide_hold,
    dollars,
    picodollars,
)
from sluiceway.metering.charges import Rate
from sluiceway.metering.spend import States, read_states
from sluiceway.store.database import Row, Tx
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import append
from sluiceway.store.records.calls import Call

LONGEST_CALL_SECONDS = 3600

_ADD = (
    "INSERT INTO spend VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (tenant, scope, period) DO UPDATE SET"
    " spent = spend.spent + excluded.spent, held = spend.held + excluded.held,"
    " calls = spend.calls + excluded.calls, touched_at = excluded.touched_at"
)


class OpenBatch(msgspec.Struct, frozen=True):
    id: str
    alias: str
    path: str
    """The endpoint of its requests."""


class OpenCall(msgspec.Struct, omit_defaults=True):
    """An open call. Until it is settled, `call` stands as it would be charged after a crash."""

    call: Call
    counters: Sequence[Counter]
    """Every counter that its cost is added to."""
    held_on: Sequence[Counter] = ()
    hold: Hold = Hold(0)
    wait_seconds: int = 0
    """How long the provider may put off a background response."""
    discount: Decimal = Decimal(1)
    """What its price is multiplied by in return."""
    batch: OpenBatch | None = None
    rate: Rate | None = None
    """The tenant's when the call began, however much later it is settled."""
    watches: Sequence[Watch] = ()
    likely_cost: Decimal | None = None
    """Where no usage is reported, a budget takes the most that the call can have cost. A bill takes this."""

    def stored(self) -> bytes:
        """From a copy: a caller who left meanwhile has already filled in the real call."""
        if not self.hold.amount:
            return msgspec.json.encode(self)
        held = msgspec.structs.replace(self.call, cost_usd=dollars(self.hold.amount))
        return msgspec.json.encode(msgspec.structs.replace(self, call=held, likely_cost=self.call.cost_usd))

    def billed_cost(self) -> Decimal | None:
        cost = self.call.cost_usd
        if cost is None or self.likely_cost is None or self.call.usage_source != "estimated":
            return cost
        return min(cost, self.likely_cost)


class Opening(msgspec.Struct):
    entry: OpenCall
    quote: Quote
    caps: Sequence[Cap]
    process: str
    is_enforced: bool = True
    is_granted: bool = False
    """Set inside the transaction, so its commit may yet have failed."""


class Settlement(msgspec.Struct):
    entry: OpenCall
    also: Callable[[Tx], None] | None = None
    """Writes what must be exactly as durable as the ledger's row."""


Change = Opening | Settlement


def apply(tx: Tx, changes: Sequence[Change]) -> list[Refusal | None]:
    books = _Books(tx, changes)
    refusals = [books.open(each) if isinstance(each, Opening) else books.settle(each) for each in changes]
    books.write()
    return refusals


class _Books:
    def __init__(self, tx: Tx, changes: Sequence[Change]) -> None:
        self._tx = tx
        self._now = time.time()
        self._states: States = {}
        """Of the periods that have caps, with this transaction's changes."""
        self._added: dict[tuple[str, str, str], CounterState] = {}
        self._opened: dict[tuple[str, str], Row] = {}
        self._closed: set[Row] = set()
        """The calls to settle that were open, by id and tenant."""
        self._settled: list[Call] = []
        self._watched: dict[tuple[str, Watch], int] = {}
        """What this transaction spends of each budget that has alerts."""
        self._refused: list[tuple[str, Watch]] = []
        caps, settling = [], []
        for change in changes:
            call = change.entry.call
            if isinstance(change, Opening):
                caps += [(call.tenant, cap.scope, cap.period) for cap in change.caps]
            else:
                settling.append((call.call_id, call.tenant))
        if caps:  # a tenant's holds take turns. A settlement need not: it changes each counter in one step
            tx.lock(*{f"spend {tenant}" for tenant, _, _ in caps})
            self._states = read_states(tx, caps)
        if settling:
            self._closed = tx.delete("open_calls", ("call_id", "tenant"), settling)

    def open(self, opening: Opening) -> Refusal | None:
        entry, quote, call = opening.entry, opening.quote, opening.entry.call
        states = [(cap, self._states[call.tenant, cap.scope][cap.period]) for cap in opening.caps]
        try:
            hold = decide_hold(quote, states, entry.rate)
        except Refusal as refusal:
            if refusal.code == "budget_exceeded" and opening.is_enforced:
                self._refused += [
                    (call.tenant, each) for each in entry.watches if each.cap.rule == refusal.rule
                ]
            return refusal
        rows = {(cap.scope, row) for cap in opening.caps for row in cap.period.rows_at(call.started_at)}
        entry.held_on, entry.hold = list(rows), hold
        for counter in entry.held_on:
            self._add(call.tenant, counter, 0, hold.amount, int(call.attempt == 1))
        deadline = self._now + entry.wait_seconds + LONGEST_CALL_SECONDS + 60
        self._opened[call.call_id, call.tenant] = opening.process, deadline, entry.stored()
        opening.is_granted = True
        return None

    def settle(self, settlement: Settlement) -> Refusal | None:
        entry, call = settlement.entry, settlement.entry.call
        if (key := (call.call_id, call.tenant)) in self._closed:
            self._closed.remove(key)
        elif not self._opened.pop(key, None):
            return None
        # Work that turned out to have no price still uses up a budget.
        unpriced = 0 if call.usage_source == "none" else entry.hold.amount
        cost = unpriced if call.cost_usd is None else picodollars(call.cost_usd)
        for counter in {*(entry.counters if cost else ()), *entry.held_on}:
            freed = entry.hold.amount if counter in entry.held_on else 0
            self._add(call.tenant, counter, cost, -freed, 0)
        if entry.rate:
            call.currency = entry.rate.currency
            call.charge = None if (billed := entry.billed_cost()) is None else entry.rate.charge(billed)
        for watch in entry.watches if cost else ():
            self._watched[call.tenant, watch] = self._watched.get((call.tenant, watch), 0) + cost
        self._settled.append(call)
        if settlement.also:
            settlement.also(self._tx)
        return None

    def write(self) -> None:
        tx = self._tx
        if self._opened:
            opened = [key + row for key, row in self._opened.items()]
            tx.many("INSERT INTO open_calls VALUES (?, ?, ?, ?, ?)", opened)
        append(tx, self._settled)
        if rows := [
            (*key, each.spent, each.held, each.calls, self._now) for key, each in self._added.items()
        ]:
            tx.many(_ADD, sorted(rows), distinct=True)  # one order everywhere, so that rows never deadlock
        if self._watched or self._refused:
            self._alert()

    def _alert(self) -> None:
        """After the write, whose locks make a tenant's settlements take turns."""
        watches = dict.fromkeys((*self._watched, *self._refused))
        states = read_states(
            self._tx, [(tenant, each.cap.scope, each.cap.period) for tenant, each in watches]
        )
        for tenant, watch in watches:
            spent = states[tenant, watch.cap.scope][watch.cap.period].spent
            if cost := self._watched.get((tenant, watch)):
                note_spend(self._tx, tenant, watch, spent - cost, spent)
            if (tenant, watch) in self._refused:
                note_refusal(self._tx, tenant, watch, spent)

    def _add(self, tenant: str, counter: Counter, spent: int, held: int, calls: int) -> None:
        scope, row = counter
        if added := self._added.get((tenant, scope, row)):
            added.add(spent, held, calls)
        else:
            self._added[tenant, scope, row] = CounterState(spent, held, calls)
        if states := self._states.get((tenant, scope)):
            for period, state in states.items():
                if weight := period.weight(row):
                    state.add(weight * spent, weight * held, weight * calls)
