"""Running recorded runs on today's graph code, with every call answered from the journal."""

from collections import Counter
from collections.abc import Callable
from typing import Literal

import msgspec

from sluiceway.evals.recordings import masked_texts
from sluiceway.evals.route import departure
from sluiceway.evals.selection import Selection
from sluiceway.graph.lifecycle.replay import Replay
from sluiceway.graph.runtime import Runtime
from sluiceway.store.errors import Refusal
from sluiceway.store.store import Store

Finding = Literal["same", "departed", "failed", "incomplete"]


class Replayed(msgspec.Struct, kw_only=True):
    tenant: str
    run_id: str
    finding: Finding
    """`incomplete`: it needed a call that was not recorded, before any hop differed."""
    recorded_route: list[str]
    route: list[str]
    hop: int | None
    """Where the route first departs, counted from 1."""
    reason: str | None
    """The kind of error, or the place of the call that was not recorded."""
    input: str | None = None


class ReplayReport(msgspec.Struct, kw_only=True):
    replayed: int
    findings: dict[Finding, int]
    changed_output: int
    """Runs with the same route and another output."""
    stale: int
    """Runs in which a request has changed, so that a model might no longer give the recorded reply."""
    stale_places: dict[str, int]
    unavailable: int
    """Runs whose journal, tenant or graph is gone."""
    beyond_limit: int
    runs: list[Replayed]
    """Every run whose finding is not `same`."""


def finding(replay: Replay, recorded_status: str) -> Finding:
    cut_short = replay.route == replay.recorded_route[: len(replay.route)]
    if replay.departs_at is not None and not (cut_short and replay.status != "done"):
        return "departed"
    if replay.status == "done" or (replay.departs_at is None and recorded_status != "done"):
        return "same"
    return "failed" if replay.status == "failed" else "incomplete"


async def replay_runs(
    store: Store,
    runtime: Runtime,
    selection: Selection,
    *,
    against: str | None,
    limit: int,
    progress: Callable[[int, int], None],
) -> ReplayReport:
    """Replay the latest selected runs on the version `against`, or else on each graph's main version."""
    runs, parameters = selection.query()
    # A LangGraph app's runs have a graph but no version, and never had a journal.
    rows = await store.warehouse.rows(
        f"""SELECT tenant, run_id, status, reason, count(*) OVER () AS total FROM ({runs})
        WHERE version IS NOT NULL AND status <> 'running' ORDER BY started_at DESC LIMIT ?""",
        *parameters,
        limit,
    )
    findings = Counter[Finding]({"same": 0, "departed": 0, "failed": 0, "incomplete": 0})
    places, differing = Counter[str](), []
    changed_output = stale = 0
    for number, row in enumerate(rows, 1):
        progress(number, len(rows))
        try:
            replay = await runtime.replay(row["tenant"], row["run_id"], against)
        except Refusal:
            continue
        found = finding(replay, row["status"])
        findings[found] += 1
        stale += bool(replay.stale_calls)
        places.update(set(replay.stale_calls))
        if found == "same":
            comparable = replay.status == row["status"] == "done" and row["reason"] != "route_only"
            changed_output += comparable and not replay.same_output
            continue
        at = departure(tuple(replay.recorded_route), tuple(replay.route))
        differing.append(
            Replayed(
                tenant=row["tenant"],
                run_id=row["run_id"],
                finding=found,
                recorded_route=replay.recorded_route,
                route=replay.route,
                hop=at[0] if at and found == "departed" else None,
                reason=replay.reason,
            )
        )
    keys = [(each.tenant, each.run_id) for each in differing]
    inputs = await store.warehouse.query(lambda duck: masked_texts(duck, keys), text=True)
    for each in differing:
        each.input = inputs.get((each.tenant, each.run_id))
    return ReplayReport(
        replayed=findings.total(),
        findings=dict(findings),
        changed_output=changed_output,
        stale=stale,
        stale_places=dict(places.most_common()),
        unavailable=len(rows) - findings.total(),
        beyond_limit=rows[0]["total"] - len(rows) if rows else 0,
        runs=differing,
    )
