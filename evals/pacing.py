"""Working through many paid tasks, several at once, within a cost cap."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from decimal import Decimal
from typing import TypeVar

import msgspec

from sluiceway.policy.identity import Caller, CostCap
from sluiceway.store.database import Database
from sluiceway.store.records.base import new_id
from sluiceway.store.records.calls import Call

T = TypeVar("T")

FAILURES_IN_A_ROW = 10
LEDGER_SECONDS = 1
"""The ledger is read when a task ends, and at least this often."""

Progress = Callable[[int, int, Decimal], None]
"""Hears how many tasks are done, of how many, and what has been spent."""


class Pacer:
    """Counts the ledger's calls for each task, whoever records them: a remote agent's go to the server.

    The cap itself is a budget, which callers carry as `cap`. So that it seldom cuts a task short, one starts
    only if there is room for it and for those under way, each taken to cost as much as the dearest so far.
    The first goes alone.
    """

    def __init__(self, db: Database, concurrency: int, max_cost: Decimal | None) -> None:
        self.cap = None if max_cost is None else CostCap(new_id("cap"), max_cost)
        self.spent = Decimal(0)
        self.calls = 0
        self.stopped: str | None = None
        """Why tasks were left undone."""
        self._db = db
        self._concurrency = concurrency
        self._tasks: dict[tuple[str, str], object] = {}
        self._costs = defaultdict[object, Decimal](Decimal)
        self._dearest = Decimal(0)
        self._measured = False
        self._failures = 0

    def paying(self, caller: Caller, run_id: str, task: object = None) -> Caller:
        """The caller for a run whose cost counts toward `task`, or else toward a task of its own."""
        self._tasks[caller.tenant, run_id] = task or run_id
        return msgspec.structs.replace(caller, run_id=run_id, is_eval=True, cost_cap=self.cap)

    def stop(self, reason: str) -> None:
        self.stopped = self.stopped or reason

    def note(self, failure: str | None) -> None:
        """Hear how a task went. An upstream that is down is not tried a thousand times."""
        self._failures = self._failures + 1 if failure else 0
        if self._failures >= FAILURES_IN_A_ROW:
            self.stop(f"{FAILURES_IN_A_ROW} failed in a row. The last: {failure}")

    async def each(self, items: Sequence[T], work: Callable[[T], Awaitable[None]], progress: Progress) -> int:
        """Do the work for as many items as may be, in order, and return for how many."""
        running: set[asyncio.Future[None]] = set()
        started = 0
        counted = await self._db.newest_record()
        try:
            while True:
                while started < len(items) and not self.stopped and self._has_room(len(running)):
                    running.add(asyncio.ensure_future(work(items[started])))
                    started += 1
                progress(started - len(running), len(items), self.spent)
                if not running:
                    break
                ended, running = await asyncio.wait(
                    running, timeout=LEDGER_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                await asyncio.gather(*ended)
                counted = await self._count_after(counted)
                self._measured = self._measured or bool(ended)
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
        if started < len(items) and self.cap:
            self.stop(f"One more could exceed the cost cap of ${self.cap.dollars}.")
        return started

    def _has_room(self, running: int) -> bool:
        if running >= self._concurrency or self.cap is None:
            return running < self._concurrency
        if not self._measured:
            return not running
        return self.spent + (running + 1) * self._dearest <= self.cap.dollars

    async def _count_after(self, counted: int) -> int:
        """Count the calls after one record, and return the number of the last record."""
        newest = await self._db.newest_record()
        sql = "SELECT body FROM records WHERE seq > ? AND seq <= ? AND kind = 'ledger'"
        for (body,) in await self._db.scan(lambda tx: tx.all(sql, counted, newest)):
            self._count(msgspec.json.decode(body, type=Call))
        return newest

    def _count(self, call: Call) -> None:
        if task := self._tasks.get((call.tenant, call.run_id)):
            self.calls += 1
            self.spent += call.cost_usd or 0
            self._costs[task] += call.cost_usd or 0
            self._dearest = max(self._dearest, self._costs[task])
