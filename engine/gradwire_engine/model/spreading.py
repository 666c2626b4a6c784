"""A large batch of points, spread over a crew."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from gradwire_engine.core.allowance import take_time
from gradwire_engine.core.dtypes import Array
from gradwire_engine.model.slots import Slot
from gradwire_engine.model.tracing import Query
from gradwire_engine.runtime.crew import Crew

if TYPE_CHECKING:
    from gradwire_engine.model.model import Answer, Context, Model

_Call: TypeAlias = "tuple[Context, Mapping[Slot, Array]]"

_WORTHWHILE_SECONDS = 0.25
_SAMPLE = 32  # one point in this many is timed


def spread(model: Model, crew: Crew, query: Query, call: _Call, stacks: Mapping[Slot, Array]) -> Answer | None:
    """None if it is quicker done here."""
    points = max(map(len, stacks.values()))
    if points < 2:
        return None
    sample = _points(call, stacks, 0, math.ceil(points / _SAMPLE))
    timing = (program := model.recent_program(query, *sample)).timing
    if timing.least == math.inf:
        take_time()
        program.run(model.arrays(program, *sample), model.team)
    if timing.least * min(points, _SAMPLE) < _WORTHWHILE_SECONDS:
        return None
    take_time()
    if (count := min(crew.size, points)) < 2:
        return None
    ends = itertools.pairwise(points * k // count for k in range(count + 1))
    answers = list(crew.map(_answer, crew.sent(model), query, [_points(call, stacks, *pair) for pair in ends]))
    for part, arrays in answers[0].items():
        arrays.update({name: np.concatenate([answer[part][name] for answer in answers]) for name in arrays})
    return answers[0]


def _points(call: _Call, stacks: Mapping[Slot, Array], start: int, stop: int) -> _Call:
    context, extras = call
    inputs = {slot.name: x[start:stop] for slot, x in stacks.items() if slot.source == "given"}
    tangents = {slot: x[start:stop] for slot, x in stacks.items() if slot.source != "given"}
    return context._replace(inputs={**context.inputs, **inputs}), {**extras, **tangents}


def _answer(model: Model, query: Query, call: _Call) -> Answer:
    return model.run(query, *call)
