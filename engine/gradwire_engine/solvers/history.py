"""Curves of bounded size."""

from collections.abc import Sequence

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.solvers.settings import LossPoint

MOST_POINTS = 1000


class History:
    """Means over equal spans of steps. When there are too many, neighbours merge and the span doubles."""

    def __init__(self, metrics: Sequence[str]) -> None:
        self._metrics, self._span, self._steps = metrics, 1, 0
        self._sums: Array = np.zeros((1 + len(metrics), MOST_POINTS))

    def add(self, curves: Sequence[Array]) -> None:
        """The loss of some more steps, and then each metric."""
        steps = np.arange(self._steps, self._steps + len(curves[0]))
        self._steps += len(steps)
        with np.errstate(all="ignore"):
            while self._steps > self._span * MOST_POINTS:
                self._sums = np.pad(self._sums[:, ::2] + self._sums[:, 1::2], [(0, 0), (0, MOST_POINTS // 2)])
                self._span *= 2
            self._sums += [np.bincount(steps // self._span, curve, MOST_POINTS) for curve in curves]

    def points(self) -> list[LossPoint]:
        points = []
        for start, sums in zip(range(0, self._steps, self._span), self._sums.T.tolist(), strict=False):
            end = min(start + self._span, self._steps)
            loss, *metrics = (total / (end - start) for total in sums)
            points.append(
                LossPoint(step=end, loss=loss, metrics=dict(zip(self._metrics, metrics, strict=True)) or None)
            )
        return points
