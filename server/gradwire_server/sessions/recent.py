"""The few latest tapes or jobs of a session, by id."""

import secrets
import threading
from typing import Generic, TypeVar

from gradwire_engine.core.errors import quote
from gradwire_server.protocol.problems import NotFoundError

V = TypeVar("V")


def new_id() -> str:
    return secrets.token_hex(8)


class Recent(Generic[V]):
    def __init__(self, noun: str, capacity: int) -> None:
        self._noun, self._capacity, self._lock = noun, capacity, threading.Lock()
        self._items: dict[str, V] = {}

    def add(self, key: str, item: V) -> None:
        with self._lock:
            self._items[key] = item
            if len(self._items) > self._capacity:
                del self._items[next(iter(self._items))]

    def __getitem__(self, key: str) -> V:
        try:
            return self._items[key]
        except KeyError:
            detail = f"there is no {self._noun} {quote(key)}; a session keeps its latest {self._capacity}"
            raise NotFoundError(detail, code=f"unknown_{self._noun}") from None
