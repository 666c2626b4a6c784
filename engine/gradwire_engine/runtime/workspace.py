"""The memory that a run needs beyond its inputs and results. Runs reuse it, so they find it in the cache."""

from collections.abc import Iterator
from contextlib import contextmanager

from gradwire_engine.core.memory import address, allocate
from gradwire_engine.runtime.native import SCRATCH_BYTES

_MOST_KEPT = 4
_LARGEST_KEPT = 256 << 20


class Workspace:
    def __init__(self, arena_bytes: int) -> None:
        self.arena_bytes = arena_bytes
        self.words = allocate([(SCRATCH_BYTES + arena_bytes) // 8], "int64")
        self.scratch = address(self.words)
        self.arena = self.scratch + SCRATCH_BYTES


_idle: list[Workspace] = []


@contextmanager
def workspace(arena_bytes: int) -> Iterator[Workspace]:
    try:
        space = _idle.pop()
    except IndexError:
        space = None
    if space is None or space.arena_bytes < arena_bytes:
        space = Workspace(arena_bytes)
    try:
        yield space
    finally:
        if len(_idle) < _MOST_KEPT and space.arena_bytes <= _LARGEST_KEPT:
            _idle.append(space)
