"""Every record type, listed once."""

from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import Purge, Record
from sluiceway.store.records.calls import Call
from sluiceway.store.records.content import Capture, Message, Snapshot
from sluiceway.store.records.labels import Label
from sluiceway.store.records.runs import RunUpdate, Step

KINDS: tuple[type[Record], ...] = (Call, RunUpdate, Step, Message, Capture, Snapshot, Label, Audit, Purge)


def tables_holding(*classes: str) -> list[str]:
    return [kind.table for kind in KINDS if kind.holds in classes]
