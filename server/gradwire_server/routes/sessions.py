"""Sessions and what they hold."""

from gradwire_engine.graph.export import as_dot, as_text
from gradwire_server.protocol import messages as m
from gradwire_server.routes.table import SESSION, Text, endpoint
from gradwire_server.sessions.service import Service
from gradwire_server.sessions.session import Session


@endpoint("POST", "/v1/sessions", 201)
def create_session(service: Service, body: m.NewSession) -> m.SessionInfo:
    """Open a session on a graph."""
    return service.create(body).describe()


@endpoint("GET", "/v1/sessions")
def list_sessions(service: Service, query: m.Paging) -> m.SessionPage:
    """List the sessions, in the order of their ids."""
    return service.page(query.after, query.limit)


@endpoint("GET", SESSION)
def describe_session(session: Session) -> m.SessionInfo:
    """Describe a session, with each node's shape and type."""
    return session.describe()


@endpoint("DELETE", SESSION, 204)
def delete_session(service: Service, session: Session) -> None:
    """Delete a session, and cancel its job."""
    service.delete(session)


@endpoint("POST", f"{SESSION}/nodes")
def add_nodes(session: Session, body: m.NewNodes) -> m.SessionInfo:
    """Add nodes to the graph: all of them, or none."""
    return session.extend(body.nodes)


@endpoint("GET", f"{SESSION}/graph")
def export_graph(session: Session, query: m.GraphFormat) -> m.NewSession | Text:
    """The graph as it was declared: in JSON that opens another session, in DOT, or as text."""
    if query.format == "dot":
        return Text(as_dot(session.graph), "text/vnd.graphviz")
    return Text(as_text(session.graph), "text/plain") if query.format == "text" else session.document()


@endpoint("GET", f"{SESSION}/tensors")
def read_tensors(session: Session, query: m.Selection) -> m.Resident:
    """Read resident tensors."""
    return session.tensors(None if query.names is None else [name for name in query.names.split(",") if name])


@endpoint("PATCH", f"{SESSION}/tensors")
def assign_tensors(session: Session, body: m.Assignment) -> m.Changed:
    """Give inputs and parameters values that stay in the session."""
    return session.assign(body.tensors)


@endpoint("POST", f"{SESSION}/grow")
def grow_tables(session: Session, body: m.Growth) -> m.Changed:
    """Add rows to tables. New rows come from `init`, and old ones keep their optimizer state."""
    return session.grow(body.rows)


@endpoint("GET", f"{SESSION}/gradients")
def read_gradients(session: Session) -> m.Accumulated:
    """Read the gradients that have accumulated."""
    return session.accumulated()


@endpoint("DELETE", f"{SESSION}/gradients")
def clear_gradients(session: Session) -> m.Changed:
    """Clear the gradients that have accumulated."""
    return session.clear_accumulated()


@endpoint("PUT", f"{SESSION}/optimizer")
def set_optimizer(session: Session, body: m.OptimizerChoice) -> m.Changed:
    """Set the optimizer. One of the same kind keeps its state."""
    return session.set_optimizer(body.root)
