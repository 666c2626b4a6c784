"""Convolution and pooling. Inputs are [batch, channels, *space], and the batch axis is optional."""

import functools
import math
from collections.abc import Sequence
from typing import Annotated, Literal, TypeAlias

from pydantic import Field

from gradwire_engine.core.dtypes import FLOATS, INTEGER_RANGE
from gradwire_engine.core.operation import op
from gradwire_engine.core.sizes import Size, derived, differ, mismatch, product, quotient, shapes_differ, show
from gradwire_engine.core.tensor import Operand, Tensor
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.operands import count, floating, floats, numeric, tensor
from gradwire_engine.ops.padding import PadMode, pad
from gradwire_engine.ops.reductions import mean
from gradwire_engine.primitives.layout import Window, along, reshape

Positive: TypeAlias = Annotated[int, Field(ge=1, lt=2**24)]
Margin: TypeAlias = Annotated[int, Field(ge=0, lt=2**24)]
Steps: TypeAlias = Positive | Sequence[Positive]
Margins: TypeAlias = Margin | Sequence[Margin]
Padding: TypeAlias = Margins | Literal["same", "valid"]


def per_axis(setting: int | Sequence[int], rank: int, name: str) -> list[int]:
    if not isinstance(setting, int) and len(setting) not in (1, rank):
        raise mismatch(f"{name} needs one number, or {rank}, got {list(setting)}")
    return [setting] * rank if isinstance(setting, int) else list(setting) * (rank // len(setting))


def with_space(x: Tensor, rank: int) -> Tensor:
    if x.ndim - rank not in (1, 2):
        raise mismatch(f"the input must be [batch, channels] and {rank} more, or lack the batch; got {show(x.shape)}")
    return x


def _padded(x: Tensor, widths: Sequence[tuple[int, int]], mode: PadMode = "constant", value: float = 0) -> Tensor:
    return (
        pad(x, widths=[(0, 0)] * (x.ndim - len(widths)) + list(widths), mode=mode, value=value)
        if any(map(any, widths))
        else x
    )


def _patches(
    x: Tensor, axes: Sequence[int], kernel: Sequence[Size], stride: Sequence[int], dilation: Sequence[int]
) -> Tensor:
    """A view with the kernel's axes before `axes`, which then count its positions."""
    first, shape = axes[0], list(x.shape)
    steps = [along(axis, x.ndim) for axis in range(x.ndim)]
    for axis, size, step, gap in zip(axes, kernel, stride, dilation, strict=True):
        span = (count(size) - 1) * gap + 1
        if isinstance(length := x.shape[axis], int) and not 0 < span <= length:
            raise mismatch(f"the kernel spans {span} elements, but the padded input has {length} along that axis")
        keeps_size = size == 1 and step == 1
        shape[axis] = (
            length
            if keeps_size
            else derived(lambda n, k, s, d: (n - (k - 1) * d - 1) // s + 1, length, size, step, gap)
        )
        steps[axis] = along(axis, x.ndim, step)
    shape[first:first] = kernel
    steps[first:first] = [along(axis, x.ndim, gap) for axis, gap in zip(axes, dilation, strict=True)]
    return Window(tuple(shape), (0,) * x.ndim, tuple(steps))(x)


def convolve(
    rank: int,
    x: Operand,
    weight: Operand,
    bias: Operand | None,
    stride: Steps,
    padding: Padding,
    dilation: Steps,
    groups: int,
    mode: PadMode = "constant",
) -> Tensor:
    """One matrix product of the weight with the input's patches."""
    x, weight = floats(x, weight)
    batch, channels = with_space(x, rank).shape[: -rank - 1], x.shape[-rank - 1]
    fits = weight.ndim == rank + 2 and not differ(channels, product([weight.shape[1], groups]))
    if not fits or differ(derived(int.__mod__, weight.shape[0], groups), 0):
        raise mismatch(
            f"for {channels} channels and groups={groups}, the weight must be [a multiple of {groups}, "
            f"{channels} / {groups}] and {rank} more; got {show(weight.shape)}"
        )
    outputs, kernel = weight.shape[0], weight.shape[2:]
    strides, gaps = per_axis(stride, rank, "stride"), per_axis(dilation, rank, "dilation")
    if padding == "same":
        if max(strides) > 1:
            raise mismatch("padding 'same' needs a stride of 1")
        totals = [max(count(size) - 1, 0) * gap for size, gap in zip(kernel, gaps, strict=True)]
        widths = [(total // 2, total - total // 2) for total in totals]
    else:
        widths = [(width, width) for width in per_axis(0 if isinstance(padding, str) else padding, rank, "padding")]
    patches = _patches(_padded(x, widths, mode), range(x.ndim - rank, x.ndim), kernel, strides, gaps)
    space, depth = patches.shape[-rank:], product(weight.shape[1:])
    result = reshape(weight, (groups, quotient([outputs], [groups]), depth)) @ reshape(
        patches, (*batch, groups, depth, product(space))
    )
    result = reshape(result, (*batch, outputs, *(x.shape[-rank:] if padding == "same" else space)))
    if bias is None:
        return result
    if shapes_differ((bias := tensor(bias)).shape, [outputs]):
        raise mismatch(f"the bias must have shape [{outputs}], got {show(bias.shape)}")
    return result + reshape(bias, (outputs, *[1] * rank))


@op()
def conv1d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: Positive = 1,
) -> Tensor:
    """Cross-correlation along 1 axis, with a weight of [outputs, channels / groups, *kernel]."""
    return convolve(1, x, weight, bias, stride, padding, dilation, groups)


@op()
def conv2d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: Positive = 1,
) -> Tensor:
    """Cross-correlation along 2 axes, with a weight of [outputs, channels / groups, *kernel]."""
    return convolve(2, x, weight, bias, stride, padding, dilation, groups)


@op()
def conv3d(
    x: Operand,
    weight: Operand,
    bias: Operand | None = None,
    *,
    stride: Steps = 1,
    padding: Padding = 0,
    dilation: Steps = 1,
    groups: Positive = 1,
) -> Tensor:
    """Cross-correlation along 3 axes, with a weight of [outputs, channels / groups, *kernel]."""
    return convolve(3, x, weight, bias, stride, padding, dilation, groups)


def _pooling(
    x: Tensor, rank: int, kernel_size: Steps, stride: Steps | None, padding: Margins, value: float
) -> tuple[Tensor, list[int], list[int]]:
    """The padded input, the kernel and the stride."""
    kernel, margins = per_axis(kernel_size, rank, "kernel_size"), per_axis(padding, rank, "padding")
    if any(2 * margin > size for margin, size in zip(margins, kernel, strict=True)):
        raise mismatch(f"padding can be at most half the kernel, got {margins} for {kernel}")
    padded = _padded(with_space(x, rank), [(margin, margin) for margin in margins], value=value)
    return padded, kernel, per_axis(stride or kernel, rank, "stride")


def _max_pool(rank: int, x: Operand, kernel_size: Steps, stride: Steps | None, padding: Margins) -> Tensor:
    """Knock-out rounds between neighbours, last axis first, so that a tie goes to the first in row-major order."""
    (x,) = numeric(x)
    lowest = -math.inf if x.dtype in FLOATS else INTEGER_RANGE[x.dtype][0]
    x, kernel, strides = _pooling(x, rank, kernel_size, stride, padding, lowest)
    for back in range(1, rank + 1):
        rest = [slice(None)] * back
        players = _patches(x, [x.ndim - back], [kernel[-back]], [strides[-back]], [1])
        byes = []
        while (size := count(players.shape[-back - 1])) > 1:
            byes += [players[(..., slice(-1, None), *rest)]] * (size % 2)
            players = _larger(*(players[(..., slice(k, size // 2 * 2, 2), *rest)] for k in (0, 1)))
        x = functools.reduce(_larger, reversed(byes), players)[(..., 0, *rest)]
    return x


def _larger(first: Tensor, second: Tensor) -> Tensor:
    return where((second > first) | (second != second), second, first)


def _avg_pool(rank: int, x: Operand, kernel_size: Steps, stride: Steps | None, padding: Margins) -> Tensor:
    x, kernel, strides = _pooling(floating(x), rank, kernel_size, stride, padding, 0)
    space = range(x.ndim - rank, x.ndim)
    return mean(_patches(x, space, kernel, strides, [1] * rank), axis=space)


@op()
def max_pool1d(x: Operand, *, kernel_size: Steps, stride: Steps | None = None, padding: Margins = 0) -> Tensor:
    """The largest of each patch; the first, in a tie. The default stride is the kernel's size."""
    return _max_pool(1, x, kernel_size, stride, padding)


@op()
def max_pool2d(x: Operand, *, kernel_size: Steps, stride: Steps | None = None, padding: Margins = 0) -> Tensor:
    """The largest of each patch; the first, in a tie. The default stride is the kernel's size."""
    return _max_pool(2, x, kernel_size, stride, padding)


@op()
def avg_pool1d(x: Operand, *, kernel_size: Steps, stride: Steps | None = None, padding: Margins = 0) -> Tensor:
    """The mean of each patch, padding included. The default stride is the kernel's size."""
    return _avg_pool(1, x, kernel_size, stride, padding)


@op()
def avg_pool2d(x: Operand, *, kernel_size: Steps, stride: Steps | None = None, padding: Margins = 0) -> Tensor:
    """The mean of each patch, padding included. The default stride is the kernel's size."""
    return _avg_pool(2, x, kernel_size, stride, padding)
