"""The operators that make tensors, rearrange them, and index them."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradwire_engine.core.dtypes import FLOATS, Array
from gradwire_engine.core.sizes import (
    UNKNOWN,
    Shape,
    Size,
    at_least_zero,
    broadcast_shapes,
    normalize_axes,
    pad_shape,
    product,
    total,
)
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.onnx.operators.arithmetic import like
from gradwire_engine.onnx.operators.table import operator, register_all
from gradwire_engine.onnx.values import (
    Data,
    Integer,
    Integers,
    Sizes,
    UnsupportedError,
    Value,
    along,
    as_tensor,
    dtype_of,
    fixed,
    from_sizes,
    known_array,
    known_number,
    known_sizes,
    read_type,
    spread_along,
)
from gradwire_engine.ops import indexing, matrices, random, shapes
from gradwire_engine.ops.arithmetic import astype
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.padding import PadMode, pad
from gradwire_engine.ops.repetition import tile
from gradwire_engine.ops.signals import diff
from gradwire_engine.ops.sorting import argsort

_FAR = 2**31 - 1  # Exporters write an open end as this number, or a larger one.


def reshaped(shape: Shape, sizes: Sequence[Size], allowzero: int = 0) -> list[Size]:
    return [shape[k] if size == 0 and not allowzero else size for k, size in enumerate(sizes)]


def squeezed(shape: Shape, axes: Sequence[int] | None) -> list[Any]:
    dropped = [k for k, size in enumerate(shape) if size == 1] if axes is None else normalize_axes(axes, len(shape))
    return [size for k, size in enumerate(shape) if k not in dropped]


def unsqueezed(shape: Shape, axes: Sequence[int]) -> list[Any]:
    rank, own = len(shape) + len(axes), iter(shape)
    return [1 if k in normalize_axes(axes, rank) else next(own) for k in range(rank)]


def slices(
    shape: Shape,
    starts: Any = (),
    ends: Any = (),
    axes: Any = None,
    steps: Any = None,
) -> tuple[slice, ...]:
    def bound(position: Size, size: Size) -> Size:
        if isinstance(position, str):
            return total([size, position]) if at_least_zero(position) == 0 else position
        return max(-_FAR, min(position, _FAR))

    result = [slice(None)] * len(shape)
    for axis, start, end, step in zip(
        axes or range(len(starts)), starts, ends, steps or [1] * len(starts), strict=True
    ):
        size = shape[axis]
        first, last = bound(start, size), bound(end, size)
        if step < 0 and isinstance(size, int) and isinstance(first, int):
            first = max(first, -size)
        opens, closes = ((0, -_FAR), (size, _FAR)) if step > 0 else ((-1, _FAR), (-_FAR,))
        result[axis] = slice(None if first in opens else first, None if last in closes else last, step)
    return tuple(result)


def _reshape(x: Tensor, sizes: Sequence[Size]) -> Tensor:
    """A size without a name is left to be inferred."""
    return shapes.reshape(x, shape=[-1 if size == UNKNOWN else size for size in sizes])


@operator("Identity")
def _identity(x: Value) -> Value:
    return x


@operator("Constant")
def _constant(
    value: Array | None = None,
    value_float: float | None = None,
    value_floats: Sequence[float] | None = None,
    value_int: int | None = None,
    value_ints: Sequence[int] | None = None,
) -> Array:
    forms = (value, None), (value_float, "f4"), (value_floats, "f4"), (value_int, "i8"), (value_ints, "i8")
    (array,) = (np.asarray(given, dtype) for given, dtype in forms if given is not None)
    return array


@operator("Shape")
def _shape(x: Value, start: int = 0, end: int | None = None) -> Array:
    return from_sizes(x.shape[start:end])


@operator("Size")
def _size(x: Value) -> Array:
    return from_sizes(product(x.shape))


@operator("ConstantOfShape")
def _full(shape: Sizes, value: Array | None = None) -> Tensor:
    return shapes.broadcast_to(as_tensor(np.zeros((), "f4") if value is None else value.reshape(())), shape=shape)


@operator("Range")
def _range(start: Value, limit: Value, delta: Value, stash_type: int = 1) -> Tensor:
    step = known_number(delta)
    if dtype_of(start) in FLOATS:
        count = int(np.ceil((known_number(limit) - known_number(start)) / step))
        return as_tensor(start) + like(shapes.arange(stop=count), start) * as_tensor(delta)
    return like(shapes.arange(start=known_sizes(start)[0], stop=known_sizes(limit)[0], step=step), start)


@operator("EyeLike")
def _eye_like(x: Data, dtype: int | None = None, k: int = 0) -> Tensor:
    ones = matrices.triu(matrices.tril(shapes.ones_like(x), k=k), k=k)
    return astype(ones, dtype=read_type(dtype)) if dtype else ones


@operator("OneHot")
def _one_hot(indices: Data, depth: Integer, values: Data, axis: int = -1) -> Tensor:
    labels = shapes.expand_dims(astype(indices, dtype="int64"), axis=axis)
    classes = spread_along(shapes.arange(stop=int(depth)), axis, labels.ndim)
    return where((labels == classes) | (labels + int(depth) == classes), values[1], values[0])


@operator("RandomNormalLike")
def _normal(x: Data, dtype: int | None = None, mean: float = 0, scale: float = 1) -> Tensor:
    drawn = random.random_normal(shape=x.shape, mean=mean, std=scale)
    return astype(drawn, dtype=read_type(dtype) if dtype else x.dtype)


@operator("RandomUniformLike")
def _uniform(x: Data, dtype: int | None = None, low: float = 0, high: float = 1) -> Tensor:
    drawn = random.random_uniform(shape=x.shape, low=low, high=high)
    return astype(drawn, dtype=read_type(dtype) if dtype else x.dtype)


@operator("Reshape")
def _reshape_to(x: Data, shape: Value, allowzero: int = 0) -> Tensor:
    return _reshape(x, reshaped(x.shape, known_array(shape).tolist(), allowzero))


@operator("Flatten")
def _flatten(x: Data, axis: int = 1) -> Tensor:
    return _reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Squeeze")
def _squeeze(x: Data, axes: Integers | None = None) -> Tensor:
    return shapes.squeeze(x, axis=[k for k, size in enumerate(x.shape) if size == 1] if axes is None else axes)


@operator("Unsqueeze")
def _unsqueeze(x: Data, axes: Integers) -> Tensor:
    for axis in sorted(normalize_axes(axes, x.ndim + len(axes))):
        x = shapes.expand_dims(x, axis=axis)
    return x


@operator("Expand")
def _expand(x: Data, shape: Sizes) -> Tensor:
    joint = broadcast_shapes(x.shape, tuple(shape))
    wanted = pad_shape(tuple(shape), len(joint))
    sizes = [
        size if size != UNKNOWN else -1 if given == 1 else given for size, given in zip(joint, wanted, strict=True)
    ]
    return shapes.broadcast_to(x, shape=sizes)


@operator("Tile")
def _tile(x: Data, repeats: Sizes) -> Tensor:
    if all(isinstance(count, int) for count in repeats):
        return tile(x, reps=list(map(fixed, repeats)))
    pairs = list(zip(repeats, x.shape, strict=True))
    copies = shapes.broadcast_to(_unsqueeze(x, range(0, 2 * x.ndim, 2)), shape=list(itertools.chain(*pairs)))
    return shapes.reshape(copies, shape=list(map(product, pairs)))


@operator("Slice")
def _slice(x: Data, starts: Sizes, ends: Sizes, axes: Integers | None = None, steps: Integers | None = None) -> Tensor:
    return x[slices(x.shape, starts, ends, axes, steps)]


@operator("Split")
def _split(
    x: Data, split: Sizes | None = None, axis: int = 0, num_outputs: int | None = None, *, output_count: int
) -> list[Tensor]:
    lengths = split or [total([x.shape[axis], output_count - 1]) // output_count] * output_count  # type: ignore[operator]
    ends = list(itertools.accumulate(lengths, lambda a, b: total([a, b])))
    return [x[slices(x.shape, [start], [end], [axis])] for start, end in itertools.pairwise([0, *ends[:-1], _FAR])]


@operator("Pad")
def pad_or_crop(
    x: Data, pads: Integers, value: Value | float | None = None, axes: Integers = (), mode: PadMode = "constant"
) -> Tensor:
    chosen = normalize_axes(axes or None, x.ndim)
    given = dict(zip(chosen, zip(pads[: len(chosen)], pads[len(chosen) :], strict=True), strict=True))
    widths = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if min(pads, default=0) < 0 < max(pads) and mode != "constant":
        raise UnsupportedError(f"the mode {mode} and negative pads")
    if max(pads, default=0) > 0:
        fill = 0 if value is None or 0 in known_array(value).shape else known_number(value)
        x = like(pad(x, widths=[(max(a, 0), max(b, 0)) for a, b in widths], mode=mode, value=fill), x)
    return x[tuple(slice(max(-a, 0), min(b, 0) or None) for a, b in widths)] if min(pads, default=0) < 0 else x


@operator("Trilu")
def _triangle(x: Data, k: Integer = 0, upper: int = 1) -> Tensor:
    return (matrices.triu if upper else matrices.tril)(x, k=k)


@operator("Gather")
def _gather(x: Data, indices: Value, axis: int = 0) -> Tensor:
    if isinstance(indices, np.ndarray) and indices.dtype != object and not indices.ndim:
        return x[along(axis, x.ndim, indices.item())]
    return indexing.take(x, as_tensor(indices), axis=axis)


def _positions(like: Tensor, axis: int) -> Tensor:
    return spread_along(shapes.arange(stop=like.shape[axis]), axis, like.ndim)


def _element_indices(indices: Tensor, axis: int) -> tuple[Tensor, ...]:
    return tuple(indices if k == axis % indices.ndim else _positions(indices, k) for k in range(indices.ndim))


def _tuple_indices(indices: Tensor, batch_dims: int = 0) -> tuple[Tensor, ...]:
    columns = [indices[..., k] for k in range(fixed(indices.shape[-1]))]
    return (*(_positions(columns[0], axis) for axis in range(batch_dims)), *columns)


def _scatter(x: Tensor, index: tuple[Tensor, ...], updates: Tensor, reduction: str) -> Tensor:
    if reduction not in ("none", "add"):
        raise UnsupportedError(f"the reduction {reduction}")
    flat = shapes.flatten(x)
    places = shapes.flatten(shapes.reshape(shapes.arange(stop=flat.shape[0]), shape=x.shape)[index])
    if reduction == "add":
        return shapes.reshape(indexing.index_add(flat, places, shapes.flatten(updates)), shape=x.shape)
    # Of several updates to one element, the last wins, as in ONNX Runtime.
    order = argsort(places)
    is_last = diff(places[order], append=-1) != 0
    values = indexing.index_add(
        shapes.zeros_like(flat), places[order], where(is_last, shapes.flatten(updates)[order], 0)
    )
    is_updated = indexing.index_add(shapes.broadcast_to(as_tensor(0), shape=flat.shape), places, 1) != 0
    return shapes.reshape(where(is_updated, like(values, x), flat), shape=x.shape)


register_all(
    {
        "Concat": lambda *parts, axis: shapes.concat(*parts, axis=axis),
        "Transpose": lambda x, perm=None: x.T if perm is None else shapes.permute_dims(x, axes=perm),
        "GatherElements": lambda x, indices, axis=0: x[_element_indices(indices, axis)],
        "GatherND": lambda x, indices, batch_dims=0: x[_tuple_indices(indices, batch_dims)],
        "ScatterND": lambda x, indices, updates, reduction="none": _scatter(
            x, _tuple_indices(indices), updates, reduction
        ),
    }
)


@operator("ScatterElements", "Scatter")
def _scatter_elements(x: Data, indices: Data, updates: Data, axis: int = 0, reduction: str = "none") -> Tensor:
    return _scatter(x, _element_indices(indices, axis), updates, reduction)
