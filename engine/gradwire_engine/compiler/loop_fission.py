"""Moves slow functions of scalars out of a loop, unless its carries depend on them in turn.

In the loop, a logarithm or a division of one number uses one lane of a vector. Before the loop or after it, the same
function takes the numbers of all iterations, and fills the vectors.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from gradwire_engine.codegen.elementwise import DIVISION_COST, elementwise_cost
from gradwire_engine.core.sizes import concrete_shape
from gradwire_engine.core.tensor import Node, Tensor, toposort
from gradwire_engine.primitives.base import new_variable
from gradwire_engine.primitives.elementwise import Cast, Elementwise
from gradwire_engine.primitives.function import close
from gradwire_engine.primitives.layout import Assemble, Broadcast, Permute, Reshape, Window
from gradwire_engine.primitives.reduction import Reduce
from gradwire_engine.transforms.batching import dependents, inline_batched
from gradwire_engine.transforms.loops import Carry, Scan, build_scan

_MIN_LENGTH, _MAX_LENGTH = 64, 1 << 18
_MAX_MOVED_ELEMENTS = 4  # of one value in one iteration
_MOVABLE = Elementwise | Cast | Reshape | Permute | Broadcast | Window | Assemble | Reduce


def split_loop(loop: Scan, inputs: Sequence[Tensor]) -> list[Tensor] | None:
    """Return the results of an equal graph with a lighter loop, or None if there is nothing to move."""
    length = int(loop.length)
    has_slow_scalars = any(_is_slow(op, types[0][0]) for op, _, types in loop.body.equations if types)
    if not (loop.carry_count and _MIN_LENGTH <= length <= _MAX_LENGTH and has_slow_scalars):
        return None
    initial, sequences, invariants = loop.split(inputs)
    carried = [new_variable(x) for x in initial]
    sliced = {new_variable(x, sliced=True): x for x in sequences}
    results = loop.body(*carried, *sliced, *invariants)
    next_values, collected = results[: len(carried)], results[len(carried) :]

    body, on_carries = dependents(results, [*carried, *sliced]), set(dependents(results, carried))
    slow = [node for node in body if _is_slow(node.op, node.outputs[0].shape)]
    recurrence = set(dependents(next_values, [*carried, *sliced]))
    early = _if_movable(_ancestors([node for node in slow if node not in on_carries], set(body)))
    late = _if_movable(_descendants([node for node in slow if node in on_carries and node not in recurrence], body))
    if not (early or late):
        return None

    used_later = [x for node in body if node not in early for x in node.inputs] + results
    hoisted = [x for x in dict.fromkeys(used_later) if x.node in early]
    known = sliced | dict(zip(hoisted, _for_all_iterations(hoisted, sliced, length), strict=True))
    varying = {*carried, *(y for node in body for y in node.outputs)}
    needed = [*(x for node in body if node in late for x in node.inputs if x in varying), *collected]
    kept = [x for x in dict.fromkeys(needed) if x.node not in late and x not in known]
    carries = list(map(Carry, carried, initial, next_values))
    finals, stacked = build_scan(carries, known, kept, length, loop.reverse, differentiable=False)
    known |= zip(kept, stacked, strict=True)
    return [*finals, *_for_all_iterations(collected, known, length)]


def _is_slow(op: object, shape: Sequence[object]) -> bool:
    return (
        isinstance(op, Elementwise) and all(size == 1 for size in shape) and elementwise_cost(op.name) >= DIVISION_COST
    )


def _ancestors(nodes: Sequence[Node], among: Collection[Node]) -> set[Node]:
    return set(toposort([node.outputs[0] for node in nodes], stop=lambda node: node not in among))


def _descendants(nodes: Sequence[Node], ordered: Sequence[Node]) -> set[Node]:
    found = set(nodes)
    for node in ordered:
        if any(x.node in found for x in node.inputs):
            found.add(node)
    return found


def _if_movable(nodes: set[Node]) -> set[Node]:
    """Return the nodes if all can move, and otherwise none. Each value that moves is stored for every iteration."""
    is_small = all(math.prod(concrete_shape(node.outputs[0].shape)) <= _MAX_MOVED_ELEMENTS for node in nodes)
    return nodes if is_small and all(isinstance(node.op, _MOVABLE) for node in nodes) else set()


def _for_all_iterations(values: Sequence[Tensor], stacked: Mapping[Tensor, Tensor], length: int) -> list[Tensor]:
    """Compute values of the body from others, which are given for all iterations."""
    function, captured = close(list(stacked), values)
    batches = [*stacked.values(), *[None] * len(captured)]
    return inline_batched(function, [*stacked, *captured], batches, length, [True] * len(values))
