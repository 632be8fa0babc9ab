"""Declaring routes whose handlers speak ASGI directly, which is cheaper than Litestar's request objects."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any, get_type_hints

from litestar.handlers import ASGIRouteHandler, BaseRouteHandler, HTTPRouteHandler
from litestar.types import ASGIApp, Method, Receive, Scope, Send

from sluiceway.gateway.http.errors import as_refusal, refusal_headers, shutting_down
from sluiceway.gateway.http.wire import Http
from sluiceway.policy.identity import current_caller
from sluiceway.store.errors import Refusal

Handler = Callable[..., Awaitable[None]]


def route(path: str, *methods: Method) -> Callable[[Handler], BaseRouteHandler]:
    """`path` is Litestar's, as in `/v1/runs/{run_id:str}`.

    A handler takes the request, and then any parts of the gateway that it needs, which are found by type.
    """

    def declare(handler: Handler) -> BaseRouteHandler:
        needs = [kind for name, kind in get_type_hints(handler).items() if name not in ("http", "return")]

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            await _serve(Http(scope, receive, send), methods, handler, needs)

        async def hand_over() -> ASGIApp:
            return app

        opt: dict[str, Any] = {"methods": methods, "app": app, "doc": handler.__doc__}
        if "{" in path:  # Litestar cannot route a path with parameters to an ASGI handler
            return HTTPRouteHandler(path, http_method=list(methods), status_code=200, opt=opt)(hand_over)
        return ASGIRouteHandler(path, copy_scope=False, opt=opt)(app)

    return declare


def with_small_body(app: ASGIApp, most: int) -> ASGIApp:
    """For routes that Litestar serves, which would wait for a body for ever, and count it nowhere."""

    async def read_first(scope: Scope, receive: Receive, send: Send) -> None:
        http = Http(scope, receive, send)

        async def receive_again() -> Any:
            return unread.pop() if unread else await receive()

        try:
            unread = [{"type": "http.request", "body": await http.body(copies=1, most=most)}]
        except Refusal as refusal:
            await http.reply(http.error_body(refusal), refusal.status, refusal_headers(refusal))
            await http.end()
        else:
            await app(scope, receive_again, send)
        finally:
            http.release()

    return read_first


async def _serve(http: Http, methods: tuple[Method, ...], handler: Handler, needs: list[type]) -> None:
    """Whatever the handler raises is worded in the caller's protocol."""
    server, will_retry = http.server, False
    current_caller.set(None)  # a connection's next request may inherit the last one's context
    try:
        if http.method not in methods:
            http.reply_headers["allow"] = ", ".join(methods)
            raise Refusal(405, "method_not_allowed", f"This path takes {' or '.join(methods)}.")
        await handler(http, *[server.parts[kind] for kind in needs])
    except (Exception, asyncio.CancelledError) as error:
        if isinstance(error, asyncio.CancelledError) and not server.is_draining:
            raise
        refusal = as_refusal(error) if isinstance(error, Exception) else shutting_down()
        if refusal.code == "store_unavailable":
            server.store_failed_at = time.monotonic()
        for observe in server.refusal_observers:
            observe(http.caller, refusal)
        error.__traceback__ = refusal.__traceback__ = None  # its frames hold the body, and the error itself
        if http.has_started:
            return  # an unfinished reply makes the server drop the connection, which clients notice
        await http.reply(http.error_body(refusal), refusal.status, refusal_headers(refusal))
        will_retry = refusal.retry_after is not None and not server.is_draining
    finally:
        http.release()
    if will_retry and "expect" not in http.headers:
        await http.discard_body()
    if not http.has_started:  # the caller has gone
        await http.start(499, {})
    await http.end()
