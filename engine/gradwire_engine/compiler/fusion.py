"""Gathers assignments over the same elements into groups, each of which becomes one kernel.

Groups keep the order of the statements that they start from. A group only ever moves up to the nearest one that it
must stay behind or before, so the order stays valid, and each pass is linear.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradwire_engine.compiler.statements import Assignment, Statement
from gradwire_engine.compiler.views import Buffer, View

# Longer kernels take more than proportionally longer to compile, and spill their registers.
_MOST_STATEMENTS = 48

# For each statement, those that must run before (or after) it, and whether they may be in the same kernel.
Links = list[dict[int, bool]]


@dataclass
class _History:
    writer: int | None = None
    pieces: list[int] = field(default_factory=list)
    readers: list[tuple[int, View]] = field(default_factory=list)


def fuse(statements: Sequence[Statement]) -> list[list[Statement]]:
    before = _dependencies(statements)
    after: Links = [{} for _ in statements]
    for index, links in enumerate(before):
        for earlier, fusable in links.items():
            after[earlier][index] = fusable
    groups = _Groups(statements)
    # Sinking first computes each value where it is first needed, so that few are ever stored.
    groups.merge(after, direction=1)
    groups.merge(before, direction=-1)
    groups.merge(after, direction=1)
    return [[statements[index] for index in sorted(members)] for members in groups.members if members]


def _dependencies(statements: Sequence[Statement]) -> Links:
    histories: defaultdict[Buffer, _History] = defaultdict(_History)
    result: Links = []
    for index, statement in enumerate(statements):
        links: dict[int, bool] = {}
        reads, row_lists = statement.reads, statement.row_lists if isinstance(statement, Assignment) else ()
        for view in reads:
            history = histories[view.buffer]
            for writer in ([] if history.writer is None else [history.writer]) + history.pieces:
                is_direct = _plain_target(statements[writer]) == view and view not in row_lists
                links[writer] = links.get(writer, True) and is_direct
        for view in statement.writes:
            history = histories[view.buffer]
            for reader, read in history.readers:
                links[reader] = links.get(reader, True) and _plain_target(statement) == read
            if history.writer is not None:
                links[history.writer] = False
            if isinstance(statement, Assignment) and statement.is_piece:
                history.pieces.append(index)
            else:
                links.update(dict.fromkeys(history.pieces, False))
                histories[view.buffer] = _History(index)
        for view in reads:
            histories[view.buffer].readers.append((index, view))
        result.append(links)
    return result


def _plain_target(statement: Statement) -> View | None:
    """The view whose elements are final as soon as the statement has passed them."""
    return statement.target if isinstance(statement, Assignment) and statement.combiner is None else None


class _Groups:
    def __init__(self, statements: Sequence[Statement]) -> None:
        self.statements = statements
        self.members = [[index] for index in range(len(statements))]
        self.position = list(range(len(statements)))
        self.space = [s.target.shape if isinstance(s, Assignment) else None for s in statements]

    def merge(self, links: Links, direction: int) -> None:
        """Move each group along `links` into its nearest neighbour, or into a nearer group that reads the same data."""
        nearest_reader: dict[View | None, int] = {}
        for position in range(len(self.members))[::-direction]:
            members, space = self.members[position], self.space[position]
            if not members or space is None:
                continue
            neighbours: dict[int, bool] = {}
            for member in members:
                for other, fusable in links[member].items():
                    neighbours[self.position[other]] = fusable and neighbours.get(self.position[other], True)
            neighbours.pop(position, None)
            limit = min(neighbours, key=lambda other: other * direction, default=None)
            shared = self._shared(members, space, direction)
            siblings = [nearest_reader[view] for view in shared if view in nearest_reader]
            candidates = [s for s in siblings if limit is None or s * direction < limit * direction]
            if limit is not None and neighbours[limit]:
                candidates.insert(0, limit)
            home = next((other for other in candidates if self._has_room(other, position)), position)
            if home != position:
                self.members[home] += members
                self.members[position] = []
                for member in members:
                    self.position[member] = home
            nearest_reader.update(dict.fromkeys(shared, home))

    def _shared(self, members: Sequence[int], space: tuple[int, ...], direction: int) -> list[View | None]:
        """What another group could have in common with this one: views read in full, or just being scalar too."""
        if direction > 0:
            return []
        if not space:
            return [None]
        return [view for member in members for view in self.statements[member].reads if all(view.strides)]

    def _has_room(self, home: int, position: int) -> bool:
        size = len(self.members[home]) + len(self.members[position])
        return self.space[home] == self.space[position] and size <= _MOST_STATEMENTS
