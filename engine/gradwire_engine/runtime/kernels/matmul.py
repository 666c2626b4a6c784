"""The loops of the matrix product `c = a @ b`, around the register tiles that `codegen/tiles.py` generates.

A tile multiplies a strip of `a`, which is TILE_ROWS rows high, by a panel of `b`, which is a few vectors wide. Each
element is summed along the inner axis in blocks of BLOCK_DEPTH, in order, so no choice of tiles or chunks changes it.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gradwire_engine.runtime.intrinsics import call, pointer
from gradwire_engine.runtime.native import (
    OK,
    WORD_BYTES,
    Address,
    ArrayRef,
    FixedKernel,
    Pointer,
    chunk_range,
    locate,
    native,
)

BLOCK_DEPTH = 256
TILE_ROWS = 6
UNROLL = 4
PREFETCH_BYTES = 128
MAX_BLOCK_ROWS = 192
PACKED_PANELS_BYTES = 128 << 10  # The scratch memory holds some packed panels of `b`, and then the strips of `a`.
PACKED_BYTES = PACKED_PANELS_BYTES + MAX_BLOCK_ROWS * (BLOCK_DEPTH + 1) * WORD_BYTES
_MIN_EFFICIENT_ROWS = 4  # A lower tile has too few sums to keep the processor's multipliers busy.


class BatchAxis(NamedTuple):
    size: int
    a_stride: int
    b_stride: int


class Offsets(NamedTuple):
    """For a `b` that two strides cannot describe, such as a convolution's patches, the offset of each row and column.

    Such a `b` has strides of 0, and is always packed. The routines that pack any other `b` ignore these.
    """

    rows: ArrayRef
    columns: ArrayRef


class MatmulArgs(NamedTuple):
    """The shapes are [..., m, n] for `c`, [..., m, k] for `a` and [..., k, n] for `b`. Strides are in bytes."""

    c: ArrayRef
    a: ArrayRef
    b: ArrayRef
    m: int
    n: int
    k: int
    a_row_stride: int
    a_k_stride: int
    b_k_stride: int
    b_column_stride: int
    """If `b` is packed already, this is the distance between panels divided by their width."""
    b_offsets: Offsets
    itemsize: int
    lanes: int
    panel_columns: int
    tiles: Address
    """A table of the tiles' addresses, by width in vectors and then by height."""
    unrolled_tile: Address
    """A faster tile of full size. This routine and the next two are 0 if they are not to be used."""
    pack_a: Address
    pack_b: Address
    group_columns: int
    """How many columns a strip crosses before the next strip starts. Their panels are packed together."""
    total_rows: int
    """The rows of all matrices in the batch. A chunk computes `chunk_rows` of them, in one block of columns."""
    chunk_rows: int
    column_blocks: int
    batch_rank: int
    batch_axes: Sequence[BatchAxis]


@native
def _next_group(args: MatmulArgs, b: int, k: int, left: int, columns: int) -> tuple[int, int, int, int]:
    """Return the part of `b` that will be packed next, as runs of bytes: its address, their stride, number and length.

    A weight that is used for few rows comes from main memory, so the tiles fetch it while they work on the last part.
    """
    left += args.group_columns
    if left >= columns:
        k, left = (k + BLOCK_DEPTH, 0) if k + BLOCK_DEPTH < args.k else (0, columns)  # The next chunk has those.
    start = b + k * args.b_k_stride + left * args.b_column_stride
    depth, width = min(BLOCK_DEPTH, args.k - k) if args.pack_b else 0, min(args.group_columns, columns)
    if args.b_column_stride == args.itemsize:
        return start, args.b_k_stride, depth, width * args.itemsize
    return start, args.b_column_stride, width if depth else 0, depth * args.itemsize


@native
def _multiply_block(
    args: MatmulArgs, c: int, a: int, b: int, b_offsets: tuple[int, int], rows: int, columns: int, scratch: int
) -> None:
    itemsize, lanes, panel_columns = args.itemsize, args.lanes, args.panel_columns
    tiles, c_row = pointer(args.tiles, np.int64), args.n * itemsize
    for k in range(0, args.k, BLOCK_DEPTH):
        depth = min(BLOCK_DEPTH, args.k - k)
        strips, a_row, a_step = a + k * args.a_k_stride, args.a_row_stride, args.a_k_stride
        strip_row = a_row
        if args.pack_a:
            call(args.pack_a, (scratch + PACKED_PANELS_BYTES, strips, a_step, depth, rows))
            strips, a_row, a_step = scratch + PACKED_PANELS_BYTES, itemsize, TILE_ROWS * itemsize
            strip_row = (depth + 1) * itemsize
        unrolled_tile = args.unrolled_tile if depth % UNROLL == 0 else 0
        for left in range(0, columns, args.group_columns):
            group = min(args.group_columns, columns - left)
            panels = b + k * args.b_k_stride + left * args.b_column_stride
            b_step, b_column = args.b_k_stride, args.b_column_stride
            if args.pack_b:
                row_offsets, column_offsets = b_offsets[0] + k * WORD_BYTES, b_offsets[1] + left * WORD_BYTES
                call(args.pack_b, (scratch, panels, b_step, b_column, depth, group, row_offsets, column_offsets))
                panels, b_step, b_column = scratch, panel_columns * itemsize, -(-depth // lanes) * lanes * itemsize
            last = (group - 1) // panel_columns * panel_columns
            last_tiles = (group - last - 1) // lanes * TILE_ROWS - 1  # Adding a height gives a tile's index.
            full_tiles = (panel_columns // lanes - 1) * TILE_ROWS - 1
            upcoming, run_stride, runs, run_bytes = _next_group(args, b, k, left, columns)
            run = offset = top = 0
            while top < rows:
                height = min(TILE_ROWS, rows - top)
                if TILE_ROWS < rows - top <= 2 * _MIN_EFFICIENT_ROWS and not args.pack_a:
                    height = _MIN_EFFICIENT_ROWS
                strip, corner = strips + top * strip_row, c + top * c_row + left * itemsize
                for j in range(0, group, panel_columns):
                    index = (last_tiles if j == last else full_tiles) + height
                    tile = unrolled_tile if unrolled_tile and index == full_tiles + TILE_ROWS else tiles[index]
                    panel, width = panels + j * b_column, min(panel_columns, group - j)
                    ahead, step = (upcoming + run * run_stride + offset, run_stride) if run < runs else (panel, 0)
                    target = corner + j * itemsize
                    call(tile, (target, c_row, strip, a_row, a_step, panel, b_step, depth, width, k, ahead, step))
                    offset += PREFETCH_BYTES
                    if offset >= run_bytes:
                        run, offset = run + depth // UNROLL, 0
                top += height


@FixedKernel
def matmul(args: MatmulArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    m, n, panel_columns = args.m, args.n, args.panel_columns
    row_chunk, column_block = divmod(chunk, args.column_blocks)
    first_panel, end_panel = chunk_range(column_block, args.column_blocks, -(-n // panel_columns))
    left = first_panel * panel_columns
    columns = min(end_panel * panel_columns, n) - left
    offsets = locate(args.b_offsets.rows, bases), locate(args.b_offsets.columns, bases) + left * WORD_BYTES
    row = row_chunk * args.chunk_rows
    end = min(row + args.chunk_rows, args.total_rows)
    while row < end:
        matrix, top = divmod(row, m)
        rows = min(m - top, end - row)
        if rows > MAX_BLOCK_ROWS:
            blocks = -(-rows // MAX_BLOCK_ROWS)
            rows = -(-rows // (blocks * TILE_ROWS)) * TILE_ROWS
        a = locate(args.a, bases) + top * args.a_row_stride
        b = locate(args.b, bases) + left * args.b_column_stride
        for axis in range(args.batch_rank - 1, -1, -1):
            matrix, index = divmod(matrix, args.batch_axes[axis].size)
            a += index * args.batch_axes[axis].a_stride
            b += index * args.batch_axes[axis].b_stride
        c = locate(args.c, bases) + (row * n + left) * args.itemsize
        _multiply_block(args, c, a, b, offsets, rows, columns, scratch)
        row += rows
    return OK


class PackArgs(NamedTuple):
    """Packs all panels of some matrices, each of which has `k` rows and `n` columns. Strides are in bytes."""

    target: ArrayRef
    b: ArrayRef
    k: int
    n: int
    k_stride: int
    column_stride: int
    offsets: Offsets
    panel_columns: int
    panel_bytes: int
    routine: Address
    panels: int
    """The panels of all matrices, which the chunks share."""
    chunks: int
    batch_rank: int
    batch_axes: Sequence[BatchAxis]


@FixedKernel
def pack(args: PackArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    panels_per_matrix = -(-args.n // args.panel_columns)
    panel, end = chunk_range(chunk, args.chunks, args.panels)
    while panel < end:
        matrix, first = divmod(panel, panels_per_matrix)
        count, left = min(panels_per_matrix - first, end - panel), first * args.panel_columns
        b = locate(args.b, bases) + left * args.column_stride
        for axis in range(args.batch_rank - 1, -1, -1):
            matrix, index = divmod(matrix, args.batch_axes[axis].size)
            b += index * args.batch_axes[axis].b_stride
        target = locate(args.target, bases) + panel * args.panel_bytes
        width = min(count * args.panel_columns, args.n - left)
        rows, columns = locate(args.offsets.rows, bases), locate(args.offsets.columns, bases) + left * WORD_BYTES
        call(args.routine, (target, b, args.k_stride, args.column_stride, args.k, width, rows, columns))
        panel += count
    return OK


class Axis(NamedTuple):
    size: int
    stride: int


class ListOffsetsArgs(NamedTuple):
    target: ArrayRef
    rank: int
    axes: Sequence[Axis]


@FixedKernel
def list_offsets(args: ListOffsetsArgs, bases: Pointer, chunk: int, scratch: int) -> int:
    """Write the offset of each element of a strided array, in row-major order."""
    target, count = pointer(locate(args.target, bases), np.int64), 1
    target[0] = 0
    for axis in range(args.rank - 1, -1, -1):
        for index in range(1, args.axes[axis].size):
            for k in range(count):
                target[index * count + k] = target[k] + index * args.axes[axis].stride
        count *= args.axes[axis].size
    return OK
