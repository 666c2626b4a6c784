"""Turns a query on a graph into a plan of primitives, for one set of sizes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

from gradwire_engine.compiler.plan import Guard, Plan, ResultKey
from gradwire_engine.core.dtypes import Array, DType
from gradwire_engine.core.errors import errors_at
from gradwire_engine.core.scope import Scope, use_scope
from gradwire_engine.core.sizes import Shape, format_shape, shape_error, shapes_differ
from gradwire_engine.core.tensor import Tensor, toposort
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.binding import Binding, Dependencies
from gradwire_engine.model.feed import MINIBATCH_ROWS, RANDOM_KEY, Slot
from gradwire_engine.model.finite_checks import FiniteChecks
from gradwire_engine.ops.indexing import gather_rows, take
from gradwire_engine.ops.reductions import sum
from gradwire_engine.primitives.base import Cotangents, Placeholder
from gradwire_engine.primitives.layout import broadcast
from gradwire_engine.transforms.blocks import map_points
from gradwire_engine.transforms.expansion import expand
from gradwire_engine.transforms.outlining import expand_layers
from gradwire_engine.transforms.reverse import pull_back

R = TypeVar("R", covariant=True)
Results: TypeAlias = Mapping[ResultKey, Array]
"""The arrays that a program returns, under the keys that its query's plan gave them."""


def value_key(name: str) -> ResultKey:
    """Return the key under which every query returns a node's value."""
    return ResultKey("value", name)


@dataclass(frozen=True)
class Query(Generic[R]):
    """What a call asks of a graph. It holds no arrays, because it is part of the program's cache key."""

    needs_only_values: ClassVar[bool] = False

    def computed(self) -> tuple[str, ...]:
        """Return the nodes whose values the query needs."""
        raise NotImplementedError

    def variables(self) -> tuple[str, ...]:
        """Return the nodes that the query differentiates by."""
        return ()

    def validate(self, graph: Graph) -> None:
        """Raise if the query makes no sense for this graph, whatever its inputs are."""

    def plan(self, trace: "Trace") -> Plan:
        """Build the tensors that the program is to return, check and update."""
        raise NotImplementedError

    def unpack(self, results: Results) -> R:
        """Turn the arrays that `plan` asked for into the call's result."""
        raise NotImplementedError

    def unpack_values(self, results: Results) -> dict[str, Array]:
        return {name: results[value_key(name)] for name in self.computed()}


@dataclass(frozen=True)
class MatrixQuery(Query[R]):
    """A query that `sparse_derivatives` can extend by a Jacobian."""

    def matrix_function(self, trace: "Trace") -> tuple[Tensor, list[Tensor]]:
        """Return the tensor whose elements are the matrix's rows, and those whose elements are its columns."""
        raise NotImplementedError


class Trace:
    """Expands a graph's nodes into primitives on demand: `trace[name]` is the program's tensor for a node."""

    def __init__(self, graph: Graph, dependencies: Dependencies, binding: Binding) -> None:
        self.graph, self.binding = graph, binding
        self._placeholders: dict[Slot, Tensor] = {}
        self._batches: dict[Tensor, Tensor] = {}
        """For the placeholder of one point, that of the whole batch."""
        self._checks = FiniteChecks()
        sizes = dict(binding.sizes)
        if binding.minibatch:
            sizes[binding.minibatch.over] = binding.minibatch.rows
        key = self.placeholder(RANDOM_KEY, (2,), "int64")
        self.scope = Scope(
            "expanding",
            graph.dtype,
            binding.training,
            sizes=sizes,
            key=key,
            check_finite=binding.check_finite,
            is_rough=binding.is_rough,
        )
        with use_scope(self.scope):
            for name, shape in zip(dependencies.leaves + dependencies.shape_only, binding.shapes, strict=True):
                if len(graph[name].node.outputs) > 1:  # Expanding its other results later would overwrite this one.
                    expand([graph[name]])
                self.scope.expanded[graph[name]] = self._leaf(name, shape)

    def __getitem__(self, name: str) -> Tensor:
        return expand([self.graph[name]])[0]

    def expand(self, query: Query[Any]) -> None:
        """Expand all of a query's nodes at once, which lets a `cond` see which of them are needed anyway."""
        expand([self.graph[name] for name in (*query.variables(), *query.computed())])

    def plan(self, query: Query[Any]) -> Plan:
        """Return the query's plan, with the options that any call may have: `check_finite` and `batch`."""
        if query.needs_only_values and self.binding.sizes and not self.binding.check_finite:
            expand_layers([self.graph[name] for name in query.computed()])
        self.expand(query)
        if self.binding.check_finite:
            for node in toposort([self.graph[name] for name in query.computed()]):
                for x in node.outputs:
                    if x.name is not None and self.graph.tensors.get(x.name) is x and x in self.scope.expanded:
                        self._checks.check_value(x.name, self[x.name])
        plan = query.plan(self)
        if self.binding.check_finite:
            derivatives = [x for key, x in plan.results.items() if key != value_key(key.node)]
            self._checks.check_derivatives(derivatives, next(iter(query.computed()), None))
            plan.guards[:0] = self._checks.guards
        return self._batch_plan(plan) if self.binding.batched else plan

    # What queries build their plans from

    def values(self, names: Iterable[str]) -> dict[ResultKey, Tensor]:
        return {value_key(name): self[name] for name in names}

    def placeholder(self, slot: Slot, shape: Shape, dtype: DType) -> Tensor:
        """Return the tensor that stands for the array in a slot."""
        if slot not in self._placeholders:
            self._placeholders[slot] = point = Placeholder(slot, shape, dtype)()
            if slot in self.binding.batched:
                self._batches[point] = Placeholder(slot, (self.binding.points, *shape), dtype)()
        return self._placeholders[slot]

    def resident(self, name: str) -> Tensor:
        """Return the model's own parameter, even if the call overrides its value."""
        return self.placeholder(Slot("resident", name), self.graph[name].shape, self.graph[name].dtype)

    def direction(self, name: str, slot: Slot, shape: Shape, noun: str) -> Tensor:
        """Return the call's tangent or cotangent for a node, broadcast to the node's shape."""
        like = self[name]
        if shape and shapes_differ(shape, like.shape):
            with errors_at(name):
                raise shape_error(
                    f"its {noun} must be a number or have shape {format_shape(like.shape)}, got {format_shape(shape)}"
                )
        return broadcast(self.placeholder(slot, shape, like.dtype), like.shape)

    def pull_back(self, of: str, cotangent: Tensor, wrt: Sequence[str]) -> Cotangents:
        observer = self._checks.check_cotangent if self.binding.check_finite else None
        return pull_back([self[of]], [cotangent], [self[name] for name in wrt], observer)

    def statistics_updates(self) -> dict[Tensor, Tensor]:
        """Return the new values that layers have asked for, such as a batch norm's running statistics."""
        return {self.resident(str(leaf.name)): new for leaf, new in self.scope.updates.items()}

    def _leaf(self, name: str, shape: Shape) -> Tensor:
        leaf, minibatch = self.graph[name], self.binding.minibatch
        value = self.placeholder(Slot("given" if name in self.binding.given else "resident", name), shape, leaf.dtype)
        for axis, size in enumerate(leaf.shape):
            if minibatch and size == minibatch.over:
                value = take(value, self.placeholder(MINIBATCH_ROWS, (minibatch.rows,), "int64"), axis=axis)
        return value

    def _batch_plan(self, plan: Plan) -> Plan:
        """Map a plan for one point over the batch."""

        def points(indices: Tensor | None) -> list[Tensor]:
            return [batch if indices is None else gather_rows(batch, indices) for batch in self._batches.values()]

        plan = plan.transform(lambda tensors: map_points(tensors, list(self._batches), self.binding.points, points))
        return Plan(plan.results, [Guard(sum(guard.value), guard.make_error) for guard in plan.guards])
