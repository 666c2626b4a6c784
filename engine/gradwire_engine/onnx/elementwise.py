"""The element-wise primitives in ONNX: each is an operator, or a formula in primitives that are.

The formulas also stand in for the operators that ONNX Runtime lacks in float64.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradwire_engine.core.dtypes import FLOATS, INTEGER_RANGE, DType
from gradwire_engine.core.sizes import broadcast_shapes
from gradwire_engine.core.tensor import Tensor, TensorType
from gradwire_engine.ops.logic import where
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives.base import Primitive, literal
from gradwire_engine.primitives.elementwise import Composite, cast

_SAME_NAME = "Abs Add Ceil Cos Equal Exp Floor Less Log Pow Sign Sin Sqrt Where"
OPERATORS = {name.lower(): name for name in _SAME_NAME.split()} | {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "maximum": "Max",
    "minimum": "Min",
    "rint": "Round",
    "less_equal": "LessOrEqual",
    "and": "BitwiseAnd",
    "or": "BitwiseOr",
    "xor": "BitwiseXor",
    "invert": "BitwiseNot",
}
FOR_BOOLEANS = {"and": "And", "or": "Or", "xor": "Xor", "invert": "Not"}
FOR_FLOAT32 = {name.lower(): name for name in ("Acos", "Asin", "Atan", "Erf", "Tan")}


@dataclass(frozen=True)
class Operator(Primitive):
    """One of ONNX's element-wise operators that no primitive equals."""

    name: str
    attributes: tuple[tuple[str, int], ...] = ()

    def infer_type(self, *inputs: Tensor) -> TensorType:
        return broadcast_shapes(*(x.shape for x in inputs)), inputs[0].dtype


tanh, _modulo, _fmod = Operator("Tanh"), Operator("Mod"), Operator("Mod", (("fmod", 1),))
# ONNX Runtime's own Sigmoid loses its lower tail, whose logarithm is a likelihood.
sigmoid = Composite("sigmoid", lambda x: 1 / (1 + e.exp(-x)), reads=1)

_ERFC_CENTRE, _ERFC_DEGREE = 3.75, 24


@functools.cache
def _erfc_coefficients() -> list[float]:
    """Return Shepherd and Laframboise's polynomial for `(1 + 2 x) * erfcx(x)`, with the highest power first."""
    from scipy.special import erfcx

    def function(t: Any) -> Any:
        x = _ERFC_CENTRE * (1 + t) / (1 - t)
        return (1 + 2 * x) * erfcx(x)

    chebyshev = np.polynomial.chebyshev
    return list(chebyshev.cheb2poly(chebyshev.chebinterpolate(function, _ERFC_DEGREE))[::-1].tolist())


def _erfc(x: Tensor) -> Tensor:
    if x.dtype == "float32":
        return 1 - e.erf(x)
    a = e.minimum(abs(x), literal(30, x.dtype))
    t = (a - _ERFC_CENTRE) / (a + _ERFC_CENTRE)
    tail = functools.reduce(lambda y, c: y * t + c, _erfc_coefficients(), 0 * t) * e.exp(-a * a) / (1 + 2 * a)
    return where(x < 0, 2 - tail, tail)


def _erf(x: Tensor) -> Tensor:
    s = x * x
    return where(s < 1e-3, 2 / math.sqrt(math.pi) * x * (1 - s * (1 / 3 - s * (1 / 10 - s / 42))), 1 - e.erfc(x))


def _atan(x: Tensor) -> Tensor:
    """One step of a third-order iteration takes float32's result to full precision."""
    y, x = (
        cast(e.atan(cast(x, "float32")), x.dtype),
        e.maximum(e.minimum(x, literal(1e300, x.dtype)), literal(-1e300, x.dtype)),
    )
    return y + (x * e.cos(y) - e.sin(y)) / (e.cos(y) + x * e.sin(y))


def _one(like: Tensor) -> Tensor:
    return literal(1, like.dtype)


def _atan2(a: Tensor, b: Tensor) -> Tensor:
    angle = where(a == 0, 0, e.atan(a / b))
    return where(b < 0, angle + where(a < 0, -_one(a), _one(a)) * math.pi, angle)


def _hypot(a: Tensor, b: Tensor) -> Tensor:
    large, small = e.maximum(abs(a), abs(b)), e.minimum(abs(a), abs(b))
    return where((large == 0) | (large == math.inf), large, large * e.sqrt(1 + (small / large) * (small / large)))


def _log1p(x: Tensor) -> Tensor:
    u = 1 + x
    return where((u == 1) | (u == math.inf), x, e.log(u) * (x / (u - 1)))


def _remainder(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype not in FLOATS:
        return _modulo(a, where(b == 0, 1, b))
    rest = _fmod(a, b)
    return where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _floor_divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in FLOATS:
        return where(b == 0, a / b, e.rint((a - e.remainder(a, b)) / b))
    return where(b == 0, 0, e.divide(a - e.remainder(a, b), where(b == 0, 1, b)))


def _sigmoid_tail(x: Tensor) -> Tensor:
    """The tail's sign says which side it is on. It is kept from 0, since ONNX Runtime's `Where` drops a zero's sign."""
    size = e.maximum(1 / (1 + e.exp(abs(x))), literal(float(np.finfo(x.dtype).tiny), x.dtype))
    return where(x < 0, size, -size)


def _tanh_growth(x: Tensor) -> Tensor:
    limit = literal(math.log(float(np.finfo(x.dtype).max)) - 1, x.dtype)
    return e.sign(x) * e.expm1(e.minimum(2 * abs(x), limit)) / 2


def to_integers(x: Tensor, dtype: DType, convert: Callable[[Tensor], Tensor]) -> Tensor:
    """ONNX leaves open what becomes of NaN, and of a float beyond the integers' range."""
    low, high = (literal(end, dtype) for end in INTEGER_RANGE[dtype])
    inside = (x > cast(low, x.dtype)) & (x < cast(high, x.dtype))
    return where(inside, convert(where(inside, x, 0)), where(x > 0, high, where(x < 0, low, 0)))


FORMULAS: dict[str, Callable[..., Tensor]] = {
    "chain": lambda a, b: where((a == 0) | (b == 0), 0, a * b),
    "chain_divide": lambda a, b: where((a == 0) | (abs(b) == math.inf), 0, a / b),
    "not_equal": lambda a, b: ~(a == b),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "expm1": lambda x: where(abs(x) < 1, tanh(x / 2) * (e.exp(x) + 1), e.exp(x) - 1),
    "log1p": _log1p,
    "log2": lambda x: e.log(x) / math.log(2),
    "log10": lambda x: e.log(x) / math.log(10),
    "softplus": lambda x: where(x < 0, 0, x) + e.log1p(e.exp(-abs(x))),
    "cbrt": lambda x: e.sign(x) * abs(x) ** (1 / 3),
    "hypot": _hypot,
    "tan": lambda x: e.sin(x) / e.cos(x),
    "atan": _atan,
    "atan2": _atan2,
    "asin": lambda x: e.atan(x / e.sqrt((1 - x) * (1 + x))),
    "acos": lambda x: 2 * e.atan(e.sqrt((1 - x) / (1 + x))),
    "sinh": lambda x: (e.expm1(x) - e.expm1(-x)) / 2,
    "cosh": lambda x: (e.exp(x) + e.exp(-x)) / 2,
    "asinh": lambda x: e.sign(x) * e.log1p(abs(x) + x * (x / (1 + e.hypot(x, _one(x))))),
    "acosh": lambda x: e.log1p(x - 1 + e.sqrt(x - 1) * e.sqrt(x + 1)),
    "atanh": lambda x: (e.log1p(x) - e.log1p(-x)) / 2,
    "erf": _erf,
    "erfc": _erfc,
    "sigmoid_tail": _sigmoid_tail,
    "sigmoid_of_tail": lambda u: where(u < 0, u + 1, u),
    "sigmoid_slope_of_tail": lambda u: abs(u) * (1 - abs(u)),
    "tanh_growth": _tanh_growth,
    "tanh_of_growth": lambda u: u / (abs(u) + 1),
    "tanh_slope_of_growth": lambda u: (2 - 1 / (abs(u) + 1)) / (abs(u) + 1),
}
SHORTCUTS: dict[tuple[str, str], Primitive] = {
    ("sigmoid_of_tail", "sigmoid_tail"): sigmoid,
    ("tanh_of_growth", "tanh_growth"): tanh,
}
"""A shorter form for a primitive together with the one that gives its input."""
