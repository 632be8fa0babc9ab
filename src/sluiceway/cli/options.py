"""Options that several commands share."""

import os
from pathlib import Path

import click

DEFAULT_CONFIG = Path("sluiceway.yaml")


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

ROW_COUNT = click.IntRange(1, 10**9)


def hand_over_to_subcommand() -> bool:
    """For a group that is a command too. Its options also count when they stand before the subcommand."""
    context = click.get_current_context()
    if context.invoked_subcommand:
        context.default_map = {context.invoked_subcommand: {k: v for k, v in context.params.items() if v}}
    return bool(context.invoked_subcommand)
