"""The `eval` commands."""

import click

from sluiceway.cli.eval_changes import compare, replay
from sluiceway.cli.eval_labels import import_, label, propose
from sluiceway.cli.eval_routes import routes
from sluiceway.cli.eval_run import run


@click.group("eval", commands=[routes, run, compare, replay, label, import_, propose])
def evaluate() -> None:
    """Label runs, score their routes, and prove a change."""
