"""Pooling. Inputs have shape [batch, channels, *space], and the batch axis is optional. With `ceil_mode`, a last
patch may stick out beyond the padding, and only its part within that counts.
"""

import functools
import math
from typing import NamedTuple

from gradwire_engine.core.dtypes import FLOATS, INTEGER_RANGE
from gradwire_engine.core.operation import op
from gradwire_engine.core.sizes import shape_error
from gradwire_engine.core.tensor import Operand, Tensor
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.operands import as_float, promote_numeric, size_or_one
from gradwire_engine.ops.patches import (
    PositivePerAxis,
    WidthPerAxis,
    extract_patches,
    pad_spatial_axes,
    per_axis,
    require_spatial_axes,
)
from gradwire_engine.ops.reductions import mean
from gradwire_engine.primitives.layout import full


class _Pool(NamedTuple):
    """The settings of a pooling op, for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    widths: list[tuple[int, int]]
    """The padding before and after."""


def ceil_mode_padding(width: int, span: int, stride: int) -> int:
    """Return the padding at an axis's end that lets the last patch stick out, provided that it starts in the input."""
    return max(width, min(width + stride - 1, span - 1))


def _read_pool(
    rank: int, kernel_size: PositivePerAxis, stride: PositivePerAxis | None, padding: WidthPerAxis, ceil_mode: bool
) -> _Pool:
    kernel, widths = per_axis(kernel_size, rank, "kernel_size"), per_axis(padding, rank, "padding")
    if any(2 * width > size for width, size in zip(widths, kernel, strict=True)):
        raise shape_error(f"padding can be at most half the kernel, got {widths} for {kernel}")
    strides = per_axis(stride or kernel, rank, "stride")
    after = map(ceil_mode_padding, widths, kernel, strides) if ceil_mode else widths
    return _Pool(kernel, strides, list(zip(widths, after, strict=True)))


def _max_pool(x: Operand, pool: _Pool) -> Tensor:
    """Reduce one axis at a time by comparing neighbours pairwise.

    The last axis goes first, and each comparison prefers the earlier element, so a tie goes to the first element in
    row-major order.
    """
    (x,) = promote_numeric(x)
    lowest = -math.inf if x.dtype in FLOATS else INTEGER_RANGE[x.dtype][0]
    rank, (kernel, strides, widths) = len(pool.kernel), pool
    x = pad_spatial_axes(require_spatial_axes(x, rank), widths, value=lowest)
    for axis in range(-1, -rank - 1, -1):
        candidates = extract_patches(x, [x.ndim + axis], [kernel[axis]], [strides[axis]], [1])
        later_axes = [slice(None)] * -axis  # These follow the kernel's axis, which is now at `axis - 1`.
        unpaired = []
        while (size := size_or_one(candidates.shape[axis - 1])) > 1:
            if size % 2:
                unpaired.append(candidates[(..., slice(-1, None), *later_axes)])
            evens = candidates[(..., slice(0, size // 2 * 2, 2), *later_axes)]
            odds = candidates[(..., slice(1, size // 2 * 2, 2), *later_axes)]
            candidates = _larger(evens, odds)
        x = functools.reduce(_larger, reversed(unpaired), candidates)[(..., 0, *later_axes)]
    return x


def _larger(first: Tensor, second: Tensor) -> Tensor:
    """Return the element-wise maximum. A tie goes to `first`, and a NaN propagates."""
    return where((second > first) | (second != second), second, first)


def _avg_pool(x: Operand, pool: _Pool) -> Tensor:
    rank = len(pool.kernel)

    def average(x: Tensor, widths: list[tuple[int, int]]) -> Tensor:
        space = range(x.ndim - rank, x.ndim)
        return mean(
            extract_patches(pad_spatial_axes(x, widths), space, pool.kernel, pool.strides, [1] * rank), axis=space
        )

    x = require_spatial_axes(as_float(x), rank)
    overhangs = [(0, after - before) for before, after in pool.widths]
    if not any(map(any, overhangs)):
        return average(x, pool.widths)
    counted = pad_spatial_axes(full(x.shape[-rank:], 1, x.dtype), [(width, width) for width, _ in pool.widths], value=1)
    return average(x, pool.widths) / average(counted, overhangs)


@op()
def max_pool1d(
    x: Operand,
    *,
    kernel_size: PositivePerAxis,
    stride: PositivePerAxis | None = None,
    padding: WidthPerAxis = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each patch, or the first of them in a tie. The default stride is the kernel's size."""
    return _max_pool(x, _read_pool(1, kernel_size, stride, padding, ceil_mode))


@op()
def max_pool2d(
    x: Operand,
    *,
    kernel_size: PositivePerAxis,
    stride: PositivePerAxis | None = None,
    padding: WidthPerAxis = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The largest element of each patch, or the first of them in a tie. The default stride is the kernel's size."""
    return _max_pool(x, _read_pool(2, kernel_size, stride, padding, ceil_mode))


@op()
def avg_pool1d(
    x: Operand,
    *,
    kernel_size: PositivePerAxis,
    stride: PositivePerAxis | None = None,
    padding: WidthPerAxis = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The mean of each patch, counting padding as zeros. The default stride is the kernel's size."""
    return _avg_pool(x, _read_pool(1, kernel_size, stride, padding, ceil_mode))


@op()
def avg_pool2d(
    x: Operand,
    *,
    kernel_size: PositivePerAxis,
    stride: PositivePerAxis | None = None,
    padding: WidthPerAxis = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """The mean of each patch, counting padding as zeros. The default stride is the kernel's size."""
    return _avg_pool(x, _read_pool(2, kernel_size, stride, padding, ceil_mode))
