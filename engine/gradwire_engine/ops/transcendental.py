"""Exponentials, logarithms, trigonometry and special functions."""

import math

from gradwire_engine.core.operation import op
from gradwire_engine.core.tensor import Operand, Tensor
from gradwire_engine.ops.operands import as_float, promote_float
from gradwire_engine.primitives import elementwise, gamma
from gradwire_engine.primitives.base import literal


@op("ln")
def log(x: Operand, base: Operand | None = None) -> Tensor:
    """The natural logarithm, or the logarithm to `base` if it is given."""
    if base is None:
        return elementwise.log(as_float(x))
    x, base = promote_float(x, base)
    return elementwise.log(x) / elementwise.log(base)


@op()
def exp(x: Operand) -> Tensor:
    """The exponential function, `e^x`."""
    return elementwise.exp(as_float(x))


@op()
def expm1(x: Operand) -> Tensor:
    """`exp(x) - 1`, accurate near 0."""
    return elementwise.expm1(as_float(x))


@op()
def log1p(x: Operand) -> Tensor:
    """`log(1 + x)`, accurate near 0."""
    return elementwise.log1p(as_float(x))


@op()
def log2(x: Operand) -> Tensor:
    """The logarithm to base 2."""
    return elementwise.log2(as_float(x))


@op()
def log10(x: Operand) -> Tensor:
    """The logarithm to base 10."""
    return elementwise.log10(as_float(x))


@op()
def sin(x: Operand) -> Tensor:
    """The sine of an angle in radians."""
    return elementwise.sin(as_float(x))


@op()
def cos(x: Operand) -> Tensor:
    """The cosine of an angle in radians."""
    return elementwise.cos(as_float(x))


@op()
def tan(x: Operand) -> Tensor:
    """The tangent of an angle in radians."""
    return elementwise.tan(as_float(x))


@op("arcsin")
def asin(x: Operand) -> Tensor:
    """The inverse sine."""
    return elementwise.asin(as_float(x))


@op("arccos")
def acos(x: Operand) -> Tensor:
    """The inverse cosine."""
    return elementwise.acos(as_float(x))


@op("arctan")
def atan(x: Operand) -> Tensor:
    """The inverse tangent."""
    return elementwise.atan(as_float(x))


@op()
def sinh(x: Operand) -> Tensor:
    """The hyperbolic sine."""
    return elementwise.sinh(as_float(x))


@op()
def cosh(x: Operand) -> Tensor:
    """The hyperbolic cosine."""
    return elementwise.cosh(as_float(x))


@op()
def tanh(x: Operand) -> Tensor:
    """The hyperbolic tangent."""
    return elementwise.tanh(as_float(x))


@op("arcsinh")
def asinh(x: Operand) -> Tensor:
    """The inverse hyperbolic sine."""
    return elementwise.asinh(as_float(x))


@op("arccosh")
def acosh(x: Operand) -> Tensor:
    """The inverse hyperbolic cosine."""
    return elementwise.acosh(as_float(x))


@op("arctanh")
def atanh(x: Operand) -> Tensor:
    """The inverse hyperbolic tangent."""
    return elementwise.atanh(as_float(x))


@op()
def erf(x: Operand) -> Tensor:
    """The error function."""
    return elementwise.erf(as_float(x))


@op()
def erfc(x: Operand) -> Tensor:
    """`1 - erf(x)`, accurate for large `x`."""
    return elementwise.erfc(as_float(x))


@op("arctan2")
def atan2(y: Operand, x: Operand) -> Tensor:
    """The angle of the point (x, y), from -pi to pi."""
    return elementwise.atan2(*promote_float(y, x))


@op()
def hypot(a: Operand, b: Operand) -> Tensor:
    """`sqrt(a^2 + b^2)`, without overflow."""
    return elementwise.hypot(*promote_float(a, b))


@op()
def logaddexp(a: Operand, b: Operand) -> Tensor:
    """`log(exp(a) + exp(b))`, without overflow."""
    return elementwise.logaddexp(*promote_float(a, b))


@op()
def xlogy(x: Operand, y: Operand) -> Tensor:
    """`x * log(y)`, and 0 where `x` is 0."""
    x, y = promote_float(x, y)
    return elementwise.where((y != y) | (x != x), x + y, elementwise.chain(x, elementwise.log(y)))


@op("gammaln")
def lgamma(x: Operand) -> Tensor:
    """The logarithm of the gamma function's magnitude."""
    return gamma.lgamma(as_float(x))


@op("psi")
def digamma(x: Operand) -> Tensor:
    """The digamma function, which is the derivative of `lgamma`."""
    return gamma.digamma(as_float(x))


@op()
def log_ndtr(x: Operand) -> Tensor:
    """The logarithm of the standard normal distribution function, accurate far into both tails."""
    x = as_float(x)
    z = elementwise.cast(x, "float64")
    tail = elementwise.erfc(elementwise.where(z > 0, z, -z) * math.sqrt(0.5)) / 2
    # Below -20 the tail nears underflow, so its asymptotic series takes over, summed by Horner's rule.
    series = literal(0, z.dtype)
    for k in range(11, 0, -1):
        series = -(2 * k - 1) / z**2 * (1 + series)
    far_left = -(z**2) / 2 - elementwise.log(-z * math.sqrt(2 * math.pi)) + elementwise.log1p(series)
    is_right = z > 0
    right = elementwise.log1p(-tail)
    left = elementwise.where(z < -20, far_left, elementwise.log(tail))
    return elementwise.cast(elementwise.where(is_right, right, left), x.dtype)
