"""One run of one of SciPy's minimisers.

SciPy's tolerances and first steps assume a well-scaled problem. So a method sees the variables
`z = (x - start) / scales`, and a loss that is 0 at the start and is divided by its own scale.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import scipy

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GradwireError
from gradwire_engine.solvers.minimize import Minimize
from gradwire_engine.solvers.search.curvature import Scaling, estimate_scaling
from gradwire_engine.solvers.search.optimality import BoundedObjective, EvaluatedPoint

DERIVATIVE_FREE_METHODS = {"Nelder-Mead", "Powell", "COBYLA", "COBYQA"}
_HVP_METHODS = {"Newton-CG", "trust-ncg", "trust-krylov", "trust-constr"}
_HESSIAN_METHODS = {"dogleg", "trust-exact"}
BOUNDED_METHODS = DERIVATIVE_FREE_METHODS | {"L-BFGS-B", "TNC", "SLSQP", "trust-constr"}
MATRIX_FREE_METHODS = _HVP_METHODS | {"L-BFGS-B", "CG", "TNC"}

_MAX_SCALED_BOUND = 100
"""SciPy is not told of a bound that is farther away, since some methods take their scale from the bounds."""
_MAX_SCALED_DISTANCE = 1e6
_MAX_SCALE_REDUCTIONS = 20
# With few variables, L-BFGS can afford enough updates to learn the whole Hessian.
_LONG_MEMORY, _MAX_VARIABLES_FOR_LONG_MEMORY = 30, 100


class SecondOrderObjective(BoundedObjective, Protocol):
    """All that any of the methods may ask for."""

    def loss_at(self, point: Array) -> float: ...

    def hvp_at(self, point: Array, direction: Array) -> Array: ...

    def hessian_at(self, point: Array) -> Array: ...

    def count_iteration(self) -> None:
        """Raise if the iterations have run out."""


class _StaleScaling(ArithmeticError):
    """The method has moved so far that the scaling from its start no longer fits, so the run must end."""


def run_method(
    objective: SecondOrderObjective,
    start: EvaluatedPoint,
    settings: Minimize,
    on_improvement: Callable[[EvaluatedPoint], None],
    max_iterations: float = math.inf,
) -> None:
    """Run the method that the settings name, and call `on_improvement` with each point that is the lowest so far.

    The method's own claim of success depends on units, so it is ignored.
    """
    method = settings.method
    is_derivative_free = method in DERIVATIVE_FREE_METHODS
    scales, loss_scale = _choose_scaling(objective, start)
    low, high = ((bound - start.point) / scales for bound in (objective.low, objective.high))
    best, iterations = start, 0

    def unscale(z: Array) -> Array:
        return np.asarray(np.clip(start.point + z * scales, objective.low, objective.high))

    def loss_and_gradient(z: Array) -> tuple[float, Array]:
        nonlocal best
        x = unscale(z)
        trial = EvaluatedPoint(x, objective.loss_at(x), start.gradient) if is_derivative_free else objective.evaluate(x)
        if not (np.isfinite(trial.loss) and np.isfinite(x).all()):
            # SciPy's line searches stall on an infinity, but they back off from a finite rise.
            trial = EvaluatedPoint(x, best.loss + abs(best.loss - start.loss) + loss_scale, -best.gradient)
        elif trial.loss < best.loss:
            best = trial
            on_improvement(best)
            if abs(z).max() > _MAX_SCALED_DISTANCE:
                raise _StaleScaling
        is_within_bounds = (low <= z) & (z <= high)
        return (trial.loss - start.loss) / loss_scale, trial.gradient * scales / loss_scale * is_within_bounds

    def count_iteration(_: object, *__: object) -> None:
        nonlocal iterations
        objective.count_iteration()
        iterations += 1
        if iterations >= max_iterations:
            raise _StaleScaling

    function: Callable[[Array], Any] = (lambda z: loss_and_gradient(z)[0]) if is_derivative_free else loss_and_gradient
    arguments: dict[str, Any] = {
        "callback": count_iteration,
        "options": _method_options(settings, len(scales), objective.eps),
    }
    if (low >= -_MAX_SCALED_BOUND).any() or (high <= _MAX_SCALED_BOUND).any():
        arguments["bounds"] = scipy.optimize.Bounds(
            np.where(low < -_MAX_SCALED_BOUND, -np.inf, low), np.where(high > _MAX_SCALED_BOUND, np.inf, high)
        )
    if method in _HVP_METHODS:
        arguments["hessp"] = lambda z, direction: scales * objective.hvp_at(unscale(z), direction * scales) / loss_scale
    if method in _HESSIAN_METHODS:
        arguments["hess"] = lambda z: scales * objective.hessian_at(unscale(z)) * scales[:, None] / loss_scale
    try:
        if method == "COBYQA":
            import cobyqa  # SciPy's copy of this package holds a process-wide lock throughout a run

            cobyqa.minimize(function, np.zeros_like(scales), **arguments)
        else:
            arguments |= {"method": method, "tol": settings.tolerance, "jac": None if is_derivative_free else True}
            scipy.optimize.minimize(function, np.zeros_like(scales), **arguments)
    except (ValueError, ArithmeticError) as error:
        # SciPy's linear algebra raises when it meets a NaN. The caller goes on from the best point all the same.
        if isinstance(error, GradwireError):
            raise


def _method_options(settings: Minimize, variable_count: int, eps: float) -> dict[str, Any]:
    """Return SciPy's `options`. The method's own limits are set so high that `count_iteration` ends a run first."""
    method, tolerance = settings.method, settings.tolerance
    limit = 100 * settings.max_iterations + 10 * variable_count
    options: dict[str, Any] = {"maxfun" if method == "TNC" else "maxiter": limit}
    if method == "L-BFGS-B":
        options |= {
            "maxfun": limit,
            "maxls": 50,
            "maxcor": _LONG_MEMORY if variable_count <= _MAX_VARIABLES_FOR_LONG_MEMORY else 10,
        }
        if not tolerance:  # the method's defaults stop at about four digits
            options |= {"ftol": 10 * eps, "gtol": 0}
    elif method == "Nelder-Mead":
        options["initial_simplex"] = np.eye(variable_count + 1)[:, 1:] / 2
    elif method == "COBYQA":
        options["maxfev"] = limit
        if tolerance:
            options["radius_final"] = tolerance
    return options


def _choose_scaling(objective: SecondOrderObjective, start: EvaluatedPoint) -> Scaling:
    """Estimate the scales, and shrink them until a unit step of steepest descent meets the Armijo condition.

    Near an inflection they would otherwise be so long that the first step skips the nearest minimum.
    """
    scales, loss_scale = estimate_scaling(start, lambda direction: objective.hvp_at(start.point, direction))
    slopes = start.gradient * scales
    for _ in range(_MAX_SCALE_REDUCTIONS if slopes.any() else 0):
        trial = np.clip(start.point - scales * slopes / np.linalg.norm(slopes), objective.low, objective.high)
        predicted_decrease = float(start.gradient @ (start.point - trial))
        is_measurable = predicted_decrease > 100 * objective.eps * abs(start.loss)
        if not is_measurable or start.loss - objective.evaluate(trial).loss >= predicted_decrease / 8:
            break
        scales, loss_scale = scales / 4, loss_scale / 4
    return Scaling(scales, loss_scale)
