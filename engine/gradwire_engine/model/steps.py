"""One step of the optimizer, down a loss or along given gradients. A step that fails changes nothing."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradwire_engine.compiler.plan import Plan, ResultKey
from gradwire_engine.core.arrays import SparseGradient
from gradwire_engine.core.context import require_blocking
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, attach_node
from gradwire_engine.core.leaves import is_sparse
from gradwire_engine.core.memory import pad_rows
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.execution import execute
from gradwire_engine.model.feed import SCHEDULE_FACTOR, Extras, Feed, Slot
from gradwire_engine.model.finite_checks import finite_guard
from gradwire_engine.model.gradients import read_gradient
from gradwire_engine.model.model import Model
from gradwire_engine.model.optimizer_state import UpdateRule
from gradwire_engine.model.queries import check_differentiable, check_scalar
from gradwire_engine.model.tracing import Query, Results, Trace
from gradwire_engine.model.updates import GRADIENT_NORM, add_updates, scheduled_rate
from gradwire_engine.ops.shapes import stack
from gradwire_engine.primitives.layout import full
from gradwire_engine.transforms.sparse import SparseRows, merge_rows, sparse_gradient

_RATES, _PREVIOUS_FACTOR = ResultKey("learning rates"), Slot("call", "", "previous factor")


class StepResult(NamedTuple):
    values: dict[str, Array]
    """The values from before the update."""
    gradient_norm: float


def step(
    model: Model, loss: str, feed: Feed, *, outputs: Sequence[str] = (), optimizer: str | None = None
) -> StepResult:
    return _take_step(model, LossStep(tuple(outputs), model.optimizer_state.rule(optimizer), loss), feed, {})


def apply_gradients(
    model: Model,
    given: Mapping[str, object] | None,
    feed: Feed,
    *,
    outputs: Sequence[str] = (),
    optimizer: str | None = None,
) -> StepResult:
    """Step along the given gradients. With None, step along the accumulated ones, and then clear them.

    Those that only another optimizer uses stay.
    """
    model.check_trainable(list(given or ()))
    require_blocking()
    state, rule = model.optimizer_state, model.optimizer_state.rule(optimizer)
    gradients = state.accumulated if given is None else {p: read_gradient(model.graph, p, g) for p, g in given.items()}
    capacities: dict[str, int | None] = {}
    extras: dict[Slot, Array] = {}
    for name in rule.parameters(model.graph):
        gradient = gradients.get(name)
        if isinstance(gradient, SparseGradient):
            # Padding to a power of two, with rows of -1, lets a few programs serve every number of rows.
            capacities[name] = capacity = 1 << len(gradient.rows).bit_length()
            extras[_rows_slot(name)] = pad_rows(gradient.rows + 1, capacity) - 1
            extras[_gradient_slot(name)] = pad_rows(gradient.values, capacity)
        elif gradient is not None:
            capacities[name] = None
            extras[_gradient_slot(name)] = gradient
    if not capacities:
        raise GraphError(
            "there is no gradient for a parameter that the optimizer moves; "
            "give a loss or gradients, or call backward with accumulate first",
            code="no_gradients",
        )
    result = _take_step(model, GradientStep(tuple(outputs), rule, tuple(capacities.items())), feed, extras)
    if given is None:
        others = {name for other in state.rules.values() for name in other.parameters(model.graph)} - capacities.keys()
        state.accumulated = {name: g for name, g in state.accumulated.items() if name in others}
    return result


def next_rates(model: Model, optimizer: str | None = None) -> list[float]:
    """Return the learning rate of an optimizer's next step, and then that of each of its groups."""
    state = model.optimizer_state
    rule = state.rule(optimizer)
    factor = state.arrays.get(SCHEDULE_FACTOR._replace(optimizer=rule.name), np.ones(()))
    query = _RateQuery(rule)
    return query.unpack(execute(model, query, Feed(), state.step_inputs(rule) | {_PREVIOUS_FACTOR: factor}))


@dataclass(frozen=True)
class _RateQuery(Query[list[float]]):
    rule: UpdateRule

    def computed(self) -> tuple[str, ...]:
        return ()

    def plan(self, trace: Trace) -> Plan:
        groups = [k if "lr" in group else None for k, group in enumerate(self.rule.optimizer.groups or ())]
        factor = trace.placeholder(_PREVIOUS_FACTOR, (), "float64")
        return Plan({_RATES: stack(*(scheduled_rate(trace, self.rule, k, factor)[0] for k in (None, *groups)))})

    def unpack(self, results: Results) -> list[float]:
        return list(map(float, results[_RATES]))


def _take_step(model: Model, query: "_Step", feed: Feed, extras: Extras) -> StepResult:
    state = model.optimizer_state
    with state.rollback_on_error():
        results = execute(model, query, feed, {**extras, **state.step_inputs(query.rule)})
    state.count_steps(query.rule, 1)
    return query.unpack(results)


@dataclass(frozen=True)
class _Step(Query[StepResult]):
    outputs: tuple[str, ...]
    rule: UpdateRule

    def computed(self) -> tuple[str, ...]:
        return self.outputs

    def unpack(self, results: Results) -> StepResult:
        return StepResult(self.unpack_values(results), float(results[GRADIENT_NORM]))


@dataclass(frozen=True)
class LossStep(_Step):
    """A step down a loss. A parameter that the loss does not depend on keeps its value and its optimizer state."""

    loss: str

    def computed(self) -> tuple[str, ...]:
        return self.loss, *self.outputs

    def validate(self, graph: Graph) -> None:
        check_differentiable(graph, self.loss, ())
        check_scalar(graph, self.loss, "a loss")

    def plan(self, trace: Trace) -> Plan:
        plan = Plan(trace.values(self.computed()))
        loss = trace[self.loss]
        used = [p for p in self.rule.parameters(trace.graph) if trace.graph[p] in trace.scope.expanded]
        cotangents = trace.pull_back(self.loss, full(loss.shape, 1, loss.dtype), used)
        gradients = {
            p: merge_rows(sparse_gradient(g)) if is_sparse(trace.graph[p]) else g
            for p, g in zip(used, cotangents, strict=True)
            if g is not None
        }
        if not gradients:
            detail = "it depends on no parameter that the optimizer moves"
            raise attach_node(self.loss, GraphError(detail, code="no_parameters"))
        plan.guards.append(finite_guard(loss, "the loss is not finite", self.loss))
        plan.updates |= trace.statistics_updates()
        add_updates(plan, trace, self.rule, gradients)
        return plan


@dataclass(frozen=True)
class GradientStep(_Step):
    """A step along gradients that the call brings."""

    parameters: tuple[tuple[str, int | None], ...]
    """Each parameter's name and, if it is sparse, the number of rows that its gradient is padded to."""

    def plan(self, trace: Trace) -> Plan:
        plan = Plan(trace.values(self.outputs))
        gradients = {name: _given_gradient(trace, name, capacity) for name, capacity in self.parameters}
        add_updates(plan, trace, self.rule, gradients)
        return plan


def _given_gradient(trace: Trace, name: str, capacity: int | None) -> Tensor | SparseRows:
    like = trace.graph[name]
    if capacity is None:
        return trace.placeholder(_gradient_slot(name), like.shape, like.dtype)
    values = trace.placeholder(_gradient_slot(name), (capacity, *like.shape[1:]), like.dtype)
    return SparseRows(trace.placeholder(_rows_slot(name), (capacity,), "int64"), values)


def _gradient_slot(name: str) -> Slot:
    return Slot("call", name, "gradient")


def _rows_slot(name: str) -> Slot:
    return Slot("call", name, "rows")
