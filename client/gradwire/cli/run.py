"""`gradwire run`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from gradwire._client import connect
from gradwire.cli.options import AnyServer, AsJson, Charset, Decimal, values
from gradwire.cli.reporting import show
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GraphError
from gradwire_server.protocol.codecs import JSON, decode
from gradwire_server.protocol.messages import SeededGraph
from gradwire_server.protocol.problems import UnreadableError


class _GraphFile(SeededGraph):
    """What `GET S/graph` gives, or a plain request to `/v1/evaluate`."""

    of: str | None = None
    wrt: list[str] | None = None
    outputs: list[str] | None = None
    inputs: dict[str, Any] | None = None
    cotangent: Any = None


def run(
    graph: Annotated[Path, typer.Argument(help="A JSON file: a list of nodes, or an object with nodes.")],
    output: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="A node to compute.", show_default="the last")
    ] = None,
    of: Annotated[str | None, typer.Option(metavar="NODE", help="A node to differentiate.")] = None,
    wrt: Annotated[
        list[str] | None, typer.Option(metavar="NODE", help="By this.", show_default="the parameters")
    ] = None,
    given: Annotated[list[str] | None, typer.Option("--input", metavar="NAME=VALUE", help="A leaf's value.")] = None,
    data: Annotated[list[Path] | None, typer.Option(help="Leaves' values: a CSV, .npz or safetensors file.")] = None,
    decimal: Decimal = None,
    charset: Charset = None,
    url: AnyServer = None,
    as_json: AsJson = False,
) -> None:
    """Compute a graph's values, and with --of its gradients. It needs no server."""
    file = _read(graph)
    of, wrt, outputs = of or file.of, wrt or file.wrt, output or file.outputs or []
    inputs = (file.inputs or {}) | values("--input", given)
    if wrt and not of:
        raise GraphError("--wrt needs --of, the node to differentiate")
    with connect(url) as client, client.session(file.nodes, dtype=file.dtype, seed=file.seed, durable=False) as session:
        for path in data or ():
            session.upload(path, decimal=decimal, charset=charset)
        if of:
            result = session.backward(of, wrt, cotangent=file.cotangent, outputs=outputs, inputs=inputs)
            found = {"values": result.values, "gradients": result.gradients}
        else:
            found = {"values": session.forward(outputs or file.nodes[-1]["name"], inputs=inputs).values}
    slopes = {f"d {of} / d {name}": x for name, x in found.get("gradients", {}).items()}
    show(found, _text({**found["values"], **slopes}), as_json)


def _read(path: Path) -> _GraphFile:
    try:
        content = decode(path.read_bytes(), JSON)
    except UnreadableError as error:
        raise UnreadableError(error.detail.replace("the body", str(path))) from None
    file = _GraphFile.read({"nodes": content} if isinstance(content, list) else content)
    if not file.nodes:
        raise GraphError(f"{path} has no nodes")
    return file


def _text(arrays: Mapping[str, Array]) -> str:
    return "\n".join(
        f"{name} = {np.array2string(x, separator=', ', prefix=f'{name} = ')}" for name, x in arrays.items()
    )
