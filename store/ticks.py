"""Frequent background work goes by the clock, so that it shares its wake-ups, in all workers alike."""

import time

EARLY_SECONDS = 0.005
"""A loop's timer may be early, and the same tick must not then come twice."""


def until_tick(seconds: float) -> float:
    """How long it is to the next multiple of `seconds`."""
    return seconds + EARLY_SECONDS - (time.time() + EARLY_SECONDS) % seconds
