"""Opening a call with a hold on its budgets, and settling it into the ledger exactly once."""

import asyncio
import contextlib
import itertools
import logging
import operator
import time
import weakref
from collections.abc import Callable, Sequence
from decimal import Decimal

import msgspec

from sluiceway.metering.budgets import (
    Cap,
    Counter,
    Crowded,
    Hold,
    Quote,
    Standing,
    decide_hold,
    dollars,
    picodollars,
)
from sluiceway.store.database import Tx, marks
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.records.base import append
from sluiceway.store.records.calls import Call
from sluiceway.store.store import Store

log = logging.getLogger(__name__)

LONGEST_CALL_SECONDS = 3600
WAIT_SECONDS = 2.0
POLL_SECONDS = 0.1
IDLE_COUNTER_DAYS = 90
UNUSED = Standing(0, 0, 0)

_READ = "SELECT period, spent, held, calls FROM spend WHERE tenant = ? AND scope = ? AND period IN"
_ADD = (
    "INSERT INTO spend VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT (tenant, scope, period) DO UPDATE SET"
    " spent = spend.spent + excluded.spent, held = spend.held + excluded.held,"
    " calls = spend.calls + excluded.calls, touched_at = excluded.touched_at"
)


class Entry(msgspec.Struct):
    """An open call. Until it is settled, `call` stands as it would be charged after a crash."""

    call: Call
    counters: Sequence[Counter]
    """Every counter that its cost is added to."""
    held_on: Sequence[Counter] = ()
    hold: Hold = Hold(0)


_decode_entry = msgspec.json.Decoder(Entry).decode


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._queues: weakref.WeakValueDictionary[tuple[str, Counter], asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )
        self._settled: dict[str, asyncio.Event] = {}
        self._unsettled: list[Callable[[Tx], object]] = []

    async def open(self, entry: Entry, quote: Quote, caps: Sequence[Cap], *, wait: bool = True) -> None:
        """Take the hold, or raise the refusal. A call that only others' holds block waits briefly."""
        try:
            return await self._try_to_open(entry, quote, caps)
        except Crowded as crowded:
            if not wait:
                raise
            queue = self._queues.setdefault((entry.call.tenant, crowded.counter), asyncio.Lock())
        deadline = time.monotonic() + WAIT_SECONDS
        async with queue:  # first come, first served; those ahead have earlier deadlines
            while True:
                settled = self._settled.setdefault(entry.call.tenant, asyncio.Event())
                try:
                    return await self._try_to_open(entry, quote, caps)
                except Crowded:
                    if time.monotonic() > deadline:
                        raise
                with contextlib.suppress(TimeoutError):  # another process's calls settle unannounced
                    await asyncio.wait_for(settled.wait(), POLL_SECONDS)

    async def settle(self, entry: Entry) -> None:
        """Record `entry.call` as it now stands, and free its hold. Does nothing if it is not open."""
        await self._write_or_keep(lambda tx: _settle(tx, entry), entry.call.tenant)

    async def leave_open(self, entry: Entry) -> None:
        """Keep the hold of a call that goes on at the provider, whatever becomes of this process."""
        sql = "UPDATE open_calls SET process = NULL WHERE call_id = ? AND tenant = ?"
        await self._write_or_keep(
            lambda tx: tx.run(sql, entry.call.call_id, entry.call.tenant), entry.call.tenant
        )

    async def find_open(self, tenant: str, call_id: str) -> Entry | None:
        sql = "SELECT entry FROM open_calls WHERE call_id = ? AND tenant = ?"
        row = await self._store.db.read(lambda tx: tx.one(sql, call_id, tenant))
        return _decode_entry(row[0]) if row else None

    async def recover(self) -> int:
        """Charge the calls that a dead process left open, and those past their deadline. Returns how many."""
        db = self._store.db
        while self._unsettled:
            await db.write(self._unsettled[0])
            del self._unsettled[0]
        owners = await db.read(
            lambda tx: tx.all("SELECT DISTINCT process FROM open_calls WHERE process <> ''")
        )
        dead = await self._store.process.dead_among(owner for (owner,) in owners)

        def find(tx: Tx) -> list[Entry]:
            rows = tx.all("SELECT entry FROM open_calls WHERE deadline < ?", time.time())
            for owner in dead:
                rows += tx.all("SELECT entry FROM open_calls WHERE process = ?", owner)
            return [_decode_entry(entry) for (entry,) in rows]

        abandoned = await db.read(find)
        await asyncio.gather(*map(self.settle, abandoned))
        return len(abandoned)

    async def spent(self, tenant: str, counter: Counter) -> Decimal:
        sql = "SELECT spent FROM spend WHERE tenant = ? AND scope = ? AND period = ?"
        row = await self._store.db.read(lambda tx: tx.one(sql, tenant, *counter))
        return dollars(int(row[0]) if row else 0)

    async def drop_idle_counters(self) -> None:
        cutoff = time.time() - IDLE_COUNTER_DAYS * 86_400
        await self._store.db.write(lambda tx: tx.run("DELETE FROM spend WHERE touched_at < ?", cutoff))

    async def _try_to_open(self, entry: Entry, quote: Quote, caps: Sequence[Cap]) -> None:
        may_stand = False

        def take(tx: Tx) -> None:
            nonlocal may_stand
            self._take(tx, entry, quote, caps)
            may_stand = True

        try:
            await self._store.db.write(take)
        except StoreUnavailable:
            if may_stand:  # the database went away during the commit, which may have been made
                call = entry.call
                call.status, call.error, call.usage_source = 503, "store_unavailable", "none"
                call.cost_usd, call.input_tokens, call.output_tokens = Decimal(0), 0, 0
                self._unsettled.append(lambda tx: _settle(tx, entry))
            raise

    def _take(self, tx: Tx, entry: Entry, quote: Quote, caps: Sequence[Cap]) -> None:
        call, at = entry.call, time.time()
        held_on = sorted({cap.counter for cap in caps})  # one order everywhere, so that rows never deadlock
        standings = _lock_and_read(tx, call.tenant, held_on)
        hold = decide_hold(quote, [(cap, standings.get(cap.counter, UNUSED)) for cap in caps])
        if held_on:
            is_new_call = int(call.attempt == 1)
            tx.many(_ADD, [(call.tenant, *counter, 0, hold.amount, is_new_call, at) for counter in held_on])
        entry.held_on, entry.hold = held_on, hold
        if hold.amount:  # on a copy: a caller who left meanwhile has already filled in the real one
            output_tokens = hold.output_limit or quote.output_tokens
            held = msgspec.structs.replace(call, cost_usd=dollars(hold.amount), output_tokens=output_tokens)
            entry = msgspec.structs.replace(entry, call=held)
        deadline = at + LONGEST_CALL_SECONDS + 60
        row = (call.call_id, call.tenant, self._store.process.id, deadline, msgspec.json.encode(entry))
        tx.run("INSERT INTO open_calls VALUES (?, ?, ?, ?, ?)", *row)

    async def _write_or_keep(self, work: Callable[[Tx], object], tenant: str) -> None:
        try:
            await self._store.db.write(work)
        except StoreUnavailable as error:
            # The call is on disk as open, so its reply may go out. `recover` writes the true figures.
            log.error("A call could not be settled yet. %s", error)
            self._unsettled.append(work)
        finally:
            if settled := self._settled.pop(tenant, None):
                settled.set()


def _lock_and_read(tx: Tx, tenant: str, counters: Sequence[Counter]) -> dict[Counter, Standing]:
    """Holds on one scope take turns. A settlement need not: it changes each counter in one step."""
    standings = {}
    for scope, same in itertools.groupby(counters, operator.itemgetter(0)):
        periods = [period for _, period in same]
        tx.lock(f"spend {tenant} {scope}")
        for period, spent, held, calls in tx.all(f"{_READ} ({marks(periods)})", tenant, scope, *periods):
            standings[scope, period] = Standing(int(spent), int(held), calls)
    return standings


def _settle(tx: Tx, entry: Entry) -> None:
    call, at = entry.call, time.time()
    if not tx.run("DELETE FROM open_calls WHERE call_id = ? AND tenant = ?", call.call_id, call.tenant):
        return
    cost = picodollars(call.cost_usd) if call.cost_usd else 0
    changes = [
        (call.tenant, *counter, cost, -entry.hold.amount if counter in entry.held_on else 0, 0, at)
        for counter in sorted({*(entry.counters if cost else ()), *entry.held_on})
    ]
    tx.many(_ADD, changes)
    append(tx, [call])
