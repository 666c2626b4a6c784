"""Writes a fused kernel: nested loops, of which the innermost loads vectors, computes, and stores or reduces them.

A `KernelSpec` fixes only the kernel's structure. Sizes, strides and numbers are arguments (`LoopNestArgs`), so one
kernel serves many shapes and many graphs. A row is one run of the innermost loop.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from gradwire_engine.codegen.elementwise import cast, emit_elementwise
from gradwire_engine.codegen.ir import SAME_WIDTH_INTEGER, FunctionBuilder, Module, Value
from gradwire_engine.codegen.machine import VectorUnit
from gradwire_engine.core.dtypes import FLOATS, INTEGER_RANGE, ITEMSIZE, DType
from gradwire_engine.core.memory import ALIGNMENT
from gradwire_engine.runtime.native import WORD_BYTES, ArrayRef

JAMMED_ROWS = 4
_PREFETCH_LINES_PER_ROW = 4
_PREFETCH_ROWS_AHEAD = 6  # Reading this far past the last row index is safe, because memory has slack after it.

StrideKind: TypeAlias = Literal["broadcast", "unit", "strided"]
"""How an operand moves along the innermost axis: not at all, by one element, or by any other stride."""


class OperandSpec(NamedTuple):
    dtype: DType
    stride_kind: StrideKind
    row_indices: int | None = None
    """For a table whose rows are picked by index, the operand that holds the indices. That operand is "broadcast"."""
    is_shared: bool = False
    """In a jammed kernel, whether the rows that are taken together all use the same elements."""


class ElementOp(NamedTuple):
    """One operation on an element. Its `function` is an element-wise primitive of earlier ops, or one of these:

    - "load" reads the operand whose number is its one input;
    - "number" is the next of the kernel's `numbers`;
    - "zero" is the constant 0.
    """

    function: str
    dtype: DType
    inputs: tuple[int, ...]


class ElementStore(NamedTuple):
    """Writes the result of the op with the number `op` to an operand."""

    op: int
    operand: int
    combiner: str | None
    """The function that combines elements which land in the same place."""
    accumulates: bool
    """Whether the value that is already in memory is combined too."""


@dataclass(frozen=True)
class KernelSpec:
    """Everything that a fused kernel's code depends on. It is the key of the kernel cache."""

    rank: int
    operands: tuple[OperandSpec, ...]
    ops: tuple[ElementOp, ...]
    stores: tuple[ElementStore, ...]
    vectors: VectorUnit
    is_jammed: bool = False
    """Whether the innermost loop takes JAMMED_ROWS rows at once, which is known as unroll-and-jam.

    Their sums then overlap in time, and they share the loop's overhead. No sum changes its order.
    """
    is_widened: bool = False
    """Whether its vectors are two registers wide, so that a sum has two chains of additions that overlap in time."""


class OperandArgs(NamedTuple):
    """Where an operand lies. Strides are in bytes."""

    start: ArrayRef
    chunk_stride: int
    strides: Sequence[int]
    """One stride for each axis. A table whose rows are picked has one more, the stride between its rows."""


class LoopNestArgs(NamedTuple):
    """A fused kernel's arguments. `_LoopNestWriter._read_arguments` reads them in this order."""

    chunk_length: int
    """Chunks cut the first axis into pieces of this length."""
    shape: Sequence[int]
    operands: Sequence[OperandArgs]
    numbers: Sequence[int]
    """The bit patterns of the constants."""


def write_kernel(spec: KernelSpec, module: Module, name: str) -> None:
    """Add a function to the module that follows the calling convention in `runtime/native.py`."""
    _LoopNestWriter(spec, FunctionBuilder(module, name, 4)).write()


def reduction_identity(combiner: str, dtype: DType) -> float:
    """Return the value that a reduction starts from."""
    lowest, highest = (-math.inf, math.inf) if dtype in FLOATS else INTEGER_RANGE[dtype]
    return {"add": 0, "maximum": lowest, "minimum": highest}[combiner]


@dataclass
class _Row:
    """What has been emitted for one row."""

    addresses: list[Value]
    """Each operand's address at the row's start."""
    values: dict[int, Value]
    """The results of the ops, by their numbers."""
    picked: dict[int, Value] = field(default_factory=dict)
    """For each operand whose rows are picked, the index of this one."""


class _LoopNestWriter:
    def __init__(self, spec: KernelSpec, function: FunctionBuilder) -> None:
        self.spec, self.function = spec, function
        float_sizes = [ITEMSIZE[op.dtype] for op in spec.ops if op.dtype in FLOATS]
        tables = [operand for operand in spec.operands if operand.row_indices is not None]
        picks_single_elements = bool(tables) and all(table.stride_kind == "broadcast" for table in tables)
        self.is_vectorized = spec.rank > 0 and not picks_single_elements
        width = spec.vectors.width * (2 if spec.is_widened else 1)
        self.lanes = width // min(float_sizes, default=4) if self.is_vectorized else 1
        self.extents: list[Value] = []
        self.strides: list[list[Value]] = []
        self.numbers: dict[int, Value] = {}
        self.load_mask: Value | None = None
        self._words_read = 0

    def write(self) -> None:
        addresses = self._read_arguments()
        self._write_loops(0, addresses)
        self.function.finish()

    def _write_loops(self, axis: int, addresses: list[Value]) -> None:
        """Write the loops over this axis and those within it."""
        function = self.function
        if axis >= self.spec.rank - 1:
            self._write_rows([addresses])
            return
        extent = self.extents[axis]
        with ExitStack() as stack:
            if self.spec.is_jammed and axis == self.spec.rank - 2:
                jammed, extent = extent & -JAMMED_ROWS, extent & (JAMMED_ROWS - 1)
                with function.only_if(jammed > 0), function.loop(jammed, *addresses, step=JAMMED_ROWS) as loop:
                    self._write_rows([self._advance(loop.carried, axis, k) for k in range(JAMMED_ROWS)])
                    loop.carried = self._advance(loop.carried, axis, JAMMED_ROWS)
                addresses = self._advance(addresses, axis, jammed)
                stack.enter_context(function.only_if(extent > 0))
            with function.loop(extent, *addresses) as loop:
                self._write_loops(axis + 1, loop.carried)
                loop.carried = self._advance(loop.carried, axis, 1)

    def _advance(self, addresses: Sequence[Value], axis: int, steps: Value | int) -> list[Value]:
        return [
            at if operand.is_shared and axis == self.spec.rank - 2 else at + strides[axis] * steps
            for at, strides, operand in zip(addresses, self.strides, self.spec.operands, strict=True)
        ]

    def _read_arguments(self) -> list[Value]:
        """Load the `LoopNestArgs` for this call's chunk, and return where each operand starts."""
        rank, addresses = self.spec.rank, []
        _, bases, chunk, _ = self.function.parameters
        chunk_length, *self.extents = self._read_words(1 + rank)
        for operand in self.spec.operands:
            base, offset, chunk_stride, *strides = self._read_words(3 + rank + (operand.row_indices is not None))
            addresses.append(self.function.load(bases, base * WORD_BYTES) + offset + chunk * chunk_stride)
            self.strides.append(strides)
        for index, op in enumerate(self.spec.ops):
            if op.function == "number":
                self.numbers[index] = self._read_number(op.dtype).splat(self.lanes)
        if rank:
            self.extents[0] = (self.extents[0] - chunk * chunk_length).intrinsic("smin", chunk_length)
        return addresses

    def _read_words(self, count: int) -> list[Value]:
        arguments, first = self.function.parameters[0], self._words_read
        self._words_read += count
        return [self.function.load(arguments, WORD_BYTES * k) for k in range(first, self._words_read)]

    def _read_number(self, dtype: DType) -> Value:
        bits = cast(self._read_words(1)[0], SAME_WIDTH_INTEGER.get(dtype, dtype))
        return bits.convert("bitcast", dtype) if dtype in FLOATS else bits

    def _start_row(self, addresses: Sequence[Value]) -> _Row:
        """Find the picked rows, and load the operands that are the same all along the row, once, into every lane."""
        row = _Row(list(addresses), dict(self.numbers))
        for operand, spec in enumerate(self.spec.operands):
            if spec.row_indices is not None:
                self._pick_row(row, operand, addresses[spec.row_indices])
        for index, op in enumerate(self.spec.ops):
            if op.function == "load" and self._is_broadcast(op.inputs[0]):
                element = self.function.load(row.addresses[op.inputs[0]], 0, memory_dtype(op.dtype))
                row.values[index] = cast(element.splat(self.lanes), op.dtype)
        return row

    def _pick_row(self, row: _Row, operand: int, indices: Value) -> None:
        """Move an operand's address from its table to its row. If it is read, prefetch a row that is to come."""
        table, (*strides, row_stride) = row.addresses[operand], self.strides[operand]
        row.picked[operand] = self.function.load(indices, 0)
        row.addresses[operand] = table + row.picked[operand].intrinsic("smax", 0) * row_stride
        if all(store.operand != operand for store in self.spec.stores):
            upcoming = table + self.function.load(indices, ITEMSIZE["int64"] * _PREFETCH_ROWS_AHEAD) * row_stride
            self.function.prefetch(upcoming, 0)
            for line in range(1, _PREFETCH_LINES_PER_ROW if self.is_vectorized else 1):
                last = (self.extents[-1] - 1) * strides[-1]
                self.function.prefetch(upcoming, last.intrinsic("smin", line * ALIGNMENT))

    def _if_row_is_used(self, row: _Row, operand: int) -> AbstractContextManager[None]:
        """Skip the enclosed stores at row -1, which marks an unused place among the picked rows."""
        return self.function.only_if(row.picked[operand] >= 0) if operand in row.picked else nullcontext()

    def _write_rows(self, starts: Sequence[Sequence[Value]]) -> None:
        rows = list(map(self._start_row, starts))
        if self.is_vectorized:
            self._write_vector_loop(rows, self.extents[-1])
            return
        (row,) = rows
        self._emit_ops(row)
        for store in self.spec.stores:
            with self._if_row_is_used(row, store.operand):
                self._store_scalar(row, store, row.values[store.op])

    def _write_vector_loop(self, rows: Sequence[_Row], length: Value) -> None:
        """Write the innermost loop. Its body computes a whole vector, and then stores all of it or a masked part."""
        function, lanes = self.function, self.lanes
        reductions = [(row, store) for row in rows for store in self.spec.stores if self._is_broadcast(store.operand)]
        before = function.block
        head, whole, partial, after = (function.label() for _ in range(4))

        function.jump(head)
        function.begin(head)
        column = function.phi(function.word(0), before)
        totals = [function.phi(self._identity(store), before) for _, store in reductions]
        self.column = column.value
        remaining = length - self.column
        # Past the row's end, contiguous loads read slack or a neighbour, and strided ones repeat the last element.
        # Those bits may be subnormal numbers, on which Intel's processors are slow, so a cheap mask keeps them out.
        if self.spec.vectors.has_mask_registers:
            self.load_mask = function.first_lanes(remaining.intrinsic("smin", lanes), lanes)
        if any(operand.stride_kind == "strided" for operand in self.spec.operands):
            self.lane_columns = [(self.column + k).intrinsic("smin", length - 1) for k in range(lanes)]
        for row in rows:
            self._emit_ops(row)
        results = list(self._vectors_to_store(rows))
        function.branch(remaining >= lanes, whole, partial, likely=True)

        def store_and_reduce(mask: Value | None) -> list[Value]:
            """Store the lanes that the mask selects, and return the reductions' new totals."""
            for row, operand, value in results:
                with self._if_row_is_used(row, operand):
                    self._store_vector(row, operand, value, mask)
            terms = [(store, row.values[store.op]) for row, store in reductions]
            if mask is not None:
                terms = [(store, mask.select(x, self._identity(store))) for store, x in terms]
            return [_combine(store, total.value, x) for (store, x), total in zip(terms, totals, strict=True)]

        function.begin(whole)
        whole_totals = store_and_reduce(None)
        whole_end = function.block
        for phi, value in zip((column, *totals), (self.column + lanes, *whole_totals), strict=True):
            phi.add_incoming(value)
        function.branch(remaining > lanes, head, after, likely=True)

        function.begin(partial)
        partial_totals = store_and_reduce(function.first_lanes(remaining, lanes))
        partial_end = function.block
        function.jump(after)

        function.begin(after)
        finals = [function.phi(value, whole_end) for value in whole_totals]
        for (row, store), final, value in zip(reductions, finals, partial_totals, strict=True):
            final.add_incoming(value, partial_end)
            self._store_scalar(row, store, final.value)

    def _is_broadcast(self, operand: int) -> bool:
        return self.spec.operands[operand].stride_kind == "broadcast"

    def _identity(self, store: ElementStore) -> Value:
        dtype = self.spec.ops[store.op].dtype
        return self.function.constant(reduction_identity(store.combiner or "add", dtype), dtype, self.lanes)

    def _emit_ops(self, row: _Row) -> None:
        for index, op in enumerate(self.spec.ops):
            if index in row.values:
                continue
            if op.function == "load":
                row.values[index] = self._load_vector(row, op.inputs[0])
            elif op.function == "zero":
                row.values[index] = self.function.constant(0, op.dtype, self.lanes)
            else:
                row.values[index] = emit_elementwise(op.function, op.dtype, *(row.values[k] for k in op.inputs))

    def _load_vector(self, row: _Row, operand: int) -> Value:
        dtype, stride_kind, *_ = self.spec.operands[operand]
        address, stored_as = row.addresses[operand], memory_dtype(dtype)
        if stride_kind == "unit" and self.load_mask is not None and dtype in FLOATS:
            return self.function.load_masked(address, self.column * ITEMSIZE[dtype], dtype, self.load_mask)
        if stride_kind == "unit":
            return cast(self.function.load(address, self.column * ITEMSIZE[dtype], stored_as, self.lanes), dtype)
        stride = self.strides[operand][self.spec.rank - 1]
        elements = [self.function.load(address, column * stride, stored_as) for column in self.lane_columns]
        return cast(self.function.vector(elements), dtype)

    def _vectors_to_store(self, rows: Sequence[_Row]) -> Iterator[tuple[_Row, int, Value]]:
        """Yield each vector with its row and its operand. Rows that share a target have one vector between them."""
        for store in self.spec.stores:
            if self._is_broadcast(store.operand):
                continue
            for group in [rows] if self.spec.operands[store.operand].is_shared else [[row] for row in rows]:
                terms = [self._load_vector(group[0], store.operand)] if store.accumulates else []
                terms += [row.values[store.op] for row in group]
                yield group[0], store.operand, functools.reduce(functools.partial(_combine, store), terms)

    def _store_vector(self, row: _Row, operand: int, value: Value, mask: Value | None) -> None:
        value = cast(value, memory_dtype(value.dtype))
        address = row.addresses[operand]
        if self.spec.operands[operand].stride_kind == "unit":
            self.function.store(value, address, self.column * ITEMSIZE[value.dtype], mask)
            return
        # The lanes are stored backwards, so that the row's true last element overwrites its repeats.
        for lane, column in reversed(list(enumerate(self.lane_columns))):
            self.function.store(value.lane(lane), address, column * self.strides[operand][self.spec.rank - 1])

    def _store_scalar(self, row: _Row, store: ElementStore, value: Value) -> None:
        """Combine a vector's lanes into one element, by halves, and store that."""
        address, dtype = row.addresses[store.operand], value.dtype
        while value.lanes > 1:
            half = value.lanes // 2
            value = _combine(store, value.shuffle(range(half)), value.shuffle(range(half, 2 * half)))
        if store.accumulates:
            value = _combine(store, cast(self.function.load(address, 0, memory_dtype(dtype), 1), dtype), value)
        self.function.store(cast(value, memory_dtype(dtype)), address, 0)


def _combine(store: ElementStore, a: Value, b: Value) -> Value:
    assert store.combiner is not None
    return emit_elementwise(store.combiner, a.dtype, a, b)


def memory_dtype(dtype: DType) -> DType:
    """A bool is one bit in a register, and one byte in memory."""
    return "uint8" if dtype == "bool" else dtype
