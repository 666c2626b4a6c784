"""Builds one program's graph of primitives."""

from dataclasses import dataclass

from gradwire_engine.compiler.plan import Plan
from gradwire_engine.core.dtypes import DType
from gradwire_engine.core.scope import Scope, entering
from gradwire_engine.core.sizes import Shape
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.binding import Binding, Needs
from gradwire_engine.model.slots import KEY, ROWS, Slot
from gradwire_engine.ops.indexing import take
from gradwire_engine.primitives.base import Placeholder
from gradwire_engine.transforms.expansion import expand


@dataclass(frozen=True)
class Query:
    """What a call asks of a graph."""

    def computed(self) -> tuple[str, ...]:
        """The nodes whose values it needs."""
        raise NotImplementedError

    def shaped(self) -> tuple[str, ...]:
        """The nodes that it differentiates by."""
        return ()

    def check(self, graph: Graph) -> None:
        """Refuse a query that makes no sense for this graph, whatever its inputs are."""

    def plan(self, trace: "Trace") -> Plan:
        raise NotImplementedError


class Trace:
    """The program's tensors, by the caller's names."""

    def __init__(self, graph: Graph, needs: Needs, binding: Binding) -> None:
        self.graph, self.binding = graph, binding
        self._slots: dict[Slot, Tensor] = {}
        sizes = dict(binding.sizes) | (dict([binding.cut]) if binding.cut else {})
        self.scope = Scope("expanding", graph.dtype, binding.training, sizes=sizes, key=self.slot(KEY, (2,), "int64"))
        with entering(self.scope):
            for name, shape in zip(needs.leaves + needs.shaped, binding.shapes, strict=True):
                self.scope.expanded[graph[name]] = self._leaf(name, shape)

    def _leaf(self, name: str, shape: Shape) -> Tensor:
        leaf, cut = self.graph[name], self.binding.cut
        value = self.slot(Slot("given" if name in self.binding.given else "resident", name), shape, leaf.dtype)
        for axis, size in enumerate(leaf.shape):
            if cut and size == cut.over:
                value = take(value, self.slot(ROWS, (cut.rows,), "int64"), axis=axis)
        return value

    def slot(self, slot: Slot, shape: Shape, dtype: DType) -> Tensor:
        if slot not in self._slots:
            self._slots[slot] = Placeholder(slot, shape, dtype)()
        return self._slots[slot]

    def resident(self, name: str) -> Tensor:
        """The session's own parameter, even if the call has a stand-in for it."""
        return self.slot(Slot("resident", name), self.graph[name].shape, self.graph[name].dtype)

    def remembered(self) -> dict[Tensor, Tensor]:
        """The updates that layers have asked for."""
        return {self.resident(str(leaf.name)): new for leaf, new in self.scope.updates.items()}

    def __getitem__(self, name: str) -> Tensor:
        return expand([self.graph[name]], {})[0]
