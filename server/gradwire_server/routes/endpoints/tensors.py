"""The endpoints that read and write a session's tensors, its accumulated gradients and its optimizers."""

import re
from collections.abc import Callable, Mapping

from gradwire_engine.core.errors import GraphError, quote
from gradwire_engine.model import edits, steps
from gradwire_engine.model.model import Model
from gradwire_server.protocol import messages as m
from gradwire_server.protocol.codecs import CSV, NPZ, SAFETENSORS, TSV, XLS, XLSX, File
from gradwire_server.protocol.params import (
    OptimizerParams,
    RowParams,
    TensorParams,
    UploadParams,
    UrlParams,
    split_list,
)
from gradwire_server.routes.table import SESSION, endpoint
from gradwire_server.sessions import descriptions
from gradwire_server.sessions.preconditions import Preconditions
from gradwire_server.sessions.session import Session
from gradwire_server.sessions.uploads import read_upload
from gradwire_server.settings import Settings

_FILES = CSV, TSV, XLSX, XLS, NPZ, SAFETENSORS


@endpoint("GET", f"{SESSION}/tensors", has_etag=True)
def read_tensors(session: Session, query: RowParams) -> m.Resident:
    """Read the tensors that the session holds, or some rows of them."""

    def read(model: Model) -> m.Resident:
        if query.rows is None:
            return m.Resident(tensors=model.read(query.name_list), version=session.version)
        if not query.name_list:
            raise GraphError("rows needs the names of the tensors to read them from")
        rows = list(map(int, split_list(query.rows) or ()))
        return m.Resident(
            tensors={x: edits.read_rows(model, x, rows) for x in query.name_list}, version=session.version
        )

    return session.read(read)


@endpoint("GET", f"{SESSION}/summaries")
def summarise_tensors(session: Session, query: TensorParams) -> m.Summaries:
    """Read the range, mean and histogram of tensors that the session holds."""
    tensors = session.read(lambda model: model.read(query.name_list))
    return m.Summaries(summaries={name: descriptions.summarize_tensor(x) for name, x in tensors.items()})


@endpoint("PATCH", f"{SESSION}/tensors", files=_FILES)
def assign_tensors(
    session: Session, preconditions: Preconditions, body: m.Assignment | File, query: UploadParams, settings: Settings
) -> m.Assigned:
    """Give inputs and parameters values that stay in the session, from a message or from a file."""
    return _store_upload(edits.write, session, preconditions, body, query, settings)


@endpoint("POST", f"{SESSION}/append", files=_FILES)
def append_rows(
    session: Session, preconditions: Preconditions, body: m.Assignment | File, query: UploadParams, settings: Settings
) -> m.Assigned:
    """Add rows to the inputs that stay in the session, from a message or from a file."""
    return _store_upload(edits.append, session, preconditions, body, query, settings)


@endpoint("POST", f"{SESSION}/assign")
def assign_computed(session: Session, preconditions: Preconditions, body: m.ComputedAssignment) -> m.Changed:
    """Give inputs and parameters the values of nodes, as for a moving average."""
    return _change(
        session, preconditions, lambda model: edits.store(model, body.sources, model.feed(body, is_change=True))
    )


def _store_upload(
    store: Callable[[Model, Mapping[str, object]], None],
    session: Session,
    preconditions: Preconditions,
    body: m.Assignment | File,
    query: UploadParams,
    settings: Settings,
) -> m.Assigned:
    if isinstance(body, File):
        tensors, notes = read_upload(body, query, descriptions.describe_session(session).nodes, settings.max_body)
    elif query.model_fields_set - UrlParams.model_fields.keys():
        raise GraphError("these options are for a file; send its type as the Content-Type, such as text/csv")
    else:
        tensors, notes = body.tensors, []

    def assign(model: Model, version: int) -> m.Assigned:
        store(model, tensors)
        return m.Assigned(version=version, warnings=notes or None)

    return session.change(preconditions, assign)


@endpoint("POST", f"{SESSION}/grow")
def grow_tables(session: Session, preconditions: Preconditions, body: m.Growth) -> m.Changed:
    """Add rows to tables. New rows come from `init`, and old ones keep their optimizer state."""
    return _change(session, preconditions, lambda model: model.grow(body.rows))


@endpoint("GET", f"{SESSION}/gradients")
def read_gradients(session: Session) -> m.Accumulated:
    """Read the gradients that have accumulated."""
    return session.read(lambda model: m.Accumulated(gradients=model.optimizer_state.accumulated))


@endpoint("DELETE", f"{SESSION}/gradients")
def clear_gradients(session: Session, preconditions: Preconditions) -> m.Changed:
    """Clear the gradients that have accumulated."""

    def clear(model: Model) -> None:
        model.optimizer_state.accumulated = {}

    return _change(session, preconditions, clear)


@endpoint("PUT", f"{SESSION}/optimizer")
def set_optimizer(session: Session, preconditions: Preconditions, body: m.OptimizerChoice) -> m.Changed:
    """Set the optimizer. If it is of the same kind as the current one, it keeps that one's state."""
    return _change(session, preconditions, lambda model: model.set_optimizer(body.root))


@endpoint("PUT", f"{SESSION}/optimizers/{{name}}")
def set_named_optimizer(
    session: Session, name: str, preconditions: Preconditions, body: m.OptimizerChoice
) -> m.Changed:
    """Set a further optimizer, which has its own state and schedule. A step or a job chooses it by its name."""
    if not re.fullmatch(m.SESSION_ID, name):
        raise GraphError(f"an optimizer's name has the form of a session's id, got {quote(name)}", code="bad_name")
    return _change(session, preconditions, lambda model: model.set_optimizer(body.root, name))


@endpoint("DELETE", f"{SESSION}/optimizers/{{name}}")
def delete_named_optimizer(session: Session, name: str, preconditions: Preconditions) -> m.Changed:
    """Delete a further optimizer, with its state."""
    return _change(session, preconditions, lambda model: model.optimizer_state.delete_optimizer(name))


@endpoint("GET", f"{SESSION}/learning_rate")
def read_learning_rate(session: Session, query: OptimizerParams) -> m.LearningRate:
    """Read the learning rate that an optimizer's schedule has reached."""
    lr, *groups = session.read(lambda model: steps.next_rates(model, query.optimizer))
    return m.LearningRate(lr=lr, groups=groups)


def _change(session: Session, preconditions: Preconditions, modify: Callable[[Model], None]) -> m.Changed:
    """Make a change whose reply is only the new version."""

    def apply(model: Model, version: int) -> m.Changed:
        modify(model)
        return m.Changed(version=version)

    return session.change(preconditions, apply)
