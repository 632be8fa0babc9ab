"""A cache of bounded weight that threads share, and that looks up a whole history at once."""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import compress
from typing import Generic, TypeVar

T = TypeVar("T")


class Cache(Generic[T]):
    """The least recently used goes first."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._weight = 0
        self._entries = OrderedDict[Hashable, tuple[T, int]]()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if entry := self._entries.get(key):
                self._entries.move_to_end(key)
        return entry[0] if entry else None

    def get_all(self, keys: Sequence[Hashable]) -> list[T | None]:
        with self._lock:
            entries = list(map(self._entries.get, keys))
            for key in compress(keys, entries):
                self._entries.move_to_end(key)
        return [entry[0] if entry else None for entry in entries]

    def put(self, key: Hashable, value: T, weight: int) -> None:
        with self._lock:
            self._remove(key)
            if weight <= self._most:
                self._entries[key] = value, weight
                self._weight += weight
            while self._weight > self._most:
                self._weight -= self._entries.popitem(last=False)[1][1]

    def pop(self, key: Hashable) -> T | None:
        with self._lock:
            return self._remove(key)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._weight = 0

    def _remove(self, key: Hashable) -> T | None:
        value, weight = self._entries.pop(key, (None, 0))
        self._weight -= weight
        return value
