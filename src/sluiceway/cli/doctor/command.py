"""The command, and the order of its checks."""

import asyncio
import logging
import sys
from pathlib import Path

import click

from sluiceway.cli.doctor import files, guards, probes, storage
from sluiceway.cli.doctor.report import Logged, Report
from sluiceway.cli.options import config_option, json_option
from sluiceway.cli.output import print_json
from sluiceway.gateway.app.gateway import starts_empty
from sluiceway.policy.registry import PolicyFolder
from sluiceway.policy.tenants import Tenants


@click.command()
@config_option
@click.option(
    "--connect", is_flag=True, help="Also try each upstream, agent, MCP server and identity provider."
)
@click.option(
    "--timeout",
    default=20.0,
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    show_default=True,
    help="How long each of those may take.",
)
@json_option
def doctor(config: Path, connect: bool, timeout: float, as_json: bool) -> None:
    """Check the set-up, and name the remedy for each fault. It changes nothing. A fault exits with 1."""
    sys.dont_write_bytecode = True  # graphs are imported from the user's folder
    logging.basicConfig(handlers=[Logged()], force=True)
    if connect:
        click.echo(probes.NOTICE, err=as_json)
    report = Report(as_json)
    with report.checking("config", "Nothing else can be checked until this is put right."):
        asyncio.run(_examine(report, config, timeout if connect else None))
    faults, warnings = report.count("fault"), report.count("warning")
    if as_json:
        print_json([each._asdict() for each in report.findings])
    else:
        untried = "" if connect else " No upstream, agent or server was tried: --connect does that."
        click.echo(
            f"{faults} fault{'s' * (faults != 1)}, {warnings} warning{'s' * (warnings != 1)}.{untried}"
        )
    click.get_current_context().exit(1 if faults else 0)


async def _examine(report: Report, path: Path, seconds: float | None) -> None:
    config, document, broken = files.check_config(report, path)
    folder = PolicyFolder(Path(config.policies))
    if ("policies",) not in broken and (folder.folder.exists() or not starts_empty(config, path)):
        with report.checking("policies", "Make the folder, or set `policies` in the config."):
            folder.load()
    stored = None
    if broken.isdisjoint({("data",), ("database",)}):
        stored = await storage.check(report, config, folder)
    else:
        report.add("warning", "database", "It and the secret are checked once the config names them rightly.")
    tenants, called = stored or (Tenants(folder), {})
    if ("policies",) not in broken:
        files.check_policies(report, config, document, tenants)
    models = files.destinations(config, tenants)
    files.check_prices(report, models)
    files.check_tokenizer(report, config)
    listed = {}
    if seconds:
        listed = await probes.try_all(report, config, broken, models, tenants.policies.tenants(), seconds)
    guards.check(report, tenants, listed, called)
