"""What was spent for nothing, by kind, by tenant or agent, and by run. store/views/6_waste.sql finds it."""

from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from litestar import Response, get
from litestar.di import NamedDependency

from sluiceway.gateway.admin.console.bills import Amounts, amounts_for
from sluiceway.gateway.admin.console.pages import page
from sluiceway.gateway.admin.console.run_rows import PARTS_READ, describe
from sluiceway.gateway.admin.console.visits import UNTAGGED, Visit, tag_conditions
from sluiceway.store.errors import bad_request
from sluiceway.store.summaries import by_the_hour, summarised_before, whole
from sluiceway.store.warehouse import as_dicts, where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Rows = list[dict[str, Any]]

NAMES = 20
RUNS = 50


class Kind(NamedTuple):
    title: str
    tone: str
    meaning: str


KINDS = {
    "loop": Kind(
        "Loop", "s4", "A third or later round with the same action and result, which led to no new result."
    ),
    "repeat": Kind("Repeated call", "s3", "A request that had been answered was sent again, unchanged."),
    "retry": Kind("Retry", "s2", "An attempt failed or was given up, and the request was sent again."),
    "hand_back": Kind("Hand-back", "s0", "An agent was given a task, and gave it back undone."),
    "cache_miss": Kind("Lost cache hit", "s1", "Input that had just been cached was paid for in full."),
}


class Waste(NamedTuple):
    total: dict[str, Any]
    spent: Decimal | None
    kinds: Rows
    names: Rows
    runs: Rows
    currencies: list[str]


@get("/waste")
async def show_waste(visit: NamedDependency[Visit]) -> Response[str]:
    if visit.query.get("kind") not in (None, *KINDS):
        raise bad_request(f"`kind` must be one of {', '.join(KINDS)}.")
    amounts, by = amounts_for(visit), "agent" if visit.tenant else "tenant"
    waste = await visit.gateway.store.warehouse.query(lambda duck: _ranked(duck, visit, amounts, by))
    await describe(visit, waste.runs[:PARTS_READ])
    return await page(visit, "waste.html", waste=waste, amounts=amounts, by=by, kinds=KINDS)


def waste_of_run(duck: "DuckDBPyConnection", tenant: str, run_id: str, column: str) -> Rows:
    """A row for each kind. It has to be read before `duck` is narrowed, as a repeat can span two runs."""
    recent = f"SELECT 1 FROM ledger WHERE seq >= {summarised_before(duck):d} - 65536 AND run_id = ? LIMIT 1"
    marks = whole(duck, "waste_marks") if duck.execute(recent, [run_id]).fetchall() else "waste_marks"
    sql = f"""SELECT kind, currency, sum({column}) AS amount, list(call_id ORDER BY started_at) AS calls
        FROM {marks} WHERE tenant = ? AND run_id = ? GROUP BY ALL ORDER BY 3 DESC"""
    return [row | KINDS[row["kind"]]._asdict() for row in as_dicts(duck.execute(sql, [tenant, run_id]))]


def _ranked(duck: "DuckDBPyConnection", visit: Visit, amounts: Amounts, by: str) -> Waste:
    scope = {"tenant = ?": visit.tenant} | tag_conditions(visit.tags)
    filters, values = where(scope | visit.calendar.conditions)
    duck.execute(
        f"""CREATE TEMP TABLE marks AS
        SELECT tenant, run_id, kind, agent, started_at, currency, {amounts.column}
        FROM {whole(duck, "waste_marks")} WHERE {filters}""",
        values,
    )
    hours = by_the_hour(duck, "ledger_hours")
    name = f"coalesce({by}, '{UNTAGGED}')"
    spent = dict(
        duck.execute(
            f"SELECT {name} AS name, {amounts.sum} FROM {hours} WHERE {filters} GROUP BY ROLLUP (name)",
            values,
        ).fetchall()
    )
    chosen, kind = where({"kind = ?": visit.query.get("kind")})
    sums = f"{amounts.sum} AS amount, count(*) AS calls"

    def ranking(columns: str, most: int) -> str:
        return f"""SELECT {columns}, {sums} FROM marks WHERE {chosen} GROUP BY ALL
            ORDER BY amount DESC NULLS LAST, calls DESC LIMIT {most}"""

    [total] = as_dicts(duck.execute(f"SELECT {sums} FROM marks WHERE {chosen}", kind))
    kinds = as_dicts(duck.execute(f"SELECT kind, {sums} FROM marks GROUP BY kind ORDER BY amount DESC, kind"))
    names = as_dicts(duck.execute(ranking(f"{name} AS name", NAMES), kind))
    runs = duck.execute(
        f"""SELECT tenant, run_id, amount, calls, min(started_at) AS started_at,
            list(DISTINCT kind ORDER BY kind) AS kinds, arg_max(agent, coalesce({amounts.column}, 0)) AS agent
        FROM marks JOIN ({ranking("tenant, run_id", RUNS)}) USING (tenant, run_id) WHERE {chosen}
        GROUP BY ALL ORDER BY amount DESC NULLS LAST, calls DESC, started_at DESC""",
        kind * 2,
    )
    return Waste(
        total,
        spent.get(None),
        kinds,
        [row | {"spent": spent.get(row["name"])} for row in names],
        [row | {"input": None, "user_id": None} for row in as_dicts(runs)],
        [each for (each,) in duck.execute("SELECT DISTINCT currency FROM marks ORDER BY 1").fetchall()],
    )
