"""One set of migrations for both databases, applied in one transaction."""

import contextlib
import functools
import re
import secrets
import sqlite3
from importlib.resources import files
from string import Template

from sluiceway.store.database import Database, Tx
from sluiceway.store.errors import SluicewayError
from sluiceway.store.sqlite import COLUMN_TYPES


def sql_files(folder: str) -> dict[str, str]:
    """The text of each `.sql` file in a folder of this package, in name order."""
    entries = sorted(files("sluiceway.store").joinpath(folder).iterdir(), key=lambda entry: entry.name)
    return {entry.name: entry.read_text("utf-8") for entry in entries if entry.name.endswith(".sql")}


async def migrate(db: Database) -> str:
    """Bring the schema up to date, and return the random id that this database got when it was made."""
    migrations = sql_files("migrations")

    def apply(tx: Tx) -> str:
        tx.lock("migrations")
        tx.run("CREATE TABLE IF NOT EXISTS migrations (name TEXT PRIMARY KEY)")
        applied = {name for (name,) in tx.all("SELECT name FROM migrations")}
        if unknown := applied - migrations.keys():
            raise SluicewayError(
                f"The database was written by a newer Sluiceway (it has {max(unknown)}). Upgrade to open it."
            )
        for name, script in migrations.items():
            if name not in applied:
                for statement in _statements(Template(script).substitute(db.column_types)):
                    tx.run(statement)
                tx.run("INSERT INTO migrations VALUES (?)", name)
        if not applied:
            tx.run("INSERT INTO installation VALUES (?)", secrets.token_hex(16))
        return str(tx.all("SELECT id FROM installation")[0][0])

    return await db.write(apply)


def tables_with(*columns: str) -> set[str]:
    """The tables that have all of these columns."""
    return {table for table, has in _columns().items() if has >= set(columns)}


@functools.cache
def _columns() -> dict[str, set[str]]:
    with contextlib.closing(sqlite3.connect(":memory:")) as scratch:
        for script in sql_files("migrations").values():
            scratch.executescript(Template(script).substitute(COLUMN_TYPES))
        tables = [name for (name,) in scratch.execute("SELECT name FROM sqlite_schema WHERE type = 'table'")]
        return {table: {row[1] for row in scratch.execute(f"PRAGMA table_info({table})")} for table in tables}


def _statements(script: str) -> list[str]:
    return [statement for statement in re.sub(r"--.*", "", script).split(";") if statement.strip()]
