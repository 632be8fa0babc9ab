"""A gateway in a process of its own, steady traffic for it, and the reckoning that ends each fault."""

import asyncio
import contextlib
import itertools
import json
import re
import resource
from collections import Counter
from decimal import Decimal
from pathlib import Path

import aiohttp
import psycopg

from sluiceway.metering.budgets import dollars
from sluiceway.store.store import open_store
from tests.support.environment import connect_sqlite
from tests.support.site import Site, eventually

BUDGET = {"month": 10_000}
PER_CALL = Decimal("0.00014")
"""The cost of the upstream's usual answer."""

_WITH_LIMITS = """
import importlib, json, runpy, sys
for name, value in json.loads(sys.argv.pop(1)).items():
    module, _, constant = name.rpartition(".")
    module = importlib.import_module(f"sluiceway.{module}")
    getattr(module, constant)
    setattr(module, constant, value)
runpy.run_module("sluiceway", run_name="__main__")
"""


class FaultSite(Site):
    """Both tenants have a budget, so that every call takes a hold."""

    def __init__(self, folder, upstream):
        super().__init__(folder, upstream)
        self.limits = {}
        """Constants to shorten in the gateway's process, such as `gateway.http.server.DRAIN_SECONDS`."""
        self.answered = []
        """The ids of the calls whose whole answer reached the caller."""
        self.configure(tiktoken=False)
        for tenant in ("acme", "globex"):
            self.policy(tenant, budget=BUDGET, pii={"capture": "none"})

    def mask_and_capture(self):
        """Only where the fault may touch content, because the gateway then takes twice as long to start."""
        self.policy("acme", budget=BUDGET)
        self.policy("globex", budget=BUDGET, pii={"upstream": "reversible"})

    async def ask(self, text="Hello?", *, stream=False, **options):
        reply = await self.chat(text, body={"stream": stream, "max_tokens": 50}, **options)
        if reply.status == 200 and reply.raw.endswith(b"data: [DONE]\n\n" if stream else b"}"):
            self.answered.append(reply.headers["x-sluiceway-call"])
        return reply

    @contextlib.asynccontextmanager
    async def traffic(self, callers=8, pause=0.0, tagged=False):
        """Plain and streamed calls of both tenants, each with its own text. Yields a count of statuses.

        With `tagged`, one in five names a new run and a new user.
        """
        statuses, is_over = Counter(), False

        async def keep_calling():
            while not is_over:
                n = next(_numbers)
                text = f"订单 {n} 在哪里?" if n % 3 else f"Order {n}: write to ann{n}@example.com"
                key = "acme-key" if n % 4 < 2 else "globex-key"
                tags = {"run": f"run-{n}", "user": f"user-{n}"} if tagged and n % 5 == 0 else {}
                try:
                    status = (await self.ask(text, stream=n % 2 == 1, key=key, **tags)).status
                except aiohttp.ClientError:
                    status = "broken"
                statuses[status] += 1
                await asyncio.sleep(pause if status == 200 else 0.05)

        tasks = [asyncio.create_task(keep_calling()) for _ in range(callers)]
        try:
            yield statuses
        finally:
            is_over = True
            await asyncio.gather(*tasks)

    async def answers_more(self, count):
        wanted = len(self.answered) + count
        await eventually(lambda: len(self.answered) >= wanted, 60)

    async def readiness(self):
        return await self.request("GET", "/readyz")

    async def becomes_ready(self):
        async def is_ready():
            return (await self.readiness()).json == {"status": "ok", "failing": []}

        await eventually(is_ready)

    async def connect(self):
        host, port = self.url.removeprefix("http://").split(":")
        return await asyncio.open_connection(host, int(port))

    def limit_files(self, size=resource.RLIM_INFINITY):
        """To the gateway's processes alone, the disk is full past `size` bytes of any file."""
        for each in self.serving_processes():
            resource.prlimit(each.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def megabytes(self):
        return sum(each.memory_info().rss for each in self.serving_processes()) / 2**20

    def peak_megabytes(self):
        """Of the largest process."""
        statuses = (Path(f"/proc/{each.pid}/status").read_text() for each in self.serving_processes())
        return max(int(re.search(r"VmHWM:\s*(\d+)", each)[1]) for each in statuses) / 1024

    def descriptors(self):
        return sum(each.num_fds() for each in self.serving_processes())

    def rows(self, query):
        if url := self.config.get("database"):
            with psycopg.connect(url) as connection:
                return connection.execute(query).fetchall()
        with contextlib.closing(connect_sqlite(self.data / "sluiceway.sqlite")) as database:
            return database.execute(query).fetchall()

    async def reconcile(self, *, unsent=0):
        """Check the ledger against the callers, the budgets and the upstream. Stops the gateway.

        Up to `unsent` rows may be of calls that never reached the upstream. Returns the ledger.
        """
        await eventually(lambda: not self.rows("SELECT 1 FROM open_calls"))
        await eventually(lambda: not self.upstream.open_requests)
        await self.stop()
        assert self.process.returncode == 0, self.log_path.read_text()
        assert "database" in self.config or self.rows("PRAGMA integrity_check") == [("ok",)]
        async with open_store(self.data, self.config.get("database")) as store:
            columns = "call_id, tenant, kind, status, error, cost_usd, usage_source"
            ledger = await store.warehouse.rows(f"SELECT {columns} FROM calls ORDER BY started_at")
        by_id = {row["call_id"]: row for row in ledger}
        assert (
            len(by_id) == len(ledger) == self.rows("SELECT count(*) FROM records WHERE kind = 'ledger'")[0][0]
        )
        assert len(set(self.answered)) == len(self.answered)
        for call_id in self.answered:
            assert (by_id[call_id]["status"], by_id[call_id]["cost_usd"]) == (200, PER_CALL), by_id[call_id]
        assert 0 <= sum(row["kind"] == "llm" for row in ledger) - len(self.upstream.requests) <= unsent

        assert self.rows("SELECT * FROM spend WHERE held <> 0") == []
        costs = Counter()
        for row in ledger:
            costs[row["tenant"]] += row["cost_usd"] or 0
        months = (
            "SELECT tenant, sum(spent) FROM spend WHERE scope = 'tenant' AND length(period) = 7 GROUP BY 1"
        )
        assert {tenant: dollars(spent) for tenant, spent in self.rows(months) if spent} == +costs
        return ledger

    def _program(self):
        return ("-c", _WITH_LIMITS, json.dumps(self.limits)) if self.limits else super()._program()


_numbers = itertools.count()


def outcomes(ledger):
    return Counter((row["status"], row["error"]) for row in ledger)
