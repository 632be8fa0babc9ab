"""What the two transports share: the request that they are given, and the reply that they make."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

import msgspec
from multidict import CIMultiDict

from sluiceway.conversation.values import Object
from sluiceway.gateway.http.sse import Event, encode_event
from sluiceway.gateway.mcp.messages import LISTEN, Message
from sluiceway.gateway.mcp.sessions import Owned, Session
from sluiceway.gateway.mcp.settings import McpSettings
from sluiceway.gateway.upstreams.client import reply_object
from sluiceway.metering.books import LONGEST_CALL_SECONDS

KEEP_ALIVE = Event(b": open\n\n", None)

Review = Callable[[Object], Awaitable[None]]


@dataclass(slots=True)
class Exchange:
    server: str
    settings: McpSettings
    tenant: str
    owned: Owned
    message: Message
    headers: CIMultiDict[str]
    """Those of the caller's that go upstream."""
    version: str
    session: Session | None = None
    last_event_id: str | None = None
    """Set where `message` stands for an earlier request, whose stream is to be resumed."""
    can_resume: bool = False
    """The server has closed its stream, after giving an id from which the client can ask for the rest."""

    @property
    def is_listening(self) -> bool:
        return self.message.verb == "GET" or self.message.method == LISTEN

    @property
    def timeout(self) -> float:
        return LONGEST_CALL_SECONDS if self.is_listening else self.settings.timeout


class ServerReply:
    """A body or a stream of events, as the relay reads it."""

    def __init__(self, status: int, content: bytes | AsyncIterator[Event] = b"") -> None:
        self.status = status
        self.is_streaming = not isinstance(content, bytes)
        self.headers = CIMultiDict({"content-type": "application/json"} if content else {})
        self.review: Review | None = None
        """It may change a result in place, before anything else reads it."""
        self.content = content

    async def detect_stream(self, was_asked_for: bool) -> None:
        """The transport has said which it is."""

    async def whole(self) -> bytes:
        assert isinstance(self.content, bytes)
        return await self._reviewed(self.content)

    async def read(self) -> bytes:
        assert not isinstance(self.content, bytes)
        if (event := await anext(self.content, None)) is None:
            return b""
        return event.with_data(await self._reviewed(event.data)) if self.review and event.data else event.raw

    async def read_within(self, seconds: float) -> None:
        """A stream opens at once. Clients wait for its headers before they send what would fill it."""

    async def _reviewed(self, data: bytes) -> bytes:
        if not (self.review and (value := reply_object(data)) and isinstance(value.get("result"), dict)):
            return data
        await self.review(value["result"])
        return msgspec.json.encode(value)


class Transport(ABC):
    @abstractmethod
    def send(self, exchange: Exchange) -> AbstractAsyncContextManager[ServerReply]:
        """Leaving the block abandons whatever has not been answered."""


def event_of(message: Object) -> Event:
    return Event(encode_event(data := msgspec.json.encode(message), "message"), data)
