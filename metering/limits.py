"""A tenant's requests and tokens in the last minute, and its calls in flight. The caller gives the time."""

import msgspec

from sluiceway.store.errors import Refusal

MINUTE = 60

Reservation = tuple[int, int]
"""The second that an estimate of tokens was counted in, and the estimate."""


class Window(msgspec.Struct, array_like=True):
    """A sum over the last minute, kept by the second."""

    seconds: list[list[int]] = []
    total: int = 0

    def add(self, amount: int, now: float) -> int:
        """Returns the second that it was counted in, for `take_back`."""
        self._slide(now)
        if not self.seconds or self.seconds[-1][0] < int(now):
            self.seconds.append([int(now), 0])
        self.seconds[-1][1] += amount
        self.total += amount
        return self.seconds[-1][0]

    def take_back(self, second: int, amount: int) -> None:
        for counted in reversed(self.seconds):
            if counted[0] == second:
                counted[1] -= amount
                self.total -= amount
                return

    def wait_for(self, amount: int, limit: int, now: float) -> float:
        """The seconds until `amount` more fits under `limit`."""
        self._slide(now)
        excess = self.total + amount - limit
        for second, counted in self.seconds if excess > 0 else ():
            excess -= counted
            if excess <= 0:
                return second + MINUTE + 1 - now
        return MINUTE if excess > 0 else 0

    def _slide(self, now: float) -> None:
        while self.seconds and self.seconds[0][0] + MINUTE + 1 <= now:
            self.total -= self.seconds.pop(0)[1]


class Traffic(msgspec.Struct, array_like=True):
    """One tenant's."""

    in_flight: int = 0
    requests: Window = msgspec.field(default_factory=Window)
    tokens: Window = msgspec.field(default_factory=Window)
    buckets: dict[str, tuple[float, float]] = {}
    """By limit, how much was used of what no budget bounds, and when."""

    def objection(self, per_minute: int | None, concurrency: int | None, now: float) -> Refusal | None:
        if concurrency is not None and self.in_flight >= concurrency:
            return _limited("concurrency", f"{concurrency} calls at once", 1)
        if per_minute is not None and (wait := self.requests.wait_for(1, per_minute, now)):
            return _limited("requests_per_minute", f"{per_minute} requests a minute", wait)
        return None

    def token_objection(self, tokens: int, limit: int | None, now: float) -> Refusal | None:
        if limit is None or not (wait := self.tokens.wait_for(tokens, limit, now)):
            return None
        if tokens > limit:  # no wait would help
            return _limited("tokens_per_minute", f"{limit} tokens a minute by itself", None)
        return _limited("tokens_per_minute", f"{limit} tokens a minute", wait)

    def reserve(self, estimated_tokens: int, now: float) -> Reservation:
        return self.tokens.add(estimated_tokens, now), estimated_tokens

    def correct(self, reserved: Reservation | None, used_tokens: int, now: float) -> None:
        if reserved:
            self.tokens.take_back(*reserved)
        self.tokens.add(used_tokens, now)


def _limited(limit: str, what: str, wait: float | None) -> Refusal:
    rule = f"limits.{limit}"
    message = f"This request exceeds the limit of {what} (rule {rule})."
    return Refusal(429, "rate_limit_exceeded", message, rule=rule, retry_after=wait and min(wait, MINUTE))
