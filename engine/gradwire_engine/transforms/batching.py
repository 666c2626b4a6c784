"""Batching: a graph for one point becomes one for many, with one more leading axis on what depends on the point."""

from collections.abc import Mapping, Sequence

from gradwire_engine.core.tensor import Node, Tensor, ancestry


def dependents(outputs: Sequence[Tensor], variables: Sequence[Tensor]) -> list[Node]:
    """The nodes between the variables and the outputs."""
    oldest, reached, nodes = min((x.node.serial for x in variables), default=0), set(variables), []
    for node in ancestry(outputs, stop=lambda node: node.serial < oldest):
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
            nodes.append(node)
    return nodes


def batched(outputs: Sequence[Tensor], stacks: Mapping[Tensor, Tensor], size: int) -> list[Tensor | None]:
    """Each output for every row of the stacks; None if it is the same for all."""
    new = dict(stacks)
    for node in dependents(outputs, list(stacks)):
        if any(x in new for x in node.inputs):
            results = node.op.batched(node, [new.get(x) for x in node.inputs], size)
            new.update((y, result) for y, result in zip(node.outputs, results, strict=True) if result is not None)
    return [new.get(y) for y in outputs]
