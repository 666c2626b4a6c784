"""Gathers array assignments of the same shape into groups, each of which becomes one kernel.

Every statement starts as a group of its own. A pass then moves each group down towards the statements that depend on
it, or up towards those that it depends on, and merges it with one that it meets. A group never passes the nearest of
those statements, so the order stays valid, and each pass takes linear time.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from gradwire_engine.compiler.rematerialization import rematerialize
from gradwire_engine.compiler.statements import ArrayAssignment, Statement
from gradwire_engine.compiler.views import Buffer, View

# A longer kernel spills its registers, and its compile time grows faster than its length.
_MAX_STATEMENTS_PER_GROUP = 48
_MAX_UNROLLED_ELEMENTS_PER_GROUP = 4000
_ANY_SHAPE = (-1,)
_DOWN, _UP = 1, -1

Group: TypeAlias = list[Statement]
"""Array assignments that share a kernel, or one statement of any other kind."""
_Edges: TypeAlias = list[dict[int, bool]]
"""For each statement, those that must run before it (or after it), and whether each may share a kernel with it."""


def fuse(statements: Sequence[Statement], live_out: Sequence[View] = ()) -> list[Group]:
    """Return the groups in the order that they run in. `live_out` holds the views that are read after them."""
    groups = list(rematerialize(_group(_eliminate_dead_code(statements, live_out))))
    # A value that all its readers now recompute is dead.
    live = set(_eliminate_dead_code([statement for group in groups for statement in group], live_out))
    pruned = ([statement for statement in group if statement in live] for group in groups)
    return [group for group in pruned if group]


def buffers_to_store(groups: Sequence[Group], live_out: Sequence[View] = ()) -> set[Buffer]:
    """Return the buffers that are read outside the group that writes them. Other values can stay in registers."""
    stored = {view.buffer for view in live_out}
    for group in groups:
        written: set[View] = set()
        for statement in group:
            stored.update(view.buffer for view in statement.reads if view not in written)
            written.update(statement.writes)
    # An unrolled kernel follows its values cell by cell, through any views, so it stores only what others use too.
    if unrolled := {view.buffer for group in groups if is_unrolled(group[0]) for x in group for view in x.writes}:
        users = Counter(b for group in groups for b in {view.buffer for x in group for view in (*x.reads, *x.writes)})
        users.update(view.buffer for view in live_out)
        return stored - unrolled | {buffer for buffer in unrolled if users[buffer] > 1}
    return stored


def is_unrolled(statement: Statement) -> bool:
    return isinstance(statement, ArrayAssignment) and statement.is_unrolled


def _eliminate_dead_code(statements: Sequence[Statement], live_out: Sequence[View]) -> list[Statement]:
    """Drop the assignments to arena buffers that nothing reads."""
    kept = []
    live = {view.buffer for view in live_out}
    for statement in reversed(statements):
        if (
            not isinstance(statement, ArrayAssignment)
            or statement.target.buffer.base
            or statement.target.buffer in live
        ):
            kept.append(statement)
            for view in statement.reads:
                live.add(view.buffer)
    return kept[::-1]


def _group(statements: Sequence[Statement]) -> list[Group]:
    predecessors = _find_predecessors(statements)
    successors: _Edges = [{} for _ in statements]
    for index, edges in enumerate(predecessors):
        for earlier, fusable in edges.items():
            successors[earlier][index] = fusable
    grouping = _Grouping(statements)
    # Moving down first computes each value where it is first needed, so that few are ever stored.
    grouping.merge(successors, _DOWN)
    grouping.merge(predecessors, _UP)
    grouping.merge(successors, _DOWN)
    return [[statements[index] for index in sorted(members)] for members in grouping.members if members]


@dataclass
class _BufferUses:
    """The last statement that wrote a buffer, and those that have written a part of it or read it since."""

    writer: int | None = None
    parts: list[int] = field(default_factory=list)
    readers: list[tuple[int, View]] = field(default_factory=list)


def _find_predecessors(statements: Sequence[Statement]) -> _Edges:
    """Find the dependencies. A writer and a reader may share a kernel if they use the very same view."""
    buffers: defaultdict[Buffer, _BufferUses] = defaultdict(_BufferUses)
    predecessors: _Edges = []
    for index, statement in enumerate(statements):
        edges: dict[int, bool] = {}
        reads = statement.reads
        row_indices = statement.row_indices if isinstance(statement, ArrayAssignment) else ()
        for view in reads:
            uses = buffers[view.buffer]
            for writer in ([] if uses.writer is None else [uses.writer]) + uses.parts:  # read after write
                fusable = _elementwise_target(statements[writer]) == view and view not in row_indices
                edges[writer] = edges.get(writer, True) and fusable
        for view in statement.writes:
            uses = buffers[view.buffer]
            for reader, read in uses.readers:  # write after read
                edges[reader] = edges.get(reader, True) and _elementwise_target(statement) == read
            if uses.writer is not None:  # write after write
                edges[uses.writer] = False
            if isinstance(statement, ArrayAssignment) and statement.is_disjoint_part:
                uses.parts.append(index)
            else:
                edges.update(dict.fromkeys(uses.parts, False))
                buffers[view.buffer] = _BufferUses(writer=index)
        for view in reads:
            buffers[view.buffer].readers.append((index, view))
        if is_unrolled(statement):
            edges = {earlier: is_unrolled(statements[earlier]) for earlier in edges}
        predecessors.append(edges)
    return predecessors


def _elementwise_target(statement: Statement) -> View | None:
    """Return the statement's target if each element is final as soon as it is written, as it is not in a reduction."""
    return statement.target if isinstance(statement, ArrayAssignment) and statement.combiner is None else None


class _Grouping:
    """Statements in groups. A group is known by its position, which is the index of the statement it started from."""

    def __init__(self, statements: Sequence[Statement]) -> None:
        self.statements = statements
        self.members = [[index] for index in range(len(statements))]
        self.group_of = list(range(len(statements)))
        self.shapes = [x.target.shape if isinstance(x, ArrayAssignment) else None for x in statements]
        self.sizes = [1] * len(statements)
        """A group's statements, or if it is unrolled their elements."""
        for index, statement in enumerate(statements):
            if isinstance(statement, ArrayAssignment) and statement.is_unrolled:
                self.shapes[index], self.sizes[index] = _ANY_SHAPE, statement.target.elements

    def merge(self, edges: _Edges, direction: int) -> None:
        """Merge each group into its nearest neighbour along `edges`, or into a nearer one that loads the same data."""
        nearest_reader: dict[Hashable, int] = {}
        closest = min if direction == _DOWN else max
        for group in range(len(self.members))[::-direction]:
            members, shape = self.members[group], self.shapes[group]
            if not members or shape is None:
                continue
            neighbours = self._find_neighbours(group, edges)
            nearest = closest(neighbours) if neighbours else None
            shareable = self._shareable_loads(members, shape) if direction == _UP else []
            if nearest is not None and neighbours[nearest] and self._can_merge(nearest, group):
                destination = nearest
            else:
                siblings = (nearest_reader[view] for view in shareable if view in nearest_reader)
                nearer = (other for other in siblings if nearest is None or other * direction < nearest * direction)
                destination = next((other for other in nearer if self._can_merge(other, group)), group)
            if destination != group:
                self.members[destination] += members
                self.sizes[destination] += self.sizes[group]
                self.members[group] = []
                for member in members:
                    self.group_of[member] = destination
            for view in shareable:
                nearest_reader[view] = destination

    def _find_neighbours(self, group: int, edges: _Edges) -> dict[int, bool]:
        """Return the other groups that this one has edges to, and whether all its edges to each allow fusing."""
        neighbours: dict[int, bool] = {}
        for member in self.members[group]:
            for statement, fusable in edges[member].items():
                other = self.group_of[statement]
                neighbours[other] = fusable and neighbours.get(other, True)
        neighbours.pop(group, None)
        return neighbours

    def _shareable_loads(self, members: Sequence[int], shape: tuple[int, ...]) -> list[Hashable]:
        """Return the views that a group reads without broadcasting. Scalar or unrolled groups share one key."""
        if shape in ((), _ANY_SHAPE):
            return [shape]
        return [view for member in members for view in self.statements[member].reads if 0 not in view.strides]

    def _can_merge(self, first: int, second: int) -> bool:
        limit = _MAX_UNROLLED_ELEMENTS_PER_GROUP if self.shapes[first] == _ANY_SHAPE else _MAX_STATEMENTS_PER_GROUP
        return self.shapes[first] == self.shapes[second] and self.sizes[first] + self.sizes[second] <= limit
