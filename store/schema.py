"""One set of migrations for both databases, applied in the order of their names.

Files of SQL that follow each other share one transaction. A Python file has `run(db, keyring, folder)`, a
coroutine with transactions of its own. It is run again if it was cut short, and may run in two processes
at once.
"""

import contextlib
import functools
import importlib
import logging
import re
import secrets
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import NamedTuple

import apsw

from sluiceway.store.database import Database, Tx
from sluiceway.store.errors import SluicewayError, newer
from sluiceway.store.sealing import Keyring
from sluiceway.store.sqlite import COLUMN_TYPES, SqliteTx

log = logging.getLogger(__name__)

_DONE = "INSERT INTO migrations VALUES (?) ON CONFLICT DO NOTHING"


def numbered_files(folder: str) -> dict[str, str]:
    """The text of each numbered file in a folder of this package, in name order."""
    entries = sorted(files("sluiceway.store").joinpath(folder).iterdir(), key=lambda entry: entry.name)
    return {
        each.name: each.read_text("utf-8") for each in entries if re.fullmatch(r"\d\w+\.(sql|py)", each.name)
    }


async def migrate(db: Database, folder: Path) -> Keyring:
    """Bring the database up to date, and return its keys."""
    while True:
        installation, step = await db.write(functools.partial(_apply_sql, column_types=db.column_types))
        keyring = Keyring(db, folder, installation)
        if step is None:
            return keyring
        log.warning(
            "Upgrading the database (%s). If this is interrupted, it goes on at the next start.", step
        )
        module = importlib.import_module(f"sluiceway.store.migrations.{step.removesuffix('.py')}")
        await module.run(db, keyring, folder)
        await db.write(lambda tx: tx.run(_DONE, step))  # noqa: B023 - it is awaited at once


def pending(applied: set[str]) -> list[str]:
    known = numbered_files("migrations").keys()
    if unknown := applied - known:
        raise SluicewayError(newer("The database", max(unknown)))
    return sorted(known - applied)


def _apply_sql(tx: Tx, column_types: dict[str, str]) -> tuple[str, str | None]:
    """Returns the random id that this database got when it was made, and the Python step that is due."""
    migrations, step = numbered_files("migrations"), None
    tx.lock("migrations")
    tx.run("CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY)")
    applied = {name for (name,) in tx.all("SELECT name FROM migrations")}
    for name in pending(applied):
        if name.endswith(".sql"):
            tx.script(Template(migrations[name]).safe_substitute(column_types))
        elif applied:  # a new database has no rows to convert
            step = name
            break
        tx.run(_DONE, name)
    if not applied:
        tx.run("INSERT INTO installation VALUES (?)", secrets.token_hex(16))
    return tx.all("SELECT id FROM installation")[0][0], step


class _Table(NamedTuple):
    types: dict[str, str]
    key: list[str]
    parents: set[str]
    """The tables whose rows take this one's with them."""


def tables_with(*columns: str) -> set[str]:
    """The tables that have all of these columns."""
    return {name for name, table in _tables().items() if table.types.keys() >= set(columns)}


def primary_key(table: str) -> list[str]:
    return _tables()[table].key


def columns_of(table: str) -> list[str]:
    return list(_tables()[table].types)


def byte_columns(table: str) -> list[str]:
    return [name for name, kind in _tables()[table].types.items() if kind == COLUMN_TYPES["bytes"]]


def dependants(table: str) -> set[str]:
    """The tables whose rows are deleted with a row of this one."""
    return {name for name, each in _tables().items() if table in each.parents}


@functools.cache
def _tables() -> dict[str, _Table]:
    with contextlib.closing(apsw.Connection(":memory:")) as scratch:
        for name, script in numbered_files("migrations").items():
            if name.endswith(".sql"):
                scratch.execute(Template(script).safe_substitute(COLUMN_TYPES))
        tx, found = SqliteTx(scratch), {}
        for (name,) in tx.all(
            "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%'"
        ):
            columns = tx.all("SELECT name, type, pk FROM pragma_table_info(?)", name)
            parents = tx.all(
                """SELECT "table" FROM pragma_foreign_key_list(?) WHERE on_delete = 'CASCADE'""", name
            )
            found[name] = _Table(
                {column: kind for column, kind, _ in columns},
                [column for column, _, is_in_key in columns if is_in_key],
                {parent for (parent,) in parents},
            )
        return found
