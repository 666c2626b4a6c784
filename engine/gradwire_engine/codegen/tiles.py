"""Generates the register tiles of the matrix product, and the routines that pack its operands for them.

`runtime/kernels/matmul.py` has the loops that call them, and explains strips and panels. The three routines that pack
`b` take the same arguments, of which each ignores two or three: the target, the source, the strides along the inner
axis and between columns, the depth, the width, and the addresses of the rows' offsets and of the columns'.
"""

import functools
import threading
from collections.abc import Callable

import numpy as np

from gradwire_engine.codegen import disk_cache
from gradwire_engine.codegen.ir import FunctionBuilder, Module, Value
from gradwire_engine.codegen.machine import MachineCode, VectorUnit, compile_module
from gradwire_engine.core.dtypes import ITEMSIZE, DType
from gradwire_engine.core.memory import ALIGNMENT, address
from gradwire_engine.runtime.kernels.matmul import PREFETCH_BYTES, TILE_ROWS, UNROLL
from gradwire_engine.runtime.native import WORD_BYTES

_MAX_PACKED_ROWS = 4
_STRIP_LANES = 8  # the smallest power of two that holds TILE_ROWS elements


class Tiles:
    """A tile for each height up to TILE_ROWS and each width up to a panel, so that a matrix's edges waste no work."""

    def __init__(self, dtype: DType, vectors: VectorUnit) -> None:
        self.dtype, self.itemsize = dtype, ITEMSIZE[dtype]
        self.vector_bytes = vectors.width
        self.lanes = vectors.width // self.itemsize
        self.vectors_per_panel = 4 if vectors.registers >= 32 else 2
        self.panel_columns = self.lanes * self.vectors_per_panel

        module = Module()
        shapes = [(rows, count) for count in range(1, self.vectors_per_panel + 1) for rows in range(1, TILE_ROWS + 1)]
        for rows, count in shapes:
            self._write_tile(module, f"tile{rows}x{count}", rows, count)
        full = TILE_ROWS, self.vectors_per_panel
        self._write_tile(module, "unrolled", *full, known_a_step=self.itemsize)
        self._write_tile(
            module, "unrolled_packed", *full, known_a_step=self.itemsize * TILE_ROWS, known_a_row=self.itemsize
        )
        self._write_pack_strips(module)
        self._write_pack_rows(module)
        self._write_pack_columns(module)
        self._write_pack_gathered(module)

        key = disk_cache.key_of(module)
        if not (file := disk_cache.read(key)):
            disk_cache.write([key], file := compile_module(module))
        self._code = MachineCode(file)
        self.routines = self._code.addresses
        self._table = np.array([self.routines[f"tile{rows}x{count}"] for rows, count in shapes], np.int64)
        self.table_address = address(self._table)

    def _load(self, start: Value, offset: Value | int) -> Value:
        return start.function.load(start, offset, self.dtype, self.lanes)

    def _write_tile(
        self, module: Module, name: str, rows: int, vectors: int, known_a_step: int = 0, known_a_row: int = 0
    ) -> None:
        """Write a tile that keeps `rows` by `vectors` sums in registers, while it steps along the inner axis.

        A tile whose step through `a` is known expects a packed `b`, and takes UNROLL steps per iteration. Each
        iteration also prefetches at `ahead`, which moves by `ahead_step`, since the tile leaves memory idle. If
        `earlier_depth` is positive, `c` already holds the sums of the earlier blocks, and the tile adds to them.
        """
        function = FunctionBuilder(module, name, 12)
        c, c_row, a, a_row, a_step, b, b_step, depth, width, earlier_depth, ahead, ahead_step = function.parameters
        row_offsets = [(known_a_row or a_row) * i for i in range(rows)]
        steps = UNROLL if known_a_step else 1
        zeros = [function.constant(0, self.dtype, self.lanes)] * (rows * vectors)
        with function.loop(depth, a, b, ahead, *zeros, step=steps) as loop:
            a_column, b_row, upcoming, *sums = loop.carried
            for line in range(0, PREFETCH_BYTES if known_a_step else 0, ALIGNMENT):
                function.prefetch(upcoming, line)
            for _ in range(steps):
                b_vectors = [self._load(b_row, j * self.vector_bytes) for j in range(vectors)]
                for i, offset in enumerate(row_offsets):
                    factor = function.load(a_column, offset, self.dtype).splat(self.lanes)
                    for j, b_vector in enumerate(b_vectors):
                        sums[i * vectors + j] = factor.fma(b_vector, sums[i * vectors + j])
                a_column += known_a_step or a_step
                b_row += vectors * self.vector_bytes if known_a_step else b_step
            loop.carried = [a_column, b_row, upcoming + ahead_step, *sums]

        places = [(c + c_row * i, j * self.vector_bytes) for i in range(rows) for j in range(vectors)]
        sums = loop.carried[3:]
        totals = function.replace_if(
            earlier_depth > 0, sums, lambda: [self._load(*at) + part for at, part in zip(places, sums, strict=True)]
        )
        last_lanes = width - (vectors - 1) * self.lanes  # Only the last vector of a row can be partial.
        whole, partial = function.label(), function.label()
        function.branch(last_lanes < self.lanes, partial, whole)
        for label in (whole, partial):
            function.begin(label)
            mask = function.first_lanes(last_lanes, self.lanes) if label == partial else None
            for k, (place, total) in enumerate(zip(places, totals, strict=True)):
                function.store(total, *place, mask if k % vectors == vectors - 1 else None)
            function.finish()

    def _write_pack_strips(self, module: Module) -> None:
        """Write the routine that packs an `a` whose columns are contiguous, so that each strip is contiguous.

        Each store writes more elements than a strip is high. The next store overwrites the excess, and a spare column
        at the end of each strip takes that of the last one.
        """
        function = FunctionBuilder(module, "pack_strips", 5)
        target, source, step, depth, rows = function.parameters
        bytes_per_row = (depth + 1) * self.itemsize
        with function.loop(depth, step=_MAX_PACKED_ROWS) as k:
            columns = [(k.index + j).intrinsic("smin", depth - 1) for j in range(_MAX_PACKED_ROWS)]
            starts = [(source + j * step, target + j * (TILE_ROWS * self.itemsize)) for j in columns]
            with function.loop(rows, step=TILE_ROWS) as i:
                for source_column, target_column in starts:
                    elements = function.load(source_column, i.index * self.itemsize, self.dtype, _STRIP_LANES)
                    function.store(elements, target_column, i.index * bytes_per_row)
        function.finish()

    def _panel_bytes_per_column(self, depth: Value) -> Value:
        """A packed panel has room for whole squares of `lanes` rows."""
        return ((depth + (self.lanes - 1)) & -self.lanes) * self.itemsize

    def _packed_offset(self, column: Value, depth: Value) -> Value:
        """Return where a column starts among packed panels."""
        within = column & (self.panel_columns - 1)
        return (column - within) * self._panel_bytes_per_column(depth) + within * self.itemsize

    def _write_pack_rows(self, module: Module) -> None:
        """Write the routine that packs some panels of a `b` whose rows are contiguous.

        It takes a few rows at a time across all the panels, so that both its reads and its writes are runs of lines.
        """
        function = FunctionBuilder(module, "pack_rows", 8)
        target, source, step, _, depth, width, _, _ = function.parameters
        last_offset = (width - 1) / self.lanes * self.vector_bytes
        row_bytes, per_column = self.vectors_per_panel * self.vector_bytes, self._panel_bytes_per_column(depth)
        count = min(_MAX_PACKED_ROWS, self.lanes)
        with function.loop(depth, step=count) as k:
            rows = [source + (k.index + i).intrinsic("smin", depth - 1) * step for i in range(count)]
            with function.loop(width, step=self.panel_columns) as j:
                corner = target + j.index * per_column + k.index * row_bytes
                for vector in range(self.vectors_per_panel):
                    offset = (j.index * self.itemsize + vector * self.vector_bytes).intrinsic("smin", last_offset)
                    for i, row in enumerate(rows):
                        function.store(self._load(row, offset), corner, i * row_bytes + vector * self.vector_bytes)
        function.finish()

    def _write_pack_columns(self, module: Module) -> None:
        """Write the routine that packs some panels of a `b` whose columns are contiguous, by transposing squares."""
        function = FunctionBuilder(module, "pack_columns", 8)
        target, source, _, column_stride, depth, width, _, _ = function.parameters
        lanes, row_bytes = self.lanes, self.vectors_per_panel * self.vector_bytes
        with function.loop(width, step=lanes) as j:
            starts = [source + (j.index + lane).intrinsic("smin", width - 1) * column_stride for lane in range(lanes)]
            top = target + self._packed_offset(j.index, depth)
            with function.loop(depth, step=lanes) as k:
                square = _transpose([self._load(start, k.index * self.itemsize) for start in starts])
                corner = top + k.index * row_bytes
                for row, vector in enumerate(square):
                    function.store(vector, corner, row * row_bytes)
        function.finish()

    def _write_pack_gathered(self, module: Module) -> None:
        """Write the routine that packs some panels of a `b` whose rows and columns have lists of offsets.

        A vector's columns are usually one or two runs of neighbours, which two loads and a blend can fetch.
        """
        function = FunctionBuilder(module, "pack_gathered", 8)
        target, source, _, _, depth, width, row_offsets, column_offsets = function.parameters
        lanes, row_bytes = self.lanes, self.vectors_per_panel * self.vector_bytes

        def pack_vectors(top: Value, load: Callable[[Value], Value]) -> None:
            with function.loop(depth) as k:
                vector = load(source + function.load(row_offsets, k.index * WORD_BYTES))
                function.store(vector, top, k.index * row_bytes)

        with function.loop(width, step=lanes) as j:
            columns = [(width - 1 - j.index).intrinsic("smin", lane) for lane in range(lanes)]
            offsets = [function.load(column_offsets, (j.index + column) * WORD_BYTES) for column in columns]
            # This is where a vector load would start to put each column into its lane. All columns of a run share it.
            starts = [offset - column * self.itemsize for offset, column in zip(offsets, columns, strict=True)]
            first, last, by_lane = starts[0], starts[-1], function.vector(starts)
            in_first = by_lane.equals(first.splat(lanes))
            # A last run that starts before the first could make a load begin before the array.
            is_scattered = (~in_first & by_lane.differs(last.splat(lanes))).any() | (last < first)
            top = target + self._packed_offset(j.index, depth)
            with function.only_if(~is_scattered):
                pack_vectors(top, lambda row: in_first.select(self._load(row, first), self._load(row, last)))
            with function.only_if(is_scattered):
                pack_vectors(top, lambda row: function.vector([function.load(row, at, self.dtype) for at in offsets]))
        function.finish()


def _transpose(rows: list[Value]) -> list[Value]:
    """Transpose a square matrix in registers, by swapping the off-diagonal blocks of ever smaller squares."""
    lanes = len(rows)
    block = lanes // 2
    while block:
        upper = [k - block + lanes if k & block else k for k in range(lanes)]
        lower = [k + lanes if k & block else k + block for k in range(lanes)]
        rows = [
            rows[i - block].shuffle(lower, row) if i & block else row.shuffle(upper, rows[i + block])
            for i, row in enumerate(rows)
        ]
        block //= 2
    return rows


_cached_tiles = functools.cache(Tiles)
_lock = threading.Lock()


def get_tiles(dtype: DType, vectors: VectorUnit) -> Tiles:
    # Bytecode holds bare addresses into the tiles, so callers that race must all get the instance that stays cached.
    with _lock:
        return _cached_tiles(dtype, vectors)
