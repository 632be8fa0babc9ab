"""The OpenTelemetry SDK, given spans that have already ended and already have their ids."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points, version
from typing import Any, cast

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision

from sluiceway.metering.telemetry.spans import CONTENT, Span
from sluiceway.store.errors import SluicewayError

QUEUE_SPANS = 8192
QUEUE_CHARACTERS = 32_000_000
REQUEST_CHARACTERS = 1_000_000
"""Of content. The SDK batches by count, and gRPC refuses a request of over 4 MiB whole."""
LAST_EXPORT_SECONDS = 1.0
SCHEMA_URL = "https://opentelemetry.io/schemas/1.41.0"

log = logging.getLogger(__name__)

_SAMPLED = trace.TraceFlags(trace.TraceFlags.SAMPLED)


class Exporter:
    """It keeps a provider of its own, so that a program which embeds the gateway keeps the global one."""

    def __init__(self, names: Sequence[str]) -> None:
        self._ids = _GivenIds()
        self._capacity = int(os.environ.get("OTEL_BSP_MAX_QUEUE_SIZE") or QUEUE_SPANS)
        self._added = self._added_characters = self._dropped = 0
        self._collectors = [_Watched(_load(name)) for name in names]
        self._provider = TracerProvider(resource=_resource(), id_generator=self._ids, shutdown_on_exit=False)
        for each in self._collectors:
            self._provider.add_span_processor(BatchSpanProcessor(each, max_queue_size=self._capacity))
        self._tracer = self._provider.get_tracer("sluiceway", version("sluiceway"), SCHEMA_URL)

    @property
    def lost(self) -> int:
        return self._dropped + sum(each.failed for each in self._collectors)

    def takes(self, trace_id: str) -> bool:
        """The sampler is asked about the trace and not the span, so that a tree is kept or dropped whole."""
        decision = self._provider.sampler.should_sample(Context(), int(trace_id, 16), "").decision
        if decision is not Decision.RECORD_AND_SAMPLE:
            return False
        if any(self._is_full(each) for each in self._collectors):
            self._dropped += 1  # before any work is spent on it
            return False
        return True

    def add(self, span: Span, trace_id: str, span_id: str, parent_id: str | None) -> None:
        self._added += 1
        self._ids.trace, self._ids.span = int(trace_id, 16), int(span_id, 16)
        context = Context()
        if parent_id:
            parent = trace.SpanContext(self._ids.trace, int(parent_id, 16), False, _SAMPLED)
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
        kind = trace.SpanKind.CLIENT if span.is_remote else trace.SpanKind.INTERNAL
        attributes = cast(dict[str, Any], span.attributes)
        made = self._tracer.start_span(span.name, context, kind, attributes, start_time=span.start_ns)
        if span.error:
            made.set_status(trace.StatusCode.ERROR)
        if isinstance(made, ReadableSpan):
            self._added_characters += _characters(made)
        made.end(span.end_ns)

    async def close(self) -> None:
        """Send what is left. A collector that is known to be down is not waited for at all."""
        closing = threading.Thread(target=self._provider.shutdown, name="sluiceway-spans", daemon=True)
        closing.start()
        began = time.monotonic()
        while closing.is_alive() and not all(each.is_down(began) for each in self._collectors):
            await asyncio.sleep(0.01)

    def _is_full(self, collector: "_Watched") -> bool:
        return (
            self._added - collector.taken >= self._capacity
            or self._added_characters - collector.taken_characters >= QUEUE_CHARACTERS
        )


class _GivenIds(IdGenerator):
    trace = span = 0

    def generate_trace_id(self) -> int:
        return self.trace

    def generate_span_id(self) -> int:
        return self.span


class _Watched(SpanExporter):
    """Counts what passes to an exporter. The batch processor's thread calls it."""

    def __init__(self, inner: SpanExporter) -> None:
        self.taken = self.taken_characters = self.failed = 0
        self._inner = inner
        self._last_failed = False
        self._busy_since: float | None = None

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        self.taken += len(spans)
        failed_before = self.failed
        for request, characters in _requests(spans):
            self._send(request)
            self.taken_characters += characters
        return SpanExportResult.SUCCESS if self.failed == failed_before else SpanExportResult.FAILURE

    def is_down(self, closing_since: float) -> bool:
        return (
            self._last_failed or time.monotonic() - (self._busy_since or closing_since) > LAST_EXPORT_SECONDS
        )

    def shutdown(self) -> None:
        self._inner.shutdown()

    def _send(self, spans: Sequence[ReadableSpan]) -> None:
        self._busy_since = time.monotonic()
        try:
            self._last_failed = self._inner.export(spans) is not SpanExportResult.SUCCESS
        except Exception:
            log.exception("Spans could not be exported.")
            self._last_failed = True
        self._busy_since = None
        self.failed += len(spans) * self._last_failed


def _requests(spans: Sequence[ReadableSpan]) -> Iterator[tuple[list[ReadableSpan], int]]:
    """A batch in pieces that a collector takes, each with the length of its content."""
    request: list[ReadableSpan] = []
    total = 0
    for span in spans:
        characters = _characters(span)
        if request and total + characters > REQUEST_CHARACTERS:
            yield request, total
            request, total = [], 0
        request.append(span)
        total += characters
    yield request, total


def _characters(span: ReadableSpan) -> int:
    attributes = span.attributes or {}
    return sum(len(str(attributes.get(name, ""))) for name in CONTENT)


def _load(name: str) -> SpanExporter:
    for found in entry_points(group="opentelemetry_traces_exporter", name=name):
        return cast(SpanExporter, found.load()())
    if name == "otlp_proto_grpc":
        raise SluicewayError(
            "For gRPC, install opentelemetry-exporter-otlp-proto-grpc; or use http/protobuf."
        )
    raise SluicewayError(f"No exporter called `{name}` is installed.")


def _resource() -> Resource:
    given = Resource.create()
    if not str(given.attributes["service.name"]).startswith("unknown_service"):
        return given
    return given.merge(Resource({"service.name": "sluiceway", "service.version": version("sluiceway")}))
