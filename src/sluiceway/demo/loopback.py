"""Small servers beside the gateway, each on a loopback port of its own."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

import uvicorn
from starlette.applications import Starlette

from sluiceway.gateway.http.server import KEEP_ALIVE_SECONDS, listen

HOST = "127.0.0.1"


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """It has to outlast the gateway, whose runs still call it while they come to rest."""
        yield


@contextlib.asynccontextmanager
async def on_loopback(make_app: Callable[[str], Starlette]) -> AsyncIterator[str]:
    """Serve the app that is made for a free port's URL, and give that URL."""
    with listen(HOST, 0) as listener:
        url = f"http://{HOST}:{listener.getsockname()[1]}"
        config = uvicorn.Config(
            make_app(url),
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=1,
        )
        server = _Server(config)
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield url
        finally:
            server.should_exit = True
            await task
