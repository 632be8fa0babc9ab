"""Three `serve` processes, a PostgreSQL and a Temporal. They start slowly, so one test has many parts."""

import asyncio
import signal
from collections import Counter

import pytest

from benchmarks.ports import reserved_port
from tests.support.replicas import (
    BUDGET,
    CALL_COST,
    GRAPHS,
    Model,
    are_linked,
    begin,
    every_workflow_ends_and_held_only_ids,
    furnish,
    outcome,
    spawn,
    table,
    temporal_follows,
)
from tests.support.servers import temporal_server
from tests.support.site import eventually


@pytest.fixture
def temporal():
    with temporal_server(reserved_port()) as address:
        yield address


@pytest.mark.slow
@pytest.mark.timeout(300)
async def test_three_replicas_act_as_one_through_every_fault(postgres, temporal, replicas, upstream):
    sites, model = replicas(3, database=postgres.url, temporal=temporal, graphs=GRAPHS), Model(upstream)
    await spawn(sites)
    await eventually(lambda: are_linked(sites))
    await one_budget_is_never_overshot(sites, model)
    await a_run_paused_on_one_is_approved_on_another(sites, model)
    await runs_are_handed_out_and_approvals_time_out(sites, postgres)
    await a_database_restart_loses_nothing(sites, model, postgres)
    await runs_of_a_killed_and_a_frozen_replica_finish_elsewhere(sites, model, postgres, temporal)
    await every_workflow_ends_and_held_only_ids(temporal, lost={"killed", "frozen"})


async def one_budget_is_never_overshot(sites, model):
    roomy = {"max_tokens": 40}  # so that each hold covers the usage that the model reports
    calls = [sites[n % 3].chat("spend", key="globex-key", body=roomy) for n in range(90)]
    statuses = Counter(reply.status for reply in await asyncio.gather(*calls))
    assert set(statuses) == {200, 429}
    assert BUDGET / 2 < statuses[200] * CALL_COST <= BUDGET
    assert model.asked["spend"] == statuses[200]
    ledger = await sites[2].sql("SELECT count(*) AS calls, sum(cost_usd) AS cost FROM calls")
    assert [(row["calls"], float(row["cost"])) for row in ledger] == [
        (statuses[200], float(statuses[200] * CALL_COST))
    ]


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


async def runs_of_a_killed_and_a_frozen_replica_finish_elsewhere(sites, model, postgres, temporal):
    killed, frozen, survivor = sites
    _, thaw = model.hold("killed two"), model.hold("frozen two")
    lost, stalled = begin(killed, "steps", "killed"), begin(frozen, "steps", "frozen")
    await eventually(lambda: model.asked["killed two"] and model.asked["frozen two"])
    await temporal_follows(temporal, {"killed", "frozen"})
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


async def test_in_one_process_three_replicas_share_a_budget_and_a_paused_run(replicas, upstream):
    sites, model = replicas(3, graphs=GRAPHS), Model(upstream)
    for site in sites:
        await furnish(site).start()
    await one_budget_is_never_overshot(sites, model)
    await a_run_paused_on_one_is_approved_on_another(sites, model)


async def test_without_temporal_a_command_recovers_only_a_dead_replicas_runs(replicas, upstream):
    (dead, alive), model = replicas(2, graphs=GRAPHS), Model(upstream)
    await asyncio.gather(furnish(dead).spawn(), furnish(alive).start())
    _, gate = model.hold("dead two"), model.hold("alive two")
    lost, kept = begin(dead, "steps", "dead"), begin(alive, "steps", "alive")
    await eventually(lambda: model.asked["dead two"] and model.asked["alive two"])
    await dead.kill()
    await asyncio.gather(lost, return_exceptions=True)
    resumed = (await alive.cli("recover", "--silence", 3, "--json")).json
    assert resumed == [{"tenant": "acme", "run": "dead", "graph": "steps", "status": "done", "reason": None}]
    gate.set()
    assert (await kept).json["output"] == "one#1 two#1 three#1"
    assert (model.counts("dead"), model.counts("alive")) == ([1, 2, 1], [1, 1, 1])
