"""The programs that were compiled last."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from gradwire_engine.compiler.pipeline import compile_plan
from gradwire_engine.compiler.program import Program
from gradwire_engine.core.haste import take_time
from gradwire_engine.core.scope import entering
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.binding import Binding, Needs, needs_of
from gradwire_engine.model.tracing import Query, Trace

V = TypeVar("V")


class _LeastRecentlyUsed(Generic[V]):
    """Unlike `functools.lru_cache`, it does not keep the graphs alive."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, threading.Lock()
        self._values: OrderedDict[Hashable, V] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], V]) -> V:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
        take_time()
        value = make()
        with self._lock:
            self._values[key] = value
            if len(self._values) > self._capacity:
                self._values.popitem(last=False)
        return value


_needs = _LeastRecentlyUsed[Needs](1024)
_programs = _LeastRecentlyUsed[Program](512)


def needs_for(graph: Graph, query: Query) -> Needs:
    def make() -> Needs:
        query.check(graph)
        return needs_of(graph, query.computed(), query.shaped())

    return _needs.get((graph.digest, query), make)


def program_for(graph: Graph, query: Query, binding: Binding) -> Program:
    def make() -> Program:
        trace = Trace(graph, needs_for(graph, query), binding)
        with entering(trace.scope):
            return compile_plan(trace.planned(query), binding.vectors)

    return _programs.get((graph.digest, query, binding), make)
