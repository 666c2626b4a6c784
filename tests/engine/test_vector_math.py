"""Errors in units in the last place, over each type's whole range. docs/numerics.md repeats these bounds."""

import mpmath
import numpy as np
import pytest

from support.graphs import value

BOUNDS = {
    "exp": (mpmath.exp, 1.1),
    "expm1": (mpmath.expm1, 2),
    "log": (lambda x: mpmath.log(x) if x >= 0 else mpmath.nan, 1),
    "log1p": (lambda x: mpmath.log1p(x) if x >= -1 else mpmath.nan, 1.5),
    "tanh": (mpmath.tanh, 3),
    "sigmoid": (lambda x: 1 / (1 + mpmath.exp(-x)), 3),
    "softplus": (lambda x: mpmath.log1p(mpmath.exp(x)) if x < 100 else x, 2.5),
    "sin": (mpmath.sin, 2.5),
    "cos": (mpmath.cos, 2.5),
    "erf": (mpmath.erf, 2),
    "erfc": (lambda x: mpmath.erfc(max(min(x, 40), -40)), 6),
}


def sample_points(dtype, rng):
    """Draw from every exponent, from where the functions bend, and from where range reduction is hardest."""
    limits = np.finfo(dtype)
    anywhere = np.frombuffer(rng.bytes(1500 * limits.bits // 8), dtype)
    edges = [
        limits.max,
        limits.tiny,
        limits.smallest_subnormal,
        np.log(limits.max),
        np.log(limits.smallest_subnormal),
        1,
    ]
    near_edges = np.outer(edges, [1, 1 - limits.eps, 1 - 1e-3, 1 - 1e-2]).ravel()
    quarter_turns = np.pi / 2 * rng.integers(1, 700_000, 200)
    uniform = [rng.uniform(-width, width, 800) for width in (1, 4, 12, -np.log(limits.smallest_subnormal))]
    return np.concatenate([anywhere[np.isfinite(anywhere)], near_edges, -near_edges, quarter_turns, *uniform]).astype(
        dtype
    )


def worst_error(name, x):
    """Return the largest error of a function at the points `x`, in units in the last place."""
    limits = np.finfo(x.dtype)
    worst = 0
    with mpmath.workprec(90):
        for argument, result in zip(x.tolist(), value(f"{name}(x)", x=x).tolist(), strict=True):
            is_saturated = (
                name in ("exp", "expm1", "sigmoid", "softplus")
                and abs(argument) > 1e4
                and (argument < 0 or name != "softplus")
            )
            exact = BOUNDS[name][0](mpmath.mpf(np.sign(argument) * 1e4 if is_saturated else argument))
            if mpmath.isnan(exact):
                assert np.isnan(result), argument
            elif abs(exact) > float(limits.max):
                assert result == np.inf * mpmath.sign(exact), argument
            else:
                exponent = max(mpmath.frexp(exact)[1] if exact else limits.minexp, limits.minexp + 1)
                error = abs(result - exact) / mpmath.ldexp(1, int(exponent - limits.nmant - 1))
                assert mpmath.isfinite(error), argument
                worst = max(worst, error)
    return float(worst)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", BOUNDS)
def test_error_in_ulp(name, dtype, rng):
    assert worst_error(name, sample_points(dtype, rng)) <= BOUNDS[name][1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos"])
def test_zeros_infinities_and_nan(name, dtype):
    x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        assert repr(value(f"{name}(x)", x=x).tolist()) == repr(getattr(np, name)(x).tolist())
