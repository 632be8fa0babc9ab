"""`eval compare`: two batches or versions, side by side."""

from pathlib import Path

import click

from sluiceway.cli.evals import options as shared
from sluiceway.cli.evals.opening import pii_rules
from sluiceway.cli.evals.printing import GateFailed, excerpt, say, section, summary
from sluiceway.cli.evals.report import failed_in_batch, how_to_resume
from sluiceway.cli.opening import with_store
from sluiceway.cli.options import config_option, json_option
from sluiceway.cli.output import print_json, printable
from sluiceway.evals.changes import comparison
from sluiceway.evals.route import FAILED, Route, path
from sluiceway.evals.scoring.outcomes import Rules
from sluiceway.evals.scoring.wording import (
    FITTED_ON,
    count,
    counted,
    duration,
    interval,
    label_notes,
    money,
    percent,
)
from sluiceway.evals.selection import Selection


@click.command()
@click.argument("before")
@click.argument("after")
@shared.labels_option
@shared.model_labels_option
@click.option(
    "--fail-if-worse",
    is_flag=True,
    help="Exit 1 if accuracy falls significantly, by over 10 points, or at all on a set too small to test.",
)
@shared.selecting("tenant", "graph", "since", "until")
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
    """Set two batches or versions side by side.

    BEFORE and AFTER each name a batch of `eval run`, or a graph's version. Only inputs that both ran count.
    """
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
    if not result.scored and result.no_baseline:
        cause = result.before.commonest_failure
        raise GateFailed(printable(f"Nothing was scored: every run of {before} failed (most often {cause})."))
    if not result.scored:
        raise GateFailed(
            "Nothing was scored: no input that both ran has a label. Give their label file with --labels."
            if result.unlabelled
            else "Nothing was scored: no input has run on both. Send one file through each with `eval run`."
        )
    if fail_if_worse and result.after.kind == "batch" and result.after.failures:
        raise GateFailed(failed_in_batch(result.after.failures, result.after.commonest_failure, after))
    if fail_if_worse and result.no_baseline_wrong and result.verdict != "worse":
        again = f" {how_to_resume(before)}" * (result.before.kind == "batch")
        raise GateFailed(
            printable(
                f"{after} is wrong on {count(result.no_baseline_wrong, 'input')} on which {before} failed"
                f" (most often {result.before.commonest_failure}), so it may be worse there.{again}"
            )
        )
    if fail_if_worse and result.verdict == "worse":
        raise GateFailed(
            f"It broke {count(result.broken, 'route')} and fixed {result.fixed:,} (p = {result.p_value:.2g})."
        )
    fall = -round(result.change or 0, 9)
    if fail_if_worse and fall > comparison.LARGE_FALL:
        raise GateFailed(
            f"Accuracy fell by {fall * 100:.1f} points. The test cannot rule out chance, but no fall of over"
            f" {comparison.LARGE_FALL * 100:.0f} passes. `eval run --repeat` shows which inputs are unstable."
        )
    if fail_if_worse and result.clusters < comparison.FEWEST_CLUSTERS and fall > 0:
        raise GateFailed(
            f"Accuracy fell, and the set is too small to tell whether by chance. The test needs at least"
            f" {comparison.FEWEST_CLUSTERS} conversations or lone inputs, and has {result.clusters}."
        )


def _print_comparison(result: comparison.Comparison) -> None:
    before, after = result.before, result.after
    sides = f"{before.kind} {before.name} with {after.kind} {after.name}"
    notes = label_notes(result.labels) + counted(
        *((side.unpaired, f"Inputs that only {side.name} has run", "") for side in (before, after)),
        *(
            (
                side.router_only,
                f"Runs of {side.name} that left out the members' cost and time",
                " (--router-only)",
            )
            for side in (before, after)
        ),
        *(
            (
                side.failures,
                f"Runs of {side.name} in which something failed",
                f" (most often {side.commonest_failure})",
            )
            for side in (before, after)
        ),
        *((side.fitted_on, f"Runs of {side.name} {FITTED_ON}", "") for side in (before, after)),
        (result.no_baseline, f"Pairs left out because {before.name} failed on them", ""),
        (result.unknown, "Runs left out because their route is unknown", ""),
        (result.disputed, "Pairs left out because their two runs have different labels", ""),
        (result.unlabelled, "Pairs with no label", f", of which {result.unlabelled_changed:,} changed route"),
    )
    within = f", in {count(result.clusters, 'conversation')}" * (result.clusters < result.scored)
    summary(f"Compared {sides} on {count(result.scored, 'input')}{within}.", notes)
    if result.change is None or result.change_interval is None:
        return
    section(
        "Side by side",
        [
            {
                "": side.name,
                "runs": side.spend.runs,
                "accuracy": percent(side.exact.value),
                "95% interval": interval(side.exact),
                "first hop": percent(side.first_hop.value),
                "cost": money(side.spend.cost_usd),
                "cost per run": money(side.spend.cost_usd and side.spend.cost_usd / side.spend.runs),
                "time per run": duration(side.spend.seconds / side.spend.runs),
            }
            for side in (before, after)
        ],
    )
    low, high = result.change_interval
    say(
        f"\n{result.verdict.capitalize()}: {result.change * 100:+.1f} points"
        f" (95% interval {low * 100:+.1f} to {high * 100:+.1f})."
        f" {result.fixed:,} fixed, {result.broken:,} broken; p = {result.p_value:.2g}.",
        "bold",
    )
    if result.verdict == "no clear difference" and result.broken > result.fixed:
        say(
            f"That does not show that it is as good: a verdict needs at least {comparison.FEWEST_CLUSTERS}"
            " broken conversations or lone inputs. Label more, or gate with `eval run --min-accuracy`."
        )
    for change in "broken", "fixed":
        section(
            change.capitalize(),
            [
                {
                    "expected": path(each.expected),
                    "before": _took(each.before, each.before_right),
                    "after": _took((FAILED,) if each.after_failed else each.after, each.after_right),
                    "input": excerpt(each.input),
                    "run": each.after_run,
                }
                for each in result.flips
                if each.change == change
            ],
        )


def _took(route: Route, right: float) -> str:
    return path(route) + f" ({right:.0%} right)" * (0 < right < 1)
