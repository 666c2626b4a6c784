"""The endpoints that open, describe and delete sessions, and those that read and change their graphs."""

from gradwire_engine.core.errors import GradwireError, GraphError
from gradwire_engine.graph.export import to_dot, to_text
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.edits import without_node
from gradwire_engine.model.model import Model
from gradwire_server.protocol import messages as m
from gradwire_server.protocol.codecs import ONNX, SAFETENSORS, File
from gradwire_server.protocol.params import ExportParams, NewSessionParams, PageParams, SkipParams
from gradwire_server.routes.table import SESSION, Text, endpoint
from gradwire_server.sessions import descriptions, replacing
from gradwire_server.sessions.checkpoints import decode_checkpoint, encode_checkpoint
from gradwire_server.sessions.preconditions import UNCONDITIONAL, Preconditions
from gradwire_server.sessions.session import Session
from gradwire_server.sessions.tenant import Tenant
from gradwire_server.subprocesses.graphviz import SVG, render_svg


@endpoint("POST", "/v1/sessions", 201, files=[SAFETENSORS, ONNX])
def create_session(
    tenant: Tenant, preconditions: Preconditions, body: m.NewSession | File, query: NewSessionParams
) -> m.SessionInfo:
    """Open a session on a graph, from a checkpoint, or on an ONNX model."""
    if isinstance(body, File) and body.media_type == ONNX:
        from gradwire_server.sessions.onnx import decode_onnx  # It would slow the server's start.

        return tenant.open(preconditions, query, lambda: decode_onnx(body.content, query))
    if query.trainable is not None:
        raise GraphError(f"trainable is for a body of the type {ONNX}")
    if isinstance(body, File):
        return tenant.open(preconditions, query, lambda: decode_checkpoint(body.content))
    if misplaced := query.model_fields_set & m.SessionOptions.model_fields.keys():
        raise GraphError(f"{min(misplaced)} goes in the body, unless that is a checkpoint")
    return tenant.open(preconditions, body, lambda: Model(Graph(body.nodes, body.dtype), body.seed))


@endpoint("POST", f"{SESSION}/fork", 201)
def fork_session(tenant: Tenant, id: str, preconditions: Preconditions, body: m.SessionOptions) -> m.SessionInfo:
    """Open a copy of a session as it is now, without its jobs."""

    def fork() -> Model:
        return tenant.run_at_owner(id, lambda holder: holder[id].fork_model(preconditions))

    return tenant.open(preconditions, body, fork)


@endpoint("GET", f"{SESSION}/checkpoint", files=[SAFETENSORS])
def read_checkpoint(session: Session) -> File:
    """Download one safetensors file with the graph, the tensors and the optimizer's state."""
    return File(encode_checkpoint(session.fork_model(UNCONDITIONAL)), SAFETENSORS)


@endpoint("GET", "/v1/sessions")
def list_sessions(tenant: Tenant, query: PageParams) -> m.SessionPage:
    """List the sessions, in the order of their ids."""
    return tenant.page(query.after, query.limit, query.search)


@endpoint("GET", SESSION, has_etag=True)
def describe_session(session: Session, query: SkipParams) -> m.SessionInfo:
    """Describe a session, with each node's shape and type."""
    return descriptions.describe_session(session, query.skip)


@endpoint("DELETE", SESSION, 204)
def delete_session(tenant: Tenant, id: str, preconditions: Preconditions) -> None:
    """Delete a session, and cancel its job."""
    tenant.delete(preconditions, id)


@endpoint("POST", f"{SESSION}/nodes")
def add_nodes(session: Session, preconditions: Preconditions, body: m.NewNodes, query: SkipParams) -> m.SessionInfo:
    """Add nodes to the graph: all of them, or none."""

    def extend(model: Model, version: int) -> m.SessionInfo:
        previous = model.graph
        model.extend(body.nodes)
        return descriptions.describe_extension(session, model, version, previous, query.skip)

    return session.change(preconditions, extend)


@endpoint("PUT", f"{SESSION}/nodes")
def replace_nodes(session: Session, preconditions: Preconditions, body: m.NewNodes) -> m.SessionInfo:
    """Replace nodes by name, and add those whose names are new. Every tensor that still fits is kept."""
    return replacing.change_graph(session, preconditions, lambda graph: graph.with_changed_nodes(body.nodes))


@endpoint("DELETE", f"{SESSION}/nodes/{{name}}")
def delete_node(session: Session, name: str, preconditions: Preconditions) -> m.SessionInfo:
    """Remove a node that no other uses."""
    return replacing.change_graph(session, preconditions, lambda graph: without_node(graph, name))


@endpoint("POST", f"{SESSION}/restore", files=[SAFETENSORS])
def restore_session(
    tenant: Tenant, session: Session, preconditions: Preconditions, body: m.Source | File
) -> m.SessionInfo:
    """Make the session a copy of another, or of a checkpoint, with its optimizers. It keeps its id, and its jobs."""
    try:
        if isinstance(body, File):
            source = decode_checkpoint(body.content)
        else:
            source_id = body.session
            source = tenant.run_at_owner(source_id, lambda holder: holder[source_id].fork_model(UNCONDITIONAL))
    except GradwireError:
        session.check_repeat(preconditions)  # The source may have been deleted since this request first succeeded.
        raise
    return replacing.restore(session, preconditions, source)


@endpoint("GET", f"{SESSION}/graph", files=[SVG, ONNX])
def export_graph(session: Session, query: ExportParams) -> m.SeededGraph | Text | File:
    """Export the graph as it was declared: as JSON that opens another session, as DOT, as SVG, or as text.

    As ONNX, it has the session's present values.
    """
    if query.around is not None and query.format not in ("dot", "svg"):
        raise GraphError("around is for format=dot or svg")
    if query.format == "onnx":
        from gradwire_server.sessions.onnx import encode_onnx

        return File(encode_onnx(session.fork_model(UNCONDITIONAL), query), ONNX)
    if query.outputs is not None or query.sizes:
        raise GraphError("outputs and sizes are for format=onnx")
    graph, seed = session.read(lambda model: (model.graph, model.seed))
    match query.format:
        case "dot":
            return Text(to_dot(graph, query.around), "text/vnd.graphviz")
        case "svg":
            return Text(render_svg(to_dot(graph, query.around)), SVG)
        case "text":
            return Text(to_text(graph), "text/plain")
    return m.SeededGraph(nodes=graph.nodes(), dtype=graph.dtype, seed=seed)
