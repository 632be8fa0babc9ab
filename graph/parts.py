"""The two kinds of thing that graphs are made of."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar, Literal

from sluiceway.graph.codec import fingerprint
from sluiceway.graph.errors import GraphError
from sluiceway.graph.frame import Frame
from sluiceway.graph.state import Schema
from sluiceway.graph.values import Values
from sluiceway.store.records.base import Json

Callee = tuple[Literal["models", "agents"], str]


class Part:
    kind: ClassVar[str]
    """What it is called in a stored shape, whatever its class is called."""
    name: str = ""
    timeout: float | None = None
    side_effect = False
    decides = False
    """It adds to the run's route."""

    def parts(self) -> Sequence["Part"]:
        return ()

    def callees(self) -> Sequence[Callee]:
        return ()

    def outline(self) -> object:
        """What a paused run depends on, besides its name and its parts. Prompts and code may change."""
        return None

    def prepare(self, folder: Path) -> None:
        """Load what it needs from beside the config file."""

    def walk(self) -> Iterator["Part"]:
        yield self
        for part in self.parts():
            yield from part.walk()

    def shape(self) -> str:
        return fingerprint([(p.kind, p.name, len(p.parts()), p.outline()) for p in self.walk()])

    def has_side_effect(self) -> bool:
        return any(part.side_effect for part in self.walk())

    def has_decision(self) -> bool:
        return any(part.decides for part in self.walk())


class Worker(Part, ABC):
    """Takes a task and gives a result, with a state of its own: an agent, a supervisor or a graph."""

    description: str = ""

    @abstractmethod
    async def perform(self, frame: Frame, task: Json) -> Json: ...

    def check_input(self, task: Json) -> str | None:
        """What is wrong with this as a run's input, if anything."""
        return None if isinstance(task, str) and task.strip() else "expected text that is not empty"

    def personal_in(self, task: Json) -> list[str]:
        """The texts in a run's input that its state marks as personal."""
        return []


class Node(Part, ABC):
    """Works on the state of the graph that it sits in."""

    @abstractmethod
    async def run(self, frame: Frame, values: Values) -> None: ...

    def access(self, schema: Schema) -> tuple[Sequence[str], Sequence[str]]:
        """The full names of the fields that it reads and writes itself. Checks that they exist."""
        return (), ()

    def nodes(self) -> Iterator["Node"]:
        """It and the nodes in it that share its state."""
        yield self
        for part in self.parts():
            if isinstance(part, Node):
                yield from part.nodes()


def check_timeout(node: str, allowed: float | None, callee: str, needed: float | None) -> None:
    """A node that gives up first would cut off a call that is paid for, and hide the call's own error."""
    if allowed and needed and allowed < needed:
        raise GraphError(
            f"The node `{node}` times out after {allowed:g} s, but `{callee}` may take {needed:g} s."
            " Raise the node's timeout, or lower that one."
        )
