"""`export`, `move-to-postgres` and `recover`."""

import asyncio
import os
from datetime import datetime, timedelta
from pathlib import Path

import click

from sluiceway.cli.opening import with_store
from sluiceway.cli.options import config_option, json_option, tenant_option
from sluiceway.cli.output import print_json, print_table
from sluiceway.cli.periods import since_option, until_option
from sluiceway.evals import export as parquet
from sluiceway.gateway.app.config import load_config
from sluiceway.policy.audit import verify
from sluiceway.store import moving
from sluiceway.store.errors import SluicewayError
from sluiceway.store.sealing import SECRET_VARIABLE


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@config_option
@click.option(
    "--table",
    "tables",
    multiple=True,
    type=click.Choice(list(parquet.TABLES)),
    help="May be repeated.  [default: those with no content]",
)
@tenant_option
@since_option
@until_option
@json_option
def export(
    folder: Path,
    config: Path,
    tables: tuple[str, ...],
    tenant: str | None,
    since: datetime | None,
    before: datetime | None,
    as_json: bool,
) -> None:
    """Write the records as Parquet, by table, tenant and UTC day.

    Each day that the period touches is written whole, in place of what an earlier export wrote for it.
    """
    if since and before and before <= since:
        raise click.UsageError("--until is before --since.")
    last_day = (before - timedelta(microseconds=1)).date() if before else None
    scope = parquet.Scope(tenant, since.date() if since else None, last_day)
    names = list(dict.fromkeys(tables or parquet.WITHOUT_CONTENT))
    counts = with_store(config, lambda store: parquet.export(store.warehouse, folder, names, scope))
    (print_json if as_json else print_table)([{"table": name, "rows": rows} for name, rows in counts.items()])


@click.command()
@config_option
@json_option
def move_to_postgres(config: Path, as_json: bool) -> None:
    """Move the SQLite data into the empty PostgreSQL that `database` names. Stop the gateway first.

    The SQLite file is deleted once the move has been verified.
    """
    settings = load_config(config, calls_out=False)
    if not settings.database:
        raise SluicewayError(f"Set `database` in {config} to the PostgreSQL to move into.")
    folder = Path(settings.data)
    counts, aside = asyncio.run(moving.move(folder, settings.database))
    verdict = with_store(config, verify)
    if not verdict.problem:
        aside.unlink()  # erasure would never reach it
    if as_json:
        print_json(
            {"rows": counts, "audit": verdict._asdict(), "old_file": aside if verdict.problem else None}
        )
    else:
        click.echo(f"Moved {sum(counts.values())} rows of {len(counts)} tables.")
        click.echo(verdict.problem or f"All {verdict.entries} entries of the audit log are intact.")
        if verdict.problem:
            click.echo(f"The old file is kept as {aside}, for you to compare and then delete.")
        if not os.environ.get(SECRET_VARIABLE):
            click.echo(f"On every replica, set {SECRET_VARIABLE} to the text of {folder / 'secret'}.")
    click.get_current_context().exit(1 if verdict.problem else 0)


@click.command()
@config_option
@click.option(
    "--silence",
    type=click.FloatRange(2, 3600),
    default=5,
    show_default=True,
    metavar="SECONDS",
    help="How long a replica must miss its heartbeats.",
)
@json_option
def recover(config: Path, silence: float, as_json: bool) -> None:
    """Take over the runs of dead replicas, and advance them here until they end or pause."""
    from sluiceway.gateway.app.gateway import open_gateway

    async def work() -> list[dict[str, object]]:
        async with open_gateway(config, resume_runs=False) as gateway:
            return [
                {
                    "tenant": tenant,
                    "run": run.id,
                    "graph": run.graph,
                    "status": run.status,
                    "reason": run.reason,
                }
                for tenant, run in await gateway.runtime.resume_abandoned(silence)
            ]

    rows = asyncio.run(work())
    if as_json or rows:
        (print_json if as_json else print_table)(rows)
    else:
        click.echo("No dead replica has left a run of this config's graphs.")
