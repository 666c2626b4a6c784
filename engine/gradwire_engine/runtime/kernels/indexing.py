"""Kernels that check indices, and that read or add to a table's rows by index."""

from typing import NamedTuple

import numpy as np

from gradwire_engine.runtime.intrinsics import copy_row, pointer, prefetch
from gradwire_engine.runtime.native import FAILED, OK, ArrayRef, FixedKernel, Pointer, chunk_range, locate, native
from gradwire_engine.runtime.runner import FAILURE_DETAIL

_PREFETCH_ROWS_AHEAD = 12


class CheckIndicesArgs(NamedTuple):
    target: ArrayRef
    indices: ArrayRef
    elements: int
    axis_size: int
    wraps: bool
    """Whether a negative index counts from the end."""


@FixedKernel
def check_indices(args: CheckIndicesArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    """Copy the indices with the negative ones wrapped, or fail with the first one that is out of range."""
    target, indices = pointer(locate(args.target, bases), np.int64), pointer(locate(args.indices, bases), np.int64)
    size, wraps = args.axis_size, args.wraps
    for k in range(args.elements):
        index = indices[k] + size if wraps and indices[k] < 0 else indices[k]
        if not 0 <= index < size:
            pointer(scratch, np.int64)[FAILURE_DETAIL] = indices[k]
            return FAILED
        target[k] = index
    return OK


class GatherArgs(NamedTuple):
    target: ArrayRef
    table: ArrayRef
    indices: ArrayRef
    batches: int
    indices_per_batch: int
    row_bytes: int
    batch_stride: int
    """The table's stride from batch to batch. This and `row_stride` are in bytes."""
    row_stride: int
    chunks: int


@FixedKernel
def gather(args: GatherArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    """Compute `target[b, i] = table[b, indices[b, i]]`."""
    target, table = locate(args.target, bases), locate(args.table, bases)
    indices = pointer(locate(args.indices, bases), np.int64)
    per_batch, row_bytes = args.indices_per_batch, args.row_bytes
    batch_stride, row_stride = args.batch_stride, args.row_stride
    first, end = chunk_range(chunk, args.chunks, args.batches * per_batch)
    for batch in range(first // per_batch, -(-end // per_batch)):
        rows, span = (
            table + batch * batch_stride,
            range(max(first, batch * per_batch), min(end, (batch + 1) * per_batch)),
        )
        if row_bytes == 4:
            for k in span:
                pointer(target, np.int32)[k] = pointer(rows + indices[k] * row_stride, np.int32)[0]
        elif row_bytes == 8:
            for k in span:
                pointer(target, np.int64)[k] = pointer(rows + indices[k] * row_stride, np.int64)[0]
        else:
            for k in span:
                prefetch(rows + indices[min(k + _PREFETCH_ROWS_AHEAD, end - 1)] * row_stride)
                copy_row(target + k * row_bytes, rows + indices[k] * row_stride, row_bytes)
    return OK


class ScatterAddArgs(NamedTuple):
    table: ArrayRef
    values: ArrayRef
    indices: ArrayRef
    batches: int
    indices_per_batch: int
    columns: int
    table_rows: int
    float_bytes: int
    """4 for float32, 8 for float64, and 0 for int64."""
    chunks: int


@native
def _add_rows(table: Pointer, values: Pointer, indices: Pointer, args: ScatterAddArgs, chunk: int) -> None:
    per_batch, columns, table_rows = args.indices_per_batch, args.columns, args.table_rows
    first, end = chunk_range(chunk, args.chunks, args.batches)
    for batch in range(first, end):
        if columns == 1:  # Entering a vector loop costs several times as much as one addition.
            for k in range(batch * per_batch, (batch + 1) * per_batch):
                table[batch * table_rows + indices[k]] += values[k]
            continue
        for k in range(batch * per_batch, (batch + 1) * per_batch):
            row = (batch * table_rows + indices[k]) * columns
            for column in range(columns):
                table[row + column] += values[k * columns + column]


@FixedKernel
def scatter_add(args: ScatterAddArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    """Compute `table[b, indices[b, i]] += values[b, i]`. A chunk takes whole batches, so no two write the same row."""
    table, values = locate(args.table, bases), locate(args.values, bases)
    indices = pointer(locate(args.indices, bases), np.int64)
    if args.float_bytes == 4:
        _add_rows(pointer(table, np.float32), pointer(values, np.float32), indices, args, chunk)
    elif args.float_bytes == 8:
        _add_rows(pointer(table, np.float64), pointer(values, np.float64), indices, args, chunk)
    else:
        _add_rows(pointer(table, np.int64), pointer(values, np.int64), indices, args, chunk)
    return OK
