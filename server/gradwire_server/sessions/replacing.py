"""The changes that give a session another model: one with other nodes, or a copy of another session's."""

from collections.abc import Callable, Sequence

from gradwire_engine.core.errors import GraphError, quote
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.model import Model
from gradwire_server.protocol.messages import SessionInfo
from gradwire_server.sessions.descriptions import describe_change
from gradwire_server.sessions.preconditions import Preconditions
from gradwire_server.sessions.publications import read_publications
from gradwire_server.sessions.session import Session


def change_graph(session: Session, preconditions: Preconditions, edit: Callable[[Graph], Graph]) -> SessionInfo:
    """Keep every tensor that still fits its node, and warn of the others."""

    def apply(model: Model, version: int) -> SessionInfo:
        new = model.with_graph(edit(model.graph))
        held = (name for name in model.tensors if name in new.graph.leaves and model.graph.ops[name] != "constant")
        dropped = [name for name in held if new.tensors.get(name) is not model.tensors[name]]
        notes = [f"{quote(name)} has lost its value, which does not fit its new node" for name in dropped]
        return _replace(session, model, new, version, notes)

    return session.change(preconditions, apply)


def restore(session: Session, preconditions: Preconditions, source: Model) -> SessionInfo:
    return session.change(preconditions, lambda model, version: _replace(session, model, source, version))


def _replace(session: Session, model: Model, new: Model, version: int, notes: Sequence[str] = ()) -> SessionInfo:
    for published in read_publications(session.record).values():
        lost_inputs = set(published.inputs) - new.graph.leaves.keys()
        if missing := lost_inputs | (set(published.outputs) - new.graph.tensors.keys()):
            detail = f"the published model {quote(published.name)} needs {quote(min(missing))}; withdraw it first"
            raise GraphError(detail, code="in_use")
    model.become(new)
    session.tapes.clear()
    info = describe_change(session, model, version)
    return info.model_copy(update={"warnings": [*(info.warnings or ()), *notes] or None})
