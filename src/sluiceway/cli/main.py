"""The command's entry point. Each subcommand's module is imported only when it is used."""

import io
import logging
import pkgutil
import sys
from typing import Any

import click

from sluiceway.store.errors import SluicewayError

COMMANDS = {
    "demo": "demo:demo",
    "init": "setup:init",
    "key": "setup:key",
    "serve": "serve:serve",
    "sidecar": "sidecar:sidecar",
    "costs": "reports:costs",
    "runs": "reports:runs",
    "sql": "reports:sql",
    "policy": "policy:policy",
    "redact": "redact:redact",
    "graph": "graph:graph",
    "eval": "evals:evaluate",
    "router": "router:router",
    "audit": "compliance:audit",
    "erase": "compliance:erase",
    "secret": "compliance:secret",
    "export": "replicas:export",
    "move": "replicas:move",
    "resume": "replicas:resume",
}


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
@click.option("--config", hidden=True)
@click.version_option(package_name="sluiceway")
def main(config: str | None) -> None:
    """A governance and observability gateway for multi-agent systems."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal that cannot show Chinese still gets its report
        sys.stdout.reconfigure(errors="replace")
    logging.basicConfig(format="%(levelname)s: %(message)s")
