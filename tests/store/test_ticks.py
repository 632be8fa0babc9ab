import time

import pytest

from sluiceway.store.ticks import until_tick


@pytest.mark.parametrize(("now", "wait"), [(100.0, 0.5), (100.2, 0.3), (100.499, 0.501), (100.501, 0.499)])
def test_a_timer_that_fires_early_does_not_give_its_tick_twice(monkeypatch, now, wait):
    """A policy file must stand still from one tick to the next before it is read."""
    monkeypatch.setattr(time, "time", lambda: now)

    assert until_tick(0.5) == pytest.approx(wait)
