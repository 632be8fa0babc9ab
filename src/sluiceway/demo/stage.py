"""Starting all that the demo runs: the model, an A2A agent, an MCP server and the gateway."""

import asyncio
import contextlib
import socket
import tempfile
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

import aiohttp
from starlette.applications import Starlette

from sluiceway.demo import messages, shop
from sluiceway.demo.folder import CONFIG, ROUTER, TENANTS, Folder
from sluiceway.demo.loopback import HOST, on_loopback
from sluiceway.demo.remote import a2a_app
from sluiceway.demo.settings import Model, config_text, policy_text
from sluiceway.demo.stand_in import StandIn
from sluiceway.evals.fitting.fit import fit_router
from sluiceway.gateway.app.config import load_config
from sluiceway.gateway.app.gateway import Gateway, open_gateway
from sluiceway.gateway.app.routes import serving

ROUTER_PRECISION = 0.9
"""Lower than `router fit` asks for, which a few hundred examples could not confirm."""


@dataclass(frozen=True)
class Stage:
    folder: Folder
    gateway: Gateway
    url: str
    http: aiohttp.ClientSession
    keys: dict[str, str]
    model: Model
    stand_in: StandIn | None
    urls: dict[str, str]

    def console_link(self, page: str) -> str:
        """It signs in with the admin token."""
        return f"{self.url}/console/login?token={self.keys['admin']}&next=/console/{quote(page, safe='?=')}"

    def roll_out(self, version: str) -> None:
        """Edit the config, as an operator would, without waiting for the gateway to notice."""
        self.folder.insist(CONFIG, config_text(self.model, self.urls, self.keys["admin"], version))
        self.gateway.configure(load_config(self.folder.config))


@contextlib.asynccontextmanager
async def open_stage(folder: Folder, listener: socket.socket, model: Model | None) -> AsyncIterator[Stage]:
    """Without a model, it starts the stand-in."""
    url, keys = f"http://{HOST}:{listener.getsockname()[1]}", folder.keys()
    async with contextlib.AsyncExitStack() as stack:
        http = await stack.enter_async_context(aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()))

        async def start(make_app: Callable[[str], Starlette]) -> str:
            return await stack.enter_async_context(on_loopback(make_app))

        stand_in = StandIn()
        model = model or Model.stand_in_at(await start(lambda _: stand_in.app))
        urls = {
            "agent": await start(lambda own: a2a_app(url, http, own)),
            "shop": await start(lambda _: shop.mcp_app()),
        }
        folder.insist(CONFIG, config_text(model, urls, keys["admin"], "model"))
        for tenant in TENANTS:
            folder.write(f"policies/{tenant}.yaml", policy_text(tenant, keys, model))
        await asyncio.to_thread(_fit, folder)
        gateway = await stack.enter_async_context(open_gateway(folder.config))
        await stack.enter_async_context(serving(gateway, listener))
        yield Stage(folder, gateway, url, http, keys, model, stand_in if model.is_stand_in else None, urls)


def _fit(folder: Folder) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        fit_router(messages.training(), Path(scratch), precision=ROUTER_PRECISION)
        for file in sorted(Path(scratch).iterdir()):
            folder.insist(f"{ROUTER}/{file.name}", file.read_bytes())
