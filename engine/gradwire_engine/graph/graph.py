"""`Graph`: a session's checked nodes, and their tensors by name."""

from __future__ import annotations

import fnmatch
import functools
import hashlib
from collections import ChainMap
from collections.abc import Collection, Container, Iterable, Mapping, MutableMapping, Sequence
from typing import TypeVar, cast

from gradwire_engine.core.arrays import read_array, restore_dropped_axes
from gradwire_engine.core.context import building, current_context
from gradwire_engine.core.dtypes import Array, FloatType
from gradwire_engine.core.errors import GradwireError, GraphError, LimitError, attach_node, quote, suggestion
from gradwire_engine.core.layer import Layer
from gradwire_engine.core.leaves import ConstantLeaf, Leaf, is_trainable
from gradwire_engine.core.operation import RecordedOp, Result, deprecation_warnings
from gradwire_engine.core.scope import Scope, use_scope
from gradwire_engine.core.sizes import format_shape, shape_error, shapes_differ
from gradwire_engine.core.tensor import Node, Tensor
from gradwire_engine.graph.append_only_map import AppendOnlyMap
from gradwire_engine.graph.build_order import build_all
from gradwire_engine.graph.declarations import Declaration, NodeFields, replace_values
from gradwire_engine.graph.document import read_declarations
from gradwire_engine.graph.namespace import Callee, Namespace

V = TypeVar("V")


class Graph:
    """An immutable graph whose names, shapes and types have been checked.

    A graph consists of parts, each of which is a list of nodes that were added together. Adding a part makes a new
    graph that shares its tables with the old one, so the cost depends only on the new nodes.
    """

    def __init__(
        self,
        nodes: Sequence[object] = (),
        dtype: FloatType = "float64",
        *,
        base: Graph | None = None,
        later: Sequence[Sequence[object]] = (),
    ) -> None:
        """Add `nodes` as one part to `base`, or to an empty graph, and then each of the `later` parts in order."""
        self.dtype = dtype
        self.digest: bytes = base.digest if base else dtype.encode()
        """A hash of the nodes that leaves out the leaves' numbers. Graphs with equal digests share programs."""
        self.tensors: AppendOnlyMap[str, Tensor] = base.tensors if base else AppendOnlyMap()
        self.leaves: AppendOnlyMap[str, Tensor] = base.leaves if base else AppendOnlyMap()
        self.values: AppendOnlyMap[str, Array] = base.values if base else AppendOnlyMap()
        """The values that leaves were declared with. A model holds their present values."""
        self.ops: AppendOnlyMap[str, str] = base.ops if base else AppendOnlyMap()
        """For each tensor, the op of the node that declared it."""
        self.warnings: tuple[str, ...] = base.warnings if base else ()
        """A warning for each deprecated spelling of an op that the nodes use."""
        self.functions: AppendOnlyMap[str, Callee] = base.functions if base else AppendOnlyMap()
        self._spellings: AppendOnlyMap[str, None] = base._spellings if base else AppendOnlyMap()
        self._parts: AppendOnlyMap[int, list[Declaration]] = base._parts if base else AppendOnlyMap()
        self._results: AppendOnlyMap[str, Result] = base._results if base else AppendOnlyMap()
        self._layers: AppendOnlyMap[str, Layer] = base._layers if base else AppendOnlyMap()
        self._size_names: AppendOnlyMap[str, None] = base._size_names if base else AppendOnlyMap()
        self._node_count: int = (base._node_count if base else 0) + sum(map(len, (nodes, *later)))
        _check_node_count(self._node_count)
        with building():
            self._add_parts([nodes, *later])
        _check_node_count(len(self.tensors))  # One node may declare many tensors.

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self.tensors[name]
        except KeyError:
            pass
        try:
            return Namespace(dict(self._results), functions=dict(self.functions)).get_tensor(
                name
            )  # This raises an error that explains the name.
        except GraphError as error:
            error.node = name
            raise

    @functools.cached_property
    def trainable(self) -> tuple[str, ...]:
        """The names of the float parameters that are not frozen."""
        return tuple(name for name, tensor in self.leaves.items() if is_trainable(tensor))

    @property
    def parts(self) -> list[list[Declaration]]:
        """The nodes, grouped as they were added."""
        return list(self._parts.values())

    @property
    def declarations(self) -> list[Declaration]:
        return [declaration for part in self.parts for declaration in part]

    def nodes(self) -> list[NodeFields]:
        """Return the nodes as they were written, with the leaves' declared values as arrays."""
        return replace_values([declaration.fields for declaration in self.declarations], self.values.__getitem__)

    def extends(self, earlier: Graph) -> bool:
        """Return whether this graph is `earlier`, or was made from it by adding nodes."""
        last = len(earlier._parts) - 1
        return self._parts.get(last) is earlier._parts[last]

    def parts_since(self, earlier: Graph | None) -> dict[int, list[Declaration]]:
        """Return the parts added since `earlier`, by index; or all parts, if this graph does not extend it."""
        return self._parts.after(len(earlier._parts) if earlier and self.extends(earlier) else 0)

    def with_nodes(self, nodes: Sequence[object]) -> Graph:
        """Return a graph that has these nodes too, as a new part."""
        return Graph(nodes, self.dtype, base=self)

    def with_grown_table(self, name: str, value: Array) -> Graph:
        """Return the graph rebuilt so that the table `name` has as many rows as `value`."""
        first, *later = ([declaration.with_grown_table(name, value) for declaration in part] for part in self.parts)
        graph = Graph(first, self.dtype, later=later)
        if graph[name].shape != value.shape:
            raise GraphError("only a parameter that is declared by itself, or an Embedding's weight, can grow")
        return graph

    def with_changed_nodes(self, nodes: Sequence[object], deleted: Container[str] = ()) -> Graph:
        """Return the graph rebuilt as one part, with these nodes in place of those of their names, or else added."""
        new = {declaration.name for declaration in read_declarations(nodes, self.functions)}
        kept = [node for node in self.nodes() if node["name"] not in new and node["name"] not in deleted]
        return Graph([*kept, *nodes], self.dtype)

    def match_parameters(self, patterns: Iterable[str]) -> tuple[str, ...]:
        """Replace each name with a `*` by the trainable parameters that it matches."""
        return match_names(patterns, self.trainable, "trainable parameter")

    def read_values(
        self, values: Mapping[str, object], batch: Container[str] = (), *, for_one_call: bool = False
    ) -> dict[str, Array]:
        """Validate a caller's values for inputs and parameters, or for one call also for computed nodes.

        Those named in `batch` may hold many points.
        """
        arrays = {}
        for name, value in values.items():
            leaf = self[name]
            try:
                if not (name in self.leaves or for_one_call) or isinstance(leaf.node.op, ConstantLeaf):
                    kind = "a constant" if name in self.leaves else "computed"
                    detail = f"it is {kind}, and only an input or a parameter takes a value"
                    raise GraphError(detail, code="not_assignable")
                arrays[name] = array = restore_dropped_axes(read_array(value, leaf.dtype), leaf.shape, value)
                expected = ("points", *leaf.shape) if name in batch and array.ndim != leaf.ndim else leaf.shape
                if shapes_differ(expected, array.shape):
                    raise shape_error(f"expected shape {format_shape(expected)}, got {format_shape(array.shape)}")
            except GradwireError as error:
                attach_node(name, error)
                raise
        return arrays

    def _add_parts(self, parts: Sequence[Sequence[object]]) -> None:
        """Build the parts into new dictionaries, and then append those to the tables that came from the base."""
        results: dict[str, Result] = {}
        layers: dict[str, Layer] = {}
        size_names: dict[str, None] = {}
        functions: dict[str, Callee] = {}
        namespace = Namespace(
            _overlay(results, self._results), _overlay(layers, self._layers), _overlay(functions, self.functions)
        )
        built = [self._build_part(part, namespace, _overlay(size_names, self._size_names)) for part in parts]
        namespace.definitions.clear()

        declarations = [declaration for part in built for declaration in part]
        op_by_node_name = {declaration.name: declaration.op for declaration in declarations}
        tensors = {name: result for name, result in results.items() if isinstance(result, Tensor)}
        leaves = {name: tensor for name, tensor in tensors.items() if isinstance(tensor.node.op, Leaf)}
        ops = {name: _declared_op(tensor.node, op_by_node_name) for name, tensor in tensors.items()}

        self.tensors = self.tensors.with_entries(tensors)
        self.leaves = self.leaves.with_entries(leaves)
        self.values = self.values.with_entries(namespace.leaf_values)
        self.ops = self.ops.with_entries(ops)
        self.functions = self.functions.with_entries(functions)
        self._parts = self._parts.with_entries(dict(enumerate(built, len(self._parts))))
        self._results = self._results.with_entries(results)
        self._layers = self._layers.with_entries(layers)
        self._size_names = self._size_names.with_entries(size_names)

    def _build_part(
        self, nodes: Sequence[object], namespace: Namespace, size_names: MutableMapping[str, None]
    ) -> list[Declaration]:
        """Read and build one part, and fold it into the digest."""
        part = read_declarations(nodes, namespace.functions)
        for name in (declaration.name for declaration in part if declaration.defines_function):
            if (
                name in self._spellings and name not in namespace.functions
            ):  # The exported graph would mean something else.
                raise attach_node(
                    name, GraphError("earlier nodes call the built-in op of this name", code="duplicate_name")
                )
        size_names.update((name, None) for declaration in part for name in declaration.size_names())
        with use_scope(Scope(float_type=self.dtype, size_names=size_names)):
            build_all(part, namespace)
        spellings = {word: None for node in part for word in node.op_spellings() if word not in namespace.functions}
        self._spellings = self._spellings.with_entries(spellings)
        self.warnings = tuple(dict.fromkeys([*self.warnings, *deprecation_warnings(spellings)]))
        fields = [declaration.fields for declaration in part]
        structure = replace_values(fields, lambda name: namespace.leaf_values[name].shape)
        self.digest = hashlib.blake2b(repr([self.digest, structure]).encode(), digest_size=16).digest()
        return part


def match_names(patterns: Iterable[str], names: Collection[str], noun: str, *, exact: bool = False) -> tuple[str, ...]:
    """Replace each pattern, in which `*` stands for any text, by the names that it matches. It must match some.

    With `exact`, a plain name must be among them too.
    """
    found: list[str] = []
    for pattern in patterns:
        if "*" not in pattern and (not exact or pattern in names):
            found.append(pattern)
        elif matches := [name for name in names if fnmatch.fnmatchcase(name, pattern)]:
            found += matches
        else:
            raise GraphError(f"no {noun} matches {quote(pattern)}{suggestion(pattern, names)}", code="unknown_node")
    return tuple(dict.fromkeys(found))


def _declared_op(node: Node, op_by_node_name: Mapping[str, str]) -> str:
    if isinstance(node.op, Leaf):
        return node.op.op_name
    return op_by_node_name[str(node.op_as(RecordedOp).node_name)]


def _overlay(new: dict[str, V], earlier: Mapping[str, V]) -> MutableMapping[str, V]:
    """Return a mapping that reads from both, and writes to `new`."""
    return ChainMap(new, cast(MutableMapping[str, V], earlier)) if earlier else new


def _check_node_count(count: int) -> None:
    limit = current_context().limits.nodes
    if count > limit:
        raise LimitError(f"the graph has {count:,} nodes, and the limit is {limit:,}", code="too_many_nodes")
