"""The mapping between a model's parameters and the flat vector that an optimisation method works on."""

import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from gradwire_engine.core.arrays import read_array
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, attach_node, errors_at, unknown_name_error
from gradwire_engine.core.leaves import Parameter
from gradwire_engine.core.sizes import format_shape, shape_error
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import resolve_wrt, used_parameters
from gradwire_engine.solvers.search.schemas import label_element


class Variables:
    """The free elements of some parameters, as one float64 vector. An element whose two bounds are equal is fixed."""

    def __init__(self, parameters: Mapping[str, Array], bounds: Mapping[str, tuple[object, object]]) -> None:
        """`parameters` holds the starting values, and `bounds` is the request's field of that name."""
        self.names = tuple(parameters)
        self.shapes = {name: x.shape for name, x in parameters.items()}
        ends = itertools.pairwise(itertools.accumulate(map(math.prod, self.shapes.values()), initial=0))
        self.slices = {name: slice(*pair) for name, pair in zip(self.names, ends, strict=True)}
        """Where each parameter lies among all the elements."""
        if unknown := bounds.keys() - parameters.keys():
            raise unknown_name_error("parameter", unknown.pop(), self.names)
        limits = [read_bounds(name, shape, bounds.get(name, (None, None))) for name, shape in self.shapes.items()]
        low, high = self.all_bounds = np.concatenate([np.empty((2, 0)), *limits], axis=1)
        self.is_free: Array = low < high
        """A mask over all the parameters' elements, flattened and concatenated."""
        if not self.is_free.any():
            raise GraphError("there is no parameter to solve for", code="no_parameters")
        self._free_elements = np.flatnonzero(self.is_free)
        self.all_elements = self._concatenate(parameters).clip(low, high)
        self.start: Array = self.all_elements[self.is_free]
        self.low: Array = low[self.is_free]
        self.high: Array = high[self.is_free]
        self.eps = max(float(np.finfo(x.dtype).eps) for x in parameters.values())
        """The machine epsilon of the least precise parameter."""

    def flatten(self, arrays: Mapping[str, Array]) -> Array:
        """Return the free elements of arrays that are shaped like the parameters."""
        return np.asarray(self._concatenate(arrays)[self.is_free])

    def unflatten(self, vector: Array, fill: float | None = None) -> dict[str, Array]:
        """Return a float64 array for each parameter. A fixed element gets `fill`, or by default its own value."""
        elements = self.all_elements.copy() if fill is None else np.full_like(self.all_elements, fill)
        elements[self.is_free] = vector
        return {name: elements[part].reshape(self.shapes[name]) for name, part in self.slices.items()}

    def unflatten_batch(self, points: Array) -> dict[str, Array]:
        """Like `unflatten`, for each row of a matrix."""
        elements = np.tile(self.all_elements, (len(points), 1))
        elements[:, self.is_free] = points
        return {name: elements[:, part].reshape(-1, *self.shapes[name]) for name, part in self.slices.items()}

    def forget(self, masks: Mapping[str, Array]) -> None:
        """Make NaN of the fixed elements in these masks."""
        self.all_elements[self._concatenate(masks) > 0] = math.nan

    def labels(self, groups: Mapping[str, Sequence[Sequence[str]]] = {}) -> list[str]:
        """Return a name for each variable, such as `k` or `w[0]`. `groups` has labels for some leading axes."""
        labels = (
            label_element(name, index, groups.get(name, ()))
            for name, shape in self.shapes.items()
            for index in np.ndindex(shape)
        )
        return list(itertools.compress(labels, self.is_free))

    def label(self, variable: int) -> str:
        """Return one of the `labels`, without the cost of all."""
        element = int(self._free_elements[variable])
        name = next(name for name, part in self.slices.items() if element < part.stop)
        return label_element(name, [*map(int, np.unravel_index(element - self.slices[name].start, self.shapes[name]))])

    def _concatenate(self, arrays: Mapping[str, Array]) -> Array:
        return np.concatenate([np.asarray(arrays[name], float).ravel() for name in self.names])


def read_start(model: Model, feed: Feed, wrt: Sequence[str] | None, nodes: Sequence[str]) -> dict[str, Array]:
    """Return the starting value of each parameter in `wrt`, or by default of those that the nodes use."""
    graph = model.graph
    names = used_parameters(graph, *nodes) if wrt is None else resolve_wrt(graph, wrt)
    for name in names:
        if not isinstance(graph[name].node.op, Parameter):
            raise attach_node(name, GraphError("only a parameter can be solved for", code="not_trainable"))
    return {name: feed.inputs.get(name, model.tensors[name]) for name in names}


def read_bounds(name: str, shape: tuple[int, ...], pair: tuple[object, object]) -> Array:
    """Return two rows: the low bound of each of a parameter's elements, and the high bound."""
    with errors_at(name):
        low = read_array(-math.inf if _is_null(pair[0]) else pair[0], "float64")
        high = read_array(math.inf if _is_null(pair[1]) else pair[1], "float64")
        if any(bound.shape not in ((), shape) for bound in (low, high)):
            raise shape_error(
                f"a bound is a number or has shape {format_shape(shape)}, got {format_shape(low.shape)} and "
                f"{format_shape(high.shape)}"
            )
        if not (low <= high).all():
            raise GraphError(f"its low bound must not lie above its high one, got {low.tolist()} and {high.tolist()}")
    return np.array([np.broadcast_to(bound, shape).ravel() for bound in (low, high)])


def _is_null(bound: object) -> bool:
    """R writes its NULL as {}, and MATLAB writes it as []."""
    return bound is None or (isinstance(bound, list | dict) and not bound)
