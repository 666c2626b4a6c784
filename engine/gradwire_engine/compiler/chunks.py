"""Decides how many chunks an instruction's work is cut into, so that threads can share it and a run can be cancelled.

Work is counted in plain operations on elements.
"""

from gradwire_engine.core.errors import LimitError

_MIN_WORK_PER_CHUNK = 50_000
_USUAL_CHUNKS = 32
USUAL_BLOCKS = 8
"""The usual count for a product or a pipeline, whose chunks each have a set-up to repay."""
# A run can be cancelled only between chunks. These amounts take about a tenth of a second, and half a minute.
_LONG_CHUNK_WORK, _MAX_WORK_PER_CHUNK = 2**31, 2**39


def count_chunks(work: float, max_chunks: int, usual: int = _USUAL_CHUNKS) -> int:
    """Return a power of two, which is more than `usual` only if the chunks would otherwise be long.

    The count depends on shapes alone, and never on the number of threads, so results do not depend on that either.
    """
    if work > _MAX_WORK_PER_CHUNK * max(max_chunks, 1):
        raise LimitError("one op has too much work that cannot be divided; put a long axis first", code="too_slow")
    chunks = min(int(work // _MIN_WORK_PER_CHUNK), max(usual, int(work // _LONG_CHUNK_WORK)), max_chunks)
    return 1 << (chunks.bit_length() - 1) if chunks > 1 else 1
