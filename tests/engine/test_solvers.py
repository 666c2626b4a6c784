"""The searches report `converged` at a minimum and nowhere else, whatever the units, the offsets and the bounds."""

import math
import sys
import typing
from contextlib import nullcontext
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize

from gradwire_engine.core.cancellation import CancelToken
from gradwire_engine.core.context import DEFAULT_CONTEXT, current_context
from gradwire_engine.core.errors import LimitError
from gradwire_engine.core.limits import Limits
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.derivatives import hvp
from gradwire_engine.model.execution import get_program
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import BackwardQuery
from gradwire_engine.solvers.kinds import create_solver
from gradwire_engine.solvers.least_squares import LeastSquares
from gradwire_engine.solvers.minimize import Method, Minimize
from gradwire_engine.solvers.search.minimizer import Minimizer
from gradwire_engine.solvers.search.residuals import ResidualsQuery
from support.graphs import formulas, node

K = np.arange(12.0)
NOISE = np.random.default_rng(1).normal(0, 0.03, 12)
YEARS = 1990 + 3 * K


def build_model(expr, start, data, dtype):
    parameters = [node(name, "parameter", value=np.asarray(x, dtype)) for name, x in start.items()]
    inputs = [node(name, "input", value=x, dtype=x.dtype.name) for name, x in data.items()]
    return Model(Graph([*parameters, *inputs, *formulas(f=expr)], dtype))


def solve(request, expr, start, data, dtype):
    return create_solver(build_model(expr, start, data, dtype), request).run(nullcontext, lambda: None).result


def fit(expr, start, x, y, dtype="float64", **options):
    data = {"x": x.astype(dtype), "y": y.astype(dtype)}
    return solve(LeastSquares(residuals="f", **options), f"{expr} - y", start, data, dtype)


def minimize(expr, start, data=None, dtype="float64", **options):
    return solve(Minimize(loss="f", **options), expr, start, data or {}, dtype)


def assert_reaches(result, expected, tolerance=1e-6):
    assert result.converged, result.reason
    np.testing.assert_allclose(np.hstack([x.ravel() for x in result.parameters.values()]), expected, rtol=tolerance)


def exact_polyfit(x, y, degree):
    """Return a polynomial's least-squares coefficients, by solving the normal equations in rational arithmetic."""
    xs, ys = [*map(Fraction, x)], [*map(Fraction, y)]
    size = degree + 1
    rows = np.array([[v**k for k in range(size)] + [w] for v, w in zip(xs, ys, strict=True)])
    system = rows[:, :size].T @ rows
    for k in range(size):
        pivot = system[k] / system[k, k]
        system -= np.outer(system[:, k], pivot)
        system[k] = pivot
    return system[:, -1].astype(float)


# least_squares


@pytest.mark.parametrize(
    ("expr", "start", "linear"),
    [
        ("a * exp(-b * x) + c", {"a": 1, "b": 1, "c": 1}, [1, 0, 1]),
        ("a * b * x + c^2", {"a": 1, "b": 1, "c": 1}, [1, 0, 0]),
        ("(a + b * x) / (1 + c * x)", {"a": 1, "b": 1, "c": 1}, [1, 1, 0]),
        ("a * (1 + b * x + c * x^2)", {"a": 1, "b": 1, "c": 1}, [0, 1, 1]),
        ("a * maximum(x - b, 0) + abs(c)", {"a": 1, "b": 1, "c": 1}, [1, 0, 0]),
        ("p[0] * sin(p[1] * x) + sum(p[2:] * x[:, None], axis=1)", {"p": [1, 1, 1, 1]}, [1, 0, 1, 1]),
        ("p[0, 1] * exp(p[1, 0] * x) + p[1, 1] * p[1, 1]", {"p": [[1, 1], [1, 1]]}, [0, 1, 0, 0]),
        ("sum(exp(p)) * p[0] * x", {"p": [1, 1]}, [0, 0]),
    ],
)
def test_the_graph_shows_which_elements_are_linear(expr, start, linear):
    model = build_model(expr, start, {"x": K}, "float64")
    found = ResidualsQuery("f", tuple(start), ()).find_linear_elements(model, Feed(), np.ones(len(linear), bool))
    assert found.tolist() == linear


@pytest.mark.parametrize(
    ("expr", "x", "degree"),
    [
        ("a + b * x", 1.7e18 + 6e10 * K, 1),
        ("a + b * x", 1e-30 * K, 1),
        ("a + b * x + c * x^2", 1.7e9 + 3600 * K, 2),
        ("a + b * x + c * x^2 + d * x^3", YEARS, 3),
    ],
)
def test_polynomials_on_awkward_axes(expr, x, degree):
    y = 20 + K - 0.1 * K**2 + NOISE
    result = fit(expr, dict.fromkeys("abcd"[: degree + 1], 1), x, y)
    assert_reaches(result, exact_polyfit(x, y, degree), 1e-4)
    assert not result.warnings


def test_a_polynomial_beyond_the_type_s_digits_says_so():
    result = fit("a + b * x + c * x^2 + d * x^3", dict.fromkeys("abcd", 1), 1.7e9 + 60 * K, K**3)
    assert "subtract a large offset" in result.warnings[0]
    assert (result.converged, "cannot resolve" in result.reason) == (False, True)


NANOSECONDS = 1e-9 * K
HERTZ = np.logspace(8, 12, 12)


@pytest.mark.parametrize(
    ("expr", "start", "x", "y", "expected"),
    [
        ("a * exp(-x / b) + c", [1, 1, 0], NANOSECONDS, 3 * np.exp(-K / 2) + 1, [3, 2e-9, 1]),
        ("a * (1 - exp(-b * x))", [1, 1], 100 * (K + 1), 200 * -np.expm1(-0.6 * (K + 1)), [200, 0.006]),
        ("a / sqrt(1 + (x / b)^2)", [1, 1], HERTZ, 2 / np.hypot(1, HERTZ / 1e10), [2, 1e10]),
        ("a * exp(b * x) + c", [1, 0, 0], YEARS, 1e-26 * np.exp(0.03 * YEARS) + 1, [1e-26, 0.03, 1]),
    ],
)
def test_a_start_in_the_wrong_unit(expr, start, x, y, expected):
    assert_reaches(fit(expr, dict(zip("abc", start, strict=False)), x, y), expected)


@pytest.mark.parametrize(
    ("expr", "start", "y"),
    [
        ("exp(a + 0 * x)", {"a": 1}, 0 * K),
        ("a * exp(-b * x) + c", dict.fromkeys("abc", 1), 2 * K + 1),
        ("a * x / (b + x)", {"a": 1, "b": 1}, K + K**2 / 100),
        ("a * x", {"a": 1}, 1e-170 * (K + NOISE)),
    ],
)
def test_a_fit_with_no_minimum_within_reach_does_not_converge(expr, start, y):
    assert not fit(expr, start, K, y).converged


def test_a_search_steps_back_from_a_trial_point_at_which_the_model_fails():
    assert fit("exp(a) * exp(b) * x", {"a": 0, "b": 0}, K, 2 * K + NOISE, check_finite=True).converged
    assert minimize("sum((log(a) + log(b) - y)^2)", {"a": 2, "b": 2}, {"y": NOISE}, check_finite=True).converged
    assert fit("c * take(y, astype(a, dtype='int64')) * x", {"a": 2.5, "c": 1}, K, 2 * K + NOISE).undetermined == ["a"]


def test_a_huge_penalty_scale_gives_plain_least_squares():
    result = fit("a + b * x", {"a": 0, "b": 0}, K, K + NOISE, penalty="cauchy", penalty_scale=1e300)
    assert_reaches(result, exact_polyfit(K, K + NOISE, 1))


@pytest.mark.parametrize("start", [(1, 0.01), (3e-43, 0.05), (1, 0.15), (0, -0.1)])
@pytest.mark.parametrize("penalty", ["linear", "huber"])
def test_growth_over_calendar_years(start, penalty):
    y = 5 * np.exp(0.05 * (YEARS - 1990))
    assert_reaches(fit("p[0] * exp(p[1] * x)", {"p": start}, YEARS, y, penalty=penalty), [5 * math.exp(-99.5), 0.05])


def test_a_curved_valley_with_no_linear_element():
    y = 1 / (1 + 20 * np.exp(-0.2 * (YEARS - 1990)))
    result = fit("1 / (1 + b * exp(-k * x))", {"b": 1e165, "k": 0.19}, YEARS, y)
    assert_reaches(result, [20 * math.exp(398), 0.2], 1e-5)


@settings(max_examples=25)
@given(st.integers(-60, 60), st.integers(-60, 60), st.sampled_from([0, 1e3, 1e8]), st.sampled_from([1e3, 1e99, None]))
def test_a_fit_ignores_units_offsets_and_far_bounds(x_power, y_power, offset, bound):
    x_unit, y_unit = 10.0**x_power, 10.0**y_power
    y = 3 * np.exp(-(((K - 5) / 2) ** 2)) + 1 + NOISE
    expected, covariance = optimize.curve_fit(
        lambda x, a, m, s, c: a * np.exp(-(((x - m) / s) ** 2)) + c, K, y, [3, 5, 2, 1]
    )
    units = np.array([y_unit, x_unit, x_unit, y_unit])
    start = dict(zip("amsc", np.array([1, 4 + offset, 3, 0]) * units, strict=True))
    bounds = {"a": (0, bound and bound * y_unit), "s": (0, bound and bound * x_unit), "c": (-sys.float_info.max, None)}
    result = fit("a * exp(-((x - m) / s)^2) + c", start, (K + offset) * x_unit, y * y_unit, bounds=bounds)
    assert (result.converged, result.warnings) == (True, [])
    found, errors = (np.array([*part.values()]) / units for part in (result.parameters, result.standard_errors))
    np.testing.assert_allclose(found - [0, offset, 0, 0], expected, rtol=1e-5)
    np.testing.assert_allclose(errors, np.sqrt(covariance.diagonal()), rtol=1e-3)


@pytest.mark.parametrize(
    ("expr", "start", "y"),
    [
        ("a * exp(-b * (x + 40)) + c", {"a": 1, "b": 1, "c": 1}, 0.2 * np.exp(0.13 * (K + 40)) + 5),
        ("a * b * x", {"a": 0, "b": 0}, 2 * K),
        ("a^2 * x", {"a": 0}, 2 * K),
        ("cos(w * x)", {"w": 0}, np.cos(0.2 * K)),
        ("a * exp(-b * (x + 1990))", {"a": 1, "b": 1}, np.exp(-0.01 * K)),
        ("a * exp(-k * x) + b * exp(-m * x)", dict.fromkeys("akbm", 1), np.exp(-0.2 * K) + np.exp(-2 * K)),
        ("1e9 + a * sin(w * x)", {"a": 1, "w": 0.25}, 1e9 + 0.7 * np.sin(0.3 * K)),
    ],
)
def test_a_fit_leaves_a_saddle_or_a_plateau(expr, start, y):
    result = fit(expr, start, K, y)
    assert (result.converged, result.rss) == (True, pytest.approx(0, abs=1e-12))


@pytest.mark.parametrize("slow", [0.8, 1, 1.1, 1.3])
def test_two_rates_keep_the_order_of_their_starts(slow):
    x = 10 * np.arange(30.0)
    start = {"a": 150, "k": slow, "b": -100, "m": 2 * slow, "c": 50}
    result = fit("a * exp(-k * x) + b * exp(-m * x) + c", start, x, 2 * np.exp(-0.01 * x) - np.exp(-0.025 * x) + 0.4)
    assert_reaches(result, [2, 0.01, -1, 0.025, 0.4])


def test_a_fit_leaves_a_maximum_at_which_its_jacobian_has_full_rank():
    result = fit("where(x == 0, a^2, a / 10)", {"a": 0}, K[:2], np.array([1, 0]))
    assert (result.converged, abs(result.parameters["a"])) == (True, pytest.approx(0.995**0.5))


def test_a_fit_on_a_plateau_says_so():
    result = fit("exp(-(x - m)^2)", {"m": 777}, K, np.exp(-((K + 50) ** 2)) + 1e-3, bounds={"m": (100, None)})
    assert not result.converged
    assert "does not change" in result.reason


def test_a_minimum_at_a_kink_or_where_a_slope_vanishes_is_confirmed():
    y = np.maximum(K - 5, 0) - 0.2 * (K == 5)
    assert_reaches(fit("a + b * maximum(x - c, 0)", {"a": 0, "b": 1, "c": 3.5}, K, y + 1), [29 / 30, 1.00769, 5], 1e-2)
    result = fit("a^2 * x + b", {"a": 1, "b": 0}, K, -K)
    assert (result.converged, result.rss) == (True, pytest.approx(12 * K.var()))


@settings(max_examples=25)
@given(st.integers(0, 10**6))
def test_linear_elements_keep_their_bounds(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.standard_normal((12, 6)), rng.standard_normal(12)
    result = fit("x @ w", {"w": np.ones(6)}, x, y, bounds={"w": (0, None)})
    assert result.converged
    np.testing.assert_allclose(result.parameters["w"], optimize.nnls(x, y)[0], atol=1e-10)


def test_fits_in_float32():
    y = 5 * np.exp(-0.4 * K) + 1
    assert_reaches(fit("a * exp(-b * x) + c", dict.fromkeys("abc", 1), K, y, "float32"), [5, 0.4, 1], 1e-5)


@pytest.mark.parametrize("penalty", ["huber", "soft_l1", "cauchy", "arctan"])
def test_robust_errors_match_the_estimates_scatter_whatever_the_outlier(penalty, rng):
    x = np.arange(40.0)
    model = build_model("a * x + b - y", {"a": 2, "b": 0}, {"x": x, "y": x}, "float64")

    def fit_slope(y, **options):
        request = LeastSquares(residuals="f", inputs={"y": y, "a": 2, "b": 0}, penalty=penalty, **options)
        result = create_solver(model, request).run(nullcontext, lambda: None).result
        assert (result.converged, result.warnings) == (True, [])
        return result.parameters["a"], result.standard_errors["a"]

    data = 2 * x + rng.standard_normal((60, 40))
    slopes, errors = np.transpose([fit_slope(y + 100 * (x == 5), penalty_scale=2) for y in data])
    assert errors.mean() == pytest.approx(slopes.std(), rel=0.2)
    assert fit_slope(data[0] + 1e12 * (x == 5), penalty_scale=2) == pytest.approx((slopes[0], errors[0]), rel=1e-3)
    assert fit_slope(data[0], penalty_scale=2, absolute_sigma=True)[1] == pytest.approx(1.05 / 73.007, rel=0.05)


@pytest.mark.parametrize("penalty", ["huber", "soft_l1", "cauchy", "arctan"])
def test_a_robust_fit_with_a_fill_value_or_a_far_start(penalty):
    options = {"penalty": penalty, "penalty_scale": 0.1}
    y = 2 * K + 1 + NOISE
    assert_reaches(fit("a * x + b", {"a": 1.9, "b": 1}, K, np.where(K == 7, 9.97e36, y), **options), [2, 1], 0.05)
    x = 1.7e18 + 6e10 * K
    assert_reaches(fit("a + b * x", {"a": 1, "b": 1}, x, y, **options), exact_polyfit(x, y, 1), 0.01)


def test_a_penalty_scale_far_below_the_scatter_is_reported():
    result = fit("a * x + b", {"a": 1, "b": 0}, K, K + NOISE, penalty="huber", penalty_scale=1e-4)
    assert "lie within penalty_scale" in result.warnings[0]


# minimize

ROSENBROCK = "5 * (v - u^2)^2 + (1 - u)^2"


@pytest.mark.parametrize("method", typing.get_args(Method))
def test_every_method_ignores_units_and_offsets(method):
    expr = "1e-20 * (7 + " + ROSENBROCK.replace("u", "(a * 1e9)").replace("v", "(b - 1.7e9)") + ")"
    result = minimize(expr, {"a": -0.5e-9, "b": 1.7e9 + 1}, method=method)
    assert result.converged, result.reason
    assert [result.parameters["a"] * 1e9, result.parameters["b"] - 1.7e9] == pytest.approx([1, 1], rel=1e-4)


@pytest.mark.parametrize("method", ["L-BFGS-B", "TNC", "SLSQP", "trust-constr", "Nelder-Mead", "Powell", "COBYQA"])
def test_a_far_bound_changes_nothing_and_a_near_one_holds(method):
    bounds = {"u": (-1e99, 0.5), "v": (-sys.float_info.max, 1e99)}
    assert_reaches(minimize(ROSENBROCK, {"u": -0.5, "v": 1}, method=method, bounds=bounds), [0.5, 0.25], 1e-4)


@pytest.mark.parametrize("method", typing.get_args(Method))
def test_every_method_says_when_it_ran_out_of_iterations(method):
    result = minimize(ROSENBROCK, {"u": 0.5, "v": 0}, method=method, max_iterations=2)
    assert (result.converged, result.iterations, result.reason) == (False, 2, "it ran out of its 2 iterations")


@pytest.mark.parametrize(
    ("expr", "start", "minimum"),
    [
        ("(a * b - 1)^2", {"a": 0, "b": 0}, 0),
        ("(a * b * c * d + 1)^2", dict.fromkeys("abcd", 0), 0),
        ("a^2 + (b^2 - 1)^2", {"a": 1, "b": 0}, 0),
        ("cos(a)", {"a": 0}, -1),
        ("a^2 - abs(a)", {"a": 0}, -0.25),
        ("(hypot(a, b) - 1)^2 + 0.1 * (a^2 + b^2)", {"a": 0, "b": 0}, 1 / 11),
        ("(relu(a) - 1)^2 + 0.1 * a^2 + b^2", {"a": 0, "b": 1}, 1 / 11),
        ("a^5 + a^6 + b^2 + 1", {"a": 1, "b": 1}, 1 - 5**5 / 6**6),
        ("a^3 + a^4", {"a": 0}, -27 / 256),
        ("a^2 - b^4 + b^6", {"a": 1, "b": 0}, -4 / 27),
        ("a^2 + 1e-30 * ((b / 1e-15)^2 - 1)^2 * 1e30", {"a": 0, "b": 0}, 0),
        ("sum(a[1:]^2) + (a[0]^2 - 1)^2", {"a": np.r_[0, np.ones(300)]}, 0),
        ("sum((a[:, None] * b - 1)^2)", {"a": np.zeros(40), "b": np.zeros(40)}, 0),
    ],
)
def test_a_saddle_is_left_for_a_minimum(expr, start, minimum):
    result = minimize(expr, start)
    assert (result.converged, result.loss) == (True, pytest.approx(minimum, abs=1e-12))


@pytest.mark.parametrize(
    ("expr", "start", "best"),
    [
        ("a^4", {"a": 0}, [0]),
        ("relu(1 - a)^2", {"a": 3}, [3]),
        ("a^2 + b^4 + c^6", {"a": 1, "b": 2, "c": 3}, [0, 0, 0]),
        ("1e20 + (a - 3)^2 + cosh(b - 1)", {"a": 0, "b": 0}, [3, 1]),
        ("abs(a - 3) + 1e-9 * abs(b - a)", {"a": 0, "b": 1}, [3, 3]),
        ("abs(a)", {"a": 0.7}, [0]),
        ("maximum(a^2 + b^2, (a - 2)^2 + b^2 + b)", {"a": 5, "b": 3}, [16 / 17, -4 / 17]),
        ("(a + 10 * b)^2 + 5 * (c - d)^2 + (b - 2 * c)^4 + 10 * (a - d)^4", {"a": 3, "b": -1, "c": 0, "d": 1}, [0] * 4),
        ("sin(a)", {"a": 0.001}, [-math.pi / 2]),
        ("sum((a * 10^(0.4 * arange(stop=100) - 20) - 1)^2)", {"a": np.zeros(100)}, None),
    ],
)
def test_awkward_minima_are_confirmed(expr, start, best):
    result = minimize(expr, start)
    assert result.converged, result.reason
    found = [*result.parameters.values()] if best else result.loss
    assert found == pytest.approx(best or 0, abs=1e-5)


def test_a_regression_by_minimize_on_unix_time():
    x, y = 1.7e18 + 6e13 * K, K + NOISE
    assert_reaches(minimize("sum((a + b * x - y)^2)", {"a": 1, "b": 1}, {"x": x, "y": y}), exact_polyfit(x, y, 1), 1e-5)


def test_a_parabola_by_minimize_on_unix_time():
    x, y = 1.7e9 + 3600 * K, 20 + K - 0.1 * K**2 + NOISE
    result = minimize("sum((a + b * x + c * x^2 - y)^2)", dict.fromkeys("abc", 1), {"x": x, "y": y})
    assert_reaches(result, exact_polyfit(x, y, 2), 1e-3)


def test_parameters_do_not_drift_along_a_direction_that_changes_nothing(rng):
    data = {"x": rng.standard_normal((200, 4)), "label": rng.integers(0, 3, 200)}
    result = minimize("cross_entropy(x @ w, label)", {"w": np.zeros((4, 3))}, data)
    assert result.converged
    assert abs(result.parameters["w"]).max() < 1
    wide = {"x": rng.standard_normal((10, 50)), "y": NOISE[:10]}
    assert minimize("sum((x @ w - y)^2)", {"w": np.zeros(50)}, wide).converged


def test_separable_classes_have_no_best_fit():
    result = minimize("mean(softplus(-sign(x) * (a * x + b)))", {"a": 0, "b": 0}, {"x": K - 4.5})
    assert (result.converged, "no minimum" in result.reason) == (False, True)


def test_a_minimum_at_a_bound_where_the_slope_is_infinite():
    assert_reaches(minimize("sqrt(a) + (b - 1)^2", {"a": 1, "b": 0}, bounds={"a": (0, None)}), [0, 1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("expr", ["a^3 + b^2 + 1", "a^5 + b^2 + 1"])
def test_a_loss_that_falls_until_it_overflows_does_not_converge(expr, dtype):
    assert not minimize(expr, {"a": 1, "b": 1}, dtype=dtype).converged


def test_minimize_needs_no_larger_program_than_its_gradient(rng):
    expr = "mean((tanh(sin(x @ w) - mean(x @ w, axis=0) / 9) - 0.1)^2)"
    start = {"w": np.full((2, 16), 0.01)}
    data = {"x": 1 + rng.random((12_000, 2))}
    model = build_model(expr, start, data, "float64")
    needed = get_program(model, BackwardQuery("f", ("w",), (), None), Feed()).arena_size
    with DEFAULT_CONTEXT.derive(limits=Limits(tensor_bytes=needed + (1 << 17))):
        with pytest.raises(LimitError):
            hvp(model, "f", {"w": start["w"]}, Feed())
        assert minimize(expr, start, data).converged


def test_a_far_bound_is_reached_if_the_loss_falls_all_the_way():
    assert_reaches(minimize("-a", {"a": 1}, bounds={"a": (0, 1e99)}), [1e99])


def test_least_absolute_deviations(rng):
    x, y = rng.standard_normal((30, 3)), rng.standard_normal(30)
    minimum = -optimize.linprog(-y, A_eq=x.T, b_eq=np.zeros(3), bounds=(-1, 1)).fun
    result = minimize("sum(abs(x @ w - y))", {"w": np.zeros(3)}, {"x": x, "y": y})
    assert (result.converged, result.loss) == (True, pytest.approx(minimum, rel=1e-8))


@pytest.mark.parametrize(
    ("expr", "words"),
    [("-exp(-(a - 777)^2)", "does not change"), ("a + (a + 1)^1.5", "not finite"), ("(a + 1)^3", "not finite")],
)
def test_a_point_that_is_no_minimum_gets_its_reason(expr, words):
    result = minimize(expr, {"a": 0})
    assert not result.converged
    assert words in result.reason


def test_a_cancelled_multi_start_keeps_the_best_point_of_a_trial_under_way(monkeypatch):
    token, count_iteration = CancelToken(), Minimizer.count_iteration

    def cancel_after_a_while(search):
        count_iteration(search)
        if search.iterations == 5:
            token.cancel()

    monkeypatch.setattr(Minimizer, "count_iteration", cancel_after_a_while)
    nodes = [
        node("w", "parameter", value=np.zeros(50)),
        *formulas(f="sum(100 * (w[1:] - w[:-1]^2)^2 + (1 - w[:-1])^2)"),
    ]
    request = Minimize(loss="f", starts={"w": np.zeros((2, 50))})
    with current_context().derive(token=token):
        result, is_cancelled, _ = create_solver(Model(Graph(nodes)), request, None).run(nullcontext, lambda: None)
    assert (is_cancelled, result.start_losses, result.loss < 49) == (True, [], True)
