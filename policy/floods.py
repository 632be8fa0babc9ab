"""Which denials of a flood are audited, so that a caller in a loop cannot fill the disk with them."""

import time
from dataclasses import dataclass

BURST = 1000
"""Denials in a row that are all audited, for one key and rule. Each second earns one more."""


@dataclass(slots=True)
class _Allowance:
    left: float
    at: float
    omitted: int = 0


class Floods:
    def __init__(self) -> None:
        self._allowances: dict[tuple[str, str | None, str | None, int], _Allowance] = {}

    def note(self, tenant: str, key: str | None, rule: str | None, burst: int) -> int | None:
        """None if this denial is to be left out, and else how many were left out just before it."""
        moment = time.monotonic()
        # One rule can refuse in two ways, as a budget does when it is busy and when it is spent.
        allowance = self._allowances.setdefault((tenant, key, rule, burst), _Allowance(burst, moment))
        allowance.left, allowance.at = min(burst, allowance.left + moment - allowance.at), moment
        if allowance.left < 1:
            allowance.omitted += 1
            return None
        allowance.left -= 1
        omitted, allowance.omitted = allowance.omitted, 0
        return omitted
