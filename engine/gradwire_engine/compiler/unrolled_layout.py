"""Turns a group of small assignments, of any shapes, into a call to an unrolled kernel.

The assignments are run on symbols, with an op for each element. So views cost nothing, equal elements are computed
once, the zeros of a slice's gradient fold away, and an element that nothing stores is never computed.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from gradwire_engine.codegen.elementwise import SERIES_COST, elementwise_cost
from gradwire_engine.codegen.loop_nest import ElementOp
from gradwire_engine.codegen.machine import VectorUnit
from gradwire_engine.codegen.unrolled import UnrolledArgs, UnrolledOperand, UnrolledSpec
from gradwire_engine.compiler.statements import ArrayAssignment, Instruction
from gradwire_engine.compiler.views import Buffer, Source, View
from gradwire_engine.core.dtypes import FLOATS, ITEMSIZE, DType
from gradwire_engine.primitives.base import Literal

_MIN_PACKED_ROW = 3
"""Moving two elements into a vector and out again would cost more than it saves."""

_Cell: TypeAlias = tuple[Buffer, int]
"""A buffer, and an offset into it in bytes."""


def lay_out_unrolled(
    group: Sequence[ArrayAssignment],
    stored: Set[Buffer],
    vectors: VectorUnit,
    strides: Mapping[Any, int] | None = None,
) -> Instruction:
    """With `strides`, the kernel is a loop, in which those entries of the base table move by so many bytes."""
    is_loop, strides = strides is not None, strides or {}
    body = _SymbolicRun()
    for assignment in group:
        body.assign(
            assignment, is_stored=assignment.target.buffer in stored or assignment.target.buffer.base is not None
        )
    ops, packs, views = body.finish(vectors)
    operands = [UnrolledOperand(view, strides.get(view.buffer.base, 0)) for view in views]
    spec = UnrolledSpec(tuple(x.buffer.base in strides for x in views), tuple(ops), tuple(packs), is_loop)
    writes = [views[k] for k in dict.fromkeys(op.inputs[0] for op in ops if op.function == "store")]
    return Instruction(spec, UnrolledArgs(1, operands), writes)


def with_iterations(loop: Instruction, iterations: int) -> Instruction:
    assert isinstance(loop.arguments, UnrolledArgs)
    return replace(loop, arguments=loop.arguments._replace(iterations=iterations))


class _SymbolicRun:
    """An op is known by its position in the list. Loads and stores name a buffer by its position among the operands."""

    def __init__(self) -> None:
        self._ops: list[ElementOp] = []
        self._positions: dict[ElementOp, int] = {}
        self._numbers: dict[int, float] = {}
        """The values of the ops that are constants."""
        self._cells: dict[_Cell, int] = {}
        self._last_stores: dict[_Cell, int] = {}
        self._rows: list[list[int]] = []
        self._operands: dict[Buffer, tuple[int, View]] = {}

    def assign(self, assignment: ArrayAssignment, *, is_stored: bool) -> None:
        function, shape = assignment.function, assignment.target.shape
        # Vectors run along the longest axis, which in a batch of directions is the same one in every statement.
        axes = list(range(len(shape)))
        axes.sort(key=lambda axis: (bool(assignment.target.strides[axis]), shape[axis]))
        target, row = assignment.target.permute(axes), shape[axes[-1]] if axes else 1
        sources = [
            self._read(x.permute(axes) if isinstance(x, View) else x, target.elements) for x in assignment.sources
        ]
        terms = defaultdict[_Cell, list[int]](list)
        for cell, value in zip(_cells(target), self._apply_to_rows(function, target.dtype, sources, row), strict=True):
            terms[cell].append(value)
        if assignment.accumulates:
            for cell, values in terms.items():
                values.append(self._load(target, cell))
        # The terms are combined in pairs, which keeps the chain of dependent operations short.
        zero = self._constant(0, target.dtype) if assignment.accumulates else None
        layers: list[Sequence[Any]] = list(itertools.zip_longest(*terms.values(), fillvalue=zero))
        while len(layers) > 1:
            layers = [*layers[2:], self._apply_to_rows(str(assignment.combiner), target.dtype, layers[:2], row)]
        for cell, value in zip(terms, layers[0], strict=True):
            self._cells[cell] = value
            if is_stored:
                self._last_stores[cell] = len(self._ops)
                self._ops.append(ElementOp("store", target.dtype, (*self._place(target, cell), value)))

    def _apply_to_rows(self, function: str, dtype: DType, sources: Sequence[Sequence[int]], row: int) -> list[int]:
        """Apply a function to each element, and note which of the new ops could share a vector."""
        first = len(self._ops)
        results = [self._apply(function, dtype, inputs) for inputs in zip(*sources, strict=True)]
        is_series = elementwise_cost(function) >= SERIES_COST
        row = len(results) if is_series and row < _MIN_PACKED_ROW else row
        if is_series or row >= _MIN_PACKED_ROW:
            for start in range(0, len(results), row):
                new = [k for k in dict.fromkeys(results[start : start + row]) if k >= first]
                self._rows.append([k for k in new if self._ops[k].function == self._ops[new[0]].function])
                first = max([first - 1, *new]) + 1
        return results

    def finish(self, vectors: VectorUnit) -> tuple[list[ElementOp], list[tuple[int, ...]], list[View]]:
        """Return the ops that the stores need, their packs, and the operands that they use, all numbered afresh."""
        live = set(self._last_stores.values())
        for position in range(len(self._ops) - 1, -1, -1):
            if position in live:
                live.update(_operations_read(self._ops[position]))
        views = [view for _, view in self._operands.values()]
        numbers: dict[int, int] = {}
        operands: dict[int, int] = {}
        ops: list[ElementOp] = []
        for position in sorted(live):
            function, dtype, inputs = op = self._ops[position]
            renumbered = tuple([numbers[k] for k in _operations_read(op)])
            if function in ("load", "store"):
                renumbered = (operands.setdefault(inputs[0], len(operands)), inputs[1], *renumbered)
            numbers[position] = len(ops)
            ops.append(op if function == "constant" else ElementOp(function, dtype, renumbered))
        packs = [pack for row in self._rows for pack in _cut([numbers[k] for k in row if k in live], ops, vectors)]
        return ops, packs, [views[k] for k in operands]

    def _read(self, source: Source, elements: int) -> list[int]:
        if isinstance(source, Literal):
            return [self._constant(source.value, source.dtype)] * elements
        return [self._load(source, cell) for cell in _cells(source)]

    def _load(self, view: View, cell: _Cell) -> int:
        if cell not in self._cells:
            self._cells[cell] = self._append(ElementOp("load", view.dtype, self._place(view, cell)))
        return self._cells[cell]

    def _place(self, view: View, cell: _Cell) -> tuple[int, int]:
        """Offsets count from a buffer's first view, so that where a slice lies does not change the kernel."""
        operand, first = self._operands.setdefault(view.buffer, (len(self._operands), view))
        return operand, cell[1] - first.offset * first.itemsize

    def _constant(self, number: float, dtype: DType) -> int:
        position = self._append(
            ElementOp("constant", dtype, (int.from_bytes(np.array(number, dtype).tobytes(), "little"),))
        )
        self._numbers[position] = number
        return position

    def _apply(self, function: str, dtype: DType, inputs: tuple[int, ...]) -> int:
        """Append an op, unless an identity that holds for infinities and NaN too gives its result."""
        if function == "cast" and self._ops[inputs[0]].dtype == dtype:
            return inputs[0]
        if function == "where" and (inputs[0] in self._numbers or inputs[1] == inputs[2]):
            return inputs[1 if self._numbers.get(inputs[0], True) else 2]
        if function in ("add", "multiply", "chain") and dtype in FLOATS:
            for factor, other in (inputs, inputs[::-1]):
                number = self._numbers.get(factor, math.nan)
                if number == (0 if function == "add" else 1):
                    return other
                if function == "chain" and math.isfinite(number):
                    return factor if number == 0 else self._apply("multiply", dtype, inputs)
        return self._append(ElementOp(function, dtype, inputs))

    def _append(self, op: ElementOp) -> int:
        position = self._positions.setdefault(op, len(self._ops))
        if position == len(self._ops):
            self._ops.append(op)
        return position


def _cut(row: Sequence[int], ops: Sequence[ElementOp], vectors: VectorUnit) -> Iterator[tuple[int, ...]]:
    """Cut a row into packs. A series is packed even alone, since its code is written for vectors."""
    if row:
        function, dtype, inputs = ops[row[0]]
        lanes = vectors.width // max(4, ITEMSIZE[dtype], ITEMSIZE[ops[inputs[-1]].dtype])
        for start in range(0, len(row), lanes):
            if len(row) - start > 1 or elementwise_cost(function) >= SERIES_COST:
                yield tuple(row[start : start + lanes])


def _cells(view: View) -> list[_Cell]:
    offsets = [view.offset]
    for size, stride in zip(view.shape, view.strides, strict=True):
        offsets = [offset + k * stride for offset in offsets for k in range(size)]
    buffer, itemsize = view.buffer, view.itemsize
    return [(buffer, offset * itemsize) for offset in offsets]


def _operations_read(op: ElementOp) -> tuple[int, ...]:
    return () if op.function in ("constant", "load") else op.inputs[2:] if op.function == "store" else op.inputs
