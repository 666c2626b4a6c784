"""The calls that change nothing. They work alike on a session's model and on a graph that comes with the call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from gradwire_engine.core.errors import GraphError
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model import derivatives, queries
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.finite_differences import check_gradients
from gradwire_engine.model.model import Backend, Model
from gradwire_engine.model.profiling import profile
from gradwire_server.protocol import messages as m

R = TypeVar("R", bound=m.ComputedReply)
Computation: TypeAlias = m.ValuesRequest | m.GradientRequest | m.DirectionalRequest | m.CheckRequest | m.StepRequest
Q = TypeVar("Q", bound=Computation)


def profile_of(model: Model, request: Computation, feed: Feed | None = None) -> dict[str, float] | None:
    """Return the profile of a request to compute, if it asks for one."""
    if not request.profile:
        return None
    nodes = request.outputs
    wrt: Sequence[str] = ()
    match request:
        case m.DirectionalRequest():
            nodes, wrt = [request.of, *nodes], queries.resolve_wrt(model.graph, list(request.tangents))
        case m.GradientRequest() | m.CheckRequest():
            nodes, wrt = [request.of, *nodes], queries.resolve_wrt(model.graph, request.wrt)
        case m.StepRequest(loss=str(loss)):
            nodes, wrt = [loss, *nodes], model.optimizer_state.rule(request.optimizer).parameters(model.graph)
    return profile(model, feed or model.feed(request), nodes, wrt)


def answer(compute: Callable[[Model, Q], R], model: Model, request: Q) -> R:
    """Return the reply of one of the functions below, with a profile if the request asks for one."""
    reply = compute(model, request)
    return reply.model_copy(update={"profile": profile_of(model, request)}) if request.profile else reply


def forward(model: Model, request: m.ValuesRequest) -> m.ForwardReply:
    return m.ForwardReply(values=queries.forward(model, request.outputs, model.feed(request)))


def backward(model: Model, request: m.GradientRequest) -> m.BackwardReply:
    feed = model.feed(request)
    result = queries.backward(
        model, request.of, request.wrt, feed, cotangent=request.cotangent, outputs=request.outputs
    )
    return m.BackwardReply(values=result.values, gradients=result.gradients)


def jvp(model: Model, request: m.DirectionalRequest) -> m.JvpReply:
    result = derivatives.jvp(model, request.of, request.tangents, model.feed(request), outputs=request.outputs)
    return m.JvpReply(values=result.values, tangent=result.tangent)


def hvp(model: Model, request: m.DirectionalRequest) -> m.HvpReply:
    result = derivatives.hvp(model, request.of, request.tangents, model.feed(request), outputs=request.outputs)
    return m.HvpReply(values=result.values, products=result.products)


def jacobian(model: Model, request: m.MatrixRequest) -> m.JacobianReply:
    feed = model.feed(request)
    if request.sparse:
        found = derivatives.sparse_derivative(
            model, request.of, request.wrt, feed, is_hessian=False, outputs=request.outputs
        )
        return m.JacobianReply(values=found.values, matrix=found.matrix)
    if request.flat:
        values, matrix = derivatives.jacobian(model, request.of, request.wrt, feed, outputs=request.outputs)
        return m.JacobianReply(values=values, matrix=matrix)
    values, blocks = derivatives.jacobian_blocks(model, request.of, request.wrt, feed, outputs=request.outputs)
    return m.JacobianReply(values=values, jacobians=blocks)


def hessian(model: Model, request: m.MatrixRequest) -> m.HessianReply:
    feed = model.feed(request)
    if request.sparse:
        found = derivatives.sparse_derivative(
            model, request.of, request.wrt, feed, is_hessian=True, outputs=request.outputs
        )
        return m.HessianReply(values=found.values, gradients=found.gradients, matrix=found.matrix)
    if request.flat:
        flat = derivatives.hessian(model, request.of, request.wrt, feed, outputs=request.outputs)
        return m.HessianReply(values=flat.values, gradients=flat.gradients, matrix=flat.matrix)
    result = derivatives.hessian_blocks(model, request.of, request.wrt, feed, outputs=request.outputs)
    return m.HessianReply(values=result.values, gradients=result.gradients, hessians=result.blocks)


def check(model: Model, request: m.CheckRequest) -> m.CheckReply:
    if request.batch:
        raise GraphError("check works at one point, so leave out batch")
    result = check_gradients(model, request.of, request.wrt, model.feed(request))
    return m.CheckReply(ok=result.ok, errors=result.errors)


_BY_NAME: dict[str, tuple[type[Computation], Callable[[Model, Any], m.ComputedReply]]] = {
    "forward": (m.ValuesRequest, forward),
    "backward": (m.GradientRequest, backward),
    "jvp": (m.DirectionalRequest, jvp),
    "hvp": (m.DirectionalRequest, hvp),
    "jacobian": (m.MatrixRequest, jacobian),
    "hessian": (m.MatrixRequest, hessian),
    "check": (m.CheckRequest, check),
}


def evaluate(request: m.EvaluateRequest, backend: Backend) -> m.EvaluateReply:
    """Build the request's graph, and pass the rest of its fields to the call that `derivative` names."""
    given = request.model_fields_set - {"nodes", "dtype", "derivative"}
    fields = {name: value for name, value in request if name in given and value is not None}
    asks_only_for_values = request.outputs and fields.keys() <= m.ValuesRequest.model_fields.keys()
    if not (request.derivative or request.of or asks_only_for_values):
        raise GraphError("give 'of', the node to differentiate, or only 'outputs', the nodes to compute")
    request_type, call = _BY_NAME[request.derivative or ("backward" if request.of else "forward")]
    call_request = request_type.read(fields)
    graph = Graph(request.nodes, request.dtype)
    model = Model(graph, request.seed or 0, backend)
    reply = answer(call, model, call_request)
    if graph.warnings:
        reply = reply.model_copy(update={"warnings": list(graph.warnings)})
    return m.EvaluateReply.model_construct(reply)  # type: ignore[arg-type]
