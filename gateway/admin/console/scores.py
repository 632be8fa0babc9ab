"""Scores by route, agent and version, and what the people who gave the lowest said."""

from typing import TYPE_CHECKING, Any, NamedTuple

from litestar import Response, get
from litestar.di import NamedDependency

from sluiceway.gateway.admin.console.pages import page
from sluiceway.gateway.admin.console.run_rows import PARTS_READ, describe
from sluiceway.gateway.admin.console.visits import UNTAGGED, Visit
from sluiceway.store.errors import bad_request
from sluiceway.store.summaries import narrow_to_runs
from sluiceway.store.warehouse import as_dicts, where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

BANDS = {"low": "score < 0.5", "high": "score >= 0.5", "given": "score IS NOT NULL"}
GROUPS = {
    "route": f"coalesce(if(route = [], '{UNTAGGED}', array_to_string(route, ' > ')), '(unknown)')",
    "agent": f"unnest(if(agents = [], ['{UNTAGGED}'], agents))",
    "version": f"coalesce(graph || coalesce(' ' || version, ''), '{UNTAGGED}')",
}
FIGURES = f"count(*) AS runs, avg(score) AS mean, count(*) FILTER ({BANDS['low']}) AS low"
ROWS = 50


class Scores(NamedTuple):
    total: dict[str, Any]
    rows: list[dict[str, Any]]
    runs: list[dict[str, Any]]
    """Those with a low score, in the chosen row if there is one."""
    older: int | None


@get("/scores")
async def show_scores(visit: NamedDependency[Visit]) -> Response[str]:
    if (by := visit.query.get("by", "route")) not in GROUPS:
        raise bad_request(f"`by` must be one of {', '.join(GROUPS)}.")
    scores = await visit.gateway.store.warehouse.query(lambda duck: _read(duck, visit, by), text=True)
    await describe(visit, scores.runs)
    return await page(visit, "scores.html", scores=scores, by=by, groups=GROUPS)


def _read(duck: "DuckDBPyConnection", visit: Visit, by: str) -> Scores:
    filters, values = where({"tenant = ?": visit.tenant} | visit.during("scored_at"))
    duck.execute(
        f"""CREATE TEMP TABLE scored AS SELECT seq, score, {GROUPS[by]} AS name
        FROM latest_scores WHERE {filters}""",
        values,
    )
    [total] = as_dicts(duck.execute(f"SELECT {FIGURES} FROM (SELECT DISTINCT seq, score FROM scored)"))
    ranked = f"SELECT name, {FIGURES}, count(*) OVER () AS names FROM scored GROUP BY name"
    rows = as_dicts(duck.execute(f"{ranked} ORDER BY low DESC, mean, name LIMIT {ROWS}"))
    filters, values = where({"name = ?": visit.query.get("name"), "seq < ?": visit.number("before")})
    low = f"SELECT DISTINCT seq FROM scored WHERE {BANDS['low']} AND {filters} ORDER BY seq DESC"
    seqs = [seq for (seq,) in duck.execute(f"{low} LIMIT {PARTS_READ + 1}", values).fetchall()]
    shown = "SELECT tenant, run_id FROM score_updates WHERE list_contains(?::BIGINT[], seq)"
    keys = duck.execute(shown, [seqs[:PARTS_READ]]).fetchall()
    narrow_to_runs(duck, [run_id for _, run_id in keys], ("score_updates", "snapshots"))
    runs = as_dicts(
        duck.execute(
            f"FROM scores SEMI JOIN ({shown}) USING (tenant, run_id) ORDER BY scored_at DESC",
            [seqs[:PARTS_READ]],
        )
    )
    return Scores(total, rows, runs, seqs[PARTS_READ - 1] if seqs[PARTS_READ:] else None)
