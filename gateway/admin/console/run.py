"""One run."""

import asyncio
from typing import TYPE_CHECKING, Any, NamedTuple

from litestar import Response, get
from litestar.di import NamedDependency

from sluiceway.evals.selection import SCORING_PREFIX
from sluiceway.evals.trajectory import NoSuchRun, Trajectory, read_trajectory
from sluiceway.evals.transcript import transcript
from sluiceway.evals.turns import TURNS_SHOWN, Turn, earlier_turns
from sluiceway.gateway.admin.console.approvals import pending
from sluiceway.gateway.admin.console.bills import amounts_for, own_billing
from sluiceway.gateway.admin.console.graphs import path_of_run, traffic_of_run
from sluiceway.gateway.admin.console.labels import members
from sluiceway.gateway.admin.console.pages import page
from sluiceway.gateway.admin.console.run_rows import add_names
from sluiceway.gateway.admin.console.visits import Visit
from sluiceway.gateway.admin.console.waste import waste_of_run
from sluiceway.gateway.admin.console.waterfall import waterfall
from sluiceway.store.errors import Refusal, not_found
from sluiceway.store.warehouse import as_dicts

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

HOPS_READ = 1000
ENTRIES_SHOWN = 400


class Found(NamedTuple):
    trajectory: Trajectory
    label: dict[str, Any] | None
    """A person's, or failing that a model's."""
    score: dict[str, Any] | None
    waste: list[dict[str, Any]]
    traffic: list[dict[str, Any]]


@get("/run")
async def show_run(visit: NamedDependency[Visit]) -> Response[str]:
    tenant, run_id = _named(visit)
    try:
        found = await visit.gateway.store.warehouse.query(lambda duck: _read(duck, visit), text=True)
    except NoSuchRun:
        raise not_found("run") from None
    run = found.trajectory.run
    amounts = amounts_for(visit, run["currency"])
    currency = run["currency"] if own_billing(visit) else "USD"
    waiting = await pending(visit, tenant, run_id)
    await add_names(visit, [run])
    return await page(
        visit,
        "run.html",
        found=found,
        run=run,
        earlier=await _earlier(visit, run) if run["context_digest"] else [],
        entries=await asyncio.to_thread(transcript, found.trajectory),
        most_entries=ENTRIES_SHOWN,
        fall=await asyncio.to_thread(waterfall, found.trajectory.hops, amounts.column, currency),
        path=await path_of_run(visit, run, found.traffic, amounts),
        waste=found.waste,
        approvals=waiting,
        members=await members(visit, run),
    )


async def _earlier(visit: Visit, run: dict[str, Any]) -> list[Turn]:
    key, among = (run["tenant"], run["run_id"]), "thread" if run["thread"] and run["graph"] else "user_id"

    def read(duck: "DuckDBPyConnection") -> list[Turn]:
        if run[among]:
            duck.execute(f"CREATE TEMP TABLE run_updates AS FROM run_updates WHERE {among} = ?", [run[among]])
        return earlier_turns(duck, [key], TURNS_SHOWN, narrow=True)[key]

    return await visit.gateway.store.warehouse.query(read, text=True)


def _named(visit: Visit) -> tuple[str, str]:
    if visit.tenant is None or "id" not in visit.query:
        raise not_found("run")
    if visit.viewer.tenant and visit.query["id"].startswith(SCORING_PREFIX):  # its prompts may not be live
        raise Refusal(
            403, "permission_denied", "An admin made this run as a test, so only admins can open it."
        )
    return visit.tenant, visit.query["id"]


def _read(duck: "DuckDBPyConnection", visit: Visit) -> Found:
    tenant, run_id = _named(visit)
    waste = waste_of_run(duck, tenant, run_id, amounts_for(visit).column)
    found = read_trajectory(duck, run_id, tenant, most=HOPS_READ)
    labels = as_dicts(
        duck.execute("FROM labels WHERE tenant = ? AND run_id = ? ORDER BY by_model", [tenant, run_id])
    )
    scores = as_dicts(duck.execute("FROM scores WHERE tenant = ? AND run_id = ?", [tenant, run_id]))
    traffic = traffic_of_run(duck, found.run, amounts_for(visit, found.run["currency"]))
    return Found(found, labels[0] if labels else None, scores[0] if scores else None, waste, traffic)
