"""`audit`, `erase` and `secret rotate`."""

from datetime import datetime
from pathlib import Path

import click

from sluiceway.cli.opening import with_store
from sluiceway.cli.options import ROW_COUNT, config_option, hand_over_to_subcommand, json_option
from sluiceway.cli.output import print_json, print_table
from sluiceway.cli.periods import since_option, until_option
from sluiceway.gateway.config import load_config
from sluiceway.policy import erasure
from sluiceway.policy.audit import verify as verify_chain
from sluiceway.policy.audit import write_audit
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.audit import Audit
from sluiceway.store.records.base import now
from sluiceway.store.sealing import GATEWAY, SECRET_VARIABLE, secret_in
from sluiceway.store.store import Store
from sluiceway.store.warehouse import where

NEW_SECRET_VARIABLE = "SLUICEWAY_NEW_SECRET"
AUDIT_COLUMNS = "number, happened_at, tenant, action, subject, rule, policy_version, key, agent, run_id"


@click.group(invoke_without_command=True)
@config_option
@click.option("--tenant", help="Only this tenant's entries.")
@click.option("--action", help="Such as denied, would_deny or erased.")
@since_option
@until_option
@click.option("--limit", type=ROW_COUNT, default=100, show_default=True)
@json_option
def audit(
    config: Path,
    since: datetime | None,
    before: datetime | None,
    limit: int,
    as_json: bool,
    **equal: str | None,
) -> None:
    """List the latest entries of the audit log, or verify its chain."""
    if hand_over_to_subcommand():
        return
    conditions = {f"{name} = ?": value for name, value in equal.items()}
    filters, values = where(conditions | {"happened_at >= ?": since, "happened_at < ?": before})
    columns = f"{AUDIT_COLUMNS}, user_id, mac" if as_json else AUDIT_COLUMNS
    query = f"SELECT {columns} FROM audit WHERE {filters} ORDER BY number DESC LIMIT {limit}"
    rows = with_store(config, lambda store: store.warehouse.rows(query, *values))
    (print_json if as_json else print_table)(rows[::-1])


@audit.command()
@config_option
@json_option
def verify(config: Path, as_json: bool) -> None:
    """Check that no entry was changed or removed. A broken chain exits with 1."""
    verdict = with_store(config, verify_chain)
    if as_json:
        print_json(verdict._asdict())
    else:
        click.echo(
            verdict.problem or f"All {verdict.entries} entries are intact. The last hash is {verdict.head}."
        )
    click.get_current_context().exit(1 if verdict.problem else 0)


@click.command()
@click.argument("name", metavar="TENANT", required=False)
@config_option
@click.option("--tenant", hidden=True)
@click.option("--user", help="Only this end user, as named in x-sluiceway-user.")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@json_option
def erase(
    name: str | None, tenant: str | None, config: Path, user: str | None, yes: bool, as_json: bool
) -> None:
    """Remove a tenant's or an end user's content and state for good. Anonymous costs are kept."""
    whose = name or tenant
    if not whose or user == "":  # an empty variable must not widen it to the whole tenant
        raise click.UsageError("Name a tenant, and an end user if you give --user.")
    what = f"one end user of `{whose}`" if user else f"the whole tenant `{whose}`"
    if not yes:
        load_config(config, calls_out=False)
        click.confirm(f"Erase the content and state of {what}? This cannot be undone.", abort=True, err=True)
    rows = with_store(config, lambda store: erasure.erase(store, whose, user))
    if as_json:
        print_json({"tenant": whose, "rows": rows})
    else:
        click.echo(f"Erased {rows} rows of {what}. Backups and exports are yours to clear.")


@click.group()
def secret() -> None:
    """Manage the master secret."""


@secret.command()
@config_option
def rotate(config: Path) -> None:
    """Rewrap the tenants' keys under a new secret: SLUICEWAY_NEW_SECRET, or else a new secret file."""
    new_secret = secret_in(NEW_SECRET_VARIABLE) or None
    if secret_in(SECRET_VARIABLE) and not new_secret:
        raise SluicewayError(
            f"The secret comes from {SECRET_VARIABLE}, so put the new one in {NEW_SECRET_VARIABLE}."
        )

    async def rotate_and_audit(store: Store) -> int:
        await store.keyring.of(GATEWAY)  # while the old secret still opens it
        count = await store.keyring.rotate(new_secret)
        await write_audit(store, Audit(tenant=GATEWAY, action="secret_rotated", happened_at=now()))
        return count

    click.echo(f"Rewrapped {with_store(config, rotate_and_audit)} keys.")
    if new_secret:
        click.echo(f"Now set {SECRET_VARIABLE} to the new secret everywhere, and restart the gateway.")
