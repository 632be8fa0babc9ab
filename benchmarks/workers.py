"""Throughput, and CPU for a call, at one worker and at several.

python -m benchmarks.workers [--workers 1 2] [--rounds 3]
"""

import argparse
import asyncio
import contextlib
import os
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop

from benchmarks import traffic
from benchmarks.proxy_rows import Cost, load, table
from benchmarks.proxy_servers import EVERYTHING_ON, Bench, Sluiceway
from sluiceway.cli.serve import tune_process

POLICIES = {
    "Budgets": {"budget": EVERYTHING_ON["budget"]},
    "Budgets and a rate limit": EVERYTHING_ON,
}


@dataclass
class Workers(Sluiceway):
    count: int = 1

    async def start(self, command: Sequence[object], environment: Mapping[str, str] = {}) -> None:
        await super().start([*command, "--workers", self.count], environment)

    def shared_megabytes(self) -> float:
        """A page that several of its processes share counts once."""
        return sum(each.memory_full_info().pss for each in self._tree()) / 1e6


async def measure(bench: Bench, counts: Sequence[int], rounds: int, calls: int) -> None:
    await bench.start_upstream()
    rows = []
    for name, rules in POLICIES.items():
        servers = [Workers(f"{count} workers", bench.folder(), count=count) for count in counts]
        for server in servers:
            bench.add(server)
            await server.serve(bench.upstream, rules, 1)
            await server.warm_up()
        await asyncio.gather(*(each.finish_work() for each in servers))
        costs: list[list[Cost]] = [[] for _ in servers]
        before = _own_cpu(bench)
        for _ in range(rounds):  # in turn, so that drift hits all alike
            for server, own in zip(servers, costs, strict=True):
                own.append(await (await load(server, [traffic.chat() for _ in range(calls)])))
        harness = (_own_cpu(bench) - before) / (rounds * calls * len(servers))
        rates = [statistics.median(each.per_second for each in own) for own in costs]
        for server, own, rate in zip(servers, costs, rates, strict=True):
            cpu = statistics.median(each.cpu for each in own)
            figures = f"{rate:,.0f}", f"{rate / rates[0]:.2f}", f"{cpu * 1e3:.2f}"
            rows.append([name, str(server.count), *figures, f"{server.shared_megabytes():.0f}"])
        bench.retire(*servers)
    head = ["Policy", "Workers", "Calls a second", "Times", "CPU ms for a call", "MB"]
    table(f"A 1 KB chat call, on {os.cpu_count()} cores", head, rows)
    print(f"\nThe load and the upstream took another {harness * 1e3:.2f} ms for a call, on the same cores.")
    print(f"All {bench.checked_calls:,} calls are in DuckDB, with their content.")


def _own_cpu(bench: Bench) -> float:
    return sum(psutil.Process().cpu_times()[:2]) + bench.upstream.cpu_seconds()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--calls", type=int, default=6000, help="in each round")
    arguments = parser.parse_args()
    tune_process()
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        uvloop.run(measure(Bench(Path(scratch), stack), arguments.workers, arguments.rounds, arguments.calls))


if __name__ == "__main__":
    main()
