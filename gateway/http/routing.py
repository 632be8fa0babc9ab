"""Declaring routes whose handlers speak ASGI directly, which is cheaper than Litestar's request objects."""

from collections.abc import Callable
from typing import cast

from litestar import asgi
from litestar.handlers import ASGIRouteHandler
from litestar.types import Receive, Scope, Send

from sluiceway.gateway.http import wire
from sluiceway.gateway.http.wire import Handler, Http
from sluiceway.store.errors import Refusal


def route(path: str, *methods: str) -> Callable[[Handler], ASGIRouteHandler]:
    """`path` is Litestar's, as in `/v1/runs/{run_id:str}`. `http.segments()` gives its parts."""

    def declare(handler: Handler) -> ASGIRouteHandler:
        async def checked(http: Http) -> None:
            if http.method not in methods:
                http.reply_headers["allow"] = ", ".join(methods)
                raise Refusal(405, "method_not_allowed", f"This path takes {' or '.join(methods)}.")
            await handler(http)

        app = wire.serves(checked)

        async def handle(scope: Scope, receive: Receive, send: Send) -> None:
            await app(cast(wire.Scope, scope), receive, send)

        return asgi(path, copy_scope=False, opt={"methods": methods})(handle)

    return declare
