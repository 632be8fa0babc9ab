"""The last stage: sending an attempt, and passing its reply on to the caller, whole or as it streams."""

import asyncio
import contextlib
import time

import aiohttp
import msgspec

from sluiceway.conversation.values import Object
from sluiceway.gateway.http.errors import as_refusal
from sluiceway.gateway.http.sse import STREAM_HEADERS, Event, EventParser
from sluiceway.gateway.pipeline.contract import Incoming, UpstreamReply
from sluiceway.gateway.pipeline.repeats import Repeats
from sluiceway.gateway.pipeline.restoring import EventRestorer, read_ahead, restore
from sluiceway.gateway.pipeline.settling import Settler
from sluiceway.gateway.pipeline.state import Attempt, Failure, milliseconds_since
from sluiceway.gateway.upstreams.client import (
    UpstreamFailure,
    Upstreams,
    empty_reply,
    reply_object,
    unfinished_reply,
)
from sluiceway.gateway.upstreams.retries import is_retryable, is_too_long
from sluiceway.metering.charges import remove_cost
from sluiceway.redaction.replies import ReplyMasker
from sluiceway.store.errors import Refusal, StoreUnavailable

OPENING_SECONDS = 3.0
"""How long a stream's opening events wait for its first content, in case an error comes in its place."""
TRAILER_SECONDS = 1.0
RETURNED_HEADERS = (
    "content-type",
    "retry-after",
    "retry-after-ms",
    "x-should-retry",
    "x-request-id",
    "request-id",
)


class Sender:
    def __init__(self, upstreams: Upstreams, settler: Settler) -> None:
        self._upstreams = upstreams
        self._settler = settler

    async def send(self, attempt: Attempt) -> Failure | None:
        target, call, relay = attempt.target, attempt.call, Relay(attempt, self._settler)
        try:
            request = await target.encode(call, attempt.hold)
            call.overhead_ms = milliseconds_since(attempt.state.began if call.attempt == 1 else attempt.began)
            attempt.was_sent = attempt.may_be_billed = True
            sending = target.send(self._upstreams, request)
            del request  # so that its body is freed once it is sent
            async with sending as reply:
                return await relay.receive(reply)
        except (Refusal, StoreUnavailable) as error:
            # Its frames lead to the task that returns it, and that cycle would keep the body.
            return await relay.refuse(as_refusal(error).with_traceback(None))


class _EarlyError(Exception):
    """It came under a success status, before any content."""

    def __init__(self, status: int, body: bytes) -> None:
        self.status = status
        self.body = body


class Relay:
    def __init__(self, attempt: Attempt, settler: Settler) -> None:
        self._attempt = attempt
        self._settler = settler
        self._target = attempt.target
        self._decoder = attempt.decoder
        self._headers: dict[str, str] = {}
        self._has_started = False
        self._unsent: list[bytes] = []
        self._events: EventRestorer | None = None

    async def receive(self, reply: UpstreamReply) -> Failure | None:
        call, request = self._attempt.call, self._target.request
        call.status = reply.status
        names = (name for name in (*RETURNED_HEADERS, *request.returned_headers) if name in reply.headers)
        self._headers = {name: ", ".join(dict.fromkeys(reply.headers.getall(name))) for name in names}
        self._headers |= {"x-sluiceway-call": call.call_id, "x-sluiceway-run": call.run_id}
        if reply.status >= 400:
            self._attempt.may_be_billed = False
            error = await reply.whole()
            self._attempt.may_be_billed = self._target.bills_refusal(reply.status, error)
            return await self._fail(reply.status, error)
        self._decoder.read_headers(reply.headers)
        await reply.detect_stream(request.streams)
        if self._decoder.is_opaque:
            await self._download(reply)
            return None
        body = self._target.incoming(reply, self._headers)
        try:
            await (self._stream(body) if body.is_streaming else self._whole(body))
        except _EarlyError as error:
            self._headers["content-type"] = "application/json"
            return await self._fail(error.status, error.body)
        return None

    async def refuse(self, refusal: Refusal) -> Failure | None:
        attempt, is_upstreams = self._attempt, isinstance(refusal, UpstreamFailure)
        if is_upstreams and not self._has_started:
            # One that timed out, or broke off a reply, has probably been billed all the same.
            attempt.may_be_billed = refusal.status == 504 or 200 <= attempt.call.status < 300
        # An upstream that breaks off its own stream has stopped working on it.
        was_cut = refusal.status != 502 or attempt.call.first_token_ms is None
        await self._settler.settle(attempt, refusal.status, refusal.code, was_cut)
        if self._has_started:
            held_back = self._events.flush() if self._events else b""
            await attempt.sink.send(held_back + self._target.request.error_event(refusal))
            return None
        if is_upstreams:
            return Failure(attempt, refusal.status, {}, refusal)
        raise refusal

    async def _fail(self, status: int, body: bytes) -> Failure:
        self._attempt.error_body = self._target.scrubber.error(body)
        await self._settler.settle(self._attempt, status, "upstream_error")
        return Failure(self._attempt, status, self._headers)

    async def _download(self, reply: Incoming) -> None:
        chunk = await reply.read()
        self._has_started = self._decoder.has_content = True
        await self._attempt.sink.start(reply.status, self._headers | {"x-content-type-options": "nosniff"})
        while chunk:
            self._decoder.read_other(chunk, is_whole_body=False)
            await self._attempt.sink.send(chunk)
            chunk = await reply.read()
        await self._settler.settle_answered(self._attempt)

    async def _whole(self, reply: Incoming) -> None:
        attempt, decoder, restorer = self._attempt, self._decoder, self._attempt.state.restorer
        data = await reply.whole()
        if (body := reply_object(data)) is None:
            decoder.read_other(data, is_whole_body=True)
        else:
            decoder.read_body(body)
            if decoder.is_empty(body):
                raise empty_reply()
            decoder.has_ended = True
            self._check_early_error(data)
            if decoder.needs_authorizing:
                await self._target.authorize_reply(attempt.call)
            if self._rewrite(body) or restorer:
                wants_json = self._target.request.wants_json
                await read_ahead(restorer, data, wants_json)
                data = msgspec.json.encode(restore(body, restorer, wants_json) if restorer else body)
        await self._settler.settle_answered(attempt)
        data = self._scrubbed(data)
        self._has_started = True
        await attempt.sink.start(reply.status, self._headers | {"content-length": str(len(data))})
        await attempt.sink.send(data)

    async def _stream(self, reply: Incoming) -> None:
        parser, decoder, restorer = EventParser(), self._decoder, self._attempt.state.restorer
        if restorer:
            self._events = EventRestorer(restorer, decoder, self._target.request.wants_json)
        self._repeats = Repeats(self._events.may_act_on if self._events else None)
        try:
            await self._open(reply, parser)
            while not decoder.has_ended and (chunk := await reply.read()):
                if len(events := parser.feed(chunk)) == 1 and self._repeats.take(events[0].raw):
                    await self._attempt.sink.send(self._target.scrubber.reply(events[0].raw))
                else:
                    await self._forward(events)
        except aiohttp.ClientError:
            if not decoder.is_whole():
                raise
        if decoder.has_ended:  # read on briefly, for what trails the last event and to keep the connection
            with contextlib.suppress(TimeoutError, aiohttp.ClientError):
                async with asyncio.timeout(TRAILER_SECONDS):
                    while chunk := await reply.read():
                        await self._forward(parser.feed(chunk))
        rest = parser.rest()
        if rest and rest.data is not None and (rest.data.strip() == b"[DONE]" or reply_object(rest.data)):
            await self._forward([Event(rest.raw + b"\n\n", rest.data)])
        elif rest and rest.raw == b"\n" and self._has_started:  # the second half of a last \r\n
            await self._attempt.sink.send(rest.raw)
        if not decoder.is_whole():
            raise unfinished_reply()
        await self._settler.settle_answered(self._attempt)
        await self._send(self._events.flush() if self._events else b"")

    async def _open(self, reply: Incoming, parser: EventParser) -> None:
        """Read up to the first content, or for as long as a caller can be kept without its headers."""
        deadline = time.monotonic() + OPENING_SECONDS
        while not (self._has_started or self._decoder.has_ended):
            chunk = (
                await reply.read_within(deadline - time.monotonic()) if self._unsent else await reply.read()
            )
            if chunk is None:
                await self._send(b"")
            elif not chunk:
                return
            else:
                await self._forward(parser.feed(chunk))

    async def _forward(self, events: list[Event]) -> None:
        attempt, decoder = self._attempt, self._decoder
        if attempt.call.first_token_ms is None and any(event.data for event in events):
            attempt.call.first_token_ms = milliseconds_since(attempt.began)
        for event in events if isinstance(attempt.state.restorer, ReplyMasker) else ():
            await read_ahead(attempt.state.restorer, event.data, self._target.request.wants_json)
        data = b"".join(map(self._pass, events))
        if decoder.needs_authorizing:
            await self._target.authorize_reply(attempt.call)
        if decoder.has_ended:
            await self._settler.settle_answered(attempt)
        if (
            self._has_started
            or decoder.has_ended
            or (decoder.has_content and attempt.call.first_token_ms is not None)
        ):
            await self._send(data)
        elif data:
            self._unsent.append(data)

    async def _send(self, data: bytes) -> None:
        if not self._has_started and (data := b"".join((*self._unsent, data))):
            self._has_started = True
            await self._attempt.sink.start(self._attempt.call.status, self._headers | STREAM_HEADERS)
        if data:
            await self._attempt.sink.send(self._scrubbed(data))

    def _pass(self, event: Event) -> bytes:
        if self._repeats.take(event.raw):
            return event.raw
        data, decoder = self._read(event), self._decoder
        self._repeats.expect(data, decoder.plain if data is event.raw and not decoder.has_ended else None)
        return data

    def _read(self, event: Event) -> bytes:
        decoder = self._decoder
        decoder.plain = None
        if event.data is None:
            if event.field(b"error") is not None:  # llama.cpp's; SDKs would skip it
                raise UpstreamFailure(
                    502, "upstream_error", "The upstream reported an error during its reply."
                )
            return event.raw
        if event.data.startswith(b"[DONE]"):
            decoder.has_ended = True
            return self._events.flush() + event.raw if self._events else event.raw
        if (value := reply_object(event.data)) is None:
            decoder.read_other(event.data, is_whole_body=False)
            return event.raw
        deltas = decoder.read_event(value)
        if decoder.error:
            self._check_early_error(event.data)
        if deltas is None:
            return b""
        if self._rewrite(value):
            event = Event(event.with_data(data := msgspec.json.encode(value)), data)
        return self._events.restored(event, value, deltas) if self._events else event.raw

    def _rewrite(self, value: Object) -> bool:
        """A tenant that is billed must not learn the cost from the provider's own words."""
        is_changed = self._decoder.rewrite(value)
        return remove_cost(value) or is_changed if self._attempt.entry.rate else is_changed

    def _check_early_error(self, body: bytes) -> None:
        """One that no other attempt could mend stays as it came, since clients such as Codex expect it so."""
        if not (status := self._decoder.error_status) or self._has_started or self._decoder.has_content:
            return
        has_larger = not self._target.is_larger and any(
            each.is_larger for each in self._attempt.state.targets
        )
        may_fit = has_larger and is_too_long(status, body)
        if may_fit or status in (401, 402) or is_retryable(status, self._headers):
            raise _EarlyError(status, body)

    def _scrubbed(self, data: bytes) -> bytes:
        scrubber = self._target.scrubber
        return scrubber.error(data) if self._decoder.error else scrubber.reply(data)
