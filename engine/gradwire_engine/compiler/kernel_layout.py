"""Turns a fused group into a call to a generated kernel: orders its loops, and says how the outermost is cut.

A reduction may need two more instructions. One sets its result to the identity beforehand, and one combines the
chunks' partial results afterwards.
"""

import math
from collections.abc import Collection, Sequence, Set

import numpy as np

from gradwire_engine.codegen.elementwise import elementwise_cost
from gradwire_engine.codegen.loop_nest import (
    ElementOp,
    ElementStore,
    KernelSpec,
    LoopNestArgs,
    OperandArgs,
    OperandSpec,
    StrideKind,
    reduction_identity,
)
from gradwire_engine.codegen.machine import VectorUnit
from gradwire_engine.compiler.chunks import count_chunks
from gradwire_engine.compiler.lowering import fill_instruction
from gradwire_engine.compiler.statements import Access, ArrayAssignment, Cut, DivisibleKernel, Instruction
from gradwire_engine.compiler.views import Buffer, Source, View, may_overlap
from gradwire_engine.core.dtypes import FLOATS
from gradwire_engine.primitives.base import Literal
from gradwire_engine.runtime.kernels import basic

_MIN_VECTORIZED_LENGTH = 4  # A shorter axis fills too little of a vector.
_MIN_ELEMENTS_TO_TRANSPOSE, _MIN_ROWS_TO_TRANSPOSE = 1 << 13, 8
_ROW_OVERHEAD_ELEMENTS = 24
_COST_PER_OPERAND = 2
_MIN_TERMS_PER_PARTIAL_RESULT = 16
_CHUNK_ALIGNMENT_ELEMENTS = 64  # Chunks of a single row are whole vectors and whole cache lines.


def lay_out_kernel(group: Sequence[ArrayAssignment], stored: Set[Buffer], vectors: VectorUnit) -> list[DivisibleKernel]:
    """Return the kernel for a group, with any that copy its operands. `stored` holds the buffers read outside it."""
    body = _KernelBody(group, stored)
    views = _order_axes(body.operands, list(body.row_indices.values()))
    shape = views[0].shape
    before, after = _copy_strided_operands(body, views, vectors)
    stores = [Access(views[operand], 1) for operand in body.stores]
    loads = [Access(view, 1) for operand, view in enumerate(views) if operand not in body.stores]
    work, max_chunks = (_estimate_work(group, views), _max_chunks([x.view for x in stores])) if shape else (0, 1)

    def cut(chunk_length: int | None) -> Cut:
        if not chunk_length:
            chunk_length = math.ceil(shape[0] / count_chunks(work, max_chunks)) if shape else 1
            if len(shape) == 1:
                chunk_length = math.ceil(chunk_length / _CHUNK_ALIGNMENT_ELEMENTS) * _CHUNK_ALIGNMENT_ELEMENTS
        return _cut(body, list(views), chunk_length, vectors)

    return [*before, DivisibleKernel("fused", loads, stores, shape[0] if shape else 1, work, max_chunks, cut), *after]


def _copy_strided_operands(
    body: "_KernelBody", views: list[View], vectors: VectorUnit
) -> tuple[list[DivisibleKernel], list[DivisibleKernel]]:
    """Replace each view that every row gathers anew, or scatters to, by a contiguous copy.

    Return the kernels that fill those copies, and the kernels that write them back.
    """
    shape = views[0].shape
    before: list[DivisibleKernel] = []
    after: list[DivisibleKernel] = []
    if len(shape) < 2 or shape[0] < _MIN_ROWS_TO_TRANSPOSE or math.prod(shape) < _MIN_ELEMENTS_TO_TRANSPOSE:
        return before, after
    for operand, view in enumerate(views):
        is_target = operand in body.stores
        is_revisited = not view.strides[0] and _stride_kind(view) == "strided" and not view.picked_rows
        if is_revisited and not (is_target and body.stores[operand][1].accumulates):
            original = view._replace(shape=tuple(n if step else 1 for n, step in zip(shape, view.strides, strict=True)))
            copy = View.fresh(original.shape, view.dtype)
            views[operand] = copy.broadcast(shape)
            target, source = (original, copy) if is_target else (copy, original)
            assignment = ArrayAssignment("cast", target.squeeze(), [source.squeeze()])
            (after if is_target else before).extend(lay_out_kernel([assignment], {target.buffer}, vectors))
    return before, after


def _cut(body: "_KernelBody", views: list[View], chunk_length: int, vectors: VectorUnit) -> Cut:
    shape = views[0].shape
    chunks = math.ceil(shape[0] / chunk_length) if shape else 1
    chunk_strides = [view.strides[0] * chunk_length if shape else 0 for view in views]

    before, after, stores = [], [], []
    for operand, (op, assignment) in body.stores.items():
        view, combiner = views[operand], assignment.combiner
        is_revisited = not all(view.strides[:-1])  # Several rows add to the same elements, so they do it in memory.
        if combiner and not assignment.accumulates:
            result = totals = view._replace(shape=(view.buffer.size // view.itemsize,), strides=(1,))
            if chunks > 1 and view.strides[0] == 0:  # All chunks would write the same elements, so each gets its own.
                totals = View.fresh((chunks * result.elements,), view.dtype)
                views[operand] = view._replace(buffer=totals.buffer)
                chunk_strides[operand] = result.elements
                after.append(_combine_instruction(result, totals, chunks, combiner))
            if is_revisited:
                identity = np.array(reduction_identity(combiner, view.dtype), view.dtype)
                before.append(fill_instruction(totals, _to_word(identity.tobytes())))
        stores.append(ElementStore(op, operand, combiner, accumulates=assignment.accumulates or is_revisited))

    # Sizes play no part in these two choices, so that one kernel still serves every batch size.
    is_jammed = len(shape) > 1 and body.only_reduces_products(max_products=1) and _can_jam(views, body.stores)
    is_widened = len(shape) == 1 and body.only_reduces_products(max_products=2) and _can_widen(views, body.stores)
    operands = [
        OperandSpec(view.dtype, _stride_kind(view), body.row_indices.get(k), is_jammed and not view.strides[-2])
        for k, view in enumerate(views)
    ]
    spec = KernelSpec(len(shape), tuple(operands), tuple(body.ops), tuple(stores), vectors, is_jammed, is_widened)
    arguments = LoopNestArgs(chunk_length, shape, list(map(_operand_arguments, views, chunk_strides)), body.numbers)
    return Cut(before, Instruction(spec, arguments, [views[operand] for operand in body.stores], chunks), after)


def _can_jam(views: Sequence[View], targets: Collection[int]) -> bool:
    """Jammed rows all load before any of them stores, so their targets must be either the same or disjoint."""
    has_overlap = any(may_overlap(views[k].strides, views[k].shape) for k in targets)
    return not has_overlap and all(_stride_kind(view) != "strided" and not view.picked_rows for view in views)


def _can_widen(views: Sequence[View], targets: Collection[int]) -> bool:
    """Only a reduction of floats to scalars can, because its loads must stay within the slack after each array.

    With AVX2, a widened load of float64 in a float32 kernel is as long as the slack. AVX-512 masks its loads of floats.
    """
    return all(view.dtype in FLOATS for view in views) and not any(views[k].strides[0] for k in targets)


class _KernelBody:
    """What a group does at one element. A value that only the group reads stays in a register."""

    def __init__(self, group: Sequence[ArrayAssignment], stored: Set[Buffer]) -> None:
        self.ops: list[ElementOp] = []
        self.operands: list[View] = []
        self.numbers: list[int] = []
        self.stores: dict[int, tuple[int, ArrayAssignment]] = {}
        """For each operand that is written, the op that gives its value, and the assignment that this came from."""
        self.row_indices: dict[int, int] = {}
        """For each operand whose rows are picked, the operand that holds the indices."""
        self._in_registers: dict[View, int] = {}

        for assignment in group:
            target = assignment.target
            inputs = tuple(map(self._read, assignment.sources))
            is_copy = assignment.function == "cast" and assignment.sources[0].dtype == target.dtype
            op = inputs[0] if is_copy else self._append(ElementOp(assignment.function, target.dtype, inputs))
            if assignment.combiner is None:
                self._in_registers[target] = op
            if target.buffer in stored or target.buffer.base is not None:
                self.stores[len(self.operands)] = op, assignment
                self.operands.append(target)
        for operand, view in enumerate(self.operands):
            if view.picked_rows:
                if view.picked_rows.indices not in self.operands:
                    self.operands.append(view.picked_rows.indices)
                self.row_indices[operand] = self.operands.index(view.picked_rows.indices)

    def only_reduces_products(self, max_products: int) -> bool:
        """Such a kernel, as for a dot or a matrix-vector product, is bound by the latency of its additions."""
        functions = [op.function for op in self.ops if op.function not in ("load", "number", "zero", "cast")]
        only_reduces = all(assignment.combiner for _, assignment in self.stores.values())
        return only_reduces and set(functions) == {"multiply"} and len(functions) <= max_products

    def _append(self, op: ElementOp) -> int:
        self.ops.append(op)
        return len(self.ops) - 1

    def _read(self, source: Source) -> int:
        """Return the number of the op that gives a source's value."""
        if isinstance(source, Literal):
            # Equal numbers do not share an op, or a batch size that happened to equal one would change the kernel.
            bits = _to_word(source.data)
            if bits:
                self.numbers.append(bits)
            return self._append(ElementOp("number" if bits else "zero", source.dtype, ()))
        if source not in self._in_registers:
            self._in_registers[source] = self._append(ElementOp("load", source.dtype, (len(self.operands),)))
            self.operands.append(source)
        return self._in_registers[source]


def _to_word(element: bytes) -> int:
    return int.from_bytes(element, "little", signed=True)


def _order_axes(views: list[View], index_operands: Sequence[int]) -> list[View]:
    """Return the views with as few axes as possible, and with the best one to vectorise last."""
    shape = list(views[0].shape)
    strides = [[view.strides[axis] for view in views] for axis in range(len(shape))]
    for axis in range(len(shape) - 1, 0, -1):  # Two axes merge if the outer continues the inner in every view.
        if strides[axis - 1] == [stride * shape[axis] for stride in strides[axis]]:
            shape[axis - 1 : axis + 1] = [shape[axis - 1] * shape[axis]]
            del strides[axis - 1]
    if shape and any(strides[0][operand] for operand in index_operands):
        if len(shape) == 1:  # A vector cannot span picked rows, so each element becomes a row of its own.
            shape.append(1)
            strides.append([0] * len(views))
    elif shape:
        # The first axis is eligible at any length. It is usually the batch, whose size must not change the kernel.
        eligible = [axis for axis in range(len(shape)) if axis == 0 or shape[axis] >= _MIN_VECTORIZED_LENGTH]
        best = min(reversed(eligible), key=lambda axis: sum(stride not in (0, 1) for stride in strides[axis]))
        shape.append(shape.pop(best))
        strides.append(strides.pop(best))
    return [view.with_axes(tuple(shape), tuple([s[k] for s in strides])) for k, view in enumerate(views)]


def _estimate_work(group: Sequence[ArrayAssignment], views: Sequence[View]) -> float:
    shape = views[0].shape
    cost = sum(elementwise_cost(assignment.function) for assignment in group) + _COST_PER_OPERAND * len(views)
    elements = math.prod(shape[:-1]) * (shape[-1] + _ROW_OVERHEAD_ELEMENTS)
    widest = max(view.itemsize for view in views if view.strides[-1] or view is views[-1])
    return cost * elements * (widest / 4)  # Costs are those of float32.


def _max_chunks(targets: Sequence[View]) -> int:
    """Limit the chunks, so that no two write the same element and a reduction's partial results stay small."""
    shape = targets[0].shape
    limit = shape[0]
    for view in targets:
        reach = sum(abs(stride) * (size - 1) for size, stride in zip(shape[1:], view.strides[1:], strict=True))
        if view.strides[0] == 0:
            limit = min(limit, view.elements * view.itemsize // (_MIN_TERMS_PER_PARTIAL_RESULT * view.buffer.size))
        elif abs(view.strides[0]) <= reach and may_overlap(view.strides, view.shape):
            return 1
    return limit


def _combine_instruction(result: View, partials: View, parts: int, combiner: str) -> Instruction:
    arguments = basic.CombineArgs(
        target=result,
        partials=partials,
        elements=result.elements,
        parts=parts,
        combiner=basic.CombinerCode[combiner.upper()],
        dtype=basic.DTypeCode[result.dtype.upper()],
    )
    return Instruction(basic.combine, arguments, [result])


def _stride_kind(view: View) -> StrideKind:
    stride = view.strides[-1] if view.strides else 0
    return "broadcast" if stride == 0 else "unit" if stride == 1 else "strided"


def _operand_arguments(view: View, chunk_stride: int) -> OperandArgs:
    strides = list(view.strides)
    if view.picked_rows:
        # The indices do the moving along the first axis. If they do not move, there is one row, and that axis is gone.
        if any(view.picked_rows.indices.strides):
            chunk_stride = strides[0] = 0
        strides.append(view.picked_rows.row_stride)
    itemsize = view.itemsize
    return OperandArgs(view, chunk_stride * itemsize, [stride * itemsize for stride in strides])
