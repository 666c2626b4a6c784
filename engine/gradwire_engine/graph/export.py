"""A graph for people to read."""

from collections.abc import Iterator

from gradwire_engine.core.leaves import Leaf
from gradwire_engine.core.sizes import show
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.declarations import Declaration
from gradwire_engine.graph.graph import Graph


def as_text(graph: Graph) -> str:
    """A line for each tensor, inputs first."""
    return "".join(f"{name}: {_type(tensor)} = {text}\n" for name, tensor, text in _rows(graph))


def as_dot(graph: Graph) -> str:
    lines = ["digraph gradwire {", "  node [shape=box];"]
    for name, tensor, text in _rows(graph):
        style = ", shape=ellipse" if isinstance(tensor.node.op, Leaf) else ""
        lines.append(f"  {_quoted(name)} [label={_quoted(f'{name}: {_type(tensor)}', text)}{style}];")
        lines += [f"  {_quoted(source)} -> {_quoted(name)};" for source in _sources(tensor)]
    return "\n".join([*lines, "}\n"])


def op_of(graph: Graph) -> dict[str, str]:
    """The op that made each tensor, as it was declared."""
    ops = {declaration.name: declaration.op for declaration in graph.declarations}
    return {
        name: tensor.node.op.op if name in graph.leaves else ops[tensor.node.op.owner]
        for name, tensor in graph.tensors.items()
    }


def _rows(graph: Graph) -> Iterator[tuple[str, Tensor, str]]:
    declarations = {declaration.name: declaration for declaration in graph.declarations}
    for name, tensor in sorted(graph.tensors.items(), key=lambda item: item[1].node.serial):
        yield name, tensor, tensor.node.op.op if name in graph.leaves else _call(declarations[tensor.node.op.owner])


def _call(declaration: Declaration) -> str:
    if declaration.op == "formula":
        return " ".join(declaration.fields["expr"].split())
    attributes = [f"{key}={value!r}" for key, value in declaration.attributes.items() if key != "body"]
    return f"{declaration.op}({', '.join([*map(str, declaration.inputs), *attributes])})"


def _type(tensor: Tensor) -> str:
    return tensor.dtype + show(tensor.shape)


def _sources(tensor: Tensor) -> list[str]:
    """The named tensors that this one is computed from, through a formula's unnamed ones."""
    found, seen, pending = [], set(), list(reversed(tensor.node.inputs))
    while pending:
        if (source := pending.pop()) not in seen:
            seen.add(source)
            if source.name is None:
                pending.extend(reversed(source.node.inputs))
            else:
                found.append(source.name)
    return found


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'
