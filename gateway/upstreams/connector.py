"""aiohttp's connections, kept open through a long silence, and less one cost that each chunk would pay."""

import asyncio
import functools
import socket
import sys

import aiohttp
from aiohttp.client_proto import ResponseHandler

PROBE_SECONDS = 60
TCP_KEEPIDLE = 0x10 if sys.platform == "darwin" else socket.TCP_KEEPIDLE


class _Handler(ResponseHandler):
    """aiohttp resumes reading after every read, which runs its parser a second time, on no bytes."""

    _was_paused = False

    def pause_reading(self) -> None:
        self._was_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._was_paused:  # at any time, since the parser may act on a pause only after it has ended
            super().resume_reading(resume_parser)


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """A NAT forgets a connection that is silent for a few minutes, as one is while a model reasons."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    made.setsockopt(socket.IPPROTO_TCP, TCP_KEEPIDLE, PROBE_SECONDS)
    return made


def new_connector() -> aiohttp.TCPConnector:
    # No cap on connections: a shared pool would let one tenant's flood queue everyone else.
    connector = aiohttp.TCPConnector(limit=0, socket_factory=_new_socket)
    handler: type[ResponseHandler] = _Handler
    # aiohttp has no public way to choose the protocol.
    connector._factory = functools.partial(handler, loop=asyncio.get_running_loop())
    return connector
