"""Metrics, spans and logs for a running gateway."""

import asyncio
import calendar
import contextlib
import logging
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from sluiceway.gateway.spending import periods
from sluiceway.metering.budgets import dollars
from sluiceway.metering.telemetry.exposition import Scrapers, pieces
from sluiceway.metering.telemetry.metrics import Metrics
from sluiceway.policy.identity import Caller
from sluiceway.redaction.logs import MaskingFormatter
from sluiceway.store.errors import Refusal, StoreUnavailable
from sluiceway.store.records.base import now
from sluiceway.store.records.calls import Call

if TYPE_CHECKING:
    from sluiceway.gateway.gateway import Gateway

CHORES = ("policies", "config", "ledger", "duckdb", "retention", "runs", "metrics")


def configure_logging() -> None:
    """Send every logger's lines through the masker."""
    handler = logging.StreamHandler()
    handler.setFormatter(MaskingFormatter("%(asctime)s %(levelname)s %(message)s"))
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)


class Telemetry:
    def __init__(self, gateway: "Gateway") -> None:
        self.metrics = Metrics()
        self._gateway = gateway
        self._scrapers = Scrapers()

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self.metrics.cost.limit = 500
        self._gateway.store.db.observers.append(self.metrics.observe)
        self._gateway.store.db.observers.append(lambda r: self.metrics.charge(r) if type(r) is Call else None)
        self._gateway.refusal_observers.append(self._refused)
        yield

    async def scrape(self, prometheus: str | None = None) -> AsyncIterator[bytes]:
        """The metrics as text. `prometheus` names the server that asks, if it is one."""
        self._read_process()
        failing = set(self._gateway.upkeep.problems)
        try:
            await self._read_database()
        except StoreUnavailable:  # the rest is needed most at such a time
            failing.add("metrics")
        for chore in {*CHORES, *failing, *(name for (name,) in self.metrics.failing.series)}:
            self.metrics.failing.set((chore,), chore in failing)
        scrape = self._scrapers.begin(prometheus) if prometheus else None
        for family in self.metrics.families:
            for piece in pieces(family, scrape):
                yield piece
                await asyncio.sleep(0)  # streams go on while a large scrape is written
        if prometheus and scrape:
            self._scrapers.finish(prometheus, scrape)

    def _refused(self, caller: Caller | None, refusal: Refusal) -> None:
        self.metrics.refused(caller.tenant if caller else "", refusal)

    def _read_process(self) -> None:
        gateway, metrics = self._gateway, self.metrics
        for labels, count in gateway.redactor.hits.items():
            metrics.pii_hits.set(labels, count)
        for tenant, count in gateway.redactor.shed.items():
            metrics.shed.set((tenant,), count)
        for tenant, traffic in gateway.spending.traffic.items():
            metrics.in_flight.set((tenant,), traffic.in_flight)
        metrics.queued.set((), gateway.redactor.queued_bytes)

    async def _read_database(self) -> None:
        gateway, metrics, moment = self._gateway, self.metrics, now()
        day, month = periods(moment)
        sql = "SELECT tenant, period, spent FROM spend WHERE scope = 'tenant' AND period IN (?, ?)"
        rows = await gateway.store.db.scan(lambda tx: tx.all(sql, day, month))
        spent = {(tenant, period): int(amount) for tenant, period, amount in rows}
        waiting = await gateway.runtime.count_waiting()
        backlog, lag = await gateway.store.warehouse.backlog()

        metrics.backlog.set((), backlog)
        metrics.lag.set((), lag)
        of_day = (moment.timestamp() % 86_400) / 86_400
        days = calendar.monthrange(moment.year, moment.month)[1]
        metrics.elapsed.set(("day",), of_day)
        metrics.elapsed.set(("month",), (moment.day - 1 + of_day) / days)
        for family in (metrics.spend, metrics.budget, metrics.waiting):  # tenants and budgets come and go
            family.series = {}
        for tenant, loaded in gateway.authority.policies.by_tenant.items():
            budget = loaded.policy.budget
            metrics.waiting.set((tenant,), waiting.get(tenant, 0))
            for name, period, cap in (("day", day, budget.day), ("month", month, budget.month)):
                metrics.spend.set((tenant, name), dollars(spent.get((tenant, period), 0)))
                if cap is not None:
                    metrics.budget.set((tenant, name), cap)
