"""Builds one program's graph of primitives, and keeps the programs that were compiled."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from gradwire_engine.codegen.machine import Vectors
from gradwire_engine.compiler.pipeline import compile_plan
from gradwire_engine.compiler.plan import Plan
from gradwire_engine.compiler.program import Program
from gradwire_engine.core.dtypes import DType
from gradwire_engine.core.errors import blaming
from gradwire_engine.core.scope import Scope, entering
from gradwire_engine.core.sizes import Shape
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.binding import Needs, needs_of
from gradwire_engine.ops.indexing import take
from gradwire_engine.primitives.base import Placeholder
from gradwire_engine.transforms.expansion import expand

# A program's slots are the leaves' names, and these, which no node can have.
KEY, ROWS = ":key", ":rows"
STAND_IN = ":given"  # after the name of a parameter for which a call brings its own value

V = TypeVar("V")


class Cut(NamedTuple):
    """Takes `rows` rows, by the slot ROWS, from every input that has the size `over`."""

    over: str
    rows: int


class Binding(NamedTuple):
    """All that a program depends on, besides its graph and its query."""

    shapes: tuple[tuple[int, ...], ...]
    sizes: tuple[tuple[str, int], ...]
    stand_ins: tuple[str, ...]
    training: bool
    cut: Cut | None = None
    vectors: Vectors | None = None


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
        self._slots: dict[str, Tensor] = {}
        sizes = dict(binding.sizes) | (dict([binding.cut]) if binding.cut else {})
        self.scope = Scope("expanding", graph.dtype, binding.training, sizes=sizes, key=self.slot(KEY, (2,), "int64"))
        with entering(self.scope):
            for name, shape in zip(needs.leaves, binding.shapes, strict=True):
                self.scope.expanded[graph[name]] = self._leaf(name, shape)
            for name in needs.shaped:
                with blaming(name):
                    self.scope.expanded[graph[name]] = self.slot(
                        name, tuple(map(self.scope.size, graph[name].shape)), graph[name].dtype
                    )

    def _leaf(self, name: str, shape: Shape) -> Tensor:
        leaf, cut = self.graph[name], self.binding.cut
        value = self.slot(name + STAND_IN if name in self.binding.stand_ins else name, shape, leaf.dtype)
        for axis, size in enumerate(leaf.shape):
            if cut and size == cut.over:
                value = take(value, self.slot(ROWS, (cut.rows,), "int64"), axis=axis)
        return value

    def slot(self, name: str, shape: Shape, dtype: DType) -> Tensor:
        if name not in self._slots:
            self._slots[name] = Placeholder(name, shape, dtype)()
        return self._slots[name]

    def resident(self, name: str) -> Tensor:
        """The session's own parameter, even if the call has a stand-in for it."""
        return self.slot(name, self.graph[name].shape, self.graph[name].dtype)

    def __getitem__(self, name: str) -> Tensor:
        return expand([self.graph[name]], {})[0]


class _Recent(Generic[V]):
    """The values that were asked for last. Unlike `functools.lru_cache`, it does not keep the graphs alive."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, threading.Lock()
        self._values: OrderedDict[Hashable, V] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        value = make()
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._capacity:
                self._values.popitem(last=False)
        return value


_needs = _Recent[Needs](1024)
_programs = _Recent[Program](512)


def needs_for(graph: Graph, query: Query) -> Needs:
    def make() -> Needs:
        query.check(graph)
        return needs_of(graph, query.computed(), query.shaped())

    return _needs.get((graph.digest, query), make)


def program_for(graph: Graph, query: Query, binding: Binding) -> Program:
    def make() -> Program:
        trace = Trace(graph, needs_for(graph, query), binding)
        with entering(trace.scope):
            return compile_plan(query.plan(trace), binding.vectors)

    return _programs.get((graph.digest, query, binding), make)
