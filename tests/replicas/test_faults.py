"""The kill test and the soak of tests/faults, on two replicas whose database crashes."""

import asyncio
import functools
import random

import pytest

from tests.support.faults import FaultSite, outcomes
from tests.support.site import eventually
from tests.support.soak import MINUTES, soak
from tests.support.upstream import Say

CALLERS = 8


@pytest.fixture
async def sites(tmp_path, upstream, postgres):
    first, second = made = [FaultSite(tmp_path / name, upstream) for name in ("first", "second")]
    second.answered = first.answered
    for site in made:
        site.configure(database=postgres.url)
    yield made
    await asyncio.gather(*(site.close() for site in made))


async def restart(postgres):
    await asyncio.to_thread(postgres.crash)
    await asyncio.to_thread(postgres.start)


async def reconcile(sites, unsent):
    """Also checks that every answered call has its content."""
    first, second = sites
    await eventually(lambda: not first.rows("SELECT 1 FROM open_calls UNION ALL SELECT 1 FROM unmasked"), 60)
    await second.stop()
    ledger = await first.reconcile(unsent=unsent)
    captures = "SELECT convert_from(body, 'UTF8')::json ->> 'call_id' FROM records WHERE kind = 'captures'"
    captured = [call_id for (call_id,) in first.rows(captures)]
    assert len(captured) == len(set(captured)) and set(first.answered) <= set(captured)
    print(f"{len(first.answered)} answered, {len(ledger)} in the ledger: {dict(outcomes(ledger))}")
    return ledger


@pytest.mark.slow
@pytest.mark.parametrize("kills", [2, pytest.param(20, marks=pytest.mark.on_request)])
@pytest.mark.timeout(900)
async def test_every_answered_call_is_in_the_ledger_once_after_kills_and_crashes(
    sites, postgres, upstream, kills
):
    chance = random.Random(kills)
    upstream.answer = lambda _: Say("It is on its way.", delay=chance.uniform(0, 0.02))
    for site in sites:
        site.mask_and_capture()
    await asyncio.gather(*(site.spawn() for site in sites))
    async with sites[0].traffic(CALLERS), sites[1].traffic(CALLERS):
        for kill in range(kills):
            site = sites[kill % 2]
            await site.answers_more(50)
            await restart(postgres)
            # What was answered during the outage is settled from memory, so a kill must wait for that.
            ids = "SELECT call_id FROM open_calls"
            pending = set(site.rows(ids))
            await eventually(lambda: pending.isdisjoint(site.rows(ids)), 60)  # noqa: B023 - awaited at once
            await site.answers_more(50)
            await asyncio.sleep(chance.uniform(0, 0.5))
            await site.kill()
            await site.spawn()
        await sites[0].answers_more(50)

    ledger = await reconcile(sites, unsent=3 * kills * CALLERS)
    assert set(outcomes(ledger)) <= {(200, None), (500, "abandoned"), (503, "store_unavailable")}
    assert all(row["cost_usd"] == 0 for row in ledger if row["status"] == 503)
    assert outcomes(ledger)[500, "abandoned"] <= kills * CALLERS


@pytest.mark.on_request
@pytest.mark.timeout(60 * (MINUTES + 5))
async def test_memory_and_descriptors_stay_flat_through_a_crash_each_minute(sites, postgres, upstream):
    await soak(sites, upstream, functools.partial(restart, postgres))

    await reconcile(sites, unsent=MINUTES * (CALLERS + 2))
