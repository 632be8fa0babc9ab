"""A routing report, as tables for a terminal."""

from collections.abc import Mapping, Sequence

from sluiceway.cli.output import console, print_table, printable
from sluiceway.evals.scoring.report import Confusion, RouteReport, Share
from sluiceway.evals.scoring.wording import (
    count,
    duration,
    headline,
    interval,
    matches,
    money,
    notes,
    percent,
)

MATRIX_NAMES = 16
AGENTS_SHOWN = 20
EXAMPLE_CHARACTERS = 100


def say(text: str = "", style: str | None = None) -> None:
    console().print(printable(text), style=style, soft_wrap=True)


def section(title: str, rows: Sequence[Mapping[str, object]]) -> None:
    if rows:
        say()
        print_table(rows, title)


def excerpt(text: str | None) -> str:
    line = " ".join((text or "(not captured)").split())
    return line if len(line) <= EXAMPLE_CHARACTERS else line[: EXAMPLE_CHARACTERS - 1] + "…"


def print_report(report: RouteReport) -> None:
    say(headline(report), "bold")
    for note in notes(report):
        say(note)
    if report.scored:
        _print_scores(report)
    section(
        "By group",
        [
            {**each.key, "runs": each.runs, **_share(each.exact), "first hop": percent(each.first_hop.value)}
            for each in report.groups
        ],
    )
    _print_health(report)


def _print_scores(report: RouteReport) -> None:
    section("Accuracy", [{"match": name, **_share(share)} for name, share in matches(report).items()])
    wrong, spend = report.wrong, report.spend
    say(
        f"\nWrong routes: {wrong.runs:,}. They took {money(wrong.cost_usd)} of {money(spend.cost_usd)},"
        f" and {duration(wrong.seconds)} of {duration(spend.seconds)}."
        if wrong.runs
        else "\nNo route was wrong."
    )
    weakest = sorted(report.agents, key=lambda each: (each.f1, -each.expected))[:AGENTS_SHOWN]
    section(
        _title("Agents, weakest first", len(report.agents)),
        [
            {
                "agent": each.agent,
                "expected": each.expected,
                "chosen": each.chosen,
                "precision": percent(each.precision),
                "recall": percent(each.recall),
                "F1": percent(each.f1),
            }
            for each in weakest
        ],
    )
    _print_matrix(report.confusion)
    if report.confused:
        say("\nMost confused", "bold")
    for pair in report.confused:
        say(f"Expected {pair.expected}, got {pair.chosen}: {count(pair.runs, 'run')}, {money(pair.cost_usd)}")
        for example in pair.examples:
            say(f"    {example.run_id}  {excerpt(example.input)}", "dim")


def _print_matrix(matrix: Confusion) -> None:
    if len(matrix.names) > MATRIX_NAMES:
        say(f"\nThe confusion matrix has {len(matrix.names)} rows. See it with --html or --json.")
        return
    section(
        f"Confusion at level {matrix.level} (a row was expected, a numbered column was chosen)",
        [
            {"expected": f"{number:>2} {name}", **{str(column): runs for column, runs in enumerate(row, 1)}}
            for number, (name, row) in enumerate(zip(matrix.names, matrix.counts, strict=True), 1)
        ],
    )


def _print_health(report: RouteReport) -> None:
    worst = sorted(report.health, key=lambda each: (-each.loops - each.handbacks - each.retries, -each.calls))
    section(
        _title("Signs that need no labels", len(worst)),
        [
            {
                "agent": each.agent,
                "runs": each.runs,
                "loops": each.loops,
                "hand-backs": each.handbacks,
                "calls": each.calls,
                "retries": each.retries,
                "input tokens": each.input_tokens,
                "resent history": percent(each.history_share),
            }
            for each in worst[:AGENTS_SHOWN]
        ],
    )


def _share(share: Share) -> dict[str, object]:
    return {
        "right": share.right,
        "of": share.of,
        "accuracy": percent(share.value),
        "95% interval": interval(share),
    }


def _title(title: str, rows: int) -> str:
    return (
        title if rows <= AGENTS_SHOWN else f"{title} ({AGENTS_SHOWN} of {rows}; --json and --html have all)"
    )
