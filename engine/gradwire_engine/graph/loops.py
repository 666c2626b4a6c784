"""Loops. `gw.scan` builds one in Python."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field, WithJsonSchema

from gradwire_engine.core.errors import GraphError, quote, unknown
from gradwire_engine.core.leaves import Extent, Leaf, SizeName
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.core.validation import Record
from gradwire_engine.graph.declarations import KINDS, Declaration, Namespace, check_name, read_declaration
from gradwire_engine.graph.ordering import build_all
from gradwire_engine.ops.loops import scan

MAX_DEPTH = 8


class Scan(Record):
    """A loop. It declares `NAME.local`, each carry's last value, and `NAME.node`, each collected node's stack."""

    field_word: ClassVar[str] = "attribute"

    carry: dict[str, str | bool | int | float] = Field(default_factory=dict)
    """For each local name, its first value: a node or a number."""
    each: dict[str, str] = Field(default_factory=dict)
    """For each local name, a node whose slices along axis 0 it takes in turn."""
    length: Extent | SizeName | None = None
    """The number of rounds, if there is no sequence."""
    body: list[Annotated[Any, WithJsonSchema({"x-schema": "Node"})]] = Field(default_factory=list)
    """Nodes, which may use the local names and outer nodes."""
    next: dict[str, str] = Field(default_factory=dict)
    """For each carry, the node that is its value in the next round."""
    collect: list[str] = Field(default_factory=list)
    """Nodes to stack over all rounds."""


class ScanDeclaration(Declaration):
    def __init__(self, name: str, fields: Mapping[str, Any]) -> None:
        super().__init__(name, fields)
        self._refuse_inputs()
        _check_depth(fields)
        self._scan = loop = Scan.read(self.attributes)
        self._body = [read_declaration(position, node) for position, node in enumerate(loop.body)]
        for local in (*loop.carry, *loop.each):
            check_name(local)
        for local in loop.next.keys() - loop.carry.keys():
            raise unknown("carry", local, loop.carry)
        for local in loop.carry.keys() - loop.next.keys():
            raise GraphError(f"next must say what the carry {quote(local)} becomes")

    def references(self) -> list[str]:
        loop = self._scan
        local = {*loop.carry, *loop.each, *(declaration.name for declaration in self._body)}
        inner = [*loop.next.values(), *loop.collect, *(name for node in self._body for name in node.references())]
        outer = [name for name in inner if local.isdisjoint(name.rsplit(".", k)[0] for k in range(name.count(".") + 1))]
        return [*(name for name in loop.carry.values() if isinstance(name, str)), *loop.each.values(), *outer]

    def exports(self) -> list[str]:
        return [name for declaration in self._body for name in declaration.exports()]

    def size_names(self) -> list[str]:
        return [name for declaration in self._body for name in declaration.size_names()]

    def grown(self, name: str, value: Any) -> Mapping[str, Any]:
        return self.fields | {"body": [declaration.grown(name, value) for declaration in self._body]}

    def build(self, names: Namespace) -> None:
        loop, collect = self._scan, list(dict.fromkeys(self._scan.collect))
        inner = Namespace()

        def step(*variables: Tensor) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
            nonlocal inner
            local: dict[str, Any] = {}
            inner = Namespace(ChainMap(local, names.values), dict(names.layers), names.arrays, own=local)
            for name, variable in zip([*loop.carry, *loop.each], variables, strict=True):
                inner.define(name, variable)
            build_all(self._body, inner)
            return [inner.tensor(loop.next[name]) for name in loop.carry], list(map(inner.tensor, collect))

        initial: list[Any] = list(map(names.operand, loop.carry.values()))
        finals, stacks = scan(step, initial, list(map(names.tensor, loop.each.values())), length=loop.length)
        for suffix, result in zip([*loop.carry, *collect], (*finals, *stacks), strict=True):
            names.define(f"{self.name}.{suffix}", result)
        # The body's parameters and layers belong to the whole graph.
        names.layers |= inner.layers
        for name, value in inner.declared.items():
            if isinstance(value, Tensor) and isinstance(value.node.op, Leaf):
                names.define(name, value)


def _check_depth(fields: Mapping[str, Any]) -> None:
    level: list[Any] = [fields]
    for _ in range(MAX_DEPTH + 1):
        bodies = [node.get("body") for node in level if isinstance(node, Mapping)]
        level = [node for body in bodies if isinstance(body, list) for node in body]
    if level:
        raise GraphError(f"loops nest at most {MAX_DEPTH} deep", code="too_deep")


KINDS["scan"] = ScanDeclaration
