"""Where the reply goes when the caller is in this process, or has left."""

from collections.abc import Awaitable, Callable

from sluiceway.conversation.values import Object
from sluiceway.gateway.http.sse import EventParser
from sluiceway.gateway.pipeline.contract import Sink
from sluiceway.gateway.upstreams.client import reply_object


class Discard:
    async def start(self, status: int, headers: dict[str, str]) -> None:
        pass

    async def send(self, data: bytes) -> None:
        pass


class Buffer:
    """Keeps a small reply, for a route that has to see it first."""

    def __init__(self) -> None:
        self.status, self.data = 0, b""
        self.headers: dict[str, str] = {}

    async def start(self, status: int, headers: dict[str, str]) -> None:
        self.status, self.headers = status, headers

    async def send(self, data: bytes) -> None:
        self.data += data

    async def pass_to(self, sink: Sink) -> None:
        await sink.start(self.status, self.headers | {"content-length": str(len(self.data))})
        await sink.send(self.data)


class Gatherer:
    def __init__(self, take: Callable[[Object], Awaitable[None]]) -> None:
        """`take` gets the body or each event."""
        self.status, self.is_stream = 0, False
        self.headers: dict[str, str] = {}
        self._take = take
        self._parser = EventParser()

    async def start(self, status: int, headers: dict[str, str]) -> None:
        self.status, self.headers, self.is_stream = status, headers, "content-length" not in headers

    async def send(self, data: bytes) -> None:
        for source in [event.data for event in self._parser.feed(data)] if self.is_stream else [data]:
            if source and (value := reply_object(source)) is not None:
                await self._take(value)
