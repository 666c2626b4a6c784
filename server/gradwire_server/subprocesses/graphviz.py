"""Draws a graph: Graphviz lays out its DOT source as SVG."""

import sys

from gradwire_engine.core.errors import GradwireError, LimitError
from gradwire_server.subprocesses import run_module

SVG = "image/svg+xml"

_MAX_LINES = 2500  # nodes and edges; past this, a layout takes minutes, and no one could read it
_IMPORT_ERROR = b"ImportError: "  # starts the script's output if Graphviz cannot be loaded


def render_svg(dot: str) -> str:
    if dot.count("\n") > _MAX_LINES:
        limit = f"the limit is {_MAX_LINES:,} nodes and edges"
        raise LimitError(f"the graph is too large to draw; {limit}, so draw the part around one node")
    output = run_module(__name__, dot.encode())
    if output is None:
        raise LimitError("Graphviz could not draw the graph; the log has more")
    if output.startswith(_IMPORT_ERROR):
        reason = output.removeprefix(_IMPORT_ERROR).decode()
        detail = f"the server cannot load Graphviz: {reason}; on Linux it needs expat, glib, X11, Xext and Xrender"
        raise GradwireError(detail, code="no_graphviz")
    return output[output.index(b"<svg") :].decode()


def _draw(dot: str) -> bytes:
    try:
        import pygraphviz
    except ImportError as error:
        return _IMPORT_ERROR + str(error).encode()
    svg: bytes = pygraphviz.AGraph(string=dot).draw(format="svg", prog="dot")
    return svg


if __name__ == "__main__":
    sys.stdout.buffer.write(_draw(sys.stdin.buffer.read().decode()))
