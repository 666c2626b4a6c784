"""The lowering rule of the matrix product, which decides how to cut it into blocks and which operands to pack.

`runtime/kernels/matmul.py` explains tiles, strips and panels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gradwire_engine.codegen.tiles import Tiles, get_tiles
from gradwire_engine.compiler.chunks import USUAL_BLOCKS, count_chunks
from gradwire_engine.compiler.lowering import Lowering, lower, new_result
from gradwire_engine.compiler.statements import Access, Cut, DivisibleKernel, Instruction
from gradwire_engine.compiler.views import Buffer, Source, View
from gradwire_engine.core.sizes import concrete_shape
from gradwire_engine.core.tensor import Node, Tensor
from gradwire_engine.primitives.layout import Reshape, Window
from gradwire_engine.primitives.reduction import MatMul
from gradwire_engine.runtime.kernels import matmul as kernels
from gradwire_engine.runtime.kernels.matmul import BLOCK_DEPTH, MAX_BLOCK_ROWS, TILE_ROWS, BatchAxis
from gradwire_engine.runtime.runner import ARENA_BASE

_L1_CACHE_BYTES = 32 << 10
_MIN_PACKED_STEP_BYTES = 256
_MIN_BLOCK_ROWS = 48
_MIN_PIPELINED_ROWS, _MIN_PIPELINED_TRANSPOSED_ROWS = 24, 96
_MAX_PIPELINED_B_BYTES = 128 << 10
"""Each block of rows reads all of `b`, so a larger one would push the block's other data out of the cache."""
_MIN_BLOCKS_TO_PACK_FIRST = 3
_MAX_UNROLLED_PRODUCTS = 128


class _RightOperand(NamedTuple):
    """The `b` of a product. It is gathered if it has `offsets`, and the last two strides of `matrices` are then 0."""

    matrices: View
    elements: View
    """The same leading axes, and then all that the product reads of one matrix."""
    offsets: Sequence[View] = ()
    """The offsets of its rows, and those of its columns."""

    @property
    def has_contiguous_rows(self) -> bool:
        return not self.offsets and self.matrices.strides[-1] == 1

    def pack_routine(self, tiles: Tiles) -> int:
        name = "pack_gathered" if self.offsets else "pack_rows" if self.has_contiguous_rows else "pack_columns"
        return tiles.routines[name]


_NO_OFFSETS = [View(Buffer(0, ARENA_BASE), "int64", (), ())] * 2
"""These stand in for the arguments that only a gathered `b` has."""


@lower.register
def _lower_matmul(op: MatMul, lowering: Lowering, node: Node) -> Source:
    a, b, c = lowering.view(node.inputs[0]), lowering.view(node.inputs[1]), new_result(node)
    if lowering.is_small(c.elements * a.shape[-1], _MAX_UNROLLED_PRODUCTS):
        return _multiply_and_sum(lowering, a, b, c)
    packed = lowering.packed.get(b)
    right = _RightOperand(b, b) if packed else _packable(lowering, node.inputs[1])
    lowering.emit(_Product(a, right, c, packed, get_tiles(c.dtype, lowering.vectors)).kernel())
    return c


def pack_for_loop(lowering: Lowering, weight: Tensor) -> View:
    """Pack a product's second operand now, so that no iteration of the loop that follows has to."""
    right = _packable(lowering, weight)
    instruction = _pack(right, get_tiles(weight.dtype, lowering.vectors))
    lowering.emit(instruction)
    return instruction.writes[0]


def _packable(lowering: Lowering, b: Tensor) -> _RightOperand:
    """A window that cannot be reshaped in place, such as a convolution's patches, is packed straight from its source.

    Its copy, which is several times as large as that source, is then dead code.
    """
    shape, window = concrete_shape(b.shape), _reshaped_window(lowering, b)
    if window is not None and window.reshape(shape) is None and (split := _split_axes(window, shape)):
        patches, first_column_axis = split
        axes = list(map(kernels.Axis, patches.shape, [stride * patches.itemsize for stride in patches.strides]))
        rank = len(shape) - 2
        offsets = [_list_offsets(lowering, x) for x in (axes[rank:first_column_axis], axes[first_column_axis:])]
        return _RightOperand(patches.with_axes(shape, (*patches.strides[:rank], 0, 0)), patches, offsets)
    view = lowering.view(b) if 1 in lowering.view(b).strides[-2:] else lowering.contiguous(b)
    return _RightOperand(view, view)


def _reshaped_window(lowering: Lowering, x: Tensor) -> View | None:
    """If the tensor is a reshaped window, return that window as a view of its source."""
    if not isinstance(x.node.op, Reshape):
        return None
    window = x.node.inputs[0].node
    source = lowering.places.get(window.inputs[0]) if isinstance(window.op, Window) else None
    return source.window(window.op_as(Window)).squeeze() if isinstance(source, View) else None


def _split_axes(view: View, shape: tuple[int, ...]) -> tuple[View, int] | None:
    """Return the view with the batch axes of `shape`, then axes that count its rows, and then those for its columns.

    Also return the first of the columns' axes. For example, a convolution in two groups has patches [6, 3, 3, 8, 8] and
    the shape [2, 27, 64]. The result is [2, 3, 3, 3, 8, 8] and 4. If there is no such view, it is None.
    """
    *batch, rows, columns = shape
    tails = [math.prod(view.shape[axis:]) for axis in range(len(view.shape) + 1)]
    kept = next(axis for axis, tail in enumerate(tails) if rows * columns % tail == 0)
    if columns not in tails[kept:]:
        return None
    split = view.reshape((*batch, rows * columns // tails[kept], *view.shape[kept:]))
    return split and (split, len(split.shape) - len(view.shape) + tails.index(columns))


def _list_offsets(lowering: Lowering, axes: Sequence[kernels.Axis]) -> View:
    target = View.fresh((math.prod(axis.size for axis in axes),), "int64")
    lowering.emit(Instruction(kernels.list_offsets, kernels.ListOffsetsArgs(target, len(axes), axes), [target]))
    return target


def _pack(right: _RightOperand, tiles: Tiles) -> Instruction:
    """Return an instruction that writes `b` as [..., panel, row, column]. A repeated matrix is packed once."""
    b = right.matrices
    *sizes, k, n = b.shape
    batch = [size if stride else 1 for size, stride in zip(sizes, b.strides, strict=False)]
    panels, depth = math.ceil(n / tiles.panel_columns), _round_up(k, tiles.lanes)
    target = View.fresh((*batch, panels, depth, tiles.panel_columns), b.dtype)
    chunks = count_chunks(target.elements * b.itemsize, math.prod(batch) * panels, USUAL_BLOCKS)
    arguments = kernels.PackArgs(
        target=target,
        b=b,
        k=k,
        n=n,
        k_stride=b.strides[-2] * b.itemsize,
        column_stride=b.strides[-1] * b.itemsize,
        offsets=kernels.Offsets(*right.offsets or _NO_OFFSETS),
        panel_columns=tiles.panel_columns,
        panel_bytes=depth * tiles.panel_columns * b.itemsize,
        routine=right.pack_routine(tiles),
        panels=math.prod(batch) * panels,
        chunks=chunks,
        batch_rank=len(batch),
        batch_axes=[BatchAxis(size, 0, stride * b.itemsize) for size, stride in zip(batch, b.strides, strict=False)],
    )
    return Instruction(kernels.pack, arguments, [target], chunks)


class _Product:
    def __init__(self, a: View, right: _RightOperand, c: View, packed: View | None, tiles: Tiles) -> None:
        *batch, self._m, self._n = c.shape
        self._batch, self._k = batch, a.shape[-1]
        self._a = a.broadcast((*batch, self._m, self._k))
        matrices = right.matrices.broadcast((*batch, self._k, self._n))
        of_one_matrix = right.elements.shape[len(right.matrices.shape) - 2 :]
        self._right = _RightOperand(matrices, right.elements.broadcast((*batch, *of_one_matrix)), right.offsets)
        self._c, self._packed, self._tiles = c, packed, tiles
        self._rows = c.elements // self._n
        self._work = self._rows * _round_up(self._n, tiles.lanes) * self._k * c.itemsize / 8

    def kernel(self) -> DivisibleKernel:
        rank, a = len(self._batch), self._a
        loads = [Access(a, rank + 1), Access(self._packed, 0) if self._packed else Access(self._right.elements, rank)]
        loads += [Access(view, 0) for view in self._right.offsets]
        least_rows = _MIN_PIPELINED_TRANSPOSED_ROWS if a.strides[-2] == 1 else _MIN_PIPELINED_ROWS
        is_small = self._k * self._n * a.itemsize <= _MAX_PIPELINED_B_BYTES
        max_chunks = max(2, math.prod(self._batch), self._rows // least_rows) if is_small else 0
        stores = [Access(self._c, rank + 1)]
        return DivisibleKernel("matmul", loads, stores, self._rows, self._work, max_chunks, self._cut)

    def _choose_blocks(self) -> tuple[int, int]:
        """Return a chunk's rows, and the number of blocks of columns. Rows are cut first if the result is tall."""
        m, matrices, panels = self._m, math.prod(self._batch), math.ceil(self._n / self._tiles.panel_columns)
        if (chunks := count_chunks(self._work, matrices * 2)) <= matrices and (chunks == 1 or matrices > 1):
            return m * math.ceil(matrices / chunks), 1
        wanted = count_chunks(self._work, matrices * panels * math.ceil(m / TILE_ROWS), USUAL_BLOCKS)
        wanted = math.ceil(wanted / matrices)
        row_blocks = min(wanted, math.ceil(m / MAX_BLOCK_ROWS))
        if m >= self._n or panels < wanted:
            row_blocks = min(wanted, max(2, m // _MIN_BLOCK_ROWS, wanted // panels))
        row_blocks = 1 << (row_blocks.bit_length() - 1)
        return _round_up(m / row_blocks, 2), min(panels, math.ceil(wanted / row_blocks))

    def _cut(self, chunk_rows: int | None) -> Cut:
        chunk_rows, column_blocks = (chunk_rows, 1) if chunk_rows else self._choose_blocks()
        a, b, tiles, itemsize = self._a, self._right.matrices, self._tiles, self._c.itemsize
        block_rows = min(chunk_rows, self._m, MAX_BLOCK_ROWS)
        # Packing pays for an operand that is spread too widely for the cache, and that a block reads several times.
        # A tile loads rows of `b` as vectors, so packing a transposed or a gathered one is not optional.
        is_wide = self._n > column_blocks * tiles.panel_columns
        pack_a = a.strides[-2] == 1 and _exceeds_cache(a, k_axis=-1) and is_wide
        pack_b = not self._right.has_contiguous_rows or (_exceeds_cache(b, k_axis=-2) and block_rows > TILE_ROWS)
        before, packed = [], self._packed
        is_unaligned = b.strides[-2] % tiles.lanes and self._n > tiles.panel_columns and self._k >= BLOCK_DEPTH
        has_many_blocks = chunk_rows < self._m and self._m >= _MIN_BLOCKS_TO_PACK_FIRST * block_rows
        if (pack_b or is_unaligned) and has_many_blocks and not packed:
            before = [_pack(self._right, tiles)]
            packed = before[0].writes[0]
        unrolled_tile = 0
        if (pack_b or packed) and (pack_a or a.strides[-1] == 1):
            unrolled_tile = tiles.routines["unrolled_packed" if pack_a else "unrolled"]
        b_strides = b.strides
        if packed:
            batch_strides = packed.broadcast((*self._batch, *packed.shape[-3:])).strides[:-3]
            b_strides = (*batch_strides, tiles.panel_columns, packed.shape[-2])
        panel_bytes = _round_up(min(self._k, BLOCK_DEPTH), tiles.lanes) * tiles.panel_columns * itemsize

        arguments = kernels.MatmulArgs(
            c=self._c,
            a=a,
            b=packed or b,
            m=self._m,
            n=self._n,
            k=self._k,
            a_row_stride=a.strides[-2] * itemsize,
            a_k_stride=a.strides[-1] * itemsize,
            b_k_stride=b_strides[-2] * itemsize,
            b_column_stride=b_strides[-1] * itemsize,
            b_offsets=kernels.Offsets(*self._right.offsets or _NO_OFFSETS),
            itemsize=itemsize,
            lanes=tiles.lanes,
            panel_columns=tiles.panel_columns,
            tiles=tiles.table_address,
            unrolled_tile=unrolled_tile,
            pack_a=tiles.routines["pack_strips"] if pack_a else 0,
            pack_b=self._right.pack_routine(tiles) if pack_b and not packed else 0,
            group_columns=max(1, kernels.PACKED_PANELS_BYTES // panel_bytes) * tiles.panel_columns,
            total_rows=self._rows,
            chunk_rows=chunk_rows,
            column_blocks=column_blocks,
            batch_rank=len(self._batch),
            batch_axes=[
                BatchAxis(size, a_stride=a.strides[axis] * itemsize, b_stride=b_strides[axis] * itemsize)
                for axis, size in enumerate(self._batch)
            ],
        )
        chunks = math.ceil(self._rows / chunk_rows) * column_blocks
        return Cut(before, Instruction(kernels.matmul, arguments, [self._c], chunks), [])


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


def _round_up(number: float, unit: int) -> int:
    return math.ceil(number / unit) * unit


def _exceeds_cache(x: View, k_axis: int) -> bool:
    """Return whether one block's steps along the inner axis span more than the first-level cache."""
    step = abs(x.strides[k_axis]) * x.itemsize
    return step >= _MIN_PACKED_STEP_BYTES and step * min(x.shape[k_axis], BLOCK_DEPTH) > _L1_CACHE_BYTES
