"""Where masking runs: on the event loop while it is quick, and else in threads that tenants share fairly."""

import asyncio
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

THREADS = 32
"""Python runs one at a time, in turns. So they are many only in order that nobody waits for another's end."""
INLINE_BYTES = 16 << 10
"""Up to this size, masking ordinary text takes about two milliseconds."""
INLINE_SECONDS = 0.008
LARGE_BYTES = 256 << 10
HUGE_BYTES = 2 << 20
"""Masking takes many times a text's size in memory, so all tenants take turns with anything larger."""

T = TypeVar("T")


class WouldBlock(Exception):
    """The text needs something slow, and the caller asked not to wait."""


class _Inline(threading.local):
    until: float | None = None


_inline = _Inline()


def may_wait() -> bool:
    return _inline.until is None


def pace(size: int = 0) -> None:
    """Called before a step whose cost the work's size did not foretell, with the bytes that it reads."""
    if _inline.until is not None and (size > INLINE_BYTES or time.thread_time() > _inline.until):
        raise WouldBlock


class Threads:
    """A tenant has one thread for small calls, one for large ones, and one for what it stores."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(THREADS, "sluiceway-pii")
        self._turns = weakref.WeakValueDictionary[tuple[str, bool | None], asyncio.Lock]()
        self.huge_turn = asyncio.Lock()
        """Background work takes it itself, since reading and writing its text take as much."""

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    async def run(self, tenant: str, size: int, work: Callable[[], T], *, background: bool = False) -> T:
        """Do small work at once, and start it again in a thread if it turns out to be slow."""
        if size <= INLINE_BYTES:
            _inline.until = time.thread_time() + INLINE_SECONDS
            try:
                return work()
            except WouldBlock:
                pass
            finally:
                _inline.until = None
        turn = self._turns.setdefault((tenant, None if background else size > LARGE_BYTES), asyncio.Lock())
        if size > HUGE_BYTES and not background:
            turn = self.huge_turn
        await turn.acquire()
        try:
            running = asyncio.get_running_loop().run_in_executor(self._pool, work)
        except RuntimeError:  # closed
            turn.release()
            raise

        def end(done: asyncio.Future[T]) -> None:
            turn.release()  # only now, since a caller that leaves does not stop its thread
            if not done.cancelled():
                done.exception()  # or asyncio would log it, and it may quote the text

        running.add_done_callback(end)
        return await asyncio.shield(running)
