"""Encodes and decodes messages as JSON or MessagePack, for both the server and the client.

A message is plain data in which pydantic models and NumPy arrays may appear. A model's fields that are None are left
out. An array travels packed, as its dtype, shape and bytes, or in JSON also as nested lists.
"""

import base64
import codecs
import math
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import msgpack
import numpy as np
import orjson
from pydantic import BaseModel

from gradwire_engine.core.arrays import parse_array
from gradwire_engine.core.dtypes import DTYPE_NAMES, Array
from gradwire_engine.core.errors import GraphError, LimitError, quote
from gradwire_engine.core.memory import MemoryReservation
from gradwire_server.protocol.problems import UnreadableError, too_deep_error

JSON, MSGPACK, SAFETENSORS = "application/json", "application/msgpack", "application/x-safetensors"
ONNX = "application/x-onnx"
CSV, TSV, NPZ = "text/csv", "text/tab-separated-values", "application/x-npz"
XLSX, XLS = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet", "application/vnd.ms-excel"

Bytes: TypeAlias = bytes | memoryview

_CHUNK_BYTES = 1 << 20
_MAX_UNRESERVED_BYTES = 64 << 10
_INITIAL_BODY_BYTES, _MAX_PREALLOCATED_BYTES = 64 << 10, 256 << 20
_INITIAL_PACKER_BYTES = 32 << 10  # msgpack's default is so large that each call would map fresh pages.
_DECODED_BYTES = {",": 56, "[": 96, "{": 256}
"""The memory that Python needs for an element, a list and a dictionary, by the character that marks one in JSON."""
_MAX_ELEMENTS_PER_PART = 1 << 20
_MAX_NESTED_ELEMENTS = 1 << 24
_PLACEHOLDER = secrets.token_bytes(32)  # These bytes are never sent, so no caller's data can contain them.
_NON_FINITE_NAMES = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}
_NON_FINITE_JSON = np.array([orjson.dumps(name) for name in _NON_FINITE_NAMES.values()], object)


@dataclass(frozen=True)
class File:
    """A body or a reply that is not a message. Only HTTP can carry one."""

    content: Bytes
    media_type: str
    charset: str | None = None


class PlainJson(dict[str, Any]):
    """A part of a message that holds no array, model or float, so that the JSON encoder need not walk it."""


class BodyBuffer:
    """Joins a body's chunks as they arrive.

    The memory comes from NumPy, whose huge pages make a large body several times as quick to collect as `bytes` would.
    """

    def __init__(self, content_length: str | None) -> None:
        capacity = min(int(content_length), _MAX_PREALLOCATED_BYTES) if content_length else _INITIAL_BODY_BYTES
        self._memory = np.empty(capacity, np.uint8).data
        self.size = 0

    def add(self, chunk: Bytes) -> None:
        end = self.size + len(chunk)
        if end > len(self._memory):
            larger = np.empty(2 * end, np.uint8).data
            larger[: self.size] = self.body
            self._memory = larger
        self._memory[self.size : end] = chunk
        self.size = end

    @property
    def body(self) -> memoryview:
        return self._memory[: self.size]


# Decoding


def is_msgpack(media_type: str) -> bool:
    """Return whether this is MessagePack, under any of its usual names."""
    return "msgpack" in media_type.lower()


def decode(body: Bytes, media_type: str, reservation: MemoryReservation | None = None) -> Any:
    """Decode a body to plain data. One byte can become sixty in memory, which is added to `reservation` if given."""
    if len(body) <= _MAX_UNRESERVED_BYTES:
        reservation = None
    try:
        if is_msgpack(media_type):
            return msgpack.unpackb(body, **_reserving_options(reservation)) if reservation else msgpack.unpackb(body)
        if reservation:
            reservation.add(estimate_decoded_bytes(body))
        return orjson.loads(strip_bom(body))
    except ValueError as error:
        if isinstance(error, msgpack.StackError) or "depth" in str(error):
            raise too_deep_error() from None
        if "max_array_len" in str(error) and reservation:
            raise LimitError("a list in the body is too long; send tensors packed") from None
        if not isinstance(error, orjson.JSONDecodeError):
            raise UnreadableError(f"the body is not MessagePack: {str(error) or type(error).__name__}") from None
        is_non_finite = error.doc.startswith(("NaN", "Inf", "-Inf", "nan", "inf"), error.pos)
        hint = '; write non-finite numbers as the strings "NaN", "Infinity" and "-Infinity"' if is_non_finite else ""
        raise UnreadableError(f"the body is not JSON: {error}{hint}") from None


def decode_arrays(body: Bytes) -> Any:
    """Decode what `encode_msgpack` made, and turn its packed tensors back into arrays."""
    return msgpack.unpackb(body, object_hook=lambda x: parse_array(x) if isinstance(x.get("data"), bytes) else x)


def strip_bom(text: Bytes) -> Bytes:
    length = len(codecs.BOM_UTF8)
    return memoryview(text)[length:] if text[:length] == codecs.BOM_UTF8 else text


def estimate_decoded_bytes(json: Bytes) -> int:
    text = np.frombuffer(json, np.uint8)
    return sum(size * int(np.count_nonzero(text == ord(character))) for character, size in _DECODED_BYTES.items())


def _reserving_options(reservation: MemoryReservation) -> dict[str, Any]:
    """Return the options that make msgpack reserve memory for each list and map.

    msgpack shows a list only once it has built it, so the longest one allowed must be a small part of all memory.
    """

    def reserve(container: Any) -> Any:
        reservation.add(_DECODED_BYTES["["] + _DECODED_BYTES[","] * len(container))
        return container

    return {"list_hook": reserve, "object_hook": reserve, "max_array_len": reservation.budget.total // 256}


# Encoding as MessagePack


def encode_msgpack(message: object) -> bytes:
    encoded: bytes = msgpack.packb(message, default=_to_msgpack_value, buf_size=_INITIAL_PACKER_BYTES)
    return encoded


def encode_msgpack_chunks(message: object) -> list[Bytes]:
    """Return the bytes of `encode_msgpack` in chunks. Those of large arrays are views, so nothing is copied."""
    large_arrays: list[memoryview] = []

    def to_value(value: object) -> object:
        if not (isinstance(value, np.ndarray) and value.nbytes > _CHUNK_BYTES):
            return _to_msgpack_value(value)
        large_arrays.append(value.ravel().data.cast("B"))
        return _packed_tensor(value, _PLACEHOLDER)

    encoded: bytes = msgpack.packb(message, default=to_value, buf_size=_INITIAL_PACKER_BYTES)
    first, *others = encoded.split(msgpack.packb(_PLACEHOLDER)) if large_arrays else [encoded]
    chunks: list[Bytes] = [first]
    for data, following in zip(large_arrays, others, strict=True):
        if len(data) >= 2**32:
            raise LimitError("MessagePack cannot hold a tensor of 4 GiB or more")
        chunks.append(b"\xc6" + len(data).to_bytes(4))  # This is the header of MessagePack's type "bin 32".
        chunks += [*split_chunks(data), following]
    return chunks


def split_chunks(data: Bytes) -> list[Bytes]:
    return [memoryview(data)[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]


def _to_msgpack_value(value: object) -> object:
    if isinstance(value, np.ndarray):
        return _packed_tensor(value, value.ravel().data)
    if isinstance(value, BaseModel):
        return _present_fields(value)
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    raise GraphError(f"cannot send {quote(value)}")


def _present_fields(model: BaseModel) -> dict[str, object]:
    fields = vars(model.root if model.__pydantic_root_model__ else model)  # type: ignore[attr-defined]
    return {name: value for name, value in fields.items() if value is not None}


def _packed_tensor(array: Array, data: object) -> object:
    return {"dtype": DTYPE_NAMES.get(array.dtype) or array.dtype.name, "shape": array.shape, "data": data}


# Encoding as JSON


def encode_json(message: object, *, packed: bool = False) -> bytes:
    value = _to_json_value(message, _to_base64 if packed else _to_nested)
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def _to_json_value(value: object, convert_array: Callable[[Array], object]) -> object:
    """Replace what JSON cannot hold: arrays, models and non-finite numbers."""
    if isinstance(value, np.ndarray):
        return convert_array(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else _NON_FINITE_NAMES[repr(float(value))]
    if isinstance(value, BaseModel):
        value = _present_fields(value)
    if isinstance(value, Mapping) and not isinstance(value, PlainJson):
        return {key: _to_json_value(item, convert_array) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item, convert_array) for item in value]
    return value


def _to_base64(array: Array) -> object:
    return _packed_tensor(array, base64.b64encode(array.tobytes()).decode())


def _to_nested(array: Array) -> object:
    # Nested lists would lose the sizes that follow a 0, or would take gigabytes for a huge array.
    if 0 in array.shape[:-1] or math.prod(filter(None, array.shape)) > _MAX_NESTED_ELEMENTS:
        return _to_base64(array)
    if array.size <= _MAX_ELEMENTS_PER_PART:
        return _to_lists(array) if array.ndim else _to_json_value(array.item(), _to_nested)
    # orjson holds the GIL, so a large array is encoded in parts, between which other threads can run.
    if array.size > _MAX_ELEMENTS_PER_PART * len(array):
        return orjson.Fragment(b"[%s]" % b",".join(map(encode_json, array)))
    parts = np.array_split(array, min(len(array), 2 * array.size // _MAX_ELEMENTS_PER_PART))
    return orjson.Fragment(b"[%s]" % b",".join(encode_json(part)[1:-1] for part in parts))


def _to_lists(array: Array) -> object:
    if array.dtype.kind != "f":
        return np.ascontiguousarray(array)
    # A caller reads numbers as doubles, and a float32's shortest digits would then be a different number.
    array = np.ascontiguousarray(array, np.float64)
    non_finite = array[~np.isfinite(array)]
    if not non_finite.size:
        return array
    # orjson writes null for each non-finite number, in row-major order. Formatting replaces each null by a name.
    template = orjson.dumps(array, option=orjson.OPT_SERIALIZE_NUMPY).replace(b"null", b"%b")
    return orjson.Fragment(template % tuple(_NON_FINITE_JSON[(non_finite > 0) + 2 * (non_finite < 0)].tolist()))
