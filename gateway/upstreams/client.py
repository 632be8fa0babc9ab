"""The HTTP client, and the limits on what comes back."""

import asyncio
import contextlib
import functools
import io
import os
import re
import time
import urllib.request
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import NamedTuple
from urllib.parse import urlsplit

import aiohttp
from multidict import CIMultiDict, MultiMapping
from yarl import URL

from sluiceway.conversation.values import Object
from sluiceway.gateway.http.json import decode_object
from sluiceway.gateway.http.memory import DECODED_COPIES, PIECE, BodyMemory, Reservation
from sluiceway.gateway.http.sse import EventTooLarge
from sluiceway.gateway.upstreams.connector import new_connector
from sluiceway.metering.books import LONGEST_CALL_SECONDS
from sluiceway.policy.identity import Caller, current_caller
from sluiceway.store.errors import Refusal
from sluiceway.store.records.calls import Call

CONNECT_SECONDS = 10
LARGEST_REPLY = 128 * 2**20
LARGEST_EXPANSION = 100
FREE_EXPANSION_BYTES = 2**20
BLANKS = b" \t\r\n\xef\xbb\xbf"
EVENT_STARTS = (b":", b"d", b"e", b"i", b"r")
"""Of a comment, and of the fields `data`, `event`, `id` and `retry`."""
_KEEP_ALIVES = re.compile(rb"(?:\s|:.*\n|event: ?ping\s+data:.*\n)*+")


class Outgoing(NamedTuple):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes | AsyncIterator[bytes] | None


class UpstreamFailure(Refusal):
    """The upstream gave no usable answer. The message never holds its address or its words."""


def empty_reply() -> UpstreamFailure:
    return UpstreamFailure(502, "upstream_broken", "The upstream's reply holds no answer.")


def unfinished_reply() -> UpstreamFailure:
    return UpstreamFailure(
        502, "upstream_broken", "The upstream ended its stream before the reply was complete."
    )


class Reply:
    """An upstream's answer, from its headers on.

    A plain reply must be whole by the request's deadline. A stream may be silent for `timeout` at a time.
    """

    def __init__(
        self,
        response: aiohttp.ClientResponse,
        name: str,
        timeout: float,
        deadline: asyncio.Timeout,
        memory: BodyMemory,
        heeds_keep_alives: bool,
    ) -> None:
        self.status = response.status
        self.headers = response.headers
        if 300 <= self.status < 400:
            raise UpstreamFailure(
                502, "upstream_redirect", f"`{name}` answered with a redirect. Check its URL."
            )
        if not 200 <= self.status < 600:
            raise UpstreamFailure(502, "upstream_broken", f"`{name}` answered with no valid status.")
        self._is_compressed = "content-encoding" in self.headers
        self._content = response.content
        self._read_any: Callable[[], Awaitable[bytes]] = response.content.readany
        self._heeds_keep_alives = heeds_keep_alives
        self._kept_alive_since: float | None = None
        self._name = name
        self._timeout = timeout
        self._deadline = deadline
        self._memory = memory
        self._reserved: Reservation | None = None
        self._waiting_since: float | None = None
        self._watch: asyncio.TimerHandle | None = None
        self._peeked = b""
        self.is_streaming = False

    async def detect_stream(self, was_asked_for: bool) -> None:
        """Its first bytes tell, because servers label events as JSON and JSON as events."""
        is_labelled = "event-stream" in self.headers.get("content-type", "")
        seen = b""
        while (
            not (start := seen.lstrip(BLANKS))
            and len(seen) < FREE_EXPANSION_BYTES
            and (chunk := await self.read())
        ):
            seen += chunk
        self._peeked = seen
        looks_so = start.startswith(EVENT_STARTS if was_asked_for else (b"data:", b"event:"))
        if start[:1] not in (b"{", b"[", b"<") and (is_labelled or looks_so):
            self.expect_stream()

    def expect_stream(self) -> None:
        self.is_streaming = True
        if not self._deadline.expired():
            self._deadline.reschedule((self._deadline.when() or 0) - self._timeout + LONGEST_CALL_SECONDS)
            self._watch_for_silence()

    async def read_within(self, seconds: float) -> bytes | None:
        try:
            async with asyncio.timeout(seconds) as patience:
                return await self.read() if seconds > 0 else None
        except TimeoutError:
            if not patience.expired():
                raise
            return None

    async def read(self) -> bytes:
        """What has arrived, or nothing at the end."""
        if self._peeked:
            chunk, self._peeked = self._peeked, b""
            return chunk
        if self._is_compressed:
            await self._check_expansion()
        self._waiting_since = self._waiting_since or time.monotonic()  # a wait given up goes on counting
        chunk = await self._read_any()
        self._waiting_since = None
        return chunk

    async def _read_and_inspect(self) -> bytes:
        """Stands in for the plain read from each check for silence until the next real event."""
        chunk = await self._content.readany()
        if _KEEP_ALIVES.fullmatch(chunk):
            self._kept_alive_since = self._kept_alive_since or self._waiting_since
        else:
            self._read_any, self._kept_alive_since = self._content.readany, None
        return chunk

    async def chunks(self) -> AsyncIterator[bytes]:
        while chunk := await self.read():
            yield chunk

    async def whole(self) -> bytes:
        buffer = io.BytesIO()
        while chunk := await self.read():
            buffer.write(chunk)
            await self._reserve(buffer.tell())
            if buffer.tell() > LARGEST_REPLY:
                raise UpstreamFailure(
                    502, "upstream_broken", f"The reply is larger than {LARGEST_REPLY} bytes."
                )
        if not self._deadline.expired():  # what is done with a whole reply is not the upstream's time
            self._deadline.reschedule(None)
        return buffer.getvalue()

    async def _reserve(self, size: int) -> None:
        """Count what has been read of a whole reply, as bytes and decoded. Waiting slows the upstream."""
        if size > PIECE:
            if self._reserved is None:
                tenant = caller.tenant if (caller := current_caller.get()) else None
                self._reserved = Reservation(self._memory, tenant, is_reply=True)
            await self._reserved.resize(DECODED_COPIES * size)

    def close(self) -> None:
        self._read_any = self._content.readany  # the other would be a cycle
        if self._reserved:
            self._reserved.release()
        if self._watch:
            self._watch.cancel()

    def _watch_for_silence(self) -> None:
        """Ten timers for each `timeout`, where aiohttp's own would set one for each chunk."""
        if not self._heeds_keep_alives:
            self._read_any = self._read_and_inspect
        since = self._waiting_since and (self._kept_alive_since or self._waiting_since)
        silent_for = time.monotonic() - since if since else 0
        if silent_for >= self._timeout:
            self._content.set_exception(aiohttp.SocketTimeoutError())
        else:
            self._watch = asyncio.get_running_loop().call_later(
                min(self._timeout - silent_for, self._timeout / 10), self._watch_for_silence
            )

    async def _check_expansion(self) -> None:
        """No compression was asked for, and a few kilobytes of it can hold gigabytes."""
        await asyncio.sleep(0)  # expanding waits for no socket, so nothing else would get a turn
        content = self._content
        if content.total_bytes > FREE_EXPANSION_BYTES + LARGEST_EXPANSION * content.total_raw_bytes:
            message = f"The reply of `{self._name}` expands to over {LARGEST_EXPANSION} times its size."
            raise UpstreamFailure(502, "upstream_broken", message)


class Upstreams:
    def __init__(self, memory: BodyMemory | None = None) -> None:
        self._memory = memory or BodyMemory()
        self._session = aiohttp.ClientSession(
            connector=new_connector(),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"user-agent": "sluiceway", "accept-encoding": "identity"},
        )

    @contextlib.asynccontextmanager
    async def send(
        self, request: Outgoing, name: str, timeout: float, heeds_keep_alives: bool = True
    ) -> AsyncIterator[Reply]:
        """Leaving the block closes the connection, unless the reply was read to its end."""
        url, proxy = _address(request.url)
        timeout, reply = min(timeout, LONGEST_CALL_SECONDS), None
        if isinstance(request.body, bytes) and len(request.body) > PIECE:
            headers = CIMultiDict(request.headers)
            headers["content-length"] = str(len(request.body))
            request = request._replace(headers=headers, body=_in_pieces(request.body))
        try:
            async with (
                asyncio.timeout(timeout) as deadline,
                self._session.request(
                    request.method,
                    url,
                    data=request.body,
                    headers=request.headers,
                    timeout=_connect_timeout(timeout),
                    allow_redirects=False,
                    proxy=proxy,
                ) as response,
            ):
                del request  # a stream may last for minutes
                yield (reply := Reply(response, name, timeout, deadline, self._memory, heeds_keep_alives))
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            message = (
                f"`{name}` could not be reached{' through the proxy' if proxy else ''}: {_cause(error)}."
            )
            raise UpstreamFailure(502, "upstream_unreachable", message) from _without_frames(error)
        except TimeoutError as error:
            seconds = LONGEST_CALL_SECONDS if reply and reply.is_streaming and deadline.expired() else timeout
            raise UpstreamFailure(
                504, "upstream_timeout", f"`{name}` did not answer within {seconds:g} s."
            ) from _without_frames(error)
        except (aiohttp.ClientError, EventTooLarge) as error:
            message = f"`{name}` broke off its reply."
            raise UpstreamFailure(502, "upstream_broken", message) from _without_frames(error)
        finally:
            if reply:
                reply.close()

    async def post(self, url: str, headers: dict[str, str], body: bytes, timeout: float) -> int:
        """Deliver a webhook, and return the status of its reply."""
        async with self.send(Outgoing("POST", url, headers, body), "webhook", timeout) as reply:
            return reply.status

    async def close(self) -> None:
        await self._session.close()


async def _in_pieces(body: bytes) -> AsyncIterator[bytes]:
    """So that no buffer takes a copy, and the body is freed once it is sent, long before the answer."""
    for start in range(0, len(body), PIECE):
        yield body[start : start + PIECE]


def _without_frames(error: BaseException) -> BaseException:
    """aiohttp keeps its errors in cycles, and their frames would keep the call's body there too."""
    if earlier := error.__cause__ or error.__context__:
        _without_frames(earlier)
    return error.with_traceback(None)


def _cause(error: OSError) -> str:
    """The error's own text has the upstream's address, which is not the caller's to know."""
    match error:
        case aiohttp.ConnectionTimeoutError():
            return "connecting timed out"
        case aiohttp.ClientConnectorDNSError():
            return "the host name was not found"
        case aiohttp.ClientConnectorCertificateError():
            return "its TLS certificate is not trusted"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
    return os.strerror(error.errno).lower() if error.errno else "the connection failed"


def reply_object(data: bytes) -> Object | None:
    try:
        return decode_object(data)
    except RecursionError:
        raise UpstreamFailure(502, "upstream_broken", "The upstream's reply is nested too deeply.") from None


def passed_on(headers: MultiMapping[str], names: tuple[str, ...]) -> CIMultiDict[str]:
    """Those of a caller's headers that go upstream, with every value of one that is repeated."""
    return CIMultiDict([(name, value) for name in names for value in headers.getall(name, ())])


@functools.lru_cache(maxsize=256)
def _address(url: str) -> tuple[URL, str | None]:
    # aiohttp's own reading of the proxy variables costs a thread hand-off on every request.
    parts = urlsplit(url)
    is_local = parts.hostname in ("localhost", "127.0.0.1", "::1")
    is_direct = is_local or urllib.request.proxy_bypass(parts.netloc)
    proxy = None if is_direct else urllib.request.getproxies().get(parts.scheme)
    return URL(url, encoded=url.isascii()), proxy


@functools.lru_cache(maxsize=64)
def _connect_timeout(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, connect=min(seconds, CONNECT_SECONDS))


def traceparent(caller: Caller, call: Call) -> str:
    """So that the upstream's spans lie under the call's own."""
    span = call.span_id or caller.span_id or os.urandom(8).hex()
    return f"00-{caller.trace_id}-{span}-{int(caller.sampled):02x}"
