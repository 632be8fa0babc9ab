"""`eval run`: playing a labelled set to a graph or an application, and scoring it."""

import contextlib
import re
import secrets
from collections.abc import AsyncIterator
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from sluiceway.cli.evals import options as shared
from sluiceway.cli.evals.opening import one_of, pii_rules, with_gateway
from sluiceway.cli.evals.printing import GateFailed, progress_bar, say, summary
from sluiceway.cli.evals.report import gate, print_report, write_page
from sluiceway.cli.opening import with_store
from sluiceway.cli.options import config_option, json_option
from sluiceway.cli.output import print_json, printable
from sluiceway.evals.labels.files import LabelRow, conversations, read_labels, with_answers
from sluiceway.evals.scoring.outcomes import Rules
from sluiceway.evals.scoring.report import RouteReport
from sluiceway.evals.scoring.routes import score_routes
from sluiceway.evals.scoring.wording import count, counted, for_cost
from sluiceway.store.errors import SluicewayError
from sluiceway.store.records.base import now

if TYPE_CHECKING:
    from sluiceway.evals.changes.batch import Batch, Line, Plan
    from sluiceway.evals.changes.subjects import Subject
    from sluiceway.gateway.app.gateway import Gateway


def batch_name(text: str) -> str:
    if not (text.isprintable() and re.fullmatch(r"[A-Za-z0-9_\x80-\U0010ffff-]{1,40}", text)):
        raise ValueError("Use at most 40 letters of any language, digits, `_` and `-`. It goes into run ids.")
    return text


@click.command()
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--graph", metavar="NAME", help="The graph to run, if there are several.")
@click.option("--version", metavar="NAME", help="Its version.  [default: the one with most traffic]")
@click.option(
    "--command",
    metavar="CMD",
    help="In place of a graph: a shell command, which reads one input and answers it.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(0, 86_400, min_open=True),
    default=300,
    show_default=True,
    metavar="SECONDS",
    help="How long the command may take for one input.",
)
@click.option(
    "--repeat",
    type=click.IntRange(1, 100),
    default=1,
    metavar="N",
    help="Run everything N times, and show the unstable inputs.",
)
@click.option("--tenant", metavar="NAME", help="Whose policy and budget apply, if there are several.")
@click.option(
    "--router-only", is_flag=True, help="Stop each run once a member is chosen, and call no member."
)
@click.option(
    "--batch", "name", type=batch_name, metavar="NAME", help="A name for these runs.  [default: the time]"
)
@click.option("--resume", is_flag=True, help="Run only what that batch has left, or failed.")
@click.option("--json-inputs", is_flag=True, help="Read each input as JSON, for a graph that takes data.")
@shared.concurrency_option
@shared.max_cost_option
@shared.min_accuracy_option
@shared.rules_options
@shared.html_option
@json_option
@config_option
def run(
    file: Path,
    graph: str | None,
    version: str | None,
    command: str | None,
    timeout: float,
    repeat: int,
    tenant: str | None,
    router_only: bool,
    name: str | None,
    resume: bool,
    json_inputs: bool,
    concurrency: int,
    max_cost: Decimal | None,
    min_accuracy: float | None,
    rules: Rules,
    html: Path | None,
    as_json: bool,
    config: Path,
) -> None:
    """Send the inputs of FILE through a graph or a command, and score their routes.

    FILE is JSON Lines or CSV with `input` and `expected`. Rows with the same `thread` are played as one
    conversation. The runs are real: members and tools are called.
    """
    from sluiceway.evals.changes.batch import Plan, run_batch

    if resume and not name:
        raise click.UsageError("--resume needs --batch NAME.")
    if command is not None and (graph or version or router_only or not command.strip()):
        raise click.UsageError("--command needs a command, and takes no --graph, --version or --router-only.")
    inputs, rows = _read(file, json_inputs)
    named = sorted({row.tenant for row in rows if row.tenant} | ({tenant} if tenant else set()))
    if len(named) > 1:
        raise SluicewayError(f"A batch runs as one tenant, but these are named: {', '.join(named)}.")

    async def send(gateway: "Gateway") -> tuple["Plan", tuple["Batch", dict[str, list[int]]]]:
        chosen = None if command else one_of("graph", graph, gateway.runtime.names())
        label, why = _version(gateway, chosen, version) if chosen else (None, "")
        plan = Plan(
            name=name or f"{now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}",
            tenant=one_of("tenant", next(iter(named), None), gateway.authority.policies.tenants()),
            graph=chosen,
            version=label,
            router_only=router_only,
            repeat=repeat,
            concurrency=concurrency,
            max_cost=max_cost,
            resume=resume,
        )
        what = f"{chosen} at version {label}{why}" if chosen else "a command"
        click.echo(printable(f"Batch {plan.name}: {what}, as {plan.tenant}."), err=True)
        async with _subject(gateway, plan, command or "", timeout) as subject:
            with progress_bar("Running") as progress:
                return plan, await run_batch(
                    gateway.store, gateway.authority, subject, plan, inputs, progress
                )

    plan, (batch, answered) = with_gateway(config, send, calls_out=True)
    rows = with_answers(rows, answered)
    pii = pii_rules(config)
    report = with_store(config, lambda store: score_routes(store, rows, plan.selection, rules=rules, pii=pii))
    if as_json:
        print_json({"batch": batch} | msgspec.structs.asdict(report))
    else:
        _print_batch(batch, sum(len(lines) - 1 for lines in answered.values()))
        # The lines above have counted these, and say that a run which paused is no fault.
        failed = max(report.failed - batch.failed - batch.paused, 0)
        print_report(msgspec.structs.replace(report, failed=failed))
        if router_only and not rules.depth and _may_be_cut_short(rows, report):
            say("\nLabels have several steps, but --router-only stops at the first member. Add --depth 1.")
    write_page(html, report, min_accuracy)
    if batch.stopped:
        again = f"Carry on with --batch {batch.name} --resume."
        raise GateFailed(
            printable(f"Stopped with {count(batch.left, 'input')} left. {batch.stopped} {again}")
        )
    if batch.ran and batch.failed == batch.inputs:
        raise GateFailed(printable(f"Every run failed. The last: {batch.last_failure}"))
    if report.scored and report.failures.runs == report.scored:
        raise GateFailed(
            printable(f"Something failed in every run (most often {report.failures.commonest}).")
        )
    if command and batch.ran and not batch.calls:
        raise GateFailed(
            "The command made no call through the gateway, so its routes are unknown."
            " It must take its URL and key from the environment, as OPENAI_BASE_URL and OPENAI_API_KEY."
        )
    gate(report, min_accuracy)


def _version(gateway: "Gateway", graph: str, given: str | None) -> tuple[str, str]:
    """The version to run, and why it was chosen."""
    edits = gateway.runtime.edits
    if given or len(edits.labels(graph)) == 1:
        return one_of("version", given, edits.labels(graph)), ""
    shares = edits.shares(graph)
    live = [label for label, share in shares.items() if share == max(shares.values())]
    if len(live) > 1:
        raise SluicewayError(
            f"Choose a version with --version. These are live, with equal traffic: {', '.join(live)}."
        )
    return live[0], f" (live, with {shares[live[0]]:.0%} of the traffic)"


@contextlib.asynccontextmanager
async def _subject(
    gateway: "Gateway", plan: "Plan", command: str, timeout: float
) -> AsyncIterator["Subject"]:
    """A command gets a server of its own, on a free loopback port."""
    from sluiceway.evals.changes.subjects import GraphSubject

    if plan.graph and plan.version:
        yield GraphSubject(gateway.runtime, plan.graph, plan.version, plan.router_only)
        return
    from sluiceway.evals.changes.command import CommandSubject
    from sluiceway.gateway.app.routes import serving
    from sluiceway.gateway.http.server import listen

    with listen("127.0.0.1", 0) as listener:
        async with serving(gateway, listener):
            url = str(gateway.local_url)
            subject = CommandSubject(
                gateway.store, gateway.authority, gateway.redactor, url, command, timeout
            )
            gateway.server.refusal_observers.append(subject.refused)
            yield subject


def _read(file: Path, json_inputs: bool) -> tuple[list[list["Line"]], list[LabelRow]]:
    """The conversations to play, and the rows that will match their runs."""
    from sluiceway.evals.changes.batch import Line
    from sluiceway.graph.codec import as_text

    lines, rows = {}, []
    for row in read_labels(file):
        if row.input is None:
            raise SluicewayError(f"{file}:{row.line}: this row has no `input` to send.")
        try:
            value = msgspec.json.decode(row.input) if json_inputs else row.input
        except (msgspec.DecodeError, RecursionError) as error:
            raise SluicewayError(f"{file}:{row.line}: `input` is not JSON ({error}).") from error
        lines[row.line] = Line(value, row.reply, row.line)
        rows.append(msgspec.structs.replace(row, run=None, input=as_text(value)))
    if not rows:
        raise SluicewayError(f"{file} has no rows.")
    return [[lines[row.line] for row in each] for each in conversations(rows)], rows


def _may_be_cut_short(rows: list[LabelRow], report: RouteReport) -> bool:
    return report.exact.right < report.first_hop.right and any(row.expected[1:] for row in rows)


def _print_batch(batch: "Batch", answers: int) -> None:
    failure = (batch.last_failure or "").removesuffix(".")
    notes = counted(
        (batch.earlier, "Done earlier", ""),
        (batch.failed, "Failed", f". --resume tries them again. The last: {failure}"),
        (answers, "Answers to a question, scored with the turn that asked it", ""),
        (batch.paused, "Paused for a person, and cancelled there", ""),
    )
    summary(f"Ran {batch.ran:,} of {count(batch.inputs, 'input')}{for_cost(batch.cost_usd)}.", notes)
    say()
