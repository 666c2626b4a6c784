"""The memory that a run needs beyond its inputs and results. Runs reuse it, so they find it in the cache."""

from gradwire_engine.core.memory import address, allocate
from gradwire_engine.runtime.native import SCRATCH_BYTES

_MOST_KEPT = 4
_LARGEST_KEPT = 256 << 20


class Workspace:
    def __init__(self, arena_bytes: int) -> None:
        self.arena_bytes = arena_bytes
        self.words, self._arena = allocate([SCRATCH_BYTES // 8], "int64"), allocate([arena_bytes], "uint8")
        self.scratch, self.arena = address(self.words), address(self._arena)

    def release(self) -> None:
        if len(_idle) < _MOST_KEPT and self.arena_bytes <= _LARGEST_KEPT:
            _idle.append(self)


_idle: list[Workspace] = []


def workspace(arena_bytes: int) -> Workspace:
    """One that is the caller's alone, until it is released."""
    try:
        space = _idle.pop()
    except IndexError:
        return Workspace(arena_bytes)
    return space if space.arena_bytes >= arena_bytes else Workspace(arena_bytes)


def drop_idle_workspaces() -> None:
    _idle.clear()
