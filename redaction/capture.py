"""Capturing content: what is new is written sealed with its call, and masked afterwards.

Each tenant's rows are masked in the order written, by the process that wrote them or by one that outlives it.
"""

import asyncio
import contextlib
import contextvars
import functools
import itertools
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Coroutine, Sequence

from sluiceway.redaction import unmasked, vault
from sluiceway.redaction.capture_batch import REMEMBERED_MESSAGES, WAITING, Batch, Stored
from sluiceway.redaction.masker import Masker
from sluiceway.redaction.messages import RawMessage
from sluiceway.redaction.parts import encode
from sluiceway.redaction.scope import Scope
from sluiceway.redaction.threads import HUGE_BYTES, Threads
from sluiceway.redaction.unmasked import Item, Written
from sluiceway.store.database import Tx, within_bytes
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.records.base import Json
from sluiceway.store.records.content import stored_among
from sluiceway.store.sealing import BrokenSeal
from sluiceway.store.store import Store
from sluiceway.store.ticks import until_tick

BATCH_ITEMS = 200
BATCH_BYTES = 1 << 20
BATCH_SECONDS = 0.2
"""Masking a little between every few calls would keep pushing their code out of the CPU's caches."""
BUSY_ROWS, BUSY_SECONDS = 4, 0.6
"""While calls keep coming a batch waits longer, so that each tenant's share is worth its statements."""
TENANTS_AT_ONCE = 8
"""That many batches share a commit, and calls get their turn before the next begin."""
MEMORY_BYTES = 16 << 20
"""A longer backlog waits only in the database."""
RETRY_SECONDS = 1
RECOVERY_SECONDS = 5
CLOSING_SECONDS = 10

log = logging.getLogger(__name__)


class CaptureQueue:
    def __init__(self, store: Store, masker: Masker, threads: Threads, memories: vault.Memories) -> None:
        self.failed = Counter[str]()
        self.queued_bytes = 0
        self._store = store
        self._masker = masker
        self._threads = threads
        self._memories = memories
        self._queues = defaultdict[str, deque[Written]](deque)
        self._locks = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._taken: set[int] = set()
        """The rows that are queued, or that could not be masked and wait for the next process."""
        self._snapshots: list[tuple[Scope, Item]] = []
        self._writing_snapshots = asyncio.Lock()
        self._tasks: set[asyncio.Task[None]] = set()
        self._waiting = asyncio.Event()
        self.forget()

    def start(self) -> None:
        self._store.db.observers.append(self._observe)
        self._spawn(self._work())

    async def close(self) -> None:
        """What cannot be masked in time stays in the database for the next process."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSING_SECONDS):
                await self.flush()
        while running := [task for task in self._tasks if task.cancel()]:
            await asyncio.wait(running)

    def capture(
        self, scope: Scope, call_id: str, request: Sequence[RawMessage], reply: Sequence[RawMessage]
    ) -> Callable[[Tx], None] | None:
        if scope.settings.capture == "none":
            return None
        messages, user_id = (*request, *reply), scope.user_id
        stored = self._stored.get_all([(user_id, each.digest) for each in messages])
        unknown = {
            each.digest: each.raw for each, found in zip(messages, stored, strict=True) if found is None
        }
        item = unmasked.item_of(scope, unknown)
        item.call_id = call_id
        item.request, item.reply = [each.digest for each in request], [each.digest for each in reply]

        def write(tx: Tx) -> None:
            if sum(map(len, unknown.values())) > unmasked.SHORT_BYTES:
                old = stored_among(tx, scope.keys.tenant, user_id, [digest.hex() for digest in unknown])
                item.new = {digest: raw for digest, raw in unknown.items() if digest.hex() not in old}
            self._write(tx, [(scope, item)])

        return write

    def snapshot(self, scope: Scope, step_id: str, value: Json) -> None:
        """Written in the event loop's next turns, or as soon as the database is back."""
        if scope.settings.capture == "none":
            return
        try:
            item = unmasked.item_of(scope, {b"": encode(value)})  # a copy, which later changes cannot reach
        except (TypeError, ValueError, RecursionError):
            self.failed[scope.keys.tenant] += 1
            return
        item.step_id = step_id
        self._snapshots.append((scope, item))
        if len(self._snapshots) == 1:
            self._spawn(self._write_snapshots())

    def forget(self) -> None:
        # A new cache, since a batch that is under way would refill the old one with what has just gone.
        self._stored = Stored(REMEMBERED_MESSAGES)

    async def flush(self, tenant: str | None = None) -> None:
        """Mask what has been captured so far. What arrives meanwhile does not keep the caller waiting."""
        if self._snapshots or self._writing_snapshots.locked():
            await asyncio.wait([self._spawn(self._write_snapshots())])
        if tenants := [name for name, queue in self._queues.items() if queue and tenant in (None, name)]:
            await asyncio.wait([self._spawn(self._drain(name)) for name in tenants])

    def _spawn(self, work: Coroutine[object, object, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work, context=contextvars.Context())  # its logs are no one call's
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _write(self, tx: Tx, items: Sequence[tuple[Scope, Item]]) -> None:
        tx.appended += filter(None, (unmasked.write(tx, *each, self._store.process.id) for each in items))

    async def _write_snapshots(self) -> None:
        async with self._writing_snapshots:
            items, self._snapshots = self._snapshots, []
            try:
                if items:
                    await self._store.db.write(lambda tx: self._write(tx, items))
            except StoreUnavailable:
                self._snapshots[:0] = items

    def _observe(self, row: object) -> None:
        if type(row) is Written and row.seq not in self._taken:
            self._taken.add(row.seq)
            self._queues[row.tenant].append(row)
            self.queued_bytes += row.size
            if row.content and row.content[1].is_worth_remembering:
                for digest in row.content[1].new:
                    if self._stored.get(key := (row.content[0].user_id, digest)) is None:
                        self._stored.put(key, WAITING, 1)
            if self.queued_bytes > MEMORY_BYTES:
                row.content = None
            self._waiting.set()

    async def _work(self) -> None:
        recover_at = 0.0
        while True:
            if time.monotonic() >= recover_at:
                with contextlib.suppress(StoreUnavailable):
                    await self._recover()
                recover_at = time.monotonic() + RECOVERY_SECONDS
            with contextlib.suppress(TimeoutError):
                # Not wait_for, which in Python 3.11 can swallow a cancellation.
                async with asyncio.timeout(until_tick(RETRY_SECONDS)):
                    await self._waiting.wait()
                await asyncio.sleep(BATCH_SECONDS)
            if sum(map(len, self._queues.values())) >= BUSY_ROWS:
                await asyncio.sleep(BUSY_SECONDS)
            self._waiting.clear()
            if self._snapshots and not self._writing_snapshots.locked():
                self._spawn(self._write_snapshots())
            due = [name for name, queue in self._queues.items() if queue and not self._locks[name].locked()]
            for begun, tenant in enumerate(due, 1):
                self._spawn(self._drain(tenant))
                if begun % TENANTS_AT_ONCE == 0:
                    await asyncio.sleep(0)

    async def _recover(self) -> None:
        """Take over dead processes' rows, and find those of our own whose commit was never confirmed."""
        db, process = self._store.db, self._store.process
        owners = await db.scan(unmasked.owners)
        for dead in await process.dead_among(owners):
            await db.write(functools.partial(unmasked.hand_over, dead=dead, heir=process.id))
        for row in await db.scan(lambda tx: unmasked.owned_by(tx, process.id)) if owners else ():
            self._observe(row)

    async def _drain(self, tenant: str) -> None:
        queue = self._queues[tenant]
        async with self._locks[tenant]:
            left = len(queue)
            while left:
                first = [(row, row.size) for row in itertools.islice(queue, min(left, BATCH_ITEMS))]
                rows = [row for row, _ in within_bytes(first, BATCH_BYTES)]
                is_huge = sum(row.size for row in rows) > HUGE_BYTES
                try:
                    async with self._threads.huge_turn if is_huge else contextlib.nullcontext():
                        await self._mask(tenant, rows)
                except StoreUnavailable:  # the rows stay queued, and `_work` comes back to them
                    return
                self.queued_bytes -= sum(queue.popleft().size for _ in rows)
                left -= len(rows)

    async def _mask(self, tenant: str, rows: list[Written]) -> None:
        try:
            keys = await self._store.keyring.of(tenant)
            batch = Batch(self._store, keys, self._masker, self._threads, self._memories, self._stored)
            await batch.store(rows)
        except StoreUnavailable:
            raise
        except Exception as error:
            if len(rows) > 1:  # so that one row that cannot be read fails alone
                for row in rows:
                    await self._mask(tenant, [row])
                return
            cause = error if isinstance(error, BrokenSeal) else type(error).__name__  # it may quote the text
            log.error("Masking failed, so some content stays sealed as it came: %s", cause)
            self.failed[tenant] += 1
        else:
            self._taken.difference_update(row.seq for row in rows)
            self._taken.update(batch.set_aside)
            if batch.set_aside:
                self.failed[tenant] += len(batch.set_aside)
