"""Draws the initial values of parameters, and of a table's new rows."""

import math
from collections.abc import Mapping

import numpy as np

from gradwire_engine.core.context import require_blocking
from gradwire_engine.core.dtypes import ITEMSIZE, Array
from gradwire_engine.core.errors import GraphError, errors_at
from gradwire_engine.core.initializers import Initializer
from gradwire_engine.core.leaves import LayerParameter, Parameter
from gradwire_engine.core.memory import MemoryReservation, allocate, pad_rows
from gradwire_engine.core.sizes import concrete_shape
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.graph import Graph
from gradwire_engine.primitives.random import stream_id

_DRAWING_BYTES = 16  # Each element is drawn as a float64, and then scaled into another.


def initial_bytes(graph: Graph, leaves: Mapping[str, Tensor]) -> int:
    """Return the size of what `initial_values` would return, without allocating it."""
    drawn = (x for name, x in leaves.items() if name not in graph.values and isinstance(x.node.op, Parameter))
    given = sum(graph.values[name].nbytes for name in leaves if name in graph.values)
    return given + sum(math.prod(concrete_shape(x.shape)) * ITEMSIZE[x.dtype] for x in drawn)


def initial_values(graph: Graph, leaves: Mapping[str, Tensor], seed: int) -> dict[str, Array]:
    """Return each leaf's declared value, or draw it. An input that declares none is left out."""
    values = {name: graph.values[name] for name in leaves if name in graph.values}
    for name, tensor in leaves.items():
        if name not in values and isinstance(leaf := tensor.node.op, Parameter):
            with errors_at(name):
                values[name] = allocate(concrete_shape(tensor.shape), tensor.dtype)
            _draw(values[name], 0, leaf.init, seed, name)
            if isinstance(leaf, LayerParameter) and leaf.zero_row is not None:
                values[name][leaf.zero_row] = 0
    return values


def grow_table(graph: Graph, name: str, table: Array | None, rows: int, seed: int) -> Array:
    """Return a parameter with more rows. The new rows come from its `init`, or are zeros if it has none."""
    leaf = graph[name].node.op
    with errors_at(name):
        if not isinstance(leaf, Parameter) or table is None or not table.ndim:
            weight = f"; did you mean '{name}.weight'?" if f"{name}.weight" in graph.leaves else ""
            raise GraphError(f"only a parameter with rows can grow{weight}")
        if rows < len(table):
            raise GraphError(f"it has {len(table)} rows and cannot shrink to {rows}")
        result = pad_rows(table, rows)
    _draw(result, len(table), leaf.init, seed, name)
    return result


def _draw(array: Array, first_row: int, init: Initializer | None, seed: int, name: str) -> None:
    require_blocking()
    if init and array.size:
        # The generator is keyed by the name, so that adding a node changes no other node's initial value.
        rng = np.random.default_rng([seed, stream_id(name), first_row])
        new_rows = np.s_[first_row:] if first_row else ...
        with np.errstate(all="ignore"), MemoryReservation(array.size * _DRAWING_BYTES):
            array[new_rows] = np.asarray(init.draw(array.shape, rng))[new_rows]
