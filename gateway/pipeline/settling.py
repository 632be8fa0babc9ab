"""The stage that writes an attempt's ledger row and its content, once, however the attempt ends."""

import asyncio
import logging

from sluiceway.conversation.waste import note_model_call, note_tool_call
from sluiceway.gateway.attribution.recording import Write
from sluiceway.gateway.pipeline.restoring import restore
from sluiceway.gateway.pipeline.state import Attempt, Failure, NextAttemptStage, milliseconds_since
from sluiceway.metering.budgets import dollars, picodollars
from sluiceway.metering.ledger import Ledger
from sluiceway.policy.audit import write_audit
from sluiceway.policy.authority import Authority
from sluiceway.redaction.messages import raw_message
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.database import Tx
from sluiceway.store.errors import StoreUnavailable
from sluiceway.store.records.base import Json
from sluiceway.store.store import Store

log = logging.getLogger(__name__)

CALLER_LEFT = 499, "caller_left"


class Settler:
    def __init__(self, store: Store, authority: Authority, redactor: Redactor, ledger: Ledger) -> None:
        self._store = store
        self._authority = authority
        self._redactor = redactor
        self._ledger = ledger

    async def settle_on_exit(self, attempt: Attempt, proceed: NextAttemptStage) -> Failure | None:
        """The relay settles sooner where it can, so that the ledger has a call before its caller does."""
        try:
            return await proceed(attempt)
        except asyncio.CancelledError:
            await self.settle_left(attempt)
            raise
        finally:
            await self.settle(attempt, 500, "internal_error")  # does nothing once it has been settled

    async def settle_left(self, attempt: Attempt) -> None:
        await self.settle(attempt, *CALLER_LEFT, was_cut=True)

    async def settle_answered(self, attempt: Attempt) -> None:
        state, decoder = attempt.state, attempt.decoder
        if state.on_reply and not (attempt.is_settled or attempt.caller_left):
            reply = _restored(attempt, decoder.messages())
            attempt.evidence = await state.on_reply(attempt.call, reply, decoder.response_id)
        await self.settle(attempt, attempt.call.status, decoder.error)

    async def settle(self, attempt: Attempt, status: int, error: str | None, was_cut: bool = False) -> None:
        """Nothing is awaited before the write is queued, so a cancellation cannot lose it."""
        if attempt.is_settled:
            return
        attempt.is_settled = True
        call, entry, content = attempt.call, attempt.entry, None
        try:
            reply = attempt.decoder.messages() if attempt.was_sent else []
            content = self._capture(attempt, reply)
            _note_waste_digests(attempt, reply)
        except Exception as failure:  # nothing that reads the reply may lose the ledger's row
            log.error("A call's content was not captured: %s", type(failure).__name__)
        content = _both(attempt.evidence, content)
        if not attempt.target.charge(entry, may_be_billed=attempt.may_be_billed, was_cut=was_cut):
            await self._ledger.leave_open(entry, content)
            return
        call.status, call.error = CALLER_LEFT if attempt.caller_left else (status, error)
        call.duration_ms, call.finish_reason = (
            milliseconds_since(attempt.began),
            attempt.decoder.finish_reason,
        )
        await self._ledger.settle(entry, content)
        if (
            entry.hold.amount
            and call.cost_usd
            and (excess := picodollars(call.cost_usd) - entry.hold.amount) > 0
        ):
            await self._audit_excess(attempt, excess)
        await attempt.target.settled()

    def _capture(self, attempt: Attempt, said: list[Json]) -> Write | None:
        state, decoder = attempt.state, attempt.decoder
        if state.scope is None or state.scope.settings.capture == "none" or not attempt.was_sent:
            return None
        if attempt.error_body:
            reply = [{"role": "error", "content": attempt.error_body.decode(errors="replace")}]
        else:
            reply = attempt.target.scrubber.value(said, is_error=bool(decoder.error))
        if not (state.captured or reply):
            return None
        answered = [raw_message(state.scope.keys, each) for each in _restored(attempt, reply)]
        return self._redactor.capture(state.scope, attempt.call.call_id, state.captured, answered)

    async def _audit_excess(self, attempt: Attempt, excess: int) -> None:
        subject = f"{attempt.call.call_id} cost ${dollars(excess):f} over its hold"
        try:
            entry = self._authority.entry(attempt.state.caller, "hold_exceeded", subject, "budget")
            await write_audit(self._store, entry)
        except StoreUnavailable:  # the reply has been paid for, so it goes out
            log.error("%s, which could not be audited.", subject)


def _note_waste_digests(attempt: Attempt, reply: list[Json]) -> None:
    request, scope = attempt.state.request, attempt.state.scope
    if scope and request.conversation and (identity := request.identity()):
        note_model_call(attempt.call, scope.keys, identity, request.conversation.messages, reply)
    elif scope and (use := request.tool_use) and use.starts and not attempt.decoder.asks_for_input:
        # An answer that is yet to come is like no other.
        note_tool_call(attempt.call, scope.keys, use.arguments, reply or [attempt.call.call_id])


def _both(first: Write | None, second: Write | None) -> Write | None:
    def write(tx: Tx) -> None:
        for each in filter(None, (first, second)):
            each(tx)

    return write if first and second else first or second


def _restored(attempt: Attempt, reply: list[Json]) -> list[Json]:
    restorer = attempt.state.restorer
    return restore(reply, restorer, attempt.target.request.wants_json) if restorer else reply
