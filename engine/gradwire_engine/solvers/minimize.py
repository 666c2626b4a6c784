"""SciPy's minimisers, on exact derivatives."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import check_scalar
from gradwire_engine.solvers.base import Bookmark, Turn
from gradwire_engine.solvers.results import MinimizeResult
from gradwire_engine.solvers.search import CANCELLED, Search, wrapping_up
from gradwire_engine.solvers.settings import Minimize

_WITHOUT_GRADIENTS = {"Nelder-Mead", "Powell", "COBYLA", "COBYQA"}
_WITH_PRODUCTS = {"Newton-CG", "trust-ncg", "trust-krylov", "trust-constr"}
_WITH_HESSIANS = {"dogleg", "trust-exact"}
_WITH_BOUNDS = _WITHOUT_GRADIENTS | {"L-BFGS-B", "TNC", "SLSQP", "trust-constr"}
_WITHOUT_MATRICES = _WITH_PRODUCTS | {"L-BFGS-B", "CG", "TNC"}
_MOST_ATTEMPTS = 4


class Minimization(Search):
    def __init__(self, model: Model, settings: Minimize, bookmark: Bookmark | None = None) -> None:
        check_scalar(model.graph, settings.loss, "a loss")
        super().__init__(model, settings, settings.loss, bookmark)
        self._settings, self._loss, self._method = settings, settings.loss, settings.method
        self._bounded = bool(np.isfinite([self.low, self.high]).any())
        if self._bounded and self._method not in _WITH_BOUNDS:
            raise GraphError(f"{self._method} takes no bounds; these do: {', '.join(sorted(_WITH_BOUNDS))}")
        self.check_squares(0 if self._method in _WITHOUT_MATRICES else 8)
        self._uses_gradients = self._method not in _WITHOUT_GRADIENTS
        self._best_gradient, self._is_blocked = np.zeros_like(self.best), False
        if not all(np.isfinite(part).all() for part in self._exactly(self.best)):
            model.backward(self._loss, self.names, None, (), self.at(self.best)._replace(check_finite=True))
        self._evaluate(self.best)
        self._start, self._first_loss = self.best, self.best_loss

    def run(self, turn: Turn, between: Callable[[], None]) -> tuple[MinimizeResult, bool]:
        try:
            converged, reason = self.searched(self._solve, between)
        except (ValueError, ArithmeticError) as error:  # SciPy's own linear algebra met a NaN or an infinity
            if isinstance(error, GraphError):
                raise
            converged, reason = False, f"{self._method} could not go on: {error}"
        with wrapping_up():
            parameters = self.keep_best(turn)
        result = MinimizeResult(
            parameters=parameters, loss=self.best_loss, converged=converged, reason=reason, iterations=self.iterations
        )
        return result, reason != CANCELLED

    def _solve(self) -> tuple[bool, str]:
        """SciPy's tests depend on the caller's units, so its verdict is put to a probe that does not.

        If the loss can still fall, it starts again in units of the point's and the gradient's own sizes.
        """
        units, gain = np.ones_like(self.best), 1.0
        for _ in range(_MOST_ATTEMPTS):
            outcome = self._descend(units, gain)
            if not outcome.success and (
                self.iterations >= self.max_iterations or "exceed" in str(outcome.message).lower()
            ):
                return False, f"it ran out of its {self.max_iterations} iterations, or of evaluations"
            units = np.maximum(abs(self.best), abs(self._start))
            units[units == 0] = 1
            slopes = self._free_slopes() * units
            if self._falls_along(-slopes / abs(slopes).max() * units):
                gain = 1 / abs(slopes).max()
                continue
            is_flat = abs(slopes).max() <= self.eps ** (1 / 3) * max(
                abs(self.best_loss), self._first_loss - self.best_loss
            )
            if self._is_blocked and not is_flat:
                return False, "the loss falls toward points at which it is not finite"
            return (
                (True, "the gradient is zero to rounding")
                if is_flat and not outcome.success
                else (bool(outcome.success), str(outcome.message))
            )
        return False, f"{self._method} stopped where the loss still falls; it may have no minimum"

    def _descend(self, units: Array, gain: float) -> Any:
        def with_gradient(z: Array) -> tuple[float, Array]:
            loss, gradient = self._evaluate(z * units)
            return gain * loss, gain * units * gradient

        method, tolerance, budget = (
            self._method,
            self._settings.tolerance,
            max(1, self.max_iterations - self.iterations),
        )
        options: dict[str, float] = {"maxfun" if method == "TNC" else "maxiter": budget}
        if method == "L-BFGS-B":  # its defaults stop at about four digits
            options |= {"maxfun": 100 * budget, "maxls": 50} | (
                {} if tolerance else {"ftol": 10 * self.eps, "gtol": 1e-10}
            )
        arguments: dict[str, Any] = {"method": method, "tol": tolerance, "options": options, "callback": self._count}
        if method in _WITH_PRODUCTS:
            arguments["hessp"] = lambda z, direction: gain * units * self._product(z * units, direction * units)
        if method in _WITH_HESSIANS:
            arguments["hess"] = lambda z: gain * np.outer(units, units) * self._hessian(z * units)
        if self._bounded:
            arguments["bounds"] = optimize.Bounds(self.low / units, self.high / units)
        objective: Any = with_gradient if self._uses_gradients else lambda z: with_gradient(z)[0]
        return optimize.minimize(objective, self.best / units, jac=self._uses_gradients or None, **arguments)

    def _free_slopes(self) -> Array:
        """The gradient at the best point, less what presses against a bound."""
        _, slopes = self._with_gradient(self.best)
        return np.where(np.where(slopes > 0, self.best <= self.low, self.best >= self.high), 0, slopes)

    def _falls_along(self, direction: Array) -> bool:
        start, loss = self.best, self.best_loss
        worthwhile = max(1e-6, self._settings.tolerance or 0) * (self._first_loss - loss) + 100 * self.eps * abs(loss)
        for reach in (1, 0.1, 0.01, 0.001) if np.isfinite(direction).all() else ():
            self.note(point := (start + reach * direction).clip(self.low, self.high), self._exactly(point)[0])
        return self.best_loss < loss - worthwhile

    def _count(self, *_: object) -> None:
        self.iterations += 1

    def _exactly(self, point: Array) -> tuple[float, Array]:
        if not self._uses_gradients:
            return self.model.forward([self._loss], self.at(point))["values"][self._loss].item(), self._best_gradient
        return self._with_gradient(point)

    def _with_gradient(self, point: Array) -> tuple[float, Array]:
        answer = self.model.backward(self._loss, self.names, None, (), self.at(point))
        return answer["values"][self._loss].item(), self.joined(answer["gradients"])[self.free]

    def _evaluate(self, point: Array) -> tuple[float, Array]:
        loss, gradient = self._exactly(point)
        if not (math.isfinite(loss) and np.isfinite(gradient).all()):
            # Line searches stall on an infinity, but back off from a rise.
            self._is_blocked = True
            return self.best_loss + abs(self.best_loss) + 1, -self._best_gradient
        if loss < self.best_loss and not self._uses_gradients:
            self._is_blocked = False
        self.note(point, loss)
        if loss == self.best_loss:
            self._best_gradient = gradient
        return loss, gradient

    def _product(self, point: Array, direction: Array) -> Array:
        tangents = self.split(direction, fixed=0.0)
        products = self.model.directional("hvp", self._loss, tangents, (), self.at(point))["products"]
        return self.joined(products).compress(self.free)

    def _hessian(self, point: Array) -> Array:
        matrix = self.model.whole("hessian", self._loss, self.names, True, (), self.at(point))["matrix"][""]
        return np.asarray(matrix[np.ix_(self.free, self.free)], float)
