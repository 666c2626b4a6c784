"""The solver of a `minimize` job without constraints.

One of SciPy's methods does most of the search. Newton steps then polish the point where it stopped, and test it. If the
tests find a lower point, the method restarts from there.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, LimitError
from gradwire_engine.core.memory import MemoryReservation
from gradwire_engine.model.derivatives import SparseHessianQuery, hessian, hvp
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import backward, check_scalar, forward
from gradwire_engine.solvers.base import SolverState, WriteLockFactory
from gradwire_engine.solvers.minimize import Minimize, MinimizeResult
from gradwire_engine.solvers.search import likelihood, optimality
from gradwire_engine.solvers.search.base import MAX_ALWAYS_DENSE, Search, Termination
from gradwire_engine.solvers.search.constrained_methods import (
    MethodRun,
    check_factorable,
    estimate_scales,
    variable_scales,
)
from gradwire_engine.solvers.search.curvature import Curvature, curvature_bytes, estimate_curvature
from gradwire_engine.solvers.search.lagrangian import Evaluation, Lagrangian
from gradwire_engine.solvers.search.optimality import EvaluatedPoint, Finding, Verdict
from gradwire_engine.solvers.search.scipy_methods import (
    BOUNDED_METHODS,
    DERIVATIVE_FREE_METHODS,
    MATRIX_FREE_METHODS,
    run_method,
)

_MAX_METHOD_RUNS = 8
_MAX_NEWTON_STEPS = 12
_ITERATIONS_BEFORE_NEWTON = 200
_STRETCH_PER_VARIABLE = 10  # iterations
_MAX_HESSIAN_SIZE = 32
_DENSE_MATRICES = 8
"""About how many square matrices a method holds, unless it is matrix-free."""
_MAX_SLOPE = 1e100
"""This replaces an infinite slope that presses against a bound, as the slope of `sqrt(x)` does at 0."""


class Minimizer(Search[MinimizeResult]):
    def __init__(self, model: Model, settings: Minimize, state: SolverState | None = None) -> None:
        check_scalar(model.graph, settings.loss, "a loss")
        super().__init__(model, settings, [settings.loss], state)
        self._may_turn_to_newton = settings.method is None
        self._settings = settings = settings.model_copy(update={"method": settings.method or "L-BFGS-B"})
        self._loss_name = settings.loss
        if np.isfinite([self.low, self.high]).any() and settings.method not in BOUNDED_METHODS:
            raise GraphError(f"{settings.method} takes no bounds; these do: {', '.join(sorted(BOUNDED_METHODS))}")
        self.check_dense_matrices(0 if settings.method in MATRIX_FREE_METHODS else _DENSE_MATRICES)
        self._smallest_magnitude = math.inf
        """The smallest absolute value, other than 0, that the loss has had. It reveals an underflow."""
        self._has_exact_hvp = True
        self._has_small_hessian = len(self.variables.is_free) <= _MAX_HESSIAN_SIZE
        self._last_hessian: tuple[Array, Array] = np.empty(0), np.empty(0)
        """The point of the latest Hessian, and that matrix."""
        self._start = self._evaluate_start()
        self.best_loss = self._start.loss

    def _evaluate_start(self) -> EvaluatedPoint:
        """Evaluate the starting point. If it is not finite, raise an error that names the node at fault."""
        start = self.evaluate(self.best_point)
        if not math.isinf(start.loss):
            return start
        feed = self.feed_at(self.best_point)._replace(check_finite=True)
        if self._settings.method not in DERIVATIVE_FREE_METHODS:
            backward(self.model, self._loss_name, self.variables.names, feed)
        # A derivative-free method may start where only the gradient is not finite.
        return start._replace(loss=forward(self.model, [self._loss_name], feed)[self._loss_name].item())

    def solve(self) -> Verdict:
        if self._may_turn_to_newton and len(self.best_point) > MAX_ALWAYS_DENSE:
            self._approach_by_newton_if_slow()
        for _ in range(_MAX_METHOD_RUNS):
            previous = self._evaluate_best()
            run_method(self, previous, self._settings, self._set_best)
            with MemoryReservation(curvature_bytes(len(self.best_point))):
                verdict = self._polish()
            has_underflowed = verdict is Verdict.DOMAIN_EDGE and abs(self.best_loss) < self.eps**4
            if (verdict is Verdict.OPTIMAL or has_underflowed) and self._has_diverged():
                return Verdict.DIVERGED
            if verdict is not Verdict.IMPROVABLE:
                return verdict
            if previous.loss - self.best_loss < self.eps**0.25 * self._reference_loss(self.best_loss):
                return Verdict.NONSMOOTH  # a whole run has gained almost nothing
        # Toward a minimum of exactly 0, such as that of x^2 + y^4, every step gains a large part of what is left, so
        # no relative tolerance is ever met. Such a search has converged once the point has all but stopped moving.
        last_move, whole_move = abs(self.best_point - previous.point), abs(self.best_point - self._start.point)
        has_settled = (last_move <= self.eps**0.5 * whole_move).all()
        return Verdict.OPTIMAL if has_settled and 0 <= self.best_loss <= previous.loss / 100 else Verdict.IMPROVABLE

    def _approach_by_newton_if_slow(self) -> None:
        """If L-BFGS-B needs many iterations and the Hessian is sparse, let Ipopt get near the minimum."""
        first = self.iterations
        run_method(self, self._evaluate_best(), self._settings, self._set_best, _ITERATIONS_BEFORE_NEWTON)
        query = SparseHessianQuery(self._loss_name, self.variables.names, ())
        if self.iterations - first < _ITERATIONS_BEFORE_NEWTON or not self.find_sparse(query):
            return

        def observe(at: Evaluation) -> None:
            if at.loss < self.best_loss:
                self._set_best(EvaluatedPoint(at.point, at.loss, at.gradient))

        with suppress(LimitError):
            lagrangian = Lagrangian(self, self._loss_name, {})
            check_factorable(lagrangian)
            if start := lagrangian.evaluate(self.best_point):
                scales = estimate_scales(lagrangian, start, variable_scales(self.variables.start, self.low, self.high))
                MethodRun(lagrangian, start.point, scales, observe).run("Ipopt", self.eps, is_warm=True)

    def solve_roughly(self) -> None:
        """A scaling from a random start soon goes stale, so the method runs in short stretches, each scaled afresh."""
        self.feed = self.feed._replace(is_rough=True)
        tolerance = self._settings.tolerance or self.eps**0.4
        settings = self._settings.model_copy(update={"tolerance": tolerance})
        for run in itertools.count(1):
            previous = self._evaluate_best()
            run_method(self, previous, settings, self._set_best, _STRETCH_PER_VARIABLE * len(self.best_point) * run)
            if previous.loss - self.best_loss <= self.eps**0.25 * self._reference_loss(self.best_loss):
                break
        if self.best_loss == self._start.loss:  # the start may be a saddle
            self.solve()

    def report(self, termination: Termination, write_lock: WriteLockFactory, *, may_run_model: bool) -> MinimizeResult:
        fields = {}
        if self._settings.likelihood and may_run_model:
            lagrangian, none = Lagrangian(self, self._loss_name, {}), np.empty(0)
            fields = likelihood.report(self, self._settings, lagrangian, multipliers=none, normals=none)
        return MinimizeResult(
            parameters=self.store_best_point(write_lock),
            loss=self.best_loss,
            converged=termination.converged,
            reason=termination.reason,
            iterations=self.iterations,
            **fields,
        )

    # The loss and its derivatives

    def loss_at(self, point: Array) -> float:
        values = self.try_at(point, functools.partial(forward, self.model, [self._loss_name]))
        return math.inf if values is None else float(values[self._loss_name].item())

    def evaluate(self, point: Array) -> EvaluatedPoint:
        result = self.try_at(point, functools.partial(backward, self.model, self._loss_name, self.variables.names))
        if result is None:
            return EvaluatedPoint.undefined(point)
        loss = result.values[self._loss_name].item()
        gradient = self.variables.flatten({name: np.asarray(g) for name, g in result.gradients.items()})
        self._smallest_magnitude = min(self._smallest_magnitude, abs(loss) or math.inf)
        if np.isinf(gradient).any():
            is_active = np.where(gradient > 0, point == self.low, point == self.high)
            gradient = np.where(is_active, gradient.clip(-_MAX_SLOPE, _MAX_SLOPE), gradient)
        if math.isfinite(loss) and np.isfinite(gradient).all() and np.isfinite(point).all():
            return EvaluatedPoint(point, loss, gradient)
        return EvaluatedPoint.undefined(point)

    def hvp_at(self, point: Array, direction: Array) -> Array:
        """Return the Hessian times `direction`.

        The exact product's program is larger than the gradient's, and its loops may take more steps. If it passes a
        limit or does not converge, a central difference of gradients takes its place.
        """
        if self._has_small_hessian and np.count_nonzero(direction) == 1:
            # Products with all the axes follow, and the whole Hessian takes far less time than they would.
            try:
                if np.isfinite(product := self.hessian_at(point) @ direction).all():
                    return np.asarray(product)
            except LimitError:
                self._has_small_hessian = False
        if self._has_exact_hvp:
            tangents = self.variables.unflatten(direction, fill=0.0)
            try:
                if result := self.try_at(point, functools.partial(hvp, self.model, self._loss_name, tangents)):
                    return self.variables.flatten(result.products)
            except LimitError:
                self._has_exact_hvp = False
        length = float(np.linalg.norm(direction)) or 1
        step = self.eps ** (1 / 3) * (float(np.linalg.norm(point[direction != 0])) or 1) / length
        ahead, behind = (self.evaluate(point + sign * step * direction).gradient for sign in (1, -1))
        return np.asarray((ahead - behind) / (2 * step))

    def hessian_at(self, point: Array) -> Array:
        if not np.array_equal(point, self._last_hessian[0]):
            result = self.try_at(point, functools.partial(hessian, self.model, self._loss_name, self.variables.names))
            free = np.ix_(self.variables.is_free, self.variables.is_free)
            matrix = np.full((len(point),) * 2, math.nan) if result is None else result.matrix[free].astype(float)
            self._last_hessian = point.copy(), matrix
        return self._last_hessian[1]

    # The tests of the point where the method stopped

    def _polish(self) -> Verdict:
        """Take Newton steps from the best point, and test each point on the way. Return the last verdict."""
        current = self._evaluate_best()
        previous_decrease = math.inf
        for _ in range(_MAX_NEWTON_STEPS):
            requested_tolerance = self.tolerance * self._reference_loss(current.loss)
            loss_tolerance = max(requested_tolerance, optimality.estimate_rounding_error(self, current))
            is_inactive = ~optimality.find_active_set(self, current, requested_tolerance)
            curvature = estimate_curvature(
                current, functools.partial(self.hvp_at, current.point), is_inactive, self.eps
            )
            whitened = curvature.hessian.whiten(current.gradient)
            predicted_decrease = float(whitened @ whitened) / 2

            verdict, current = optimality.check_stationarity(self, current, curvature.hessian, loss_tolerance)
            if verdict in (Verdict.OPTIMAL, Verdict.IMPROVABLE):
                verdict, current = self._probe_for_saddle(verdict, current, curvature, loss_tolerance)
            if verdict is Verdict.OPTIMAL and 0 < predicted_decrease <= loss_tolerance:
                # The loss may not show so small a decrease, but the slopes still lead nearer to the minimum.
                step = curvature.strong_hessian.newton_step(current.gradient)
                current = optimality.line_search(self, current, step, loss_tolerance).best
            self._set_best(current)

            # Below the loss's rounding error, the steps go on for as long as they converge quickly.
            is_refining = requested_tolerance < predicted_decrease <= min(loss_tolerance, previous_decrease / 2)
            if verdict is not Verdict.IMPROVABLE and not is_refining:
                break
            previous_decrease = predicted_decrease
        return verdict

    def _probe_for_saddle(
        self, verdict: Verdict, current: EvaluatedPoint, curvature: Curvature, loss_tolerance: float
    ) -> Finding:
        """Revise the first-order test's verdict by probing the directions that a Newton step cannot judge."""
        directions = self._doubtful_directions(current, curvature, is_stationary=verdict is Verdict.OPTIMAL)
        probed = optimality.probe(self, current, directions, loss_tolerance, self.evaluate)
        if probed.verdict is Verdict.IMPROVABLE:
            refined = optimality.line_search(self, current, probed.best.point - current.point, loss_tolerance).best
            return Finding(Verdict.IMPROVABLE, refined if refined.loss < probed.best.loss else probed.best)
        # A flat region is a minimum if the search descended into it, and a plateau if the search started there.
        has_never_moved = (current.point == self._start.point).all() and not current.gradient.any()
        if probed.verdict is Verdict.PLATEAU and has_never_moved:
            return Finding(Verdict.PLATEAU, current)
        return Finding(verdict, current)

    def _doubtful_directions(
        self, current: EvaluatedPoint, curvature: Curvature, *, is_stationary: bool
    ) -> Iterator[Array]:
        yield from optimality.directions_in_span(curvature.weak_directions)
        if not is_stationary:
            return
        # The search may be creeping up to an inflection, beyond which the loss falls again.
        onward = curvature.strong_hessian.newton_step(current.gradient)
        if onward.any():
            yield onward
        # A variable that never moved may sit on a kink, whose slope is 0 only by convention.
        max_count = curvature.hessian.eigenvectors.shape[1]
        unmoved = np.flatnonzero((current.point == self._start.point) & (current.gradient == 0))[:max_count]
        unit_vectors = (np.arange(len(current.point)) == unmoved[:, None]).T
        yield from optimality.directions_in_span(unit_vectors * curvature.hessian.scales[:, None])

    def _has_diverged(self) -> bool:
        """Return whether the loss stopped falling only because it overflowed or underflowed.

        The loss of a logistic regression on separable data underflows like that.
        """
        if abs(self.best_loss) > float(np.finfo(self.model.graph[self._loss_name].dtype).max) / 16:
            return True
        if self._smallest_magnitude >= self.eps**4:
            return False
        lowest = min(self.best_loss, self._smallest_magnitude)
        return optimality.is_no_higher_beyond(self, self._start.point, self.best_point, lowest)

    def _reference_loss(self, loss: float) -> float:
        """Return what a relative tolerance refers to: the loss or its decrease so far, whichever is smaller.

        A large constant term would inflate the loss alone, and a poor start would inflate the decrease alone.
        """
        return min(abs(loss), max(self._start.loss - loss, 0))

    def _evaluate_best(self) -> EvaluatedPoint:
        return self.evaluate(self.best_point)._replace(loss=self.best_loss)

    def _set_best(self, best: EvaluatedPoint) -> None:
        self.best_point, self.best_loss = best.point, best.loss
