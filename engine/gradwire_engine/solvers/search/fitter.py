"""The solver of a `least_squares` job. It runs Levenberg-Marquardt, tests where that stops, and reports the errors."""

import functools
import math
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, LimitError, NonFiniteError, attach_node
from gradwire_engine.core.memory import check_bytes
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import backward, evaluate, forward
from gradwire_engine.model.settings import CallSettings
from gradwire_engine.solvers.base import SolverState, WriteLockFactory
from gradwire_engine.solvers.least_squares import FitResult, LeastSquares, Penalty
from gradwire_engine.solvers.search.base import Search, Termination
from gradwire_engine.solvers.search.fit_optimality import check_fit
from gradwire_engine.solvers.search.gauss_newton import Linearization, triangularize
from gradwire_engine.solvers.search.inference import DENSE_MATRICES, predict, report_covariance, summarize
from gradwire_engine.solvers.search.levenberg_marquardt import iterate, project
from gradwire_engine.solvers.search.optimality import EvaluatedPoint, Verdict
from gradwire_engine.solvers.search.penalties import ROBUST_LOSSES
from gradwire_engine.solvers.search.residuals import ResidualsQuery, ResidualsResult, SparseResidualsQuery
from gradwire_engine.solvers.search.sparse_steps import SparseLinearization, SparseResiduals
from gradwire_engine.solvers.search.uncertainty import Information, JacobianSvd, SparseInformation, Uncertainty

_MAX_RESTARTS = 30
_MAX_SECOND_ATTEMPT_ITERATIONS = 2000
_MAX_VARIABLES_FOR_DENSE_RETRY = 1500
_MAX_PENALTY_SCALE = 1e100
"""A larger scale would act no differently, and its square would overflow."""


class _Attempt(NamedTuple):
    """Where one search, with its restarts, ended."""

    end: Linearization
    verdict: Verdict
    passed_pole: bool
    """Whether the linear terms were far larger on the way. That happens when two rates meet, and may swap them."""


class Inference(NamedTuple):
    uncertainty: Uncertainty
    rss: float
    dof: int
    warnings: list[str]


class Fitter(Search[FitResult]):
    def __init__(
        self, model: Model, settings: LeastSquares, state: SolverState | None = None, *, may_be_sparse: bool = False
    ) -> None:
        super().__init__(model, settings, [settings.residuals], state)
        self._settings = settings
        self._robust_loss = ROBUST_LOSSES.get(settings.penalty)
        self._penalty_scale = min(settings.penalty_scale, _MAX_PENALTY_SCALE)
        self._query = ResidualsQuery(
            settings.residuals, self.variables.names, (), settings.penalty, self._penalty_scale
        )
        self._sparse = self._find_sparse_residuals(settings.penalty) if may_be_sparse else None
        self.check_dense_matrices(0 if self._sparse else DENSE_MATRICES)
        self._none_linear = np.zeros(len(self.best_point), bool)
        self._observations = 0
        self._start = self._linearize_start()
        self._set_best(self._start)
        if settings.predict:
            inputs = {**self.feed.inputs, **settings.predict.inputs}
            self._prediction_feed = model.feed(CallSettings(inputs=inputs, seed=settings.seed))
            # A mistake in `predict` should fail the request now, and not the job after its search.
            (value,) = forward(
                model, [settings.predict.of], self.feed_at(self.best_point, self._prediction_feed)
            ).values()
            check_bytes(8 * value.size * len(self.best_point), "the Jacobian of the prediction")

    def _find_sparse_residuals(self, penalty: Penalty) -> SparseResiduals | None:
        query = SparseResidualsQuery(self._settings.residuals, self.variables.names, (), penalty, self._penalty_scale)
        matrix = self.find_sparse(query)
        return SparseResiduals(self, matrix) if matrix else None

    def _linearize_start(self) -> Linearization:
        """Linearize at the starting point. If it is not finite, raise an error that names the node at fault."""
        name = self._settings.residuals
        with np.errstate(all="ignore"):
            start = self._linearize(self._none_linear, self.best_point)
        if start is None:
            feed = self.feed_at(self.best_point)._replace(check_finite=True)
            backward(self.model, name, self.variables.names, feed, cotangent=1)
            raise attach_node(name, NonFiniteError("its squares or slopes overflow at the start"))
        if self._observations == 0:
            raise attach_node(name, GraphError("it is empty, so there is nothing to fit"))
        return start

    # The search

    def solve(self) -> Verdict:
        """Search with variable projection. If the result is doubtful, search again from the start without it."""
        if self._sparse and (verdict := self._solve_sparse()):
            return verdict
        is_free = self.variables.is_free
        is_linear = self._query.find_linear_elements(self.model, self.feed_at(self.best_point), is_free)[is_free]
        best = self._attempt(is_linear, self.best_point)
        has_undetermined = JacobianSvd(best.end.jacobian, self.eps).is_undetermined.any()
        is_doubtful = best.verdict is not Verdict.OPTIMAL or has_undetermined or best.passed_pole
        if is_doubtful and is_linear.any() and not is_linear.all():
            max_iterations = min(_MAX_SECOND_ATTEMPT_ITERATIONS, (self.max_iterations - self.iterations) // 2)
            second = self._attempt(self._none_linear, self._start.point, max_iterations)
            # The second attempt wins a tie if it has converged. Otherwise it must be measurably better.
            margin = max(best.end.rounding_error, second.end.rounding_error, self.tolerance * best.end.capped_rss)
            if second.end.loss < best.end.loss + (margin if second.verdict is Verdict.OPTIMAL else -margin):
                best = second
        self._set_best(best.end)
        return best.verdict

    def _solve_sparse(self) -> Verdict | None:
        """Return None if the dense solver, which resolves twice as many digits, should go on from a doubtful result."""
        end, verdict, _ = self._attempt(self._none_linear, self.best_point)
        assert isinstance(end, SparseLinearization)
        self._set_best(end)
        if len(end.point) > _MAX_VARIABLES_FOR_DENSE_RETRY or not self.can_hold_dense_matrices(DENSE_MATRICES):
            return verdict
        if verdict not in (Verdict.IMPRECISE, Verdict.NONSMOOTH) and end.information.is_resolved:
            return verdict
        sparse, self._sparse = self._sparse, None
        with suppress(LimitError):
            self._set_best(self._linearize_start())
            return None
        self._sparse = sparse
        return verdict

    def _attempt(self, is_linear: Array, point: Array, max_iterations: float = math.inf) -> _Attempt:
        """Run Levenberg-Marquardt from `point`, and restart it whenever the tests find a lower point."""
        linearize = functools.partial(self._linearize, is_linear)
        tolerance = self._settings.tolerance or self.eps**1.25
        linear_term_sizes: list[float] = []  # one for each iteration
        start = restart = project(linearize, point)
        assert start is not None  # the constructor checked that the start is finite
        for _ in range(_MAX_RESTARTS):
            assert restart is not None  # the tests return only finite points
            for current in iterate(linearize, restart, tolerance):
                if current.loss < self.best_loss:
                    self._set_best(current)
                if len(linear_term_sizes) >= max_iterations:
                    return _Attempt(current, Verdict.IMPROVABLE, passed_pole=False)
                linear_term_sizes.append(float(abs(current.point[is_linear]) @ current.column_norms[is_linear]))
                self.count_iteration()
            if isinstance(current, SparseLinearization):
                finding = current.check(start, self.tolerance)
            else:
                finding = check_fit(current, start, linearize, self.tolerance)
            if finding.verdict is not Verdict.IMPROVABLE:
                break
            restart = project(linearize, finding.best.point)
        return _Attempt(current, finding.verdict, passed_pole=max(linear_term_sizes) > 10 * linear_term_sizes[-1])

    def _set_best(self, best: Linearization) -> None:
        self._best = best
        self.best_point, self.best_loss = best.point, best.loss

    def evaluate(self, point: Array) -> EvaluatedPoint:
        linearization = self._linearize(self._none_linear, point)
        return linearization.evaluated if linearization else EvaluatedPoint.undefined(point)

    def _linearize(self, is_linear: Array, point: Array) -> Linearization | None:
        if self._sparse:
            found = self._sparse.linearize(point)
            self._observations = len(found.residuals) if found else self._observations
            return found
        result = self.try_at(point, functools.partial(self._run_query, self._query))
        if result is None or not math.isfinite(result.loss):
            return None
        system = triangularize(result.residuals, result.transposed_jacobian)
        if not (np.isfinite(system.residuals).all() and np.isfinite(system.jacobian).all()):
            return None
        return Linearization(self, is_linear, point, result.loss, result.capped_rss, system.residuals, system.jacobian)

    def _run_query(self, query: ResidualsQuery, feed: Feed) -> ResidualsResult:
        """Compute the residuals, note their number, and drop the fixed elements from their Jacobian."""
        result = evaluate(self.model, query, feed)
        self._observations = len(result.residuals)
        is_free = self.variables.is_free
        return result if is_free.all() else result._replace(transposed_jacobian=result.transposed_jacobian[is_free])

    # The report

    def infer(self, *, may_run_model: bool = True) -> Inference:
        settings = self._settings
        is_reweighted = self._robust_loss is not None and may_run_model
        end = self._linearize_unweighted() if is_reweighted else self._best
        information: Information
        if isinstance(end, SparseLinearization):
            information = end.information
        else:
            information = JacobianSvd(np.nan_to_num(end.jacobian, nan=0, posinf=0, neginf=0), self.eps)
        rss, dof = end.loss, self._observations - information.rank

        warnings: list[str] = []
        if isinstance(information, SparseInformation):
            warnings += information.warnings
        if is_reweighted:
            name = settings.residuals
            residuals = forward(self.model, [name], self.feed_at(self.best_point))[name].ravel().astype(float)
            variance = self._robust_variance(residuals, information.rank)
            warnings += self._penalty_scale_warnings(residuals, information.rank)
        elif self._robust_loss:
            variance = rss = math.nan
        elif settings.absolute_sigma:
            variance = 1.0
        else:
            variance = rss / dof if dof else math.inf
        return Inference(
            Uncertainty(information, variance, None if settings.absolute_sigma else dof), rss, dof, warnings
        )

    def _linearize_unweighted(self) -> Linearization:
        """The statistics need the residuals without the weights that the search gave them under a robust penalty."""
        sparse = self._sparse and self._find_sparse_residuals("linear")
        if sparse:
            return sparse.linearize(self.best_point) or self._best
        result = self._run_query(ResidualsQuery(self._query.of, self._query.wrt, ()), self.feed_at(self.best_point))
        residuals, triangle = triangularize(result.residuals, result.transposed_jacobian)
        return replace(self._best, loss=result.loss, residuals=residuals, jacobian=triangle)

    def report(self, termination: Termination, write_lock: WriteLockFactory, *, may_run_model: bool) -> FitResult:
        uncertainty, rss, dof, warnings = self.infer(may_run_model=may_run_model)
        summary = summarize(self, uncertainty, self.variables.label)
        prediction = None
        if may_run_model and (request := self._settings.predict):
            prediction = predict(self, uncertainty, request.of, self._prediction_feed, request.level)
        return FitResult(
            parameters=self.store_best_point(write_lock),
            standard_errors=self.variables.unflatten(summary.standard_errors, fill=0.0),
            covariance=report_covariance(self, uncertainty.covariance, self._settings.covariance),
            prediction=prediction,
            rss=rss,
            dof=dof,
            undetermined=summary.undetermined,
            warnings=warnings + summary.warnings,
            converged=termination.converged,
            reason=termination.reason,
            iterations=self.iterations,
        )

    def _robust_variance(self, residuals: Array, rank: int) -> float:
        """Return the variance that an M-estimator's covariance uses."""
        assert self._robust_loss is not None
        scale = self._penalty_scale
        if self._settings.absolute_sigma:
            return scale**2 * self._robust_loss.normal_variance(1 / scale)
        return scale**2 * self._robust_loss.variance(residuals / scale, rank)

    def _penalty_scale_warnings(self, residuals: Array, rank: int) -> list[str]:
        """Warn if the inliers give less than a quarter of the degrees of freedom."""
        inliers = int(np.sum(abs(residuals) <= self._penalty_scale))
        if 4 * (inliers - rank) >= len(residuals) - rank:
            return []
        return [
            f"only {inliers} of {len(residuals)} residuals lie within penalty_scale, so the standard errors do not "
            "hold; set it near the scatter of the good points"
        ]
