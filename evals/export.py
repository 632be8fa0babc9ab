"""Writing the records as Parquet for a warehouse: a folder for each table, tenant and UTC day."""

import asyncio
import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from sluiceway.store.errors import SluicewayError
from sluiceway.store.warehouse import LOCK_SECONDS, Warehouse, where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

# Each table's rows, and the column that dates them.
WITHOUT_CONTENT = {
    "calls": ("calls", "started_at"),
    "runs": ("runs", "started_at"),
    "steps": ("step_attempts", "started_at"),
    "labels": ("label_updates", "labelled_at"),
    "audit": ("audit", "happened_at"),
}
CONTENT = {name: (name, "recorded_at") for name in ("messages", "captures", "snapshots")}
TABLES = WITHOUT_CONTENT | CONTENT


@dataclass(frozen=True)
class Scope:
    """Only whole days, since a partition is replaced whole."""

    tenant: str | None = None
    first_day: date | None = None
    last_day: date | None = None

    def covers(self, partition: Path) -> bool:
        tenant, day = (unquote(part.partition("=")[2]) for part in partition.parts[-2:])
        is_in_time = str(self.first_day or date.min) <= day <= str(self.last_day or date.max)
        return is_in_time and self.tenant in (None, tenant)


async def export(warehouse: Warehouse, folder: Path, tables: Sequence[str], scope: Scope) -> dict[str, int]:
    """Make the partitions in `scope` equal to the records, and return each table's number of rows."""
    await warehouse.load()

    def write() -> dict[str, int]:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.absolute()) as staging:
            with _reading(warehouse.path) as duck:
                counts = {table: _copy(duck, table, scope, Path(staging, table)) for table in tables}
            for table in tables:
                _replace(folder / table, Path(staging, table), scope)
        return counts

    try:
        return await asyncio.to_thread(write)
    except OSError as error:
        raise SluicewayError(f"Cannot write to {folder}: {error.strerror}.") from error


def _copy(duck: "DuckDBPyConnection", table: str, scope: Scope, to: Path) -> int:
    source, moment = TABLES[table]
    filters, values = where(
        {"tenant = ?": scope.tenant, "day >= ?": scope.first_day, "day <= ?": scope.last_day}
    )
    rows = f"FROM (SELECT *, {moment}::DATE AS day FROM {source}) WHERE {filters}"
    options = "FORMAT parquet, COMPRESSION zstd, PARTITION_BY (tenant, day)"
    target = os.fspath(to).replace("'", "''")
    return int(duck.execute(f"COPY ({rows}) TO '{target}' ({options})", values).fetchall()[0][0])


def _replace(table: Path, staged: Path, scope: Scope) -> None:
    """Each file changes in one step. What has been erased since the last export goes."""
    fresh = {file.relative_to(staged) for file in staged.glob("*/*/*.parquet")}
    for file in fresh:
        (table / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staged / file, table / file)
    for file in list(table.glob("tenant=*/day=*/data_*.parquet")):
        if scope.covers(file.parent) and file.relative_to(table) not in fresh:
            file.unlink()


@contextlib.contextmanager
def _reading(path: Path) -> Iterator["DuckDBPyConnection"]:
    """The warehouse's own connections may write no files."""
    import duckdb

    deadline = time.monotonic() + LOCK_SECONDS
    try:
        while True:
            try:
                duck = duckdb.connect(path, read_only=True, config={"autoinstall_known_extensions": False})
                break
            except duckdb.IOException:  # a gateway is loading it
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.03)
        with duck:
            duck.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield duck
    except duckdb.IOException as error:
        raise SluicewayError(str(error).splitlines()[0]) from error
