"""The log of what admins have done to graphs. An entry is never altered."""

import logging
from datetime import datetime
from typing import Literal

import msgspec

from sluiceway.graph.spec import SupervisorSpec
from sluiceway.graph.storage.stored import NewerFormat, seal, unseal
from sluiceway.policy.audit import chain
from sluiceway.store.database import Row, Tx
from sluiceway.store.records.audit import Audit
from sluiceway.store.sealing import GATEWAY, BrokenSeal, TenantKeys

TABLE = "graph_changes"

Shares = dict[str, float]
"""By label: the fractions of new threads that the live versions get."""

log = logging.getLogger(__name__)


class Entry(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    graph: str
    label: str
    file: str
    """A digest of the versions and weights that the file gave the graph at the time."""
    by: str | None
    at: datetime


class Saved(Entry, frozen=True, kw_only=True):
    supervisor: SupervisorSpec
    parent: str
    before: SupervisorSpec
    """The parent as it was, since one of the file's may change."""
    first_names: dict[str, str]
    """For each member that was ever renamed, the name that it began with."""
    note: str


class Split(Entry, frozen=True, kw_only=True):
    action: Literal["shared", "promoted", "rolled_back", "file_changed"]
    shares: Shares
    """Empty where the file's own weights hold."""


Change = Saved | Split


def add(tx: Tx, keys: TenantKeys, revision: int, change: Change) -> bool:
    """False if somebody else has taken that revision."""
    sealed = seal(keys, change, TABLE, revision)
    if not tx.run(f"INSERT INTO {TABLE} VALUES (?, ?) ON CONFLICT DO NOTHING", revision, sealed):
        return False
    if isinstance(change, Saved):
        action, detail = "saved", f"from {change.parent}"
    else:
        action = change.action
        detail = ", ".join(f"{label} {share * 100:.4g}%" for label, share in change.shares.items())
    subject = f"{change.graph}:{change.label} ({detail or 'as in the file'})"
    entry = Audit(
        tenant=GATEWAY, action=f"graph_{action}", subject=subject, key=change.by, happened_at=change.at
    )
    chain(tx, keys, entry)
    return True


def after(tx: Tx, revision: int) -> list[Row]:
    return tx.all(f"SELECT revision, sealed FROM {TABLE} WHERE revision > ? ORDER BY revision", revision)


def opened(keys: TenantKeys, revision: int, sealed: bytes) -> Change | None:
    try:
        change: Change = unseal(keys, sealed, Change, TABLE, revision)  # type: ignore[arg-type]
    except (BrokenSeal, NewerFormat):
        log.error("Row %d of %s is left out. It was altered, or a newer Sluiceway wrote it.", revision, TABLE)
        return None
    return change
