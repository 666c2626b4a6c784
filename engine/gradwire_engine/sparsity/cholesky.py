"""The factorisation `L D L^T` of sparse symmetric matrices, after Davis, Direct Methods for Sparse Linear Systems.

SciPy's sparse factorisation finds its fill while it runs, and cannot be stopped. Here the fill is counted first, so
that a matrix can be refused before it takes a server's memory. The factor also gives the diagonal of the inverse.
"""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph, linalg

from gradwire_engine.core.context import current_context, safepoint
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import LimitError
from gradwire_engine.core.jit import compiled
from gradwire_engine.core.memory import allocate

Matrix: TypeAlias = "sparse.csr_array[Any, tuple[int, int]]"

_BYTES_PER_ENTRY = 32  # an index, two factors and an inverse
_MAX_NULLITY = 8
_SMALL_FILL = 3
"""An order is good enough if the factor has no more than this many times the entries of the matrix's triangle."""
_MAX_ENVELOPE_WORK = 1e12
"""A minimum-degree order is not sought for a matrix with a wider profile, where that would take too long."""


class Elimination:
    """An order of elimination for all symmetric matrices within one pattern, and the entries of their factors."""

    def __init__(self, pattern: Matrix, max_work: float, border: int = 0) -> None:
        """Raise `LimitError` if a factor would pass the limit on memory, or need more multiplications than this.

        With a `border` of this many last rows and columns, a matrix `[[A, B.T], [B, -I]]` stands for `A + B.T @ B`.
        """
        self.size = pattern.shape[0] - border
        size, (indptr, indices) = pattern.shape[0], _structure(pattern)
        best: tuple[Array, Array] | None = None
        limit = current_context().limits.tensor_bytes // _BYTES_PER_ENTRY
        limit = min(limit, int((2 * max_work * size) ** 0.5))  # This many entries need that work however they lie.

        def try_order(order: Array, entries: int) -> bool:
            nonlocal best, limit
            safepoint()
            counts = np.zeros(size, np.int64)
            if fits := _trace_fill(indptr, indices, order, np.argsort(order), counts, counts[:0], min(entries, limit)):
                best, limit = (order, counts), int(counts.sum())
            return fits

        tried = []
        for order in _candidate_orders(pattern):
            # A may be singular without B. Its zero pivots come last, so the border goes just before those.
            tried.append(
                np.insert(order[order < self.size], max(self.size - _MAX_NULLITY, 0), np.arange(self.size, size))
            )
            if try_order(tried[-1], _SMALL_FILL * len(indices) // 2):
                break
        else:
            for order in reversed(tried):
                try_order(order, limit)
        if best is None or best[1] @ best[1].astype(float) / 2 > max_work:
            raise LimitError(f"a system of {size:,} equations fills in too much to be factorised within the limits")
        self.order, counts = best
        self.places = np.argsort(self.order)
        self.starts, self.rows = np.append(0, np.cumsum(counts)), allocate([limit], "int64")
        _trace_fill(indptr, indices, self.order, self.places, self.starts[:-1].copy(), self.rows, limit)


class Factor:
    """The factors of `matrix + diag(shift)`. They may be used only if that is positive definite."""

    def __init__(self, elimination: Elimination, matrix: Matrix, shift: Array) -> None:
        self._elimination = e = elimination
        self._values, self._pivots = allocate(e.rows.shape, "float64"), self._permute(shift)
        _factorize(
            *_structure(matrix),
            matrix.data,
            e.order,
            e.places,
            e.starts,
            e.rows,
            self._values,
            self._pivots,
            _cancel_flag(),
        )
        safepoint()
        self.is_positive = bool(np.where(e.order < e.size, self._pivots > 0, self._pivots < 0).all())

    def solve(self, b: Array) -> Array:
        """Solve for a vector, or for each row of a matrix."""
        e = self._elimination
        x = self._permute(np.atleast_2d(b))
        _substitute(e.starts, e.rows, self._values, self._pivots, x, _cancel_flag())
        safepoint()
        return x[:, e.places[: e.size]].reshape(b.shape)

    def inverse_diagonal(self) -> Array:
        e = self._elimination
        inverse, diagonal = allocate(e.rows.shape, "float64"), 1 / self._pivots
        _invert_selected(e.starts, e.rows, self._values, inverse, diagonal, _cancel_flag())
        safepoint()
        return np.asarray(diagonal[e.places[: e.size]])

    def _permute(self, vectors: Array) -> Array:
        e = self._elimination
        result = np.zeros((*vectors.shape[:-1], len(e.order)))
        result[..., e.places[: e.size]] = vectors
        return result


def _structure(matrix: Matrix) -> tuple[Array, Array]:
    return matrix.indptr.astype(np.int64, copy=False), matrix.indices.astype(np.int64, copy=False)


def _cancel_flag() -> Array:
    return current_context().token.cancel_flag


def _candidate_orders(pattern: Matrix) -> Iterator[Array]:
    """Yield orders, the cheapest to find first. Each leaves dense rows, such as a shared parameter's, last."""
    degrees = np.diff(pattern.indptr)
    yield np.argsort(np.frexp(degrees)[1] // 2, kind="stable")
    is_dense = degrees > 10 * len(degrees) ** 0.5
    kept, dense = np.flatnonzero(~is_dense), np.flatnonzero(is_dense)
    graph = (pattern[kept][:, kept].astype(bool) + sparse.eye_array(len(kept), dtype=bool)).astype(float)
    order = csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True) if len(kept) else kept
    yield np.append(kept[order], dense)
    places = np.argsort(order)
    widths = places - np.minimum.reduceat(places[graph.indices], graph.indptr[:-1])
    if 0 < widths @ widths.astype(float) <= _MAX_ENVELOPE_WORK:
        # SuperLU offers its minimum-degree order only with a factorisation, so this one drops every entry.
        dominant = sparse.csc_array(graph + 1e6 * sparse.eye_array(len(kept)))
        factors = linalg.spilu(
            dominant, 1, 1, permc_spec="MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
        )
        yield np.append(kept[np.argsort(factors.perm_c)], dense)


@compiled("(i8[::1], i8[::1], i8[::1], i8[::1], i8[::1], i8[::1], i8)")
def _trace_fill(
    indptr: Array, indices: Array, order: Array, places: Array, cursors: Array, rows: Array, limit: int
) -> bool:
    """Find each row of L by climbing the elimination tree, and advance a cursor for the column of each entry.

    Unless `rows` is empty, each entry's row is stored at its cursor. Return whether the entries are within the limit.
    """
    parent, visited, total = np.zeros_like(order), np.zeros_like(order), 0  # No column's parent is column 0.
    for row in range(len(order)):
        visited[row] = row
        for index in indices[indptr[order[row]] : indptr[order[row] + 1]]:
            column = places[index]
            while column < row and visited[column] != row:
                if len(rows):
                    rows[cursors[column]] = row
                cursors[column] += 1
                visited[column], total = row, total + 1
                parent[column] = parent[column] or row
                column = parent[column]
        if total > limit:
            return False
    return True


@compiled("(i8[::1], i8[::1], f8[::1], i8[::1], i8[::1], i8[::1], i8[::1], f8[::1], f8[::1], i8[::1])")
def _factorize(
    indptr: Array,
    indices: Array,
    data: Array,
    order: Array,
    places: Array,
    starts: Array,
    rows: Array,
    values: Array,
    pivots: Array,
    cancel_flag: Array,
) -> None:
    """Compute L column by column. `pivots` comes in as the shift, and goes out as D."""
    work = np.zeros_like(pivots)
    # Each finished column waits in a linked list for the next column that it updates. The lists count from 1.
    first, following, cursors = np.zeros_like(order), np.zeros_like(order), np.zeros_like(order)
    for column in range(len(order)):
        for k in range(indptr[order[column]], indptr[order[column] + 1]):
            if places[indices[k]] >= column:
                work[places[indices[k]]] = data[k]
        cursors[column] = starts[column] - 1
        waiting = first[column]
        while True:
            earlier = waiting - 1 if waiting else column
            if waiting:
                waiting, weight = following[earlier], values[cursors[earlier]] * pivots[earlier]
                for k in range(np.uint64(cursors[earlier]), np.uint64(starts[earlier + 1])):
                    work[np.uint64(rows[k])] -= weight * values[k]  # Unsigned indices need no check for a sign.
            cursors[earlier] += 1
            if cursors[earlier] < starts[earlier + 1]:
                target = rows[cursors[earlier]]
                following[earlier], first[target] = first[target], earlier + 1
            if earlier == column:
                break
        pivots[column] += work[column]
        if cancel_flag[0]:
            return
        for k in range(starts[column], starts[column + 1]):
            values[k], work[rows[k]] = work[rows[k]] / pivots[column], 0


@compiled("(i8[::1], i8[::1], f8[::1], f8[::1], f8[:, ::1], i8[::1])")
def _substitute(starts: Array, rows: Array, values: Array, pivots: Array, vectors: Array, cancel_flag: Array) -> None:
    for number in range(len(vectors)):
        if cancel_flag[0]:
            return
        x = vectors[number]
        for column in range(len(x)):
            if x[column]:
                for k in range(starts[column], starts[column + 1]):
                    x[rows[k]] -= values[k] * x[column]
        for column in range(len(x) - 1, -1, -1):
            total = x[column] / pivots[column]
            for k in range(starts[column], starts[column + 1]):
                total -= values[k] * x[rows[k]]
            x[column] = total if abs(total) > 1e-290 else 0  # Arithmetic on subnormal numbers is very slow.


@compiled("(i8[::1], i8[::1], f8[::1], f8[::1], f8[::1], i8[::1])")
def _invert_selected(
    starts: Array, rows: Array, values: Array, inverse: Array, diagonal: Array, cancel_flag: Array
) -> None:
    """Compute the inverse where L has entries, by Takahashi's equations. `diagonal` comes in as the inverse of D."""
    factor, work = np.zeros_like(diagonal), np.zeros_like(diagonal)
    for column in range(len(diagonal) - 1, -1, -1):
        if cancel_flag[0]:
            return
        own = range(starts[column], starts[column + 1])
        for k in own:
            factor[rows[k]], work[rows[k]] = values[k], 0
        for k in own:
            row, total = rows[k], values[k] * diagonal[rows[k]]
            for j in range(np.uint64(starts[row]), np.uint64(starts[row + 1])):
                total += factor[np.uint64(rows[j])] * inverse[j]
                work[np.uint64(rows[j])] += values[k] * inverse[j]
            work[row] += total
        for k in own:
            inverse[k], factor[rows[k]] = -work[rows[k]], 0
            diagonal[column] -= values[k] * inverse[k]
