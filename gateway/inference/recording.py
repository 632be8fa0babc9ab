"""Recording runs that some other framework drives."""

from collections.abc import Sequence

from sluiceway.policy.identity import Caller
from sluiceway.store.database import Tx
from sluiceway.store.records.base import Record, append
from sluiceway.store.records.runs import RunUpdate
from sluiceway.store.store import Store


async def record_run(store: Store, caller: Caller, run_id: str, records: Sequence[Record]) -> None:
    await store.db.write(lambda tx: append_run(tx, caller, run_id, records))


def append_run(tx: Tx, caller: Caller, run_id: str, records: Sequence[Record]) -> None:
    """A caller may name any run. That of one of the gateway's own graphs keeps its status and its route."""
    sql = "SELECT 1 FROM graph_runs WHERE tenant = ? AND run_id = ?"
    is_own = tx.one(sql, caller.tenant, run_id) is not None
    append(tx, [each for each in records if not (is_own and isinstance(each, RunUpdate))])
