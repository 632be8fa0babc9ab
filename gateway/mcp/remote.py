"""Servers that speak streamable HTTP."""

import contextlib
from collections.abc import AsyncIterator

from sluiceway.gateway.http.sse import Event, EventParser, encode_event
from sluiceway.gateway.mcp import messages
from sluiceway.gateway.mcp.messages import INITIALIZE, INITIALIZED, SESSION_HEADER, VERSION_HEADER, Message
from sluiceway.gateway.mcp.sessions import Session
from sluiceway.gateway.mcp.transport import KEEP_ALIVE, Exchange, ServerReply, Transport
from sluiceway.gateway.upstreams.client import Outgoing, Reply, UpstreamFailure, Upstreams
from sluiceway.gateway.upstreams.peers import Peers

EVENT_ID = "mcp event"


class Remote(Transport):
    def __init__(self, upstreams: Upstreams, peers: Peers) -> None:
        self._upstreams = upstreams
        self._peers = peers

    @contextlib.asynccontextmanager
    async def send(self, exchange: Exchange) -> AsyncIterator[ServerReply]:
        message, session = exchange.message, exchange.session
        async with contextlib.AsyncExitStack() as stack:
            reply = await self._request(stack, exchange, message, exchange.last_event_id)
            body = await _body(reply)
            # A server that does not know the session has not acted on the request.
            if session and not exchange.last_event_id and _has_lost_session(message, reply.status, body):
                await stack.aclose()
                await self._renew(exchange, session)
                reply = await self._request(stack, exchange, message)
                body = await _body(reply)
            made = ServerReply(reply.status, _events(exchange, reply) if body is None else body)
            if pause := reply.headers.get("retry-after"):
                made.headers["retry-after"] = pause
            if message.method == INITIALIZE and (upstream_id := reply.headers.get(SESSION_HEADER)):
                exchange.session = await exchange.owned.begin(message.params, upstream_id)
            yield made

    async def _request(
        self, stack: contextlib.AsyncExitStack, exchange: Exchange, message: Message, after: str | None = None
    ) -> Reply:
        headers = exchange.headers.copy()
        if message is not exchange.message:  # one of the gateway's own
            headers.clear()
            headers[VERSION_HEADER] = exchange.version
        verb, body = ("GET", None) if after else (message.verb, message.encoded())
        headers["accept"] = "text/event-stream" if verb == "GET" else "application/json, text/event-stream"
        if body:
            headers["content-type"] = "application/json"
        if after:
            headers["last-event-id"] = after
        if exchange.session and exchange.session.upstream_id and message.method != INITIALIZE:
            headers[SESSION_HEADER] = exchange.session.upstream_id
        headers.update(exchange.settings.own_headers(exchange.tenant))
        request = Outgoing(verb, exchange.settings.url or "", headers, body)
        sending = self._upstreams.send(request, exchange.server, exchange.timeout)
        return await stack.enter_async_context(sending)

    async def _renew(self, exchange: Exchange, lost: Session) -> None:
        async with self._peers.lock(lost.id), contextlib.AsyncExitStack() as stack:
            session = exchange.session = await exchange.owned.session(lost.id)
            if session.upstream_id != lost.upstream_id:  # another request has renewed it
                return
            reply = await self._request(stack, exchange, messages.request(0, INITIALIZE, session.params))
            await reply.whole()
            if reply.status != 200:
                message = f"`{exchange.server}` lost the session, and did not open another."
                raise UpstreamFailure(502, "upstream_error", message)
            session.upstream_id = reply.headers.get(SESSION_HEADER)
            await self._request(stack, exchange, messages.notification(INITIALIZED))
            await exchange.owned.save(session)


async def _events(exchange: Exchange, reply: Reply) -> AsyncIterator[Event]:
    if exchange.message.verb == "GET":
        yield KEEP_ALIVE
    parser, has_ids = EventParser(), bool(exchange.last_event_id)
    async for chunk in reply.chunks():
        for event in parser.feed(chunk):
            if id_ := event.field(b"id"):
                event, has_ids = _with_sealed_id(exchange, event, id_.decode(errors="replace")), True
            yield event
    if (rest := parser.rest()) and rest.data:
        yield Event(encode_event(rest.data), rest.data)
    exchange.can_resume = has_ids


async def _body(reply: Reply) -> bytes | None:
    """None for a stream."""
    if reply.status == 200 and "event-stream" in reply.headers.get("content-type", ""):
        reply.expect_stream()
        return None
    return await reply.whole()


def _has_lost_session(message: Message, status: int, body: bytes | None) -> bool:
    """The specification says 404. Servers also say 400, 401 or 410, and some answer every GET with 404."""
    if status in (400, 401, 404, 410) and b"session" in (body or b"").lower():
        return message.is_request or message.verb == "GET"
    return status in (404, 410) and message.is_request


def _with_sealed_id(exchange: Exchange, event: Event, id_: str) -> Event:
    """A server may replay any stream to whoever names it. The seal also says which request it answers."""
    message = exchange.message
    about = {"name": message.name} if message.method == messages.CALL else {}
    if message.method in messages.TASK_METHODS:
        about = {"taskId": message.name}
    sealed = exchange.owned.seal((id_, message.id, message.method, about), EVENT_ID)
    lines = [line for line in event.raw.splitlines() if line and not line.startswith(b"id:")]
    return Event(b"\n".join([b"id: " + sealed.encode(), *lines, b"\n"]), event.data)
