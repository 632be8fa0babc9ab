"""A caller's connection: limits on its headers and its time, and declining to leave HTTP/1.1."""

import asyncio

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from sluiceway.gateway.http.wire import LARGEST_HEADERS

HEADER_SECONDS = 20
UNREAD_SECONDS = 60
INVALID = "Invalid HTTP request received."


class Connection(HttpToolsProtocol):
    """By itself, httptools buffers a header of any length, and uvicorn waits for a caller for ever.

    The server looks each connection over once a second, so that a request needs no timer of its own.
    """

    _head_bytes = 0
    """What has come since the last piece of a body, so trailers count too."""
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
        if self._head_bytes > 16 * LARGEST_HEADERS:
            self.transport.write(b"HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-length: 0\r\n\r\n")
            self.transport.close()
            return
        self._head_bytes += len(data)
        if self.timeout_keep_alive_task:
            self.timeout_keep_alive_task.cancel()
            self.timeout_keep_alive_task = None
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as offer:
                if self.parser.get_method() == b"CONNECT":
                    break
                data = self._start_without_upgrade() + data[offer.args[0] :]
            except httptools.HttpParserError:
                break
        self.logger.warning(INVALID)
        self.send_400_response(INVALID)

    def _start_without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 with a POST, whose body httptools then skips. Returns the head anew."""
        version = self.parser.get_http_version().encode()
        first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)
        headers = [b"%b: %b" % each for each in self.headers if each[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        return b"\r\n".join([first, *headers, b"", b""])

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_bytes, self._awaited_since = 0, None
        self.scope["extensions"] = {"connection": {"lost": self._lost, "has_body": False}}
        super().on_headers_complete()
        self.headers = []  # or trailers would join the headers, which a proxy in front may have vetted

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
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
