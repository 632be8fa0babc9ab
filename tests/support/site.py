"""A folder with a config and policies, and a real gateway serving it on a real socket."""

import asyncio
import contextlib
import json
import os
import signal
import time
from collections import Counter
from dataclasses import dataclass

import aiohttp
import msgspec
import psutil
import yaml

from sluiceway.gateway.app.gateway import open_gateway
from sluiceway.gateway.app.routes import serving
from sluiceway.gateway.http.server import listen
from sluiceway.metering.budgets import dollars
from sluiceway.policy.identity import key_digest
from sluiceway.store.records.calls import Call
from tests.support.processes import python

ADMIN_TOKEN = "admin-token-for-tests-of-32-chars"
UPSTREAM_KEY = "sk-upstream-0123456789abcdef"
EVERYTHING = {"models": ["*"], "agents": ["*"], "graphs": ["*"]}
PLAIN_COLUMNS = Call.__struct_fields__[: Call.__struct_fields__.index("charge")]
HELLO = [{"role": "user", "content": "Hello?"}]


@dataclass
class Reply:
    status: int
    headers: dict
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)

    @property
    def events(self):
        """The data of each event of a stream."""
        data = [line[5:].strip() for line in self.raw.splitlines() if line.startswith(b"data:")]
        return [each.decode() if each == b"[DONE]" else json.loads(each) for each in data]


@dataclass
class Finished:
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.code == 0, self.err
        return json.loads(self.out)


def key_entry(key, **fields):
    return {"name": key, "sha256": key_digest(key), **fields}


async def eventually(check, seconds=20):
    """Wait until `check` (which may be async) gives something true, and return it."""
    deadline, pause = time.monotonic() + seconds, 0.005
    while True:
        result = check()
        result = await result if asyncio.iscoroutine(result) else result
        if result:
            return result
        assert time.monotonic() < deadline, f"still {result!r} after {seconds} s"
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.03)


def is_running(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


class Site:
    """Starts with the tenants acme and globex, who may do everything.

    A tenant's keys are `acme-key` and the approver's `acme-ops`. The model `fast` costs $1 per million
    tokens in and $2 out, and any other name passes through.
    """

    def __init__(self, folder, upstream):
        self.folder = folder
        self.upstream = upstream
        self.config_path = folder / "sluiceway.yaml"
        self.data = folder / ".sluiceway"
        self.log_path = folder / "serve.log"
        self.gateway = self.process = self.url = None
        self.workers = 1
        """For `spawn`."""
        self._running = contextlib.AsyncExitStack()
        self.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        (folder / "policies").mkdir(parents=True)
        self.config = {
            "admin_token": ADMIN_TOKEN,
            "tiktoken": "TIKTOKEN_CACHE_DIR" in os.environ,
            "upstreams": {"main": {"base_url": upstream.url, "api_key": UPSTREAM_KEY, "retries": 0}},
            "models": {
                "fast": {"upstream": "main", "model": "small-1", "price": {"input": 1, "output": 2}},
                "*": {"upstream": "main"},
            },
        }
        self.configure()
        self.policy("acme")
        self.policy("globex")

    def configure(self, **sections):
        """Set top-level keys of the config. Mappings are merged one level deep."""
        for name, value in sections.items():
            self.config[name] = self.config.get(name, {}) | value if isinstance(value, dict) else value
        self.config_path.write_text(yaml.safe_dump(self.config, allow_unicode=True, sort_keys=False))

    def policy(self, tenant, /, **rules):
        keys = [key_entry(f"{tenant}-key"), key_entry(f"{tenant}-ops", approver=True), *rules.pop("keys", [])]
        policy = {
            "tenant": tenant,
            "keys": keys,
            "allow": EVERYTHING,
            "state": {"read": ["*"], "write": ["*"]},
        }
        (self.folder / "policies" / f"{tenant}.yaml").write_text(
            yaml.safe_dump(policy | rules, allow_unicode=True)
        )

    async def start(self):
        """Serve from this process, which is quick and gives `self.gateway`."""
        self.gateway = await self._running.enter_async_context(open_gateway(self.config_path))
        listener = self._running.enter_context(listen("127.0.0.1", 0))
        await self._running.enter_async_context(serving(self.gateway, listener))
        self.url = self.gateway.local_url
        return self

    async def spawn(self, **environment):
        """Serve from a process of its own, by the real command. Its output goes to `self.log_path`."""
        with self.log_path.open("ab") as log:
            self.process = await self._command(
                "serve", "--port", "0", "--workers", str(self.workers), environment=environment, output=log
            )
        self._running.push_async_callback(self._end, self.process)

        async def is_ready():
            assert self.process.returncode is None, self.log_path.read_text()
            with contextlib.suppress(aiohttp.ClientError, psutil.NoSuchProcess):
                for each in psutil.Process(self.process.pid).net_connections("tcp4"):
                    if each.status == psutil.CONN_LISTEN:
                        self.url = f"http://127.0.0.1:{each.laddr.port}"
                        return (await self.request("GET", "/readyz")).status == 200
            return False

        await eventually(is_ready, 60)
        return self

    async def kill(self):
        workers = psutil.Process(self.process.pid).children() if self.workers > 1 else []
        self.process.kill()
        await self.process.wait()
        await eventually(lambda: not any(map(is_running, workers)))

    def serving_processes(self):
        parent = psutil.Process(self.process.pid)
        return parent.children() if self.workers > 1 else [parent]

    async def stop(self):
        await self._running.aclose()
        self.gateway = None

    async def close(self):
        await self.http.close()
        await self.stop()

    async def cli(self, *arguments, stdin="", **environment):
        process = await self._command(
            *map(str, arguments), environment=environment, output=asyncio.subprocess.PIPE
        )
        out, err = await process.communicate(stdin.encode())
        return Finished(process.returncode, out.decode(), err.decode())

    async def request(self, method, path, body=None, *, key="acme-key", headers=None, **tags):
        """`tags` become x-sluiceway-* headers. A body that is not bytes is sent as JSON."""
        headers = self.headers(key, **tags) | (headers or {})
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        async with self.http.request(method, self.url + path, data=data, headers=headers) as response:
            return Reply(response.status, response.headers, await response.read())

    async def chat(self, text="Hello?", *, body=None, **options):
        request = {"model": "fast", "messages": [{"role": "user", "content": text}]} | (body or {})
        return await self.request("POST", "/v1/chat/completions", request, **options)

    def headers(self, key="acme-key", **tags):
        credential = {"authorization": f"Bearer {key}"} if key else {}
        tagged = {f"x-sluiceway-{name}": value for name, value in tags.items()}
        return {"content-type": "application/json"} | credential | tagged

    def openai(self, key="acme-key", **options):
        import openai  # slow to import, and most tests do without it

        client = openai.AsyncOpenAI(base_url=f"{self.url}/v1", api_key=key, **{"max_retries": 0} | options)
        self._running.push_async_callback(client.close)
        return client

    def anthropic(self, key="acme-key"):
        import anthropic

        client = anthropic.AsyncAnthropic(base_url=self.url, api_key=key, max_retries=0)
        self._running.push_async_callback(client.close)
        return client

    async def sql(self, query):
        """Rows from DuckDB. Money is Decimal when served from this process, and float through the command."""
        if self.gateway is None:
            return (await self.cli("sql", query, "--json")).json
        await self.gateway.redactor.flush()
        return await self.gateway.store.warehouse.rows(query)

    async def calls(self, columns="*"):
        """The ledger, oldest first. Plain columns come from the store's records, as DuckDB costs 80 ms."""
        names = PLAIN_COLUMNS if columns == "*" else columns.split(", ")
        if self.gateway is None or not set(names) <= set(PLAIN_COLUMNS):
            return await self.sql(f"SELECT {columns} FROM calls ORDER BY started_at")
        await self.gateway.redactor.flush()
        rows = await self.table(f"SELECT body FROM records WHERE kind = '{Call.table}' ORDER BY seq")
        calls = [msgspec.json.decode(body, type=Call) for (body,) in rows]
        for call in calls:
            call.started_at = call.started_at.replace(tzinfo=None)
        calls.sort(key=lambda call: call.started_at)
        return [{name: getattr(call, name) for name in names} for call in calls]

    async def table(self, query):
        """Rows from the transactional database."""
        return await self.gateway.store.db.read(lambda tx: tx.all(query))

    async def assert_books_balance(self):
        """No call is open, no hold remains, and each tenant's counter equals its ledger."""
        await eventually(self._is_idle)
        assert await self.table("SELECT * FROM spend WHERE held <> 0") == []
        month = (
            "SELECT tenant, sum(spent) FROM spend WHERE scope = 'tenant' AND length(period) = 7 GROUP BY 1"
        )
        counters = {tenant: dollars(int(spent)) for tenant, spent in await self.table(month) if spent}
        ledger = Counter()
        for call in await self.calls("tenant, cost_usd"):
            ledger[call["tenant"]] += call["cost_usd"] or 0
        assert counters == +ledger

    async def _is_idle(self):
        return not await self.table("SELECT 1 FROM open_calls")

    async def _command(self, *arguments, environment, output):
        return await python(
            *self._program(),
            *arguments,
            cwd=self.folder,
            env=os.environ | environment,
            stdin=asyncio.subprocess.PIPE,
            stdout=output,
            stderr=output,
        )

    def _program(self):
        return "-m", "sluiceway"

    async def _end(self, process):
        if process.returncode is None:
            process.send_signal(signal.SIGTERM)
            await process.wait()
