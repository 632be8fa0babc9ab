"""The list of runs.

The `runs` view adds up every record before it can filter. So the latest matching records are found first,
and the view is then read for their runs alone.
"""

from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from litestar import Response, get
from litestar.di import NamedDependency

from sluiceway.evals.recordings import masked_texts
from sluiceway.gateway.admin.console.pages import page
from sluiceway.gateway.admin.console.visits import Visit, tag_conditions
from sluiceway.store.errors import bad_request
from sluiceway.store.records.runs import RunStatus
from sluiceway.store.summaries import narrow_to_runs, summarised_before
from sluiceway.store.warehouse import as_dicts, where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

STATUSES = get_args(RunStatus)
PAGE_RUNS = 50
RECORDS_READ = 4000
RUNS_READ = 80
PARTS_READ = 6
"""A page ends early where its runs lie further apart in the file, which keeps every page quick."""
TABLES = ("ledger", "run_updates", "snapshots")


class Listing(NamedTuple):
    runs: list[dict[str, Any]]
    older: int | None
    """Where the next page starts."""


@get("/runs")
async def list_runs(visit: NamedDependency[Visit]) -> Response[str]:
    if visit.query.get("status") not in (None, *STATUSES):
        raise bad_request(f"`status` must be one of {', '.join(STATUSES)}.")
    run_id, before = visit.query.get("id", "").strip(), visit.number("before")
    listing = await visit.gateway.store.warehouse.query(
        lambda duck: _with_id(duck, visit, run_id) if run_id else _latest(duck, visit, before), text=True
    )
    return await page(visit, "runs.html", listing=listing, statuses=STATUSES)


def _with_id(duck: "DuckDBPyConnection", visit: Visit, run_id: str) -> Listing:
    narrow_to_runs(duck, [run_id], TABLES)
    filters, values = where({"tenant = ?": visit.tenant})
    rows = as_dicts(duck.execute(f"FROM runs WHERE {filters} ORDER BY tenant LIMIT {PAGE_RUNS}", values))
    return Listing(_described(duck, rows), None)


def _latest(duck: "DuckDBPyConnection", visit: Visit, before: int | None) -> Listing:
    """Runs are in the order of their last matching record, so each is on exactly one page."""
    records, values = _matching_records(duck, visit)
    read, has_more = _last_records(duck, records, values, before)
    if not read:
        return Listing([], None)
    narrow_to_runs(duck, {run_id for run_id, *_ in read}, TABLES)
    filters, more = where({f"{name} = ?": visit.query.get(name) for name in ("status", "graph")})
    if visit.tags:
        tagged, tags = where(tag_conditions(visit.tags))
        filters += f" AND (tenant, run_id) IN (SELECT (tenant, run_id) FROM ledger WHERE {tagged})"
        more += tags
    rows = as_dicts(
        duck.execute(
            f"""FROM runs JOIN (SELECT tenant, run_id, max(seq) AS place FROM ({records}) GROUP BY ALL)
            USING (tenant, run_id) WHERE place BETWEEN ? AND ? AND {filters}
            ORDER BY place DESC LIMIT {PAGE_RUNS + 1}""",
            [*values, read[-1][1], read[0][1], *more],
        )
    )
    if len(rows) > PAGE_RUNS:
        return Listing(_described(duck, rows[:PAGE_RUNS]), rows[PAGE_RUNS - 1]["place"])
    return Listing(_described(duck, rows), read[-1][1] if has_more else None)


def _last_records(
    duck: "DuckDBPyConnection", records: str, values: list[object], before: int | None
) -> tuple[list[tuple[str, int]], bool]:
    """The run ids and numbers of a page's records, latest first, and whether more lie before them."""
    [(end, window)] = duck.execute("SELECT seq + 1, start_of(1) FROM loading").fetchall()
    end = min(end, before or end)
    read: list[tuple[str, int]] = []
    runs, parts = set[tuple[str, str]](), set[int]()
    while end > 0:
        for tenant, run_id, seq, part in duck.execute(
            f"""SELECT *, part_of(seq) FROM ({records}) WHERE seq >= {end - window} AND seq < {end}
            ORDER BY seq DESC LIMIT {RECORDS_READ + 1}""",
            values,
        ).fetchall():
            runs.add((tenant, run_id))
            parts.add(part)
            if len(read) == RECORDS_READ or len(runs) > RUNS_READ or len(parts) > PARTS_READ:
                return read, True
            read.append((run_id, seq))
        end, window = end - window, window * 4
    return read, False


def _matching_records(duck: "DuckDBPyConnection", visit: Visit) -> tuple[str, list[object]]:
    """A query for records in the period, of which every run that fits the filters has at least one."""
    status, graph, period = visit.query.get("status"), visit.query.get("graph"), visit.period
    scope = {"tenant = ?": visit.tenant, "started_at >= ?": period.since, "started_at < ?": period.before}
    calls = where(scope | tag_conditions(visit.tags))
    updates = where(scope | {"graph = ?": graph, "status = ?": status if status != "done" else None})
    stops = where({key.replace("started_at", "happened_at"): value for key, value in scope.items()})
    if status in ("running", "waiting"):
        sources = {"run_updates": (f"{updates[0]} AND seq IN ({_open_runs(duck)})", updates[1])}
        held = (
            "SELECT min(seq) FROM run_stops WHERE opens <> 0 GROUP BY tenant, subject HAVING sum(opens) > 0"
        )
        sources["run_stops"] = f"{stops[0]} AND seq IN ({held})", stops[1]
    elif graph or status == "cancelled":
        sources = {"run_updates": updates}
    elif status == "failed":  # the call that failed need not be the one with the tags
        sources = {"ledger": where(scope | {"call_failed(status, error) = ?": True}), "run_updates": updates}
        sources["run_stops"] = f"{stops[0]} AND refusal IS NOT NULL", stops[1]
    else:
        sources = {"ledger": calls} | ({} if visit.tags else {"run_updates": updates})
    queries = (f"SELECT tenant, run_id, seq FROM {table} WHERE {sql}" for table, (sql, _) in sources.items())
    return " UNION ALL ".join(queries), [value for _, values in sources.values() for value in values]


def _open_runs(duck: "DuckDBPyConnection") -> str:
    """A query for the last update of each run that may not have ended. Every run was once `running`."""
    duck.execute(
        f"""CREATE TEMP TABLE open_runs AS
        SELECT max(update_seq) FROM run_places WHERE key IN (SELECT key FROM run_places WHERE is_open)
        GROUP BY key, tenant HAVING arg_max(is_open, update_seq)
        UNION ALL
        SELECT max(seq) FROM run_updates WHERE seq >= {summarised_before(duck)}
        GROUP BY tenant, run_id HAVING arg_max(status, seq) IN ('running', 'waiting')"""
    )
    return "FROM open_runs"


def _described(duck: "DuckDBPyConnection", runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    inputs = masked_texts(duck, [(run["tenant"], run["run_id"]) for run in runs])
    return [run | {"input": inputs.get((run["tenant"], run["run_id"]))} for run in runs]
