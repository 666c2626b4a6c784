"""Changes to a model's tensors and nodes that are more than an assignment. One that fails changes nothing."""

from collections.abc import Mapping

import numpy as np

from gradwire_engine.core.arrays import read_array, restore_dropped_axes
from gradwire_engine.core.dtypes import DTYPE_NAMES, Array
from gradwire_engine.core.errors import GraphError, NonFiniteError, attach_node, errors_at, quote, unknown_name_error
from gradwire_engine.core.leaves import Input
from gradwire_engine.core.memory import allocate, copy_array
from gradwire_engine.core.sizes import format_shape, shape_error
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import forward


def write(model: Model, values: Mapping[str, object]) -> None:
    """Assign whole tensors, and the rows of those that come as `{"rows", "values"}`. Optimizers forget those rows."""
    whole, written = dict(values), {}
    for name, value in values.items():
        if isinstance(value, Mapping) and "rows" in value:
            table = copy_array(_table(model, name))
            with errors_at(name):
                if value.keys() - {"shape"} != {"rows", "values"}:
                    raise GraphError(f"some rows are given as rows and values, got {quote(list(value))}")
                written[name] = rows = _read_rows(table, value["rows"])
                new, shape = read_array(value["values"], DTYPE_NAMES[table.dtype]), (len(rows), *table.shape[1:])
                if new.ndim and (new := restore_dropped_axes(new, shape, value["values"])).shape != shape:
                    raise shape_error(
                        f"values must be a number or {format_shape(shape)}, got {format_shape(new.shape)}"
                    )
            table[rows], whole[name] = new, table
    model.assign(whole, written)


def read_rows(model: Model, name: str, rows: object) -> Array:
    table = _table(model, name)
    with errors_at(name):
        return np.asarray(table[_read_rows(table, rows)])


def _table(model: Model, name: str) -> Array:
    """Return a tensor without freezing it, which would make the next step copy it."""
    table = model.tensors[name] if name in model.tensors else model.read([name])[name]
    if not table.ndim:
        raise attach_node(name, shape_error("it is one number, and has no rows"))
    return table


def _read_rows(table: Array, given: object) -> Array:
    rows = read_array(given, "int64").ravel()
    if (outside := rows[(rows < 0) | (rows >= len(table))]).size:
        raise GraphError(f"row {outside[0]} is out of range: expected 0 to {len(table) - 1}", code="index_out_of_range")
    return rows


def append(model: Model, values: Mapping[str, object]) -> None:
    """Add rows to inputs. Those that hold one set of rows, by the name of their first size, must get equally many."""
    graph = model.graph
    for name in values:
        if not (isinstance(graph[name].node.op, Input) and graph[name].shape and isinstance(graph[name].shape[0], str)):
            raise attach_node(name, GraphError("only an input whose first size is a name or null can get more rows"))
    joined = {}
    for name, new in graph.read_values(values).items():
        old = model.tensors.get(name, new[:0])
        if old.shape[1:] != new.shape[1:]:
            detail = f"its rows have shape {format_shape(old.shape[1:])}, got {format_shape(new.shape[1:])}"
            raise attach_node(name, shape_error(detail))
        model.check_growth(new.nbytes)
        joined[name] = np.concatenate(
            [old, new], out=allocate([len(old) + len(new), *new.shape[1:]], graph[name].dtype)
        )
    for name, x in joined.items():
        size = graph[name].shape[0]
        for other, y in (model.tensors | joined).items():
            if y.ndim and graph[other].shape[0] == size and str(size).isidentifier() and len(y) != len(x):
                detail = f"it would have {len(x):,} rows, and {quote(other)} {len(y):,}, but both have the size {size}"
                raise attach_node(name, shape_error(f"{detail}; append to them together"))
    model.assign(joined)


def store(model: Model, sources: Mapping[str, str], feed: Feed) -> None:
    """Give each leaf the value of a node. All are computed before any is stored, and must be finite."""
    values = forward(model, list(dict.fromkeys(sources.values())), feed)
    for name, x in values.items():
        if not np.isfinite(x).all():
            raise attach_node(name, NonFiniteError("its value is not finite, so nothing was stored"))
    model.assign({leaf: values[node] for leaf, node in sources.items()})


def without_node(graph: Graph, name: str) -> Graph:
    declared = {declaration.name: declaration for declaration in graph.declarations}
    if name not in declared:
        raise unknown_name_error("node", name, declared)
    try:
        return graph.with_changed_nodes([], {name})
    except GraphError as error:
        user = next((x.name for x in declared.values() if name in (*x.references(), *x.op_spellings())), error.node)
        raise attach_node(name, GraphError(f"it is used by {quote(user)}", code="in_use")) from None
