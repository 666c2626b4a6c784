"""A counter-based generator: element `k` of a draw is SplitMix64's output for the draw's key and `k`."""

import numpy as np

from gradwire_engine.runtime.intrinsics import pointer
from gradwire_engine.runtime.native import OK, Pointer, kernel, native, operand, share

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@native
def _mix(state: np.uint64, counter: int) -> np.uint64:
    z = state + np.uint64(counter) * _GOLDEN
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@kernel
def uniform(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """target, keys | draws, keys a draw, elements a draw, itemsize, stream, chunks"""
    keys, key_count, count, size = pointer(operand(words, bases, 1), np.int64), words[5], words[6], words[7]
    for draw in range(words[4]):
        state, target = np.uint64(words[8]), operand(words, bases, 0) + draw * count * size
        for k in range(key_count):
            state = _mix(state, keys[draw * key_count + k])
        if size == 8:
            first, end = share(chunk, words[9], count)
            for k in range(first, end):
                pointer(target, np.float64)[k] = np.int64(_mix(state, k) >> np.uint64(11)) * 2.0**-53
        else:
            singles, unit = pointer(target, np.float32), np.float32(2.0**-24)
            first, end = share(chunk, words[9], count // 2)
            for k in range(first, end):
                bits = _mix(state, k)
                singles[2 * k] = np.float32(np.int32(bits >> np.uint64(40))) * unit
                singles[2 * k + 1] = np.float32(np.int32(bits & np.uint64(0xFFFFFF))) * unit
            if count % 2 and chunk == 0:
                singles[count - 1] = np.float32(np.int32(_mix(state, count // 2) >> np.uint64(40))) * unit
    return OK
