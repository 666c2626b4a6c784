"""The calls `jvp`, `hvp`, `jacobian` and `hessian`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

from gradwire_engine.compiler.plan import Plan, ResultKey
from gradwire_engine.core.arrays import CooMatrix, read_array
from gradwire_engine.core.context import require_blocking
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.feed import COTANGENT, Feed, Slot, is_batched, tangent_slot
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import (
    DerivativeQuery,
    check_scalar,
    evaluate,
    gradient_key,
    read_direction,
    resolve_wrt,
)
from gradwire_engine.model.tracing import MatrixQuery, Results, Trace
from gradwire_engine.primitives.elementwise import cast
from gradwire_engine.primitives.layout import reshape
from gradwire_engine.transforms.forward import push_forward
from gradwire_engine.transforms.jacobians import directional_derivative, flatten_all, jacobian_matrix, unflatten
from gradwire_engine.transforms.reverse import gradients, instantiate_zeros

R = TypeVar("R")
_Shapes: TypeAlias = tuple[tuple[int, ...], ...]
_ValuesAndGradients: TypeAlias = tuple[dict[str, Array], dict[str, Array]]
_TANGENT, _MATRIX = ResultKey("tangent"), ResultKey("matrix")


class JvpResult(NamedTuple):
    values: dict[str, Array]
    tangent: Array


class HvpResult(NamedTuple):
    values: dict[str, Array]
    products: dict[str, Array]


class JacobianResult(NamedTuple):
    values: dict[str, Array]
    matrix: Array
    """One row per element of the node, and one column per element of `wrt`, in order."""


class JacobianBlocksResult(NamedTuple):
    values: dict[str, Array]
    blocks: dict[str, Array]


class HessianResult(NamedTuple):
    values: dict[str, Array]
    gradients: dict[str, Array]
    matrix: Array


class SparseResult(NamedTuple):
    values: dict[str, Array]
    gradients: dict[str, Array]
    """Empty for a Jacobian."""
    matrix: CooMatrix


class HessianBlocksResult(NamedTuple):
    values: dict[str, Array]
    gradients: dict[str, Array]
    blocks: dict[str, dict[str, Array]]


def jvp(model: Model, of: str, tangents: Mapping[str, object], feed: Feed, *, outputs: Sequence[str] = ()) -> JvpResult:
    extras, shapes = _read_tangents(model.graph, tangents, feed)
    return evaluate(model, JvpQuery(of, tuple(tangents), tuple(outputs), shapes), feed, extras)


def hvp(
    model: Model,
    of: str,
    tangents: Mapping[str, object],
    feed: Feed,
    *,
    outputs: Sequence[str] = (),
    cotangent: Array | None = None,
) -> HvpResult:
    """With a `cotangent`, the Hessian is that of the sum of the node's elements, weighted by it."""
    extras, shapes = _read_tangents(model.graph, tangents, feed)
    if cotangent is not None:
        extras[COTANGENT] = read_array(cotangent, model.graph[of].dtype)
    cotangent_shape = None if cotangent is None else cotangent.shape
    query = HvpQuery(of, tuple(tangents), tuple(outputs), shapes, cotangent_shape=cotangent_shape)
    return evaluate(model, query, feed, extras)


def jacobian(
    model: Model, of: str, wrt: Sequence[str] | None, feed: Feed, *, outputs: Sequence[str] = ()
) -> JacobianResult:
    return evaluate(model, JacobianQuery(of, resolve_wrt(model.graph, wrt), tuple(outputs)), feed)


def jacobian_blocks(
    model: Model, of: str, wrt: Sequence[str] | None, feed: Feed, *, outputs: Sequence[str] = ()
) -> JacobianBlocksResult:
    return evaluate(model, JacobianBlocksQuery(of, resolve_wrt(model.graph, wrt), tuple(outputs)), feed)


def hessian(
    model: Model, of: str, wrt: Sequence[str] | None, feed: Feed, *, outputs: Sequence[str] = ()
) -> HessianResult:
    return evaluate(model, HessianQuery(of, resolve_wrt(model.graph, wrt), tuple(outputs)), feed)


def hessian_blocks(
    model: Model, of: str, wrt: Sequence[str] | None, feed: Feed, *, outputs: Sequence[str] = ()
) -> HessianBlocksResult:
    return evaluate(model, HessianBlocksQuery(of, resolve_wrt(model.graph, wrt), tuple(outputs)), feed)


def sparse_derivative(
    model: Model, of: str, wrt: Sequence[str] | None, feed: Feed, *, is_hessian: bool, outputs: Sequence[str] = ()
) -> SparseResult:
    require_blocking()
    from gradwire_engine.model.sparse_derivatives import SparseMatrix  # It loads SciPy.

    query = (SparseHessianQuery if is_hessian else SparseJacobianQuery)(
        of, resolve_wrt(model.graph, wrt), tuple(outputs)
    )
    matrix = SparseMatrix(model, query, feed)
    (values, gradients), entries = matrix.evaluate(feed)
    return SparseResult(
        values, gradients, CooMatrix(shape=matrix.pattern.shape, row=matrix.row, col=matrix.col, values=entries)
    )


def _read_tangents(graph: Graph, tangents: Mapping[str, object], feed: Feed) -> tuple[dict[Slot, Array], _Shapes]:
    """Return the tangents by slot, and the shape of each at a single point."""
    arrays = {name: read_direction(graph, name, value) for name, value in tangents.items()}
    shapes = tuple(x.shape[1:] if is_batched(graph, feed, name, x) else x.shape for name, x in arrays.items())
    return {tangent_slot(name): x for name, x in arrays.items()}, shapes


@dataclass(frozen=True)
class _Directional(DerivativeQuery[R]):
    tangent_shapes: _Shapes

    def tangents(self, trace: Trace) -> list[Tensor]:
        pairs = zip(self.wrt, self.tangent_shapes, strict=True)
        return [trace.direction(name, tangent_slot(name), shape, "tangent") for name, shape in pairs]


@dataclass(frozen=True)
class _SecondOrder(DerivativeQuery[R]):
    cotangent_shape: tuple[int, ...] | None = field(default=None, kw_only=True)

    def validate(self, graph: Graph) -> None:
        super().validate(graph)
        if self.cotangent_shape is None:
            check_scalar(graph, self.of, "a Hessian's node")

    def gradient_function(self, trace: Trace) -> tuple[list[Tensor], list[Tensor]]:
        """Return the gradients, and the inputs that they are differentiated by again."""
        y, inputs = self.function(trace)
        return gradients(y, self.cotangent(trace, self.cotangent_shape), inputs), inputs

    def unpack_gradients(self, results: Results) -> dict[str, Array]:
        return {name: results[gradient_key(name)] for name in self.wrt}


@dataclass(frozen=True)
class JvpQuery(_Directional[JvpResult]):
    def plan(self, trace: Trace) -> Plan:
        outputs = trace.values(self.computed())
        y, inputs = self.function(trace)
        values, tangents = push_forward(
            [*outputs.values()], dict(zip(inputs, self.tangents(trace), strict=True)), replace=True
        )
        return Plan(dict(zip(outputs, values, strict=True)) | {_TANGENT: instantiate_zeros(tangents[:1], [y])[0]})

    def unpack(self, results: Results) -> JvpResult:
        return JvpResult(self.unpack_values(results), results[_TANGENT])


@dataclass(frozen=True)
class HvpQuery(_Directional[HvpResult], _SecondOrder[HvpResult]):
    """The product is the gradient of a directional derivative.

    In the other order, a differential equation's gradient would carry all its directions, and give the whole Hessian.
    """

    def plan(self, trace: Trace) -> Plan:
        results = trace.values(self.computed())
        y, inputs = self.function(trace)
        slope = directional_derivative(y, inputs, self.tangents(trace))
        products = gradients(slope, self.cotangent(trace, self.cotangent_shape), inputs)
        results.update(zip(map(_block_key, self.wrt), products, strict=True))
        return Plan(results)

    def unpack(self, results: Results) -> HvpResult:
        return HvpResult(self.unpack_values(results), {name: results[_block_key(name)] for name in self.wrt})


@dataclass(frozen=True)
class JacobianQuery(DerivativeQuery[JacobianResult]):
    def plan(self, trace: Trace) -> Plan:
        return Plan(trace.values(self.computed()) | {_MATRIX: jacobian_matrix(*self.function(trace))})

    def unpack(self, results: Results) -> JacobianResult:
        return JacobianResult(self.unpack_values(results), results[_MATRIX])


@dataclass(frozen=True)
class JacobianBlocksQuery(DerivativeQuery[JacobianBlocksResult]):
    """Each block has the axes of `of`, and then those of its node in `wrt`."""

    def plan(self, trace: Trace) -> Plan:
        results = trace.values(self.computed())
        y, inputs = self.function(trace)
        for name, x, block in zip(self.wrt, inputs, unflatten(jacobian_matrix(y, inputs), inputs), strict=True):
            results[_block_key(name)] = cast(reshape(block, y.shape + x.shape), x.dtype)
        return Plan(results)

    def unpack(self, results: Results) -> JacobianBlocksResult:
        blocks = {name: results[_block_key(name)] for name in self.wrt}
        return JacobianBlocksResult(self.unpack_values(results), blocks)


@dataclass(frozen=True)
class _AnyHessian(_SecondOrder[R]):
    def plan(self, trace: Trace) -> Plan:
        results = trace.values(self.computed())
        first_order, inputs = self.gradient_function(trace)
        results.update(zip(map(gradient_key, self.wrt), first_order, strict=True))
        return Plan(results | self.arrange(jacobian_matrix(flatten_all(first_order), inputs), inputs))

    def arrange(self, matrix: Tensor, inputs: Sequence[Tensor]) -> dict[ResultKey, Tensor]:
        """Return the Hessian in the form that the call asks for."""
        raise NotImplementedError


@dataclass(frozen=True)
class HessianQuery(_AnyHessian[HessianResult]):
    def arrange(self, matrix: Tensor, inputs: Sequence[Tensor]) -> dict[ResultKey, Tensor]:
        return {_MATRIX: matrix}

    def unpack(self, results: Results) -> HessianResult:
        return HessianResult(self.unpack_values(results), self.unpack_gradients(results), results[_MATRIX])


@dataclass(frozen=True)
class HessianBlocksQuery(_AnyHessian[HessianBlocksResult]):
    def arrange(self, matrix: Tensor, inputs: Sequence[Tensor]) -> dict[ResultKey, Tensor]:
        return {
            _block_key(first, second): block
            for first, rows in zip(self.wrt, unflatten(matrix, inputs, axis=0), strict=True)
            for second, block in zip(self.wrt, unflatten(rows, inputs), strict=True)
        }

    def unpack(self, results: Results) -> HessianBlocksResult:
        blocks = {first: {second: results[_block_key(first, second)] for second in self.wrt} for first in self.wrt}
        return HessianBlocksResult(self.unpack_values(results), self.unpack_gradients(results), blocks)


@dataclass(frozen=True)
class SparseJacobianQuery(DerivativeQuery[_ValuesAndGradients], MatrixQuery[_ValuesAndGradients]):
    def matrix_function(self, trace: Trace) -> tuple[Tensor, list[Tensor]]:
        return self.function(trace)

    def plan(self, trace: Trace) -> Plan:
        return Plan(trace.values(self.computed()))

    def unpack(self, results: Results) -> _ValuesAndGradients:
        return self.unpack_values(results), {}


@dataclass(frozen=True)
class SparseHessianQuery(_SecondOrder[_ValuesAndGradients], MatrixQuery[_ValuesAndGradients]):
    def matrix_function(self, trace: Trace) -> tuple[Tensor, list[Tensor]]:
        first_order, inputs = self.gradient_function(trace)
        return flatten_all(first_order), inputs

    def plan(self, trace: Trace) -> Plan:
        first_order = zip(map(gradient_key, self.wrt), self.gradient_function(trace)[0], strict=True)
        return Plan(trace.values(self.computed()) | dict(first_order))

    def unpack(self, results: Results) -> _ValuesAndGradients:
        return self.unpack_values(results), self.unpack_gradients(results)


def _block_key(first: str, second: str = "") -> ResultKey:
    return ResultKey("block", first, second)
