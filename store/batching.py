"""Writes of one kind that share a transaction, when many callers make them at once."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from typing import Generic, TypeVar

from sluiceway.store.database import Database, Locked, Tx
from sluiceway.store.errors import StoreUnavailable

MOST_CHANGES = 500
OVERLAP_SECONDS = 0.02
"""A batch that takes longer is waiting for a distant database, so the next need not wait for its end."""

Change = TypeVar("Change")
Batch = list[tuple[str, Change, "asyncio.Future[None]"]]


class WriteBatcher(Generic[Change]):
    """What is asked for while a transaction is under way goes into the next. Each tenant's order is kept.

    Tenants share it unless it meets a lock. Then each goes on alone, so only the lock's own tenant waits.
    `apply` makes a batch's changes, and returns for each the error that refuses it, or None.
    """

    def __init__(
        self, db: Database, apply: Callable[[Tx, Sequence[Change]], Sequence[Exception | None]]
    ) -> None:
        self._db = db
        self._apply = apply
        self._waiting: Batch[Change] = []
        self._busy: set[str] = set()
        """The tenants that have a transaction under way."""
        self._sharing = 0
        self._began = 0.0
        self._tasks: set[asyncio.Task[None]] = set()

    def write(self, tenant: str, change: Change) -> "asyncio.Future[None]":
        """Once called it runs, even if the caller is cancelled."""
        answer: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.append((tenant, change, answer))
        if tenant not in self._busy:
            self._start()
        return answer

    async def close(self) -> None:
        while self._tasks:
            await asyncio.wait(self._tasks)

    def _start(self) -> None:
        if not self._sharing or time.monotonic() - self._began > OVERLAP_SECONDS:
            self._sharing, self._began = self._sharing + 1, time.monotonic()
            self._spawn(self._write_shared())

    def _spawn(self, work: Coroutine[object, object, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _write_shared(self) -> None:
        while batch := self._take():
            self._busy |= (tenants := {tenant for tenant, _, _ in batch})
            self._began = time.monotonic()
            try:
                await self._write(batch, waits=False)
            except Locked:
                for tenant in tenants:
                    self._spawn(self._write_alone(tenant, [each for each in batch if each[0] == tenant]))
            else:
                self._busy -= tenants
        self._sharing -= 1

    async def _write_alone(self, tenant: str, batch: Batch[Change]) -> None:
        await self._write(batch, waits=True)
        self._busy.remove(tenant)
        self._start()

    def _take(self) -> Batch[Change]:
        batch: Batch[Change] = []
        waiting, self._waiting = self._waiting, []
        for each in waiting:
            (self._waiting if each[0] in self._busy or len(batch) == MOST_CHANGES else batch).append(each)
        return batch

    async def _write(self, batch: Batch[Change], *, waits: bool) -> None:
        changes = [change for _, change, _ in batch]
        try:
            errors = await self._db.write(lambda tx: self._apply(tx, changes), waits=waits)
        except Locked:
            raise
        except Exception as error:
            if len(batch) > 1 and not isinstance(error, StoreUnavailable):
                for each in batch:  # so that one change that cannot be stored fails alone
                    await self._write([each], waits=True)
                return
            errors = [error] * len(batch)
        for (_, _, answer), refusal in zip(batch, errors, strict=True):
            if answer.cancelled():
                continue
            if refusal:
                answer.set_exception(refusal)
            else:
                answer.set_result(None)
