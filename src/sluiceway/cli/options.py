"""Options that several commands share."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

DEFAULT_CONFIG = Path("sluiceway.yaml")
DEFAULT_PORT = 8400

Command = TypeVar("Command", bound=Callable[..., Any])


def _default_config() -> Path:
    """`--config` may also stand before the subcommand, or in the environment."""
    context: click.Context | None = click.get_current_context()
    while context and not context.params.get("config"):
        context = context.parent
    return Path(context.params["config"] if context else os.environ.get("SLUICEWAY_CONFIG") or DEFAULT_CONFIG)


config_option = click.option(
    "--config",
    type=click.Path(path_type=Path),
    default=_default_config,
    metavar="FILE",
    help="The config file.  [default: ./sluiceway.yaml]",
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
csv_option = click.option("--csv", "as_csv", is_flag=True, help="Print only CSV.")
tenant_option = click.option("--tenant", metavar="NAME", help="Only this tenant.")

ROW_COUNT = click.IntRange(1, 10**9)


def limit_option(default: int) -> Callable[[Command], Command]:
    def check(ctx: click.Context, param: click.Parameter, value: int) -> int:
        return int(ROW_COUNT.convert(value, param, ctx))  # as the option's type, the range would fill --help

    return click.option(
        "--limit", default=default, callback=check, metavar="N", show_default=True, help="At most this many."
    )


def hand_over_to_subcommand() -> bool:
    """For a group that is a command too. Its options also count when they stand before the subcommand."""
    context = click.get_current_context()
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {k: v for k, v in context.params.items() if v}}
    return bool(context.invoked_subcommand)
