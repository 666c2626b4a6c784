"""Lowering for the matrix product: how to cut it, and which operands to pack."""

import math

from gradwire_engine.codegen.tiles import tiles_for
from gradwire_engine.compiler.chunks import chunks_for
from gradwire_engine.compiler.lowering import Lowering, lower, result_of
from gradwire_engine.compiler.statements import Instruction
from gradwire_engine.compiler.views import Source
from gradwire_engine.core.tensor import Node
from gradwire_engine.primitives.reduction import MatMul
from gradwire_engine.runtime.kernels.matmul import DEPTH, MOST_BLOCK_ROWS, TILE_ROWS, matmul

_NEAR_BYTES = 32 << 10  # an operand that spans less stays in the first-level cache, however it lies
_USUAL_CHUNKS = 8


@lower.register
def _matmul(op: MatMul, program: Lowering, node: Node) -> Source:
    a, b, c = program.view(node.inputs[0]), program.view(node.inputs[1]), result_of(node)
    if 1 not in b.strides[-2:]:
        b = program.contiguous(node.inputs[1])
    (*batch, m, n), k, size = c.shape, a.shape[-1], c.itemsize
    a, b = a.broadcast((*batch, m, k)), b.broadcast((*batch, k, n))
    tiles, matrices, depth = tiles_for(c.dtype, program.vectors), math.prod(batch), min(k, DEPTH)

    panels, strips = math.ceil(n / tiles.panel), math.ceil(m / TILE_ROWS)
    work = c.elements * k * size / 8
    wanted = math.ceil(chunks_for(work, matrices * panels * strips, _USUAL_CHUNKS) / matrices)
    row_blocks = math.ceil(m / MOST_BLOCK_ROWS)
    if m >= n or panels < wanted:
        row_blocks = min(strips, max(row_blocks, min(wanted, max(2, m // 48))))
    if wanted > 1 and 1 < row_blocks < strips:
        row_blocks += row_blocks % 2
    column_blocks = min(panels, math.ceil(wanted / row_blocks))
    tasks = matrices * row_blocks * column_blocks
    chunks = min(tasks, chunks_for(work, tasks * 2))

    pack_a = a.strides[-2] == 1 and abs(a.strides[-1]) * size * depth > _NEAR_BYTES and panels > column_blocks
    pack_b = "pack_columns" if b.strides[-1] != 1 else None
    if not pack_b and abs(b.strides[-2]) * size * depth > _NEAR_BYTES and strips > 2 * row_blocks:
        pack_b = "pack_rows"

    unrolled = pack_b and ("unrolled_packed" if pack_a else "unrolled" if a.strides[-1] == 1 else None)
    words = [m, n, k, *(stride * size for stride in (*a.strides[-2:], *b.strides[-2:])), size]
    words += [tiles.lanes, tiles.panel, tiles.table]
    words += [tiles.routines[name] if name else 0 for name in (unrolled, "pack_strips" if pack_a else None, pack_b)]
    words += [row_blocks, column_blocks, tasks, chunks, len(batch)]
    for axis, extent in enumerate(batch):
        words += [extent, a.strides[axis] * size, b.strides[axis] * size]
    program.emit(Instruction(matmul, [c, a, b, *words], [c], chunks))
    return c
