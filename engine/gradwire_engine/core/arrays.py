"""Reading the arrays that callers send: numbers, nested lists, NumPy arrays, or the packed form.

The packed form is an object `{"dtype", "shape", "data"}`, whose data is little-endian bytes, or those in base64.
"""

import base64
import binascii
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike
from pydantic import WithJsonSchema

from gradwire_engine.core.dtypes import DTYPES, FLOATS, INTEGER_RANGE, ITEMSIZE, Array, DType
from gradwire_engine.core.errors import GraphError, quote, suggestion
from gradwire_engine.core.memory import allocate, copy_array, is_kernel_readable
from gradwire_engine.core.sizes import MAX_RANK, Size, format_shape, shapes_differ
from gradwire_engine.core.validation import MAPPINGS, StrictSchema, as_list

if TYPE_CHECKING:
    from scipy.sparse import csr_array

TensorData: TypeAlias = Annotated[Any, WithJsonSchema({"x-schema": "Tensor"})]
"""A schema's field that holds an array in any of those forms. Pydantic passes it through, for `read_array` to check."""

NON_FINITE = {"NaN": math.nan, "Infinity": math.inf, "-Infinity": -math.inf}
"""The numbers that JSON lacks, as replies spell them."""
NUMBER_WORDS = NON_FINITE | {"Inf": math.inf, "-Inf": -math.inf}
"""The words that a request may use for a number."""
_LITTLE_ENDIAN = {dtype: np.dtype(dtype).newbyteorder("<") for dtype in DTYPES}
_PACKED_FIELDS = {"dtype", "shape", "data"}
# A packed shape must stay below both, even if it is empty, so that NumPy can compute its strides.
_MAX_PACKED_SIZE = 2**31
_MAX_PACKED_ELEMENTS = 2**56


class SparseGradient(StrictSchema):
    """A sparse parameter's gradient: `values` for these `rows`, which are unique and ascending, and 0 elsewhere."""

    shape: tuple[int, ...]
    rows: TensorData
    values: TensorData
    axis: int | None = None
    """The axis that `rows` index. It is given only under `batch`, where it is 1 because the points come first."""

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        dense = np.zeros(self.shape, dtype or self.values.dtype)
        leading_axes = [slice(None)] * (self.axis or 0)
        dense[(*leading_axes, self.rows)] = self.values
        return dense


class CooMatrix(StrictSchema):
    """A sparse matrix: `values` at these rows and columns, ordered by row and then by column, and 0 elsewhere."""

    shape: tuple[int, int]
    row: TensorData
    col: TensorData
    values: TensorData
    """Under `batch`, the points come first, and share the pattern."""

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        dense = np.zeros((*self.values.shape[:-1], *self.shape), dtype or self.values.dtype)
        dense[..., self.row, self.col] = self.values
        return dense

    def to_scipy(self) -> "csr_array[Any, tuple[int, int]]":
        """Return the matrix as a `scipy.sparse.csr_array`, which keeps the entries that happen to be zero."""
        from scipy.sparse import csr_array

        return csr_array((self.values, (self.row, self.col)), self.shape)


def read_array(value: object, dtype: DType) -> Array:
    """Return `value` as an array of this type, in memory that kernels may read and the caller cannot change."""
    array = parse_array(value)
    if array.dtype == dtype:
        return array if is_kernel_readable(array) and not array.flags.writeable else copy_array(array)
    if dtype not in FLOATS:
        _check_fits(array, dtype)
    result = allocate(array.shape, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(result, array, casting="unsafe")
    return result


def restore_dropped_axes(array: Array, shape: Sequence[Size], written: object) -> Array:
    """Put back the axes of size 1 that JSON from R or MATLAB lacks, if `shape` leaves no doubt about their place.

    Both write a vector of one number as that number, and MATLAB writes one row or column as a flat list. `written` is
    the value from which `array` was read. The packed form and NumPy arrays state their shapes, and are left alone.
    """
    if not (array.ndim < len(shape) <= 2 and isinstance(written, str | int | float | list)):
        return array
    ones = (1,) * (len(shape) - array.ndim)
    fitting = [sizes for sizes in {ones + array.shape, array.shape + ones} if not shapes_differ(shape, sizes)]
    return array.reshape(fitting[0]) if len(fitting) == 1 else array


def parse_array(value: object) -> Array:
    """Return `value` as an array of whichever type holds it, without a copy where that can be avoided."""
    if isinstance(value, MAPPINGS):
        return _unpack(value)
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and value.mask.any():
        raise _bad_tensor_error("it has masked elements; fill them in, or leave them out")
    try:
        # One word among numbers would make NumPy write every number out as text.
        array = np.asarray(value, object if isinstance(value, list) and _has_words(value) else None)
    except ValueError:
        raise _ragged_error() from None
    if array.ndim > MAX_RANK:
        raise _bad_tensor_error(f"it has {array.ndim} axes, and the limit is {MAX_RANK}")
    if array.dtype.kind in "biuf":
        return array
    cells = np.asarray(value if array.dtype != object else array, object).ravel().tolist()
    numbers = [cell if type(cell) is float else _parse_number(cell) for cell in cells]
    return np.array(numbers, float).reshape(array.shape)


def _has_words(nested: list[Any]) -> bool:
    """Return whether some cell of a nested list is not a number. Summing the cells is the quickest way to find out."""
    cells: Iterable[Any] = nested
    first = nested[0] if nested else None
    while isinstance(first, list) and first:
        cells = itertools.chain.from_iterable(cells)
        first = first[0]
    try:
        sum(cells if isinstance(first, str | int | float) else ())
    except (TypeError, ValueError, OverflowError):
        return True
    return False


def _parse_number(cell: object) -> float:
    if isinstance(cell, str) and cell in NUMBER_WORDS:
        return NUMBER_WORDS[cell]
    if isinstance(cell, int | float):
        return float(cell)
    if isinstance(cell, list | tuple | np.ndarray):
        raise _ragged_error()
    raise _bad_tensor_error(f'{quote(cell)} is not a number, "NaN", "Infinity" or "-Infinity"')


def _unpack(packed: Mapping[str, Any]) -> Array:
    if packed.keys() != _PACKED_FIELDS:
        raise _bad_tensor_error(f"the packed form has the fields dtype, shape and data, got {quote(list(packed))}")
    dtype, shape, data = packed["dtype"], as_list(packed["shape"]), packed["data"]
    if dtype not in DTYPES:
        raise _bad_tensor_error(f"unknown dtype {quote(dtype)}{suggestion(str(dtype), DTYPES)}")
    if not _is_shape(shape):
        raise _bad_tensor_error(f"shape must be a list of at most {MAX_RANK} sizes, got {quote(shape)}")
    if isinstance(data, str):
        try:
            data = base64.b64decode(data)
        except (binascii.Error, ValueError) as error:
            raise _bad_tensor_error(f"data is not base64: {error}") from None
    if not isinstance(data, bytes):
        raise _bad_tensor_error(f"data must be bytes, or base64 text, got {quote(data)}")
    expected = math.prod(shape) * ITEMSIZE[dtype]
    if len(data) != expected:
        raise _bad_tensor_error(f"{dtype}{format_shape(shape)} takes {expected} bytes, got {len(data)}")
    if dtype == "bool":  # Kernels count on every true being the byte 1.
        return np.asarray(np.frombuffer(data, np.uint8).reshape(shape) != 0)
    return np.ndarray(shape, _LITTLE_ENDIAN[dtype], data)


def _is_shape(sizes: object) -> bool:
    if not isinstance(sizes, (list, tuple)) or len(sizes) > MAX_RANK:
        return False
    elements = 1
    for size in sizes:
        if type(size) is not int or not 0 <= size < _MAX_PACKED_SIZE:
            return False
        elements *= size or 1
    return elements < _MAX_PACKED_ELEMENTS


def _check_fits(array: Array, dtype: DType) -> None:
    """Raise unless the integer or boolean type `dtype` can hold every element exactly."""
    low, high = INTEGER_RANGE[dtype]
    if array.dtype.kind == "f":
        fits = (array >= low) & (array < high + 1) & (np.trunc(array) == array)
    else:
        fits = np.asarray(array.dtype.kind == "b" or (array >= low) & (array <= high))
    if not fits.all():
        place = np.unravel_index(np.argmin(fits), array.shape)
        where = f" at {format_shape([int(index) for index in place])}" if place else ""
        raise _bad_tensor_error(f"{dtype} holds whole numbers from {low} to {high}, got {array[place].item()}{where}")


def _ragged_error() -> GraphError:
    return _bad_tensor_error(f"its lists must have equal lengths at each depth, and nest at most {MAX_RANK} deep")


def _bad_tensor_error(reason: str) -> GraphError:
    return GraphError(f"bad tensor: {reason}", code="bad_tensor")
