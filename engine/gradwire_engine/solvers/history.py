"""A loss curve of bounded size."""

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.solvers.settings import LossPoint

MOST_POINTS = 1000


class History:
    """Means over equal spans of steps. When there are too many, neighbours merge and the span doubles."""

    def __init__(self) -> None:
        self._span, self._steps = 1, 0
        self._sums: Array = np.zeros(MOST_POINTS)

    def add(self, losses: Array) -> None:
        steps = np.arange(self._steps, self._steps + len(losses))
        self._steps += len(losses)
        while self._steps > self._span * MOST_POINTS:
            self._sums = np.concatenate([self._sums[::2] + self._sums[1::2], np.zeros(MOST_POINTS // 2)])
            self._span *= 2
        self._sums += np.bincount(steps // self._span, losses, MOST_POINTS)

    def points(self) -> list[LossPoint]:
        spans = [(start, min(start + self._span, self._steps)) for start in range(0, self._steps, self._span)]
        return [
            LossPoint(step=end, loss=total / (end - start))
            for (start, end), total in zip(spans, self._sums, strict=False)
        ]
