"""Rewrites a linear map as a graph with no calls or loops, whose elements depend on each other as the original's do.

The new graph is only inspected, never run, except for the tensors that are known without the parameters, such as
indices. A `Scan`'s body is batched over its iterations, so that a long loop adds no nodes. What an iteration passes to
the next is a link: a placeholder, whose elements depend on those of a tensor that may come later in the graph.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from gradwire_engine.core.context import safepoint
from gradwire_engine.core.dtypes import FLOATS
from gradwire_engine.core.tensor import Node, Tensor, TensorType
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives.base import Placeholder, Primitive, literal, new_variable
from gradwire_engine.primitives.checks import Require
from gradwire_engine.primitives.function import Function, select
from gradwire_engine.primitives.indexing import CheckIndices, Gather, Scatter
from gradwire_engine.primitives.layout import (
    Assemble,
    Broadcast,
    Permute,
    Reshape,
    Window,
    broadcast,
    concatenate,
    full,
    repeat_for_batch,
)
from gradwire_engine.primitives.linalg import MatrixExponential, Solve
from gradwire_engine.primitives.ordering import RunningSum
from gradwire_engine.primitives.reduction import Correlate, MatMul, Reduce, reduce_sum, unbroadcast
from gradwire_engine.transforms.batching import ensure_batch_axis, vectorize
from gradwire_engine.transforms.blocks import elements_per_point
from gradwire_engine.transforms.calls import Call, When
from gradwire_engine.transforms.loops import Loop, Scan, scan
from gradwire_engine.transforms.reverse import add_terms
from gradwire_engine.transforms.while_loops import While

_KEPT = (
    e.Elementwise,
    e.Cast,
    Reshape,
    Permute,
    Broadcast,
    Window,
    Assemble,
    Reduce,
    MatMul,
    Correlate,
    Gather,
    Scatter,
)
"""The primitives for which `patterns` has a rule."""
_MAX_UNROLLED_ELEMENTS = 1 << 25


class Activity(IntEnum):
    KNOWN = 0
    """The tensor depends on data alone, so it can be computed beforehand."""
    PASSIVE = 1
    """It depends on the parameters or on random draws, but is only a coefficient of the linear map."""
    ACTIVE = 2
    """It depends on the linear map's argument."""


class Value(NamedTuple):
    tensor: Tensor
    activity: Activity


class Link(NamedTuple):
    variable: Tensor
    source: Tensor


def result_activities(op: Primitive, inputs: Sequence[Activity], types: Sequence[TensorType]) -> list[Activity]:
    dependencies = op.dependencies(len(inputs), len(types), values_only=True)
    return [_activity(bits, inputs, result) for bits, result in zip(dependencies, types, strict=True)]


def _activity(dependencies: int, inputs: Sequence[Activity], result: TensorType) -> Activity:
    highest = max(select(inputs, dependencies), default=Activity.KNOWN)
    return Activity(highest if result[1] in FLOATS else min(highest, Activity.PASSIVE))


class LoopFlattener:
    def __init__(self) -> None:
        self.links: list[Link] = []
        self.has_cycles = False

    def inline(self, function: Function, arguments: Sequence[Value]) -> list[Value]:
        """Return the results of a simplified function."""
        values = list(arguments)
        for op, positions, types in function.equations:
            safepoint()
            inputs = [values[k] for k in positions]
            activities = result_activities(op, [x.activity for x in inputs], types)
            results = self._apply(op, inputs, types, activities)
            values += [
                _passive(result) if activity is Activity.PASSIVE else Value(y, activity)
                for y, result, activity in zip(results, types, activities, strict=True)
            ]
        return [values[k] for k in function.results]

    def _apply(
        self, op: Primitive, inputs: Sequence[Value], types: Sequence[TensorType], activities: Sequence[Activity]
    ) -> Sequence[Tensor]:
        tensors = [x.tensor for x in inputs]
        # A branch's checks must not fail where it is not taken. The real program reports the failures that count.
        if isinstance(op, Require):
            return tensors[1:2]
        if isinstance(op, CheckIndices):
            return [tensors[0] % max(int(op.size), 1)]
        if Activity.ACTIVE not in activities or isinstance(op, _KEPT):
            return Node(op, tensors, types).outputs
        match op:
            case When():
                results = self.inline(op.function, inputs[:-1])
                return [e.where(tensors[-1], y, literal(0, y.dtype)) for y, _ in results]
            case Call():
                return [y for y, _ in self.inline(op.function, inputs)]
            case Scan():
                return self._unroll(op, inputs) or self._merge_iterations(op, inputs, types, activities)
            case Loop():
                return self._merge_iterations(op, inputs, types, activities)
            case RunningSum():
                total = new_variable(tensors[0])
                self.links.append(
                    Link(total, tensors[0] + concatenate([tensors[0][..., :1], total[..., :-1]], total.ndim - 1))
                )
                return [total]
            case Solve() if inputs[0].activity is not Activity.ACTIVE:
                return [broadcast(reduce_sum(tensors[1], (tensors[1].ndim - 2,)), types[0][0])]
        # In any other primitive, every element depends on every element of the same matrix, or of the whole tensor.
        shape = (*tensors[0].shape[:-2], 1, 1) if isinstance(op, Solve | MatrixExponential) else ()
        total = add_terms([e.cast(unbroadcast(x, shape), "float64") for x, kind in inputs if kind is Activity.ACTIVE])
        return [broadcast(e.cast(total, dtype), result_shape) for result_shape, dtype in types]

    def _unroll(self, op: Scan, inputs: Sequence[Value]) -> list[Tensor] | None:
        """Batch a loop's body over its iterations, or return None if that would take too much memory."""
        count, length = op.carry_count, int(op.length)
        initial, sequences, invariants = op.split(inputs)
        activities = result_activities(op, [x.activity for x in inputs], op.infer_types())
        carried = [Value(new_variable(x), activity) for (x, _), activity in zip(initial, activities, strict=False)]
        slices = [Value(new_variable(x, sliced=True), activity) for x, activity in sequences]
        body = LoopFlattener()
        outputs = [y for y, _ in body.inline(op.body, [*carried, *slices, *invariants])]
        outputs += [link.source for link in body.links]
        variables = [x for x, _ in (*carried, *slices)] + [link.variable for link in body.links]
        if length * max(elements_per_point(outputs, variables), default=0) > _MAX_UNROLLED_ELEMENTS:
            return None

        known = _stack_known_carries(op, inputs, activities)
        stacked = [known.get(k, new_variable(repeat_for_batch(x, length))) for k, (x, _) in enumerate(carried)]
        inner = [new_variable(repeat_for_batch(link.variable, length)) for link in body.links]
        batches = dict(zip(variables, [*stacked, *(x for x, _ in sequences), *inner], strict=True))
        results = [
            ensure_batch_axis(y, batch, length)
            for y, batch in zip(outputs, vectorize(outputs, batches, length), strict=True)
        ]
        self.has_cycles |= body.has_cycles
        self.links += map(Link, inner, results[len(op.body.results) :])
        for (first, _), (_, activity), before, after in zip(initial, carried, stacked, results, strict=False):
            if activity is Activity.ACTIVE:
                shifted = [after[1:], first[None]] if op.reverse else [first[None], after[:-1]]
                self.links.append(Link(before, concatenate(shifted)))
        return [*(y[0 if op.reverse else -1] for y in results[:count]), *results[count : len(op.body.results)]]

    def _merge_iterations(
        self, op: Loop, inputs: Sequence[Value], types: Sequence[TensorType], activities: Sequence[Activity]
    ) -> list[Tensor]:
        """Let one copy of the body stand for all iterations, with each carry linked to its own next value."""
        count = op.carry_count if isinstance(op, Scan | While) else len(op.body.results)
        arguments = list(inputs[: len(op.body.parameters)])
        for k, (x, activity) in enumerate(arguments[: count + (op.sequence_count if isinstance(op, Scan) else 0)]):
            shape, dtype = op.body.parameters[k]
            if k < count and dtype in FLOATS:
                arguments[k] = Value(new_variable(x), Activity.ACTIVE)
            elif activity is Activity.ACTIVE:
                arguments[k] = Value(unbroadcast(x, shape), activity)
            else:
                arguments[k] = _passive((shape, dtype))
        results = [y for y, _ in self.inline(op.body, arguments)]
        self.has_cycles = True
        for (variable, activity), (first, _), after in zip(arguments[:count], inputs, results, strict=False):
            if activity is Activity.ACTIVE:
                self.links.append(Link(variable, first + after))
        finals = [x for x, _ in arguments[:count]]
        merged = [*finals, *results[count:]] if isinstance(op, Scan) else finals[count - len(types) :]
        # A known result of the merged body would have the same value in every iteration, so the real loop gives it.
        real = Node(op, [x.tensor for x in inputs], types).outputs
        return [
            y if activity is Activity.KNOWN else broadcast(x, y.shape)
            for x, y, activity in zip(merged, real, activities, strict=True)
        ]


def _stack_known_carries(op: Scan, inputs: Sequence[Value], activities: Sequence[Activity]) -> dict[int, Tensor]:
    """Return the values in all iterations of the carries that depend on data alone, such as counters."""
    known = [k for k in range(op.carry_count) if activities[k] is Activity.KNOWN]
    if not known:
        return {}
    arguments = [x if activity is Activity.KNOWN else full(x.shape, 0, x.dtype) for x, activity in inputs]
    initial, sequences, invariants = op.split(arguments)

    def step(carried: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return op.body(*carried, *slices, *invariants)[: op.carry_count], [carried[k] for k in known]

    return dict(zip(known, scan(step, initial, sequences, op.length, op.reverse).stacked, strict=True))


def _passive(result: TensorType) -> Value:
    return Value(Placeholder("", *result)(), Activity.PASSIVE)
