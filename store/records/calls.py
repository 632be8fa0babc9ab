"""The ledger: one record for each attempt to reach a model, an agent or a tool."""

from datetime import datetime
from decimal import Decimal
from typing import Annotated, Literal

from msgspec import Meta

from sluiceway.store.records.base import Record

CallKind = Literal["llm", "a2a", "mcp"]
UsageSource = Literal["reported", "estimated", "none"]
Charge = Annotated[Decimal, Meta(extra={"column": "DECIMAL(38, 12)"})]
"""Wider than a cost: in dong, $40 is a million."""
ShortDigest = Annotated[int, Meta(extra={"column": "UINTEGER"})]
"""Keyed, and just long enough to tell a call from those near it."""


class Call(Record, kw_only=True):
    table = "ledger"
    holds = "costs"

    call_id: str
    run_id: str
    parent_id: str | None = None
    """The call that caused this one."""
    agent: str | None = None
    route: str | None = None
    kind: CallKind = "llm"
    model: str | None = None
    """The name that was sent upstream."""
    alias: str | None = None
    """The name that the caller asked for: a model's, or for `a2a` an agent's."""
    upstream: str | None = None
    endpoint: str | None = None
    key: str | None = None
    """The name of the key that began the run."""
    attempt: int = 1
    fallback: bool = False
    """The attempt went to a fallback of the model asked for."""
    status: int = 0
    """HTTP status; 499 where the caller left."""
    error: str | None = None
    """A short code for what went wrong, never the upstream's own words."""
    finish_reason: str | None = None
    input_tokens: int = 0
    """Cache reads and writes included."""
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    """Reasoning included."""
    reasoning_tokens: int = 0
    history_tokens: int = 0
    """The share of `input_tokens`, by length, that is earlier turns sent again."""
    cost_usd: Decimal | None = None
    """NULL where no price is known."""
    cache_savings_usd: Decimal | None = None
    usage_source: UsageSource = "none"
    inferred: bool = False
    """The run, agent or route was worked out from the wire, not tagged."""
    started_at: datetime
    duration_ms: float = 0
    first_token_ms: float | None = None
    overhead_ms: float | None = None
    """Time in the gateway before the request left it."""
    trace_id: str | None = None
    span_id: str | None = None
    parent_span_id: str | None = None
    thread: str | None = None
    """A keyed digest, as in `RunUpdate`."""
    charge: Charge | None = None
    currency: str | None = None
    """None for a tenant without `billing`, whose charge is its cost."""
    utc_offset_minutes: int | None = None
    """Of the tenant's time zone at `started_at`."""
    graph_name: str | None = None
    graph_version: str | None = None
    request_digest: ShortDigest | None = None
    """The same for a request that is sent again. This and the rest are what waste is found by."""
    exchange_digest: ShortDigest | None = None
    """Of what was new in the request, which alone gives a model call's upper half, and of the reply."""
    opening_digest: ShortDigest | None = None
    """Of the conversation's first message, instructions aside."""
    hands_off: bool = False
    """The reply says nothing, and passes the task to another agent."""
    cache_discount: float = 0
    """Dollars that a million of its uncached tokens would have saved, had they been read from the cache."""
