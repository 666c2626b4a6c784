"""Nonlinear least squares by SciPy's trust-region solver.

SciPy sees a problem with one more residual than there are parameters: the real one, rotated so that its residuals lie
along the first axis. That changes no step, and keeps SciPy's own work independent of the number of observations.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy import linalg, optimize

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, NonFiniteError, blamed
from gradwire_engine.model.context import Answer
from gradwire_engine.model.model import Model
from gradwire_engine.solvers.base import Bookmark, Turn
from gradwire_engine.solvers.residuals import Residuals
from gradwire_engine.solvers.results import Covariance, FitResult, Prediction
from gradwire_engine.solvers.search import CANCELLED, Search, wrapping_up
from gradwire_engine.solvers.settings import LeastSquares
from gradwire_engine.solvers.uncertainty import Uncertainty

_REASONS = {1: "the gradient is zero", 2: "the sum of squares no longer falls", 3: "the parameters no longer change"}
_WELL_CONDITIONED = 1e3
_QR_ROWS = 2048  # a block that stays in the cache


class Fitting(Search):
    def __init__(self, model: Model, settings: LeastSquares, bookmark: Bookmark | None = None) -> None:
        super().__init__(model, settings, settings.residuals, bookmark)
        self.check_squares(12)
        self._settings = settings
        self._latest: tuple[Array, Array] | None = None
        self._observations, self._rss = 0, math.inf
        with np.errstate(all="ignore"):
            is_finite = math.isfinite(norm := self._norm(self.best)) and np.isfinite(self._rotated(self.best)).all()
        if not is_finite:
            model.backward(settings.residuals, self.names, 1, (), self.at(self.best)._replace(check_finite=True))
            raise blamed(settings.residuals, NonFiniteError("its squares or slopes overflow at the start"))
        if self._observations == 0:
            raise blamed(settings.residuals, GraphError("it is empty, so there is nothing to fit"))
        # SciPy's test on the gradient is absolute. At this scale it passes only for 0, whatever the data's unit.
        self._gain = math.ldexp(1, 100 - math.frexp(norm)[1])
        if settings.predict:
            self._band_context = model.context({**self.context.inputs, **settings.predict.inputs}, False, settings.seed)
            model.forward([settings.predict.of], self.at(self.best, self._band_context))

    def run(self, turn: Turn, between: Callable[[], None]) -> tuple[FitResult, bool]:
        converged, reason = self.searched(self._solve, between)
        with np.errstate(all="ignore"), wrapping_up():
            return self._result(converged, reason, turn), reason != CANCELLED

    def _solve(self) -> tuple[bool, str]:
        """First in the caller's units. Where those differ widely, SciPy stops early, so it goes on in even ones."""
        origin, units, budget = np.zeros_like(self.best), np.ones_like(self.best), self.max_iterations
        while budget > 0:
            before = self.best_loss
            try:
                outcome = self._descend(origin, units, budget)
            except FloatingPointError:
                return False, "it reached a point at which the model's slopes are not finite"
            if outcome.status < 1:
                break
            jacobian = self._rotated(self.best)
            lengths = np.linalg.norm(jacobian, axis=0)
            is_level = (abs(jacobian[0]) <= 10 * math.sqrt(self._settings.tolerance or self.eps) * lengths).all()
            is_stuck = budget < self.max_iterations and self.best_loss >= before * (1 - 1e-6)
            if is_level or is_stuck or self.best_loss == 0:
                return True, _REASONS.get(outcome.status, _REASONS[3])
            units = np.ldexp(1.0, np.frexp(math.sqrt(self.best_loss))[1] - np.frexp(lengths)[1])
            origin, budget = self.best, budget - outcome.nfev
        return False, f"it ran out of its {self.max_iterations} iterations"

    def _descend(self, origin: Array, units: Array, budget: int) -> optimize.OptimizeResult:
        def point(z: Array) -> Array:
            return np.asarray(np.clip(origin + z * units, self.low, self.high))

        def residuals(z: Array) -> Array:
            return np.append(self._gain * self._norm(point(z)), np.zeros(len(z)))

        def jacobian(z: Array) -> Array:
            self.iterations += 1
            if not np.isfinite(rotated := self._rotated(point(z))).all():
                raise FloatingPointError
            return np.asarray(self._gain * rotated * units)

        tolerance, bounds = (
            self._settings.tolerance or 1e-15,
            ((self.low - origin) / units, (self.high - origin) / units),
        )
        return optimize.least_squares(
            residuals,
            (self.best - origin) / units,
            jacobian,
            bounds,
            ftol=tolerance,
            xtol=tolerance,
            gtol=1e-15,
            max_nfev=budget,
        )

    def _evaluate(self, point: Array, with_columns: bool) -> Answer:
        settings = self._settings
        query = Residuals(settings.residuals, self.names, (), settings.penalty, settings.penalty_scale, with_columns)
        return self.model.run(query, self.at(point))

    def _norm(self, point: Array) -> float:
        sums = self._evaluate(point, with_columns=False)["sums"]
        self.note(point, squares := float(sums["penalised"]))
        if squares == self.best_loss:
            self._rss = float(sums["plain"])
        return math.sqrt(squares)

    def _rotated(self, point: Array) -> Array:
        """The Jacobian of the small problem: all but the first column of the triangle of [residuals, Jacobian]."""
        if self._latest is None or (self._latest[0] != point).any():
            columns = self._evaluate(point, with_columns=True)["columns"]
            residuals, jacobian = columns["residuals"], columns["jacobian"]
            self._observations = len(residuals)
            triangle = _triangle(
                residuals.astype(float, copy=False),
                np.asarray(jacobian if self.free.all() else jacobian[self.free], float),
            )
            self._latest = point.copy(), math.copysign(1, triangle[0, 0]) * triangle[:, 1:]
        return self._latest[1]

    def _result(self, converged: bool, reason: str, turn: Turn) -> FitResult:
        jacobian, settings = np.nan_to_num(self._rotated(self.best), nan=0, posinf=0, neginf=0), self._settings
        uncertainty = Uncertainty(jacobian, self._observations, self.best_loss, settings.absolute_sigma, self.eps)
        covariance, labels = uncertainty.covariance(), np.array(self.labels())
        undetermined = labels[uncertainty.undetermined].tolist()
        reach = 1e-8 * np.maximum(abs(self.best), np.nan_to_num(np.sqrt(covariance.diagonal()), posinf=0))
        warnings = [
            f"{label} is at a bound, so its standard error does not hold"
            for label in labels[np.minimum(self.best - self.low, self.high - self.best) <= reach]
        ]
        if undetermined:
            trouble = "cannot be told apart by" if len(undetermined) > 1 else "has no effect on"
            warnings.append(f"{', '.join(undetermined)} {trouble} these data; try another start, or fix a parameter")
        if not (uncertainty.dof or settings.absolute_sigma):
            warnings.append("there are no more observations than parameters, so the scatter is unknown")
        prediction = self._prediction(uncertainty)
        return FitResult(
            parameters=self.keep_best(turn),
            standard_errors=self.split(np.sqrt(covariance.diagonal()), fixed=0.0),
            covariance=Covariance(names=labels.tolist(), matrix=covariance),
            prediction=prediction,
            rss=self._rss,
            dof=uncertainty.dof,
            undetermined=undetermined,
            warnings=warnings,
            converged=converged,
            reason=reason,
            iterations=self.iterations,
        )

    def _prediction(self, uncertainty: Uncertainty) -> Prediction | None:
        if (request := self._settings.predict) is None:
            return None
        answer = self.model.whole("jacobian", request.of, self.names, True, (), self.at(self.best, self._band_context))
        value = answer["values"][request.of]
        error = uncertainty.standard_errors(answer["matrix"][""][:, self.free]).reshape(value.shape)
        lower, upper = (np.asarray(value + side * uncertainty.quantile(request.level) * error) for side in (-1, 1))
        return Prediction(value=value, standard_error=error, lower=lower, upper=upper, level=request.level)


def _triangle(first: Array, others: Array) -> Array:
    """R of the QR factorisation of these columns, which lie as rows.

    The columns' inner products give it four times as fast, but with twice the digits lost, so they serve only while
    few are. Otherwise it goes a block of rows at a time, each under the triangle so far.
    """
    cross = others @ first
    products = np.block([[first @ first, cross], [cross[:, None], others @ others.T]])
    triangle, failed = linalg.lapack.dpotrf(products)
    if (
        not failed
        and np.isfinite(scaled := triangle / np.sqrt(products.diagonal())).all()
        and np.linalg.cond(scaled) < _WELL_CONDITIONED
    ):
        return np.asarray(triangle)
    triangle, rows = np.zeros_like(products), max(_QR_ROWS, len(products))
    for start in range(0, len(first), rows):
        block = np.vstack([first[start : start + rows], others[:, start : start + rows]]).T
        triangle = linalg.lapack.dtpqrt(0, min(len(products), 4), triangle, block, overwrite_b=True)[0]
    return np.asarray(triangle)
