"""SciPy's minimisers, on exact derivatives."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import optimize

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import check_scalar
from gradwire_engine.solvers.base import Turn
from gradwire_engine.solvers.search import CANCELLED, Cancelled, Search
from gradwire_engine.solvers.settings import Minimize, MinimizeResult

_WITHOUT_GRADIENTS = {"Nelder-Mead", "Powell", "COBYLA", "COBYQA"}
_WITH_PRODUCTS = {"Newton-CG", "trust-ncg", "trust-krylov", "trust-constr"}
_WITH_HESSIANS = {"dogleg", "trust-exact"}
_WITH_BOUNDS = _WITHOUT_GRADIENTS | {"L-BFGS-B", "TNC", "SLSQP", "trust-constr"}


class Minimization(Search):
    def __init__(self, model: Model, settings: Minimize) -> None:
        check_scalar(model.graph, settings.loss, "a loss")
        super().__init__(model, settings, settings.loss)
        self._settings, self._loss, self._method = settings, settings.loss, settings.method
        self._bounded = bool(np.isfinite([self.low, self.high]).any())
        if self._bounded and self._method not in _WITH_BOUNDS:
            raise GraphError(f"{self._method} takes no bounds; these do: {', '.join(sorted(_WITH_BOUNDS))}")
        self._uses_gradients = self._method not in _WITHOUT_GRADIENTS
        self._best_gradient, self._is_blocked = np.zeros_like(self.best), False
        if not all(np.isfinite(part).all() for part in self._exactly(self.best)):
            model.backward(self._loss, self.names, None, (), replace(self.at(self.best), check_finite=True))
        self._evaluate(self.best)

    def run(self, turn: Turn, is_cancelled: Callable[[], bool]) -> tuple[MinimizeResult, bool]:
        self.is_cancelled = is_cancelled
        try:
            with np.errstate(all="ignore"):
                converged, reason = self._verdict(self._solve())
        except Cancelled:
            converged, reason = False, CANCELLED
        except (ValueError, ArithmeticError) as error:  # SciPy's own linear algebra met a NaN or an infinity
            if isinstance(error, GraphError):
                raise
            converged, reason = False, f"{self._method} could not go on: {error}"
        parameters = self.keep_best(turn)
        result = MinimizeResult(
            parameters=parameters, loss=self.best_loss, converged=converged, reason=reason, iterations=self.iterations
        )
        return result, reason != CANCELLED

    def _solve(self) -> Any:
        method, tolerance = self._method, self._settings.tolerance
        options: dict[str, float] = {"maxfun" if method == "TNC" else "maxiter": self.max_iterations}
        if method == "L-BFGS-B":  # its defaults stop at about four digits
            options |= {"maxfun": 100 * self.max_iterations, "maxls": 50} | (
                {} if tolerance else {"ftol": 10 * self.eps, "gtol": 1e-10}
            )
        arguments: dict[str, Any] = {"method": method, "tol": tolerance, "options": options, "callback": self._count}
        arguments |= {"jac": True} if self._uses_gradients else {}
        arguments |= {"hessp": self._product} if method in _WITH_PRODUCTS else {}
        arguments |= {"hess": self._hessian} if method in _WITH_HESSIANS else {}
        arguments |= {"bounds": optimize.Bounds(self.low, self.high)} if self._bounded else {}
        return optimize.minimize(
            self._evaluate if self._uses_gradients else lambda x: self._evaluate(x)[0], self.best, **arguments
        )

    def _verdict(self, outcome: Any) -> tuple[bool, str]:
        if self.iterations >= self.max_iterations and not outcome.success:
            return False, f"it ran out of its {self.max_iterations} iterations"
        downhill = (self.best - self._best_gradient).clip(self.low, self.high) - self.best
        is_flat = self._uses_gradients and abs(downhill).max() <= self.eps ** (1 / 3) * max(
            1, abs(self.best_loss)
        ) / max(1, abs(self.best).max())
        if self._is_blocked and not is_flat:
            return False, "the loss falls toward points at which it is not finite"
        if not outcome.success and is_flat and "exceed" not in str(outcome.message).lower():
            return True, "the gradient is zero to rounding"
        return bool(outcome.success), str(outcome.message)

    def _count(self, *_: object) -> None:
        self.iterations += 1

    def _exactly(self, point: Array) -> tuple[float, Array]:
        if not self._uses_gradients:
            return self.model.forward([self._loss], self.at(point))["values"][self._loss].item(), self._best_gradient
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
