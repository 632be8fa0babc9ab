"""Background jobs: reloading files, recovering calls, loading DuckDB and expiring data."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from datetime import timedelta

from sluiceway.gateway.app.alerts import AlertSender
from sluiceway.gateway.app.parts import Parts
from sluiceway.gateway.app.reloading import ConfigReloader, PolicyReloader
from sluiceway.gateway.approvals.notices import HeldCallNotices
from sluiceway.gateway.attribution.evidence import drop_old_evidence
from sluiceway.gateway.llm.endpoints.batch_results import settle_batches
from sluiceway.gateway.upstreams.peers import FIRST
from sluiceway.policy import erasure
from sluiceway.policy.flow import Flow
from sluiceway.policy.tenants import Tenants
from sluiceway.store.deleting import purges_after
from sluiceway.store.errors import Refusal, SluicewayError
from sluiceway.store.format_1 import seal_clear_content
from sluiceway.store.records.base import now
from sluiceway.store.ticks import until_tick

log = logging.getLogger(__name__)

RELOAD_SECONDS = 0.5
LOAD_SECONDS = 10
"""A load costs about 20 ms however little it adds. Commands load what is pending themselves."""
CROWDED_CALLS = 500
TEMPORAL_SECONDS = 2
BATCH_SECONDS = 60
EVIDENCE_SECONDS = 60
RETENTION_SECONDS = 3600
BROADCAST_SECONDS = 0.2
FIRST_WORKERS = ("duckdb", "batches", "evidence", "retention", "old broadcasts")
"""The jobs that one worker does for all."""


class BackgroundJobs:
    def __init__(self, gateway: Parts, tenants: Tenants | None) -> None:
        self.problems = gateway.problems
        self._gateway = gateway
        self._store = gateway.store
        self._removed = tenants.removed if tenants else {}
        self._policies = PolicyReloader(gateway, tenants) if tenants else None
        self.config = ConfigReloader(gateway)
        self._notices = HeldCallNotices(gateway.store, gateway.authority, gateway.redactor, gateway.upstreams)
        self._alerts = AlertSender(gateway)
        self._last_purge = 0
        gateway.peers.handlers["problems"] = self._own_problems

    @contextlib.asynccontextmanager
    async def running(
        self, resume_runs: bool, temporal: Callable[[], Awaitable[object]] | None
    ) -> AsyncIterator[None]:
        self._last_purge, _ = await purges_after(self._store.db, None)
        await self._recover_and_expire()
        jobs: dict[str, tuple[float, Callable[[], Awaitable[object]]]] = {
            "config": (RELOAD_SECONDS, self.config.reload),
            "ledger": (1, self._recover_and_expire),
            "held calls": (1, self._tend_held_calls),
            "duckdb": (LOAD_SECONDS, self._load_warehouse),
            "batches": (BATCH_SECONDS, lambda: settle_batches(self._gateway.models)),
            "evidence": (EVIDENCE_SECONDS, lambda: drop_old_evidence(self._store.db)),
            "retention": (RETENTION_SECONDS, self.enforce_retention),
        }
        if self._policies:  # a sidecar has none
            await self._policies.audit()
            jobs["policies"] = (RELOAD_SECONDS, self._policies.reload)
            jobs["alerts"] = (1, self._alerts.send_due)
        if broadcasts := self._gateway.broadcasts:
            await broadcasts.receive()
            jobs["broadcasts"] = (BROADCAST_SECONDS, broadcasts.receive)
            jobs["old broadcasts"] = (EVIDENCE_SECONDS, broadcasts.drop_old)
        if not self._gateway.peers.is_first:
            jobs = {name: job for name, job in jobs.items() if name not in FIRST_WORKERS}
            jobs["workers"] = (1, self._copy_problems)
        if resume_runs:
            jobs["runs"] = (1, self._gateway.runtime.housekeep)
        if temporal:
            jobs["temporal"] = (TEMPORAL_SECONDS, temporal)
            await self._attempt("temporal", temporal)  # so that the first runs are watched over too
        tasks = [asyncio.create_task(self._repeat(name, *job)) for name, job in jobs.items()]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self._alerts.close()

    async def enforce_retention(self) -> None:
        await erasure.finish_erasures(self._store)
        # A gateway of the first release that outlived the migration has gone on writing in clear.
        removed = await seal_clear_content(self._store.db, self._store.keyring)
        in_force = {name: each.policy for name, each in self._gateway.authority.policies.by_tenant.items()}
        for tenant, policy in (in_force | self._removed).items():
            if ages := list(filter(None, (policy.capture_days, policy.retention_days))):
                removed += await erasure.expire_captures(self._store, tenant, min(ages))
            if days := policy.retention_days:
                removed += await erasure.expire(self._store, tenant, days)
                removed += await self._gateway.runtime.expire(tenant, now() - timedelta(days=days))
        await self._gateway.ledger.drop_idle_counters()
        await self._store.process.forget_dead()
        await self._gateway.pipeline.guards.held.drop_expired()
        await Flow(self._store, self._gateway.authority).drop_expired()
        if removed:
            await self._store.db.scrub()
            await self._store.warehouse.load()

    async def _repeat(self, name: str, seconds: float, job: Callable[[], Awaitable[object]]) -> None:
        await asyncio.sleep(0 if name in ("runs", "retention") else seconds)
        while True:
            await self._attempt(name, job)
            await asyncio.sleep(until_tick(seconds) if seconds <= 1 else seconds)

    async def _own_problems(self) -> AsyncGenerator[dict[str, str], None]:
        yield self.problems

    async def _copy_problems(self) -> None:
        """So that /readyz says the same at every worker."""
        with contextlib.suppress(Refusal):  # it is being replaced
            problems = await self._gateway.peers.call(FIRST, "problems")
            for name in FIRST_WORKERS:
                self.problems.pop(name, None)
                if name in problems:
                    self.problems[name] = problems[name]

    async def _attempt(self, name: str, job: Callable[[], Awaitable[object]]) -> None:
        """A problem is logged when it appears and when it clears, not on every round."""
        try:
            await job()
        except Exception as error:
            if self.problems.get(name) != str(error):
                log.error("%s: %s", name, error, exc_info=not isinstance(error, SluicewayError))
            self.problems[name] = str(error)
        else:
            if self.problems.pop(name, None):
                log.warning("%s: in order again.", name)

    async def _recover_and_expire(self) -> None:
        await self._store.process.beat()
        if recovered := await self._gateway.ledger.recover():
            log.warning(
                "%d calls that nobody settled were charged their holds, or else estimates.", recovered
            )
        await self._gateway.state.drop_expired()
        self._last_purge, purges = await purges_after(self._store.db, self._last_purge)
        if purges:
            self._gateway.forget()
        if any(each.before is None for each in purges):
            self._gateway.runtime.forget()

    async def _tend_held_calls(self) -> None:
        await self._gateway.pipeline.guards.held.expire_due()
        await self._notices.send_due(self._gateway.config.approval_webhook)

    async def _load_warehouse(self) -> None:
        calls = sum(each.in_flight for each in self._gateway.limiter.traffic.values())
        self._store.warehouse.is_crowded = calls >= CROWDED_CALLS
        if (await self._store.warehouse.backlog())[0]:
            await self._store.warehouse.load(patience=1)
