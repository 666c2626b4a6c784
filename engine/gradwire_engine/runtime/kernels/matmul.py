"""The loops around the generated register tiles of a matrix product.

Each element is summed along the inner axis in blocks of DEPTH, in order, so no choice of tiles or chunks changes it.
"""

import numpy as np

from gradwire_engine.runtime.intrinsics import call, pointer
from gradwire_engine.runtime.native import OK, Pointer, kernel, native, operand, share

DEPTH = 256
TILE_ROWS = 6
UNROLL = 4
MOST_BLOCK_ROWS = 192
_PANEL_BYTES = 128 << 10  # of scratch, for a packed panel of b; packed rows of a follow it

# The words after the operands c, a and b. Strides are in bytes. Then, per batch axis: its size, a's and b's stride.
(
    M,
    N,
    K,
    A_ROW,
    A_STEP,
    B_STEP,
    B_COLUMN,
    SIZE,
    LANES,
    PANEL,
    TILES,
    UNROLLED_TILE,
    PACK_A,
    PACK_B,
    ROW_BLOCKS,
    COLUMN_BLOCKS,
    TASKS,
    CHUNKS,
    BATCH_RANK,
    BATCH_AXES,
) = range(6, 26)


@native
def _block(words: Pointer, c: int, a: int, b: int, rows: int, columns: int, scratch: int) -> None:
    size, lanes, panel, tiles = words[SIZE], words[LANES], words[PANEL], pointer(words[TILES], np.int64)
    c_row = words[N] * size
    for k in range(0, words[K], DEPTH):
        depth = min(DEPTH, words[K] - k)
        left, a_row, a_step = a + k * words[A_STEP], words[A_ROW], words[A_STEP]
        tile_stride = TILE_ROWS * a_row
        if words[PACK_A]:
            call(words[PACK_A], (scratch + _PANEL_BYTES, left, a_step, depth, rows))
            left, a_row, a_step = scratch + _PANEL_BYTES, size, TILE_ROWS * size
            tile_stride = (depth + 1) * a_step
        for j in range(0, columns, panel):
            width = min(panel, columns - j)
            right, b_step = b + k * words[B_STEP] + j * words[B_COLUMN], words[B_STEP]
            if words[PACK_B]:
                call(words[PACK_B], (scratch, right, b_step, words[B_COLUMN], depth, width))
                right, b_step = scratch, panel * size
            variants, strip = (width - 1) // lanes * TILE_ROWS - 1, left
            is_regular = words[UNROLLED_TILE] and width > panel - lanes and depth % UNROLL == 0
            full = words[UNROLLED_TILE] if is_regular else tiles[variants + TILE_ROWS]
            for i in range(0, rows, TILE_ROWS):
                tile = full if rows - i >= TILE_ROWS else tiles[variants + rows - i]
                call(tile, (c + i * c_row + j * size, c_row, strip, a_row, a_step, right, b_step, depth, width, k))
                strip += tile_stride


@kernel
def matmul(words: Pointer, bases: Pointer, chunk: int, scratch: int) -> int:
    """A task is one block of rows and columns of one matrix in the batch."""
    m, n, size, panel = words[M], words[N], words[SIZE], words[PANEL]
    row_blocks, column_blocks = words[ROW_BLOCKS], words[COLUMN_BLOCKS]
    first, end = share(chunk, words[CHUNKS], words[TASKS])
    for task in range(first, end):
        matrix, block = divmod(task, row_blocks * column_blocks)
        c = operand(words, bases, 0) + matrix * m * n * size
        a, b = operand(words, bases, 1), operand(words, bases, 2)
        for axis in range(words[BATCH_RANK] - 1, -1, -1):
            matrix, index = divmod(matrix, words[BATCH_AXES + 3 * axis])
            a += index * words[BATCH_AXES + 3 * axis + 1]
            b += index * words[BATCH_AXES + 3 * axis + 2]
        top, bottom = share(block // column_blocks, row_blocks, (m + TILE_ROWS - 1) // TILE_ROWS)
        left, right = share(block % column_blocks, column_blocks, (n + panel - 1) // panel)
        top, left = top * TILE_ROWS, left * panel
        rows, columns = min(bottom * TILE_ROWS, m) - top, min(right * panel, n) - left
        c += (top * n + left) * size
        _block(words, c, a + top * words[A_ROW], b + left * words[B_COLUMN], rows, columns, scratch)
    return OK
