"""Three `serve` processes, a PostgreSQL and a Temporal. They start slowly, so one test has many parts."""

import asyncio
import signal
from collections import Counter, defaultdict
from decimal import Decimal

import psycopg
import pytest
from temporalio.client import Client, WorkflowExecutionStatus

from tests.support.environment import free_port
from tests.support.servers import OwnPostgres, temporal_server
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
GRAPHS = {"steps": {"python": "flow:steps"}, "review": {"python": "flow:review"}}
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


async def spawn(sites):
    for site in sites:
        (site.folder / "flow.py").write_text(FLOW)
        site.policy("acme", pii={"capture": "none"})
        site.policy("globex", pii={"capture": "none"}, budget={"month": float(BUDGET)})
        site.policy("initech", pii={"capture": "none"}, budget={"month": 100})
    await asyncio.gather(*(site.spawn() for site in sites))


async def are_linked(sites):
    return all([not (await site.request("GET", "/readyz")).json["failing"] for site in sites])


@pytest.fixture
def postgres():
    with OwnPostgres() as server:
        yield server


@pytest.fixture
def temporal():
    with temporal_server(free_port()) as address:
        yield address


@pytest.mark.timeout(300)
async def test_three_replicas_act_as_one_through_every_fault(postgres, temporal, replicas, upstream):
    sites, model = replicas(3, database=postgres.url, temporal=temporal, graphs=GRAPHS), Model(upstream)
    await spawn(sites)
    await eventually(lambda: are_linked(sites))
    await one_budget_is_never_overshot(sites, model)
    await a_run_paused_on_one_is_approved_on_another(sites, model)
    await runs_are_handed_out_and_approvals_time_out(sites, postgres)
    await a_database_restart_loses_nothing(sites, model, postgres)
    await runs_of_a_killed_and_a_frozen_replica_finish_elsewhere(sites, model, postgres)
    await every_workflow_ends_and_held_only_ids(temporal, lost={"killed", "frozen"})


async def one_budget_is_never_overshot(sites, model):
    roomy = {"max_tokens": 40}  # so that each hold covers the usage that the model reports
    calls = [sites[n % 3].chat("spend", key="globex-key", body=roomy) for n in range(90)]
    statuses = Counter(reply.status for reply in await asyncio.gather(*calls))
    assert set(statuses) == {200, 429}
    assert BUDGET / 2 < statuses[200] * CALL_COST <= BUDGET
    assert model.asked["spend"] == statuses[200]
    ledger = await sites[2].sql("SELECT count(*) AS calls, sum(cost_usd) AS cost FROM calls")
    assert ledger == [{"calls": statuses[200], "cost": float(statuses[200] * CALL_COST)}]


async def a_run_paused_on_one_is_approved_on_another(sites, model):
    (approval,) = (await begin(sites[0], "review", "letter")).json["approvals"]
    path = f"/v1/runs/letter/approvals/{approval['id']}"
    replies = await asyncio.gather(
        *(site.request("POST", path, {"approve": True}, key="acme-ops") for site in sites[1:])
    )
    assert [reply.json["output"] for reply in replies] == ["sent#1"] * 2
    assert (model.asked["letter draft"], model.asked["letter sent"]) == (1, 1)


async def runs_are_handed_out_and_approvals_time_out(sites, postgres):
    (approval,) = (await begin(sites[0], "review", "hurried")).json["approvals"]
    assert await outcome(sites[1], "hurried") == "too late"
    waited = "SELECT updated_at - expires_at FROM graph_runs r JOIN graph_approvals a ON a.run = r.id"
    assert table(postgres.url, f"{waited} WHERE a.id = '{approval['id']}'")[0][0] < 10  # before any sweep
    await asyncio.gather(*(begin(sites[0], "steps", f"batch-{n}", wait=False) for n in range(9)))
    assert {await outcome(sites[0], f"batch-{n}") for n in range(9)} == {"one#1 two#1 three#1"}
    assert len(table(postgres.url, "SELECT DISTINCT owner FROM graph_runs WHERE id LIKE 'batch-%'")) > 1


async def a_database_restart_loses_nothing(sites, model, postgres):
    gates = [model.hold("restart two"), *(model.hold(f"under way {n}") for n in range(3))]
    begun = await begin(sites[0], "steps", "restart", wait=False)
    calls = [
        asyncio.create_task(site.chat(f"under way {n}", key="initech-key")) for n, site in enumerate(sites)
    ]
    await eventually(
        lambda: model.asked["restart two"] and all(model.asked[f"under way {n}"] for n in range(3))
    )
    await asyncio.to_thread(postgres.crash)
    for gate in gates:
        gate.set()
    refused = await asyncio.gather(*(sites[1].chat("while away", key="initech-key") for _ in range(200)))
    replies = await asyncio.gather(*calls)
    await asyncio.to_thread(postgres.start)
    assert (begun.status, {each.status for each in refused}, model.asked["while away"]) == (200, {503}, 0)
    assert [reply.status for reply in replies] == [200] * 3
    assert (await outcome(sites[2], "restart"), model.counts("restart")) == ("one#1 two#1 three#1", [1, 1, 1])
    replies += [await site.chat("afterwards", key="initech-key") for site in sites]
    await eventually(lambda: not table(postgres.url, "SELECT 1 FROM open_calls"))
    ledger = await sites[0].sql("SELECT call_id, usage_source FROM calls WHERE tenant = 'initech'")
    expected = [(reply.headers["x-sluiceway-call"], "reported") for reply in replies]
    assert sorted(tuple(row.values()) for row in ledger) == sorted(expected)
    counters = table(
        postgres.url, "SELECT spent, held FROM spend WHERE tenant = 'initech' AND length(period) = 7"
    )
    assert counters == [(6 * CALL_COST * 10**12, 0)]


async def runs_of_a_killed_and_a_frozen_replica_finish_elsewhere(sites, model, postgres):
    killed, frozen, survivor = sites
    _, thaw = model.hold("killed two"), model.hold("frozen two")
    lost, stalled = begin(killed, "steps", "killed"), begin(frozen, "steps", "frozen")
    await eventually(lambda: model.asked["killed two"] and model.asked["frozen two"])
    await asyncio.sleep(1)  # Temporal hears of a run in the background
    await killed.kill()
    frozen.process.send_signal(signal.SIGSTOP)
    await asyncio.gather(lost, return_exceptions=True)
    for name in ("killed", "frozen"):
        assert (await outcome(survivor, name), model.counts(name)) == ("one#1 two#2 three#1", [1, 2, 1])
    written = (
        "SELECT epoch, outcome, seq, entries FROM graph_runs JOIN graph_journal ON run = id ORDER BY id, seq"
    )
    before = table(postgres.url, written)
    thaw.set()
    frozen.process.send_signal(signal.SIGCONT)
    assert (await stalled).json["output"] == "one#1 two#2 three#1"
    assert (table(postgres.url, written), model.counts("frozen")) == (before, [1, 2, 1])
    assert (await frozen.chat("awake")).status == 200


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
                timed_out.add(workflow.id.rpartition("/")[2])
    assert timed_out >= lost  # so it was Temporal that missed their holders


@pytest.mark.on_request
async def test_without_temporal_another_replica_takes_over_after_the_silence(replicas, upstream):
    (dead, alive), model = replicas(2, graphs=GRAPHS), Model(upstream)
    await spawn([dead, alive])
    model.hold("dead two")
    await begin(dead, "steps", "dead", wait=False)
    await eventually(lambda: model.asked["dead two"])
    await dead.kill()
    assert await outcome(alive, "dead") == "one#1 two#2 three#1"


@pytest.mark.on_request
async def test_runs_outlast_a_temporal_that_forgets_all_and_a_replica_that_is_stopped(replicas, upstream):
    port, model = free_port(), Model(upstream)
    leaving, staying = sites = replicas(2, temporal=f"127.0.0.1:{port}", graphs=GRAPHS)
    with temporal_server(port):
        await spawn(sites)
        (approval,) = (await begin(leaving, "review", "letter")).json["approvals"]
    await begin(leaving, "steps", "meanwhile", wait=False)
    assert await outcome(staying, "meanwhile") == "one#1 two#1 three#1"
    with temporal_server(port) as address:
        await eventually(lambda: are_linked(sites), 60)
        decision = {"approve": True, "wait": False}
        await staying.request("POST", f"/v1/runs/letter/approvals/{approval['id']}", decision, key="acme-ops")
        assert await outcome(leaving, "letter") == "sent#1"
        model.hold("moved two")
        cut_short = begin(leaving, "steps", "moved")
        await eventually(lambda: model.asked["moved two"])
        await leaving.stop()
        await asyncio.gather(cut_short, return_exceptions=True)
        assert await outcome(staying, "moved") == "one#1 two#2 three#1"
        await every_workflow_ends_and_held_only_ids(address, lost=set())


@pytest.mark.on_request
async def test_the_books_balance_after_the_database_crashes_under_load(postgres, replicas, upstream):
    sites, answered, stop = replicas(3, database=postgres.url), [], asyncio.Event()
    for site in sites:
        site.policy("acme", pii={"capture": "none"}, budget={"month": 100}, limits={"concurrency": 50})
        await site.start()

    async def keep_calling(site):
        while not stop.is_set():
            reply = await site.chat(body={"max_tokens": 40})
            assert reply.status in (200, 503)
            if reply.status == 200:
                answered.append(reply.headers["x-sluiceway-call"])

    async def more_are_answered():
        enough = len(answered) + 30
        await eventually(lambda: len(answered) > enough, 60)

    callers = asyncio.gather(*(keep_calling(site) for site in sites * 4))
    for _ in range(5):
        await more_are_answered()
        await asyncio.to_thread(postgres.crash)
        await asyncio.to_thread(postgres.start)
    await more_are_answered()
    stop.set()
    await callers
    await sites[0].assert_books_balance()
    charged = await sites[1].sql("SELECT call_id, cost_usd FROM calls WHERE cost_usd > 0")
    assert sorted(tuple(row.values()) for row in charged) == [(each, CALL_COST) for each in sorted(answered)]
    assert len(upstream.requests) == len(answered)
    await eventually(lambda: table(postgres.url, "SELECT counts FROM traffic")[0][0].endswith(b",{}]"))


async def test_without_temporal_a_command_resumes_only_a_dead_replicas_runs(replicas, upstream):
    (dead, alive), model = replicas(2, graphs=GRAPHS), Model(upstream)
    await spawn([dead, alive])
    _, gate = model.hold("dead two"), model.hold("alive two")
    lost, kept = begin(dead, "steps", "dead"), begin(alive, "steps", "alive")
    await eventually(lambda: model.asked["dead two"] and model.asked["alive two"])
    await dead.kill()
    await asyncio.gather(lost, return_exceptions=True)
    resumed = (await alive.cli("resume", "--silence", 3, "--json")).json
    assert resumed == [{"tenant": "acme", "run": "dead", "graph": "steps", "status": "done", "reason": None}]
    gate.set()
    assert (await kept).json["output"] == "one#1 two#1 three#1"
    assert (model.counts("dead"), model.counts("alive")) == ([1, 2, 1], [1, 1, 1])
