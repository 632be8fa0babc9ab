"""A lock among replicas that outlasts a transaction, and keeps no connection while it is held."""

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable

from sluiceway.store.database import Tx
from sluiceway.store.sealing import GATEWAY
from sluiceway.store.store import Store

Lock = Callable[[str], contextlib.AbstractAsyncContextManager[None]]

HELD_SECONDS = 10
"""After this long its holder is taken for dead, so it suits only a few reads and writes."""


@contextlib.asynccontextmanager
async def lock(store: Store, name: str) -> AsyncIterator[None]:
    """The name is stored as a keyed digest, since it may be made from content."""
    db, name = store.db, (await store.keyring.of(GATEWAY)).digest("lock", name.encode())
    while not (expires_at := await db.write(functools.partial(_take, name))):
        await asyncio.sleep(0.02)
    try:
        yield
    finally:
        await db.write(
            lambda tx: tx.run("DELETE FROM locks WHERE name = ? AND expires_at = ?", name, expires_at)
        )


def _take(name: str, tx: Tx) -> float | None:
    now = time.time()
    tx.run("DELETE FROM locks WHERE expires_at < ?", now)
    is_taken = tx.run("INSERT INTO locks VALUES (?, ?) ON CONFLICT DO NOTHING", name, now + HELD_SECONDS)
    return now + HELD_SECONDS if is_taken else None
