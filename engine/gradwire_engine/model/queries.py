"""The calls `forward` and `backward`, and what all the calls that read a model share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gradwire_engine.compiler.plan import Plan, ResultKey
from gradwire_engine.core.arrays import read_array, restore_dropped_axes
from gradwire_engine.core.context import require_blocking
from gradwire_engine.core.dtypes import FLOATS, Array
from gradwire_engine.core.errors import GraphError, attach_node, errors_at, quote
from gradwire_engine.core.leaves import is_sparse
from gradwire_engine.core.sizes import concrete_shape, format_shape, shape_error
from gradwire_engine.core.tensor import Tensor, ancestors
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.execution import execute, get_dependencies
from gradwire_engine.model.fan_out import fan_out
from gradwire_engine.model.feed import COTANGENT, NO_EXTRAS, Extras, Feed
from gradwire_engine.model.gradients import Gradient, coalesce, pad_gradient
from gradwire_engine.model.model import Model
from gradwire_engine.model.tracing import Query, Results, Trace
from gradwire_engine.primitives.layout import full
from gradwire_engine.runtime.native import FixedKernel
from gradwire_engine.transforms.sparse import sparse_gradient

R = TypeVar("R")


def evaluate(model: Model, query: Query[R], feed: Feed, extras: Extras = NO_EXTRAS) -> R:
    """Answer a query, in this process or, for a batch on a cluster, on the workers."""
    if feed.batch and (executor := model.backend.executor):
        return query.unpack(fan_out(model, executor, query, feed, extras))
    return query.unpack(execute(model, query, feed, extras))


def forward(model: Model, outputs: Sequence[str], feed: Feed) -> dict[str, Array]:
    return evaluate(model, ForwardQuery(tuple(outputs)), feed)


@dataclass(frozen=True)
class ForwardQuery(Query[dict[str, Array]]):
    outputs: tuple[str, ...]
    needs_only_values = True

    def computed(self) -> tuple[str, ...]:
        return self.outputs

    def plan(self, trace: Trace) -> Plan:
        return Plan(trace.values(self.outputs))

    def unpack(self, results: Results) -> dict[str, Array]:
        return self.unpack_values(results)


class BackwardResult(NamedTuple):
    values: dict[str, Array]
    gradients: dict[str, Gradient]
    independent: frozenset[str]
    """The nodes of `wrt` that no gradient reaches. Theirs are zeros."""


def backward(
    model: Model,
    of: str,
    wrt: Sequence[str] | None,
    feed: Feed,
    *,
    cotangent: object = None,
    outputs: Sequence[str] = (),
    accumulate: bool = False,
) -> BackwardResult:
    """Compute a node's value and gradients. `accumulate` also adds them to the model's, which is a change."""
    graph, names = model.graph, resolve_wrt(model.graph, wrt)
    if accumulate:
        require_blocking()
        new = set(names).intersection(graph.trainable) - model.optimizer_state.accumulated.keys()
        model.check_growth(sum(model.tensors[name].nbytes for name in new if not is_sparse(graph[name])))
    extras = {} if cotangent is None else {COTANGENT: read_direction(graph, of, cotangent)}
    query = BackwardQuery(
        of,
        names,
        tuple(outputs),
        cotangent_shape=extras[COTANGENT].shape if extras else None,
        updates_statistics=accumulate and not feed.resident,
        sparse_shapes=tuple((name, concrete_shape(graph[name].shape)) for name in names if is_sparse(graph[name])),
    )
    result = evaluate(model, query, feed, extras)
    if accumulate:
        reached = result.gradients.keys() - result.independent
        # A tape may be older than a call to `grow`, so its gradients may have too few rows.
        model.optimizer_state.accumulate(
            {p: pad_gradient(result.gradients[p], model.tensors[p].shape) for p in graph.trainable if p in reached}
        )
    return result


@dataclass(frozen=True)
class DerivativeQuery(Query[R]):
    """A query for some derivative of the node `of`, along with its value and those of `outputs`."""

    of: str
    wrt: tuple[str, ...]
    outputs: tuple[str, ...]

    def computed(self) -> tuple[str, ...]:
        return self.of, *self.outputs

    def variables(self) -> tuple[str, ...]:
        return self.wrt

    def validate(self, graph: Graph) -> None:
        check_differentiable(graph, self.of, self.wrt)

    def function(self, trace: Trace) -> tuple[Tensor, list[Tensor]]:
        """Return the output and the inputs of the function that is differentiated."""
        return trace[self.of], [trace[name] for name in self.wrt]

    def cotangent(self, trace: Trace, shape: tuple[int, ...] | None) -> Tensor:
        """Return the call's cotangent, which has this shape; or ones, if the call has none."""
        y = trace[self.of]
        return full(y.shape, 1, y.dtype) if shape is None else trace.direction(self.of, COTANGENT, shape, "cotangent")


@dataclass(frozen=True)
class BackwardQuery(DerivativeQuery[BackwardResult]):
    cotangent_shape: tuple[int, ...] | None = None
    updates_statistics: bool = False
    """Whether the call also updates the layers' running statistics."""
    sparse_shapes: tuple[tuple[str, tuple[int, ...]], ...] = ()
    """The sparse tables among `wrt`, each with its shape."""

    def validate(self, graph: Graph) -> None:
        super().validate(graph)
        if self.cotangent_shape is None and not _is_scalar(graph[self.of]):
            with errors_at(self.of):
                raise GraphError(
                    f"it has shape {format_shape(graph[self.of].shape)}, so its gradient needs a cotangent of that "
                    "shape; a cotangent of 1 gives the gradient of its sum",
                    code="missing_cotangent",
                )

    def plan(self, trace: Trace) -> Plan:
        results = trace.values(self.computed())
        cotangent = self.cotangent(trace, self.cotangent_shape)
        for name, gradient in zip(self.wrt, trace.pull_back(self.of, cotangent, self.wrt), strict=True):
            x, key = trace[name], _zeros_key(name) if gradient is None else gradient_key(name)
            if not is_sparse(trace.graph[name]):
                results[key] = full(x.shape, 0, x.dtype) if gradient is None else gradient
            elif gradient is None:
                results[_rows_key(name)], results[key] = full((0,), 0, "int64"), x[:0]
            else:
                results[_rows_key(name)], results[key] = sparse_gradient(gradient)
        return Plan(results, updates=dict(trace.statistics_updates() if self.updates_statistics else {}))

    def unpack(self, results: Results) -> BackwardResult:
        independent = frozenset(name for name in self.wrt if _zeros_key(name) in results)
        arrays = {name: results[_zeros_key(name) if name in independent else gradient_key(name)] for name in self.wrt}
        sparse = {name: coalesce(shape, results[_rows_key(name)], arrays[name]) for name, shape in self.sparse_shapes}
        return BackwardResult(self.unpack_values(results), {**arrays, **sparse}, independent)


def gradient_key(name: str) -> ResultKey:
    return ResultKey("gradient", name)


def _zeros_key(name: str) -> ResultKey:
    return ResultKey("zero gradient", name)


def _rows_key(name: str) -> ResultKey:
    return ResultKey("gradient rows", name)


def resolve_wrt(graph: Graph, wrt: Sequence[str] | None) -> tuple[str, ...]:
    """Return the nodes to differentiate by, without repeats. The default is the trainable parameters."""
    if wrt is None and not graph.trainable:
        raise GraphError("the graph has no trainable parameters; name nodes in wrt", code="no_parameters")
    return graph.trainable if wrt is None else graph.match_parameters(wrt)


def used_parameters(graph: Graph, *names: str) -> tuple[str, ...]:
    """Return the trainable parameters that some nodes are computed from."""
    used = set(get_dependencies(graph, ForwardQuery(names)).leaves)
    return tuple(parameter for parameter in graph.trainable if parameter in used)


def read_direction(graph: Graph, name: str, value: object) -> Array:
    """Read a caller's tangent or cotangent for a node. A number stays a scalar, which the program broadcasts."""
    like = graph[name]
    with errors_at(name):
        array = read_array(value, like.dtype)
        return restore_dropped_axes(array, like.shape, value) if array.ndim else array


def check_differentiable(graph: Graph, of: str, wrt: Sequence[str]) -> None:
    for name in (of, *wrt):
        if (dtype := graph[name].dtype) not in FLOATS:
            detail = f"it is {dtype}, and only floats have derivatives"
            raise attach_node(name, GraphError(detail, code="not_differentiable"))
    used = ancestors(graph[of])
    for name in wrt:
        if name not in graph.leaves and graph[name] not in used:
            raise attach_node(name, GraphError(f"{quote(of)} is not computed from it", code="not_differentiable"))


def check_scalar(graph: Graph, name: str, role: str) -> None:
    if not _is_scalar(graph[name]):
        detail = f"{role} must be one number, got shape {format_shape(graph[name].shape)}; use mean or sum"
        raise attach_node(name, shape_error(detail))


def _is_scalar(tensor: Tensor) -> bool:
    return all(size == 1 for size in tensor.shape)


def warm_up() -> None:
    """Load the fixed kernels and both float types' matrix tiles, so that a server's calls need not wait for them."""
    for kernel in FixedKernel.instances:
        kernel.load()
    for dtype in ("float32", "float64"):
        nodes = [{"name": "w", "op": "parameter", "value": [[1, 2], [3, 4]]}, {"name": "y", "expr": "sum(w @ w)"}]
        backward(Model(Graph(nodes, dtype)), "y", None, Feed())
