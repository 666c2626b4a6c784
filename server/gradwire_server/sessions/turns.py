"""Reads go side by side and changes take turns, all in order of arrival, so that a busy job starves no reader."""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from gradwire_engine.core.haste import take_time

_CHANGING = -1


class Turns:
    def __init__(self) -> None:
        self._condition = threading.Condition(threading.Lock())
        self._queue: deque[object] = deque()
        self._readers = 0

    def reading(self) -> AbstractContextManager[None]:
        return self._turn(shared=True)

    def changing(self) -> AbstractContextManager[None]:
        return self._turn(shared=False)

    def _is_taken(self, shared: bool) -> bool:
        return self._readers == _CHANGING if shared else self._readers != 0

    @contextmanager
    def _turn(self, shared: bool) -> Iterator[None]:
        with self._condition:
            if self._queue or self._is_taken(shared):
                take_time()
            self._queue.append(ticket := object())
            while self._queue[0] is not ticket or self._is_taken(shared):
                self._condition.wait()
            self._queue.popleft()
            self._readers = self._readers + 1 if shared else _CHANGING
            self._condition.notify_all()
        try:
            yield
        finally:
            with self._condition:
                self._readers = self._readers - 1 if shared else 0
                self._condition.notify_all()
