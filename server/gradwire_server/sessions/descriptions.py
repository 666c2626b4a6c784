"""The replies that describe a session, its nodes and its tensors."""

from weakref import WeakKeyDictionary

import numpy as np

from gradwire_engine.core.context import require_blocking
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.leaves import Input
from gradwire_engine.core.memory import MemoryReservation
from gradwire_engine.core.sizes import UNKNOWN, public_shape
from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.model import Model
from gradwire_server.protocol import messages as m
from gradwire_server.protocol.codecs import PlainJson
from gradwire_server.sessions.publications import read_publications
from gradwire_server.sessions.session import Session
from gradwire_server.store.schema import SessionRecord

_HISTOGRAM_BINS = 24
_SUMMARY_BYTES_PER_ELEMENT = 24

_node_descriptions = WeakKeyDictionary[Graph, PlainJson]()
"""The described nodes of graphs that are being extended, so that each addition describes only its new nodes."""


def summarize_record(record: SessionRecord, durable: bool) -> m.SessionSummary:
    models = list(read_publications(record)) or None
    return m.SessionSummary.read(record._asdict() | {"durable": durable, "models": models})


def describe_session(session: Session, skip: int = 0) -> m.SessionInfo:
    return session.read(
        lambda model: _session_info(session, model, session.version, _describe_nodes(model.graph, skip))
    )


def describe_change(session: Session, model: Model, version: int) -> m.SessionInfo:
    """Describe a session whose model has just changed, and whose record does not show that yet."""
    info = _session_info(session, model, version, _describe_nodes(model.graph))
    return info.model_copy(update={"steps": model.optimizer_state.steps, "dtype": model.graph.dtype})


def describe_extension(session: Session, model: Model, version: int, previous: Graph, skip: int) -> m.SessionInfo:
    """Describe a session whose graph has just been extended from `previous`, without its first `skip` nodes.

    The reply's `nodes` are plain data and not validated, since validating every node would make adding quadratic.
    """
    known = _node_descriptions.pop(previous, PlainJson())
    if skip:
        nodes = PlainJson(_describe_nodes(model.graph, skip))
    else:
        nodes = _node_descriptions[model.graph] = PlainJson(known | _describe_nodes(model.graph, len(known)))
    return _session_info(session, model, version, {}).model_copy(update={"nodes": nodes})


def summarize_tensor(tensor: Array) -> m.Summary:
    require_blocking()
    with MemoryReservation(_SUMMARY_BYTES_PER_ELEMENT * tensor.size), np.errstate(all="ignore"):
        finite = tensor[np.isfinite(tensor)].astype(np.float64, copy=False)
        fields = {"shape": tensor.shape, "first": tensor.flat[:8], "non_finite": tensor.size - finite.size}
        if not finite.size:
            return m.Summary.read(fields | {"histogram": []})
        low, high = finite.min(), finite.max()
        scale = max(-low, high) or 1  # Sums of the scaled elements cannot overflow.
        finite /= scale
        positions = (finite - low / scale) * (_HISTOGRAM_BINS / (high / scale - low / scale or 1))
        bins = positions.astype(np.int64).clip(0, _HISTOGRAM_BINS - 1)
        counts = np.bincount(bins, minlength=_HISTOGRAM_BINS if high > low else 1)
        statistics = {"min": low, "max": high, "mean": finite.mean() * scale, "std": finite.std() * scale}
        return m.Summary.read(fields | statistics | {"histogram": counts.tolist()})


def _session_info(session: Session, model: Model, version: int, nodes: dict[str, object]) -> m.SessionInfo:
    details = {
        "version": version,
        "seed": model.seed,
        "nodes": nodes,
        "functions": list(model.graph.functions) or None,
        "optimizer": model.optimizer_state.optimizer,
        "optimizers": model.optimizer_state.named_optimizers or None,
        "warnings": model.graph.warnings or None,
    }
    return m.SessionInfo.read(dict(summarize_record(session.record, session.is_durable)) | details)


def _describe_nodes(graph: Graph, skip: int = 0) -> dict[str, object]:
    """Return the fields of each node's `NodeInfo`, leaving out the first `skip` nodes."""
    infos: dict[str, object] = {}
    for name, tensor in graph.tensors.after(skip).items():
        infos[name] = info = {"op": graph.ops[name], "shape": public_shape(tensor.shape), "dtype": tensor.dtype}
        # Released clients accept only a plain name as a string in `shape`, so arithmetic has a field of its own.
        symbolic_shape = [None if size == UNKNOWN else size for size in tensor.shape]
        if symbolic_shape != info["shape"]:
            info["symbolic_shape"] = symbolic_shape
        if isinstance(leaf := tensor.node.op, Input):
            info |= {key: x for key, x in (("column", leaf.column), ("categories", leaf.categories)) if x is not None}
    return infos
