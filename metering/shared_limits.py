"""A tenant's traffic over all processes: one row, changed under its lock by the rules that one process uses.

Whatever this process asks while a transaction is under way goes into the next, so a tenant takes one
connection at most. After a refusal, the row as it was read refuses for a moment more.
"""

import asyncio
import contextlib
import copy
import functools
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import msgspec

from sluiceway.metering.limits import Reservation, Traffic
from sluiceway.store.database import Tx
from sluiceway.store.errors import Refusal, StoreUnavailable
from sluiceway.store.store import Store

TRUSTED_SECONDS = 0.1
RETRY_SECONDS = 0.2

log = logging.getLogger(__name__)

# Replicas share PostgreSQL's clock. SQLite's is this machine's.
_LOCK_AND_READ = (
    "INSERT INTO traffic VALUES (?, '[]') ON CONFLICT (tenant) DO UPDATE SET tenant = excluded.tenant"
    " RETURNING counts, extract(epoch FROM clock_timestamp())::float8"
)
_READ_ON_SQLITE = "SELECT coalesce((SELECT counts FROM traffic WHERE tenant = ?), '[]'), unixepoch('subsec')"
_WRITE = "INSERT INTO traffic VALUES (?, ?) ON CONFLICT (tenant) DO UPDATE SET counts = excluded.counts"
_WRITE_UNSYNCED = f"{_WRITE} RETURNING set_config('synchronous_commit', 'off', true)"

Verdict = tuple[Refusal | None, Reservation | None]


class Limits(Protocol):
    @property
    def requests_per_minute(self) -> int | None: ...
    @property
    def tokens_per_minute(self) -> int | None: ...
    @property
    def concurrency(self) -> int | None: ...


class Counts(msgspec.Struct, array_like=True):
    traffic: Traffic = msgspec.field(default_factory=Traffic)
    in_flight: dict[str, int] = {}
    """By process, so that a dead one's calls can be dropped."""


@dataclass(slots=True)
class Change:
    apply: Callable[[Traffic, float], Verdict]
    answer: "asyncio.Future[Verdict] | None" = None
    """None where nobody waits, and then it is kept until the database takes it."""
    written: asyncio.Event | None = None


class SharedTraffic:
    def __init__(self, store: Store, tenant: str) -> None:
        self._store = store
        self._tenant = tenant
        self._concurrency: int | None = None
        self._in_flight_here = 0
        self._changes: list[Change] = []
        self._writing: asyncio.Task[None] | None = None
        self._refusing: tuple[Traffic, float] | None = None
        """The counts that last refused a call, and the database's time then."""
        self._read_at = 0.0

    def known_objection(self, limits: Limits) -> Refusal | None:
        """One that needs no visit to the database."""
        return self._recall(
            lambda traffic, now: traffic.objection(limits.requests_per_minute, limits.concurrency, now)
        )

    async def objection(self, limits: Limits) -> Refusal | None:
        """What a call would be told now. Nothing is counted."""
        if limits.requests_per_minute is None and limits.concurrency is None:
            return None

        def apply(traffic: Traffic, now: float) -> Verdict:
            return traffic.objection(limits.requests_per_minute, limits.concurrency, now), None

        self._concurrency = limits.concurrency
        return self.known_objection(limits) or (await asyncio.shield(self._ask(apply)))[0]

    async def enter(self, limits: Limits, *, regardless: bool) -> Refusal | None:
        """Count a call in, unless it is refused. One that comes in `regardless` still gets its refusal."""
        if limits.requests_per_minute is None and limits.concurrency is None:
            return None

        def apply(traffic: Traffic, now: float) -> Verdict:
            refusal = traffic.objection(limits.requests_per_minute, limits.concurrency, now)
            if regardless or not refusal:
                traffic.requests.add(1, now)
                traffic.in_flight += limits.concurrency is not None
            return refusal, None

        def undo(answer: "asyncio.Future[Verdict]") -> None:
            if not answer.exception() and (regardless or not answer.result()[0]):
                self.leave(limits, None, 0)

        self._concurrency = limits.concurrency
        answer = self._ask(apply)
        try:
            return (await asyncio.shield(answer))[0]
        except asyncio.CancelledError:
            answer.add_done_callback(undo)
            raise

    async def reserve(self, tokens: int, limit: int | None, *, regardless: bool) -> Verdict:
        def objection(traffic: Traffic, now: float) -> Refusal | None:
            return traffic.token_objection(tokens, limit, now)

        def apply(traffic: Traffic, now: float) -> Verdict:
            refusal = objection(traffic, now)
            return refusal, traffic.reserve(tokens, now) if regardless or not refusal else None

        if not regardless and (known := self._recall(objection)):
            return known, None
        return await asyncio.shield(self._ask(apply))

    async def change(self, apply: Callable[[Traffic, float], None]) -> None:
        def applied(traffic: Traffic, now: float) -> Verdict:
            apply(traffic, now)
            return None, None

        await asyncio.shield(self._ask(applied))

    def leave(self, limits: Limits, reserved: Reservation | None, used_tokens: int) -> asyncio.Event | None:
        """`limits` are those that the call came in under. The event is set once all processes can know."""

        def apply(traffic: Traffic, now: float) -> Verdict:
            traffic.in_flight -= limits.concurrency is not None
            traffic.correct(reserved, used_tokens, now)
            return None, None

        if not reserved and limits.concurrency is None:
            return None
        self._refusing = None
        self._queue(change := Change(apply, written=asyncio.Event()))
        return change.written

    async def close(self) -> None:
        if self._writing:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._writing, 1)

    def _recall(self, objection: Callable[[Traffic, float], Refusal | None]) -> Refusal | None:
        if self._refusing is None or (age := time.monotonic() - self._read_at) > TRUSTED_SECONDS:
            return None
        traffic, then = self._refusing
        return objection(traffic, then + age)

    def _ask(self, apply: Callable[[Traffic, float], Verdict]) -> "asyncio.Future[Verdict]":
        answer: asyncio.Future[Verdict] = asyncio.get_running_loop().create_future()
        self._queue(Change(apply, answer))
        return answer

    def _queue(self, change: Change) -> None:
        self._changes.append(change)
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._write_changes())

    async def _write_changes(self) -> None:
        is_in_doubt = False  # a write that failed may have committed, and the next puts our count right
        while self._changes or is_in_doubt:
            changes, self._changes = self._changes, []
            try:
                counts, now, verdicts = await self._store.db.write(functools.partial(self._apply, changes))
            except Exception as error:
                if not (is_in_doubt or isinstance(error, StoreUnavailable)):
                    log.exception("The shared limits cannot be counted.")
                self._changes[:0] = [each for each in changes if each.answer is None]
                for each in changes:
                    if each.answer:
                        each.answer.set_exception(copy.copy(error))
                is_in_doubt = True
                await asyncio.sleep(RETRY_SECONDS)
                continue
            is_in_doubt = False
            self._in_flight_here = counts.in_flight.get(self._store.process.id, 0)
            is_full = any(refusal for refusal, _ in verdicts) and all(each.answer for each in self._changes)
            self._refusing, self._read_at = (counts.traffic, now) if is_full else None, time.monotonic()
            for each, verdict in zip(changes, verdicts, strict=True):
                if each.answer:
                    each.answer.set_result(verdict)
                if each.written:
                    each.written.set()

    def _apply(self, changes: list[Change], tx: Tx) -> tuple[Counts, float, list[Verdict]]:
        is_sqlite = self._store.db.has_one_writer
        ((stored, now),) = tx.all(_READ_ON_SQLITE if is_sqlite else _LOCK_AND_READ, self._tenant)
        counts, process = msgspec.json.decode(stored, type=Counts), self._store.process
        others = {owner: calls for owner, calls in counts.in_flight.items() if owner != process.id}
        most = sum(others.values()) + self._in_flight_here + len(changes)
        if others and self._concurrency is not None and most > self._concurrency:
            for owner in process.find_dead(tx, others):
                del others[owner]
        elsewhere = sum(others.values())
        counts.traffic.in_flight = elsewhere + self._in_flight_here
        verdicts = [each.apply(counts.traffic, now) for each in changes]
        here = counts.traffic.in_flight - elsewhere
        counts.in_flight = others | ({process.id: here} if here else {})
        # Only a process's last call leaving is worth a wait for the disk, since no later write repeats it.
        sql = _WRITE if is_sqlite or (self._in_flight_here and not here) else _WRITE_UNSYNCED
        tx.run(sql, self._tenant, msgspec.json.encode(counts))
        return counts, now, verdicts
