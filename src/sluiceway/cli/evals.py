"""The `eval` commands."""

import click

from sluiceway.cli.eval_routes import routes


@click.group("eval", commands=[routes])
def evaluate() -> None:
    """Label runs, score their routes, and prove a change."""
