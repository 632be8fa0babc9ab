"""What the stages know of a call so far."""

import os
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from sluiceway.gateway.attribution.attributor import AttributionHook
from sluiceway.gateway.attribution.recording import Write
from sluiceway.gateway.pipeline.contract import ParsedRequest, Sink, Target
from sluiceway.metering.books import OpenCall
from sluiceway.metering.budgets import Hold, counters
from sluiceway.policy.identity import Caller
from sluiceway.redaction.messages import RawMessage
from sluiceway.redaction.replies import ReplyFilter
from sluiceway.redaction.scope import Scope
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import new_id, now
from sluiceway.store.records.calls import Call


@dataclass(slots=True)
class CallState:
    caller: Caller
    request: ParsedRequest
    sink: Sink
    began: float = field(default_factory=time.monotonic)
    reserve_tokens: Callable[[int], Awaitable[None]] | None = None
    """Set where a limit on tokens applies."""
    on_reply: AttributionHook | None = None
    targets: Sequence[Target] = ()
    scope: Scope | None = None
    """Whose text it is. None for a call of the gateway's own, which is not captured."""
    captured: Sequence[RawMessage] = ()
    """The request's messages before masking. The redactor masks them its own way."""
    restorer: ReplyFilter | None = None
    audit_denial: Callable[[], Awaitable[object]] | None = None
    """Set once a budget has refused a target. It is a denial only if no other serves the call."""
    would_be_denied: bool = False
    attempts: list["Attempt"] = field(default_factory=list)


class Attempt:
    """One try at one target, and one row of the ledger."""

    def __init__(self, state: CallState, target: Target, number: int, is_fallback: bool) -> None:
        caller, request = state.caller, target.request
        self.state = state
        self.target = target
        self.decoder = target.decoder()
        self.sink = state.sink
        self.call = Call(
            call_id=new_id("call"),
            run_id=caller.run_id,
            parent_id=caller.parent_id,
            tenant=caller.tenant,
            user_id=caller.user_id,
            thread=caller.thread_digest,
            agent=caller.agent,
            route=caller.route,
            graph_name=caller.graph,
            graph_version=caller.version,
            inferred=caller.inferred,
            key=caller.key,
            kind=request.kind,
            model=target.model,
            alias=target.alias,
            upstream=target.upstream,
            endpoint=request.endpoint,
            attempt=number,
            fallback=is_fallback,
            status=500,
            error="abandoned",
            started_at=now(),
            trace_id=caller.trace_id,
            span_id=os.urandom(8).hex() if caller.sampled else None,
            parent_span_id=caller.span_id,
        )
        self.began = time.monotonic()
        """After `started_at`, or a pause between the two would make it seem to overlap the next call."""
        self.entry = OpenCall(self.call, counters(caller.agents, caller.paying_user, self.call.started_at))
        self.hold: Hold | None = None
        """Set where a budget is enforced."""
        self.evidence: Write | None = None
        """What its reply shows of its run, to be written with its row."""
        self.was_sent = False
        self.may_be_billed = False
        self.error_body = b""
        self.caller_left = False
        self.is_settled = False


@dataclass(frozen=True, slots=True)
class Failure:
    """An attempt that the caller has seen nothing of, so that another may take its place."""

    attempt: Attempt
    status: int
    headers: dict[str, str]
    refusal: Refusal | None = None
    """Set where the upstream gave no answer of its own."""


NextCallStage = Callable[[CallState], Awaitable[None]]
NextAttemptStage = Callable[[Attempt], Awaitable[Failure | None]]


def milliseconds_since(moment: float) -> float:
    return round((time.monotonic() - moment) * 1000, 3)
