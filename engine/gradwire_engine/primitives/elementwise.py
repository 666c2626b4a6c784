"""Primitives that work element by element, with their slopes. Inputs have one type, and broadcast."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

from gradwire_engine.core.dtypes import FLOATS, DType
from gradwire_engine.core.sizes import broadcast_shapes
from gradwire_engine.core.tensor import Node, Tensor, TensorType
from gradwire_engine.primitives.base import Primitive, Stacks, aligned, literal

# The partial derivative by one input, from all inputs and then the result. A boolean one selects.
Slope: TypeAlias = Callable[..., Tensor | float]


class Elementwise(Primitive):
    def __init__(self, name: str, *slopes: Slope | None, boolean: bool = False) -> None:
        self.name, self.slopes, self.boolean = name, slopes, boolean

    def __repr__(self) -> str:
        return self.name

    def result(self, *inputs: Tensor) -> TensorType:
        return broadcast_shapes(*[x.shape for x in inputs]), "bool" if self.boolean else inputs[-1].dtype

    def cotangent(self, node: Node, g: Tensor, position: int) -> Tensor | None:
        rule = self.slopes[position] if self.slopes else None
        if rule is None:
            return None
        slope = rule(*node.inputs, *node.outputs)
        if not isinstance(slope, Tensor):
            return g if slope == 1 else g * slope
        if slope.dtype != "bool":
            return chain(g, slope)
        zero = literal(0, g.dtype)
        return where(slope.node.inputs[0], zero, g) if slope.node.op is invert else where(slope, g, zero)

    def batched(self, node: Node, stacks: Stacks, size: int) -> Stacks:
        return [self(*aligned(node, stacks, size))]


@dataclass(frozen=True)
class Cast(Primitive):
    dtype: DType

    def result(self, *inputs: Tensor) -> TensorType:
        return inputs[0].shape, self.dtype

    def cotangent(self, node: Node, g: Tensor, position: int) -> Tensor | None:
        return cast(g, node.inputs[0].dtype) if node.inputs[0].dtype in FLOATS else None


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else Cast(dtype)(x)


def _share(wins: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """The slope of a maximum or minimum: 1 for the winner, and a half each in a tie."""
    return where(a == b, literal(0.5, a.dtype), cast(wins, a.dtype))


def _over_squares(top: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """top / (a^2 + b^2), without overflow, and 0 at the origin."""
    inverse = 1 / hypot(a, b)
    return chain(chain(top, inverse), inverse)


identity = Elementwise("identity", lambda x, y: 1)
stop_gradient = Elementwise("stop_gradient")

# The product in the chain rule: zero if either factor is zero, even if the other is infinite or NaN. So a branch
# that `where` did not take, or an element that nothing uses, cannot poison a gradient.
chain = Elementwise("chain", lambda a, b, y: b, lambda a, b, y: a)

add = Elementwise("add", lambda a, b, y: 1, lambda a, b, y: 1)
subtract = Elementwise("subtract", lambda a, b, y: 1, lambda a, b, y: -1)
multiply = Elementwise("multiply", lambda a, b, y: b, lambda a, b, y: a)
divide = Elementwise("divide", lambda a, b, y: 1 / b, lambda a, b, y: chain(y, -1 / b))
floor_divide = Elementwise("floor_divide")
remainder = Elementwise("remainder", lambda a, b, y: 1, lambda a, b, y: -floor_divide(a, b))
power: Elementwise = Elementwise("pow", lambda a, b, y: chain(b, power(a, b - 1)), lambda a, b, y: chain(y, log(a)))
maximum = Elementwise("maximum", lambda a, b, y: _share(~(a < b), a, b), lambda a, b, y: _share(~(b < a), a, b))
minimum = Elementwise("minimum", lambda a, b, y: _share(~(a > b), a, b), lambda a, b, y: _share(~(b > a), a, b))
where = Elementwise("where", None, lambda c, a, b, y: c, lambda c, a, b, y: ~c)

negative = Elementwise("negative", lambda x, y: -1)
absolute = Elementwise("abs", lambda x, y: sign(x))
sign: Elementwise = Elementwise("sign")
floor = Elementwise("floor")
ceil = Elementwise("ceil")
rint = Elementwise("rint")
sqrt = Elementwise("sqrt", lambda x, y: 0.5 / y)

exp = Elementwise("exp", lambda x, y: y)
expm1 = Elementwise("expm1", lambda x, y: exp(x))
log: Elementwise = Elementwise("log", lambda x, y: 1 / x)
log1p = Elementwise("log1p", lambda x, y: 1 / (1 + x))
log2 = Elementwise("log2", lambda x, y: math.log2(math.e) / x)
log10 = Elementwise("log10", lambda x, y: math.log10(math.e) / x)
# Their stable formulas branch at 0, where they would differentiate wrongly.
sigmoid = Elementwise("sigmoid", lambda x, y: y * (1 - y))
softplus = Elementwise("softplus", lambda x, y: sigmoid(x))

sin = Elementwise("sin", lambda x, y: cos(x))
cos: Elementwise = Elementwise("cos", lambda x, y: -sin(x))
tan = Elementwise("tan", lambda x, y: 1 + y * y)
asin = Elementwise("asin", lambda x, y: 1 / sqrt((1 - x) * (1 + x)))
acos = Elementwise("acos", lambda x, y: -1 / sqrt((1 - x) * (1 + x)))
atan = Elementwise("atan", lambda x, y: 1 / (1 + x * x))
atan2 = Elementwise("atan2", lambda a, b, y: _over_squares(b, a, b), lambda a, b, y: _over_squares(-a, a, b))
hypot = Elementwise("hypot", lambda a, b, y: chain(a, 1 / y), lambda a, b, y: chain(b, 1 / y))
sinh = Elementwise("sinh", lambda x, y: cosh(x))
cosh: Elementwise = Elementwise("cosh", lambda x, y: sinh(x))
tanh = Elementwise("tanh", lambda x, y: 1 - y * y)
asinh = Elementwise("asinh", lambda x, y: 1 / hypot(x, literal(1, x.dtype)))
acosh = Elementwise("acosh", lambda x, y: 1 / (sqrt(x - 1) * sqrt(x + 1)))
atanh = Elementwise("atanh", lambda x, y: 1 / ((1 - x) * (1 + x)))
erf = Elementwise("erf", lambda x, y: 2 / math.sqrt(math.pi) * exp(-(x * x)))
erfc = Elementwise("erfc", lambda x, y: -2 / math.sqrt(math.pi) * exp(-(x * x)))

equal = Elementwise("equal", boolean=True)
not_equal = Elementwise("not_equal", boolean=True)
less = Elementwise("less", boolean=True)
less_equal = Elementwise("less_equal", boolean=True)
bitwise_and = Elementwise("and")
bitwise_or = Elementwise("or")
bitwise_xor = Elementwise("xor")
invert = Elementwise("invert")
