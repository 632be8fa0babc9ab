"""A call to a remote agent, as the pipeline sees it."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

import msgspec
from multidict import MultiMapping

from sluiceway.gateway.a2a import errors, hops
from sluiceway.gateway.a2a.card_cache import CardCache
from sluiceway.gateway.a2a.conversations import AgentConversation, Conversations
from sluiceway.gateway.a2a.decoder import AgentDecoder
from sluiceway.gateway.a2a.dialects import Operation
from sluiceway.gateway.a2a.parts import parts_of, slots_of, text_of
from sluiceway.gateway.a2a.progress import Progress
from sluiceway.gateway.a2a.request import Request
from sluiceway.gateway.a2a.settings import AgentSettings
from sluiceway.gateway.http.sse import json_event
from sluiceway.gateway.pipeline.contract import ParsedRequest, Target
from sluiceway.gateway.pipeline.slots import Slot
from sluiceway.gateway.upstreams.client import Outgoing, passed_on, reply_object, traceparent
from sluiceway.gateway.upstreams.scrubbing import Scrubber
from sluiceway.metering.budgets import Hold
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller
from sluiceway.redaction.messages import RawMessage, raw_message
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json
from sluiceway.store.records.calls import Call
from sluiceway.store.sealing import TenantKeys

TOKEN_HEADER = "x-sluiceway-token"
PASSED_HEADERS = ("a2a-version", "a2a-extensions", "x-a2a-extensions", "accept", "last-event-id")


@dataclass(frozen=True, slots=True)
class Callee:
    name: str
    settings: AgentSettings
    cards: CardCache
    authority: Authority
    conversations: Conversations

    def scrubber(self) -> Scrubber:
        return Scrubber((), self.settings.own_headers(), (self.settings.url, self.settings.card or ""))


class AgentCall(ParsedRequest):
    kind = "a2a"
    returned_headers = ("a2a-extensions", "x-a2a-extensions")

    def __init__(
        self,
        callee: Callee,
        request: Request,
        headers: MultiMapping[str],
        continued: AgentConversation,
        outward: Callable[[Json], bool],
        on_progress: Callable[[Progress], Awaitable[None]],
    ) -> None:
        self.callee, self.parsed, self.headers, self.continued = callee, request, headers, continued
        self.thread = continued.chosen.get(continued.thread, continued.thread)
        self.outward, self.on_progress = outward, on_progress
        self.endpoint, self.starts_work = request.operation.method, request.is_send
        self.asks_an_agent = request.is_send
        self.streams = request.operation in (Operation.STREAM, Operation.SUBSCRIBE)
        if request.is_send or request.operation is Operation.SET_PUSH:
            self.is_repeatable = callee.settings.idempotent

    async def authorize(self, caller: Caller) -> tuple[Caller, Sequence[Target]]:
        """A task that an agent gave to two tenants is open to neither."""
        callee, named = self.callee, self.parsed.task_ids()
        await callee.authority.require(caller, "agents", callee.name)
        if len(await callee.conversations.of_tasks(caller, callee.name, named)) < len(named):
            refusal = errors.task_not_found()
            refusal.rule = "ownership"
            await callee.authority.refuse(caller, refusal, "task", observable=False)
        return caller, [_AgentTarget(self, caller, await callee.authority.label(caller.tenant, callee.name))]

    def messages(self, keys: TenantKeys) -> Sequence[RawMessage]:
        if not self.parsed.is_send:
            return []
        message = self.parsed.message
        metadata = [each["metadata"] for each in (self.parsed.params, message) if each.get("metadata")]
        said: dict[str, Json] = {"role": "user", "content": text_of(parts_of(message))}
        return [raw_message(keys, said | {"metadata": metadata} if metadata else said)]

    async def slots(self, caller: Caller) -> list[Slot]:
        return slots_of(self.parsed)

    def error_event(self, refusal: Refusal) -> bytes:
        return json_event(errors.worded(refusal, self.parsed.dialect, self.parsed.id), "error")


class _AgentTarget(Target):
    request: AgentCall

    def __init__(self, request: AgentCall, caller: Caller, alias: str) -> None:
        callee = request.callee
        self.request = request
        self.alias = alias
        self.upstream = callee.name
        self.scrubber = callee.scrubber()
        self.timeout, self.retries = callee.settings.timeout, callee.settings.retries
        self._caller = caller

    async def encode(self, call: Call, hold: Hold | None) -> Outgoing:
        caller, callee, request = self._caller, self.request.callee, self.request.parsed
        interface = (await callee.cards.find(callee.name, callee.settings)).interface(request.dialect)
        url, body = request.encoded(interface.url, interface.routing)
        seconds = hops.GRACE_SECONDS + (callee.settings.task_timeout if request.is_send else 0)
        token = await callee.authority.token_for(hops.holder(caller, callee.name, call), seconds)
        if request.is_send:
            self.request.continued.tokens[call.call_id] = time.time() + seconds
        headers = passed_on(self.request.headers, PASSED_HEADERS)
        if caller.trace_id:
            headers["traceparent"] = traceparent(caller, call)
        if caller.tracestate:
            headers["tracestate"] = caller.tracestate
        if body is not None:
            headers["content-type"] = "application/json"
        headers.update(callee.settings.own_headers() | {TOKEN_HEADER: token})
        return Outgoing(request.verb, url, headers, body)

    def decoder(self) -> AgentDecoder:
        self._decoder = AgentDecoder(self.upstream, self.request.parsed, self.request.outward, self.scrubber)
        return self._decoder

    async def authorize_reply(self, call: Call) -> None:
        await self.request.on_progress(self._decoder.progress)

    def reword(self, status: int, headers: dict[str, str], error: bytes) -> tuple[int, bytes]:
        request = self.request.parsed
        if errors.is_error(reply_object(error), request.dialect):
            return status, error
        message = f"`{self.upstream}` answered with status {status}."
        if status in (404, 405):
            message += f" Check its URL, and that it serves {request.dialect.binding}."
        status = status if status == 429 else 502  # its 401 or 404 is about the gateway, not the caller
        headers["content-type"] = "application/json"
        worded = errors.worded(Refusal(status, "upstream_error", message), request.dialect, request.id)
        return status, msgspec.json.encode(worded)
