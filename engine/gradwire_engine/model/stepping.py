"""One optimizer step as a program: gradients, their norm and the checks, and only then the updates."""

import functools
import operator
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gradwire_engine.compiler.plan import Guard, Plan
from gradwire_engine.core.errors import GraphError, NonFiniteError, blaming, quote
from gradwire_engine.core.sizes import mismatch, show
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.queries import check_differentiable, is_scalar, values_of
from gradwire_engine.model.tracing import Query, Trace
from gradwire_engine.nn.optimizers import Optimizer
from gradwire_engine.ops.arithmetic import clip, minimum, sqrt
from gradwire_engine.ops.reductions import sum
from gradwire_engine.primitives.elementwise import cast
from gradwire_engine.primitives.layout import full
from gradwire_engine.transforms.reverse import pull_back

RATE, POSITION, FACTOR = ":lr", ":position", ":factor"
GRADIENT = ":gradient"  # after a parameter's name, as each entry of its optimizer state is
NORM = ("gradient_norm", "")

_HEADROOM = 1e6  # a step may cover at most one part in this many of its type's range


class Rule:
    """An optimizer as a program's key. The rate is left out: it is an input, so changing it compiles nothing."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._key = optimizer.model_dump_json(exclude={"lr"})

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Rule) and self._key == other._key

    def parameters(self, graph: Graph) -> tuple[str, ...]:
        return graph.trainable if self.optimizer.parameters is None else tuple(dict.fromkeys(self.optimizer.parameters))


@dataclass(frozen=True)
class Descend(Query):
    """A step down a loss. Parameters that the loss does not depend on stay as they are, state and all."""

    loss: str
    outputs: tuple[str, ...]
    rule: Rule

    def computed(self) -> tuple[str, ...]:
        return self.loss, *self.outputs

    def check(self, graph: Graph) -> None:
        check_differentiable(graph, self.loss, ())
        if not is_scalar(graph[self.loss]):
            with blaming(self.loss):
                raise mismatch(f"a loss must be one number, got shape {show(graph[self.loss].shape)}; use mean or sum")

    def plan(self, trace: Trace) -> Plan:
        plan, loss, name = Plan(values_of(trace, self.computed())), trace[self.loss], self.loss
        used = [p for p in self.rule.parameters(trace.graph) if trace.graph[p] in trace.scope.expanded]
        found = pull_back([loss], [full(loss.shape, 1, loss.dtype)], [trace[p] for p in used])
        gradients = {p: g for p, g in zip(used, found, strict=True) if g is not None}
        if not gradients:
            with blaming(name):
                raise GraphError("it depends on no parameter that the optimizer moves", code="no_parameters")
        failure = functools.partial(NonFiniteError, f"node {quote(name)}: the loss is not finite", node=name)
        plan.guards.append(Guard(cast(loss, "float64"), failure))
        _add_updates(plan, trace, self.rule.optimizer, gradients)
        return plan


@dataclass(frozen=True)
class Apply(Query):
    """A step along gradients that are known already."""

    parameters: tuple[str, ...]
    outputs: tuple[str, ...]
    rule: Rule

    def computed(self) -> tuple[str, ...]:
        return self.outputs

    def plan(self, trace: Trace) -> Plan:
        plan = Plan(values_of(trace, self.outputs))
        gradients = {p: trace.slot(p + GRADIENT, trace.graph[p].shape, trace.graph[p].dtype) for p in self.parameters}
        _add_updates(plan, trace, self.rule.optimizer, gradients)
        return plan


class _State:
    def __init__(self, plan: Plan, trace: Trace, parameter: str, rate: Tensor) -> None:
        self._plan, self._trace, self._parameter, self.rate = plan, trace, parameter, rate
        earlier = trace.slot(f"{parameter}:step", (), "float64")
        plan.updates[earlier] = self.count = earlier + 1

    def __getitem__(self, name: str) -> Tensor:
        like = self._trace.graph[self._parameter]
        return self._trace.slot(f"{self._parameter}:{name}", like.shape, like.dtype)

    def __setitem__(self, name: str, value: Tensor) -> None:
        self._plan.updates[self[name]] = value


def _add_updates(plan: Plan, trace: Trace, optimizer: Optimizer, gradients: Mapping[str, Tensor]) -> None:
    squares = {name: sum(cast(g, "float64") ** 2) for name, g in gradients.items()}
    plan.results[NORM] = norm = sqrt(functools.reduce(operator.add, squares.values()))
    rate = _rate(plan, trace, optimizer)
    for name, square in squares.items():
        failure = functools.partial(NonFiniteError, f"node {quote(name)}: its gradient is not finite", node=name)
        plan.guards.append(Guard(square, failure))
    plan.guards.append(_overflow_guard(optimizer, gradients, norm, rate))

    states = {name: _State(plan, trace, name, rate) for name in gradients}
    for name, g in gradients.items():
        if optimizer.clip_norm:
            g = g * cast(minimum(optimizer.clip_norm / (norm + 1e-6), 1), g.dtype)
        if optimizer.clip_value:
            g = clip(g, min=-optimizer.clip_value, max=optimizer.clip_value)
        plan.updates[trace.resident(name)] = optimizer.moved(trace.resident(name), g, states[name])


def _rate(plan: Plan, trace: Trace, optimizer: Optimizer) -> Tensor:
    lr, position, previous_factor = (trace.slot(name, (), "float64") for name in (RATE, POSITION, FACTOR))
    if optimizer.schedule is None:
        return lr
    trace.scope.float_type = "float64"  # the caller's nodes are all expanded by now
    rate, factor = optimizer.schedule.rate(lr, position, previous_factor)
    if factor is not None:
        plan.updates[previous_factor] = factor
    return rate


def _overflow_guard(optimizer: Optimizer, gradients: Mapping[str, Tensor], norm: Tensor, rate: Tensor) -> Guard:
    """Finite gradients can still carry a parameter past its type's range."""
    largest = min(float(np.finfo(g.dtype).max) for g in gradients.values())
    reach = minimum(norm, optimizer.clip_value or optimizer.clip_norm or np.inf) * rate
    failure = functools.partial(NonFiniteError, "the learning rate times the gradient is not finite, or nearly so")
    return Guard(reach * (sys.float_info.max / largest * _HEADROOM), failure)
