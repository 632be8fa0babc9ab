"""Declaring routes whose handlers speak ASGI directly, which is cheaper than Litestar's request objects."""

from collections.abc import Callable
from typing import cast

from litestar.handlers import ASGIRouteHandler, BaseRouteHandler, HTTPRouteHandler
from litestar.types import ASGIApp, Method, Receive, Scope, Send

from sluiceway.gateway.http import wire
from sluiceway.gateway.http.wire import Handler, Http
from sluiceway.store.errors import Refusal


def route(path: str, *methods: Method) -> Callable[[Handler], BaseRouteHandler]:
    """`path` is Litestar's, as in `/v1/runs/{run_id:str}`. `http.segments()` gives its parts."""

    def declare(handler: Handler) -> BaseRouteHandler:
        async def checked(http: Http) -> None:
            if http.method not in methods:
                http.reply_headers["allow"] = ", ".join(methods)
                raise Refusal(405, "method_not_allowed", f"This path takes {' or '.join(methods)}.")
            await handler(http)

        app = wire.serves(checked)

        async def handle(scope: Scope, receive: Receive, send: Send) -> None:
            await app(cast(wire.Scope, scope), receive, send)

        async def hand_over() -> ASGIApp:
            return handle

        opt = {"methods": methods, "app": app}
        if "{" in path:  # Litestar cannot route a path with parameters to an ASGI handler
            return HTTPRouteHandler(path, http_method=list(methods), status_code=200, opt=opt)(hand_over)
        return ASGIRouteHandler(path, copy_scope=False, opt=opt)(handle)

    return declare


def unknown_path() -> Refusal:
    message = (
        "This gateway does not serve this path. Its base URL ends in /v1, and it serves /chat/completions,"
        " /responses, /completions, /embeddings, /models and /messages."
    )
    return Refusal(404, "unknown_path", message)
