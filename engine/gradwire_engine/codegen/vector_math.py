"""Elementary functions on whole vectors, which hold for every input, including subnormals, infinities and NaN.

Each function reduces its argument to a short interval, and sums a Taylor series there. `docs/numerics.md` gives the
bounds on their errors.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from gradwire_engine.codegen.ir import FunctionBuilder, Term, Value

_LN2 = Fraction("0.6931471805599453094172321214581765680755001343602552")
_HALF_PI = Fraction("1.57079632679489661923132169163975144209858469968755291048747229615")
_MAX_HORNER_TERMS = 7


def _split_constant(number: Fraction, bits: int, count: int) -> list[float]:
    """Return floats that sum to `number`. All but the last have few bits, so their small multiples are exact."""
    pieces = []
    for k in range(1, count):
        pieces.append(math.floor(number * 2 ** (bits * k)) / 2 ** (bits * k))
        number -= Fraction(pieces[-1])
    return [*pieces, float(number)]


@dataclass(frozen=True)
class _FloatFormat:
    """The constants of one floating-point type, and the number of terms that each series needs in it."""

    mantissa: int
    """The number of stored bits in the mantissa."""
    bias: int
    ln2: Sequence[float]
    exp_terms: int
    log_terms: int
    sine_terms: int


_FORMATS = {
    "float32": _FloatFormat(23, 127, _split_constant(_LN2, 14, 2), exp_terms=6, log_terms=4, sine_terms=4),
    "float64": _FloatFormat(52, 1023, _split_constant(_LN2, 40, 2), exp_terms=12, log_terms=10, sine_terms=8),
}


def call_c_library(name: str, *arguments: Value) -> Value:
    """Apply a C function of doubles and ints to each lane. The loop over the lanes is written once per module."""
    position, first = next((k, x) for k, x in enumerate(arguments) if x.is_float)
    module, wrapper = first.function.module, f"{name}.each.{first.suffix}"
    if wrapper not in module.functions:
        function = FunctionBuilder(module, wrapper, [(x.dtype, x.lanes) for x in arguments])
        with function.loop(first.lanes, function.parameters[position]) as loop:
            elements = [vector.lane(loop.index) for vector in function.parameters]
            widened = [x.convert("fpext", "float64") if x.dtype == "float32" else x for x in elements]
            result = function.call(name, "float64", 0, *widened)
            if first.dtype == "float32":
                result = result.convert("fptrunc", "float32")
            loop.carried = [loop.carried[0].with_lane(loop.index, result)]
        function.finish(loop.carried[0])
    return first.function.call(wrapper, first.dtype, first.lanes, *arguments)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial whose coefficients start with the lowest power."""
    if len(coefficients) > _MAX_HORNER_TERMS:  # Evaluating the even and odd terms side by side halves the latency.
        square = x * x
        return _polynomial(square, coefficients[1::2]).fma(x, _polynomial(square, coefficients[::2]))
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.fma(x, coefficient)
    return result


def _at_most(x: Value, limit: Term) -> Value:
    return (x > limit).select(limit, x)  # Written this way, a NaN passes through.


def _magnitude(x: Value) -> Value:
    return x.intrinsic("fabs")


def _split_exponential(x: Value) -> tuple[Value, Value]:
    """Return `n` and `q` with `exp(x) = 2^n * (1 + q)`. `n` comes as an integer whose low bits are `n + 2 * bias`."""
    form = _FORMATS[x.dtype]
    rounder = 1.5 * 2**form.mantissa + 2 * form.bias  # Adding this leaves a whole number in the lowest bits.
    shifted = x.fma(math.log2(math.e), rounder)
    n = shifted - rounder
    r = n.fma(-form.ln2[1], n.fma(-form.ln2[0], x))
    series = _polynomial(r, [1 / math.factorial(k + 2) for k in range(form.exp_terms)])
    return shifted.bits(), series.fma(r * r, r)


def _power_of_two(biased: Value, like: Value) -> Value:
    return (biased << _FORMATS[like.dtype].mantissa).convert("bitcast", like.dtype)


def exp(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    # Lanes that underflow are set aside, because they take a slow path on some processors, and masks are full of -inf.
    vanishes = x < -(form.bias + form.mantissa) * math.log(2)
    n, q = _split_exponential(vanishes.select(0, _at_most(x, (form.bias + 2) * math.log(2))))
    half = n >> 1  # Scaling in two steps reaches both the subnormals and infinity.
    scale = _power_of_two(half, x)
    return vanishes.select(0, q.fma(scale, scale) * _power_of_two(n - half, x))


def expm1(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    n, q = _split_exponential((x < -40).select(-40, _at_most(x, (form.bias + 1.25) * math.log(2))))
    half_scale = _power_of_two(n - (form.bias + 1), x)
    return (_magnitude(x) < 2.0 ** -(form.mantissa + 1)).select(x, q.fma(half_scale, half_scale - 0.5) * 2)


def tanh_growth(x: Value) -> Value:
    """Return `expm1(2 |x|) / 2` with the sign of `x`, held below infinity. It gives both tanh and its slope."""
    form = _FORMATS[x.dtype]
    n, q = _split_exponential(_at_most(_magnitude(x) * 2, (form.bias + 1.25) * math.log(2)))
    half_scale = _power_of_two(n - (form.bias + 1), x)
    return q.fma(half_scale, half_scale - 0.5).intrinsic("copysign", x)


def tanh_of_growth(growth: Value) -> Value:
    return growth / (_magnitude(growth) + 1)


def tanh_slope_of_growth(growth: Value) -> Value:
    vanishes = _magnitude(growth) > 2.0 ** _FORMATS[growth.dtype].bias
    rest = vanishes.select(0, growth.like(1)) / (_magnitude(growth) + 1)  # 1 - |tanh(x)|
    return rest * (growth.like(2) - rest)


def sigmoid_tail(x: Value) -> Value:
    """Return `sigmoid(x)` if `x` is negative, and otherwise `sigmoid(x) - 1`, which is -0 where it underflows."""
    small = exp(-_magnitude(x))
    return (small / (small + 1)).intrinsic("copysign", -x)


def sigmoid_of_tail(tail: Value) -> Value:
    return (tail.bits() < 0).select(tail + 1, tail)


def sigmoid_slope_of_tail(tail: Value) -> Value:
    return _magnitude(tail) * (tail.like(1) - _magnitude(tail))


def softplus(x: Value) -> Value:
    small = exp(-_magnitude(x))
    large = small > math.sqrt(2) - 1  # There, 1 + small is 2 * (1 + (small - 1) / 2), with almost no rounding.
    tail = _scaled_log1p(large.select(small.fma(0.5, -0.5), small), large.select(x.like(1), 0))
    return (x < 0).select(0, x) + tail


def _scaled_log1p(f: Value, exponent: Value, correction: Term = 0) -> Value:
    """Return `exponent * log(2) + log(1 + f) + correction`, for `1 + f` within a factor `sqrt(2)` of 1."""
    form = _FORMATS[f.dtype]
    s = f / (f + 2)  # log(1 + f) = 2 atanh(s) = f - f^2 / 2 + s * (f^2 / 2 + the series)
    square, half_square = s * s, f * f * 0.5
    series = _polynomial(square, [2 / (2 * k + 3) for k in range(form.log_terms)]).fma(square, half_square)
    small_terms = s.fma(series, exponent.fma(form.ln2[1], correction))
    return exponent.fma(form.ln2[0], f - (half_square - small_terms))


def log(x: Value, correction: Term = 0) -> Value:
    """Return `log(x) + correction`, by splitting `x` into a power of two and a fraction near 1."""
    form = _FORMATS[x.dtype]
    numpy_type = np.dtype(x.dtype)
    subnormal = x < float(np.finfo(numpy_type).tiny)
    root_half, one = np.array([math.sqrt(0.5), 1], numpy_type).view(f"i{numpy_type.itemsize}").tolist()  # as bits
    bits = subnormal.select(x * 2.0**form.mantissa, x).bits() + (one - root_half)
    fraction = ((bits & (2**form.mantissa - 1)) + root_half).convert("bitcast", x.dtype)
    # The exponent field becomes the low bits of a large float, as AVX2 cannot convert 64-bit integers.
    large = x.like(2.0**form.mantissa)
    exponent = ((bits >> form.mantissa) | large.bits()).convert("bitcast", x.dtype)
    exponent -= subnormal.select(x.like(2.0**form.mantissa + form.bias + form.mantissa), 2.0**form.mantissa + form.bias)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(_scaled_log1p(fraction - 1, exponent, correction), special)


def log1p(x: Value) -> Value:
    rounded = x + 1
    return x.equals(0).select(x, log(rounded, (x - (rounded - 1)) / rounded))


def _sine(x: Value, quarter_turns: int, c_function: str) -> Value:
    """Return `sin(x + quarter_turns * pi / 2)`. The angle is reduced in float64, and a huge one is left to C."""
    is_float32 = x.dtype == "float32"
    terms = _FORMATS[x.dtype].sine_terms
    r = x.convert("fpext", "float64") if is_float32 else x
    rounder = 1.5 * 2**52
    shifted = r.fma(2 / math.pi, rounder)
    n = shifted - rounder
    quadrant = shifted.bits() + quarter_turns
    for piece in _split_constant(_HALF_PI, 32, 2 if is_float32 else 4):
        r = n.fma(-piece, r)
    if is_float32:
        r, quadrant = r.convert("fptrunc", "float32"), quadrant.convert("trunc", "int32")
    square = r * r
    odd = _polynomial(square, [(-1) ** (k + 1) / math.factorial(2 * k + 3) for k in range(terms)]).fma(square * r, r)
    even = _polynomial(square, [(-1) ** (k + 1) / math.factorial(2 * k + 2) for k in range(terms + 1)]).fma(square, 1)
    result = (quadrant & 1).equals(0).select(odd, even)
    result = (quadrant & 2).equals(0).select(result, -result)
    huge = _magnitude(x) > 2.0**20
    return x.function.replace_if(
        huge.any(), [result], lambda: [huge.select(call_c_library(c_function, x), result)], likely=False
    )[0]


def sin(x: Value) -> Value:
    return x.equals(0).select(x, _sine(x, 0, "sin"))  # The selection keeps the sign of a zero.


def cos(x: Value) -> Value:
    return _sine(x, 1, "cos")


def _fit(function: Callable[[float], float], degree: int, low: float, high: float) -> list[float]:
    """Return the coefficients of the polynomial that interpolates a function at an interval's Chebyshev points."""
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, domain=[low, high])
    return [float(c) for c in fit.convert(kind=np.polynomial.Polynomial).coef]


_ERFC_END = 10.1  # where float32's erfc has become 0


@functools.cache
def _erfc_coefficients() -> list[float]:
    """Fit `erfc(x) * exp(x^2) / t` with a polynomial in `t - 0.6`, where `t = 2 / (2 + x)`."""

    def scaled(shifted: float) -> float:
        t = shifted + 0.6
        return math.erfc(2 / t - 2) * math.exp((2 / t - 2) ** 2) / t

    return _fit(scaled, 10, 2 / (2 + _ERFC_END) - 0.6, 0.4)


def erfc(x: Value) -> Value:
    if x.dtype == "float64":
        return call_c_library("erfc", x)
    a = _at_most(_magnitude(x), _ERFC_END)
    t = 2 / (a + 2)
    # The square's rounding error would be magnified by exp, so `a` is split into a short head and the rest.
    head = (a.bits() & -(1 << 12)).convert("bitcast", x.dtype)
    rest = (head - a) * (head + a)
    scaled = _polynomial(t - 0.6, _erfc_coefficients()) * t
    exp_of_rest = _polynomial(rest, [1 / math.factorial(k) for k in range(5)])
    tail = scaled * exp_of_rest * exp(-(head * head))
    return (x < 0).select(2 - tail, tail)


_ERF_SWITCH, _ERF_END = 0.875, 4.0  # From the second on, float32's erf is 1.


@functools.cache
def _erf_coefficients() -> tuple[list[float], list[float]]:
    """Fit `erf(x) / x - 1` with a polynomial in `x^2` below the switch, and `log(erfc(x))` in the distance above it."""
    near = _fit(lambda square: math.erf(math.sqrt(square)) / math.sqrt(square) - 1, 5, 0, _ERF_SWITCH**2)
    return near, _fit(lambda t: math.log(math.erfc(t + _ERF_SWITCH)), 9, 0, _ERF_END - _ERF_SWITCH)


def erf(x: Value) -> Value:
    if x.dtype == "float64":
        return call_c_library("erf", x)
    near, far = _erf_coefficients()
    a = _at_most(_magnitude(x), _ERF_END)
    n, q = _split_exponential(_polynomial(a - _ERF_SWITCH, far))
    scale = _power_of_two(n - _FORMATS[x.dtype].bias, x)
    result = (a < _ERF_SWITCH).select(_polynomial(a * a, near).fma(a, a), 1 - q.fma(scale, scale))
    return result.intrinsic("copysign", x)
