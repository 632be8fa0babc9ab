"""The queue in which raw content waits, in memory only, until it is masked and stored."""

import asyncio
import logging
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from sluiceway.redaction import vault
from sluiceway.redaction.masker import Kept, Masker, encode
from sluiceway.redaction.recent import Recent
from sluiceway.redaction.scope import Scope
from sluiceway.store.database import Database, Row, Tx
from sluiceway.store.records.base import Json, Record, append
from sluiceway.store.records.content import Capture, Message, Snapshot
from sluiceway.store.sealing import BrokenSeal

QUEUE_BYTES = 64 << 20
TENANT_BYTES = 48 << 20
"""One tenant's flood leaves room for the others."""
ITEM_BYTES = 500
BATCH_ITEMS = 200
BATCH_BYTES = 1 << 20
BATCH_SECONDS = 0.2
"""Masking a little between every few calls would keep pushing their code out of the CPU's caches."""
SHORTEST_SLICE, LONGEST_SLICE = 0.0002, 0.002

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Item:
    scope: Scope
    sources: list[bytes]
    size: int
    to_records: Callable[[list[Kept]], list[Record]]
    recurs: bool
    records: list[Record] = field(default_factory=list)
    vault_rows: list[Row] = field(default_factory=list)


class CaptureQueue:
    def __init__(self, db: Database, masker: Masker, memories: vault.Memories) -> None:
        self.shed = Counter[str]()
        self.queued_bytes = 0
        self._db = db
        self._masker = masker
        self._memories = memories
        self._items = deque[_Item]()
        self._tenant_bytes = Counter[str]()
        self._shed_runs = Recent[tuple[str, str], bool](50_000)
        self._failed_runs = Recent[tuple[str, str], bool](50_000)
        self._stored = Recent[tuple[str, str | None, str], bool](20_000)
        self._draining = asyncio.Lock()
        self._waiting = asyncio.Event()

    def capture(self, scope: Scope, call_id: str, request: list[Json], reply: list[Json]) -> None:
        tenant, user_id, asked = scope.keys.tenant, scope.user_id, len(request)

        def to_records(kept: list[Kept]) -> list[Record]:
            digests = [each.digest for each in kept]
            return [
                *(
                    Message(tenant=tenant, user_id=user_id, digest=each.digest, body=each.body)
                    for each in kept
                    if not self._stored.get((tenant, user_id, each.digest))
                ),
                Capture(
                    tenant=tenant,
                    user_id=user_id,
                    run_id=scope.run_id,
                    call_id=call_id,
                    request=digests[:asked],
                    reply=digests[asked:],
                ),
            ]

        self._put(scope, [*request, *reply], to_records, recurs=True)

    def snapshot(self, scope: Scope, step_id: str, value: Json) -> None:
        def to_records(kept: list[Kept]) -> list[Record]:
            tenant, body = scope.keys.tenant, kept[0].body
            return [
                Snapshot(
                    tenant=tenant, user_id=scope.user_id, run_id=scope.run_id, step_id=step_id, body=body
                )
            ]

        self._put(scope, [value], to_records, recurs=False)

    def forget(self) -> None:
        self._stored.clear()

    async def work(self) -> None:
        while True:
            await self._waiting.wait()
            await asyncio.sleep(BATCH_SECONDS)
            self._waiting.clear()
            await self.flush()

    async def flush(self) -> None:
        """Store what has been queued so far. What arrives meanwhile does not keep the caller waiting."""
        if self.queued_bytes:
            await asyncio.shield(self._drain())  # a caller that is cancelled must not lose a batch

    async def _drain(self) -> None:
        async with self._draining:
            left = len(self._items)
            while left:
                batch = self._take(min(left, BATCH_ITEMS))
                left -= len(batch)
                try:
                    await self._store(batch)
                except Exception as error:
                    log.error("Captured content could not be stored: %s", type(error).__name__)
                    for item in batch:
                        self._shed(item.scope)
                finally:
                    for item in batch:
                        self._count(item.scope.keys.tenant, -item.size)

    def _take(self, most: int) -> list[_Item]:
        batch: list[_Item] = []
        size = 0
        while len(batch) < most and size < BATCH_BYTES:
            batch.append(self._items.popleft())
            size += batch[-1].size
        return batch

    def _put(
        self,
        scope: Scope,
        values: list[Json],
        to_records: Callable[[list[Kept]], list[Record]],
        *,
        recurs: bool,
    ) -> None:
        if scope.settings.capture == "none":
            return None
        tenant = scope.keys.tenant
        if self.shed and self._shed_runs.get((tenant, scope.run_id)):
            return self._shed(scope)
        try:
            sources = [encode(value) for value in values]  # also a copy, which later changes cannot reach
        except (TypeError, ValueError, RecursionError):
            return self._shed(scope)
        size = ITEM_BYTES + sum(map(len, sources))
        if self.queued_bytes + size > QUEUE_BYTES or self._tenant_bytes[tenant] + size > TENANT_BYTES:
            return self._shed(scope)
        self._count(tenant, size)
        self._items.append(_Item(scope, sources, size, to_records, recurs))
        return self._waiting.set()

    def _count(self, tenant: str, size: int) -> None:
        self.queued_bytes += size
        self._tenant_bytes[tenant] += size

    def _shed(self, scope: Scope) -> None:
        """Give up the rest of the run too: what was lost may hold the cue for a value that comes later."""
        self.shed[scope.keys.tenant] += 1
        self._shed_runs.put((scope.keys.tenant, scope.run_id), True)

    async def _store(self, batch: list[_Item]) -> None:
        scopes = {_place(item.scope): item.scope for item in batch if vault.has_past(item.scope)}
        past = await self._db.read(
            lambda tx: {key: vault.read_rows(tx, each) for key, each in scopes.items()}
        )
        pause_at = time.monotonic() + SHORTEST_SLICE
        queued = defaultdict[object, set[str]](set)
        for item in batch:
            scope, place = item.scope, _place(item.scope)
            run = scope.keys.tenant, scope.run_id
            if (self.shed and self._failed_runs.get(run)) or not await self._mask(
                item, past.get(place, ()), queued[place, scope.user_id]
            ):
                self._failed_runs.put(run, True)
                self._shed(scope)
            if time.monotonic() > pause_at:
                pause_at = await _give_way()
        for record in await self._db.write(lambda tx: _write(tx, batch)):
            if isinstance(record, Message):
                self._stored.put((record.tenant, record.user_id, record.digest), True)

    async def _mask(self, item: _Item, past: Sequence[Row], queued: set[str]) -> bool:
        scope, memory = item.scope, self._memories.of(item.scope)

        def mask() -> list[Kept]:
            vault.recall(scope, memory, past)
            kept = self._masker.for_storage(scope, memory.known, item.sources, item.recurs)
            item.vault_rows = vault.rows_to_remember(scope, memory, queued)
            return kept

        try:
            item.records = item.to_records(await self._masker.run(item.size + 100 * len(past), mask))
        except Exception as error:  # its message may quote the text
            cause = error if isinstance(error, BrokenSeal) else type(error).__name__
            log.error("Content was dropped because masking failed: %s", cause)
            return False
        self._memories.keep(scope, memory)
        return True


async def _give_way() -> float:
    """Returns when to pause next. A turn as long as the calls took keeps up, and delays them little."""
    paused = time.monotonic()
    await asyncio.sleep(0)
    resumed = time.monotonic()
    return resumed + min(max(resumed - paused, SHORTEST_SLICE), LONGEST_SLICE)


def _place(scope: Scope) -> tuple[str, str, str | None]:
    return scope.keys.tenant, scope.run_id, scope.thread


def _write(tx: Tx, batch: list[_Item]) -> list[Record]:
    users = {(item.scope.keys.tenant, item.scope.user_id) for item in batch if item.scope.user_id}
    find = "SELECT 1 FROM end_users WHERE tenant = ? AND user_id = ?"
    erased = {user for user in users if not tx.one(find, *user)}
    items = [item for item in batch if (item.scope.keys.tenant, item.scope.user_id) not in erased]
    distinct = {
        (record.tenant, record.user_id, record.once() or id(record)): record
        for item in items
        for record in item.records
    }
    records = list(distinct.values())
    append(tx, records)
    vault.write_rows(tx, [row for item in items for row in item.vault_rows])
    return records
