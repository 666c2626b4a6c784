"""Confidence intervals by profile likelihood: the values of a parameter at which the best fit is barely accepted."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import scipy

from gradwire_engine.core.dtypes import Array
from gradwire_engine.fitting.estimation import Estimator, Solution
from gradwire_engine.solvers.search.uncertainty import Uncertainty

_MAX_EXPANSIONS = 16
_MAX_ITERATIONS = 300
_NEAR_ZERO = 1e-9
_UNDEFINED = 1e3
"""The root of the deviance that stands for a value at which the model fails."""


def is_runaway(estimator: Estimator, best: Solution, uncertainty: Uncertainty, k: int) -> bool:
    """Return whether a variable's error dwarfs it, and the fit is no worse one standard error further from 0."""
    search, covariances = best.search, uncertainty.covariance()[k]
    point, error = search.best_point, math.sqrt(covariances[k])
    if not 0 < 10 * abs(point[k]) < error < math.inf:
        return False
    further = point + np.sign(point[k]) * np.nan_to_num(covariances) / error
    alone = np.where(np.arange(len(point)) == k, further, point)
    trials = (x for x in (further, alone) if ((search.low <= x) & (x <= search.high)).all())
    return any(estimator.deviance(search.evaluate(x).loss, best, uncertainty) < 0.01 for x in trials)


class Profiler:
    def __init__(self, estimator: Estimator, best: Solution, uncertainty: Uncertainty, labels: Sequence[str]) -> None:
        self._estimator, self._best, self._uncertainty, self._labels = estimator, best, uncertainty, labels
        self._critical_value = uncertainty.critical_value(estimator.model.roles.settings.level)
        self._lowest_deviance = 0.0
        self._warnings: list[str] = []
        self._is_doubtful = False
        """Whether the latest of the inner fits failed, so that its deviance may be too high."""

    def find_ends(self, errors: Array) -> Array:
        """Return two rows: the low end of each variable's interval, and the high end."""
        return np.array([[self._find_end(k, side, error) for k, error in enumerate(errors)] for side in (-1, 1)])

    def warnings(self) -> Iterator[str]:
        yield from self._warnings
        if self._lowest_deviance < -1e-3:
            yield "a profile found a better fit, so the estimates are only a local minimum; try other starts"

    def _find_end(self, k: int, side: int, error: float) -> float:
        search = self._best.search
        centre, bound = float(search.best_point[k]), float(search.low[k] if side < 0 else search.high[k])
        if not math.isfinite(error):
            return bound
        # Without scatter, or with less than rounding, the likelihood has no shape to follow.
        if self._best.loss <= 1e-6 * self._estimator.negligible_loss and not self._estimator.model.is_likelihood:
            return centre + side * self._critical_value * error
        noun = "lower" if side < 0 else "upper"
        solved = {centre: (search.best_point, -self._critical_value)}

        def excess(value: float) -> float:
            """Return by how much the root of the deviance passes the critical value. That is nearly linear."""
            if value not in solved:
                accepted = [known for known, (_, found) in solved.items() if found <= 0]
                start = solved[min(accepted, key=lambda known: abs(known - value))][0]
                point, deviance = self._fit_with(k, value, start)
                self._lowest_deviance = min(self._lowest_deviance, deviance)
                solved[value] = point, min(math.sqrt(max(deviance, 0)), _UNDEFINED) - self._critical_value
            return solved[value][1]

        # An estimate that has run off toward infinity has an error that says nothing about the steps to take.
        has_run_off = is_runaway(self._estimator, self._best, self._uncertainty, k)
        inner, step = centre, abs(centre) / 2 if has_run_off else self._critical_value * error / 2
        for expansion in range(_MAX_EXPANSIONS):
            outer = float(np.clip(inner + side * step, search.low[k], search.high[k]))
            if inner * outer < 0 and abs(inner) > _NEAR_ZERO * abs(centre):  # Many models have a pole near 0.
                outer = _NEAR_ZERO * centre
            if excess(outer) > 0:
                tolerances = (1e-300, 1e-6) if has_run_off else (1e-5 * min(error, abs(outer - inner)), 1e-14)
                end = float(scipy.optimize.brentq(excess, inner, outer, (), *tolerances, maxiter=300, disp=False))
                if self._is_doubtful:
                    self._warnings.append(
                        f"the profile of {self._labels[k]} did not converge, so its {noun} limit may be too near"
                    )
                return end
            if outer == bound:
                return bound
            inner, step = outer, step * (1.3 if expansion < 3 else 2.5)
        self._warnings.append(f"the data set no {noun} limit to {self._labels[k]}")
        return bound

    def _fit_with(self, k: int, value: float, start: Array) -> tuple[Array, float]:
        """Return the best point whose variable `k` has this value, and its deviance."""
        estimator, search = self._estimator, self._best.search
        variables, is_held = search.variables, np.arange(len(start)) == k
        start = np.where(is_held, value, start)
        if len(start) == 1:
            with np.errstate(all="ignore"):
                loss = search.evaluate(start).loss
        else:
            lows, highs = (variables.unflatten(np.where(is_held, value, bound)) for bound in (search.low, search.high))
            bounds = {name: (lows[name], highs[name]) for name in lows}
            solution = estimator.try_solve(variables.unflatten(start), bounds, _MAX_ITERATIONS)
            start, loss = (variables.flatten(solution.parameters), solution.loss) if solution else (start, math.inf)
            self._is_doubtful = solution is None or not solution.termination.converged
        return start, estimator.deviance(loss, self._best, self._uncertainty)
