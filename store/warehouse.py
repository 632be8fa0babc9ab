"""The DuckDB file, where people and evals read. It is a copy of the `records` table, less the sealed text.

The file admits one writer or many readers, so it is opened only for the moment of each load or query.
It stores how far it has loaded in the same transaction as the rows, so each is copied exactly once.
A load that finds readers in its way goes into a copy, which then takes the file's name.
"""

import asyncio
import contextlib
import fcntl
import functools
import logging
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from sluiceway.store import warehouse_tables as tables
from sluiceway.store.database import Database, Row, T, Tx, within_bytes
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.kinds import KINDS, duckdb_table
from sluiceway.store.sealing import Keyring
from sluiceway.store.unsealing import NEEDS_TEXT, WITHOUT_TEXT, Unsealer

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

log = logging.getLogger(__name__)

PAGE_ROWS = 8000
PAGE_BYTES = 8 << 20
LOCK_SECONDS = 5.0
READERS_SECONDS = 0.3
"""Most queries end within this, which saves copying the file."""
ROW_GROUP_ROWS = 16_384
"""A load merges the small row groups at the end of each table, which it does in memory."""

_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    # Left alone, DuckDB writes its own newest format, which a user's older shell cannot open.
    "storage_compatibility_version": "v1.4.0",
}
# The writing engine outlives a load, and would keep its idle threads and the memory of its largest one.
_WRITING: dict[str, Any] = _SETTINGS | {
    "threads": 1,
    "async_threads": 0,
    "allocator_bulk_deallocation_flush_threshold": "1MB",
}
_UNREADABLE = (
    "not a valid DuckDB",
    "Corrupt database",
    "Could not read enough bytes",
    "replaying WAL",
    "database file with version number",
    "storage version",
)
# DuckDB will not open a file in two modes within one process. With one thread, waiting queries also keep
# none from SQLite's syncs, and the allocator holds the memory of a load once rather than once per thread.
_duckdb_thread = ThreadPoolExecutor(1, "sluiceway-duckdb")


class WarehouseBusy(SluicewayError):
    """Another program holds the DuckDB file."""


class WarehouseDamaged(SluicewayError):
    """The file was cut short or overwritten, or a newer DuckDB wrote it."""


class _Query:
    """Stops when it is cancelled. Left to run, it would hold up Ctrl-C, a shutdown and every later load."""

    def __init__(self) -> None:
        self._duck: DuckDBPyConnection | None = None
        self._closing = threading.Lock()

    @contextlib.contextmanager
    def using(self, duck: "DuckDBPyConnection") -> Iterator[None]:
        self._duck = duck
        try:
            yield
        finally:
            with self._closing:
                self._duck = None

    async def run(self, read: Callable[[], T]) -> T:
        future = _duckdb_thread.submit(read)
        try:
            return await asyncio.wrap_future(future)
        finally:
            future.cancel()
            while not future.done():  # DuckDB forgets an interrupt that comes between two statements
                with self._closing:
                    if self._duck:
                        self._duck.interrupt()
                await asyncio.sleep(0.01)


class Warehouse:
    def __init__(self, db: Database, path: Path, keyring: Keyring) -> None:
        self.path = path
        self.is_crowded = False
        """The process has many calls open, and so little memory to spare."""
        self._spill = Path(f"{path}.tmp")  # DuckDB would make it for anybody to read
        self._db = db
        self._keyring = keyring
        self._installation = keyring.installation
        self._loading = asyncio.Lock()
        self._loaded: int | None = None
        self._engine: DuckDBPyConnection | None = None

    async def query(
        self, work: Callable[["DuckDBPyConnection"], T], *, text: bool = False, folder: Path | None = None
    ) -> T:
        """Load what is pending, or warn that it cannot be loaded, and then read in a worker thread.

        Only with `text` can the work read messages and snapshots. It can reach no file outside `folder`.
        """
        behind = None
        try:
            await self.load(LOCK_SECONDS)
        except WarehouseBusy:
            raise
        except SluicewayError as error:
            if self._loaded is None and not await self._position(LOCK_SECONDS):
                raise  # there is no older copy to read either
            behind = error
        unsealer = Unsealer(self._db, self._keyring) if text else None
        try:
            result = await self._read(work, LOCK_SECONDS, folder, unsealer)
        except Exception:
            if unsealer and unsealer.failure:
                raise unsealer.failure from None
            raise
        if behind:
            log.warning("The latest records may be missing. %s", behind)
        return result

    async def as_loaded(self, work: Callable[["DuckDBPyConnection"], T]) -> T:
        """Read without loading first, and without waiting for a program that has the file."""
        return await self._read(work, 0)

    async def rows(self, sql: str, *parameters: object) -> list[dict[str, Any]]:
        """A query that turns out to need text is begun again with it."""

        def work(duck: "DuckDBPyConnection") -> list[dict[str, Any]]:
            return as_dicts(duck.execute(sql, parameters))

        try:
            return await self.query(work)
        except Exception as error:
            if NEEDS_TEXT not in str(error):
                raise
        return await self.query(work, text=True)

    async def load(self, patience: float = LOCK_SECONDS) -> None:
        """Copy every committed record that the file lacks."""
        async with self._loading:
            try:
                await self._load(patience)
            except WarehouseDamaged:
                log.warning("%s is damaged, and is being rebuilt.", self.path)
                self.path.unlink(missing_ok=True)
                await self._load(patience)

    async def backlog(self) -> tuple[int, float]:
        """How many records this process has yet to load, and the age in seconds of the oldest."""
        count = "(SELECT max(seq) FROM records) - seq + 1"
        sql = f"SELECT at, {count} FROM records WHERE seq > ? ORDER BY seq LIMIT 1"
        row = await self._db.read(lambda tx: tx.one(sql, self._loaded or 0))
        return (row[1], time.time() - row[0]) if row else (0, 0.0)

    async def _load(self, patience: float) -> None:
        newest = await self._db.newest_record()
        if not self.path.exists():
            self._loaded = None
        if newest == self._loaded:
            return
        loaded = await self._position(patience) if self._loaded is None else self._loaded
        if loaded is not None and loaded > await self._db.newest_record():  # the database is an older backup
            loaded = None
        while loaded != newest and (loaded or 0) <= newest:
            page, reaches = await self._db.scan(functools.partial(_page, after=loaded or 0, newest=newest))
            loaded = await _in_turn(self._copy, page, loaded, reaches, patience)
        self._loaded = loaded

    async def _position(self, patience: float) -> int | None:
        """Where the file stands, unless its last record is not the database's.

        A restored backup gives new records the numbers of those that it lost.
        """
        if not self.path.exists():
            return None
        position = await self._read(lambda duck: tables.position(duck, self._installation), patience)
        sql = "SELECT kind, seq, at FROM records WHERE seq <= ? ORDER BY seq DESC LIMIT 1"
        last = await self._db.read(lambda tx: tx.one(sql, position)) if position else None
        if last is None or all(kind.table != last[0] for kind in KINDS):
            return position
        table, seq, at = duckdb_table(last[0]), last[1], int(last[2] * 1e6)
        same = f"FROM {table} WHERE seq = {seq:d} AND epoch_us(recorded_at) = {at}"
        found = await self._read(lambda duck: duck.execute(f"SELECT 1 {same}").fetchall(), patience)
        return position if found else None

    async def _read(
        self,
        work: Callable[["DuckDBPyConnection"], T],
        patience: float,
        folder: Path | None = None,
        unsealer: Unsealer | None = None,
    ) -> T:
        query = _Query()

        def read() -> T:
            with self._open(self.path, read_only=True, patience=patience) as duck, query.using(duck):
                if unsealer:
                    unsealer.install(duck)
                else:
                    duck.execute(WITHOUT_TEXT)
                if folder:
                    duck.execute("SET allowed_directories = ?", [[str(folder)]])
                duck.execute("SET enable_external_access = false; SET lock_configuration = true")
                return work(duck)

        return await query.run(read)

    def _copy(self, page: list[Row], after: int | None, reaches: int, patience: float) -> int | None:
        """Add a page that follows `after`, or start afresh with it. Returns where the file now stands."""
        with self._loading_alone(patience), self._open_to_write(after is None, patience) as (duck, path):
            duck.begin()
            if after is None:
                tables.create(duck, self._installation)
            elif (position := tables.position(duck, self._installation)) != after:
                return position  # another process got there first
            tables.make_private_log(path)
            tables.add(duck, page, reaches, self.path.with_suffix(".page"), self.is_crowded)
            duck.commit()
        return reaches

    @contextlib.contextmanager
    def _loading_alone(self, patience: float) -> Iterator[None]:
        """DuckDB's own lock does not cover a copy."""
        deadline = time.monotonic() + patience
        try:
            with self.path.with_suffix(".loading").open("w") as lock:
                while not _takes(lock):
                    if time.monotonic() > deadline:
                        raise WarehouseBusy(f"Another process is loading {self.path}. Try again.")
                    time.sleep(0.01)
                yield
        except OSError as error:
            raise self._failure(error) from error

    @contextlib.contextmanager
    def _open_to_write(self, afresh: bool, patience: float) -> Iterator[tuple["DuckDBPyConnection", Path]]:
        if not afresh:
            with (
                contextlib.suppress(WarehouseBusy),
                self._open(self.path, read_only=False, patience=READERS_SECONDS) as duck,
            ):
                yield duck, self.path
                return
        fresh = self.path.with_suffix(".fresh")
        _unlink_with_log(fresh)
        if not afresh:
            # Readers keep the file that they have. A program that is writing it has to finish.
            with self._open(self.path, read_only=True, patience=patience):
                for suffix in ("", ".wal"):
                    with contextlib.suppress(FileNotFoundError):
                        shutil.copy(f"{self.path}{suffix}", f"{fresh}{suffix}")
        with self._open(fresh, read_only=False, patience=0) as duck:
            fresh.chmod(0o600)
            yield duck, fresh
            duck.execute("CHECKPOINT")
        if afresh:  # a query that was killed may have left rows of the old file there
            shutil.rmtree(self._spill, ignore_errors=True)
            self._spill.mkdir(0o700, exist_ok=True)
        Path(f"{self.path}.wal").unlink(missing_ok=True)
        fresh.replace(self.path)

    @contextlib.contextmanager
    def _open(self, path: Path, *, read_only: bool, patience: float) -> Iterator["DuckDBPyConnection"]:
        import duckdb

        deadline, stack = time.monotonic() + patience, contextlib.ExitStack()
        while True:
            try:
                duck = stack.enter_context(
                    duckdb.connect(path, read_only=True, config=_SETTINGS)
                    if read_only
                    else self._attach(path)
                )
                break
            except duckdb.Error as error:
                if "Could not set lock" not in str(error):
                    raise self._failure(error) from error
                if time.monotonic() > deadline:
                    raise WarehouseBusy(f"Another program has {self.path} open. Close it.") from error
                time.sleep(0.03)
        with stack:
            duck.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            try:
                yield duck
            except duckdb.IOException as error:
                raise self._failure(error) from error
            except (duckdb.TransactionException, duckdb.FatalException, OSError) as error:
                if read_only:
                    raise
                raise self._failure(error) from error

    @contextlib.contextmanager
    def _attach(self, path: Path) -> Iterator["DuckDBPyConnection"]:
        """For writing. Starting DuckDB costs as much as a small load, so it is kept until one fails."""
        import duckdb

        settings: dict[str, Any] = _WRITING | {"temp_directory": str(self._spill)}
        engine, self._engine = self._engine or duckdb.connect(config=settings), None
        try:
            with engine.cursor() as duck:
                size = f"ROW_GROUP_SIZE {ROW_GROUP_ROWS}"
                duck.execute(f"ATTACH {tables.literal(path)} AS file ({size}); USE file")
                yield duck
        except BaseException:
            engine.close()
            raise
        try:
            engine.execute("DETACH file")
            self._engine = engine
        except duckdb.Error:  # its checkpoint failed, and the rows wait in the file's log
            engine.close()

    def _failure(self, error: Exception) -> SluicewayError:
        cause = str(error).splitlines()[0]
        if any(sign in cause for sign in _UNREADABLE):
            return WarehouseDamaged(f"{cause} (Delete {self.path} to have it rebuilt.)")
        return SluicewayError(f"{self.path}: {cause}")


def remove_files(path: Path) -> None:
    """The DuckDB file, and all that a load or a query can leave beside it."""
    for each in (path, path.with_suffix(".fresh"), path.with_suffix(".page")):
        _unlink_with_log(each)
    shutil.rmtree(f"{path}.tmp", ignore_errors=True)


def _takes(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _unlink_with_log(path: Path) -> None:
    path.unlink(missing_ok=True)
    Path(f"{path}.wal").unlink(missing_ok=True)


def _page(tx: Tx, after: int, newest: int) -> tuple[list[Row], int]:
    """The next records, as many as are held in memory at once, and the number that they reach."""
    between = "FROM records WHERE seq > ? AND seq <= ? ORDER BY seq"
    sizes = tx.all(f"SELECT seq, length(body) {between} LIMIT ?", after, newest, PAGE_ROWS + 1)
    fitting = min(len(within_bytes(sizes, PAGE_BYTES)), PAGE_ROWS)
    reaches = sizes[fitting - 1][0] if fitting < len(sizes) else newest
    return tx.all(f"SELECT seq, kind, at, body {between}", after, reaches), reaches


async def _in_turn(work: Callable[..., T], *arguments: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(_duckdb_thread, work, *arguments)


def as_dicts(result: "DuckDBPyConnection") -> list[dict[str, Any]]:
    names: list[str] = []
    for name, *_ in result.description or ():
        names.append(f"{name}_{len(names)}" if name in names else name)
    return [dict(zip(names, row, strict=True)) for row in result.fetchall()]


def where(conditions: Mapping[str, object]) -> tuple[str, list[object]]:
    """A WHERE clause and its parameters, from conditions such as `tenant = ?`. None leaves one out."""
    given = {sql: value for sql, value in conditions.items() if value is not None}
    return " AND ".join(given) or "true", list(given.values())
