"""Jacobians and Hessians in sparse form, for calls and for solvers.

The pattern and its colouring are found once, and cached. One program then takes a directional derivative for each
colour, and picks the entries out of them.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import xxhash
from scipy import sparse

from gradwire_engine.compiler.plan import Plan, ResultKey
from gradwire_engine.compiler.program import Program
from gradwire_engine.compiler.stages import compile_plan
from gradwire_engine.core.arrays import read_array
from gradwire_engine.core.caching import Cache
from gradwire_engine.core.context import building, require_blocking
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.leaves import Parameter
from gradwire_engine.core.memory import freeze
from gradwire_engine.core.scope import use_scope
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.binding import bind
from gradwire_engine.model.execution import get_dependencies, run_program
from gradwire_engine.model.feed import NO_EXTRAS, Extras, Feed, Slot
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import evaluate
from gradwire_engine.model.tracing import MatrixQuery, Query, Results, Trace
from gradwire_engine.primitives.indexing import Gather
from gradwire_engine.primitives.layout import full, reshape
from gradwire_engine.sparsity.colouring import colour
from gradwire_engine.sparsity.reachability import Pattern
from gradwire_engine.transforms.jacobians import compressed_jacobian, count_elements, flatten_all
from gradwire_engine.transforms.patterns import PatternFinder

R = TypeVar("R")

_COLUMN_COLOURS, _ROW_COLOURS, _POSITIONS = (Slot("call", "colouring", part) for part in ("columns", "rows", "entries"))
_ENTRIES = ResultKey("entries")
_LAYOUT_CACHE_BYTES = 128 << 20


class _Layout(NamedTuple):
    pattern: Pattern
    row: Array
    col: Array
    passes: tuple[int, int]
    extras: Extras


_selector_programs = Cache[Hashable, Sequence[Program]](256)
"""For each query, the program that computes the data on which its pattern depends, or no program if there is none."""
_layouts = Cache[Hashable, _Layout](_LAYOUT_CACHE_BYTES, lambda x: (1 << 16) + 32 * (len(x.row) + sum(x.pattern.shape)))


class SparseMatrix(Generic[R]):
    """The matrix of a query, with a pattern that holds at any values of the parameters.

    The pattern may depend on indices and other data in the feed, so later feeds must have the same.
    """

    def __init__(
        self, model: Model, query: MatrixQuery[R], feed: Feed, extras: Extras = NO_EXTRAS, max_density: float = 1
    ) -> None:
        """Raise `LimitError` if more than the fraction `max_density` of the entries is in the pattern."""
        self._model = model
        self._layout = layout = _find_layout(model, query, feed, extras, max_density)
        self._query = _EntriesQuery(query, *layout.passes, len(layout.row))
        self.pattern, self.row, self.col, self.passes = layout.pattern, layout.row, layout.col, sum(layout.passes)

    def evaluate(self, feed: Feed, extras: Extras = NO_EXTRAS) -> tuple[R, Array]:
        """Return the query's own result, and the entries in the order of the pattern."""
        return evaluate(self._model, self._query, feed, {**extras, **self._layout.extras})

    def with_entries(self, entries: Array) -> "sparse.csr_array[np.float64, tuple[int, int]]":
        pattern = self.pattern
        return sparse.csr_array((entries.astype(float, copy=False), pattern.indices, pattern.indptr), pattern.shape)


def _find_layout(model: Model, query: MatrixQuery[Any], feed: Feed, extras: Extras, max_density: float) -> _Layout:
    require_blocking()
    graph, dependencies = model.graph, get_dependencies(model.graph, query, feed)
    binding = bind(model, dependencies, feed, extras)._replace(check_finite=False)
    key = graph.digest, query, binding, max_density

    def is_data(slot: Hashable) -> bool:
        if not isinstance(slot, Slot) or slot.source == "call" or slot in binding.batched:
            return False
        return not isinstance(graph[slot.name].node.op, Parameter) and slot.name not in query.variables()

    def analyse() -> tuple[PatternFinder, int]:
        trace = Trace(graph, dependencies, binding)
        with building(hash(key)), use_scope(trace.scope):
            trace.expand(query)
            y, inputs = query.matrix_function(trace)
            finder = PatternFinder(y, inputs, is_data)
            if _selector_programs.get(key) is None:
                plan = Plan({ResultKey(str(k)): x for k, x in enumerate(finder.wanted.values())})
                _selector_programs[key] = [compile_plan(plan, binding.vectors)] if plan.results else []
            return finder, math.ceil(max_density * count_elements(y) * sum(map(count_elements, inputs)))

    analysis = None
    while (programs := _selector_programs.get(key)) is None:
        analysis = analyse()
    selectors = [x for program in programs for x in run_program(model, program, feed, extras).values()]
    layout_key = key, *(xxhash.xxh3_128_digest(x.reshape(-1).data) for x in selectors)
    if (layout := _layouts.get(layout_key)) is None:
        finder, max_entries = analysis or analyse()
        pattern = finder.find(dict(zip(finder.wanted, selectors, strict=True)), max_entries)
        _layouts[layout_key] = layout = _lay_out(pattern)
    return layout


def _lay_out(pattern: Pattern) -> _Layout:
    colouring = colour(pattern)
    row, col = (freeze(x.astype(np.int32 if max(pattern.shape) < 2**31 else np.int64)) for x in pattern.tocoo().coords)
    slots = zip((_COLUMN_COLOURS, _ROW_COLOURS, _POSITIONS), colouring, strict=True)
    return _Layout(pattern, row, col, colouring.passes, {slot: freeze(read_array(x, "int64")) for slot, x in slots})


@dataclass(frozen=True)
class _EntriesQuery(Query[tuple[R, Array]]):
    base: MatrixQuery[R]
    forward_passes: int
    reverse_passes: int
    entries: int

    def computed(self) -> tuple[str, ...]:
        return self.base.computed()

    def variables(self) -> tuple[str, ...]:
        return self.base.variables()

    def validate(self, graph: Graph) -> None:
        self.base.validate(graph)

    def plan(self, trace: Trace) -> Plan:
        plan = self.base.plan(trace)
        y, inputs = self.base.matrix_function(trace)
        parts: list[Tensor] = []
        for slot, passes, lines in (
            (_COLUMN_COLOURS, self.forward_passes, inputs),
            (_ROW_COLOURS, self.reverse_passes, [y]),
        ):
            if passes:
                colours = trace.placeholder(slot, (sum(map(count_elements, lines)),), "int64")
                parts.append(compressed_jacobian(y, inputs, colours, passes, reverse=slot is _ROW_COLOURS))
        entries = full((0,), 0, y.dtype)
        if parts:
            positions = trace.placeholder(_POSITIONS, (self.entries,), "int64")
            entries = reshape(Gather()(flatten_all(parts)[None, :, None], positions[None]), (self.entries,))
        return Plan(plan.results | {_ENTRIES: entries}, plan.guards)

    def unpack(self, results: Results) -> tuple[R, Array]:
        return self.base.unpack(results), results[_ENTRIES]
