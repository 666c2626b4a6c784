"""Finds starting values, on a smaller form of the problem if it has many rows or many groups."""

from collections.abc import Sequence

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.fitting.candidates import Analysis
from gradwire_engine.fitting.model_graph import RESIDUALS, ModelGraph, pooled_node
from gradwire_engine.fitting.parameters import Parameters
from gradwire_engine.fitting.population import Minimum, Population
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import used_parameters
from gradwire_engine.solvers.search.optimality import SEED
from gradwire_engine.solvers.search.residuals import ResidualsQuery
from gradwire_engine.solvers.search.variables import Variables

MAX_SEARCHED_ROWS = 2000
_EXTREME_ROWS = 20
_MAX_SEPARATE_ELEMENTS = 24
"""With more elements than this, all groups get the same start."""
_SEEDS, _MIRRORED_SEEDS = 3, 8


def find_starts(parameters: Parameters, *, by_least_squares_alone: bool = False) -> list[Minimum]:
    """Return none if the solver needs no more starts, or if the model is nowhere finite, which it will explain."""
    variables = parameters.variables
    is_settled = parameters.is_linear | ~variables.is_free
    if all(is_settled[variables.slices[name]].all() for name in parameters.without_start):
        return []
    return _StartSearch(parameters).run(by_least_squares_alone)


class _StartSearch:
    def __init__(self, parameters: Parameters) -> None:
        self._parameters, variables, unknown = parameters, parameters.variables, parameters.without_start
        values = parameters.values | variables.unflatten(variables.start)
        is_large = len(variables.is_free) > _MAX_SEPARATE_ELEMENTS
        self._pooled = [name for name in unknown if is_large and name in parameters.groups]
        searched = [name for name in parameters.free if not is_large or name in unknown or not values[name].ndim]
        self._nodes = {name: pooled_node(name) if name in self._pooled else name for name in searched}
        """The node that is searched for in place of each parameter."""
        self._model = _thin_rows(parameters)
        graph = self._model.build(values, pooled=self._pooled, is_rough=True)
        # The blocks of candidates are too small to be worth sending to a cluster's workers.
        self._engine = Model(graph, backend=parameters.engine.backend._replace(executor=None))

    def run(self, by_least_squares_alone: bool) -> list[Minimum]:
        """Least squares comes first even for a likelihood, because it can solve for the linear parameters."""
        in_residuals = used_parameters(self._engine.graph, RESIDUALS)
        minima = self._search([name for name, node in self._nodes.items() if node in in_residuals], None)
        if self._model.is_likelihood and not by_least_squares_alone:
            seeds = minima[:_SEEDS]
            if minima and self._model.priors and self._model.is_posterior:
                # Least squares counts a mirror image as the same minimum, but priors may tell the two apart.
                loss, best = minima[0]
                seeds += [Minimum(loss, {**best, name: -x}) for name, x in best.items() if not x.ndim][:_MIRRORED_SEEDS]
            minima = self._search(list(self._nodes), seeds)
        shapes, names = self._parameters.variables.shapes, {node: name for name, node in self._nodes.items()}
        return [
            Minimum(loss, {names[node]: np.broadcast_to(x, shapes[names[node]]) for node, x in found.items()})
            for loss, found in minima
        ]

    def _search(self, names: Sequence[str], seeds: Sequence[Minimum] | None) -> list[Minimum]:
        """Minimise the sum of squares, or from these seeds the likelihood."""
        bounds = {self._nodes[name]: self._bounds_of(name) for name in names}
        if not any((low < high).any() for low, high in bounds.values()):
            return []
        variables, settings = Variables(self._engine.read(list(bounds)), bounds), self._model.roles.settings
        query = ResidualsQuery(RESIDUALS, variables.names, (), settings.penalty, settings.penalty_scale)
        drawn = [self._nodes[name] for name in names if name in self._parameters.without_start]
        analysis = Analysis(self._model, self._engine.graph, variables.names)
        population = Population(self._engine, analysis, variables, drawn, query if seeds is None else None)
        return population.search([seed.parameters for seed in seeds or ()])

    def _bounds_of(self, name: str) -> tuple[Array, Array]:
        low, high = self._parameters.bounds[name]
        return (np.asarray(low.min()), np.asarray(high.max())) if name in self._pooled else (low, high)


def _thin_rows(parameters: Parameters) -> ModelGraph:
    """Return the model on a sample of many rows, unless a row's value depends on others, as through `mean(x)`."""
    model, count = parameters.model, parameters.model.columns.rows
    if count <= MAX_SEARCHED_ROWS or not model.has_independent_rows(parameters.engine.graph):
        return model
    # A narrow peak may lie between the random rows, so the most extreme ones are added.
    order = np.argsort(np.resize(parameters.compute(model.observations[0].left).T, count), kind="stable")
    lowest, middle, highest = np.split(order, [_EXTREME_ROWS, -_EXTREME_ROWS])
    sample = np.random.default_rng(SEED).choice(middle, MAX_SEARCHED_ROWS - 2 * _EXTREME_ROWS, replace=False)
    return model.on_rows(np.sort([*lowest, *sample, *highest]))
