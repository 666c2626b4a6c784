"""Makes a kernel recompute a cheap value instead of loading it, if its operands are loaded anyway or are far smaller.

A value that no kernel loads is then never stored, which saves both memory and the time to move it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

from gradwire_engine.codegen.elementwise import elementwise_cost
from gradwire_engine.compiler.statements import ArrayAssignment, Statement
from gradwire_engine.compiler.views import Buffer, Source, View

_MIN_BYTES = 1 << 16  # A smaller value is not worth recomputing.
_MIN_EXPANSION = 16


def rematerialize(groups: Sequence[list[Statement]]) -> Iterator[list[Statement]]:
    producers: dict[Buffer, ArrayAssignment] = {}  # the buffers whose last writer is cheap
    readers: defaultdict[Buffer, list[Buffer]] = defaultdict(list)  # which of those were computed from each buffer
    for group in groups:
        if isinstance(group[0], ArrayAssignment):
            yield _inline_producers(cast(list[ArrayAssignment], group), producers)
        else:
            yield group
        for statement in group:
            for view in statement.writes:
                for outdated in (view.buffer, *readers.pop(view.buffer, ())):
                    producers.pop(outdated, None)
            if isinstance(statement, ArrayAssignment) and _is_worth_recomputing(statement):
                producers[statement.target.buffer] = statement
                for view in statement.reads:
                    readers[view.buffer].append(statement.target.buffer)


def _is_worth_recomputing(assignment: ArrayAssignment) -> bool:
    is_large = assignment.target.buffer.size >= _MIN_BYTES
    return is_large and not assignment.combiner and elementwise_cost(assignment.function) == 1


def _is_small(operand: View, result: View) -> bool:
    return not operand.picked_rows and operand.buffer.size * _MIN_EXPANSION <= result.buffer.size


def _inline_producers(group: Sequence[ArrayAssignment], producers: Mapping[Buffer, ArrayAssignment]) -> list[Statement]:
    """Return the group with its own copy of each producer whose operands cost it little."""
    written = {statement.target for statement in group}
    loaded = dict.fromkeys(view for statement in group for view in statement.reads if view not in written)
    copies: dict[Source, ArrayAssignment] = {}
    for view in loaded:
        producer = producers.get(view.buffer)
        if producer and producer.target == view and all(x in loaded or _is_small(x, view) for x in producer.reads):
            copies[view] = replace(producer, target=View.fresh(view.shape, view.dtype))
    if not copies:
        return list(group)
    rewritten: list[Statement] = list(copies.values())
    for statement in group:
        sources = [copies[x].target if x in copies else x for x in statement.sources]
        rewritten.append(replace(statement, sources=sources))
    return rewritten
