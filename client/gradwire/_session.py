"""The client's handle on a session: a graph on the server, with its tensors, its optimizer and its jobs.

A call may mention tensors that the session does not have yet. They are added to its graph before the call is sent.
"""

import math
import os
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Literal, Self, TypeVar, Unpack
from urllib.parse import quote

from numpy.typing import ArrayLike

from gradwire._calls import Awaiting, Blocking, remote_call
from gradwire._derivatives import DerivativeCalls
from gradwire._display import html_image, html_table
from gradwire._fits import Fit, Minimum
from gradwire._frames import DataFrame, frame_to_table, is_frame
from gradwire._jobs import AsyncJob, BaseJob, Job
from gradwire._model_files import check_not_folder, read_model_file, write_atomically
from gradwire._options import (
    CallOptions,
    LeastSquaresOptions,
    MinimizeOptions,
    NewSessionOptions,
    Nodes,
    ReadOptions,
    Refs,
    SampleOptions,
    TrainOptions,
    Values,
)
from gradwire._posteriors import Posterior
from gradwire._requests import as_list, build_body, find_tensors, flatten_nodes, to_wire_array
from gradwire._results import Arrays, Backward, Forward, Step, emit_warnings
from gradwire._transport import Transport
from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import GradwireError, unknown_name_error
from gradwire_engine.core.sizes import format_shape
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.nn.optimizers import Optimizer
from gradwire_engine.solvers.train import Train, TrainResult
from gradwire_server.files.columns import InputColumns
from gradwire_server.files.tables import DecimalMark
from gradwire_server.protocol.codecs import CSV, NPZ, SAFETENSORS, File
from gradwire_server.protocol.messages import JobInfo, SessionInfo
from gradwire_server.protocol.problems import ConflictError
from gradwire_server.protocol.serialization import JsonNode, NameTable, PendingNodes, Ref

J = TypeVar("J", bound=BaseJob)

_MEDIA_TYPES = {".npz": NPZ, ".safetensors": SAFETENSORS}
_MAX_LEAVES_SHOWN = 30


class BaseSession(DerivativeCalls, Generic[J]):
    """The calls of `Session` and `AsyncSession`."""

    _job_type: type[J]

    def __init__(self, transport: Transport, session_id: str, table: NameTable) -> None:
        self.id = session_id
        """The session's id, with which `client.attach` finds it again."""
        self._transport = transport
        self._table = table
        self._path = f"/v1/sessions/{quote(session_id, safe='')}"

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
    async def describe(self) -> SessionInfo:
        """Return the session's version, its step count, and each node's op, shape and type."""
        info = SessionInfo.read(await self._transport.send("GET", self._path))
        self._table.add_description(info)
        return info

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

    # Resident tensors

    @remote_call
    async def assign(
        self, tensors: Values | DataFrame, *, names: Refs | None = None, if_version: int | None = None
    ) -> None:
        """Give inputs and parameters values that stay in the session.

        Args:
            tensors: Arrays by tensor or by name; or a data frame, whose columns fill the matching inputs.
            names: With a data frame, the only inputs to fill.
            if_version: Raise `StaleError`, and change nothing, unless the session is at this version.
        """
        await self._request("PATCH", "tensors", tensors=await self._as_values(tensors, names), if_version=if_version)

    @remote_call
    async def append(
        self, tensors: Values | DataFrame, *, names: Refs | None = None, if_version: int | None = None
    ) -> None:
        """Add rows to the inputs that stay in the session. The arguments are those of `assign`."""
        await self._request("POST", "append", tensors=await self._as_values(tensors, names), if_version=if_version)

    @remote_call
    async def store(
        self, sources: Mapping[Any, Ref], *, if_version: int | None = None, **options: Unpack[CallOptions]
    ) -> None:
        """Give each of some inputs and parameters the value of a node, as for a moving average."""
        nodes = await self._resolve_names(list(sources.values())) or ()
        await self._request(
            "POST", "assign", **{"from": dict(zip(sources, nodes, strict=True))}, **options, if_version=if_version
        )

    @remote_call
    async def rows(self, table: Ref, rows: Sequence[int]) -> Array:
        """Return some rows of an input or a parameter."""
        (name,) = await self._resolve_names(table) or []
        query = {"names": name, "rows": ",".join(map(str, rows))}
        return Arrays((await self._transport.send("GET", f"{self._path}/tensors", query=query))["tensors"])[name]

    @remote_call
    async def assign_rows(self, table: Ref, rows: Sequence[int], values: ArrayLike) -> None:
        """Write some rows of an input or a parameter. The optimizers forget what they knew of those rows."""
        (name,) = await self._resolve_names(table) or []
        written = {"rows": to_wire_array(name, rows), "values": to_wire_array(name, values)}
        await self._transport.send("PATCH", f"{self._path}/tensors", {"tensors": {name: written}})

    async def _as_values(self, tensors: Values | DataFrame, names: Refs | None) -> object:
        if is_frame(tensors):
            input_names = await self._resolve_names(names)
            info = await BaseSession.describe.coroutine(self)
            columns = InputColumns(info.nodes, input_names)
            return columns.read(frame_to_table(tensors, columns.headers))
        if names is not None:
            raise TypeError("names chooses among a data frame's columns, and this is not one")
        return tensors

    @remote_call
    async def upload(
        self,
        path: str | os.PathLike[str],
        *,
        names: Refs | None = None,
        decimal: DecimalMark | None = None,
        charset: str | None = None,
        sheet: str | int | None = None,
        header: bool | None = None,
        append: bool = False,
    ) -> None:
        """Assign values from a file, which the server reads. What it skips or assumes comes as Python warnings.

        Args:
            path: A .npz or .safetensors file. A file with any other suffix is read as a workbook or as CSV.
            names: The only nodes to assign.
            decimal: The CSV file's decimal mark, if it is ambiguous.
            charset: The CSV file's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
            sheet: The workbook's sheet, by its name or its position from 1. Default: the one that has the columns.
            header: Whether the table has a row of headers. Default: whatever the file shows.
            append: Add the rows to those that the inputs have.
        """
        options = {"decimal": decimal, "sheet": sheet, "header": header}
        options["names"] = ",".join(await self._resolve_names(names) or ()) or None
        query = {key: value for key, value in options.items() if value is not None}
        file = File(Path(path).read_bytes(), _MEDIA_TYPES.get(Path(path).suffix.lower(), CSV), charset)
        method, route = ("POST", "append") if append else ("PATCH", "tensors")
        emit_warnings(await self._transport.send(method, f"{self._path}/{route}", file, query), UserWarning)

    @remote_call
    async def tensors(self, *names: Ref) -> Arrays:
        """Return the session's values of these inputs and parameters, by default of all parameters."""
        query = {"names": ",".join(await self._resolve_names(names) or ())} if names else None
        reply = await self._transport.send("GET", f"{self._path}/tensors", query=query)
        return Arrays(reply["tensors"], self._table.name_of)

    @remote_call
    async def grow(self, rows: Mapping[Any, int]) -> None:
        """Enlarge parameters, such as embedding tables, to the given total numbers of rows.

        New rows come from the parameter's `init`. Old rows keep their values and their optimizer state.
        """
        await self._request("POST", "grow", rows=rows)
        await BaseSession.describe.coroutine(self)  # the shapes have changed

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

    # Optimizer steps

    @remote_call
    async def set_optimizer(
        self, optimizer: Optimizer, parameters: Refs | None = None, *, name: str | None = None
    ) -> None:
        """Set the optimizer for `parameters`, by default all trainable ones.

        If it replaces an optimizer of the same kind, for example to change the learning rate, the state is kept.
        With a `name`, it is a further optimizer with its own state, which `step` and `train` choose by that name.
        """
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"an optimizer is made like gw.optim.Adam(lr=0.01), and this is {reprlib.repr(optimizer)}")
        fields = optimizer.model_dump()
        if parameters is not None:
            fields["parameters"] = as_list(parameters)
        await self._request("PUT", "optimizer" if name is None else f"optimizers/{quote(name, safe='')}", **fields)

    @remote_call
    async def learning_rate(self, optimizer: str | None = None, *, group: int | None = None) -> float:
        """Return the scheduled rate of the next step: that of the main optimizer or a named one, or of one group."""
        query = {"optimizer": optimizer} if optimizer else None
        reply = await self._transport.send("GET", f"{self._path}/learning_rate", query=query)
        return float(reply["lr"] if group is None else reply["groups"][group])

    @remote_call
    async def delete_optimizer(self, name: str) -> None:
        """Delete a further optimizer, with its state."""
        await self._transport.send("DELETE", f"{self._path}/optimizers/{quote(name, safe='')}")

    @remote_call
    async def step(
        self,
        loss: Ref | None = None,
        *,
        gradients: Values | None = None,
        outputs: Refs = (),
        optimizer: str | None = None,
        if_version: int | None = None,
        **options: Unpack[CallOptions],
    ) -> Step:
        """Take one step of the optimizer. With neither `loss` nor `gradients`, it uses the accumulated gradients.

        Args:
            loss: The scalar to lower.
            gradients: Gradients that were computed elsewhere, by parameter, in place of a loss.
            outputs: Other nodes to compute, before the update.
            optimizer: The name of a further optimizer, to use in place of the main one.
            if_version: Raise `StaleError`, and change nothing, unless the session is at this version.
        """
        fields = {"loss": loss, "gradients": gradients, "outputs": as_list(outputs), "optimizer": optimizer}
        reply = await self._request("POST", "step", **fields, if_version=if_version, **options)
        values = Arrays(reply["values"], self._table.name_of)
        loss_value = math.nan if loss is None else values[loss].item()
        return Step(loss_value, values, reply["gradient_norm"], reply["steps"], reply["version"])

    # Jobs

    @remote_call
    async def train(
        self,
        loss: Ref,
        optimizer: Optimizer | str | None = None,
        *,
        progress: bool | None = None,
        **options: Unpack[TrainOptions],
    ) -> TrainResult:
        """Train on the session's inputs for `steps` or `epochs`, and wait for the end. An interrupt cancels the job.

        Args:
            loss: The scalar to lower.
            optimizer: An optimizer to set first, or the name of a further one. Default: the session's current one.
            progress: Whether to show a progress bar. Default: only in a terminal or a notebook.
        """
        job = await BaseSession.start_training.coroutine(self, loss, optimizer, **options)
        result: TrainResult = await job._result_or_cancel(progress)
        return result

    @remote_call
    async def start_training(
        self, loss: Ref, optimizer: Optimizer | str | None = None, **options: Unpack[TrainOptions]
    ) -> J:
        """Start the same job as `train`, and return a handle on it at once."""
        fields = {"kind": "train", "loss": loss, **options}
        await self._add_missing(find_tensors(fields))
        if isinstance(optimizer, str):
            fields["optimizer"] = optimizer
        elif optimizer is not None:
            # The options are validated first, so that a typo in them does not cost the session its old optimizer.
            Train.read(build_body(fields, self._table))
            await BaseSession.set_optimizer.coroutine(self, optimizer)
        return self._make_job(await self._request("POST", "jobs", **fields))

    @remote_call
    async def minimize(self, loss: Ref, *, progress: bool | None = None, **options: Unpack[MinimizeOptions]) -> Minimum:
        """Minimise a scalar within bounds and constraints, and leave the parameters at the best point found.

        The search runs on the server, and an interrupt cancels it. `progress` is as for `train`.
        """
        job = self._make_job(await self._request("POST", "jobs", kind="minimize", loss=loss, **options))
        result: Minimum = await job._result_or_cancel(progress)
        return result

    @remote_call
    async def least_squares(
        self,
        residuals: Ref,
        *,
        predict: Ref | None = None,
        at: Values | None = None,
        level: float = 0.95,
        progress: bool | None = None,
        **options: Unpack[LeastSquaresOptions],
    ) -> Fit:
        """Minimise a node's sum of squares, and leave the parameters at the best point found.

        Args:
            residuals: A node of any shape. Divide it by the uncertainties, if they are known.
            predict: A node to compute at the solution, with its confidence band, for `Fit.prediction`.
            at: The inputs for which to compute `predict`. Default: the session's.
            level: The band's confidence level.
            progress: Whether to show a progress bar. Default: only in a terminal or a notebook.
        """
        band = None if predict is None else {"of": predict, "inputs": at, "level": level}
        reply = await self._request("POST", "jobs", kind="least_squares", residuals=residuals, predict=band, **options)
        result: Fit = await self._make_job(reply)._result_or_cancel(progress)
        return result

    @remote_call
    async def sample(
        self, log_density: Ref, *, progress: bool | None = None, **options: Unpack[SampleOptions]
    ) -> Posterior:
        """Draw from the distribution with this log density, by the No-U-Turn sampler. The parameters stay as they are.

        The chains run on the server, and an interrupt cancels them. `progress` is as for `train`. The session frees its
        copy of the draws once they are here; to keep them there, use `start_job("sample", ...)`.
        """
        job = self._make_job(await self._request("POST", "jobs", kind="sample", log_density=log_density, **options))
        result: Posterior = await job._result_or_cancel(progress)
        with suppress(ConflictError):  # Another caller has started a job since.
            await BaseJob.delete_draws.coroutine(job)
        return result

    @remote_call
    async def start_job(self, /, kind: str, **fields: Any) -> J:
        """Start a job of any kind, and return a handle on it at once.

        `fields` are those of the HTTP request, in which a tensor may stand for a node's name.
        """
        return self._make_job(await self._request("POST", "jobs", kind=kind, **fields))

    @remote_call
    async def job(self, job_id: str) -> J:
        """Return one of the session's jobs by its id."""
        return self._make_job(await self._transport.send("GET", f"{self._path}/jobs/{quote(job_id, safe='')}"))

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

    # Sending

    async def _request(self, method: str, route: str, /, **fields: Any) -> Any:
        """Add the nodes that `fields` mention to the session, send the fields to a route, and return the reply."""
        nodes = flatten_nodes([fields.pop("nodes", ())])
        await self._add_missing([*nodes, *find_tensors(fields)])
        if_version = fields.pop("if_version", None)
        body = build_body(fields, self._table)
        return await self._transport.send_hot(method, f"{self._path}/{route}", body, if_version)

    async def _compute(self, route: str, **fields: Any) -> tuple[Any, NameTable]:
        return await self._request("POST", route, **fields), self._table

    async def _add_missing(self, entries: Sequence[Ref | JsonNode]) -> None:
        """Send the JSON nodes among `entries`, and the tensors that the session does not have yet."""
        if all(map(self._table.has, entries)):
            return
        async with self._transport.lock():  # two concurrent calls must not both add a tensor
            pending = PendingNodes(self._table, entries)
            if pending.json:
                query = {"skip": len(self._table.nodes)}  # the reply need not describe the known nodes again
                reply = await self._transport.send("POST", f"{self._path}/nodes", {"nodes": pending.json}, query)
                emit_warnings(reply)
                self._table.add_description(SessionInfo.read(reply))
                self._table.commit(pending)
                if any(isinstance(x, Tensor) and not self._table.has(x) for x in entries):  # others have removed nodes
                    self._table.add_description(SessionInfo.read(await self._transport.send("GET", self._path)))

    async def _resolve_names(self, refs: Refs | None) -> list[str] | None:
        """Return the nodes' names, after adding those that the session lacks. None stays None."""
        nodes = as_list(refs)
        if nodes is None:
            return None
        await self._add_missing(nodes)
        return [self._table.name_of(node) for node in nodes]

    def _make_job(self, reply: object) -> J:
        return self._job_type(self._transport, self._path, JobInfo.read(reply), self._table.name_of)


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
