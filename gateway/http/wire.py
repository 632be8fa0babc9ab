"""Reading requests from ASGI and writing replies to it, for routes that relay bytes."""

import asyncio
import contextlib
import io
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import quote, unquote

import msgspec
from multidict import CIMultiDict, MultiMapping

from sluiceway.conversation.values import Object
from sluiceway.gateway.http.errors import openai_error, shutting_down
from sluiceway.gateway.http.memory import (
    DECODED_COPIES,
    LARGE,
    MESSAGE_BYTES,
    PIECE,
    BodyMemory,
    Reservation,
    current_reservation,
    masking_bytes,
    messages_in,
)
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller, Tags, current_caller
from sluiceway.policy.tokens import TOKEN_PREFIX
from sluiceway.store.errors import Refusal, bad_request

SERVER_STATE = "sluiceway"
"""Its key in the ASGI scope."""
LARGEST_HEADERS = 64 * 1024
BODY_SECONDS = 120
UPLOAD_SECONDS = 1800
_NO_TEXT = re.compile(r"[\x00-\x1f\x7f-\x9f\ufffd]")
GRACE_SECONDS = 5
MOST_BRACKETS = 500_000

Scope = Mapping[str, Any]
Receive = Callable[[], Awaitable[Any]]
Send = Callable[[Any], Awaitable[None]]

_encode = msgspec.json.Encoder(decimal_format="number").encode


@dataclass(slots=True, repr=False)
class ServerState:
    """What every request of one gateway shares."""

    authority: Authority
    parts: dict[type, Any] = field(default_factory=dict)
    """What the routes' handlers are given, by type."""
    memory: BodyMemory = field(default_factory=BodyMemory)
    max_body: int = 0
    max_upload: int = 0
    admin_token: str | None = None
    metrics_token: str | None = None
    public_url: str | None = None
    local_url: str | None = None
    """Where the server listens, if there is one."""
    default_credential: str | None = None
    """In a sidecar, the key that stands in for whatever a caller sends."""
    refusal_observers: list[Callable[[Caller | None, Refusal], None]] = field(default_factory=list)
    is_draining: bool = False
    follow_up_by: float = -math.inf
    """A drain lasts at least until then, for a request that a client needs in order to finish."""
    store_failed_at: float = -math.inf


class Http:
    """One request, and the sink for its reply."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.server: ServerState = scope[SERVER_STATE]
        self.method: str = scope["method"]
        self.query: str = scope["query_string"].decode("latin-1")
        self.headers = CIMultiDict(
            [(name.decode("latin-1"), value.decode(errors="replace")) for name, value in scope["headers"]]
        )
        self.error_body: Callable[[Refusal], Object] = openai_error
        """How a refusal is worded. A route sets it as soon as it knows the protocol."""
        self.reply_headers: dict[str, str] = {}
        self.caller: Caller | None = None
        self.tenant: str | None = None
        """Whose share of the memory the body takes, where there is no `caller`."""
        self.has_started = False
        self.scope = scope
        self._connection = scope["extensions"]["connection"]
        self._receive = receive
        self._send = send
        self._reserved: Reservation | None = None
        self._is_unwelcome = False

    def segments(self) -> list[str]:
        """The path's parts, as the router counts them. It decodes before it splits, and so loses a %2F."""
        return [unquote(each) for each in self.raw_path.split("/") if each]

    @property
    def raw_path(self) -> str:
        return str(self.scope["raw_path"].decode(errors="replace"))

    async def identify(self, credential: str | None = None, *, may_finish_work: bool = False) -> Caller:
        """A drain refuses a key here, unless the request may be one that finishes work in flight."""
        headers = self.headers
        if sum(map(len, headers)) + sum(map(len, headers.values())) > LARGEST_HEADERS:
            raise Refusal(431, "headers_too_large", f"The headers are larger than {LARGEST_HEADERS} bytes.")
        credential = credential or credential_in(headers)
        # A web page can post to loopback too, and its requests carry an origin.
        is_trusted = self.server.default_credential and "origin" not in headers
        if is_trusted and not (credential or "").startswith(TOKEN_PREFIX):
            credential = self.server.default_credential
        if self.server.is_draining and not (credential or "").startswith(TOKEN_PREFIX):
            self._is_unwelcome = True
            if not may_finish_work:
                raise shutting_down()
        self.caller = await self.server.authority.identify(credential, tags_in(headers))
        current_caller.set(self.caller)
        return self.caller

    def refuse_if_draining(self) -> None:
        """For a request that has turned out to start new work."""
        if self._is_unwelcome:
            raise shutting_down()

    def public_address(self) -> str:
        server, host = self.server, self.headers.get("host")
        base = server.public_url or (f"{self.scope['scheme']}://{host}" if host else server.local_url or "")
        return base.rstrip("/")

    async def body(self, *, copies: int = DECODED_COPIES, most: int | None = None) -> bytes:
        """It counts `copies` times against the memory until the reply has ended."""
        limit, buffer = most or self.server.max_body, io.BytesIO()
        stated = int(self.headers.get("content-length") or limit)
        pii = self.server.authority.policy(self.caller.tenant).pii if stated > LARGE and self.caller else None
        copies += bool(pii and pii.upstream != "allow")  # the masked one

        async def take(piece: bytes) -> None:
            # A large body takes all that it may need at once, so that no two wait for each other half read.
            size = buffer.tell() + len(piece)
            await self.reserve(copies * (max(size, stated) if size > PIECE else size))
            buffer.write(piece)

        await self._read(take, limit, "" if most else " (`max_body`)", BODY_SECONDS)
        body = buffer.getvalue()
        await self.reserve(copies * len(body) + (MESSAGE_BYTES * messages_in(body) if pii else 0))
        # Decoded, each three-byte `{},` takes about a hundred bytes, and all other calls wait meanwhile.
        if len(body) > MOST_BRACKETS and body.count(b"{") + body.count(b"[") > MOST_BRACKETS:
            raise Refusal(413, "too_large", f"The body holds more than {MOST_BRACKETS} of `{{` and `[`.")
        if len(body) > LARGE and self._reserved and pii and (pii.capture, pii.upstream) != ("none", "allow"):
            await self.server.memory.make_room_to_mask(self._reserved, masking_bytes(body))
        return body

    async def upload(self, take: Callable[[bytes], Awaitable[None]]) -> None:
        """Hand over a large body piece by piece."""
        await self._read(take, self.server.max_upload, " (`max_upload`)", UPLOAD_SECONDS)

    async def reserve(self, size: int) -> None:
        """Count this many bytes for the request from now on. It may wait for them, or be refused."""
        if self._reserved is None:
            self._reserved = Reservation(
                self.server.memory, self.caller.tenant if self.caller else self.tenant
            )
            current_reservation.set(self._reserved)
        await self._reserved.resize(size)

    def release(self) -> None:
        if self._reserved:
            self._reserved.release()

    async def discard_body(self) -> None:
        """Most clients read no reply until they have sent everything, and would see only a reset."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(BODY_SECONDS) as deadline:
                end = deadline.when() or 0
                while not (self._connection["has_body"] or self._connection["lost"].done()):
                    deadline.reschedule(min(end, asyncio.get_running_loop().time() + GRACE_SECONDS))
                    await self._receive()

    async def _read(
        self, take: Callable[[bytes], Awaitable[None]], limit: int, setting: str, seconds: float
    ) -> None:
        if self.headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "invalid_request", "Compressed request bodies are not supported.")
        size = int(self.headers.get("content-length") or 0)
        received, more, waited = 0, True, 0.0
        while more and max(size, received) <= limit:
            began = time.monotonic()
            try:
                async with asyncio.timeout(None if self._connection["has_body"] else 1):
                    message = await self._receive()
            except TimeoutError:
                message = {"type": "http.request", "body": b"", "more_body": True}
            waited += time.monotonic() - began
            # A slow sender keeps its memory only for as long as nobody else needs it.
            is_behind = waited > GRACE_SECONDS + seconds * received / (size or limit)
            if waited > seconds or (is_behind and received > PIECE and self.server.memory.is_wanted):
                raise Refusal(408, "timeout", f"The body came too slowly to arrive within {seconds} s.")
            if message["type"] == "http.disconnect":
                raise bad_request("The connection closed before the body had arrived.")
            received, more = received + len(message["body"]), message.get("more_body", False)
            await take(message["body"])
        if max(size, received) > limit:
            raise Refusal(413, "too_large", f"The body is larger than the limit of {limit} bytes{setting}.")

    @contextlib.contextmanager
    def until_disconnect(self) -> Iterator[None]:
        """Cancel the block if the caller hangs up. Use it once the body has been read."""
        task = asyncio.current_task()
        assert task
        is_inside, has_left = True, False

        def on_lost(_: object) -> None:
            nonlocal has_left
            has_left = is_inside and task.cancel()

        self._connection["lost"].add_done_callback(on_lost)
        try:
            yield
        except asyncio.CancelledError:
            if not has_left or task.uncancel():
                raise
        finally:
            is_inside = False
            self._connection["lost"].remove_done_callback(on_lost)

    async def start(self, status: int, headers: dict[str, str]) -> None:
        self.has_started = True
        if self.caller:  # since it was identified, it may have been placed in a run
            self.reply_headers.setdefault("x-sluiceway-run", (current_caller.get() or self.caller).run_id)
        pairs = [
            (name.encode(), _header_value(name, value))
            for name, value in (self.reply_headers | headers).items()
        ]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})

    async def send(self, data: bytes) -> None:
        if len(data) > PIECE:  # or it would wait in the server's buffer, where nothing counts it
            for start in range(0, len(data), PIECE):
                await self.send(data[start : start + PIECE])
            return
        await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def reply(self, value: object, status: int = 200, headers: dict[str, str] | None = None) -> None:
        """Answer with JSON. Bytes are taken to be JSON already."""
        data = value if isinstance(value, bytes) else _encode(value)
        await self.start(
            status, {"content-type": "application/json", "content-length": str(len(data)), **(headers or {})}
        )
        await self.send(data)

    async def end(self) -> None:
        await self._send({"type": "http.response.body", "body": b""})


def credential_in(headers: Mapping[str, str]) -> str | None:
    scheme, _, value = headers.get("authorization", "").partition(" ")
    return (value.strip() if scheme.lower() == "bearer" else None) or headers.get("x-api-key")


def tags_in(headers: MultiMapping[str]) -> Tags:
    return Tags(
        agent=_tag(headers, "x-sluiceway-agent"),
        route=_tag(headers, "x-sluiceway-route"),
        run=_tag(headers, "x-sluiceway-run"),
        user=_tag(headers, "x-sluiceway-user"),
        traceparent=headers.get("traceparent"),
        tracestate=",".join(headers.getall("tracestate", ())) or None,
    )


def _tag(headers: MultiMapping[str], name: str) -> str | None:
    if not (value := headers.get(name)):
        return None
    if len(set(headers.getall(name))) > 1:
        raise bad_request(f"The header {name} was sent twice, with different values.")
    if "\ufffd" in value:  # most names in GBK would decode alike, and so be one end user
        raise bad_request(f"The header {name} is not UTF-8.")
    return tag_text(value)


def tag_text(value: str) -> str:
    """Many clients send only ASCII headers, so a Chinese name may come percent-encoded."""
    if "%" in value and not (decoded := unquote(value)).isascii() and not _NO_TEXT.search(decoded):
        return decoded
    return value


def _header_value(name: str, value: str) -> bytes:
    """An upstream's file name goes back as it came, since quoting would spoil the syntax around it."""
    is_plain = value.isprintable() and (value.isascii() or name == "content-disposition")
    return (value if is_plain else quote(value, errors="replace")).encode()
