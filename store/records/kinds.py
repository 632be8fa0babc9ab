"""Every record type, listed once."""

from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import Purge, Record
from sluiceway.store.records.calls import Call
from sluiceway.store.records.content import Capture, Message, MessageGroup, Snapshot
from sluiceway.store.records.labels import Label, Score
from sluiceway.store.records.runs import RunUpdate, Step

KINDS: tuple[type[Record], ...] = (
    Call,
    RunUpdate,
    Step,
    Message,
    MessageGroup,
    Capture,
    Snapshot,
    Label,
    Score,
    Audit,
    Purge,
)


def duckdb_table(name: str) -> str:
    """The table that copies a kind of record. Content's own name is that of a view, which unseals it."""
    return f"sealed_{name}" if name in tables_holding("content") else name


def tables_holding(*classes: str) -> list[str]:
    return [kind.table for kind in KINDS if kind.holds in classes]
