"""`eval routes`: scoring what was recorded."""

from pathlib import Path

import click

from sluiceway.cli.evals import options as shared
from sluiceway.cli.evals.opening import pii_rules
from sluiceway.cli.evals.report import gate, print_report, write_page
from sluiceway.cli.opening import with_store
from sluiceway.cli.options import config_option, json_option
from sluiceway.cli.output import print_json
from sluiceway.evals.scoring.outcomes import Rules
from sluiceway.evals.scoring.routes import score_routes
from sluiceway.evals.selection import GROUPINGS, Selection


def groupings(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if unknown := [name for name in names if name not in GROUPINGS]:
        raise ValueError(f"Cannot group by {unknown[0]!r}. Choose from {', '.join(GROUPINGS)}.")
    return names


@click.command()
@shared.labels_option
@shared.model_labels_option
@shared.min_accuracy_option
@shared.selecting("tenant", "graph", "version", "batch", "since", "until")
@click.option("--by", type=groupings, metavar="NAMES", help=f"Group by any of {', '.join(GROUPINGS)}.")
@shared.rules_options
@shared.html_option
@json_option
@config_option
def routes(
    labels_file: Path | None,
    model_labels: bool,
    min_accuracy: float | None,
    selection: Selection,
    by: tuple[str, ...] | None,
    rules: Rules,
    html: Path | None,
    as_json: bool,
    config: Path,
) -> None:
    """Score recorded routes against labels. With none, show loops, hand-backs, retries and resent history."""
    labels = shared.chosen_labels(labels_file, model_labels)
    pii = pii_rules(config) if labels_file else None
    report = with_store(
        config,
        lambda store: score_routes(store, labels, selection, rules=rules, by=by or (), pii=pii),
    )
    if as_json:
        print_json(report)
    else:
        print_report(report)
    write_page(html, report, min_accuracy)
    if labels != "people" or min_accuracy is not None:
        gate(report, min_accuracy)
