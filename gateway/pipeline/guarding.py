"""The stages that hold a tool call for a person: in a model's reply, or on its way to its tool."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import msgspec

from sluiceway.gateway.attribution.attributor import RUN_HEADER
from sluiceway.gateway.http.errors import as_refusal
from sluiceway.gateway.pipeline import reading
from sluiceway.gateway.pipeline.contract import OfferedName
from sluiceway.gateway.pipeline.marking import Marking
from sluiceway.gateway.pipeline.restoring import restore
from sluiceway.gateway.pipeline.state import Attempt, CallState, NextCallStage
from sluiceway.gateway.pipeline.withholding import Withholding
from sluiceway.policy.authority import Authority
from sluiceway.policy.flow import (
    Flow,
    checked_subjects,
    is_in_a_run,
    subjects_of,
)
from sluiceway.policy.held_calls import HeldCalls, Wanted
from sluiceway.policy.held_rows import HeldReply
from sluiceway.policy.identity import Caller, current_caller
from sluiceway.policy.tool_calls import ToolCall, guards_tools, has_flow_rules, may_hold
from sluiceway.redaction.replies import ReplyMasker
from sluiceway.store.errors import Refusal, StoreUnavailable
from sluiceway.store.records.base import Json
from sluiceway.store.store import Store

RUN_BY_THE_PROVIDER = "The provider runs `{}` itself, so its calls cannot be held for approval."
IN_A_BATCH = "A batch cannot offer `{}`, whose calls may be held for approval."
BROKEN_OFF = "The reply broke off at a tool call that has to be approved."
DENIED = "The model called a tool that the policy denies."


@runtime_checkable
class Cancellable(Protocol):
    """A request that its caller can cancel without disconnecting."""

    async def check_wanted(self) -> None:
        """Raise if it has been cancelled."""


class Guards:
    def __init__(self, store: Store, authority: Authority) -> None:
        self._authority = authority
        self._keyring = store.keyring
        self._flow = Flow(store, authority)
        self.held = HeldCalls(store, authority)

    async def guard_reply(self, state: CallState, proceed: NextCallStage) -> None:
        """It comes before masking, since targets are compared with what the user really said."""
        caller, request = state.caller, state.request
        policy = self._authority.policy(caller.tenant)
        if not (policy.tools and guards_tools(policy)) or request.tool_use:
            return await proceed(state)
        identity, marking = _identity(state), Marking(self._flow, policy, state)
        if identity or request.asks_an_agent:
            await marking.enter(await self._keyring.of(caller.tenant))
        hosted = [each for each in request.offered_tools() if each.is_hosted]
        await self._refuse_unholdable(caller, hosted, marking.source is not None, RUN_BY_THE_PROVIDER)
        if identity is None or caller.checks_calls:
            return await proceed(state)
        state.sink = sink = Withholding(state, keeps_end=marking.source is not None)
        if held := await self.held.reply_to(caller, identity):
            current_caller.set(msgspec.structs.replace(caller, run_id=held.headers[RUN_HEADER]))
            for tool in held.tools:
                await self._authority.require(caller, "tools", tool)
            state.attempts.append(_standing_for(state, held))
            await sink.start(held.status, held.headers)
            sink.chunks.append(held.data)
        else:
            await proceed(state)
        try:
            if not held and sink.status < 300 and (sink.withholds or marking.source):
                held = await self._review(state, sink, identity, marking)
            if held:
                await self.held.release(caller, identity, held, sink.pulse)
        except (Refusal, StoreUnavailable) as error:
            return await sink.refuse(as_refusal(error))
        return await sink.flush()

    async def guard_use(self, state: CallState, proceed: NextCallStage) -> None:
        """It comes after masking, which gives a tool's arguments their real values."""
        caller, use = state.caller, state.request.tool_use
        if use is None or not guards_tools(self._authority.policy(caller.tenant)):
            return await proceed(state)
        rules = self._flow.rules(caller, use.name, server=use.server)
        call = ToolCall(use.name, use.arguments, server=use.server)
        subjects, approval = subjects_of(caller, is_in_a_run(caller)), None
        if use.starts and may_hold(rules) and not caller.checks_calls:
            was_seen = bool(await self._flow.source(caller, checked_subjects(caller, call, rules)))
            # An inferred run may be another's that waits for an equal call.
            has_passed = was_seen and (caller.inferred or not is_in_a_run(caller))
            if reasons := await self._flow.reasons(
                caller, [] if has_passed else subjects, call, was_seen=was_seen
            ):
                approval = await self.held.hold(caller, Wanted(call, reasons))
                pulse = state.request.check_wanted if isinstance(state.request, Cancellable) else None
                await self.held.use(caller, approval, pulse)
        if rules.untrusted:  # before it is sent, as progress and errors carry text too
            await self._flow.mark(caller, subjects, use.name)
        if approval is None:
            return await proceed(state)
        # Kept back, so that the next round of a call that asks for input finds its approval again.
        state.sink = sink = Withholding(state, keeps_end=True)
        try:
            await proceed(state)
        except Refusal:
            if not any(each.was_sent for each in state.attempts):
                await self.held.give_back(caller, approval)
            raise
        if state.attempts[-1].decoder.asks_for_input:
            await self.held.give_back(caller, approval)
        return await sink.flush()

    async def check_unattended(self, state: CallState, proceed: NextCallStage) -> None:
        """A request in a batch is answered when nobody is there to hold its calls."""
        if guards_tools(self._authority.policy(state.caller.tenant)):
            await self._refuse_unholdable(state.caller, state.request.offered_tools(), True, IN_A_BATCH)
        await proceed(state)

    async def _refuse_unholdable(
        self, caller: Caller, tools: Sequence[OfferedName], is_marked: bool, why: str
    ) -> None:
        policy = self._authority.policy(caller.tenant)
        checks_targets = is_marked and policy.flow == "enforce" and has_flow_rules(policy)
        for tool in tools:
            rules = self._flow.rules(caller, tool.name, tool.kind)
            if rules.approval is True or (checks_targets and rules.targets is not None):
                label = await self._authority.label(caller.tenant, tool.kind)
                refusal = Refusal(403, "permission_denied", why.format(label), rule=f"tools.{label}")
                await self._authority.refuse(caller, refusal, f"tools:{label}", observable=False)

    async def _review(
        self, state: CallState, sink: Withholding, identity: bytes, marking: Marking
    ) -> HeldReply | None:
        """Check a finished reply's calls, and hold the reply if need be."""
        caller, attempt = state.caller, state.attempts[-1]
        reply = _with_real_values(state, attempt.decoder.messages())
        calls = list(reading.calls_in(reply, state.request.offered_tools()))
        if attempt.decoder.has_calls and not calls:
            raise Refusal(502, "upstream_broken", "The reply has a tool call that cannot be checked.")
        await marking.before_check(reply)
        checked = [Wanted(each, await self._flow.reasons(caller, marking.subjects, each)) for each in calls]
        if (wanted := [each for each in checked if each.reasons]) and (error := attempt.call.error):
            message = DENIED if error == "permission_denied" else BROKEN_OFF
            raise Refusal(attempt.call.status if attempt.call.status >= 400 else 502, error, message)
        await marking.after_check(reply, calls, passed=not wanted)
        if not wanted:
            return None
        tools = [each.call.kind or each.call.tool for each in wanted]
        whole = HeldReply(sink.status, sink.headers, b"".join(sink.chunks), tools)
        return await self.held.hold_reply(caller, identity, _asked(state) or identity, whole, wanted)


def _identity(state: CallState) -> bytes | None:
    """A run that is inferred, or taken from a trace, may differ when the same request is sent again."""
    caller, identity = state.caller, state.request.identity()
    run = caller.run_id if caller.run_proven else state.request.headers.get(RUN_HEADER)
    return identity and msgspec.json.encode((run, caller.thread_digest)) + identity


def _asked(state: CallState) -> bytes | None:
    """What stays the same if the app starts its run again, and tells one conversation from another."""
    if (conversation := state.request.conversation) is None:
        return None
    said = list(reading.said_in(conversation.messages, ("user",)))
    return msgspec.json.encode((said, conversation.previous_response, state.caller.thread_digest))


def _with_real_values(state: CallState, reply: list[Json]) -> list[Json]:
    restorer = state.restorer.restorer if isinstance(state.restorer, ReplyMasker) else state.restorer
    return restore(reply, restorer, state.request.wants_json) if restorer else reply


def _standing_for(state: CallState, held: HeldReply) -> Attempt:
    """The attempt that made a held reply. The ledger has had it since then."""
    attempt = Attempt(state, state.targets[0], 1, False)
    attempt.call.call_id, attempt.call.status = held.headers["x-sluiceway-call"], held.status
    attempt.call.error = None
    return attempt
