import asyncio
import contextlib
import random

import aiohttp
import pytest

from sluiceway.store.store import open_store
from tests.support.faults import BUDGET, outcomes
from tests.support.site import eventually
from tests.support.upstream import Say

CALLERS = 16


@pytest.mark.parametrize("kills", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
async def test_every_answered_call_is_in_the_ledger_once_after_kills_under_load(site, upstream, kills):
    chance = random.Random(kills)
    upstream.answer = lambda _: Say("It is on its way.", delay=chance.uniform(0, 0.02))
    site.limits["gateway.app.jobs.LOAD_SECONDS"] = 0.05  # so that kills fall inside DuckDB's loads too
    site.mask_and_capture()
    await site.spawn()
    async with site.traffic(CALLERS):
        for _ in range(kills):
            await site.answers_more(50)
            await asyncio.sleep(chance.uniform(0, 0.5))
            await eventually(lambda: upstream.open_requests > 2)  # so that each kill abandons some
            await site.kill()
            await site.spawn()
        await site.answers_more(50)

    ledger = await site.reconcile(unsent=kills * CALLERS)
    abandoned = [row for row in ledger if row["error"] == "abandoned"]
    assert set(outcomes(ledger)) == {(200, None), (500, "abandoned")}
    assert all(row["cost_usd"] > 0 and row["usage_source"] == "estimated" for row in abandoned)
    assert len(ledger) - len(site.answered) <= kills * CALLERS
    print(
        f"{kills} kills: {len(site.answered)} answered, {len(upstream.requests)} reached the upstream,"
        f" {len(ledger)} in the ledger, {len(abandoned)} of them abandoned"
    )


@pytest.mark.slow
async def test_every_answered_call_has_its_messages_after_kills_under_load(site, database_url, monkeypatch):
    monkeypatch.setenv("SLUICEWAY_SECRET", "shared by all who use the database")
    site.configure(database=database_url)
    site.mask_and_capture()
    asked = {}

    async def converse(user):
        history = []
        with contextlib.suppress(aiohttp.ClientError):
            while True:
                history.append({"role": "user", "content": f"Turn {len(asked)} of {user}"})
                body = {"messages": history, "max_tokens": 50, "stream": len(history) % 2 == 0}
                reply = await site.chat(body=body, user=user)
                assert reply.status == 200
                asked[reply.headers["x-sluiceway-call"]] = [each["content"] for each in history]

    for kill in range(2):
        await site.spawn()
        talking = asyncio.gather(*(converse(f"user-{kill}-{number}") for number in range(4)))
        enough = len(asked) + 60
        await eventually(lambda enough=enough: len(asked) >= enough, 60)
        await site.kill()
        await talking
    await site.spawn()

    async with open_store(site.data, database_url) as store:

        async def is_masked():
            return not await store.db.read(lambda tx: tx.one("SELECT 1 FROM unmasked"))

        await eventually(is_masked, 60)
        messages = await store.warehouse.rows("SELECT digest, body ->> 'content' AS said FROM messages")
        captures = await store.warehouse.rows("SELECT call_id, request || reply AS sent FROM captures")
    said = {row["digest"]: row["said"] for row in messages}
    stored = {row["call_id"]: [said[each] for each in row["sent"]] for row in captures}
    assert len(stored) == len(captures)
    assert {call: stored.get(call) for call in asked} == {call: [*asked[call], "Hello."] for call in asked}


@pytest.mark.slow
@pytest.mark.parametrize("site", [2], indirect=True)
async def test_the_books_balance_after_each_worker_in_turn_is_killed_under_load(site, upstream):
    upstream.answer = lambda _: Say("It is on its way.", delay=0.02)
    site.limits["gateway.app.jobs.LOAD_SECONDS"] = 0.05
    site.mask_and_capture()
    site.policy("acme", budget=BUDGET, limits={"concurrency": CALLERS, "requests_per_minute": 10**6})
    await site.spawn()
    port = int(site.url.rpartition(":")[2])

    def has_callers(worker):
        return any(each.laddr.port == port for each in worker.net_connections("tcp"))

    for _ in range(4):
        oldest = min(site.serving_processes(), key=lambda each: (each.create_time(), each.pid))
        await site.http.close()  # the connections that are open would all stay with the survivor
        site.http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))
        async with site.traffic(CALLERS):
            await site.answers_more(30)
            await eventually(lambda oldest=oldest: has_callers(oldest))
            oldest.kill()
            await eventually(lambda oldest=oldest: oldest not in site.serving_processes())
            await eventually(lambda: sum(map(has_callers, site.serving_processes())) == 2, 60)

    assert set(outcomes(await site.reconcile(unsent=4 * CALLERS))) == {(200, None), (500, "abandoned")}
