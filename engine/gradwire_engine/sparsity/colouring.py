"""Chooses a few directional derivatives from which every entry of a sparse Jacobian can be read.

Columns that share no row get one colour, and one pass of forward mode gives them all (Curtis, Powell and Reid 1974).
Rows that share no column are likewise given by one pass of reverse mode. A dense row would force a colour on every
column, so the entries are divided between the two modes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from gradwire_engine.core.context import safepoint
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.jit import compiled
from gradwire_engine.sparsity.cholesky import Matrix
from gradwire_engine.sparsity.reachability import Pattern

_COLOURS_PER_WORD = 63
_REVERSE_COST = 2
"""About how many forward passes a reverse pass costs, counting that it must be compiled too."""


class Colouring(NamedTuple):
    """A colour of -1 marks a column or a row that no pass of its mode takes."""

    column_colours: Array
    row_colours: Array
    positions: Array
    """Where each entry lies among the passes' results: first those of forward mode, and then those of reverse mode."""

    @property
    def passes(self) -> tuple[int, int]:
        """The number of forward passes, and that of reverse passes."""
        return int(self.column_colours.max(initial=-1)) + 1, int(self.row_colours.max(initial=-1)) + 1


def entry_rows(matrix: "Pattern | Matrix") -> Array:
    """Return the row of each stored entry."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))


def colour(pattern: Pattern) -> Colouring:
    height, width = pattern.shape
    rows, columns = entry_rows(pattern), pattern.indices.astype(np.int64)

    def least_cost(is_forward: Array) -> int:
        """The fullest row of the forward part needs a colour for each entry, and so on for the reverse part."""
        forward, reverse = (np.bincount(x).max(initial=0) for x in (rows[is_forward], columns[~is_forward]))
        return int(forward + _REVERSE_COST * reverse)

    is_forward = min(_divisions(np.bincount(rows)[rows], np.bincount(columns)[columns]), key=least_cost)
    column_colours = _colour_greedily(columns, rows, is_forward, width, height)
    row_colours = _colour_greedily(rows, columns, ~is_forward, height, width)
    reverse_start = (column_colours.max(initial=-1) + 1) * height
    positions = np.where(
        is_forward, column_colours[columns] * height + rows, reverse_start + row_colours[rows] * width + columns
    )
    return Colouring(column_colours, row_colours, positions)


def _divisions(row_lengths: Array, column_lengths: Array) -> Iterator[Array]:
    """Yield masks of the entries to take in forward mode, given the lengths of each entry's row and column.

    Each takes whole rows or whole columns, so an entry of the other part cannot add to one that is read.
    """
    yield np.ones(len(row_lengths), bool)
    if row_lengths.max(initial=0) <= 2 * _REVERSE_COST:
        return
    yield np.zeros(len(row_lengths), bool)
    for lengths, is_short_forward in ((row_lengths, True), (column_lengths, False)):
        magnitudes = np.frexp(lengths)[1]
        for magnitude in np.flatnonzero(np.bincount(magnitudes))[:-1]:
            yield (magnitudes <= magnitude) == is_short_forward


def _colour_greedily(owners: Array, others: Array, is_taken: Array, count: int, other_count: int) -> Array:
    """Give each of `count` lines the lowest colour that no earlier line which crosses the same other line has."""
    owners, others = owners[is_taken], others[is_taken]
    others = others[np.argsort(owners, kind="stable")]
    lengths = np.bincount(owners, minlength=count)
    starts, colours = np.append(0, np.cumsum(lengths)), np.full(count, -1)
    first_colour = 0
    while len(waiting := np.flatnonzero((colours < 0) & (lengths > 0))):
        safepoint()
        _assign_colours(starts, others, waiting, colours, first_colour, np.zeros(other_count, np.int64))
        first_colour += _COLOURS_PER_WORD
    return colours


@compiled("(i8[::1], i8[::1], i8[::1], i8[::1], i8, i8[::1])")
def _assign_colours(starts: Array, others: Array, waiting: Array, colours: Array, first: int, used: Array) -> None:
    """Hand out one word's worth of colours. `used` has a bit for each colour that meets each of the other lines."""
    for line in waiting:
        crossed, taken, free = others[starts[line] : starts[line + 1]], 0, 0
        for other in crossed:
            taken |= used[other]
        while taken >> free & 1:
            free += 1
        if free < _COLOURS_PER_WORD:
            colours[line] = first + free
            for other in crossed:
                used[other] |= 1 << free
