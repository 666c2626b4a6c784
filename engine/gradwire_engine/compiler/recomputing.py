"""A kernel works a cheap value out again, and does not load it, if it reads what the value was made from anyway.

A value that no one loads is then never stored, which saves both memory and the time to move it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import cast

from gradwire_engine.codegen.elementwise import cost
from gradwire_engine.compiler.statements import Assignment, Statement
from gradwire_engine.compiler.views import Buffer, Source, View

_LEAST_BYTES = 1 << 16


def recomputed(groups: Sequence[list[Statement]]) -> Iterator[list[Statement]]:
    cheap: dict[Buffer, Assignment] = {}
    for group in groups:
        yield _with_own_copies(cast(list[Assignment], group), cheap) if isinstance(group[0], Assignment) else group
        for statement in group:
            for view in statement.writes:
                cheap.pop(view.buffer, None)
            if isinstance(statement, Assignment) and _is_cheap(statement):
                cheap[statement.target.buffer] = statement


def _is_cheap(statement: Assignment) -> bool:
    return statement.target.buffer.size >= _LEAST_BYTES and not statement.combiner and cost(statement.function) == 1


def _with_own_copies(group: Sequence[Assignment], cheap: Mapping[Buffer, Assignment]) -> list[Statement]:
    written = {statement.target for statement in group}
    loaded = dict.fromkeys(view for statement in group for view in statement.reads if view not in written)
    makers: dict[Source, Assignment] = {
        view: replace(maker, target=View.fresh(view.shape, view.dtype))
        for view in loaded
        if (maker := cheap.get(view.buffer)) and maker.target == view and all(x in loaded for x in maker.reads)
    }
    if not makers:
        return list(group)
    return [
        *makers.values(),
        *(replace(s, sources=[makers[x].target if x in makers else x for x in s.sources]) for s in group),
    ]
