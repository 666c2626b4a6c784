"""Arrays as callers send them: numbers, nested lists, or packed bytes."""

import base64
import binascii
import math
from collections.abc import Mapping
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import WithJsonSchema

from gradwire_engine.core.dtypes import DTYPES, FLOATS, INTEGER_RANGE, ITEMSIZE, Array, DType
from gradwire_engine.core.errors import GraphError, quote, suggestion
from gradwire_engine.core.memory import allocate, copied, is_readable
from gradwire_engine.core.sizes import MAX_RANK, show
from gradwire_engine.core.validation import MAPPINGS, Record

TensorData: TypeAlias = Annotated[Any, WithJsonSchema({"x-schema": "Tensor"})]

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
_LITTLE_ENDIAN = {dtype: np.dtype(dtype).newbyteorder("<") for dtype in DTYPES}
_PACKED_FIELDS = {"dtype", "shape", "data"}


class SparseGradient(Record):
    """A sparse parameter's gradient: `values` for these `rows`, which are unique and ascending, and 0 elsewhere."""

    shape: tuple[int, ...]
    rows: TensorData
    values: TensorData
    axis: int | None = None
    """The one that `rows` index: given, as 1, only under `batch`, where the points come first."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        dense = np.zeros(self.shape, dtype or self.values.dtype)
        dense[(*[slice(None)] * (self.axis or 0), self.rows)] = self.values
        return dense


def read_array(value: object, dtype: DType) -> Array:
    """`value` with this type, in memory that kernels may read, and that the caller cannot change."""
    array = parse_array(value)
    if array.dtype == dtype:
        return array if is_readable(array) and not array.flags.writeable else copied(array)
    if dtype not in FLOATS:
        _check_fits(array, dtype)
    result = allocate(array.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(result, array, casting="unsafe")
    return result


def parse_array(value: object) -> Array:
    """`value` as an array of whichever type holds it, without a copy where that can be avoided."""
    if isinstance(value, MAPPINGS):
        return _unpack(value)
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and value.mask.any():
        raise _bad("it has masked elements; fill them in, or leave them out")
    try:
        array = np.asarray(value)
    except ValueError:
        raise _bad(f"its lists must have equal lengths at each depth, and nest at most {MAX_RANK} deep") from None
    if array.ndim > MAX_RANK:
        raise _bad(f"it has {array.ndim} axes, and the limit is {MAX_RANK}")
    if array.dtype.kind in "biuf":
        return array
    cells = np.asarray(value, dtype=object)
    return np.array([_number(cell) for cell in cells.flat], np.float64).reshape(cells.shape)


def _number(cell: object) -> float:
    if isinstance(cell, str) and cell in NON_FINITE:
        return NON_FINITE[cell]
    if isinstance(cell, int | float):
        return float(cell)
    raise _bad(f'{quote(cell)} is not a number, "NaN", "Infinity" or "-Infinity"')


def _unpack(packed: Mapping[str, Any]) -> Array:
    if packed.keys() != _PACKED_FIELDS:
        raise _bad(f"the packed form has the fields dtype, shape and data, got {quote(list(packed))}")
    dtype, shape, data = packed["dtype"], packed["shape"], packed["data"]
    if dtype not in DTYPES:
        raise _bad(f"unknown dtype {quote(dtype)}{suggestion(str(dtype), DTYPES)}")
    if not _is_shape(shape):
        raise _bad(f"shape must be a list of at most {MAX_RANK} sizes, got {quote(shape)}")
    if isinstance(data, str):
        try:
            data = base64.b64decode(data)
        except (binascii.Error, ValueError) as error:
            raise _bad(f"data is not base64: {error}") from None
    if not isinstance(data, bytes):
        raise _bad(f"data must be bytes, or base64 text, got {quote(data)}")
    if len(data) != (expected := math.prod(shape) * ITEMSIZE[dtype]):
        raise _bad(f"{dtype}{show(shape)} takes {expected} bytes, got {len(data)}")
    if dtype == "bool":  # kernels count on every true being the byte 1
        return np.asarray(np.frombuffer(data, np.uint8).reshape(shape) != 0)
    return np.ndarray(shape, _LITTLE_ENDIAN[dtype], data)


def _is_shape(sizes: object) -> bool:
    if not isinstance(sizes, (list, tuple)) or len(sizes) > MAX_RANK:
        return False
    elements = 1
    for size in sizes:
        if type(size) is not int or not 0 <= size < 2**31:
            return False
        elements *= size or 1
    return elements < 2**56


def _check_fits(array: Array, dtype: DType) -> None:
    low, high = INTEGER_RANGE[dtype]
    if array.dtype.kind == "f":
        fits = (array >= low) & (array < high + 1) & (np.trunc(array) == array)
    else:
        fits = np.asarray(array.dtype.kind == "b" or (array >= low) & (array <= high))
    if not fits.all():
        place = np.unravel_index(np.argmin(fits), array.shape)
        where = f" at {show([int(index) for index in place])}" if place else ""
        raise _bad(f"{dtype} holds whole numbers from {low} to {high}, got {array[place].item()}{where}")


def _bad(reason: str) -> GraphError:
    return GraphError(f"bad tensor: {reason}", code="bad_tensor")
