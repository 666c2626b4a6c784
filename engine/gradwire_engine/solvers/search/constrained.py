"""The solver of a `minimize` job that has constraints, or that asks for Ipopt.

A method's tolerances hold for the scales at its start, which may be far from those at its end. So the end is scaled
afresh, and tested against the Karush-Kuhn-Tucker conditions. If it fails, the method goes on from there.
"""

import math

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, NonFiniteError, attach_node
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import backward, check_scalar
from gradwire_engine.solvers.base import SolverState, WriteLockFactory
from gradwire_engine.solvers.minimize import Minimize, MinimizeResult
from gradwire_engine.solvers.search import likelihood
from gradwire_engine.solvers.search.base import Search, Termination
from gradwire_engine.solvers.search.constrained_methods import (
    CONSTRAINED_METHODS,
    MAX_VIOLATION,
    Iterate,
    MethodRun,
    Scales,
    check_factorable,
    estimate_scales,
    variable_scales,
)
from gradwire_engine.solvers.search.inference import DENSE_MATRICES
from gradwire_engine.solvers.search.lagrangian import Evaluation, Lagrangian
from gradwire_engine.solvers.search.optimality import Verdict

_MAX_RUNS = 6
_MAX_LENIENCE = 1000
_ITERATIONS_FOR_SECOND_METHOD = 1000
_MAX_SIZE_FOR_SECOND_METHOD = 200  # variables and constraints


class ConstrainedMinimizer(Search[MinimizeResult]):
    def __init__(self, model: Model, settings: Minimize, state: SolverState | None = None) -> None:
        check_scalar(model.graph, settings.loss, "a loss")
        self._settings, self._method = settings, settings.method or "Ipopt"
        if self._method not in CONSTRAINED_METHODS:
            raise GraphError(f"{self._method} takes no constraints; these do: {', '.join(CONSTRAINED_METHODS)}")
        super().__init__(model, settings, [settings.loss, *settings.constraints], state)
        # Each test's limit, relative to the scales. They are powers of the tolerance, so that float32 can meet them.
        self._least_move, self._stationarity, self._feasibility, self._complementarity = (
            self.tolerance**power for power in (0.4, 0.6, 0.7, 0.75)
        )
        needs_dense = self._method == "SLSQP" or (settings.likelihood and settings.constraints)
        self.check_dense_matrices(DENSE_MATRICES if needs_dense else 0)
        self._lagrangian = lagrangian = Lagrangian(self, settings.loss, settings.constraints)
        check_factorable(lagrangian)
        self._start = self._evaluate_start()
        self._typical = variable_scales(self.best_point, self.low, self.high)
        with np.errstate(all="ignore"):
            self._scales = self._first_scales = estimate_scales(lagrangian, self._start, self._typical)
        self._set_best(Iterate(self._start, np.full(len(lagrangian.low), math.nan)))

    def _evaluate_start(self) -> Evaluation:
        """Evaluate the starting point. If it is not finite, raise an error that names the node at fault."""
        if start := self._lagrangian.evaluate(self.best_point):
            return start
        # A slope may be infinite on a bound, as that of a square root is at 0.
        margin = np.minimum(1e-8 * variable_scales(self.best_point, self.low, self.high), (self.high - self.low) / 2)
        if start := self._lagrangian.evaluate(self.best_point.clip(self.low + margin, self.high - margin)):
            return start
        for name in (self._settings.loss, *self._settings.constraints):
            backward(
                self.model,
                name,
                self.variables.names,
                self.feed_at(self.best_point)._replace(check_finite=True),
                cotangent=1,
            )
        raise attach_node(self._settings.loss, NonFiniteError("its slopes, or a constraint's, overflow at the start"))

    @property
    def score(self) -> float:
        return self.best_loss if self._is_feasible(self._best.at) else math.inf

    def solve(self) -> Verdict:
        """By default a small problem gets SLSQP too, which often finds another minimum than an interior method."""
        verdict = self._run_from_start(self._method)
        is_small = len(self.best_point) + len(self._lagrangian.low) <= _MAX_SIZE_FOR_SECOND_METHOD
        has_iterations = self.max_iterations - self.iterations >= _ITERATIONS_FOR_SECOND_METHOD
        if self._settings.method or not (is_small and has_iterations) or verdict is Verdict.DIVERGED:
            return verdict
        first, scales = self._best, self._scales
        second_verdict = self._run_from_start("SLSQP")
        is_no_lower = self.best_loss > first.at.loss - self.tolerance**0.5 * min(scales.loss, self._scales.loss)
        if verdict is Verdict.OPTIMAL and (is_no_lower or self.score == math.inf):
            self._scales = scales
            self._set_best(first)
            return verdict
        # SLSQP's last digits and its multipliers are less reliable, so Ipopt finishes what it could not.
        if second_verdict is Verdict.IRREGULAR or (second_verdict is Verdict.OPTIMAL and verdict is Verdict.OPTIMAL):
            self._scales = self._scales_at(self._best.at, abs(self.best_loss - self._start.loss))
            return self._run("Ipopt", self._best.at, is_warm=True)
        return second_verdict

    def _run_from_start(self, method: str) -> Verdict:
        self._scales = self._first_scales
        return self._run(method, self._start, is_warm=False)

    def _run(self, method: str, at: Evaluation, *, is_warm: bool) -> Verdict:
        own_scales, passed, passed_scale = self._scales, None, 0.0
        for run in range(_MAX_RUNS if method == self._method else 1):
            earlier, earlier_scale, scales = at, own_scales.loss, self._scales
            end = MethodRun(self._lagrangian, at.point, scales, self._observe).run(
                method, self.tolerance, is_warm=is_warm
            )
            if end is None:
                break
            at, decrease = end.at, abs(end.at.loss - (earlier if passed else self._start).loss)
            self._widen_scales(end)
            own_scales = self._scales_at(at, decrease)
            self._scales = own_scales._replace(loss=max(own_scales.loss, self.eps**0.5 * scales.loss))
            is_warm = self._is_feasible(at)
            if is_warm and end.has_diverged:
                return Verdict.DIVERGED
            # Near a degenerate minimum, such as that of x^4, the loss's scale vanishes along with its slopes.
            has_settled = (abs(at.point - earlier.point) <= self._least_move * self._scales.variables).all()
            loss_scale = max(own_scales.loss, earlier_scale * has_settled)
            if is_warm and self._is_stationary(end, loss_scale):
                self._set_best(end)
                passed, passed_scale = end, loss_scale
                # A start with a huge loss makes the test too lenient, so the search goes on with the end's own scales.
                if not self.eps**1.5 < abs(at.loss) / loss_scale < 1 / _MAX_LENIENCE or run >= _MAX_RUNS // 2:
                    return Verdict.OPTIMAL
                own_scales = self._scales = self._scales_at(at, 0)
                continue
            if at is self._best.at:
                self._set_best(end)
            if has_settled and earlier is not self._start:
                break
        else:
            if is_warm and at is self._best.at and method == "Ipopt":
                return Verdict.IMPROVABLE
        if passed and passed.at.loss - self.best_loss <= self._stationarity * passed_scale:
            self._set_best(passed)
            return Verdict.OPTIMAL
        return Verdict.IRREGULAR if self._is_feasible(self._best.at) else Verdict.INFEASIBLE

    def _widen_scales(self, end: Iterate) -> None:
        """A variable whose start is far too small shows that by the length of its own Newton step."""
        at, multipliers, _ = end
        if (hessian := self._lagrangian.hessian(at.point, 1, np.zeros_like(multipliers))) is not None:
            slopes, curvatures = at.gradient + multipliers @ at.jacobian, hessian.diagonal()
            room = np.where(slopes > 0, at.point - self.low, self.high - at.point)
            steps = np.divide(abs(slopes), curvatures, out=np.zeros_like(slopes), where=curvatures > 0)
            self._typical = np.fmax(self._typical, np.minimum(steps, room))

    def _scales_at(self, at: Evaluation, decrease: float) -> Scales:
        """A constraint's slopes may all vanish at a solution, so its scale may fall only so far."""
        magnitudes = np.maximum(self._typical, np.minimum(abs(at.point), self.high - self.low))
        variables, loss, constraints = estimate_scales(self._lagrangian, at, magnitudes, decrease)
        # A variable that starts at 0 may have far too large a scale, which must not make the loss's too large.
        loss = np.clip(max(abs(at.loss), decrease), self.eps**0.4 * loss, loss)
        floor = self.eps**0.25 * self._first_scales.constraints * np.min(variables / self._first_scales.variables)
        return Scales(variables, float(loss), np.maximum(constraints, floor))

    def _observe(self, at: Evaluation) -> None:
        """Keep the best point so far, for a search that ends early. It is the lowest feasible one, or the nearest."""
        if (rank := self._rank(at)) < self._best_rank:
            self._set_best(Iterate(at, np.full_like(at.constraints, math.nan)), rank)

    def _rank(self, at: Evaluation) -> tuple[float, float]:
        excess = self._lagrangian.excess(at)
        return 0 if self._is_feasible(at) else float((excess / self._first_scales.constraints).max()), at.loss

    def _set_best(self, best: Iterate, rank: tuple[float, float] | None = None) -> None:
        self._best, self._best_rank = best, rank or self._rank(best.at)
        self.best_point, self.best_loss = best.at.point, best.at.loss

    def _is_feasible(self, at: Evaluation) -> bool:
        rounding = 8 * self.eps * (abs(at.jacobian) @ abs(at.point) + abs(at.constraints))
        allowed = np.minimum(self._feasibility * self._scales.constraints, MAX_VIOLATION)
        return bool((self._lagrangian.excess(at) <= np.maximum(allowed, rounding)).all())

    def _is_stationary(self, end: Iterate, loss_scale: float) -> bool:
        """Test that the multipliers cancel the gradient, and that only what is at an end of its range has one."""
        at, multipliers, _ = end
        allowed = self._stationarity * loss_scale
        slopes = at.gradient + multipliers @ at.jacobian
        room = np.where(slopes > 0, at.point - self.low, self.high - at.point)
        gaps = np.where(multipliers > 0, self._lagrangian.high - at.constraints, at.constraints - self._lagrangian.low)
        gains = abs(slopes) * np.minimum(room, self._scales.variables)
        # A gap costs the loss in the first order, and a slope only in the second, so the gap's limit is the stricter.
        costs = abs(multipliers) * np.minimum(gaps, self._scales.constraints)
        return bool((gains <= allowed).all() and (costs <= self._complementarity * loss_scale).all())

    def report(self, termination: Termination, write_lock: WriteLockFactory, *, may_run_model: bool) -> MinimizeResult:
        at, multipliers, _ = self._best
        fields = {}
        if self._settings.likelihood and may_run_model:
            fields = likelihood.report(
                self, self._settings, self._lagrangian, np.nan_to_num(multipliers), self._active_normals()
            )
        return MinimizeResult(
            parameters=self.store_best_point(write_lock),
            loss=at.loss,
            violation=float(self._lagrangian.excess(at).max(initial=0)),
            multipliers=self._lagrangian.by_constraint(multipliers),
            converged=termination.converged,
            reason=termination.reason,
            iterations=self.iterations,
            **fields,
        )

    def _active_normals(self) -> Array:
        at, lagrangian = self._best.at, self._lagrangian
        gaps = np.minimum(at.constraints - lagrangian.low, lagrangian.high - at.constraints)
        normals = at.jacobian[gaps <= self._stationarity * self._scales.constraints].toarray()
        if not len(normals):
            return np.asarray(normals)
        # Through a constraint, an element that a bound holds would otherwise add its freedom to the others' errors.
        room = np.minimum(at.point - self.low, self.high - at.point)
        is_held = (room <= self._stationarity * self._scales.variables) & normals.any(axis=0)
        return np.vstack([normals, np.eye(len(room))[is_held]])
