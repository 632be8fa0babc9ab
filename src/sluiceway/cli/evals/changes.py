"""`eval compare` and `eval replay`: what a change does to routes."""

from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from sluiceway.cli.evals import options as shared
from sluiceway.cli.evals.opening import one_of, pii_rules, progress_bar, with_gateway
from sluiceway.cli.evals.routes import GateFailed
from sluiceway.cli.evals.tables import excerpt, say, section
from sluiceway.cli.opening import with_store
from sluiceway.cli.options import config_option, json_option
from sluiceway.cli.output import print_json
from sluiceway.evals.changes import comparison
from sluiceway.evals.route import path
from sluiceway.evals.scoring.outcomes import Rules
from sluiceway.evals.scoring.wording import count, counted, duration, interval, label_notes, money, percent
from sluiceway.evals.selection import Selection

if TYPE_CHECKING:
    from sluiceway.evals.changes.replaying import ReplayReport
    from sluiceway.gateway.gateway import Gateway

RUNS_SHOWN = 20


@click.command()
@click.argument("before")
@click.argument("after")
@shared.labels_option
@shared.model_labels_option
@click.option("--fail-if-worse", is_flag=True, help="Exit 1 if AFTER is significantly less accurate.")
@shared.selection_options
@shared.rules_options
@json_option
@config_option
def compare(
    before: str,
    after: str,
    labels_file: Path | None,
    model_labels: bool,
    fail_if_worse: bool,
    selection: Selection,
    rules: Rules,
    as_json: bool,
    config: Path,
) -> None:
    """Set two batches or versions side by side, on the inputs that both have run."""
    labels = shared.chosen_labels(labels_file, model_labels)
    pii = pii_rules(config) if labels_file else None
    result = with_store(
        config,
        lambda store: comparison.compare(store, before, after, labels, selection, rules=rules, pii=pii),
    )
    if as_json:
        print_json(result)
    else:
        _print_comparison(result)
    if not result.scored:
        raise GateFailed("Nothing was scored: no labelled input has run on both. Send one file through each.")
    if fail_if_worse and result.verdict == "worse":
        raise GateFailed(
            f"It broke {count(result.broken, 'route')} and fixed {result.fixed:,} (p = {result.p_value:.2g})."
        )


def _print_comparison(result: comparison.Comparison) -> None:
    before, after = result.before, result.after
    sides = f"{before.kind} {before.name} with {after.kind} {after.name}"
    say(
        f"Compared {sides} on {count(result.scored, 'input')}.",
        "bold",
    )
    for note in label_notes(result.labels) + counted(
        *((side.unpaired, f"Inputs that only {side.name} has run", "") for side in (before, after)),
        (result.unlabelled, "Pairs with no label", f", of which {result.unlabelled_changed:,} changed route"),
    ):
        say(note)
    if result.change is None or result.change_interval is None:
        return
    section(
        "Side by side",
        [
            {
                "": side.name,
                "accuracy": percent(side.exact.value),
                "95% interval": interval(side.exact),
                "first hop": percent(side.first_hop.value),
                "cost": money(side.spend.cost_usd),
                "time per run": duration(side.spend.seconds / result.scored),
            }
            for side in (before, after)
        ],
    )
    low, high = result.change_interval
    say(
        f"\n{result.verdict.capitalize()}: {result.change * 100:+.1f} points"
        f" (95% interval {low * 100:+.1f} to {high * 100:+.1f})."
        f" {result.fixed:,} fixed, {result.broken:,} broken; p = {result.p_value:.2g}"
        " by McNemar's exact test.",
        "bold",
    )
    for change, total in ("broken", result.broken), ("fixed", result.fixed):
        section(
            _some(change.capitalize(), total),
            [
                {
                    "expected": path(each.expected),
                    "before": path(each.before),
                    "after": path(each.after),
                    "input": excerpt(each.input),
                    "run": each.after_run,
                }
                for each in result.flips
                if each.change == change
            ][:RUNS_SHOWN],
        )


@click.command()
@click.option(
    "--against", metavar="VERSION", help="The version to replay on.  [default: the one with most weight]"
)
@click.option("--fail-on-change", is_flag=True, help="Exit 1 unless every run keeps its route to the end.")
@shared.selection_options
@shared.limit_option(1000)
@json_option
@config_option
def replay(
    against: str | None, fail_on_change: bool, selection: Selection, limit: int, as_json: bool, config: Path
) -> None:
    """Run the latest recorded runs on today's graph code, with no upstream call and no side effect."""
    from sluiceway.evals.changes.replaying import replay_runs

    async def work(gateway: "Gateway") -> "ReplayReport":
        runtime, chosen = gateway.runtime, selection
        if against or selection.graph:
            chosen = msgspec.structs.replace(
                selection, graph=one_of("graph", selection.graph, runtime.names())
            )
        if against:
            one_of("version", against, runtime.versions(chosen.graph or ""))
        with progress_bar("Replaying") as progress:
            return await replay_runs(
                gateway.store, runtime, chosen, against=against, limit=limit, progress=progress
            )

    report = with_gateway(config, work, calls_out=False)
    if as_json:
        print_json(report)
    else:
        _print_replay(report)
    if not report.replayed:
        raise GateFailed("Nothing was replayed: no selected run is a graph's that still has its journal.")
    if fail_on_change and report.runs:
        raise GateFailed(
            f"{len(report.runs):,} of {count(report.replayed, 'run')} did not replay the same way."
        )


def _print_replay(report: "ReplayReport") -> None:
    found = report.findings
    say(
        f"Replayed {count(report.replayed, 'run')}: {found['same']:,} kept their route,"
        f" {found['departed']:,} departed.",
        "bold",
    )
    for note in counted(
        (found["failed"], "Failed before any hop differed", ""),
        (found["incomplete"], "Needed a call that was not recorded, before any hop differed", ""),
        (report.changed_output, "Same route, another output", ""),
        (
            report.stale,
            "Runs whose requests have changed",
            f" (at {', '.join(each.strip() for each in list(report.stale_places)[:5])})."
            " A model might now answer otherwise: check with `eval run`",
        ),
        (report.unavailable, "Runs whose journal, tenant or graph is gone", ""),
        (report.beyond_limit, "Older runs past --limit", ""),
    ):
        say(note)
    section(
        _some("Runs that differ", len(report.runs)),
        [
            {
                "run": each.run_id,
                "first difference": f"hop {each.hop}" if each.hop else f"{each.finding}: {each.reason}",
                "recorded": path(each.recorded_route),
                "now": path(each.route),
                "input": excerpt(each.input),
            }
            for each in report.runs[:RUNS_SHOWN]
        ],
    )


def _some(title: str, total: int) -> str:
    return title if total <= RUNS_SHOWN else f"{title} ({RUNS_SHOWN} of {total:,}; --json has all)"
