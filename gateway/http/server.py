"""Serving a gateway with uvicorn."""

import asyncio
import contextlib
import errno
import os
import socket
import stat
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sluiceway.gateway.gateway import Gateway
from sluiceway.gateway.http.app import create_app
from sluiceway.gateway.http.wire import LARGEST_HEADERS
from sluiceway.store.errors import SluicewayError

DRAIN_SECONDS = 25
KEEP_ALIVE_SECONDS = 75
BACKLOG = 4096


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise SluicewayError(
                f"Port {port} on {host} is already in use. Choose another with --port."
            ) from None
        raise SluicewayError(f"Cannot listen on {host}:{port}: {error.strerror}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
    return listener


def listen_on_path(path: Path) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX)
    try:
        if path.exists() and stat.S_ISSOCK(path.stat().st_mode):
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(os.fspath(path)) == errno.ECONNREFUSED:  # left by a server that has died
                    path.unlink()
        listener.bind(os.fspath(path))
    except OSError as error:
        listener.close()
        raise SluicewayError(f"Cannot listen on {path}: {error.strerror or error}.") from None
    listener.listen(BACKLOG)
    return listener


@contextlib.asynccontextmanager
async def serving(gateway: Gateway, listener: socket.socket) -> AsyncIterator[None]:
    """Serve until the block ends, and then let the streams in flight finish."""
    if listener.family != socket.AF_UNIX:
        host, port = listener.getsockname()[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
        gateway.local_url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    config = uvicorn.Config(
        create_app(gateway),
        http=_BoundedHeaders,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,  # a URL can hold a credential or a customer's name
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=DRAIN_SECONDS,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    while not (server.started or task.done()):
        await asyncio.sleep(0.002)
    try:
        if task.done():
            task.result()
        yield
    finally:
        server.should_exit = True
        await task
        if server.server_state.tasks:  # cancelled at the deadline, and settling
            await asyncio.wait(server.server_state.tasks, timeout=2)


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again as it stops, before the gateway has flushed."""
        yield


class _BoundedHeaders(HttpToolsProtocol):
    """httptools buffers a header of any length."""

    _head_bytes: int | None = 0

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None and self._head_bytes > 16 * LARGEST_HEADERS:
            self.transport.write(b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\n\r\n")
            self.transport.close()
            return
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
