"""A checked graph. It never changes: growing one gives another."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from typing import Any

from gradwire_engine.core.allowance import building, current_allowance
from gradwire_engine.core.dtypes import Array, FloatType
from gradwire_engine.core.errors import GraphError, LimitError
from gradwire_engine.core.leaves import Leaf, is_trainable
from gradwire_engine.core.scope import Scope, entering
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph import loops  # noqa: F401 - it registers scan and odeint
from gradwire_engine.graph.declarations import Declaration, read_declaration, with_values
from gradwire_engine.graph.namespace import Namespace
from gradwire_engine.graph.ordering import build_all


class Graph:
    def __init__(
        self,
        nodes: Sequence[object] = (),
        dtype: FloatType = "float64",
        *,
        base: Graph | None = None,
        later: Sequence[Sequence[object]] = (),
    ) -> None:
        """`later` are further parts, each of which is read as if it had been added by itself."""
        self.dtype = dtype
        self.parts: list[list[Declaration]] = list(base.parts) if base else []
        self.digest: bytes = base.digest if base else dtype.encode()
        """Equal for graphs that differ only in their leaves' numbers, which therefore share programs."""
        self._size_names: dict[str, None] = dict(base._size_names) if base else {}
        self._names: Namespace = (
            Namespace(dict(base._names.values), dict(base._names.layers), dict(base.values)) if base else Namespace()
        )
        self.values: dict[str, Array] = self._names.arrays
        """Those that leaves were declared with."""
        _check_count(sum(map(len, (*self.parts, nodes, *later))))
        with building():
            for part in (nodes, *later):
                self._add(part)
        self.tensors = {name: value for name, value in self._names.values.items() if isinstance(value, Tensor)}
        _check_count(len(self.tensors))
        self.leaves = {name: tensor for name, tensor in self.tensors.items() if isinstance(tensor.node.op, Leaf)}
        self.trainable = tuple(name for name, tensor in self.leaves.items() if is_trainable(tensor))

    def _add(self, nodes: Sequence[object]) -> None:
        added = [read_declaration(position, node) for position, node in enumerate(nodes)]
        self._size_names |= dict.fromkeys(name for declaration in added for name in declaration.size_names())
        with entering(Scope(float_type=self.dtype, size_names=self._size_names)):
            build_all(added, self._names)
        structure = with_values([declaration.fields for declaration in added], lambda name: self.values[name].shape)
        self.digest = hashlib.blake2b(repr([self.digest, structure]).encode(), digest_size=16).digest()
        self.parts.append(added)

    @property
    def declarations(self) -> list[Declaration]:
        return [declaration for part in self.parts for declaration in part]

    def nodes(self) -> list[Any]:
        """As they were declared, with values as arrays."""
        return with_values([declaration.fields for declaration in self.declarations], self.values.__getitem__)

    def extended(self, nodes: Sequence[object]) -> Graph:
        return Graph(nodes, self.dtype, base=self)

    def grown(self, name: str, value: Array) -> Graph:
        """The same graph with more rows in a table."""
        first, *later = ([declaration.grown(name, value) for declaration in part] for part in self.parts)
        graph = Graph(first, self.dtype, later=later)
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


def _check_count(nodes: int) -> None:
    if nodes > (most := current_allowance().limits.nodes):
        raise LimitError(f"the graph has {nodes:,} nodes, and the limit is {most:,}", code="too_many_nodes")
