"""A cache that is bounded by the weight of what it holds, and is safe to share between threads."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class Recent(Generic[K, V]):
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._weight = 0
        self._items: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        if key not in self._items:  # a miss, the common case, needs no lock
            return None
        with self._lock:
            item = self._items.get(key)
            if item is None:
                return None
            self._items.move_to_end(key)
            return item[0]

    def put(self, key: K, value: V, weight: int = 1) -> None:
        """Keep a value, dropping the least recently used. One that outweighs the whole cache is not kept."""
        with self._lock:
            if old := self._items.pop(key, None):
                self._weight -= old[1]
            if weight <= self._limit:
                self._items[key] = value, weight
                self._weight += weight
            while self._weight > self._limit:
                self._weight -= self._items.popitem(last=False)[1][1]

    def clear(self) -> None:
        with self._lock:
            self._items.clear()
            self._weight = 0
