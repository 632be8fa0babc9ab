"""What the pages that list runs share: each run's score, its request, and its end user's name."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from sluiceway.evals.recordings import RunKey, masked_texts
from sluiceway.evals.search import PLACES, Place, requests_in
from sluiceway.evals.selection import SCORING_PREFIX
from sluiceway.gateway.admin.console.visits import Visit
from sluiceway.policy.end_users import user_names, users_named
from sluiceway.store.summaries import narrow_to_runs

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

TABLES = ("ledger", "run_updates", "score_updates")
RUNS = "(FROM runs LEFT JOIN (SELECT tenant, run_id, score FROM latest_scores) USING (tenant, run_id))"
PARTS_READ = 8
"""A page ends early where its runs lie further apart in the file, which keeps every page quick."""

Rows = Sequence[dict[str, Any]]


async def whose_runs(visit: Visit) -> dict[str, object]:
    """For `where`. The filter `user` takes a name. Links give the id, which keeps names out of addresses."""
    conditions: dict[str, object] = {"tenant = ?": visit.tenant}
    if visit.viewer.tenant:
        conditions["NOT starts_with(run_id, ?)"] = SCORING_PREFIX
    if given := visit.query.get("user", "").strip():
        ids = await users_named(visit.gateway.store, visit.tenant, given) or [given]
        conditions |= (
            {"list_contains(?, user_id)": ids} if ids[1:] else {"user_id = ?": ids[0]}
        )  # far quicker
    return conditions


async def describe(visit: Visit, runs: Rows) -> None:
    """Give each run its `input` and its `user`."""
    keys = {(run["tenant"], run["run_id"]) for run in runs}

    def read(duck: "DuckDBPyConnection") -> tuple[dict[RunKey, str], list[Place]]:
        narrow_to_runs(duck, [run_id for _, run_id in keys], ("snapshots",))
        inputs = masked_texts(duck, keys)
        if not (lacking := keys - inputs.keys()):
            return inputs, []
        narrow_to_runs(duck, [run_id for _, run_id in lacking], ("captures",))
        first = "WHERE request <> [] QUALIFY row_number() OVER (PARTITION BY tenant, run_id ORDER BY seq) = 1"
        rows = duck.execute(f"FROM {PLACES} {first}").fetchall()
        return inputs, [Place(*row) for row in rows if row[:2] in lacking]

    inputs, places = await visit.gateway.store.warehouse.query(read, text=True) if runs else ({}, [])
    inputs |= await requests_in(visit.gateway.store, places)
    for run in runs:
        run["input"] = inputs.get((run["tenant"], run["run_id"]))
    await add_names(visit, runs)


async def add_names(
    visit: Visit,
    rows: Rows,
    column: str = "user_id",
    called: str = "user",
    look_up: Callable[..., Awaitable[dict[str, str]]] = user_names,
) -> None:
    """A name that is itself personal data shows as its placeholder. One that was erased is None."""
    authority, names = visit.gateway.authority, {}
    for tenant in {row["tenant"] for row in rows} & authority.policies.by_tenant.keys():
        if ids := {row[column] for row in rows if row["tenant"] == tenant and row[column]}:
            for each, name in (await look_up(visit.gateway.store, tenant, *ids)).items():
                names[tenant, each] = await authority.label(tenant, name)
    for row in rows:
        row[called] = names.get((row["tenant"], row[column]))
