"""Runs a fit, and collects its report."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import quote
from gradwire_engine.fitting.estimation import Estimator, Solution
from gradwire_engine.fitting.model_graph import DERIVED, LOG_LIKELIHOOD, SCATTER, Columns, ModelGraph
from gradwire_engine.fitting.parameters import Parameters
from gradwire_engine.fitting.plots import Plotter
from gradwire_engine.fitting.predictions import Predictor
from gradwire_engine.fitting.profiles import Profiler, is_runaway
from gradwire_engine.fitting.roles import SIGMA
from gradwire_engine.fitting.schemas import Derived, FitReport, Plot, Rival
from gradwire_engine.fitting.validation import check_fit
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Backend
from gradwire_engine.model.queries import forward
from gradwire_engine.solvers.search.fitter import Fitter
from gradwire_engine.solvers.search.inference import predict, summarize
from gradwire_engine.solvers.search.schemas import Covariance

_MAX_NAMED_DIFFERENCES = 4
_LIMITS = "use profile intervals, or add a prior or a bound"


def fit(model: ModelGraph, new_rows: Columns | None, backend: Backend) -> FitReport:
    with model.locating_errors(), np.errstate(all="ignore"):
        parameters = Parameters(model, backend)
        check_fit(parameters)
        estimator = Estimator(parameters)
        return _Reporter(estimator, estimator.estimate()).report(new_rows)


class _Reporter:
    def __init__(self, estimator: Estimator, solutions: list[Solution]) -> None:
        self._estimator, self._model, self._solutions = estimator, estimator.model, solutions
        self._best, self._search = solutions[0], solutions[0].search
        self._uncertainty = self._best.uncertainty()
        self._level = self._model.roles.settings.level
        self._parameters = estimator.parameters
        labels = self._search.variables.labels(self._parameters.groups)
        self._labels = ["the residual SD" if label == SCATTER else label for label in labels]
        self._is_shown = np.array(labels) != SCATTER

    def report(self, new_rows: Columns | None) -> FitReport:
        model, search, uncertainty, settings = self._model, self._search, self._uncertainty, self._model.roles.settings
        point, (errors, undetermined, warnings) = (
            search.best_point,
            summarize(search, uncertainty, self._labels.__getitem__),
        )
        if isinstance(search, Fitter):
            warnings += search.infer().warnings
        ends = point + np.array([[-1], [1]]) * uncertainty.critical_value(self._level) * errors
        if settings.intervals == "profile":
            profiler = Profiler(self._estimator, self._best, uncertainty, self._labels)
            ends = profiler.find_ends(errors)
            warnings += profiler.warnings()
        lows, highs = map(self._by_parameter, ends)
        rivals = self._estimator.find_rivals(self._solutions, uncertainty)
        warnings += [*map(self._describe_rival, rivals), *self._doubts(errors, new_rows)]

        covariance = uncertainty.covariance()[np.ix_(self._is_shown, self._is_shown)]
        deviations = np.sqrt(covariance.diagonal())
        sides = [np.broadcast_arrays(*self._compute(term.left, term.centre)) for term in model.observations]
        observed, fitted = ([np.array(pair[k], float) for pair in sides] for k in (0, 1))
        # An element that no row uses has no estimate, so whatever is computed from it must have none either.
        search.variables.forget({name: self._parameters.is_absent(name) for name in search.variables.names})
        predictor = Predictor(model, self._best, uncertainty)
        return FitReport(
            method=model.method,
            parameters=self._by_parameter(point),
            standard_errors=self._by_parameter(errors, fill=0.0),
            level=self._level,
            intervals={name: np.array([lows[name], highs[name]]) for name in lows},
            p_values=self._by_parameter(uncertainty.p_values(point / errors), fill=math.nan),
            covariance=Covariance(names=np.array(self._labels)[self._is_shown].tolist(), matrix=covariance),
            correlations=covariance / deviations / deviations[:, None],
            derived=self._derive(),
            groups=self._parameters.reported_groups(),
            **self._measure_fit(observed, fitted),
            fitted=_stack(fitted),
            residuals=_stack([y - centre for y, centre in zip(observed, fitted, strict=True)]),
            rows=model.columns.rows,
            columns=model.roles.reported_columns(),
            rivals=[
                Rival(
                    parameters=self._by_parameter(x.search.best_point),
                    deviance=self._estimator.deviance(x.loss, self._best, uncertainty),
                )
                for x in rivals
            ],
            prediction=None if new_rows is None else predictor.predict(new_rows),
            plot=self._plot(predictor, observed, fitted) if settings.plot else None,
            deprecations=list(search.model.graph.warnings) or None,
            undetermined=undetermined,
            warnings=[*warnings, *model.roles.warnings()],
            converged=self._best.termination.converged,
            reason=self._best.termination.reason,
            iterations=search.iterations,
            start_losses=self._estimator.start_losses,
        )

    def _plot(self, predictor: Predictor, observed: list[Array], fitted: list[Array]) -> Plot:
        sigma = self._compute(SIGMA)[0] if self._model.has_sigma else None
        return Plotter(self._model, self._search.model.graph, predictor.band).plot(observed, fitted, sigma)

    def _compute(self, *names: str) -> list[Array]:
        found = forward(self._search.model, names, self._search.feed_at(self._search.best_point))
        return [found[name] for name in names]

    def _by_parameter(self, vector: Array, fill: float | None = None) -> dict[str, Array]:
        """Return an array for each of the model's parameters. A fixed element gets `fill`, or its own value."""
        parameters, free = self._parameters, self._search.variables.unflatten(vector, fill)
        fixed = {name: x if fill is None else np.full(x.shape, fill) for name, x in parameters.values.items()}
        arrays = fixed | {name: np.where(parameters.is_absent(name), math.nan, x) for name, x in free.items()}
        return {name: arrays[name] for name in self._model.roles.parameters}

    def _derive(self) -> dict[str, Derived]:
        names = self._model.roles.derived
        if not names:
            return {}
        band = predict(self._search, self._uncertainty, DERIVED, Feed(), self._level)
        derived, first = {}, 0
        for name in names:
            shape = tuple(map(int, self._search.model.graph[name].shape))
            part = slice(first, first := first + math.prod(shape))
            fields = {field: getattr(band, field)[part].reshape(shape) for field in Derived.model_fields}
            derived[name] = Derived(**fields)
        return derived

    def _measure_fit(self, observed: list[Array], fitted: list[Array]) -> dict[str, Any]:
        """Return the report's measures of the whole fit. They count parameters and weights as R does."""
        model, rank = self._model, self._uncertainty.rank
        sigma = self._compute(SIGMA)[0] if model.has_sigma else np.ones(())
        weights = [np.broadcast_to(sigma**-2.0, y.shape) for y in observed]
        count = sum(y.size for y in observed)
        rss = sum(float(np.sum(w * (y - centre) ** 2)) for y, centre, w in zip(observed, fitted, weights, strict=True))
        total = sum(np.sum(w * (y - np.average(y, weights=w)) ** 2) for y, w in zip(observed, weights, strict=True))
        dof = count - rank + model.has_scatter
        measures: dict[str, Any] = {"rss": rss, "dof": dof, "r_squared": 1 - rss / total if total else math.nan}
        variance = rss / dof if dof > 0 else math.inf
        if model.is_likelihood:
            log_likelihood = float(self._compute(LOG_LIKELIHOOD)[0])
            measures["residual_sd"] = float(self._best.parameters[SCATTER]) if model.has_scatter else None
        else:
            measures |= {
                "residual_sd": math.sqrt(variance),
                "reduced_chi_squared": variance if model.is_absolute else None,
            }
            misfit = rss if model.is_absolute else count * (1 + np.log(rss / count))
            log_likelihood = (sum(np.log(w).sum() for w in weights) - count * math.log(2 * math.pi) - misfit) / 2
            rank += not model.is_absolute
        if model.roles.settings.penalty == "linear" and self._best.termination.converged:
            aic, bic = (penalty * rank - 2 * log_likelihood for penalty in (2, math.log(count)))
            measures |= {"log_likelihood": log_likelihood, "aic": aic, "bic": bic}
        return measures

    def _doubts(self, errors: Array, new_rows: Columns | None) -> Iterator[str]:
        """Yield a warning for each usual way in which a fit that looks right is not what its user meant."""
        model, roles, point = self._model, self._model.roles, self._search.best_point
        for k in np.flatnonzero(errors > 10 * abs(point)).tolist():
            if is_runaway(self._estimator, self._best, self._uncertainty, k):
                yield f"{self._labels[k]} runs off toward infinity, so its estimate and error mean nothing; {_LIMITS}"
        if np.isinf(errors).any() and any(term.density and term.density.is_discrete for term in model.observations):
            yield f"the data may be separated, so that the best estimates are infinite; {_LIMITS}"
        for name in roles.predictors if not self._best.termination.converged else ():
            x = model.columns.numbers.get(name, np.zeros(1))
            if abs(x.mean()) > 1000 * np.ptp(x) > 0:
                yield f"{quote(roles.titles[name])} has a large offset; subtract it in the formula"
        yield from model.doubts(self._search.model.graph, is_predicting=new_rows is not None)

    def _describe_rival(self, rival: Solution) -> str:
        differing = np.flatnonzero(self._estimator.differences(rival, self._best, self._uncertainty))
        values = ", ".join(
            f"{self._labels[k]} = {rival.search.best_point[k]:.6g}" for k in differing[:_MAX_NAMED_DIFFERENCES]
        )
        return f"a rival minimum fits as well, at {values}; choose between the minima with a start or with bounds"


def _stack(arrays: list[Array]) -> Array:
    return arrays[0] if len(arrays) == 1 else np.array(np.broadcast_arrays(*arrays))
