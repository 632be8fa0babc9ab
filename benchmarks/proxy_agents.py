"""What a streamed turn of an agent's tool loop costs, beside TensorZero."""

import asyncio
from collections.abc import Sequence

from benchmarks.agent_script import Conversation
from benchmarks.proxy_rows import table
from benchmarks.proxy_servers import EVERYTHING_ON, REVERSIBLE, Bench, Server

TURNS, ROUNDS = 30, 5
TURN_SECONDS = 0.5

Row = tuple[str, float, float | None]
"""What was measured, Sluiceway's CPU seconds for it, and a peer's."""


async def turns(bench: Bench, peer: Server | None) -> list[Row]:
    default = await bench.sluiceway("Default", EVERYTHING_ON)
    reversible = await bench.sluiceway("Reversible", REVERSIBLE)
    peers = [peer] if peer else []
    await _cpu([default, reversible, *peers], "warm", 4, turns=ROUNDS)
    usual, masked, *theirs = await _cpu([default, reversible, *peers], "few", 20)
    crowded, *theirs_crowded = await _cpu([reversible, *peers], "many", 60)
    await _longer_histories([default, reversible, *peers])
    bench.retire(default, reversible)
    return [
        ("An agent's turn, over TensorZero's", usual, theirs[0] if peer else None),
        ("With reversible masking", masked, theirs[0] if peer else None),
        ("The same, with 60 conversations at once", crowded, theirs_crowded[0] if peer else None),
    ]


def headline(rows: Sequence[Row]) -> None:
    def ratio(ours: float, theirs: float) -> str:
        return f"{ours / theirs:.2f}" if ours > theirs / 2 else f"1/{theirs / ours:.1f}"

    cells = [
        [name, f"{ours * 1e3:.2f}", *((f"{theirs * 1e3:.2f}", ratio(ours, theirs)) if theirs else "--")]
        for name, ours, theirs in rows
    ]
    table("CPU beside the peers", ["", "Sluiceway, ms", "The peer, ms", "Ratio"], cells)


async def _longer_histories(servers: Sequence[Server]) -> None:
    """Each turn adds as much as before, to a history that the gateway has already seen."""
    short, long = [await _cpu(servers, f"{size} KB", 10, size, 10, has_seen=True) for size in (100, 1000)]
    rows = [
        [server.name, f"{less * 1e3:.2f}", f"{more * 1e3:.2f}", f"{more / less:.1f}"]
        for server, less, more in zip(servers, short, long, strict=True)
    ]
    table("A turn at ten times the history", ["Gateway", "100 KB, CPU ms", "1 MB, CPU ms", "Times"], rows)


async def _cpu(
    servers: Sequence[Server],
    seed: str,
    at_once: int,
    kilobytes: int = 29,
    turns: int = TURNS,
    has_seen: bool = False,
) -> list[float]:
    """Each server's seconds for a turn. They take turns at the same requests, so that drift hits all."""
    conversations = [Conversation(f"{seed} {number}", kilobytes) for number in range(at_once)]

    async def play(count: int) -> None:
        scripts = [[each.next_request() for _ in range(count)] for each in conversations]
        for server in servers:
            await asyncio.gather(*(talk(server, place, each) for place, each in enumerate(scripts)))

    async def talk(server: Server, place: int, requests: list[bytes]) -> None:
        await asyncio.sleep(TURN_SECONDS * place / at_once)  # or all chunks would come in step
        await server.send(requests, 1)

    async def settled_cpu() -> list[float]:
        await asyncio.gather(*(each.finish_work() for each in servers))
        return [each.cpu_seconds() for each in servers]

    if has_seen:
        await play(1)
    before = await settled_cpu() if has_seen else [each.cpu_seconds() for each in servers]
    for _ in range(ROUNDS):
        await play(turns // ROUNDS)
    return [(end - start) / (at_once * turns) for start, end in zip(before, await settled_cpu(), strict=True)]
