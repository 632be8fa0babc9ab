"""Cost over time, by tenant and then by agent, route or model, and the same as a spreadsheet."""

import asyncio
import shlex
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import quote

from litestar import Response, get
from litestar.di import NamedDependency

from sluiceway.evals.costs import COLUMNS, HOURLY_TOTALS, UnknownGroup, cost_rows
from sluiceway.evals.spreadsheets import to_csv
from sluiceway.gateway.admin.console import charts, formats
from sluiceway.gateway.admin.console.bills import own_billing
from sluiceway.gateway.admin.console.pages import PRIVATE, page
from sluiceway.gateway.admin.console.periods import DAY, HOUR, Calendar
from sluiceway.gateway.admin.console.visits import TAGS, UNTAGGED, Visit, tag_conditions
from sluiceway.metering.periods import period_at
from sluiceway.store.errors import bad_request
from sluiceway.store.records.base import now
from sluiceway.store.summaries import hourly_ledger
from sluiceway.store.warehouse import as_dicts, where

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

LEVELS = ("tenant", *TAGS)
ROWS = 50
NAMED_CHARACTERS = 20
CLOSE_UP_CALLS = 200_000
"""Up to this many calls in a few hours are read one by one, for columns finer than an hour."""
CHARGEBACK = "month,tenant,agent,route,model"
_SUMS = HOURLY_TOTALS | {name: f"sum({name})" for name in ("failed_calls", "cache_savings_usd")}
_COUNTS = {name: sql for name, sql in _SUMS.items() if name not in ("cost_usd", "charge")}


class Spend(NamedTuple):
    total: dict[str, Any]
    rows: list[dict[str, Any]]
    rest: dict[str, Any] | None
    """The sum of the names that have no row."""
    chart: charts.Chart
    currency: str
    """Of each `amount`, which is a cost, or for a viewer who is billed a charge."""
    charges: dict[str, Decimal | None]
    """By currency."""


class BudgetUse(NamedTuple):
    spent: Decimal
    cap: Decimal

    @property
    def share(self) -> float:
        return float(self.spent / self.cap) if self.cap else 1


@get("/")
async def show_costs(visit: NamedDependency[Visit]) -> Response[str]:
    fixed = _filters(visit)
    open_levels = [level for level in LEVELS if level not in fixed] or ["model"]
    by = visit.query.get("by", open_levels[0])
    if by not in LEVELS:
        raise bad_request(f"`by` must be one of {', '.join(LEVELS)}.")
    calendar = visit.calendar
    spend = await visit.gateway.store.warehouse.query(lambda duck: _spend(duck, visit, calendar, by))
    listed = [row["name"] for row in spend.rows] if spend and by == "tenant" else []
    budgets = await _month_budgets(visit, [*listed, *filter(None, [visit.tenant])])
    return await page(
        visit,
        "costs.html",
        spend=spend,
        by=by,
        fixed=fixed,
        open_levels=open_levels,
        budgets=budgets,
        calendar=calendar,
        dates={name: _same_days(visit, name) for name in listed},
        command=_command(visit, by),
    )


@get("/costs.csv")
async def export_costs(visit: NamedDependency[Visit]) -> Response[bytes]:
    if unknown := {"month", "since", "until"} & visit.query.keys():
        raise bad_request(f"Give `period`, or `from` and `to`, in place of `{min(unknown)}`.")
    by, calendar = list(dict.fromkeys(visit.query.get("by", CHARGEBACK).split(","))), visit.calendar
    since, before = calendar.ends
    try:
        rows = await cost_rows(
            visit.gateway.store,
            by,
            tenant=visit.tenant,
            since=since,
            before=before,
            conditions=tag_conditions(visit.tags),
        )
    except UnknownGroup as error:
        raise bad_request(str(error)) from None
    columns = [each for each in COLUMNS if each != "cost_usd"] if own_billing(visit) else COLUMNS
    # The file outlives the page, so each filter is a column. They come last, and move no other.
    stated = {name: value for name, value in _filters(visit).items() if name not in by}
    text = await asyncio.to_thread(to_csv, [*by, *columns, *stated], (row | stated for row in rows))
    return Response(
        text.encode("utf-8-sig"),  # without the mark, Excel misreads Chinese
        media_type="text/csv",
        headers=PRIVATE | {"content-disposition": _attachment(visit, by)},
    )


def _filters(visit: Visit) -> dict[str, str]:
    return ({"tenant": visit.tenant} if visit.tenant else {}) | visit.tags


def _attachment(visit: Visit, by: list[str]) -> str:
    """A file's name says whose costs it has, of which days, and how they are filtered and grouped."""
    period = visit.calendar.period
    days = f"{period.since:%Y-%m-%d}-to-{period.last_day}"
    hours = f"{period.since:%Y-%m-%dT%H}-to-{period.before:%Y-%m-%dT%H}"
    words = [
        f"costs-tenant-{visit.tenant}" if visit.tenant else "costs-all-tenants",
        days if visit.calendar.is_local else hours,
        *(f"{name}-{value[:NAMED_CHARACTERS]}" for name, value in visit.tags.items()),
        "chargeback" if by == CHARGEBACK.split(",") else "-".join(["by", *by]),
    ]
    name = quote("-".join(words) + ".csv", safe="")
    return f"attachment; filename=\"{name}\"; filename*=UTF-8''{name}"


def _same_days(visit: Visit, tenant: str) -> dict[str, object]:
    """For a link to a tenant whose today is not this page's, so that its page sums to its row."""
    here, own = visit.calendar, visit.calendar_in(visit.gateway.authority.policies.timezone(tenant))
    if here.ends == own.ends:
        return {}
    return {"period": None, "from": here.period.since.date(), "to": (here.before - DAY).date()}


def _command(visit: Visit, by: str) -> str:
    """One that prints the table's rows, among those of the other agents, routes and models."""
    calendar = visit.calendar
    since, before = calendar.ends
    words = ["sluiceway", "costs", "--by", ",".join(dict.fromkeys([*visit.tags, by]))]
    words += ["--tenant", visit.tenant] if visit.tenant else []
    words += ["--since", since.isoformat()]
    if calendar.is_local and not calendar.period.is_open:
        words += ["--until", (before - DAY).isoformat()]
    return shlex.join(words)


def _spend(duck: "DuckDBPyConnection", visit: Visit, calendar: Calendar, by: str) -> Spend | None:
    filters, values = where({"tenant = ?": visit.tenant} | tag_conditions(visit.tags))
    name, period = f"coalesce({by}, '{UNTAGGED}')", calendar.period
    hour = "local_hour" if calendar.is_local else "hour"
    duck.execute(
        f"""CREATE TEMP TABLE spend AS
        SELECT {hour} AS moment, {name} AS name, currency,
            {", ".join(f"sum({each}) AS {each}" for each in _SUMS)}
        FROM {hourly_ledger(duck)} WHERE {filters} AND {hour} >= ? AND {hour} < ? GROUP BY ALL""",
        [*values, period.since, calendar.before],
    )
    charges = dict(
        duck.execute(f"SELECT currency, {_SUMS['charge']} FROM spend GROUP BY 1 ORDER BY 1").fetchall()
    )
    if not charges:
        return None
    amount, currency = "cost_usd", "USD"
    if billing := own_billing(visit):
        amount = "charge"
        currency = next(
            each for each in (visit.query.get("currency", ""), billing.currency, *charges) if each in charges
        )
        duck.execute("DELETE FROM spend WHERE currency <> ?", [currency])
        filters, values = f"{filters} AND currency = ?", [*values, currency]
    sums = ", ".join(f"{sql} AS {each}" for each, sql in _COUNTS.items()) + f", {_SUMS[amount]} AS amount"
    extent = "count(DISTINCT name) AS names, min(moment) AS first, max(moment) AS last"
    [total] = as_dicts(duck.execute(f"SELECT {sums}, {extent} FROM spend"))
    ranking = f"FROM (SELECT name, {sums} FROM spend GROUP BY name) ORDER BY amount DESC, calls DESC, name"
    rows = as_dicts(duck.execute(f"{ranking} LIMIT {ROWS}"))
    if by == "tenant" and not billing and charges != {"USD": total["amount"]}:
        sql = f"SELECT name, currency, {_SUMS['charge']} FROM spend GROUP BY ALL ORDER BY 2"
        charged = duck.execute(sql).fetchall()
        rows = [row | {"charges": [each[1:] for each in charged if each[0] == row["name"]]} for row in rows]
    unlisted = f"SELECT {sums} FROM spend WHERE NOT list_contains(?, name) HAVING count(*) > 0"
    rest = as_dicts(duck.execute(unlisted, [[row["name"] for row in rows]]))
    first, last, finest = total["first"], total["last"], HOUR
    if last - first < 4 * HOUR and total["calls"] <= CLOSE_UP_CALLS:
        moment = "local_started_at" if calendar.is_local else "started_at"
        duck.execute(  # the wider range is one by which DuckDB can skip blocks
            f"""CREATE OR REPLACE TEMP TABLE spend AS SELECT {moment} AS moment, {name} AS name, {amount}
            FROM calls WHERE {filters} AND {moment} >= ? AND {moment} < ? AND started_at BETWEEN ? AND ?""",
            [*values, first, last + HOUR, first - DAY, last + DAY],
        )
        [(first, last)] = duck.execute("SELECT min(moment), max(moment) FROM spend").fetchall()
        finest = charts.SECOND
    period = period if last < period.before else period._replace(before=calendar.before)
    axis, ranked = charts.axis_for(period, first, last, finest), [row["name"] for row in rows]
    cells = duck.execute(
        f"""SELECT {axis.place_sql("moment")}, if(list_contains(?, name), name, NULL), sum({amount})
        FROM spend GROUP BY ALL""",
        [ranked[: charts.SERIES]],
    ).fetchall()
    chart = charts.stacked(axis, ranked, cells, lambda each: formats.money(each, currency))
    return Spend(total, rows, rest[0] if rest else None, chart, currency, charges)


async def _month_budgets(visit: Visit, tenants: list[str]) -> dict[str, BudgetUse]:
    known = visit.gateway.authority.policies.by_tenant
    policies = [known[name].policy for name in tenants if name in known]
    caps = {each.tenant: each.budget.month for each in policies if each.budget.month is not None}
    months = {each.tenant: period_at("month", now(), each.timezone) for each in policies}
    spent = await visit.gateway.ledger.spent(months)
    return {tenant: BudgetUse(spent[tenant], cap) for tenant, cap in caps.items()}
