"""A loss with its constraints, as functions of a search's point, and their sparse first and second derivatives."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from gradwire_engine.compiler.plan import Plan, ResultKey
from gradwire_engine.core.arrays import read_array
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError, LimitError, attach_node
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.feed import Slot
from gradwire_engine.model.queries import check_differentiable
from gradwire_engine.model.sparse_derivatives import SparseMatrix
from gradwire_engine.model.tracing import MatrixQuery, Results, Trace, value_key
from gradwire_engine.primitives.elementwise import cast
from gradwire_engine.primitives.layout import full
from gradwire_engine.solvers.search.base import Search
from gradwire_engine.solvers.search.variables import read_bounds
from gradwire_engine.sparsity.cholesky import Matrix
from gradwire_engine.transforms.jacobians import flatten_all, unflatten_as
from gradwire_engine.transforms.reverse import gradients, instantiate_zeros, pull_back

_WEIGHTS = Slot("call", "multipliers")
_GRADIENT = ResultKey("gradient")
_MAX_DENSE_HESSIAN_ENTRIES, _MAX_HESSIAN_ENTRIES_PER_ROW = 4 * 10**6, 200


@dataclass(frozen=True)
class _ProblemQuery(MatrixQuery[Results]):
    nodes: tuple[str, ...]
    """The loss, and then the constraints."""
    wrt: tuple[str, ...]

    def computed(self) -> tuple[str, ...]:
        return self.nodes

    def variables(self) -> tuple[str, ...]:
        return self.wrt

    def validate(self, graph: Graph) -> None:
        for name in self.nodes:
            check_differentiable(graph, name, self.wrt)

    def unpack(self, results: Results) -> Results:
        return results


@dataclass(frozen=True)
class _FirstOrderQuery(_ProblemQuery):
    """The values, the loss's gradient, and as the matrix the constraints' Jacobian."""

    def plan(self, trace: Trace) -> Plan:
        loss, inputs = trace[self.nodes[0]], [trace[name] for name in self.wrt]
        gradient = flatten_all(gradients(loss, full(loss.shape, 1, loss.dtype), inputs))
        return Plan(trace.values(self.nodes) | {_GRADIENT: cast(gradient, "float64")})

    def matrix_function(self, trace: Trace) -> tuple[Tensor, list[Tensor]]:
        rows = [trace[name] for name in self.nodes[1:]] or [full((0,), 0, "float64")]
        return flatten_all(rows), [trace[name] for name in self.wrt]


@dataclass(frozen=True)
class _HessianQuery(_ProblemQuery):
    """The Hessian of a weighted sum of the loss and the constraints' elements."""

    def plan(self, trace: Trace) -> Plan:
        return Plan()

    def matrix_function(self, trace: Trace) -> tuple[Tensor, list[Tensor]]:
        outputs, inputs = ([trace[name] for name in names] for names in (self.nodes, self.wrt))
        weights = unflatten_as(trace.placeholder(_WEIGHTS, flatten_all(outputs).shape, "float64"), outputs)
        return flatten_all(instantiate_zeros(pull_back(outputs, weights, inputs), inputs)), inputs


class Evaluation(NamedTuple):
    point: Array
    loss: float
    gradient: Array
    constraints: Array
    jacobian: Matrix
    """It has every entry of the pattern, in order, even those that are zero here."""


class Lagrangian:
    def __init__(self, search: Search[Any], loss: str, constraints: Mapping[str, tuple[object, object]]) -> None:
        self.search, self._nodes = search, (loss, *constraints)
        model, names, feed = search.model, search.variables.names, search.feed_at(search.best_point)
        self._first_order = SparseMatrix(model, _FirstOrderQuery(self._nodes, names), feed)
        results, _ = self._first_order.evaluate(feed._replace(check_finite=False))
        self._shapes = {name: results[value_key(name)].shape for name in constraints}
        ranges = [_read_range(name, shape, constraints[name]) for name, shape in self._shapes.items()]
        self.low, self.high = np.concatenate([np.empty((2, 0)), *ranges], axis=1)
        """The constraints' ends."""
        self._jacobian = _Submatrix(self._first_order, np.ones(len(self.low), bool), search.variables.is_free)
        self.jacobian_pattern = self._jacobian.pattern

        self.hessian_pattern: Matrix | None = None
        """None if the Hessian is too large to form."""
        size = len(search.variables.is_free)
        with suppress(LimitError):
            density = max(_MAX_DENSE_HESSIAN_ENTRIES / size, _MAX_HESSIAN_ENTRIES_PER_ROW) / size
            self._second_order = SparseMatrix(
                model, _HessianQuery(self._nodes, names), feed, max_density=min(density, 1)
            )
            self._hessian = _Submatrix(self._second_order, search.variables.is_free, search.variables.is_free)
            self.hessian_pattern = self._hessian.pattern

    def evaluate(self, point: Array) -> Evaluation | None:
        """Return None unless all is finite."""
        if (found := self.search.try_at(point, self._first_order.evaluate)) is None:
            return None
        results, entries = found
        values = np.concatenate([results[value_key(name)].ravel() for name in self._nodes], dtype=float)
        gradient, jacobian = results[_GRADIENT][self.search.variables.is_free], self._jacobian.select(entries)
        is_finite = all(np.isfinite(x).all() for x in (values, gradient, jacobian.data))
        return Evaluation(point, float(values[0]), gradient, values[1:], jacobian) if is_finite else None

    def hessian(self, point: Array, loss_weight: float, multipliers: Array) -> "Matrix | None":
        """Return None if there is no pattern, or if the matrix is not finite."""
        if self.hessian_pattern is None:
            return None
        extras = {_WEIGHTS: read_array(np.append(loss_weight, multipliers), "float64")}
        found = self.search.try_at(
            point, lambda feed: self._second_order.evaluate(feed._replace(check_finite=False), extras)
        )
        matrix = None if found is None else self._hessian.select(found[1])
        return matrix if matrix is not None and np.isfinite(matrix.data).all() else None

    def excess(self, at: Evaluation) -> Array:
        """Return how far each constraint lies outside its range."""
        return np.asarray(abs(at.constraints - at.constraints.clip(self.low, self.high)))

    def by_constraint(self, vector: Array) -> dict[str, Array]:
        ends = np.cumsum([math.prod(shape) for shape in self._shapes.values()], dtype=int)
        parts = zip(self._shapes.items(), np.split(vector, ends), strict=False)
        return {name: part.reshape(shape) for (name, shape), part in parts}


class _Submatrix:
    """Leaves the fixed elements' rows and columns out of a sparse matrix."""

    def __init__(self, matrix: SparseMatrix[Any], rows: Array, columns: Array) -> None:
        numbered = matrix.with_entries(np.arange(1, len(matrix.row) + 1))
        self.pattern = numbered if rows.all() and columns.all() else numbered[rows][:, columns]
        self._kept = self.pattern.data.astype(int) - 1

    def select(self, entries: Array) -> Matrix:
        pattern = self.pattern
        return sparse.csr_array(
            (entries[self._kept].astype(float, copy=False), pattern.indices, pattern.indptr), pattern.shape
        )


def _read_range(name: str, shape: tuple[int, ...], pair: tuple[object, object]) -> Array:
    low, high = ends = read_bounds(name, shape, pair)
    if (low == math.inf).any() or (high == -math.inf).any():
        raise attach_node(name, GraphError("its range holds no finite number"))
    return ends
