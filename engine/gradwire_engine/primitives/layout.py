"""Primitives that only rearrange elements, and the helpers that batching rules build from them.

The compiler turns most of these primitives into strided views, so they usually move no data.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradwire_engine.core.dtypes import Array, DType
from gradwire_engine.core.sizes import (
    Shape,
    Size,
    concrete_shape,
    format_shape,
    pad_shape,
    product,
    replace_axis,
    shape_error,
    sizes_differ,
    total,
)
from gradwire_engine.core.tensor import Node, Number, Tensor, TensorType
from gradwire_engine.primitives.base import Batches, Primitive, literal


class VectorizedPrimitive(Primitive):
    """A primitive that already treats its leading axes as batch axes, so its batching rule is to apply it again."""

    def batch(self, node: Node, batches: Batches, size: int) -> Sequence[Tensor]:
        return self.apply(*batch_inputs(node, batches, size))


@dataclass(frozen=True)
class Reshape(Primitive):
    shape: Shape

    def infer_type(self, *inputs: Tensor) -> TensorType:
        (x,) = inputs
        have, want = product(x.shape), product(self.shape)
        if sizes_differ(have, want):
            raise shape_error(
                f"shape {format_shape(self.shape)} holds {want} elements, but {format_shape(x.shape)} has {have}"
            )
        return self.shape, x.dtype

    def vjp(self, node: Node, g: Tensor, position: int) -> Tensor:
        return reshape(g, node.inputs[0].shape)

    def batch(self, node: Node, batches: Batches, size: int) -> Sequence[Tensor]:
        return [reshape(batch_inputs(node, batches, size)[0], (size, *self.shape))]


@dataclass(frozen=True)
class Permute(Primitive):
    axes: tuple[int, ...]

    def infer_type(self, *inputs: Tensor) -> TensorType:
        return tuple(inputs[0].shape[axis] for axis in self.axes), inputs[0].dtype

    def vjp(self, node: Node, g: Tensor, position: int) -> Tensor:
        inverse = tuple(self.axes.index(axis) for axis in range(len(self.axes)))
        return permute(g, inverse)

    def batch(self, node: Node, batches: Batches, size: int) -> Sequence[Tensor]:
        return [permute(batch_inputs(node, batches, size)[0], (0, *(axis + 1 for axis in self.axes)))]


@dataclass(frozen=True)
class Broadcast(Primitive):
    shape: Shape

    def infer_type(self, *inputs: Tensor) -> TensorType:
        (x,) = inputs
        pairs = zip(pad_shape(x.shape, len(self.shape)), self.shape, strict=True)
        if x.ndim > len(self.shape) or any(have != 1 and sizes_differ(have, want) for have, want in pairs):
            raise shape_error(f"shape {format_shape(x.shape)} does not broadcast to {format_shape(self.shape)}")
        return self.shape, x.dtype

    def vjp(self, node: Node, g: Tensor, position: int) -> Tensor:
        return g  # The reverse pass sums over the broadcast axes.

    def batch(self, node: Node, batches: Batches, size: int) -> Sequence[Tensor]:
        return [broadcast(align_batches(node, batches, size)[0], (size, *self.shape))]


@dataclass(frozen=True)
class Window(Primitive):
    """A strided view. Element `i` of the result is element `start + sum(i[k] * steps[k])` of the input.

    `start` is an index into the input. `steps` has an entry for each axis of the result, which says how that index
    moves along the axis.

    Slices, flips, diagonals and the overlapping patches of a convolution are all windows.
    """

    shape: Shape
    start: tuple[int, ...]
    steps: tuple[tuple[int, ...], ...]

    def infer_type(self, *inputs: Tensor) -> TensorType:
        return self.shape, inputs[0].dtype

    def vjp(self, node: Node, g: Tensor, position: int) -> Tensor:
        return Assemble(node.inputs[0].shape, (self,))(g)

    def batch(self, node: Node, batches: Batches, size: int) -> Sequence[Tensor]:
        return [self.with_batch_axis(size)(*batch_inputs(node, batches, size))]

    def select(self, x: Array) -> Array:
        """Return the window of a NumPy array, as a view."""
        strides = [sum(map(operator.mul, step, x.strides)) for step in self.steps]
        origin = x[tuple(slice(index, None) for index in self.start) or ...]
        return np.lib.stride_tricks.as_strided(origin, concrete_shape(self.shape), strides, writeable=False)

    def with_batch_axis(self, size: int) -> "Window":
        """Return the window that does the same to each of `size` inputs, which lie along a new first axis."""
        batch_step = unit_step(0, len(self.start) + 1)
        return Window((size, *self.shape), (0, *self.start), (batch_step, *((0, *step) for step in self.steps)))


@dataclass(frozen=True)
class Assemble(Primitive):
    """A tensor of zeros to which each input is added through its window.

    This is concatenation, padding, and the derivative of a `Window`.
    """

    shape: Shape
    windows: tuple[Window, ...]

    def infer_type(self, *inputs: Tensor) -> TensorType:
        return self.shape, inputs[0].dtype

    def vjp(self, node: Node, g: Tensor, position: int) -> Tensor:
        return self.windows[position](g)

    def batch(self, node: Node, batches: Batches, size: int) -> Sequence[Tensor]:
        windows = tuple(window.with_batch_axis(size) for window in self.windows)
        return [Assemble((size, *self.shape), windows)(*batch_inputs(node, batches, size))]


def reshape(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else Reshape(shape)(x)


def permute(x: Tensor, axes: tuple[int, ...]) -> Tensor:
    return x if axes == tuple(range(x.ndim)) else Permute(axes)(x)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    axes = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    axes.insert(destination % x.ndim, source % x.ndim)
    return permute(x, tuple(axes))


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    return x if x.shape == shape else Broadcast(shape)(x)


def full(shape: Shape, value: Number, dtype: DType) -> Tensor:
    return broadcast(literal(value, dtype), shape)


@functools.lru_cache(256)
def unit_step(axis: int, rank: int, step: int = 1) -> tuple[int, ...]:
    """Return a window's step, or its start, that is `step` along one axis and 0 along the others."""
    return tuple(step * (k == axis) for k in range(rank))


def slice_window(shape: Shape, axis: int, start: Size, length: Size, step: int = 1) -> Window:
    """Return the window that takes `length` elements along one axis of `shape`, and the other axes whole."""
    rank = len(shape)
    offset = start if isinstance(start, int) else 0  # A named size occurs only while shapes are checked.
    steps = tuple(unit_step(k, rank, step if k == axis else 1) for k in range(rank))
    return Window(replace_axis(shape, axis, length), unit_step(axis, rank, offset), steps)


def concatenate(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join tensors of one type, whose other sizes agree, along an axis that is counted from the front."""
    lengths = [part.shape[axis] for part in parts]
    *starts, end = [0, *itertools.accumulate(lengths, lambda a, b: total([a, b]))]
    shape = replace_axis(parts[0].shape, axis, end)
    windows = (slice_window(shape, axis, start, length) for start, length in zip(starts, lengths, strict=True))
    return Assemble(shape, tuple(windows))(*parts)


def repeat_for_batch(x: Tensor, size: int) -> Tensor:
    """Return `x` once for each point of a batch, along a new first axis."""
    return broadcast(x, (size, *x.shape))


def batch_inputs(node: Node, batches: Batches, size: int) -> list[Tensor]:
    """Return the node's inputs, each with the batch axis first. Those that are constant are repeated."""
    pairs = zip(node.inputs, batches, strict=True)
    return [repeat_for_batch(x, size) if batch is None else batch for x, batch in pairs]


def align_batches(node: Node, batches: Batches, size: int) -> list[Tensor]:
    """Return the inputs of a broadcasting primitive, with the batch axis in front of all the result's axes.

    Inputs that are constant stay as they are, since they broadcast along the batch axis.
    """
    rank = node.outputs[0].ndim
    pairs = zip(node.inputs, batches, strict=True)
    return [x if batch is None else reshape(batch, (size, *pad_shape(x.shape, rank))) for x, batch in pairs]
