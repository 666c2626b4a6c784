"""Arithmetic."""

from gradwire_engine.core.dtypes import FLOATS, DType
from gradwire_engine.core.operation import op
from gradwire_engine.core.tensor import Operand, Tensor
from gradwire_engine.ops.operands import converted, floating, floats, numeric, promote, tensor
from gradwire_engine.primitives import elementwise as e


@op("plus")
def add(a: Operand, b: Operand) -> Tensor:
    """`a + b`."""
    return e.add(*promote(a, b))


@op("sub", "minus")
def subtract(a: Operand, b: Operand) -> Tensor:
    """`a - b`."""
    return e.subtract(*numeric(a, b))


@op("mul", "times")
def multiply(a: Operand, b: Operand) -> Tensor:
    """`a * b`."""
    return e.multiply(*promote(a, b))


@op("div", "true_divide")
def divide(a: Operand, b: Operand) -> Tensor:
    """`a / b`, always a float."""
    return e.divide(*floats(a, b))


@op("floordiv")
def floor_divide(a: Operand, b: Operand) -> Tensor:
    """`a // b`, rounded down. An integer divided by 0 is 0."""
    return e.floor_divide(*numeric(a, b))


@op("mod")
def remainder(a: Operand, b: Operand) -> Tensor:
    """`a % b`, with the sign of `b`. An integer's remainder by 0 is 0."""
    return e.remainder(*numeric(a, b))


@op("power")
def pow(a: Operand, b: Operand) -> Tensor:
    """`a ** b`. A negative number as the exponent gives a float; a negative integer tensor rounds toward 0."""
    return e.power(*(floats(a, b) if isinstance(b, int) and b < 0 else numeric(a, b)))


@op("neg")
def negative(x: Operand) -> Tensor:
    """`-x`."""
    return e.negative(*numeric(x))


@op()
def square(x: Operand) -> Tensor:
    """`x * x`."""
    return pow(x, 2)


@op()
def sqrt(x: Operand) -> Tensor:
    """The square root."""
    return e.sqrt(floating(x))


@op()
def rsqrt(x: Operand) -> Tensor:
    """`1 / sqrt(x)`."""
    return 1 / sqrt(x)


@op()
def reciprocal(x: Operand) -> Tensor:
    """`1 / x`."""
    return divide(1, x)


@op("absolute", "fabs")
def abs(x: Operand) -> Tensor:
    """The absolute value. Its slope at 0 is 0."""
    return e.absolute(*numeric(x))


@op()
def sign(x: Operand) -> Tensor:
    """-1, 0 or 1."""
    return e.sign(*numeric(x))


def _rounded(primitive: e.Elementwise, x: Tensor) -> Tensor:
    return primitive(x) if x.dtype in FLOATS else x


@op()
def floor(x: Operand) -> Tensor:
    """The nearest whole number at or below."""
    return _rounded(e.floor, tensor(x))


@op("ceiling")
def ceil(x: Operand) -> Tensor:
    """The nearest whole number at or above."""
    return _rounded(e.ceil, tensor(x))


@op("rint")
def round(x: Operand) -> Tensor:
    """The nearest whole number; a half goes to the even one."""
    return _rounded(e.rint, tensor(x))


@op("pmax")
def maximum(a: Operand, b: Operand) -> Tensor:
    """The larger of each pair. In a tie, each gets half the gradient."""
    return e.maximum(*promote(a, b))


@op("pmin")
def minimum(a: Operand, b: Operand) -> Tensor:
    """The smaller of each pair. In a tie, each gets half the gradient."""
    return e.minimum(*promote(a, b))


@op("clamp")
def clip(x: Operand, *, min: int | float | None = None, max: int | float | None = None) -> Tensor:
    """`x` held between two numbers. At a bound, the slope is 1."""
    x = tensor(x)
    if min is not None:
        x = e.where(x < min, *promote(min, x))
    if max is not None:
        x = e.where(x > max, *promote(max, x))
    return x


@op("cast", "to")
def astype(x: Operand, *, dtype: DType) -> Tensor:
    """`x` in another type. A float becomes an integer by rounding toward 0, held to the type's range; NaN gives 0."""
    if isinstance(x, float) and dtype not in FLOATS:
        return e.cast(converted(x, "float64"), dtype)
    return converted(x, dtype)


@op("detach")
def stop_gradient(x: Operand) -> Tensor:
    """`x`, as a constant to every derivative."""
    return e.stop_gradient(tensor(x))


@op("positive", "copy")
def identity(x: Operand) -> Tensor:
    """`x`, as a node of its own."""
    return e.identity(tensor(x))
