"""Buffers, and the strided views of them that say where a tensor's elements lie."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gradwire_engine.core.dtypes import ITEMSIZE, DType
from gradwire_engine.primitives.base import Literal
from gradwire_engine.primitives.layout import Window


@dataclass(eq=False, slots=True)
class Buffer:
    size: int
    """The size in bytes."""
    base: int | None = None
    """The buffer's index in a run's base table, or None if the buffer lies in the arena."""


class PickedRows(NamedTuple):
    """Makes a view indirect: its row `i` is row `indices[i]` of a table.

    A row that is picked twice must be given equal values. Row -1 is never written.
    """

    indices: View
    """The row indices, broadcast to the view's shape."""
    row_stride: int


class View(NamedTuple):
    """An array in a buffer, as in NumPy, except that the strides and the offset count elements."""

    buffer: Buffer
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    picked_rows: PickedRows | None = None
    """Only the views of an `ArrayAssignment` can pick rows."""

    @staticmethod
    def fresh(shape: tuple[int, ...], dtype: DType, base: int | None = None) -> View:
        """Return the row-major view of a new buffer."""
        return View(Buffer(math.prod(shape) * ITEMSIZE[dtype], base), dtype, shape, _row_major_strides(shape))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def is_contiguous(self) -> bool:
        view = self.squeeze()
        return view.strides == _row_major_strides(view.shape)

    @property
    def is_whole_buffer(self) -> bool:
        return self.is_contiguous and self.elements * self.itemsize == self.buffer.size

    def with_axes(self, shape: tuple[int, ...], strides: tuple[int, ...]) -> View:
        return View(self.buffer, self.dtype, shape, strides, self.offset, self.picked_rows)

    def squeeze(self) -> View:
        return self.permute([axis for axis, size in enumerate(self.shape) if size != 1]) if 1 in self.shape else self

    def permute(self, axes: Sequence[int]) -> View:
        shape, strides = tuple([self.shape[k] for k in axes]), tuple([self.strides[k] for k in axes])
        picked_rows = self.picked_rows and self.picked_rows._replace(indices=self.picked_rows.indices.permute(axes))
        return View(self.buffer, self.dtype, shape, strides, self.offset, picked_rows)

    def pick_rows(self, indices: View) -> View:
        row_shape = self.shape[1:]
        shape = indices.shape + row_shape
        per_element = indices._replace(shape=shape, strides=indices.strides + (0,) * len(row_shape))
        return self._replace(shape=shape, picked_rows=PickedRows(per_element, self.strides[0]))

    def broadcast(self, shape: tuple[int, ...]) -> View:
        if shape == self.shape:
            return self
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self.with_axes(shape, (0,) * (len(shape) - len(strides)) + tuple(strides))

    def window(self, window: Window) -> View:
        def distance(steps: tuple[int, ...]) -> int:
            return sum(step * stride for step, stride in zip(steps, self.strides, strict=True))

        shape, strides = tuple(map(int, window.shape)), tuple(map(distance, window.steps))
        return View(self.buffer, self.dtype, shape, strides, self.offset + distance(window.start))

    def reshape(self, shape: tuple[int, ...]) -> View | None:
        """Return the same elements in another shape, or None if that takes a copy."""
        squeezed = self.squeeze()
        old_axes = list(zip(squeezed.shape, squeezed.strides, strict=True))
        strides = []
        for size in reversed(shape):  # Each new axis is split off the innermost old one that is left.
            if size <= 1:
                strides.append(0)
                continue
            available, stride = old_axes.pop()
            while available % size:  # That old axis must first be merged with the next, which has to continue it.
                outer_size, outer_stride = old_axes.pop()
                if outer_stride != available * stride:
                    return None
                available *= outer_size
            strides.append(stride)
            if available != size:
                old_axes.append((available // size, stride * size))
        return self.with_axes(shape, tuple(reversed(strides)))


Source: TypeAlias = View | Literal
"""Where a tensor's values are: in memory, or in one number that stands for every element."""


@functools.lru_cache(1024)
def _row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


def may_overlap(strides: Sequence[int], shape: Sequence[int]) -> bool:
    """Return whether two indices may reach the same element. An axis with a stride of 0 does not count."""
    reach = 0
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if 0 < stride <= reach and size > 1:
            return True
        reach += stride * (size - 1)
    return False
