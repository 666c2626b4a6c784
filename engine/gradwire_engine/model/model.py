"""A graph with its resident tensors and its optimizer. Reads may run side by side; the caller keeps changes apart."""

import secrets
from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from gradwire_engine.codegen.machine import Vectors
from gradwire_engine.compiler.plan import ResultKey
from gradwire_engine.compiler.program import Program
from gradwire_engine.core.arrays import read_array
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, blaming
from gradwire_engine.core.leaves import Parameter
from gradwire_engine.core.memory import allocate, copied, frozen, zeros
from gradwire_engine.core.sizes import whole
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.binding import bind_sizes, read_leaves
from gradwire_engine.model.queries import COTANGENT, Backward, Forward
from gradwire_engine.model.stepping import GRADIENT, POSITION, RATE, Apply, Descend, Rule
from gradwire_engine.model.tracing import KEY, STAND_IN, Binding, Cut, Query, needs_for, program_for
from gradwire_engine.nn.optimizers import Optimizer
from gradwire_engine.primitives.random import stream_of
from gradwire_engine.runtime.team import Team

# By a reply's field, then by node.
Answer: TypeAlias = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Context:
    """The checked circumstances of a call. One that holds all the resident tensors too is a kept tape."""

    inputs: Mapping[str, Array] = field(default_factory=dict)
    training: bool = False
    key: tuple[int, int] = (0, 0)
    resident: Mapping[str, Array] | None = None


class Model:
    def __init__(self, graph: Graph, seed: int = 0, team: Team | None = None, vectors: Vectors | None = None) -> None:
        self.graph, self.seed, self.team, self._vectors = graph, seed, team, vectors
        self.tensors = self._first_values(graph, known=())
        self.accumulated: dict[str, Array] = {}
        self.steps = 0
        self._accumulations = 0
        self._rule: Rule | None = None
        self._state: dict[str, Array] = {}
        self._schedule_start = 0

    # What a session holds

    def extend(self, nodes: Sequence[object]) -> None:
        graph = self.graph.extended(nodes)
        self.tensors |= self._first_values(graph, known=self.graph.leaves)
        self.graph = graph

    def assign(self, values: Mapping[str, object]) -> None:
        self.tensors |= read_leaves(self.graph, values)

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

    @property
    def optimizer(self) -> Optimizer | None:
        return self._rule.optimizer if self._rule else None

    def set_optimizer(self, optimizer: Optimizer) -> None:
        """An optimizer of the same kind keeps its state, and an unchanged schedule its position."""
        self._check_trainable(optimizer.parameters or ())
        earlier = self.optimizer
        if earlier is None or earlier.kind != optimizer.kind:
            self._state = {}
        if earlier is None or (earlier.kind, earlier.schedule) != (optimizer.kind, optimizer.schedule):
            self._schedule_start = self.steps
        self._rule = Rule(optimizer)

    # Calls

    def context(
        self, inputs: Mapping[str, object], training: bool, seed: int | None, *, changes: bool = False
    ) -> Context:
        """Without a seed, a read draws afresh, and a change draws from the model's seed and its progress."""
        if seed is not None:
            key = seed, 0
        elif changes:
            key = (self.seed + self._accumulations * 0x2545F4914F6CDD1D) % 2**63, self.steps
        else:
            key = secrets.randbits(63), 0
        return Context(read_leaves(self.graph, inputs), training, key)

    def kept(self, context: Context) -> Context:
        return replace(context, resident={name: frozen(array) for name, array in self.tensors.items()})

    def forward(self, outputs: Sequence[str], context: Context) -> Answer:
        return self.run(Forward(tuple(outputs)), context)

    def backward(
        self, of: str, wrt: Sequence[str] | None, cotangent: object, outputs: Sequence[str], context: Context
    ) -> Answer:
        dtype = self.graph[of].dtype
        if wrt is None and not self.graph.trainable:
            raise GraphError("the graph has no trainable parameters; name nodes in wrt", code="no_parameters")
        with blaming(of):
            extras = {} if cotangent is None else {COTANGENT: read_array(cotangent, dtype)}
        shape = extras[COTANGENT].shape if extras else None
        return self.run(
            Backward(of, self.graph.trainable if wrt is None else tuple(wrt), tuple(outputs), shape), context, extras
        )

    def accumulate(self, gradients: Mapping[str, Array]) -> None:
        """Add the gradients of trainable parameters to those that the next bare step applies."""
        for name in filter(gradients.__contains__, self.graph.trainable):
            total = copied(gradients[name])
            with np.errstate(all="ignore"):
                total += self.accumulated.get(name, 0)
            self.accumulated = self.accumulated | {name: total}
        self._accumulations += 1

    def descend(self, loss: str, outputs: Sequence[str], context: Context) -> Answer:
        return self._step(Descend(loss, tuple(outputs), self.rule), context, {})

    def apply(self, gradients: Mapping[str, object] | None, outputs: Sequence[str], context: Context) -> Answer:
        """Step along these gradients, or else along what has accumulated, which is then cleared."""
        self._check_trainable(list(gradients or ()))
        arrays = self.accumulated if gradients is None else read_leaves(self.graph, gradients)
        moved = tuple(name for name in self.rule.parameters(self.graph) if name in arrays)
        if not moved:
            raise GraphError(
                "there is no gradient for a parameter that the optimizer moves; "
                "give a loss or gradients, or call backward with accumulate first",
                code="no_gradients",
            )
        answer = self._step(Apply(moved, tuple(outputs), self.rule), context, {p + GRADIENT: arrays[p] for p in moved})
        if gradients is None:
            self.accumulated = {}
        return answer

    # What solvers build on

    @property
    def rule(self) -> Rule:
        if self._rule is None:
            raise GraphError(
                'the session has no optimizer; set one first, such as {"kind": "adam"}', code="no_optimizer"
            )
        return self._rule

    def run(self, query: Query, context: Context, extras: Mapping[str, Array] | None = None) -> Answer:
        program = self.program(query, context)
        return _grouped(program.run(self.arrays(program, context, extras or {}), self.team))

    def sizes(self, query: Query, context: Context) -> dict[str, int]:
        return bind_sizes(self.graph, needs_for(self.graph, query), context.inputs, self._visible(context))

    def program(self, query: Query, context: Context, cut: Cut | None = None) -> Program:
        needs, arrays = needs_for(self.graph, query), self._visible(context)
        sizes = bind_sizes(self.graph, needs, context.inputs, arrays)
        shapes = tuple([arrays[name].shape for name in needs.leaves])
        stand_ins = tuple([name for name in context.inputs if isinstance(self.graph[name].node.op, Parameter)])
        binding = Binding(shapes, tuple(sizes.items()), stand_ins, context.training, cut, self._vectors)
        return program_for(self.graph, query, binding)

    def arrays(self, program: Program, context: Context, extras: Mapping[str, Array]) -> dict[str, Array]:
        """An array for each of a program's slots that is not streamed. Those that it writes are the model's own."""
        arrays = {}
        for slot, port in program.inputs.items():
            if port.written:
                home = self.tensors if slot in self.tensors else self._state
                if slot not in home:
                    home[slot] = zeros(port.shape, port.dtype)
                elif not home[slot].flags.writeable:
                    home[slot] = copied(home[slot])
                arrays[slot] = home[slot]
            elif slot in extras:
                arrays[slot] = extras[slot]
            elif slot == KEY:
                arrays[slot] = np.array(context.key, np.int64)
            elif slot == RATE:
                arrays[slot] = np.array(self.rule.optimizer.lr, np.float64)
            elif slot == POSITION:
                arrays[slot] = np.array(self.schedule_position, np.float64)
            elif (name := slot.removesuffix(STAND_IN)) in context.inputs:
                arrays[slot] = context.inputs[name]
            elif slot in self.tensors:
                arrays[slot] = (context.resident or self.tensors).get(slot, self.tensors[slot])
        return arrays

    @property
    def schedule_position(self) -> int:
        return self.steps - self._schedule_start

    def count_steps(self, steps: int) -> None:
        self.steps += steps
        self._accumulations = 0

    def _step(self, query: Query, context: Context, extras: Mapping[str, Array]) -> Answer:
        answer = self.run(query, context, extras)
        self.count_steps(1)
        return answer

    def _visible(self, context: Context) -> dict[str, Array]:
        return {**self.tensors, **(context.resident or {}), **context.inputs}

    def _check_trainable(self, names: Sequence[str]) -> None:
        trainable = set(self.graph.trainable)
        for name in names:
            if self.graph[name].name not in trainable:
                with blaming(name):
                    raise GraphError("it is not a trainable parameter", code="not_trainable")

    def _first_values(self, graph: Graph, known: Container[str]) -> dict[str, Array]:
        values = {}
        for name, tensor in graph.leaves.items():
            leaf = tensor.node.op
            if name in known:
                continue
            if leaf.value is not None:
                values[name] = leaf.value
            elif isinstance(leaf, Parameter) and leaf.init:
                with blaming(name):
                    values[name] = array = allocate(whole(tensor.shape), tensor.dtype)
                    if array.size:  # keyed by name, so that adding a node changes no other's first value
                        rng = np.random.default_rng([self.seed, stream_of(name)])
                        with np.errstate(all="ignore"):
                            array[...] = leaf.init.draw(array.shape, rng)
        return values


def _grouped(results: Mapping[ResultKey, Array]) -> Answer:
    answer: Answer = defaultdict(dict)
    for (part, name), array in results.items():
        answer[part][name] = array
    return answer
