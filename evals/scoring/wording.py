"""The words and number formats that the terminal and the HTML page share."""

from decimal import Decimal

from sluiceway.evals.labels.use import LabelUse
from sluiceway.evals.scoring.report import RouteReport, Share
from sluiceway.evals.selection import EVERY_RUN

FAILURES = "Scored runs in which a member, a model or the run itself failed"
FITTED_ON = "whose router was fitted on their input"
LABEL_SOURCES = {
    "file": "labels from a file",
    "people": "stored labels",
    "model": "a model's labels (model-labelled)",
}


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def interval(share: Share) -> str:
    return f"{percent(share.low)} to {percent(share.high)}" if share.of and share.low is not None else "-"


def money(usd: Decimal | None) -> str:
    if usd is None:
        return "-"
    return f"${usd:,.{2 if usd >= 1 or not usd else 2 - usd.adjusted()}f}"  # three digits, however small


def for_cost(usd: Decimal | None) -> str:
    """The end of a sentence. It is left out at zero, which may only mean that no price is known."""
    return f", for {money(usd)}" if usd else ""


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def headline(report: RouteReport) -> str:
    which = "" if report.selection == EVERY_RUN else f" ({report.selection.describe()})"
    against = LABEL_SOURCES[report.labels.source]
    return f"Scored {report.scored:,} of {count(report.runs, 'run')}{which} against {against}."


def matches(report: RouteReport) -> dict[str, Share]:
    found = {
        "whole route, exact": report.exact,
        "first hop": report.first_hop,
        "in order, extras allowed": report.in_order,
        "same members, any order": report.unordered,
    }
    for group in report.turns:
        found[f"whole route, {group.key['turn']}"] = group.exact
    for each in report.levels[1:]:
        found[f"up to level {each.level}"] = each.so_far
        found[f"level {each.level}, where those above are right"] = each.given_previous
    return found


def notes(report: RouteReport) -> list[str]:
    """Everything that was left out of the score, or that a reader should know about what is in it."""
    unused = report.labels.never_chosen
    return label_notes(report.labels) + counted(
        (report.unlabelled, "Runs with no label", ""),
        (report.unfinished, "Labelled runs that are still running, and not scored", ""),
        (report.unknown, "Runs whose route is unknown, and not scored", ""),
        (report.failed, "Scored runs that failed or were cancelled", ""),
        (
            report.failures.runs,
            FAILURES,
            f" (most often {report.failures.commonest}). A gate gives them no credit",
        ),
        (report.fitted_on, f"Scored runs {FITTED_ON}", ". New inputs will score lower"),
        (len(report.unstable), f"Inputs that took different routes in {report.repeats} repeats", ""),
        (report.spend.unpriced_calls, "Calls with no known price, left out of the costs", ""),
        (len(unused), "Expected names that no run went to", _some(unused)),
    )


def label_notes(use: LabelUse) -> list[str]:
    absent = [
        f"{name}: did you mean {alike}?" if alike else name for name, alike in use.absent_tenants.items()
    ]
    return counted(
        (use.unmatched, "Labels that match no run", _lines(use.unmatched_lines, use.unmatched)),
        (
            use.unmatched_turns,
            "Of those, read as turns of a conversation",
            ". Rows that share a `thread` (or `会话`) match only runs with the same earlier inputs."
            " Rename that column if it means something else",
        ),
        (len(absent), "Tenants in the file that have no selected run", _some(absent)),
        (
            use.ambiguous,
            "Labels left out because several tenants use their run id",
            _lines(use.ambiguous_lines, use.ambiguous) + ". Add --tenant or a `tenant` column",
        ),
        (use.repeated, "Labels replaced by a later row for the same run or input", ""),
        (
            use.conflicting,
            "Of those, with another route",
            _lines(use.conflicting_lines, use.conflicting) + ". A follow-up needs its `thread`",
        ),
    )


def counted(*facts: tuple[int, str, str]) -> list[str]:
    """A sentence for each (number, what, detail) whose number is not zero."""
    return [f"{what}: {number:,}{detail}." for number, what, detail in facts if number]


def _lines(lines: list[int], total: int) -> str:
    return f" (line{'s' * (total > 1)} {', '.join(map(str, lines))}{', …' * (total > len(lines))})"


def _some(names: list[str]) -> str:
    return f" ({', '.join(names[:8])}{', …' * (len(names) > 8)})"
