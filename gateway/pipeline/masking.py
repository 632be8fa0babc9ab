"""The stage that masks a request for its upstream, and keeps what the reply and the capture need."""

import asyncio

import msgspec

from sluiceway.gateway.http.memory import LARGE, current_reservation
from sluiceway.gateway.pipeline.state import CallState, NextCallStage
from sluiceway.policy.authority import Authority
from sluiceway.redaction.redactor import Outbound, Redactor
from sluiceway.redaction.scope import Scope
from sluiceway.store.errors import Refusal


class Masking:
    def __init__(self, authority: Authority, redactor: Redactor) -> None:
        self._authority = authority
        self._redactor = redactor

    async def mask(self, state: CallState, proceed: NextCallStage) -> None:
        scope = await self._authority.scope(state.caller)
        if scope.settings.capture == "masked":
            state.captured = state.request.messages(scope.keys)
        if scope.settings.reply == "mask":
            state.request.expect_masked_reply(scope.keys)
        is_masked = scope.settings.upstream != "allow"
        if is_masked and scope.thread is None and (thread := state.request.masking_thread(state.caller)):
            scope = msgspec.structs.replace(scope, thread=thread)
        try:
            if not state.request.is_for_tool:
                sent = await self._mask(state, scope) if is_masked else None
                state.restorer = await self._redactor.reply_filter(scope, sent)
            elif is_masked:
                await (self._restore if scope.settings.upstream == "reversible" else self._mask)(state, scope)
        except Refusal as refusal:
            await self._authority.refuse(state.caller, refusal, observable=False)
            raise
        state.scope = scope
        try:
            await proceed(state)
        finally:  # a large body counts until what was captured of it has been masked
            if state.captured and (reserved := current_reservation.get()) and reserved.size > LARGE:
                reserved.keep_for(asyncio.ensure_future(self._redactor.flush(scope.keys.tenant)))

    async def _mask(self, state: CallState, scope: Scope) -> Outbound:
        slots = await state.request.slots(state.caller)
        values = [slot.get() for slot in slots]
        masked = await self._redactor.outbound(scope, values, state.request.turns())
        if masked.changed:
            for slot, value, given in zip(slots, masked.values, values, strict=True):
                if value is not given:
                    slot.set(value)
            state.request.apply_masking()
        return masked

    async def _restore(self, state: CallState, scope: Scope) -> None:
        slots = await state.request.slots(state.caller)
        if slots and (restorer := (await self._redactor.outbound(scope, [])).restorer):
            for slot in slots:
                slot.set(restorer.value(slot.get()))
            state.request.apply_masking()
