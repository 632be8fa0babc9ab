"""Counters and histograms whose number of series is bounded, and which know when each series was born."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Literal

OTHER = "__other__"
"""Stands for every name that came after the bound was reached."""

Labels = tuple[str, ...]


class Series:
    __slots__ = ("born", "buckets", "total")

    def __init__(self, buckets: int) -> None:
        self.born = time.time()
        self.total: Any = 0
        """Money stays a Decimal, so that it adds up as the ledger does."""
        self.buckets = [0] * buckets


class Family:
    """One metric. Callers choose the values of the `chosen` labels, so those fold into OTHER at `limit`.

    The limit is for each tenant where the first label is `tenant`, and otherwise for the whole metric.
    """

    def __init__(
        self,
        kind: Literal["counter", "histogram", "gauge"],
        name: str,
        description: str,
        labels: str = "",
        *,
        chosen: str = "",
        limit: int = 100,
        bounds: Sequence[float] = (),
    ) -> None:
        self.kind = kind
        self.name = f"sluiceway_{name}"
        self.description = description
        self.labels = tuple(labels.split())
        self.limit = limit
        self.bounds = bounds
        self.series: dict[Labels, Series] = {}
        self._chosen = chosen.split()
        self._sizes = Counter[str]()
        if not self.labels:
            self._start(())

    def admit(self, labels: Labels) -> Labels:
        """The labels to count under. Their series exists from now on."""
        if labels in self.series:
            return labels
        owner = labels[0] if self.labels[0] == "tenant" else ""
        if self._sizes[owner] + 1 < self.limit:  # the last place is kept for the overflow
            self._sizes[owner] += 1
        else:
            pairs = zip(self.labels, labels, strict=True)
            labels = tuple(OTHER if name in self._chosen else value for name, value in pairs)
        if labels not in self.series:
            self._start(labels)
        return labels

    def add(self, labels: Labels, amount: int | Decimal = 1) -> None:
        (self.series.get(labels) or self.series[self.admit(labels)]).total += amount

    def observe(self, labels: Labels, value: float) -> None:
        series = self.series.get(labels) or self.series[self.admit(labels)]
        series.total += value
        series.buckets[bisect_left(self.bounds, value)] += 1

    def set(self, labels: Labels, value: float | Decimal) -> None:
        """For a value that is kept elsewhere, and read at each scrape."""
        (self.series.get(labels) or self._start(labels)).total = value

    def take(self) -> dict[Labels, Series]:
        """What has been counted since the last time, for another process to `merge`."""
        taken = self.series
        self.clear()
        if not self.labels:
            self._start(())
        return taken

    def merge(self, counted: dict[Labels, Series]) -> None:
        for labels, more in counted.items():
            series = self.series[self.admit(labels)]
            series.total += more.total
            series.buckets = [sum(both) for both in zip(series.buckets, more.buckets, strict=True)]

    def clear(self) -> None:
        self.series = {}
        self._sizes.clear()

    def _start(self, labels: Labels) -> Series:
        series = self.series[labels] = Series(len(self.bounds) + 1 if self.bounds else 0)
        return series
