"""Reaching a stdio server that another worker runs. A server keeps state, so only one worker runs it."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable

from multidict import CIMultiDict

from sluiceway.gateway.http.sse import Event
from sluiceway.gateway.mcp.messages import Message
from sluiceway.gateway.mcp.sessions import Owned, Session
from sluiceway.gateway.mcp.settings import McpSettings
from sluiceway.gateway.mcp.transport import Exchange, ServerReply, Transport
from sluiceway.gateway.pipeline.adapters import Core
from sluiceway.policy.identity import Caller

Head = tuple[int, Session | None, bytes | None]
"""A reply's status, its session, and its body unless events follow."""


class ForwardedStdio(Transport):
    """The call is governed and charged by the worker that took it. Only the message goes to the other."""

    def __init__(self, core: Core, stdio: Transport, settings: Callable[[Caller, str], McpSettings]) -> None:
        self._core, self._stdio, self._settings = core, stdio, settings
        core.peers.handlers["stdio"] = self._answer

    def transport_for(self, caller: Caller, server: str, message: Message) -> Transport:
        """A client's answer goes by the database, which reaches a worker that is draining too."""
        is_answer = "id" in message.body and not message.method
        return self._stdio if is_answer or self._home(caller, server) == self._core.peers.number else self

    @contextlib.asynccontextmanager
    async def send(self, exchange: Exchange) -> AsyncIterator[ServerReply]:
        caller, server = exchange.owned.caller, exchange.server
        sent = caller, server, exchange.message, exchange.headers, exchange.version, exchange.session
        stream = self._core.peers.stream(self._home(caller, server), "stdio", *sent)
        async with contextlib.aclosing(stream):
            status, exchange.session, body = await anext(stream)
            yield ServerReply(status, stream if body is None else body)

    def _home(self, caller: Caller, server: str) -> int:
        return self._core.peers.home_of(f"{server} {caller.tenant}")

    async def _answer(
        self,
        caller: Caller,
        server: str,
        message: Message,
        headers: CIMultiDict[str],
        version: str,
        session: Session | None,
    ) -> AsyncGenerator[Head | Event, None]:
        core, settings = self._core, self._settings(caller, server)
        owned = Owned(core.ownership, await core.store.keyring.of(caller.tenant), caller, server)
        exchange = Exchange(server, settings, caller.tenant, owned, message, headers, version, session)
        core.peers.listeners += exchange.is_listening
        try:
            async with self._stdio.send(exchange) as reply:
                if isinstance(reply.content, bytes):
                    yield reply.status, exchange.session, reply.content
                else:
                    yield reply.status, exchange.session, None
                    async for event in reply.content:
                        yield event
        finally:
            core.peers.listeners -= exchange.is_listening
