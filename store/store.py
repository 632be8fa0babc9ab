"""Opening everything that is stored."""

import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

from sluiceway.store.database import Database
from sluiceway.store.errors import SluicewayError, StoreUnavailable
from sluiceway.store.process import Process
from sluiceway.store.schema import migrate
from sluiceway.store.sealing import Keyring
from sluiceway.store.sqlite import ReadOnlySqlite, Sqlite
from sluiceway.store.warehouse import Warehouse


@dataclass(frozen=True)
class Store:
    folder: Path
    db: Database
    keyring: Keyring
    warehouse: Warehouse
    process: Process


@contextlib.asynccontextmanager
async def open_store(folder: Path, database_url: str | None = None) -> AsyncIterator[Store]:
    async with contextlib.AsyncExitStack() as stack:
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not os.access(folder, os.W_OK):
                raise PermissionError(0, "Permission denied")
            db = _postgres(database_url) if database_url else Sqlite(folder / "sluiceway.sqlite")
            stack.push_async_callback(db.close)
            keyring = await migrate(db, folder)
            process = Process(db, folder)
        except OSError as error:
            raise SluicewayError(f"Cannot write to the data folder {folder}: {error.strerror}.") from error
        try:
            warehouse = Warehouse(db, folder / "sluiceway.duckdb", keyring)
            yield Store(folder, db, keyring, warehouse, process)
        finally:
            with contextlib.suppress(StoreUnavailable):  # then its lock or its silence shows that it has gone
                await process.close()


@contextlib.asynccontextmanager
async def open_if_it_has(
    table: str, folder: Path, database_url: str | None
) -> AsyncIterator[tuple[Database, Keyring] | None]:
    """Neither makes nor upgrades a database, since a check may come long before its release is deployed."""
    path = folder / "sluiceway.sqlite"
    try:
        db = _postgres(database_url) if database_url else Sqlite(path) if path.exists() else None
    except OSError as error:
        raise SluicewayError(f"Cannot open {path}: {error.strerror}.") from error
    if db is None:
        yield None
        return
    try:
        yield (db, await keyring_of(db, folder)) if await has_table(db, table) else None
    finally:
        await db.close()


def open_to_read(folder: Path, database_url: str | None) -> Database | None:
    """None where SQLite's file has yet to be made."""
    path = folder / "sluiceway.sqlite"
    return _postgres(database_url) if database_url else ReadOnlySqlite(path) if path.exists() else None


async def has_table(db: Database, table: str) -> bool:
    sql = (
        "SELECT 1 FROM sqlite_schema WHERE name = ?"
        if isinstance(db, Sqlite)
        else "SELECT 1 WHERE to_regclass(?) IS NOT NULL"
    )
    return bool(await db.read(lambda tx: tx.one(sql, table)))


async def keyring_of(db: Database, folder: Path) -> Keyring:
    [(installation,)] = await db.read(lambda tx: tx.all("SELECT id FROM installation"))
    return Keyring(db, folder, installation)


def _postgres(url: str) -> Database:
    try:
        from sluiceway.store.postgres import Postgres
    except ImportError as error:
        raise SluicewayError(
            "`database` needs the PostgreSQL driver. Install the `postgres` extra."
        ) from error
    return Postgres(url)
