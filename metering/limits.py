"""Each tenant's requests and tokens in the last minute, and its calls in flight, in this process."""

import time
from collections import deque

from sluiceway.store.errors import Refusal

MINUTE = 60


class Window:
    """A sum over the last minute, kept by the second."""

    def __init__(self) -> None:
        self._seconds: deque[list[int]] = deque()
        self._total = 0

    def add(self, amount: int, now: float) -> list[int]:
        """Returns the second that it was counted in, for `take_back`."""
        self._slide(now)
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append([int(now), 0])
        self._seconds[-1][1] += amount
        self._total += amount
        return self._seconds[-1]

    def take_back(self, second: list[int], amount: int) -> None:
        if self._seconds and second[0] >= self._seconds[0][0]:
            second[1] -= amount
            self._total -= amount

    def wait_for(self, amount: int, limit: int, now: float) -> float:
        """The seconds until `amount` more fits under `limit`."""
        self._slide(now)
        excess = self._total + amount - limit
        for second, counted in self._seconds if excess > 0 else ():
            excess -= counted
            if excess <= 0:
                return second + MINUTE + 1 - now
        return MINUTE if excess > 0 else 0

    def _slide(self, now: float) -> None:
        while self._seconds and self._seconds[0][0] + MINUTE + 1 <= now:
            self._total -= self._seconds.popleft()[1]


class Traffic:
    """One tenant's."""

    def __init__(self) -> None:
        self.in_flight = 0
        self._requests = Window()
        self._tokens = Window()

    def objection(self, requests_per_minute: int | None, concurrency: int | None) -> Refusal | None:
        if concurrency is not None and self.in_flight >= concurrency:
            return _limited("concurrency", f"{concurrency} calls at once", 1)
        limit = requests_per_minute
        if limit is not None and (wait := self._requests.wait_for(1, limit, time.monotonic())):
            return _limited("requests_per_minute", f"{limit} requests a minute", wait)
        return None

    def token_objection(self, tokens: int, limit: int | None) -> Refusal | None:
        if limit is None or not (wait := self._tokens.wait_for(tokens, limit, time.monotonic())):
            return None
        if tokens > limit:  # no wait would help
            return _limited("tokens_per_minute", f"{limit} tokens a minute by itself", None)
        return _limited("tokens_per_minute", f"{limit} tokens a minute", wait)

    def enter(self) -> None:
        self.in_flight += 1
        self._requests.add(1, time.monotonic())

    def reserve(self, estimated_tokens: int) -> list[int]:
        return self._tokens.add(estimated_tokens, time.monotonic())

    def leave(self, reserved: tuple[list[int], int] | None, used_tokens: int) -> None:
        self.in_flight -= 1
        if reserved:
            self._tokens.take_back(*reserved)
        self._tokens.add(used_tokens, time.monotonic())


def _limited(limit: str, what: str, wait: float | None) -> Refusal:
    rule = f"limits.{limit}"
    message = f"This request passes the limit of {what} (rule {rule})."
    return Refusal(429, "rate_limit_exceeded", message, rule=rule, retry_after=wait and min(wait, MINUTE))
