"""Two versions, or two batches, side by side on the inputs that both have run."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TYPE_CHECKING, Literal

import msgspec

from sluiceway.evals.changes.pairing import Kind, Pair, Run, gather, pairs
from sluiceway.evals.labels.masking import PiiRules
from sluiceway.evals.labels.matching import Labels, leave_out_unknown, matcher
from sluiceway.evals.labels.use import LabelUse
from sluiceway.evals.recordings import masked_texts
from sluiceway.evals.route import Route
from sluiceway.evals.scoring import scores
from sluiceway.evals.scoring.chance import paired_interval, share, sign_flip_test
from sluiceway.evals.scoring.failures import find_failures
from sluiceway.evals.scoring.outcomes import PLAIN, Rules
from sluiceway.evals.scoring.report import Share, Spend
from sluiceway.evals.scoring.routes import fitted_on
from sluiceway.evals.selection import EVERY_RUN, Selection, batch_prefix
from sluiceway.store.errors import SluicewayError
from sluiceway.store.store import Store

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SIGNIFICANCE = 0.05
FEWEST_CLUSTERS = 6
"""With fewer, the test is not significant even if every one of them breaks."""
LARGE_FALL = 0.1
"""A fall in accuracy of more than this fails the gate, even where too few broke for the test to tell."""


class Side(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    kind: Kind
    unpaired: int
    """Inputs that only this side has run."""
    router_only: int
    """Runs that stopped once a member was chosen, and so cost less than whole ones."""
    exact: Share
    first_hop: Share
    spend: Spend
    """On the scored pairs, with their repeats."""
    failures: int
    """Runs in which a member, a model or the run itself failed."""
    commonest_failure: str | None
    fitted_on: int
    """Runs that a learned router decided, on an input that it was fitted on."""


class Flip(msgspec.Struct, frozen=True, kw_only=True):
    change: Literal["broken", "fixed"]
    tenant: str
    input: str | None
    expected: Route
    before: Route
    after: Route
    before_run: str
    after_run: str
    before_right: float
    """The share of this side's repeats that were right."""
    after_right: float
    after_failed: bool


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    scored: int
    """Labelled inputs that both sides have run."""
    before: Side
    after: Side
    fixed: int
    broken: int
    change: float | None
    """In whole-route accuracy."""
    change_interval: tuple[float, float] | None
    p_value: float
    verdict: Literal["better", "worse", "no clear difference"]
    unlabelled: int
    unlabelled_changed: int
    """Of the pairs with no label, those that took different routes."""
    labels: LabelUse
    flips: list[Flip]
    clusters: int
    """The conversations and lone inputs among the scored, which are the units of the test."""
    disputed: int
    """Pairs left out because their two runs have different labels."""
    no_baseline: int
    """Pairs left out because something failed in each of their runs before, which any change would beat."""
    no_baseline_wrong: int
    """Those of them that were not always right after. Any of these may have got worse."""
    unknown: int
    """Runs of either side that were left out because the traffic did not show their route."""


async def compare(
    store: Store,
    before: str,
    after: str,
    labels: Labels = "people",
    selection: Selection = EVERY_RUN,
    *,
    rules: Rules = PLAIN,
    pii: PiiRules | None = None,
    renamed: Mapping[str, str] | None = None,
) -> Comparison:
    """Each name is a batch's, or else a version's. A label on any run of an input holds for that input.

    `renamed` has the names that the labels give to members which some runs know by another.
    """
    if before == after:
        raise SluicewayError("Name two different versions or batches.")
    match = await matcher(store, labels, selection.tenant, pii)

    def work(duck: "DuckDBPyConnection") -> Comparison:
        use = match.apply(duck, selection, ["graph", "version", "reason"])
        return _compare(duck, (before, after), use, rules, renamed or {})

    return await store.warehouse.query(work, text=True)


def _compare(
    duck: "DuckDBPyConnection",
    names: tuple[str, str],
    use: LabelUse,
    rules: Rules,
    renamed: Mapping[str, str],
) -> Comparison:
    first, second = names
    on_a_side = "version IN (?, ?) OR starts_with(run_id, ?) OR starts_with(run_id, ?)"
    unknown = leave_out_unknown(duck, on_a_side, *names, *map(batch_prefix, names))
    kinds = gather(duck, "a", first, second), gather(duck, "b", second, first)
    find_failures(duck, "judged")
    found = pairs(duck, rules, renamed)
    unlabelled = [each for each in found if each.expected is None]
    agreed = [each for each in found if each.expected is not None and not each.is_disputed]
    scored = [
        each._replace(before=sound)
        for each in agreed
        if (sound := [run for run in each.before if not run.failed])
    ]
    gains = defaultdict[object, list[float]](list)
    for each in scored:
        gains[each.cluster].append(_right(each, each.after) - _right(each, each.before))
    clusters = [(sum(each), len(each)) for each in gains.values()]
    gain, chance = sum(net for net, _ in clusters), sign_flip_test([net for net, _ in clusters])
    flips = _flips(duck, scored)
    fixed = sum(each.change == "fixed" for each in flips)
    return Comparison(
        scored=len(scored),
        before=_side(duck, "a", first, kinds[0], len(found), [(each, each.before) for each in scored]),
        after=_side(duck, "b", second, kinds[1], len(found), [(each, each.after) for each in scored]),
        fixed=fixed,
        broken=len(flips) - fixed,
        change=gain / len(scored) if scored else None,
        change_interval=paired_interval(clusters) if scored else None,
        p_value=chance,
        verdict="no clear difference" if chance >= SIGNIFICANCE else "better" if gain > 0 else "worse",
        unlabelled=len(unlabelled),
        unlabelled_changed=sum(_usual(each.before).route != _usual(each.after).route for each in unlabelled),
        labels=use,
        flips=sorted(flips, key=lambda each: each.change),
        clusters=len(clusters),
        disputed=len(found) - len(unlabelled) - len(agreed),
        no_baseline=len(agreed) - len(scored),
        no_baseline_wrong=sum(
            all(run.failed for run in each.before) and _right(each, each.after) < 1 for each in agreed
        ),
        unknown=unknown,
    )


def _is_right(pair: Pair, run: Run, matches: scores.Matches = scores.exact) -> bool:
    return not run.failed and bool(matches(pair.expected or (), run.route))


def _right(pair: Pair, runs: Sequence[Run]) -> float:
    return fmean(_is_right(pair, run) for run in runs)


def _usual(runs: Sequence[Run]) -> Run:
    counts = Counter(run.route for run in runs)
    return max(runs, key=lambda run: counts[run.route])


def _side(
    duck: "DuckDBPyConnection",
    table: str,
    name: str,
    kind: Kind,
    paired: int,
    scored: list[tuple[Pair, list[Run]]],
) -> Side:
    def accuracy(matches: scores.Matches) -> Share:
        marks = defaultdict[object, list[bool]](list)
        for pair, runs in scored:
            marks[pair.cluster] += [_is_right(pair, run, matches) for run in runs]
        clusters = Counter((sum(each), len(each)) for each in marks.values())
        return share(sum(map(sum, marks.values())), sum(map(len, marks.values())), clusters)

    [(inputs, router_only, failures, commonest)] = duck.execute(
        f"""SELECT count(DISTINCT (tenant, turn)), count(*) FILTER (reason = 'route_only'),
            count(cause), mode(cause)
        FROM {table} LEFT JOIN failures USING (tenant, run_id)"""
    ).fetchall()
    return Side(
        name=name,
        kind=kind,
        unpaired=inputs - paired,
        router_only=router_only,
        exact=accuracy(scores.exact),
        first_hop=accuracy(scores.first_hop),
        spend=sum((run.spend for _, runs in scored for run in runs), Spend()),
        failures=failures,
        commonest_failure=commonest,
        fitted_on=fitted_on(duck, table),
    )


def _flips(duck: "DuckDBPyConnection", scored: list[Pair]) -> list[Flip]:
    """The pairs in which one side is right more often, each with a run of either side that shows it."""
    differing = [each for each in scored if _right(each, each.before) != _right(each, each.after)]
    inputs = masked_texts(duck, ((each.tenant, run.id) for each in differing for run in each.after))

    def flip(pair: Pair) -> Flip:
        before_right, after_right = _right(pair, pair.before), _right(pair, pair.after)
        is_fixed = after_right > before_right
        before = _usual([run for run in pair.before if _is_right(pair, run) != is_fixed])
        after = _usual([run for run in pair.after if _is_right(pair, run) == is_fixed])
        return Flip(
            change="fixed" if is_fixed else "broken",
            tenant=pair.tenant,
            input=inputs.get((pair.tenant, after.id)),
            expected=pair.expected or (),
            before=before.route,
            after=after.route,
            before_run=before.id,
            after_run=after.id,
            before_right=before_right,
            after_right=after_right,
            after_failed=after.failed,
        )

    return list(map(flip, differing))
