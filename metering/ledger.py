"""Opening a call with a hold on its budgets, and settling it into the ledger exactly once."""

import asyncio
import contextlib
import logging
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from decimal import Decimal

import msgspec

from sluiceway.metering import books
from sluiceway.metering.books import OpenCall, Opening, Settlement
from sluiceway.metering.budgets import BudgetBusy, Cap, Quote, dollars
from sluiceway.metering.periods import Period
from sluiceway.metering.spend import IS_MONTH, IS_QUARTER, read_states
from sluiceway.store.batching import WriteBatcher
from sluiceway.store.database import Tx
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.store import Store

log = logging.getLogger(__name__)

WAIT_SECONDS = 2.0
POLL_SECONDS = 0.1
IDLE_COUNTER_DAYS = 90
QUARTER_DAYS = 35
"""A month reads the quarters of an hour at its start."""

_decode_entry = msgspec.json.Decoder(OpenCall).decode


class Ledger:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._books = WriteBatcher(store.db, books.apply)
        self._queues: weakref.WeakValueDictionary[tuple[str, Cap], asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )
        self._settled: dict[str, asyncio.Event] = {}
        self._unsettled: set[Callable[[], Awaitable[object]]] = set()

    async def open(
        self, entry: OpenCall, quote: Quote, caps: Sequence[Cap], *, is_enforced: bool = True
    ) -> None:
        """Take the hold, or raise the refusal. A call that only others' holds block waits briefly."""
        try:
            return await self._try_to_open(entry, quote, caps, is_enforced)
        except BudgetBusy as busy:
            if not is_enforced:
                raise
            queue = self._queues.setdefault((entry.call.tenant, busy.cap), asyncio.Lock())
        deadline = time.monotonic() + WAIT_SECONDS
        async with queue:  # those who wait take turns, and the ones ahead have earlier deadlines
            while True:
                settled = self._settled.setdefault(entry.call.tenant, asyncio.Event())
                try:
                    return await self._try_to_open(entry, quote, caps, is_enforced)
                except BudgetBusy:
                    if time.monotonic() > deadline:
                        raise
                with contextlib.suppress(TimeoutError):  # another process's calls settle unannounced
                    await asyncio.wait_for(settled.wait(), POLL_SECONDS)

    async def settle(self, entry: OpenCall, also: Callable[[Tx], None] | None = None) -> None:
        """Record `entry.call` as it now stands, and free its hold. Does nothing if it is not open."""
        tenant = entry.call.tenant
        await self._write_or_keep(lambda: self._books.write(tenant, Settlement(entry, also)), tenant)

    async def leave_open(self, entry: OpenCall, also: Callable[[Tx], None] | None = None) -> None:
        """Keep the hold of a call that goes on at the provider, whatever becomes of this process."""
        sql = (
            "UPDATE open_calls SET process = NULL, entry = coalesce(?, entry)"
            " WHERE call_id = ? AND tenant = ? AND process <> ''"
        )
        call, renewed = entry.call, entry.stored() if entry.batch else None

        def write(tx: Tx) -> None:
            if tx.run(sql, renewed, call.call_id, call.tenant) and also:
                also(tx)

        await self._write_or_keep(lambda: self._store.db.write(write), call.tenant)

    async def find_open(self, tenant: str, call_id: str) -> OpenCall | None:
        sql = "SELECT entry FROM open_calls WHERE call_id = ? AND tenant = ?"
        row = await self._store.db.read(lambda tx: tx.one(sql, call_id, tenant))
        return _decode_entry(row[0]) if row else None

    async def open_batches(self) -> list[OpenCall]:
        rows = await self._store.db.read(
            lambda tx: tx.all("SELECT entry FROM open_calls WHERE process IS NULL")
        )
        return [entry for (stored,) in rows if (entry := _decode_entry(stored)).batch]

    async def recover(self) -> int:
        """Charge the calls that a dead process left open, and those past their deadline. Returns how many."""
        db = self._store.db
        await self._write_unsettled()
        owners = await db.read(
            lambda tx: tx.all("SELECT DISTINCT process FROM open_calls WHERE process <> ''")
        )
        dead = await self._store.process.dead_among(owner for (owner,) in owners)

        def find(tx: Tx) -> list[OpenCall]:
            rows = tx.all("SELECT entry FROM open_calls WHERE deadline < ?", time.time())
            for owner in dead:
                rows += tx.all("SELECT entry FROM open_calls WHERE process = ?", owner)
            return [_decode_entry(entry) for (entry,) in rows]

        abandoned = await db.read(find)
        await asyncio.gather(*map(self.settle, abandoned))
        return len(abandoned)

    async def spent(self, periods: Mapping[str, Period]) -> dict[str, Decimal]:
        """What each of these tenants has spent in its period."""
        wanted = [(tenant, "tenant", period) for tenant, period in periods.items()]
        states = await self._store.db.scan(lambda tx: read_states(tx, wanted))
        return {tenant: dollars(states[tenant, scope][period].spent) for tenant, scope, period in wanted}

    async def drop_idle_counters(self) -> None:
        """Months stay for good, since a lifetime budget is their sum."""
        idle, old = (time.time() - days * 86_400 for days in (IDLE_COUNTER_DAYS, QUARTER_DAYS))

        def drop(tx: Tx) -> None:
            unneeded = f"(touched_at < ? AND NOT {IS_MONTH}) OR (touched_at < ? AND {IS_QUARTER})"
            tx.run(f"DELETE FROM spend WHERE {unneeded}", idle, old)
            tx.run("DELETE FROM alerts WHERE made_at < ? AND period <> 'total'", idle)

        await self._store.db.write(drop)

    async def close(self) -> None:
        await self._books.close()
        with contextlib.suppress(StoreUnavailable):  # then whoever recovers them charges their holds
            await self._write_unsettled()

    async def _write_unsettled(self) -> None:
        for write in list(self._unsettled):
            await write()
            self._unsettled.discard(write)

    async def _try_to_open(
        self, entry: OpenCall, quote: Quote, caps: Sequence[Cap], is_enforced: bool
    ) -> None:
        call, opening = entry.call, Opening(entry, quote, caps, self._store.process.id, is_enforced)
        try:
            await self._books.write(call.tenant, opening)
        except StoreUnavailable:
            if opening.is_granted:  # the database went away during the commit, which may have been made
                call.status, call.error, call.usage_source = 503, "store_unavailable", "none"
                call.cost_usd, call.input_tokens, call.output_tokens = Decimal(0), 0, 0
                self._unsettled.add(lambda: self._books.write(call.tenant, Settlement(entry)))
            raise

    async def _write_or_keep(self, write: Callable[[], Awaitable[object]], tenant: str) -> None:
        try:
            await write()
        except StoreUnavailable as error:
            # The call is on disk as open, so its reply may go out. `recover` writes the true figures.
            log.error("A call could not be settled yet. %s", error)
            self._unsettled.add(write)
        except asyncio.CancelledError:  # nobody would hear if it failed, and a second time changes nothing
            self._unsettled.add(write)
            raise
        finally:
            if settled := self._settled.pop(tenant, None):
                settled.set()
