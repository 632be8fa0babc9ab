"""`key new`, `list` and `revoke`."""

from pathlib import Path

import click
import msgspec

from sluiceway.cli.opening import read_tenants, with_tenants
from sluiceway.cli.options import config_option, json_option
from sluiceway.cli.output import print_json, print_table, printable
from sluiceway.gateway.app.config import load_config
from sluiceway.policy.keys import DIGEST_SHOWN, add_key, key_files, revoke_keys, shown
from sluiceway.policy.model import Key
from sluiceway.policy.salvage import salvage
from sluiceway.policy.tenant_changes import TenantEditor
from sluiceway.policy.tenants import Tenants

COMMAND_LINE = "command line"
"""Whom the audit log names for a change to one of the API's tenants."""
DATABASE = "the database"


def show_key(tenant: str, key: str, path: Path | None) -> None:
    click.echo(
        f"A key for the tenant `{tenant}`. It is shown once; {path or DATABASE} holds only its digest.",
        err=True,
    )
    click.echo(key)


@click.group()
def key() -> None:
    """Manage tenants' keys."""


@key.command()
@click.argument("tenant")
@config_option
@click.option("--name", metavar="NAME", help="What to call the key in records.")
@click.option("--agent", metavar="NAME", help="Make the key this agent's, bound by its rules.")
@click.option("--for-users", is_flag=True, help="Let an agent's key act for end users.")
@click.option("--approver", is_flag=True, help="Let the key approve paused runs.")
@click.option("--console", is_flag=True, help="Let the key see its tenant in the console.")
@click.option("--expires", metavar="DATE", help="When the key stops working, such as 2027-06-30.")
@json_option
def new(tenant: str, config: Path, as_json: bool, **fields: str | bool | None) -> None:
    """Make a key and add its digest to the tenant's policy, making the policy if there is none."""

    async def add(tenants: Tenants) -> tuple[str, Path | None]:
        if tenant in tenants.stored:
            given: dict[str, object] = {name: value for name, value in fields.items() if value}
            return (await TenantEditor(tenants, tenant, COMMAND_LINE).add_key(given))[0], None
        secret, path = add_key(tenants.folder.folder, tenant, **fields)
        if not tenants.folder.policies.has(tenant):
            click.echo(f"There was no tenant `{tenant}`, so {path} was made for it.", err=True)
        return secret, path

    secret, path = with_tenants(load_config(config, calls_out=False), add)
    if as_json:
        print_json({"tenant": tenant, "key": secret, "policy": path})
    else:
        show_key(tenant, secret, path)


@key.command("list")
@click.argument("tenant", required=False)
@config_option
@json_option
def list_keys(tenant: str | None, config: Path, as_json: bool) -> None:
    """List a tenant's keys, or every tenant's. The keys themselves are stored nowhere."""
    tenants = read_tenants(load_config(config, calls_out=False))
    keys = [(name, each.keys) for name, each in tenants.stored.items() if tenant in (None, name)]
    if tenant not in tenants.stored:
        files = key_files(tenants.folder.folder, tenant)
        keys += [(name, tuple(salvage(path).keys)) for name, path in files if name not in tenants.stored]
    keys.sort(key=lambda each: each[0])
    (print_json if as_json else print_table)([_row(name, each) for name, own in keys for each in own])


@key.command()
@click.argument("tenant")
@click.argument("name")
@config_option
@json_option
def revoke(tenant: str, name: str, config: Path, as_json: bool) -> None:
    """Remove every key called NAME. To remove one of several, give its digest from `key list`."""

    async def remove(tenants: Tenants) -> list[tuple[Key, Path | None]]:
        if tenant in tenants.stored:
            return [
                (each, None) for each in await TenantEditor(tenants, tenant, COMMAND_LINE).revoke_keys(name)
            ]
        return [*revoke_keys(tenants.folder.folder, tenant, name)]

    revoked = with_tenants(load_config(config, calls_out=False), remove)
    if as_json:
        print_json([_row(tenant, each) | {"policy": path} for each, path in revoked])
        return
    for each, path in revoked:
        click.echo(
            printable(
                f"Removed the key `{each.name}` ({each.sha256[:DIGEST_SHOWN]}) from {path or DATABASE}."
            )
        )
    click.echo("A running gateway applies this within a second.")


def _row(tenant: str, key: Key) -> dict[str, object]:
    return msgspec.structs.asdict(shown(tenant, key))
