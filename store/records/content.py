"""Captured content. Every text here is masked JSON."""

from sluiceway.store.records.base import Masked, Record


class Message(Record, kw_only=True):
    """Stored once for each tenant and end user, however often a history resends it."""

    table = "messages"
    holds = "content"

    digest: str
    body: Masked

    def once(self) -> str:
        return self.digest


class Capture(Record, kw_only=True):
    """What one call sent and got back, as digests of messages."""

    table = "captures"
    holds = "content"

    run_id: str
    call_id: str
    request: list[str]
    reply: list[str]


class Snapshot(Record, kw_only=True):
    """What a step wrote. The step ids `input` and `output` stand for the run's own."""

    table = "snapshots"
    holds = "content"

    run_id: str
    step_id: str
    body: Masked
