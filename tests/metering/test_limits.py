from sluiceway.metering.limits import Window


def test_no_minute_ever_holds_more_than_the_limit_and_the_wait_is_enough():
    window, admitted, now = Window(), [], 0.0
    while now < 400:
        if wait := window.wait_for(1, 10, now):
            now += wait
            assert window.wait_for(1, 10, now) == 0
        window.add(1, now)
        admitted.append(now)
        now += 0.7

    assert all(later - earlier >= 60 for earlier, later in zip(admitted, admitted[10:], strict=False))
    assert len(admitted) >= 60


def test_an_estimate_is_taken_back_only_while_it_still_counts():
    window = Window()
    early = window.add(100, 0)
    late = window.add(100, 70)

    window.take_back(early, 100)
    assert window.wait_for(1, 100, 70) > 0
    window.take_back(late, 100)
    assert window.wait_for(100, 100, 70) == 0
