"""Three a2a-sdk agents in three processes, each calling a model and the next: the example in examples/."""

import asyncio
import contextlib
import os
from decimal import Decimal
from pathlib import Path

import aiohttp

from benchmarks.ports import reserved_port
from tests.support.a2a_agents import answer_of, task_of
from tests.support.processes import python
from tests.support.site import eventually
from tests.support.upstream import Say

AGENT = Path(__file__).parents[3] / "examples" / "a2a_chain" / "agent.py"
CHAIN = ["triage", "billing", "writer"]
PER_CALL = Decimal("0.0014")


@contextlib.asynccontextmanager
async def chain(site):
    ports = {name: reserved_port() for name in CHAIN}
    site.configure(agents={name: {"url": f"http://127.0.0.1:{port}"} for name, port in ports.items()})
    await site.start()
    environment = os.environ | {"SLUICEWAY_URL": site.url}
    processes = [
        await python(AGENT, name, str(ports[name]), *CHAIN[at + 1 : at + 2], env=environment)
        for at, name in enumerate(CHAIN)
    ]

    async def are_up():
        assert all(each.returncode is None for each in processes)
        with contextlib.suppress(aiohttp.ClientError):
            for port in ports.values():
                (await site.http.get(f"http://127.0.0.1:{port}/.well-known/agent-card.json")).close()
            return True

    try:
        await eventually(are_up, 90)
        yield
    finally:
        for each in processes:
            if each.returncode is None:
                each.kill()
            await each.wait()


async def test_each_run_is_one_tree_with_one_tenant_and_one_budget(town, site, upstream):
    upstream.answer = lambda got: Say(
        got.body["messages"][-1]["content"] + ".", tokens=(1000, 200), delay=0.02
    )
    site.policy("tight", budget={"run": float(2 * PER_CALL) + 0.00001})
    site.policy("spent", budget={"run": float(2 * PER_CALL)})
    asked = [(tenant, run) for run in ("r1", "r2", "r3") for tenant in ("acme", "globex")]
    async with chain(site):
        replies = await asyncio.gather(
            *(town.send("triage", f"{t} {run}", key=f"{t}-key", run=run, user="ann") for t, run in asked)
        )
        stopped = [task_of(await town.send("triage", key=f"{t}-key")) for t in ("tight", "spent")]

    ledger = await site.calls()
    runs = {(each["tenant"], each["run_id"]): each for each in await site.sql("FROM runs")}
    for (tenant, run), reply in zip(asked, replies, strict=True):
        assert answer_of(task_of(reply)) == f"{tenant} {run}..."
        rows = [each for each in ledger if (each["tenant"], each["run_id"]) == (tenant, run)]
        names = {each["call_id"]: each["alias"] for each in rows}
        assert [
            (each["alias"], names.get(each["parent_id"]), each["agent"], each["route"]) for each in rows
        ] == [
            ("triage", None, None, "triage"),
            ("fast", "triage", "triage", "triage"),
            ("billing", "triage", "triage", "triage/billing"),
            ("fast", "billing", "billing", "triage/billing"),
            ("writer", "billing", "billing", "triage/billing/writer"),
            ("fast", "writer", "writer", "triage/billing/writer"),
        ]
        assert len({(each["trace_id"], each["user_id"]) for each in rows}) == 1
        assert runs[tenant, run]["cost_usd"] == sum(each["cost_usd"] for each in rows) == 3 * PER_CALL
        assert runs[tenant, run]["route"] == CHAIN
    assert len(runs) == 8
    await site.assert_books_balance()
    assert sum(each["cost_usd"] for each in runs.values()) == sum(each["cost_usd"] for each in ledger)

    # With a little left, the third agent's model call is refused. With nothing, the agent is not reached.
    for task in stopped:
        assert task["status"]["state"] == "TASK_STATE_FAILED"
        assert "budget.run" in task["status"]["message"]["parts"][0]["text"]
    assert [each["alias"] for each in ledger if each["tenant"] == "tight"] == [
        "triage",
        "fast",
        "billing",
        "fast",
        "writer",
    ]
    assert [each["alias"] for each in ledger if each["tenant"] == "spent"] == [
        "triage",
        "fast",
        "billing",
        "fast",
    ]
    assert len(upstream.requests) == 6 * 3 + 2 * 2
