"""`eval routes`: scoring what was recorded."""

from pathlib import Path

import click

from sluiceway.cli.evals import options as shared
from sluiceway.cli.evals.opening import pii_rules
from sluiceway.cli.evals.tables import print_report
from sluiceway.cli.opening import with_store
from sluiceway.cli.options import config_option, json_option
from sluiceway.cli.output import print_json
from sluiceway.evals.scoring.outcomes import Rules
from sluiceway.evals.scoring.report import RouteReport
from sluiceway.evals.scoring.routes import score_routes
from sluiceway.evals.selection import GROUPINGS, Selection
from sluiceway.store.errors import SluicewayError


class GateFailed(click.ClickException):
    exit_code = 1


def groupings(text: str) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(name.strip().lower() for name in text.split(",")))
    if unknown := [name for name in names if name not in GROUPINGS]:
        raise ValueError(f"Cannot group by {unknown[0]!r}. Choose from {', '.join(GROUPINGS)}.")
    return names


@click.command()
@shared.labels_option
@shared.model_labels_option
@shared.min_accuracy_option
@shared.selection_options
@click.option("--by", type=groupings, metavar="A,B", help=f"Group by any of {', '.join(GROUPINGS)}.")
@shared.rules_options
@click.option(
    "--level", type=click.IntRange(1), default=1, metavar="N", help="The hop that the matrix shows."
)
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
    level: int,
    html: Path | None,
    as_json: bool,
    config: Path,
) -> None:
    """Score recorded routes against labels. With none, show loops, hand-backs, retries and resent history."""
    labels = shared.chosen_labels(labels_file, model_labels)
    pii = pii_rules(config) if labels_file else None
    report = with_store(
        config,
        lambda store: score_routes(
            store, labels, selection, rules=rules, by=by or (), matrix_level=level, pii=pii
        ),
    )
    if as_json:
        print_json(report)
    else:
        print_report(report)
    write_page(html, report, min_accuracy)
    if labels != "people" or min_accuracy is not None:
        gate(report, min_accuracy)


def write_page(html: Path | None, report: RouteReport, min_accuracy: float | None) -> None:
    if html:
        from sluiceway.evals.scoring.page import report_page

        try:
            html.write_text(report_page(report, min_accuracy), encoding="utf-8")
        except OSError as error:
            raise SluicewayError(f"Cannot write {html}: {error.strerror}.") from error


def gate(report: RouteReport, min_accuracy: float | None) -> None:
    if not report.scored:
        raise GateFailed("Nothing was scored: no label matches a finished run.")
    if min_accuracy is not None and not report.passes(min_accuracy):
        right = f"{report.exact.right:,} of {report.scored:,}"
        raise GateFailed(
            f"Accuracy is {report.accuracy:.2%} ({right}), below the minimum of {min_accuracy:.2%}."
        )
