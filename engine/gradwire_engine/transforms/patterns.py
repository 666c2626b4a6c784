"""Finds from a graph which entries of a Jacobian can be other than zero.

The pass reads the graph of a directional derivative, so it follows custom rules and `stop_gradient` by itself. Each
element that depends on the direction is a vertex, with an edge to each element that it is computed from. A tensor is
an array of vertices, so a view or a function of one argument adds none. The pattern is then what reaches what.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from gradwire_engine.core.context import current_context, safepoint
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import LimitError
from gradwire_engine.core.memory import MemoryReservation
from gradwire_engine.core.sizes import concrete_shape
from gradwire_engine.core.tensor import Node, Tensor, toposort
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives.base import Placeholder, Primitive, new_variable
from gradwire_engine.primitives.function import close, types_of
from gradwire_engine.primitives.indexing import Gather, Scatter
from gradwire_engine.primitives.layout import Assemble, Permute, Reshape, Window
from gradwire_engine.primitives.reduction import Correlate, MatMul, Reduce
from gradwire_engine.sparsity.reachability import Pattern, reachable_sources
from gradwire_engine.transforms.jacobians import count_elements, directional_derivative, flatten_all, unflatten_as
from gradwire_engine.transforms.loop_flattening import Activity, LoopFlattener, Value, result_activities
from gradwire_engine.transforms.simplify import simplify

Vertices: TypeAlias = Array
"""The vertex of each element of a tensor, or `_NONE` for an element that does not depend on the direction."""

_NONE = -1
_BYTES_PER_EDGE = _BYTES_PER_ENTRY = 48
"""With the working memory of the search, and of the colouring that follows it."""
_MAX_PRODUCT_EDGES = 1 << 24


class PatternFinder:
    """The analysis of one Jacobian. Its pattern may depend on data, such as indices, which the caller computes."""

    def __init__(self, y: Tensor, inputs: Sequence[Tensor], is_data: Callable[[Hashable], bool]) -> None:
        """`is_data` says whether the placeholder with a certain slot holds data, whose values may be used."""
        self._direction = direction = new_variable(flatten_all(inputs))
        tangent = flatten_all([directional_derivative(y, inputs, unflatten_as(direction, inputs))])
        function, placeholders = close((), simplify([tangent]), hoist="none", since=0)
        activities = {
            x: Activity.KNOWN if is_data(x.node.op_as(Placeholder).slot) else Activity.PASSIVE for x in placeholders
        }
        activities[direction] = Activity.ACTIVE
        self._flattener = flattener = LoopFlattener()
        ((self._tangent, _),) = flattener.inline(function, [Value(x, activities[x]) for x in placeholders])
        activities |= {link.variable: Activity.ACTIVE for link in flattener.links}

        self._nodes: list[Node] = []
        """The active nodes, inputs first."""
        self.wanted: dict[Tensor, Tensor] = {}
        """For each known tensor that narrows the pattern, the form in which `find` takes its value."""
        for node in toposort([self._tangent, *(link.source for link in flattener.links)]):
            if isinstance(node.op, Placeholder):
                activities.setdefault(node.outputs[0], Activity.PASSIVE)
                continue
            found = result_activities(
                node.op_as(Primitive), [activities[x] for x in node.inputs], types_of(node.outputs)
            )
            activities.update(zip(node.outputs, found, strict=True))
            if Activity.ACTIVE in found:
                self._nodes.append(node)
                for x in _selectors(node):
                    if activities[x] is Activity.KNOWN and x not in self.wanted:
                        self.wanted[x] = x if isinstance(node.op, Gather | Scatter) else e.cast(x, "bool")

    def find(self, values: Mapping[Tensor, Array], max_entries: int = 2**62) -> Pattern:
        """Return the pattern, given any of the `wanted` values. Raise `LimitError` if it is not sparse enough."""
        with MemoryReservation() as reservation:
            graph = _ElementGraph(values, reservation)
            links = self._flattener.links
            vertices = {x: graph.new_vertices(x) for x in (self._direction, *(link.variable for link in links))}
            uses = Counter([self._tangent, *(x for link in links for x in link)])
            uses.update(x for node in self._nodes for x in node.inputs)
            for node in self._nodes:
                safepoint()
                if (result := graph.apply(node, [vertices.get(x) for x in node.inputs])) is not None:
                    vertices[node.outputs[0]] = result
                uses.subtract(node.inputs)
                for x in node.inputs:
                    if not uses[x]:
                        vertices.pop(x, None)
            for variable, source in links:
                graph.add_edges(vertices[variable], vertices.get(source, np.array(_NONE)))
            rows = np.broadcast_to(vertices.get(self._tangent, _NONE), concrete_shape(self._tangent.shape))
            return graph.reach(rows, count_elements(self._direction), self._flattener.has_cycles, max_entries)


def _selectors(node: Node) -> Sequence[Tensor]:
    """Return the inputs whose values decide which elements of the others are used.

    A vector's zeros do not count. They are usually accidents, such as a time of 0 or multipliers that start at 0.
    """
    if isinstance(node.op, Gather | Scatter):
        return node.inputs[1:]
    if node.op is e.where:
        return node.inputs[:1]
    if isinstance(node.op, MatMul) or node.op in (e.multiply, e.chain):
        return [x for x in node.inputs if sum(size != 1 for size in x.shape) > 1]
    return ()


class _ElementGraph:
    """The vertices and edges so far, and each primitive's rule for adding to them."""

    def __init__(self, values: Mapping[Tensor, Array], reservation: MemoryReservation) -> None:
        self._values, self._reservation = values, reservation
        self._count = 0
        self._tails: list[Array] = [np.empty(0, np.int64)]
        self._heads: list[Array] = [np.empty(0, np.int64)]
        self._bytes_left = current_context().limits.tensor_bytes

    def new_vertices(self, like: Tensor) -> Vertices:
        return self._add_vertices(count_elements(like)).reshape(concrete_shape(like.shape))

    def add_edges(self, tails: Vertices, heads: Vertices) -> None:
        tails, heads = np.broadcast_arrays(tails, heads)
        is_edge = heads != _NONE
        self._reserve(int(np.count_nonzero(is_edge)))
        self._tails.append(tails[is_edge])
        self._heads.append(heads[is_edge])

    def reach(self, rows: Vertices, columns: int, has_cycles: bool, max_entries: int) -> Pattern:
        targets = np.where(rows == _NONE, self._add_vertices(1), rows)
        tails, heads = np.concatenate(self._tails), np.concatenate(self._heads)
        limit = min(max_entries, self._bytes_left // _BYTES_PER_ENTRY)
        pattern = reachable_sources(
            tails, heads, self._count, columns, targets, has_cycles=has_cycles, max_entries=limit
        )
        if pattern is None:
            raise _too_dense(f"more than {limit:,} of its entries can be other than zero")
        return pattern

    def apply(self, node: Node, inputs: Sequence[Vertices | None]) -> Vertices | None:
        """Return the vertices of a node's result. None stands for a tensor that has none."""
        op, shape = node.op, concrete_shape(node.outputs[0].shape)
        given = [(k, x) for k, x in enumerate(inputs) if x is not None and x.size]
        if not given or 0 in shape:
            return None
        self._check_size(math.prod(shape))
        if isinstance(op, Assemble):
            numbers = _number(shape)
            positions = np.concatenate([op.windows[k].select(numbers).ravel() for k, _ in given])
            return self._collect(shape, positions, np.concatenate([x.ravel() for _, x in given]))
        first, *others = (np.broadcast_to(self._contribution(node, k, x), shape) for k, x in given)
        for other in others:
            first = self._join(first, other)
        return first

    def _contribution(self, node: Node, position: int, x: Vertices) -> Vertices:
        """Return what the result gets from one input, in a shape that broadcasts to the result's."""
        shape = concrete_shape(node.outputs[0].shape)
        selectors = [self._values[y] for y in _selectors(node) if y in self._values]
        selector = selectors[0] if selectors else None
        match node.op:
            case Reshape():
                return x.reshape(shape)
            case Permute(axes):
                return x.transpose(axes)
            case Window() as window:
                return window.select(x)
            case Reduce(axes=axes):
                return self._reduce(x, axes)
            case Gather() | Scatter() if selector is None:
                return self._reduce(x, (1,))
            case Gather() if selector is not None:
                return np.take_along_axis(x, selector[..., None], axis=1)
            case Scatter() if selector is not None:
                return self._collect(shape, np.take_along_axis(_number(shape), selector[..., None], axis=1), x)
            case MatMul() if position == 0:
                return self._multiply(x, selector)
            case MatMul():
                return self._multiply(x.mT, None if selector is None else selector.mT).mT
            case Correlate() if position == 0:
                windows = np.lib.stride_tricks.sliding_window_view(x, x.shape[-1] - shape[-1] + 1, axis=-1)
                return self._reduce(windows, (x.ndim,))[..., 0]
            case Correlate():
                return self._reduce(x, (x.ndim - 1,))
        if selector is None:
            return x
        return np.where(~selector if node.op is e.where and position == 2 else selector, x, _NONE)

    def _multiply(self, x: Vertices, is_nonzero: Array | None) -> Vertices:
        """Return the vertices of `x @ matrix`, given which elements of the matrix are not zero if that is known."""
        if is_nonzero is not None:
            is_nonzero = np.asarray(is_nonzero.any(axis=tuple(range(is_nonzero.ndim - 2))))
            edges = x[..., 0].size * np.count_nonzero(is_nonzero)
            if edges <= _MAX_PRODUCT_EDGES and not is_nonzero.all():
                inner, columns = is_nonzero.nonzero()
                shape = (*x.shape[:-1], is_nonzero.shape[1])
                return self._collect(shape, _number(shape)[..., columns], x[..., inner])
        return self._reduce(x, (x.ndim - 1,))

    def _reduce(self, x: Vertices, axes: tuple[int, ...]) -> Vertices:
        self._check_size(x.size)
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
        return self._collect(shape, np.broadcast_to(_number(shape), x.shape), x)

    def _collect(self, shape: tuple[int, ...], positions: Array, x: Vertices) -> Vertices:
        """Return a tensor in which each element depends on the elements of `x` that have its flat position."""
        is_used = x != _NONE
        positions, x = positions[is_used], x[is_used]
        result = np.full(math.prod(shape), _NONE)
        result[positions] = x
        is_joined = np.zeros(len(result), bool)
        is_joined[positions[result[positions] != x]] = True
        if count := int(np.count_nonzero(is_joined)):
            result[is_joined] = self._add_vertices(count)
            self.add_edges(result[positions], np.where(is_joined[positions], x, _NONE))
        return result.reshape(shape)

    def _join(self, a: Vertices, b: Vertices) -> Vertices:
        result = np.asarray(np.maximum(a, b))
        is_joined = (a != b) & (np.minimum(a, b) != _NONE)
        if count := int(np.count_nonzero(is_joined)):
            result[is_joined] = new = self._add_vertices(count)
            self.add_edges(new, a[is_joined])
            self.add_edges(new, b[is_joined])
        return result

    def _add_vertices(self, count: int) -> Array:
        self._reserve(count)
        self._count += count
        return np.arange(self._count - count, self._count)

    def _reserve(self, edges: int) -> None:
        """A vertex needs about as much memory as an edge."""
        self._check_size(edges)
        self._bytes_left -= edges * _BYTES_PER_EDGE
        self._reservation.add(edges * _BYTES_PER_EDGE)

    def _check_size(self, elements: int) -> None:
        if elements * _BYTES_PER_EDGE > self._bytes_left:
            raise _too_dense("finding its pattern would pass the limit on memory")


def _too_dense(reason: str) -> LimitError:
    return LimitError(f"the matrix is not sparse enough: {reason}; products with it, by jvp or hvp, need no pattern")


def _number(shape: tuple[int, ...]) -> Array:
    """Return each element's index in row-major order."""
    return np.arange(math.prod(shape)).reshape(shape)
