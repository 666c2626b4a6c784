"""How an instruction's work is cut, so that threads can share it and a run can be stopped."""

from __future__ import annotations

from gradwire_engine.core.errors import LimitError

_CHUNK_WORK = 50_000
_USUAL_CHUNKS = 32
# A run can be stopped only between chunks. These take about a tenth of a second, and half a minute.
_LONG_WORK, _MOST_WORK = 2**31, 2**39


def chunks_for(work: float, most: int, usual: int = _USUAL_CHUNKS) -> int:
    """How many chunks to cut work into, counted in plain operations on elements.

    It depends on shapes alone, never on the threads at hand, so results do not either.
    """
    if work > _MOST_WORK * max(most, 1):
        raise LimitError("one op has too much work that cannot be divided; put a long axis first", code="too_slow")
    chunks = min(int(work // _CHUNK_WORK), max(usual, int(work // _LONG_WORK)), most)
    return 1 << chunks.bit_length() - 1 if chunks > 1 else 1
