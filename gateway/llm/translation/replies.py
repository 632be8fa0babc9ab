"""An upstream's reply in the caller's API, which the pipeline then treats like any other."""

import functools
import time
from collections.abc import Callable

import aiohttp
import msgspec

from sluiceway.conversation.prompts import ToolCall
from sluiceway.gateway.http.sse import Event, EventParser
from sluiceway.gateway.http.streams import QUIET_SECONDS
from sluiceway.gateway.llm.decoding import ModelDecoder
from sluiceway.gateway.llm.encoders import Ending, encoder_for
from sluiceway.gateway.llm.errors import upstream_refusal
from sluiceway.gateway.llm.signatures import sealed
from sluiceway.gateway.llm.translation.losses import HEADER, Losses, fit_to_show
from sluiceway.gateway.llm.translation.ordering import Ordering
from sluiceway.gateway.llm.translation.requests import TRANSLATED, Translation
from sluiceway.gateway.pipeline.contract import Incoming
from sluiceway.gateway.upstreams.client import UpstreamFailure, empty_reply, reply_object
from sluiceway.metering.usage import Usage


class TranslatedReply:
    def __init__(
        self,
        reply: Incoming,
        translation: Translation,
        decoder: ModelDecoder,
        guess: Callable[[], Usage],
        report: Callable[[Losses], None],
    ) -> None:
        """`decoder` reads the upstream's own words, for the ledger. `report` gets what the reply loses."""
        self.status, self.is_streaming = reply.status, reply.is_streaming
        self._reply, self._translation, self._decoder = reply, translation, decoder
        self._guess, self._report = guess, report
        asked, api = translation.asked, translation.sent.endpoint
        self._encoder, self._losses = encoder_for(asked), Losses()
        used_ids = {each for message in asked.messages for each in message.outline.call_ids}
        self._blocks = Ordering(self._encoder, translation.called, used_ids, self._losses)
        seal = functools.partial(sealed, asked.keys, api)
        self._reader = TRANSLATED[api].reply_reader(decoder, self._blocks, seal, self._losses)
        self._parser = EventParser()
        self._has_opened = self._has_closed = False

    async def whole(self) -> bytes:
        data, decoder = await self._reply.whole(), self._decoder
        if (body := reply_object(data)) is None:
            return data
        decoder.read_body(body)
        if not (decoder.error or decoder.finish_reason or decoder.messages()):  # as when `api` is wrong
            raise empty_reply()
        decoder.has_ended = True
        if decoder.error:
            refusal = upstream_refusal(decoder.error_status or 502, data)
            return msgspec.json.encode(self._translation.asked.error_body(refusal))
        self._encoder.model = decoder.model or self._encoder.model
        self._reader.finish(body)
        return msgspec.json.encode(self._encoder.whole(self._ending()))

    async def read_within(self, seconds: float) -> bytes | None:
        deadline = time.monotonic() + seconds
        while (data := await self._next(deadline - time.monotonic())) is not None:
            if data or self._has_closed:
                return data
        return None

    async def read(self) -> bytes:
        """Coding agents give up on a stream that has no events, whatever comments it has."""
        if self._has_closed:
            while await self._reply.read():
                pass
            return b""
        while not self._has_opened:
            if (data := await self._next(None)) or self._has_closed:
                return data or b""
        data = await self.read_within(QUIET_SECONDS)
        return self._encoder.ping() if data is None else data

    async def _next(self, seconds: float | None) -> bytes | None:
        try:
            chunk = await (self._reply.read() if seconds is None else self._reply.read_within(seconds))
        except aiohttp.ClientError:
            if not self._decoder.is_whole():
                raise
            chunk = b""
        if chunk is None:
            return None
        for event in self._parser.feed(chunk) if chunk else filter(None, [self._parser.rest()]):
            if not self._has_closed:
                self._read(event)
        if not (chunk or self._has_closed):
            self._has_closed = True
            if self._decoder.is_whole():
                self._close()
        data = b"".join(self._blocks.events)
        self._blocks.events.clear()
        return data

    def _read(self, event: Event) -> None:
        decoder, events = self._decoder, self._blocks.events
        if event.data is None:
            events += [event.raw] * event.raw.startswith((b":", b"error:"))  # the relay knows both
            return
        if event.data.startswith(b"[DONE]"):
            decoder.has_ended = True
        elif (value := reply_object(event.data)) is not None:
            deltas = decoder.read_event(value)
            if decoder.error:
                self._has_closed = True
                events.append(
                    self._encoder.failure(upstream_refusal(decoder.error_status or 502, event.data))
                )
                return
            self._open()
            self._reader.read_event(value, deltas or ())
        if decoder.has_ended:
            self._close()

    def _open(self) -> None:
        if not self._has_opened:
            self._has_opened, self._encoder.model = True, self._decoder.model or self._encoder.model
            self._blocks.events.append(self._encoder.opening(self._decoder.usage))

    def _close(self) -> None:
        self._open()
        self._has_closed = True
        self._reader.finish(None)
        closing = self._encoder.closing(self._ending())
        if self._losses:  # the headers have gone
            self._blocks.events.append(f": {HEADER}: {', '.join(fit_to_show(self._losses))}\n\n".encode())
        self._blocks.events.append(closing)

    def _ending(self) -> Ending:
        self._blocks.end_all()
        self._report(self._losses)
        decoder, reason = self._decoder, self._decoder.finish_reason
        if reason in (None, "stop", "tool_call"):  # servers say either, with calls or without
            reason = (
                "tool_call" if any(isinstance(each, ToolCall) for each in self._encoder.blocks) else "stop"
            )
        elif reason == "error":
            raise UpstreamFailure(
                502, "upstream_error", "The upstream stopped its reply for an error of its own."
            )
        assert reason
        usage = decoder.usage if decoder.usage and not decoder.usage_is_partial else self._guess()
        return Ending(reason, usage)
