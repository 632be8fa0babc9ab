"""Servers that speak stdio. A tenant's clients share one process, so ids are changed on the way."""

import asyncio
import contextlib
import itertools
import math
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

import msgspec

from sluiceway.conversation import values
from sluiceway.conversation.values import Object, string
from sluiceway.gateway.http.sse import Event
from sluiceway.gateway.http.streams import QUIET_SECONDS
from sluiceway.gateway.mcp import messages
from sluiceway.gateway.mcp.messages import (
    DISCOVER,
    FIRST_STATELESS,
    INITIALIZE,
    INITIALIZED,
    METHOD_NOT_FOUND,
    Message,
)
from sluiceway.gateway.mcp.processes import Process
from sluiceway.gateway.mcp.sessions import Session
from sluiceway.gateway.mcp.settings import McpSettings
from sluiceway.gateway.mcp.transport import KEEP_ALIVE, Exchange, ServerReply, Transport, event_of
from sluiceway.gateway.upstreams.client import UpstreamFailure
from sluiceway.store.errors import Refusal
from sluiceway.store.records.base import Json

SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"
STOPPED = "The gateway's process that ran this server shut down before the server had answered."
MOST_UNREAD = 1000
POLL_SECONDS = 0.25
_QUESTIONS = {"sampling/createMessage": "sampling", "elicitation/create": "elicitation"}
"""With the capability that each needs. Roots are not offered: one client's would bind all the others."""
_STATUSES = {"-32601": 404, "-32020": 400, "-32021": 400, "-32022": 400}


@dataclass(eq=False, slots=True)
class _Waiter:
    """A request that has not been answered, or a client's GET stream."""

    exchange: Exchange
    inbox: asyncio.Queue[Object | Refusal] = field(default_factory=asyncio.Queue)
    questions: dict[str, Json] = field(default_factory=dict)
    """The server's own id for each, by the one that the client was given."""
    heard_at: float = field(default_factory=time.monotonic)

    @property
    def client(self) -> object:
        return self.exchange.session.id if self.exchange.session else self

    def notify(self, message: Object) -> None:
        if self.inbox.qsize() < MOST_UNREAD:  # a slow client must not hold up the others
            self.inbox.put_nowait(message)


class _Connection:
    def __init__(self, exchange: Exchange) -> None:
        self.settings = exchange.settings
        self.failure: Refusal | None = None
        """Set once it takes no more requests."""
        self.greeting: Object = {}
        """The server's answer to `initialize`."""
        self.declined: Object | None = None
        """Its answer to `server/discover`, if it knows only the revisions with sessions."""
        self._has_served = False
        self._name = exchange.server
        self._process = Process(exchange.server, exchange.settings, exchange.tenant)
        self._ids = itertools.count(1)
        self._waiters: dict[Json, _Waiter] = {}
        self._subscribers: dict[str, set[object]] = {}
        self._used_at = time.monotonic()
        self._is_retired = False
        self._is_ready = asyncio.Event()
        self._is_over = asyncio.Event()
        self.running = asyncio.create_task(self._run(exchange.version < FIRST_STATELESS))

    @property
    def is_usable(self) -> bool:
        return not (self.failure or self._is_retired)

    @property
    def is_recent(self) -> bool:
        return time.monotonic() - self._used_at < self.settings.idle

    def retire(self) -> None:
        """End it once the requests in flight have been answered."""
        self._is_retired = True
        if all(each.exchange.is_listening for each in self._waiters.values()):
            self.stop()

    def stop(self, failure: Refusal | None = None) -> None:
        ended = f"`{self._name}` exited before it answered. The gateway's log has the cause."
        self.failure = self.failure or failure or UpstreamFailure(502, "upstream_broken", ended)
        for waiter in self._waiters.values():
            waiter.inbox.put_nowait(self.failure)
        self._is_ready.set()
        self._is_over.set()

    @contextlib.asynccontextmanager
    async def send(self, exchange: Exchange) -> AsyncIterator[ServerReply]:
        message, id_, waiter = exchange.message, next(self._ids), _Waiter(exchange)
        self._waiters[id_] = waiter
        try:
            await self._is_ready.wait()
            if self.failure:
                raise self.failure
            first = await self._begin(id_, waiter)
            if first is None or "method" in first:
                yield ServerReply(200, self._events(waiter, first))
                return
            if message.method == DISCOVER and not self._has_served and _is_unknown_method(first):
                self.declined, self._is_retired = first, True
            yield _whole(exchange, first)
        finally:
            if self._waiters.pop(id_, None) and message.is_request and self._is_ready.is_set():
                self._abandon(id_, waiter)
            self._used_at = time.monotonic()
            if self._is_retired:
                self.retire()

    def tell(self, message: Message, session: Session) -> bool:
        """Pass on a client's answer or its cancellation, if what it is about is here."""
        for id_, waiter in self._waiters.items():
            if waiter.client != session.id:
                continue
            if not message.method and str(message.id) in waiter.questions:
                self._process.write(message.body | {"id": waiter.questions.pop(str(message.id))})
                return True
            if (
                message.method == messages.CANCELLED
                and message.params.get("requestId") == waiter.exchange.message.id
            ):
                self._abandon(id_, self._waiters.pop(id_))
                waiter.inbox.put_nowait(messages.cancelled())
                return True
        return False

    async def _begin(self, id_: int, waiter: _Waiter) -> Object | None:
        """Send a request, and wait for the first message about it."""
        message = waiter.exchange.message
        if not message.is_request:
            return None
        if (known := self._answer_for_process(waiter)) is not None:
            del self._waiters[id_]
            return known | {"id": message.id}
        body = message.body | {"id": id_}
        if "progressToken" in message.meta:
            body["params"] = message.params | {"_meta": message.meta | {"progressToken": id_}}
        self._process.write(body)
        return await self._next(waiter)

    def _answer_for_process(self, waiter: _Waiter) -> Object | None:
        """The clients of a process that has a handshake share that, and its subscriptions."""
        if not self.greeting:
            return None
        message = waiter.exchange.message
        if message.method == INITIALIZE and (result := self.greeting.get("result")):
            versions = string(result, "protocolVersion"), string(message.params, "protocolVersion")
            return messages.answer(
                None, result | {"protocolVersion": min(filter(None, versions), default="")}
            )
        if message.method == "resources/subscribe":
            self._subscribers.setdefault(str(message.params.get("uri")), set()).add(waiter.client)
        elif message.method == "resources/unsubscribe":
            others = self._subscribers.get(str(message.params.get("uri")), set())
            others.discard(waiter.client)
            return messages.answer(None, {}) if others else None
        return self.greeting if "error" in self.greeting else None

    async def _events(self, waiter: _Waiter, message: Object | None) -> AsyncIterator[Event]:
        while True:
            yield event_of(message) if message else KEEP_ALIVE
            if message and "method" not in message:
                return
            message = await self._next(waiter)

    async def _next(self, waiter: _Waiter) -> Object | None:
        """None once it has been quiet for so long that a proxy might close the client's connection."""
        exchange, quiet_at = waiter.exchange, time.monotonic() + QUIET_SECONDS
        deadline = math.inf if exchange.is_listening else waiter.heard_at + exchange.timeout
        while (left := min(quiet_at, deadline) - time.monotonic()) > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(left, POLL_SECONDS) if waiter.questions else left):
                    message = await waiter.inbox.get()
                if isinstance(message, Refusal):
                    raise message
                waiter.heard_at = time.monotonic()
                return message
            if waiter.questions and exchange.session:
                for answer in await exchange.owned.take_answers(exchange.session, list(waiter.questions)):
                    self.tell(Message(body=answer), exchange.session)
        if quiet_at < deadline:
            return None
        self._is_retired = self._is_retired or not waiter.questions  # it may be stuck for good
        raise self._timed_out()

    def _timed_out(self) -> UpstreamFailure:
        message = f"`{self._name}` did not answer within {self.settings.timeout:g} s."
        return UpstreamFailure(504, "upstream_timeout", message)

    def _abandon(self, id_: int, waiter: _Waiter) -> None:
        if not self.failure:
            self._process.write(messages.notification(messages.CANCELLED, requestId=id_).body)
            for asked in waiter.questions.values():
                self._process.write(messages.error(asked, -32603, "The client has left."))

    async def _run(self, has_handshake: bool) -> None:
        try:
            async with self._process:
                reading = asyncio.create_task(self._read())
                if has_handshake:
                    params = {
                        "protocolVersion": messages.LAST_WITH_SESSIONS,
                        "capabilities": {each: {} for each in _QUESTIONS.values()},
                        "clientInfo": messages.GATEWAY_INFO,
                    }
                    self._process.write(messages.request(0, INITIALIZE, params).body)
                    try:
                        await asyncio.wait_for(self._is_ready.wait(), self.settings.timeout)
                    except TimeoutError:
                        self.stop(self._timed_out())
                self._is_ready.set()
                await self._until_unused()
            reading.cancel()
        except UpstreamFailure as failure:
            self.stop(failure)
        finally:
            self.stop()

    async def _until_unused(self) -> None:
        while not self._is_over.is_set():
            left = self.settings.idle - (0 if self._waiters else time.monotonic() - self._used_at)
            if left <= 0:
                self.stop()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._is_over.wait(), left)

    async def _read(self) -> None:
        try:
            async for message in self._process.messages():
                if "method" not in message:
                    self._take_answer(message)
                elif "id" in message:
                    self._take_question(message)
                else:
                    self._take_notification(message)
        except UpstreamFailure as failure:
            self.stop(failure)
        finally:
            self.stop()

    def _take_answer(self, message: Object) -> None:
        if message.get("id") == 0 and not self._is_ready.is_set():
            self.greeting = message
            self._process.write(messages.notification(INITIALIZED).body)
            self._is_ready.set()
        elif waiter := self._waiter(message.get("id")):
            del self._waiters[message["id"]]
            self._has_served = self._has_served or "result" in message
            _rename_subscription(message.get("result"), waiter)
            waiter.inbox.put_nowait(message | {"id": waiter.exchange.message.id})

    def _take_question(self, message: Object) -> None:
        waiter, needed = self._only_caller(), _QUESTIONS.get(str(message["method"]))
        session = waiter.exchange.session if waiter else None
        if message["method"] == "ping":
            self._process.write(messages.answer(message["id"], {}))
        elif (
            waiter and session and needed and values.field(session.params, "capabilities", needed) is not None
        ):
            waiter.questions[id_ := secrets.token_hex(8)] = message["id"]
            waiter.inbox.put_nowait(message | {"id": id_})
        else:
            reason = "The client cannot answer this." if waiter else "It is not known which client to ask."
            self._process.write(messages.error(message["id"], METHOD_NOT_FOUND, reason))

    def _take_notification(self, message: Object) -> None:
        method, params = str(message["method"]), message.get("params")
        if method == "notifications/progress":
            if waiter := self._waiter(values.field(params, "progressToken")):
                token = waiter.exchange.message.meta.get("progressToken")
                waiter.notify(message | {"params": message["params"] | {"progressToken": token}})
        elif method == messages.CANCELLED:
            # It ends a subscription, or else names a request of the server's own.
            waiter = self._waiter(id_ := values.field(params, "requestId"))
            if waiter and waiter.exchange.message.method == messages.LISTEN:
                ended = {"resultType": "complete", "_meta": {SUBSCRIPTION_KEY: id_}}
                self._take_answer(messages.answer(id_, ended))
        elif (subscription := values.field(params, "_meta", SUBSCRIPTION_KEY)) is not None:
            if waiter := self._waiter(subscription):
                _rename_subscription(params, waiter)
                waiter.notify(message)
        elif method.endswith(("/list_changed", "/resources/updated")):
            subscribers = self._subscribers.get(str(values.field(params, "uri")), ())
            for each in self._waiters.values():
                if each.exchange.message.verb == "GET" and ("list" in method or each.client in subscribers):
                    each.notify(message)
        elif waiter := self._only_caller():
            waiter.notify(message)

    def _waiter(self, id_: Json) -> _Waiter | None:
        return self._waiters.get(id_) if isinstance(id_, int) else None

    def _only_caller(self) -> _Waiter | None:
        """Stdio does not say which request a log line or a question is about, and a guess could leak it."""
        busy = [each for each in self._waiters.values() if not each.exchange.is_listening]
        return busy[-1] if len({each.client for each in busy}) == 1 else None


def _whole(exchange: Exchange, answer: Object) -> ServerReply:
    code = str(values.field(answer, "error", "code")) if exchange.version >= FIRST_STATELESS else ""
    return ServerReply(_STATUSES.get(code, 200), msgspec.json.encode(answer | {"id": exchange.message.id}))


def _is_unknown_method(answer: Object) -> bool:
    """Older servers word that in many ways, but never with the codes of the stateless revisions."""
    return "error" in answer and _STATUSES.get(str(values.field(answer, "error", "code"))) != 400


def _rename_subscription(holder: Json, waiter: _Waiter) -> None:
    if values.field(holder, "_meta", SUBSCRIPTION_KEY) is not None:
        holder["_meta"][SUBSCRIPTION_KEY] = waiter.exchange.message.id


class Stdio(Transport):
    def __init__(self) -> None:
        self._current: dict[tuple[str, str, bool], _Connection] = {}
        self._running: set[_Connection] = set()

    @contextlib.asynccontextmanager
    async def send(self, exchange: Exchange) -> AsyncIterator[ServerReply]:
        message, is_stateless = exchange.message, exchange.version >= FIRST_STATELESS
        if not (message.is_request or message.verb == "GET"):
            # The other notifications are about a client alone, and the process has many.
            if session := exchange.session:
                is_told = any(each.tell(message, session) for each in self._running)
                if "id" in message.body and not is_told:
                    await exchange.owned.leave_answer(session, message.body)
            yield ServerReply(202 if message.body else 200)
            return
        if message.verb == "GET" and not exchange.session:
            raise Refusal(405, "method_not_allowed", "A GET stream needs a session.")
        if is_stateless and message.is_request:
            messages.check_stateless(message, exchange.headers)
        # A server keeps to the kind of revision that its first request had, so each kind has a process.
        key = exchange.server, exchange.tenant, is_stateless
        connection = self._current.get(key)
        if connection and connection.declined and connection.is_recent and message.method == DISCOVER:
            yield _whole(exchange, connection.declined)  # or each new client would start a process to ask
            return
        if not (connection and connection.is_usable):
            connection = self._current[key] = _Connection(exchange)
            self._running.add(connection)
            connection.running.add_done_callback(lambda _: self._running.discard(connection))
        async with connection.send(exchange) as reply:
            if message.method == INITIALIZE and "result" in connection.greeting:
                exchange.session = await exchange.owned.begin(message.params, None)
            yield reply

    def keep_only(self, servers: Mapping[str, McpSettings]) -> None:
        for key, connection in list(self._current.items()):
            if servers.get(key[0]) != connection.settings:
                self._current.pop(key).retire()

    async def close(self) -> None:
        for each in self._running:
            each.stop(UpstreamFailure(502, "upstream_broken", STOPPED))
        await asyncio.gather(*(each.running for each in self._running))
