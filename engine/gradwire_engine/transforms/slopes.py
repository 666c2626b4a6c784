"""Derivatives of high order of a function that works element by element.

Each reverse pass triples a graph, and little of what it adds can be merged. In forward mode a derivative of any order
consists of products of the same few lower ones. If each of those is built once, the graph grows only as a polynomial.
"""

from collections.abc import Hashable, Iterable, Sequence

from gradwire_engine.core.tensor import Node, Tensor, next_serial, toposort
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives.base import Placeholder
from gradwire_engine.primitives.function import types_of
from gradwire_engine.primitives.layout import Reshape, full
from gradwire_engine.primitives.reduction import Reduce
from gradwire_engine.transforms.batching import dependents
from gradwire_engine.transforms.forward import push_forward

_COMMUTATIVE = (e.add, e.multiply, e.chain)


def elementwise_slopes(y: Tensor, x: Tensor, variables: Iterable[Tensor]) -> Tensor | None:
    """Return the gradient of `sum(y)` by `x`, or None unless `y` is itself a derivative and element-wise in `x`.

    `variables` are the tensors that a later derivative may be taken by. Those must gain no further use.
    """
    while y is not x and (isinstance(op := y.node.op, Reshape) or (isinstance(op, Reduce) and op.combiner == "add")):
        y = y.node.inputs[0]
    nodes = dependents([y], [x])
    is_elementwise = all(isinstance(node.op, e.Elementwise) and node.outputs[0].shape == x.shape for node in nodes)
    if not (is_elementwise and any(node.op in (e.chain, e.chain_divide) for node in nodes)):
        return None
    since = next_serial()
    (slopes,) = push_forward([y], {x: full(x.shape, 1, x.dtype)}).tangents
    return None if slopes is None else _merge_new_nodes(slopes, y, x.node.serial, since, set(variables))


def _merge_new_nodes(result: Tensor, y: Tensor, oldest: int, since: int, variables: set[Tensor]) -> Tensor:
    """Rebuild the nodes from the serial `since` on, but in place of each use an equal one if there is any."""
    known: dict[Hashable, Tensor] = {}
    merged: dict[Tensor, Tensor] = {}
    for node in toposort([y, result], stop=lambda node: node.serial < oldest):
        output = node.outputs[0]
        if output in variables or node.op is e.identity or isinstance(node.op, Placeholder) or len(node.outputs) > 1:
            continue
        inputs = [merged.get(x, x) for x in node.inputs]
        key = _identify(node, inputs)
        if key not in known:
            is_kept = node.serial < since or merged.keys().isdisjoint(node.inputs)
            known[key] = output if is_kept else Node(node.op, inputs, types_of(node.outputs)).outputs[0]
        if known[key] is not output:
            merged[output] = known[key]
    return merged.get(result, result)


def _identify(node: Node, inputs: Sequence[Tensor]) -> Hashable:
    ids = list(map(id, inputs))
    return node.op, *(sorted(ids) if node.op in _COMMUTATIVE else ids)
