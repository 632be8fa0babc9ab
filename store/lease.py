"""Keeping a process's copy of some rows current, with no message between processes and no common clock.

A process trusts what it last read for `LEASE_SECONDS`, and whoever makes a change waits that long before
answering. So a change holds everywhere by then.
"""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable

LEASE_SECONDS = 0.04


class Lease:
    def __init__(self, read: Callable[[], Awaitable[None]]) -> None:
        self._read = read
        self._read_at = -math.inf
        self._reading: asyncio.Task[None] | None = None

    async def catch_up(self) -> None:
        """Put in force every change that was answered before now. Callers share one read."""
        oldest = time.monotonic() - LEASE_SECONDS
        while self._read_at <= oldest:
            if self._reading is None or self._reading.done():
                self._reading = asyncio.create_task(self._renew())
            await asyncio.shield(self._reading)

    async def _renew(self) -> None:
        began = time.monotonic()
        await self._read()
        self._read_at = began


async def outlast_leases() -> None:
    """Call it between making a change and answering."""
    deadline = time.monotonic() + LEASE_SECONDS
    while (left := deadline - time.monotonic()) > 0:  # a loop's timer may be early
        await asyncio.sleep(left + 0.001)
