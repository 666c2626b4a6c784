"""Turns a call's arguments into a request body, in which tensors are names and values are NumPy arrays."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gradwire._options import Nodes, Refs
from gradwire_engine.core.arrays import SparseGradient, parse_array
from gradwire_engine.core.dtypes import DTYPES, Array
from gradwire_engine.core.errors import errors_at
from gradwire_engine.core.tensor import Tensor
from gradwire_server.protocol.serialization import NameTable, Ref

_ARRAY_FIELDS = frozenset(("inputs", "tensors", "gradients", "tangents", "starts"))
"""The fields that map nodes to arrays."""


def as_list(refs: Refs | None) -> list[Ref] | None:
    """Normalize an argument that is one node or several. None stays None."""
    if isinstance(refs, Tensor | str):
        return [refs]
    return None if refs is None else list(refs)


def flatten_nodes(arguments: Iterable[Nodes]) -> list[Any]:
    """Join arguments, each a node or a list of nodes, into one list."""
    return [node for group in arguments for node in (group if isinstance(group, list | tuple) else [group])]


def find_tensors(fields: Mapping[Any, Any]) -> list[Tensor]:
    """Return the tensors that a request mentions. The session must have them before the request is sent."""
    tensors = [key for key in fields if isinstance(key, Tensor)]
    for key, value in fields.items():
        if value is None:
            continue
        if isinstance(value, Tensor):
            tensors.append(value)
        elif key in _ARRAY_FIELDS or isinstance(value, list | tuple):  # only the keys of an array field can be tensors
            tensors += [item for item in value if isinstance(item, Tensor)]
        elif isinstance(value, Mapping):
            tensors += find_tensors(value)
    return tensors


def build_body(fields: Mapping[Any, Any], table: NameTable) -> dict[str, Any]:
    """Return the request body for these fields. A field that is None is left out."""
    body: dict[str, Any] = {}
    for key, value in fields.items():
        if value is None:
            continue
        if key in _ARRAY_FIELDS:
            arrays = body[key] = {}
            for ref, array in value.items():
                name = table.name_of(ref)
                arrays[name] = to_wire_array(name, array)
        elif key == "cotangent":
            body[key] = to_wire_array(key, value)
        elif key == "predict":
            body[key] = build_body(value, table)
        elif isinstance(value, Mapping):
            body[key] = {table.name_of(ref): item for ref, item in value.items()}
        elif isinstance(value, list | tuple):
            body[key] = [table.name_of(item) if isinstance(item, Tensor) else item for item in value]
        else:
            body[key] = table.name_of(value) if isinstance(value, Tensor) else value
    return body


def to_wire_array(name: str, value: ArrayLike) -> Array | SparseGradient:
    """Convert a value for the node `name` to a type that the protocol has. The server casts it to the node's type."""
    if isinstance(value, SparseGradient):
        return value
    with errors_at(name):
        array = parse_array(value)
    if array.dtype.name in DTYPES:
        return array.astype(array.dtype.name, copy=False)  # converts to this machine's byte order
    return array.astype(np.int64 if np.can_cast(array.dtype, np.int64) else np.float64)
