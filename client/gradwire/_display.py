"""What notebooks show: HTML for sessions and fits, and a drawing of a tensor's graph."""

import base64
import math
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import SupportsFloat

import numpy as np

from gradwire_engine.core.errors import GradwireError
from gradwire_engine.core.tensor import Tensor
from gradwire_server.protocol.serialization import NameTable, PendingNodes
from gradwire_server.subprocesses.graphviz import SVG, render_svg

ERROR_DIGITS = 3
_MAX_DIGITS = 17  # enough to tell any two doubles apart


def format_estimate(value: SupportsFloat, error: float = 0) -> str:
    """Format a value down to the last printed digit of its error, or to 12 digits if it has no finite error."""
    number = float(value)
    if not (0 < error < math.inf and 0 < abs(number) < math.inf):
        return f"{np.float64(str(value)):.12g}"  # converted through text, so that a float32 gains no false digits
    digits = math.floor(math.log10(abs(number))) - math.floor(math.log10(error)) + ERROR_DIGITS
    return f"{number:#.{min(max(digits, 1), _MAX_DIGITS)}g}".replace(".e", "e").removesuffix(".")


def align_columns(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield a table's lines, with the first column flush left and the others flush right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    for name, *cells in rows:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()


def html_table(caption: str, rows: Sequence[Sequence[str]], notes: Iterable[str] = ()) -> str:
    """Return a table whose header is the first of `rows`, followed by a paragraph for each note."""
    head = _html_row("th", rows[0])
    body = "".join(_html_row("td", row) for row in rows[1:])
    paragraphs = "".join(f"<p>{escape(note)}</p>" for note in notes)
    return f"<p><b>{escape(caption)}</b></p><table><thead>{head}</thead><tbody>{body}</tbody></table>{paragraphs}"


def _html_row(tag: str, cells: Sequence[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"


def html_image(svg: str) -> str:
    source = f"data:{SVG};base64,{base64.b64encode(svg.encode()).decode()}"
    return f'<img alt="The graph" style="max-width: 100%" src="{source}">'


def _draw_tensor(tensor: Tensor) -> str | None:
    """Return the graph that computes a tensor as SVG. On None, a notebook shows the tensor's text instead."""
    from gradwire_engine.graph.export import to_dot  # imported late, because only notebooks need these
    from gradwire_engine.graph.graph import Graph

    try:
        return render_svg(to_dot(Graph(PendingNodes(NameTable(), [tensor]).json)))
    except GradwireError:  # the graph is too large or incomplete, or Graphviz is not installed
        return None


# The engine defines Tensor, but drawing needs the layers above it, so the client attaches the method.
Tensor._repr_svg_ = _draw_tensor  # type: ignore[attr-defined]
