"""What the proxy costs, beside other gateways, in interleaved rounds against one canned upstream.

benchmarks/README.md says how to install the others. Name those that you have:

    python -m benchmarks.proxy --litellm litellm/bin/litellm --nginx nginx --rows calls latency

CPU is that of a gateway's whole process tree, counted until it has masked and loaded what it recorded.
The run fails unless every answered call, and its content, has reached DuckDB.
"""

import argparse
import asyncio
import contextlib
import shutil
import tempfile
from pathlib import Path

import uvloop

from benchmarks import proxy_agents, proxy_mcp, proxy_rows, proxy_scaling, proxy_translation
from benchmarks.proxy_peers import PEERS, enter_own_network
from benchmarks.proxy_servers import EVERYTHING_ON, NO_CAPTURE, Bench, Server
from sluiceway.cli.serve import tune_process

COMPARED = ("agents", "calls", "streams", "latency", "open")
ALONE = {
    "stalls": proxy_scaling.stalls,
    "scaling": proxy_scaling.scaling,
    "translation": proxy_translation.turns,
    "mcp": proxy_mcp.calls,
}


async def compare(bench: Bench, arguments: argparse.Namespace) -> None:
    rows = arguments.rows
    servers: list[Server] = [await bench.sluiceway("Sluiceway, everything on", EVERYTHING_ON)]
    lighter: list[Server] = []
    if "calls" in rows:
        lighter.append(await bench.sluiceway("Sluiceway, `capture: none`", NO_CAPTURE))
        lighter.append(await bench.sluiceway("The same with 1,000 tenants", NO_CAPTURE, 1000))
    for name, (start, _) in PEERS.items():
        if program := getattr(arguments, name):
            servers.append(await start(bench, program))
            await servers[-1].warm_up()
    await asyncio.gather(*(each.finish_work() for each in servers + lighter))
    headline: list[proxy_agents.Row] = []
    if "calls" in rows:
        cpu = await proxy_rows.calls([servers[0], *lighter, *servers[1:]], arguments.rounds)
        headline.append(("A 1 KB call, over LiteLLM's", cpu[servers[0].name], cpu.get("LiteLLM")))
    bench.retire(*lighter)
    if "agents" in rows:
        peer = next((each for each in servers if each.name == "TensorZero"), None)
        proxy_agents.headline(await proxy_agents.turns(bench, peer) + headline)
    if "streams" in rows:
        await proxy_rows.streams(servers, arguments.rounds)
    if "latency" in rows:
        await proxy_rows.latency(servers, bench.upstream)
    if "open" in rows:  # on the gateway that has done all the rest, so that its caches are full
        await proxy_rows.open_streams(servers[0])
    bench.retire(*servers)


async def measure(bench: Bench, arguments: argparse.Namespace) -> None:
    await bench.start_upstream()
    if set(COMPARED) & set(arguments.rows):
        await compare(bench, arguments)
    for name, row in ALONE.items():
        if name in arguments.rows:
            await row(bench)
    print(f"\nAll {bench.checked_calls:,} calls that Sluiceway answered are in DuckDB, and nothing was shed.")


def program(name: str) -> str:
    """Servers start in folders of their own."""
    path = shutil.which(name) or name
    if not Path(path).is_file():
        raise argparse.ArgumentTypeError(f"{name} does not exist")
    return str(Path(path).absolute())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, (_, what) in PEERS.items():
        parser.add_argument(f"--{name}", type=program, metavar="PATH", help=what)
    usual = [row for row in (*COMPARED, *ALONE) if row not in ("translation", "mcp")]  # the longest
    parser.add_argument("--rows", nargs="+", choices=[*COMPARED, *ALONE], default=usual)
    parser.add_argument("--rounds", type=int, default=3, help="of calls and of streams")
    arguments = parser.parse_args()
    if arguments.portkey:
        enter_own_network()
    tune_process()  # the generator needs its open files, and pauses of its own would count as latency
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        uvloop.run(measure(Bench(Path(scratch), stack), arguments))


if __name__ == "__main__":
    main()
