"""The HTTP client, and when a failed attempt is worth another."""

import asyncio
import contextlib
import email.utils
import functools
import random
import re
import time
import urllib.request
from collections.abc import AsyncIterator, Mapping
from typing import Any, cast
from urllib.parse import urlsplit

import aiohttp
from yarl import URL

from sluiceway.gateway.protocols.base import Outgoing
from sluiceway.gateway.sse import EventTooLarge
from sluiceway.metering.ledger import LONGEST_CALL_SECONDS
from sluiceway.store.errors import Refusal

CONNECT_SECONDS = 10
FIRST_BACKOFF_SECONDS = 0.25
LONGEST_RETRY_WAIT = 10
LARGEST_REPLY = 128 * 2**20
LARGEST_EXPANSION = 100
FREE_EXPANSION_BYTES = 2**20
REDACTED = b"[redacted]"


class UpstreamFailure(Refusal):
    """The upstream gave no usable answer. The message never holds its address or its words."""


class Upstreams:
    def __init__(self) -> None:
        # No cap on connections: a shared pool would let one tenant's flood queue everyone else.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"user-agent": "sluiceway", "accept-encoding": "identity"},
        )

    @contextlib.asynccontextmanager
    async def send(
        self, request: Outgoing, name: str, timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Leaving the block closes the connection, unless the reply was read to its end.

        A plain reply must be whole within `timeout`. A stream may be silent for that long at a time.
        """
        url, proxy = _address(request.url)
        is_stream = False
        try:
            async with (
                asyncio.timeout(min(timeout, LONGEST_CALL_SECONDS)) as deadline,
                self._session.request(
                    request.method,
                    url,
                    data=request.body,
                    headers=request.headers,
                    timeout=_timeouts(timeout),
                    allow_redirects=False,
                    proxy=proxy,
                ) as response,
            ):
                if 300 <= response.status < 400:
                    raise UpstreamFailure(
                        502, "upstream_redirect", f"`{name}` answered with a redirect. Check its URL."
                    )
                if not 200 <= response.status < 600:
                    raise UpstreamFailure(502, "upstream_broken", f"`{name}` answered with no valid status.")
                is_stream = response.status < 300 and "event-stream" in response.headers.get(
                    "content-type", ""
                )
                if is_stream:
                    began = (deadline.when() or 0) - min(timeout, LONGEST_CALL_SECONDS)
                    deadline.reschedule(began + LONGEST_CALL_SECONDS)
                else:  # what the block does with a whole reply is not the upstream's time
                    response.content.on_eof(lambda: _lift(deadline))
                if "content-encoding" in response.headers:
                    response.content = cast(aiohttp.StreamReader, _Expanding(response.content, name))
                yield response
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise UpstreamFailure(502, "upstream_unreachable", f"`{name}` could not be reached.") from error
        except TimeoutError as error:
            seconds = LONGEST_CALL_SECONDS if is_stream and deadline.expired() else timeout
            raise UpstreamFailure(
                504, "upstream_timeout", f"`{name}` did not answer within {seconds:g} s."
            ) from error
        except (aiohttp.ClientError, EventTooLarge) as error:
            raise UpstreamFailure(502, "upstream_broken", f"`{name}` broke off its reply.") from error

    async def close(self) -> None:
        await self._session.close()


class _Expanding:
    """A body that came compressed although none was asked for. A few kilobytes of it can hold gigabytes."""

    def __init__(self, content: aiohttp.StreamReader, name: str) -> None:
        self._content = content
        self._name = name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._content, name)

    async def readany(self) -> bytes:
        await asyncio.sleep(0)  # expanding waits for no socket, so nothing else would get a turn
        content = self._content
        if content.total_bytes > FREE_EXPANSION_BYTES + LARGEST_EXPANSION * content.total_raw_bytes:
            message = f"The reply of `{self._name}` expands to over {LARGEST_EXPANSION} times its size."
            raise UpstreamFailure(502, "upstream_broken", message)
        return await content.readany()


def _lift(deadline: asyncio.Timeout) -> None:
    with contextlib.suppress(RuntimeError):  # it has passed, or its block has been left
        deadline.reschedule(None)


async def read_whole(response: aiohttp.ClientResponse) -> bytes:
    chunks, size = [], 0
    while chunk := await response.content.readany():
        chunks.append(chunk)
        size += len(chunk)
        if size > LARGEST_REPLY:
            raise UpstreamFailure(502, "upstream_broken", f"The reply is larger than {LARGEST_REPLY} bytes.")
    return b"".join(chunks)


def is_passing(status: int, headers: Mapping[str, str]) -> bool:
    """Whether the same request might succeed later, or somewhere else."""
    verdict = headers.get("x-should-retry")
    return verdict == "true" if verdict in ("true", "false") else status in (408, 409, 429) or status >= 500


def retry_wait(headers: Mapping[str, str], retries_made: int) -> float | None:
    """Seconds to wait before a retry, or None if the upstream asks for longer than a caller should wait."""
    wait = FIRST_BACKOFF_SECONDS * 2**retries_made * random.uniform(0.75, 1)
    with contextlib.suppress(ValueError, OverflowError):
        if "retry-after-ms" in headers:
            wait = float(headers["retry-after-ms"]) / 1000
        elif (asked := headers.get("retry-after")) and asked[0].isdigit():
            wait = float(asked)
        elif asked:
            wait = email.utils.parsedate_to_datetime(asked).timestamp() - time.time()
    return max(wait, 0) if wait <= LONGEST_RETRY_WAIT else None


def without_key(data: bytes, key: str, is_error: bool) -> bytes:
    """Servers quote a rejected key, whole or starred out. A short key is an ordinary word anywhere else."""
    if len(key) >= (8 if is_error else 16):
        data = data.replace(key.encode(), REDACTED)
        if is_error:
            data = re.sub(re.escape(key[:3].encode()) + rb"[\w-]{0,16}\*{3,400}[\w-]{0,8}", REDACTED, data)
    return data


@functools.lru_cache(maxsize=256)
def _address(url: str) -> tuple[URL, str | None]:
    # aiohttp's own reading of the proxy variables costs a thread hand-off on every request.
    parts = urlsplit(url)
    is_direct = parts.hostname in ("localhost", "127.0.0.1", "::1") or urllib.request.proxy_bypass(
        parts.netloc
    )
    return URL(url, encoded=url.isascii()), None if is_direct else urllib.request.getproxies().get(
        parts.scheme
    )


@functools.lru_cache(maxsize=64)
def _timeouts(seconds: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, connect=min(seconds, CONNECT_SECONDS), sock_read=seconds)
