"""Steady traffic with failing providers and callers who hang up, under which nothing may grow."""

import asyncio
import contextlib
import random
from statistics import median

from tests.support.site import HELLO
from tests.support.upstream import Raw, Say, chunk, json_reply

MINUTES = 10
CACHES = (
    "gateway.llm.slices.REMEMBERED_BYTES",
    "redaction.masker.SCANS_BYTES",
    "redaction.masker.OPENINGS_BYTES",
    "redaction.masker.SENT_BYTES",
    "redaction.masker.TEXTS_BYTES",
    "redaction.redactor.RECALLED_BYTES",
    "redaction.vault.MEMORY_BYTES",
    "redaction.vault.LONE_CALL_BYTES",
)
SMALL_CACHES = dict.fromkeys(CACHES, 2**19) | {"redaction.capture.REMEMBERED_MESSAGES": 500}
"""Soon full, so that growth means a leak."""


async def soak(sites, upstream, each_minute=None):
    chance = random.Random(1)

    def answer(received):
        if received.body["messages"] == HELLO:
            return Raw([chunk({"content": "Half"}), asyncio.Future()])
        faults = [json_reply({"error": "busy"}, 503), Raw([chunk({"content": "Half"})], cut=True)]
        if chance.random() < 0.05:
            return chance.choice(faults)
        return Say(received.body["messages"][0]["content"], delay=0.02)

    async def keep_hanging_up(site):
        body = {"model": "fast", "messages": HELLO, "stream": True}
        while not is_over.is_set():
            async with site.http.post(f"{site.url}/v1/chat/completions", json=body, headers=site.headers()):
                pass
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(is_over.wait(), 0.2)

    def sample():
        return sum(site.megabytes() for site in sites), sum(site.descriptors() for site in sites)

    upstream.answer, is_over, minutes = answer, asyncio.Event(), []
    async with contextlib.AsyncExitStack() as stack, asyncio.TaskGroup() as group:
        for site in sites:
            site.limits |= SMALL_CACHES
            site.mask_and_capture()
            await site.spawn()
            await stack.enter_async_context(site.traffic(callers=8 // len(sites), pause=0.05, tagged=True))
            group.create_task(keep_hanging_up(site))
        for minute in range(1, MINUTES + 1):
            if each_minute:
                await each_minute()
            samples = [await asyncio.sleep(1, sample()) for _ in range(60)]
            minutes.append([median(each) for each in zip(*samples, strict=True)])
            print(f"minute {minute}: {minutes[-1][0]:.0f} MB, {minutes[-1][1]:.0f} descriptors", flush=True)
        is_over.set()

    (memory_before, descriptors_before), (memory, descriptors) = minutes[MINUTES // 2 - 1], minutes[-1]
    assert memory < 1.1 * memory_before
    assert descriptors <= descriptors_before + 5 * len(sites)
