"""A checked graph. It never changes: growing one gives another."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np

from gradwire_engine.core.dtypes import Array, FloatType
from gradwire_engine.core.errors import GraphError
from gradwire_engine.core.leaves import Leaf, is_trainable
from gradwire_engine.core.scope import Scope, entering
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph import loops  # noqa: F401 - it registers scan and odeint
from gradwire_engine.graph.declarations import Declaration, Namespace, read_declaration
from gradwire_engine.graph.ordering import build_all


class Graph:
    def __init__(
        self, nodes: Sequence[object] = (), dtype: FloatType = "float64", *, base: Graph | None = None
    ) -> None:
        added = [read_declaration(position, node) for position, node in enumerate(nodes)]
        self.dtype = dtype
        self.declarations: list[Declaration] = (base.declarations if base else []) + added
        self._names: Namespace = (
            Namespace(dict(base._names.values), dict(base._names.layers), dict(base.values)) if base else Namespace()
        )
        size_names = dict.fromkeys(name for declaration in self.declarations for name in declaration.size_names())
        with entering(Scope(float_type=dtype, size_names=size_names)):
            build_all(added, self._names)
        self.tensors = {name: value for name, value in self._names.values.items() if isinstance(value, Tensor)}
        self.leaves = {name: tensor for name, tensor in self.tensors.items() if isinstance(tensor.node.op, Leaf)}
        self.values: dict[str, Array] = self._names.arrays
        self.trainable = tuple(name for name, tensor in self.leaves.items() if is_trainable(tensor))
        structure = repr([base.digest if base else dtype, *map(_structure, added)])
        self.digest: bytes = hashlib.blake2b(structure.encode(), digest_size=16).digest()
        """Equal for graphs that differ only in their leaves' numbers, which therefore share programs."""

    def extended(self, nodes: Sequence[object]) -> Graph:
        return Graph(nodes, self.dtype, base=self)

    def grown(self, name: str, value: Array) -> Graph:
        """The same graph with more rows in a table."""
        graph = Graph([declaration.grown(name, value) for declaration in self.declarations], self.dtype)
        if graph[name].shape != value.shape:
            raise GraphError("only a parameter that is declared by itself, or an Embedding's weight, can grow")
        return graph

    def __getitem__(self, name: str) -> Tensor:
        if name in self.tensors:
            return self.tensors[name]
        try:
            return self._names.tensor(name)
        except GraphError as error:
            error.node = name
            raise


def _structure(declaration: Declaration) -> object:
    return [
        (key, value.shape if isinstance(value, np.ndarray) and key == "value" else value)
        for key, value in declaration.fields.items()
    ]
