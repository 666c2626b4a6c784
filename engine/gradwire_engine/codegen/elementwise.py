"""The code generator of each element-wise primitive: a function that emits its IR for one vector.

To add an element-wise primitive, define it with its derivatives in `primitives/elementwise.py`, and add a line with the
same name to CODE_GENERATORS below. A `Composite` needs no line, because it is computed from other primitives.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

from gradwire_engine.codegen import special_math, vector_math
from gradwire_engine.codegen.ir import Value
from gradwire_engine.codegen.machine import scipy_symbol
from gradwire_engine.core.dtypes import FLOATS, ITEMSIZE, DType

DIVISION_COST, SERIES_COST, LANE_BY_LANE_COST, _QUADRATURE_COST = 6, 25, 200, 5000


class CodeGenerator(NamedTuple):
    emit: Callable[..., Value]
    cost: int = 1
    """Roughly how many plain instructions one vector takes. It guides chunking, and which values are recomputed."""


def get_code_generator(function: str) -> CodeGenerator:
    if function not in CODE_GENERATORS:
        raise NotImplementedError(
            f"the element-wise primitive {function!r} has no code generator; "
            "add one to CODE_GENERATORS in gradwire_engine/codegen/elementwise.py"
        )
    return CODE_GENERATORS[function]


def emit_elementwise(function: str, dtype: DType, *arguments: Value) -> Value:
    """Emit an element-wise primitive, or a "cast" to `dtype`."""
    return cast(arguments[0], dtype) if function == "cast" else get_code_generator(function).emit(*arguments)


def elementwise_cost(function: str) -> int:
    return 1 if function == "cast" else get_code_generator(function).cost


def cast(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return x.differs(0)
    wider = ITEMSIZE[dtype] >= ITEMSIZE[x.dtype]
    if x.is_float and dtype in FLOATS:
        return x.convert("fpext" if wider else "fptrunc", dtype)
    if x.is_float:  # The plain conversions are undefined out of range, so this one saturates.
        result = x.function.undefined(dtype, x.lanes)
        name = f"llvm.fpto{'s' if result.is_signed else 'u'}i.sat.{result.suffix}.{x.suffix}"
        return x.function.call(name, dtype, x.lanes, x)
    if dtype in FLOATS:
        return x.convert("sitofp" if x.is_signed else "uitofp", dtype)
    return x.convert(("sext" if x.is_signed else "zext") if wider else "trunc", dtype)


def _add(a: Value, b: Value) -> Value:
    return a | b if a.dtype == "bool" else a + b


def _chain(a: Value, b: Value) -> Value:
    if not a.lanes:  # On scalars, LLVM would turn the joined conditions into branches.
        return a.equals(0).select(0, b.equals(0).select(0, a * b))
    return (a.equals(0) | b.equals(0)).select(0, a * b)


def _chain_divide(a: Value, b: Value) -> Value:
    return (a.equals(0) | _absolute(b).equals(math.inf)).select(0, a / b)


def _maximum(a: Value, b: Value) -> Value:
    """Return the larger value, or NaN if either is NaN."""
    return a.differs(a).select(a, (a > b).select(a, b)) if a.is_float else (a > b).select(a, b)


def _minimum(a: Value, b: Value) -> Value:
    return a.differs(a).select(a, (a < b).select(a, b)) if a.is_float else (a < b).select(a, b)


def _absolute(x: Value) -> Value:
    return x.intrinsic("fabs") if x.is_float else (x < 0).select(-x, x)


def _sign(x: Value) -> Value:
    return (x > 0).select(1, (x < 0).select(-1, x + 0))  # Adding 0 turns -0 into 0, and keeps a NaN.


def _divmod(a: Value, b: Value) -> tuple[Value, Value]:
    """Return the quotient and the remainder as Python defines them, with NumPy's answers where Python would raise."""
    if a.is_float:
        remainder = vector_math.call_c_library("fmod", a, b)
        quotient = b.equals(0).select(a / b, ((a - remainder) / b).intrinsic("rint"))
    else:
        # The processor traps on a division by 0, and on the lowest integer divided by -1.
        wide_a, wide_b = cast(a, "int64"), cast(b, "int64")
        quotient = wide_a / (wide_b.equals(0) | wide_b.equals(-1)).select(1, wide_b)
        quotient = b.equals(0).select(0, cast(wide_b.equals(-1).select(-wide_a, quotient), a.dtype))
        remainder = b.equals(0).select(0, a - quotient * b)
    overshot = ((remainder < 0) & (b > 0)) | ((remainder > 0) & (b < 0))
    return overshot.select(quotient - 1, quotient), overshot.select(remainder + b, remainder)


def _power(a: Value, b: Value) -> Value:
    if a.is_float:
        return vector_math.call_c_library("pow", a, b)
    with a.function.loop(8 * ITEMSIZE[a.dtype], a.like(1), a, b) as loop:  # Square and multiply, for each bit of `b`.
        result, square, bits = loop.carried
        loop.carried = [(bits & 1).equals(0).select(result, result * square), square * square, bits >> 1]
    return ((b < 0) & _absolute(a).differs(1)).select(0, loop.carried[0])


def _llvm_intrinsic(name: str, cost: int = 1) -> CodeGenerator:
    return CodeGenerator(lambda x: x.intrinsic(name), cost)


def _c_function(name: str) -> CodeGenerator:
    """Return a generator that calls a function of doubles from the C library, on one lane at a time."""
    return CodeGenerator(functools.partial(vector_math.call_c_library, name), LANE_BY_LANE_COST)


def _c_bessel_function(name: str) -> CodeGenerator:
    """Like `_c_function`, for a function whose first argument is an order, which C takes as an int."""
    return CodeGenerator(lambda n, x: vector_math.call_c_library(name, cast(n, "int32"), x), LANE_BY_LANE_COST)


def _scipy_function(name: str) -> CodeGenerator:
    """Like `_c_function`, for a function of `scipy.special`."""

    def emit(*arguments: Value) -> Value:
        skip_dispatch = arguments[0].function.constant(0, "int32", arguments[0].lanes)
        return vector_math.call_c_library(scipy_symbol(name, len(arguments)), *arguments, skip_dispatch)

    return CodeGenerator(emit, LANE_BY_LANE_COST)


CODE_GENERATORS: dict[str, CodeGenerator] = {
    # Arithmetic
    "add": CodeGenerator(_add),
    "subtract": CodeGenerator(operator.sub),
    "multiply": CodeGenerator(operator.mul),
    "divide": CodeGenerator(operator.truediv, DIVISION_COST),
    "negative": CodeGenerator(operator.neg),
    "chain": CodeGenerator(_chain),
    "chain_divide": CodeGenerator(_chain_divide, DIVISION_COST),
    "floor_divide": CodeGenerator(lambda a, b: _divmod(a, b)[0], LANE_BY_LANE_COST),
    "remainder": CodeGenerator(lambda a, b: _divmod(a, b)[1], LANE_BY_LANE_COST),
    "pow": CodeGenerator(_power, LANE_BY_LANE_COST),
    "maximum": CodeGenerator(_maximum),
    "minimum": CodeGenerator(_minimum),
    "abs": CodeGenerator(_absolute),
    "sign": CodeGenerator(_sign),
    "sqrt": _llvm_intrinsic("sqrt", DIVISION_COST),
    "floor": _llvm_intrinsic("floor"),
    "ceil": _llvm_intrinsic("ceil"),
    "rint": _llvm_intrinsic("rint"),
    # Comparisons and logic
    "where": CodeGenerator(Value.select),
    "equal": CodeGenerator(Value.equals),
    "not_equal": CodeGenerator(Value.differs),
    "less": CodeGenerator(operator.lt),
    "less_equal": CodeGenerator(operator.le),
    "and": CodeGenerator(operator.and_),
    "or": CodeGenerator(operator.or_),
    "shift_right": CodeGenerator(lambda a, b: a.emit(f"ashr {a}, {b.name}")),
    "xor": CodeGenerator(operator.xor),
    "invert": CodeGenerator(operator.invert),
    # Elementary functions with vector code
    "exp": CodeGenerator(vector_math.exp, SERIES_COST),
    "expm1": CodeGenerator(vector_math.expm1, SERIES_COST),
    "log": CodeGenerator(vector_math.log, SERIES_COST),
    "log1p": CodeGenerator(vector_math.log1p, SERIES_COST),
    "softplus": CodeGenerator(vector_math.softplus, SERIES_COST),
    "sin": CodeGenerator(vector_math.sin, SERIES_COST),
    "cos": CodeGenerator(vector_math.cos, SERIES_COST),
    "erf": CodeGenerator(vector_math.erf, SERIES_COST),
    "erfc": CodeGenerator(vector_math.erfc, SERIES_COST),
    "tanh_growth": CodeGenerator(vector_math.tanh_growth, SERIES_COST),
    "tanh_of_growth": CodeGenerator(vector_math.tanh_of_growth, DIVISION_COST),
    "tanh_slope_of_growth": CodeGenerator(vector_math.tanh_slope_of_growth, DIVISION_COST),
    "sigmoid_tail": CodeGenerator(vector_math.sigmoid_tail, SERIES_COST),
    "sigmoid_of_tail": CodeGenerator(vector_math.sigmoid_of_tail, cost=2),
    "sigmoid_slope_of_tail": CodeGenerator(vector_math.sigmoid_slope_of_tail, cost=2),
    # Derivatives of special functions
    "faddeeva": CodeGenerator(special_math.faddeeva, _QUADRATURE_COST),
    "gamma_quadrature": CodeGenerator(special_math.gamma_quadrature, _QUADRATURE_COST),
    "beta_quadrature": CodeGenerator(special_math.beta_quadrature, _QUADRATURE_COST),
    # Functions from the C library
    "log2": _c_function("log2"),
    "log10": _c_function("log10"),
    "tan": _c_function("tan"),
    "asin": _c_function("asin"),
    "acos": _c_function("acos"),
    "atan": _c_function("atan"),
    "atan2": _c_function("atan2"),
    "hypot": _c_function("hypot"),
    "sinh": _c_function("sinh"),
    "cosh": _c_function("cosh"),
    "asinh": _c_function("asinh"),
    "acosh": _c_function("acosh"),
    "atanh": _c_function("atanh"),
    "lgamma": _c_function("lgamma"),
    "gamma": _c_function("tgamma"),
    "cbrt": _c_function("cbrt"),
    "jn": _c_bessel_function("jn"),
    "yn": _c_bessel_function("yn"),
    # Functions from SciPy
    "erfcx": _scipy_function("erfcx"),
    "erfinv": _scipy_function("erfinv"),
    "ndtri": _scipy_function("ndtri"),
    "exp1": _scipy_function("exp1"),
    "gammainc": _scipy_function("gammainc"),
    "gammaincc": _scipy_function("gammaincc"),
    "betainc": _scipy_function("betainc"),
    "i0": _scipy_function("i0"),
    "i1": _scipy_function("i1"),
    "iv": _scipy_function("iv"),
    "i0e": _scipy_function("i0e"),
    "i1e": _scipy_function("i1e"),
    "k0": _scipy_function("k0"),
    "k1": _scipy_function("k1"),
    "hyp1f1": _scipy_function("hyp1f1"),
    "voigt_profile": _scipy_function("voigt_profile"),
}
