"""One session's named arrays in the store.

An array is a run of pieces, each with a label and a checksum. The first are its bytes, labelled with its type and
shape. Any others are patches: some row numbers and those rows' values. Once patches take a quarter of what the array
does, it is written whole again. So a change costs what it changed, and the store does not grow with the steps.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import orjson
from xxhash import xxh3_64_intdigest

from gradwire_engine.core.dtypes import NAMES, Array
from gradwire_engine.core.memory import allocate, frozen
from gradwire_engine.model.ledger import Change
from gradwire_server.protocol.codecs import Bytes
from gradwire_server.protocol.problems import StorageError
from gradwire_server.store.database import Store, Transaction

_PIECE_BYTES = 4 << 20
_COPIED_BYTES = 16 << 10  # for less, a copy is quicker than a view
_PIECE_OVERHEAD = 200
_PATCH = b"rows"
_TALLY = "gradwire/tally"  # how many pieces the others have, so that a lost one is noticed


class _Extent(NamedTuple):
    pieces: int = 0
    room: float = 0
    """For patches, in bytes."""


_NONE = _Extent()
_Piece: TypeAlias = tuple[str, str, str, int, bytes, int, Bytes]


class Shelf:
    def __init__(self, store: Store, tenant: str, session: str) -> None:
        self.store, self._owner = store, (tenant, session)
        self._extents: dict[str, _Extent] = {}
        self._pieces = 0
        self.due: set[str] = set()
        """The arrays that have used up their room for patches, and whose next write will be whole."""

    def __contains__(self, name: str) -> bool:
        return name in self._extents

    def read(self) -> dict[str, Array]:
        """Frozen."""
        arrays, extents = {}, {}
        for name, rows in itertools.groupby(self.store.pieces_of(*self._owner), operator.itemgetter(0)):
            arrays[name], extents[name] = _assembled(name, rows)
        extents.pop(_TALLY, None)
        self._settle(extents, sum(extent.pieces for extent in extents.values()))
        if arrays.pop(_TALLY, 0) != self._pieces:
            raise damaged("some of its pieces are missing")
        return arrays

    def write(self, transaction: Transaction, changes: Iterable[Change]) -> None:
        """Each name at most once."""
        puts: list[_Piece] = []
        cuts, extents, total = [], {}, self._pieces
        for name, array, rows in changes:
            before = self._extents.get(name, _NONE)
            if array is None:
                after = _NONE
            elif rows is not None and before.room > 0 and (size := _patch_bytes(array, rows)) < array.nbytes / 4:
                patches = self._patches(name, before.pieces, array, rows)
                puts += patches
                after = _Extent(before.pieces + len(patches), before.room - size)
            else:
                puts += (whole := self._whole(name, array))
                after = _Extent(len(whole), array.nbytes / 4 + 1)
            if after.pieces < before.pieces:
                cuts.append((*self._owner, name, after.pieces))
            if after != before:
                extents[name], total = after, total + after.pieces - before.pieces
        if total != self._pieces:
            puts += self._whole(_TALLY, np.array(total, np.int64))
        transaction.run("drop_pieces_from", cuts)
        transaction.run("put_piece", puts, sum([len(piece[-1]) for piece in puts]))
        transaction.afterwards.append(lambda: self._settle(extents, total))

    def erase(self, transaction: Transaction) -> None:
        transaction.run("drop_all_pieces", [self._owner])

    def _settle(self, extents: dict[str, _Extent], total: int) -> None:
        self._pieces = total
        for name, extent in extents.items():
            self._extents[name] = extent
            (self.due.add if extent.pieces and extent.room <= 0 else self.due.discard)(name)
            if not extent.pieces:
                del self._extents[name]

    def _whole(self, name: str, array: Array) -> list[_Piece]:
        label = _label(array.dtype, array.shape)
        if array.nbytes <= _COPIED_BYTES:
            return [self._piece(name, 0, label, array.tobytes())]
        data = array.ravel().data.cast("B")
        starts = range(0, len(data), _PIECE_BYTES)
        return [self._piece(name, k, label, data[start : start + _PIECE_BYTES]) for k, start in enumerate(starts)]

    def _patches(self, name: str, first: int, array: Array, rows: Array) -> list[_Piece]:
        count = max(1, _PIECE_BYTES * len(array) // array.nbytes)
        groups = (rows[start : start + count] for start in range(0, len(rows), count))
        return [
            self._piece(name, number, _PATCH, group.tobytes() + array.take(group, axis=0).tobytes())
            for number, group in enumerate(groups, first)
        ]

    def _piece(self, name: str, number: int, label: bytes, data: Bytes) -> _Piece:
        return *self._owner, name, number, label, _checksum(name, number, label, data), data


@functools.lru_cache(maxsize=1024)
def _label(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    return orjson.dumps([NAMES[dtype], shape])


def _patch_bytes(array: Array, rows: Array) -> int:
    return rows.nbytes + len(rows) * array[:1].nbytes + _PIECE_OVERHEAD


def _checksum(name: str, number: int, label: bytes, data: Bytes) -> int:
    return xxh3_64_intdigest(data, xxh3_64_intdigest(name.encode() + label, number)) >> 1


def _checked(name: str, rows: Iterable[Any]) -> Iterator[tuple[bytes, bytes]]:
    for expected, (_, number, label, checksum, data) in enumerate(rows):
        is_typed = isinstance(name, str) and isinstance(label, bytes) and isinstance(data, bytes)
        if not is_typed or number != expected or checksum != _checksum(name, number, label, data):
            raise damaged(f"piece {expected} of {name!r} is missing or wrong")
        yield label, data


def _assembled(name: str, rows: Iterable[Any]) -> tuple[Array, _Extent]:
    pieces = _checked(name, rows)
    first = next(pieces)
    dtype, shape = orjson.loads(first[0])
    array = allocate(shape, dtype)
    filled, count, room = 0, 0, array.nbytes / 4 + 1
    for label, data in itertools.chain([first], pieces):
        if label == _PATCH:
            numbers = np.frombuffer(data, np.int64, len(data) // (8 + array[:1].nbytes))
            array[numbers] = np.frombuffer(data, dtype, offset=numbers.nbytes).reshape(-1, *shape[1:])
            room -= _patch_bytes(array, numbers)
        else:
            array.ravel().view(np.uint8).data[filled : filled + len(data)] = data
            filled += len(data)
        count += 1
    return frozen(array), _Extent(count, room)


def damaged(reason: str) -> StorageError:
    return StorageError(f"the stored session is damaged: {reason}; delete it, or restore a backup", code="damaged")
