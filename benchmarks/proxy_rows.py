"""What is measured beside other gateways, and the cost of many open streams."""

import asyncio
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from benchmarks import traffic
from benchmarks.proxy_servers import CONNECTIONS, Server

CALLS = 6000
STREAMS = 576
LATENCY_CALLS = 200
LATENCY_ROUNDS = 6
OPEN_STREAMS = 2000


class Cost(NamedTuple):
    cpu: float
    """Seconds for each request."""
    per_second: float
    megabytes: float
    """The most that was resident."""
    timings: traffic.Timings


async def load(server: Server, bodies: Sequence[bytes], connections: int = CONNECTIONS) -> asyncio.Task[Cost]:
    """Returns when all is answered. The task ends when the server has also done its background work."""
    before, began, most = server.cpu_seconds(), time.monotonic(), server.megabytes()

    async def watch_memory() -> None:
        nonlocal most
        while True:
            most = max(most, server.megabytes())
            await asyncio.sleep(0.1)

    async def cost() -> Cost:
        await server.finish_work()
        watcher.cancel()
        return Cost((server.cpu_seconds() - before) / len(bodies), len(bodies) / seconds, most, timings)

    watcher = asyncio.create_task(watch_memory())
    timings = await server.send(bodies, connections)
    seconds = time.monotonic() - began
    return asyncio.create_task(cost())


def table(title: str, head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = (f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))
    print(f"\n{title}\n", *lines, sep="\n", flush=True)


async def calls(servers: Sequence[Server], rounds: int) -> dict[str, float]:
    return await _compare(
        "A 1 KB chat call", servers, rounds, traffic.chat, lambda share: round(CALLS * share)
    )


async def streams(servers: Sequence[Server], rounds: int) -> None:
    def count(share: float) -> int:
        return max(round(STREAMS * share), 2 * CONNECTIONS)

    await _compare("100 chunks, 5 ms apart", servers, rounds, lambda: traffic.stream(100, 5), count)


async def _compare(
    title: str,
    servers: Sequence[Server],
    rounds: int,
    body: Callable[[], bytes],
    count: Callable[[float], int],
) -> dict[str, float]:
    """Returns the median CPU seconds, by server."""
    costs: list[list[asyncio.Task[Cost]]] = [[] for _ in servers]
    for _ in range(rounds):
        for server, own in zip(servers, costs, strict=True):
            await asyncio.gather(*own)
            own.append(await load(server, [body() for _ in range(count(server.share))]))
    done = [await asyncio.gather(*own) for own in costs]
    medians = {
        s.name: statistics.median(each.cpu for each in own) for s, own in zip(servers, done, strict=True)
    }
    rows = []
    for server, own in zip(servers, done, strict=True):
        cpu = sorted(each.cpu for each in own)
        rows.append(
            [
                server.name,
                f"{medians[server.name] * 1e6:,.0f} ({cpu[0] * 1e6:,.0f}–{cpu[-1] * 1e6:,.0f})",
                f"{medians[server.name] / medians[servers[0].name]:.2f}",
                f"{statistics.median(each.per_second for each in own):,.0f}",
                f"{max(each.megabytes for each in own):.0f}",
                f"{server.ready_seconds:.1f}",
            ]
        )
    table(title, ["Gateway", "CPU µs (range)", "Times the first", "A second", "Peak MB", "Ready s"], rows)
    return medians


async def latency(servers: Sequence[Server], upstream: Server) -> None:
    seconds: dict[str, list[float]] = {each.name: [] for each in (upstream, *servers)}
    for _ in range(LATENCY_ROUNDS):
        for each in (upstream, *servers):
            bodies = [traffic.chat() for _ in range(round(LATENCY_CALLS * max(each.share, 0.25)))]
            seconds[each.name] += (await each.send(bodies, 1)).seconds
    direct, *through = (statistics.quantiles(each, n=100) for each in seconds.values())
    added = [[cuts[at] - direct[at] for at in (49, 98)] for cuts in through]
    rows = [
        [server.name, *(f"{own[at] * 1e3:.2f} | {own[at] / added[0][at]:.1f}" for at in (0, 1))]
        for server, own in zip(servers, added, strict=True)
    ]
    head = ["Gateway", "p50 ms", "Times the first", "p99 ms", "Times the first"]
    table("Added latency on one connection", head, rows)
    await asyncio.gather(*(each.finish_work() for each in servers))


async def open_streams(server: Server) -> None:
    before = server.megabytes()
    cost = await (await load(server, [traffic.stream(10, 900) for _ in range(OPEN_STREAMS)], OPEN_STREAMS))
    cells = [cost.timings.most_open, len(cost.timings.seconds), before, cost.megabytes]
    head = ["Open at once", "Read to their end", "MB before", "Peak MB"]
    table(f"{OPEN_STREAMS:,} open streams", head, [[f"{each:,.0f}" for each in cells]])
