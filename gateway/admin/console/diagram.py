"""A chart with its traffic, worded and measured for templates/diagram.html."""

import math
import unicodedata
from typing import NamedTuple

from sluiceway.evals.scoring.wording import count
from sluiceway.gateway.admin.console import formats
from sluiceway.gateway.admin.console.layers import Layout, Link, Pair, as_list, lay_out
from sluiceway.gateway.admin.console.traffic import Flow, Traffic
from sluiceway.graph.definition.chart import Box, Edge

LONGEST_LINE = 176
LINE_HEIGHT = 16
MOST_IDLE = 8
"""More boxes than this that a run did not reach would hide its path."""
WIDE, NARROW = 1400, 440
"""The widths that can be shrunk to fit a wide window and a narrow one, and still be read."""


class Line(NamedTuple):
    text: str
    role: str
    """Its class in the stylesheet."""


class Shown(NamedTuple):
    """A box, or an edge's label."""

    lines: list[Line]
    title: str
    """Uncut, for the tooltip."""
    classes: str
    size: Pair
    thickness: float = 0


class Diagram(NamedTuple):
    boxes: list[Shown]
    edges: list[Shown]
    wide: Layout
    narrow: Layout
    left_out: int


def diagram(traffic: Traffic, currency: str, *, numbered: bool = False) -> Diagram:
    """With `numbered`, edges say in which order they were first taken."""
    chart = traffic.chart
    boxes = {at: box for at, box in enumerate(chart.boxes) if "group" not in box.shape}
    if (left_out := len(boxes) - len(traffic.boxes)) > MOST_IDLE and numbered:
        boxes = {at: box for at, box in boxes.items() if at in traffic.boxes}
    else:
        left_out = 0
    places = {at: place for place, at in enumerate(boxes)}
    flows = {at: flow for at, flow in traffic.edges.items() if flow}
    # A supervisor's first call begins within the decision that it makes, so the way in is put first.
    timed = ((chart.edges[at].source > 0, flow.first_at, at) for at, flow in flows.items())
    order = [at for *_, at in sorted(timed)] if numbered else []
    busiest = max((flow.visits or flow.calls for flow in flows.values()), default=0) or 1
    # A member that reports back shares one line with the edge that calls it.
    onward = {(edge.source, edge.target) for edge in chart.edges if not edge.dotted}
    returns = {at: edge for at, edge in enumerate(chart.edges) if edge.dotted and not edge.label}
    returns = {at: edge for at, edge in returns.items() if (edge.target, edge.source) in onward}
    two_way = {(edge.target, edge.source) for edge in returns.values()}
    edges, links = [], []
    for at, edge in enumerate(chart.edges):
        if at in returns or not (edge.source in boxes and edge.target in boxes):
            continue
        flow, number = flows.get(at), f"#{order.index(at) + 1}" if at in order else ""
        if (
            flow and not edge.label and (edge.target, edge.source) in onward
        ):  # its label lies beside the other's
            edge = edge._replace(label=f"from {boxes[edge.source].name}")
        lines = _edge_lines(edge, boxes[edge.target], flow, currency, number)
        title = f"{boxes[edge.source].name} → {boxes[edge.target].name}"
        classes = {
            "taken": at in traffic.edges,
            "dotted": edge.dotted,
            "two-way": (edge.source, edge.target) in two_way,
        }
        shown = _shown(lines, _title(title, flow, currency), " ".join(filter(classes.get, classes)), (10, 2))
        share = (flow.visits or flow.calls) / busiest if flow and not numbered else 0
        edges.append(shown._replace(thickness=round(1.5 + 2.5 * math.sqrt(share), 1)))
        links.append(Link(places[edge.source], places[edge.target], shown.size))
    drawn = [_box(box, traffic.boxes.get(at), currency) for at, box in boxes.items()]
    sizes = [each.size for each in drawn]
    layouts = [
        lay_out(sizes, links, downward=False),
        lay_out(sizes, links, downward=True),
        as_list(sizes, links),
    ]
    wide, narrow = (
        next((each for each in layouts if each.size[0] <= most), layouts[-1]) for most in (WIDE, NARROW)
    )
    return Diagram(drawn, edges, wide, narrow, left_out)


def _box(box: Box, flow: Flow | None, currency: str) -> Shown:
    groups = " › ".join(each for each in box.groups if each != box.name)
    lines = [Line(groups, "detail"), Line(box.name, "name"), Line(box.detail, "detail")]
    title = _title(" · ".join(line.text for line in lines if line.text), flow, currency)
    classes = box.shape + " taken" * (flow is not None)
    return _shown(lines, title, classes, (22, 10) if box.shape == "round" else (28, 16))


def _edge_lines(edge: Edge, target: Box, flow: Flow | None, currency: str, number: str) -> list[Line]:
    lines = [Line("" if edge.label == target.name else edge.label, "detail")]
    if flow:
        times = f"{formats.compact(flow.visits)}×" if flow.visits > bool(number) else ""
        calls = count(flow.calls, "call") if flow.calls and not flow.visits else ""
        amount = formats.money(flow.amount, currency) if flow.calls else ""
        errors = count(flow.failed_calls, "failed call") if flow.failed_calls else f"{flow.failures:,} failed"
        lines.append(Line(" · ".join(filter(None, (number, times or calls, amount))), "figure"))
        lines.append(Line(errors if flow.failed_calls or flow.failures else "", "error"))
    return lines


def _title(name: str, flow: Flow | None, currency: str) -> str:
    lines = [formats.readable(name)]
    if flow and flow.visits:
        lines.append(f"{count(flow.visits, 'time')}, {flow.failures:,} failed")
    if flow and flow.calls:
        amount = formats.money(flow.amount, currency)
        lines.append(f"{count(flow.calls, 'call')}, {flow.failed_calls:,} failed, {amount}")
    return "\n".join(lines)


def _shown(lines: list[Line], title: str, classes: str, padding: Pair) -> Shown:
    lines = [_cut(line) for line in lines if line.text]
    size = (max(map(_width, lines)) + padding[0], len(lines) * LINE_HEIGHT + padding[1]) if lines else (0, 0)
    return Shown(lines, title, classes, size)


def _cut(line: Line) -> Line:
    """From the middle, since long names often differ only at their ends."""
    text = formats.readable(line.text)
    line, kept = line._replace(text=text), min(len(text), LONGEST_LINE // 4) // 2
    while _width(line) > LONGEST_LINE and line.role != "figure":
        kept -= 1
        line = line._replace(text=f"{text[:kept]}…{text[-kept:]}")
    return line


def _width(line: Line) -> int:
    """A guess on the wide side, as the fonts are the reader's."""
    ems = (
        1.0
        if unicodedata.east_asian_width(each) in "WF" or each in "MWmw…@"
        else 0.72
        if each.isupper()
        else 0.59
        for each in line.text
    )
    return round(sum(ems) * (13.5 if line.role == "name" else 11.5))
