"""The commands that manage a server's sessions: `sessions`, `delete`, `save` and `load`."""

from collections.abc import Sequence
from pathlib import Path

import click

from gradwire._client import connect
from gradwire.cli.options import PATH, json_option, url_option
from gradwire.cli.output import print_result, report_errors
from gradwire_engine.core.errors import GraphError, unknown_name_error


@click.command()
@url_option
@json_option
@report_errors
def sessions(url: str, as_json: bool) -> None:
    """List a server's sessions."""
    with connect(url) as client:
        summaries = client.sessions()
    rows = [(s.id, s.version, s.steps, s.dtype, s.job or "", ", ".join(s.models or ())) for s in summaries]
    text = _format_table([("id", "version", "steps", "dtype", "job", "models"), *rows]) if rows else "no sessions"
    print_result({"sessions": summaries}, text, as_json)


@click.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@url_option
@json_option
@report_errors
def delete(ids: Sequence[str], url: str, as_json: bool) -> None:
    """Delete sessions. If one of them does not exist, none is deleted."""
    with connect(url) as client:
        known = [summary.id for summary in client.sessions()]  # `attach` would fail on a damaged session
        if unknown := set(ids) - set(known):
            raise unknown_name_error("session", min(unknown), known)
        for session_id in dict.fromkeys(ids):
            client.delete(session_id)
    print_result({"deleted": list(ids)}, "", as_json)


@click.command()
@click.argument("session_id", metavar="ID")
@click.argument("file", type=PATH)
@click.option("--output", "outputs", metavar="NODE", multiple=True, help="A node that the ONNX model computes.")
@url_option
@json_option
@report_errors
def save(session_id: str, file: Path, outputs: Sequence[str], url: str, as_json: bool) -> None:
    """Save a session as a checkpoint, which is a safetensors file, or as an ONNX model if FILE ends in .onnx."""
    is_onnx = file.suffix.lower() == ".onnx"
    if outputs and not is_onnx:
        raise GraphError("--output is for an .onnx file")
    with connect(url) as client:
        if is_onnx:
            client.attach(session_id).export(file, outputs)
        else:
            client.attach(session_id).save(file)
    print_result({"id": session_id, "file": str(file)}, "", as_json)


@click.command()
@click.argument("file", type=PATH)
@click.option("--id", "session_id", show_default="a random one", help="The new session's id.")
@click.option("--trainable", metavar="NAMES", help="An ONNX model's parameters to train, such as 'head.*,bias'.")
@url_option
@json_option
@report_errors
def load(file: Path, session_id: str | None, trainable: str | None, url: str, as_json: bool) -> None:
    """Open a session from a checkpoint or an .onnx file, and print its id."""
    with connect(url) as client:
        session = client.load(file, id=session_id, trainable=trainable)
    print_result({"id": session.id}, session.id, as_json)


def _format_table(rows: Sequence[Sequence[object]]) -> str:
    """Align rows in columns, two spaces apart."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
