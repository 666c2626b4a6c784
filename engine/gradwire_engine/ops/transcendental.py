"""Exponentials, logarithms, trigonometry and special functions."""

import math

from gradwire_engine.core.operation import op
from gradwire_engine.core.tensor import Operand, Tensor
from gradwire_engine.ops.operands import floating, floats
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives import special
from gradwire_engine.primitives.base import literal


@op("ln")
def log(x: Operand, base: Operand | None = None) -> Tensor:
    """The logarithm: natural, or to `base`."""
    if base is None:
        return e.log(floating(x))
    x, base = floats(x, base)
    return e.log(x) / e.log(base)


@op()
def exp(x: Operand) -> Tensor:
    """`e^x`."""
    return e.exp(floating(x))


@op()
def expm1(x: Operand) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return e.expm1(floating(x))


@op()
def log1p(x: Operand) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return e.log1p(floating(x))


@op()
def log2(x: Operand) -> Tensor:
    """The logarithm to base 2."""
    return e.log2(floating(x))


@op()
def log10(x: Operand) -> Tensor:
    """The logarithm to base 10."""
    return e.log10(floating(x))


@op()
def sin(x: Operand) -> Tensor:
    """The sine of an angle in radians."""
    return e.sin(floating(x))


@op()
def cos(x: Operand) -> Tensor:
    """The cosine of an angle in radians."""
    return e.cos(floating(x))


@op()
def tan(x: Operand) -> Tensor:
    """The tangent of an angle in radians."""
    return e.tan(floating(x))


@op("arcsin")
def asin(x: Operand) -> Tensor:
    """The inverse sine."""
    return e.asin(floating(x))


@op("arccos")
def acos(x: Operand) -> Tensor:
    """The inverse cosine."""
    return e.acos(floating(x))


@op("arctan")
def atan(x: Operand) -> Tensor:
    """The inverse tangent."""
    return e.atan(floating(x))


@op()
def sinh(x: Operand) -> Tensor:
    """The hyperbolic sine."""
    return e.sinh(floating(x))


@op()
def cosh(x: Operand) -> Tensor:
    """The hyperbolic cosine."""
    return e.cosh(floating(x))


@op()
def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return e.tanh(floating(x))


@op("arcsinh")
def asinh(x: Operand) -> Tensor:
    """The inverse hyperbolic sine."""
    return e.asinh(floating(x))


@op("arccosh")
def acosh(x: Operand) -> Tensor:
    """The inverse hyperbolic cosine."""
    return e.acosh(floating(x))


@op("arctanh")
def atanh(x: Operand) -> Tensor:
    """The inverse hyperbolic tangent."""
    return e.atanh(floating(x))


@op()
def erf(x: Operand) -> Tensor:
    """The error function."""
    return e.erf(floating(x))


@op()
def erfc(x: Operand) -> Tensor:
    """`1 - erf(x)`, accurate for large `x`."""
    return e.erfc(floating(x))


@op("arctan2")
def atan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    return e.atan2(*floats(y, x))


@op()
def hypot(a: Operand, b: Operand) -> Tensor:
    """`sqrt(a^2 + b^2)`, without overflow."""
    return e.hypot(*floats(a, b))


@op()
def logaddexp(a: Operand, b: Operand) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow."""
    a, b = floats(a, b)
    high, low = e.where(a < b, b, a), e.where(a < b, a, b)
    same_infinity = (a == b) & (a - b != 0)
    return e.where(same_infinity, e.maximum(a, b), high + e.softplus(low - high))


@op()
def xlogy(x: Operand, y: Operand) -> Tensor:
    """`x * log(y)`, and 0 where `x` is 0."""
    x, y = floats(x, y)
    return e.where((y != y) | (x != x), x + y, e.chain(x, e.log(y)))


@op("gammaln")
def lgamma(x: Operand) -> Tensor:
    """The logarithm of the gamma function's magnitude."""
    return special.lgamma(floating(x))


@op("psi")
def digamma(x: Operand) -> Tensor:
    """The slope of `lgamma`."""
    return special.digamma(floating(x))


@op()
def log_ndtr(x: Operand) -> Tensor:
    """The logarithm of the standard normal distribution function, accurate far into both tails."""
    x = floating(x)
    z = e.cast(x, "float64")
    tail = e.erfc(e.where(z > 0, z, -z) * math.sqrt(0.5)) / 2
    series = literal(0, z.dtype)
    for k in range(11, 0, -1):
        series = -(2 * k - 1) / z**2 * (1 + series)
    far_left = -(z**2) / 2 - e.log(-z * math.sqrt(2 * math.pi)) + e.log1p(series)
    return e.cast(e.where(z > 0, e.log1p(-tail), e.where(z < -20, far_left, e.log(tail))), x.dtype)
