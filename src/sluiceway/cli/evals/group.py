"""`eval`."""

import click

from sluiceway.cli.evals.compare import compare
from sluiceway.cli.evals.labels import import_, label, propose, unlabel
from sluiceway.cli.evals.replay import replay
from sluiceway.cli.evals.routes import routes
from sluiceway.cli.evals.run import run


@click.group("eval", commands=[routes, run, compare, replay, label, unlabel, import_, propose])
def evaluate() -> None:
    """Label runs, score their routes, and prove a change."""
