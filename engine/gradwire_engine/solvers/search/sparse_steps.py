"""The Gauss-Newton model of a fit whose Jacobian is sparse, and the test of the point where such a fit stops.

A step solves the normal equations by conjugate gradients, with their Cholesky factor as the preconditioner. One
iteration usually does it. More make up for the digits that forming the equations has lost, or for the lack of a factor
if that would be too large.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from scipy import sparse

from gradwire_engine.core.caching import cached_property
from gradwire_engine.core.context import safepoint
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import LimitError
from gradwire_engine.core.memory import check_bytes
from gradwire_engine.model.sparse_derivatives import SparseMatrix
from gradwire_engine.solvers.search import optimality
from gradwire_engine.solvers.search.fit_optimality import MIN_RELIABLE_LOSS, judge_zero_loss
from gradwire_engine.solvers.search.gauss_newton import Linearization, ProposedStep
from gradwire_engine.solvers.search.optimality import Finding, Verdict
from gradwire_engine.solvers.search.uncertainty import MAX_FACTOR_WORK, SparseInformation, factor_with_ridge
from gradwire_engine.sparsity.cholesky import Elimination, Matrix

if TYPE_CHECKING:
    from gradwire_engine.solvers.search.fitter import Fitter

Preconditioner: TypeAlias = Callable[[Array], Array]

_MAX_REFINEMENTS, _MAX_PLAIN_ITERATIONS = 50, 2000
_MAX_ACTIVE_SETS = 8
_MAX_DAMPING_TRIALS = 6


class _NormalEquations:
    """Forms `J.T @ J`. A dense row of J would fill it in, so such rows become a border."""

    def __init__(self, pattern: Matrix) -> None:
        lengths = np.diff(pattern.indptr).astype(float)
        self._is_dense = lengths**2 > 100 * pattern.shape[1]
        short = lengths[~self._is_dense]
        check_bytes(16 * int(min(short @ short, pattern.shape[1] ** 2)), "J.T @ J")
        self.elimination = Elimination(self.form(pattern), MAX_FACTOR_WORK, border=int(self._is_dense.sum()))

    def form(self, jacobian: Matrix) -> Matrix:
        if not self._is_dense.any():
            return sparse.csr_array(jacobian.T) @ jacobian
        short, dense = jacobian[~self._is_dense], jacobian[self._is_dense]
        corner = sparse.eye_array(dense.shape[0]) * -1
        return sparse.block_array([[short.T @ short, dense.T], [dense, corner]], format="csr")


class SparseResiduals:
    """Linearizes a fit's residuals, whose Jacobian has a known pattern."""

    def __init__(self, search: "Fitter", matrix: SparseMatrix[tuple[Array, Array, float, float]]) -> None:
        self._search, self._matrix = search, matrix
        self._equations: _NormalEquations | None = None
        with suppress(LimitError):
            self._equations = _NormalEquations(self._free_columns(matrix.pattern))

    def linearize(self, point: Array) -> "SparseLinearization | None":
        if (found := self._search.try_at(point, self._matrix.evaluate)) is None:
            return None
        (residuals, weights, loss, capped_rss), entries = found
        jacobian = self._free_columns(
            self._matrix.with_entries(entries * weights[self._matrix.row] if weights.ndim else entries)
        )
        if not math.isfinite(loss + jacobian.data @ jacobian.data):
            return None
        none_linear = np.zeros(len(point), bool)
        return SparseLinearization(
            self._search, none_linear, point, loss, capped_rss, residuals, jacobian, equations=self._equations
        )

    def _free_columns(self, matrix: Matrix) -> Matrix:
        is_free = self._search.variables.is_free
        return matrix if is_free.all() else matrix[:, is_free]


class _Solution(NamedTuple):
    step: Array
    is_accurate: bool
    precondition: Preconditioner


@dataclass(frozen=True, eq=False)
class SparseLinearization(Linearization):
    """Its `residuals` and `jacobian` are the whole ones, and no variable is projected out."""

    equations: _NormalEquations | None = field(kw_only=True)
    """None if they would be too large."""

    @cached_property
    def column_norms(self) -> Array:
        return np.sqrt(np.bincount(self._matrix.indices, self._matrix.data**2, len(self.point)))

    @property
    def projected_column_norms(self) -> Array:
        return self.column_norms

    @cached_property
    def information(self) -> SparseInformation:
        return SparseInformation(self._system, self._norms, self.objective.eps, self._scaled)

    @cached_property
    def gauss_newton_step(self) -> ProposedStep:
        return self._step_within_bounds(self._undamped, np.zeros_like(self.point))

    def trust_region_step(self, norm_weights: Array, radius: float) -> ProposedStep:
        """The damping comes from a few of Hebden's Newton steps on the secular equation, each with a factorisation."""
        if np.linalg.norm(norm_weights * (self.gauss_newton_step.point - self.point)) <= radius:
            return self.gauss_newton_step
        weights, is_free = (norm_weights / self._norms) ** 2, self._is_free(self.point, self.residuals)
        upper = float(np.linalg.norm(self.residuals @ self._scaled * is_free)) / radius  # This damping is enough.
        damping, solution = 0.0, self._undamped
        for trial in range(_MAX_DAMPING_TRIALS + 1):
            length = math.sqrt(weights @ solution.step**2)
            if trial == _MAX_DAMPING_TRIALS or not length or (damping and length <= 1.5 * radius):
                break
            direction = weights * solution.step / length
            curvature = float(direction @ solution.precondition(direction))
            damping = min(upper, max(4 * damping, damping + (length / radius - 1) / curvature, 1e-14))
            solution = self._solve_damped(self.residuals, is_free, damping * weights)
        shortened = solution.step * (1.5 * radius / max(length, 1.5 * radius))
        return self._step_within_bounds(solution._replace(step=shortened), damping * weights)

    def check(self, start: Linearization, tolerance: float) -> Finding:
        """Test whether a search that began at `start` has reached a minimum here. See `fit_optimality`."""
        objective, current = self.objective, self.evaluated
        if self.loss < MIN_RELIABLE_LOSS:
            return Finding(judge_zero_loss(self, start), current)
        if math.sqrt(self.loss) <= 100 * objective.eps * np.linalg.norm(self.point * self.column_norms):
            return Finding(Verdict.OPTIMAL, current)
        loss_tolerance = max(tolerance * self.capped_rss, self.rounding_error)
        is_free = ~optimality.find_active_set(objective, current, loss_tolerance)
        solution = self._undamped
        if (is_free != self._is_free(self.point, self.residuals)).any():
            solution = self._solve_damped(self.residuals, is_free, np.zeros_like(self.point))
        if self._decrease(solution.step) > loss_tolerance:
            loss_tolerance = max(loss_tolerance, optimality.estimate_rounding_error(objective, current))
        if self._decrease(solution.step) > loss_tolerance:
            best, beyond = optimality.line_search(objective, current, solution.step / self._norms, loss_tolerance)
            if best.loss < current.loss - loss_tolerance:
                return Finding(Verdict.IMPROVABLE, best)
            return Finding(Verdict.DOMAIN_EDGE if math.isinf(beyond.loss) else Verdict.NONSMOOTH, current)

        # The Jacobian says nothing about its null space, and a symmetry may hold a variable that never moved.
        random = np.random.default_rng(optimality.SEED).standard_normal(len(self.point)) * is_free
        flat = solution.precondition(random)
        directions = [random * (self.point == start.point), flat if abs(flat).max() > 1e10 else 0 * flat]
        scaled = [math.sqrt(self.loss) * x / np.linalg.norm(x) / self._norms for x in directions if x.any()]
        finding = optimality.probe(objective, current, scaled, loss_tolerance, objective.evaluate)
        if finding.verdict is Verdict.IMPROVABLE:
            return finding
        if not self.column_norms.any():
            return Finding(Verdict.PLATEAU, current)
        return Finding(Verdict.OPTIMAL if solution.is_accurate else Verdict.IMPRECISE, current)

    # What follows works on the variables times their columns' norms, so that no unit affects it.

    @property
    def _matrix(self) -> Matrix:
        matrix: Matrix = self.jacobian
        return matrix

    @cached_property
    def _norms(self) -> Array:
        return np.where(self.column_norms > 0, self.column_norms, 1)

    @cached_property
    def _scaled(self) -> Matrix:
        matrix = self._matrix
        return sparse.csr_array(
            (matrix.data / self._norms[matrix.indices], matrix.indices, matrix.indptr), matrix.shape
        )

    @cached_property
    def _system(self) -> tuple[Elimination, Matrix] | None:
        return (self.equations.elimination, self.equations.form(self._scaled)) if self.equations else None

    @cached_property
    def _undamped(self) -> _Solution:
        return self._solve_damped(self.residuals, self._is_free(self.point, self.residuals), np.zeros_like(self.point))

    def _is_free(self, point: Array, residuals: Array) -> Array:
        """Return a mask of the variables that the model's slope does not press against a bound."""
        slopes = residuals @ self._scaled
        return ~np.where(slopes > 0, point <= self.objective.low, point >= self.objective.high)

    def _decrease(self, step: Array) -> float:
        change = self._scaled @ step
        return -float(change @ (2 * self.residuals + change))

    def _step_within_bounds(self, solution: _Solution, damping: Array) -> ProposedStep:
        """Take projected Newton steps on the model (Bertsekas 1982). Without damping, go on until none is clipped."""
        point, decrease = self.point, 0.0
        for _ in range(1 if damping.any() else _MAX_ACTIVE_SETS):
            for length in 4.0 ** -np.arange(20):
                target = point + length * solution.step / self._norms
                trial = target.clip(self.objective.low, self.objective.high)
                is_clipped = (trial != target).any()
                if (gain := self._decrease((trial - self.point) * self._norms)) > decrease or not is_clipped:
                    break
            if gain <= decrease:
                break
            point, decrease = trial, gain
            if (length == 1 and not is_clipped) or damping.any():
                break
            residuals = self.residuals + self._matrix @ (point - self.point)
            solution = self._solve_damped(residuals, self._is_free(point, residuals), damping)
        return ProposedStep(point, decrease)

    def _solve_damped(self, residuals: Array, is_free: Array, damping: Array) -> _Solution:
        """Minimise `|r + J p|^2 + damping @ p^2` over the free variables, by preconditioned CGLS."""
        factor = None
        if self._system:
            # So large a shift holds a variable still, and leaves the factor of the others as it would be without it.
            factor = factor_with_ridge(*self._system, np.where(is_free, damping, 1e100), self.objective.eps)

        def precondition(vector: Array) -> Array:
            return np.asarray((factor.solve(vector) if factor else vector / (1 + damping)) * is_free)

        step, direction, previous = np.zeros_like(self.point), np.zeros_like(self.point), math.inf
        floor = 0.1 * self.objective.eps * float(residuals @ residuals) * (1 if factor else 1e-8)
        for iteration in range(_MAX_REFINEMENTS if factor else _MAX_PLAIN_ITERATIONS):
            safepoint()
            descent = -(residuals @ self._scaled + damping * step) * is_free
            preconditioned = precondition(descent)
            size = float(descent @ preconditioned)
            if not size > (floor if iteration else 0):
                return _Solution(step, True, precondition)
            floor = floor if iteration else max(floor, size * (1e-8 if factor else 1e-14))
            direction, previous = preconditioned + size / previous * direction, size
            change = self._scaled @ direction
            # In the null space the direction is amplified rounding, which must not be amplified again.
            length = min(size / (change @ change + damping @ direction**2), math.inf if size > floor else 1)
            step, residuals = step + length * direction, residuals + length * change
        return _Solution(step, False, precondition)
