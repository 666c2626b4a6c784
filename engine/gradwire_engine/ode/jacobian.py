"""The exact Jacobian of the rates by the state, and the linear systems that a stiff step solves with it.

A large system usually couples each state to a few others. Its states are then ordered so that the Jacobian is a narrow
band, which takes one directional derivative for each diagonal.
"""

import math
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import LimitError
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives.banded import Band, BandFactor, BandSolve
from gradwire_engine.primitives.base import Placeholder, literal, new_variable
from gradwire_engine.primitives.function import Function
from gradwire_engine.primitives.indexing import IndexTable, Iota
from gradwire_engine.primitives.ordering import ArgSort
from gradwire_engine.transforms.batching import ensure_batch_axis, vectorize
from gradwire_engine.transforms.jacobians import directional_derivative

_MAX_ALWAYS_DENSE = 16
_MAX_FACTOR_WORK, _MAX_ENTRIES = 8 * 10**9, 1 << 24  # A factorisation cannot be cancelled, so it must take seconds.


class JacobianLayout:
    """The band, and the tensors that say where each state lies in it. See `primitives/banded.py`."""

    def __init__(self, rates: Function, parameter: int, size: int) -> None:
        """`rates` gives the rates first, and takes the state as this parameter."""
        self.band, order = _find_band(rates, parameter, size)
        colours = Iota(self.band.colours)()[:, None]
        if self.band.colours == size:
            self._order = places = Iota(size)()
            self._columns = colours
        else:
            self._order = IndexTable(tuple(order.tolist()))()
            places = ArgSort(descending=False)(self._order)
            first = places - self.band.lower
            # Where the band passes a corner of the matrix, the entries are zero, so any column will do.
            self._columns = self._order[(first + (colours - first) % self.band.colours) % size]
        self._directions = e.cast(places % self.band.colours == colours, "float64")

    @property
    def is_affordable(self) -> bool:
        return self.band.factor_work <= _MAX_FACTOR_WORK and self.band.size * self.band.colours <= _MAX_ENTRIES

    def differentiate(self, rates: Tensor, state: Tensor) -> Tensor:
        """Return the compressed Jacobian."""
        direction = new_variable(state)
        column = directional_derivative(rates, [state], [direction])
        (columns,) = vectorize([column], {direction: self._directions}, self.band.colours)
        return finite_part(ensure_batch_axis(column, columns, self.band.colours))

    def factor(self, matrix: Tensor) -> Callable[[Tensor], Tensor]:
        """Return the function that solves `(I - matrix) x = b` for `x`."""
        factors = BandFactor(self.band).apply(matrix, self._order)
        return lambda b: BandSolve(self.band)(b, *factors, self._order, matrix, self._columns)


def finite_part(slopes: Tensor) -> Tensor:
    """Replace infinite slopes, such as that of a square root at 0, by zero. Error control makes up for them."""
    return e.where(abs(slopes) < math.inf, slopes, literal(0, "float64"))


def _find_band(rates: Function, parameter: int, size: int) -> tuple[Band, Array]:
    """Return the narrower band of the states' own order and the reverse Cuthill-McKee order, and that order."""
    choices: list[tuple[Band, Array]] = [(Band(size, size - 1, size - 1), np.arange(size))]
    if size > _MAX_ALWAYS_DENSE:
        # SciPy takes long to load, and the light client lacks it.
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        from gradwire_engine.transforms.patterns import PatternFinder

        variables = [Placeholder("", *x)() for x in rates.parameters]
        with suppress(LimitError):
            pattern = PatternFinder(rates(*variables)[0], [variables[parameter]], lambda _: False).find(
                {}, _MAX_ENTRIES
            )
            rows, columns = pattern.nonzero()
            for order in (np.arange(size), reverse_cuthill_mckee(pattern)):
                places = np.argsort(order)
                offsets = places[columns] - places[rows]
                choices.append((Band(size, -int(offsets.min(initial=0)), int(offsets.max(initial=0))), order))
    return min(choices, key=lambda choice: choice[0].colours)
