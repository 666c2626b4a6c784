"""A class for each kind of JSON node: leaf, op, formula and layer. Each checks its node and builds its tensors.

The nodes that have a body are in `loops` and `functions`.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, quote, unknown_name_error
from gradwire_engine.core.layer import LAYERS, Layer
from gradwire_engine.core.leaves import LEAVES, Leaf
from gradwire_engine.core.operation import ALIASES, OPERATIONS
from gradwire_engine.core.tensor import Number
from gradwire_engine.core.validation import as_list
from gradwire_engine.formulas.parser import Formula
from gradwire_engine.graph.namespace import Namespace

NodeFields: TypeAlias = Mapping[str, Any]
"""A node as its caller wrote it: a JSON object, in which a leaf's value may be an array."""

MAX_NAME_LENGTH = 200


def legal_name(name: str) -> str:
    """Return the name that a node gets for a name from another framework, with room for a suffix."""
    return "".join(c if c == "." or f"_{c}".isidentifier() else "_" for c in name[: MAX_NAME_LENGTH - 10]) or "_"


class Declaration:
    """One node of a document."""

    defines_function: ClassVar[bool] = False
    body: Sequence["Declaration"] = ()

    def __init__(self, name: str, fields: NodeFields) -> None:
        self.name = name
        self.fields = dict(fields)
        """The node as it was written. This is what is stored, hashed and shown to callers."""
        self.op: str = fields.get("op", "formula")
        self.inputs = _read_inputs(fields.get("inputs"))
        self.attributes = {key: value for key, value in fields.items() if key not in ("name", "op", "inputs")}

    def build(self, namespace: Namespace) -> None:
        """Make the node's tensors and define their names. Everything in `references` must be built already."""
        raise NotImplementedError

    def nested(self) -> Iterator["Declaration"]:
        """Yield the nodes of the body, at any depth."""
        for inner in self.body:
            yield inner
            yield from inner.nested()

    def references(self) -> list[str]:
        """Return the names that must be built before this node."""
        return [entry for entry in self.inputs if isinstance(entry, str)]

    def global_names(self) -> list[str]:
        """Return the names that belong to the whole graph even if this node is in a loop's body."""
        return []

    def size_names(self) -> list[str]:
        """Return the named sizes, such as "batch", that the node introduces."""
        return []

    def op_spellings(self) -> list[str]:
        """Return what the node calls, spelt as the caller did. That includes the graph's own functions."""
        return [self.fields.get("op", "formula")]

    def with_grown_table(self, name: str, value: Array) -> NodeFields:
        """Return the node as it would be written if the table `name` had been declared with the rows of `value`."""
        return self.fields

    def _check_no_inputs(self) -> None:
        if self.inputs:
            raise GraphError(f"a node of op {self.op!r} has no inputs", code="wrong_inputs")


class LeafDeclaration(Declaration):
    """An input, a parameter or a constant."""

    def build(self, namespace: Namespace) -> None:
        if namespace.in_function:
            return  # The function's definition has declared the leaf.
        self._check_no_inputs()
        tensor = LEAVES[self.op].read(self.attributes).tensor(self.name)
        leaf = tensor.node.op_as(Leaf)
        if leaf.value is not None:  # Keep only the array, so that the lists which it came in can be freed.
            self.fields["value"] = self.attributes["value"] = namespace.leaf_values[self.name] = leaf.value
            tensor.node.op = leaf.with_value(None)
        namespace.define(self.name, tensor)

    def global_names(self) -> list[str]:
        return [self.name]

    def size_names(self) -> list[str]:
        shape = as_list(self.attributes.get("shape"))
        return [size for size in shape if isinstance(size, str)] if isinstance(shape, list | tuple) else []

    def with_grown_table(self, name: str, value: Array) -> NodeFields:
        if name != self.name:
            return self.fields
        fields = dict(self.fields)
        if fields.get("shape") is not None:
            fields["shape"] = list(value.shape)
        if (declared := fields.get("value")) is not None:
            fields["value"] = np.concatenate([declared, value[len(declared) :]])
        return fields


class OpDeclaration(Declaration):
    """One call of an op, under its own name or an alias."""

    def __init__(self, name: str, fields: NodeFields) -> None:
        super().__init__(name, fields)
        self.op = ALIASES.get(self.op, self.op)

    def build(self, namespace: Namespace) -> None:
        operation = OPERATIONS[self.op]
        for parameter in operation.inputs:
            if parameter.name in self.attributes:
                raise GraphError(
                    f"{parameter.name} goes in inputs: the form is {operation.signature}", code="wrong_inputs"
                )
        inputs = list(map(namespace.resolve_optional, self.inputs))
        namespace.define(self.name, operation.record(inputs, self.attributes))


class FormulaDeclaration(Declaration):
    """A node with an `expr`."""

    def __init__(self, name: str, fields: NodeFields, functions: Collection[str]) -> None:
        super().__init__(name, fields)
        self._check_no_inputs()
        if unknown := self.attributes.keys() - {"expr"}:
            raise unknown_name_error("attribute", unknown.pop(), ["name", "expr"])
        if not isinstance(fields.get("expr"), str):
            raise GraphError(f"expr must be text, got {quote(fields.get('expr'))}", code="bad_formula")
        self._formula = Formula(fields["expr"], functions)

    def build(self, namespace: Namespace) -> None:
        namespace.define(
            self.name, self._formula.build(namespace.results, namespace.pending_names, namespace.bind_function)
        )

    def references(self) -> list[str]:
        return self._formula.references()

    def op_spellings(self) -> list[str]:
        return self._formula.calls()


class LayerDeclaration(Declaration):
    """One call of a layer. Its parameters are named `NAME.weight` and so on, unless it shares another layer's."""

    def build(self, namespace: Namespace) -> None:
        layer_class = LAYERS[self.op]
        attributes = dict(self.attributes)
        shared = self._find_shared_layer(attributes.pop("share", None), namespace)
        if shared:
            attributes = shared.settings() | attributes
        layer = layer_class(**dict(layer_class.operation.read_attributes(attributes)))
        # A function's body is built for each combination of shapes, and all those builds share the first one's layers.
        home = namespace.root if namespace.in_function else namespace
        if namespace.in_function and (earlier := home.layers.get(self.name)):
            if earlier.declaration is not self:
                raise GraphError(f"the name {quote(self.name)} is taken", code="duplicate_name")
            shared = earlier
        if shared:
            layer.parameters.update(shared.parameters)
        layer.declaration = self
        result = layer(*map(namespace.resolve_optional, self.inputs))  # type: ignore[operator]
        home.layers[self.name] = layer
        namespace.define(self.name, result)
        if layer_class.first_result_alias:
            namespace.results.setdefault(f"{self.name}.{layer_class.first_result_alias}", namespace.results[self.name])
        for suffix, parameter in layer.parameters.items():
            name = f"{self.name}.{suffix}"
            if parameter.name is None:
                home.define(name, parameter)
            if home is not namespace and parameter.name == name:
                namespace.define(name, parameter)

    def references(self) -> list[str]:
        share = self.attributes.get("share")
        return super().references() + ([share] if isinstance(share, str) else [])

    def global_names(self) -> list[str]:
        return [self.name]

    def with_grown_table(self, name: str, value: Array) -> NodeFields:
        is_table = "num_embeddings" in self.fields and name == f"{self.fields.get('share') or self.name}.weight"
        return self.fields | {"num_embeddings": len(value)} if is_table else self.fields

    def _find_shared_layer(self, share: object, namespace: Namespace) -> Layer | None:
        if share is None:
            return None
        if not isinstance(share, str) or share not in namespace.layers:
            raise unknown_name_error("layer", str(share), namespace.layers)
        layer = namespace.layers[share]
        if layer.operation.name != self.op:
            raise GraphError(f"a {self.op} cannot share the parameters of {quote(share)}, a {layer.operation.name}")
        return layer


def check_name(name: object) -> None:
    # The underscore in front lets a name begin with a digit, as PyTorch's `0.weight` does.
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_LENGTH and f"_{name}".replace(".", "_").isidentifier()):
        raise GraphError(
            f"a name is 1 to {MAX_NAME_LENGTH} letters, digits, _ and .; got {quote(name)}", code="bad_name"
        )


def replace_values(nodes: Sequence[NodeFields], value_of: Callable[[str], object]) -> list[NodeFields]:
    """Return valid nodes with each leaf's value replaced by `value_of(name)`, in the bodies of loops too."""
    replaced = []
    for node in nodes:
        if node.get("op") in LEAVES and node.get("value") is not None:
            node = {**node, "value": value_of(node["name"])}
        elif node.get("body"):
            node = {**node, "body": replace_values(as_list(node["body"]), value_of)}
        replaced.append(node)
    return replaced


def _read_inputs(given: object) -> Sequence[str | Number | None]:
    inputs = [] if given in (None, {}) else as_list(given)
    if not isinstance(inputs, list | tuple):
        raise GraphError(f"inputs must be a list, got {quote(inputs)}", code="wrong_inputs")
    for entry in inputs:
        if not (entry is None or isinstance(entry, str | int | float)):
            raise GraphError(f"an input is a node's name, a number or null, got {quote(entry)}", code="wrong_inputs")
    return inputs
