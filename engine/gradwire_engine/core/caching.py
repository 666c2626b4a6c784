"""A bounded cache that threads can share."""

import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from cachetools import LRUCache

K = TypeVar("K")
V = TypeVar("V")


class Cache(Generic[K, V]):
    """Drops what was used least recently once its values weigh more than `capacity`."""

    def __init__(self, capacity: int, weight: Callable[[V], int] = lambda _: 1) -> None:
        self._values = LRUCache[K, V](capacity, lambda value: min(weight(value), capacity))
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            try:
                return self._values[key]
            except KeyError:
                return None

    def __setitem__(self, key: K, value: V) -> None:
        with self._lock:
            self._values[key] = value
