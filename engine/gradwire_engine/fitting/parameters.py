"""A model's parameters: their shapes, their given starts, their bounds, and the graph that holds them."""

import math
from collections.abc import Mapping

import numpy as np

from gradwire_engine.core.arrays import read_array
from gradwire_engine.core.caching import cached_property
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, errors_at, quote
from gradwire_engine.core.sizes import shape_error
from gradwire_engine.fitting.model_graph import RESIDUALS, SCATTER, ModelGraph
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Backend, Model
from gradwire_engine.model.queries import forward, used_parameters
from gradwire_engine.solvers.search.residuals import ResidualsQuery
from gradwire_engine.solvers.search.variables import Variables, read_bounds


class Parameters:
    def __init__(self, model: ModelGraph, backend: Backend) -> None:
        self.model = model
        roles, settings = model.roles, model.roles.settings
        fixed = settings.fixed if isinstance(settings.fixed, Mapping) else {}
        if both := fixed.keys() & settings.start.keys():
            raise GraphError(f"{quote(min(both))} has a value both in start and in fixed")
        self.groups = {name: [list(model.columns.labels[c]) for c in columns] for name, columns in roles.groups.items()}
        """The labels along the leading axes of each parameter by groups."""
        given = {name: _first_point(name, x) for name, x in settings.starts.items()} | {**settings.start, **fixed}
        names = [*roles.parameters, *[SCATTER] * model.has_scatter]
        self.values = {name: self._read_start(name, given.get(name, 1.0)) for name in names}
        """Every parameter's start. It is 1 if the caller gave none."""
        self.without_start = [name for name in names if name not in given]
        self.free = [name for name in names if name not in settings.fixed]
        self.engine = Model(model.build(self.values), backend=backend)
        self.bounds = {name: self._find_bounds(name) for name in self.free}
        self.variables = Variables({name: self.values[name] for name in self.free}, self.bounds)

    def compute(self, node: str, values: Mapping[str, Array] = {}) -> Array:
        """Return a node's value at the starts, or with these values in their place."""
        return forward(self.engine, [node], Feed(inputs=self.engine.graph.read_values(values)))[node]

    @cached_property
    def is_linear(self) -> Array:
        """A mask over all elements of the free parameters, of those that least squares can solve for exactly."""
        names, is_free = self.variables.names, self.variables.is_free
        if self.model.is_likelihood:
            return np.zeros_like(is_free)
        return ResidualsQuery(RESIDUALS, names, ()).find_linear_elements(self.engine, Feed(), is_free)

    def is_absent(self, name: str) -> Array:
        """Return a mask of the elements of a parameter by groups that no row uses."""
        is_absent = np.full(self.values[name].shape, name in self.groups)
        if name in self.groups:
            is_absent[tuple(self.model.columns.codes[column] for column in self.model.roles.groups[name])] = False
        return is_absent

    def is_unknowable(self, name: str) -> Array:
        """Like `is_absent`, except that a prior gives an element a posterior."""
        has_prior = any(prior.left.texts == [name] for prior in self.model.roles.priors)
        return self.is_absent(name) & (not (has_prior and self.model.is_posterior))

    def reported_groups(self) -> dict[str, list[str] | list[list[str]]]:
        return {name: axes if len(axes) > 1 else axes[0] for name, axes in self.groups.items()}

    def _read_start(self, name: str, value: object) -> Array:
        """A single number is repeated for each group. With one group, a start may also be given by label."""
        if isinstance(value, Mapping) and len(self.groups.get(name, ())) == 1 and "dtype" not in value:
            if value.keys() != set(labels := self.groups[name][0]):
                raise shape_error(f"{quote(name)} needs a start for each of {quote(labels)}, got {quote(list(value))}")
            value = [value[label] for label in labels]
        with errors_at(name):
            start = read_array(value, "float64")
        shape = tuple(map(len, self.groups.get(name, ())))
        if start.ndim and start.shape[: len(shape)] != shape:
            listed = " by ".join(map(quote, self.groups[name]))
            raise shape_error(f"{quote(name)} needs one start, or one for each of {listed}, got {len(start)}")
        return start if start.ndim else np.full(shape, start)

    def _find_bounds(self, name: str) -> tuple[Array, Array]:
        """Combine the caller's bounds with the priors' supports. An element that no row uses is held at its start."""
        roles, start = self.model.roles, self.values[name]
        given = roles.settings.bounds.get(name, (0 if name == SCATTER else None, None))
        low, high = read_bounds(name, start.shape, given).reshape(2, *start.shape)
        for term, prior in zip(self.model.priors, roles.priors, strict=True):
            if term.density and prior.left.texts == [name]:
                first, last = (self._support_end(term.arguments, end) for end in term.density.support)
                low, high = np.fmax(low, first), np.fmin(high, last)
                if (low > high).any():
                    raise prior.left.error(f"the bounds of {quote(name)} leave nothing of its prior's support")
        is_absent, held = self.is_unknowable(name), start.clip(low, high)
        return np.where(is_absent, held, low), np.where(is_absent, held, high)

    def _support_end(self, arguments: Mapping[str, str], end: float | str) -> Array | float:
        """Return NaN for an end that depends on what is being fitted."""
        return self.compute_if_known(arguments[end]) if isinstance(end, str) else end

    def compute_if_known(self, node: str) -> Array | float:
        """Return a node's value, or NaN if that depends on what is being fitted."""
        return math.nan if set(used_parameters(self.engine.graph, node)).intersection(self.free) else self.compute(node)


def _first_point(name: str, starts: object) -> Array:
    with errors_at(name):
        points = read_array(starts, "float64")
        if not points.ndim or not len(points):
            raise shape_error("in starts it needs one more leading axis, with at least one start")
    return np.asarray(points[0])
