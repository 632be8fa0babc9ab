"""Limits on what one caller's connection can take up: the size of its headers, and time."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sluiceway.gateway.http.wire import LARGEST_HEADERS

HEADER_SECONDS = 20
UNREAD_SECONDS = 60


class Connection(HttpToolsProtocol):
    """By itself, httptools buffers a header of any length, and uvicorn waits for a caller for ever.

    The server looks each connection over once a second, so that a request needs no timer of its own.
    """

    _head_bytes: int | None = 0
    _awaited_since: float | None = None
    _unread_since: float | None = None
    _unread_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        self._lost: asyncio.Future[None] = self.loop.create_future()
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._lost.set_result(None)

    def data_received(self, data: bytes) -> None:
        if self._head_bytes is not None and self._head_bytes > 16 * LARGEST_HEADERS:
            self.transport.write(b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\n\r\n")
            self.transport.close()
            return
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        super().data_received(data)

    def on_headers_complete(self) -> None:
        self._head_bytes = self._awaited_since = None
        self.scope["extensions"] = {"connection": {"lost": self._lost, "has_body": False}}
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self.scope["extensions"]["connection"]["has_body"] = True
        if not self.pipeline:  # a long body pauses reading, and only reading shows that the caller has left
            self.flow.resume_reading()
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._unread_since = None
        super().resume_writing()

    def drop_if_stalled(self, now: float) -> None:
        if self._is_slow_to_ask(now) or self._has_stopped_reading(now):
            self.transport.abort()  # closing would wait for the caller to read

    def _is_slow_to_ask(self, now: float) -> bool:
        """Any byte stops the keep-alive timer, even one of a body that has already been refused."""
        is_served = self.cycle is not None and not self.cycle.response_complete
        if is_served or self.timeout_keep_alive_task or self.transport.get_write_buffer_size():
            self._awaited_since = None
            return False
        self._awaited_since = self._awaited_since or now
        return now - self._awaited_since >= HEADER_SECONDS

    def _has_stopped_reading(self, now: float) -> bool:
        before, self._unread_bytes = self._unread_bytes, self.transport.get_write_buffer_size()
        if self._unread_since is None or not 0 < before <= self._unread_bytes:
            self._unread_since = now
        return now - self._unread_since >= UNREAD_SECONDS
