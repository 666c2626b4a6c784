"""Keeps the event loop polling between the calls of a hot loop, since a core that sleeps is slow to wake."""

import asyncio
import time


class Lingering:
    """Polls for `seconds` after a reply, if that would have caught the call which was just answered."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._until = 0.0
        self._is_worthwhile = self._is_polling = False

    def received(self) -> None:
        self._is_worthwhile, self._until = time.perf_counter() < self._until, 0

    def replied(self) -> None:
        self._until = time.perf_counter() + self._seconds
        if self._is_worthwhile and not self._is_polling:
            self._poll()

    def _poll(self) -> None:
        self._is_polling = time.perf_counter() < self._until
        if self._is_polling:
            asyncio.get_running_loop().call_soon(self._poll)
