"""Keeps a session in memory and its copy in the store the same, by writing only what has changed.

The store is the source of truth. A change is made in memory and then committed. If the commit fails, the state in
memory is dropped and the next call loads it again, so no code has to undo a change.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from gradwire_engine.core.context import current_context, require_blocking
from gradwire_engine.core.dtypes import DTYPE_NAMES, Array
from gradwire_engine.core.errors import GraphError
from gradwire_engine.model import snapshot
from gradwire_engine.model.dirty_rows import DirtyRows
from gradwire_engine.model.feed import Slot
from gradwire_engine.model.model import Backend, Model
from gradwire_engine.version import VERSION
from gradwire_server.protocol.codecs import Bytes, decode_arrays, encode_msgpack
from gradwire_server.sessions.state import DOCUMENT_PREFIXES, SessionState
from gradwire_server.store.arrays import ZEROS, ArrayStore, Change, damaged_error
from gradwire_server.store.database import SessionStore, Transaction
from gradwire_server.store.schema import SessionRecord

_HEAD, _GRAPH = "gradwire/head", "gradwire/graph/"
_MAX_INLINE_ARRAYS, _MAX_INLINE_ARRAY_BYTES, _MAX_INLINE_BYTES = 64, 8 << 10, 64 << 10
_MAX_NONBLOCKING_SAVE_BYTES = 512 << 10


class SessionPersistence:
    """Owns a session's record and state. Others read those attributes, and change them through the methods."""

    def __init__(self, store: SessionStore | None, record: SessionRecord, model: Model | None = None) -> None:
        """Pass the model of a new session, or none for a stored one. Without a store, the session is not durable."""
        self.store = store
        self.record = self._saved_record = record
        self.state: SessionState | None = None
        """None while the session is only in the store."""
        self._writer: _StateWriter | None = None
        self._is_erased = False
        if model:
            self.state = SessionState(model)
            if store:
                self._writer = _StateWriter(self.state, self._array_store(), is_stored=False)

    @property
    def needs_full_write(self) -> bool:
        """Whether the stored copy is incomplete, so that memory may hold the only whole one."""
        writer = self._writer
        return writer is not None and writer.arrays.needs_full_write

    @property
    def last_save_bytes(self) -> int:
        writer = self._writer
        return writer.last_save_bytes if writer else 0

    def load(self, backend: Backend, prepare: Callable[[SessionState], None]) -> SessionState:
        """Read the state from the store. Other threads see it only after `prepare` has returned."""
        arrays = self._array_store()
        state = _read_state(arrays, self._saved_record.version, backend)
        writer = _StateWriter(state, arrays, is_stored=True)
        prepare(state)
        self._writer, self.state = writer, state
        return state

    def unload(self) -> None:
        """Free the state's memory, unless the store lacks some of it."""
        if self.needs_full_write:
            self.save()
        if self.store and self.record == self._saved_record:
            self.discard_state()

    def discard_state(self) -> None:
        self.state = self._writer = None

    def set_record(self, record: SessionRecord) -> None:
        """Change the record in memory. The next save stores it."""
        self.record = record

    def commit(self, record: SessionRecord) -> None:
        """Save the session with this record. If that fails, revert to the last save and raise."""
        self.record = record
        try:
            self.save()
        except BaseException:
            self.record = self._saved_record._replace(job=None)
            self.discard_state()
            raise

    def save(self) -> None:
        """Save the session. If that fails, keep it in memory as it is and raise."""
        if self.store:
            self.store.commit(self.write)
        elif self.state:
            self.state.unsaved.clear()

    def prepare_to_save(self) -> AbstractContextManager[None]:
        """Return the block in which to change and save. On the event loop, raise `WouldBlock` if saving may be slow."""
        if not (writer := self._writer) or current_context().may_block:
            return nullcontext()
        arrays = writer.arrays
        if arrays.needs_compaction or arrays.needs_full_write or writer.last_save_bytes > _MAX_NONBLOCKING_SAVE_BYTES:
            require_blocking()
        return arrays.store.nonblocking_write()

    def write(self, transaction: Transaction) -> None:
        """Add the unsaved changes to a transaction."""
        if self._is_erased:  # A job saves without the session's lock, so a deletion can come first.
            return
        record = self.record
        if writer := self._writer:
            writer.write(transaction, record)
        else:
            transaction.put_record(record)

        def mark_saved() -> None:
            self._saved_record = record

        transaction.on_commit.append(mark_saved)

    def erase(self, transaction: Transaction) -> None:
        """Add the session's deletion to a transaction."""
        self._array_store().erase(transaction)
        transaction.delete_record(self.record.tenant, self.record.id)

        def mark_erased() -> None:
            self._is_erased = True

        transaction.on_commit.append(mark_erased)

    def _array_store(self) -> ArrayStore:
        assert self.store is not None
        return ArrayStore(self.store, self.record.tenant, self.record.id)


def document_changes(documents: Mapping[str, Bytes | None]) -> list[Change]:
    """The store holds only arrays, so a document is stored as an array of its bytes."""
    return [Change(name, None if data is None else np.frombuffer(data, np.uint8)) for name, data in documents.items()]


def _read_state(arrays: ArrayStore, version: int, backend: Backend) -> SessionState:
    stored = arrays.read(version)
    head = decode_arrays(stored[_HEAD].data)
    part_count = sum(name.startswith(_GRAPH) for name in stored)
    parts = [decode_arrays(stored[f"{_GRAPH}{number}"].data) for number in range(part_count)]
    documents = {name: array.data for name, array in stored.items() if name.startswith(DOCUMENT_PREFIXES)}
    stored |= {name: np.ndarray(shape, dtype, data) for name, (dtype, shape, data) in head["arrays"].items()}
    try:
        model = snapshot.restore(snapshot.Header.read(head["model"]), parts, stored, backend)
    except GraphError as error:
        raise damaged_error(error.detail) from error
    return SessionState(model, documents)


class _StateWriter:
    """Remembers what the store has of one loaded state, and writes the difference.

    Every save writes the head, a document with the model's counters and settings. A few small arrays that steps change
    are inlined there, which costs less than a row each. The graph is stored in parts, one for each addition of nodes.
    """

    def __init__(self, state: SessionState, arrays: ArrayStore, *, is_stored: bool) -> None:
        self.arrays = arrays
        self.last_save_bytes = 0
        self._state = state
        self._saved_graph = state.model.graph if is_stored else None
        self._saved_assignments = state.model.assignments
        self._inlined: dict[str, Array] | None = None
        """The arrays in the head that this writer saved last."""
        self._dirty = DirtyTracker(
            {name: x for name, x in snapshot.named_arrays(state.model).items() if name in arrays}
        )
        state.model.on_write = self._dirty.record_write

    def write(self, transaction: Transaction, record: SessionRecord) -> None:
        state = self._state
        model, graph = state.model, state.model.graph
        if self.arrays.needs_full_write:
            self._dirty.mark_all_dirty()
            self._saved_graph = None
            state.unsaved |= state.documents()

        saved_graph = self._saved_graph
        is_extended = saved_graph and graph is not saved_graph and graph.extends(saved_graph)
        if saved_graph and is_extended and self._inlined is not None and model.assignments == self._saved_assignments:
            # Each change is saved before the next begins, so the added nodes are all that is new.
            inlined, separate = self._inlined, snapshot.arrays_added_since(model, saved_graph)
            changes = [
                _share_declared_value(Change(name, array, may_share=True), separate) for name, array in separate.items()
            ]
        else:
            inlined, separate = _choose_inlined(model)
            changes = [_share_declared_value(change, separate) for change in self._dirty.changes(separate)]

        head = {
            "release": VERSION,  # This lets a later release read the nodes as this one did.
            "model": snapshot.header_fields(model),
            "arrays": {name: (DTYPE_NAMES[x.dtype], x.shape, x.tobytes()) for name, x in inlined.items()},
        }
        documents: dict[str, Bytes | None] = {_HEAD: encode_msgpack(head)}
        if graph is not saved_graph:
            for number, part in graph.parts_since(saved_graph).items():
                documents[f"{_GRAPH}{number}"] = encode_msgpack(snapshot.part_nodes(part))
            if not is_extended and saved_graph:
                documents |= {f"{_GRAPH}{number}": None for number in range(len(graph.parts), len(saved_graph.parts))}
        assignments = model.assignments
        self.arrays.write(transaction, changes + document_changes(documents | state.unsaved), record)

        def mark_saved() -> None:
            self._dirty.mark_saved(changes)
            self._saved_graph, self._inlined, self._saved_assignments = graph, inlined, assignments
            self.last_save_bytes = transaction.size
            state.unsaved.clear()

        transaction.on_commit.append(mark_saved)


def _choose_inlined(model: Model) -> tuple[dict[str, Array], dict[str, Array]]:
    """Split the model's arrays into those that go into the head, and the others."""
    arrays = snapshot.named_arrays(model)
    inlined: dict[str, Array] = {}
    free_bytes = _MAX_INLINE_BYTES
    for name, array in reversed(arrays.items()):  # The optimizer's arrays come last, and are the surest to change.
        fits = array.nbytes <= min(free_bytes, _MAX_INLINE_ARRAY_BYTES) and len(inlined) < _MAX_INLINE_ARRAYS
        if fits and snapshot.is_written_by_steps(model, name):
            inlined[name] = array
            free_bytes -= array.nbytes
    return inlined, {name: array for name, array in arrays.items() if name not in inlined}


def _share_declared_value(change: Change, arrays: Mapping[str, Array]) -> Change:
    """Store a tensor that still has its declared value as an empty patch on that value, and not as a second copy."""
    origin = snapshot.DECLARED + change.name
    is_declared = change.array is not None and change.array.ndim and change.array is arrays.get(origin)
    return change._replace(rows=np.empty(0, np.int64), origin=origin) if is_declared else change


class DirtyTracker:
    """Knows which of a model's arrays, or which of their rows, have changed since the last save.

    An array that was replaced is found by identity. The model reports each array that it writes in place.
    """

    def __init__(self, saved: Mapping[str, Array]) -> None:
        self._saved = dict(saved)
        self._written: dict[str, DirtyRows | None] = {}
        self._created_as_zeros: dict[str, Array] = {}

    def record_write(self, slot: Slot, before: Array | None, array: Array, dirty_rows: DirtyRows | None) -> None:
        """Note that `array` is about to be written: all of it, or only the rows that `dirty_rows` will flag.

        `array` is `before` itself or a copy that replaces it. If `before` is None, `array` is new and all zeros.
        """
        name = snapshot.array_name(slot)
        if before is None:
            self._created_as_zeros[name] = array
        elif self._saved.get(name) is before:
            self._saved[name] = array
        self._written[name] = dirty_rows

    def mark_all_dirty(self) -> None:
        self._saved.clear()

    def changes(self, arrays: Mapping[str, Array]) -> Iterator[Change]:
        """Yield the changes that turn the saved arrays into these."""
        rows: dict[DirtyRows, Array] = {}  # A table and its optimizer state share one set of flags.
        for name, array in arrays.items():
            origin = ZEROS if self._created_as_zeros.get(name) is array else None
            # A tensor may be stored as a patch on its declared value, so it is written anew whenever that is.
            declared = snapshot.DECLARED + name
            is_replaced = self._saved.get(name) is not array or self._saved.get(declared) is not arrays.get(declared)
            if origin is None and is_replaced:
                yield Change(name, array, may_share=name not in self._written)
            elif (dirty_rows := self._written.get(name)) is not None:
                if dirty_rows not in rows:
                    rows[dirty_rows] = dirty_rows.rows()
                yield Change(name, array, rows[dirty_rows], origin)
            elif name in self._written:
                yield Change(name, array)
        for name in self._saved.keys() - arrays.keys():
            yield Change(name, None)

    def mark_saved(self, changes: list[Change]) -> None:
        """Note that these changes, which must be all that there were, have been committed."""
        for name, array, rows, *_ in changes:
            if array is None:
                del self._saved[name]
            else:
                self._saved[name] = array
            if (dirty_rows := self._written.get(name)) is not None:
                dirty_rows.clear(rows)
        self._written.clear()
        self._created_as_zeros.clear()
