"""Finds which sources each of some vertices of a directed graph can reach.

Keeping every vertex's set of sources would take quadratic memory on a running sum, and searching from every target
would take quadratic time on a long recurrence. So small sets are merged, and a vertex whose set grows large becomes a
hub, which stands for itself in later sets. Only the targets' sets are expanded in the end.
"""

from typing import TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from gradwire_engine.core.context import current_context, safepoint
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.jit import compiled

Pattern: TypeAlias = "sparse.csr_array[np.bool_, tuple[int, int]]"
"""The entries of a matrix that can be other than zero, sorted within each row."""

_MAX_MERGED = 16


def reachable_sources(
    tails: Array, heads: Array, vertices: int, sources: int, targets: Array, *, has_cycles: bool, max_entries: int
) -> "Pattern | None":
    """Return a row for each target and a column for each source, or None if there would be too many entries.

    Edge `k` leads from `tails[k]` to `heads[k]`. The sources are the first vertices, and no edge leaves them.
    """
    if has_cycles:  # All vertices of a strongly connected component reach the same sources, so one stands for all.
        graph = sparse.coo_array((np.ones(len(tails), bool), (tails, heads)), shape=(vertices, vertices))
        count, components = csgraph.connected_components(graph, connection="strong")
        representatives = np.empty(count, np.int64)
        representatives[components] = np.arange(vertices)
        tails, heads, targets = (representatives[components[x]] for x in (tails, heads, targets))
    starts, neighbours = _adjacency(tails, heads, vertices)
    order = _postorder(starts, neighbours, sources, targets)
    cancel_flag = current_context().token.cancel_flag
    indptr, indices = _find_sets(starts, neighbours, order, sources, targets, max_entries, cancel_flag)
    safepoint()
    if len(indptr) == 0:
        return None
    pattern = sparse.csr_array((np.ones(len(indices), np.bool_), indices, indptr), shape=(len(targets), sources))
    pattern.sort_indices()
    return pattern


@compiled("(i8[::1], i8[::1], i8)")
def _adjacency(tails: Array, heads: Array, vertices: int) -> tuple[Array, Array]:
    """Group the edges by their tails, with a counting sort."""
    starts = np.zeros(vertices + 2, np.int64)
    for tail in tails:
        starts[tail + 2] += 1
    for vertex in range(vertices):
        starts[vertex + 2] += starts[vertex + 1]
    neighbours = np.empty_like(heads)
    for edge in range(len(tails)):
        neighbours[starts[tails[edge] + 1]] = heads[edge]
        starts[tails[edge] + 1] += 1
    return starts[:-1], neighbours


@compiled("(i8[::1], i8[::1], i8, i8[::1])")
def _postorder(starts: Array, neighbours: Array, sources: int, targets: Array) -> Array:
    """Return the vertices that the targets reach, apart from the sources, each after its neighbours."""
    cursors = np.zeros_like(starts)  # One more than the next edge to follow, or 0 at a vertex not yet seen.
    order, stack, count = np.empty_like(starts), np.empty_like(starts), 0
    for target in targets:
        depth, vertex = 0, target
        while True:
            if vertex >= sources and not cursors[vertex]:
                cursors[vertex], stack[depth] = starts[vertex] + 1, vertex
                depth += 1
            if depth == 0:
                break
            vertex = stack[depth - 1]
            if cursors[vertex] > starts[vertex + 1]:
                order[count] = vertex
                count, depth = count + 1, depth - 1
            else:
                cursors[vertex] += 1
                vertex = neighbours[cursors[vertex] - 2]
    return order[:count]


@compiled("(i8[::1], i8)")
def _with_room(pool: Array, size: int) -> Array:
    if size <= len(pool):
        return pool
    larger = np.empty(2 * size, np.int64)
    for k in range(len(pool)):
        larger[k] = pool[k]
    return larger


@compiled("(i8[::1], i8[::1], i8[::1], i8, i8[::1], i8, i8[::1])")
def _find_sets(
    starts: Array, neighbours: Array, order: Array, sources: int, targets: Array, max_entries: int, cancel_flag: Array
) -> tuple[Array, Array]:
    """Return the targets' sets in compressed rows, or empty arrays if they are too large or the call is cancelled."""
    vertices = len(starts) - 1
    # A vertex's set is `pool[first[vertex]:last[vertex]]`, and holds sources and hubs.
    pool, first, last = np.empty(4 * vertices, np.int64), np.zeros(vertices, np.int64), np.zeros(vertices, np.int64)
    for source in range(sources):
        pool[source], first[source], last[source] = source, source, source + 1
    seen, end = np.zeros(vertices, np.int64), sources
    for vertex in order:
        pool = _with_room(pool, end + _MAX_MERGED * (starts[vertex + 1] - starts[vertex]))
        begin = end
        for neighbour in neighbours[starts[vertex] : starts[vertex + 1]]:
            is_hub = last[neighbour] - first[neighbour] > _MAX_MERGED
            for k in range(1 if is_hub else last[neighbour] - first[neighbour]):
                member = neighbour if is_hub else pool[first[neighbour] + k]
                if seen[member] != vertex + 1:
                    seen[member], pool[end] = vertex + 1, member
                    end += 1
        first[vertex], last[vertex] = begin, end

    # The hubs that a target holds are expanded too, since in a recurrence the next target's search soon meets them.
    rows_at, is_expanded = np.zeros(vertices, np.int64), np.zeros(vertices, np.bool_)
    for target in targets:
        rows_at[target] += 1
    for vertex in order:
        if rows_at[vertex]:
            is_expanded[vertex], hubs = True, 0
            for member in pool[first[vertex] : last[vertex]]:
                if member >= sources and hubs < _MAX_MERGED:
                    is_expanded[member], hubs = True, hubs + 1
    stack, entries, max_end = np.empty(vertices, np.int64), 0, end + 2 * max_entries
    for vertex in order:
        if not is_expanded[vertex]:
            continue
        pool = _with_room(pool, end + sources)
        stack[0], depth, begin = vertex, 1, end
        while depth:
            depth -= 1
            for member in pool[first[stack[depth]] : last[stack[depth]]]:
                if seen[member] == -vertex - 1:
                    continue
                seen[member] = -vertex - 1
                if member < sources:
                    pool[end], end = member, end + 1
                else:
                    stack[depth], depth = member, depth + 1
        first[vertex], last[vertex] = begin, end
        entries += rows_at[vertex] * (end - begin)
        if entries > max_entries or end > max_end or cancel_flag[0]:
            return pool[:0], pool[:0]

    indptr = np.zeros(len(targets) + 1, np.int64)
    for row in range(len(targets)):
        indptr[row + 1] = indptr[row] + last[targets[row]] - first[targets[row]]
    indices = np.empty(indptr[-1], np.int64)
    for row in range(len(targets)):
        for k in range(indptr[row + 1] - indptr[row]):
            indices[indptr[row] + k] = pool[first[targets[row]] + k]
    return indptr, indices
