"""Writes a fused kernel: nested loops, of which the innermost loads vectors, computes, and stores or reduces them.

A `KernelSpec` fixes only the kernel's structure. Sizes, strides and numbers are arguments (`LoopNestArgs`), so one
kernel serves many shapes and many graphs. A row is one run of the innermost loop.
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from gradwire_engine.codegen.elementwise import cast, emit_elementwise
from gradwire_engine.codegen.ir import SAME_WIDTH_INTEGER, FunctionBuilder, Module, Value
from gradwire_engine.codegen.machine import VectorUnit
from gradwire_engine.core.dtypes import FLOATS, INTEGER_RANGE, ITEMSIZE, DType
from gradwire_engine.core.memory import ALIGNMENT
from gradwire_engine.runtime.native import WORD_BYTES, ArrayRef

_PREFETCH_LINES_PER_ROW = 4
_PREFETCH_ROWS_AHEAD = 6  # Reading this far past the last row index is safe, because memory has slack after it.

StrideKind: TypeAlias = Literal["broadcast", "unit", "strided"]
"""How an operand moves along the innermost axis: not at all, by one element, or by any other stride."""


class OperandSpec(NamedTuple):
    dtype: DType
    stride_kind: StrideKind
    row_indices: int | None = None
    """For a table whose rows are picked by index, the operand that holds the indices. That operand is "broadcast"."""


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


class _LoopNestWriter:
    def __init__(self, spec: KernelSpec, function: FunctionBuilder) -> None:
        self.spec, self.function = spec, function
        float_sizes = [ITEMSIZE[op.dtype] for op in spec.ops if op.dtype in FLOATS]
        tables = [operand for operand in spec.operands if operand.row_indices is not None]
        picks_single_elements = bool(tables) and all(table.stride_kind == "broadcast" for table in tables)
        self.is_vectorized = spec.rank > 0 and not picks_single_elements
        self.lanes = spec.vectors.width // min(float_sizes, default=4) if self.is_vectorized else 1
        self.addresses: list[Value] = []
        """Each operand's address at the start of the current row."""
        self.strides: list[list[Value]] = []
        self.values: dict[int, Value] = {}
        """The results of the ops that have been emitted, by their numbers."""
        self.picked_rows: dict[int, Value] = {}
        """For each operand whose rows are picked, the index of the current row."""
        self.load_mask: Value | None = None
        self._words_read = 0

    def write(self) -> None:
        function = self.function
        extents = self._read_arguments()
        with ExitStack() as outer_loops:
            for axis, extent in enumerate(extents[:-1]):
                loop = outer_loops.enter_context(function.loop(extent, *self.addresses))
                self.addresses = loop.carried
                loop.carried = [at + strides[axis] for at, strides in zip(self.addresses, self.strides, strict=True)]
            self.addresses = [self._row_address(operand, extents) for operand in range(len(self.addresses))]
            if self.is_vectorized:
                self._write_row(extents[-1])
            else:
                self._write_single_element()
        function.finish()

    def _read_arguments(self) -> list[Value]:
        """Load the `LoopNestArgs`, and return the shape of this call's chunk."""
        rank = self.spec.rank
        _, bases, chunk, _ = self.function.parameters
        chunk_length, *extents = self._read_words(1 + rank)
        for operand in self.spec.operands:
            base, offset, chunk_stride, *strides = self._read_words(3 + rank + (operand.row_indices is not None))
            self.addresses.append(self.function.load(bases, base * WORD_BYTES) + offset + chunk * chunk_stride)
            self.strides.append(strides)
        for index, op in enumerate(self.spec.ops):
            if op.function == "number":
                self.values[index] = self._read_number(op.dtype).splat(self.lanes)
        if rank:
            extents[0] = (extents[0] - chunk * chunk_length).intrinsic("smin", chunk_length)
        return extents

    def _read_words(self, count: int) -> list[Value]:
        arguments, first = self.function.parameters[0], self._words_read
        self._words_read += count
        return [self.function.load(arguments, WORD_BYTES * k) for k in range(first, self._words_read)]

    def _read_number(self, dtype: DType) -> Value:
        bits = cast(self._read_words(1)[0], SAME_WIDTH_INTEGER.get(dtype, dtype))
        return bits.convert("bitcast", dtype) if dtype in FLOATS else bits

    def _row_address(self, operand: int, extents: Sequence[Value]) -> Value:
        """Return where an operand's current row starts. Of picked rows that are read, prefetch one that is to come."""
        row_indices = self.spec.operands[operand].row_indices
        if row_indices is None:
            return self.addresses[operand]
        table, indices = self.addresses[operand], self.addresses[row_indices]
        row_stride = self.strides[operand].pop()
        self.picked_rows[operand] = row = self.function.load(indices, 0)
        if all(store.operand != operand for store in self.spec.stores):
            upcoming = table + self.function.load(indices, ITEMSIZE["int64"] * _PREFETCH_ROWS_AHEAD) * row_stride
            self.function.prefetch(upcoming, 0)
            for line in range(1, _PREFETCH_LINES_PER_ROW if self.is_vectorized else 1):
                last = (extents[-1] - 1) * self.strides[operand][-1]
                self.function.prefetch(upcoming, last.intrinsic("smin", line * ALIGNMENT))
        return table + row.intrinsic("smax", 0) * row_stride

    def _if_row_is_used(self, operand: int) -> AbstractContextManager[None]:
        """Skip the enclosed stores at row -1, which marks an unused place among the picked rows."""
        return self.function.only_if(self.picked_rows[operand] >= 0) if operand in self.picked_rows else nullcontext()

    def _write_single_element(self) -> None:
        self._load_broadcast_operands()
        self._emit_ops()
        for store in self.spec.stores:
            with self._if_row_is_used(store.operand):
                self._store_scalar(store, self.values[store.op])

    def _write_row(self, length: Value) -> None:
        """Write the innermost loop. Its body computes a whole vector, and then stores all of it or a masked part."""
        function, lanes = self.function, self.lanes
        self._load_broadcast_operands()
        reductions = [store for store in self.spec.stores if self._is_broadcast(store.operand)]
        vector_stores = [store for store in self.spec.stores if not self._is_broadcast(store.operand)]
        before = function.block
        head, whole, partial, after = (function.label() for _ in range(4))

        function.jump(head)
        function.begin(head)
        column = function.phi(function.word(0), before)
        totals = [function.phi(self._identity(store), before) for store in reductions]
        self.column = column.value
        remaining = length - self.column
        # Past the row's end, contiguous loads read slack or a neighbour, and strided ones repeat the last element.
        # Those bits may be subnormal numbers, on which Intel's processors are slow, so a cheap mask keeps them out.
        if self.spec.vectors.has_mask_registers:
            self.load_mask = function.first_lanes(remaining.intrinsic("smin", lanes), lanes)
        if any(operand.stride_kind == "strided" for operand in self.spec.operands):
            self.lane_columns = [(self.column + k).intrinsic("smin", length - 1) for k in range(lanes)]
        self._emit_ops()
        results = [self._value_to_store(store) for store in vector_stores]
        function.branch(remaining >= lanes, whole, partial, likely=True)

        def store_and_reduce(mask: Value | None) -> list[Value]:
            """Store the lanes that the mask selects, and return the reductions' new totals."""
            for store, value in zip(vector_stores, results, strict=True):
                with self._if_row_is_used(store.operand):
                    self._store_vector(store.operand, value, mask)
            terms = [self.values[store.op] for store in reductions]
            if mask is not None:
                terms = [mask.select(x, self._identity(store)) for store, x in zip(reductions, terms, strict=True)]
            return [_combine(store, total.value, x) for store, total, x in zip(reductions, totals, terms, strict=True)]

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
        for store, final, value in zip(reductions, finals, partial_totals, strict=True):
            final.add_incoming(value, partial_end)
            self._store_scalar(store, final.value)

    def _is_broadcast(self, operand: int) -> bool:
        return self.spec.operands[operand].stride_kind == "broadcast"

    def _identity(self, store: ElementStore) -> Value:
        dtype = self.spec.ops[store.op].dtype
        return self.function.constant(reduction_identity(store.combiner or "add", dtype), dtype, self.lanes)

    def _load_broadcast_operands(self) -> None:
        """Load the operands that are the same all along the row, once, into every lane."""
        for index, op in enumerate(self.spec.ops):
            if op.function == "load" and self._is_broadcast(op.inputs[0]):
                element = self.function.load(self.addresses[op.inputs[0]], 0, memory_dtype(op.dtype))
                self.values[index] = cast(element.splat(self.lanes), op.dtype)

    def _emit_ops(self) -> None:
        for index, op in enumerate(self.spec.ops):
            if index in self.values:
                continue
            if op.function == "load":
                self.values[index] = self._load_vector(op.inputs[0])
            elif op.function == "zero":
                self.values[index] = self.function.constant(0, op.dtype, self.lanes)
            else:
                self.values[index] = emit_elementwise(op.function, op.dtype, *(self.values[k] for k in op.inputs))

    def _load_vector(self, operand: int) -> Value:
        dtype, stride_kind, _ = self.spec.operands[operand]
        address, stored_as = self.addresses[operand], memory_dtype(dtype)
        if stride_kind == "unit" and self.load_mask is not None and dtype in FLOATS:
            return self.function.load_masked(address, self.column * ITEMSIZE[dtype], dtype, self.load_mask)
        if stride_kind == "unit":
            return cast(self.function.load(address, self.column * ITEMSIZE[dtype], stored_as, self.lanes), dtype)
        vector = self.function.undefined(stored_as, self.lanes)
        for lane, column in enumerate(self.lane_columns):
            element = self.function.load(address, column * self.strides[operand][-1], stored_as)
            vector = vector.with_lane(lane, element)
        return cast(vector, dtype)

    def _value_to_store(self, store: ElementStore) -> Value:
        value = self.values[store.op]
        return _combine(store, self._load_vector(store.operand), value) if store.accumulates else value

    def _store_vector(self, operand: int, value: Value, mask: Value | None) -> None:
        value = cast(value, memory_dtype(value.dtype))
        address = self.addresses[operand]
        if self.spec.operands[operand].stride_kind == "unit":
            self.function.store(value, address, self.column * ITEMSIZE[value.dtype], mask)
            return
        # The lanes are stored backwards, so that the row's true last element overwrites its repeats.
        for lane, column in reversed(list(enumerate(self.lane_columns))):
            self.function.store(value.lane(lane), address, column * self.strides[operand][-1])

    def _store_scalar(self, store: ElementStore, value: Value) -> None:
        """Combine a vector's lanes into one element, by halves, and store that."""
        address, dtype = self.addresses[store.operand], value.dtype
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
