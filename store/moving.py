"""Moving an embedded installation into PostgreSQL, row for row, in one transaction.

Sealed values are bound to the installation's id, the tenant and the row, and to no database. So the same
secret opens them afterwards, the audit chain still verifies, and the DuckDB file is still a true copy.
"""

import contextlib
from pathlib import Path

import apsw

from sluiceway.store.database import Tx
from sluiceway.store.errors import SluicewayError
from sluiceway.store.sealing import GATEWAY
from sluiceway.store.store import open_store

LEFT_BEHIND = ("migrations", "processes")
SEEDED = ("installation", "metrics_position")
"""Tables that have a row in a database that was never used."""


async def move(folder: Path, url: str) -> tuple[dict[str, int], Path]:
    """Returns each table's number of rows, and where the SQLite file was set aside."""
    source, aside = folder / "sluiceway.sqlite", folder / "sluiceway.sqlite.moved"
    if not source.exists():
        raise SluicewayError(f"There is no {source} to move. Has it been moved already?")
    async with open_store(folder) as store:  # which brings its schema up to date
        if store.process.neighbours():
            raise SluicewayError(f"A gateway or a command is using {folder}. Stop it first.")
        await store.keyring.of(GATEWAY)  # without its secret, the data would be of no use anywhere
    async with open_store(folder, url) as target:
        with contextlib.closing(apsw.Connection(str(source))) as old:
            try:
                # Leaving WAL mode makes it one whole file, and fails if another program has it open.
                old.execute("PRAGMA journal_mode=DELETE; BEGIN EXCLUSIVE").fetchall()
                counts = await target.db.write(lambda tx: _copy(old, tx))
            except apsw.Error as error:
                raise SluicewayError(f"{source}: {error}. Nothing was moved.") from error
            source.replace(aside)  # so that no gateway spends the same budgets from it
    return counts, aside


def _copy(old: apsw.Connection, tx: Tx) -> dict[str, int]:
    import psycopg

    from sluiceway.store.postgres import PostgresTx

    assert isinstance(tx, PostgresTx)
    # In the order made, which puts each table after those that it refers to.
    listing = "SELECT name FROM sqlite_schema WHERE type = 'table' AND name NOT LIKE 'sqlite%' ORDER BY rowid"
    tables = [name for (name,) in old.execute(listing) if name not in LEFT_BEHIND]
    tx.run("SET LOCAL idle_in_transaction_session_timeout = 0")
    tx.run(f"LOCK TABLE {', '.join(tables)}")
    if any(tx.one(f"SELECT 1 FROM {table} LIMIT 1") for table in tables if table not in SEEDED):
        raise SluicewayError("`database` holds an installation already. Name an empty database or schema.")
    counts = {}
    for table in tables:
        columns = [column[1] for column in old.execute(f"PRAGMA table_info({table})")]
        tx.run(f"DELETE FROM {table}")
        try:
            tx.copy(table, columns, old.execute(f"SELECT * FROM {table}"))
        except psycopg.DataError as error:  # its text may quote the row
            raise SluicewayError(
                f"PostgreSQL refuses a row of `{table}` ({type(error).__name__}). Nothing was moved."
            ) from None
        ((counts[table],),) = tx.all(f"SELECT count(*) FROM {table}")
    # From SQLite's own counter, since the numbers of deleted records must not be used again.
    for table, last in old.execute("SELECT name, seq FROM sqlite_sequence WHERE seq > 0"):
        tx.all("SELECT setval(pg_get_serial_sequence(?, 'seq'), ?)", table, last)
    tx.run(f"ANALYZE {', '.join(tables)}")
    return counts
