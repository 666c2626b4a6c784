"""Sorting and running sums, along rows of float64 or int64."""

import numpy as np

from gradwire_engine.runtime.intrinsics import pointer
from gradwire_engine.runtime.native import OK, Pointer, kernel, native, operand, share


@native
def _sort_row(x: Pointer, order: Pointer, spare: Pointer, words: Pointer) -> None:
    """Some passes of a merge sort from the bottom up, whose last one ends in `order`."""
    length, descending, passes, first, last = words[7], words[9], words[11], words[12], words[13]
    source, target = (spare, order) if (passes - first) % 2 else (order, spare)
    for k in range(0 if first else length):
        source[k] = k
    for number in range(first, last):
        width = 1 << number
        for start in range(0, length, 2 * width):
            middle, end = min(start + width, length), min(start + 2 * width, length)
            left, right = start, middle
            for k in range(start, end):
                from_right = left == middle
                if not from_right and right < end:
                    low, high = x[source[right]], x[source[left]]
                    low, high = (high, low) if descending else (low, high)
                    from_right = low < high or (high != high and low == low)
                target[k] = source[right if from_right else left]
                left, right = left + (not from_right), right + from_right
        source, target = target, source


@kernel
def argsort(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """target, spare, x | rows, length, floats, descending, chunks, passes, and the range of them to make now"""
    first, end = share(chunk, words[10], words[6])
    for row in range(first, end):
        offset = 8 * row * words[7]
        order, spare = (
            pointer(operand(words, bases, 0) + offset, np.int64),
            pointer(operand(words, bases, 1) + offset, np.int64),
        )
        if words[8]:
            _sort_row(pointer(operand(words, bases, 2) + offset, np.float64), order, spare, words)
        else:
            _sort_row(pointer(operand(words, bases, 2) + offset, np.int64), order, spare, words)
    return OK


@native
def _sum_rows(x: Pointer, rows: int, length: int) -> None:
    for row in range(rows):
        for k in range(row * length + 1, (row + 1) * length):
            x[k] += x[k - 1]


@kernel
def running_sum(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """x, in place | rows, length, floats"""
    if words[4]:
        _sum_rows(pointer(operand(words, bases, 0), np.float64), words[2], words[3])
    else:
        _sum_rows(pointer(operand(words, bases, 0), np.int64), words[2], words[3])
    return OK
