"""What durability costs: a step beside LangGraph's, a step late in a conversation, and waiting runs.

Run `python -m benchmarks.graph`. No model is called. Sluiceway's times include sealing, the step's record,
and masking and storing its snapshot; one message in five holds an email address and half are Chinese.
"""

import asyncio
import gc
import itertools
import operator
import statistics
import tempfile
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Annotated, TypedDict

import psutil
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph import END as STOP
from langgraph.graph import START, StateGraph

from sluiceway import END, App, Context, Graph, State, Text, append, branch, embed, flow, node

SHORT, LONG, ROUNDS = 100, 520, 9
WAITING = 10_000
numbers = itertools.count()


def message() -> dict[str, str]:
    number = next(numbers)
    text = (
        f"我的订单{number}还没有发货，请帮我查一下物流。" * 4
        if number % 2
        else f"Where is order {number}? It is late. " * 6
    )
    return {"role": "user", "content": text + (f" Write to c{number}@example.com" if number % 5 == 0 else "")}


class Talk(State):
    input: int
    messages: Annotated[list[dict[str, str]], append] = []


class TheirTalk(TypedDict):
    input: int
    messages: Annotated[list[dict[str, str]], operator.add]


def our_graph(stamps: list[float], flush: Callable[[], Awaitable[None]]) -> Graph:
    @node(writes="messages")
    async def speak(input: int, messages: list[dict[str, str]]) -> list[dict[str, str]]:
        # Otherwise a late step would pay for a whole batch of snapshots, and an early one for none.
        if input == LONG:
            await flush()
        stamps.append(time.perf_counter())
        return [message()]

    async def more(input: int, messages: list[dict[str, str]]) -> bool:
        return len(messages) < input

    return Graph(Talk, flow({speak: branch(more, {True: speak, False: END})}, limits={speak: LONG}))


def their_graph(stamps: list[float], *, is_async: bool) -> StateGraph:
    def speak(state: TheirTalk) -> dict[str, object]:
        stamps.append(time.perf_counter())
        return {"messages": [message()]}

    def more(state: TheirTalk) -> str:
        return "speak" if len(state["messages"]) < state["input"] else STOP

    async def speak_async(state: TheirTalk) -> dict[str, object]:
        return speak(state)

    async def more_async(state: TheirTalk) -> str:
        return more(state)

    graph = (
        StateGraph(TheirTalk).add_node("speak", speak_async if is_async else speak).add_edge(START, "speak")
    )
    return graph.add_conditional_edges("speak", more_async if is_async else more)


def around(stamps: list[float], step: int) -> float:
    return statistics.median(b - a for a, b in itertools.pairwise(stamps[step - 6 : step + 6]))


async def steps(app: App, folder: Path, stamps: list[float]) -> None:
    async def ours(count: int) -> None:
        assert (await app.run("talk", count)).status == "done"
        await app._gateway.redactor.flush()

    def settings() -> dict[str, object]:
        return {"configurable": {"thread_id": str(next(numbers))}, "recursion_limit": 2 * LONG}

    async with AsyncSqliteSaver.from_conn_string(str(folder / "async.sqlite")) as async_saver:
        with SqliteSaver.from_conn_string(str(folder / "sync.sqlite")) as saver:
            plain = their_graph(stamps, is_async=False).compile(saver)
            awaited = their_graph(stamps, is_async=True).compile(async_saver)
            runners: dict[str, Callable[[int], Awaitable[object]]] = {
                "Sluiceway": ours,
                "LangGraph, SqliteSaver": lambda n: asyncio.to_thread(plain.invoke, {"input": n}, settings()),
                "LangGraph, AsyncSqliteSaver": lambda n: awaited.ainvoke({"input": n}, settings()),
            }
            rounds: dict[str, list[tuple[float, ...]]] = {name: [] for name in runners}
            for _, (name, run) in itertools.product(range(ROUNDS), runners.items()):
                wall, cpu = time.perf_counter(), time.process_time()
                await run(SHORT)
                wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
                stamps.clear()
                await run(LONG)
                rounds[name].append((wall / SHORT, cpu / SHORT, around(stamps, 10), around(stamps, 500)))
    medians = {
        name: [statistics.median(c) * 1e6 for c in zip(*each, strict=True)] for name, each in rounds.items()
    }
    print(f"{'Median µs':<28}    step  its CPU  step 10  step 500  500 / 10")
    for name, (wall, cpu, early, late) in medians.items():
        print(f"{name:<28}{wall:>8.0f}{cpu:>9.0f}{early:>9.0f}{late:>10.0f}{late / early:>10.2f}")
    ours_took, *theirs_took = (each[0] for each in medians.values())
    print(f"A step takes {ours_took / min(theirs_took):.2f} of the faster LangGraph's time (target 0.5).")
    assert not app._gateway.redactor.shed


async def waiting(app: App, batches: int, label: str) -> None:
    async def park(count: int) -> int:
        for _ in range(count // 20):
            await asyncio.gather(*(app.run("refund", message()["content"]) for _ in range(20)))
        await app._gateway.redactor.flush()
        await app._gateway.store.warehouse.load()
        gc.collect()
        return psutil.Process().memory_info().rss

    sizes = [await park(count) for count in (1000, *[WAITING] * batches)]
    assert (await app._gateway.runtime.count_waiting())[app.tenant] == 1000 + batches * WAITING
    added = ", ".join(f"{(after - before) / 1e6:.1f}" for before, after in itertools.pairwise(sizes))
    print(f"Resident MB added by each {WAITING:,} waiting runs, {label} (target 20): {added}")


@node(writes="output")
async def refund(input: str, ctx: Context) -> str:
    await ctx.approve("Refund?", {"request": input})
    return "Refunded."


async def main() -> None:
    stamps: list[float] = []
    graphs = {"talk": our_graph(stamps, lambda: app._gateway.redactor.flush()), "refund": Graph(Text, refund)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "policies").mkdir()
        for tenant, capture in ("acme", "masked"), ("quiet", "none"):
            policy = f'tenant: {tenant}\nallow: {{graphs: ["*"]}}\npii: {{capture: {capture}}}\n'
            (folder / "policies" / f"{tenant}.yaml").write_text(policy)
        (folder / "sluiceway.yaml").write_text("tiktoken: false\n")
        async with embed(folder / "sluiceway.yaml", tenant="acme", graphs=graphs) as app:
            # These come first, so that no memory freed by the other part hides any growth.
            await waiting(app.for_tenant("quiet"), 2, "with no snapshots")
            await waiting(app, 4, "while snapshots fill the masker's bounded caches")
            await steps(app, folder, stamps)


if __name__ == "__main__":
    asyncio.run(main())
