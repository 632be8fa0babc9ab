"""Placing a directed graph in layers, by Sugiyama's method. Every other layer holds the edges' labels."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from statistics import fmean
from typing import NamedTuple

Pair = tuple[float, float]

MARGIN = 12
GAP = 14
"""Between neighbours in a layer."""
LAYER_GAP, FAN_GAP = 22, 56
ASIDE, ARROW = 10, 8
RAIL_GAP = 8
FAN = 8
"""A box with more edges than this stays beside the first, where reading begins."""
SWEEPS = 4


class Link(NamedTuple):
    source: int
    target: int
    label: Pair
    """The room that it needs."""


class Layout(NamedTuple):
    size: Pair
    boxes: list[Pair]
    """Centres, like `labels`."""
    labels: list[Pair]
    paths: list[str]


@dataclass(eq=False)
class _Spot:
    """A box, or where an edge crosses a layer. Lengths run along the flow, and breadths across it."""

    layer: int
    length: float = 0
    breadth: float = 0
    along: float = 0
    across: float = 0
    span: Pair = (0, 0)
    """Where its layer begins and ends."""
    before: list["_Spot"] = field(default_factory=list)
    after: list["_Spot"] = field(default_factory=list)


def lay_out(sizes: Sequence[Pair], links: Sequence[Link], downward: bool) -> Layout:
    """The flow begins at the first box."""

    def turned(first: float, second: float) -> Pair:
        return (second, first) if downward else (first, second)

    ranks = _ranks(len(sizes), links)
    boxes = [_Spot(2 * rank, *turned(*size)) for rank, size in zip(ranks, sizes, strict=True)]
    chains, labels = [], []
    for source, target, label in links:
        first, last = sorted((boxes[source], boxes[target]), key=lambda each: each.layer)
        between = [_Spot(layer) for layer in range(first.layer + 1, max(last.layer, first.layer + 2))]
        labels.append(between[-1])
        between[-1].length, between[-1].breadth = turned(*label)
        chain = [first, *between, last]
        for one, other in itertools.pairwise(chain[: -1 if source == target else None]):
            one.after.append(other)
            other.before.append(one)
        chains.append(chain if first is boxes[source] else chain[::-1])
    size = turned(*_place(_ordered(boxes)))
    paths = [
        " ".join(
            command + " ".join("{:.0f},{:.0f}".format(*turned(*point)) for point in points)
            for command, points in _curve(chain)
        )
        for chain in chains
    ]
    centres = ([turned(each.along, each.across) for each in spots] for spots in (boxes, labels))
    return Layout(size, next(centres), next(centres), paths)


def as_list(sizes: Sequence[Pair], links: Sequence[Link]) -> Layout:
    """For a window too narrow for layers: a box on each row, with the labels of its edges to its left."""
    rails, boxes, labels = _rails(links), list[Pair](), dict[int, Pair]()
    start, widest = (max(rails, default=0) + 2) * RAIL_GAP, max((link.label[0] for link in links), default=0)
    left, top, floors = start + widest + LAYER_GAP, float(MARGIN), list[float]()
    for box, (width, height) in enumerate(sizes):
        arriving = {at: each.label[1] + RAIL_GAP for at, each in enumerate(links) if each.target == box}
        arriving = {at: room for at, room in arriving.items() if room > RAIL_GAP}
        row = max(height, sum(arriving.values()))
        reached = top + (row - sum(arriving.values())) / 2
        for at, room in arriving.items():
            labels[at], reached = (start + widest / 2, reached + room / 2), reached + room
        boxes.append((left + width / 2, top + row / 2))
        floors.append(top + row + LAYER_GAP / 2)
        top += row + LAYER_GAP
    centres, paths = [labels.get(at, (start, boxes[each.target][1])) for at, each in enumerate(links)], []
    for (source, target, label), rail, (_, y) in zip(links, rails, centres, strict=True):
        bottom, middle = boxes[source][1] + sizes[source][1] / 2, boxes[target][1]
        if target == source + 1 and not label[1]:
            paths.append(f"M{left + 2 * GAP:.0f},{bottom:.0f} V{middle - sizes[target][1] / 2:.0f}")
        else:
            around = f"V{floors[source]:.0f} H{start - (rail + 1) * RAIL_GAP} V{y:.0f} H{start + widest:.0f}"
            paths.append(
                f"M{left + GAP:.0f},{bottom:.0f} {around} L{left - ARROW:.0f},{middle:.0f} H{left:.0f}"
            )
    return Layout((left + max(width for width, _ in sizes) + MARGIN, top), boxes, centres, paths)


def _rails(links: Sequence[Link]) -> list[int]:
    """The line that each edge runs down. Those that pass the same rows share it only if they meet."""
    ends = Counter(end for link in links for end in ((link.source, "from"), (link.target, "to")))
    shared = [max((link.source, "from"), (link.target, "to"), key=ends.__getitem__) for link in links]
    rows = defaultdict[tuple[int, str], set[int]](set)
    for end, link in zip(shared, links, strict=True):
        rows[end].update(range(min(link[:2]), max(link[:2]) + 1))
    taken, rails = defaultdict[int, set[int]](set), {}
    for end in sorted(rows, key=lambda end: len(rows[end])):
        rails[end] = next(rail for rail in itertools.count() if taken[rail].isdisjoint(rows[end]))
        taken[rails[end]] |= rows[end]
    return [rails[end] for end in shared]


def _ranks(count: int, links: Sequence[Link]) -> list[int]:
    """The longest way to each box, with the edges that close a cycle turned round."""
    onward, finished = defaultdict[int, list[int]](list), dict[int, int]()
    for link in links:
        onward[link.source].append(link.target)
    stack, seen = [(-1, iter(range(count)))], set[int]()
    while stack:
        if (box := next((each for each in stack[-1][1] if each not in seen), None)) is None:
            finished[stack.pop()[0]] = len(finished)
        else:
            seen.add(box)
            stack.append((box, iter(onward[box])))
    earlier: dict[int, set[int]] = {box: set() for box in range(count)}
    for link in links:
        if link.source != link.target:
            last, first = sorted(link[:2], key=finished.__getitem__)
            earlier[last].add(first)
    ranks = [0] * count
    for box in TopologicalSorter(earlier).static_order():
        ranks[box] = max((ranks[each] + 1 for each in earlier[box]), default=0)
    return ranks


def _ordered(boxes: list[_Spot]) -> list[list[_Spot]]:
    """The layers, each sorted by where its neighbours are, so that few edges cross."""
    layers = [[each for each in boxes if not each.layer]]
    while following := list(dict.fromkeys(each for spot in layers[-1] for each in spot.after)):
        layers.append(following)
    order = {spot: at for layer in layers for at, spot in enumerate(layer)}
    for sweep in range(SWEEPS + 1):
        for layer in layers[::-1] if sweep % 2 else layers:
            near = {spot: spot.after if sweep % 2 else spot.before for spot in layer}
            free = iter(sorted(filter(near.get, layer), key=lambda spot: fmean(order[n] for n in near[spot])))
            layer[:] = [next(free) if near[spot] else spot for spot in layer]
            order |= {spot: at for at, spot in enumerate(layer)}
    return layers


def _place(layers: list[list[_Spot]]) -> Pair:
    """Returns the length and the breadth of the whole."""
    for sweep in range(2 * SWEEPS):
        for layer in layers[::-1] if sweep % 2 else layers:
            near = [(spot.after or spot.before) if sweep % 2 else spot.before for spot in layer]
            places = [[each.across for each in spots] or [0] for spots in near]
            _spread(layer, [min(each) if len(each) > FAN else fmean(each) for each in places])
    spots = [spot for layer in layers for spot in layer]
    shift, reached = MARGIN - min(spot.across - spot.breadth / 2 for spot in spots), float(MARGIN)
    for layer in layers:
        length = max(spot.length for spot in layer)
        for spot in layer:
            spot.along = reached + (length if spot.layer % 2 else spot.length) / 2
            spot.across, spot.span = spot.across + shift, (reached, reached + length)
        slant = max(
            (abs(each.across - spot.across + shift) for spot in layer for each in spot.after), default=0
        )
        reached += length + LAYER_GAP + min(slant / 4, FAN_GAP)
    return reached - LAYER_GAP + MARGIN, max(spot.across + spot.breadth / 2 for spot in spots) + MARGIN


def _spread(layer: list[_Spot], wanted: list[float]) -> None:
    """As near to `wanted` as they can be, in order and apart. Those that would overlap move as one."""
    steps = ((one.breadth + other.breadth) / 2 + GAP for one, other in itertools.pairwise(layer))
    offsets, blocks = [0, *itertools.accumulate(steps)], list[list[float]]()
    for place, offset in zip(wanted, offsets, strict=True):
        blocks.append([place - offset])
        while len(blocks) > 1 and fmean(blocks[-2]) > fmean(blocks[-1]):
            blocks[-2:] = [blocks[-2] + blocks[-1]]
    starts = [start for block in blocks for start in [fmean(block)] * len(block)]
    for spot, start, offset in zip(layer, starts, offsets, strict=True):
        spot.across = start + offset


def _curve(chain: list[_Spot]) -> list[tuple[str, list[Pair]]]:
    """It bends only between layers. One that runs backward keeps clear of the edge that it answers."""
    commands: list[tuple[str, list[Pair]]] = []
    for one, other in itertools.pairwise(chain):
        way = 1 if other.layer > one.layer else -1
        start, end = (
            each.across + ASIDE * (way < 0 and each in (chain[0], chain[-1])) for each in (one, other)
        )
        leaves, arrives = one.span[way > 0], other.span[way < 0] - way * ARROW * (other is chain[-1])
        middle = (leaves + arrives) / 2
        commands += [
            ("L" if commands else "M", [(one.along + way * one.length / 2, start), (leaves, start)]),
            ("C", [(middle, start), (middle, end), (arrives, end)]),
            ("L", [(other.along - way * other.length / 2, end)]),
        ]
    return commands
