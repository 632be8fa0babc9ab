"""Taking an A2A request to a remote agent, through the pipeline."""

import contextlib
from collections.abc import Mapping
from typing import Protocol

from multidict import MultiMapping

from sluiceway.gateway.a2a import errors
from sluiceway.gateway.a2a.call import AgentCall, Callee
from sluiceway.gateway.a2a.card_cache import CardCache, Listing
from sluiceway.gateway.a2a.cards import published
from sluiceway.gateway.a2a.conversations import AgentConversation, Conversations
from sluiceway.gateway.a2a.dialects import PUSH_OPERATIONS, Operation
from sluiceway.gateway.a2a.hops import EndedTokens, check_hop
from sluiceway.gateway.a2a.progress import TERMINAL, Progress
from sluiceway.gateway.a2a.request import Request
from sluiceway.gateway.a2a.settings import AgentSettings
from sluiceway.gateway.a2a.subscriptions import divert, show_configs
from sluiceway.gateway.pipeline.adapters import Adapter, Core
from sluiceway.gateway.pipeline.contract import Sink
from sluiceway.gateway.upstreams.client import UpstreamFailure
from sluiceway.gateway.upstreams.scrubbing import Scrubber
from sluiceway.policy.identity import Caller
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json
from sluiceway.store.records.calls import Call
from sluiceway.store.sealing import GATEWAY


class Settings(Protocol):
    @property
    def agents(self) -> Mapping[str, AgentSettings]: ...


class AgentProxy(Adapter):
    def __init__(self, core: Core) -> None:
        super().__init__(core)
        self.agents: Mapping[str, AgentSettings] = {}
        self.conversations = Conversations(core.store, core.ownership)
        self._cards = CardCache(core.upstreams)
        self._ended = EndedTokens(core.store)
        core.authority.token_has_ended = self._ended.has_ended

    def configure(self, config: Settings) -> None:
        self.agents = config.agents

    async def listing(self, name: str) -> Listing:
        return await self._cards.find(name, self._callee(name).settings)

    def scrubber(self, name: str) -> Scrubber:
        return self._callee(name).scrubber()

    async def prepare(
        self, caller: Caller, name: str, request: Request, headers: MultiMapping[str], address: str = ""
    ) -> tuple[Caller, AgentCall]:
        """The checks that are particular to agents. `address` is this one's at the gateway, for its card."""
        authority, callee = self.core.authority, self._callee(name)
        if not authority.allows(caller, "agents", name):  # else the pipeline asks, and audits once
            await authority.require(caller, "agents", name)
        if request.is_send:
            await check_hop(authority, caller, name)
        if request.operation in PUSH_OPERATIONS:
            with contextlib.suppress(UpstreamFailure):  # the call itself will say so, and be recorded
                if (listing := await self.listing(name)).card and not listing.offers("pushNotifications"):
                    raise errors.no_push(name)
        caller, conversation = await self.conversations.join(caller, name, request)
        await divert(self.core, caller, name, request, conversation)
        keys = await self.core.store.keyring.of(GATEWAY)

        def outward(result: Json) -> bool:
            if request.operation is Operation.CARD and isinstance(result, dict) and "error" not in result:
                card = published(callee.scrubber().value(dict(result)), address)
                result.clear()
                result.update(card)
                return True
            if request.operation in PUSH_OPERATIONS:
                return show_configs(keys, name, result)
            return request.operation is not Operation.LIST and conversation.restore_ids(result)

        claimed: tuple[str | None, str | None] = None, None
        has_ended = False

        async def note(progress: Progress) -> None:
            nonlocal claimed, has_ended
            if request.is_send and claimed != (ids := (progress.task_id, progress.context_id)):
                claimed = ids
                await self.conversations.claim(caller, name, conversation, progress)
            if progress.state in TERMINAL and conversation.tokens and not has_ended:
                has_ended = True
                await self._ended.end(conversation.tokens)

        return caller, AgentCall(callee, request, headers, conversation, outward, note)

    async def call(self, caller: Caller, request: AgentCall, sink: Sink) -> Call:
        return (await self.core.pipeline.call(caller, request, sink)).call

    async def note_delivery(
        self, caller: Caller, name: str, conversation: AgentConversation, progress: Progress
    ) -> None:
        """A notice can come before the reply that names its task, and can be the only word of its end."""
        if not progress.task_id:
            return
        known = (await self.conversations.of_tasks(caller, name, [progress.task_id])).get(progress.task_id)
        if known is None:
            await self.conversations.claim_if_free(caller, name, conversation, progress.task_id)
        elif progress.state in TERMINAL:
            await self._ended.end(known.tokens)

    def _callee(self, name: str) -> Callee:
        settings = self.agents.get(name)
        if settings is None:
            raise Refusal(404, "agent_not_found", f"There is no agent `{name}` in the config.")
        return Callee(name, settings, self._cards, self.core.authority, self.conversations)
