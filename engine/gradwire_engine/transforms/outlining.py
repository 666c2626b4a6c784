"""Expands the layers of a deep network as calls of one function, so that each new size compiles one layer and not all.

An imported graph does not say where its layers are. They show as a run of nodes in which the calls repeat with a fixed
period. A derivative of a call would compute the layer twice, so this serves only programs that take none.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from gradwire_engine.core.operation import RecordedCall, RecordedOp
from gradwire_engine.core.scope import current_scope, use_scope
from gradwire_engine.core.tensor import Node, Tensor, toposort
from gradwire_engine.primitives.function import Function, trace, types_of
from gradwire_engine.primitives.reduction import MatMul
from gradwire_engine.transforms.calls import Call
from gradwire_engine.transforms.expansion import expand

_MIN_PERIOD, _MIN_LAYERS = 12, 3
_PERIODS_TRIED = 8


class _Layer(NamedTuple):
    inputs: list[Tensor]
    values: list[Tensor]
    wiring: list[Hashable]
    """For each input of each node: a number's fingerprint, a position among the values, or ~ one among the inputs."""
    numbers: list[Node]


def expand_layers(tensors: Sequence[Tensor]) -> None:
    """Expand the repeated layers among the nodes that these tensors need, if there are any. `expand` does the rest."""
    expanded = current_scope().expanded
    nodes = toposort(tensors, stop=lambda node: node.outputs[0] in expanded)
    if any(op.variables or op.branches for op in (node.op_as(RecordedOp) for node in nodes)):
        return
    nodes = [node for node in nodes if not _is_number(node)]
    first, end, period = _find_repeats([_fingerprint(node) for node in nodes])
    if end - first < _MIN_LAYERS * period:
        return
    last_use = {x: k for k, node in enumerate(nodes) for x in node.inputs} | dict.fromkeys(tensors, len(nodes))

    def passed_on(start: int) -> list[bool]:
        return [last_use.get(y, 0) >= start + period for node in nodes[start : start + period] for y in node.outputs]

    # A run seldom ends where a layer does. Of the places to cut it, the best is the one that the fewest values cross.
    first = min(range(first, first + (end - first) % period + 1), key=lambda start: sum(passed_on(start)))
    starts = range(first, end - period + 1, period)
    layers = [_describe(nodes[start : start + period]) for start in starts]
    results = np.flatnonzero(np.any([passed_on(start) for start in starts], axis=0)).tolist()
    if not (function := _trace_layer(layers[0], results)):
        return
    for layer in layers:
        arguments = expand(layer.inputs)
        if layer.wiring == layers[0].wiring and types_of(arguments) == function.parameters:
            expanded.update(zip([layer.values[k] for k in results], Call(function).apply(*arguments), strict=True))


def _fingerprint(node: Node) -> Hashable:
    return (node.op.fingerprint, types_of(node.outputs)) if isinstance(node.op, RecordedCall) else node


def _is_number(node: Node) -> bool:
    """Layers may share the node of a number such as an exponent. The function gets a copy, which it can fold."""
    return not node.inputs and isinstance(node.op, RecordedCall) and [y.shape for y in node.outputs] == [()]


def _find_repeats(fingerprints: Sequence[Hashable]) -> tuple[int, int, int]:
    """Return the start, the end and the period of the run in which the most fingerprints repeat an earlier one."""
    numbers: dict[Hashable, int] = {}
    codes = np.array([numbers.setdefault(fingerprint, len(numbers)) for fingerprint in fingerprints])
    order = np.argsort(codes, kind="stable")
    distances = Counter(np.diff(order)[np.diff(codes[order]) == 0].tolist())
    best = 0, 0, _MIN_PERIOD
    for period in [distance for distance, _ in distances.most_common() if distance >= _MIN_PERIOD][:_PERIODS_TRIED]:
        breaks = np.flatnonzero(np.r_[True, codes[period:] != codes[:-period], True])
        longest = np.diff(breaks).argmax()
        found = int(breaks[longest]), int(breaks[longest + 1]) - 1 + period, period
        best = max(best, found, key=lambda run: run[1] - run[0] - run[2])
    return best


def _describe(nodes: Sequence[Node]) -> _Layer:
    own = {y: k for k, y in enumerate(y for node in nodes for y in node.outputs)}
    outer: dict[Tensor, int] = {}
    used = [x for node in nodes for x in node.inputs]
    numbers = {x.node: _fingerprint(x.node) for x in used if x not in own and _is_number(x.node)}
    wiring = [own[x] if x in own else numbers.get(x.node) or outer.setdefault(x, ~len(outer)) for x in used]
    return _Layer(list(outer), list(own), wiring, list(numbers))


def _trace_layer(layer: _Layer, results: Sequence[int]) -> Function | None:
    """Return None for a layer that is better fused with its neighbours, or that cannot stand for the others.

    Random draws and the messages of failures belong to one node, and running statistics to one parameter.
    """
    types = types_of(expand(layer.inputs))
    inner = current_scope().enter_body()

    def build(*variables: Tensor) -> list[Tensor]:
        inner.expanded.update(zip(layer.inputs, variables, strict=True))
        with use_scope(inner):
            inner.expanded.update((node.outputs[0], node.op_as(RecordedOp).expand()[0]) for node in layer.numbers)
            return expand([layer.values[k] for k in results])

    function, captured = trace(build, types, hoist="none")
    has_products = any(isinstance(equation.op, MatMul) for equation in function.equations)
    return function if has_products and not (captured or function.can_fail or inner.own_updates) else None
