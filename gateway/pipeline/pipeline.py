"""The stages that every call takes, whatever its protocol, and whether it came over HTTP or from a graph."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from sluiceway.gateway.attribution.attributor import RunAttributor
from sluiceway.gateway.attribution.threads import ThreadTagger
from sluiceway.gateway.pipeline.contract import ParsedRequest, Sink
from sluiceway.gateway.pipeline.guarding import Guards
from sluiceway.gateway.pipeline.holds import Holds
from sluiceway.gateway.pipeline.limiting import Limiter, limit_tokens
from sluiceway.gateway.pipeline.masking import Masking
from sluiceway.gateway.pipeline.relay import Sender
from sluiceway.gateway.pipeline.retrying import Retrying
from sluiceway.gateway.pipeline.settling import Settler
from sluiceway.gateway.pipeline.sinks import Discard
from sluiceway.gateway.pipeline.state import Attempt, CallState, NextCallStage
from sluiceway.gateway.upstreams.client import Upstreams
from sluiceway.metering.ledger import Ledger
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller, current_caller
from sluiceway.policy.tool_calls import spellings
from sluiceway.redaction.redactor import Redactor
from sluiceway.store.errors import Refusal
from sluiceway.store.store import Store

Stage = Callable[..., Awaitable[Any]]
"""It takes the call or the attempt, and the rest of the stages as `proceed`."""


class Pipeline:
    def __init__(
        self,
        store: Store,
        authority: Authority,
        redactor: Redactor,
        ledger: Ledger,
        upstreams: Upstreams,
        limiter: Limiter,
        attributor: RunAttributor,
    ) -> None:
        self._authority = authority
        self._attributor = attributor
        self._threads = ThreadTagger(store)
        settler = Settler(store, authority, redactor, ledger)
        self._holds = holds = Holds(authority, ledger, settler)
        masking = Masking(authority, redactor)
        self.guards = guards = Guards(store, authority)
        self._preparing = _chain(self._authorize, guards.check_unattended, masking.mask, _stop)
        self.is_capped = holds.is_capped
        self._stages = _chain(
            # Once for each call:
            limiter.limit,
            self._attribute,
            self._authorize,
            limit_tokens,
            self._tag_thread,
            guards.guard_reply,
            masking.mask,
            guards.guard_use,
            Retrying(holds).try_each_target,
            # Once for each attempt:
            holds.hold,
            holds.outlast_caller,
            settler.settle_on_exit,
            Sender(upstreams, settler).send,
        )

    async def call(self, caller: Caller, request: ParsedRequest, sink: Sink) -> Attempt:
        """Serve a request into `sink`. A `Refusal` is raised only while nothing has been sent."""
        state = CallState(caller, request, sink)
        try:
            await self._stages(state)
            return state.attempts[-1]
        finally:  # each refers back to the state, and such a cycle would keep the body until a collection
            state.attempts = []

    async def prepare(self, caller: Caller, request: ParsedRequest) -> CallState:
        """Authorize and mask a request that will be sent as a part of another, such as a batch."""
        await self._preparing(state := CallState(caller, request, Discard()))
        return state

    async def close(self) -> None:
        await self._holds.close()
        await self._authority.denials.close()

    async def _attribute(self, state: CallState, proceed: NextCallStage) -> None:
        """Place an untagged call in its run."""
        on_failure = None
        if conversation := state.request.conversation:
            placed = await self._attributor.place(state.caller, conversation, state.request.headers)
            state.caller, state.on_reply, on_failure = placed
        elif (use := state.request.tool_use) and use.starts:
            names = spellings(use.name, use.server)
            state.caller = await self._attributor.place_tool_call(state.caller, names, use.arguments)
        current_caller.set(state.caller)
        try:
            await proceed(state)
        except Refusal:
            if on_failure:
                await on_failure()
            raise
        if on_failure and state.attempts[-1].call.error:
            await on_failure()

    async def _authorize(self, state: CallState, proceed: NextCallStage) -> None:
        await self._authority.require_all(state.caller, state.request.permissions())
        state.caller, state.targets = await state.request.authorize(state.caller)
        current_caller.set(state.caller)
        await proceed(state)

    async def _tag_thread(self, state: CallState, proceed: NextCallStage) -> None:
        state.caller = await self._threads.tag(state.caller, state.request.headers, state.request.thread)
        await proceed(state)


async def _stop(state: CallState) -> None:
    pass


def _chain(*stages: Stage) -> Stage:
    return functools.reduce(lambda rest, stage: functools.partial(stage, proceed=rest), reversed(stages))
