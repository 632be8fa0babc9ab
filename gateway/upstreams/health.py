"""Whether an upstream has been failing, and so is passed over for a while."""

import time
from collections.abc import Callable, Mapping

from sluiceway.gateway.upstreams.retries import asked_wait

FAILURES_TO_COOL = 3
FIRST_COOLDOWN = 5.0
LONGEST_COOLDOWN = 60.0
LONGEST_ASKED_COOLDOWN = 300.0
ACCOUNT_FAULTS = (401, 402, 403, 404)
"""A bad key, spent credit, or a model that the account lacks. Another upstream may do, but no retry."""


class Health:
    """Of one model at one upstream, under one credential."""

    def __init__(self, tell: Callable[..., None] = lambda *_: None) -> None:
        """`tell` passes each change on to the other processes, which `apply` it."""
        self._tell = tell
        self._failures = 0
        self._cooldown = 0.0
        self._until = 0.0

    @property
    def is_cooling(self) -> bool:
        """It stays so until a call succeeds."""
        return self._cooldown > 0

    @property
    def is_paused(self) -> bool:
        """It is cooling, and no probe is due yet."""
        return time.monotonic() < self._until

    def admits(self) -> bool:
        """Whether to send a call now. One call after each cooldown is let through, as a probe."""
        if not self._cooldown:
            return True
        if self.is_paused:
            return False
        self._note("probe")
        return True

    def note_success(self) -> None:
        if self._failures or self._cooldown:
            self._note("success")

    def note_failure(self, status: int, headers: Mapping[str, str], is_unreachable: bool) -> None:
        """One odd request can cause most errors, so those have to come from several calls in a row."""
        asked = min(asked_wait(headers) or 0, LONGEST_ASKED_COOLDOWN)
        self._note("outage" if asked or is_unreachable or status in (401, 402) else "failure", asked)

    def apply(self, event: str, asked: float, age: float = 0) -> None:
        moment = time.monotonic() - age
        if event == "success":
            self._failures, self._cooldown, self._until = 0, 0.0, 0.0
        elif event == "probe":
            # Two processes that probe at about the same time double it once.
            if self._cooldown and moment >= self._until - self._cooldown / 2:
                self._cooldown = min(2 * self._cooldown, LONGEST_COOLDOWN)
                self._until = moment + self._cooldown
        else:
            self._failures += 1
            if event == "outage" or self._failures >= FAILURES_TO_COOL:
                self._cooldown = self._cooldown or FIRST_COOLDOWN
                self._until = max(self._until, moment + (asked or self._cooldown))

    def _note(self, event: str, asked: float = 0) -> None:
        self.apply(event, asked)
        self._tell(event, asked)
