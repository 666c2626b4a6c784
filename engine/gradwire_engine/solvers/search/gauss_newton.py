"""The Gauss-Newton model of a fit at one point, and the steps that minimise the model within the bounds.

A QR factorisation first reduces the Jacobian to a triangle with a row for each variable, and the residuals with it.
That changes no step, and it makes the rest of the work independent of the number of observations.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy
from scipy import linalg

from gradwire_engine.core.caching import cached_property
from gradwire_engine.core.dtypes import Array
from gradwire_engine.solvers.search.optimality import BoundedObjective, EvaluatedPoint

_MAX_CHOLESKY_CONDITION = 1e3
_MIN_CHOLESKY_DIAGONAL = 1e-280
"""A smaller sum of squares may have lost digits to underflow."""
_QR_ROWS_PER_BLOCK = 2048
"""A block of this many rows stays in the processor's cache."""
_MIN_LOG_DAMPING = -300.0
_MAX_NUMERATOR = 1e150
"""Beside an infinite slope the radius can shrink to nothing, and a larger number's square would overflow."""


class ProposedStep(NamedTuple):
    point: Array
    """Where the step ends."""
    predicted_decrease: float


@dataclass(frozen=True, eq=False)
class Linearization:
    """The linear model of the residuals around `point`. Under a robust penalty, it models the reweighted problem."""

    objective: BoundedObjective
    is_linear: Array
    """A mask of the variables that variable projection eliminates, by solving for them exactly."""
    point: Array
    loss: float
    capped_rss: float
    """The sum of squares with each outlier's term capped. Relative tolerances refer to this, so that one huge outlier
    does not make every decrease look small."""
    residuals: Array
    """`Q.T @ r`, which is the part of the residuals that a step can change."""
    jacobian: Any
    """The triangular factor R. A subclass holds a sparse matrix here."""

    @property
    def evaluated(self) -> EvaluatedPoint:
        return EvaluatedPoint(self.point, self.loss, 2 * self.residuals @ self.jacobian)

    @cached_property
    def column_norms(self) -> Array:
        return column_norms(self.jacobian)

    @cached_property
    def rounding_error(self) -> float:
        """A bound on how much the loss changes when each variable changes in its last place."""
        residual_error = self.objective.eps * float(abs(self.point) @ self.column_norms)
        return residual_error * (2 * math.sqrt(self.capped_rss) + residual_error) + 4 * self.objective.eps * self.loss

    @cached_property
    def gauss_newton_step(self) -> ProposedStep:
        """The undamped step in all the variables."""
        return self.linear_step if self.is_linear.all() else self._solve(np.ones_like(self.is_linear))

    @cached_property
    def linear_step(self) -> ProposedStep:
        """The step in the linear variables alone, for which the model is exact."""
        return self._solve(self.is_linear)

    @property
    def projected_loss(self) -> float:
        """The loss that remains once the linear variables are solved for."""
        return self.loss - self.linear_step.predicted_decrease

    @cached_property
    def projected_column_norms(self) -> Array:
        """How strongly each nonlinear variable affects the residuals, beyond what the linear ones can make up for."""
        return np.asarray(column_norms(self._projected_system[:, 1:]) * ~self.is_linear)

    @cached_property
    def _projected_system(self) -> Array:
        """The matrix `[r J]`, projected off the columns of the linear variables that no bound holds."""
        solved = self.linear_step.point
        is_inactive = (self.objective.low < solved) & (solved < self.objective.high)
        used = self.is_linear & is_inactive & (self.column_norms > 0)
        basis = _truncated_svd(self.jacobian[:, used] / self.column_norms[used], self.objective.eps).left
        system = np.column_stack([self.residuals, self.jacobian])
        return np.asarray(system - basis @ (basis.T @ system))

    def trust_region_step(self, norm_weights: Array, radius: float) -> ProposedStep:
        """Return the best step for which the norm of `norm_weights * step` is at most about `radius`.

        As in Moré (1978), the damping is the root of the secular equation, which says that the step ends on the
        region's boundary. The linear variables have weights of 0, so they are not damped.
        """
        if np.linalg.norm(norm_weights * (self.gauss_newton_step.point - self.point)) <= radius:
            return self.gauss_newton_step
        slopes = self.residuals @ self.jacobian
        is_active = np.where(slopes > 0, self.point <= self.objective.low, self.point >= self.objective.high)
        is_damped = (norm_weights > 0) & ~is_active
        residuals, jacobian = self._projected_system[:, 0], self._projected_system[:, 1:]
        left, singular_values, _ = np.linalg.svd(jacobian[:, is_damped] / norm_weights[is_damped], full_matrices=False)
        numerators = np.nan_to_num(singular_values * (residuals @ left) / radius).clip(-_MAX_NUMERATOR, _MAX_NUMERATOR)

        def overshoot(log_damping: float) -> float:
            """Return the damped step's length in units of the radius, less 1."""
            return float(np.linalg.norm(numerators / (singular_values**2 + math.exp(log_damping)))) - 1

        log_damping = _MIN_LOG_DAMPING
        if overshoot(_MIN_LOG_DAMPING) > 0:
            max_log_damping = math.log(2 * np.linalg.norm(numerators) + 1e-100)
            log_damping = scipy.optimize.brentq(overshoot, _MIN_LOG_DAMPING, max_log_damping, xtol=0.05)
        return self._solve(self.is_linear | ~is_active, math.exp(log_damping / 2) * norm_weights)

    def _solve(self, moving: Array, damping: Array | None = None) -> ProposedStep:
        """Minimise `|r + J p|^2 + |damping * p|^2` within the bounds, over the variables in the mask `moving`.

        The residuals and each column are first scaled to norm 1, so that units do not affect the numerical rank.
        """
        residual_norm = float(np.hypot.reduce(self.residuals, initial=0))
        moving = moving & (self.column_norms > 0)
        if not (residual_norm and moving.any()):
            return ProposedStep(self.point, 0.0)
        matrix = self.jacobian if damping is None else np.vstack([self.jacobian, np.diag(damping)[damping > 0]])
        norms = column_norms(matrix[:, moving])
        svd = _truncated_svd(matrix[:, moving] / norms, self.objective.eps)
        target = -self.residuals / residual_norm @ svd.left[: len(self.residuals)]
        low, high, start = self.objective.low[moving], self.objective.high[moving], self.point[moving]
        scaled_low, scaled_high = ((bound - start) / residual_norm * norms for bound in (low, high))
        scaled_step, active_bounds = _solve_within_bounds(svd, target, scaled_low, scaled_high)

        point = self.point.copy()
        end = start + scaled_step * residual_norm / norms
        point[moving] = np.where(active_bounds < 0, low, np.where(active_bounds > 0, high, end))
        change = self.jacobian[:, moving] / norms @ scaled_step
        decrease = -(residual_norm**2) * float(change @ (2 * self.residuals / residual_norm + change))
        return ProposedStep(point.clip(self.objective.low, self.objective.high), max(decrease, 0.0))


def column_norms(matrix: Array) -> Array:
    """Return each column's Euclidean norm. Unlike a sum of squares, `hypot` neither overflows nor underflows."""
    return np.asarray(np.hypot.reduce(matrix, axis=0, initial=0))


class TriangularSystem(NamedTuple):
    """`Q.T @ r` and R, for the factorisation `J = Q R`."""

    residuals: Array
    jacobian: Array


def triangularize(residuals: Array, transposed_jacobian: Array) -> TriangularSystem:
    """Factorise the Jacobian, by Cholesky QR if it is well conditioned and by Householder QR otherwise.

    The Cholesky factor of `J.T @ J` is four times as fast, but it loses twice as many digits. The Householder
    factorisation takes a block of rows at a time, and stacks each under the triangle so far.
    """
    size = len(transposed_jacobian)
    gram = transposed_jacobian @ transposed_jacobian.T
    triangle, has_failed = linalg.lapack.dpotrf(gram)
    if not has_failed and gram.diagonal().min() > _MIN_CHOLESKY_DIAGONAL:
        scaled = triangle / np.sqrt(gram.diagonal())
        if np.isfinite(scaled).all() and np.linalg.cond(scaled) < _MAX_CHOLESKY_CONDITION:
            rotated = linalg.solve_triangular(triangle, transposed_jacobian @ residuals, trans="T", check_finite=False)
            return TriangularSystem(rotated, triangle)

    triangle = np.zeros((size + 1, size + 1))  # the residuals are one more column
    rows_per_block = max(_QR_ROWS_PER_BLOCK, size)
    for first in range(0, len(residuals), rows_per_block):
        rows = slice(first, first + rows_per_block)
        block = np.vstack([transposed_jacobian[:, rows], residuals[rows]]).T
        triangle = linalg.lapack.dtpqrt(0, min(size + 1, 4), triangle, block, overwrite_b=True)[0]
    return TriangularSystem(triangle[:-1, -1], triangle[:-1, :-1])


class _Svd(NamedTuple):
    """The matrix `left * singular_values @ right`."""

    left: Array
    singular_values: Array
    right: Array


def _truncated_svd(matrix: Array, eps: float) -> _Svd:
    """Decompose a matrix whose columns have norm 1, and drop the directions that only rounding tells apart."""
    left, singular_values, right = np.linalg.svd(matrix, full_matrices=False)
    kept = singular_values > eps**0.875 * singular_values.max(initial=0)
    return _Svd(left[:, kept], singular_values[kept], right[kept])


class _BoundedSolution(NamedTuple):
    x: Array
    active_bounds: Array
    """-1 where `x` is at its low bound, 1 where it is at its high bound, and 0 elsewhere."""


def _solve_within_bounds(svd: _Svd, target: Array, low: Array, high: Array) -> _BoundedSolution:
    """Return the shortest `x` within the bounds that brings `singular_values * (right @ x)` nearest to `target`."""
    x = target / svd.singular_values @ svd.right
    if ((low <= x) & (x <= high)).all():
        return _BoundedSolution(x, np.zeros(len(x)))
    # A weak penalty on the null space makes bounded-variable least squares choose the shortest of equal solutions.
    penalty = linalg.null_space(svd.right).T * 1e-4 * svd.singular_values[-1]
    matrix = np.vstack([svd.singular_values[:, None] * svd.right, penalty])
    target = np.append(target, np.zeros(len(penalty)))
    bounds = low, np.maximum(high, np.nextafter(low, np.inf))  # scaling may have made two bounds equal
    solution = scipy.optimize.lsq_linear(matrix, target, bounds, method="bvls", tol=1e-30, max_iter=5 * len(x))
    return _BoundedSolution(solution.x, solution.active_mask)
