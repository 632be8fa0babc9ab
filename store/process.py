"""Which processes are alive, so that recovery takes over only what a dead one owned.

A process that shares this folder holds a file lock, which the kernel frees the moment that it dies.
One on another machine is judged by its heartbeat.
"""

import fcntl
import secrets
import time
from collections.abc import Iterable
from pathlib import Path

from sluiceway.store.database import Database, Tx

SILENCE_SECONDS = 30
OUTAGE_SECONDS = 5
GRACE_SECONDS = 10

_BEAT = "INSERT INTO processes VALUES (?, ?) ON CONFLICT (id) DO UPDATE SET seen_at = excluded.seen_at"
_AFTER_AN_OUTAGE = (
    "UPDATE processes SET seen_at = ? WHERE seen_at < ?"
    " AND NOT EXISTS (SELECT 1 FROM processes WHERE seen_at > ?)"
)


class Process:
    def __init__(self, db: Database, folder: Path) -> None:
        self.id = secrets.token_hex(8)
        self._db = db
        self._locks = folder / "processes"
        self._locks.mkdir(exist_ok=True)
        self._lock = (self._locks / self.id).open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)

    async def beat(self) -> None:
        """Say that this process is alive. Whoever owns calls or runs does so every few seconds."""

        def beat(tx: Tx) -> None:
            # If all were silent, the database may have been away. The others get a moment to come back.
            now = time.time()
            graced = now - SILENCE_SECONDS + GRACE_SECONDS
            tx.run(_AFTER_AN_OUTAGE, graced, graced, now - OUTAGE_SECONDS)
            tx.run(_BEAT, self.id, now)

        await self._db.write(beat)

    async def heartbeats(self) -> dict[str, float]:
        return dict(await self._db.read(lambda tx: tx.all("SELECT id, seen_at FROM processes")))

    async def dead_among(self, owners: Iterable[str]) -> set[str]:
        suspects = set(owners) - {self.id}
        return await self._db.read(lambda tx: self.find_dead(tx, suspects)) if suspects else set()

    def find_dead(self, tx: Tx, owners: Iterable[str]) -> set[str]:
        sql = "SELECT id FROM processes WHERE seen_at > ?"
        beating = {row[0] for row in tx.all(sql, time.time() - SILENCE_SECONDS)}
        return {owner for owner in owners if owner != self.id and not self._is_alive(owner, owner in beating)}

    async def forget_dead(self) -> None:
        """Clear away the traces of processes that died long enough ago for their silence to show it."""
        cutoff = time.time() - SILENCE_SECONDS
        old = [path.name for path in self._locks.iterdir() if path.stat().st_mtime < cutoff]
        for owner in await self.dead_among(old):
            await self._forget(owner)
        await self._db.write(lambda tx: tx.run("DELETE FROM processes WHERE seen_at < ?", cutoff))

    def neighbours(self) -> list[str]:
        """The other live processes that use this folder."""
        others = (path.name for path in self._locks.iterdir() if path.name != self.id)
        return [owner for owner in others if self._is_alive(owner, beating=False)]

    async def close(self) -> None:
        try:
            await self._forget(self.id)
        finally:
            self._lock.close()

    async def _forget(self, owner: str) -> None:
        await self._db.write(lambda tx: tx.run("DELETE FROM processes WHERE id = ?", owner))
        (self._locks / owner).unlink(missing_ok=True)

    def _is_alive(self, owner: str, beating: bool) -> bool:
        try:
            with (self._locks / owner).open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except FileNotFoundError:
            return beating
        except BlockingIOError:
            return True
        return False
