import asyncio
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from sluiceway.gateway.pipeline.state import CallState
from sluiceway.metering.shared_limits import TRUSTED_SECONDS, SharedTraffic
from sluiceway.policy.identity import Caller
from sluiceway.policy.model import Limits
from sluiceway.store.errors import Refusal, StoreUnavailable
from sluiceway.store.store import open_store
from tests.support.site import eventually
from tests.support.upstream import Say


@pytest.fixture
def limited(replicas):
    async def start(mode="enforce", **limits):
        sites = replicas(3)
        for site in sites:
            site.policy("acme", mode=mode, limits=limits, pii={"capture": "none"})
            await site.start()
        return sites

    return start


async def statuses(sites, count, **options):
    replies = await asyncio.gather(*(sites[n % 3].chat(**options) for n in range(count)))
    return Counter(reply.status for reply in replies)


async def test_replicas_together_admit_exactly_the_requests_of_one_minute(limited, upstream):
    sites = await limited(requests_per_minute=10)
    assert await statuses(sites, 45) == {200: 10, 429: 35}
    assert len(upstream.requests) == 10
    assert 0 < float((await sites[1].chat()).headers["retry-after"]) <= 60
    assert (await sites[0].chat(key="globex-key")).status == 200
    assert await sites[0].table("SELECT tenant FROM traffic") == [("acme",)]


async def test_calls_in_flight_count_everywhere_until_they_end(limited, upstream):
    sites, gate = await limited(concurrency=2), asyncio.Event()

    async def slowly(_):
        await gate.wait()
        return Say("Done.")

    upstream.answer = slowly
    held = [asyncio.create_task(site.chat()) for site in sites[:2]]
    await eventually(lambda: upstream.open_requests == 2)
    assert await statuses(sites, 9) == {429: 9}
    gate.set()
    await asyncio.gather(*held)

    async def two_fit():
        return await statuses([sites[2]] * 3, 2) == {200: 2}

    await eventually(two_fit)


async def test_tokens_used_on_one_replica_count_on_another(limited, upstream):
    sites = await limited(tokens_per_minute=500)
    upstream.script(Say("Long.", tokens=(100, 400)))
    assert (await sites[0].chat()).status == 200
    await sites[0].stop()
    refusal = await sites[1].chat()
    assert refusal.status == 429 and "limits.tokens_per_minute" in refusal.json["error"]["message"]


async def test_an_observing_policy_only_audits_and_leaves_no_call_counted(limited):
    sites = await limited("observe", requests_per_minute=2, concurrency=1, tokens_per_minute=1)
    assert await statuses(sites, 6) == {200: 6}
    assert await sites[0].sql("FROM audit WHERE action = 'would_deny'")

    async def none_in_flight():
        return (await sites[0].table("SELECT counts FROM traffic"))[0][0].endswith(b",{}]")

    await eventually(none_in_flight)


async def test_a_flood_hardly_reaches_the_database(limited, monkeypatch):
    site = (await limited(requests_per_minute=1))[0]
    await site.chat()
    visits, apply = [], SharedTraffic._apply
    monkeypatch.setattr(SharedTraffic, "_apply", lambda *given: visits.append(1) or apply(*given))
    caller, began = Caller(tenant="acme", key=None, run_id="r"), time.monotonic()
    request = SimpleNamespace(skips_rate_limits=False)
    for _ in range(2000):
        with pytest.raises(Refusal):
            await site.gateway.limiter.limit(CallState(caller, request, None), proceed=None)
    assert 1 <= len(visits) <= 1 + (time.monotonic() - began) / TRUSTED_SECONDS


async def test_no_place_is_lost_to_a_hang_up_an_outage_or_a_dead_replica(tmp_path, postgres_url, monkeypatch):
    one = Limits(concurrency=1)
    async with open_store(tmp_path / "a", postgres_url) as a, open_store(tmp_path / "b", postgres_url) as b:
        await a.process.beat()
        here, there = SharedTraffic(a, "acme"), SharedTraffic(b, "acme")

        async def is_free():
            if await there.enter(one, regardless=False):
                return False
            there.leave(one, None, 0)
            await there.close()
            return True

        async def is_away(work):
            monkeypatch.delattr(a.db, "write")
            raise StoreUnavailable("away")

        entering = asyncio.create_task(here.enter(one, regardless=False))
        await asyncio.sleep(0)
        entering.cancel()
        await here.close()
        await eventually(is_free)

        assert await here.enter(one, regardless=False) is None
        a.db.write = is_away
        here.leave(one, None, 0)
        await eventually(is_free)

        assert await here.enter(one, regardless=False) is None
        assert not await is_free()
        await a.db.write(lambda tx: tx.run("UPDATE processes SET seen_at = seen_at - 31"))
        assert await is_free()
