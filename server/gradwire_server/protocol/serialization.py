"""Turns Python tensors into the JSON nodes that declare them, and remembers the name that a session has for each.

Adding tensors to a session takes three steps: `PendingNodes` names and serializes those that the `NameTable` lacks, the
nodes are sent, and `NameTable.commit` records the names. The table is thus unchanged if the server rejects the nodes.
"""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

from gradwire_engine.core.errors import GraphError
from gradwire_engine.core.leaves import Input, LayerParameter, Leaf
from gradwire_engine.core.operation import Argument, RecordedCall
from gradwire_engine.core.sizes import UNKNOWN, evaluate_size
from gradwire_engine.core.tensor import Node, Number, Tensor, toposort
from gradwire_engine.ops.bodies import BodyVariables, RecordedConstruct
from gradwire_engine.ops.functions import RecordedDefinition, RecordedFunctionCall
from gradwire_server.protocol.messages import NodeInfo, SessionInfo

JsonNode: TypeAlias = Mapping[str, Any]
Ref: TypeAlias = Tensor | str
"""A node, given as a tensor or by its name."""


class _LayerOwner(NamedTuple):
    """The first node that calls a layer. That node owns the parameters, and later calls share them."""

    name: str
    parameters: object
    """The layer's dictionary of parameters. Its `id` identifies the layer, and holding it keeps that id unique."""


class NameTable:
    """What the client knows of one session's graph."""

    def __init__(self) -> None:
        self.names: dict[Tensor, str] = {}
        self.nodes: dict[str, NodeInfo] = {}
        """The session's nodes, as the server last described them."""
        self.functions: set[str] = set()
        self.layers: dict[int, _LayerOwner] = {}
        self.counters: dict[str, int] = {}
        """The last number in a generated name, such as `relu_2`, by the name's stem."""

    def copy(self) -> "NameTable":
        table = NameTable()
        table.names |= self.names
        table.nodes |= self.nodes
        table.functions |= self.functions
        table.layers |= self.layers
        table.counters |= self.counters
        return table

    def name_of(self, ref: Ref) -> str:
        return ref if isinstance(ref, str) else self.names[ref]

    def has(self, entry: object) -> bool:
        """Return whether a call can mention `entry` without adding a node to the session."""
        if isinstance(entry, Tensor):
            return entry in self.names and (entry.name is None or entry.name in self.nodes)
        return isinstance(entry, str)

    def make_placeholder(self, name: str) -> Tensor:
        """Return a new tensor that stands for one of the session's nodes."""
        info = self.nodes[name]
        sizes = (UNKNOWN if size is None else size for size in info.symbolic_shape or info.shape)
        shape = tuple(evaluate_size(size) if isinstance(size, str) else size for size in sizes)
        tensor = Node(Input(shape=info.shape, dtype=info.dtype), (), [(shape, info.dtype)]).outputs[0]
        self.names[tensor] = tensor.name = name
        return tensor

    def add_description(self, info: SessionInfo) -> None:
        self.nodes |= info.nodes
        self.functions.update(info.functions or ())

    def replace_description(self, info: SessionInfo) -> None:
        """Forget the nodes that the session no longer has, so that their tensors can be added again."""
        self.nodes, self.functions = dict(info.nodes), set(info.functions or ())
        known = self.nodes.keys() | self.functions
        self.names = {x: name for x, name in self.names.items() if name in known}
        self.layers = {key: owner for key, owner in self.layers.items() if owner.name in known}

    def commit(self, pending: "PendingNodes") -> None:
        """Record the names of nodes that the server has accepted."""
        self.names |= pending.names
        self.layers |= pending.layers
        self.counters = pending.counters


class PendingNodes:
    """The JSON nodes that a session needs before it can compute `entries`, and the names that they give to tensors.

    A tensor without a name of its own is named after its op, with a number.
    """

    def __init__(self, table: NameTable, entries: Iterable[Ref | JsonNode]) -> None:
        self._table = table
        self.names: dict[Tensor, str] = {}
        self.layers: dict[int, _LayerOwner] = {}
        self.counters = dict(table.counters)
        self.json: list[JsonNode] = []
        tensors = []
        for entry in entries:
            if isinstance(entry, Tensor):
                tensors.append(entry)
            elif isinstance(entry, Mapping):
                self.json.append(entry)
            elif not isinstance(entry, str):
                raise TypeError(f"expected a tensor, a node's name or a JSON node, got {type(entry).__name__}")
        nodes = toposort(tensors, stop=lambda node: node.outputs[0] in table.names)
        if any(isinstance(node.op, BodyVariables) for node in nodes):
            raise GraphError("a tensor from within a function or a loop is used outside it; return it from there")
        with_bodies = [inner for node in nodes for inner in _with_body(node)]

        self._reserved_names = {entry.get("name") for entry in self.json}
        self._reserved_names |= {node.op.layer_name for node in with_bodies if isinstance(node.op, RecordedCall)}
        self._reserved_names |= {output.name for node in with_bodies for output in node.outputs}
        # A layer's parameters are named after the layer, so all names are assigned before any node is serialized.
        self._node_names = {
            node: self._assign_names(node) for node in with_bodies if not isinstance(node.op, LayerParameter)
        }
        if any(node.outputs[0] not in self.names for node in nodes):
            raise GraphError("a layer's parameter has no name until the session has the layer's result")
        self.json += [self._serialize(node) for node in nodes if node in self._node_names]

        # A tensor may have a name that its node cannot take: it is one of several results, or it was named after it
        # had been sent. An identity node then provides that name.
        outputs = (output for node in nodes for output in node.outputs)
        for tensor in dict.fromkeys([*tensors, *outputs]):
            if tensor.name not in (None, self._name_of(tensor)) and not table.has(tensor):
                self.json.append({"name": tensor.name, "op": "identity", "inputs": [self._name_of(tensor)]})

    def _name_of(self, tensor: Tensor) -> str:
        return self.names[tensor] if tensor in self.names else self._table.names[tensor]

    def _find_layer_owner(self, call: RecordedCall) -> str | None:
        """Return the name of the first node that calls the same layer, if there is one yet."""
        key = id(call.parameters)
        owner = self.layers.get(key) or self._table.layers.get(key)
        return owner.name if owner else None

    def _generate_name(self, stem: str) -> str:
        for number in itertools.count(self.counters.get(stem, 0) + 1):
            name = f"{stem}_{number}"
            if name not in self._reserved_names and name not in self._table.nodes and name not in self._table.functions:
                break
        self.counters[stem] = number
        return name

    def _assign_names(self, node: Node) -> str:
        """Name a node and its tensors, and return the node's name."""
        op = node.op
        if isinstance(op, Leaf):
            name = self.names[node.outputs[0]] = node.outputs[0].name or self._generate_name(op.op_name)
            return name
        if isinstance(op, RecordedDefinition):
            name = self.names[node.outputs[0]] = self._generate_name(op.name.replace(".", "_"))
            self.names.update((variable, self._generate_name("local")) for variable in op.arguments)
            tangents = zip(op.body.variables[len(op.arguments) :], op.arguments, strict=False)
            self.names.update((tangent, f"d.{self.names[variable]}") for tangent, variable in tangents)
            return name
        if isinstance(op, RecordedConstruct):
            name = self._generate_name(op.op_name)
            self.names.update((variable, self._generate_name("local")) for variable in op.body.variables)
            self.names.update(
                zip(node.outputs, (f"{name}.{part}" for part in op.result_names(self._name_of)), strict=True)
            )
            return name
        if isinstance(op, RecordedFunctionCall):
            if op.definition.node.op_as(RecordedDefinition).returns_tuple:
                name = self._generate_name("call")
                self.names.update((output, f"{name}.{k}") for k, output in enumerate(node.outputs))
            else:
                name = self.names[node.outputs[0]] = node.outputs[0].name or self._generate_name("call")
            return name
        return self._assign_call_names(node, node.op_as(RecordedCall))

    def _assign_call_names(self, node: Node, call: RecordedCall) -> str:
        suffixes = [""] if call.result_type is Tensor else call.suffixes or [f".{k}" for k in range(len(node.outputs))]
        new_parameters = None if call.parameters is None or self._find_layer_owner(call) else call.parameters
        if new_parameters is not None and call.layer_name:
            name = call.layer_name
        elif not suffixes[0] and node.outputs[0].name:
            name = node.outputs[0].name
        else:
            name = self._generate_name(call.operation.name.lower())
        self.names.update((output, name + suffix) for output, suffix in zip(node.outputs, suffixes, strict=True))
        if new_parameters is not None:
            self.layers[id(new_parameters)] = _LayerOwner(name, new_parameters)
            self.names.update((parameter, f"{name}.{suffix}") for suffix, parameter in new_parameters.items())
        return name

    def _serialize(self, node: Node) -> JsonNode:
        op = node.op
        name = self._node_names[node]
        if isinstance(op, Leaf):
            declared = type(op).model_fields
            fields = {key: value for key, value in op if value is not None and value is not declared[key].default}
            return {"name": name, "op": op.op_name, **fields}
        if isinstance(op, RecordedConstruct):
            body = [self._serialize(inner) for inner in op.body.nodes]
            return {"name": name, "op": op.op_name, "body": body, **op.attributes(self._name_of)}
        if isinstance(op, RecordedFunctionCall):
            return {"name": name, "op": self._name_of(op.definition), "inputs": self._inputs(op.arguments)}
        call = node.op_as(RecordedCall)
        inputs = self._inputs(call.arguments)
        while inputs and inputs[-1] is None:  # optional inputs that were left out
            inputs.pop()
        owner = None if call.parameters is None else self._find_layer_owner(call)
        sharing = {} if owner in (None, name) else {"share": owner}
        return {"name": name, "op": call.operation.name, "inputs": inputs, **call.attributes, **sharing}

    def _inputs(self, arguments: Iterable[Argument]) -> list[str | Number | None]:
        return [self._name_of(x) if isinstance(x, Tensor) else x for x in arguments]


def _with_body(node: Node) -> list[Node]:
    """Return the node, preceded by all the nodes of its body if it has one."""
    body = node.op.body.nodes if isinstance(node.op, RecordedConstruct) else []
    return [*(inner for child in body for inner in _with_body(child)), node]
