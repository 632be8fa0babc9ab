"""When to try a node again, and when to stop trying it for a while."""

import random
import time
from dataclasses import KW_ONLY, dataclass, field

from sluiceway.graph.calls import CallFailed
from sluiceway.graph.errors import CircuitOpen, GraphError, HandBack, LimitReached, Rejected
from sluiceway.store.errors import Refusal

Kinds = type[Exception] | tuple[type[Exception], ...]


def is_fault(error: Exception) -> bool:
    """Whether the node or its service failed, as opposed to a policy, a person or the graph saying no."""
    if isinstance(error, CallFailed):
        return error.status >= 500 or error.status in (408, 409, 429)
    return not isinstance(error, Refusal | GraphError | Rejected | HandBack | LimitReached | CircuitOpen)


@dataclass(frozen=True)
class Retry:
    """Tries a node up to `times` more times, after an error of a kind in `on`."""

    times: int = 2
    _: KW_ONLY
    on: Kinds = Exception
    backoff: float = 0.5
    """Seconds before the first retry. Each wait doubles, with jitter, up to `max_backoff`."""
    max_backoff: float = 30

    def _wait_after(self, attempt: int, error: Exception) -> float | None:
        """Seconds until the next attempt, or None if there is to be none."""
        limited = isinstance(error, Refusal) and error.retry_after is not None
        if attempt > self.times or not isinstance(error, self.on) or not (limited or is_fault(error)):
            return None
        wait = min(self.max_backoff, self.backoff * 2.0 ** min(attempt - 1, 30)) * random.uniform(0.5, 1)
        return max(wait, error.retry_after or 0) if isinstance(error, Refusal) else wait


@dataclass(kw_only=True)
class Breaker:
    """After `failures` in a row, fails at once for `seconds`, and then lets one attempt through.

    It counts for each tenant apart, within one process. Nodes that use one service can share it.
    """

    failures: int = 5
    seconds: float = 30
    _streaks: dict[str, tuple[int, float]] = field(default_factory=dict, init=False, repr=False)

    def _admit(self, tenant: str, node: str) -> None:
        streak, closed_until = self._streaks.get(tenant, (0, 0))
        if streak >= self.failures:
            if time.monotonic() < closed_until:
                raise CircuitOpen(f"The node `{node}` has failed {streak} times in a row, and is resting.")
            self._streaks[tenant] = streak, time.monotonic() + self.seconds

    def _report(self, tenant: str, error: Exception | None) -> None:
        if error is None:
            self._streaks.pop(tenant, None)
        elif is_fault(error):
            self._streaks[tenant] = self._streaks.get(tenant, (0, 0))[0] + 1, time.monotonic() + self.seconds
