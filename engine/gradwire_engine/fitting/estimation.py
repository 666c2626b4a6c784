"""Finds a model's best fit, and any other minimum that fits as well."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradwire_engine.core.caching import cached_property
from gradwire_engine.core.context import safepoint
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GradwireError
from gradwire_engine.fitting.candidates import Analysis
from gradwire_engine.fitting.model_graph import LOSS, RESIDUALS
from gradwire_engine.fitting.parameters import Parameters
from gradwire_engine.fitting.population import Minimum, are_twins
from gradwire_engine.fitting.roles import SIGMA
from gradwire_engine.fitting.starts import MAX_SEARCHED_ROWS, find_starts
from gradwire_engine.solvers.least_squares import LeastSquares
from gradwire_engine.solvers.minimize import Minimize
from gradwire_engine.solvers.search.base import Termination, is_undefined_point
from gradwire_engine.solvers.search.fitter import Fitter
from gradwire_engine.solvers.search.minimizer import Minimizer
from gradwire_engine.solvers.search.multistart import MultiStart
from gradwire_engine.solvers.search.uncertainty import Uncertainty, decompose_hessian

Bounds: TypeAlias = Mapping[str, tuple[Array, Array]]

_MAX_ITERATIONS_AFTER_SEARCH = 2000
"""The default if the search found the start. A solver that needs more is creeping along a valley."""
_MAX_RIVALS = 3
_MAX_RIVAL_ITERATIONS = 200


class Solution(NamedTuple):
    search: Fitter | Minimizer
    termination: Termination

    @property
    def loss(self) -> float:
        return self.search.best_loss

    @property
    def parameters(self) -> dict[str, Array]:
        """The parameters that are not fixed."""
        return self.search.variables.unflatten(self.search.best_point)

    def uncertainty(self) -> Uncertainty:
        search = self.search
        if isinstance(search, Fitter):
            return search.infer().uncertainty
        information = decompose_hessian(search.hessian_at(search.best_point), search.is_at_bound(), search.eps)
        return Uncertainty(information, 1.0, None)


class Estimator:
    def __init__(self, parameters: Parameters) -> None:
        self.parameters, self.model, self._settings = parameters, parameters.model, parameters.model.roles.settings
        self.start_losses: list[float] | None = None

    def estimate(self) -> list[Solution]:
        """Return the best solution, and then any others that may rival it."""
        max_iterations = self._settings.max_iterations
        minima = find_starts(self.parameters)
        if minima and "max_iterations" not in self._settings.model_fields_set:
            max_iterations = _MAX_ITERATIONS_AFTER_SEARCH
        best, *others = minima or [Minimum(0, {})]
        first = self.solve(self._best_of_given_starts(best.parameters), self.parameters.bounds, max_iterations)
        solutions = [first]
        # The search's losses are rough, so this margin is wider than the one that makes a rival.
        dof = max(min(self.model.columns.rows, MAX_SEARCHED_ROWS) - len(first.search.best_point), 1)
        margin = (10 if self.model.is_likelihood else best.loss * (0.1 + 20 / dof)) + self.negligible_loss
        for other in others[:_MAX_RIVALS]:
            is_promising = other.loss <= best.loss + margin or not first.termination.converged
            if is_promising and not any(self._are_twins(x.parameters, other.parameters, 0.02) for x in solutions):
                solution = self.try_solve(
                    other.parameters, self.parameters.bounds, min(max_iterations, _MAX_RIVAL_ITERATIONS)
                )
                solutions += [solution] if solution else []
        lowest = min(solutions, key=lambda solution: solution.loss)
        if self._is_tied(first, lowest):  # The first start has the simplest form.
            return solutions
        solutions.remove(lowest)
        if not lowest.termination.converged:
            lowest = self.solve(lowest.parameters, self.parameters.bounds, max_iterations)
        return [lowest, *solutions]

    def solve(self, start: Mapping[str, Array], bounds: Bounds, max_iterations: int) -> Solution:
        request = self._request(start, bounds, max_iterations)
        engine = self.parameters.engine
        search = Fitter(engine, request) if isinstance(request, LeastSquares) else Minimizer(engine, request)
        termination = search.search()
        safepoint()  # A search that is cancelled returns, but a fit must not.
        return Solution(search, termination)

    def try_solve(self, start: Mapping[str, Array], bounds: Bounds, max_iterations: int) -> Solution | None:
        try:
            return self.solve(start, bounds, max_iterations)
        except GradwireError as error:
            if not is_undefined_point(error):
                raise
            return None

    @cached_property
    def negligible_loss(self) -> float:
        """A sum of squares that rounding, or the tolerance of a differential equation, may well cause."""
        if self.model.is_likelihood:
            return 1e-6
        responses = [self.parameters.compute(term.left) for term in self.model.observations]
        sigma = self.parameters.compute(SIGMA) if self.model.has_sigma else 1.0
        return 1e-12 * sum(float(np.var(y / sigma)) * y.size for y in responses)

    def deviance(self, loss: float, best: Solution, uncertainty: Uncertainty) -> float:
        """Return twice the log-likelihood by which a loss is worse than the best."""
        if self.model.is_likelihood:
            return 2 * (loss - best.loss)
        return (loss - best.loss) / (uncertainty.variance or math.ulp(0))

    def find_rivals(self, solutions: Sequence[Solution], uncertainty: Uncertainty) -> list[Solution]:
        """Return the minima that lie within the confidence region by their loss, but not by their place."""
        best, kept = solutions[0], [solutions[0]]
        critical_value = uncertainty.critical_value(self._settings.level)
        for solution in solutions[1:]:
            is_as_good = self.deviance(solution.loss, best, uncertainty) <= critical_value**2
            is_rival = solution.termination.converged and (is_as_good or self._is_tied(solution, best))
            if is_rival and all(self.differences(solution, other, uncertainty).any() for other in kept):
                kept.append(solution)
        return kept[1:]

    def differences(self, solution: Solution, other: Solution, uncertainty: Uncertainty) -> Array:
        """Return a mask of the variables in which two minima differ by more than their errors. Twins differ in none."""
        point = solution.search.best_point
        are_distinct = not self._are_twins(solution.parameters, other.parameters, 1e-3)
        errors = uncertainty.standard_errors()
        return np.asarray(are_distinct & (abs(point - other.search.best_point) > errors + 1e-3 * abs(point)))

    def _are_twins(self, first: Mapping[str, Array], second: Mapping[str, Array], tolerance: float) -> bool:
        """`second` may lack some parameters, for which `first` then stands in."""
        parameters, variables = self.parameters, self.parameters.variables
        phases = Analysis(self.model, parameters.engine.graph, parameters.free).phase_periods(first)
        is_phase = variables.flatten({name: np.full(shape, name in phases) for name, shape in variables.shapes.items()})
        pair = [(variables.flatten(x), parameters.compute(RESIDUALS, x)) for x in (first, {**first, **second})]
        return are_twins(pair, is_phase > 0, parameters.is_linear[variables.is_free], tolerance, self.negligible_loss)

    def _is_tied(self, solution: Solution, best: Solution) -> bool:
        return solution.loss - best.loss <= 1e-7 * abs(best.loss) + self.negligible_loss

    def _best_of_given_starts(self, start: Mapping[str, Array]) -> Mapping[str, Array]:
        """Search from each point of the option `starts`, if there is one. `start` has the other parameters."""
        settings = self._settings
        if not settings.starts:
            return start
        search_type: Any = Minimizer if self.model.is_likelihood else Fitter
        request = self._request(start, self.parameters.bounds, settings.max_iterations)
        request = request.model_copy(update={"starts": settings.starts})
        result, *_ = MultiStart(search_type, self.parameters.engine.fork(), request, None).run(
            nullcontext, lambda: None
        )
        self.start_losses = result.start_losses
        return dict(result.parameters)

    def _request(self, start: Mapping[str, Array], bounds: Bounds, max_iterations: int) -> LeastSquares | Minimize:
        settings = self._settings
        fields = {"wrt": self.parameters.free, "inputs": start, "bounds": bounds, "seed": 0}
        fields |= {"max_iterations": max_iterations, "tolerance": settings.tolerance}
        if self.model.is_likelihood:
            return Minimize.read({"loss": LOSS, "method": "L-BFGS-B", **fields})
        fields |= {"penalty": settings.penalty, "penalty_scale": settings.penalty_scale}
        return LeastSquares.read({"residuals": RESIDUALS, "absolute_sigma": self.model.is_absolute, **fields})
