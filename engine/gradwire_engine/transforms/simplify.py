"""Makes a graph cheaper, once all its derivatives are taken.

The pass rebuilds the graph equation by equation. It drops dead code, merges common subexpressions, folds constants,
inlines each `Composite`, moves invariant work out of loops, and applies algebraic rewrites. No rewrite changes what is
NaN or infinite, except that a power of 0.5 becomes a square root, as in NumPy.
"""

import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gradwire_engine.core.dtypes import FLOATS, Array
from gradwire_engine.core.sizes import Shape, broadcast_shapes, concrete_shape, pad_shape
from gradwire_engine.core.tensor import Node, Tensor, TensorType
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives.base import Literal, Primitive, literal, literal_value
from gradwire_engine.primitives.elementwise import Cast, Composite, Elementwise
from gradwire_engine.primitives.function import Function, HigherOrderPrimitive, close, trace, types_of
from gradwire_engine.primitives.layout import Assemble, Broadcast, Permute, Reshape, Window, full
from gradwire_engine.primitives.reduction import MatMul, Reduce

# Only exactly rounded arithmetic is folded, so that NumPy gives the same bits that a kernel would.
_FOLDS: dict[Primitive, Callable[..., Array]] = {
    e.add: operator.add,
    e.subtract: operator.sub,
    e.multiply: operator.mul,
    e.divide: operator.truediv,
    e.negative: operator.neg,
    e.sqrt: np.sqrt,
}
_MAX_UNROLLED_POWER = 8


def simplify(outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the outputs of an equivalent graph in which nothing is computed twice."""
    function, placeholders = close((), outputs, hoist="none", since=0)
    return _Simplifier().inline(function, placeholders, [True] * len(outputs))


class _Simplifier:
    """Builds the new graph. Each equation goes through `_apply`, on inputs that are simplified already."""

    def __init__(self) -> None:
        # The keys hold the inputs' ids, because `==` on tensors builds a node. So the inputs must be kept alive.
        self._results: dict[tuple[object, ...], tuple[Tensor, ...]] = {}
        self._keep_alive: list[Sequence[Tensor]] = []

    def isolated(self) -> "_Simplifier":
        return _Simplifier()

    def inline(self, function: Function, arguments: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor]:
        live = function.live_values(wanted)
        results = list(itertools.compress(function.results, wanted))
        equations = {
            start: equation
            for start, equation in function.numbered_equations()
            if start in live or not live.isdisjoint(range(start, start + len(equation.types)))
        }
        uses = Counter(itertools.chain(results, *[equation.inputs for equation in equations.values()]))
        values = {k: x for k, x in enumerate(arguments) if x is not None}
        for start, (op, inputs, types) in equations.items():
            if isinstance(op, HigherOrderPrimitive):
                needed = [k for k in range(start, start + len(types)) if k in live]
                values.update(self._rebuild(op, list(map(values.get, inputs)), dict(enumerate(types, start)), needed))
            elif isinstance(op, Composite):
                values[start] = self._inline_formula(op, [values[k] for k in inputs[: op.reads]], types[0][0])
            elif (
                _is_transpose(op)
                and uses[inputs[0]] == 1
                and (product := equations.get(inputs[0]))
                and isinstance(product.op, MatMul)
            ):
                # (a @ b).mT is b.mT @ a.mT. A weight's gradient then has the weight's layout, so the update reads both
                # in order.
                a, b = (self.build(Permute(_swap_last_axes(values[k].ndim)), values[k]) for k in product.inputs)
                values[start] = self.build(MatMul(), b, a)
            else:
                values.update(enumerate(self._apply(op, [values[k] for k in inputs], types), start))
        return [values[k] for k in results]

    def _inline_formula(self, op: Composite, arguments: list[Tensor], shape: Shape) -> Tensor:
        formula = _trace_formula(op, types_of(arguments))
        for inner, inputs, types in formula.equations:
            arguments += self._apply(inner, [arguments[k] for k in inputs], types)
        return self._broadcast(arguments[formula.results[0]], shape)

    def build(self, op: Primitive, *inputs: Tensor) -> Tensor:
        return self._apply(op, inputs)[0]

    def _broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self.build(Broadcast(shape), x)

    def _rebuild(
        self,
        op: HigherOrderPrimitive,
        inputs: Sequence[Tensor | None],
        types: Mapping[int, TensorType],
        needed: Sequence[int],
    ) -> dict[int, Tensor]:
        """Return the needed results of a primitive with a body, by their indices. Empty ones are not computed."""
        results = {k: full(types[k][0], 0, types[k][1]) for k in needed if 0 in types[k][0]}
        if computed := dict.fromkeys(k for k in needed if k not in results):
            results.update(zip(computed, op.rebuild(self, inputs, [k in computed for k in types]), strict=True))
        return results

    def _apply(self, op: Primitive, inputs: Sequence[Tensor], types: Sequence[TensorType] = ()) -> tuple[Tensor, ...]:
        """Like `op.apply`, but reuse an equal node if there is one, and rewrite a new one if that is cheaper.

        The results' `types` need not be inferred if the caller knows them.
        """
        key = (op, *map(id, inputs))
        if (results := self._results.get(key)) is None:
            results = Node(op, inputs, types).outputs if types else op.apply(*inputs)
            if len(results) == 1 and (cheaper := self._rewrite(op, inputs, results[0])) is not None:
                results = (self._broadcast(cheaper, results[0].shape),)
            self._results[key] = results
            self._keep_alive.append(inputs)
        return results

    def _literal(self, value: float, like: Tensor) -> Tensor:
        return self.build(literal(value, like.dtype).node.op_as(Primitive))

    def _rewrite(self, op: Primitive, inputs: Sequence[Tensor], y: Tensor) -> Tensor | None:
        """Return a cheaper tensor that broadcasts to `y`, the result of `op`, or None if there is none."""
        if 0 in y.shape and not (isinstance(op, Broadcast) and literal_value(inputs[0]) is not None):
            return self._literal(0, y)
        match op:
            case Elementwise() | Cast():
                return self._rewrite_elementwise(op, inputs, y)
            case Reshape() | Permute() | Broadcast() | Window():
                return self._rewrite_layout(op, inputs[0], y)
            case Reduce():
                return self._rewrite_reduce(inputs[0], y)
            case MatMul():
                return self._rewrite_matmul(inputs[0], inputs[1], y)
            case Assemble(windows=[window]) if window.shape == y.shape and _keeps_positions(window):
                return inputs[0]
        return None

    def _rewrite_elementwise(self, op: Primitive, inputs: Sequence[Tensor], y: Tensor) -> Tensor | None:
        if op is e.identity or op is e.stop_gradient:
            return inputs[0]
        kinds = [type(x.node.op) for x in inputs]
        if Broadcast in kinds:
            return self.build(op, *map(_skip_broadcast, inputs))
        if Literal not in kinds:
            return None
        numbers = [literal_value(x) for x in inputs]
        if op is e.chain_divide:
            return self.build(e.chain, inputs[0], self.build(e.divide, self._literal(1, y), inputs[1]))
        if y.dtype in FLOATS and None not in numbers and (op in _FOLDS or isinstance(op, Cast)):
            fold = _FOLDS.get(op, np.asarray)  # For a cast, making the array below has done the work.
            with np.errstate(all="ignore"):
                return self._literal(fold(*np.array(numbers, y.dtype)).item(), y)
        if op is e.where and numbers[0] is not None:
            return inputs[1 if numbers[0] else 2]
        if op is e.power and numbers[1] is not None:
            return self._rewrite_power(inputs[0], numbers[1])
        if op is e.divide and numbers[1] == 1:
            return inputs[0]
        if op is e.chain or op is e.multiply:
            for number, factor, other in zip(numbers, inputs, reversed(inputs), strict=True):
                if number == 1:
                    return other
                if op is e.chain and number is not None and math.isfinite(number):
                    return factor if number == 0 else self.build(e.multiply, other, factor)
        return None

    def _rewrite_power(self, x: Tensor, exponent: float) -> Tensor | None:
        """Replace a small constant power by products, square roots and reciprocals."""
        if exponent == 0:
            return self._literal(1, x)
        if exponent == 1:
            return x
        if x.dtype not in FLOATS:
            return None
        if exponent == 0.5:
            return self.build(e.sqrt, x)
        if exponent in (-0.5, -1, -2):
            one = self._literal(1, x)
            reciprocal = self.build(e.divide, one, self.build(e.sqrt, x) if exponent == -0.5 else x)
            return self.build(e.power, reciprocal, self._literal(math.ceil(-exponent), x))
        if exponent in range(2, _MAX_UNROLLED_POWER + 1):
            half = self.build(e.power, x, self._literal(exponent // 2, x))
            square = self.build(e.multiply, half, half)
            return self.build(e.multiply, square, x) if exponent % 2 else square
        return None

    def _rewrite_layout(self, op: Primitive, x: Tensor, y: Tensor) -> Tensor | None:
        # Any view of a constant is that constant, broadcast. Rewriting that final form again would never end.
        source = _skip_broadcast(x)
        is_final_form = isinstance(op, Broadcast) and source is x and y.shape
        if literal_value(source) is not None and not is_final_form:
            return source
        match op, x.node.op:
            case (Reshape() | Broadcast(), _) if x.shape == y.shape:
                return x
            case (Reshape(), Reshape()) | (Broadcast(), Broadcast()):
                return self.build(op, x.node.inputs[0])
            case (Window() as window, _) if x.shape == y.shape and _keeps_positions(window):
                return x
            case (Permute(axes), _) if list(axes) == sorted(axes):
                return x
            case Window(shape=()) as read, Assemble(windows=[Window(shape=()) as written]):
                # One element is read from a tensor that is zero but for one element.
                return x.node.inputs[0] if read.start == written.start else self._literal(0, x)
            case Permute(axes), Permute(earlier):
                return self.build(Permute(tuple(earlier[axis] for axis in axes)), x.node.inputs[0])
        return None

    def _rewrite_reduce(self, x: Tensor, y: Tensor) -> Tensor | None:
        if x.shape == y.shape:
            return x
        return self._literal(0, y) if 0 in x.shape else None

    def _rewrite_matmul(self, a: Tensor, b: Tensor, y: Tensor) -> Tensor | None:
        """Write a product with a vector, or of integers, as a multiplication and a sum, which can be fused."""
        if y.dtype in FLOATS and min(concrete_shape((*a.shape[-2:], b.shape[-1]))) > 1:
            return None
        rank = y.ndim + 1
        left = self.build(Reshape(pad_shape((*a.shape, 1), rank)), a)
        right = self.build(Reshape(pad_shape((*b.shape[:-2], 1, *b.shape[-2:]), rank)), b)
        terms = self.build(Broadcast(broadcast_shapes(left.shape, right.shape)), self.build(e.multiply, left, right))
        return self.build(Reshape(y.shape), self.build(Reduce("add", (rank - 2,)), terms))


@functools.lru_cache(1024)
def _trace_formula(op: Composite, types: tuple[TensorType, ...]) -> Function:
    return trace(lambda *x: [op.formula(*x)], types, "none").function


def _skip_broadcast(x: Tensor) -> Tensor:
    return x.node.inputs[0] if isinstance(x.node.op, Broadcast) else x


def _is_transpose(op: Primitive) -> bool:
    return isinstance(op, Permute) and op.axes == _swap_last_axes(len(op.axes))


def _swap_last_axes(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


def _keeps_positions(window: Window) -> bool:
    """Return whether each element has the same index in the window as in the whole tensor."""
    return not any(window.start) and np.array_equal(window.steps, np.eye(len(window.start)))
