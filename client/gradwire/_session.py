"""The client's handle on a session: a graph on the server, with its tensors, its optimizer and its jobs."""

import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal, Self, Unpack
from urllib.parse import quote

from numpy.typing import ArrayLike

from gradwire._calls import Awaiting, Blocking, remote_call
from gradwire._derivatives import DerivativeCalls
from gradwire._display import html_image, html_table
from gradwire._jobs import AsyncJob, Job
from gradwire._model_files import check_not_folder, read_model_file, write_atomically
from gradwire._options import (
    CallOptions,
    NewSessionOptions,
    Nodes,
    ReadOptions,
    Refs,
)
from gradwire._requests import as_list, flatten_nodes
from gradwire._results import Arrays, Backward, Forward, emit_warnings
from gradwire._session_optimization import J, OptimizationCalls
from gradwire._session_tensors import TensorCalls
from gradwire_engine.core.errors import GradwireError, unknown_name_error
from gradwire_engine.core.sizes import format_shape
from gradwire_engine.core.tensor import Tensor
from gradwire_server.protocol.messages import SessionInfo
from gradwire_server.protocol.serialization import NameTable, PendingNodes, Ref

_MAX_LEAVES_SHOWN = 30


class BaseSession(TensorCalls, OptimizationCalls[J], DerivativeCalls):
    """The calls of `Session` and `AsyncSession`."""

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id} at {self._transport.url}>"

    def _repr_html_(self) -> str:
        leaves = [(name, node) for name, node in self._table.nodes.items() if node.op in ("input", "parameter")]
        rows = [
            (name, node.op, node.dtype + format_shape(["?" if size is None else size for size in node.shape]))
            for name, node in leaves[:_MAX_LEAVES_SHOWN]
        ]
        notes = [f"and {len(leaves) - len(rows)} more"] if len(leaves) > len(rows) else []
        return html_table(f"Session {self.id} at {self._transport.url}", [("leaf", "kind", "type"), *rows], notes)

    # The graph

    def __getitem__(self, name: str) -> Tensor:
        """Return a tensor that stands for one of the session's nodes, to use in further expressions."""
        if name not in self._table.nodes:
            raise unknown_name_error("node", name, self._table.nodes)
        return self._table.make_placeholder(name)

    def name_of(self, tensor: Tensor) -> str:
        """Return the name that a tensor has in this session, such as "relu_1"."""
        return self._table.name_of(tensor)

    @remote_call
    async def add(self, *nodes: Nodes) -> None:
        """Add tensors or JSON nodes to the graph. If one is rejected, none is added."""
        await self._add_missing(flatten_nodes(nodes))

    @remote_call
    async def replace(self, *nodes: Nodes) -> None:
        """Replace nodes by JSON nodes or named tensors of the same names. Every tensor that still fits is kept."""
        async with self._transport.lock():
            pending = PendingNodes(self._table, flatten_nodes(nodes))
            reply = await self._transport.send("PUT", f"{self._path}/nodes", {"nodes": pending.json})
            self._table.replace_description(SessionInfo.read(reply))
            self._table.commit(pending)
        emit_warnings(reply, UserWarning)

    @remote_call
    async def remove(self, node: Ref) -> None:
        """Remove a node that no other uses."""
        route = f"{self._path}/nodes/{quote(self._table.name_of(node), safe='')}"
        async with self._transport.lock():
            self._table.replace_description(SessionInfo.read(await self._transport.send("DELETE", route)))

    @remote_call
    async def graph(self) -> dict[str, Any]:
        """Return the graph as it was declared. Its "nodes" are JSON nodes, whose arrays are in the packed form."""
        return dict(await self._transport.send("GET", f"{self._path}/graph"))

    @remote_call
    async def draw(self, format: Literal["text", "dot", "svg"] = "text", *, around: Ref | None = None) -> str:
        """Return the graph as plain text, as Graphviz source, or as an SVG drawing, perhaps only `around` one node."""
        query = {"format": format} | ({} if around is None else {"around": self._table.name_of(around)})
        return str(await self._transport.send("GET", f"{self._path}/graph", query=query))

    # Values and gradients

    @remote_call
    async def forward(self, outputs: Refs, *, keep: bool = False, **options: Unpack[ReadOptions]) -> Forward:
        """Compute the values of `outputs`. With `keep`, the result has a `tape` that `backward` can use."""
        reply = await self._request("POST", "forward", outputs=as_list(outputs), keep=keep, **options)
        return Forward(Arrays(reply["values"], self._table.name_of), reply.get("tape"))

    @remote_call
    async def backward(
        self,
        of: Ref,
        wrt: Refs | None = None,
        *,
        cotangent: ArrayLike | None = None,
        outputs: Refs = (),
        tape: str | None = None,
        accumulate: bool = False,
        **options: Unpack[ReadOptions],
    ) -> Backward:
        """Compute the value of a node and its gradients.

        Args:
            of: The node to differentiate.
            wrt: The float nodes to differentiate with respect to. Default: the trainable parameters.
            cotangent: A weight for each element of `of`. It is required unless `of` is a single number.
            outputs: Other nodes to compute in the same pass.
            tape: The tape of a `forward` call, to reuse its inputs, parameter values, mode and random draws.
            accumulate: Add the parameters' gradients to those that the session holds for the next `step`.
        """
        fields = {"of": of, "wrt": as_list(wrt), "cotangent": cotangent, "outputs": as_list(outputs)}
        reply = await self._request("POST", "backward", **fields, tape=tape, accumulate=accumulate, **options)
        return Backward.of(reply, of, self._table.name_of)

    async def _compute(self, route: str, **fields: Any) -> tuple[Any, NameTable]:
        return await self._request("POST", route, **fields), self._table

    @remote_call
    async def profile(self, of: Ref, wrt: Refs = (), **options: Unpack[CallOptions]) -> dict[str, float]:
        """Return the seconds that each node takes by itself, the slowest first, with its gradient by any `wrt`."""
        if variables := as_list(wrt):
            reply = await self._request("POST", "backward", of=of, wrt=variables, cotangent=1, profile=True, **options)
        else:
            reply = await self._request("POST", "forward", outputs=[of], profile=True, **options)
        return dict(reply["profile"])

    @remote_call
    async def gradients(self) -> Arrays:
        """Return the gradients that `backward(..., accumulate=True)` has accumulated."""
        reply = await self._transport.send("GET", f"{self._path}/gradients")
        return Arrays(reply["gradients"], self._table.name_of)

    @remote_call
    async def clear_gradients(self) -> None:
        """Discard the accumulated gradients."""
        await self._transport.send("DELETE", f"{self._path}/gradients")

    # The session as a whole

    @remote_call
    async def publish(self, name: str, inputs: Refs, outputs: Refs) -> str:
        """Serve `outputs` as a function of `inputs` to UM-Bridge clients, and return the URL for them."""
        await self._add_missing([*(as_list(inputs) or ()), *(as_list(outputs) or ())])  # all of them, or none
        signature = {"inputs": await self._resolve_names(inputs), "outputs": await self._resolve_names(outputs)}
        reply = await self._transport.send("PUT", f"{self._path}/models/{quote(name, safe='')}", signature)
        return str(reply["url"])

    @remote_call
    async def withdraw(self, name: str) -> None:
        """Stop serving a model that `publish` made, and revoke its URL."""
        await self._transport.send("DELETE", f"{self._path}/models/{quote(name, safe='')}")

    @remote_call
    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint, a safetensors file for `client.load`. An existing file is replaced atomically."""
        check_not_folder(path)
        write_atomically(path, await self._transport.send("GET", f"{self._path}/checkpoint"))

    @remote_call
    async def export(
        self, path: str | os.PathLike[str], outputs: Refs | None = None, *, sizes: Mapping[str, int] = {}
    ) -> None:
        """Write an ONNX model with the session's present values.

        Args:
            path: The file to write.
            outputs: The nodes that the model computes. Default: those that no other node uses.
            sizes: Named sizes to fix. The others stay free.
        """
        check_not_folder(path)
        query = {"format": "onnx", "sizes": ",".join(f"{name}:{size}" for name, size in sizes.items())}
        nodes = as_list(outputs) or []
        await self._add_missing(nodes)
        # A layer's node has the layer's name, but the file's users expect the name that the result was given.
        query["outputs"] = ",".join(x if isinstance(x, str) else x.name or self.name_of(x) for x in nodes)
        write_atomically(path, await self._transport.send("GET", f"{self._path}/graph", query=query))

    @remote_call
    async def restore(self, source: "BaseSession[Any] | os.PathLike[str] | str") -> None:
        """Become a copy of another session, or of the checkpoint at a path, in one change and with the optimizers."""
        body = {"from": source.id} if isinstance(source, BaseSession) else read_model_file(source)
        async with self._transport.lock():
            info = SessionInfo.read(await self._transport.send("POST", f"{self._path}/restore", body))
            if isinstance(source, BaseSession):
                self._table.names |= source._table.names
                self._table.layers |= source._table.layers
            self._table.replace_description(info)

    @remote_call
    async def fork(self, **options: Unpack[NewSessionOptions]) -> Self:
        """Return an independent copy of the session as it is now. The same Python tensors refer to its nodes."""
        async with self._transport.lock():  # no node may be added between the server's copy and the client's
            info = SessionInfo.read(await self._transport.send("POST", f"{self._path}/fork", options))
            return type(self)(self._transport, info.id, self._table.copy())

    @remote_call
    async def delete(self) -> None:
        """Delete the session from the server."""
        await self._transport.send("DELETE", self._path)


class Session(BaseSession[Job], Blocking):
    """A graph on the server, with its tensors and its optimizer. `client.session` opens one.

    Every call accepts a node as a tensor or by its name. Leaving a `with` block deletes the session; one that is opened
    without `with` stays on the server.
    """

    _job_type = Job

    def _repr_html_(self) -> str:
        with suppress(GradwireError):  # the graph is too large to draw, or the session is gone
            return super()._repr_html_() + html_image(self.draw("svg"))
        return super()._repr_html_()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()


class AsyncSession(BaseSession[AsyncJob], Awaiting):
    """A `Session` whose calls are awaited. Leaving an `async with` block deletes it."""

    _job_type = AsyncJob

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.delete()
