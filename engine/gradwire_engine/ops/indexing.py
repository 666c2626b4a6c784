"""Slicing and indexing. Every index is checked. A negative one counts from the end, unless the op says otherwise."""

import builtins
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydantic import PositiveInt

from gradwire_engine.core.dtypes import FLOATS
from gradwire_engine.core.errors import GraphError
from gradwire_engine.core.operation import op
from gradwire_engine.core.scope import current_scope
from gradwire_engine.core.sizes import (
    UNKNOWN,
    Size,
    at_least_zero,
    broadcast_shapes,
    ceiling_quotient,
    difference,
    format_shape,
    normalize_axis,
    product,
    replace_axis,
    shape_error,
    smaller,
    total,
)
from gradwire_engine.core.tensor import Index, Operand, Tensor
from gradwire_engine.ops.operands import as_integers, as_tensor, promote_numeric, require_rank, size_or_one
from gradwire_engine.ops.shapes import resolve_shape
from gradwire_engine.ops.subscripts import SubscriptEntry, format_subscript, parse_subscript
from gradwire_engine.primitives.elementwise import cast, stop_gradient, where
from gradwire_engine.primitives.indexing import Gather, Iota, Scatter, check_indices
from gradwire_engine.primitives.layout import Window, broadcast, move_axis, permute, reshape, unit_step

_WHOLE_AXIS = builtins.slice(None)


class _Span(NamedTuple):
    """The elements that a slice selects along one axis."""

    start: int
    length: Size
    step: int


@op("getitem")
def slice(x: Operand, *indices: Operand, index: str) -> Tensor:
    """`x[index]`, with the index as text, such as `index="1:, ::2"`. Each `?` in it stands for a further input, a
    tensor of integers.
    """
    x = as_tensor(x)
    entries = _expand_ellipsis(parse_subscript(index), x)
    if entries.count("?") != len(indices):
        raise GraphError(f"index has {entries.count('?')} '?', but {len(indices)} inputs follow x", code="wrong_inputs")
    # First take a window of x, which keeps each `?` axis whole. Then index those axes with the tensors.
    shape: list[Size] = []
    start: list[int] = []
    steps: list[tuple[int, ...]] = []
    indexed_axes: list[int] = []
    for entry in entries:
        axis = len(start)
        if entry is None:
            shape.append(1)
            steps.append((0,) * x.ndim)
        elif isinstance(entry, int):
            start.append(_normalize_index(entry, x.shape[axis], axis))
        else:
            if entry == "?":
                indexed_axes.append(len(shape))
            span = _resolve_slice(entry if isinstance(entry, builtins.slice) else _WHOLE_AXIS, x.shape[axis])
            start.append(span.start)
            shape.append(span.length)
            steps.append(unit_step(axis, x.ndim, span.step))
    window = Window(tuple(shape), tuple(start), tuple(steps))(x)
    return _index_with_tensors(window, indexed_axes, indices) if indices else window


def subscript(x: Tensor, index: Index | tuple[Index, ...]) -> Tensor:
    """Return `x[index]`, for an index as Python passes it to `Tensor.__getitem__`."""
    entries = index if isinstance(index, tuple) else (index,)
    arrays = [entry for entry in entries if isinstance(entry, Tensor | np.ndarray | list)]
    return slice(x, *(np.array(a) if isinstance(a, list) else a for a in arrays), index=format_subscript(entries))


def _expand_ellipsis(entries: list[SubscriptEntry], x: Tensor) -> list[SubscriptEntry]:
    """Replace `...` by whole slices. An index without one has it implicitly at the end."""
    indexed_count = sum(entry is not None and entry is not ... for entry in entries)
    if indexed_count > x.ndim:
        raise shape_error(f"{indexed_count} indices are too many for shape {format_shape(x.shape)}")
    if entries.count(...) > 1:
        raise GraphError("an index can hold only one '...'", code="bad_index")
    at = entries.index(...) if ... in entries else len(entries)
    return [*entries[:at], *[_WHOLE_AXIS] * (x.ndim - indexed_count), *entries[at + 1 :]]


def _normalize_index(index: int, size: Size, axis: int) -> int:
    if isinstance(size, int) and not -size <= index < size:
        raise GraphError(f"index {index} is out of range for axis {axis}, of size {size}", code="index_out_of_range")
    return index % size_or_one(size)


def _resolve_slice(entry: "builtins.slice[Size | None, Size | None, int | None]", size: Size) -> _Span:
    """Apply a slice to an axis. While the size or a bound is a name, only the span's length is meaningful."""
    start, stop = _resolve_bound(entry.start, size), _resolve_bound(entry.stop, size)
    step = entry.step or 1
    if isinstance(size, int) and not isinstance(start, str) and not isinstance(stop, str):
        selected = range(size)[start:stop:step]
        return _Span(selected.start, len(selected), step if len(selected) > 1 else 1)
    if step < 0 and (start, stop) != (None, None):
        return _Span(0, UNKNOWN, step)
    return _Span(0, ceiling_quotient(_distance(start or 0, stop, size), abs(step)), step)


def _resolve_bound(bound: Size | None, size: Size) -> Size | None:
    """Resolve a slice's bound. A number is clipped to the axis, as in Python. A named size must lie within it, since
    the result's shape carries that name.
    """
    if not isinstance(bound, str):
        return bound
    (value,) = resolve_shape([bound])
    if isinstance(value, int) and isinstance(size, int) and value > size:
        raise shape_error(f"{bound} is {value}, past the end of an axis of size {size}")
    return value


def _distance(start: Size, stop: Size | None, size: Size) -> Size:
    """Return the number of elements that `start:stop` selects along an axis of this size."""

    def position(bound: Size) -> Size:
        if isinstance(bound, str):
            return bound
        return at_least_zero(total([size, bound])) if bound < 0 else smaller(size, bound)

    end = size if stop is None else position(stop)
    if start == 0:
        return end
    if isinstance(start, int) and isinstance(stop, int) and (start < 0) == (stop < 0):
        return difference(end, position(start)) if start < stop else 0
    if isinstance(start, int) and start > 0:
        return at_least_zero(difference(end, start))
    distance = difference(end, position(start))
    return distance if stop is None else at_least_zero(distance)


def _index_with_tensors(x: Tensor, axes: Sequence[int], indices: Sequence[Operand]) -> Tensor:
    """Index these axes by NumPy's rules for arrays of indices.

    The indices' broadcast shape takes the place of the axes if they are adjacent, and otherwise comes first.
    """
    if any(isinstance(index, Tensor) and index.dtype == "bool" for index in indices):
        raise GraphError(
            "a boolean mask cannot index, since shapes cannot depend on values; use where(mask, x, 0)", code="bad_index"
        )
    checked = [
        check_indices(as_integers(index, "indices"), x.shape[axis], wraps=True)
        for axis, index in zip(axes, indices, strict=True)
    ]
    broadcast_shapes(*(index.shape for index in checked))  # This raises if they do not broadcast.
    # Merge the indexed axes into the rows of one table, and the indices into row numbers.
    rows = checked[0]
    for axis, index in zip(axes[1:], checked[1:], strict=True):
        rows = rows * size_or_one(x.shape[axis]) + index
    others = [axis for axis in range(x.ndim) if axis not in axes]
    table = reshape(permute(x, (*axes, *others)), (product(x.shape[k] for k in axes), *(x.shape[k] for k in others)))
    gathered = gather_rows(table, rows)
    are_adjacent = axes[-1] - axes[0] < len(axes)
    leading = axes[0] if are_adjacent else 0
    order = (*range(rows.ndim, rows.ndim + leading), *range(rows.ndim), *range(rows.ndim + leading, gathered.ndim))
    return permute(gathered, order)


def gather_rows(table: Tensor, rows: Tensor) -> Tensor:
    """Return `table[rows]`. The caller must have checked that the rows are in range."""
    flat = reshape(table, (1, table.shape[0], product(table.shape[1:])))
    return reshape(Gather()(flat, reshape(rows, (1, product(rows.shape)))), rows.shape + table.shape[1:])


@op("index_select")
def take(x: Operand, indices: Operand, *, axis: int = 0) -> Tensor:
    """The slices of `x` at these indices along `axis`."""
    x = as_tensor(x)
    return _index_with_tensors(x, [normalize_axis(axis, x.ndim)], [indices])


@op("take_along_dim")
def take_along_axis(x: Operand, indices: Operand, *, axis: int = -1) -> Tensor:
    """Picks elements of `x` along `axis`, with separate indices for each position on the other axes, as NumPy's
    function of this name does.
    """
    x, indices = as_tensor(x), as_integers(indices, "indices")
    if indices.ndim != x.ndim:
        raise shape_error(f"indices must have {x.ndim} axes, as the input has, got shape {format_shape(indices.shape)}")
    x, indices = (move_axis(part, normalize_axis(axis, part.ndim), -1) for part in (x, indices))
    batch = broadcast_shapes(x.shape[:-1], indices.shape[:-1])
    table = reshape(broadcast(x, (*batch, x.shape[-1])), (product(batch), x.shape[-1], 1))
    positions = broadcast(check_indices(indices, x.shape[-1], wraps=True), (*batch, indices.shape[-1]))
    gathered = Gather()(table, reshape(positions, (product(batch), indices.shape[-1])))
    return move_axis(reshape(gathered, positions.shape), -1, axis)


@op()
def index_add(x: Operand, indices: Operand, values: Operand, *, axis: int = 0) -> Tensor:
    """`x` with each slice of `values` along `axis` added at its index. Repeated indices accumulate."""
    x, values = promote_numeric(x, values)
    indices = as_integers(indices, "indices")
    axis = normalize_axis(axis, x.ndim)
    if indices.ndim != 1:
        raise shape_error(f"indices must be a vector, got shape {format_shape(indices.shape)}")
    slices = move_axis(broadcast(values, replace_axis(x.shape, axis, indices.shape[0])), axis, 0)
    rows = reshape(slices, (1, indices.shape[0], product(slices.shape[1:])))
    if x.dtype not in FLOATS:
        rows = cast(rows, "int64")
    sums = Scatter(x.shape[axis])(rows, check_indices(indices, x.shape[axis], wraps=True)[None])
    return x + move_axis(reshape(cast(sums, x.dtype), (x.shape[axis], *slices.shape[1:])), 0, axis)


@op()
def embedding(indices: Operand, weight: Operand, *, padding_idx: int | None = None) -> Tensor:
    """The rows of `weight` at these indices, which cannot be negative. The row `padding_idx` gets no gradient."""
    weight, indices = require_rank(as_tensor(weight), 1, "the weight"), as_integers(indices, "indices")
    rows = gather_rows(weight, check_indices(indices, weight.shape[0], wraps=False))
    if padding_idx is None:
        return rows
    is_padding = indices == _normalize_index(padding_idx, weight.shape[0], 0)
    return where(reshape(is_padding, (*indices.shape, *[1] * (weight.ndim - 1))), stop_gradient(rows), rows)


@op()
def one_hot(indices: Operand, *, num_classes: PositiveInt) -> Tensor:
    """For each class label, a row of `num_classes` zeros with a 1 at the label."""
    labels = check_indices(as_integers(indices, "class labels"), num_classes, wraps=False, noun="class label")
    return cast(labels[..., None] == Iota(num_classes)(), current_scope().float_type)
