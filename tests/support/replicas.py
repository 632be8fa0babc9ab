"""Graphs, a model and look-ups for tests of several `serve` processes."""

import asyncio
from collections import Counter, defaultdict
from decimal import Decimal

import psycopg
from temporalio.client import Client, WorkflowExecutionStatus

from tests.support.site import eventually
from tests.support.upstream import Say

FLOW = """
from sluiceway import Context, Expired, Graph, Text, node

@node(writes="output")
async def three_calls(input: str, ctx: Context) -> str:
    return " ".join([await ctx.chat("fast", f"{input} {step}") for step in ("one", "two", "three")])

@node(writes="output")
async def reviewed(input: str, ctx: Context) -> str:
    draft = await ctx.chat("fast", f"{input} draft")
    try:
        await ctx.approve("Send it?", {"draft": draft}, seconds=1 if "hurried" in input else None)
    except Expired:
        return "too late"
    return await ctx.chat("fast", f"{input} sent")

steps, review = Graph(Text, three_calls), Graph(Text, reviewed)
"""
GRAPHS = {"steps": {"python": "replica_flow:steps"}, "review": {"python": "replica_flow:review"}}
CALL_COST = Decimal("0.00014")
BUDGET = Decimal("0.005")
PRIVATE = "private-words"


class Model:
    """Answers with a prompt's last word and how often it has been asked. It can hold a first answer back."""

    def __init__(self, upstream):
        self.asked = Counter()
        self._gates = defaultdict(asyncio.Event)
        upstream.answer = self._answer

    def hold(self, prompt):
        return self._gates[prompt]

    async def _answer(self, received):
        prompt = received.body["messages"][-1]["content"].removeprefix(f"{PRIVATE} ")
        times = self.asked[prompt] = self.asked[prompt] + 1
        if times == 1 and prompt in self._gates:
            await self._gates[prompt].wait()
        return Say(f"{prompt.split()[-1]}#{times}", delay=0.02)

    def counts(self, name):
        return [self.asked[f"{name} {step}"] for step in ("one", "two", "three")]


def table(url, query):
    with psycopg.connect(url) as connection:
        return connection.execute(query).fetchall()


def begin(site, graph, name, **options):
    body = {"graph": graph, "input": f"{PRIVATE} {name}", **options}
    return asyncio.ensure_future(site.request("POST", "/v1/runs", body, run=name))


async def outcome(site, name):
    async def ended():
        run = (await site.request("GET", f"/v1/runs/{name}")).json
        await asyncio.sleep(0.1)
        return run if run.get("status") in ("done", "failed") else None

    run = await eventually(ended, 60)
    return run["output"] or run


def furnish(site):
    (site.folder / "replica_flow.py").write_text(FLOW)
    site.policy("acme", pii={"capture": "none"})
    site.policy("globex", pii={"capture": "none"}, budget={"month": float(BUDGET)})
    site.policy("initech", pii={"capture": "none"}, budget={"month": 100})
    return site


async def spawn(sites):
    await asyncio.gather(*(furnish(site).spawn() for site in sites))


async def are_linked(sites):
    return all([not (await site.request("GET", "/readyz")).json["failing"] for site in sites])


async def temporal_follows(temporal, runs):
    """Wait until each run's holder has picked its activity up."""
    client = await Client.connect(temporal)

    async def are_followed():
        followed = set()
        async for workflow in client.list_workflows("ExecutionStatus = 'Running'"):
            pending = (
                await client.get_workflow_handle(workflow.id).describe()
            ).raw_description.pending_activities
            if any(
                each.activity_type.name == "advance" and each.last_started_time.seconds for each in pending
            ):
                followed.add(workflow.id.split("/")[2])
        return runs <= followed

    await eventually(are_followed)


async def every_workflow_ends_and_held_only_ids(temporal, lost):
    client = await Client.connect(temporal)

    async def all_ended():
        found = [each async for each in client.list_workflows()]
        await asyncio.sleep(0.2)
        return all(each.status == WorkflowExecutionStatus.COMPLETED for each in found) and found

    timed_out = set()
    for workflow in await eventually(all_ended, 40):
        history = await client.get_workflow_handle(workflow.id, run_id=workflow.run_id).fetch_history()
        stored = b"".join(event.SerializeToString() for event in history.events)
        assert b"acme" in stored and PRIVATE.encode() not in stored and b"#1" not in stored
        for event in history.events:
            if event.activity_task_timed_out_event_attributes.scheduled_event_id:
                timed_out.add(workflow.id.split("/")[2])
    assert timed_out >= lost  # so it was Temporal that missed their holders
