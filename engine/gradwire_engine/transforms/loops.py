"""The loop primitive `Scan`, and the functions that build one.

`Scan` is among the transforms, and not the primitives, because its rules apply transforms to its body. In forward mode
it carries the tangents along. In reverse mode a second loop runs the reverse pass of the body in the opposite order.
The forward loop saves the values that the backward loop needs, the residuals, with one slice per iteration.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeAlias, TypeVar

from gradwire_engine.core.dtypes import FLOATS, ITEMSIZE
from gradwire_engine.core.sizes import Size, concrete_shape, product
from gradwire_engine.core.tensor import Node, Tensor, TensorType
from gradwire_engine.primitives.base import Batches, Cotangents, Literal, Primitive, Tangents, new_variable
from gradwire_engine.primitives.elementwise import Composite, identity
from gradwire_engine.primitives.function import (
    Bits,
    Function,
    HigherOrderPrimitive,
    Simplifier,
    close,
    or_else,
    present,
    select,
    spread,
    to_bits,
    trace,
    types_of,
    union,
)
from gradwire_engine.primitives.indexing import Scatter
from gradwire_engine.primitives.layout import (
    Broadcast,
    Permute,
    Reshape,
    Window,
    concatenate,
    full,
    move_axis,
    repeat_for_batch,
    reshape,
)
from gradwire_engine.primitives.reduction import MatMul
from gradwire_engine.transforms.batching import inline_batched
from gradwire_engine.transforms.calls import Call
from gradwire_engine.transforms.forward import inline_jvp
from gradwire_engine.transforms.reverse import add_terms, instantiate_zeros, pull_back, split_terms

T = TypeVar("T")
StepFunction: TypeAlias = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]

# Checkpointing costs two more forward passes. It saves more the longer a loop is, so a long loop turns to it sooner.
_LONG_LOOP = 1024
_MAX_RESIDUAL_BYTES, _MAX_LONG_LOOP_RESIDUAL_BYTES = 1 << 30, 64 << 20
_MIN_CHECKPOINTED_LENGTH = 4
_MAX_TINY_PRODUCTS = 64
_RECOMPUTED = Reshape | Permute | Broadcast | Window | Composite | Literal
"""The backward loop computes these again, because that is cheaper than saving their results."""


class Carry(NamedTuple):
    """A value that each iteration passes to the next."""

    variable: Tensor
    """What stands for the value in the body."""
    initial: Tensor
    next_value: Tensor


class ScanOutputs(NamedTuple):
    finals: Sequence[Tensor]
    """The value of each carry after the last iteration."""
    stacked: Sequence[Tensor]
    """The values of each collected tensor in all iterations, along a new first axis."""


@dataclass(frozen=True)
class Loop(HigherOrderPrimitive):
    """A primitive that repeats its body. The node has an input for each of the body's parameters.

    The first `carry_count` parameters are the carries. They start as their inputs, and then take the values of the
    body's first results. Their final values are the node's first results.
    """

    body: Function = field(repr=False)
    carry_count: int
    _dependencies: dict[bool, list[Bits]] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def functions(self) -> tuple[Function, ...]:
        return (self.body,)

    def carried_dependencies(self, values_only: bool) -> list[Bits]:
        """Return the inputs that each result of the body depends on, in any iteration."""
        if values_only not in self._dependencies:
            self._dependencies[values_only] = self._find_carried_dependencies(values_only)
        return self._dependencies[values_only]

    def _find_carried_dependencies(self, values_only: bool) -> list[Bits]:
        direct = self.body.dependencies(values_only)
        count, all_carries = self.carry_count, (1 << self.carry_count) - 1
        carries = [bits | 1 << k for k, bits in enumerate(direct[:count])]
        for middle in range(count):  # This is Warshall's algorithm for the transitive closure.
            carries = [bits | carries[middle] if bits >> middle & 1 else bits for bits in carries]
        return carries + [bits | union(select(carries, bits & all_carries)) for bits in direct[count:]]

    def reached(self, marked_inputs: Sequence[Tensor | None]) -> list[bool]:
        """Return which results of the body come to depend on an input that has a tangent or a batch here."""
        marked = to_bits(x is not None for x in marked_inputs)
        return [bool(bits & marked) for bits in self.carried_dependencies(values_only=False)]

    def carried_tangents(self, node: Node, tangents: Tangents) -> list[Tensor | None]:
        """Return the initial tangent of each carry that ever has one."""
        initial = instantiate_zeros(tangents[: self.carry_count], node.inputs[: self.carry_count])
        return [
            x if is_reached and x.dtype in FLOATS else None
            for x, is_reached in zip(initial, self.reached(tangents), strict=False)
        ]

    def carried_batches(self, node: Node, batches: Batches, size: int, is_batched: Sequence[bool]) -> list[Tensor]:
        """Return the initial value of each carry, with the batch axis if it is marked."""
        pairs = zip(node.inputs[: self.carry_count], is_batched, strict=False)
        return or_else(batches[: self.carry_count], [repeat_for_batch(x, size) if flag else x for x, flag in pairs])


@dataclass(frozen=True)
class Scan(Loop):
    """A loop with a fixed number of iterations, like JAX's `scan`.

    After the carries, the body takes `sequence_count` slices along the first axes of their inputs, and then inputs that
    are the same in all iterations. Its results after the carries are collected: the node stacks them over the
    iterations.
    """

    sequence_count: int
    length: Size
    reverse: bool
    """Whether the iterations run from the last slice to the first."""

    def split(self, inputs: Sequence[T]) -> tuple[list[T], list[T], list[T]]:
        """Divide a list with an entry for each input into those for the carries, the sequences and the invariants."""
        first, second = self.carry_count, self.carry_count + self.sequence_count
        return list(inputs[:first]), list(inputs[first:second]), list(inputs[second:])

    def infer_types(self, *inputs: Tensor) -> Sequence[TensorType]:
        collected = self.body.result_types[self.carry_count :]
        return [
            *self.body.parameters[: self.carry_count],
            *(((self.length, *shape), dtype) for shape, dtype in collected),
        ]

    def dependencies(self, input_count: int, result_count: int, values_only: bool) -> Sequence[Bits]:
        return self.carried_dependencies(values_only)

    def jvp(self, node: Node, tangents: Tangents) -> tuple[Sequence[Tensor], Tangents]:
        count = self.carry_count
        initial, sequences, invariants = self.split(node.inputs)
        _, sequence_tangents, invariant_tangents = self.split(tangents)
        initial_tangents = self.carried_tangents(node, tangents)
        is_carried, is_sliced = ([x is not None for x in group] for group in (initial_tangents, sequence_tangents))
        is_collected: list[bool] = []

        def step(carried: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            given = [
                *spread(carried[count:], is_carried),
                *spread(slices[len(sequences) :], is_sliced),
                *invariant_tangents,
            ]
            values, found = inline_jvp(self.body, [*carried[:count], *slices[: len(sequences)], *invariants], given)
            is_collected.extend(tangent is not None for tangent in found[count:])
            next_tangents = itertools.compress(instantiate_zeros(found[:count], values[:count]), is_carried)
            return [*values[:count], *next_tangents], [*values[count:], *present(found[count:])]

        finals, stacked = scan(
            step, initial + present(initial_tangents), sequences + present(sequence_tangents), self.length, self.reverse
        )
        values = [*finals[:count], *stacked[: len(is_collected)]]
        return values, spread(finals[count:], is_carried) + spread(stacked[len(is_collected) :], is_collected)

    def joint_vjp(self, node: Node, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
        """Build the backward loop. It carries the cotangents of the carries, which are called adjoints here."""
        count = self.carry_count
        initial, sequences, outer = self.split(node.inputs)
        carried = [new_variable(x) for x in initial]
        sliced = {new_variable(x, sliced=True): x for x in sequences}
        invariants = [identity(x) for x in outer]
        variables = [*carried, *sliced, *invariants]
        results = self.body(*variables)

        # Differentiate the body. Each iteration gets an adjoint for each carry of floats that a cotangent can reach,
        # and a slice of the cotangent of each stacked result.
        reached = union(itertools.compress(self.carried_dependencies(False), (g is not None for g in cotangents)))
        floats = [k for k, x in enumerate(carried) if x.dtype in FLOATS and reached >> k & 1]
        adjoints = [new_variable(carried[k]) for k in floats]
        seeded = {y: g for y, g in zip(results[count:], cotangents[count:], strict=True) if g is not None}
        seeds = {new_variable(y): g for y, g in seeded.items()}
        others = list(itertools.compress(variables[count:], wanted[count:]))
        found = pull_back(
            [*(results[k] for k in floats), *seeded], [*adjoints, *seeds], [*(carried[k] for k in floats), *others]
        )
        initial_adjoints = instantiate_zeros([cotangents[k] for k in floats], adjoints)
        next_adjoints = instantiate_zeros(found[: len(floats)], adjoints)
        per_iteration = {x: g for x, g in zip(others, found[len(floats) :], strict=True) if g is not None}

        # Build the loop. It stacks the cotangent of a sliced variable, and sums that of an invariant one.
        sums = {x: _SumOverIterations(x, per_iteration[x]) for x in invariants if x in per_iteration}
        carries = list(map(Carry, adjoints, initial_adjoints, next_adjoints))
        carries += [total.carry for total in sums.values() if total.carry]
        collected = [per_iteration[x] for x in sliced if x in per_iteration]
        collected += [operand for total in sums.values() for operand in total.deferred_operands]
        given = {*sliced, *invariants}
        offered = zip(results[count:], node.outputs[count:], strict=True)
        residuals = {x: y for x, y in offered if x not in given and not isinstance(x.node.op, _RECOMPUTED)}
        finals, stacked = build_scan(carries, sliced | residuals | seeds, collected, self.length, not self.reverse)

        backward_inputs = {x for y in [*finals, *stacked][:1] for x in y.node.inputs}
        deferred = stacked[sum(x in per_iteration for x in sliced) :]
        if self._needs_checkpoints({*backward_inputs.intersection(residuals.values()), *deferred}):
            return self._checkpointed_vjp(node, cotangents, wanted)

        # Read each input's cotangent from the loop's results.
        final_of = {carry.variable: final for carry, final in zip(carries, finals, strict=True)}
        stacked_of = dict(zip(collected, stacked, strict=True))
        result = {carried[k]: final_of[adjoint] for k, adjoint in zip(floats, adjoints, strict=True)}
        result |= {x: stacked_of[per_iteration[x]] for x in sliced if x in per_iteration}
        result |= {x: total.finish(final_of, stacked_of) for x, total in sums.items()}
        return [result.get(x) if want else None for x, want in zip(variables, wanted, strict=True)]

    def _needs_checkpoints(self, saved: Iterable[Tensor]) -> bool:
        size = sum(math.prod(concrete_shape(x.shape)) * ITEMSIZE[x.dtype] for x in saved)
        length = int(self.length)
        limit = _MAX_LONG_LOOP_RESIDUAL_BYTES if length >= _LONG_LOOP else _MAX_RESIDUAL_BYTES
        return size > limit and length >= _MIN_CHECKPOINTED_LENGTH

    def _checkpointed_vjp(self, node: Node, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
        """Differentiate an equal loop over about sqrt(length) blocks, each of which is a `Call` of a short loop.

        A call's derivative computes the call again, so only the carries at the start of each block are saved.
        """
        count, length = self.carry_count, int(self.length)
        inputs = [identity(x) for x in node.inputs]
        initial, sequences, invariants = self.split(inputs)
        is_seeded = [g is not None for g in cotangents[count:]]
        block = math.isqrt(length - 1) + 1
        blocks, left_over = divmod(length, block)

        def run(iterations: int, *arguments: Tensor) -> list[Tensor]:
            results = replace(self, length=iterations).apply(*arguments, *invariants)
            return [*results[:count], *itertools.compress(results[count:], is_seeded)]

        def call_run(iterations: int, arguments: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            function, captured = trace(lambda *variables: run(iterations, *variables), types_of(arguments), "none")
            results = Call(function, is_shared=False).apply(*arguments, *captured)
            return results[:count], results[count:]

        # The iterations that fill no block run last, so in a reversed loop they are those of the first slices.
        in_blocks = slice(left_over, None) if self.reverse else slice(blocks * block)
        rest = slice(left_over) if self.reverse else slice(blocks * block, None)
        by_block = [reshape(x[in_blocks], (blocks, block, *x.shape[1:])) for x in sequences]
        finals, stacked = scan(
            lambda carried, slices: call_run(block, carried + slices), initial, by_block, blocks, self.reverse
        )
        stacked = [reshape(y, (blocks * block, *y.shape[2:])) for y in stacked]
        if left_over:
            finals, last = call_run(left_over, [*finals, *(x[rest] for x in sequences)])
            stacked = [concatenate([b, a] if self.reverse else [a, b]) for a, b in zip(stacked, last, strict=True)]
        seeds = [*cotangents[:count], *present(cotangents[count:])]
        return spread(pull_back([*finals, *stacked], seeds, list(itertools.compress(inputs, wanted))), wanted)

    def batch(self, node: Node, batches: Batches, size: int) -> Sequence[Tensor]:
        """Build a loop with a batched body. A carry gains the batch axis only if it comes to depend on the point."""
        count, is_batched = self.carry_count, self.reached(batches)
        _, sequences, invariants = self.split(node.inputs)
        _, sequence_batches, invariant_batches = self.split(batches)

        def step(carried: list[Tensor], slices: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            flags = [*is_batched[:count], *(batch is not None for batch in sequence_batches)]
            given = [x if flag else None for x, flag in zip(carried + slices, flags, strict=True)] + invariant_batches
            results = inline_batched(self.body, carried + slices + invariants, given, size, is_batched)
            return results[:count], results[count:]

        # A loop slices and stacks along the first axis, so inside it the batch axis comes second.
        sequences = or_else([None if x is None else move_axis(x, 0, 1) for x in sequence_batches], sequences)
        initial = self.carried_batches(node, batches, size, is_batched)
        finals, stacked = scan(step, initial, sequences, self.length, self.reverse)
        return [
            *finals,
            *(move_axis(y, 1, 0) if flag else y for y, flag in zip(stacked, is_batched[count:], strict=True)),
        ]

    def rebuild(
        self, simplifier: Simplifier, inputs: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        """The body is inlined on the real invariants, so it sees constants, and invariant work is hoisted."""
        count = self.carry_count
        initial, sequences, invariants = self.split(inputs)
        if self.length == 0:
            return present(list(itertools.compress(initial, wanted)))
        used = union(itertools.compress(self.carried_dependencies(values_only=True), wanted))
        is_live = [bool(used >> k & 1) for k in range(count)]
        live_initial = present(list(itertools.compress(initial, is_live)))
        carried = [new_variable(x) for x in live_initial]
        sliced = {new_variable(x, sliced=True): x for x in present(sequences)}
        variables = [*spread(carried, is_live), *spread(list(sliced), [x is not None for x in sequences]), *invariants]
        results = simplifier.inline(self.body, variables, [*is_live, *wanted[count:]])

        # A transposed value is collected as it was before, and transposed after the loop, so it is not stored twice.
        collected = results[len(carried) :]
        sources = [x.node.inputs[0] if isinstance(x.node.op, Permute) else x for x in collected]
        carries = list(map(Carry, carried, live_initial, results))
        finals, stacked = build_scan(carries, sliced, sources, self.length, self.reverse, differentiable=False)
        transposed = [
            simplifier.build(Permute((0, *(axis + 1 for axis in x.node.op.axes))), y)
            if isinstance(x.node.op, Permute)
            else y
            for x, y in zip(collected, stacked, strict=True)
        ]
        return [*present(list(itertools.compress(spread(finals, is_live), wanted))), *transposed]


class _SumOverIterations:
    """The cotangent of an invariant variable, which is the sum of its cotangents in all iterations.

    A term that is a matrix product or a scatter is deferred: the loop stacks its operands, and it is computed once,
    after the loop. So a weight's gradient is one large product, and a table's stays sparse. The other terms are added
    up in a carry.
    """

    def __init__(self, variable: Tensor, cotangent: Tensor) -> None:
        self._deferred: list[Node] = []
        others = []
        for term in split_terms(cotangent):
            is_product = isinstance(term.node.op, MatMul) and term.ndim == 2 and not _is_tiny(term.node)
            is_scatter = isinstance(term.node.op, Scatter) and term.shape[0] == 1
            if is_product or is_scatter:
                self._deferred.append(term.node)
            else:
                others.append(term)
        self.deferred_operands = [operand for node in self._deferred for operand in node.inputs]
        self.carry: Carry | None = None
        if others:
            so_far = new_variable(variable)
            self.carry = Carry(so_far, full(variable.shape, 0, variable.dtype), so_far + add_terms(others))

    def finish(self, final_of: Mapping[Tensor, Tensor], stacked_of: Mapping[Tensor, Tensor]) -> Tensor:
        """Return the sum, given the loop's result for each carried variable and for each collected tensor."""
        terms = [final_of[self.carry.variable]] if self.carry else []
        for node in self._deferred:
            # The operands are joined along the axis that the primitive sums over.
            a, b = (stacked_of[operand] for operand in node.inputs)
            b_axis = 0 if isinstance(node.op, MatMul) else 1
            terms.append(node.op_as(Primitive)(_join_iterations(a, 1), _join_iterations(b, b_axis)))
        return add_terms(terms)


def _is_tiny(product: Node) -> bool:
    """Return whether a product costs less in the loop, where it is unrolled, than storing its operands would."""
    return math.prod(concrete_shape((*product.outputs[0].shape, product.inputs[0].shape[-1]))) <= _MAX_TINY_PRODUCTS


def scan(
    step: StepFunction, initial: Sequence[Tensor], sequences: Sequence[Tensor], length: Size, reverse: bool = False
) -> ScanOutputs:
    """Build a loop from a Python function, which is called once and may use any tensor from outside.

    `step(carried, slices)` returns the next values of the carries, and the tensors to collect.
    """
    carried = [new_variable(x) for x in initial]
    slices = [new_variable(x, sliced=True) for x in sequences]
    next_carried, collected = step(carried, slices)
    carries = list(map(Carry, carried, initial, next_carried))
    return build_scan(carries, dict(zip(slices, sequences, strict=True)), collected, length, reverse)


def build_scan(
    carries: Sequence[Carry],
    sequences: Mapping[Tensor, Tensor],
    collected: Sequence[Tensor],
    length: Size,
    reverse: bool,
    *,
    differentiable: bool = True,
) -> ScanOutputs:
    """Build a loop from a body that exists already in the open graph.

    The body was built on the carries' variables and on the keys of `sequences`, whose values are the tensors to slice.
    What depends on no variable is computed once, outside the loop. If `differentiable` is false, the loop offers no
    residuals.
    """
    count = len(carries)
    results = [*(carry.next_value for carry in carries), *collected]
    body, captured = close([carry.variable for carry in carries], results, optional=sequences)

    # A derivative may need any value of any iteration, so all are collected. `simplify` drops those that nothing uses.
    offered = list(body.results[count:])
    if differentiable:
        offered += range(count)
        for start, equation in body.numbered_equations():
            offered += () if isinstance(equation.op, _RECOMPUTED) else range(start, start + len(equation.types))
    position = {value: k for k, value in enumerate(dict.fromkeys(offered), count)}
    loop_body = replace(body, results=(*body.results[:count], *position))
    primitive = Scan(loop_body, count, sum(x in sequences for x in captured), length, reverse)
    outputs = primitive.apply(*(carry.initial for carry in carries), *(sequences.get(x, x) for x in captured))
    return ScanOutputs(outputs[:count], [outputs[position[value]] for value in body.results[count:]])


def _join_iterations(stacked: Tensor, axis: int) -> Tensor:
    """Concatenate the values of all iterations along one of their own axes."""
    moved = move_axis(stacked, 0, axis)
    return reshape(moved, (*moved.shape[:axis], product(moved.shape[axis : axis + 2]), *moved.shape[axis + 2 :]))
