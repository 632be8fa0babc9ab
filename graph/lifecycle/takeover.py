"""Which runs this process takes from others: by its own sweep, at a scheduler's offer, or by command."""

import asyncio
import time

from sluiceway.graph.lifecycle.approval_service import ApprovalService
from sluiceway.graph.lifecycle.catalog import Catalog
from sluiceway.graph.lifecycle.driver import Driver, RunKey
from sluiceway.graph.scheduling import NOBODY, NotHere, ScheduleState
from sluiceway.graph.storage import runs
from sluiceway.graph.storage.runs import FINISHED, VERSION_GONE, RunRow
from sluiceway.policy.authority import Authority
from sluiceway.store.store import Store

SCHEDULERS_TURN_SECONDS = 10
"""How long a scheduler has to act on a run before the sweep does."""
STALLED_SECONDS = 5
VERSION_SEARCH_SECONDS = 10
"""How long a process that lacks a run's version waits for another to take it, before it marks it waiting."""


class Takeover:
    def __init__(
        self, store: Store, authority: Authority, catalog: Catalog, driver: Driver, approvals: ApprovalService
    ) -> None:
        self._store = store
        self._authority = authority
        self._catalog = catalog
        self._driver = driver
        self._approvals = approvals
        self._me = store.process.id
        self._free_since: dict[RunKey, float] = {}
        self._lacking: tuple[object, set[tuple[str, str, int]]] = None, set()
        """The catalog's listings, and the waiting runs (with their epochs) that have no version in them."""

    async def sweep(self) -> None:
        """Take over the runs of dead processes. With a scheduler, only those that it has not acted on."""
        patience, now = SCHEDULERS_TURN_SECONDS if self._driver.notify else 0, time.monotonic()
        await self._driver.stop_cancelled()
        await self._approvals.expire_due(list(self._catalog.listings), patience, self._me)
        idle = await self._idle()
        free = {self._me} | await self._store.process.dead_among(idle.values())
        self._free_since = {key: self._free_since.get(key, now) for key in idle if idle[key] in free}
        for key, since in self._free_since.items():
            if idle[key] != self._me and now < since + patience:
                continue
            if (row := await self._find(key)) and row.status == "running" and row.owner in free:
                is_overdue = now >= since + patience + VERSION_SEARCH_SECONDS
                if row.owner == self._me or is_overdue or await self._driver.can_advance(row):
                    self._driver.launch(row)
        await self._resume_where_version_is_back()

    async def offer(self, tenant: str, run: str, lost: str | None) -> ScheduleState:
        await self._approvals.expire_due_of(tenant, run, NOBODY)
        row = await self._find((tenant, run))
        if row and row.status == "running" and await self._is_free(row.owner, lost):
            if not await self._driver.can_advance(row):
                raise NotHere
            self._driver.launch(row, quietly=True)
            return ScheduleState(holder=self._me)
        return await self._schedule_state(row)

    async def advance_own(self, tenant: str, run: str) -> ScheduleState:
        key = tenant, run
        while (row := await self._find(key)) and row.status == "running":
            if row.owner not in (self._me, NOBODY) and not self._driver.has(key):
                break
            task = None if self._driver.is_broken(key) else self._driver.launch(row, quietly=True)
            if task is None:
                raise NotHere
            await asyncio.wait([task])
            if not task.cancelled() and (error := task.result()):
                raise error
        return await self._schedule_state(row)

    async def abandoned(self, silence: float) -> list[RunRow]:
        """The runs of processes that send no heartbeat for `silence` seconds. No clocks are compared."""
        process, idle = self._store.process, await self._idle()
        dead = await process.dead_among(idle.values())
        if doubtful := set(idle.values()) - dead - {self._me}:
            before = await process.heartbeats()
            await asyncio.sleep(silence)
            after = await process.heartbeats()
            dead |= {owner for owner in doubtful if after.get(owner, 0) <= before.get(owner, 0)}
        rows = [await self._find(key) for key, owner in idle.items() if owner in dead]
        return [row for row in rows if row and row.status == "running" and row.owner in dead]

    async def _idle(self) -> dict[RunKey, str]:
        """The owners of the running runs that are not under way here, those with most crashes first."""
        sql = "SELECT tenant, id, graph, owner FROM graph_runs WHERE status = 'running' ORDER BY crashes DESC"
        driver, graphs = self._driver, self._catalog.listings
        return {
            (tenant, run): owner
            for tenant, run, graph, owner in await self._store.db.read(lambda tx: tx.all(sql))
            if tenant not in self._authority.policies.closed  # its runs wait for its file to be mended
            if graph in graphs and not (driver.has((tenant, run)) or driver.is_broken((tenant, run)))
        }

    async def _is_free(self, owner: str, lost: str | None) -> bool:
        """A scheduler that was itself cut off reports every process lost, so the heartbeat is checked too."""
        if owner != lost:
            return owner == NOBODY
        return (await self._store.process.heartbeats()).get(owner, 0) < time.time() - STALLED_SECONDS

    async def _resume_where_version_is_back(self) -> None:
        sql = (
            f"SELECT tenant, id, epoch FROM graph_runs WHERE status = 'waiting' AND reason = '{VERSION_GONE}'"
        )
        listings, rows = self._catalog.listings, await self._store.db.read(lambda tx: tx.all(sql))
        waiting = {row for row in rows if row[0] not in self._authority.policies.closed}
        checked = self._lacking[1] if self._lacking[0] is listings else set()
        for tenant, run, epoch in waiting - checked:
            row = await self._find((tenant, run))
            if row and row.awaits_version and await self._driver.can_advance(row):
                self._driver.launch(row)
                waiting.remove((tenant, run, epoch))
        self._lacking = listings, waiting

    async def _schedule_state(self, row: RunRow | None) -> ScheduleState:
        if row is None or row.status in FINISHED:
            return ScheduleState(is_over=True)
        if row.status == "running":
            return ScheduleState(holder=row.owner)
        expiry = await self._approvals.next_expiry(row)
        return ScheduleState(expires_in=expiry and max(expiry - time.time(), 0.1))

    async def _find(self, key: RunKey) -> RunRow | None:
        return await self._store.db.read(lambda tx: runs.find(tx, *key))
