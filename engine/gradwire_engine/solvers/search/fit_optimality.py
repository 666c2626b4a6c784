"""The tests of `optimality` for a least-squares fit, in which `2 * J.T @ J` takes the place of the Hessian."""

import math
from collections.abc import Iterator

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.solvers.search import optimality
from gradwire_engine.solvers.search.gauss_newton import Linearization
from gradwire_engine.solvers.search.levenberg_marquardt import Linearize, project
from gradwire_engine.solvers.search.optimality import EvaluatedPoint, Finding, ModifiedHessian, Verdict
from gradwire_engine.solvers.search.uncertainty import JacobianSvd

_MAX_RESCALED_VARIABLES = 8
_POWERS_OF_TEN = 10.0 ** np.arange(-20, 21)
MIN_RELIABLE_LOSS = 1e-290
"""A smaller sum of squares may have underflowed."""
_DIVERGENCE_FACTOR = 1e4
"""A variable that has grown by this factor, and has lost its effect, is taken to be on its way to infinity."""


def check_fit(end: Linearization, start: Linearization, linearize: Linearize, tolerance: float) -> Finding:
    """Test whether a search that began at `start` has reached a minimum at `end`."""
    objective, current = end.objective, end.evaluated
    if end.loss < MIN_RELIABLE_LOSS:
        return Finding(judge_zero_loss(end, start), current)

    def evaluate_projected(point: Array) -> EvaluatedPoint:
        trial = project(linearize, point)
        return trial.evaluated if trial else EvaluatedPoint.undefined(point)

    loss_tolerance = tolerance * end.capped_rss
    is_inactive = ~optimality.find_active_set(objective, current, loss_tolerance)
    svd = JacobianSvd(end.jacobian[:, is_inactive], objective.eps)
    is_rank_deficient = svd.null_space.size > 0
    embedding = np.eye(len(is_inactive))[:, is_inactive]  # from the inactive variables to all variables
    predicted_decrease = end.gauss_newton_step.predicted_decrease

    # A start in the wrong unit makes the loss look flat, so other orders of magnitude are tried first.
    has_stalled = predicted_decrease > max(loss_tolerance, end.rounding_error)
    if has_stalled or is_rank_deficient:
        best = min(map(evaluate_projected, _rescaled_points(end, start)), key=lambda trial: trial.loss, default=None)
        if best and best.loss < 0.999 * end.loss and optimality.is_significantly_lower(objective, best, current):
            return Finding(Verdict.IMPROVABLE, best)

    if predicted_decrease > loss_tolerance:
        loss_tolerance = max(loss_tolerance, optimality.estimate_rounding_error(objective, current))
        scales = embedding @ (1 / svd.column_norms)
        hessian = ModifiedHessian(scales, embedding @ svd.row_space, 2 * svd.singular_values**2)
        finding = optimality.check_stationarity(objective, current, hessian, loss_tolerance)
        if finding.verdict is not Verdict.OPTIMAL:
            return finding

    # The Jacobian says nothing about its null space. And a symmetry may hold a variable that never moved at a maximum.
    by_value = np.where(end.point, abs(end.point), 1)
    scales = np.where(end.column_norms > 0, math.sqrt(end.loss) / end.column_norms, by_value)
    axes = scales[:, None] * embedding
    is_nonlinear = ~end.is_linear[is_inactive]
    moves_nonlinear = np.linalg.norm(svd.null_space[is_nonlinear], axis=0) > svd.null_tolerance
    flat = axes @ svd.null_space[:, moves_nonlinear]
    unmoved = axes[:, (end.point == start.point)[is_inactive] & is_nonlinear]
    directions = [*optimality.directions_in_span(flat), *optimality.directions_in_span(unmoved)]
    finding = optimality.probe(
        objective, current, directions, max(loss_tolerance, end.rounding_error), evaluate_projected
    )
    if finding.verdict is Verdict.IMPROVABLE:
        return finding
    return Finding(_judge_rank_deficiency(end, start, svd) if is_rank_deficient else Verdict.OPTIMAL, current)


def _rescaled_points(end: Linearization, start: Linearization) -> Iterator[Array]:
    """Yield points that differ from `end` in one nonlinear variable, which is set to its start times a power of ten."""
    objective = end.objective
    is_undetermined = JacobianSvd(end.jacobian, objective.eps).is_undetermined
    undetermined_first = sorted(np.flatnonzero(~end.is_linear), key=lambda k: not is_undetermined[k])
    for k in undetermined_first[:_MAX_RESCALED_VARIABLES]:
        values = (start.point[k] or math.copysign(1, end.point[k])) * _POWERS_OF_TEN
        for value in np.unique(values.clip(objective.low[k], objective.high[k])):
            yield np.where(np.arange(len(end.point)) == k, value, end.point)


def judge_zero_loss(end: Linearization, start: Linearization) -> Verdict:
    """Tell an exact fit from a sum of squares that has merely underflowed."""
    if np.hypot.reduce(end.residuals) <= 100 * end.objective.eps * abs(end.point) @ end.column_norms:
        return Verdict.OPTIMAL
    if start.loss < MIN_RELIABLE_LOSS:
        return Verdict.IMPRECISE
    has_diverged = optimality.is_no_higher_beyond(end.objective, start.point, end.point, end.loss)
    return Verdict.DIVERGED if has_diverged else Verdict.OPTIMAL


def _judge_rank_deficiency(end: Linearization, start: Linearization, inactive_svd: JacobianSvd) -> Verdict:
    """Tell redundant parameters, with which a minimum is still a minimum, from directions that rounding has erased."""
    eps = end.objective.eps
    if not end.jacobian.any():
        return Verdict.PLATEAU
    start_svd, end_svd = JacobianSvd(start.jacobian, eps), JacobianSvd(end.jacobian, eps)
    has_grown = (start.point != 0) & (abs(end.point) > _DIVERGENCE_FACTOR * abs(start.point))
    if end_svd.rank < start_svd.rank and (has_grown & end_svd.is_undetermined).any():
        return Verdict.DIVERGED
    # Redundancy shows as a gap in the singular values. Those that decay steadily, as a polynomial's do, may well
    # continue below the rounding error.
    singular_values = inactive_svd.singular_values
    is_graded = inactive_svd.rank > 0 and singular_values[-1] < eps ** (1 / 3) * singular_values[0]
    return Verdict.IMPRECISE if is_graded else Verdict.OPTIMAL
