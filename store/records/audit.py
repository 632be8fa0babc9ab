"""The audit log's entries. They hold no content."""

from datetime import datetime
from typing import NamedTuple

from sluiceway.store.records.base import Record


class Audit(Record, kw_only=True):
    table = "audit"
    holds = "costs"

    action: str
    """Such as `denied`, `would_deny`, `approved`, `policy_changed` or `erased`."""
    subject: str | None = None
    """What the action was about, such as `models:gpt-4o`."""
    rule: str | None = None
    policy_version: str | None = None
    key: str | None = None
    agent: str | None = None
    run_id: str | None = None
    happened_at: datetime
    number: int = 0
    mac: str = ""
    """A keyed hash of this entry and the one before it."""


class HeldCallSettled(NamedTuple):
    """Only for the database's observers. It is not stored."""

    tenant: str
    verdict: str
    waited_seconds: float
