"""The chores of a running gateway: reloading files, recovering calls, loading DuckDB and expiring data."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import timedelta
from typing import TYPE_CHECKING

from sluiceway.gateway.config import load_config
from sluiceway.policy import erasure
from sluiceway.policy.audit import chain
from sluiceway.policy.registry import PolicyFolder
from sluiceway.store.database import Tx
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import last_purge, now
from sluiceway.store.sealing import GATEWAY

if TYPE_CHECKING:
    from sluiceway.gateway.gateway import Gateway

log = logging.getLogger(__name__)

RELOAD_SECONDS = 0.5
LOAD_SECONDS = 5
TEMPORAL_SECONDS = 2
RETENTION_SECONDS = 3600
NEEDS_RESTART = ("data", "database", "temporal", "policies", "names", "tiktoken")


class Upkeep:
    def __init__(self, gateway: "Gateway", policies: PolicyFolder | None) -> None:
        self.problems: dict[str, str] = {}
        """What is going wrong now, by chore."""
        self._gateway = gateway
        self._store = gateway.store
        self._policies = policies
        self._config_stamps = [self._config_stamp()] * 2
        self._last_purge = 0
        self._audited: object = None

    @contextlib.asynccontextmanager
    async def running(
        self, resume_runs: bool, temporal: Callable[[], Awaitable[object]] | None
    ) -> AsyncIterator[None]:
        self._last_purge = await last_purge(self._store.db)
        await self._keep_books()
        await self._audit_policies()
        chores: dict[str, tuple[float, Callable[[], Awaitable[object]]]] = {
            "policies": (RELOAD_SECONDS, self._reload_policies),
            "config": (RELOAD_SECONDS, self._reload_config),
            "ledger": (1, self._keep_books),
            "duckdb": (LOAD_SECONDS, self._load_warehouse),
            "retention": (RETENTION_SECONDS, self.enforce_retention),
        }
        if resume_runs:
            chores["runs"] = (1, self._gateway.runtime.housekeep)
        if temporal:
            chores["temporal"] = (TEMPORAL_SECONDS, temporal)
            await self._attempt("temporal", temporal)  # so that the first runs are watched over too
        tasks = [asyncio.create_task(self._repeat(name, *chore)) for name, chore in chores.items()]
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def enforce_retention(self) -> None:
        removed = 0
        for tenant, loaded in list(self._gateway.authority.policies.by_tenant.items()):
            if days := loaded.policy.retention_days:
                removed += await erasure.expire(self._store, tenant, days)
                removed += await self._gateway.runtime.expire(tenant, now() - timedelta(days=days))
        await self._gateway.ledger.drop_idle_counters()
        await self._store.process.forget_dead()
        if removed:
            await self._store.db.scrub(thoroughly=False)
            await self._store.warehouse.load()

    async def _repeat(self, name: str, seconds: float, chore: Callable[[], Awaitable[object]]) -> None:
        await asyncio.sleep(0 if name in ("runs", "retention") else seconds)
        while True:
            await self._attempt(name, chore)
            await asyncio.sleep(seconds)

    async def _attempt(self, name: str, chore: Callable[[], Awaitable[object]]) -> None:
        """A problem is logged when it appears and when it clears, not on every round."""
        try:
            await chore()
        except Exception as error:
            if self.problems.get(name) != str(error):
                log.error("%s: %s", name, error, exc_info=not isinstance(error, SluicewayError))
            self.problems[name] = str(error)
        else:
            if self.problems.pop(name, None):
                log.warning("%s: in order again.", name)

    async def _keep_books(self) -> None:
        await self._store.process.beat()
        if recovered := await self._gateway.ledger.recover():
            log.warning("%d calls that nobody settled were charged their estimates.", recovered)
        await self._gateway.state.drop_expired()
        if (purge := await last_purge(self._store.db)) != self._last_purge:
            self._last_purge = purge
            self._gateway.redactor.forget()
            self._gateway.joiner.forget()

    async def _load_warehouse(self) -> None:
        if (await self._store.warehouse.backlog())[0]:
            await self._store.warehouse.load(patience=1)

    async def _reload_policies(self) -> None:
        if self._policies is None:
            return
        if await asyncio.to_thread(self._policies.reload):
            self._gateway.authority.policies = self._policies.policies
        await self._audit_policies()
        if self._policies.problems:
            problems = " ".join(dict.fromkeys(self._policies.problems.values()))
            raise SluicewayError(f"{problems} The last good policy stays in force.")

    async def _audit_policies(self) -> None:
        policies = self._gateway.authority.policies
        if policies is self._audited or self._policies is None:  # a sidecar knows only its own tenant
            return
        versions = {tenant: loaded.version for tenant, loaded in policies.by_tenant.items()}
        keys = await self._store.keyring.of(GATEWAY)

        def note_changes(tx: Tx) -> None:
            tx.lock("policy_versions")
            before: dict[str, str] = dict(tx.all("SELECT tenant, version FROM policy_versions"))
            changed = sorted(
                each for each in versions.keys() | before if versions.get(each) != before.get(each)
            )
            tx.many("DELETE FROM policy_versions WHERE tenant = ?", [(each,) for each in changed])
            tx.many(
                "INSERT INTO policy_versions VALUES (?, ?)",
                [(t, versions[t]) for t in changed if t in versions],
            )
            entries = [
                Audit(
                    tenant=tenant,
                    action="policy_changed" if tenant in versions else "policy_removed",
                    subject=f"was {before[tenant]}" if tenant in before else "new",
                    policy_version=versions.get(tenant),
                    happened_at=now(),
                )
                for tenant in changed
            ]
            if entries:
                chain(tx, keys, *entries)

        await self._store.db.write(note_changes)
        self._audited = policies

    async def _reload_config(self) -> None:
        applied, glimpsed = self._config_stamps
        stamp = self._config_stamps[1] = self._config_stamp()
        if stamp == applied or stamp != glimpsed or self._gateway.config_path is None:
            return
        try:
            config = load_config(self._gateway.config_path)
            for key in NEEDS_RESTART:
                if getattr(config, key) != getattr(self._gateway.config, key):
                    raise SluicewayError(f"A change to `{key}` needs a restart.")
            self._gateway.configure(config)
        except SluicewayError as error:
            raise SluicewayError(f"{error} The last good config stays in force.") from error
        self._config_stamps[0] = stamp

    def _config_stamp(self) -> tuple[int, int] | None:
        with contextlib.suppress(OSError):
            if path := self._gateway.config_path:
                return path.stat().st_mtime_ns, path.stat().st_size
        return None
