"""Metrics, spans and logs for a running gateway."""

import asyncio
import calendar
import contextlib
from collections.abc import AsyncIterator

from sluiceway.gateway.app.parts import Parts
from sluiceway.metering.periods import LENGTHS, period_at
from sluiceway.metering.telemetry import logs
from sluiceway.metering.telemetry.exposition import Scrapers, pieces
from sluiceway.metering.telemetry.ledger_tail import LedgerTail
from sluiceway.metering.telemetry.metrics import Metrics
from sluiceway.metering.telemetry.tracing import Tracing, start_tracing
from sluiceway.metering.telemetry.waste_tail import WasteTail
from sluiceway.policy.identity import Caller, current_caller
from sluiceway.store.errors import Refusal, StoreUnavailable
from sluiceway.store.records.base import now

JOBS = ("policies", "config", "ledger", "duckdb", "batches", "retention", "runs", "temporal", "metrics")
DATABASE_SECONDS = 5
"""Prometheus gives a scrape ten seconds."""
UNSCRAPED_SECONDS = 60


def configure_logging() -> None:
    """Mask every logger's lines, and say in each whose request it is about."""
    logs.install(_current_ids)


def _current_ids() -> logs.Ids:
    if (caller := current_caller.get()) is None:
        return {}
    ids = {"tenant": caller.tenant, "run_id": caller.run_id, "trace_id": caller.trace_id}
    return {name: value for name, value in ids.items() if value}


class Telemetry:
    def __init__(self, gateway: Parts) -> None:
        self.metrics = Metrics()
        self._gateway = gateway
        self._scrapers = Scrapers()
        self._ledger = LedgerTail(gateway.store.db, self.metrics.charge)
        self._waste = WasteTail(gateway.store, self.metrics.waste)
        self._tracing: Tracing | None = None

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        gateway = self._gateway
        gateway.store.db.observers.append(self.metrics.observe)
        gateway.server.refusal_observers.append(self._refused)
        gateway.models.metering.translator.observers.append(self.metrics.dropped.add)
        self._tracing = start_tracing(gateway.store, self._provider_of, gateway.redactor.flush)
        async with self._tracing.running() if self._tracing else contextlib.nullcontext():
            keeping_up = asyncio.create_task(self._keep_up())
            try:
                yield
            finally:
                keeping_up.cancel()
                await asyncio.wait([keeping_up])
                await self._waste.close()

    async def scrape(self, prometheus: str | None = None) -> AsyncIterator[bytes]:
        """The metrics as text. `prometheus` names the server that asks, if it is one."""
        self._read_process()
        failing = set(self._gateway.problems)
        try:
            async with asyncio.timeout(DATABASE_SECONDS):
                await self._read_database()
                await self._count_costs(await self._gateway.store.db.newest_record())
        except (StoreUnavailable, TimeoutError):  # the rest is needed most at such a time
            failing.add("metrics")
        await self._waste.catch_up()
        self.metrics.failing.series = {}
        for job in (*JOBS, *failing):
            self.metrics.failing.set((job,), job in failing)
        scrape = self._scrapers.begin(prometheus) if prometheus else None
        for family in self.metrics.families:
            for piece in pieces(family, scrape):
                yield piece
                await asyncio.sleep(0)  # streams go on while a large scrape is written
        if prometheus and scrape:
            self._scrapers.finish(prometheus, scrape)

    async def _keep_up(self) -> None:
        """Count the costs that no scrape has come for, so that a late one has little to catch up on."""
        mark = 0
        while True:
            await asyncio.sleep(UNSCRAPED_SECONDS)
            if self._gateway.local_url and self._gateway.config.admin_token:  # it can be scraped
                with contextlib.suppress(StoreUnavailable):
                    await self._count_costs(mark)
                    mark = await self._gateway.store.db.newest_record()

    async def _count_costs(self, last: int) -> None:
        self.metrics.cost.limit = self._gateway.config.cost_series
        await self._ledger.count_up_to(last)

    def _provider_of(self, name: str) -> str:
        upstream = self._gateway.models.directory.upstreams.get(name)
        return (upstream.provider.name if upstream else None) or name

    def _refused(self, caller: Caller | None, refusal: Refusal) -> None:
        self.metrics.refused(caller.tenant if caller else "", refusal)

    def _read_process(self) -> None:
        gateway, metrics = self._gateway, self.metrics
        for labels, count in gateway.redactor.hits.items():
            metrics.pii_hits.set(labels, count)
        for tenant, count in gateway.redactor.shed.items():
            metrics.shed.set((tenant,), count)
        for tenant, traffic in gateway.limiter.traffic.items():
            metrics.in_flight.set((tenant,), traffic.in_flight)
        metrics.healthy.clear()
        states = gateway.models.access.balancer.states(gateway.models.directory.upstreams)
        for where, health in sorted(states, key=lambda each: each[1].is_cooling):  # the worse one stands
            metrics.healthy.set(metrics.healthy.admit(where), int(not health.is_cooling))
        metrics.queued.set((), gateway.redactor.queued_bytes)
        metrics.spans_lost.set((), self._tracing.lost if self._tracing else 0)

    async def _read_database(self) -> None:
        gateway, metrics, moment = self._gateway, self.metrics, now()
        policies = {tenant: each.policy for tenant, each in gateway.authority.policies.by_tenant.items()}
        spent = {}
        for length in LENGTHS:
            periods = {
                tenant: period_at(length, moment, policy.timezone)
                for tenant, policy in policies.items()
                if length in ("day", "month") or getattr(policy.budget, length) is not None
            }
            spent[length] = await gateway.ledger.spent(periods) if periods else {}
        waiting = await gateway.inbox.count()
        backlog, lag = await gateway.store.warehouse.backlog()

        metrics.backlog.set((), backlog)
        metrics.lag.set((), lag)
        of_day = (moment.timestamp() % 86_400) / 86_400
        days = calendar.monthrange(moment.year, moment.month)[1]
        metrics.elapsed.set(("day",), of_day)
        metrics.elapsed.set(("month",), (moment.day - 1 + of_day) / days)
        for family in (metrics.spend, metrics.budget, metrics.waiting):  # tenants and budgets come and go
            family.series = {}
        for tenant in policies:
            metrics.waiting.set((tenant,), waiting.get(tenant, 0))
        for length, amounts in spent.items():
            for tenant, amount in amounts.items():
                metrics.spend.set((tenant, length), amount)
                if (cap := getattr(policies[tenant].budget, length)) is not None:
                    metrics.budget.set((tenant, length), cap)
