"""A graph as boxes and edges, for whatever draws it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from sluiceway.graph.definition.agents import Agent, Remote
from sluiceway.graph.definition.branches import FanOut, Fork
from sluiceway.graph.definition.flows import Flow
from sluiceway.graph.definition.graphs import Graph
from sluiceway.graph.definition.nodes import Leaf
from sluiceway.graph.definition.parts import Part, Worker
from sluiceway.graph.definition.patterns import Chain, Stage, Validation
from sluiceway.graph.definition.routing import Router
from sluiceway.graph.definition.supervisor import Supervisor

Shape = Literal["box", "round", "choice", "effect", "group", "end of group"]
Place = tuple[str, ...]
"""The members that a step runs in, and then its own name."""


class Box(NamedTuple):
    name: str
    shape: Shape = "box"
    detail: str = ""
    place: Place | None = None
    """None where no step or call is recorded for it."""
    groups: tuple[str, ...] = ()


class Edge(NamedTuple):
    source: int
    label: str = ""
    dotted: bool = False
    after: Place | None = None
    """The step that it leaves."""
    on_error: bool = False
    target: int = -1
    step: Place | None = None
    """The step that it begins."""
    worker: int | None = None
    """The box that does the first work of that step. An approval may stand before it."""


class Drawn(NamedTuple):
    entry: int
    exits: list[Edge]
    """They have yet to be given their far ends."""
    step: Place | None = None
    worker: int | None = None


def within(path: Place, name: str) -> Place:
    """A route that leads straight to a node of its own name is one place, not two."""
    return path if path[-1:] == (name,) else (*path, name)


def chart_of(worker: Worker) -> "Chart":
    chart = Chart()
    chart.chain([chart.box("start", "round"), chart.draw(worker, (), ""), chart.box("end", "round")])
    return chart


class Chart:
    def __init__(self) -> None:
        self.boxes: list[Box] = []
        self.edges: list[Edge] = []
        self._groups: tuple[str, ...] = ()

    def draw(self, part: Part, path: Place, name: str | None = None) -> Drawn:
        name = part.name if name is None else name
        match part:
            case Leaf():
                return self._leaf(part, within(path, name))
            case Graph() if name:
                return self._group(name, lambda: self.draw(part._body, path))
            case Graph():
                return self.draw(part._body, path)
            case Stage():
                return self._group(name, lambda: self.draw(part.steps[0], path))
            case Chain():
                return self.chain([self.draw(step, path) for step in part.steps])
            case Flow():
                return self._flow(part, path)
            case Fork():
                return self._fork(part, path)
            case Validation():
                return self._validation(part, path)
            case Router():
                choice = self.box(name, "choice", place=within(path, name))
                routes = {key: self.draw(each, (*path, key)) for key, each in part._routes.items()}
                for key, each in routes.items():
                    self.link([Edge(choice.entry, key)], each._replace(step=(*path, key)))
                return choice._replace(exits=[out for each in routes.values() for out in each.exits])
            case Supervisor():
                return self._supervisor(part, path, name or part.name or "supervisor")
            case Agent():
                tools = ", ".join(each.name for each in part._parts())
                return self.box(name or "agent", "box", part.model + (f" ({tools})" if tools else ""), path)
        return self.box(name, "box", "A2A" * isinstance(part, Remote), path)

    def box(self, name: str, shape: Shape, detail: str = "", place: Place | None = None) -> Drawn:
        at = len(self.boxes)
        self.boxes.append(Box(name, shape, detail, place, self._groups))
        return Drawn(at, [Edge(at)], place, None if place is None else at)

    def link(self, exits: Sequence[Edge], to: Drawn) -> None:
        self.edges += [each._replace(target=to.entry, step=to.step, worker=to.worker) for each in exits]

    def chain(self, steps: Sequence[Drawn]) -> Drawn:
        for before, after in itertools.pairwise(steps):
            self.link(before.exits, after)
        return steps[0]._replace(exits=steps[-1].exits)

    def _leaf(self, leaf: Leaf, place: Place) -> Drawn:
        if isinstance(leaf._work, Worker):
            drawn = self.draw(leaf._work, place, leaf.name)
        else:
            drawn = self.box(leaf.name, "effect" if leaf._has_side_effect() else "box", place=place)
        drawn = drawn._replace(exits=[out._replace(after=place) for out in drawn.exits], step=place)
        return self._approved(drawn) if leaf._approval else drawn

    def _approved(self, drawn: Drawn) -> Drawn:
        gate = self.box("approval", "round")
        self.link(gate.exits, Drawn(drawn.entry, []))
        return drawn._replace(entry=gate.entry)

    def _group(self, name: str, draw: Callable[[], Drawn]) -> Drawn:
        self.box(name, "group")
        self._groups += (name,)
        drawn = draw()
        self._groups = self._groups[:-1]
        self.box(name, "end of group")
        return drawn

    def _flow(self, flow: Flow, path: Place) -> Drawn:
        steps, leaving = {name: self.draw(step, path) for name, step in flow.steps.items()}, []
        for name, exits in flow.exits.items():
            ways, last = [(steps[name].exits, exits.targets[0])], steps[name].exits[0]
            if exits.condition:
                choice = self.chain([steps[name], self.box(exits.condition.name, "choice")]).exits[0].source
                pairs = zip(exits.condition.outcomes, exits.targets, strict=True)
                ways = [([Edge(choice, str(outcome), after=last.after)], target) for outcome, target in pairs]
            failed = last._replace(dotted=True, on_error=True)
            ways += [([failed._replace(label=kind.__name__)], to) for kind, to in exits.on_error.items()]
            for out, target in ways:
                if target is None:
                    leaving += out
                else:
                    self.link(out, steps[target])
        return steps[flow.first]._replace(exits=leaving)

    def _fork(self, fork: Fork, path: Place) -> Drawn:
        split = self.box(f"each of {fork.over}" if isinstance(fork, FanOut) else "parallel", "round")
        branches = [self.draw(each, path) for each in fork.branches]
        join = self.box(fork.join, "round")
        for each in branches:
            self.chain([split, each, join])
        return Drawn(split.entry, join.exits)

    def _validation(self, loop: Validation, path: Place) -> Drawn:
        make, check = self.draw(loop.make, path), self.draw(loop.check, path)
        self.chain([make, check])
        invalid = check.exits[0]._replace(dotted=True)
        if loop.retries:
            self.link([invalid._replace(label=f"retry, up to {loop.retries}")], make)
        for number, fallback in enumerate(loop.fallbacks, 1):
            self.link([invalid._replace(label=f"fallback {number}")], each := self.draw(fallback, path))
            self.link(each.exits, check)
        return make._replace(exits=[out._replace(label="valid") for out in check.exits])

    def _supervisor(self, supervisor: Supervisor, path: Place, name: str) -> Drawn:
        hub = self.box(name, "choice", place=path or (name,))
        for key, member in supervisor._members.items():
            drawn = self.draw(member.worker, (*path, key), key)._replace(step=(*path, key))
            drawn = self._approved(drawn) if member.approval else drawn
            self.link([Edge(hub.entry)], drawn)
            if member.final:
                hub.exits.extend(drawn.exits)
            else:
                self.link([out._replace(dotted=True) for out in drawn.exits], Drawn(hub.entry, []))
        return hub
