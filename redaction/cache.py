"""A cache of bounded weight that threads share, and that looks up a whole history at once."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """The least recently used goes first, roughly: a use moves nothing that is among the newest quarter."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._weight = 0
        self._added = 0
        """The weight of all that has ever been put last in line."""
        self._entries = OrderedDict[Hashable, tuple[T, int, int]]()
        """Each with its weight, and the `_added` from which a use moves it."""
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            entry = self._entries.get(key)
            return (entry[0] if self._added < entry[2] else self._renew(key)) if entry else None

    def get_all(self, keys: Sequence[Hashable]) -> list[T | None]:
        with self._lock:
            return [
                (entry[0] if self._added < entry[2] else self._renew(key)) if entry else None
                for key, entry in zip(keys, map(self._entries.get, keys), strict=True)
            ]

    def put(self, key: Hashable, value: T, weight: int) -> None:
        with self._lock:
            self._remove(key)
            if weight <= self._most:
                self._weight += weight
                self._put_last(key, value, weight)
            while self._weight > self._most:
                self._weight -= self._entries.popitem(last=False)[1][1]

    def pop(self, key: Hashable) -> T | None:
        with self._lock:
            return self._remove(key)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._weight = 0

    def _renew(self, key: Hashable) -> T:
        value, weight, _ = self._entries.pop(key)
        self._put_last(key, value, weight)
        return value

    def _put_last(self, key: Hashable, value: T, weight: int) -> None:
        self._added += weight
        self._entries[key] = value, weight, self._added + self._most // 4

    def _remove(self, key: Hashable) -> T | None:
        value, weight, _ = self._entries.pop(key, (None, 0, 0))
        self._weight -= weight
        return value
