"""Tapes: forward passes that a caller has asked to keep, so that it can differentiate them later.

A tape holds the inputs and the parameters of its pass and no intermediate values, which `backward` computes again.
"""

import threading

from cachetools import TTLCache

from gradwire_engine.core.errors import quote
from gradwire_engine.model.feed import Feed
from gradwire_server.protocol.messages import new_id
from gradwire_server.protocol.problems import NotFoundError

MAX_TAPES = 64


class TapeCache:
    """Keeps the latest `MAX_TAPES` tapes, or as many as fit in `max_bytes`. A tape expires when it goes unused."""

    def __init__(self, max_bytes: int, ttl_seconds: float) -> None:
        def weight(tape: Feed) -> int:
            size = sum(x.nbytes for x in (*tape.inputs.values(), *tape.resident.values()))
            return min(max(size, max_bytes // MAX_TAPES), max_bytes)

        self._tapes: TTLCache[str, Feed] = TTLCache(max_bytes, ttl_seconds, getsizeof=weight)
        self._lock = threading.Lock()

    def add(self, feed: Feed) -> str:
        tape_id = new_id()
        with self._lock:
            self._tapes[tape_id] = feed
        return tape_id

    def __getitem__(self, tape_id: str) -> Feed:
        with self._lock:
            try:
                feed = self._tapes[tape_id]
            except KeyError:
                reason = f"a session keeps its latest {MAX_TAPES}, each for {self._tapes.ttl:g} s after its last use"
                raise NotFoundError(f"there is no tape {quote(tape_id)}; {reason}", code="unknown_tape") from None
            self._tapes[tape_id] = feed  # Storing the tape again restarts its time to live.
        return feed

    def clear(self) -> None:
        with self._lock:
            self._tapes.clear()

    def expire(self) -> None:
        with self._lock:
            self._tapes.expire()
