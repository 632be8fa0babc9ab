"""Writing the records as Parquet for a warehouse: a folder for each table, tenant and UTC day."""

import contextlib
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from sluiceway.store.errors import SluicewayError, newer
from sluiceway.store.warehouse import Warehouse, where
from sluiceway.store.warehouse_tables import literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

FORMAT, FORMAT_KEY = 1, "sluiceway_format"
"""In each file's metadata. Raise it when a column goes or changes its meaning."""
FILES = "tenant=*/day=*/data_*.parquet"

# Each table's rows, and the column that dates them.
WITHOUT_CONTENT = {
    "calls": ("calls", "started_at"),
    "runs": ("runs", "started_at"),
    "steps": ("step_attempts", "started_at"),
    "labels": ("label_updates", "labelled_at"),
    "scores": ("score_updates", "scored_at"),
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
    await warehouse.load()  # a partition must never be replaced by an older copy

    def write(duck: "DuckDBPyConnection") -> dict[str, int]:
        for table in tables:
            _refuse_newer(duck, place / table)
        return {table: _copy(duck, table, scope, Path(staging, table)) for table in tables}

    try:
        place = folder.resolve()
        place.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=place) as staging:
            counts = await warehouse.query(write, text=not CONTENT.keys().isdisjoint(tables), folder=place)
            for table in tables:
                _replace(place / table, Path(staging, table), scope)
    except OSError as error:
        raise SluicewayError(f"Cannot write to {folder}: {error.strerror}.") from error
    return counts


def _refuse_newer(duck: "DuckDBPyConnection", table: Path) -> None:
    """A table's files are read together, so they must not be of two formats. Each tenant's last is asked."""
    import duckdb

    last = {file.parents[1]: file for file in sorted(table.glob(FILES))}
    for file in last.values():
        with contextlib.suppress(duckdb.InvalidInputException):  # a damaged file can be exported again
            sql = f"SELECT decode(value)::INT FROM parquet_kv_metadata(?) WHERE key = '{FORMAT_KEY}'"
            for (found,) in duck.execute(sql, [str(file)]).fetchall():
                if found > FORMAT:
                    raise SluicewayError(f"{newer(str(file), found)} Or export to another folder.")


def _copy(duck: "DuckDBPyConnection", table: str, scope: Scope, to: Path) -> int:
    source, moment = TABLES[table]
    filters, values = where(
        {"tenant = ?": scope.tenant, "day >= ?": scope.first_day, "day <= ?": scope.last_day}
    )
    rows = f"FROM (SELECT *, {moment}::DATE AS day FROM {source}) WHERE {filters}"
    options = "FORMAT parquet, COMPRESSION zstd, PARTITION_BY (tenant, day)"
    options += f", KV_METADATA {{{FORMAT_KEY}: '{FORMAT}'}}"
    return int(duck.execute(f"COPY ({rows}) TO {literal(to)} ({options})", values).fetchall()[0][0])


def _replace(table: Path, staged: Path, scope: Scope) -> None:
    """Each file changes in one step. What has been erased since the last export goes."""
    fresh = {file.relative_to(staged) for file in staged.glob(FILES)}
    for file in fresh:
        (table / file).parent.mkdir(parents=True, exist_ok=True)
        if table.name in CONTENT:
            (staged / file).chmod(0o600)
        shutil.move(staged / file, table / file)
    for file in list(table.glob(FILES)):
        if scope.covers(file.parent) and file.relative_to(table) not in fresh:
            file.unlink()
