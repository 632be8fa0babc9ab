"""An OTLP/HTTP receiver on loopback, which decodes the spans that it is sent."""

from dataclasses import dataclass

from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2


@dataclass
class Span:
    name: str
    kind: str
    trace: str
    id: str
    parent: str
    start: float
    end: float
    failed: bool
    attributes: dict
    resource: dict


class Collector:
    def __init__(self):
        self.spans = []
        self.headers = []
        """Of each request."""
        self.raw = b""

    async def __aenter__(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/v1/traces", self._receive)
        self._runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def named(self, name):
        return [span for span in self.spans if span.name == name]

    def outline(self, root):
        """The names under a span id, indented. Every span must be under it, exactly once."""

        def lines(parent, depth):
            for span in sorted((s for s in self.spans if s.parent == parent), key=lambda s: s.start):
                yield "  " * depth + span.name
                yield from lines(span.id, depth + 1)

        found = list(lines(root, 0))
        assert len({span.trace for span in self.spans}) == 1
        assert len(found) == len(self.spans) == len({span.id for span in self.spans}), (found, self.spans)
        return found

    async def _receive(self, request):
        body = await request.read()
        self.raw += body
        self.headers.append(request.headers)
        for resource in ExportTraceServiceRequest.FromString(body).resource_spans:
            about = _attributes(resource.resource)
            self.spans += [_span(span, about) for scope in resource.scope_spans for span in scope.spans]
        return web.Response(content_type="application/x-protobuf")


def _span(span, resource):
    return Span(
        name=span.name,
        kind=trace_pb2.Span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
        trace=span.trace_id.hex(),
        id=span.span_id.hex(),
        parent=span.parent_span_id.hex(),
        start=span.start_time_unix_nano / 1e9,
        end=span.end_time_unix_nano / 1e9,
        failed=span.status.code == trace_pb2.Status.STATUS_CODE_ERROR,
        attributes=_attributes(span),
        resource=resource,
    )


def _attributes(holder):
    return {each.key: _value(each.value) for each in holder.attributes}


def _value(value):
    kind = value.WhichOneof("value")
    return (
        [_value(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)
    )
