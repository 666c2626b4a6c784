"""The rows of a table that a step touches. Nothing here depends on the table's size."""

import numpy as np

from gradwire_engine.runtime.intrinsics import copy_row, memset, pointer
from gradwire_engine.runtime.native import OK, Pointer, kernel, native, operand


@native
def _merge(words: Pointer, bases: Pointer, merged: Pointer, values: Pointer) -> None:
    unique, places = pointer(operand(words, bases, 0), np.int64), pointer(operand(words, bases, 2), np.int32)
    rows, width, mask, found = pointer(operand(words, bases, 3), np.int64), words[11], words[13] - 1, 0
    merged_at, values_at, row_bytes = operand(words, bases, 1), operand(words, bases, 4), width * words[12]
    for k in range(words[10]):
        if rows[k] < 0:
            continue
        bucket = (rows[k] * 0x2545F4914F6CDD1D >> 32) & mask
        while places[bucket] and unique[places[bucket] - 1] != rows[k]:
            bucket = (bucket + 1) & mask
        if places[bucket]:
            target, source = np.uint64((places[bucket] - 1) * width), np.uint64(k * width)
            for column in range(np.uint64(width)):
                merged[target + column] += values[source + column]
        else:
            copy_row(merged_at + found * row_bytes, values_at + k * row_bytes, row_bytes)
            unique[found] = rows[k]
            found += 1
            places[bucket] = found
    memset(merged_at + found * row_bytes, 0, (words[10] - found) * row_bytes)


@kernel
def merge_rows(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """unique rows, merged values, a hash table, rows, values | count, width, itemsize, buckets"""
    merged, values = operand(words, bases, 1), operand(words, bases, 4)
    memset(operand(words, bases, 0), -1, 8 * words[10])
    memset(operand(words, bases, 2), 0, 4 * words[13])
    if words[12] == 4:
        _merge(words, bases, pointer(merged, np.float32), pointer(values, np.float32))
    else:
        _merge(words, bases, pointer(merged, np.float64), pointer(values, np.float64))
    return OK
