"""The async interface to the transactional database.

A transaction is a plain function of a `Tx`. It cannot await, so it never holds a lock across I/O,
and raising from it rolls it back. The SQL is what SQLite and PostgreSQL share, with `?` parameters.
"""

import bisect
import logging
from collections.abc import Callable, Iterable, Sequence, Sized
from itertools import accumulate
from typing import Any, Protocol, TypeVar

T = TypeVar("T")
Row = tuple[Any, ...]


class Locked(Exception):
    """A write that was not to wait met a lock, or was cut off before its commit. It changed nothing."""


class Tx(Protocol):
    appended: list[Any]
    """What this transaction added, which observers hear of once it commits."""

    def run(self, sql: str, *parameters: object) -> int:
        """Execute a statement and return the number of rows that it changed."""

    def many(self, sql: str, rows: Iterable[Sequence[object]], *, distinct: bool = False) -> None:
        """An INSERT sends many rows in one statement. An upsert can only if their keys are `distinct`."""

    def delete(self, table: str, columns: Sequence[str], keys: Sequence[Row]) -> set[Row]:
        """Delete the rows with these keys, and return the keys that were there."""

    def script(self, sql: str) -> None:
        """Execute any number of statements, which take no parameters."""

    def one(self, sql: str, *parameters: object) -> Row | None: ...

    def all(self, sql: str, *parameters: object) -> list[Row]: ...

    def lock(self, *names: str) -> None:
        """Exclude other transactions that lock any of them. Needed before a read that decides a write."""


class Database(Protocol):
    column_types: dict[str, str]
    """This engine's spelling of the few types that migrations write as `$name`."""
    has_one_writer: bool
    """Whether all writes take turns, whoever they are for."""
    observers: list[Callable[[Any], None]]
    """Called on the event loop with each record that this process commits. Metrics and spans listen here."""

    async def write(self, work: Callable[[Tx], T], *, waits: bool = True) -> T:
        """Run a short transaction. If the caller is cancelled it still runs, before the caller's next.

        Unless it `waits`, it raises `Locked` where some of its rows stay locked for more than a moment.
        """

    async def sync(self) -> None:
        """Wait until all that has been written would survive a power cut."""

    async def read(self, work: Callable[[Tx], T]) -> T:
        """Run a short look-up. Like a scan, it sees one snapshot throughout."""

    async def scan(self, work: Callable[[Tx], T]) -> T:
        """Run a long read, off the event loop."""

    async def newest_record(self) -> int:
        """The number of the last record, once none with a lower number can still commit."""

    async def scrub(self, rewriting: str | None = None) -> None:
        """Clear SQLite's log of old pages. `rewriting` a table also clears it, while writers wait."""

    async def close(self) -> None: ...


def announce(db: Database, records: list[Any]) -> None:
    for record in records:
        for observe in db.observers:
            try:
                observe(record)
            except Exception:  # the write has committed, and must be reported as done
                logging.getLogger(__name__).exception("An observer of records failed")


def marks(values: Sized) -> str:
    """The `?, ?, ?` for an `IN (...)` list."""
    return ", ".join("?" * len(values))


def within_bytes(rows: Sequence[Row], most: int) -> Sequence[Row]:
    """As many of the first rows as fit, and at least one. Each ends with its size."""
    return rows[: bisect.bisect(list(accumulate(row[-1] for row in rows)), most) or 1]
