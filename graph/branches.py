"""Running nodes side by side. Each branch sees the state as it was at the fork, plus its own writes."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Literal

import msgspec

from sluiceway.graph.codec import decode, encode
from sluiceway.graph.concurrency import foremost, together
from sluiceway.graph.errors import GraphError, Halt
from sluiceway.graph.frame import Frame
from sluiceway.graph.journal import Entry
from sluiceway.graph.nodes import NodeLike, as_node
from sluiceway.graph.parts import Node, Part
from sluiceway.graph.state import Schema
from sluiceway.graph.values import Values

Join = Literal["all", "any"]
Job = Callable[[], Awaitable[Values]]


class Fork(Node):
    kind = "parallel"

    def __init__(self, branches: Sequence[NodeLike], join: Join, at_once: int, name: str) -> None:
        self.branches = [as_node(each) for each in branches]
        self.join = join
        self.name = name
        self._at_once = at_once
        if not branches or join not in ("all", "any") or at_once < 1:
            raise GraphError('A fork needs a node, a `join` of "all" or "any", and `at_once` of 1 or more.')
        if join == "any" and self.has_side_effect():
            raise GraphError('`join="any"` cancels the slower branches, so none may have a side effect.')

    def parts(self) -> Sequence[Part]:
        return self.branches

    def outline(self) -> object:
        return self.join

    async def run(self, frame: Frame, values: Values) -> None:
        await self._fork(frame, values, [(each, values.fork()) for each in self.branches])

    async def _fork(self, frame: Frame, values: Values, branches: list[tuple[Node, Values]]) -> None:
        async def run(node: Node, place: Frame, own: Values) -> Values:
            await node.run(place, own)
            return own

        # Tokens of a branch that may lose, or that interleave with another's, are not the answer.
        fork = frame.child("fork").but(final=False, racing=frame.racing or self.join == "any")
        jobs: list[Job] = [functools.partial(run, node, fork.child(node.name), own) for node, own in branches]
        if self.join == "all" or not jobs:
            values.join(await together(jobs, self._at_once))
        else:
            values.join([await _first(fork, jobs, self._at_once)])


class FanOut(Fork):
    kind = "fan_out"

    def __init__(self, each: NodeLike, over: str, item: str, join: Join, at_once: int, name: str) -> None:
        super().__init__([each], join, at_once, name)
        self.over = over
        self._item = item

    def access(self, schema: Schema) -> tuple[Sequence[str], Sequence[str]]:
        over, item = (
            schema.resolve(self.over, "fan_out", "reads"),
            schema.resolve(self._item, "fan_out", "writes"),
        )
        if not {over, item} <= schema.fields.keys():
            raise GraphError("A fan-out's `over` and `item` must be fields, not partitions.")
        return [over], [item]

    async def run(self, frame: Frame, values: Values) -> None:
        (over,), (item,) = self.access(values.schema)
        items = values.read(over, "fan_out")
        if not isinstance(items, list | tuple):
            raise GraphError(f"A fan-out needs a list in `{over}`, not a {type(items).__name__}.")
        branches = [(self.branches[0], values.fork()) for _ in items]
        for (_, own), each in zip(branches, items, strict=True):
            own.preset(own.parse({item: msgspec.Raw(encode(each))}, "fan_out"))
        await self._fork(frame, values, branches)


def parallel(*branches: NodeLike, join: Join = "all", name: str = "") -> Fork:
    """With `join="any"` the first branch to succeed wins, and the others are cancelled."""
    return Fork(branches, join, len(branches) or 1, name)


def fan_out(
    each: NodeLike, *, over: str, item: str, join: Join = "all", at_once: int = 16, name: str = ""
) -> FanOut:
    """Run a node for each entry of the list `over`. Each run of it finds its entry in the field `item`."""
    return FanOut(each, over, item, join, at_once, name)


async def _first(fork: Frame, jobs: list[Job], at_once: int) -> Values:
    journal, key = fork.run.journal, f"{fork.key}>"
    if (recorded := journal.find(key)) and (index := int(decode(recorded.value))) < len(jobs):
        return await jobs[index]()
    slots = asyncio.Semaphore(at_once)

    async def run(job: Job) -> Values:
        async with slots:
            return await job()

    tasks = [asyncio.create_task(run(job)) for job in jobs]
    try:
        pending = set(tasks)
        while pending:
            done, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
            for task in sorted(done, key=tasks.index):
                if task.exception() is None:
                    journal.note(Entry(key, "winner", msgspec.Raw(encode(tasks.index(task)))))
                    return task.result()
                if isinstance(task.exception(), Halt):
                    task.result()
        raise foremost([error for task in tasks if (error := task.exception())], pause_first=True)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
