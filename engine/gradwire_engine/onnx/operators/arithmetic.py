"""The element-wise operators, the reductions and the products."""

import functools
import math
import operator as python
from collections.abc import Callable
from typing import Any

import numpy as np

from gradwire_engine.core.dtypes import FLOATS
from gradwire_engine.core.operation import OPERATIONS
from gradwire_engine.core.sizes import normalize_axes
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.onnx.operators.table import operator, register_all
from gradwire_engine.onnx.values import Data, Integer, Integers, Value, along, as_tensor, dtype_of, read_type
from gradwire_engine.ops import activations, linalg, logic, reductions, shapes, sorting
from gradwire_engine.ops.arithmetic import abs, astype, maximum, minimum, sign
from gradwire_engine.ops.einsum import einsum
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.padding import pad
from gradwire_engine.ops.transcendental import log

_SAME_NAME = (
    "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Det Equal Erf Exp Expm1 Floor Greater IsNaN Less Log Log1p "
    "MatMul Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh Where Add"
)
_OPS = {name: name.lower() for name in _SAME_NAME.split()} | {
    "Sub": "subtract",
    "Mul": "multiply",
    "Neg": "negative",
    "And": "logical_and",
    "Or": "logical_or",
    "Xor": "logical_xor",
    "Not": "logical_not",
    "LessOrEqual": "less_equal",
    "GreaterOrEqual": "greater_equal",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseNot": "bitwise_invert",
}


def _same_as(op: str) -> Callable[..., Any]:
    return lambda *inputs: OPERATIONS[op].record(inputs, {})


def like(x: Tensor, other: Value) -> Tensor:
    """ONNX keeps a type where ops widen it."""
    return x if x.dtype == dtype_of(other) else astype(x, dtype=dtype_of(other))


register_all({name: _same_as(op) for name, op in _OPS.items()})
register_all(
    {
        "Div": lambda a, b: a / b if a.dtype in FLOATS else abs(a) // abs(b) * sign(a) * sign(b),
        "Mod": lambda a, b, fmod=0: where(a < 0, -(-a % abs(b)), a % abs(b)) if fmod else a % b,
        "Pow": lambda a, b: like(a**b, a),
        "BitwiseXor": lambda a, b: (a | b) & ~(a & b),
        "Sum": lambda *x: functools.reduce(python.add, x),
        "Mean": lambda *x: functools.reduce(python.add, x) / len(x),
        "Max": lambda *x: functools.reduce(maximum, x),
        "Min": lambda *x: functools.reduce(minimum, x),
        "LeakyRelu": lambda x, alpha=0.01: activations.leaky_relu(x, negative_slope=alpha),
        "Elu": lambda x, alpha=1.0: activations.elu(x, alpha=alpha),
        "Gelu": lambda x, approximate="none": activations.gelu(x, approximate=approximate),
        "Cast": lambda x, to, saturate=1, round_mode="up": astype(x, dtype=read_type(to)),
        "Einsum": lambda *x, equation: like(einsum(*x, equation=equation), x[0]),
    }
)


@operator("CastLike")
def _cast_like(x: Value, other: Value, saturate: int = 1, round_mode: str = "up") -> Value:
    if isinstance(x, np.ndarray) and x.dtype != object:
        return x.astype(dtype_of(other))
    return like(as_tensor(x), other)


@operator("IsInf")
def _is_infinite(x: Data, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return logic.isinf(x) & where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Clip")
def _clip(x: Data, min: Data | None = None, max: Data | None = None) -> Tensor:
    x = x if min is None else where(x < like(min, x), like(min, x), x)
    return x if max is None else where(x > like(max, x), like(max, x), x)


@operator("Gemm")
def _gemm(
    a: Data, b: Data, c: Data | None = None, alpha: float = 1, beta: float = 1, transA: int = 0, transB: int = 0
) -> Tensor:
    y = linalg.matmul(a.mT if transA else a, b.mT if transB else b)
    y = y if alpha == 1 else alpha * y
    return like(y if c is None or not beta else y + (c if beta == 1 else beta * c), a)


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Data, axes: Integers = (), keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = list(axes) if axes or noop_with_empty_axes else None
        return like(reduce(x, axis=chosen, keepdims=bool(keepdims)), x)

    return apply


_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "Sum": reductions.sum,
    "Mean": reductions.mean,
    "Max": reductions.max,
    "Min": reductions.min,
    "Prod": reductions.prod,
    "L2": reductions.vector_norm,
    "LogSumExp": reductions.logsumexp,
    "L1": lambda x, **options: reductions.sum(abs(x), **options),
    "SumSquare": lambda x, **options: reductions.sum(x * x, **options),
    "LogSum": lambda x, **options: log(reductions.sum(x, **options)),
}
register_all({f"Reduce{name}": _reduction(reduce) for name, reduce in _REDUCTIONS.items()})


def _index_of(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Data, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if not select_last_index:
            return find(x, axis=axis, keepdims=bool(keepdims))
        return shapes.size(x, axis=axis) - 1 - find(shapes.flip(x, axis=axis), axis=axis, keepdims=bool(keepdims))

    return apply


def _cumulative(accumulate: Callable[..., Tensor], neutral: int) -> Callable[..., Tensor]:
    def apply(x: Data, axis: Integer, exclusive: int = 0, reverse: int = 0) -> Tensor:
        y = like(accumulate(shapes.flip(x, axis=axis) if reverse else x, axis=axis), x)
        if exclusive:
            widths = [(int(k in normalize_axes(axis, x.ndim)), 0) for k in range(x.ndim)]
            y = pad(y, widths=widths, value=neutral)[along(axis, x.ndim, slice(-1))]
        return shapes.flip(y, axis=axis) if reverse else y

    return apply


def _along_rows(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Before opset 13, these operators treated all axes from `axis` on as one."""

    def apply(x: Data, axis: int | None = None, *, opset: int) -> Tensor:
        axis = (-1 if opset >= 13 else 1) if axis is None else axis
        if opset >= 13 or axis in (-1, x.ndim - 1):
            return function(x, axis=axis)
        return shapes.reshape(function(shapes.flatten(x, start_axis=axis), axis=-1), shape=x.shape)

    return apply


def _hardmax(x: Tensor, axis: int) -> Tensor:
    positions = sorting.cumulative_sum(shapes.ones_like(x), axis=axis) - 1
    return like(positions == reductions.argmax(x, axis=axis, keepdims=True), x)


register_all(
    {
        "ArgMax": _index_of(reductions.argmax),
        "ArgMin": _index_of(reductions.argmin),
        "CumSum": _cumulative(sorting.cumulative_sum, 0),
        "CumProd": _cumulative(sorting.cumulative_prod, 1),
        "Softmax": _along_rows(activations.softmax),
        "LogSoftmax": _along_rows(activations.log_softmax),
        "Hardmax": _along_rows(_hardmax),
    }
)


@operator("TopK")
def _top_k(x: Data, k: Integer, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    first = along(axis, x.ndim, slice(k))
    return tuple(f(x, axis=axis, descending=bool(largest))[first] for f in (sorting.sort, sorting.argsort))


@operator("LpNormalization")
def _normalize(x: Data, axis: int = -1, p: int = 2) -> Tensor:
    norm = reductions.vector_norm(x, axis=axis, ord=p, keepdims=True)
    return x / where(norm == 0, math.inf, norm)
