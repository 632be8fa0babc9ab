"""The MCP route: each server at /mcp/NAME, over streamable HTTP."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable
from urllib.parse import urlsplit

from sluiceway.conversation.values import string
from sluiceway.gateway.http.errors import unknown_path
from sluiceway.gateway.http.routing import route
from sluiceway.gateway.http.wire import Http
from sluiceway.gateway.mcp import messages
from sluiceway.gateway.mcp.messages import CALL, LISTEN, Message
from sluiceway.gateway.mcp.proxy import McpProxy
from sluiceway.gateway.pipeline.adapters import Registration
from sluiceway.store.errors import Refusal

_TAGS = {"traceparent": "traceparent", "tracestate": "tracestate", "dev.sluiceway/run": "x-sluiceway-run"}
"""Keys of `_meta`, and the headers that they stand in for. A client sets its headers once for all calls."""
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
FOLLOW_UP_SECONDS = 1


@route("/mcp/{rest:path}", "GET", "POST", "DELETE")
async def server(http: Http, proxy: McpProxy) -> None:
    """Serves an MCP server at `/mcp/NAME`, over streamable HTTP."""
    name, *path = http.segments()[1:] or [""]
    message = Message(http.method)
    http.error_body = lambda refusal: messages.protocol_error(refusal, message)
    if path and (path[0] != "key" or len(path) != 2):
        raise unknown_path()
    _check_origin(http)
    key = path[1] if path else None  # for clients that can set no headers
    caller = await http.identify(key, may_finish_work=True)
    if http.method == "POST":
        message = messages.read_message(await http.body())
        messages.check(message, http.headers)
        if tags := {header: tag for at, header in _TAGS.items() if (tag := string(message.meta, at))}:
            http.headers.update(tags)
            caller = await http.identify(key, may_finish_work=True)
    if not message.finishes_work:
        http.refuse_if_draining()
    try:
        with http.until_disconnect():
            call = proxy.call(caller, name, message, http.headers, http)
            await (_until_shutdown(http, call) if http.method == "GET" or message.method == LISTEN else call)
    except Refusal as refusal:
        if http.has_started or not messages.is_for_model(refusal, message):
            raise
        for observe in http.server.refusal_observers:
            observe(caller, refusal)
        await http.reply(messages.worded(refusal, message))
    if http.server.is_draining and message.method == CALL:
        http.server.follow_up_by = time.monotonic() + FOLLOW_UP_SECONDS


def _check_origin(http: Http) -> None:
    """The specification asks for this, against web pages that rebind their name to the gateway's address."""
    if (origin := http.headers.get("origin")) is None:
        return
    own = (*_LOOPBACK, urlsplit(http.server.public_url or "").hostname or "localhost")
    with contextlib.suppress(ValueError):
        if urlsplit(origin).hostname in own:
            return
    raise Refusal(403, "permission_denied", "Pages of this origin may not use MCP servers.")


async def _until_shutdown(http: Http, listening: Awaitable[None]) -> None:
    """A stream of notifications never ends, so it is not work that a shutdown should wait for."""
    task = asyncio.ensure_future(listening)
    try:
        while not (task.done() or http.server.is_draining):
            await asyncio.wait([task], timeout=0.5)
        if task.done():
            task.result()
    finally:
        task.cancel()


SERVERS = Registration(McpProxy, [server])
