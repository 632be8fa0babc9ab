"""The Prometheus route."""

from sluiceway.gateway.admin.access import require_token
from sluiceway.gateway.admin.parts import AdminParts
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http
from sluiceway.metering.telemetry.exposition import CONTENT_TYPE


@route("/metrics", "GET")
async def metrics(http: Http, parts: AdminParts) -> None:
    """Serves the metrics in Prometheus's text format. It needs `metrics_token` or the admin token."""
    await require_token(http, http.server.admin_token, http.server.metrics_token)
    with http.until_disconnect():  # a scrape that was given up does not count as read
        async for piece in parts.scrape(_prometheus(http)):
            if not http.has_started:
                await http.start(200, {"content-type": CONTENT_TYPE, "cache-control": "no-store"})
            await http.send(piece)


def _prometheus(http: Http) -> str | None:
    """A name for the Prometheus server that asks. Two behind one address can differ in their query."""
    if not http.headers.get("user-agent", "").startswith("Prometheus/"):
        return None
    host, *_ = http.scope.get("client") or ("",)
    return f"{host}?{http.query}"


ROUTES = [metrics]
