"""Where a tensor's elements lie: strided views of buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from gradwire_engine.core.dtypes import ITEMSIZE, DType
from gradwire_engine.primitives.base import Literal
from gradwire_engine.primitives.layout import Window


@dataclass(eq=False)
class Buffer:
    size: int
    """In bytes."""
    base: int | None = None
    """Its entry in a run's table of addresses; None if it lies in the arena."""


class Picks(NamedTuple):
    """The rows of a table that a view's rows stand for. Repeats must get equal values. Row -1 is never written."""

    rows: View
    """Of the view's shape."""
    stride: int


class View(NamedTuple):
    """Strides and the offset count elements."""

    buffer: Buffer
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    picks: Picks | None = None
    """Only in an assignment."""

    @staticmethod
    def fresh(shape: tuple[int, ...], dtype: DType, base: int | None = None) -> View:
        return View(Buffer(math.prod(shape) * ITEMSIZE[dtype], base), dtype, shape, _row_major(shape))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.dtype]

    @property
    def is_contiguous(self) -> bool:
        view = self.squeezed()
        return view.strides == _row_major(view.shape)

    @property
    def is_whole_buffer(self) -> bool:
        return self.is_contiguous and self.elements * self.itemsize == self.buffer.size

    def squeezed(self) -> View:
        return self.permuted([axis for axis, size in enumerate(self.shape) if size != 1]) if 1 in self.shape else self

    def permuted(self, axes: Sequence[int]) -> View:
        shape, strides = tuple([self.shape[k] for k in axes]), tuple([self.strides[k] for k in axes])
        picks = self.picks and self.picks._replace(rows=self.picks.rows.permuted(axes))
        return View(self.buffer, self.dtype, shape, strides, self.offset, picks)

    def picked(self, rows: View) -> View:
        shape = (*rows.shape, *self.shape[1:])
        spread = rows._replace(shape=shape, strides=(*rows.strides, *[0] * len(self.shape[1:])))
        return self._replace(shape=shape, picks=Picks(spread, self.strides[0]))

    def broadcast(self, shape: tuple[int, ...]) -> View:
        if shape == self.shape:
            return self
        own = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(shape=shape, strides=(0,) * (len(shape) - len(own)) + tuple(own))

    def window(self, window: Window) -> View:
        def distance(steps: tuple[int, ...]) -> int:
            return sum(step * stride for step, stride in zip(steps, self.strides, strict=True))

        strides = tuple(map(distance, window.steps))
        return View(
            self.buffer, self.dtype, tuple(map(int, window.shape)), strides, self.offset + distance(window.start)
        )

    def reshaped(self, shape: tuple[int, ...]) -> View | None:
        """The same elements in another shape, if strides can say that."""
        runs = [list(axis) for axis in zip(*self.squeezed()[2:4], strict=True)]
        strides = []
        for size in reversed(shape):
            while size > 1 and runs[-1][0] % size:
                inner, stride = runs.pop()
                if runs[-1][1] != inner * stride:
                    return None
                runs[-1] = [runs[-1][0] * inner, stride]
            strides.append(runs[-1][1] if size > 1 else 0)
            if size > 1:
                runs[-1] = [runs[-1][0] // size, runs[-1][1] * size]
                if runs[-1][0] == 1:
                    runs.pop()
        return self._replace(shape=shape, strides=tuple(reversed(strides)))


def _row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))])


Source: TypeAlias = View | Literal


def overlaps(steps: Sequence[int], sizes: Sequence[int]) -> bool:
    """Whether moves along these axes may reach one place in two ways. An axis with a step of 0 does not count."""
    reach = 0
    for step, size in sorted(zip(map(abs, steps), sizes, strict=True)):
        if 0 < step <= reach and size > 1:
            return True
        reach += step * (size - 1)
    return False
