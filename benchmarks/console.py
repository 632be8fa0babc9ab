"""How quickly the console answers with ten million calls recorded, and what that does to proxied calls.

    python -m benchmarks.console [--calls N] [--dir DIR] [--only WORD]

A real `sluiceway serve` is asked for each page, first alone and then while it proxies a steady stream of
calls, so that each page also has new records to load first. Each answer is checked for what it should show.
"""

import argparse
import asyncio
import contextlib
import hashlib
import shutil
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import psutil

from benchmarks.console_records import CALLS_EACH, CUSTOMER, TENANTS, USERS, bring_up_to_date, write_records
from sluiceway.store.records.base import now
from tests.support.site import ADMIN_TOKEN, Site
from tests.support.upstream import Say, Upstream

ROUNDS = 5
WAITING = 50
CALL_GAP_SECONDS = 0.02
BASELINE_SECONDS = 10
TARGET_MS = 500
REFUNDS = {"description": "Money back", "model": "fast", "instruction": "Be exact.", "approval": True}
MEMBERS = {"refunds": REFUNDS} | {f"member_{number}": {"model": "fast"} for number in range(12)}
SUPPORT = {"versions": {"v1": {"supervisor": {"model": "fast", "members": MEMBERS}}}}
BUSIEST, QUIETEST = "tenant-0", f"tenant-{TENANTS - 1}"


async def pages(site: Site, calls: int) -> dict[str, tuple[str, str]]:
    """Each page's address, and some text that it has to hold."""
    run = "run_" + hashlib.md5(str(calls // CALLS_EACH // 4 // USERS * 2 * USERS).encode()).hexdigest()[:27]
    found = (await site.request("GET", f"/console/runs?id={run}", key=ADMIN_TOKEN)).raw.decode()
    address = found.partition('href="/console/run?')[2].partition('"')[0].replace("&amp;", "&")
    return {
        "costs, all tenants": ("", QUIETEST),
        "costs, one tenant": (f"?tenant={BUSIEST}", "supervisor"),
        "costs, one agent": (f"?tenant={BUSIEST}&agent=supervisor", "member_7"),
        "chargeback CSV": ("/costs.csv", f"{QUIETEST},supervisor,member_7,model-"),
        "runs": ("/runs", "Older"),
        "runs, by tenant and route": (f"/runs?tenant={QUIETEST}&route=member_7", "Where is order"),
        "runs, failed, rare": (f"/runs?tenant={QUIETEST}&status=failed", "/console/run?"),
        "runs, still running": ("/runs?status=running", "No runs match"),
        "runs, no match": ("/runs?agent=member_1&route=member_2", "No runs match"),
        "runs, by id": (f"/runs?id={run}", "Where is order"),
        "runs, by end user": (f"/runs?tenant={BUSIEST}&user={CUSTOMER}", "Where is order"),
        "runs, by low score": (f"/runs?tenant={QUIETEST}&score=low", "/console/run?"),
        "runs, waiting": ("/runs?status=waiting", "Refund order"),
        "runs, by common words": (f"/runs?tenant={BUSIEST}&words=周一+物流", "<em>周一</em>"),
        "runs, by absent words": ("/runs?words=nowhere", "Look further back"),
        "runs, by words and end user": (f"/runs?user={CUSTOMER}&words=carrier", "<em>carrier</em>"),
        "end users": (f"/users?tenant={QUIETEST}", "customer-"),
        "end user's threads": (f"/users?user={CUSTOMER}", "Where is order"),
        "scores, by route": ("/scores", "Where is order"),
        "scores, by agent, rare": (f"/scores?tenant={QUIETEST}&by=agent&name=supervisor", "/console/run?"),
        "one run, two weeks old": (f"/run?{address}", "is on its way"),
        f"approvals, {WAITING} waiting": ("/approvals", "Refund order 0"),
        "routing, latest labels": ("/routing", "Confusion matrix"),
        "waste, all tenants": ("/waste", "Lost cache hit"),
        "waste, one tenant": (f"/waste?tenant={BUSIEST}", "member_7"),
        "graphs": ("/graphs", QUIETEST),
        "graphs, one graph": ("/graph?name=support", "supervisor → member_7"),
        "graphs, one app": (f"/app?tenant={BUSIEST}&key=web", "supervisor → member_7"),
        "graphs, a version": ("/graph/versions?name=support", "Traffic"),
        "denials": ("/denials", "allow.models"),
        "one denial": ("/denial?seq=15", "allow.models"),
        "routing, one cell": ("/routing?expected=member_7&chosen=member_7", "/console/run?"),
        "routing, whole period": ("/routing?all=1", "Confusion matrix"),
    }


async def timed(site: Site, server: psutil.Process, address: str, holds: str) -> tuple[float, float]:
    """Milliseconds on the clock, and of the server's CPU."""
    began, used = time.perf_counter(), sum(server.cpu_times()[:2])
    reply = await site.request("GET", f"/console{address}", key=ADMIN_TOKEN)
    took = 1000 * (time.perf_counter() - began), 1000 * (sum(server.cpu_times()[:2]) - used)
    if reply.status != 200 or holds not in reply.raw.decode():
        raise SystemExit(f"/console{address} gave {reply.status}, or lacks {holds!r}")
    return took


@contextlib.asynccontextmanager
async def traffic(site: Site) -> AsyncIterator[list[float]]:
    """Calls start on the clock, however slow the earlier ones are, so that a stall shows in full."""
    latencies: list[float] = []
    going = True

    async def call() -> None:
        began = time.perf_counter()
        if (await site.chat(agent="benchmark")).status != 200:
            raise RuntimeError("A proxied call failed.")
        latencies.append(1000 * (time.perf_counter() - began))

    async def keep_calling() -> None:
        while going:
            group.create_task(call())
            await asyncio.sleep(CALL_GAP_SECONDS)

    async with asyncio.TaskGroup() as group:
        group.create_task(keep_calling())
        yield latencies
        going = False


def spread(latencies: list[float]) -> tuple[float, float, float]:
    return statistics.median(latencies), statistics.quantiles(latencies, n=100)[98], max(latencies)


async def measure(site: Site, calls: int, only: str) -> None:
    server = psutil.Process(site.process.pid)
    first, _ = await timed(site, server, "", QUIETEST)
    print(f"{calls:,} calls. The first page after the start took {first:.0f} ms.")
    for number in range(WAITING):
        await site.request("POST", "/v1/runs", {"graph": "support", "input": f"Refund order {number}"})
    asked = {name: page for name, page in (await pages(site, calls)).items() if only in name}
    alone = {name: [await timed(site, server, *page) for _ in range(ROUNDS)] for name, page in asked.items()}
    async with traffic(site):
        await asyncio.sleep(3)  # the first calls load the masker
    async with traffic(site) as without:
        await asyncio.sleep(BASELINE_SECONDS)
    async with traffic(site) as beside:
        busy = {
            name: [await timed(site, server, *page) for _ in range(ROUNDS)] for name, page in asked.items()
        }
    print(f"{'ms':28}{'alone':>8}{'its CPU':>9}{'with calls':>12}{'slowest':>9}")
    for name in asked:
        wall, cpu = map(statistics.median, zip(*alone[name], strict=True))
        walls = [each for each, _ in busy[name]]
        over = "  over the target" * (statistics.median(walls) > TARGET_MS)
        print(f"{name:28}{wall:8.0f}{cpu:9.0f}{statistics.median(walls):12.0f}{max(walls):9.0f}{over}")
    print(f"\n{'proxied calls, ms':28}{'median':>8}{'p99':>9}{'slowest':>12}")
    ratios = [after / before for before, after in zip(spread(without), spread(beside), strict=True)]
    for name, row in ("no pages", spread(without)), ("pages back to back", spread(beside)), ("ratio", ratios):
        print(f"{name:28}{row[0]:8.1f}{row[1]:9.1f}{row[2]:12.1f}")


async def main(kept: Path | None, calls: int, only: str, scratch: Path) -> None:
    data = scratch / "data"
    if not (kept and kept.exists()):
        await write_records(kept or data, calls, now().replace(tzinfo=None))
    if kept:  # a copy, so that every measurement starts from the same records
        shutil.copytree(kept, data)
        await bring_up_to_date(data)
    async with Upstream() as upstream:
        site = Site(scratch / "site", upstream)
        site.configure(data=str(data.absolute()), graphs={"support": SUPPORT})
        for number in range(TENANTS):
            site.policy(f"tenant-{number}")
        upstream.answer = lambda received: Say(
            tools=[("refunds", {"task": "Pay."})] * ("tools" in received.body)
        )
        try:
            await measure(await site.spawn(), calls, only)
        finally:
            await site.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=10_000_000)
    parser.add_argument("--dir", type=Path, help="Keep the generated data here, and use it again.")
    parser.add_argument("--only", default="", help="Time only the pages with this in their name.")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(given.dir and given.dir / "data", given.calls, given.only, Path(folder)))
