"""Joining labels to runs, inside DuckDB.

The result is the temporary table `judged`: a row for each selected run, with `taken` and `expected` as
JSON text (`expected` is NULL where the run has no label). A label's raw input never enters DuckDB.
`turn` stands for a run's input with those before it, and runs that share a `cluster` are not independent.
"""

import asyncio
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Literal

from sluiceway.evals.labels.files import LabelRow
from sluiceway.evals.labels.masking import PiiRules, mask_expected
from sluiceway.evals.labels.use import LINES_SHOWN, LabelUse
from sluiceway.evals.route import FAILED
from sluiceway.evals.selection import CONVERSATION, Selection, select_runs
from sluiceway.evals.temp_tables import create_table
from sluiceway.store.sealing import TenantKeys
from sluiceway.store.store import Store

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

    from sluiceway.evals.labels.keys import KeyTables

Labels = Sequence[LabelRow] | Literal["people", "model"]
"""The rows of a file, or whose stored labels to use."""


_KEPT = f"""tenant, run_id, status::ENUM('running', 'waiting', 'done', 'failed', 'cancelled') AS status,
    if(status = 'failed' AND route = [], '["{FAILED}"]', to_json(route)::VARCHAR) AS taken,
    cost_usd, unpriced_calls::INTEGER AS unpriced_calls, duration_ms, started_at,
    try_cast(context_digest AS UUID) AS context,
    try_cast(turn_digest(context_digest, input_digest) AS UUID) AS turn,
    if(branches = [], '[]', to_json(branches)::VARCHAR) AS branches,
    if(thread IS NULL, NULL, hash(thread)) AS thread,
    CASE
        WHEN is_eval THEN hash(tenant, coalesce(nullif({CONVERSATION}, ''), input_digest, run_id))
        WHEN thread IS NOT NULL THEN hash(thread)
    END AS cluster"""


class Matcher:
    """Made on the event loop, where tenants' keys are fetched, and then applied in the query's thread."""

    def __init__(
        self,
        labels: Labels,
        keys: Sequence[TenantKeys],
        mask: Callable[["DuckDBPyConnection"], None],
    ) -> None:
        self._mask = mask
        self._labels = labels
        self._keys = keys

    def apply(self, duck: "DuckDBPyConnection", selection: Selection, also: Sequence[str] = ()) -> LabelUse:
        """Create `judged`. `also` names more columns of `runs` to keep in it."""
        labels = self._labels
        if isinstance(labels, str):
            select_runs(duck, selection, ", ".join([_KEPT, *also]))
            return _join_stored(duck, labels)
        from sluiceway.evals.labels.keys import key_tables  # NumPy, which a gateway does without

        use = LabelUse(source="file", total=len(labels))
        passing = ["input_digest"] if self._keys else []
        with ThreadPoolExecutor(1) as beside:  # Python hashes the inputs while DuckDB gathers the runs
            prepared = beside.submit(key_tables, labels, self._keys, use)
            select_runs(duck, selection, ", ".join([_KEPT, *also, *passing]))
        _join_file(duck, labels, prepared.result(), use, passing)
        self._mask(duck)
        if use.unmatched:
            use.absent_tenants = _absent_tenants(duck, labels)
        return use


async def matcher(store: Store, labels: Labels, tenant: str | None, pii: PiiRules | None = None) -> Matcher:
    loop = asyncio.get_running_loop()

    @functools.cache
    def keys_of(name: str) -> TenantKeys:
        return asyncio.run_coroutine_threadsafe(store.keyring.of(name), loop).result()

    mask = functools.partial(mask_expected, keys_of=keys_of, pii=pii or {})
    if isinstance(labels, str) or all(row.run for row in labels):
        return Matcher(labels, [], mask)
    tenants = await store.warehouse.rows(
        "SELECT DISTINCT tenant FROM run_updates WHERE tenant = coalesce(?, tenant)", tenant
    )
    return Matcher(labels, [await store.keyring.of(row["tenant"]) for row in tenants], mask)


def leave_out_unknown(duck: "DuckDBPyConnection", among: str = "true", *parameters: object) -> int:
    """Drop from `judged` the runs whose route could not be told. Returns how many met the condition."""
    [(count,)] = duck.execute(
        f"SELECT count(*) FROM judged WHERE taken IS NULL AND ({among})", parameters
    ).fetchall()
    duck.execute("DELETE FROM judged WHERE taken IS NULL")
    return int(count)


def _absent_tenants(duck: "DuckDBPyConnection", labels: Sequence[LabelRow]) -> dict[str, str | None]:
    present = {tenant for (tenant,) in duck.execute("SELECT DISTINCT tenant FROM judged").fetchall()}
    alike = {tenant.casefold(): tenant for tenant in present}
    absent = sorted({row.tenant for row in labels if row.tenant} - present)
    return {tenant: alike.get(tenant.casefold()) for tenant in absent}


def _join_stored(duck: "DuckDBPyConnection", whose: str) -> LabelUse:
    duck.execute(
        """CREATE OR REPLACE TEMP TABLE judged AS
        SELECT selected.*, to_json(expected)::VARCHAR AS expected
        FROM selected LEFT JOIN (FROM labels WHERE by_model = ?) USING (tenant, run_id)""",
        [whose == "model"],
    )
    duck.execute("DROP TABLE selected")
    return LabelUse(source=whose, total=duck.execute("SELECT count(expected) FROM judged").fetchall()[0][0])


def _join_file(
    duck: "DuckDBPyConnection",
    labels: Sequence[LabelRow],
    keyed: "KeyTables",
    use: LabelUse,
    passing: list[str],
) -> None:
    import numpy as np

    from sluiceway.evals.labels.keys import JOINS

    tables = keyed.tables
    for name, table in tables.items():
        duck.register(name, table | {"route": keyed.route_at[table["place"]]})
    create_table(duck, "label_routes", {"number": "INTEGER", "expected": "VARCHAR"}, enumerate(keyed.routes))
    duck.execute(
        f"""CREATE OR REPLACE TEMP TABLE judged AS
        SELECT selected.* {"".join(f"EXCLUDE ({name})" for name in passing)}, expected,
            {"".join(f"{name}.place::INTEGER AS {name}, " for name in tables)}
        FROM selected {" ".join(f"LEFT JOIN {name} ON {JOINS[name]}" for name in tables)}
        LEFT JOIN label_routes ON number = coalesce({"".join(f"{name}.route, " for name in tables)}NULL)"""
    )
    duck.execute("DROP TABLE selected")
    unmatched = keyed.counted.copy()
    for name in tables:
        duck.unregister(name)
        places = duck.execute(f"SELECT {name} FROM judged WHERE {name} IS NOT NULL").fetchnumpy()[name]
        unmatched[places] = False
        if name == "by_run" and (shared := np.flatnonzero(np.bincount(places) > 1).tolist()):
            use.ambiguous, use.ambiguous_lines = (
                len(shared),
                [labels[at].line for at in shared[:LINES_SHOWN]],
            )
            unless_named = " AND by_tenant_run IS NULL" if "by_tenant_run" in tables else ""
            create_table(duck, "shared", {"place": "INTEGER"}, zip(shared, strict=True))
            duck.execute(f"UPDATE judged SET expected = NULL WHERE by_run IN (FROM shared){unless_named}")
    unmatched[[at for at in np.flatnonzero(unmatched).tolist() if labels[at].is_answer]] = False
    use.unmatched = int(unmatched.sum())
    use.unmatched_turns = sum(
        bool(labels[at].thread and not labels[at].run) for at in np.flatnonzero(unmatched).tolist()
    )
    use.unmatched_lines = [labels[at].line for at in np.flatnonzero(unmatched)[:LINES_SHOWN].tolist()]
