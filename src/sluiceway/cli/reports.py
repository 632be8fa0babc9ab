"""`costs`, `bill`, `runs` and `sql`."""

from datetime import date, datetime
from pathlib import Path
from typing import Any

import click

from sluiceway.cli.opening import read_tenants, with_store
from sluiceway.cli.options import (
    config_option,
    csv_option,
    hand_over_to_subcommand,
    json_option,
    limit_option,
    tenant_option,
)
from sluiceway.cli.output import cell, console, print_json, print_table
from sluiceway.cli.periods import FIRST_DAY, LAST_DAY, since_option, until_option
from sluiceway.cli.run_tree import print_trajectory
from sluiceway.evals import periods
from sluiceway.evals.bills import make_bill
from sluiceway.evals.costs import COLUMNS, GROUPS, cost_rows, groups_in
from sluiceway.evals.spreadsheets import to_csv
from sluiceway.evals.trajectory import trajectory
from sluiceway.gateway.app.config import load_config
from sluiceway.policy.end_users import users_named
from sluiceway.store.errors import SluicewayError
from sluiceway.store.store import Store
from sluiceway.store.warehouse import where

TABLE_ROWS = 1000


@click.command()
@config_option
@click.option("--by", multiple=True, default=["tenant"], metavar="A,B", help=f"Any of {', '.join(GROUPS)}.")
@tenant_option
@click.option("--month", metavar="MONTH", help="One month of each tenant, such as 2027-01, or `last`.")
@click.option(
    "--since",
    type=FIRST_DAY,
    help="From this month, date or time (UTC), or an age such as 7d.",
)
@click.option(
    "--until",
    "before",
    type=LAST_DAY,
    help="To the end of this month or date, or to this time.",
)
@json_option
@csv_option
def costs(
    config: Path,
    by: tuple[str, ...],
    month: str | None,
    as_json: bool,
    as_csv: bool,
    **filters: Any,
) -> None:
    """Show cost and tokens, by tenant unless --by says otherwise."""
    if month is not None:
        if filters["since"] or filters["before"]:
            raise click.UsageError("Give either --month, or --since and --until.")
        filters["since"], filters["before"] = _month(month, config, filters["tenant"])
    groups = groups_in(",".join(by))
    rows = with_store(config, lambda store: cost_rows(store, groups, **filters))
    if filters["tenant"] is not None and not rows:
        tenants = read_tenants(load_config(config, calls_out=False))
        with_store(config, lambda store: tenants.require_known(store.db, filters["tenant"]))
    if as_json:
        print_json(rows)
    elif as_csv:
        click.echo(to_csv([*groups, *COLUMNS], rows), nl=False)
    else:
        print_costs(rows)
    empty_month = f"{filters['since']:%Y-%m}" if month and not rows else None
    _note_gaps(empty_month, sum(row["unpriced_calls"] for row in rows))


@click.command()
@click.argument("tenant")
@config_option
@click.option("--month", default="last", metavar="MONTH", help="Such as 2027-01.  [default: last]")
@click.option("--by", default="model", metavar="A,B", show_default=True, help="As for `costs`.")
@click.option("--currency", metavar="CODE", help="Needed where the month has several.")
def bill(tenant: str, config: Path, month: str, by: str, currency: str | None) -> None:
    """Write a month's charges as a CSV to send to a tenant. Its lines add up to its total, to the cent."""
    tenants = read_tenants(load_config(config, calls_out=False))
    made = with_store(config, lambda store: make_bill(store, tenants, tenant, month, groups_in(by), currency))
    click.echo(made.file, nl=False)
    _note_gaps(None if made.calls else made.month, made.unpriced_calls)
    for warning in made.warnings:
        click.echo(f"Warning: {warning}", err=True)


def _note_gaps(empty_month: str | None, unpriced: int) -> None:
    if empty_month:  # a file with only its header looks like a fault
        click.echo(f"No calls were found in {empty_month}. `costs --by month` lists the months.", err=True)
    if unpriced:
        warning = f"Warning: {unpriced} calls have no known price, and their cost is left out."
        click.echo(f"{warning} `--by model` shows which. Set `price` for them in the config.", err=True)


def _month(text: str, config: Path, tenant: str | None) -> tuple[date, date]:
    zone = "UTC"
    if text == "last" and tenant:
        zone = read_tenants(load_config(config, calls_out=False)).policies.timezone(tenant)
    try:
        return periods.month(text, zone)
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="'--month'") from None


def print_costs(rows: list[dict[str, Any]], title: str | None = None) -> None:
    notes = ("estimated_calls", "unpriced_calls")
    hidden = [column for column in notes if not any(row[column] for row in rows)]
    is_billed = any((row["charge"], row["currency"]) != (row["cost_usd"], "USD") for row in rows)
    hidden += [] if is_billed else ["charge", "currency"]
    shown = [{column: value for column, value in row.items() if column not in hidden} for row in rows]
    unknown = {column: "unknown" for column in ("cost_usd", "charge") if column not in hidden}
    print_table([row | unknown if row["cost_usd"] is None else row for row in shown], title)
    if len(rows) > 1 and (known := [row for row in rows if row["cost_usd"] is not None]):
        cost, calls = sum(row["cost_usd"] for row in known), sum(row["calls"] for row in rows)
        console().print(f"Total: ${cell(cost)} for {calls} calls.")
        for currency in sorted({row["currency"] for row in known}) if is_billed else ():
            charged = sum(row["charge"] or 0 for row in known if row["currency"] == currency)
            console().print(f"Charged: {cell(charged)} {currency}.")


@click.group(invoke_without_command=True)
@config_option
@tenant_option
@click.option("--graph", metavar="NAME", help="Only this graph's runs.")
@click.option("--user", metavar="NAME", help="Only this end user's runs.")
@click.option(
    "--status",
    type=click.Choice(["running", "waiting", "done", "failed", "cancelled"]),
    help="Only such runs.",
)
@since_option
@until_option
@limit_option(50)
@json_option
def runs(
    config: Path,
    since: datetime | None,
    before: datetime | None,
    limit: int,
    as_json: bool,
    user: str | None,
    **equal: str | None,
) -> None:
    """List the latest runs, or show one."""
    if hand_over_to_subcommand():
        return
    conditions = {f"{name} = ?": value for name, value in equal.items()}
    columns = "*" if as_json else "run_id, tenant, graph, status, route, calls, cost_usd, started_at"

    async def read(store: Store) -> list[dict[str, Any]]:
        ids = None if user is None else await users_named(store, equal["tenant"], user)
        if ids == []:
            click.echo("No end user has exactly this name.", err=True)
        scope = {"list_contains(?, user_id)": ids, "started_at >= ?": since, "started_at < ?": before}
        filters, values = where(conditions | scope)
        query = f"SELECT {columns} FROM runs WHERE {filters} ORDER BY started_at DESC LIMIT {limit}"
        return await store.warehouse.rows(query, *values)

    rows = with_store(config, read)
    for row in () if as_json else rows:
        row["route"] = "(unknown)" if row["route"] is None else row["route"]
    (print_json if as_json else print_table)(rows)
    if len(rows) == limit:
        click.echo(f"These are the latest {limit}. --limit shows more.", err=True)


@runs.command()
@click.argument("run_id", metavar="ID")
@config_option
@click.option("--tenant", metavar="NAME", help="Whose run it is, where several tenants use the id.")
@click.option("--full", is_flag=True, help="Show whole messages.")
@json_option
def show(run_id: str, config: Path, tenant: str | None, full: bool, as_json: bool) -> None:
    """Show a run's steps, calls, refusals and approvals, with their masked content."""
    found = with_store(config, lambda store: trajectory(store, run_id, tenant))
    if as_json:
        parts = {"input": found.input, "output": found.output, "hops": found.hops, "audit": found.audit}
        print_json(found.run | parts)
    else:
        print_trajectory(found, full=full)


@click.command()
@click.argument("query")
@config_option
@json_option
@csv_option
def sql(query: str, config: Path, as_json: bool, as_csv: bool) -> None:
    """Run a read-only DuckDB query. The main views are calls, runs and steps."""
    import duckdb

    if not query.strip(" \n;"):
        raise SluicewayError("The query is empty. Try: sluiceway sql 'FROM calls LIMIT 5'")
    try:
        rows = with_store(config, lambda store: store.warehouse.rows(query))
    except duckdb.Error as error:
        raise SluicewayError(str(error)) from error
    if as_json:
        print_json(rows)
    elif as_csv:
        click.echo(to_csv(list(rows[0]), rows) if rows else "", nl=False)
    else:
        print_table(rows[:TABLE_ROWS])
        if len(rows) > TABLE_ROWS:
            click.echo(
                f"These are {TABLE_ROWS} of {len(rows)} rows. --json and --csv print them all.", err=True
            )
