"""Stores one session's named arrays, so that a write costs only as much as it changes.

An array is stored as a numbered sequence of pieces, each a database row with a label and a checksum:

1. The base. Usually this is the array's bytes, in as many pieces as they need, labelled `[dtype, shape]`. An array
   that starts as zeros, or as a copy of another array, instead has one empty piece, labelled `[dtype, shape, origin]`.
2. Any number of patches. A patch holds some row indices, followed by the new values of those rows.

Once an array's patches add up to a quarter of its size, its next write is a new base. This compaction keeps the store
from growing with the number of steps.

A large array that no step has just written is shared: the tenant stores it once, as a session of one array whose id is
a slash and a digest of the content. That id is then the array's origin. So forks, and sessions that load the same file,
take no more room until they differ.

Every write also replaces the session's manifest, which counts the other pieces so that a lost one is noticed.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import orjson
from xxhash import xxh3_64_intdigest, xxh3_128

from gradwire_engine.core.dtypes import DTYPE_NAMES, Array
from gradwire_engine.core.memory import allocate, freeze
from gradwire_server.protocol.codecs import Bytes
from gradwire_server.protocol.problems import StorageError
from gradwire_server.store.database import SessionStore, Transaction
from gradwire_server.store.schema import MANIFEST, PieceRow, SessionRecord

ZEROS = ""
"""The `origin` of an array that began as zeros."""

_SHARED, _MIN_SHARED_BYTES = "/", 128 << 10
_PIECE_BYTES = 4 << 20
_MAX_COPIED_BYTES = 16 << 10  # up to this size, copying an array's bytes is quicker than making a view of them
_PATCH_OVERHEAD_BYTES = 200  # roughly what a database row takes beyond its data
_PATCH_LABEL = b"rows"
_BYTE, _ROW_INDEX = np.dtype(np.uint8), np.dtype(np.int64)


class Change(NamedTuple):
    """An array to store, in whole or in part, or to delete."""

    name: str
    array: Array | None
    """None deletes the array."""
    rows: Array | None = None
    """The only rows that have changed, or None if any may have."""
    origin: str | None = None
    """What the other rows equal, if not the array's stored version: another array, by its name, or ZEROS."""
    may_share: bool = False
    """Whether another session may well hold the same array."""


class _Footprint(NamedTuple):
    """What one array occupies in the store."""

    piece_count: int
    patch_budget: float
    """How many more bytes of patches the array may get before it must be compacted."""
    shared: str | None = None
    """The id of the shared array that it starts as."""


_ABSENT = _Footprint(0, 0)


class _Piece(NamedTuple):
    """A piece that has been read, and whose checksum is correct."""

    label: bytes
    data: bytes


class ArrayStore:
    """Reads and writes one session's arrays. It remembers each array's footprint, so a write needs no query."""

    def __init__(self, store: SessionStore, tenant: str, session: str) -> None:
        self.store = store
        self._session_key = (tenant, session)
        self._footprints: dict[str, _Footprint] = {}
        self._piece_count = 0
        self._repairs_seen = store.repair_count
        self.needs_compaction: set[str] = set()
        """The arrays that have used up their patch budget, and whose next write will be whole."""

    def __contains__(self, name: str) -> bool:
        return name in self._footprints

    @property
    def needs_full_write(self) -> bool:
        """Whether the next write must hold every array, because a repair of the database may have dropped pieces."""
        return self._repairs_seen != self.store.repair_count

    def read(self, version: int | None = None) -> dict[str, Array]:
        """Return all of the arrays, frozen. Raise if they are damaged or belong to another version of the session."""
        try:
            arrays, footprints, deferred = self.store.read_pieces(*self._session_key, _assemble_plain_arrays)
            footprints |= self._assemble_deferred(arrays, deferred)
        except TypeError:  # damage can change the type of a column's value
            raise damaged_error("one of its pieces holds a value of the wrong type") from None
        expected_count, record = orjson.loads(arrays.pop(MANIFEST).tobytes()) if MANIFEST in arrays else (0, None)
        footprints.pop(MANIFEST, None)
        self._remember(footprints, sum(footprint.piece_count for footprint in footprints.values()))
        stored_version = SessionRecord(*record).version if record else None
        if self._piece_count != expected_count or stored_version != version:
            raise damaged_error("some of its pieces are missing, or are of another version")
        return arrays

    def _assemble_deferred(
        self, arrays: dict[str, Array], deferred: Mapping[str, list[_Piece]]
    ) -> dict[str, _Footprint]:
        """Add the arrays that start as another. A shared one comes first, since it may be the origin of others."""
        origins = {name: str(orjson.loads(first.label)[2]) for name, (first, *_) in deferred.items()}
        footprints, found = {}, dict(arrays)
        for name in sorted(deferred, key=lambda name: not origins[name].startswith(_SHARED)):
            (first, *patches), origin = deferred[name], origins[name]
            if origin.startswith(_SHARED) and origin not in found:
                found |= self.store.read_pieces(self._session_key[0], origin, _assemble_plain_arrays)[0]
            arrays[name], footprint = _assemble_array(first, patches, found)
            found[name] = arrays[name]
            footprints[name] = footprint._replace(shared=shared_origin(first.label))
        return footprints

    def write(self, transaction: Transaction, changes: Iterable[Change], record: SessionRecord | None = None) -> None:
        """Add the changes, a new manifest and the session's record to the transaction. No name may occur twice."""
        if self.needs_full_write:
            self.erase(transaction)
            self._footprints.clear()
            self.needs_compaction.clear()
            self._piece_count = 0
        rows: list[PieceRow] = []
        footprints: dict[str, _Footprint] = {}
        piece_count = self._piece_count
        released: dict[str, str] = {}
        shared: dict[str, tuple[str, Array]] = {}
        for change in changes:
            before = self._footprints.get(change.name, _ABSENT)
            new_rows, after = self._encode(change, before)
            rows += new_rows
            if before.shared and before.shared != after.shared:
                released[change.name] = before.shared
            if after.shared and after.shared != before.shared and change.array is not None:
                shared[change.name] = after.shared, change.array
            if after.piece_count < before.piece_count:
                transaction.truncate_array(*self._session_key, change.name, after.piece_count)
            if after != before:
                footprints[change.name] = after
                piece_count += after.piece_count - before.piece_count
        if released or shared:
            self._change_shares(transaction, released, shared)
        manifest = orjson.dumps([piece_count, record and tuple(record)])
        rows.append(self._row(MANIFEST, 0, _base_label(_BYTE, (len(manifest),)), manifest))
        transaction.put_pieces(rows)
        if record:
            transaction.put_record(record)
        transaction.on_commit.append(lambda: self._remember(footprints, piece_count))

    def erase(self, transaction: Transaction) -> None:
        transaction.delete_pieces(*self._session_key)
        if self._session_key[1] and (released := transaction.list_shares(*self._session_key)):
            self._change_shares(transaction, released, {})

    def _change_shares(
        self, transaction: Transaction, released: Mapping[str, str], new: Mapping[str, tuple[str, Array]]
    ) -> None:
        tenant, session = self._session_key
        transaction.change_shares(tenant, session, released, {name: shared for name, (shared, _) in new.items()})
        for shared, array in dict(new.values()).items():
            # The bytes are compared, since a piece that is missing or damaged must not be passed on to this session.
            rows = ArrayStore(self.store, tenant, shared)._encode_base(shared, array)
            transaction.put_pieces([row for row in rows if not transaction.has_piece(row)])

    def _remember(self, footprints: dict[str, _Footprint], piece_count: int) -> None:
        """Note what the database now holds, after a read or a commit."""
        self._piece_count = piece_count
        self._repairs_seen = self.store.repair_count
        for name, footprint in footprints.items():
            if footprint.piece_count:
                self._footprints[name] = footprint
            else:
                self._footprints.pop(name, None)
            if footprint.piece_count and footprint.patch_budget <= 0:
                self.needs_compaction.add(name)
            else:
                self.needs_compaction.discard(name)

    def _encode(self, change: Change, before: _Footprint) -> tuple[list[PieceRow], _Footprint]:
        """Return the pieces that store a change, as patches if that is worthwhile, and the array's new footprint."""
        name, array, rows, origin, may_share = change
        if array is None:
            return [], _ABSENT
        if rows is not None and (size := _patch_bytes(array, rows)) < _patch_budget(array):
            base = []
            if origin is not None:
                base = [self._row(name, 0, _base_label(array.dtype, array.shape, origin), b"")]
                before = _Footprint(1, _patch_budget(array))
            if before.patch_budget > 0:
                patches = self._encode_patches(name, before.piece_count, array, rows)
                count, budget = before.piece_count + len(patches), before.patch_budget - size
                return base + patches, _Footprint(count, budget, before.shared)
        if may_share and array.nbytes >= _MIN_SHARED_BYTES:
            digest = xxh3_128(_base_label(array.dtype, array.shape))
            digest.update(array.ravel().data.cast("B"))
            shared = _SHARED + digest.hexdigest()
            label = _base_label(array.dtype, array.shape, shared)
            return [self._row(name, 0, label, b"")], _Footprint(1, _patch_budget(array), shared)
        base = self._encode_base(name, array)
        return base, _Footprint(len(base), _patch_budget(array))

    def _encode_base(self, name: str, array: Array) -> list[PieceRow]:
        label = _base_label(array.dtype, array.shape)
        if array.nbytes <= _MAX_COPIED_BYTES:
            return [self._row(name, 0, label, array.tobytes())]
        data = array.ravel().data.cast("B")
        starts = range(0, len(data), _PIECE_BYTES)
        return [self._row(name, k, label, data[start : start + _PIECE_BYTES]) for k, start in enumerate(starts)]

    def _encode_patches(self, name: str, first_number: int, array: Array, rows: Array) -> list[PieceRow]:
        rows_per_piece = max(1, _PIECE_BYTES * len(array) // (array.nbytes or 1))
        groups = (rows[start : start + rows_per_piece] for start in range(0, len(rows), rows_per_piece))
        return [
            self._row(name, number, _PATCH_LABEL, group.tobytes() + array.take(group, axis=0).tobytes())
            for number, group in enumerate(groups, first_number)
        ]

    def _row(self, name: str, number: int, label: bytes, data: Bytes) -> PieceRow:
        return *self._session_key, name, number, label, piece_checksum(name, number, label, data), data


def piece_checksum(name: str, number: int, label: bytes, data: Bytes) -> int:
    """Hash a piece together with its position, into 63 bits so that a signed column can hold the result."""
    return xxh3_64_intdigest(data, xxh3_64_intdigest(name.encode() + label, number)) >> 1


def shared_origin(label: bytes) -> str | None:
    """Return the id of the shared array that the label of an array's first piece names, if it names one."""
    _dtype, _shape, *origin = orjson.loads(label)
    return origin[0] if origin and origin[0].startswith(_SHARED) else None


def damaged_error(reason: str) -> StorageError:
    return StorageError(f"the stored session is damaged: {reason}; delete it, or restore a backup", code="damaged")


@functools.lru_cache(maxsize=1024)
def _base_label(dtype: np.dtype[Any], shape: tuple[int, ...], *origin: str) -> bytes:
    return orjson.dumps([DTYPE_NAMES[dtype], shape, *origin])


def _patch_budget(array: Array) -> float:
    return array.nbytes / 4 + 1


def _patch_bytes(array: Array, rows: Array) -> int:
    return rows.nbytes + len(rows) * array[:1].nbytes + _PATCH_OVERHEAD_BYTES if len(rows) else 0


def _assemble_plain_arrays(
    rows: Iterable[Any],
) -> tuple[dict[str, Array], dict[str, _Footprint], dict[str, list[_Piece]]]:
    """Rebuild arrays from their pieces, which arrive sorted by name and number. Set aside those that have an origin."""
    arrays: dict[str, Array] = {}
    footprints: dict[str, _Footprint] = {}
    deferred: dict[str, list[_Piece]] = {}
    for name, array_rows in itertools.groupby(rows, operator.itemgetter(0)):
        pieces = _verify(name, array_rows)
        first = next(pieces)
        _dtype, _shape, *origin = orjson.loads(first.label)
        if origin:
            deferred[name] = [first, *pieces]  # the array that it starts as may not have been read yet
        else:
            arrays[name], footprints[name] = _assemble_array(first, pieces, arrays)
    return arrays, footprints, deferred


def _verify(name: str, rows: Iterable[Any]) -> Iterator[_Piece]:
    """Yield one array's pieces, and raise at the first that is missing or corrupt."""
    for expected_number, (_, number, label, checksum, data) in enumerate(rows):
        has_right_types = isinstance(name, str) and isinstance(label, bytes) and isinstance(data, bytes)
        if not has_right_types or number != expected_number or checksum != piece_checksum(name, number, label, data):
            raise damaged_error(f"piece {expected_number} of {name!r} is missing or wrong")
        yield _Piece(label, data)


def _assemble_array(first: _Piece, rest: Iterable[_Piece], origins: Mapping[str, Array]) -> tuple[Array, _Footprint]:
    dtype, shape, *origin = orjson.loads(first.label)
    array = allocate(shape, dtype)
    if origin:
        if origin != [ZEROS] and origin[0] not in origins:
            raise damaged_error(f"{origin[0]!r} is missing")
        array[...] = origins.get(origin[0], 0)
    offset = piece_count = 0
    patch_budget = _patch_budget(array)
    for label, data in itertools.chain([first], rest):
        if label == _PATCH_LABEL:
            rows = np.frombuffer(data, _ROW_INDEX, len(data) // (_ROW_INDEX.itemsize + array[:1].nbytes))
            array[rows] = np.frombuffer(data, dtype, offset=rows.nbytes).reshape(-1, *shape[1:])
            patch_budget -= _patch_bytes(array, rows)
        else:
            array.ravel().view(np.uint8).data[offset : offset + len(data)] = data
            offset += len(data)
        piece_count += 1
    if not origin and offset != array.nbytes:  # No manifest counts the pieces of a shared array.
        raise damaged_error("some of its pieces are missing")
    return freeze(array), _Footprint(piece_count, patch_budget)
