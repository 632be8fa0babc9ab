"""The list of runs.

The `runs` view adds up every record before it can filter. So the latest matching records are found first,
and the view is then read for their runs alone.
"""

import contextlib
import time
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple, get_args

from litestar import Response, get
from litestar.di import NamedDependency

from sluiceway.evals.costs import HOURLY_TOTALS, TOTALS
from sluiceway.evals.recordings import RunKey
from sluiceway.evals.search import Excerpt, search
from sluiceway.evals.temp_tables import create_table
from sluiceway.gateway.admin.console.bills import own_billing
from sluiceway.gateway.admin.console.pages import page
from sluiceway.gateway.admin.console.run_rows import PARTS_READ, RUNS, TABLES, add_names, describe, whose_runs
from sluiceway.gateway.admin.console.scores import BANDS
from sluiceway.gateway.admin.console.visits import TAGS, Visit, tag_conditions
from sluiceway.policy.end_users import users_named
from sluiceway.store.errors import bad_request
from sluiceway.store.records.runs import RunStatus
from sluiceway.store.summaries import (
    PART_BITS,
    hourly_ledger,
    latest_first,
    narrow_to_runs,
    summarised_before,
)
from sluiceway.store.warehouse import as_dicts, where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

CHOICES = {"status": get_args(RunStatus), "score": tuple(BANDS)}
FILTERS = ("words", "user", "status", "score", "graph", *TAGS)
PAGE_RUNS = 50
RECORDS_READ = 4000
RUNS_READ = 80
FIRST_SEARCH_SECONDS = 0.15
SEARCH_SECONDS = 3
"""For somebody who has asked to look further."""
FEWEST_PLACES = 500
"""On a busy machine, the first page takes the longer time rather than read fewer."""
MOST_WORDS = 10
CALLS = "(SELECT *, local_time(started_at, utc_offset_minutes) AS local_started_at FROM ledger)"
HELD = (
    "SELECT min(seq) FROM run_stops WHERE opens <> 0 GROUP BY tenant, run_id, subject HAVING sum(opens) > 0"
)

Query = tuple[str, list[object]]
Amounts = dict[str, Decimal | None]
"""By currency."""


class Searched(NamedTuple):
    places: int
    back_to: datetime | None
    excerpts: dict[RunKey, Excerpt]


class Listing(NamedTuple):
    runs: list[dict[str, Any]]
    older: int | None = None
    """Where the next page starts."""
    total: Amounts | None = None
    """The row of the Costs page that has the same filters, if there is one."""
    searched: Searched | None = None


@get("/runs")
async def list_runs(visit: NamedDependency[Visit]) -> Response[str]:
    store, run_id = visit.gateway.store, visit.query.get("id", "").strip()
    for name, choices in CHOICES.items():
        if visit.query.get(name) not in (None, *choices):
            raise bad_request(f"`{name}` must be one of {', '.join(choices)}.")
    whose, words = await whose_runs(visit), visit.query.get("words", "").split()
    if run_id:
        listing = await store.warehouse.query(lambda duck: _with_id(duck, visit, run_id))
    elif words:
        listing = await _with_words(visit, whose, words)
    else:
        listing = await store.warehouse.query(lambda duck: _latest(duck, visit, whose))
    await (add_names if listing.searched else describe)(visit, listing.runs)
    # A name in a message is masked, so the words that somebody is likeliest to try would find nothing.
    named = [
        (word, words[:at] + words[at + 1 :])
        for at, word in enumerate(words if listing.searched and "user" not in visit.query else ())
        if await users_named(store, visit.tenant, word)
    ]
    shown = _added(run.get("share", {}) for run in listing.runs)
    return await page(
        visit,
        "runs.html",
        listing=listing,
        run_id=run_id,
        named=named,
        shown=shown,
        choices=CHOICES,
        filters=FILTERS,
    )


def _with_id(duck: "DuckDBPyConnection", visit: Visit, run_id: str) -> Listing:
    """No filter applies, but only the viewer's own tenant."""
    narrow_to_runs(duck, [run_id], TABLES)
    filters, values = where({"tenant = ?": visit.viewer.tenant})
    return Listing(
        as_dicts(duck.execute(f"FROM {RUNS} WHERE {filters} ORDER BY tenant LIMIT {PAGE_RUNS}", values))
    )


async def _with_words(visit: Visit, whose: dict[str, object], words: list[str]) -> Listing:
    if len(words) > MOST_WORDS:
        raise bad_request(f"A search takes at most {MOST_WORDS} words.")
    store, before = visit.gateway.store, visit.number("before")
    began = 0.0
    found, excerpts, count, last, older = list[tuple[str, str, int]](), dict[RunKey, Excerpt](), 0, None, None
    async with contextlib.aclosing(
        search(store, words, whose | visit.during("recorded_at"), before)
    ) as places:
        async for place, excerpt in places:
            began = began or time.monotonic()  # a wait for other pages does not count
            seconds = SEARCH_SECONDS if before or count < FEWEST_PLACES else FIRST_SEARCH_SECONDS
            is_new = excerpt and place[:2] not in excerpts
            is_full = is_new and len(_fitting([*found, place[:3]], PAGE_RUNS)) == len(found)
            if last and (is_full or time.monotonic() >= began + seconds):
                older = last.seq
                break
            count, last = count + 1, place
            if is_new:
                found.append(place[:3])
            if excerpt:  # the earliest in a run is where the words were first said
                excerpts[place[:2]] = excerpt

    def read(duck: "DuckDBPyConnection") -> list[dict[str, Any]]:
        create_table(duck, "found", {"tenant": "VARCHAR", "run_id": "VARCHAR", "seq": "BIGINT"}, found)
        return _rows(duck, visit, ("FROM found", []), found)

    runs = await store.warehouse.query(read) if found else []
    return Listing(runs, older, searched=Searched(count, last and last.recorded_at, excerpts))


def _latest(duck: "DuckDBPyConnection", visit: Visit, whose: dict[str, object]) -> Listing:
    """Runs are in the order of their last matching record, so each is on exactly one page."""
    total = None if visit.query.keys() & {*FILTERS} - {*TAGS} else _total(duck, visit)
    records = _matching_records(duck, visit, whose)
    latest = latest_first(duck, *records, visit.number("before"), RECORDS_READ, most_parts=PARTS_READ)
    read = _fitting(latest, RUNS_READ)
    rows = _rows(duck, visit, records, read) if read else []
    if len(rows) > PAGE_RUNS:
        return Listing(rows[:PAGE_RUNS], rows[PAGE_RUNS - 1]["place"], total)
    return Listing(rows, read[-1][2] if len(read) < len(latest) or len(read) == RECORDS_READ else None, total)


def _fitting(records: Sequence[tuple[str, str, int]], most_runs: int) -> Sequence[tuple[str, str, int]]:
    """As many of the first records as one page can read the runs of."""
    runs, parts = set[RunKey](), set[int]()
    for at, (tenant, run_id, seq) in enumerate(records):
        runs.add((tenant, run_id))
        parts.add(seq >> PART_BITS)
        if len(runs) > most_runs or len(parts) > PARTS_READ:
            return records[:at]
    return records


def _rows(
    duck: "DuckDBPyConnection", visit: Visit, records: Query, read: Sequence[tuple[str, str, int]]
) -> list[dict[str, Any]]:
    """Those of these records' runs that fit every filter, each with the `share` of its cost that does."""
    narrow_to_runs(duck, {run_id for _, run_id, _ in read}, TABLES)
    filters, more = where({f"{name} = ?": visit.query.get(name) for name in ("status", "graph")})
    rows = as_dicts(
        duck.execute(
            f"""FROM {RUNS} JOIN (SELECT tenant, run_id, max(seq) AS place FROM ({records[0]}) GROUP BY ALL)
            USING (tenant, run_id)
            WHERE place BETWEEN ? AND ? AND {filters} AND {BANDS.get(visit.query.get("score", ""), "true")}
            ORDER BY place DESC""",
            [*records[1], read[-1][2], read[0][2], *more],
        )
    )
    calls, values = where(visit.calendar.conditions | tag_conditions(visit.tags))
    amount, currency = _money(visit)
    shares: dict[RunKey, Amounts] = {}
    for tenant, run_id, code, share in duck.execute(
        f"""SELECT tenant, run_id, {currency}, {TOTALS[amount]}
        FROM (SELECT * REPLACE (charge_of(charge, cost_usd) AS charge) FROM {CALLS})
        WHERE {calls} GROUP BY ALL""",
        values,
    ).fetchall():
        shares.setdefault((tenant, run_id), {})[code] = share
    rows = [row | {"share": shares.get((row["tenant"], row["run_id"]), {})} for row in rows]
    return [row for row in rows if row["share"] or not visit.tags]


def _total(duck: "DuckDBPyConnection", visit: Visit) -> Amounts:
    filters, values = where(
        {"tenant = ?": visit.tenant} | tag_conditions(visit.tags) | visit.calendar.conditions
    )
    amount, currency = _money(visit)
    hours = f"SELECT hour AS started_at, local_hour AS local_started_at, * FROM {hourly_ledger(duck)}"
    sql = f"SELECT {currency}, {HOURLY_TOTALS[amount]} FROM ({hours}) WHERE {filters} GROUP BY 1 ORDER BY 1"
    return dict(duck.execute(sql, values).fetchall())


def _money(visit: Visit) -> tuple[str, str]:
    """The column that this viewer sees, and SQL for its currency."""
    return ("charge", "currency_of(currency)") if own_billing(visit) else ("cost_usd", "currency_of(NULL)")


def _added(shares: Iterable[Amounts]) -> dict[str, Decimal]:
    sums: dict[str, Decimal] = {}
    for currency, amount in (each for share in shares for each in share.items()):
        sums[currency] = sums.get(currency, Decimal()) + (amount or 0)
    return sums


def _matching_records(duck: "DuckDBPyConnection", visit: Visit, whose: dict[str, object]) -> Query:
    """A query for records in the period, of which every run that fits the filters has at least one."""
    status, graph, score = (visit.query.get(name) for name in ("status", "graph", "score"))
    calls, stops = whose | visit.calendar.conditions, whose | visit.during("happened_at")
    updates = whose | visit.during("started_at")
    updates |= {"graph = ?": graph, "status = ?": status if status != "done" else None}
    sources: list[tuple[str, dict[str, object], str]]
    if status in ("running", "waiting"):
        sources = [("run_updates", updates, f"seq IN ({_open_runs(duck)})")]
        sources += [("run_stops", stops, f"seq IN ({HELD})")] * (status == "waiting")
    elif score:
        sources = [("latest_scores", whose | visit.during("scored_at"), BANDS[score])]
    elif graph or status == "cancelled":
        sources = [("run_updates", updates, "true")]
    elif status == "failed":  # the call that failed need not be the one with the tags
        sources = [(CALLS, calls, "call_failed(status, error)"), ("run_updates", updates, "true")]
        sources += [("run_stops", stops, "refusal IS NOT NULL")]
    else:
        sources = [(CALLS, calls | tag_conditions(visit.tags), "true")]
        sources += [("run_updates", updates, "true")] * (not visit.tags)
    queries = [(table, *where(conditions), more) for table, conditions, more in sources]
    return (
        " UNION ALL ".join(
            f"SELECT tenant, run_id, seq FROM {table} WHERE {sql} AND {more}"
            for table, sql, _, more in queries
        ),
        [value for _, _, values, _ in queries for value in values],
    )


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
