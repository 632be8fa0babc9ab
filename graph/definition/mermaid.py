"""Drawing a graph as a Mermaid flowchart."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from sluiceway.graph.definition.agents import Agent, Remote
from sluiceway.graph.definition.branches import FanOut, Fork
from sluiceway.graph.definition.flows import Flow
from sluiceway.graph.definition.graphs import Graph
from sluiceway.graph.definition.nodes import Leaf
from sluiceway.graph.definition.parts import Part, Worker
from sluiceway.graph.definition.patterns import Chain, Stage, Validation
from sluiceway.graph.definition.routing import Router
from sluiceway.graph.definition.supervisor import Supervisor

BOX, ROUND, CHOICE, EFFECT = "[{}]", "([{}])", "{{{}}}", "[[{}]]"


class Exit(NamedTuple):
    """An edge that has yet to be given its far end."""

    source: str
    label: str = ""
    dotted: bool = False


class Drawn(NamedTuple):
    entry: str
    exits: list[Exit]


def mermaid(worker: Worker) -> str:
    chart = _Chart()
    chart.chain([chart.box("start", ROUND), chart.draw(worker, ""), chart.box("end", ROUND)])
    return "\n".join(["flowchart TD", *chart.boxes, *chart.edges]) + "\n"


class _Chart:
    def __init__(self) -> None:
        self.boxes: list[str] = []
        self.edges: list[str] = []
        self._depth = 1

    def draw(self, part: Part, name: str | None = None) -> Drawn:
        name = part.name if name is None else name
        match part:
            case Leaf():
                inner = part._work if isinstance(part._work, Worker) else None
                drawn = (
                    self.draw(inner, name)
                    if inner
                    else self.box(name, EFFECT if part._has_side_effect() else BOX)
                )
                return self._approved(drawn) if part._approval else drawn
            case Graph():
                return self._group(name, lambda: self.draw(part._body)) if name else self.draw(part._body)
            case Stage():
                return self._group(name, lambda: self.draw(part.steps[0]))
            case Chain():
                return self.chain([self.draw(step) for step in part.steps])
            case Flow():
                return self._flow(part)
            case Fork():
                return self._fork(part)
            case Validation():
                return self._validation(part)
            case Router():
                choice = self.box(name, CHOICE).entry
                routes = {key: self.draw(each) for key, each in part._routes.items()}
                for key, each in routes.items():
                    self.link([Exit(choice, key)], each.entry)
                return Drawn(choice, [out for each in routes.values() for out in each.exits])
            case Supervisor():
                return self._supervisor(part, name or "supervisor")
            case Agent():
                tools = ", ".join(each.name for each in part._parts())
                return self.box(f"{name or 'agent'}: {part.model}" + (f" ({tools})" if tools else ""))
        return self.box(f"{name}: A2A" if isinstance(part, Remote) else name)

    def box(self, label: str, shape: str = BOX) -> Drawn:
        name = f"n{len(self.boxes)}"
        self.boxes.append("    " * self._depth + name + shape.format(_quoted(label)))
        return Drawn(name, [Exit(name)])

    def link(self, exits: Sequence[Exit], target: str) -> None:
        for source, label, dotted in exits:
            arrow = ("-.->" if dotted else "-->") + (f"|{_quoted(label)}|" if label else "")
            self.edges.append(f"    {source} {arrow} {target}")

    def chain(self, steps: Sequence[Drawn]) -> Drawn:
        for before, after in itertools.pairwise(steps):
            self.link(before.exits, after.entry)
        return Drawn(steps[0].entry, steps[-1].exits)

    def _approved(self, drawn: Drawn) -> Drawn:
        return self.chain([self.box("approval", ROUND), drawn])

    def _group(self, name: str, draw: Callable[[], Drawn]) -> Drawn:
        self.boxes.append(f"{'    ' * self._depth}subgraph n{len(self.boxes)}[{_quoted(name)}]")
        self._depth += 1
        drawn = draw()
        self._depth -= 1
        self.boxes.append("    " * self._depth + "end")
        return drawn

    def _flow(self, flow: Flow) -> Drawn:
        steps, leaving = {name: self.draw(step) for name, step in flow.steps.items()}, []
        for name, exits in flow.exits.items():
            ways = [(steps[name].exits, exits.targets[0])]
            if exits.condition:
                choice = self.chain([steps[name], self.box(exits.condition.name, CHOICE)]).exits[0].source
                pairs = zip(exits.condition.outcomes, exits.targets, strict=True)
                ways = [([Exit(choice, str(outcome))], target) for outcome, target in pairs]
            last = steps[name].exits[0].source
            ways += [([Exit(last, kind.__name__, True)], target) for kind, target in exits.on_error.items()]
            for out, target in ways:
                if target is None:
                    leaving += out
                else:
                    self.link(out, steps[target].entry)
        return Drawn(steps[flow.first].entry, leaving)

    def _fork(self, fork: Fork) -> Drawn:
        split = self.box(f"each of {fork.over}" if isinstance(fork, FanOut) else "parallel", ROUND)
        branches = [self.draw(each) for each in fork.branches]
        join = self.box(fork.join, ROUND)
        for each in branches:
            self.chain([split, each, join])
        return Drawn(split.entry, join.exits)

    def _validation(self, loop: Validation) -> Drawn:
        make, check = self.draw(loop.make), self.draw(loop.check)
        self.chain([make, check])
        verdict = check.exits[0].source
        if loop.retries:
            self.link([Exit(verdict, f"retry, up to {loop.retries}", True)], make.entry)
        for number, each in enumerate(map(self.draw, loop.fallbacks), 1):
            self.link([Exit(verdict, f"fallback {number}", True)], each.entry)
            self.link(each.exits, check.entry)
        return Drawn(make.entry, [out._replace(label="valid") for out in check.exits])

    def _supervisor(self, supervisor: Supervisor, name: str) -> Drawn:
        hub = self.box(name, CHOICE)
        for key, member in supervisor._members.items():
            drawn = self.draw(member.worker, key)
            drawn = self._approved(drawn) if member.approval else drawn
            self.link([Exit(hub.entry)], drawn.entry)
            if member.final:
                hub.exits.extend(drawn.exits)
            else:
                self.link([out._replace(dotted=True) for out in drawn.exits], hub.entry)
        return hub


def _quoted(label: str) -> str:
    return '"' + "".join(c if c.isalnum() or c in " _-.,:()" else f"#{ord(c)};" for c in label) + '"'
