"""Passing an agent's push notifications on to the address that the caller gave."""

from collections.abc import AsyncGenerator

import msgspec
from cachetools import LRUCache

from sluiceway.conversation.values import Object
from sluiceway.gateway.a2a.conversations import Conversation
from sluiceway.gateway.a2a.decoder import AgentDecoder
from sluiceway.gateway.a2a.dialects import REST, Dialect, Operation
from sluiceway.gateway.a2a.proxy import AgentProxy
from sluiceway.gateway.a2a.request import Request
from sluiceway.gateway.a2a.subscriptions import checked_address, credentials, opened
from sluiceway.gateway.http.json import parse_object
from sluiceway.gateway.http.sse import Event, EventParser, encode_event
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.pipeline.restoring import EventRestorer
from sluiceway.gateway.upstreams.client import Outgoing, UpstreamFailure
from sluiceway.policy.identity import Caller, Tags
from sluiceway.store.errors import bad_request, not_found
from sluiceway.store.sealing import GATEWAY

DELIVERY_SECONDS = 10
OPEN_ARTIFACT_BYTES = 8 << 20


class PushRelay:
    def __init__(self, proxy: AgentProxy) -> None:
        self._core = proxy.core
        self._proxy = proxy
        self._open = LRUCache[str, tuple[AgentDecoder, EventRestorer, int]](OPEN_ARTIFACT_BYTES, _weight)
        """By address, the tasks under way, whose artifacts may split a placeholder between deliveries."""
        self._failed = LRUCache[str, tuple[bytes, list[bytes], int]](OPEN_ARTIFACT_BYTES, _weight)
        """By address, a notice that did not get through and what is left to send for it."""
        self._core.peers.handlers["push"] = self._pass_on

    async def deliver(self, agent: str, sealed: str, http: Http) -> None:
        """Pass an agent's notice on, as a reply would be: with the caller's own ids and values."""
        core = self._core
        subscription = opened(await core.store.keyring.of(GATEWAY), agent, sealed)
        if subscription is None or agent not in self._proxy.agents:
            raise not_found("subscription")
        caller = await core.authority.identify(subscription.subscriber, Tags())
        url = subscription.config["url"]
        await core.authority.require(caller, "agents", agent)
        await core.authority.require(caller, "webhooks", checked_address(url))
        http.tenant = caller.tenant
        notice = parse_object(await http.body())
        sent = credentials(subscription.config) | {
            "content-type": http.headers.get("content-type", "application/json")
        }
        # One worker takes all that comes to an address, since it keeps what is held back.
        await core.peers.call(core.peers.home_of(sealed), "push", caller, agent, sealed, notice, sent)

    async def _pass_on(
        self, caller: Caller, agent: str, sealed: str, notice: Object, sent: dict[str, str]
    ) -> AsyncGenerator[None, None]:
        subscription = opened(await self._core.store.keyring.of(GATEWAY), agent, sealed)
        assert subscription
        url = subscription.config["url"]
        given, failed = msgspec.json.encode(notice), self._failed.get(sealed)
        if failed and failed[0] == given:  # read twice, its text would join what it had left held back
            bodies = failed[1]
        else:
            bodies = await self._restored(caller, agent, sealed, subscription.conversation, notice)
        self._failed.pop(sealed, None)
        for at, body in enumerate(bodies):
            try:
                await self._post(Outgoing("POST", checked_address(url), sent, body))
            except UpstreamFailure:
                self._failed[sealed] = given, bodies[at:], sum(map(len, (given, *bodies)))
                raise
        yield

    async def _post(self, request: Outgoing) -> None:
        async with self._core.upstreams.send(request, "the webhook", DELIVERY_SECONDS) as response:
            if response.status >= 400:
                raise UpstreamFailure(502, "upstream_error", f"The webhook answered {response.status}.")

    async def _restored(
        self, caller: Caller, agent: str, sealed: str, conversation: Conversation, notice: Object
    ) -> list[bytes]:
        """The notice, after any held-back text that has to come before it."""
        core = self._core
        request = Request(Operation.SUBSCRIBE, Dialect(REST), {})
        decoder = AgentDecoder(agent, request, conversation.show, self._proxy.scrubber(agent))
        events, size = None, 0
        if earlier := self._open.get(sealed):
            decoder, events, size = earlier
        elif restorer := await core.redactor.restorer(await core.authority.scope(caller)):
            events = EventRestorer(restorer, decoder, wants_json=False)
        try:
            deltas = decoder.read_event(notice)
        except UpstreamFailure:
            raise bad_request("A notification must be a task, a message or an update.") from None
        decoder.rewrite(notice)
        bodies = [data := msgspec.json.encode(notice)]
        if events:
            restored = events.restored(Event(encode_event(data), data), notice, deltas)
            bodies = [event.data for event in EventParser().feed(restored) if event.data]
            self._open.pop(sealed, None)
            if not decoder.is_whole() and size + len(data) < OPEN_ARTIFACT_BYTES:
                self._open[sealed] = decoder, events, size + len(data)
        await self._proxy.note_delivery(caller, agent, conversation, decoder.progress)
        return bodies


def _weight(kept: tuple[object, object, int]) -> int:
    return min(1000 + kept[2], OPEN_ARTIFACT_BYTES)
