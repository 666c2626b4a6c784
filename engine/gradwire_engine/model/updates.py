"""Adds an optimizer's update to a plan: first the gradients' norm and the guards, and then the new values."""

import functools
import operator
import sys
from collections.abc import Mapping, Sequence

import numpy as np

from gradwire_engine.compiler.plan import Guard, Plan, ResultKey
from gradwire_engine.core.scope import use_scope
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.model.dirty_rows import ROWS_PER_FLAG, DirtyRows
from gradwire_engine.model.feed import SCHEDULE_FACTOR, SCHEDULE_POSITION, Slot, rate_slot
from gradwire_engine.model.finite_checks import finite_guard
from gradwire_engine.model.optimizer_state import UpdateRule
from gradwire_engine.model.tracing import Trace
from gradwire_engine.nn.optimizers import Optimizer
from gradwire_engine.ops.arithmetic import clip, maximum, minimum, sqrt
from gradwire_engine.ops.reductions import sum
from gradwire_engine.primitives.elementwise import cast
from gradwire_engine.primitives.indexing import PickRows
from gradwire_engine.primitives.layout import full
from gradwire_engine.transforms.sparse import SparseRows

GRADIENT_NORM = ResultKey("gradient norm")

_HEADROOM = 1e6  # A step may cover at most one part in this many of its type's range.


class _Update:
    """What an optimizer sees of one parameter and its state. For a sparse table, that is the rows with a gradient."""

    def __init__(self, plan: Plan, trace: Trace, slot: Slot, gradient: Tensor | SparseRows, rate: Tensor) -> None:
        """`slot` is that of the parameter's count of steps."""
        self._plan, self._trace, self._slot, self._name, self.rate = plan, trace, slot, slot.name, rate
        self._rows = gradient.rows if isinstance(gradient, SparseRows) else None
        self.gradient = gradient.values if isinstance(gradient, SparseRows) else gradient
        self.parameter = self._read(trace.resident(slot.name))
        earlier = trace.placeholder(slot, (), "float64")
        plan.updates[earlier] = self.count = earlier + 1
        if self._rows is not None:
            self._mark_dirty(self._rows)

    def __getitem__(self, part: str) -> Tensor:
        return self._read(self._state(part))

    def __setitem__(self, part: str, value: Tensor) -> None:
        self._write(self._state(part), value)

    def move_to(self, value: Tensor) -> None:
        self._write(self._trace.resident(self._name), value)

    def _mark_dirty(self, rows: Tensor) -> None:
        table_rows = int(self._trace.graph[self._name].shape[0])
        for level, span in ROWS_PER_FLAG.items():
            shape = (DirtyRows.flag_count(table_rows, level),)
            flags = self._trace.placeholder(Slot("dirty", self._name, level), shape, "bool")
            self._plan.updates[flags] = SparseRows(rows // span if span > 1 else rows, full(rows.shape, True, "bool"))

    def _state(self, part: str) -> Tensor:
        like = self._trace.graph[self._name]
        return self._trace.placeholder(self._slot._replace(part=part), like.shape, like.dtype)

    def _read(self, table: Tensor) -> Tensor:
        if self._rows is None:
            return table
        if table.shape[0] == 0:
            return full(self.gradient.shape, 0, table.dtype)
        return PickRows()(table, self._rows)

    def _write(self, table: Tensor, value: Tensor) -> None:
        self._plan.updates[table] = value if self._rows is None else SparseRows(self._rows, value)


def add_updates(plan: Plan, trace: Trace, rule: UpdateRule, gradients: Mapping[str, Tensor | SparseRows]) -> None:
    optimizer, groups = rule.optimizer, rule.groups(trace.graph)
    members: dict[tuple[int, ...], list[str]] = {}
    for name in gradients:
        members.setdefault(tuple(groups[name]), []).append(name)
    updates: dict[str, _Update] = {}
    for numbers, names in members.items():
        with_rate = [k for k in numbers if "lr" in (optimizer.groups or ())[k]]
        rate = _advance_schedule(plan, trace, rule, max(with_rate, default=None))
        updates |= {p: _Update(plan, trace, Slot("state", p, "step", rule.name), gradients[p], rate) for p in names}
    plan.results[GRADIENT_NORM] = norm = _norm([update.gradient for update in updates.values()])
    for name, update in updates.items():
        # A float32's square cannot overflow a float64, so the sum that the norm needs anyway serves as the check.
        total = _sum_of_squares(update.gradient) if update.gradient.dtype == "float32" else sum(update.gradient * 0)
        plan.guards.append(finite_guard(total, "its gradient is not finite", name))
    for numbers, names in members.items():
        settings, own = optimizer.in_groups(numbers), [updates[name] for name in names]
        plan.guards.append(_overflow_guard(settings, own, norm, own[0].rate))
        for update in own:
            g = update.gradient
            if settings.clip_norm:
                g = g * cast(minimum(settings.clip_norm / (norm + 1e-6), 1), g.dtype)
            if settings.clip_value:
                g = clip(g, min=-settings.clip_value, max=settings.clip_value)
            update.move_to(settings.update(update.parameter, g, update))


def _sum_of_squares(x: Tensor) -> Tensor:
    return sum(cast(x, "float64") ** 2)


def _norm(tensors: Sequence[Tensor]) -> Tensor:
    return sqrt(functools.reduce(operator.add, map(_sum_of_squares, tensors)))


def scheduled_rate(
    trace: Trace, rule: UpdateRule, group: int | None, previous_factor: Tensor
) -> tuple[Tensor, Tensor | None]:
    """Return the rate of the next step, and the `previous_factor` for the one after it if the schedule needs one."""
    lr, position = (trace.placeholder(slot, (), "float64") for slot in (rate_slot(group), SCHEDULE_POSITION))
    if rule.optimizer.schedule is None:
        return lr, None
    with use_scope(trace.scope.derive(float_type="float64")):
        return rule.optimizer.schedule.rate(lr, position, previous_factor)


def _advance_schedule(plan: Plan, trace: Trace, rule: UpdateRule, group: int | None) -> Tensor:
    previous_factor = trace.placeholder(SCHEDULE_FACTOR._replace(optimizer=rule.name), (), "float64")
    rate, factor = scheduled_rate(trace, rule, group, previous_factor)
    if rule.optimizer.schedule:
        plan.guards.append(finite_guard(sqrt(rate), "the schedule gives a rate that is negative or not finite"))
    if factor is not None:
        plan.updates[previous_factor] = factor
    return rate


def _overflow_guard(optimizer: Optimizer, updates: Sequence[_Update], norm: Tensor, rate: Tensor) -> Guard:
    """Finite gradients can still overflow a parameter or its state. Bounding the step finds that in no extra pass."""
    largest = min(float(np.finfo(update.gradient.dtype).max) for update in updates)
    bound = minimum(norm, optimizer.clip_value or optimizer.clip_norm or np.inf) + optimizer.l1
    if optimizer.clip_norm:
        bound = bound + norm * 0  # Clipping by the norm fails if the norm itself has overflowed.
    if optimizer.weight_decay:
        bound = bound + optimizer.weight_decay * _norm([update.parameter for update in updates])
    reach = maximum(bound * bound, rate) if optimizer.squares_gradients else bound * rate
    return finite_guard(
        reach * (sys.float_info.max / largest) * _HEADROOM,
        "the gradient or the rate is so large that the step would overflow",
    )
