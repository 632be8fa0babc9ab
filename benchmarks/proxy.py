"""CPU, added latency, memory and start-up time of the proxy, beside LiteLLM, in interleaved rounds.

    uv venv /tmp/litellm && uv pip install -p /tmp/litellm 'litellm[proxy]'
    python -m benchmarks.proxy --litellm /tmp/litellm/bin/litellm

CPU is that of a gateway's whole process tree, counted until it has masked and loaded what it recorded.
"""

import argparse
import asyncio
import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp
import psutil
import uvloop

from benchmarks.traffic import MODEL, send
from sluiceway.gateway.upkeep import LOAD_SECONDS
from sluiceway.policy.identity import key_digest
from sluiceway.policy.registry import PolicyFolder

CONNECTIONS = 32
LITELLM_OFFLINE = (
    "MODEL_COST_MAP",
    "ANTHROPIC_BETA_HEADERS",
    "AUTOROUTER_PRESETS",
    "BLOG_POSTS",
    "POLICY_TEMPLATES",
)
NO_CAPTURE = {"pii": {"capture": "none"}}
EVERYTHING_ON = {"budget": {"day": 1000, "month": 9000}, "limits": {"requests_per_minute": 10**6}}


@dataclass
class Contender:
    name: str
    url: str
    process: psutil.Process
    keys: list[str]
    requests: int
    ready_seconds: float = 0
    cpu: list[float] = field(default_factory=list)
    latency: list[float] = field(default_factory=list)

    def tree(self) -> list[psutil.Process]:
        return [self.process, *self.process.children(recursive=True)]

    def cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:4]) for each in self.tree())


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextlib.contextmanager
def started(command: list[str], folder: Path | None = None, **environment: str) -> Iterator[psutil.Process]:
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        command, cwd=folder, env=os.environ | environment, stdout=quiet, stderr=quiet
    ) as process:
        try:
            yield psutil.Process(process.pid)
        finally:
            process.terminate()


def sluiceway_folder(folder: Path, upstream: str, tenants: int, rules: dict[str, object]) -> list[str]:
    (folder / "policies").mkdir(parents=True)
    config = {
        "upstreams": {"u": {"base_url": f"{upstream}/v1", "api_key": "sk-canned"}},
        "models": {"*": {"upstream": "u"}},
    }
    (folder / "sluiceway.yaml").write_text(json.dumps(config))
    (folder / "policies" / "_defaults.yaml").write_text(json.dumps({"allow": {"models": ["*"]}} | rules))
    keys = [f"key-{number}" for number in range(tenants)]
    for key in keys:
        policy = f"tenant: tenant-{key}\nkeys:\n  - {{name: web, sha256: '{key_digest(key)}'}}\n"
        (folder / "policies" / f"{key}.yaml").write_text(policy)
    return keys


async def until_ready(contender: Contender, began: float) -> None:
    while time.monotonic() - began < 180 and contender.process.status() != psutil.STATUS_ZOMBIE:
        with contextlib.suppress(aiohttp.ClientConnectionError):
            await send(contender.url, contender.keys, 1, 1)
            contender.ready_seconds = time.monotonic() - began
            return
        await asyncio.sleep(0.02)
    raise SystemExit(f"{contender.name} did not start.")


async def measure(arguments: argparse.Namespace, scratch: Path, stack: contextlib.ExitStack) -> None:
    contenders: list[Contender] = []

    async def enter(
        name: str, command: list[str], keys: list[str], count: int, folder: Path | None = None, **env: str
    ) -> None:
        port, began = free_port(), time.monotonic()
        process = stack.enter_context(started([*command, str(port)], folder, **env))
        contenders.append(Contender(name, f"http://127.0.0.1:{port}", process, keys, count))
        await until_ready(contenders[-1], began)
        await send(contenders[-1].url, keys, max(len(keys), count // 10), CONNECTIONS)

    await enter("upstream", [sys.executable, "-m", "benchmarks.traffic"], ["none"], 1000)
    upstream = contenders.pop()
    variants = [
        ("capture: none", 1, NO_CAPTURE),
        ("the same, 1,000 tenants", 1000, NO_CAPTURE),
        ("budget, limit and capture", 1, EVERYTHING_ON),
    ]
    for number, (name, tenants, rules) in enumerate(variants):
        keys = sluiceway_folder(folder := scratch / str(number), upstream.url, tenants, dict(rules))
        serve = [sys.executable, "-m", "sluiceway", "serve", "--port"]
        await enter(f"Sluiceway, {name}", serve, keys, arguments.requests, folder)
    if arguments.litellm:
        parameters = {"model": f"openai/{MODEL}", "api_base": f"{upstream.url}/v1", "api_key": "sk-canned"}
        config = {"model_list": [{"model_name": MODEL, "litellm_params": parameters}]}
        (scratch / "litellm.yaml").write_text(json.dumps(config))
        offline = {f"LITELLM_LOCAL_{name}": "True" for name in LITELLM_OFFLINE} | {
            "LITELLM_TELEMETRY_DISABLED": "True"
        }
        command = [arguments.litellm, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port"]
        key = "sk-" + os.urandom(24).hex()
        await enter(
            "LiteLLM", command, [key], arguments.requests // 10, scratch, LITELLM_MASTER_KEY=key, **offline
        )
    await asyncio.sleep(LOAD_SECONDS + 1)

    for _ in range(arguments.rounds):
        for each in contenders:
            before = each.cpu_seconds()
            await send(each.url, each.keys, each.requests, CONNECTIONS)
            await asyncio.sleep(LOAD_SECONDS + 1 if each.name.startswith("Sluiceway") else 0.5)
            each.cpu.append((each.cpu_seconds() - before) / each.requests)
        for each in (upstream, *contenders):
            each.latency += await send(each.url, each.keys, each.requests // 10, 1)
        await asyncio.sleep(LOAD_SECONDS + 1)
    report(contenders, statistics.median(upstream.latency))
    began = time.perf_counter()
    tenants = len(PolicyFolder(scratch / "1" / "policies").load().by_tenant)
    print(f"\n{tenants} policies load in {time.perf_counter() - began:.2f} s.")


def report(contenders: list[Contender], direct: float) -> None:
    last = statistics.median(contenders[-1].cpu)
    print(f"| Gateway | CPU µs (range) | Against {contenders[-1].name} | Added p50 ms | RSS MB | Ready s |")
    print("|---|---|---|---|---|---|")
    for each in contenders:
        cpu = statistics.median(each.cpu)
        cells = [
            each.name,
            f"{cpu * 1e6:.0f} ({min(each.cpu) * 1e6:.0f}–{max(each.cpu) * 1e6:.0f})",
            f"1/{last / cpu:.1f}",
            f"{(statistics.median(each.latency) - direct) * 1e3:.2f}",
            f"{sum(process.memory_info().rss for process in each.tree()) / 1e6:.0f}",
            f"{each.ready_seconds:.1f}",
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--litellm", help="the litellm command, in an environment of its own")
    parser.add_argument("--requests", type=int, default=10_000, help="in each round; LiteLLM gets a tenth")
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as temporary, contextlib.ExitStack() as processes:
        uvloop.run(measure(parser.parse_args(), Path(temporary), processes))
