"""One run of a method that takes constraints: Ipopt, or one of SciPy's. Each sees a problem that is well scaled."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy import sparse

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GradwireError
from gradwire_engine.solvers.search import ipopt
from gradwire_engine.solvers.search.lagrangian import Evaluation, Lagrangian
from gradwire_engine.solvers.search.optimality import SEED
from gradwire_engine.sparsity.cholesky import Elimination, Matrix
from gradwire_engine.sparsity.colouring import entry_rows

CONSTRAINED_METHODS = ("Ipopt", "SLSQP", "trust-constr")
MAX_VIOLATION = 1e-7
"""A feasible point is within this of every range, whatever the constraints' scales, unless rounding forbids that."""

_MAX_ITERATIONS = {"Ipopt": 3000, "SLSQP": 500, "trust-constr": 3000}
_MAX_UNCHECKED_SIZE, _MAX_FACTOR_WORK = 3000, 2e11
_NUDGE = 1e-4
_MAX_CURVATURE = 1e4
_QUICK_LINEAR_ALGEBRA: dict[str, int | float] = {
    "mumps_pivot_order": 0,  # approximate minimum degree
    "mumps_permuting_scaling": 0,
    "mumps_scaling": 0,
    "mumps_mem_percent": 50,
    "min_refinement_steps": 0,
    "constr_mult_init_max": 0.0,
}
"""The problem is scaled already, and Ipopt still refines a step or enlarges its memory whenever it must."""
_MAX_DENSE_NORMALS = 10**6  # elements


class Scales(NamedTuple):
    """A typical change of each variable, and the changes that those cause in the loss and in each constraint."""

    variables: Array
    loss: float
    constraints: Array


class Iterate(NamedTuple):
    at: Evaluation
    multipliers: Array
    has_diverged: bool = False


def estimate_scales(lagrangian: Lagrangian, at: Evaluation, magnitudes: Array, decrease: float = 0) -> Scales:
    """A function's scale is its steepest slope. The loss's curvature counts too, since its slopes may all vanish.

    `decrease` is how far the loss has fallen so far.
    """
    hessian = lagrangian.hessian(at.point, 1, np.zeros_like(at.constraints))
    curvatures = np.zeros_like(magnitudes) if hessian is None else abs(hessian.diagonal())
    variables, is_curved = magnitudes.copy(), curvatures > 0
    # A magnitude is a mere offset if a move by so much would change the loss by far more than its own size.
    if change := (at.gradient[is_curved] ** 2 / curvatures[is_curved]).max(initial=max(abs(at.loss), decrease)):
        variables[is_curved] = np.minimum(
            magnitudes[is_curved], np.sqrt(_MAX_CURVATURE * change / curvatures[is_curved])
        )
    loss = np.maximum(abs(at.gradient) * variables, curvatures * variables**2).max() or abs(at.loss) or 1
    slopes = np.zeros_like(at.constraints)
    np.maximum.at(slopes, entry_rows(at.jacobian), abs(at.jacobian.data) * variables[at.jacobian.indices])
    constraints = np.maximum(slopes, lagrangian.excess(at) / 100)
    return Scales(variables, float(loss), np.where(constraints > 0, constraints, 1))


def variable_scales(point: Array, low: Array, high: Array) -> Array:
    """Return each variable's magnitude, or if that is 0 the distance to a near bound, or 1."""
    reach = np.fmin(high - low, np.fmax(*(np.where(np.isfinite(x), abs(x), np.nan) for x in (low, high))))
    return np.where(point != 0, np.minimum(abs(point), high - low), np.where((reach > 0) & (reach < 1), reach, 1))


def check_factorable(lagrangian: Lagrangian) -> None:
    """Raise `LimitError` if Ipopt's linear systems would fill in too much. It cannot be stopped within one."""
    jacobian, hessian = lagrangian.jacobian_pattern, lagrangian.hessian_pattern
    if sum(jacobian.shape) > _MAX_UNCHECKED_SIZE:
        curvature = sparse.eye_array(jacobian.shape[1]) if hessian is None else hessian + hessian.T
        Elimination(sparse.block_array([[curvature, jacobian.T], [jacobian, None]], format="csr"), _MAX_FACTOR_WORK)


class MethodRun:
    """The scaled problem of one run. `observe` is called with every point at which all is finite."""

    def __init__(
        self, lagrangian: Lagrangian, start: Array, scales: Scales, observe: Callable[[Evaluation], None]
    ) -> None:
        self._lagrangian, self._search, self._scales, self._observe = lagrangian, lagrangian.search, scales, observe
        self._start = start
        self._bounds = (self._search.low - start) / scales.variables, (self._search.high - start) / scales.variables
        self._ranges = lagrangian.low / scales.constraints, lagrangian.high / scales.constraints
        jacobian = lagrangian.jacobian_pattern
        self._jacobian_factors = scales.variables[jacobian.indices] / scales.constraints[entry_rows(jacobian)]
        self._latest: Evaluation | None = None

    def run(self, method: str, tolerance: float, *, is_warm: bool) -> Iterate | None:
        """Return where the method stopped, or None if that point is not finite."""
        z = np.zeros_like(self._start)
        if not is_warm:  # A symmetric start would hold the method on the way to a saddle.
            nudged = (z + _NUDGE * np.random.default_rng(SEED).standard_normal(len(z))).clip(*self._bounds)
            z = nudged if self._evaluate(nudged) else z
        solution = (
            self._run_ipopt(z, tolerance, is_warm) if method == "Ipopt" else self._run_scipy(method, z, tolerance)
        )
        if self._evaluate(solution.point) is None or self._latest is None:
            return None
        multipliers = solution.multipliers * self._scales.loss / self._scales.constraints
        return Iterate(self._latest, multipliers, solution.has_diverged)

    def _unscale(self, z: Array) -> Array:
        return np.asarray((self._start + z * self._scales.variables).clip(self._search.low, self._search.high))

    def _evaluate(self, z: Array) -> ipopt.Values | None:
        point, (variables, loss, constraints) = self._unscale(z), self._scales
        if self._latest is None or not np.array_equal(point, self._latest.point):
            self._latest = self._lagrangian.evaluate(point) if np.isfinite(point).all() else None
            if self._latest:
                self._observe(self._latest)
        if (at := self._latest) is None:
            return None
        jacobian = at.jacobian.data * self._jacobian_factors
        return ipopt.Values(at.loss / loss, at.gradient * variables / loss, at.constraints / constraints, jacobian)

    def _hessian(self, z: Array, weight: float, multipliers: Array) -> "Matrix | None":
        variables, loss, constraints = self._scales
        matrix = self._lagrangian.hessian(self._unscale(z), weight / loss, multipliers / constraints)
        if matrix is not None:
            matrix.data *= np.repeat(variables, np.diff(matrix.indptr)) * variables[matrix.indices]
        return matrix

    def _run_ipopt(self, z: Array, tolerance: float, is_warm: bool) -> ipopt.Solution:
        jacobian, hessian, (low, high) = (
            self._lagrangian.jacobian_pattern,
            self._lagrangian.hessian_pattern,
            self._ranges,
        )
        entries, is_lower = None, np.empty(0, bool)
        if hessian is not None:
            is_lower = entry_rows(hessian) >= hessian.indices
            entries = entry_rows(hessian)[is_lower], hessian.indices[is_lower]
        violation = max(
            min(tolerance, float(MAX_VIOLATION / 2 / self._scales.constraints.max(initial=1))), 4 * self._search.eps
        )
        if np.count_nonzero(low == high) >= len(z):  # Ipopt refuses more equations than unknowns, even redundant ones.
            low, high = low - violation, high + violation

        def triangle(z: Array, weight: float, multipliers: Array) -> Array | None:
            matrix = self._hessian(z, weight, multipliers)
            return None if matrix is None else matrix.data[is_lower]

        problem = ipopt.Problem(
            self._bounds,
            (low, high),
            self._evaluate,
            (entry_rows(jacobian), jacobian.indices),
            triangle,
            entries,
            self._search.count_iteration,
        )
        options: dict[str, str | int | float] = {
            "tol": tolerance,
            "acceptable_tol": tolerance**0.75,
            "constr_viol_tol": violation,
            "max_iter": _MAX_ITERATIONS["Ipopt"],
            "nlp_scaling_method": "none",
            "bound_relax_factor": 0.0,  # The model may be undefined outside its bounds.
            **_QUICK_LINEAR_ALGEBRA,
        }
        if is_warm:
            options |= {"mu_init": 1e-6, "bound_push": 1e-6, "bound_frac": 1e-6, "bound_mult_init_method": "mu-based"}
        return ipopt.solve(problem, z, options)

    def _run_scipy(self, method: str, z: Array, tolerance: float) -> ipopt.Solution:
        pattern, start = self._lagrangian.jacobian_pattern, self._evaluate(z)
        assert start is not None
        undefined = start._replace(objective=start.objective + 1e10)  # SciPy's line searches stall on an infinity.
        is_dense, last = method == "SLSQP", z

        def values(z: Array) -> ipopt.Values:
            return self._evaluate(z) or undefined

        def loss_and_gradient(z: Array) -> Any:
            return values(z)[:2]

        def jacobian(z: Array) -> Any:
            matrix = sparse.csr_array((values(z).jacobian, pattern.indices, pattern.indptr), pattern.shape)
            return matrix.toarray() if is_dense else matrix

        def hessian(z: Array, weight: float, multipliers: Array) -> Matrix:
            matrix = self._hessian(z, weight, multipliers)
            return sparse.csr_array((len(z), len(z))) if matrix is None else matrix

        def on_iteration(z: Array, *_: object) -> None:
            nonlocal last
            last = z.copy()
            self._search.count_iteration()

        arguments: dict[str, Any] = {"method": method, "tol": tolerance / 100, "jac": True, "callback": on_iteration}
        arguments |= {"bounds": scipy.optimize.Bounds(*self._bounds), "options": {"maxiter": _MAX_ITERATIONS[method]}}
        low, high = self._ranges

        def constraint(rows: Array) -> scipy.optimize.NonlinearConstraint:
            derivatives: dict[str, Any] = {"jac": lambda z: jacobian(z)[rows]}
            derivatives |= {} if is_dense else {"hess": lambda z, multipliers: hessian(z, 0, multipliers)}
            return scipy.optimize.NonlinearConstraint(
                lambda z: values(z).constraints[rows], low[rows], high[rows], **derivatives
            )

        # SLSQP takes the equations apart from the inequalities, and no constraint that has no finite end.
        groups = [low == high, (low < high) & np.isfinite([low, high]).any(axis=0)] if is_dense else [low <= high]
        arguments["constraints"] = [constraint(rows) for rows in groups if rows.any()]
        arguments |= {} if is_dense else {"hess": lambda z: hessian(z, 1, np.zeros(len(low)))}
        try:
            last = scipy.optimize.minimize(**arguments, fun=loss_and_gradient, x0=z).x
        except (ValueError, ArithmeticError) as error:  # SciPy's linear algebra raises when it meets a NaN.
            if isinstance(error, GradwireError):
                raise
        return ipopt.Solution(last, self._fit_multipliers(last, values(last), jacobian(last), tolerance**0.5), False)

    def _fit_multipliers(self, z: Array, at: ipopt.Values, jacobian: Any, margin: float) -> Array:
        """Return the multipliers of the active constraints, with the right signs, that best cancel the gradient."""
        values = np.append(at.constraints, z)
        low, high = (np.append(*ends) for ends in zip(self._ranges, self._bounds, strict=True))
        is_low, is_high = values <= low + margin, values >= high - margin
        is_active, multipliers = is_low | is_high, np.zeros(len(values))
        normals = sparse.vstack([sparse.csr_array(jacobian), sparse.eye_array(len(z))], format="csr")[is_active].T
        if is_active.any():
            signs = np.where(is_low, -np.inf, 0)[is_active], np.where(is_high, np.inf, 0)[is_active]
            matrix = normals.toarray() if math.prod(normals.shape) <= _MAX_DENSE_NORMALS else normals
            multipliers[is_active] = scipy.optimize.lsq_linear(matrix, -at.gradient, signs, tol=1e-14).x
        return multipliers[: len(at.constraints)]
