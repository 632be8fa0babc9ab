"""Routes against people's labels: the scores, the confusion matrix, and the runs behind each of its cells."""

from collections import Counter
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from litestar import Response, get
from litestar.di import NamedDependency

from sluiceway.evals.labels.matching import Matcher, matcher
from sluiceway.evals.recordings import masked_texts
from sluiceway.evals.route import NO_MEMBER, Route
from sluiceway.evals.scoring import scores
from sluiceway.evals.scoring.outcomes import PLAIN, Outcome, clustering, judge
from sluiceway.evals.scoring.page import most_confused_part
from sluiceway.evals.scoring.report import AgentScore, Confusion, Share, Spend
from sluiceway.evals.scoring.routes import MATRIX_NAMES
from sluiceway.evals.selection import Selection
from sluiceway.gateway.admin.console.bills import own_billing
from sluiceway.gateway.admin.console.pages import page
from sluiceway.gateway.admin.console.visits import Paging, Visit
from sluiceway.store.summaries import narrow_to_runs
from sluiceway.store.warehouse import where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

PARTS_READ = 8
"""Unless all are asked for, only the labelled runs in so many of the file's latest parts are scored."""
PAGE_RUNS = 20
VERSIONS = 100


class Scored(NamedTuple):
    since: datetime | None
    """Set where older labelled runs of the period were left out."""
    exact: Share
    first_hop: Share
    wrong: Spend
    wrong_charges: list[tuple[Decimal, str]]
    """In each currency, for a viewer who is billed."""
    agents: list[AgentScore]
    matrix: Confusion
    levels: int
    examples: list[dict[str, Any]]
    paging: Paging
    versions: list[tuple[str, str]]
    """The graphs and versions of the labelled runs, to choose from."""


@get("/routing")
async def show_routing(visit: NamedDependency[Visit]) -> Response[str]:
    level = visit.number("hop") or 1
    match = await matcher(visit.gateway.store, "people", visit.tenant)
    scored = await visit.gateway.store.warehouse.query(
        lambda duck: _score(duck, visit, match, level), text=True
    )
    return await page(visit, "routing.html", scored=scored)


def _score(duck: "DuckDBPyConnection", visit: Visit, match: Matcher, level: int) -> Scored | None:
    since = _narrow_to_labelled(duck, visit)
    selection = Selection(
        tenant=visit.tenant,
        graph=visit.query.get("graph"),
        version=visit.query.get("version"),
        since=since or visit.span[0],
        until=visit.span[1],
    )
    match.apply(duck, selection)
    outcomes = judge(duck, PLAIN)
    scored = {at: each for at, each in enumerate(outcomes) if each.expected is not None and not each.running}
    counts = Counter[tuple[Route, Route]]()
    for each in scored.values():
        counts[each.expected or (), each.taken] += each.spend.runs
    if not counts and not since:
        return None
    wrong = {at: each for at, each in scored.items() if each.expected != each.taken}
    cell = visit.query.get("expected"), visit.query.get("chosen")
    whole = scores.confusion(counts, level, MATRIX_NAMES)
    matrix, shown = most_confused_part(whole), wrong
    if all(cell):
        shown = {at: each for at, each in scored.items() if _cell(each, level, whole, matrix) == cell}
    paging = visit.paging(sum(each.spend.runs for each in shown.values()), PAGE_RUNS)
    clusters = clustering(duck, outcomes)
    return Scored(
        since=since,
        exact=scores.accuracy(counts, scores.exact, clusters),
        first_hop=scores.accuracy(counts, scores.first_hop, clusters),
        wrong=sum((each.spend for each in wrong.values()), Spend()),
        wrong_charges=_charges(duck, list(wrong)) if own_billing(visit) else [],
        agents=scores.agents(counts),
        matrix=matrix,
        levels=max((len(route) for routes in counts for route in routes), default=1),
        examples=_examples(duck, shown, paging),
        paging=paging,
        versions=duck.execute(
            f"""SELECT DISTINCT graph, version FROM run_updates
            WHERE graph IS NOT NULL AND tenant = coalesce(?, tenant) ORDER BY ALL LIMIT {VERSIONS}""",
            [visit.tenant],
        ).fetchall(),
    )


def _narrow_to_labelled(duck: "DuckDBPyConnection", visit: Visit) -> datetime | None:
    """Returns the time from which runs were kept, if that is later than the period's start."""
    filters, values = where({"tenant = ?": visit.tenant})
    duck.execute(
        f"""CREATE TEMP TABLE labelled AS
        SELECT run_id, min(first_seq) AS seq, min(started_at) AS started_at
        FROM (SELECT DISTINCT tenant, run_id, run_key(run_id) AS key FROM label_updates WHERE {filters})
        LEFT JOIN run_places USING (key, tenant) GROUP BY tenant, run_id
        HAVING min(started_at) IS NULL OR (min(started_at) >= ? AND min(started_at) < ?)""",
        [*values, *visit.span],
    )
    starts = duck.execute(
        """SELECT min(started_at) FROM labelled WHERE started_at IS NOT NULL
        GROUP BY part_of(seq) ORDER BY 1 DESC"""
    ).fetchall()
    since = starts[PARTS_READ - 1][0] if len(starts) > PARTS_READ and "all" not in visit.query else None
    kept = "SELECT run_id FROM labelled WHERE coalesce(started_at >= ?::TIMESTAMP, true)"
    narrow_to_runs(
        duck, [run for (run,) in duck.execute(kept, [since]).fetchall()], ("ledger", "run_updates")
    )
    return since


def _charges(duck: "DuckDBPyConnection", outcomes: list[int]) -> list[tuple[Decimal, str]]:
    return duck.execute(
        """SELECT sum(charge_of(charge, cost_usd)), currency_of(currency) FROM ledger
        SEMI JOIN (FROM scored WHERE list_contains(?::INTEGER[], outcome)) USING (tenant, run_id)
        GROUP BY 2 ORDER BY 2""",
        [outcomes],
    ).fetchall()


def _cell(outcome: Outcome, level: int, *matrices: Confusion) -> tuple[str, ...] | None:
    routes = outcome.expected or (), outcome.taken
    if level > max(1, *map(len, routes)):
        return None
    names = [route[level - 1] if route[level - 1 :] else NO_MEMBER for route in routes]
    for matrix in matrices:  # its last row and column hold the names that have none of their own
        names = [name if name in matrix.names else matrix.names[-1] for name in names]
    return tuple(names)


def _examples(
    duck: "DuckDBPyConnection", outcomes: dict[int, Outcome], paging: Paging
) -> list[dict[str, Any]]:
    latest = duck.execute(
        f"""SELECT tenant, run_id, outcome, started_at FROM scored WHERE list_contains(?::INTEGER[], outcome)
        ORDER BY started_at DESC, tenant, run_id LIMIT {PAGE_RUNS} OFFSET {paging.start}""",
        [list(outcomes)],
    ).fetchall()
    narrow_to_runs(duck, [run_id for _, run_id, *_ in latest], ("snapshots",))
    inputs = masked_texts(duck, [row[:2] for row in latest])
    return [
        {
            "tenant": tenant,
            "run_id": run_id,
            "input": inputs.get((tenant, run_id)),
            "outcome": outcomes[at],
            "started_at": started_at,
        }
        for tenant, run_id, at, started_at in latest
    ]
