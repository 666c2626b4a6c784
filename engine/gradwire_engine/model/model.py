"""A graph with its resident tensors and its optimizer. Reads may run side by side; the caller keeps changes apart."""

import math
import random
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gradwire_engine.codegen.machine import Vectors
from gradwire_engine.compiler.program import Port, Program
from gradwire_engine.core.allowance import take_time
from gradwire_engine.core.arrays import SparseGradient, read_array
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, blaming
from gradwire_engine.core.leaves import Parameter, is_sparse
from gradwire_engine.core.memory import check_model_bytes, copied, frozen, zeros
from gradwire_engine.core.sizes import mismatch, show
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model import initial
from gradwire_engine.model.binding import Binding, Cut, bind, read_leaves
from gradwire_engine.model.cache import needs_for, program_for
from gradwire_engine.model.calls import CallSettings
from gradwire_engine.model.derivatives import Hessian, Hvp, Jacobian, Jvp, tangent_slot
from gradwire_engine.model.descent import Descent
from gradwire_engine.model.gradients import in_order, padded, read_gradient
from gradwire_engine.model.ledger import Ledger, Touched
from gradwire_engine.model.queries import Backward, Forward
from gradwire_engine.model.slots import COTANGENT, KEY, Slot
from gradwire_engine.model.spreading import spread
from gradwire_engine.model.stepping import Apply, Descend
from gradwire_engine.model.tracing import Query
from gradwire_engine.nn.optimizers import Optimizer
from gradwire_engine.runtime.team import Team

# By a reply's field, then by node.
Answer: TypeAlias = dict[str, dict[str, Any]]

_MOST_RECENT = 16
_fresh_draws = random.Random()


class Context(NamedTuple):
    """The checked circumstances of a call. One that holds the resident tensors too is a kept forward pass."""

    inputs: Mapping[str, Array] = {}
    training: bool = False
    key: tuple[int, int] = (0, 0)
    resident: Mapping[str, Array] = {}
    check_finite: bool = False
    batch: tuple[str, ...] = ()
    """The names whose inputs or tangents have a leading axis of points."""


class Model:
    def __init__(
        self,
        graph: Graph,
        seed: int = 0,
        team: Team | None = None,
        vectors: Vectors | None = None,
        *,
        tensors: dict[str, Array] | None = None,
    ) -> None:
        self.graph, self.seed, self.team, self._vectors = graph, seed, team, vectors
        self.descent = Descent()
        self.tensors = tensors or {}
        if tensors is None:
            self.check_growth(initial.first_bytes(graph))
            self.tensors = initial.first_values(graph, seed)
        self.assignments = 0
        self.ledger: Ledger | None = None
        """Is told of every write in place."""
        self._touched: dict[str, Touched] = {}
        self._recent: dict[Hashable, Program] = {}
        """By all that a call brings, which spares a repeated one the work of binding."""

    # What a session holds

    @property
    def size(self) -> int:
        """In bytes."""
        gradients = (g.values if isinstance(g, SparseGradient) else g for g in self.descent.accumulated.values())
        return sum(array.nbytes for array in (*self.tensors.values(), *self.descent.state.values(), *gradients))

    def check_growth(self, growth: int) -> None:
        if growth > 0:
            check_model_bytes(self.size + growth)

    def extend(self, nodes: Sequence[object]) -> None:
        graph = self.graph.extended(nodes)
        self.check_growth(initial.first_bytes(graph, known=self.graph.leaves))
        self.tensors |= initial.first_values(graph, self.seed, known=self.graph.leaves)
        self.graph, self._recent = graph, {}

    def assign(self, values: Mapping[str, object]) -> None:
        arrays = read_leaves(self.graph, values)
        replaced = (self.tensors[name] for name in arrays if name in self.tensors)
        self.check_growth(sum(x.nbytes for x in arrays.values()) - sum(x.nbytes for x in replaced))
        self.tensors |= arrays
        self.assignments += 1
        self._recent = {}

    def grow(self, rows: Mapping[str, int]) -> None:
        graph = self.graph
        held = [*self.tensors.items(), *((slot.name, x) for slot, x in self.descent.state.items())]
        growing = ((rows[name] - len(x), x) for name, x in held if name in rows and x.ndim)
        self.check_growth(sum(more * math.prod(x.shape[1:]) * x.itemsize for more, x in growing))
        tables = {
            name: initial.grown(graph, name, self.tensors.get(name), count, self.seed) for name, count in rows.items()
        }
        for name, table in tables.items():
            with blaming(name):
                graph = graph.grown(name, table)
        self.descent.grow(rows)
        self._touched = {name: flags for name, flags in self._touched.items() if name not in rows}
        self.graph, self.tensors, self._recent = graph, self.tensors | tables, {}

    def read(self, names: Sequence[str] | None = None) -> dict[str, Array]:
        """Resident tensors, as they are now whatever comes later. By default, all parameters."""
        if names is None:
            names = [name for name, leaf in self.graph.leaves.items() if isinstance(leaf.node.op, Parameter)]
        for name in names:
            if self.graph[name].name not in self.tensors:
                with blaming(name):
                    reason = "has no resident value" if name in self.graph.leaves else "is computed; ask forward for it"
                    raise GraphError(f"it {reason}", code="not_resident")
        return {name: frozen(self.tensors[name]) for name in names}

    def set_optimizer(self, optimizer: Optimizer) -> None:
        self._check_trainable(optimizer.parameters or ())
        self.descent.use(optimizer)

    # Calls

    def context(
        self,
        inputs: Mapping[str, object],
        training: bool,
        seed: int | None,
        batch: Sequence[str] = (),
        *,
        changes: bool = False,
        check_finite: bool = False,
    ) -> Context:
        """Without a seed, a read draws afresh, and a change draws from the model's seed and its progress."""
        if seed is not None:
            key = seed, 0
        elif changes:
            key = (self.seed + self.descent.accumulations * 0x2545F4914F6CDD1D) % 2**63, self.descent.steps
        else:
            key = _fresh_draws.getrandbits(63), 0
        return Context(read_leaves(self.graph, inputs, batch), training, key, {}, check_finite, tuple(batch))

    def call_context(self, call: CallSettings, *, changes: bool = False, training: bool = False) -> Context:
        """`training` is the mode if the call names none."""
        if changes and call.batch:
            raise GraphError(
                "batch gives a result for each point, which a change cannot use; take the mean in the graph"
            )
        mode = training if call.training is None else call.training
        return self.context(call.inputs, mode, call.seed, call.batch, changes=changes, check_finite=call.check_finite)

    def kept(self, context: Context) -> Context:
        return context._replace(resident={name: frozen(array) for name, array in self.tensors.items()})

    def forward(self, outputs: Sequence[str], context: Context) -> Answer:
        return self.run(Forward(tuple(outputs)), context)

    def backward(
        self,
        of: str,
        wrt: Sequence[str] | None,
        cotangent: object,
        outputs: Sequence[str],
        context: Context,
        accumulate: bool = False,
    ) -> Answer:
        dtype, wrt, extras = self.graph[of].dtype, self.variables(wrt), {}
        if accumulate:
            take_time()
            new = set(wrt).intersection(self.graph.trainable) - self.descent.accumulated.keys()
            self.check_growth(sum(self.tensors[name].nbytes for name in new if not is_sparse(self.graph[name])))
        if cotangent is not None:
            with blaming(of):
                extras[COTANGENT] = read_array(cotangent, dtype)
        shape = extras[COTANGENT].shape if extras else None
        answer = self.run(
            Backward(of, wrt, tuple(outputs), shape, accumulate and not context.resident), context, extras
        )
        found = answer["gradients"] | answer["zeros"]
        for name, rows in answer["rows"].items():
            found[name] = in_order(self.tensors[name].shape, rows, found[name])
        if accumulate:
            names = filter(answer["gradients"].__contains__, self.graph.trainable)
            self.descent.accumulate(
                {name: padded(found[name], self.tensors[name].shape) for name in names}
            )  # a tape may predate `grow`
        return {"values": answer["values"], "gradients": {name: found[name] for name in wrt}}

    def directional(
        self,
        kind: Literal["jvp", "hvp"],
        of: str,
        tangents: Mapping[str, object],
        outputs: Sequence[str],
        context: Context,
        cotangent: Array | None = None,
    ) -> Answer:
        """A `cotangent` weights the elements of `of`, for an `hvp`."""
        extras, shapes = {}, []
        for name, value in tangents.items():
            like = self.graph[name]
            with blaming(name):
                extras[tangent_slot(name)] = array = read_array(value, like.dtype)
            shapes.append(array.shape[self._has_points(name, array, context) :])
        query = (Jvp if kind == "jvp" else Hvp)(of, tuple(tangents), tuple(outputs), tuple(shapes))
        if cotangent is not None and isinstance(query, Hvp):
            extras[COTANGENT] = read_array(cotangent, self.graph[of].dtype)
            query = replace(query, cotangent_shape=cotangent.shape)
        return self.run(query, context, extras)

    def whole(
        self,
        kind: Literal["jacobian", "hessian"],
        of: str,
        wrt: Sequence[str] | None,
        flat: bool,
        outputs: Sequence[str],
        context: Context,
    ) -> Answer:
        return self.run(
            (Jacobian if kind == "jacobian" else Hessian)(of, self.variables(wrt), tuple(outputs), flat), context
        )

    def descend(self, loss: str, outputs: Sequence[str], context: Context) -> Answer:
        return self._step(Descend(loss, tuple(outputs), self.descent.rule), context, {})

    def apply(self, given: Mapping[str, object] | None, outputs: Sequence[str], context: Context) -> Answer:
        """Step along these gradients, or else along what has accumulated, which is then cleared."""
        self._check_trainable(list(given or ()))
        take_time()
        known = (
            self.descent.accumulated
            if given is None
            else {p: read_gradient(self.graph, p, g) for p, g in given.items()}
        )
        moved, extras = dict[str, int | None](), dict[Slot, Array]()
        for name in filter(known.__contains__, self.descent.rule.parameters(self.graph)):
            if isinstance(gradient := known[name], SparseGradient):
                moved[name] = places = 1 << len(gradient.rows).bit_length()  # few sizes, so few programs
                extras[Slot("call", name, "rows")] = initial.with_rows(gradient.rows + 1, places) - 1
                extras[Slot("call", name, "gradient")] = initial.with_rows(gradient.values, places)
            else:
                moved[name], extras[Slot("call", name, "gradient")] = None, gradient
        if not moved:
            raise GraphError(
                "there is no gradient for a parameter that the optimizer moves; "
                "give a loss or gradients, or call backward with accumulate first",
                code="no_gradients",
            )
        answer = self._step(Apply(tuple(moved.items()), tuple(outputs), self.descent.rule), context, extras)
        if given is None:
            self.descent.accumulated = {}
        return answer

    # What solvers build on

    def variables(self, wrt: Sequence[str] | None) -> tuple[str, ...]:
        """What to differentiate by."""
        if wrt is None and not self.graph.trainable:
            raise GraphError("the graph has no trainable parameters; name nodes in wrt", code="no_parameters")
        return self.graph.trainable if wrt is None else tuple(dict.fromkeys(wrt))

    def used_parameters(self, name: str) -> tuple[str, ...]:
        """The trainable ones that a node is computed from."""
        used = set(needs_for(self.graph, Forward((name,))).leaves)
        return tuple(filter(used.__contains__, self.graph.trainable))

    def recent_program(self, query: Query, context: Context, extras: Mapping[Slot, Array]) -> Program:
        recent = self._recent
        shapes = [(name, x.shape) for part in (context.inputs, extras, context.resident) for name, x in part.items()]
        key = query, context.training, context.check_finite, context.batch, len(context.inputs), *shapes
        if (program := recent.get(key)) is None:
            if len(recent) >= _MOST_RECENT:
                recent.clear()
            recent[key] = program = program_for(self.graph, query, self.binding(query, context, extras))
        return program

    def run(self, query: Query, context: Context, extras: Mapping[Slot, Array] = {}) -> Answer:
        program = self.recent_program(query, context, extras)
        crew = self.team.crew if context.batch and self.team and not program.is_quick else None
        if crew and (found := spread(self, crew, query, (context, extras), self._stacks(context, extras))):
            return found
        if not program.is_quick:
            take_time()
        answer: Answer = defaultdict(dict)
        for (part, name), array in program.run(self.arrays(program, context, extras), self.team).items():
            answer[part][name] = array
        return answer

    def binding(self, query: Query, context: Context, extras: Mapping[Slot, Array] | None = None) -> Binding:
        arrays, stacks = {**self.tensors, **context.resident, **context.inputs}, self._stacks(context, extras or {})
        arrays |= {slot.name: np.broadcast_to(0, x.shape[1:]) for slot, x in stacks.items() if slot.source == "given"}
        binding = bind(self.graph, needs_for(self.graph, query), arrays, tuple(context.inputs), context.training)
        points = max(map(len, stacks.values()), default=0)
        return binding._replace(
            check_finite=context.check_finite, batched=frozenset(stacks), points=points, vectors=self._vectors
        )

    def program(self, query: Query, context: Context, cut: Cut | None = None) -> Program:
        return program_for(self.graph, query, self.binding(query, context)._replace(cut=cut))

    def arrays(self, program: Program, context: Context, extras: Mapping[Slot, Array]) -> dict[Slot, Array]:
        """What to run a program on, but for its streams. Arrays that it writes are first made the model's alone."""
        arrays = dict(extras)
        if KEY in program.inputs:
            arrays[KEY] = np.array(context.key, np.int64)
        for slot, port in program.inputs.items():
            if slot.source == "touched":
                arrays[slot] = self._flags(slot.name).flags[slot.part]
            elif slot.source == "state" or port.written:
                arrays[slot] = self._writable(slot, port, program)
            elif slot.source == "given":
                arrays[slot] = context.inputs[slot.name]
            elif slot.source == "resident":
                arrays[slot] = (context.resident if slot.name in context.resident else self.tensors)[slot.name]
        return arrays

    def _flags(self, table: str) -> Touched:
        if table not in self._touched:
            self._touched[table] = Touched(len(self.tensors[table]))
        return self._touched[table]

    def _writable(self, slot: Slot, port: Port, program: Program) -> Array:
        home: dict[Any, Array] = self.descent.state if slot.source == "state" else self.tensors
        before = array = home.get(key := slot if slot.source == "state" else slot.name)
        if array is None or not array.flags.writeable:
            take_time()
            if array is None:
                self.check_growth(port.size)
            home[key] = array = zeros(port.shape, port.dtype) if array is None else copied(array)
        if self.ledger:
            by_rows = port.shape and Slot("touched", slot.name, "rows") in program.inputs
            self.ledger.writing(slot.array_name, before, array, self._flags(slot.name) if by_rows else None)
        return array

    def _has_points(self, name: str, array: Array, context: Context) -> bool:
        return name in context.batch and array.ndim == self.graph[name].ndim + 1

    def _stacks(self, context: Context, extras: Mapping[Slot, Array]) -> dict[Slot, Array]:
        """The inputs and tangents that hold a batch of points."""
        stacks: dict[Slot, Array] = {}
        for name in context.batch:
            expected = show(("points", *self.graph[name].shape))
            given = {Slot("given", name): context.inputs.get(name), tangent_slot(name): extras.get(tangent_slot(name))}
            found = {slot: x for slot, x in given.items() if x is not None and self._has_points(name, x, context)}
            stacks |= found
            with blaming(name):
                if not found:
                    raise mismatch(
                        f"it is in batch, so the call must bring an input or a tangent of shape {expected} for it"
                    )
                if len(lengths := dict.fromkeys(map(len, stacks.values()))) > 1:
                    raise mismatch(f"all in batch must have the same number of points, got {show(list(lengths))}")
        return stacks

    def _step(self, query: Query, context: Context, extras: Mapping[Slot, Array]) -> Answer:
        with self.descent.trying():
            answer = self.run(query, context, {**extras, **self.descent.scalars()})
        self.descent.count(1)
        return answer

    def _check_trainable(self, names: Sequence[str]) -> None:
        trainable = set(self.graph.trainable)
        for name in names:
            if self.graph[name].name not in trainable:
                with blaming(name):
                    raise GraphError("it is not a trainable parameter", code="not_trainable")
