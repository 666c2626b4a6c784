"""Resampling. Inputs have shape [batch, channels, *space]. The spatial axes are resized one at a time."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from gradwire_engine.core.errors import GraphError
from gradwire_engine.core.operation import op
from gradwire_engine.core.sizes import (
    Size,
    derive_size,
    floor_quotient,
    format_shape,
    product,
    replace_axis,
    shape_error,
)
from gradwire_engine.core.tensor import Operand, Tensor
from gradwire_engine.ops.arithmetic import clip, floor
from gradwire_engine.ops.indexing import take
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.operands import as_float, as_tensor, size_or_one
from gradwire_engine.ops.patches import per_axis, require_spatial_axes
from gradwire_engine.ops.reductions import mean, sum
from gradwire_engine.ops.shapes import resolve_shape
from gradwire_engine.primitives.elementwise import cast
from gradwire_engine.primitives.indexing import Iota
from gradwire_engine.primitives.layout import reshape

ResamplingMode: TypeAlias = Literal["nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"]
_Factor: TypeAlias = Annotated[float, Field(gt=0, lt=2**24)]
FactorPerAxis: TypeAlias = _Factor | Sequence[_Factor]
SizePerAxis: TypeAlias = int | str | Sequence[int | str]
OptionalSizePerAxis: TypeAlias = int | str | Sequence[int | str | None]

_SPATIAL_RANKS = {"linear": 1, "bilinear": 2, "trilinear": 3, "bicubic": 2}
_CUBIC_SLOPE = -0.75  # This is the cubic kernel's slope at a distance of 1, as PyTorch has it.


@op()
def interpolate(
    x: Operand,
    *,
    size: SizePerAxis | None = None,
    scale_factor: FactorPerAxis | None = None,
    mode: ResamplingMode = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Tensor:
    """`x` resized to `size`, or by `scale_factor` with the sizes rounded down. The modes are nearest, nearest-exact,
    area, and by the number of spatial axes linear, bilinear or bicubic, and trilinear. With `align_corners`, the first
    and last samples stay in place; otherwise the outer edges of their cells do.
    """
    x = as_tensor(x) if mode.startswith("nearest") else as_float(x)
    rank = x.ndim - 2
    if rank < 1 or rank != _SPATIAL_RANKS.get(mode, rank):
        expected = _SPATIAL_RANKS.get(mode, "at least 1")
        raise shape_error(f"mode {mode!r} needs [batch, channels] and {expected} more; got {format_shape(x.shape)}")
    if align_corners and mode not in _SPATIAL_RANKS:
        raise GraphError(f"align_corners has no meaning for mode {mode!r}")
    factors: Sequence[float | None] = [None] * rank
    if size is not None and scale_factor is None:
        sizes: list[Size] = per_axis(size, rank, "size")
        counts = list(resolve_shape(sizes))
    elif scale_factor is not None and size is None:
        scales: list[float] = per_axis(scale_factor, rank, "scale_factor")
        counts = list(map(scaled_size, x.shape[2:], scales))
        if not recompute_scale_factor:
            factors = scales
    else:
        raise GraphError("give either size or scale_factor")
    _require_samples(x, counts)
    for axis, count, factor in zip(range(2, x.ndim), counts, factors, strict=True):
        if count == x.shape[axis] and mode.endswith("linear"):
            continue  # PyTorch then ignores the factor, which may be a little over 1.
        if mode == "area":
            x = _average_cells(x, axis, count)
        elif mode in _SPATIAL_RANKS:
            sources = _sources(size_or_one(x.shape[axis]), count, factor, bool(align_corners))
            x = (_cubic if mode == "bicubic" else _linear)(x, axis, sources)
        else:
            x = _nearest(x, axis, count, factor, from_centre=mode == "nearest-exact")
    return x


@op()
def adaptive_avg_pool2d(x: Operand, *, output_size: OptionalSizePerAxis) -> Tensor:
    """The means of `output_size` nearly equal patches along the last 2 axes. A null keeps that axis, and the batch
    axis is optional.
    """
    x = require_spatial_axes(as_float(x), 2)
    sizes: list[Size | None] = per_axis(output_size, 2, "output_size")
    counts = [own if size is None else resolve_shape([size])[0] for own, size in zip(x.shape[-2:], sizes, strict=True)]
    _require_samples(x, counts)
    return _average_cells(_average_cells(x, x.ndim - 2, counts[0]), x.ndim - 1, counts[1])


def scaled_size(size: Size, factor: float) -> Size:
    numerator, denominator = factor.as_integer_ratio()
    if denominator <= 1024:  # A product with such a factor is not rounded, so a named size stays known.
        return floor_quotient(product([size, numerator]), denominator)
    return derive_size(lambda length: math.floor(length * factor), size)


def _require_samples(x: Tensor, counts: Sequence[Size]) -> None:
    space = x.shape[-len(counts) :]
    if 0 in (*space, *counts):
        raise shape_error(f"cannot resize {format_shape(space)} to {format_shape(counts)}: no size may be 0")


def _along(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """Add axes of size 1 to `values`, so that its last axis broadcasts along this axis of `x`."""
    return reshape(values, (*values.shape, *[1] * (x.ndim - axis - 1)))


def _samples(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    """Return the slices at whole positions. One beyond an end of the axis reads that end."""
    return take(x, clip(cast(positions, "int64"), min=0, max=size_or_one(x.shape[axis]) - 1), axis=axis)


def _nearest(x: Tensor, axis: int, count: Size, factor: float | None, from_centre: bool) -> Tensor:
    """Give each new cell the sample whose cell holds its start, or its centre."""
    half_cells = 2 * Iota(count)() + int(from_centre)
    if factor is None:
        return _samples(x, axis, half_cells * size_or_one(x.shape[axis]) // (2 * size_or_one(count)))
    # A factor such as 1.1 is rounded, so a position that should be whole may fall just short.
    return _samples(x, axis, cast(half_cells, "float64") * ((1 + 1e-15) / (2 * factor)))


def _sources(length: int, count: Size, factor: float | None, align_corners: bool) -> Tensor:
    """Return where each new sample lies among the old ones."""
    positions = cast(Iota(count)(), "float64")
    if align_corners:
        return positions * (length - 1) / max(size_or_one(count) - 1, 1)
    return (positions + 0.5) / (factor or size_or_one(count) / length) - 0.5


def _linear(x: Tensor, axis: int, sources: Tensor) -> Tensor:
    sources = clip(sources, min=0)
    left = floor(sources)
    fraction = _along(cast(sources - left, x.dtype), x, axis)
    return _samples(x, axis, left) * (1 - fraction) + _samples(x, axis, left + 1) * fraction


def _cubic(x: Tensor, axis: int, sources: Tensor) -> Tensor:
    """Weigh the four nearest samples by the kernel of cubic convolution."""

    def term(offset: int) -> Tensor:
        position = floor(sources) + offset
        distance = abs(sources - position)
        if offset in (0, 1):
            weight = (distance - 1) * ((_CUBIC_SLOPE + 2) * distance**2 - distance - 1)
        else:
            weight = _CUBIC_SLOPE * (distance - 1) * (distance - 2) ** 2
        return _samples(x, axis, position) * _along(cast(weight, x.dtype), x, axis)

    return term(-1) + term(0) + term(1) + term(2)


def _average_cells(x: Tensor, axis: int, count: Size) -> Tensor:
    """Cut an axis into `count` equal cells, and return the mean of the samples that each cell touches."""
    length, cells = size_or_one(x.shape[axis]), size_or_one(count)
    if length % cells == 0:
        return mean(reshape(x, replace_axis(x.shape, axis, count, floor_quotient(x.shape[axis], count))), axis=axis + 1)
    starts = Iota(count)() * length // cells
    widths = ((Iota(count)() + 1) * length + cells - 1) // cells - starts
    offsets = Iota(length // cells + 2)()[:, None]
    touched = where(_along(offsets < widths, x, axis), _samples(x, axis, starts + offsets), 0)
    return sum(touched, axis=axis) / _along(widths, x, axis)
