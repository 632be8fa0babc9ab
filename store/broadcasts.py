"""Hints that processes on one database pass to each other, such as that an upstream has failed.

Each keeps its own copy of what they add up to, so no call waits for a write. A lost one does little harm.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import msgspec

from sluiceway.store.database import Tx
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.sealing import GATEWAY, BrokenSeal
from sluiceway.store.store import Store

TABLE = "broadcasts"
KEPT_SECONDS = 300
"""A process that starts hears of this much of the past."""
PAUSE_SECONDS = 0.02
"""Between writes, so that a busy process sends many hints in each."""

_NEWS = f"SELECT seq, process, at, sealed FROM {TABLE} WHERE seq > ? ORDER BY seq"


class Broadcasts:
    def __init__(self, store: Store) -> None:
        self.listeners: dict[str, Callable[..., None]] = {}
        """By topic. Each is given a hint's age in seconds, and then its fields."""
        self._store = store
        self._unsent: list[tuple[object, ...]] = []
        self._sending: asyncio.Task[None] | None = None
        self._heard = 0

    def send(self, topic: str, *fields: object) -> None:
        self._unsent.append((topic, *fields))
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._write_unsent())

    async def receive(self) -> None:
        store = self._store
        with contextlib.suppress(StoreUnavailable):
            if not (rows := await store.db.read(lambda tx: tx.all(_NEWS, self._heard))):
                return
            keys = await store.keyring.of(GATEWAY)
            for seq, process, at, sealed in rows:
                if seq > self._heard and process != store.process.id:
                    with contextlib.suppress(BrokenSeal):
                        self._announce(time.time() - at, msgspec.json.decode(keys.unseal(sealed, TABLE)))
                self._heard = max(self._heard, seq)

    async def receive_if_cheap(self) -> None:
        """Before a decision. PostgreSQL is a round trip away, so there a background job has to do."""
        if self._store.db.has_one_writer:
            await self.receive()

    async def drop_old(self) -> None:
        await self._store.db.write(_drop_old)

    async def close(self) -> None:
        if self._sending:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._sending, 1)

    def _announce(self, age: float, hints: list[list[Any]]) -> None:
        for topic, *fields in hints:
            if age < KEPT_SECONDS and (listener := self.listeners.get(topic)):
                listener(max(age, 0), *fields)

    async def _write_unsent(self) -> None:
        while self._unsent:
            hints, self._unsent = self._unsent, []
            with contextlib.suppress(StoreUnavailable):
                await self._write(hints)
            await asyncio.sleep(PAUSE_SECONDS)

    async def _write(self, hints: object) -> None:
        store = self._store
        sealed = (await store.keyring.of(GATEWAY)).seal(msgspec.json.encode(hints), TABLE)

        def write(tx: Tx) -> None:
            tx.lock(TABLE)  # so that rows commit in the order of their numbers
            sql = f"INSERT INTO {TABLE} (process, at, sealed) VALUES (?, ?, ?)"
            tx.run(sql, store.process.id, time.time(), sealed)

        await store.db.write(write)


def _drop_old(tx: Tx) -> None:
    tx.run(f"DELETE FROM {TABLE} WHERE at < ?", time.time() - KEPT_SECONDS)
