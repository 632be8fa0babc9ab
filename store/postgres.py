"""PostgreSQL, with each transaction on a pooled connection in a worker thread."""

import asyncio
import contextlib
import functools
import itertools
import logging
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import psycopg
from psycopg_pool import ConnectionPool, PoolTimeout

from sluiceway.store.database import Locked, Row, T, Tx, announce, marks
from sluiceway.store.errors import Refusal, StoreUnavailable

WRITERS, BATCHES, READERS, SCANNERS = 4, 2, 3, 3
"""Each kind of transaction has its own connections, so that reports starve neither writes nor look-ups."""
CONNECTIONS = WRITERS + BATCHES + READERS + SCANNERS
CONNECT_SECONDS = 5
STALL_SECONDS = 4.5
LOCK_WAIT_SECONDS = 0.25
ROWS_AT_ONCE = 64

# The server ends the transaction of a replica that froze in it, or its locks would stop all the others.
_UNLESS_STALLED = f"SET LOCAL idle_in_transaction_session_timeout = '{STALL_SECONDS}s';"
# A frozen replica's queued writes would each get the lock in turn, and each stall the others again.
# So a write soon leaves the queue and is tried again, which a frozen replica never does.
BEGIN_WRITE = f"BEGIN; {_UNLESS_STALLED} SET LOCAL lock_timeout = '{LOCK_WAIT_SECONDS}s';"
# A batch holds several tenants' rows, so it may neither wait nor stall for long. Its tenants then try alone.
BEGIN_BATCH = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '1s'; SET LOCAL lock_timeout = '0.1s';"
BEGIN_SCAN = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY;"
BEGIN_READ = f"{BEGIN_SCAN} {_UNLESS_STALLED}"

# An insert takes this lock on the table before it draws a number, and keeps it until it has committed.
_APPENDING = (
    "SELECT virtualtransaction FROM pg_locks"
    " WHERE relation = 'records'::regclass AND mode = 'RowExclusiveLock'"
    " AND database = (SELECT oid FROM pg_database WHERE datname = current_database())"
)

_OPTIONS: dict[str, Any] = {
    "autocommit": True,
    "cursor_factory": psycopg.RawCursor,  # which sends a statement as it is, without parsing it
    "client_encoding": "UTF8",
    "connect_timeout": CONNECT_SECONDS,
    "target_session_attrs": "read-write",
    # A server that vanishes without closing its connections is given up within half a minute.
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 25_000,
}
_CONNECTION_LOST = (psycopg.OperationalError, psycopg.errors.AdminShutdown, psycopg.errors.CrashShutdown)
_AWAY = (
    psycopg.OperationalError,
    psycopg.errors.IdleInTransactionSessionTimeout,
    psycopg.errors.ReadOnlySqlTransaction,
)
_VALUES = re.compile(r"(?<=VALUES )\([?, ]+\)")


@functools.lru_cache(maxsize=512)
def _statement(sql: str) -> bytes:
    first, *rest = sql.split("?")
    return "".join([first, *(f"${number}{part}" for number, part in enumerate(rest, 1))]).encode()


class PostgresTx:
    def __init__(self, connection: psycopg.Connection[Row]) -> None:
        self._connection = connection
        self.appended: list[Any] = []

    def run(self, sql: str, *parameters: object) -> int:
        return self._connection.execute(_statement(sql), parameters).rowcount

    def many(self, sql: str, rows: Iterable[Sequence[object]], *, distinct: bool = False) -> None:
        # Not as a pipeline, in the middle of which the server would wait for a frozen replica for ever.
        values, rest = _VALUES.search(sql) if distinct or "DO UPDATE" not in sql else None, iter(rows)
        while some := list(itertools.islice(rest, ROWS_AT_ONCE if values else 1)):
            joined = sql.replace(values[0], ", ".join([values[0]] * len(some)), 1) if values else sql
            self.run(joined, *itertools.chain.from_iterable(some))

    def delete(self, table: str, columns: Sequence[str], keys: Sequence[Row]) -> set[Row]:
        names, rows = ", ".join(columns), ", ".join([f"({marks(columns)})"] * len(keys))
        sql = f"DELETE FROM {table} WHERE ({names}) IN ({rows}) RETURNING {names}"
        return set(self.all(sql, *itertools.chain.from_iterable(keys)))

    def copy(self, table: str, columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
        with self._connection.cursor().copy(
            f"COPY {table} ({', '.join(columns)}) FROM STDIN".encode()
        ) as copy:
            for row in rows:
                copy.write_row(row)

    def script(self, sql: str) -> None:
        self._connection.execute(sql.encode(), prepare=False)

    def one(self, sql: str, *parameters: object) -> Row | None:
        return self._connection.execute(_statement(sql), parameters).fetchone()

    def all(self, sql: str, *parameters: object) -> list[Row]:
        return self._connection.execute(_statement(sql), parameters).fetchall()

    def lock(self, *names: str) -> None:
        # These locks belong to the whole database, where another schema may hold another installation.
        one = "pg_advisory_xact_lock(hashtextextended(concat(current_schema(), ' ', ?::text), 0))"
        self.run(f"SELECT {', '.join([one] * len(names))}", *sorted(names))  # one order, so no deadlock


class Postgres:
    def __init__(self, url: str) -> None:
        self.column_types = {"bytes": "BYTEA", "serial": "BIGSERIAL PRIMARY KEY", "sum": "NUMERIC(38)"}
        self.has_one_writer = False
        self.observers: list[Callable[[Any], None]] = []
        self._loop = asyncio.get_running_loop()
        try:  # the pool would only report a timeout
            with psycopg.connect(url, **_OPTIONS) as first:
                is_pooled = first.execute("SELECT pg_backend_pid()").fetchone() != (first.info.backend_pid,)
        except psycopg.ProgrammingError as error:
            raise StoreUnavailable(_url_mistake(url, error)) from None
        except psycopg.Error as error:
            if re.match(r"\w+://[^?]*[@/][^?]*@", url):  # the error would quote a part of the password
                raise StoreUnavailable("In `database`, write a password's @ as %40 and / as %2F.") from None
            raise _unavailable(error) from error
        self._pool = ConnectionPool(
            url,
            min_size=1,
            max_size=CONNECTIONS,
            timeout=1,
            reconnect_timeout=1,  # then `_connection` asks afresh, so the waits never grow
            # A pooler such as PgBouncer gives each transaction any session, which lacks what was prepared.
            kwargs=_OPTIONS | ({"prepare_threshold": None} if is_pooled else {}),
            open=True,
        )
        self._gave_up_at = 0.0
        logging.getLogger("psycopg.pool").setLevel(logging.ERROR)  # it would log each try of an outage
        sizes = {BEGIN_WRITE: WRITERS, BEGIN_BATCH: BATCHES, BEGIN_READ: READERS, BEGIN_SCAN: SCANNERS, "": 1}
        self._threads = {begin: ThreadPoolExecutor(size, "postgres") for begin, size in sizes.items()}

    async def write(self, work: Callable[[Tx], T], *, waits: bool = True) -> T:
        future = asyncio.create_task(self._write_in_turn(work)) if waits else self._submit(BEGIN_BATCH, work)
        try:
            return await asyncio.shield(future)
        except asyncio.CancelledError:
            # The caller's clean-up must come after this write, not race it.
            while not future.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([future])
            raise

    async def sync(self) -> None:
        """Each commit has waited for the disk."""

    async def read(self, work: Callable[[Tx], T]) -> T:
        return await self._submit(BEGIN_READ, work)

    async def scan(self, work: Callable[[Tx], T]) -> T:
        return await self._submit(BEGIN_SCAN, work)

    async def newest_record(self) -> int:
        """Waits for the inserts that are under way by watching them, so that nobody waits for it in turn."""
        [(newest,)], appending = await self.read(
            lambda tx: (tx.all("SELECT max(seq) FROM records"), set(tx.all(_APPENDING)))
        )
        began = time.monotonic()
        while appending:
            if (waited := time.monotonic() - began) > 2 * STALL_SECONDS:
                raise StoreUnavailable(f"A write to PostgreSQL has been under way for {waited:.0f} seconds.")
            await asyncio.sleep(min(0.002 + waited / 4, 0.1))
            appending &= set(await self.read(lambda tx: tx.all(_APPENDING)))
        return int(newest or 0)

    async def scrub(self, rewriting: str | None = None) -> None:
        if rewriting:  # otherwise autovacuum sees to it
            await self._submit("", lambda tx: tx.run(f"VACUUM FULL {rewriting}"))

    async def close(self) -> None:
        for threads in self._threads.values():
            await asyncio.to_thread(threads.shutdown)
        self._pool.close()

    async def _write_in_turn(self, work: Callable[[Tx], T]) -> T:
        while True:
            try:
                return await self._submit(BEGIN_WRITE, work)
            except Locked:
                # Meanwhile its connection serves the writes that do not need this lock.
                await asyncio.sleep(random.uniform(0, LOCK_WAIT_SECONDS))

    def _submit(self, begin: str, work: Callable[[Tx], T]) -> "asyncio.Future[T]":
        return self._loop.run_in_executor(self._threads[begin], self._transact, begin, work, time.monotonic())

    @contextlib.contextmanager
    def _connection(self, asked_at: float) -> Iterator[psycopg.Connection[Row]]:
        """Whatever was queued while one transaction waited in vain fails with it, not after it in turn."""
        deadline = time.monotonic() + CONNECT_SECONDS
        while self._gave_up_at < asked_at:
            try:
                connection = self._pool.getconn()
            except PoolTimeout:
                if time.monotonic() > deadline:
                    self._gave_up_at = time.monotonic()
                continue
            try:
                with connection:
                    yield connection
                return
            except psycopg.errors.ReadOnlySqlTransaction:
                connection.close()  # its server has become a standby, so the pool must look again
                raise
            finally:
                self._pool.putconn(connection)
        raise StoreUnavailable(f"PostgreSQL has accepted no connection for {CONNECT_SECONDS} seconds.")

    def _transact(self, begin: str, work: Callable[[Tx], T], asked_at: float) -> T:
        # After a server restart every pooled connection is dead, and fails before any work is done.
        for retries_left in range(CONNECTIONS, -1, -1):
            begun = is_committing = False
            try:
                with self._connection(asked_at) as connection:
                    connection.execute(begin.encode(), prepare=False)
                    begun = True
                    tx = PostgresTx(connection)
                    result = work(tx)
                    is_committing = True
                if tx.appended:
                    self._loop.call_soon_threadsafe(announce, self, tx.appended)
                return result
            except psycopg.errors.ProgramLimitExceeded:
                raise Refusal(
                    400, "invalid_request", "A name in this request is too long to store."
                ) from None
            except psycopg.errors.LockNotAvailable:
                if begin in (BEGIN_WRITE, BEGIN_BATCH):
                    raise Locked from None
                raise StoreUnavailable("PostgreSQL gave up waiting for a lock.") from None
            except psycopg.errors.InsufficientPrivilege as error:
                remedy = "Make the user in `database` the owner of the gateway's schema and tables."
                raise StoreUnavailable(f"{_unavailable(error)}. {remedy}") from error
            except _AWAY as error:
                stalled = isinstance(error, psycopg.errors.IdleInTransactionSessionTimeout)
                if begin == BEGIN_BATCH and begun and (stalled or not is_committing):
                    raise Locked from None
                deadlocked = isinstance(error, psycopg.errors.DeadlockDetected)
                stale = not begun and type(error) in _CONNECTION_LOST
                if not (retries_left and (deadlocked or stale)):
                    raise _unavailable(error) from error
        raise AssertionError("the last try returns or raises")


def _url_mistake(url: str, error: psycopg.Error) -> str:
    """In our own words, since libpq's may quote the password."""
    if not url.startswith(("postgresql://", "postgres://")):
        return "`database` is not a PostgreSQL URL (postgresql://user@host/name)."
    if "query parameter" in str(error):
        return "`database` has a parameter that libpq lacks, such as Prisma's `schema` or `pgbouncer`."
    return "`database` cannot be read as a URL. Write a password's % as %25, and a space as %20."


def _unavailable(error: psycopg.Error) -> StoreUnavailable:
    return StoreUnavailable(f"PostgreSQL: {str(error).splitlines()[0]}")
