"""Matches a call's arrays to a graph: finds the leaves that the call needs, and the value of each named size."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradwire_engine.codegen.machine import VectorUnit
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, attach_node, errors_at, quote
from gradwire_engine.core.leaves import Leaf
from gradwire_engine.core.operation import RecordedOp
from gradwire_engine.core.sizes import UNKNOWN, format_shape, shape_error
from gradwire_engine.core.tensor import Tensor, toposort
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.feed import NO_EXTRAS, Extras, Feed, Slot, batched_arrays
from gradwire_engine.model.model import Model


@dataclass(frozen=True)
class Dependencies:
    """The parts of a graph that a query depends on."""

    leaves: tuple[str, ...]
    """The leaves whose values the query needs, and the computed nodes for which the call brings values, in order."""
    shape_only: tuple[str, ...]
    """The leaves that it differentiates by but never uses. Their gradients are zeros, which need only a shape."""
    sizes: tuple[str, ...]
    """The named sizes that ops' attributes, or those zeros, use."""


class Minibatch(NamedTuple):
    """Asks a program to take `rows` rows, those of the slot MINIBATCH_ROWS, along the named size `over`."""

    over: str
    rows: int


class Binding(NamedTuple):
    """Everything that a program depends on, besides its graph and its query."""

    shapes: tuple[tuple[int, ...], ...]
    """The shapes of the dependencies' `leaves`, and then of their `shape_only`."""
    sizes: tuple[tuple[str, int], ...]
    given: tuple[str, ...]
    """The leaves whose values come with the call."""
    training: bool
    check_finite: bool
    is_rough: bool
    batched: frozenset[Slot]
    points: int
    """The length of the batched slots' leading axis."""
    vectors: VectorUnit | None
    minibatch: Minibatch | None = None


def find_dependencies(
    graph: Graph, computed: Sequence[str], wrt: Sequence[str], replaced: Sequence[str] = ()
) -> Dependencies:
    """`replaced` are the computed nodes that the call gives values. One with other results is still computed."""
    given, roots = {graph[name]: name for name in replaced}, [graph[name] for name in computed]
    nodes = toposort(roots, stop=lambda node: len(node.outputs) == 1 and node.outputs[0] in given)
    leaves = {str(node.outputs[0].name): None for node in nodes if isinstance(node.op, Leaf)}
    if given:
        used = {*roots, *(x for node in nodes for x in node.inputs)}
        leaves |= {given[x]: None for x in sorted(used.intersection(given), key=lambda x: x.node.serial)}
        for name in wrt:
            if name not in graph.leaves and graph[name] not in used:
                detail = "it matters only to nodes for which the call brings values"
                raise attach_node(name, GraphError(detail, code="not_differentiable"))
    shape_only = tuple(name for name in wrt if name in graph.leaves and name not in leaves)
    sizes = {size for node in nodes if isinstance(node.op, RecordedOp) for size in node.op.sizes}
    sizes |= {size for name in shape_only for size in graph[name].shape if isinstance(size, str)}
    return Dependencies(tuple(leaves), shape_only, tuple(sorted(sizes - {UNKNOWN}, key=str)))


def bind(model: Model, dependencies: Dependencies, feed: Feed, extras: Extras = NO_EXTRAS) -> Binding:
    """Work out every shape and size of a call, or say which input is missing or does not fit."""
    graph = model.graph
    batched = batched_arrays(graph, feed, extras)
    arrays = {**model.tensors, **feed.resident, **feed.inputs}
    # A program is traced for one point, so a batched input counts with the shape of one.
    arrays |= {slot.name: np.broadcast_to(0, x.shape[1:]) for slot, x in batched.items() if slot.source == "given"}
    sizes = _infer_sizes(graph, dependencies, tuple(feed.inputs), arrays)
    shapes = [arrays[name].shape for name in dependencies.leaves]
    for name in dependencies.shape_only:
        shape = [sizes.get(size, size) if isinstance(size, str) else size for size in graph[name].shape]
        if name not in arrays and any(isinstance(size, str) for size in shape):
            raise _missing_input(graph, name)
        shapes.append(tuple(arrays[name].shape[axis] if isinstance(n, str) else n for axis, n in enumerate(shape)))
    return Binding(
        shapes=tuple(shapes),
        sizes=tuple(sizes.items()),
        given=tuple(feed.inputs),
        training=feed.training,
        check_finite=feed.check_finite,
        is_rough=feed.is_rough,
        batched=frozenset(batched),
        points=max(map(len, batched.values()), default=0),
        vectors=model.backend.vectors,
    )


def _missing_input(graph: Graph, name: str) -> GraphError:
    remedy = "send one in the call's inputs, or assign one to the session"
    detail = f"this input, of shape {format_shape(graph[name].shape)}, has no value; {remedy}"
    return attach_node(name, GraphError(detail, code="missing_input"))


def _infer_sizes(
    graph: Graph, dependencies: Dependencies, given: Sequence[str], arrays: Mapping[str, Array]
) -> dict[str, int]:
    """Read each named size from the leaves that the call needs. A size that none of them has comes from any leaf."""
    sizes: dict[str, int] = {}
    first_leaf: dict[str, str] = {}
    for name in dependencies.leaves:
        if name not in arrays:
            raise _missing_input(graph, name)
        for size, extent in named_extents(graph[name], arrays[name]):
            other = first_leaf.setdefault(size, name)
            if sizes.setdefault(size, extent) != extent:
                with errors_at(name):
                    raise shape_error(
                        f"its shape {format_shape(arrays[name].shape)} makes {size} {extent}, "
                        f"but {quote(other)}, of shape {format_shape(arrays[other].shape)}, makes it {sizes[size]}"
                    )
    if any(size not in sizes for size in dependencies.sizes):
        for name in (*given, *arrays):
            for size, extent in named_extents(graph[name], arrays[name]):
                if size in dependencies.sizes:
                    sizes.setdefault(size, extent)
    return sizes


def named_extents(leaf: Tensor, array: Array) -> list[tuple[str, int]]:
    """Pair each named size in a leaf's shape with the length of that axis in `array`."""
    pairs = zip(leaf.shape, array.shape, strict=True)
    return [(size, extent) for size, extent in pairs if isinstance(size, str) and size.isidentifier()]
