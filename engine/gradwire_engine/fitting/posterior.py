"""Samples the posterior of a model that is written as text, and collects its report."""

import math
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import NonFiniteError, quote
from gradwire_engine.core.memory import copy_array
from gradwire_engine.fitting.model_graph import LOG_POSTERIOR, SCATTER, Columns, ModelGraph, Term
from gradwire_engine.fitting.parameters import Parameters
from gradwire_engine.fitting.plots import Plotter
from gradwire_engine.fitting.population import Minimum
from gradwire_engine.fitting.predictions import knows_scatter, stack_bands
from gradwire_engine.fitting.roles import SIGMA
from gradwire_engine.fitting.schemas import FitPrediction, Plot, PosteriorOptions, PosteriorReport
from gradwire_engine.fitting.starts import find_starts
from gradwire_engine.fitting.validation import check_fit
from gradwire_engine.model.model import Backend
from gradwire_engine.model.queries import used_parameters
from gradwire_engine.solvers.sample import Marginal, Sample, SamplerOptions
from gradwire_engine.solvers.sampling.sampler import Sampler
from gradwire_engine.solvers.search.schemas import label_element

_RIVAL_MARGIN = 3.0
"""Another mode is reported if its log density is within this of the best."""
_MAX_PLOTTED_VALUES = 2 * 10**7


def sample(model: ModelGraph, new_rows: Columns | None, options: PosteriorOptions, backend: Backend) -> PosteriorReport:
    with model.locating_errors(), np.errstate(all="ignore"):
        parameters = Parameters(model, backend)
        check_fit(parameters)
        return _Posterior(parameters, options).report(new_rows)


class _Posterior:
    def __init__(self, parameters: Parameters, options: PosteriorOptions) -> None:
        self._parameters, self._model, self._options = parameters, parameters.model, options
        model, graph = self._model, parameters.engine.graph
        # A hierarchy's density is highest where its groups' spread is 0, which is the worst place to start.
        in_priors = used_parameters(graph, *(x for term in model.priors for x in term.arguments.values()))
        self._is_hierarchical = not set(in_priors).isdisjoint(parameters.free)
        self._modes = find_starts(parameters, by_least_squares_alone=self._is_hierarchical) or [Minimum(0, {})]
        self._seed = secrets.randbits(31) if options.seed is None else options.seed
        fields = {name: getattr(options, name) for name in SamplerOptions.model_fields}
        fields |= {"log_density": LOG_POSTERIOR, "wrt": parameters.free, "bounds": parameters.bounds}
        fields |= {"outputs": model.roles.derived, "inputs": self._modes[0].parameters, "seed": self._seed}
        try:
            self._sampler = Sampler(parameters.engine, Sample.read(fields))
        except NonFiniteError as error:
            error.detail = "; ".join([f"{error.detail} where the chains start; give a start", *self._moving_supports()])
            raise
        self._sampler.label = lambda name, index: label_element(
            self._name(name), index, parameters.groups.get(name, ())
        )

    def _name(self, node: str) -> str:
        return "residual_sd" if node == SCATTER and "residual_sd" not in self._parameters.engine.graph.tensors else node

    def report(self, new_rows: Columns | None) -> PosteriorReport:
        model, parameters, roles = self._model, self._parameters, self._model.roles
        result, _, drawn = self._sampler.run(nullcontext, lambda: None)
        assert drawn is not None
        level, with_prior = roles.settings.level, {x for prior in roles.priors for x in roles.reach(prior.left)}
        draws = {self._name(name): self._hide_absent(name, x) for name, x in drawn.draws.items()}
        summary = {
            self._name(name): Marginal(**{field: self._hide_absent(name, x) for field, x in marginal})
            for name, marginal in result.summary.items()
        }
        bands = [] if new_rows is None else [self._predict(term, new_rows, drawn.draws) for term in model.observations]
        missed = self._missed_modes(drawn.draws)
        fields: dict[str, Any] = dict(result) | {
            "converged": result.converged and not missed,
            "summary": summary,
            "warnings": [*result.warnings, *missed, *self._doubts(new_rows)],
        }
        fields |= {"draws": draws, "statistics": drawn.statistics} if self._options.return_draws else {}
        return PosteriorReport(
            **fields,
            seed=self._seed,
            level=level,
            intervals={name: _central_interval(x.reshape(-1, *x.shape[2:]), level) for name, x in draws.items()},
            flat_priors=[name for name in parameters.free if name not in with_prior and name != SCATTER],
            groups=parameters.reported_groups(),
            rows=model.columns.rows,
            columns=roles.reported_columns(),
            prediction=stack_bands(bands) if bands else None,
            plot=self._plot(drawn.draws) if roles.settings.plot else None,
            deprecations=list(parameters.engine.graph.warnings) or None,
        )

    def _hide_absent(self, name: str, x: Array) -> Array:
        """An element that no row uses, and that has no prior, has no posterior."""
        return np.where(self._parameters.is_unknowable(name), math.nan, x) if name in self._parameters.groups else x

    def _at_draws(
        self, nodes: Sequence[str], columns: Columns, draws: Mapping[str, Array], every: int = 1
    ) -> dict[str, Array]:
        inputs = self._parameters.engine.graph.read_values(self._model.inputs(columns))
        values = {name: copy_array(np.concatenate(draws[name])[::every]) for name in self._parameters.free}
        return self._sampler.target.compute(list(dict.fromkeys(nodes)), values, self._sampler.seed, inputs)

    def _band(self, curves: Array) -> FitPrediction:
        level = self._model.roles.settings.level
        lower, upper = _central_interval(curves, level)
        return FitPrediction(
            value=curves.mean(axis=0), standard_error=curves.std(axis=0), lower=lower, upper=upper, level=level
        )

    def _plot(self, draws: Mapping[str, Array]) -> Plot:
        """A curve is the posterior mean. With many rows, it comes from some evenly spaced draws."""
        model, count = self._model, self._options.chains * self._options.draws

        def compute(node: str, columns: Columns, most: int = count) -> Array:
            kept = max(1, min(most, _MAX_PLOTTED_VALUES // columns.rows))
            return self._at_draws([node], columns, draws, math.ceil(count / kept))[node]

        observed = [compute(term.left, model.columns, 1)[0].astype(float) for term in model.observations]
        centres = (compute(term.centre, model.columns).mean(axis=0) for term in model.observations)
        fitted = [np.broadcast_arrays(centre, y)[0] for centre, y in zip(centres, observed, strict=True)]
        sigma = compute(SIGMA, model.columns).mean(axis=0) if model.has_sigma else None
        plotter = Plotter(model, self._parameters.engine.graph, lambda term, at: self._band(compute(term.centre, at)))
        return plotter.plot(observed, fitted, sigma)

    def _predict(self, term: Term, columns: Columns, draws: Mapping[str, Array]) -> FitPrediction:
        """The band for new observations comes from one simulated observation for each draw."""
        model, sampler, level = self._model, self._sampler, self._model.roles.settings.level
        assert term.density is not None
        is_simulated = term.density.distribution is not None and knows_scatter(model, columns)
        arguments = list(term.arguments.values()) if is_simulated else []
        found = self._at_draws([term.centre, *arguments], columns, draws)
        band = self._band(found[term.centre])
        if not (is_simulated and term.density.distribution):
            return band
        from scipy import stats  # It takes a third of a second to load.

        rank = max(found[name].ndim for name in arguments)
        aligned = [np.expand_dims(found[name], tuple(range(1, 1 + rank - found[name].ndim))) for name in arguments]
        shape = np.broadcast_shapes(*(x.shape for x in aligned))
        new = term.density.distribution(stats, *aligned).ppf(np.random.default_rng(sampler.seed).random(shape))
        lower, upper = _central_interval(new, level, is_discrete=term.density.is_discrete)
        return band.model_copy(update={"new_lower": lower, "new_upper": upper})

    def _moving_supports(self) -> Iterator[str]:
        roles = self._model.roles
        for prior, term in zip(roles.priors, self._model.priors, strict=True):
            ends = [term.arguments[end] for end in term.density.support if isinstance(end, str)] if term.density else []
            if any(np.isnan(self._parameters.compute_if_known(end)).any() for end in ends):
                yield (
                    f"the support of {quote(roles.title(prior.left))} depends on other parameters, so steps across its "
                    "end fail; write it as low + (high - low) * u, with u ~ uniform(0, 1)"
                )

    def _missed_modes(self, draws: Mapping[str, Array]) -> list[str]:
        best, *others = self._modes
        for mode in others if not self._is_hierarchical else ():
            if mode.loss <= best.loss + _RIVAL_MARGIN and (missed := _outside(mode.parameters, draws)):
                return [f"the chains never reached a mode of about equal height at {missed}; exclude one by bounds"]
        return []

    def _doubts(self, new_rows: Columns | None) -> Iterator[str]:
        roles = self._model.roles
        for prior in roles.priors:
            if prior.left.texts[0] not in roles.parameters or prior.left.texts[1:2] not in ([], ["["]):
                yield (
                    f"the prior on {quote(roles.title(prior.left))} multiplies the density with no Jacobian; to give a "
                    "quantity a distribution, make it the parameter and define the others from it"
                )
        yield from self._moving_supports()
        yield from self._model.doubts(self._parameters.engine.graph, is_predicting=new_rows is not None)
        yield from roles.warnings()


def _outside(point: Mapping[str, Array], draws: Mapping[str, Array]) -> str:
    """Describe the elements of a point that lie far outside the range of their draws."""
    found = []
    for name, x in point.items():
        low, high = draws[name].min(axis=(0, 1)), draws[name].max(axis=(0, 1))
        indices: Sequence[list[int]] = np.argwhere(np.maximum(low - x, x - high) > (high - low) / 4).tolist()
        found += [f"{label_element(name, index)} = {x[*index]:.6g}" for index in indices]
    return ", ".join(found[:4])


def _central_interval(draws: Array, level: float, *, is_discrete: bool = False) -> Array:
    ends = [(1 - level) / 2, (1 + level) / 2]
    return np.asarray(np.quantile(draws.astype(float), ends, axis=0, method="nearest" if is_discrete else "linear"))
