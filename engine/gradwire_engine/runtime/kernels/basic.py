"""Filling, counting, checking, and the last step of a reduction that was cut into chunks."""

import math

import numpy as np

from gradwire_engine.runtime.intrinsics import memset, pointer
from gradwire_engine.runtime.native import FAILED, OK, Pointer, kernel, native, operand, share

ADD, MAXIMUM, MINIMUM = range(3)
FLOAT32, FLOAT64, INT64 = range(3)


@native
def _fill(target: Pointer, first: int, end: int, bits: int) -> None:
    for k in range(first, end):
        target[k] = bits


@kernel
def fill(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """target | count, itemsize, bits, chunks. Elements of one byte can only be zeroed."""
    target, size, bits = operand(words, bases, 0), words[3], words[4]
    first, end = share(chunk, words[5], words[2])
    if bits == 0:
        memset(target + first * size, 0, (end - first) * size)
    elif size == 4:
        _fill(pointer(target, np.int32), first, end, bits)
    else:
        _fill(pointer(target, np.int64), first, end, bits)
    return OK


@kernel
def iota(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """target | count"""
    target = pointer(operand(words, bases, 0), np.int64)
    for k in range(words[2]):
        target[k] = k
    return OK


@native
def _combine(target: Pointer, partials: Pointer, count: int, parts: int, combiner: int) -> None:
    for k in range(count):
        target[k] = partials[k]
    for part in range(1, parts):
        for k in range(count):
            so_far, value = target[k], partials[part * count + k]
            if combiner == ADD:
                target[k] = so_far + value
            elif value != value or (value > so_far if combiner == MAXIMUM else value < so_far):
                target[k] = value


@kernel
def combine(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """target, partials | count, parts, combiner, type. Chunk order is fixed, so load cannot change the result."""
    target, partials = operand(words, bases, 0), operand(words, bases, 1)
    count, parts, combiner = words[4], words[5], words[6]
    if words[7] == FLOAT32:
        _combine(pointer(target, np.float32), pointer(partials, np.float32), count, parts, combiner)
    elif words[7] == FLOAT64:
        _combine(pointer(target, np.float64), pointer(partials, np.float64), count, parts, combiner)
    else:
        _combine(pointer(target, np.int64), pointer(partials, np.int64), count, parts, combiner)
    return OK


@kernel
def require_finite(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """a float64"""
    return OK if math.isfinite(pointer(operand(words, bases, 0), np.float64)[0]) else FAILED
