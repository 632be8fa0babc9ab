"""Laying out stacked columns over time. Positions are percentages, so a chart fits any window."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from datetime import date, datetime, timedelta
from decimal import Decimal
from typing import NamedTuple

from sluiceway.gateway.admin.console.periods import DAY, HOUR, Period

SERIES = 6
"""Names past these share one colour."""
OTHERS = "All others"
FEWEST_COLUMNS, MOST_COLUMNS = 12, 96
TIME_LABELS = 6
SECOND = timedelta(seconds=1)
STEPS = {
    SECOND: "second",
    10 * SECOND: "10 seconds",
    60 * SECOND: "minute",
    600 * SECOND: "10 minutes",
    HOUR: "hour",
    DAY: "day",
    7 * DAY: "week",
}


class Axis(NamedTuple):
    start: datetime
    step: timedelta
    columns: int
    zoomed: bool

    @property
    def unit(self) -> str:
        return STEPS.get(self.step) or f"{self.step.days} days"

    def place(self, when: datetime) -> int:
        """The nearest column, since a clock that is set back can leave the axis."""
        return min(max((when - self.start) // self.step, 0), self.columns - 1)

    def place_sql(self, column: str) -> str:
        """An expression for the column that a time falls in."""
        return f"epoch_ms({column} - TIMESTAMP '{self.start}') // {self.step // SECOND * 1000}"


class Piece(NamedTuple):
    series: int
    name: str
    shown: str
    y: float
    height: float


class Column(NamedTuple):
    x: float
    title: str
    total: str
    day: date | None
    """Set where the column is one day."""
    pieces: list[Piece]


class Chart(NamedTuple):
    axis: Axis
    width: float
    """Of one column."""
    columns: list[Column]
    names: list[str]
    levels: list[tuple[float, str]]
    times: list[tuple[float, str]]


def axis_for(period: Period, first: datetime, last: datetime, finest: timedelta = SECOND) -> Axis:
    """The whole period, unless all that happened lies in a tenth of it."""
    zoomed = (last - first) * 10 < period.before - period.since
    start, length = (first, last - first) if zoomed else (period.since, period.before - period.since)
    fitting = (step for step in STEPS if step >= finest and length <= step * MOST_COLUMNS)
    step = next(fitting, math.ceil(length / DAY / MOST_COLUMNS) * DAY)
    if not zoomed:
        return Axis(start, step, math.ceil(length / step), zoomed)
    start -= (start - period.since) % step
    used = (last - start) // step + 1
    earlier = min(max(FEWEST_COLUMNS - used, 0) // 2, (start - period.since) // step)
    return Axis(start - earlier * step, step, max(used, FEWEST_COLUMNS), zoomed)


def stacked(
    axis: Axis,
    ranked: Sequence[str],
    cells: Iterable[tuple[int, str | None, Decimal | int | None]],
    show: Callable[[Decimal], str],
    *,
    whole: bool = False,
) -> Chart:
    """`cells` are (column, name, value), and `ranked` is the names, largest first. `whole` is for counts."""
    series = {name: at for at, name in enumerate(ranked[:SERIES])}
    names = [*series, *[OTHERS] * (len(ranked) > SERIES)]
    values = [defaultdict[int, Decimal](Decimal) for _ in range(axis.columns)]
    for place, name, value in cells:
        if value:
            values[place][series.get(name or "", SERIES)] += value
    highest = max(sum(each.values(), Decimal()) for each in values) or Decimal(1)
    gap = max(_round_up(highest / 4), Decimal(whole))
    lines = math.ceil(highest / gap)
    width, columns = 100 / axis.columns, []
    for place, stack in enumerate(values):
        pieces, y = [], 100.0
        for at in sorted(stack):
            height = float(100 * stack[at] / (gap * lines))
            y -= height
            pieces.append(Piece(at, names[at], show(stack[at]), round(y, 2), round(height, 2)))
        start, total = axis.start + place * axis.step, show(sum(stack.values(), Decimal()))
        title = f"{start:%a %Y-%m-%d}" + (f" {_time(start, axis.step)}" if axis.step < DAY else "")
        columns.append(
            Column(place * width, title, total, start.date() if axis.step == DAY else None, pieces)
        )
    style = ",.2f" if gap.adjusted() == -1 else ",f"  # $0.50, never $0.5
    levels = [
        (100 - 100 * line / lines, format(gap * line, style) if line else "0") for line in range(lines + 1)
    ]
    every = math.ceil(axis.columns / TIME_LABELS)
    is_dated = axis.step < DAY < axis.step * axis.columns  # the same hour comes twice
    times = []
    for place in range(every // 2, axis.columns, every):
        when = axis.start + place * axis.step
        times.append(((place + 0.5) * width, f"{_time(when, DAY)}, " * is_dated + _time(when, axis.step)))
    return Chart(axis, width, columns, names, levels, times)


def _time(when: datetime, step: timedelta) -> str:
    if step >= DAY:
        return f"{when:%b} {when.day}"
    return f"{when:%H:%M:%S}" if step < 60 * SECOND else f"{when:%H:%M}"


def _round_up(value: Decimal) -> Decimal:
    unit = Decimal(1).scaleb(value.adjusted())
    return next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= value)
