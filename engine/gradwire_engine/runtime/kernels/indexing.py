"""Rows by index."""

import numpy as np

from gradwire_engine.runtime.intrinsics import copy_row, pointer, prefetch
from gradwire_engine.runtime.native import FAILED, OK, Pointer, kernel, native, operand, share

_AHEAD = 12  # rows


@kernel
def check_indices(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """target, indices | count, size, wraps"""
    target, indices = pointer(operand(words, bases, 0), np.int64), pointer(operand(words, bases, 1), np.int64)
    size, wraps = words[5], words[6]
    for k in range(words[4]):
        index = indices[k] + size if wraps and indices[k] < 0 else indices[k]
        if not 0 <= index < size:
            pointer(scratch, np.int64)[0] = indices[k]
            return FAILED
        target[k] = index
    return OK


@kernel
def gather(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """target, table, indices | batch, count, row bytes, the table's bytes between batches and rows, chunks"""
    target, table = operand(words, bases, 0), operand(words, bases, 1)
    indices = pointer(operand(words, bases, 2), np.int64)
    count, width, batch_stride, row_stride = words[7], words[8], words[9], words[10]
    first, end = share(chunk, words[11], words[6] * count)
    batch, left = first // count, count - first % count
    for k in range(first, end):
        row = table + batch * batch_stride + indices[k] * row_stride
        if width == 4:
            pointer(target, np.int32)[k] = pointer(row, np.int32)[0]
        elif width == 8:
            pointer(target, np.int64)[k] = pointer(row, np.int64)[0]
        else:
            prefetch(table + batch * batch_stride + indices[min(k + _AHEAD, end - 1)] * row_stride)
            copy_row(target + k * width, row, width)
        left -= 1
        if left == 0:
            batch, left = batch + 1, count
    return OK


@native
def _scatter(table: Pointer, values: Pointer, indices: Pointer, words: Pointer, chunk: int) -> None:
    count, width, rows = words[7], words[8], words[9]
    first, end = share(chunk, words[11], words[6])
    for batch in range(first, end):
        for k in range(batch * count, (batch + 1) * count):
            row = (batch * rows + indices[k]) * width
            for column in range(width):
                table[row + column] += values[k * width + column]


@kernel
def scatter_add(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """table, values, indices | batch, count, width, rows, itemsize (0 for int64), chunks"""
    table, values = operand(words, bases, 0), operand(words, bases, 1)
    indices = pointer(operand(words, bases, 2), np.int64)
    if words[10] == 4:
        _scatter(pointer(table, np.float32), pointer(values, np.float32), indices, words, chunk)
    elif words[10] == 8:
        _scatter(pointer(table, np.float64), pointer(values, np.float64), indices, words, chunk)
    else:
        _scatter(pointer(table, np.int64), pointer(values, np.int64), indices, words, chunk)
    return OK
