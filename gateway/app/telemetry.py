"""Metrics, spans and logs for a running gateway.

The first worker answers every scrape and keeps the totals. The others hand it what they have counted since
the last one, so no counter falls when one of them is replaced.
"""

import asyncio
import calendar
import contextlib
from collections import Counter
from collections.abc import AsyncGenerator, AsyncIterator
from datetime import datetime, timedelta
from typing import NamedTuple
from zoneinfo import ZoneInfo

from sluiceway.gateway.app.parts import Parts
from sluiceway.gateway.upstreams.peers import FIRST
from sluiceway.metering.periods import LENGTHS, period_at
from sluiceway.metering.telemetry import logs
from sluiceway.metering.telemetry.exposition import Scrapers, pieces
from sluiceway.metering.telemetry.ledger_tail import LedgerTail
from sluiceway.metering.telemetry.metrics import Metrics
from sluiceway.metering.telemetry.series import Family, Labels, Series
from sluiceway.metering.telemetry.tracing import Tracing, start_tracing
from sluiceway.metering.telemetry.waste_tail import WasteTail
from sluiceway.policy.identity import Caller, current_caller
from sluiceway.store.errors import Refusal, StoreUnavailable
from sluiceway.store.records.base import now

JOBS = ("policies", "config", "ledger", "duckdb", "batches", "retention", "runs", "temporal", "metrics")
DATABASE_SECONDS = 5
"""Prometheus gives a scrape ten seconds."""
WORKER_SECONDS = 2
UNSCRAPED_SECONDS = 60


class Gauges(NamedTuple):
    """One worker's."""

    in_flight: dict[str, int]
    queued_bytes: int
    is_cooling: list[tuple[Labels, bool]]
    failing: set[str]


def configure_logging() -> None:
    """Mask every logger's lines, and say in each whose request it is about."""
    logs.install(_current_ids)


def _current_ids() -> logs.Ids:
    if (caller := current_caller.get()) is None:
        return {}
    ids = {"tenant": caller.tenant, "run_id": caller.run_id, "trace_id": caller.trace_id}
    return {name: value for name, value in ids.items() if value}


def _share_of_month(moment: datetime, zone: str) -> float:
    """How much of it is over."""
    local = moment.astimezone(ZoneInfo(zone))
    first = local.replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    return (local - first) / timedelta(days=calendar.monthrange(local.year, local.month)[1])


class Telemetry:
    def __init__(self, gateway: Parts) -> None:
        self.metrics = Metrics()
        self._gateway = gateway
        self._scrapers = Scrapers()
        self._ledger = LedgerTail(gateway.store.db, self.metrics.charge)
        self._waste = WasteTail(gateway.store, self.metrics.waste)
        self._tracing: Tracing | None = None
        self._read = Counter[tuple[Family, Labels]]()
        """How far each count that is kept elsewhere has been added to its metric."""
        self._asking: dict[int, asyncio.Task[Gauges | None]] = {}
        gateway.peers.handlers |= {"scrape": self._scrape, "metrics": self._hand_over}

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
                for task in (tasks := [keeping_up, *self._asking.values()]):
                    task.cancel()
                await asyncio.wait(tasks)
                await self._waste.close()

    def scrape(self, prometheus: str | None = None) -> AsyncIterator[bytes]:
        """The metrics as text. `prometheus` names the server that asks, if it is one."""
        return self._gateway.peers.stream(FIRST, "scrape", prometheus)

    async def _scrape(self, prometheus: str | None) -> AsyncGenerator[bytes, None]:
        failing = await self._read_workers()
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
        while self._gateway.peers.is_first:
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

    async def _read_workers(self) -> set[str]:
        """Returns the jobs that are failing."""
        metrics, asking = self.metrics, self._asking
        for number in self._gateway.peers.others:
            if number not in asking or asking[number].done():
                asking[number] = asyncio.create_task(self._ask(number))
        if asking:  # an answer that comes late is counted then
            await asyncio.wait(asking.values(), timeout=WORKER_SECONDS)
        answers = [
            self._read_process(),
            *(task.result() if task.done() else None for task in asking.values()),
        ]
        workers = list(filter(None, answers))
        in_flight = Counter({tenant: 0 for (tenant,) in metrics.in_flight.series})
        for each in workers:
            in_flight.update(each.in_flight)
        for tenant, count in in_flight.items():
            metrics.in_flight.set((tenant,), count)
        metrics.healthy.clear()
        states = (state for each in workers for state in each.is_cooling)
        for where, is_cooling in sorted(states, key=lambda state: state[1]):  # the worse one stands
            metrics.healthy.set(metrics.healthy.admit(where), int(not is_cooling))
        metrics.queued.set((), sum(each.queued_bytes for each in workers))
        return {job for each in answers for job in (each.failing if each else ["metrics"])}

    async def _ask(self, number: int) -> Gauges | None:
        try:
            gauges, counted = await self._gateway.peers.call(number, "metrics")
        except Refusal:
            return None
        for family, series in zip(self.metrics.families, counted, strict=True):
            family.merge(series)
        return Gauges(*gauges)

    async def _hand_over(self) -> AsyncGenerator[tuple[Gauges, list[dict[Labels, Series]]], None]:
        yield self._read_process(), [family.take() for family in self.metrics.families]

    def _read_process(self) -> Gauges:
        gateway, metrics = self._gateway, self.metrics
        counts: dict[tuple[Family, Labels], int] = {
            **{(metrics.pii_hits, labels): count for labels, count in gateway.redactor.hits.items()},
            **{(metrics.shed, (tenant,)): count for tenant, count in gateway.redactor.shed.items()},
            (metrics.spans_lost, ()): self._tracing.lost if self._tracing else 0,
        }
        for (family, labels), count in counts.items():
            family.add(labels, count - self._read[family, labels])
            self._read[family, labels] = count
        states = gateway.models.access.balancer.states(gateway.models.directory.upstreams)
        return Gauges(
            {tenant: traffic.in_flight for tenant, traffic in gateway.limiter.traffic.items()},
            gateway.redactor.queued_bytes,
            [(where, health.is_cooling) for where, health in states],
            set(gateway.problems),
        )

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
        metrics.elapsed.set(("day",), (moment.timestamp() % 86_400) / 86_400)
        metrics.elapsed.set(("month",), _share_of_month(moment, "UTC"))
        for family in (metrics.spend, metrics.budget, metrics.forecast, metrics.waiting):
            family.series = {}  # tenants and budgets come and go
        for tenant, policy in policies.items():
            share = _share_of_month(moment, policy.timezone)
            metrics.forecast.set((tenant,), float(spent["month"].get(tenant, 0)) / share if share else 0)
            metrics.waiting.set((tenant,), waiting.get(tenant, 0))
        for length, amounts in spent.items():
            for tenant, amount in amounts.items():
                metrics.spend.set((tenant, length), amount)
                if (cap := getattr(policies[tenant].budget, length)) is not None:
                    metrics.budget.set((tenant, length), cap)
