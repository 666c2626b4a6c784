"""A model's state: its graph, its resident tensors, and its optimizer's state.

Any number of threads may read a model at once. The caller must keep a change apart from reads and other changes.
Arrays are copy-on-write: one that is shared with a tape, a fork or a reply is frozen, and a step copies it first.
"""

import math
import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from gradwire_engine.codegen.machine import VectorUnit
from gradwire_engine.compiler.program import Program
from gradwire_engine.core.arrays import SparseGradient, read_array
from gradwire_engine.core.context import require_blocking
from gradwire_engine.core.dtypes import DTYPE_NAMES, Array
from gradwire_engine.core.errors import GraphError, attach_node, errors_at, quote
from gradwire_engine.core.leaves import ConstantLeaf, Parameter
from gradwire_engine.core.memory import check_model_bytes, copy_array, freeze, zeros
from gradwire_engine.core.sizes import shapes_differ
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.graph import Graph, match_names
from gradwire_engine.model.dirty_rows import DirtyRows
from gradwire_engine.model.feed import RANDOM_KEY, Extras, Feed, Slot
from gradwire_engine.model.initialization import grow_table, initial_bytes, initial_values
from gradwire_engine.model.optimizer_state import DEFAULT, OptimizerState, UpdateRule, check_trainable
from gradwire_engine.model.settings import CallSettings
from gradwire_engine.nn.optimizers import Optimizer
from gradwire_engine.runtime.remote import RemoteExecutor
from gradwire_engine.runtime.thread_pool import ThreadPool

WriteListener: TypeAlias = Callable[[Slot, Array | None, Array, DirtyRows | None], None]
"""Gets the slot, its array so far, the array that will be written, and for a sparse table the flags of its rows."""

_fresh_keys = random.Random()


class Backend(NamedTuple):
    """Where a model's programs run. The default is the calling thread alone."""

    pool: ThreadPool | None = None
    executor: RemoteExecutor | None = None
    vectors: VectorUnit | None = None
    """The vector registers to compile for. The default is this machine's."""


class Model:
    """A graph with values for its leaves. A method that raises an error has changed nothing."""

    def __init__(
        self,
        graph: Graph,
        seed: int = 0,
        backend: Backend = Backend(),  # noqa: B008 - it is immutable
        *,
        tensors: dict[str, Array] | None = None,
    ) -> None:
        """Without `tensors`, the leaves get their declared values, or are drawn from their initializers."""
        self.graph, self.seed, self.backend = graph, seed, backend
        self.tensors = tensors or {}
        self.optimizer_state = OptimizerState()
        self.assignments = 0
        self.attached_bytes = 0
        """What the session holds besides, such as a sampler's draws. It counts against the same limit."""
        self.on_write: WriteListener | None = None
        """Is called before a program writes an array in place."""
        self.recent_programs: dict[Hashable, Program] = {}
        """A shortcut of `execution`. It is dropped whenever the graph or a tensor's shape may have changed."""
        self._dirty_rows: dict[str, DirtyRows] = {}
        self._tensor_bytes = sum(array.nbytes for array in self.tensors.values())
        if tensors is None:
            self._initialize(graph, graph.leaves)

    @property
    def nbytes(self) -> int:
        state = self.optimizer_state
        gradients = (g.values if isinstance(g, SparseGradient) else g for g in state.accumulated.values())
        return (
            self._tensor_bytes
            + self.attached_bytes
            + sum(array.nbytes for array in (*state.arrays.values(), *gradients))
        )

    @property
    def revision(self) -> Hashable:
        """An id that changes whenever the graph or a tensor does."""
        return self.graph.digest, self.assignments, self.optimizer_state.steps, self.optimizer_state.accumulations

    def read(self, names: Sequence[str] | None = None) -> dict[str, Array]:
        """Return resident tensors, by default all parameters. Later changes to the model do not affect them."""
        if names is None or any("*" in name for name in names):
            parameters = [name for name, leaf in self.graph.leaves.items() if isinstance(leaf.node.op, Parameter)]
            names = parameters if names is None else match_names(names, parameters, "parameter")
        for name in names:
            if self.graph[name].name not in self.tensors:
                reason = "has no resident value" if name in self.graph.leaves else "is computed; ask forward for it"
                raise attach_node(name, GraphError(f"it {reason}", code="not_resident"))
        return {name: freeze(self.tensors[name]) for name in names}

    def fork(self) -> "Model":
        """Return a copy that shares the graph, and shares each array until one of the two writes it."""
        fork = Model(self.graph, self.seed, self.backend, tensors=self.read(list(self.tensors)))
        fork.optimizer_state = self.optimizer_state.fork()
        return fork

    def without_optimizer(self) -> "Model":
        """Return a model to send to remote workers. It shares the arrays unfrozen, so send it before the next step."""
        return Model(self.graph, self.seed, tensors=dict(self.tensors))

    # Changes

    def extend(self, nodes: Sequence[object]) -> None:
        graph = self.graph.with_nodes(nodes)
        self._initialize(graph, graph.leaves.after(len(self.graph.leaves)))
        self.graph = graph
        self.recent_programs = {}

    def with_graph(self, graph: Graph) -> "Model":
        """Return a model on another graph, with each tensor that still fits, and its optimizers' state for those."""
        kept = {
            name: freeze(x)
            for name, x in self.tensors.items()
            if (leaf := graph.leaves.get(name)) is not None
            and not isinstance(leaf.node.op, ConstantLeaf)
            and x.dtype == leaf.dtype
            and not shapes_differ(leaf.shape, x.shape)
        }
        model = Model(graph, self.seed, self.backend, tensors=dict(kept))
        model._initialize(graph, {name: leaf for name, leaf in graph.leaves.items() if name not in kept})
        model.optimizer_state = state = self.optimizer_state.fork()
        state.keep_only(kept.keys() & set(graph.trainable))
        for name, rule in state.rules.items():
            try:
                rule.check(graph)
            except GraphError as error:
                error.detail += f"; the optimizer {quote(name) + ' ' if name else ''}lists it, so set that anew first"
                raise
        return model

    def become(self, other: "Model") -> None:
        """Take the whole state of a model that nothing else uses."""
        self.check_growth(other.nbytes + self.attached_bytes - self.nbytes)
        state = other.optimizer_state
        # Another process may have sent the arrays, in memory that kernels cannot use.
        tensors = {name: read_array(freeze(x), DTYPE_NAMES[x.dtype]) for name, x in other.tensors.items()}
        state.arrays = {slot: read_array(freeze(x), DTYPE_NAMES[x.dtype]) for slot, x in state.arrays.items()}
        self.graph, self.seed, self.optimizer_state = other.graph, other.seed, state
        self.tensors, self._tensor_bytes, self._dirty_rows = {}, 0, {}
        self._replace_tensors(tensors)

    def assign(self, values: Mapping[str, object], forgotten_rows: Mapping[str, Array] = {}) -> None:
        """The optimizers lose their state for `forgotten_rows`."""
        arrays = self.graph.read_values(values)
        self.check_growth(self._growth(arrays))
        if forgotten_rows:
            self.optimizer_state.forget_rows(forgotten_rows)
        self._replace_tensors(arrays)

    def _replace_tensors(self, arrays: Mapping[str, Array]) -> None:
        self._put_tensors(arrays)
        self.assignments += 1
        self.recent_programs = {}

    def grow(self, rows: Mapping[str, int]) -> None:
        """Give each named table this many rows."""
        graph = self.graph
        arrays = [*self.tensors.items(), *((slot.name, x) for slot, x in self.optimizer_state.arrays.items())]
        growing = ((rows[name] - len(x), x) for name, x in arrays if name in rows and x.ndim)
        self.check_growth(sum(new_rows * math.prod(x.shape[1:]) * x.itemsize for new_rows, x in growing))
        tables = {name: grow_table(graph, name, self.tensors.get(name), n, self.seed) for name, n in rows.items()}
        for name, table in tables.items():
            with errors_at(name):
                graph = graph.with_grown_table(name, table)
        self.optimizer_state.grow(rows)
        self._dirty_rows = {name: flags for name, flags in self._dirty_rows.items() if name not in rows}
        self._put_tensors(tables)
        self.graph = graph
        self.recent_programs = {}

    def set_optimizer(self, optimizer: Optimizer, name: str = DEFAULT) -> None:
        rule = UpdateRule.of(optimizer, name)
        rule.check(self.graph)
        self.optimizer_state.set_optimizer(rule)

    def check_trainable(self, names: Sequence[str]) -> None:
        check_trainable(self.graph, names)

    def check_growth(self, growth: int) -> None:
        """Raise if this many more bytes would take the model past its limit."""
        if growth > 0:
            check_model_bytes(self.nbytes + growth)

    # What a program runs on

    def feed(self, call: CallSettings, *, is_change: bool = False, training: bool = False) -> Feed:
        """Validate a call's inputs, and choose its random key. `training` is the mode if the call names none.

        Without a seed, a read gets a fresh key. A change gets one from the model's seed and its progress, so that
        training is reproducible.
        """
        if is_change and call.batch:
            raise GraphError(
                "batch gives a result for each point, which a change cannot use; take the mean in the graph"
            )
        if call.seed is not None:
            key = call.seed, 0
        elif is_change:
            state = self.optimizer_state
            key = (self.seed + state.accumulations * 0x2545F4914F6CDD1D) % 2**63, state.steps
        else:
            key = _fresh_keys.getrandbits(63), 0
        mode = training if call.training is None else call.training
        inputs = self.graph.read_values(call.inputs, call.batch, for_one_call=True)
        return Feed(inputs, mode, key, {}, call.check_finite, tuple(call.batch))

    def program_inputs(self, program: Program, feed: Feed, extras: Extras) -> dict[Slot, Array]:
        """Return the array for each of a program's slots. An array that the program writes is first made writable."""
        arrays = dict(extras)
        if RANDOM_KEY in program.inputs:
            arrays[RANDOM_KEY] = np.array(feed.key, np.int64)
        for slot, external in program.inputs.items():
            if slot.source == "dirty":
                arrays[slot] = self._dirty_rows_of(slot.name).flags[slot.part]
            elif slot.source == "state" or external.written:
                arrays[slot] = self._make_writable(slot, program)
            elif slot.source == "given":
                arrays[slot] = feed.inputs[slot.name]
            elif slot.source == "resident":
                arrays[slot] = (feed.resident if slot.name in feed.resident else self.tensors)[slot.name]
        return arrays

    def _make_writable(self, slot: Slot, program: Program) -> Array:
        """Copy a frozen array, or allocate the optimizer's on its first step."""
        external, is_state = program.inputs[slot], slot.source == "state"
        arrays: dict[Any, Array] = self.optimizer_state.arrays if is_state else self.tensors
        key = slot if is_state else slot.name
        before = array = arrays.get(key)
        if array is None or not array.flags.writeable:
            require_blocking()
            if array is None:
                self.check_growth(external.size)
            arrays[key] = array = zeros(external.shape, external.dtype) if array is None else copy_array(array)
        if self.on_write:
            is_sparse = external.shape and Slot("dirty", slot.name, "rows") in program.inputs
            self.on_write(slot, before, array, self._dirty_rows_of(slot.name) if is_sparse else None)
        return array

    def _dirty_rows_of(self, table: str) -> DirtyRows:
        if table not in self._dirty_rows:
            self._dirty_rows[table] = DirtyRows(len(self.tensors[table]))
        return self._dirty_rows[table]

    def _initialize(self, graph: Graph, leaves: Mapping[str, Tensor]) -> None:
        self.check_growth(initial_bytes(graph, leaves))
        self._put_tensors(initial_values(graph, leaves, self.seed))

    def _growth(self, arrays: Mapping[str, Array]) -> int:
        return sum(x.nbytes - (self.tensors[name].nbytes if name in self.tensors else 0) for name, x in arrays.items())

    def _put_tensors(self, arrays: Mapping[str, Array]) -> None:
        """Every resident tensor that appears or changes its size must come through here, to be counted."""
        self._tensor_bytes += self._growth(arrays)
        self.tensors |= arrays
