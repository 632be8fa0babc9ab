"""The bound on the bytes of bodies in memory, for the process and for each tenant."""

import asyncio
import contextlib
import gc
from collections import Counter
from contextvars import ContextVar
from typing import Any

from sluiceway.store.errors import Refusal

DEFAULT_LIMIT = 384 * 2**20
LARGE = 2**20
LITTLE = 2 * 2**20
"""The last eighth of the memory is for tenants that hold no more than this."""
PIECE = 256 * 1024
MASKING_COPIES, MASKING_STRINGS = 2, 4
"""Of a body while it is counted and masked: as bytes, and as text, in which a character takes up to four."""
MOST_MESSAGES = 100_000
MESSAGE_BYTES, MASKING_MESSAGE_BYTES = 1000, 2500
"""For each message, however short: while its call lasts, and more while it is masked."""
DECODED_COPIES = 3
"""Of a body that is kept as it came, decoded, and encoded again."""
WAIT_SECONDS = 10
MOST_WAITING = 256
"""For each tenant, since the server has read up to a piece of each waiting body."""

# How many times the free bytes a tenant may hold. The more tenants are busy, the less each gets, and some
# is always left: for another tenant, and for a tenant's own small calls beside its large ones.
SMALL_SHARE, LARGE_SHARE, ANONYMOUS_SHARE = 3, 1.5, 0.1

ADMINS = ""
"""In place of a tenant. None stands for everyone who has not been identified."""


class BodyMemory:
    def __init__(self) -> None:
        self.limit = DEFAULT_LIMIT
        self.total = 0
        self.held = Counter[str | None]()
        self._waiting: dict[asyncio.Future[None], tuple[Reservation, int]] = {}
        self._waiters = Counter[str | None]()
        self._overdrawn: Reservation | None = None
        self._uncollected = 0
        self._scratch: dict[Reservation, int] = {}
        """What masking each large body will take. They are masked one at a time, so the most counts."""
        self._is_clearing = False

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiting)

    def resize(self, reservation: "Reservation", size: int) -> bool:
        """False if it does not fit now."""
        tenant, growth = reservation.tenant, size - reservation.size
        if reservation is self._overdrawn:
            if size:
                return True
            self._overdrawn = None
        elif growth > 0 and not self._fits(tenant, growth, size > LARGE and not reservation.is_reply):
            # Calls that fill the memory end only by their replies, so one at a time may pass the limit.
            if reservation.is_reply and self._overdrawn is None:
                self._overdrawn = reservation
            return reservation is self._overdrawn
        self.total += growth
        self.held[tenant] += growth
        reservation.size = size
        if not size and -growth > LARGE:
            self._scratch.pop(reservation, None)
            self._collect_after(-growth)
        if growth <= 0:
            for turn, wanted in self._waiting.items():
                if not turn.done() and self.resize(*wanted):
                    turn.set_result(None)
        return True

    def _collect_after(self, freed: int) -> None:
        """Python collects by the number of objects, so a few cycles can keep gigabytes of finished bodies."""
        self._uncollected += freed
        if self._uncollected > self.limit // 4:
            self._uncollected = 0
            asyncio.get_running_loop().call_soon(gc.collect)

    def _fits(self, tenant: str | None, growth: int, is_large: bool) -> bool:
        held, free = self.held[tenant] + growth, self.limit - self.total - growth
        if held <= LITTLE and tenant is not None:
            return free >= 0
        if is_large and self._scratch and free < max(self._scratch.values()):
            return False
        share = ANONYMOUS_SHARE if tenant is None else LARGE_SHARE if is_large else SMALL_SHARE
        return held <= share * (free - self.limit // 8)

    async def wait_for(self, reservation: "Reservation", size: int) -> None:
        """A reply has been paid for, so it waits for as long as its upstream's timeout allows."""
        tenant, turn = reservation.tenant, asyncio.get_running_loop().create_future()
        if reservation.is_reply or self._waiters[tenant] < MOST_WAITING:
            self._waiting[turn] = reservation, size
            self._waiters[tenant] += 1
            try:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if reservation.is_reply else WAIT_SECONDS):
                        await turn
                    return
            finally:
                del self._waiting[turn]
                self._waiters[tenant] -= 1
        raise _no_memory()

    async def make_room_to_mask(self, reservation: "Reservation", size: int) -> None:
        """What needs more than the limit goes on alone. Only one waits, or two could wait for each other."""

        def fits() -> bool:
            return self.total + size <= self.limit or self.total - reservation.size <= self.limit // 8

        is_covered = not self._is_clearing and size <= max(self._scratch.values(), default=0)
        if self._is_clearing and not fits():
            raise _no_memory()
        self._scratch[reservation] = size
        if is_covered or fits():
            return
        self._is_clearing = True
        try:
            async with asyncio.timeout(WAIT_SECONDS):
                while not fits():
                    await asyncio.sleep(0.05)
        except TimeoutError:
            raise _no_memory() from None
        finally:
            self._is_clearing = False


def messages_in(body: bytes) -> int:
    return min(body.count(b'"role"'), MOST_MESSAGES)


def masking_bytes(body: bytes) -> int:
    """One emoji makes every character of a string take four bytes, and one Chinese character two."""
    has_emoji = any(each in body for each in (b"\xf0", b"\xf3", b"\xf4", b"\\ud8", b"\\uD8"))
    width = 4 if has_emoji else 1 if body.isascii() and b"\\u" not in body else 2
    return len(body) * (MASKING_COPIES + MASKING_STRINGS * width) + MASKING_MESSAGE_BYTES * messages_in(body)


def _no_memory() -> Refusal:
    message = (
        "The gateway has no memory free for this request's body (`max_in_flight`)."
        " Try again shortly, or send fewer large requests at once."
    )
    return Refusal(429, "rate_limit_exceeded", message, retry_after=2)


class Reservation:
    """The bytes of one request, or of one whole reply. Whoever makes it calls `release`."""

    __slots__ = ("_memory", "_users", "is_reply", "size", "tenant")

    def __init__(self, memory: BodyMemory, tenant: str | None, *, is_reply: bool = False) -> None:
        self._memory, self.tenant, self.is_reply, self.size = memory, tenant, is_reply, 0
        self._users = 1

    async def resize(self, size: int) -> None:
        if size != self.size and not self._memory.resize(self, size):
            await self._memory.wait_for(self, size)

    def keep_for(self, task: asyncio.Future[Any]) -> None:
        """For work that goes on with the body after its caller has left."""
        self._users += 1
        task.add_done_callback(lambda _: self.release())

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._memory.resize(self, 0)


current_reservation = ContextVar[Reservation | None]("reservation", default=None)
"""That of the request which is being served."""
