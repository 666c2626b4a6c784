"""A model's optimizers, with their arrays and counters, and the gradients that have accumulated for the next step."""

import copy
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from gradwire_engine.core.arrays import SparseGradient
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, LimitError, attach_node, unknown_name_error
from gradwire_engine.core.memory import copy_array, freeze, pad_rows
from gradwire_engine.graph.graph import Graph, match_names
from gradwire_engine.model.feed import SCHEDULE_POSITION, Slot, rate_slot
from gradwire_engine.model.gradients import Gradient, add_gradients, pad_gradient
from gradwire_engine.nn.optimizers import Optimizer

DEFAULT = ""
"""The name of the optimizer that a step uses unless it names another."""
_MAX_OPTIMIZERS = 64


@dataclass(frozen=True)
class UpdateRule:
    """An optimizer as part of a program's cache key.

    The key leaves out the learning rates. They are inputs of the program, so changing one compiles nothing.
    """

    optimizer: Optimizer = field(compare=False)
    name: str
    key: str

    @classmethod
    def of(cls, optimizer: Optimizer, name: str) -> Self:
        groups = [group | {"lr": "lr" in group} for group in optimizer.groups or ()]
        return cls(optimizer, name, optimizer.model_dump_json(exclude={"lr", "groups"}) + repr(groups))

    def parameters(self, graph: Graph) -> tuple[str, ...]:
        """Return the names of the parameters that the optimizer updates."""
        chosen = self.optimizer.parameters
        return graph.trainable if chosen is None else graph.match_parameters(chosen)

    def groups(self, graph: Graph) -> dict[str, list[int]]:
        """Return the numbers of the groups that each parameter is in."""
        found: dict[str, list[int]] = {name: [] for name in self.parameters(graph)}
        for k in range(len(self.optimizer.groups or ())):
            patterns = self.optimizer.in_groups([k]).parameters or ()
            for name in match_names(patterns, found, "parameter of the optimizer", exact=True):
                found[name].append(k)
        return found

    def check(self, graph: Graph) -> None:
        """Raise unless all that the optimizer lists is trainable in this graph."""
        check_trainable(graph, self.parameters(graph))
        self.groups(graph)


def check_trainable(graph: Graph, names: Collection[str]) -> None:
    trainable = set(graph.trainable)
    for name in names:
        if graph[name].name not in trainable:
            raise attach_node(name, GraphError("it is not a trainable parameter", code="not_trainable"))


class OptimizerState:
    """The dictionaries of rules, positions and gradients are replaced and never updated, since forks share them."""

    def __init__(self) -> None:
        self.steps = 0
        self.rules: dict[str, UpdateRule] = {}
        self.positions: dict[str, int] = {}
        """How many steps each optimizer has taken since its present schedule began."""
        self.arrays: dict[Slot, Array] = {}
        self.accumulated: dict[str, Gradient] = {}
        self.accumulations = 0
        """How many backward calls have accumulated since the last step."""

    @property
    def optimizer(self) -> Optimizer | None:
        return self.rules[DEFAULT].optimizer if DEFAULT in self.rules else None

    @property
    def named_optimizers(self) -> dict[str, Optimizer]:
        return {name: rule.optimizer for name, rule in self.rules.items() if name != DEFAULT}

    def rule(self, name: str | None = None) -> UpdateRule:
        if found := self.rules.get(name or DEFAULT):
            return found
        if name:
            raise unknown_name_error("optimizer", name, self.named_optimizers)
        remedy = f"name one of {', '.join(self.rules)}" if self.rules else 'set one first, such as {"kind": "adam"}'
        raise GraphError(f"the session has no {'default ' * bool(self.rules)}optimizer; {remedy}", code="no_optimizer")

    def step_inputs(self, rule: UpdateRule) -> dict[Slot, Array]:
        """Return the scalars that a step's program takes."""
        inputs = {rate_slot(None): rule.optimizer.lr, SCHEDULE_POSITION: self.positions[rule.name]}
        inputs |= {rate_slot(k): group["lr"] for k, group in enumerate(rule.optimizer.groups or ()) if "lr" in group}
        return {slot: np.array(number, np.float64) for slot, number in inputs.items()}

    def set_optimizer(self, rule: UpdateRule) -> None:
        """An optimizer of the same name and kind keeps its arrays, and an unchanged schedule keeps its position."""
        name, new = rule.name, rule.optimizer
        earlier = self.rules[name].optimizer if name in self.rules else None
        if earlier is None and len(self.rules) >= _MAX_OPTIMIZERS:
            raise LimitError(f"the session has {_MAX_OPTIMIZERS} optimizers, which is the limit")
        if earlier is None or earlier.kind != new.kind:
            self._drop_arrays(name)
        if earlier is None or (earlier.kind, earlier.schedule) != (new.kind, new.schedule):
            self.positions = self.positions | {name: 0}
        self.rules = self.rules | {name: rule}

    def delete_optimizer(self, name: str) -> None:
        self.rule(name)
        self._drop_arrays(name)
        self.rules = {other: rule for other, rule in self.rules.items() if other != name}

    def _drop_arrays(self, optimizer: str) -> None:
        self.arrays = {slot: x for slot, x in self.arrays.items() if slot.optimizer != optimizer}

    def accumulate(self, gradients: Mapping[str, Gradient]) -> None:
        totals = dict(self.accumulated)
        for name, gradient in gradients.items():
            totals[name] = add_gradients(totals[name], gradient) if name in totals else gradient
        self.accumulated = totals
        self.accumulations += 1

    def count_steps(self, rule: UpdateRule, steps: int) -> None:
        self.steps += steps
        self.positions = self.positions | {rule.name: self.positions[rule.name] + steps}
        self.accumulations = 0

    @contextmanager
    def rollback_on_error(self) -> Iterator[None]:
        """If the block fails before it has counted a step, drop the arrays that it allocated for a first step."""
        steps, count = self.steps, len(self.arrays)
        try:
            yield
        except BaseException:
            while self.steps == steps and len(self.arrays) > count:
                self.arrays.popitem()
            raise

    def fork(self) -> "OptimizerState":
        fork = copy.copy(self)
        fork.arrays = {slot: freeze(array) for slot, array in self.arrays.items()}
        return fork

    def grow(self, rows: Mapping[str, int]) -> None:
        """Give the tables' new rows zeros, in the optimizer's arrays and in the accumulated gradients."""
        arrays = {slot: pad_rows(x, rows[slot.name]) for slot, x in self.arrays.items() if slot.name in rows and x.ndim}
        gradients = {
            name: pad_gradient(g, (rows[name], *g.shape[1:])) for name, g in self.accumulated.items() if name in rows
        }
        self.arrays = self.arrays | arrays
        self.accumulated = self.accumulated | gradients

    def keep_only(self, parameters: Collection[str]) -> None:
        """Drop the arrays and the accumulated gradients of all other parameters."""
        self.arrays = {slot: x for slot, x in self.arrays.items() if not slot.name or slot.name in parameters}
        self.accumulated = {name: g for name, g in self.accumulated.items() if name in parameters}

    def forget_rows(self, rows: Mapping[str, Array]) -> None:
        """Set these rows of some tables to zero, in the optimizers' arrays and in the accumulated gradients."""

        def cleared(name: str, x: Gradient) -> Any:
            if isinstance(x, SparseGradient):
                is_kept = ~np.isin(x.rows, rows[name])
                return x.model_copy(update={"rows": x.rows[is_kept], "values": x.values[is_kept]})
            x = copy_array(x)
            x[rows[name]] = 0
            return x

        arrays = {slot: cleared(slot.name, x) for slot, x in self.arrays.items() if slot.name in rows and x.ndim}
        gradients = {name: cleared(name, g) for name, g in self.accumulated.items() if name in rows}
        self.arrays, self.accumulated = self.arrays | arrays, self.accumulated | gradients
