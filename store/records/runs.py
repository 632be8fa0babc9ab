"""Which way each run went. These records hold names and times, and no content."""

import hashlib
from datetime import datetime
from typing import Literal

from sluiceway.store.records.base import Record

RunStatus = Literal["running", "waiting", "done", "failed", "cancelled"]


def turn_digest(context_digest: str | None, input_digest: str) -> str:
    """Stands for an input together with those before it. The SQL macro of this name gives the same."""
    if context_digest is None:
        return input_digest
    return hashlib.sha256((context_digest + input_digest).encode()).hexdigest()[:32]


class RunUpdate(Record, kw_only=True):
    """The whole state of a run after a change. The `runs` view shows the latest."""

    table = "run_updates"

    run_id: str
    graph: str | None = None
    version: str | None = None
    status: RunStatus
    route: list[str]
    """The members chosen, in order."""
    branches: list[str] = []
    """If members ran side by side, where each of `route` ran: `/FORK:BRANCH` for each fork around it."""
    route_unknown: bool = False
    """The traffic did not show the whole route, so `route` may lack hops."""
    input_digest: str | None = None
    """`TenantKeys.digest("input", raw input)`, by which labels match."""
    thread: str | None = None
    """A keyed digest of the conversation's name."""
    context_digest: str | None = None
    """The `turn_digest` of the turn before. None for a conversation's first turn."""
    reason: str | None = None
    """A short code for why the run failed or stopped."""
    inferred: bool = False
    started_at: datetime
    updated_at: datetime
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    sampled: bool = True
    """False where the caller's traceparent asked for no spans."""


class Step(Record, kw_only=True):
    """One attempt at a node, or one routing decision."""

    table = "step_attempts"

    run_id: str
    step_id: str
    kind: str
    """`node`, `decision`, `handback`, `approval`, `tool` or `skill`."""
    graph: str | None = None
    graph_version: str | None = None
    node: str
    path: list[str] = []
    """The members and subgraphs that the node sits in, outermost first."""
    stage: str | None = None
    attempt: int = 1
    status: str = "done"
    error: str | None = None
    """The kind of error, never its message."""
    choice: str | None = None
    """For a decision, the member chosen."""
    decided_by: str | None = None
    """For a decision: `model`, `router`, `rule`, `user` or `inferred`."""
    confidence: float | None = None
    fitted_on: bool = False
    """A learned router decided, and this input was among those that it was fitted on."""
    started_at: datetime
    duration_ms: float = 0
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    sampled: bool = True
    """False where the caller's traceparent asked for no spans."""
