"""The operators that have graphs as attributes."""

from collections.abc import Sequence

import numpy as np

from gradwire_engine.core.tensor import Tensor
from gradwire_engine.onnx.operators.table import operator
from gradwire_engine.onnx.values import Body, Data, UnsupportedError, Value, as_tensor, known_sizes
from gradwire_engine.ops import shapes
from gradwire_engine.ops.logic import cond
from gradwire_engine.ops.loops import scan, while_loop

_TRUE = np.array(True)


@operator("If")
def _if(condition: Value, then_branch: Body, else_branch: Body) -> Sequence[Value]:
    if isinstance(condition, np.ndarray):
        return then_branch() if condition.item() else else_branch()
    pairs = list(zip(map(as_tensor, then_branch()), map(as_tensor, else_branch()), strict=True))
    if any(a.shape != b.shape for a, b in pairs):
        raise UnsupportedError("branches whose shapes differ")
    return [cond(condition, a, b) for a, b in pairs]


def _is_true(condition: Value | None) -> bool:
    return condition is None or (isinstance(condition, np.ndarray) and bool(condition.item()))


def _keeping_shapes(old: Sequence[Tensor], new: Sequence[Value]) -> list[Tensor]:
    tensors = list(map(as_tensor, new))
    if any(a.shape != b.shape for a, b in zip(old, tensors, strict=True)):
        raise UnsupportedError("a carried value that changes its shape")
    return tensors


@operator("Loop")
def _loop(count: Value | None = None, condition: Value | None = None, *initial: Data, body: Body) -> list[Tensor]:
    """A loop whose count is known, and whose condition stays true, is a `scan`. Only that can collect values."""
    carries = len(initial)
    goes_on, *results = body(as_tensor(0), _TRUE, *initial)
    if isinstance(count, np.ndarray) and (condition is None or (_is_true(condition) and _is_true(goes_on))):

        def step(*variables: Tensor) -> tuple[list[Tensor], list[Tensor]]:
            _, *results = body(variables[-1], _TRUE, *variables[:-1])
            return _keeping_shapes(initial, results[:carries]), list(map(as_tensor, results[carries:]))

        finals, stacked = scan(step, initial, [shapes.arange(stop=known_sizes(count)[0])])
        return [*finals, *stacked]
    if len(results) > carries:
        raise UnsupportedError("collected values whose number depends on the data")

    def test(iteration: Tensor, goes_on: Tensor, *carried: Tensor) -> Tensor:
        return goes_on if count is None else goes_on & (iteration < as_tensor(count))

    def advance(iteration: Tensor, goes_on: Tensor, *carried: Tensor) -> list[Tensor]:
        again, *results = body(iteration, goes_on, *carried)
        goes_on = goes_on if condition is None else shapes.reshape(as_tensor(again), shape=[])
        return [iteration + 1, goes_on, *_keeping_shapes(carried, results)]

    first = shapes.reshape(as_tensor(_TRUE if condition is None else condition), shape=[])
    return list(while_loop(test, advance, [as_tensor(0), first, *initial]).finals[2:])


@operator("Scan")
def _scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    opset: int,
) -> list[Tensor]:
    if opset < 9:
        raise UnsupportedError("the batch axis of opset 8")
    carries, tensors = len(inputs) - num_scan_inputs, list(map(as_tensor, inputs))

    def step(*variables: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        results = body(*variables)
        return _keeping_shapes(variables[:carries], results[:carries]), list(map(as_tensor, results[carries:]))

    sequences = [
        _order(_move_axis(x, scan_input_axes[k] if scan_input_axes else 0, 0), scan_input_directions[k : k + 1])
        for k, x in enumerate(tensors[carries:])
    ]
    finals, stacked = scan(step, tensors[:carries], sequences)
    return [
        *finals,
        *(
            _move_axis(_order(y, scan_output_directions[k : k + 1]), 0, scan_output_axes[k] if scan_output_axes else 0)
            for k, y in enumerate(stacked)
        ),
    ]


def _order(x: Tensor, direction: Sequence[int]) -> Tensor:
    return shapes.flip(x, axis=0) if any(direction) else x


def _move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = list(range(x.ndim))
    axes.insert(range(x.ndim)[destination], axes.pop(source))
    return x if axes == sorted(axes) else shapes.permute_dims(x, axes=axes)
