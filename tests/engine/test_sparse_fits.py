"""Least squares and minimising with many unknowns, whose Jacobians and Hessians are sparse."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, sparse

from gradwire_engine.core.context import DEFAULT_CONTEXT
from gradwire_engine.core.errors import LimitError
from gradwire_engine.core.limits import Limits
from gradwire_engine.solvers.least_squares import LeastSquares
from gradwire_engine.solvers.minimize import Minimize
from gradwire_engine.sparsity.cholesky import Elimination, Factor
from support.graphs import assert_close, run_job

N = 240
Y = np.sin(np.arange(N) / 30) + np.random.default_rng(0).normal(0, 0.1, N)
DIFFERENCES = np.diff(np.eye(N), axis=0)
SMOOTHING = np.vstack([np.eye(N), 5 * np.diff(DIFFERENCES, axis=0)]), np.append(Y, np.zeros(N - 2))


def fit(residuals, start=None, data=None, **options):
    start = {"x": np.zeros(N)} if start is None else start
    return run_job(LeastSquares(residuals="r", **options), start, data or {"y": Y}, r=residuals).result


@pytest.fixture
def no_room_for_dense_matrices():
    with DEFAULT_CONTEXT.derive(limits=Limits(tensor_bytes=3 << 20)):
        yield


@settings(max_examples=40)
@given(st.integers(0, 2**32), st.integers(1, 70), st.floats(0, 0.3), st.integers(0, 2))
def test_a_factor_solves_and_inverts(seed, size, density, border):
    rng = np.random.default_rng(seed)
    root, dense = rng.normal(size=(size, size)) * (rng.random((size, size)) < density), rng.normal(size=(border, size))
    matrix = sparse.csr_array(np.block([[root.T @ root, dense.T], [dense, -np.eye(border)]]))
    factor = Factor(Elimination(matrix, 1e9, border), matrix, np.full(size, 0.1))
    inverse = np.linalg.inv(root.T @ root + dense.T @ dense + 0.1 * np.eye(size))
    assert factor.is_positive
    assert_close(factor.solve(np.eye(size)), inverse, 1e-9)
    assert_close(factor.inverse_diagonal(), inverse.diagonal(), 1e-9)


def test_a_grid_is_ordered_by_minimum_degree_and_too_much_fill_is_refused():
    line = sparse.diags_array([1.0, 1.0, 1.0], offsets=[-1, 0, 1], shape=(100, 100))
    grid = sparse.csr_array(sparse.kronsum(line, line))
    assert len(Elimination(grid, 1e9).rows) < 100**3 / 4
    with pytest.raises(LimitError, match="fills in"):
        Elimination(grid, 1e6)


def test_estimates_errors_and_the_band_are_those_of_the_normal_equations():
    result = fit("concat(x - y, 5 * diff(diff(x)))", predict={"of": "x"})
    matrix, target = SMOOTHING
    best, rss, *_ = np.linalg.lstsq(matrix, target)
    covariance = np.linalg.inv(matrix.T @ matrix) * rss / (N - 2)
    assert (result.converged, result.dof, result.warnings) == (True, N - 2, [])
    assert_close(result.parameters["x"], best, 1e-9)
    assert_close(result.covariance.matrix, covariance, 1e-9)
    for errors in (result.standard_errors["x"], result.prediction.standard_error):
        assert_close(errors, covariance.diagonal() ** 0.5, 1e-9)


@pytest.mark.usefixtures("no_room_for_dense_matrices")
class TestWithoutDenseMatrices:
    def test_bounds_and_fixed_elements(self):
        low = np.where(np.arange(N) == 7, 0.5, -0.5)
        result = fit("concat(x - y, 5 * diff(diff(x)))", bounds={"x": (low, 0.5)})
        expected = optimize.lsq_linear(*SMOOTHING, (low - 1e-14, 0.5), method="bvls", tol=1e-14).x
        assert (result.converged, result.covariance) == (True, None)
        assert_close(result.parameters["x"], expected, 1e-8)
        assert result.warnings[-1].endswith("more elements are at their bounds")

    def test_a_robust_penalty(self):
        result = fit("concat(x - y, 5 * diff(diff(x)))", penalty="soft_l1", penalty_scale=0.2)
        matrix, target = SMOOTHING
        r = (matrix @ result.parameters["x"] - target) / 0.2
        assert_close((r / np.hypot(1, r)) @ matrix, np.zeros(N), 1e-6)
        assert np.isfinite(result.standard_errors["x"]).all()

    def test_an_offset_that_nothing_fixes_is_reported_and_a_dense_row_fixes_it(self):
        free = fit("concat(diff(x) - y[1:], [k - 1, k + 1])", {"x": np.zeros(N), "k": 3})
        assert (free.converged, len(free.undetermined), free.dof) == (True, N, 1)
        assert free.standard_errors["k"] == pytest.approx(1)
        fixed = fit("concat(diff(x) - y[1:], [sum(x)])", absolute_sigma=True)
        matrix = np.vstack([DIFFERENCES, np.ones(N)])
        assert_close(fixed.standard_errors["x"], np.linalg.inv(matrix.T @ matrix).diagonal() ** 0.5, 1e-6)

    def test_a_symmetric_start_is_left_and_a_runaway_is_not_converged(self):
        assert fit("concat(x * z - 2 - y, x - z)", {"x": np.zeros(N), "z": np.zeros(N)}).rss < 1e-20
        assert not fit("exp(-x)", {"x": np.full(N, 360.0)}).converged

    def test_a_factor_that_is_too_large_gives_way_to_iterations(self, monkeypatch):
        monkeypatch.setattr("gradwire_engine.solvers.search.sparse_steps.MAX_FACTOR_WORK", 1)
        result = fit("concat(x - y, 5 * diff(diff(x)))")
        assert result.converged
        assert_close(result.parameters["x"], np.linalg.lstsq(*SMOOTHING)[0], 1e-6)
        assert np.isnan(result.standard_errors["x"]).all()
        assert "no standard errors" in result.warnings[0]


def test_what_the_normal_equations_cannot_resolve_is_left_to_the_dense_solver():
    result = fit("concat(x - y, 1e7 * diff(diff(x)))")
    assert (result.converged, result.undetermined) == (True, [])
    assert_close(result.parameters["x"], np.polyval(np.polyfit(np.arange(N), Y, 1), np.arange(N)), 1e-5)


def test_minimize_turns_to_newton_steps_on_a_long_chain_and_gives_its_errors():
    size, request = 5000, Minimize(loss="f", likelihood=True, covariance=False, max_iterations=400)
    result = run_job(request, {"x": np.zeros(size)}, f="(sum(diff(x)^2) + (x[0] - 1)^2) / 2").result
    assert result.converged
    assert_close(result.parameters["x"], np.ones(size), 1e-6)
    assert_close(result.standard_errors["x"], np.arange(1, size + 1) ** 0.5, 1e-5)  # a random walk
