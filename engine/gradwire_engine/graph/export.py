"""Prints a graph for people to read, as text or in Graphviz's DOT language."""

import textwrap
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gradwire_engine.core.leaves import Leaf
from gradwire_engine.core.operation import RecordedOp
from gradwire_engine.core.sizes import format_shape
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.graph.bodies import BodyDeclaration
from gradwire_engine.graph.declarations import Declaration
from gradwire_engine.graph.functions import FunctionDeclaration
from gradwire_engine.graph.graph import Graph

_DOT_STYLE = (
    "graph [bgcolor=transparent, nodesep=0.2, ranksep=0.3]",
    'node [shape=box, style="rounded,filled", fixedsize=true, fontname=monospace, fontsize=11, color="#8b93a7"]',
    'edge [color="#8b93a7", arrowsize=0.6]',
)
_LEAF_FILLS = {"input": "#dcf3e8", "parameter": "#e2e8ff", "constant": "#f0f0f2"}
_COMPUTED_FILL, _BODY_FILL = "#ffffff", "#fdf3dc"
_LABEL_COLUMNS, _BODY_COLUMNS = 26, 48
_MAX_BODY_LINES = 12
_MAX_NEAREST, _MAX_INDIRECT_NEIGHBOURS = 16, 5
_DASHED, _HEAVY = " [style=dashed]", " [weight=8]"  # Heavy edges keep computed nodes in a line.

# The sizes of a label's font and of the padding around it are in points. DOT wants a box's size in inches.
_CHARACTER_WIDTH, _LINE_HEIGHT = 6.7, 13.2
_PADDING_WIDTH, _PADDING_HEIGHT = 20, 10
_POINTS_PER_INCH = 72


class _Row(NamedTuple):
    name: str
    tensor: Tensor
    definition: str
    """The kind of leaf, or the formula or call that computes the tensor."""


class _Edge(NamedTuple):
    source: str
    target: str
    style: str


def to_text(graph: Graph) -> str:
    """Return each function and loop with its body, and then a line for each tensor, inputs first."""
    lines = [line for declaration in _with_bodies(graph) for line in _format_node(declaration)]
    lines += [f"{name}: {_format_type(tensor)} = {definition}" for name, tensor, definition in _rows(graph)]
    return "".join(f"{line}\n" for line in lines)


def to_dot(graph: Graph, around: str | None = None) -> str:
    """Return DOT source for the graph, or for the nodes nearest to one. A dashed box has neighbours that are left out.

    Each box has a fixed size, so that the layout does not depend on the installed fonts.
    """
    declarations = {declaration.name: declaration for declaration in graph.declarations}
    bodies, rows = _with_bodies(graph), list(_rows(graph))
    edges = list(_edges(graph, declarations, rows))
    shown = None if around is None else _nearest(str(graph[around].name), edges)
    cut = {end for edge in edges if shown and (edge.source in shown) != (edge.target in shown) for end in edge[:2]}
    lines = ["digraph gradwire {", *(f"  {setting};" for setting in _DOT_STYLE)]

    def add_box(name: str, label: Sequence[str], fill: str) -> None:
        width = (max(map(_columns, label)) * _CHARACTER_WIDTH + _PADDING_WIDTH) / _POINTS_PER_INCH
        height = (len(label) * _LINE_HEIGHT + _PADDING_HEIGHT) / _POINTS_PER_INCH
        style = f'width={width:.2f}, height={height:.2f}, fillcolor="{fill}"'
        style += ', style="rounded,filled,dashed"' * (name in cut) + ", penwidth=3" * (name == around)
        lines.append(f"  {_dot_string(name)} [label={_dot_string(*label)}, {style}];")

    for declaration in bodies:
        if shown is None or declaration.name in shown:
            label = [textwrap.shorten(line, _BODY_COLUMNS, placeholder=" ...") for line in _format_node(declaration)]
            label[_MAX_BODY_LINES:] = ["..."] if len(label) > _MAX_BODY_LINES else []
            add_box(declaration.name, label, _BODY_FILL)
    for name, tensor, definition in rows:
        if shown is None or name in shown:
            wrapped = textwrap.wrap(definition, _LABEL_COLUMNS, max_lines=4, placeholder=" ...")
            label = [*textwrap.wrap(name, _BODY_COLUMNS), _format_type(tensor), *wrapped]
            add_box(name, label, _LEAF_FILLS.get(definition, _COMPUTED_FILL))
    for source, target, style in edges:
        if shown is None or (source in shown and target in shown):
            lines.append(f"  {_dot_string(source)} -> {_dot_string(target)}{style};")
    return "\n".join([*lines, "}\n"])


def _edges(graph: Graph, declarations: Mapping[str, Declaration], rows: Iterable[_Row]) -> Iterator[_Edge]:
    def calls(declaration: Declaration, target: str) -> Iterator[_Edge]:
        called = (name for name in dict.fromkeys(declaration.op_spellings()) if name in graph.functions)
        return (_Edge(name, target, _DASHED) for name in called)

    for declaration in _with_bodies(graph):
        yield from calls(declaration, declaration.name)
    for name, tensor, _ in rows:
        if name not in graph.leaves:
            declaration = declarations[str(tensor.node.op_as(RecordedOp).node_name)]
            if isinstance(declaration, BodyDeclaration):
                yield _Edge(declaration.name, name, _DASHED)
            else:
                yield from calls(declaration, name)
        for source in _named_inputs(tensor):
            yield _Edge(source, name, "" if source in graph.leaves else _HEAVY)


def _nearest(centre: str, edges: Iterable[_Edge]) -> set[str]:
    """Return the first boxes of a breadth-first search. A box that many others use adds only a few of them."""
    neighbours = defaultdict[str, list[str]](list)
    for source, target, _ in edges:
        neighbours[source].append(target)
        neighbours[target].append(source)
    found = [centre]
    for name in found:
        limit = _MAX_NEAREST if name == centre else _MAX_INDIRECT_NEIGHBOURS
        found += [x for x in dict.fromkeys(neighbours[name][:limit]) if x not in found][: _MAX_NEAREST - len(found)]
    return set(found)


def _columns(text: str) -> int:
    """Return the width of a text in a monospaced font, where an East Asian character takes two columns."""
    return sum(1 + (unicodedata.east_asian_width(character) in "WF") for character in text)


def _with_bodies(graph: Graph) -> list[Declaration]:
    return [declaration for declaration in graph.declarations if isinstance(declaration, BodyDeclaration)]


def _format_node(declaration: Declaration) -> list[str]:
    """Return a line for the node, and an indented one for each node of its body."""
    if isinstance(declaration, FunctionDeclaration):
        function = declaration.function
        rule = f", with jvp {function.jvp}" if function.jvp else ""
        head = " ".join(
            f"{declaration.name}({', '.join(function.args)}) = {function.expr or function.result}{rule}".split()
        )
    else:
        head = f"{declaration.name} = {_format_call(declaration)}"
    return [head, *(f"  {line}" for inner in declaration.body for line in _format_node(inner))]


def _rows(graph: Graph) -> Iterator[_Row]:
    declarations = {declaration.name: declaration for declaration in graph.declarations}
    for name, tensor in sorted(graph.tensors.items(), key=lambda item: item[1].node.serial):
        if name in graph.leaves:
            yield _Row(name, tensor, tensor.node.op_as(Leaf).op_name)
        else:
            yield _Row(name, tensor, _format_call(declarations[str(tensor.node.op_as(RecordedOp).node_name)]))


def _format_call(declaration: Declaration) -> str:
    if declaration.op == "formula":
        return " ".join(declaration.fields["expr"].split())
    attributes = [f"{key}={value!r}" for key, value in declaration.attributes.items() if key not in ("body", "value")]
    return f"{declaration.op}({', '.join([*map(str, declaration.inputs), *attributes])})"


def _format_type(tensor: Tensor) -> str:
    return tensor.dtype + format_shape(tensor.shape)


def _named_inputs(tensor: Tensor) -> list[str]:
    """Return the nearest named tensors that this one is computed from, looking through a formula's unnamed ones."""
    names: list[str] = []
    seen: set[Tensor] = set()
    pending = list(reversed(tensor.node.inputs))
    while pending:
        source = pending.pop()
        if source in seen:
            continue
        seen.add(source)
        if source.name is None:
            pending.extend(reversed(source.node.inputs))
        else:
            names.append(source.name)
    return names


def _dot_string(*lines: str) -> str:
    return '"' + "\\n".join(line.replace("\\", "\\\\").replace('"', '\\"') for line in lines) + '"'
