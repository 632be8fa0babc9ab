"""Applying a tenant's rate limits to a call."""

import contextlib
from collections import defaultdict
from collections.abc import AsyncIterator

from sluiceway.metering.limits import Traffic
from sluiceway.policy.authority import Authority
from sluiceway.policy.identity import Caller


class Slot:
    """One call's place under the limits."""

    def __init__(self, authority: Authority, caller: Caller, traffic: Traffic) -> None:
        self.used_tokens = 0
        """Set by the caller before it leaves."""
        self.token_limit = authority.policy(caller.tenant).limits.tokens_per_minute
        self._authority = authority
        self._caller = caller
        self._traffic = traffic
        self._reserved: tuple[list[int], int] | None = None

    async def reserve(self, estimated_tokens: int) -> None:
        if refusal := self._traffic.token_objection(estimated_tokens, self.token_limit):
            await self._authority.refuse(self._caller, refusal)
        self._reserved = self._traffic.reserve(estimated_tokens), estimated_tokens

    def leave(self) -> None:
        self._traffic.leave(self._reserved, self.used_tokens)


class Limiter:
    def __init__(self, authority: Authority) -> None:
        self.traffic: defaultdict[str, Traffic] = defaultdict(Traffic)
        self._authority = authority

    @contextlib.asynccontextmanager
    async def slot(self, caller: Caller) -> AsyncIterator[Slot]:
        """Entered before any work is done on a request, so that a flood is cheap to refuse."""
        await self.check(caller)
        traffic = self.traffic[caller.tenant]
        slot = Slot(self._authority, caller, traffic)
        traffic.enter()
        try:
            yield slot
        finally:
            slot.leave()

    async def check(self, caller: Caller) -> None:
        limits = self._authority.policy(caller.tenant).limits
        if refusal := self.traffic[caller.tenant].objection(limits.requests_per_minute, limits.concurrency):
            await self._authority.refuse(caller, refusal)
