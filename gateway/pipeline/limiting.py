"""The stages that apply a tenant's rate limits: in memory, or in the database for workers and replicas."""

import asyncio
import contextlib
import time
from collections import Counter, defaultdict

from sluiceway.gateway.pipeline.state import CallState, NextCallStage
from sluiceway.metering.limits import Reservation, Traffic
from sluiceway.metering.shared_limits import SharedTraffic
from sluiceway.policy.authority import Authority
from sluiceway.policy.floods import Buckets
from sluiceway.policy.identity import Caller
from sluiceway.store.store import Store

LEAVING_SECONDS = 1
"""The longest that a reply waits for the database to count its call out."""


class _Usage:
    """What one call uses of the limits, as this process counts them."""

    def __init__(self, authority: Authority, caller: Caller, traffic: Traffic) -> None:
        self._policy = authority.policy(caller.tenant)
        self.token_limit = self._policy.limits.tokens_per_minute
        self._authority = authority
        self._caller = caller
        self._traffic = traffic
        self._reserved: Reservation | None = None

    async def enter(self) -> None:
        self._traffic.requests.add(1, time.monotonic())

    async def reserve(self, estimated_tokens: int) -> None:
        if refusal := self._traffic.token_objection(estimated_tokens, self.token_limit, time.monotonic()):
            await self._authority.refuse(self._caller, refusal)
        self._reserved = self._traffic.reserve(estimated_tokens, time.monotonic())

    async def leave(self, used_tokens: int) -> None:
        self._traffic.correct(self._reserved, used_tokens, time.monotonic())


class _SharedUsage(_Usage):
    """The same, as all replicas count them."""

    def __init__(self, authority: Authority, caller: Caller, traffic: Traffic, shared: SharedTraffic) -> None:
        super().__init__(authority, caller, traffic)
        self._shared = shared
        self._observing = self._policy.mode == "observe"
        self._is_inside = False

    async def enter(self) -> None:
        refusal = await self._shared.enter(self._policy.limits, regardless=self._observing)
        self._is_inside = self._observing or not refusal
        if refusal:
            await self._authority.refuse(self._caller, refusal, observable=self._observing)

    async def reserve(self, estimated_tokens: int) -> None:
        refusal, self._reserved = await self._shared.reserve(
            estimated_tokens, self.token_limit, regardless=self._observing
        )
        if refusal:
            await self._authority.refuse(self._caller, refusal, observable=self._observing)

    async def leave(self, used_tokens: int) -> None:
        was_inside, self._is_inside = self._is_inside, False
        if was_inside and (written := self._shared.leave(self._policy.limits, self._reserved, used_tokens)):
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LEAVING_SECONDS):
                    await written.wait()


class _LeavingFirst:
    """A sink that counts a call out before its reply ends, since the next may go to another process."""

    def __init__(self, state: CallState, usage: _Usage) -> None:
        self._state, self._usage, self._sink = state, usage, state.sink
        self.start = state.sink.start

    async def send(self, data: bytes) -> None:
        last = self._state.attempts[-1] if self._state.attempts else None
        is_keep_alive = data.startswith(b":")
        if last and last.is_settled and last.target.request.is_recorded and not is_keep_alive:
            await self._usage.leave(_used_tokens(self._state))
        await self._sink.send(data)


def _used_tokens(state: CallState) -> int:
    return sum([each.call.input_tokens + each.call.output_tokens for each in state.attempts if each.was_sent])


class Limiter:
    def __init__(self, authority: Authority, shared_in: Store | None = None) -> None:
        self.traffic: defaultdict[str, Traffic] = defaultdict(Traffic)
        """This process's own."""
        self._authority = authority
        self._shared_in = shared_in
        self._shared: dict[str, SharedTraffic] = {}
        self._spare = Counter[tuple[str, str]]()
        self._taking = defaultdict[tuple[str, str], asyncio.Lock](asyncio.Lock)
        if shared_in:
            authority.take_shared = self._take

    async def limit(self, state: CallState, proceed: NextCallStage) -> None:
        """It comes before any work is done on a request, so that a flood is cheap to refuse."""
        if state.request.skips_rate_limits:
            return await proceed(state)
        caller, sink = state.caller, state.sink
        await self.check(caller)
        traffic = self.traffic[caller.tenant]
        if shared := self._shared_traffic(caller.tenant):
            usage: _Usage = _SharedUsage(self._authority, caller, traffic, shared)
            if usage.token_limit is not None or self._authority.policy(caller.tenant).limits.concurrency:
                state.sink = _LeavingFirst(state, usage)
        else:
            usage = _Usage(self._authority, caller, traffic)
        traffic.in_flight += 1
        try:
            await usage.enter()
            state.reserve_tokens = None if usage.token_limit is None else usage.reserve
            return await proceed(state)
        finally:
            traffic.in_flight -= 1
            state.sink = sink  # or a cycle would keep the body
            await usage.leave(_used_tokens(state))

    async def check(self, caller: Caller) -> None:
        """Refuse what this process already knows to be over a limit."""
        limits = self._authority.policy(caller.tenant).limits
        if shared := self._shared_traffic(caller.tenant):
            refusal = shared.known_objection(limits)
        else:
            traffic = self.traffic[caller.tenant]
            refusal = traffic.objection(limits.requests_per_minute, limits.concurrency, time.monotonic())
        if refusal:
            await self._authority.refuse(caller, refusal)

    async def check_before_run(self, caller: Caller) -> None:
        """Ask the other processes too, or a flood would become runs that all wait for the limit."""
        if (shared := self._shared_traffic(caller.tenant)) is None:
            await self.check(caller)
        elif refusal := await shared.objection(self._authority.policy(caller.tenant).limits):
            await self._authority.refuse(caller, refusal)

    async def close(self) -> None:
        await asyncio.gather(*(each.close() for each in self._shared.values()))

    async def _take(self, tenant: str, limit: str, amount: int, most: int, seconds: int) -> float:
        """Single uses are taken a thousandth of the limit at a time, so that few visit the database."""
        shared, key, spare, wait = self._shared_traffic(tenant), (tenant, limit), 0, 0.0
        assert shared

        def take(traffic: Traffic, now: float) -> None:
            nonlocal spare, wait
            buckets, lot = Buckets(traffic.buckets, now), most // 1000 if amount == 1 else 0
            wait = buckets.take(limit, amount, most, seconds)
            spare = 0 if wait or buckets.take(limit, lot, most, seconds) else lot

        async with self._taking[key]:
            if amount == 1 and self._spare[key]:
                self._spare[key] -= 1
            else:
                await shared.change(take)
                self._spare[key] = spare
        return wait

    def _shared_traffic(self, tenant: str) -> SharedTraffic | None:
        if self._shared_in and tenant not in self._shared:
            self._shared[tenant] = SharedTraffic(self._shared_in, tenant)
        return self._shared.get(tenant)


async def limit_tokens(state: CallState, proceed: NextCallStage) -> None:
    """It follows authorization, which finds the size of what the upstream has stored."""
    if state.reserve_tokens:
        await state.reserve_tokens(state.request.estimated_tokens())
    await proceed(state)
