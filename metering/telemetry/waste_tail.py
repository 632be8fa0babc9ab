"""Reading each mark of waste into the counter of exactly one process, as `ledger_tail` does for costs."""

import asyncio
import contextlib
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING

from sluiceway.metering.telemetry.ledger_tail import HISTORY_SECONDS
from sluiceway.metering.telemetry.series import Family
from sluiceway.store import warehouse_tables
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import now
from sluiceway.store.store import Store
from sluiceway.store.summaries import whole

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

PATIENCE_SECONDS = 2
"""DuckDB may be busy with a page. What a scrape does not wait for is in the next."""


class WasteTail:
    def __init__(self, store: Store, counter: Family) -> None:
        self._store = store
        self._counter = counter
        self._earliest = now() - timedelta(seconds=HISTORY_SECONDS)
        self._counting: asyncio.Task[None] | None = None

    async def catch_up(self) -> None:
        if self._counting is None or self._counting.done():
            self._counting = asyncio.create_task(self._count())
        await asyncio.wait([self._counting], timeout=PATIENCE_SECONDS)

    async def close(self) -> None:
        if self._counting:
            await self._counting

    async def _count(self) -> None:
        db, take = self._store.db, "UPDATE metrics_position SET waste_seq = ? WHERE waste_seq = ?"
        with contextlib.suppress(SluicewayError):  # the jobs `duckdb` and `metrics` report these
            ((position,),) = await db.read(lambda tx: tx.all("SELECT waste_seq FROM metrics_position"))
            if position >= await db.newest_record():
                return
            reaches, sums = await self._store.warehouse.as_loaded(lambda duck: self._after(duck, position))
            if reaches > position and await db.write(lambda tx: tx.run(take, reaches, position)):
                for tenant, kind, dollars in sums:
                    self._counter.add((tenant, kind), dollars)

    def _after(self, duck: "DuckDBPyConnection", position: int) -> tuple[int, list[tuple[str, str, Decimal]]]:
        reaches = warehouse_tables.position(duck, self._store.keyring.installation) or 0
        if reaches <= position:  # also where the file has yet to be rebuilt after an upgrade
            return reaches, []
        # Binding parameters would make DuckDB import NumPy.
        sql = f"""SELECT tenant, kind, sum(cost_usd) FROM {whole(duck, "waste_marks")}
            WHERE seq > {position:d} AND seq <= {reaches:d} AND cost_usd > 0
                AND started_at > '{self._earliest:%Y-%m-%d %H:%M:%S}'
            GROUP BY ALL"""
        return reaches, duck.execute(sql).fetchall()
