import asyncio
import contextlib
import random
from statistics import median

import pytest

from tests.support.faults import outcomes
from tests.support.site import HELLO
from tests.support.upstream import Raw, Say, chunk, json_reply

MINUTES = 10


@pytest.mark.on_request
@pytest.mark.timeout(60 * (MINUTES + 5))
async def test_memory_and_descriptors_stay_flat_for_ten_minutes(site, upstream):
    chance = random.Random(1)

    def answer(received):
        if received.body["messages"] == HELLO:
            return Raw([chunk({"content": "Half"}), asyncio.Future()])
        faults = [json_reply({"error": "busy"}, 503), Raw([chunk({"content": "Half"})], cut=True)]
        if chance.random() < 0.05:
            return chance.choice(faults)
        return Say(received.body["messages"][0]["content"], delay=0.02)

    async def keep_hanging_up():
        body = {"model": "fast", "messages": HELLO, "stream": True}
        while not is_over.is_set():
            async with site.http.post(f"{site.url}/v1/chat/completions", json=body, headers=site.headers()):
                pass
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(is_over.wait(), 0.2)

    upstream.answer, is_over, minutes = answer, asyncio.Event(), []
    site.limits["redaction.masker.CACHE_BYTES"] = 2**20  # full within a minute, so that growth means a leak
    site.mask_and_capture()
    await site.spawn()
    async with site.traffic(callers=8, pause=0.05), asyncio.TaskGroup() as group:
        group.create_task(keep_hanging_up())
        for minute in range(1, MINUTES + 1):
            samples = [await asyncio.sleep(1, (site.megabytes(), site.descriptors())) for _ in range(60)]
            minutes.append([median(each) for each in zip(*samples, strict=True)])
            print(f"minute {minute}: {minutes[-1][0]:.0f} MB, {minutes[-1][1]:.0f} descriptors", flush=True)
        is_over.set()

    ledger = await site.reconcile()
    print(f"{len(ledger)} calls: {dict(outcomes(ledger))}")
    (memory_before, descriptors_before), (memory, descriptors) = minutes[MINUTES // 2 - 1], minutes[-1]
    assert memory < 1.1 * memory_before
    assert descriptors <= descriptors_before + 5
