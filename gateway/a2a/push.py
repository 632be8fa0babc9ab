"""Passing an agent's push notifications on to the address that the caller gave."""

import contextlib
import hashlib

import msgspec

from sluiceway.conversation.values import Object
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
from sluiceway.policy.identity import Tags
from sluiceway.store.errors import bad_request, not_found
from sluiceway.store.records.base import Json
from sluiceway.store.sealing import GATEWAY

DELIVERY_SECONDS = 10
NOTES = "push deliveries"


class Note(msgspec.Struct):
    """What one delivery leaves for the next, which any replica may get. An artifact can split a value."""

    decoder: Json = None
    held_back: list[tuple[tuple[str, int], Json]] = []
    failed: str = ""
    """The digest of a notice that did not get through."""
    unsent: list[bytes] = []


class PushRelay:
    def __init__(self, proxy: AgentProxy) -> None:
        self._core = proxy.core
        self._proxy = proxy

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
        request, conversation = Request(Operation.SUBSCRIBE, Dialect(REST), {}), subscription.conversation
        decoder = AgentDecoder(agent, request, conversation.restore_ids, self._proxy.scrubber(agent))
        restorer = await core.redactor.restorer(await core.authority.scope(caller))
        events = EventRestorer(restorer, decoder, wants_json=False) if restorer else None
        digest = hashlib.sha256(msgspec.json.encode(notice)).hexdigest()
        async with core.peers.lock(sealed) if events else contextlib.nullcontext():
            stored = (await core.ownership.look_up(caller, NOTES, [sealed])).own if events else {}
            note = before = msgspec.convert(stored.get(sealed, {}), Note)
            if before.failed != digest:  # read twice, its text would join what it had left held back
                note = _read(notice, decoder, events, before)
                await self._proxy.note_delivery(caller, agent, conversation, decoder.progress)
            unsent = list(note.unsent)
            try:
                while unsent:
                    await self._post(Outgoing("POST", checked_address(url), sent, unsent[0]))
                    del unsent[0]
            finally:
                after = Note(note.decoder, note.held_back, digest if unsent else "", unsent)
                if events and after != before:
                    await core.ownership.claim(caller, NOTES, [sealed], after)

    async def _post(self, request: Outgoing) -> None:
        async with self._core.upstreams.send(request, "the webhook", DELIVERY_SECONDS) as response:
            if response.status >= 400:
                raise UpstreamFailure(502, "upstream_error", f"The webhook answered {response.status}.")


def _read(notice: Object, decoder: AgentDecoder, events: EventRestorer | None, before: Note) -> Note:
    """Its `unsent` has the notice, after any held-back text that has to come before it."""
    if events and before.held_back:
        decoder.resume(before.decoder)
        for each in before.held_back:
            events.resume(*each)
    try:
        deltas = decoder.read_event(notice)
    except UpstreamFailure:
        raise bad_request("A notification must be a task, a message or an update.") from None
    decoder.rewrite(notice)
    data = msgspec.json.encode(notice)
    if events is None:
        return Note(unsent=[data])
    restored = events.restored(Event(encode_event(data), data), notice, deltas)
    held_back: Json = events.save()
    bodies = [event.data for event in EventParser().feed(restored) if event.data]
    return Note(decoder.save() if held_back else None, held_back, unsent=bodies)
