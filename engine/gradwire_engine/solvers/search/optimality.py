"""Tests of whether a point is a local minimum within its bounds. None of them depends on units or offsets.

The first-order test stands in for the KKT conditions: no step in the variables that no bound holds may be predicted to
lower the loss by more than `loss_tolerance`. The second test looks for saddles: the loss must not fall along the
directions in which its curvature is negative or too weak to measure.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from enum import Enum
from typing import NamedTuple, Protocol

import numpy as np
import scipy

from gradwire_engine.core.dtypes import Array

SEED = 0x9E3779B9
"""The seed is fixed so that a search is reproducible, and unusual so that its draws are not also the caller's data."""
_MAX_BUNDLE_SIZE = 60
_MAX_LINE_SEARCH_TRIALS = 200
_CLEAR_CHANGE_FACTOR = 1000
"""Rounding can exceed its estimate by a little, so a change of the loss is beyond doubt only at this multiple of it."""
_MAX_PROBED_COLUMNS = 4
_PROBE_DISTANCES = 16.0 ** np.arange(-12, 13)


class EvaluatedPoint(NamedTuple):
    """A point with its loss and gradient."""

    point: Array
    loss: float
    gradient: Array

    @classmethod
    def undefined(cls, point: Array) -> "EvaluatedPoint":
        """Where the loss or its gradient is not finite, the loss counts as infinite, so that a search steps back."""
        return cls(point, math.inf, np.zeros_like(point))


class BoundedObjective(Protocol):
    """A function to minimise, with a low and a high bound for each variable, and the epsilon of its arithmetic."""

    low: Array
    high: Array
    eps: float

    def evaluate(self, point: Array) -> EvaluatedPoint: ...


class Verdict(Enum):
    """What the tests found at a point. The value is the `reason` of a search that ends there."""

    OPTIMAL = "no step can lower the loss by more than a negligible amount"
    IMPROVABLE = "the loss still falls; it may have no minimum"
    DOMAIN_EDGE = "the loss falls toward points at which it is not finite"
    NONSMOOTH = "it could not confirm a minimum where it stalled; the loss may have kinks or jumps there"
    DIVERGED = "the parameters run off toward infinity; the loss may have no minimum"
    IMPRECISE = "the floating-point type cannot resolve the minimum; rescale the data, or subtract its offset"
    INFEASIBLE = "it found no point that meets the constraints; they may contradict each other, or need another start"
    IRREGULAR = "it stalled where no multipliers cancel the gradient; the constraints may be degenerate, or have kinks"
    PLATEAU = "the loss does not change with the parameters here; try another start"


class Finding(NamedTuple):
    """The result of a test."""

    verdict: Verdict
    best: EvaluatedPoint
    """The point to continue from. It is lower than the tested point if the verdict is `IMPROVABLE`."""


class ModifiedHessian(NamedTuple):
    """A positive definite approximation B of the Hessian, in the scaled variables `point / scales`.

    This is Newton's method with Hessian modification. A variable whose scale is 0 does not move, and no step goes
    along a direction whose eigenvalue is infinite.
    """

    scales: Array
    eigenvectors: Array
    """Orthonormal columns, which may span only a subspace."""
    eigenvalues: Array
    other_eigenvalue: float = math.inf
    """The curvature in every direction outside that subspace."""

    def whiten(self, gradient: Array) -> Array:
        """Return `B^(-1/2) g`. Half its squared norm is the decrease that a Newton step predicts."""
        return self._apply_inverse_root(gradient * self.scales)

    def step_from_whitened(self, whitened: Array) -> Array:
        return np.asarray(-self._apply_inverse_root(whitened) * self.scales)

    def newton_step(self, gradient: Array) -> Array:
        return self.step_from_whitened(self.whiten(gradient))

    def _apply_inverse_root(self, vector: Array) -> Array:
        coordinates = vector @ self.eigenvectors
        inside = self.eigenvectors @ (coordinates / np.sqrt(self.eigenvalues))
        outside = (vector - self.eigenvectors @ coordinates) / self.other_eigenvalue**0.5
        return np.asarray(inside + outside)


def estimate_rounding_error(objective: BoundedObjective, current: EvaluatedPoint) -> float:
    """Measure how much the loss changes when each variable moves by a few units in its last place.

    Of each pair of opposite moves the smaller change counts, so that a jump beside the point is not taken for rounding.
    """
    changes = [4 * objective.eps * abs(current.loss)]
    ulps = np.random.default_rng(SEED).uniform(-8, 8, (3, len(current.point)))
    for step in ulps * objective.eps * current.point:
        losses = (objective.evaluate(_take_step(objective, current, sign * step)).loss for sign in (1, -1))
        changes.append(min(abs(loss - current.loss) for loss in losses))
    return max(filter(math.isfinite, changes))


def find_active_set(objective: BoundedObjective, current: EvaluatedPoint, loss_tolerance: float) -> Array:
    """Return a mask of the variables that the gradient presses against a bound.

    A variable counts as being at its bound if closing the gap would lower the loss only negligibly.
    """
    gap = np.where(current.gradient > 0, current.point - objective.low, objective.high - current.point)
    return np.asarray((current.gradient != 0) & (gap * abs(current.gradient) <= loss_tolerance / len(gap)))


def check_stationarity(
    objective: BoundedObjective, current: EvaluatedPoint, hessian: ModifiedHessian, loss_tolerance: float
) -> Finding:
    """Run the first-order test.

    Where the loss is smooth, this tests the Newton decrement. At a kink the gradient never becomes small, so the test
    collects a bundle of gradients from the kink's sides, and the shortest vector in their convex hull takes the
    gradient's place (Wolfe's conjugate subgradient method, 1975).
    """
    bundle = [hessian.whiten(current.gradient)]
    best = current
    previous_decrease = math.inf
    for _ in range(_MAX_BUNDLE_SIZE):
        if not np.isfinite(bundle[-1] @ bundle[-1]):
            return Finding(Verdict.DOMAIN_EDGE, best)
        subgradient = _minimum_norm_point(np.array(bundle))
        predicted_decrease = float(subgradient @ subgradient) / 2
        if predicted_decrease <= loss_tolerance:
            return Finding(Verdict.OPTIMAL, best)
        if predicted_decrease >= previous_decrease:
            break
        previous_decrease = predicted_decrease
        best, beyond = line_search(objective, best, hessian.step_from_whitened(subgradient), loss_tolerance)
        if best.loss < current.loss - loss_tolerance:
            return Finding(Verdict.IMPROVABLE, best)
        if math.isinf(beyond.loss):
            return Finding(Verdict.DOMAIN_EDGE, best)
        bundle.append(hessian.whiten(beyond.gradient))
    return Finding(Verdict.NONSMOOTH, best)


def _minimum_norm_point(vectors: Array) -> Array:
    """Return the point nearest to 0 in the convex hull of these rows, by non-negative least squares."""
    if len(vectors) == 1 or not (longest := np.linalg.norm(vectors, axis=1).max()):
        return np.asarray(vectors[0])
    triangle = np.linalg.qr(vectors.T / longest, mode="r")
    matrix = np.vstack([triangle, np.ones(len(vectors))])
    weights, _ = scipy.optimize.nnls(matrix, np.append(np.zeros(len(triangle)), 1))
    return np.asarray(weights / weights.sum() @ vectors)


class LineSearchResult(NamedTuple):
    best: EvaluatedPoint
    beyond: EvaluatedPoint
    """The nearest trial past the line's minimum. At a kink, its gradient is that of the other side."""


def line_search(
    objective: BoundedObjective, start: EvaluatedPoint, direction: Array, loss_tolerance: float
) -> LineSearchResult:
    """Bracket a minimum along `direction`, projected onto the bounds, and narrow the bracket by bisection.

    The search goes by the sign of the slope, which is still right where rounding hides the changes of the loss.
    """
    initial_slope = steepest_slope = abs(float(start.gradient @ direction))
    near, far = 0.0, math.inf  # the bracket, in multiples of `direction`
    before = beyond = start  # the points at the bracket's two ends
    length = 1.0
    for _ in range(_MAX_LINE_SEARCH_TRIALS):
        trial = objective.evaluate(_take_step(objective, start, length * direction))
        is_moving = np.where(direction > 0, trial.point < objective.high, trial.point > objective.low)
        slope = trial.gradient @ (direction * is_moving)
        is_no_higher = trial.loss <= before.loss + loss_tolerance
        if is_no_higher and abs(slope) <= initial_slope / 100:  # the strong Wolfe curvature condition
            return LineSearchResult(trial, trial)
        if is_no_higher and slope < 0:
            near, before = length, trial
        else:
            far, beyond = length, trial
            steepest_slope = max(initial_slope, slope if math.isfinite(trial.loss) else 0)
        if math.isinf(far):
            length = 4 * near
        elif near:
            length = (near + far) / 2
        else:
            length = far / 8
        if not near < length < far or (far - near) * steepest_slope <= loss_tolerance:
            break
    return LineSearchResult(beyond if beyond.loss < before.loss else before, beyond)


def directions_in_span(columns: Array) -> Iterator[Array]:
    """Yield the first few columns, and then random combinations of all, since `a * b` changes only if both move."""
    yield from columns.T[:_MAX_PROBED_COLUMNS]
    if columns.shape[1] > 1:
        yield from np.random.default_rng(SEED).standard_normal((2 * _MAX_PROBED_COLUMNS, columns.shape[1])) @ columns.T


def probe(
    objective: BoundedObjective,
    current: EvaluatedPoint,
    directions: Iterable[Array],
    loss_tolerance: float,
    evaluate_trial: Callable[[Array], EvaluatedPoint],
) -> Finding:
    """Test for saddles, maxima and inflections: go both ways along each direction until the loss clearly rises.

    The directions should have about the length of the variables' scales. The verdict is `PLATEAU` if the loss changed
    along none of them.
    """
    verdict = Verdict.PLATEAU
    for direction in directions:
        for ray in (direction, -direction):
            best = current
            for distance in _PROBE_DISTANCES:
                trial = evaluate_trial(_take_step(objective, current, distance * ray))
                if trial.loss < best.loss - loss_tolerance:
                    best = trial
                elif trial.loss > best.loss + _CLEAR_CHANGE_FACTOR * loss_tolerance:
                    verdict = Verdict.OPTIMAL
                    break
            if best is not current and is_significantly_lower(objective, best, current):
                return Finding(Verdict.IMPROVABLE, best)
    return Finding(verdict, current)


def is_significantly_lower(objective: BoundedObjective, trial: EvaluatedPoint, current: EvaluatedPoint) -> bool:
    """Return whether the trial's loss is lower for a better reason than rounding.

    Far along a flat direction, rounding alone moves the loss. So a small decrease counts only if the slopes show it.
    """
    decrease = current.loss - trial.loss
    noise = estimate_rounding_error(objective, trial)
    step = trial.point - current.point
    midpoint = objective.evaluate(current.point + step / 2)
    slope = max(abs(trial.gradient @ step), abs(midpoint.gradient @ step))
    return decrease > _CLEAR_CHANGE_FACTOR * noise or (decrease > 30 * noise and slope > decrease / 10)


def is_no_higher_beyond(objective: BoundedObjective, start: Array, end: Array, loss: float) -> bool:
    """Return whether the loss is still at most `loss` twice as far from `start` as `end` is.

    A loss that has merely underflowed stays that low, whereas a loss rises again beyond a true minimum.
    """
    beyond = np.clip(2 * end - start, objective.low, objective.high)
    return bool((beyond != end).any()) and objective.evaluate(beyond).loss <= loss


def _take_step(objective: BoundedObjective, start: EvaluatedPoint, step: Array) -> Array:
    return np.asarray(np.clip(start.point + step, objective.low, objective.high))
