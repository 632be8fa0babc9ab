"""The tables inside the DuckDB file, derived from the record types.

They have no indexes, which keeps the file quick to open.
"""

import functools
import glob
import hashlib
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import inspect as types

from sluiceway.store.database import Row
from sluiceway.store.records.base import Purge, Record
from sluiceway.store.records.kinds import KINDS, duckdb_table
from sluiceway.store.schema import numbered_files
from sluiceway.store.summaries import forget_turns, summarise

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SCALARS: dict[type[types.Type], str] = {
    types.StrType: "VARCHAR",
    types.LiteralType: "VARCHAR",
    types.IntType: "BIGINT",
    types.FloatType: "DOUBLE",
    types.BoolType: "BOOLEAN",
    types.DecimalType: "DECIMAL(18, 12)",
    types.DateTimeType: "TIMESTAMP",
}


def position(duck: "DuckDBPyConnection", installation: str) -> int | None:
    """The last record loaded, or None for a file of another database or layout, which is then rebuilt."""
    import duckdb

    try:
        row = duck.execute("SELECT source, seq FROM loading").fetchone()
    except (duckdb.CatalogException, duckdb.BinderException):
        return None
    return int(row[1]) if row and row[0] == _source(installation) else None


def create(duck: "DuckDBPyConnection", installation: str) -> None:
    duck.execute(_layout())
    duck.execute(f"INSERT INTO loading VALUES ('{_source(installation)}', 0)")


def add(duck: "DuckDBPyConnection", page: list[Row], reaches: int, scratch: Path, is_crowded: bool) -> None:
    rows: defaultdict[str, list[Row]] = defaultdict(list)
    for row in page:
        _, table, _, body = row
        # What a purge removes was already gone when this page was read, so it applies to older rows only.
        if table == Purge.table:
            _purge(duck, msgspec.json.decode(body, type=Purge))
        rows[table].append(row)
    try:
        scratch.touch(0o600)
        for kind in KINDS:
            if kind.table in rows:
                with scratch.open("wb") as file:
                    longest = max(
                        file.write(b'{"seq":%d,"recorded_at":%d,%b\n' % (seq, at * 1e6, body[1:]))
                        for seq, _, at, body in rows[kind.table]
                    )
                duck.execute(_insert(kind, scratch, longest))
    finally:
        scratch.unlink(missing_ok=True)
    duck.execute(f"UPDATE loading SET seq = {reaches:d}")
    summarise(duck, is_crowded)


def make_private_log(path: Path) -> None:
    """Before a commit, at which DuckDB would make the log for anybody to read. It removes it on closing."""
    Path(f"{path}.wal").touch(0o600)


def _purge(duck: "DuckDBPyConnection", order: Purge) -> None:
    before = order.before and order.before.replace(tzinfo=None)
    if "run_updates" in order.tables:
        forget_turns(duck, order.tenant, order.user_id)
    for kind in KINDS:
        if kind.table in order.tables:
            duck.execute(
                f"DELETE FROM {duckdb_table(kind.table)} WHERE tenant = $1"
                " AND ($2::VARCHAR IS NULL OR user_id = $2)"
                " AND ($3::TIMESTAMP IS NULL OR recorded_at < $3)",
                [order.tenant, order.user_id, before],
            )


def _insert(kind: type[Record], file: Path, longest: int) -> str:
    # Binding parameters would make DuckDB import NumPy, which a gateway otherwise does without.
    # With `ignore_errors`, a number too large for its column is NULL, and holds up no later record.
    read_as = _columns(kind) | {"recorded_at": "BIGINT"}
    columns = ", ".join(f"'{name}': '{column}'" for name, column in read_as.items())
    pattern = literal(glob.escape(str(file)))
    return (
        f"INSERT INTO {duckdb_table(kind.table)} BY NAME"
        " SELECT * REPLACE (make_timestamp(recorded_at) AS recorded_at)"
        f" FROM read_json({pattern}, format = 'newline_delimited', columns = {{{columns}}},"
        f" hive_partitioning = false, ignore_errors = true, maximum_object_size = {max(2 * longest, 2**20)})"
    )


def literal(text: Path | str) -> str:
    return "'" + str(text).replace("'", "''") + "'"


@functools.cache
def _layout() -> str:
    statements = ["CREATE OR REPLACE TABLE loading (source VARCHAR, seq BIGINT);"]
    for kind in KINDS:
        columns = ", ".join(f'"{name}" {column}' for name, column in _columns(kind).items())
        statements.append(f"CREATE OR REPLACE TABLE {duckdb_table(kind.table)} ({columns});")
    return "\n".join([*statements, *numbered_files("views").values()])


def _source(installation: str) -> str:
    return hashlib.sha256((installation + _layout()).encode()).hexdigest()


@functools.cache
def _columns(kind: type[Record]) -> dict[str, str]:
    struct = types.type_info(kind)
    assert isinstance(struct, types.StructType)
    columns = {field.name: _column_type(field.type) for field in struct.fields}
    return columns | {"seq": "BIGINT", "recorded_at": "TIMESTAMP"}


def _column_type(field: types.Type) -> str:
    if isinstance(field, types.UnionType):
        return _column_type(next(each for each in field.types if not isinstance(each, types.NoneType)))
    if isinstance(field, types.Metadata):
        return str((field.extra or {})["column"])
    if isinstance(field, types.ListType):
        return _column_type(field.item_type) + "[]"
    return _SCALARS[type(field)]
