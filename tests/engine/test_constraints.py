"""Minimising with constraints, and the standard errors of a likelihood."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gradwire_engine.core.cancellation import CancelToken
from gradwire_engine.core.context import DEFAULT_CONTEXT
from gradwire_engine.core.errors import GradwireError
from gradwire_engine.solvers.minimize import Minimize
from gradwire_engine.solvers.search.base import Search
from support.graphs import assert_close, run_job


def minimize(f, c, ends, start, data=None, **options):
    request = Minimize(loss="f", constraints={"c": ends}, **options)
    return run_job(request, {"x": np.array(start, float)}, data, f=f, c=c).result


@pytest.mark.parametrize("method", [None, "Ipopt", "SLSQP", "trust-constr"])
@pytest.mark.parametrize(("loss_unit", "unit"), [(1, 1), (1e9, 1e-5), (1e-9, 1e4)])
def test_the_solution_and_its_multipliers_in_any_units(method, loss_unit, unit):
    """The point of the line x + y = 2 that is nearest to (3, 0), with x at most 2, is (2, 0)."""
    ends = [2 * unit, -np.inf, -np.inf], [2 * unit, 2 * unit, 50 * unit]
    data = {"k": np.array(loss_unit / unit**2), "to": np.array([3 * unit, 0])}
    result = minimize("k * sum((x - to)^2)", "[sum(x), x[0], x[1]]", ends, [unit, 4 * unit], data, method=method)
    if method != "trust-constr":  # Its barrier leaves it short of the tolerance, and it says so.
        assert result.converged
    assert result.violation < 1e-7
    assert_close(result.parameters["x"] / unit, [2, 0], 1e-6 if result.converged else 1e-2)
    if result.converged:
        assert_close(result.multipliers["c"] * unit / loss_unit, [0, 2, 0], 1e-5)


@pytest.mark.parametrize(
    ("f", "c", "ends", "start", "lowest"),
    [
        ("x[0] * x[1]", "sum(x^2)", (None, 1), [0, 0], -0.5),  # The start is a saddle.
        ("sum(x)", "sum(x^2)", (1, 1), [0, 0], -(2**0.5)),  # The constraint has no slope there.
        ("sum(x^2)", "[sum(x), 2 * sum(x) - 1, 3 * sum(x) - 2]", (1, 1), [0, 0], 0.5),  # Equations repeat.
        ("sum(x^4)", "x[0] - x[1]", (0, 0), [1, 1], 0),
        ("sum(exp(x) - x)", "x[0] - x[1]", (0, 0), [40, 40], 2),
        ("sum((x - 2.5e6)^2)", "x[0] - x[1]", (1, None), [2.5e6 + 5, 2.5e6], 0.5),
        ("sum((x - 1.7e9)^2)", "x[0] - x[1]", (1, None), [1.7e9 + 5, 1.7e9], 0.5),
        ("sum(x^2)", "ones_like(x)", (1, 1), [1, 1], 0),
    ],
)
def test_awkward_problems(f, c, ends, start, lowest):
    result = minimize(f, c, ends, start)
    assert (result.converged, result.loss) == (True, pytest.approx(lowest, abs=1e-6))


@pytest.mark.parametrize(
    ("f", "c", "ends", "word"),
    [
        ("sum(x^2)", "[sum(x), sum(x^2)]", ([2, -np.inf], [2, 1]), "meets the constraints"),
        ("x[0]", "x[0] - x[1]", (1, 1), "infinity"),
        ("exp(-x[0])", "x[0] - x[1]", (1, 1), "still falls"),
    ],
)
def test_a_problem_without_a_solution_is_not_converged(f, c, ends, word):
    result = minimize(f, c, ends, [1, 1])
    assert (result.converged, word in result.reason) == (False, True), result.reason


def test_an_infeasible_start_loses_to_a_feasible_one():
    result = minimize("x^2", "where(x > 2, x, -1)", (3, None), 0, starts={"x": [0, 5]})
    assert (result.converged, result.start_losses) == (True, [np.inf, pytest.approx(9)])


def test_control_with_a_limit_on_several_threads_at_once():
    def solve(steps):
        start = {name: np.zeros(steps + (name != "u")) for name in "pvu"}
        motion = f"diff(p) - (v[1:] + v[:-1]) / {2 * steps}, diff(v) - u / {steps}, [p[0], v[0], p[-1] - 1, v[-1]]"
        request = Minimize(loss="f", constraints={"c": (0, 0)}, bounds={"u": (-5, 5)})
        return run_job(request, start, f="mean(u^2)", c=f"concat({motion})").result

    with ThreadPoolExecutor(3) as threads:
        for result in threads.map(solve, [1000] * 3):
            assert (result.converged, result.loss) == (True, pytest.approx(25 - 50 / 15**0.5, rel=1e-5))


def test_a_cancelled_search_keeps_its_best_point(monkeypatch):
    token, count = CancelToken(), Search.count_iteration
    monkeypatch.setattr(Search, "count_iteration", lambda self: count(self) or self.iterations < 2 or token.cancel())
    with DEFAULT_CONTEXT.derive(token=token):
        result = minimize("sum(cosh(x))", "sum(x)", (1, None), [5, 6])
    assert (result.converged, result.iterations, result.violation) == (False, 2, 0)
    assert result.loss < np.cosh(5) + np.cosh(6)


@pytest.mark.parametrize(
    ("c", "ends", "options", "words"),
    [
        ("x", ([0, 0, 0], None), {}, "shape"),
        ("x", (2, 1), {}, "low bound"),
        ("x", (np.inf, None), {}, "no finite number"),
        ("x > 0", (1, 1), {}, "only floats"),
        ("log(-x)", (0, 1), {}, "'c'"),
        ("x", (0, 1), {"method": "BFGS"}, "takes no constraints"),
    ],
)
def test_bad_requests(c, ends, options, words):
    with pytest.raises(GradwireError, match=words):
        minimize("sum(x^2)", c, ends, [1, 1], **options)


def test_a_likelihoods_errors_respect_its_constraint():
    counts = np.array([10.0, 20, 30, 40])
    result = minimize(
        "-sum(k * log(x))", "sum(x)", (1, 1), [0.25] * 4, {"k": counts}, bounds={"x": (0, 1)}, likelihood=True
    )
    p = counts / 100
    assert_close(result.covariance.matrix, (np.diag(p) - np.outer(p, p)) / 100, 1e-9)
    assert (result.multipliers["c"], result.warnings) == (pytest.approx(100), [])


def test_a_likelihood_reports_a_bound_and_what_it_cannot_determine():
    request = Minimize(loss="f", likelihood=True, bounds={"c": (1, None)})
    result = run_job(request, {"a": 1, "b": 2, "c": 3, "d": 1}, f="(a + b)^2 + c^2 + d^2 / 8").result
    assert (result.undetermined, result.standard_errors["d"]) == (["a", "b"], pytest.approx(2))
    assert "c is at a bound" in result.warnings[0]


def test_an_element_at_a_bound_adds_nothing_to_the_errors_of_those_it_is_tied_to():
    loss = "-30 * log(x[0]) - 70 * log(x[1])"
    result = minimize(loss, "sum(x)", (1, 1), [0.3] * 3, bounds={"x": (0, 1)}, likelihood=True)
    assert_close(result.standard_errors["x"], np.sqrt([0.21 / 100, 0.21 / 100, 0]), 1e-7)
    assert "active" in result.warnings[0]


@pytest.mark.parametrize("method", [None, "SLSQP"])
@pytest.mark.parametrize("unit", [1e3, 1e5, 1e8])
@pytest.mark.parametrize("start", [0, 1])
def test_a_start_in_the_wrong_units(method, unit, start):
    data = {"u": np.array([1 / unit, unit])}
    result = minimize("sum((x * u - 10)^2)", "x @ u", (None, 10), [start] * 2, data, method=method)
    assert result.converged
    assert (result.loss, result.multipliers["c"]) == pytest.approx((50, 10), rel=1e-5)
    result = minimize("sum((x * u - 10)^2) / 2", "prod(x)", (None, 50), [start] * 2, data, method=method)
    assert (result.converged, result.loss) == (True, pytest.approx((10 - 50**0.5) ** 2, rel=1e-5))
