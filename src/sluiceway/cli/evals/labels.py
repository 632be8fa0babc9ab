"""`eval label`, `eval import` and `eval propose`, which store labels, and `eval unlabel`."""

import re
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

import click

from sluiceway.cli.evals import options as shared
from sluiceway.cli.evals.opening import with_gateway
from sluiceway.cli.evals.printing import GateFailed, excerpt, progress_bar, say, summary
from sluiceway.cli.opening import with_store
from sluiceway.cli.options import config_option, json_option, limit_option
from sluiceway.cli.output import print_json, printable
from sluiceway.evals.labels.doubts import Candidate, doubtful_runs
from sluiceway.evals.labels.files import read_labels
from sluiceway.evals.route import path, speller
from sluiceway.evals.scoring.wording import count, counted, for_cost, label_notes, percent
from sluiceway.evals.selection import Selection
from sluiceway.gateway.app.config import load_config
from sluiceway.policy.yaml_files import suggestion
from sluiceway.store.errors import Refusal
from sluiceway.store.records.labels import BY_MODEL

if TYPE_CHECKING:
    from sluiceway.evals.labels.proposing import Proposals
    from sluiceway.gateway.app.gateway import Gateway

TEXT_SHOWN = 2000
EARLIER_SHOWN = 500
KEYS = "Type the right route (names or numbers, as in 2 > 1), or y: it was right, -: none, s: skip, q: quit."
UNCAPTURED = "Unlabelled runs whose input was not captured"


@click.command()
@shared.selecting("tenant", "graph", "version", "since", "until")
@limit_option(50)
@config_option
def label(selection: Selection, limit: int, config: Path) -> None:
    """Label runs in the terminal, the doubtful ones first. Each answer is saved at once."""
    from sluiceway.evals.labels.proposing import members

    graphs = load_config(config, calls_out=False).graphs
    queue = with_store(config, lambda store: doubtful_runs(store, selection, limit))
    say(f"{count(queue.waiting, 'run')} to label." + (f"\n{KEYS}" if queue.runs else ""))
    for note in counted((queue.uncaptured, UNCAPTURED, "")):
        say(note)
    saved = 0
    try:
        for number, run in enumerate(queue.runs, 1):
            offered = members(graphs.get(run.graph or ""), queue.names.get((run.tenant, run.graph), []))
            names = list(dict.fromkeys(name for _, name, _ in offered))
            _show(run, f"{number} of {len(queue.runs)}", names)
            saved += _ask_and_save(config, run, names)
    except click.Abort:
        say()
    say(f"Saved {count(saved, 'label')}.", "bold")


def _show(run: Candidate, place: str, names: list[str]) -> None:
    unsure = [] if run.confidence is None else [f"the router's confidence was {percent(run.confidence)}"]
    say(f"\n{place}   {run.tenant}   {run.graph or ''}   {run.run_id}", "bold")
    for turn in run.earlier:
        say(f"{'user':>8}  {excerpt(turn.input, EARLIER_SHOWN)}", "dim")
        say(f"{'reply':>8}  {excerpt(turn.output, EARLIER_SHOWN)}", "dim")
    for title, text in {
        "input": run.input[:TEXT_SHOWN],
        "output": (run.output or "")[:TEXT_SHOWN],
        "route": path(run.route),
        "doubt": "; ".join(run.signs + unsure),
        "model": "" if run.proposed is None else f"{path(run.proposed)}   (m accepts it)",
        "members": "   ".join(f"{number} {name}" for number, name in enumerate(names, 1)),
    }.items():
        if text:
            say(f"{title:>8}  " + text.replace("\n", "\n" + " " * 10))


def _ask_and_save(config: Path, run: Candidate, names: list[str]) -> bool:
    from sluiceway.evals.labels.stored import add_label

    while (route := _ask(run, names)) is not None:
        try:
            with_gateway(
                config,
                lambda gateway: add_label(
                    gateway.store, run.tenant, run.run_id, route, "terminal", authority=gateway.authority
                ),
                calls_out=False,
                graphs=False,
            )
        except Refusal as refusal:
            say(refusal.message)
        else:
            return True
    return False


def _ask(run: Candidate, names: list[str]) -> list[str] | None:
    """The route that the person gives, or None to skip."""
    keys = {"y": run.route, "-": [], "s": None} | ({} if run.proposed is None else {"m": run.proposed})
    numbered, spell = {str(number): name for number, name in enumerate(names, 1)}, speller(names)
    while True:
        answer: str = click.prompt("Expected").strip()
        if answer.lower() == "q":
            raise click.Abort
        if answer.lower() in keys:
            return keys[answer.lower()]
        route = [numbered.get(each) or spell(each) for each in re.split(r"\s*[>,，]\s*", answer)]
        unknown = next((name for name in route if name not in names), None)
        if unknown is None:
            return route
        if click.confirm(
            printable(f"`{unknown}` is not a known member. {suggestion(unknown, names)} Keep it?")
        ):
            return route


@click.command()
@click.argument("run")
@click.option("--tenant", required=True, metavar="NAME", help="Whose run it is.")
@click.option("--model-label", is_flag=True, help="Remove the label that a model proposed, not a person's.")
@config_option
def unlabel(run: str, tenant: str, model_label: bool, config: Path) -> None:
    """Remove the stored label of RUN, which then counts as unlabelled."""
    from sluiceway.evals.labels.removing import remove_label

    with_store(
        config, lambda store: remove_label(store, tenant, run, BY_MODEL if model_label else "terminal")
    )
    say(f"Removed the label of {run}.")


@click.command("import")
@click.argument("file", type=click.Path(path_type=Path))
@shared.selecting("tenant", "graph")
@json_option
@config_option
def import_(file: Path, selection: Selection, as_json: bool, config: Path) -> None:
    """Store the labels of FILE on the runs that they match.

    The other commands, the console and `router fit --recordings` then use them with no file.
    """
    from sluiceway.evals.labels.stored import import_labels

    labels = read_labels(file)
    stored, use = with_gateway(
        config,
        lambda gateway: import_labels(gateway.store, labels, selection, authority=gateway.authority),
        calls_out=False,
        graphs=False,
    )
    if as_json:
        print_json({"stored": stored, "labels": use})
    else:
        summary(f"Labelled {count(stored, 'run')} from {count(use.total, 'row')}.", label_notes(use))
    if not stored:
        raise GateFailed("Nothing was stored: no label matches a run.")


@click.command()
@click.option("--model", required=True, metavar="NAME", help="The model to ask, as the config names it.")
@shared.selecting("tenant", "graph", "version", "since", "until")
@limit_option(200)
@shared.concurrency_option
@shared.max_cost_option
@json_option
@config_option
def propose(
    model: str,
    selection: Selection,
    limit: int,
    concurrency: int,
    max_cost: Decimal | None,
    as_json: bool,
    config: Path,
) -> None:
    """Have a model label unlabelled runs from their masked inputs. Its labels are kept apart."""
    from sluiceway.evals.labels.proposing import propose_labels

    settings = load_config(config)
    if settings.model(model) is None:
        raise click.BadParameter(f"`{model}` is not in `models`. {suggestion(model, settings.models)}")

    async def work(gateway: "Gateway") -> "Proposals":
        queue = await doubtful_runs(gateway.store, selection, limit, proposed_too=False)
        with progress_bar("Labelling") as progress:
            return await propose_labels(
                gateway.store,
                gateway.authority,
                gateway.model_calls,
                queue,
                settings.graphs,
                model=model,
                concurrency=concurrency,
                max_cost=max_cost,
                progress=progress,
            )

    result = with_gateway(config, work, calls_out=True, graphs=False)
    if as_json:
        print_json(result)
    else:
        notes = counted(
            (result.disagree, "Labels that differ from the route taken", ". `eval label` offers them first"),
            (result.unusable, "Calls that failed or gave no usable route", ""),
            (result.left, "Runs still without a label", ""),
            (result.uncaptured, UNCAPTURED, ""),
        )
        summary(f"Model-labelled {count(result.labelled, 'run')}{for_cost(result.cost_usd)}.", notes)
    if result.stopped:
        raise GateFailed(printable(f"Stopped early. {result.stopped}"))
    if result.unusable and not result.labelled:
        raise GateFailed(printable(f"No call gave a label. The last: {result.last_failure}"))
