"""`eval replay`: recorded runs on today's code."""

from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from sluiceway.cli.evals import options as shared
from sluiceway.cli.evals.opening import one_of, with_gateway
from sluiceway.cli.evals.printing import GateFailed, excerpt, progress_bar, section, summary
from sluiceway.cli.options import config_option, json_option, limit_option
from sluiceway.cli.output import print_json
from sluiceway.evals.route import path
from sluiceway.evals.scoring.wording import count, counted
from sluiceway.evals.selection import Selection

if TYPE_CHECKING:
    from sluiceway.evals.changes.replaying import ReplayReport
    from sluiceway.gateway.app.gateway import Gateway


@click.command()
@click.option(
    "--against", metavar="VERSION", help="The version to replay on.  [default: the one with most weight]"
)
@click.option("--fail-on-change", is_flag=True, help="Exit 1 unless every run keeps its route to the end.")
@shared.selecting("tenant", "graph", "version", "batch", "run", "since", "until")
@limit_option(1000)
@json_option
@config_option
def replay(
    against: str | None, fail_on_change: bool, selection: Selection, limit: int, as_json: bool, config: Path
) -> None:
    """Run the latest recorded runs on today's graph code.

    Calls to models, agents and tools are answered from each run's journal, so nothing is sent or paid.
    """
    from sluiceway.evals.changes.replaying import replay_runs

    async def work(gateway: "Gateway") -> "ReplayReport":
        runtime, chosen = gateway.runtime, selection
        if against or selection.graph:
            chosen = msgspec.structs.replace(
                selection, graph=one_of("graph", selection.graph, runtime.names())
            )
        if against:
            await runtime.edits.catch_up()
            one_of("version", against, runtime.edits.labels(chosen.graph or ""))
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
    notes = counted(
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
    )
    outcome = f"{found['same']:,} kept their route, {found['departed']:,} departed"
    summary(f"Replayed {count(report.replayed, 'run')}: {outcome}.", notes)
    section(
        "Runs that differ",
        [
            {
                "run": each.run_id,
                "first difference": f"hop {each.hop}" if each.hop else f"{each.finding}: {each.reason}",
                "recorded": path(each.recorded_route),
                "now": path(each.route),
                "input": excerpt(each.input),
            }
            for each in report.runs
        ],
    )
