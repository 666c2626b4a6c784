"""A counter-based random generator: element `k` of a draw is SplitMix64's output for the draw's keys and `k`."""

from typing import NamedTuple

import numpy as np

from gradwire_engine.runtime.intrinsics import pointer
from gradwire_engine.runtime.native import OK, ArrayRef, FixedKernel, Pointer, chunk_range, locate, native

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


@native
def splitmix64(state: np.uint64, counter: int) -> np.uint64:
    z = state + np.uint64(counter) * _GOLDEN_GAMMA
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


class UniformArgs(NamedTuple):
    target: ArrayRef
    keys: ArrayRef
    draws: int
    keys_per_draw: int
    elements_per_draw: int
    itemsize: int
    stream: int
    chunks: int


@FixedKernel
def uniform(args: UniformArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    """Fill `target` with floats in [0, 1). One output of the generator makes a float64, or two float32s."""
    keys = pointer(locate(args.keys, bases), np.int64)
    keys_per_draw, elements, itemsize = args.keys_per_draw, args.elements_per_draw, args.itemsize
    for draw in range(args.draws):
        target = locate(args.target, bases) + draw * elements * itemsize
        state = np.uint64(args.stream)
        for k in range(keys_per_draw):
            state = splitmix64(state, keys[draw * keys_per_draw + k])
        if itemsize == 8:
            first, end = chunk_range(chunk, args.chunks, elements)
            for k in range(first, end):
                pointer(target, np.float64)[k] = np.int64(splitmix64(state, k) >> np.uint64(11)) * 2.0**-53
        else:
            singles, unit = pointer(target, np.float32), np.float32(2.0**-24)
            first, end = chunk_range(chunk, args.chunks, elements // 2)
            for k in range(first, end):
                bits = splitmix64(state, k)
                singles[2 * k] = np.float32(np.int32(bits >> np.uint64(40))) * unit
                singles[2 * k + 1] = np.float32(np.int32(bits & np.uint64(0xFFFFFF))) * unit
            if elements % 2 and chunk == 0:
                bits = splitmix64(state, elements // 2)
                singles[elements - 1] = np.float32(np.int32(bits >> np.uint64(40))) * unit
    return OK
