"""What all records share, and how they are appended and purged."""

import os
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal, NewType

import msgspec

from sluiceway.store.database import Database, Tx, marks

Json = Any

Masked = NewType("Masked", str)
"""Text that has passed the PII masker. Only `sluiceway.redaction` makes it."""

PURGE_ROWS = 500

_encode = msgspec.json.Encoder().encode


class Record(msgspec.Struct, kw_only=True):
    table: ClassVar[str]
    holds: ClassVar[Literal["costs", "history", "content"]] = "history"
    """Retention removes `content`. Erasure removes `content` and `history`. Nothing removes `costs`."""

    tenant: str
    user_id: str | None = None
    """A random id for the end user. Erasure clears the table that links it to a name."""

    def once(self) -> str | None:
        """Where set, a later record of the same tenant and end user with the same value is dropped."""
        return None


class Purge(Record, kw_only=True):
    """Tells each DuckDB copy to delete what the database has deleted."""

    table = "purges"
    holds = "costs"

    tables: list[str]
    before: datetime | None = None


def new_id(prefix: str) -> str:
    """A random id that sorts by time, which keeps an index's writes on one page."""
    return f"{prefix}_{int(time.time() * 1000):011x}{os.urandom(8).hex()}"


def now() -> datetime:
    return datetime.now(UTC)


def append(tx: Tx, records: Sequence[Record]) -> None:
    at = time.time()
    tx.appended += records
    tx.many(
        "INSERT INTO records (kind, tenant, user_id, at, once, body) VALUES (?, ?, ?, ?, ?, ?)"
        " ON CONFLICT DO NOTHING",
        [(each.table, each.tenant, each.user_id or "", at, each.once(), _encode(each)) for each in records],
    )


async def purge(db: Database, order: Purge) -> int:
    """Delete a tenant's records, or one end user's, and return how many there were."""
    find = (
        f"SELECT seq FROM records WHERE kind <> 'ledger' AND tenant = ? AND kind IN ({marks(order.tables)})"
    )
    parameters: list[object] = [order.tenant, *order.tables]
    if order.user_id:
        find += " AND user_id = ?"
        parameters.append(order.user_id)
    if order.before:
        find += " AND at < ?"
        parameters.append(order.before.timestamp())
    found = await db.scan(lambda tx: tx.all(find, *parameters))

    def delete_some(tx: Tx) -> None:
        tx.many("DELETE FROM records WHERE seq = ?", found[start : start + PURGE_ROWS])

    for start in range(0, len(found), PURGE_ROWS):  # noqa: B007 - delete_some reads it
        await db.write(delete_some)
    # An erasure is always announced, in case an earlier one was cut short between its two steps.
    if found or order.before is None:
        await db.write(lambda tx: append(tx, [order]))
    return len(found)


async def last_purge(db: Database) -> int:
    """A number that grows with each purge, by which a running gateway knows to drop its caches."""
    rows = await db.read(lambda tx: tx.all("SELECT max(seq) FROM records WHERE kind = 'purges'"))
    return int(rows[0][0] or 0)
