"""SQLite, with short transactions committed in groups on the event loop.

A commit in WAL mode only writes to the page cache, which costs less than handing it to a thread.
Whatever waits for the disk or for another process (syncs, scans, a busy lock) waits off the loop.

The syncs are checkpoints from a second connection, which can lose commits before SQLite 3.51.3. So this uses
apsw, which carries its own SQLite. Nothing in the same process may open the file with `sqlite3`: two copies
of SQLite do not see each other's locks.
"""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import apsw

from sluiceway.store.database import Row, T, Tx, announce
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.ticks import until_tick

log = logging.getLogger(__name__)

COLUMN_TYPES = {"bytes": "BLOB", "serial": "INTEGER PRIMARY KEY AUTOINCREMENT", "sum": "INTEGER"}
SYNC_SECONDS = 0.5
BUSY_SECONDS = 15
PAUSE_MS = 20
"""How long a checkpoint may keep writers waiting for a reader to finish."""
CHECKPOINT_PAGES = 1000
"""SQLite's own default. Until then only the log is synced, so a busy page is copied once."""
LONG_WAL_PAGES = 8000
STARVED_WAL_PAGES = 32_000
STARVED_PAUSE_MS = 250
"""Readers that overlap never let the log restart, so writers wait this long for them each time it doubles."""
KEPT_WAL_BYTES = 64 * 2**20
CACHED_STATEMENTS = 400
"""Each length of an `IN` list is a statement of its own."""

_BAD_VALUES = (apsw.ConstraintError, apsw.MismatchError, apsw.TooBigError)

Job = tuple[Callable[[Tx], Any], "asyncio.Future[Any]"]


class SqliteTx:
    def __init__(self, connection: apsw.Connection) -> None:
        self._connection = connection
        self.appended: list[Any] = []

    def run(self, sql: str, *parameters: Any) -> int:
        self._connection.execute(sql, parameters).fetchall()
        return self._connection.changes()

    def many(self, sql: str, rows: Iterable[Sequence[Any]], *, distinct: bool = False) -> None:
        self._connection.executemany(sql, rows)

    def delete(self, table: str, columns: Sequence[str], keys: Sequence[Row]) -> set[Row]:
        sql = f"DELETE FROM {table} WHERE {' = ? AND '.join(columns)} = ?"
        return {key for key in keys if self.run(sql, *key)}

    def script(self, sql: str) -> None:
        self._connection.execute(sql).fetchall()

    def one(self, sql: str, *parameters: Any) -> Row | None:
        rows = self._connection.execute(sql, parameters).fetchall()
        return rows[0] if rows else None

    def all(self, sql: str, *parameters: Any) -> list[Row]:
        return self._connection.execute(sql, parameters).fetchall()

    def lock(self, *names: str) -> None:
        """A write already holds the whole database."""


class Sqlite:
    def __init__(self, path: Path) -> None:
        self.column_types = COLUMN_TYPES
        self.has_one_writer = True
        self.observers: list[Callable[[Any], None]] = []
        self._path = path
        self._loop = asyncio.get_running_loop()
        self._queue: list[Job] = []
        self._busy_since: float | None = None
        self._unsynced = False
        self._sync_problem: str | None = None
        self._starved_at = STARVED_WAL_PAGES
        self._is_moved = False
        path.touch(mode=0o600)
        with self._available():
            self._writer = self._connect()
            self._enter_wal_mode()
            for pragma in (
                "synchronous=NORMAL",
                "wal_autocheckpoint=0",
                f"journal_size_limit={KEPT_WAL_BYTES}",
                "temp_store=MEMORY",
                "foreign_keys=ON",
                "secure_delete=ON",
                "busy_timeout=0",
            ):
                self._writer.execute(f"PRAGMA {pragma}").fetchall()
            self._syncer = self._connect()
            self._syncer.pragma("schema_version")  # a read, which makes the log of a new file
        self._files = [path.resolve(), Path(f"{path.resolve()}-wal")]
        self._inodes = self._find_files()
        self._tx = SqliteTx(self._writer)
        self._closing = asyncio.Event()
        self._syncing = asyncio.create_task(self._keep_synced())

    async def write(self, work: Callable[[Tx], T], *, waits: bool = True) -> T:
        future: asyncio.Future[T] = self._loop.create_future()
        self._queue.append((work, future))
        if len(self._queue) == 1 and waits:
            self._loop.call_soon(self._commit_queue)
        elif len(self._queue) == 1:  # a batch has gathered its changes already
            self._commit_queue()
        return await future

    async def sync(self) -> None:
        try:
            await asyncio.to_thread(self._sync_log)
        except OSError as error:
            raise self._unavailable(error) from error

    async def read(self, work: Callable[[Tx], T]) -> T:
        try:
            return _in_snapshot(self._writer, work)
        except apsw.Error as error:
            raise self._unavailable(error) from error

    async def scan(self, work: Callable[[Tx], T]) -> T:
        def run() -> T:
            with self._available(), contextlib.closing(self._connect()) as connection:
                connection.pragma("query_only", True)
                return _in_snapshot(connection, work)

        return await asyncio.to_thread(run)

    async def newest_record(self) -> int:
        # There is one writer, so records commit in the order of their numbers.
        return int(await self.read(lambda tx: tx.all("SELECT max(seq) FROM records")[0][0] or 0))

    async def scrub(self, rewriting: str | None = None) -> None:
        def scrub() -> None:
            with self._available(), contextlib.closing(self._connect()) as connection:
                if rewriting:  # secure_delete misses the copies that moving a row between pages can leave
                    connection.execute("VACUUM")
                deadline = time.monotonic() + BUSY_SECONDS
                # Writers wait for the second checkpoint, so the first does the copying.
                while _checkpoint(connection, "PASSIVE")[0] or _checkpoint(connection, "TRUNCATE")[0]:
                    if time.monotonic() > deadline:
                        raise StoreUnavailable(f"{self._path} is in use, so its log was not cleared.")
                    time.sleep(0.05)

        await asyncio.to_thread(scrub)

    async def close(self) -> None:
        while self._queue:
            await asyncio.sleep(0.001)
        self._closing.set()
        await self._syncing
        self._syncer.close()
        self._writer.close()

    def _connect(self) -> apsw.Connection:
        connection = apsw.Connection(str(self._path), statementcachesize=CACHED_STATEMENTS)
        connection.set_busy_timeout(int(BUSY_SECONDS * 1000))
        return connection

    def _enter_wal_mode(self) -> None:
        # When two processes open a new file at once, SQLite fails one of them without waiting.
        for _ in range(100):
            with contextlib.suppress(apsw.BusyError):
                self._writer.pragma("journal_mode", "WAL")
                return
            time.sleep(0.02)
        self._writer.pragma("journal_mode", "WAL")

    @contextlib.contextmanager
    def _available(self) -> Iterator[None]:
        try:
            yield
        except apsw.Error as error:
            raise self._unavailable(error) from error

    def _unavailable(self, error: Exception) -> StoreUnavailable:
        return StoreUnavailable(f"{self._path}: {error}")

    def _commit_queue(self) -> None:
        jobs, self._queue = self._queue, []
        outcomes: list[tuple[Any, Exception | None]]
        try:
            if not self._begin():
                self._queue = jobs
                self._loop.call_later(0.002, self._commit_queue)
                return
            try:
                if len(jobs) == 1:  # a savepoint would copy each page that it changes
                    outcomes = [(jobs[0][0](self._tx), None)]
                else:
                    outcomes = [self._attempt(work) for work, _ in jobs]
                self._writer.execute("COMMIT")
            except BaseException:
                if self._writer.in_transaction:
                    self._writer.execute("ROLLBACK")
                raise
        except Exception as error:
            outcomes = [(None, self._failure(error))] * len(jobs)
        else:
            announce(self, self._tx.appended)
        self._tx.appended = []
        self._unsynced = True
        for (_, future), (result, failure) in zip(jobs, outcomes, strict=True):
            if future.cancelled():
                continue
            if failure is None:
                future.set_result(result)
            else:
                future.set_exception(failure)

    def _begin(self) -> bool:
        """Take the write lock, or return False while it is worth waiting for another process."""
        if self._is_moved:  # SQLite would go on committing to a file that nobody can open again
            raise StoreUnavailable(
                f"{self._path} or its log was deleted, moved or replaced while in use. Restart the gateway."
            )
        try:
            self._writer.execute("BEGIN IMMEDIATE")
        except apsw.BusyError:
            now = time.monotonic()
            self._busy_since = self._busy_since or now
            if now - self._busy_since < BUSY_SECONDS:
                return False
            self._busy_since = None
            raise
        self._busy_since = None
        return True

    def _attempt(self, work: Callable[[Tx], Any]) -> tuple[Any, Exception | None]:
        """Run one job of a group, so that its failure undoes nobody else's work."""
        self._writer.execute("SAVEPOINT job")
        appended_before = len(self._tx.appended)
        outcome: tuple[Any, Exception | None]
        try:
            outcome = work(self._tx), None
        except Exception as error:
            if not self._writer.in_transaction:  # a full disk rolls the whole group back
                raise
            self._writer.execute("ROLLBACK TO job")
            del self._tx.appended[appended_before:]
            outcome = None, self._failure(error)
        self._writer.execute("RELEASE job")
        return outcome

    def _failure(self, error: Exception) -> Exception:
        is_ours = isinstance(error, apsw.Error) and not isinstance(error, _BAD_VALUES)
        return self._unavailable(error) if is_ours else error

    async def _keep_synced(self) -> None:
        while not self._closing.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(until_tick(SYNC_SECONDS)):
                    await self._closing.wait()
            if self._unsynced:
                self._unsynced = False
                await asyncio.to_thread(self._sync)

    def _sync(self) -> None:
        try:
            self._is_moved = self._find_files() != self._inodes
            _, pages, copied = _checkpoint(self._syncer, "NOOP")
            if pages >= 0 and pages - copied < CHECKPOINT_PAGES:
                self._sync_log()
            else:
                self._shorten_log()
        except (apsw.Error, OSError) as error:
            if self._sync_problem != str(error):
                log.error("Cannot sync %s: %s", self._path, error)
            self._sync_problem, self._unsynced = str(error), True
        else:
            self._sync_problem = None

    def _shorten_log(self) -> None:
        is_busy, pages, copied = _checkpoint(self._syncer, "PASSIVE")
        if is_busy or copied < pages:  # a checkpoint that a reader holds back syncs nothing
            self._sync_log()
        elif pages > LONG_WAL_PAGES:  # under steady writes the log restarts only if writers pause for it
            _checkpoint(self._syncer, "RESTART")
        if pages > self._starved_at:
            self._starved_at = 2 * pages
            _checkpoint(self._syncer, "RESTART", STARVED_PAUSE_MS)
        elif not is_busy and pages < STARVED_WAL_PAGES:
            self._starved_at = STARVED_WAL_PAGES

    def _find_files(self) -> list[int]:
        return [each.stat().st_ino for each in self._files if each.exists()]

    def _sync_log(self) -> None:
        # Closing a file drops this process's locks on it, but SQLite holds none on the log.
        with self._files[1].open("rb") as wal:
            os.fsync(wal.fileno())


class ReadOnlySqlite(Sqlite):
    """For `read` alone. It leaves the folder as it was."""

    def __init__(self, path: Path) -> None:
        self._path = path = path.resolve()
        # With no log, nobody has the file open, and an ordinary reader would leave a log behind.
        mode = "mode=ro" if Path(f"{path}-wal").exists() else "immutable=1"
        with self._available():
            flags = apsw.SQLITE_OPEN_READONLY | apsw.SQLITE_OPEN_URI
            self._writer = apsw.Connection(f"{path.as_uri()}?{mode}", flags)
            self._writer.set_busy_timeout(int(BUSY_SECONDS * 1000))

    async def close(self) -> None:
        self._writer.close()


def _in_snapshot(connection: apsw.Connection, work: Callable[[Tx], T]) -> T:
    connection.execute("BEGIN")
    try:
        return work(SqliteTx(connection))
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


def _checkpoint(connection: apsw.Connection, mode: str, pause_ms: int = PAUSE_MS) -> Row:
    """Whether it was held back, the pages in the log, and how many of them are in the database."""
    connection.set_busy_timeout(pause_ms)
    return connection.execute(f"PRAGMA wal_checkpoint({mode})").fetchall()[0]
