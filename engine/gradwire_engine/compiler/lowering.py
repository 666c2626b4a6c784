"""Lowers primitives to statements. A primitive that only says where elements are becomes a view, and costs nothing.

Each primitive has one rule, registered with `lower`. The rules here need no kernel of their own. The others are in
`fixed_kernels.py`, `matmul.py` and `control_flow.py`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from gradwire_engine.codegen.elementwise import get_code_generator
from gradwire_engine.codegen.machine import VectorUnit
from gradwire_engine.compiler.chunks import count_chunks
from gradwire_engine.compiler.plan import Plan
from gradwire_engine.compiler.program import Program
from gradwire_engine.compiler.statements import (
    ArrayAssignment,
    Barrier,
    ControlStatement,
    Instruction,
    Label,
    Statement,
)
from gradwire_engine.compiler.views import Buffer, Source, View, may_overlap
from gradwire_engine.core.context import safepoint
from gradwire_engine.core.dtypes import FLOATS, DType
from gradwire_engine.core.sizes import concrete_shape
from gradwire_engine.core.tensor import Node, Tensor, toposort
from gradwire_engine.primitives.base import Literal, literal
from gradwire_engine.primitives.elementwise import Cast, Elementwise, floor_divide, multiply
from gradwire_engine.primitives.function import Function
from gradwire_engine.primitives.indexing import PickRows
from gradwire_engine.primitives.layout import Assemble, Broadcast, Permute, Reshape, Window
from gradwire_engine.primitives.reduction import Correlate, Reduce
from gradwire_engine.runtime.kernels import basic
from gradwire_engine.runtime.runner import FIRST_FREE_BASE

_MAX_UNROLLED_ELEMENTS = 24
"""Up to this size, a few operations on scalars take less time than starting a vectorised kernel."""


class Subroutine(NamedTuple):
    code: ControlStatement
    start: Label
    link: int
    """The entry of the base table that says where to return to."""
    bases: Sequence[int]
    """The entries that hold the addresses of the arguments, and then of the results."""


class Lowering:
    """The statements that have been emitted so far, and the place of each tensor that they compute."""

    def __init__(
        self, vectors: VectorUnit, compile_inner: Callable[[Plan, VectorUnit], Program], outer: "Lowering | None" = None
    ) -> None:
        self.vectors = vectors
        self.compile_inner = compile_inner
        """Compiles a simplified plan, for a rule whose instruction runs a program of its own."""
        self.unrolls: bool = outer.unrolls if outer else False
        """Whether the code runs so often that small tensors are worth kernels for their very shapes."""
        self.statements: list[Statement] = []
        self.places: dict[Tensor, Source] = {}
        self.packed: Mapping[View, View] = {}
        """The weights that were packed for matrix products before the loop whose body this is."""
        self.subroutines: dict[Function, Subroutine] = outer.subroutines if outer else {}
        self._bases: Iterator[int] = outer._bases if outer else itertools.count(FIRST_FREE_BASE)

    def start_body(self, *, repeats: bool = False) -> "Lowering":
        """Return a lowering for a body, which shares this one's base table and subroutines."""
        body = Lowering(self.vectors, self.compile_inner, self)
        body.unrolls |= repeats
        return body

    def is_small(self, elements: int, limit: int = _MAX_UNROLLED_ELEMENTS) -> bool:
        return self.unrolls and elements <= limit

    def take_statements(self) -> list[Statement]:
        """Return the statements so far, and start a new list. Their results stay where they are."""
        statements, self.statements = self.statements, []
        return statements

    def new_base(self) -> int:
        """Reserve an entry of the base table, and return its index."""
        return next(self._bases)

    def compute(self, tensors: Sequence[Tensor]) -> None:
        """Lower the nodes that these tensors need, except those that have been lowered already."""
        for node in toposort(tensors, stop=lambda node: node.outputs[0] in self.places):
            safepoint()
            place = lower.dispatch(type(node.op))(node.op, self, node)
            if isinstance(place, list):
                self.places.update(zip(node.outputs, place, strict=True))
            else:
                self.places[node.outputs[0]] = place

    def lower_instead(self, tensor: Tensor) -> Source:
        """Lower a tensor that a rule has built in other primitives, and return its place."""
        self.compute([tensor])
        return self.places[tensor]

    def emit(self, statement: Statement) -> None:
        self.statements.append(statement)

    def assign(
        self,
        function: str,
        target: View,
        *sources: Source,
        combiner: str | None = None,
        accumulates: bool = False,
        is_disjoint_part: bool = False,
        max_unrolled: int = _MAX_UNROLLED_ELEMENTS,
    ) -> View:
        """Emit an `ArrayAssignment` whose sources are broadcast to the target, and return the target."""
        if elements := target.elements:
            views = [x.broadcast(target.shape).squeeze() if isinstance(x, View) else x for x in sources]
            assignment = ArrayAssignment(function, target.squeeze(), views, combiner, accumulates, is_disjoint_part)
            assignment.is_unrolled = self.is_small(elements, max_unrolled) and not assignment.row_indices
            self.emit(assignment)
        return target

    def copy(self, source: Source, shape: tuple[int, ...], dtype: DType | None = None) -> View:
        return self.assign("cast", View.fresh(shape, dtype or source.dtype), source)

    def new_state(self, x: Tensor) -> View:
        """Return a buffer that passes a tensor between kernels. Unrolled ones want its longest axis contiguous."""
        shape = concrete_shape(x.shape)
        if not self.is_small(math.prod(shape)):
            return View.fresh(shape, x.dtype)
        axes = sorted(range(len(shape)), key=shape.__getitem__)
        return View.fresh(tuple(sorted(shape)), x.dtype).permute([axes.index(axis) for axis in range(len(shape))])

    def view(self, tensor: Tensor) -> View:
        """Return the tensor in memory, with any strides. A literal is stored first."""
        place = self.places[tensor]
        return place if isinstance(place, View) else self.copy(place, ()).broadcast(concrete_shape(tensor.shape))

    def contiguous(self, tensor: Tensor) -> View:
        """Return the tensor in row-major order. If that takes a copy, later readers get the copy too."""
        place = self.places[tensor]
        if not (isinstance(place, View) and place.is_contiguous):
            place = self.places[tensor] = self.copy(place, concrete_shape(tensor.shape))
        return place

    def pick_rows(self, table: Tensor, indices: Tensor) -> View:
        return self.view(table).pick_rows(self.contiguous(indices))

    def store_result(self, tensor: Tensor, target: View, pinned: Container[Buffer] = ()) -> None:
        """Put a tensor into row-major memory outside the arena.

        A tensor that fills an arena buffer needs no copy: the buffer is moved to the target, unless it is `pinned`.
        """
        place = self.places[tensor]
        if (
            isinstance(place, View)
            and place.is_whole_buffer
            and place.buffer.base is None
            and place.buffer not in pinned
        ):
            place.buffer.base = target.buffer.base
        else:
            self.assign("cast", target, place)

    def overwrite(self, state: Sequence[View], values: Sequence[Source]) -> None:
        """Assign all the values at once, so that each is computed from the old state.

        They go through copies, which fusion removes unless one value reads state that another replaces.
        """
        copies = [self.copy(value, old.shape) for old, value in zip(state, values, strict=True)]
        for old, copy in zip(state, copies, strict=True):
            self.assign("cast", old, copy)

    def zeros(self, shape: tuple[int, ...], dtype: DType) -> View:
        return self.clear(View.fresh(shape, dtype))

    def clear(self, target: View) -> View:
        """Set a contiguous view to zeros."""
        if self.is_small(target.elements):
            return self.assign("cast", target, constant(0, target.dtype))
        self.emit(fill_instruction(target, 0))
        return target

    def spell_out(self, target: View, numbers: Sequence[int]) -> View:
        """Assign a small vector of int64 element by element, so that an unrolled kernel can fold its values."""
        for k, number in enumerate(numbers):
            element = target._replace(shape=(), strides=(), offset=k)
            self.assign("cast", element, constant(number, "int64"), is_disjoint_part=True)
        return target


def fill_instruction(target: View, bits: int) -> Instruction:
    """Return an instruction that sets each element of a contiguous view to this bit pattern."""
    chunks = count_chunks(target.elements * target.itemsize / 4, target.elements)
    arguments = basic.FillArgs(target, elements=target.elements, itemsize=target.itemsize, bits=bits, chunks=chunks)
    return Instruction(basic.fill, arguments, [target], chunks)


def new_result(node: Node, index: int = 0) -> View:
    """Return a new buffer for one of a node's results."""
    return View.fresh(concrete_shape(node.outputs[index].shape), node.outputs[index].dtype)


def constant(value: float, dtype: DType) -> Literal:
    """Return a number as the source of an assignment."""
    return literal(value, dtype).node.op_as(Literal)


@functools.singledispatch
def lower(op: object, lowering: Lowering, node: Node) -> Source | list[Source]:
    """Emit the statements that compute a node, and return the place of its result, or a list for several results."""
    raise NotImplementedError(f"the primitive {op!r} has no lowering rule; register one with `@lower.register`")


@lower.register
def _lower_literal(op: Literal, lowering: Lowering, node: Node) -> Source:
    return op


@lower.register
def _lower_elementwise(op: Elementwise, lowering: Lowering, node: Node) -> Source:
    get_code_generator(op.name)  # A primitive that has none fails here, before any code is generated.
    sources, target = [lowering.places[x] for x in node.inputs], new_result(node)
    if op is floor_divide and target.dtype in ("int32", "int64") and isinstance(divisor := sources[1], Literal):
        bits = int(divisor.value).bit_length() - 1
        if bits >= 0 and divisor.value == 1 << bits:  # No processor divides vectors of integers.
            return lowering.assign("shift_right", target, sources[0], constant(bits, target.dtype))
    if op is multiply and target.dtype in FLOATS:
        # Derivatives are full of the factors -1 and 2, and a negation or an addition leaves the FPU's multipliers free.
        for factor, other in (sources, sources[::-1]):
            if isinstance(factor, Literal) and factor.value == -1:
                return lowering.assign("negative", target, other)
            if isinstance(factor, Literal) and factor.value == 2:
                return lowering.assign("add", target, other, other)
    return lowering.assign(op.name, target, *sources)


@lower.register
def _lower_cast(op: Cast, lowering: Lowering, node: Node) -> Source:
    return lowering.assign("cast", new_result(node), lowering.places[node.inputs[0]])


@lower.register
def _lower_layout(op: Reshape | Permute | Broadcast | Window, lowering: Lowering, node: Node) -> Source:
    x = lowering.places[node.inputs[0]]
    shape = concrete_shape(node.outputs[0].shape)
    if isinstance(x, Literal):
        return x
    match op:
        case Permute(axes):
            return x.permute(axes)
        case Broadcast():
            return x.broadcast(shape)
        case Window():
            return x.window(op)
    view = x.reshape(shape) or lowering.contiguous(node.inputs[0]).reshape(shape)
    assert view is not None
    return view


@lower.register
def _lower_pick_rows(op: PickRows, lowering: Lowering, node: Node) -> Source:
    return lowering.assign("cast", new_result(node), lowering.pick_rows(*node.inputs))


@lower.register
def _lower_reduce(op: Reduce, lowering: Lowering, node: Node) -> Source:
    (x,), (y,) = node.inputs, node.outputs
    terms, is_float_sum = lowering.places[x], op.combiner == "add" and y.dtype in FLOATS
    if is_float_sum and isinstance(terms, View) and not any(terms.strides[axis] for axis in op.axes):
        # The terms are all equal, as a likelihood's normalising constants often are. Adding 0 turns -0 into 0.
        first = terms._replace(shape=concrete_shape(y.shape))
        count = constant(terms.elements // first.elements, y.dtype)
        total = lowering.assign("multiply", new_result(node), first, count)
        return lowering.assign("add", new_result(node), total, constant(0, y.dtype))
    accumulator: DType = x.dtype if x.dtype in FLOATS else "int64"
    if is_float_sum:
        accumulator = "float64"  # In float32, a sum of a million terms would drift by 1%.
    target = View.fresh(concrete_shape(y.shape), accumulator)
    lowering.assign("cast", target.broadcast(concrete_shape(x.shape)), terms, combiner=op.combiner)
    return target if accumulator == y.dtype else lowering.copy(target, target.shape, y.dtype)


@lower.register
def _lower_correlate(op: Correlate, lowering: Lowering, node: Node) -> Source:
    """Multiply a sliding view of the signal by the kernel, and sum. The two fuse, so the products are never stored."""
    signal, kernel = map(lowering.contiguous, node.inputs)
    target = new_result(node)
    shape = (*target.shape, kernel.shape[-1])
    windows = signal._replace(shape=shape, strides=(*signal.strides[:-1], 1, 1))
    weights = kernel._replace(shape=shape, strides=(*kernel.strides[:-1], 0, 1))
    products = lowering.assign("multiply", View.fresh(shape, target.dtype), windows, weights)
    lowering.assign("cast", target._replace(shape=shape, strides=(*target.strides, 0)), products, combiner="add")
    return target


@lower.register
def _lower_assemble(op: Assemble, lowering: Lowering, node: Node) -> Source:
    """Compute each input straight into its window. Disjoint windows are assigned, and others are added to."""
    target = View.fresh(concrete_shape(op.shape), node.outputs[0].dtype)
    parts = [(window, x) for window, x in zip(op.windows, node.inputs, strict=True) if 0 not in x.shape]
    disjoint = _are_disjoint([window for window, _ in parts])
    covered = disjoint and sum(math.prod(concrete_shape(x.shape)) for _, x in parts) == target.elements
    if not covered and parts and target.window(parts[0][0]).is_contiguous:
        # The first part can be assigned, so only the elements before and after it need zeros.
        window, x = parts.pop(0)
        first = target.window(window)
        for start, end in ((0, first.offset), (first.offset + first.elements, target.elements)):
            if start < end:
                lowering.clear(target._replace(shape=(end - start,), strides=(1,), offset=start))
        lowering.assign("cast", first, lowering.places[x], is_disjoint_part=disjoint)
    elif not covered:
        lowering.clear(target)
    for window, x in parts:
        if disjoint:
            lowering.assign("cast", target.window(window), lowering.places[x], is_disjoint_part=True)
        else:
            lowering.assign("cast", target.window(window), lowering.places[x], combiner="add", accumulates=True)
    if not lowering.is_small(target.elements):
        lowering.emit(Barrier(writes=[target]))  # Readers then depend on one statement, and not on every part.
    return target


def _are_disjoint(windows: Sequence[Window]) -> bool:
    """Return whether it is certain that no element is in two windows, or twice in one."""
    for window in windows:
        if any(may_overlap(steps, concrete_shape(window.shape)) for steps in zip(*window.steps, strict=True)):
            return False
    for intervals in zip(*map(_bounding_box, windows), strict=True):  # One axis that separates them all is enough.
        if all(end < start for (_, end), (start, _) in itertools.pairwise(sorted(intervals))):
            return True
    return len(windows) < 2


def _bounding_box(window: Window) -> list[tuple[int, int]]:
    """Return the lowest and the highest index that a window reaches along each axis of its input."""
    shape = concrete_shape(window.shape)
    box = []
    for axis, start in enumerate(window.start):
        moves = [step[axis] * (size - 1) for step, size in zip(window.steps, shape, strict=True)]
        box.append((start + sum(min(move, 0) for move in moves), start + sum(max(move, 0) for move in moves)))
    return box
