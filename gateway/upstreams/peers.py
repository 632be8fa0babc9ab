"""Calling the other workers of one `serve`, for what lives in the memory of just one of them.

Each worker has an inbox, which is a socket pair with no name. A call sends one end of a new pair to it. So
only the workers can reach one another, which is what makes pickle safe here. An inbox outlives its worker,
and a call to one that has died waits for its replacement.
"""

import asyncio
import contextlib
import logging
import pickle
import socket
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from sluiceway.gateway.upstreams.client import UpstreamFailure
from sluiceway.store.errors import Refusal

log = logging.getLogger(__name__)

FIRST = 0
PEER = b"p"
"""Marks a socket in an inbox as another worker's."""

Handler = Callable[..., AsyncGenerator[Any, None]]


class Peers:
    def __init__(self, number: int = FIRST, inboxes: Sequence[socket.socket] = ()) -> None:
        self.number = number
        self.others = [each for each in range(len(inboxes)) if each != number]
        self.handlers: dict[str, Handler] = {"lock": self._hold}
        """Every worker has the same ones."""
        self.listeners = 0
        """How many of the calls being answered never end, so that a drain must not wait for them."""
        self._inboxes = inboxes
        self._locks = WeakValueDictionary[str, asyncio.Lock]()

    @property
    def is_first(self) -> bool:
        """The first worker does the work that is needed only once."""
        return self.number == FIRST

    def home_of(self, key: str) -> int:
        return zlib.crc32(key.encode(errors="replace")) % (len(self.others) + 1)

    def stream(self, number: int, name: str, *arguments: object) -> AsyncGenerator[Any, None]:
        """What a handler yields in that worker. Closing the stream cancels the handler."""
        if number == self.number:
            return self.handlers[name](*arguments)
        return self._stream(self._inboxes[number], name, arguments)

    async def call(self, number: int, name: str, *arguments: object) -> Any:
        """For a handler that yields once."""
        [answer] = [each async for each in self.stream(number, name, *arguments)]
        return answer

    @contextlib.asynccontextmanager
    async def lock(self, name: str) -> AsyncIterator[None]:
        """Held against every worker, until the block ends or its holder dies."""
        async with contextlib.aclosing(self.stream(self.home_of(name), "lock", name)) as holding:
            await anext(holding)
            yield

    async def answer(self, connection: socket.socket) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=connection)
        with contextlib.closing(writer), contextlib.suppress(EOFError, ConnectionError):
            work = asyncio.create_task(self._run(writer, *await _receive(reader)))
            try:
                await reader.read()  # until the caller has had enough
            finally:
                work.cancel()

    async def _hold(self, name: str) -> AsyncGenerator[None, None]:
        async with self._locks.setdefault(name, asyncio.Lock()):
            yield
            await asyncio.Event().wait()

    async def _run(self, writer: asyncio.StreamWriter, name: str, arguments: tuple[object, ...]) -> None:
        with contextlib.closing(writer), contextlib.suppress(ConnectionError):
            try:
                async with contextlib.aclosing(self.handlers[name](*arguments)) as items:
                    async for item in items:
                        await _send(writer, "item", item)
            except Refusal as refusal:
                await _send(writer, "refusal", (type(refusal), vars(refusal)))
            except ConnectionError:
                raise
            except Exception:
                log.exception("Another worker's call of `%s` failed.", name)
            else:
                await _send(writer, "end", None)

    async def _stream(self, inbox: socket.socket, name: str, arguments: object) -> AsyncGenerator[Any, None]:
        try:
            reader, writer = await _connect(inbox)
            with contextlib.closing(writer):
                await _send(writer, name, arguments)
                while (message := await _receive(reader))[0] == "item":
                    yield message[1]
        except (EOFError, OSError) as error:
            lost = "The gateway's worker that had this request ended before it answered."
            raise UpstreamFailure(502, "upstream_broken", lost) from error
        if message[0] == "refusal":
            kind, fields = message[1]
            refusal = kind.__new__(kind, fields["message"])
            vars(refusal).update(fields)
            raise refusal


async def _connect(inbox: socket.socket) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
    while True:
        ours, theirs = socket.socketpair()
        with ours, theirs, contextlib.suppress(BlockingIOError):
            socket.send_fds(inbox, [PEER], [theirs.fileno()])
            return await asyncio.open_unix_connection(sock=ours.dup())
        await asyncio.sleep(0.02)  # the inbox is full


async def _send(writer: asyncio.StreamWriter, kind: str, value: object) -> None:
    if writer.is_closing():
        raise ConnectionResetError
    data = pickle.dumps((kind, value))
    writer.writelines([len(data).to_bytes(8), data])
    await writer.drain()


async def _receive(reader: asyncio.StreamReader) -> Any:
    return pickle.loads(await reader.readexactly(int.from_bytes(await reader.readexactly(8))))
