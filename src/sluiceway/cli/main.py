"""The command's entry point. Each subcommand's module is imported only when it is used."""

import io
import logging
import pkgutil
import sys
from typing import Any

import click

from sluiceway.store.errors import SluicewayError

# Each command's place and summary. With the summaries here, --help imports none of their modules.
SECTIONS = {
    "Start": {
        "demo": ("demo:demo", "See the whole product at work, with no account."),
        "init": ("setup:init", "Write a config file and a folder for policies."),
        "key": ("keys:key", "Make, list and revoke tenants' keys."),
        "serve": ("serve:serve", "Run the gateway."),
        "doctor": ("doctor.command:doctor", "Check the set-up, and name the remedy for each fault."),
        "sidecar": ("sidecar:sidecar", "Run a gateway beside one agent, which then needs no key."),
    },
    "Report": {
        "costs": ("reports:costs", "Show cost and tokens, by tenant, agent, route or model."),
        "bill": ("reports:bill", "Write a month's charges as a CSV to send to a tenant."),
        "runs": ("reports:runs", "List the latest runs, or show one."),
        "sql": ("reports:sql", "Run a read-only DuckDB query."),
        "export": ("replicas:export", "Write the records as Parquet."),
    },
    "Govern": {
        "policy": ("policy:policy", "Check, explain and test the policy files."),
        "mcp": ("mcp:mcp", "Review and accept changes to MCP tools."),
        "approvals": ("approvals:approvals", "List, approve and reject what waits for a person."),
        "redact": ("redact:redact", "Mask the PII in a file."),
        "audit": ("compliance:audit", "List the audit log, or verify its chain."),
        "erase": ("compliance:erase", "Remove a tenant's or an end user's content and state."),
        "secret": ("compliance:secret", "Rotate the master secret."),
    },
    "Improve routing": {
        "graph": ("graph:graph", "Check a graph, and draw it."),
        "eval": ("evals.group:evaluate", "Label runs, score their routes, and prove a change."),
        "router": ("router:router", "Fit a local router on labelled inputs, and try it."),
    },
    "Operate replicas": {
        "move-to-postgres": ("replicas:move_to_postgres", "Move the data from SQLite to PostgreSQL."),
        "recover": ("replicas:recover", "Take over the runs of dead replicas."),
    },
}
COMMANDS = {name: place for section in SECTIONS.values() for name, (place, _) in section.items()}


class BadInput(click.ClickException):
    exit_code = 2


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        if name not in COMMANDS:
            return None
        command: click.Command = pkgutil.resolve_name(f"sluiceway.cli.{COMMANDS[name]}")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, section in SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(8), summary) for name, (_, summary) in section.items()])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            " ".join(args).encode()
        except UnicodeEncodeError:
            raise BadInput("An argument is not UTF-8 text.") from None
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except SluicewayError as error:
            raise BadInput(str(error)) from error


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option("--config", metavar="FILE", help="The config file. It may also follow the command.")
@click.version_option(package_name="sluiceway")
def main(config: str | None) -> None:
    """A governance and observability gateway for multi-agent systems."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal that cannot show Chinese still gets its report. A file is UTF-8 in any locale.
        sys.stdout.reconfigure(encoding=None if sys.stdout.isatty() else "utf-8", errors="replace")
    logging.basicConfig(format="%(levelname)s: %(message)s")
