"""Faults that take half a minute or more to play out."""

import asyncio

import pytest

from benchmarks.ports import reserved_port
from tests.support.replicas import (
    CALL_COST,
    GRAPHS,
    Model,
    are_linked,
    begin,
    every_workflow_ends_and_held_only_ids,
    outcome,
    spawn,
    table,
)
from tests.support.servers import temporal_server
from tests.support.site import eventually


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
    port, model = reserved_port(), Model(upstream)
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


@pytest.mark.slow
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
