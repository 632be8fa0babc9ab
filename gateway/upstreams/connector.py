"""aiohttp's connections, less one cost that each chunk of a stream would pay."""

import asyncio
import functools

import aiohttp
from aiohttp.client_proto import ResponseHandler


class _Handler(ResponseHandler):
    """aiohttp resumes reading after every read, which runs its parser a second time, on no bytes."""

    _was_paused = False

    def pause_reading(self) -> None:
        self._was_paused = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        if self._was_paused:  # at any time, since the parser may act on a pause only after it has ended
            super().resume_reading(resume_parser)


def new_connector() -> aiohttp.TCPConnector:
    # No cap on connections: a shared pool would let one tenant's flood queue everyone else.
    connector = aiohttp.TCPConnector(limit=0)
    handler: type[ResponseHandler] = _Handler
    connector._factory = functools.partial(handler, loop=asyncio.get_running_loop())
    return connector
