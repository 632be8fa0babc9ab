"""Starting a server on loopback, and reading what it costs from outside."""

import asyncio
import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import duckdb
import psutil

from benchmarks import traffic
from benchmarks.ports import reserved_port
from sluiceway.gateway.app.jobs import LOAD_SECONDS
from sluiceway.policy.identity import key_digest

CONNECTIONS = 32
START_SECONDS = 120
ADMIN_TOKEN = "benchmark-admin-token-on-loopback"
BACKLOGS = ("sluiceway_capture_queue_bytes", "sluiceway_recorder_backlog_records")
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}

NO_CAPTURE = {"pii": {"capture": "none"}}
EVERYTHING_ON = {"budget": {"day": 10**5, "month": 10**6}, "limits": {"requests_per_minute": 10**6}}
REVERSIBLE = EVERYTHING_ON | {"pii": {"upstream": "reversible"}}


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


@dataclass
class Server:
    name: str
    folder: Path
    headers: Sequence[dict[str, str]] = ({},)
    """Sent in turn."""
    share: float = 1
    """Of a round's requests. A slow gateway gets fewer, so that each takes about as long."""
    port: int = field(default_factory=reserved_port)
    """0 where the server picks its own."""
    path: str = "/v1/chat/completions"
    model: str = traffic.MODEL
    answered: int = 0
    ready_seconds: float = 0

    async def start(self, command: Sequence[object], environment: Mapping[str, str] = {}) -> None:
        """It is ready once it has answered a chat call."""
        direct = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        began, log = time.monotonic(), self.folder / "log"
        with log.open("wb") as output:
            self.process = psutil.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env={**direct, **environment},
                stdout=output,
                stderr=subprocess.STDOUT,
            )
        while time.monotonic() - began < START_SECONDS and self.process.poll() is None:
            self.port = self.port or self._listening_port()
            with contextlib.suppress(aiohttp.ClientConnectionError):
                if self.port:
                    await self.send([traffic.chat()], 1)
                    self.ready_seconds = time.monotonic() - began
                    return
            await asyncio.sleep(0.03)
        raise SystemExit(f"{self.name} did not start:\n{log.read_text()[-2000:]}")

    def stop(self) -> None:
        if hasattr(self, "process") and self.process.poll() is None:
            self.process.terminate()
            self.process.wait()

    async def send(self, bodies: Sequence[bytes], connections: int = CONNECTIONS) -> traffic.Timings:
        url = f"http://127.0.0.1:{self.port}{self.path}"
        bodies = [body.replace(traffic.MODEL.encode(), self.model.encode(), 1) for body in bodies]
        timings = await traffic.send(url, itertools.cycle(self.headers), bodies, connections)
        self.answered += len(bodies)
        return timings

    async def warm_up(self) -> None:
        await self.send([traffic.chat() for _ in range(max(len(self.headers), round(500 * self.share)))])

    async def finish_work(self) -> None:
        """Wait for whatever it does after a reply."""
        await asyncio.sleep(0.3)

    def cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:4]) for each in self._tree())

    def megabytes(self) -> float:
        return sum(each.memory_info().rss for each in self._tree()) / 1e6

    def _listening_port(self) -> int:
        sockets = self.process.net_connections()
        return next((each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN), 0)

    def _tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]


@dataclass
class Sluiceway(Server):
    captures: bool = True
    database: str | None = None

    async def serve(self, upstream: Server, rules: Mapping[str, object], tenants: int) -> None:
        at = {"base_url": f"http://127.0.0.1:{upstream.port}/v1", "api_key": "sk-canned"}
        config = {
            "admin_token": ADMIN_TOKEN,
            "data": "data",
            "database": self.database,
            "upstreams": {"u": at} | {api: {**at, "api": [api]} for api in PATHS},
            "mcp": {"tools": {"url": f"http://127.0.0.1:{upstream.port}/mcp"}},
            "models": {"*": {"upstream": "u"}}
            | {api: {"upstream": api, "model": traffic.MODEL} for api in PATHS},
        }
        (self.folder / "sluiceway.yaml").write_text(json.dumps(config))
        (policies := self.folder / "policies").mkdir()
        (policies / "_defaults.yaml").write_text(json.dumps({"allow": {"models": ["*"]}, **rules}))
        keys = [f"key-{number}" for number in range(tenants)]
        for key in keys:
            policy = f"tenant: tenant-{key}\nkeys:\n  - {{name: web, sha256: '{key_digest(key)}'}}\n"
            (policies / f"{key}.yaml").write_text(policy)
        self.headers, self.captures = [bearer(key) for key in keys], rules is not NO_CAPTURE
        await self.start([sys.executable, "-m", "sluiceway", "serve", "--port", self.port])

    async def finish_work(self) -> None:
        """Masking and the DuckDB load come after the reply, and so does a scrape's share of the work."""
        await asyncio.sleep(LOAD_SECONDS + 1)
        while self.captures and await self._is_behind():
            await asyncio.sleep(1)

    async def _is_behind(self) -> bool:
        url = f"http://127.0.0.1:{self.port}/metrics"
        async with aiohttp.request("GET", url, headers=bearer(ADMIN_TOKEN), raise_for_status=True) as reply:
            values = dict(line.rsplit(" ", 1) for line in (await reply.text()).splitlines() if line)
        return any(float(values[name]) for name in BACKLOGS)

    def check_books(self) -> None:
        """Once it has stopped, DuckDB itself must hold every answered call, and the content of each."""
        with duckdb.connect(next((self.folder / "data").glob("*.duckdb")), read_only=True) as duck:
            calls, captures = duck.execute(
                "SELECT (SELECT count(*) FROM ledger WHERE status = 200 AND error IS NULL AND cost_usd > 0),"
                " (SELECT count(*) FROM captures)"
            ).fetchall()[0]
        if (calls, captures) != (self.answered, self.answered * self.captures):
            raise SystemExit(
                f"{self.name} answered {self.answered} calls, but recorded {calls} and captured {captures}."
            )


class Bench:
    """Owns the servers of one run, and stops them."""

    def __init__(self, scratch: Path, stack: contextlib.ExitStack) -> None:
        self.checked_calls = 0
        self._scratch = scratch
        self._stack = stack
        self._folders = itertools.count()
        self.upstream = self.add(Server("The upstream", self.folder()))

    def folder(self) -> Path:
        (folder := self._scratch / str(next(self._folders))).mkdir()
        return folder

    def add(self, server: Server) -> Server:
        self._stack.callback(server.stop)
        return server

    async def start_upstream(self) -> None:
        command = [sys.executable, "-m", "benchmarks.proxy_upstream", self.upstream.port]
        await self.upstream.start(command, {"PYTHONPATH": str(Path(__file__).parent.parent)})

    async def sluiceway(self, name: str, rules: Mapping[str, object], tenants: int = 1) -> Sluiceway:
        self.add(server := Sluiceway(name, self.folder()))
        await server.serve(self.upstream, rules, tenants)
        await server.warm_up()
        return server

    def retire(self, *servers: Server) -> None:
        """Call it when they have finished their work."""
        for server in servers:
            server.stop()
            if isinstance(server, Sluiceway):
                server.check_books()
                self.checked_calls += server.answered
