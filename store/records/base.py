"""What all records share, and how they are appended and purged."""

import os
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any, ClassVar, Literal, NewType

import msgspec

from sluiceway.store.database import Tx

Json = Any

Masked = NewType("Masked", str)
"""Text that has passed the PII masker. Only `sluiceway.redaction` makes it."""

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
    if not records:
        return
    at = time.time()
    tx.appended += records
    tx.many(
        "INSERT INTO records (kind, tenant, user_id, at, once, body) VALUES (?, ?, ?, ?, ?, ?)"
        " ON CONFLICT DO NOTHING",
        [(each.table, each.tenant, each.user_id or "", at, each.once(), _encode(each)) for each in records],
    )
