"""The pages read summaries of all but the latest records. They must show what the records themselves do."""

import random
from datetime import timedelta
from decimal import Decimal
from urllib.parse import parse_qs, urlsplit

import pytest

from sluiceway.evals.costs import cost_rows
from sluiceway.evals.trajectory import trajectory
from sluiceway.gateway.admin.console import routing, waterfall
from sluiceway.policy.erasure import erase
from sluiceway.store.deleting import purge
from sluiceway.store.records.base import Purge, append, new_id, now
from sluiceway.store.records.calls import Call
from sluiceway.store.records.content import Capture
from sluiceway.store.records.labels import Label
from sluiceway.store.records.runs import RunUpdate
from tests.evals.recording import message, record
from tests.support.site import eventually

PART = 2**18
PARTS = 10
SKIP = f"UPDATE records SET seq = (seq / {PART} + 1) * {PART} WHERE seq = (SELECT max(seq) FROM records)"


async def skip_to_next_part(store):
    await store.db.write(lambda tx: tx.run(SKIP))


@pytest.fixture
async def history(desk):
    """Runs in ten parts of the file. Some go on in later parts, and tenants share ids."""
    store, chance, graphs = desk.gateway.store, random.Random(9), {}
    for part in range(PARTS):
        records, began = [], now() - timedelta(days=PARTS - part)
        for at in range(60):
            number = chance.randrange(25 * (part + 1)) if at % 5 == 0 else 25 * part + chance.randrange(25)
            run = {"tenant": chance.choice(["acme", "globex"]), "run_id": f"r{number}"}
            moment, route = began + timedelta(minutes=7 * at), chance.choice(["shipping", "refunds", "rare"])
            call = Call(
                **run,
                call_id=f"c{part}-{at}",
                agent=chance.choice(["a", "b", None]),
                route=route,
                status=chance.choice([200] * 4 + [502]),
                input_tokens=at,
                cost_usd=chance.choice([None, Decimal(at) / 1000, Decimal(900_000)]),
                started_at=moment,
            )
            records += [call, Label(**run, expected=["shipping"], source="feedback", labelled_at=moment)]
            if number % 2:
                status = chance.choice(["running", "waiting", "done", "failed", "cancelled"])
                started = graphs.setdefault(str(run), moment)
                records.append(
                    RunUpdate(
                        **run, graph="g", status=status, route=[route], started_at=started, updated_at=moment
                    )
                )
        await store.db.write(lambda tx: append(tx, records))  # noqa: B023 - it is awaited here
        if part < PARTS - 1:
            await skip_to_next_part(store)
    assert await desk.sql("SELECT part_of(before_seq) AS parts FROM summarised") == [{"parts": PARTS - 1}]
    return desk


async def test_paging_finds_each_matching_run_exactly_once(history):
    has_call = "(tenant, run_id) IN (SELECT (tenant, run_id) FROM calls WHERE {})".format
    for query, condition in {
        "": "true",
        "tenant=globex&graph=g": "tenant = 'globex' AND graph = 'g'",
        "agent=(none)&route=rare": has_call("agent IS NULL AND route = 'rare'"),
        "status=failed&agent=a": "status = 'failed' AND " + has_call("agent = 'a'"),
        **{f"status={each}": f"status = '{each}'" for each in ("running", "waiting", "done", "cancelled")},
    }.items():
        listed, following = [], [f"/console/runs?{query}"]
        while following:
            page = await history.admin.get(following[0])
            asked = [parse_qs(urlsplit(each).query) for each in page.links("/console/run?")]
            listed += [(each["tenant"][0], each["id"][0]) for each in asked]
            following = [each["href"] for _, each in page.elements if each.get("rel") == "next"]
        wanted = await history.sql(f"SELECT tenant, run_id FROM runs WHERE {condition} ORDER BY ALL")
        assert wanted
        assert sorted(listed) == [tuple(row.values()) for row in wanted], query


async def test_summarised_costs_and_runs_equal_the_records(history):
    store, by = history.gateway.store, ["day", "tenant", "agent", "route"]
    off_the_hour = now().replace(year=2020, minute=30, tzinfo=None)
    summarised, raw = await cost_rows(store, by), await cost_rows(store, by, since=off_the_hour)
    assert sorted(map(str, summarised)) == sorted(map(str, raw))
    assert sum(row["calls"] for row in summarised) == 60 * PARTS

    for row in await history.sql("FROM runs ORDER BY updated_at - started_at DESC LIMIT 3"):
        found = await trajectory(store, row["run_id"], row["tenant"])
        assert (found.run, len(found.hops)) == (row, row["calls"])

    [wanted] = await history.sql(
        """SELECT count(*) AS runs, avg((route = ['shipping'])::INT) AS right
        FROM runs WHERE status <> 'running' """
    )
    whole = (await history.admin.get("/console/routing?all=1")).text
    assert f"Whole route right {wanted['right']:.1%}" in whole
    assert f"Labelled runs {wanted['runs']} " in whole
    assert PARTS > routing.PARTS_READ + 1
    latest = (await history.admin.get("/console/routing")).text
    since = latest.partition("cover the runs since ")[2][:19]
    [left] = await history.sql(
        f"SELECT count(*) AS runs FROM runs WHERE status <> 'running' AND started_at >= '{since}'"
    )
    assert left["runs"] < wanted["runs"]
    assert f"Labelled runs {left['runs']} " in latest


async def test_a_message_stored_long_before_its_run_is_found_until_it_is_purged(desk, monkeypatch):
    store, ids = desk.gateway.store, {"tenant": "acme", "run_id": "late"}
    await record(store, message("d", '"Be kind."'))
    for at in range(3):
        call = Call(**ids, call_id=f"c{at}", model=f"model-{at}", started_at=now())
        records = [Capture(**ids, call_id=call.call_id, request=["d"], reply=[]), call]
        await store.db.write(lambda tx: append(tx, records))  # noqa: B023 - it is awaited here
        await skip_to_next_part(store)
    monkeypatch.setattr(waterfall, "ROWS", 2)
    text = (await desk.admin.get("/console/run?tenant=acme&id=late")).text
    assert ("Be kind." in text, "model-1" in text, "model-2" in text) == (True, True, False)
    assert "These are the first 2 hops." in text

    await purge(store.db, Purge(tenant="acme", tables=["messages"]))
    text = (await desk.admin.get("/console/run?tenant=acme&id=late")).text
    assert ("Be kind." in text, "Calls 3" in text) == (False, True)


async def test_a_thread_is_whole_across_summaries_and_erasure_clears_its_hashes(desk):
    store = desk.gateway.store
    for text in "Where is A1?", "And A2?":
        await desk.request("POST", "/v1/runs", {"graph": "support", "input": text, "thread": "t"}, user="ada")
        await desk.gateway.redactor.flush()
        await skip_to_next_part(store)
    assert (
        "t 2 turns $0.000840 Where is A1?"
        in (await desk.admin.get("/console/users?tenant=acme&user=ada")).text
    )
    hashes = "SELECT user_id FROM run_places WHERE coalesce(turn_key, context_key) IS NOT NULL"
    user_id = (await desk.sql(hashes))[0]["user_id"]

    await erase(store, "acme", "ada")
    assert await desk.sql(hashes) == []
    page = await desk.admin.get(f"/console/users?user={user_id}")
    assert (page.status, "A1?" in page.text) == (200, False)


async def test_a_crowded_process_puts_off_two_summaries_and_its_figures_stay_whole(site, monkeypatch):
    monkeypatch.setattr("sluiceway.gateway.app.jobs.LOAD_SECONDS", 0.05)
    monkeypatch.setattr("sluiceway.gateway.app.jobs.CROWDED_CALLS", 0)
    await site.start()
    store = site.gateway.store
    await eventually(lambda: store.warehouse.is_crowded)

    async def summarised_after_a_part():
        call = Call(tenant="acme", run_id="r", call_id=new_id("call"), started_at=now())

        def skip(tx):
            append(tx, [call])
            tx.run(SKIP)

        await store.db.write(skip)
        return (await site.sql("SELECT part_of(before_seq) AS parts FROM summarised"))[0]["parts"]

    assert [await summarised_after_a_part() for _ in range(3)] == [0, 0, 1]
    assert [row["calls"] for row in await cost_rows(store, ["tenant"])] == [3]
    monkeypatch.setattr("sluiceway.gateway.app.jobs.CROWDED_CALLS", 1)
    await eventually(lambda: not store.warehouse.is_crowded)
    assert await summarised_after_a_part() == 4
