"""Putting the summaries of store/views/7_traffic.sql on a chart's boxes and edges."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Any, NamedTuple

from sluiceway.graph.definition.chart import Box, Chart, Edge, Place, within

Rows = Sequence[dict[str, Any]]
ByPlace = dict[Place, list[dict[str, Any]]]

MOST_AGENTS = 40
MOST_EDGES = 90
OTHERS = "(others)"


class Flow(NamedTuple):
    """`calls`, `failed_calls` and `amount` are parts of what the Costs page shows."""

    visits: int = 0
    failures: int = 0
    calls: int = 0
    failed_calls: int = 0
    amount: Decimal | None = None
    first_at: datetime | None = None

    @classmethod
    def of(cls, rows: Iterable[dict[str, Any]]) -> "Flow":
        rows = list(rows)
        choices, visits, failures, calls, failed_calls = (
            sum(row.get(name) or 0 for row in rows)
            for name in ("choices", "visits", "failures", "calls", "failed_calls")
        )
        amounts = [row["amount"] for row in rows if row["amount"] is not None]
        amount = sum(amounts, Decimal()) if amounts else None
        first_at = min((row["first_at"] for row in rows), default=None)
        return cls(choices or visits, failures, calls, failed_calls, amount, first_at)


class Traffic(NamedTuple):
    chart: Chart
    boxes: dict[int, Flow]
    """Those that were reached."""
    edges: dict[int, Flow | None]
    """Those that were taken. One has no figures if it leads to no work of its own."""
    total: Flow
    unplaced: Flow
    """Calls that belong to no box."""


def on_graph(chart: Chart, rows: Rows) -> Traffic:
    """An edge carries the calls of the box that it leads to. Where several do, each has its own share."""
    boxes = {box.place: at for at, box in reversed(list(enumerate(chart.boxes))) if box.place is not None}
    by_name = {chart.boxes[at].name: at for at in boxes.values()}
    steps, work = defaultdict[Place, list[Any]](list), defaultdict[int | None, list[Any]](list)
    for row in filter(lambda row: row["place"] is not None, rows):
        place, row["after"] = _place(row["place"]), _place(row["came_from"])
        if row["calls"]:
            around = (boxes[place[:end]] for end in range(len(place), -1, -1) if place[:end] in boxes)
            work[next(around, by_name.get(row["agent"]))].append(row)
        else:
            steps[place].append(row)
    edges = _on_edges(chart, steps, {place: work[at] for place, at in boxes.items()})
    reached = {
        at: Flow.of(steps[box.place] + work[at])
        for at, box in enumerate(chart.boxes)
        if box.place is not None and (_begun(steps[box.place]) or work[at])
    }
    runs = Flow.of(row for row in rows if row["place"] is None)
    total = Flow.of(row for row in rows if row["calls"])._replace(visits=runs.visits, failures=runs.failures)
    traffic = Traffic(chart, reached, edges, total, Flow.of(work[None]))
    if rows:
        _join_up(traffic, steps)
    return traffic


def on_app(rows: Rows) -> Traffic:
    """The chart is made from the rows: the costliest agents, and the busiest ways between them."""
    agents, ways = defaultdict[str, list[Any]](list), defaultdict[tuple[str, str], list[Any]](list)
    for row in rows:
        agents[row["place"]].append(row)
    ranked = sorted(agents, key=lambda name: (-(Flow.of(agents[name]).amount or 0), name))
    kept = {"", *ranked[:MOST_AGENTS]}
    for row in rows:
        source, target = (name if name in kept else OTHERS for name in (row["came_from"], row["place"]))
        ways[source, target].append(row)
    flows = {way: Flow.of(own) for way, own in ways.items()}
    busiest = sorted(flows, key=lambda way: (-flows[way].calls, way))
    main = {way[1]: way for way in reversed(busiest)}.values()
    shown = list(dict.fromkeys([*main, *busiest]))[:MOST_EDGES]
    shown.sort(key=lambda way: (-flows[way].visits, way))
    names = [""]
    for name in names:  # it grows as it is read, so that each agent follows one that leads to it
        names += [target for source, target in shown if source == name and target not in names]
    names = list(dict.fromkeys([*names, *(name for way in shown for name in way)]))
    chart = Chart()
    chart.boxes = [Box(name, place=(name,)) if name else Box("start", "round") for name in names]
    chart.edges = [Edge(names.index(source), target=names.index(target)) for source, target in shown]
    boxes = {
        at: Flow.of(row for way, own in ways.items() if way[1] == name for row in own)
        for at, name in enumerate(names)
    }
    total = Flow.of(rows)._replace(visits=Flow.of(row for row in rows if not row["came_from"]).visits)
    return Traffic(chart, boxes, {at: flows[way] for at, way in enumerate(shown)}, total, Flow())


def _place(joined: str | None) -> Place:
    *path, name = (joined or "").split("/")
    return within(tuple(path), name)


def _begun(rows: Rows) -> list[dict[str, Any]]:
    """A member that was chosen may still be waiting for its approval."""
    return [row | {"choices": 0} for row in rows if row["visits"]]


def _on_edges(chart: Chart, steps: ByPlace, calls: ByPlace) -> dict[int, Flow | None]:
    ways_in, carried = defaultdict[Place, dict[int, Edge]](dict), defaultdict[int, list[Any]](list)
    for at, edge in enumerate(chart.edges):
        # An edge into a subgraph also leads to the first step in it, which a cycle may come back to.
        for entered in edge.step, None if edge.worker is None else chart.boxes[edge.worker].place:
            if entered is not None:
                ways_in[entered][at] = edge
    for place, ways in ways_in.items():
        for row in steps[place] + calls.get(place, []):
            way = _way_of(row, place, ways, steps)
            if way is not None and (row["calls"] or ways[way].step == place):
                carried[way].append(row)
    return {at: Flow.of(own) for at, own in carried.items()}


def _way_of(row: dict[str, Any], step: Place, ways: dict[int, Edge], steps: ByPlace) -> int | None:
    """The edge by which a row's step was entered. The records tell only of steps in the same member."""
    came = row["after"], bool(row["after_error"])
    exact = [at for at, edge in ways.items() if len(ways) == 1 or (edge.after, edge.on_error) == came]
    others = [
        at
        for at, edge in ways.items()
        if not edge.after or (edge.after[:-1] != step[:-1] and steps[edge.after])
    ]
    return exact[0] if exact else others[0] if len(others) == 1 else None


def _join_up(traffic: Traffic, steps: ByPlace) -> None:
    """Add the boxes and edges that leave no record, such as a join, by what was reached around them."""
    chart, reached, edges = traffic[:3]
    end = len(chart.boxes) - 1

    @functools.cache
    def was_last(step: Place, failed: bool) -> bool:
        """Whether, at least once, no step that is on record followed it."""
        own = Flow.of(_begun(steps[step]))
        later = (row for each in steps.values() for row in each if row["after"] == step)
        followed = Flow.of(row for row in later if bool(row["after_error"]) == failed).visits
        return (own.failures if failed else own.visits - own.failures) > followed

    def only_members_answered(edge: Edge) -> bool:
        """A `final` member leaves by the same way as its supervisor, and in its place."""
        members = {each.step for each in chart.edges if each.source == edge.source and each.step}
        beside = [each.source for each in chart.edges if each.target == edge.target and each != edge]
        places = [chart.boxes[at].place or () for at in beside]
        final = [step for step in members if any(place[: len(step)] == step for place in places)]
        answered = Flow.of(row for step in final for row in _begun(steps[step]))
        own = Flow.of(_begun(steps[chart.boxes[edge.source].place or ()]))
        asked = own if own.visits else traffic.total
        return bool(final) and answered.visits - answered.failures == asked.visits - asked.failures

    def is_taken(edge: Edge) -> bool:
        source, target = chart.boxes[edge.source], chart.boxes[edge.target]
        if edge.source not in reached or (target.place is not None and edge.target not in reached):
            return False
        if edge.target == end and traffic.total.visits == traffic.total.failures:
            return False
        if source.shape == "choice" and not edge.label and edge.step is None and only_members_answered(edge):
            return False
        left = Flow.of(_begun(steps[edge.after])) if edge.after and not edge.on_error else None
        if left and left.visits <= left.failures:
            return False
        if edge.step is not None:  # the records would show it, unless it is one of several from other members
            return not edge.label and source.shape != "choice"
        is_sure = not edge.label or (edge.target != end and edge.target in reached)
        return is_sure or edge.after is None or was_last(edge.after, edge.on_error)

    reached[0] = Flow()
    for at in edges:
        for box in chart.edges[at].source, chart.edges[at].target:
            reached.setdefault(box, Flow())
    while new := {at: edge for at, edge in enumerate(chart.edges) if at not in edges and is_taken(edge)}:
        for at, edge in new.items():
            edges[at] = None
            reached.setdefault(edge.target, Flow())
