"""Every route in one Litestar app, and serving a gateway with it."""

import contextlib
import functools
import re
from collections.abc import Callable
from typing import Any

from litestar import Litestar, Request, Response
from litestar.exceptions import HTTPException

from sluiceway.gateway.admin import health, metrics
from sluiceway.gateway.admin.api import routes as admin
from sluiceway.gateway.admin.console import routes as console
from sluiceway.gateway.app.gateway import Gateway
from sluiceway.gateway.app.parts import PROTOCOLS
from sluiceway.gateway.hosting import approvals, feedback, runs, state, threads
from sluiceway.gateway.http.errors import as_refusal, openai_error, refusal_headers, unknown_path
from sluiceway.gateway.http.routing import with_small_body
from sluiceway.gateway.http.server import Adopt, Listener, run_server
from sluiceway.gateway.http.wire import SERVER_STATE, Receive, Send
from sluiceway.gateway.langgraph import routes as langgraph
from sluiceway.gateway.llm.endpoints import routes as endpoints
from sluiceway.gateway.llm.messages import anthropic_error
from sluiceway.gateway.llm.routes import CALLS
from sluiceway.store.errors import Refusal

ROUTES = [
    *(each for protocol in PROTOCOLS for each in protocol.routes),
    *(
        each
        for module in (
            endpoints,
            runs,
            approvals,
            threads,
            state,
            feedback,
            langgraph,
            metrics,
            health,
            admin,
            console,
        )
        for each in module.ROUTES
    ),
]
_SHORTCUTS = {path: each.opt["app"] for each in CALLS for path in each.paths}
"""Model calls skip Litestar's layers, through which each chunk of a stream would pass twice."""
_CONSOLE_PATH = re.compile(r"\W*console\b")
_PROVIDER_PATH = re.compile(
    r"(/v1/v1|/v2(?=/rerank))?(?=/(chat|completions|embeddings|responses|messages|models|conversations|files"
    r"|batches|images|audio|moderations|rerank)(/|$))"
)
"""A base URL may lack /v1, or have it where the Anthropic SDK adds its own. Cohere's SDK adds /v2."""


def serving(
    gateway: Gateway, listener: Listener, is_needed: Callable[[], bool] = lambda: False
) -> contextlib.AbstractAsyncContextManager[Adopt]:
    """Serve until the block ends, and then let the work in flight finish."""
    app = litestar_app()
    forms = with_small_body(app, console.LARGEST_FORM)

    async def dispatch(scope: Any, receive: Receive, send: Send) -> None:
        scope[SERVER_STATE] = gateway.server
        if scope["path"] not in _SHORTCUTS and (found := _PROVIDER_PATH.match(scope["path"])):
            scope["path"] = "/v1" + scope["path"][found.end() :]
            scope["raw_path"] = b"/v1" + scope["raw_path"][found.end() :]
        if (serve := _SHORTCUTS.get(scope["path"])) is None:
            serve = forms if scope["method"] == "POST" and _CONSOLE_PATH.match(scope["path"]) else app
        await serve(scope, receive, send)

    return run_server(dispatch, gateway.server, listener, lambda: gateway.runtime.is_busy or is_needed())


@functools.cache
def litestar_app() -> Litestar:
    handlers: dict[Any, Any] = dict.fromkeys((Exception, 404, 405), _refuse)
    return Litestar(ROUTES, exception_handlers=handlers, openapi_config=None, logging_config=None)


def _refuse(request: Request[Any, Any, Any], error: Exception) -> Response[Any]:
    if isinstance(error, HTTPException):
        status = error.status_code
        error = unknown_path() if status == 404 else Refusal(status, "invalid_request", error.detail)
    refusal = as_refusal(error)
    word = anthropic_error if "anthropic-version" in request.headers else openai_error
    return Response(word(refusal), status_code=refusal.status, headers=refusal_headers(refusal))
