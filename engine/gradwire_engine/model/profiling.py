"""Finds where a call's time goes. A program fuses nodes beyond recognition, so each node is run and timed by itself."""

import time
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gradwire_engine.core.context import require_blocking
from gradwire_engine.core.dtypes import FLOATS, Array
from gradwire_engine.core.errors import GraphError, NonFiniteError
from gradwire_engine.core.operation import RecordedOp
from gradwire_engine.core.tensor import Node, Tensor, toposort
from gradwire_engine.model.execution import get_program, run_program
from gradwire_engine.model.feed import COTANGENT, Extras, Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import BackwardQuery, ForwardQuery
from gradwire_engine.model.tracing import Query, Results, value_key

_RUNS = 3


def profile(model: Model, feed: Feed, outputs: Sequence[str], wrt: Collection[str] = ()) -> dict[str, float]:
    """Return the seconds for each node, the slowest first. They include its part of the gradient by `wrt`."""
    require_blocking()
    if feed.batch:
        raise GraphError("profile works at one point, so leave out batch")
    graph, seconds = model.graph, {}
    values: dict[str, Array] = dict(feed.inputs)
    active = {graph[name] for name in wrt}
    for node in toposort([graph[name] for name in outputs]):
        if not active.isdisjoint(node.inputs):
            active.update(x for x in node.outputs if x.dtype in FLOATS)
        names = [x.name for x in node.outputs if x.name and x.name not in feed.inputs]
        if not (names and isinstance(node.op, RecordedOp)):
            continue
        sources, is_derivative = _sources(node)
        given = {} if is_derivative else {name: values[name] for name in sources if name in values}
        own = feed._replace(inputs={**feed.inputs, **given}, check_finite=False)
        with suppress(GraphError, NonFiniteError):  # A branch that the call did not take may fail.
            elapsed, results = _time(model, ForwardQuery(tuple(names)), own, {})
            values |= {name: results[value_key(name)] for name in names}
            variables = tuple(
                name for name, x in sources.items() if x in active and (name in values or name in graph.leaves)
            )
            if variables and (y := graph[names[0]]).dtype in FLOATS:
                query = BackwardQuery(names[0], variables, tuple(names[1:]), values[names[0]].shape)
                elapsed, _ = _time(model, query, own, {COTANGENT: np.ones(values[names[0]].shape, y.dtype)})
            seconds[str(node.op.node_name)] = elapsed
    return dict(sorted(seconds.items(), key=lambda item: -item[1]))


def _sources(node: Node) -> tuple[dict[str, Tensor], bool]:
    """Return the nearest named tensors behind a node, and whether it takes a derivative through them."""
    nodes = toposort(node.outputs, stop=lambda other: other is not node and other.outputs[0].name is not None)
    is_derivative = any(isinstance(x.op, RecordedOp) and x.op.variables for x in nodes)
    return {x.name: x for inner in nodes for x in inner.inputs if x.name}, is_derivative


def _time(model: Model, query: Query[Any], feed: Feed, extras: Extras) -> tuple[float, Results]:
    program, times = get_program(model, query, feed, extras), []
    for _ in range(_RUNS):
        start = time.perf_counter()
        results = run_program(model, program, feed, extras)
        times.append(time.perf_counter() - start)
    return min(times), results
