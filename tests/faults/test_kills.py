import asyncio
import random

import pytest

from tests.support.faults import outcomes
from tests.support.site import eventually
from tests.support.upstream import Say

CALLERS = 16


@pytest.mark.parametrize("kills", [1, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.timeout(900)
async def test_every_answered_call_is_in_the_ledger_once_after_kills_under_load(site, upstream, kills):
    chance = random.Random(kills)
    upstream.answer = lambda _: Say("It is on its way.", delay=chance.uniform(0, 0.02))
    site.limits["gateway.upkeep.LOAD_SECONDS"] = 0.05  # so that kills fall inside DuckDB's loads too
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
