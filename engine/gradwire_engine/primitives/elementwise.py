"""The primitives that work element by element, each with its partial derivatives.

The inputs of one primitive have the same dtype, apart from the condition of `where`, and they broadcast. The second
half of this module is the table of all such primitives. Each of their names has a code generator in
`codegen/elementwise.py`, except that a `Composite` is replaced by its formula first.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from gradwire_engine.core.dtypes import FLOATS, DType
from gradwire_engine.core.sizes import broadcast_shapes
from gradwire_engine.core.tensor import Node, Tensor, TensorType
from gradwire_engine.primitives.base import Batches, Primitive, Tangents, literal, literal_value
from gradwire_engine.primitives.layout import VectorizedPrimitive, align_batches, broadcast


@dataclass(frozen=True)
class DivideBy:
    """The factor `1 / divisor`. Dividing the cotangent directly is more accurate, and the reciprocal may overflow."""

    divisor: Tensor


Factor: TypeAlias = Tensor | float | DivideBy
"""Something to multiply a cotangent by. A boolean tensor keeps the cotangent where it is true, and zeros the rest."""
Partial: TypeAlias = Callable[..., Factor | tuple[Factor, ...]]
"""The partial derivative by one input, as a function of all the inputs and then the result `y`.

A partial may return several factors. They are applied to the cotangent one by one, so their own product need not fit
the dtype.
"""


class Elementwise(Primitive):
    """An element-wise function. Each instance is one primitive, and is compared by identity.

    `partials` has an entry for each input, where None means a derivative of zero. They serve both modes. The result
    is boolean if `boolean` is set, and otherwise has the dtype of the last input.
    """

    def __init__(self, name: str, *partials: Partial | None, boolean: bool = False) -> None:
        self.name = name
        self.partials = partials
        self.boolean = boolean

    def __repr__(self) -> str:
        return self.name

    def infer_type(self, *inputs: Tensor) -> TensorType:
        shape = inputs[0].shape
        for x in inputs:
            if x.shape != shape:
                shape = broadcast_shapes(shape, x.shape)
        return shape, "bool" if self.boolean else inputs[-1].dtype

    def vjp(self, node: Node, g: Tensor, position: int) -> Tensor | None:
        if position >= len(self.partials):
            return super().vjp(node, g, position)
        if (partial := self.partials[position]) is None:
            return None
        factors = partial(*node.inputs, *node.outputs)
        return functools.reduce(_apply_factor, factors if isinstance(factors, tuple) else [factors], g)

    def jvp(self, node: Node, tangents: Tangents) -> tuple[Sequence[Tensor], Tangents]:
        """The Jacobian is diagonal, so it is its own transpose."""
        shape = node.outputs[0].shape
        found = (self.vjp(node, broadcast(x, shape), k) for k, x in enumerate(tangents) if x is not None)
        terms = [term for term in found if term is not None]
        return node.outputs, [functools.reduce(add, terms) if terms else None]

    def batch(self, node: Node, batches: Batches, size: int) -> Sequence[Tensor]:
        return [self(*align_batches(node, batches, size))]


class _Quotient(Elementwise):
    def __init__(self, name: str) -> None:
        super().__init__(name, lambda a, b, y: DivideBy(b), lambda a, b, y: (-y, DivideBy(b)))

    def jvp(self, node: Node, tangents: Tangents) -> tuple[Sequence[Tensor], Tangents]:
        """Apply the quotient rule with one division. With two, each further derivative would double their number."""
        (of_a, of_b), (y,) = tangents, node.outputs
        if of_a is None or of_b is None:
            return super().jvp(node, tangents)
        return node.outputs, [_apply_factor(add(of_a, chain(of_b, -y)), DivideBy(node.inputs[1]))]


class Composite(Elementwise):
    """An element-wise function that is computed by a formula in other primitives, but has derivatives of its own.

    A formula that is accurate often has a derivative that is not, because it cancels or branches. `simplify` inlines
    the formula once all derivatives are taken.

    The formula takes the first `reads` inputs, or by default all. Any others serve only the partials, and are not
    computed if only the value is needed.
    """

    def __init__(self, name: str, formula: Callable[..., Tensor], *partials: Partial | None, reads: int = 0) -> None:
        super().__init__(name, *partials)
        self.formula = formula
        self.reads = reads or len(partials)

    def dependencies(self, input_count: int, result_count: int, values_only: bool) -> Sequence[int]:
        return [(1 << (self.reads if values_only else input_count)) - 1]


@dataclass(frozen=True)
class Cast(VectorizedPrimitive):
    dtype: DType

    def infer_type(self, *inputs: Tensor) -> TensorType:
        return inputs[0].shape, self.dtype

    def vjp(self, node: Node, g: Tensor, position: int) -> Tensor | None:
        return cast(g, node.inputs[0].dtype) if node.inputs[0].dtype in FLOATS else None


def cast(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype == dtype else Cast(dtype)(x)


def sigmoid(x: Tensor) -> Tensor:
    return _sigmoid(_sigmoid_tail(x), x)


def tanh(x: Tensor) -> Tensor:
    return _tanh(_tanh_growth(x), x)


def logaddexp(a: Tensor, b: Tensor) -> Tensor:
    """The value and both partials follow from the sigmoid's tail at the difference, so one exponential serves all."""
    return _logaddexp(a, b, _sigmoid_tail(safe_subtract(a, b)))


def _apply_factor(g: Tensor, factor: Factor) -> Tensor:
    if isinstance(factor, DivideBy):
        # If many elements share a divisor, one reciprocal is quicker than a division for each.
        is_shared = factor.divisor.shape != g.shape or literal_value(factor.divisor) is not None
        return chain(g, 1 / factor.divisor) if is_shared else chain_divide(g, factor.divisor)
    if not isinstance(factor, Tensor):
        return g if factor == 1 else g * factor
    if factor.dtype != "bool":
        return chain(g, factor)
    zero = literal(0, g.dtype)
    if factor.node.op is invert:  # Swapping the branches saves the inversion.
        return where(factor.node.inputs[0], zero, g)
    return where(factor, g, zero)


def _extremum_partial(wins: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return a partial derivative of a maximum or minimum: 1 where the input wins, and a half in a tie."""
    return where(a == b, literal(0.5, a.dtype), cast(wins, a.dtype))


def _power_partial(a: Tensor, b: Tensor, y: Tensor) -> tuple[Factor, ...]:
    """Return `b * a^(b - 1)`. A negative `b` gets `b * a^b / a`, since `a^(b - 1)` overflows long before `a^b`."""
    exponent = literal_value(b)
    if exponent is None:
        return chain(b, power(a, where(b < 0, b, b - 1))), DivideBy(where(b < 0, a, literal(1, a.dtype)))
    if exponent < 0:
        return chain(b, y), DivideBy(a)
    return (chain(b, power(a, literal(exponent - 1, b.dtype))),)


def _direction_cosine_formula(a: Tensor, b: Tensor) -> Tensor:
    return where((absolute(a) == math.inf) & (absolute(b) < math.inf), sign(a), chain_divide(a, hypot(a, b)))


def _asinh_partial(x: Tensor) -> DivideBy:
    """Return `1 / sqrt(1 + x^2)`, in a form in which the square cannot overflow."""
    return DivideBy(hypot(x, literal(1, x.dtype)))


identity = Elementwise("identity", lambda x, y: 1)
stop_gradient = Elementwise("stop_gradient", None)

# The product in the chain rule: zero if either factor is zero, even if the other is infinite or NaN. So a branch
# that `where` did not take, or an element that nothing uses, cannot poison a gradient.
chain = Elementwise("chain", lambda a, b, y: b, lambda a, b, y: a)
# The quotient in the chain rule: zero if `a` is zero or `b` is infinite.
chain_divide = _Quotient("chain_divide")

add = Elementwise("add", lambda a, b, y: 1, lambda a, b, y: 1)
subtract = Elementwise("subtract", lambda a, b, y: 1, lambda a, b, y: -1)
multiply = Elementwise("multiply", lambda a, b, y: b, lambda a, b, y: a)
divide = _Quotient("divide")
floor_divide = Elementwise("floor_divide", None, None)
remainder = Elementwise("remainder", lambda a, b, y: 1, lambda a, b, y: -floor_divide(a, b))
power: Elementwise = Elementwise("pow", _power_partial, lambda a, b, y: (y, log(a)))
maximum = Elementwise(
    "maximum", lambda a, b, y: _extremum_partial(~(a < b), a, b), lambda a, b, y: _extremum_partial(~(b < a), a, b)
)
minimum = Elementwise(
    "minimum", lambda a, b, y: _extremum_partial(~(a > b), a, b), lambda a, b, y: _extremum_partial(~(b > a), a, b)
)
where = Elementwise("where", None, lambda c, a, b, y: c, lambda c, a, b, y: ~c)

negative = Elementwise("negative", lambda x, y: -1)
absolute = Elementwise("abs", lambda x, y: sign(x))
sign: Elementwise = Elementwise("sign", None)
floor = Elementwise("floor", None)
ceil = Elementwise("ceil", None)
rint = Elementwise("rint", None)
sqrt = Elementwise("sqrt", lambda x, y: 0.5 / y)

exp = Elementwise("exp", lambda x, y: y)
expm1 = Elementwise("expm1", lambda x, y: exp(x))
log: Elementwise = Elementwise("log", lambda x, y: DivideBy(x))
log1p = Elementwise("log1p", lambda x, y: DivideBy(1 + x))
log2 = Elementwise("log2", lambda x, y: (math.log2(math.e), DivideBy(x)))
log10 = Elementwise("log10", lambda x, y: (math.log10(math.e), DivideBy(x)))
softplus = Elementwise("softplus", lambda x, y: sigmoid(x))

sin = Elementwise("sin", lambda x, y: cos(x))
cos: Elementwise = Elementwise("cos", lambda x, y: -sin(x))
tan = Elementwise("tan", lambda x, y: 1 + y * y)
asin = Elementwise("asin", lambda x, y: DivideBy(sqrt(one_minus_square(x))))
acos = Elementwise("acos", lambda x, y: DivideBy(-sqrt(one_minus_square(x))))
atan = Elementwise("atan", lambda x, y: (_asinh_partial(x),) * 2)
atan2 = Elementwise(
    "atan2",
    lambda a, b, y: (_direction_cosine(b, a), DivideBy(hypot(b, a))),
    lambda a, b, y: (-_direction_cosine(a, b), DivideBy(hypot(a, b))),
)
hypot: Elementwise = Elementwise(
    "hypot", lambda a, b, y: _direction_cosine(a, b), lambda a, b, y: _direction_cosine(b, a)
)
sinh = Elementwise("sinh", lambda x, y: cosh(x))
cosh: Elementwise = Elementwise("cosh", lambda x, y: sinh(x))
asinh = Elementwise("asinh", lambda x, y: _asinh_partial(x))
acosh = Elementwise("acosh", lambda x, y: (DivideBy(sqrt(x - 1)), DivideBy(sqrt(x + 1))))
atanh = Elementwise("atanh", lambda x, y: DivideBy(one_minus_square(x)))
erf = Elementwise("erf", lambda x, y: 2 / math.sqrt(math.pi) * exp(-(x * x)))
erfc = Elementwise("erfc", lambda x, y: -2 / math.sqrt(math.pi) * exp(-(x * x)))

# Where sigmoid and tanh round to 1, their results no longer determine their derivatives. So each is computed by way of
# one number `u`, which gives both the result and the derivative in a few instructions. A backward pass keeps only that.
# For sigmoid, `u` is the tail: the result minus the nearer of 0 and 1. For tanh, it is the growth: `expm1(2 |x|) / 2`
# with the sign of `x`.
_sigmoid_tail = Elementwise("sigmoid_tail", None)
_tanh_growth = Elementwise("tanh_growth", None)
_sigmoid = Composite("sigmoid", Elementwise("sigmoid_of_tail"), None, lambda u, x, y: _sigmoid_slope(u, x), reads=1)
_tanh = Composite("tanh", Elementwise("tanh_of_growth"), None, lambda u, x, y: _tanh_slope(u, x), reads=1)
_sigmoid_slope: Composite = Composite(
    "sigmoid_slope", Elementwise("sigmoid_slope_of_tail"), None, lambda u, x, y: (y, tanh(-0.5 * x)), reads=1
)
_tanh_slope: Composite = Composite(
    "tanh_slope", Elementwise("tanh_slope_of_growth"), None, lambda u, x, y: (y, -2 * _tanh(u, x)), reads=1
)

one_minus_square: Composite = Composite("one_minus_square", lambda x: (1 - x) * (1 + x), lambda x, y: -2 * x)
# The direction cosine is `a / hypot(a, b)`, and 0 at the origin.
_direction_cosine: Composite = Composite(
    "direction_cosine",
    _direction_cosine_formula,
    lambda a, b, y: (chain_divide(_direction_cosine(b, a), hypot(a, b)), _direction_cosine(b, a)),
    lambda a, b, y: (chain_divide(_direction_cosine(b, a), hypot(a, b)), -y),
)
# A surrogate has the value of `a` and the derivatives of `b`. The two must be equal, so `b` need not be computed.
surrogate = Composite("surrogate", identity, None, lambda a, b, y: 1, reads=1)
# This is `a - b`, except that it is 0 if both are the same infinity.
safe_subtract = Composite(
    "safe_subtract", lambda a, b: where(a == b, literal(0, a.dtype), a - b), lambda a, b, y: 1, lambda a, b, y: -1
)
_logaddexp = Composite(
    "logaddexp",
    lambda a, b, u: maximum(a, b) - log1p(-absolute(u)),
    lambda a, b, u, y: _sigmoid(u, safe_subtract(a, b)),
    lambda a, b, u, y: _sigmoid(-u, safe_subtract(b, a)),
    None,
)

equal = Elementwise("equal", boolean=True)
not_equal = Elementwise("not_equal", boolean=True)
less = Elementwise("less", boolean=True)
less_equal = Elementwise("less_equal", boolean=True)
# These choose between two pieces that meet, as in `relu`. That tells the ODE solver that the result does not jump.
less_at_kink = Elementwise("less", boolean=True)
less_equal_at_kink = Elementwise("less_equal", boolean=True)
bitwise_and = Elementwise("and")
bitwise_or = Elementwise("or")
bitwise_xor = Elementwise("xor")
invert = Elementwise("invert")
