"""Serving with uvicorn."""

import asyncio
import contextlib
import errno
import math
import os
import socket
import stat
import sys
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

import uvicorn

from sluiceway.gateway.http.connections import Connection
from sluiceway.gateway.http.wire import ServerState
from sluiceway.store.errors import SluicewayError
from sluiceway.store.ticks import until_tick

DRAIN_SECONDS = 25
KEEP_ALIVE_SECONDS = 75
BACKLOG = 4096
UNSENT_BYTES = 128 * 1024
TCP_NOTSENT_LOWAT = 0x201 if sys.platform == "darwin" else 25  # conda-forge's Python does not name it

Listener = socket.socket | tuple[str, int]
"""A socket, or the address of one whose connections another process accepts."""
Adopt = Callable[[socket.socket], Coroutine[None, None, None]]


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
    # With megabytes queued in the kernel, a caller who reads slowly would look like one who has stopped.
    listener.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, UNSENT_BYTES)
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
async def run_server(
    app: Callable[..., Any], state: ServerState, listener: Listener, is_busy: Callable[[], bool]
) -> AsyncIterator[Adopt]:
    """Serve until the block ends, and then let the work in flight finish."""
    sockets = [listener] if isinstance(listener, socket.socket) else []
    if isinstance(address := sockets[0].getsockname() if sockets else listener, tuple):
        bound, port = address[:2]
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound, str(bound))
        state.local_url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    config = uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        workers=1,  # or it reads WEB_CONCURRENCY, and fails on an empty one
        log_config=None,
        access_log=False,  # a URL can hold a credential or a customer's name
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve(sockets))
    while not (server.started or task.done()):
        await asyncio.sleep(0.002)
    try:
        if task.done():
            task.result()
        yield server.adopt
    finally:
        # The port stays open meanwhile, because agents in mid-task call back with their run tokens.
        state.is_draining, deadline = True, time.monotonic() + DRAIN_SECONDS
        try:
            while (now := time.monotonic()) < deadline and (
                server.server_state.tasks or now < state.follow_up_by or is_busy()
            ):
                await asyncio.sleep(0.02)
        finally:
            config.timeout_graceful_shutdown = max(math.ceil(deadline - time.monotonic()), 0)
            server.stopping.set()
        await task
        if server.server_state.tasks:  # cancelled at the deadline, and settling
            await asyncio.wait(server.server_state.tasks, timeout=2)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.stopping = asyncio.Event()

    async def adopt(self, accepted: socket.socket) -> None:
        with contextlib.suppress(OSError):  # the caller has left
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: Connection(self.config, self.server_state, {}), accepted
            )

    async def main_loop(self) -> None:
        while not self.stopping.is_set():
            await self.on_tick(0)  # renews the date header
            now = time.monotonic()
            for connection in list(self.server_state.connections):
                if isinstance(connection, Connection):
                    connection.drop_if_stalled(now)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(until_tick(1)):
                    await self.stopping.wait()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        if self.server_state.connections or self.server_state.tasks:
            await super().shutdown(sockets)
        for server in self.servers:
            server.close()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn would raise the signal again as it stops, before the gateway has flushed."""
        yield
