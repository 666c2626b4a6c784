"""The lowering rule of the matrix product, which decides how to cut it into blocks and which operands to pack.

`runtime/kernels/matmul.py` explains tiles, strips and panels.
"""

import math

from gradwire_engine.codegen.tiles import get_tiles
from gradwire_engine.compiler.chunks import count_chunks
from gradwire_engine.compiler.lowering import Lowering, lower, new_result
from gradwire_engine.compiler.statements import Instruction
from gradwire_engine.compiler.views import Source, View
from gradwire_engine.core.tensor import Node
from gradwire_engine.primitives.reduction import MatMul
from gradwire_engine.runtime.kernels.matmul import BLOCK_DEPTH, MAX_BLOCK_ROWS, TILE_ROWS, BatchAxis, MatmulArgs, matmul

_L1_CACHE_BYTES = 32 << 10
_USUAL_CHUNKS = 8
_MIN_BLOCK_ROWS = 48
_MAX_UNROLLED_PRODUCTS = 128


@lower.register
def _lower_matmul(op: MatMul, lowering: Lowering, node: Node) -> Source:
    a, b, c = lowering.view(node.inputs[0]), lowering.view(node.inputs[1]), new_result(node)
    if lowering.is_small(c.elements * a.shape[-1], _MAX_UNROLLED_PRODUCTS):
        return _multiply_and_sum(lowering, a, b, c)
    if 1 not in b.strides[-2:]:
        b = lowering.contiguous(node.inputs[1])
    *batch, m, n = c.shape
    k, itemsize = a.shape[-1], c.itemsize
    a, b = a.broadcast((*batch, m, k)), b.broadcast((*batch, k, n))
    tiles = get_tiles(c.dtype, lowering.vectors)

    matrices, strips, panels = math.prod(batch), math.ceil(m / TILE_ROWS), math.ceil(n / tiles.panel_columns)
    work = c.elements * k * itemsize / 8
    wanted_blocks = math.ceil(count_chunks(work, matrices * panels * strips, _USUAL_CHUNKS) / matrices)
    row_blocks = _count_row_blocks(m, n, strips, panels, wanted_blocks)
    column_blocks = min(panels, math.ceil(wanted_blocks / row_blocks))
    tasks = matrices * row_blocks * column_blocks
    chunks = min(tasks, count_chunks(work, tasks * 2))

    # Packing pays for an operand that is spread too widely for the cache, and that a block reads several times.
    pack_a = pack_b = unrolled_tile = 0
    if a.strides[-2] == 1 and _exceeds_cache(a, k_axis=-1) and panels > column_blocks:
        pack_a = tiles.routines["pack_strips"]
    if b.strides[-1] != 1:  # A tile loads rows of `b` as vectors, so this packing is not optional.
        pack_b = tiles.routines["pack_columns"]
    elif _exceeds_cache(b, k_axis=-2) and strips > 2 * row_blocks:
        pack_b = tiles.routines["pack_rows"]
    if pack_b and pack_a:
        unrolled_tile = tiles.routines["unrolled_packed"]
    elif pack_b and a.strides[-1] == 1:
        unrolled_tile = tiles.routines["unrolled"]

    arguments = MatmulArgs(
        c=c,
        a=a,
        b=b,
        m=m,
        n=n,
        k=k,
        a_row_stride=a.strides[-2] * itemsize,
        a_k_stride=a.strides[-1] * itemsize,
        b_k_stride=b.strides[-2] * itemsize,
        b_column_stride=b.strides[-1] * itemsize,
        itemsize=itemsize,
        lanes=tiles.lanes,
        panel_columns=tiles.panel_columns,
        tiles=tiles.table_address,
        unrolled_tile=unrolled_tile,
        pack_a=pack_a,
        pack_b=pack_b,
        row_blocks=row_blocks,
        column_blocks=column_blocks,
        tasks=tasks,
        chunks=chunks,
        batch_rank=len(batch),
        batch_axes=[
            BatchAxis(size, a_stride=a.strides[axis] * itemsize, b_stride=b.strides[axis] * itemsize)
            for axis, size in enumerate(batch)
        ],
    )
    lowering.emit(Instruction(matmul, arguments, [c], chunks))
    return c


def _multiply_and_sum(lowering: Lowering, a: View, b: View, c: View) -> View:
    shape = (*c.shape[:-1], a.shape[-1], c.shape[-1])

    def repeated(x: View, axis: int) -> View:
        sizes, strides = list(x.shape), list(x.strides)
        sizes.insert(axis, shape[axis - len(x.shape) - 1])
        strides.insert(axis, 0)
        return x._replace(shape=tuple(sizes), strides=tuple(strides))

    factors = repeated(a, len(a.shape)), repeated(b, len(b.shape) - 2)
    products = lowering.assign("multiply", View.fresh(shape, c.dtype), *factors, max_unrolled=_MAX_UNROLLED_PRODUCTS)
    lowering.assign(
        "cast", repeated(c, len(c.shape) - 1), products, combiner="add", max_unrolled=_MAX_UNROLLED_PRODUCTS
    )
    return c


def _count_row_blocks(m: int, n: int, strips: int, panels: int, wanted_blocks: int) -> int:
    """Cut the rows further if the result is tall, or has too few panels to give the wanted number of blocks."""
    blocks = math.ceil(m / MAX_BLOCK_ROWS)
    if m >= n or panels < wanted_blocks:
        for_threads = min(wanted_blocks, max(2, m // _MIN_BLOCK_ROWS))
        blocks = min(strips, max(blocks, for_threads))
    if wanted_blocks > 1 and 1 < blocks < strips:
        blocks += blocks % 2  # An even number is shared more evenly.
    return blocks


def _exceeds_cache(x: View, k_axis: int) -> bool:
    """Return whether one block's steps along the inner axis span more than the first-level cache."""
    return abs(x.strides[k_axis]) * x.itemsize * min(x.shape[k_axis], BLOCK_DEPTH) > _L1_CACHE_BYTES
