"""`connect` and the client: it opens sessions, and makes the calls that need none."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Generic, Self, TypeVar, Unpack

from numpy.typing import ArrayLike

from gradwire._calls import Awaiting, Blocking, remote_call
from gradwire._dependencies import GIVE_URL, optional_imports
from gradwire._derivatives import DerivativeCalls
from gradwire._fit_requests import build_fit_request, to_wire_file
from gradwire._fits import ModelFit
from gradwire._model_files import read_model_file
from gradwire._options import (
    LoadOptions,
    ModelFitOptions,
    ModelSampleOptions,
    NewSessionOptions,
    Nodes,
    ReadOptions,
    Refs,
)
from gradwire._posteriors import ModelPosterior
from gradwire._requests import as_list, build_body, find_tensors, flatten_nodes
from gradwire._results import Arrays, Backward, Forward, emit_warnings
from gradwire._session import AsyncSession, BaseSession, Session
from gradwire._transport import Transport
from gradwire_engine.core.dtypes import FloatType
from gradwire_engine.fitting.schemas import FitReport, PosteriorReport
from gradwire_server.files.tables import DecimalMark
from gradwire_server.protocol.messages import SessionInfo, SessionPage, SessionSummary, TablePreview
from gradwire_server.protocol.serialization import NameTable, PendingNodes, Ref

S = TypeVar("S", bound=BaseSession[Any])


class BaseClient(DerivativeCalls, Generic[S]):
    """The calls of `Client` and `AsyncClient`."""

    _session_type: type[S]

    def __init__(
        self, url: str | None = None, *, api_key: str | None = None, timeout: float | None = None, retry_for: float = 60
    ) -> None:
        """The arguments are those of `gradwire.connect`."""
        self._server = None
        if url is None:
            with optional_imports("computing without a URL", otherwise=GIVE_URL):
                from gradwire_server.serving import PrivateServer  # imported late, because it loads numba and FastAPI

            self._server = PrivateServer()
            url = self._server.url
        self._transport = Transport(
            url,
            api_key=api_key or os.environ.get("GRADWIRE_API_KEY"),
            timeout=timeout,
            retry_for=retry_for,
            use_proxy=self._server is None,  # a proxy could not reach this process's own server
            blocking=isinstance(self, Blocking),
        )

    @property
    def url(self) -> str:
        """The server's URL."""
        return self._transport.url

    @remote_call
    async def session(
        self, *nodes: Nodes, dtype: FloatType = "float64", seed: int = 0, **options: Unpack[NewSessionOptions]
    ) -> S:
        """Open a session, which keeps a graph and its parameters on the server.

        The graph has the given tensors with everything that they are computed from, and the given JSON nodes. `dtype`
        is its float type, and `seed` determines its initial parameters and its random draws.
        """
        table = NameTable()
        pending = PendingNodes(table, flatten_nodes(nodes))
        body = {"nodes": pending.json, "dtype": dtype, "seed": seed, **options}
        reply = await self._transport.send("POST", "/v1/sessions", body)
        emit_warnings(reply)
        info = SessionInfo.read(reply)
        table.add_description(info)
        table.commit(pending)
        return self._session_type(self._transport, info.id, table)

    @remote_call
    async def attach(self, session_id: str) -> S:
        """Return an existing session. Refer to its nodes by name, or get a tensor for one with `session["name"]`."""
        session = self._session_type(self._transport, session_id, NameTable())
        await BaseSession.describe.coroutine(session)
        return session

    @remote_call
    async def load(self, path: str | os.PathLike[str], **options: Unpack[LoadOptions]) -> S:
        """Open a new session from a checkpoint that `session.save` wrote, or from an `.onnx` file.

        Refer to its nodes by name, or get a tensor for one with `session["name"]`.
        """
        query = {name: value for name, value in options.items() if value is not None}
        if (trainable := options.get("trainable")) is not None:
            query["trainable"] = trainable if isinstance(trainable, str) else ",".join(trainable)
        info = SessionInfo.read(await self._transport.send("POST", "/v1/sessions", read_model_file(path), query))
        table = NameTable()
        table.add_description(info)
        return self._session_type(self._transport, info.id, table)

    @remote_call
    async def delete(self, session_id: str) -> None:
        """Delete a session by its id. The server does not load it, so this works on a damaged session too."""
        await BaseSession.delete.coroutine(self._session_type(self._transport, session_id, NameTable()))

    @remote_call
    async def sessions(self, search: str = "") -> list[SessionSummary]:
        """Return a summary of each session that this client's key can see, and whose id contains `search`."""
        summaries: list[SessionSummary] = []
        cursor: str | None = ""
        while cursor is not None:
            query = {"after": cursor} | ({"search": search} if search else {})
            page = SessionPage.read(await self._transport.send("GET", "/v1/sessions", query=query))
            summaries += page.sessions
            cursor = page.next
        return summaries

    @remote_call
    async def forward(self, outputs: Refs, **options: Unpack[ReadOptions]) -> Forward:
        """Compute the values of `outputs` without a session. They are tensors, or names of JSON nodes in `nodes`."""
        reply, table = await self._compute("forward", outputs=as_list(outputs), **options)
        return Forward(Arrays(reply["values"], table.name_of), None)

    @remote_call
    async def backward(
        self,
        of: Ref,
        wrt: Refs | None = None,
        *,
        cotangent: ArrayLike | None = None,
        outputs: Refs = (),
        **options: Unpack[ReadOptions],
    ) -> Backward:
        """Compute the value of `of` and its gradients without a session.

        The gradients are with respect to `wrt`, by default the trainable parameters. Unless `of` is a single number,
        `cotangent` must give a weight for each of its elements. `outputs` are other nodes to compute in the same pass.
        """
        reply, table = await self._compute(
            "backward", of=of, wrt=as_list(wrt), cotangent=cotangent, outputs=as_list(outputs), **options
        )
        return Backward.of(reply, of, table.name_of)

    @remote_call
    async def fit(
        self,
        formula: str | os.PathLike[str],
        data: Any,
        start: Mapping[str, ArrayLike | Mapping[str, float]] | None = None,
        *,
        sigma: str | ArrayLike | None = None,
        fixed: Sequence[str] | Mapping[str, ArrayLike] = (),
        predict: Any = None,
        level: float = 0.95,
        decimal: DecimalMark | None = None,
        charset: str | None = None,
        **options: Unpack[ModelFitOptions],
    ) -> ModelFit:
        """Fit a model to data, and return the estimates with their statistics.

        Args:
            formula: A model such as "y ~ a * exp(-b * x)", or the `Path` of a file that holds one. It may have
                distributions, priors, definitions and differential equations. A name that is no column is a parameter.
            data: A mapping of columns, a data frame, the path of a CSV file or a workbook, or a table's text.
            start: Starting values. The server searches for those that are left out.
            sigma: The response's standard deviation: a column's name, a formula, a number or a value for each row.
            fixed: The parameters that keep their starting values, or a value for each such parameter.
            predict: New rows, in any form that `data` may have, at which to compute `ModelFit.prediction`.
            level: The confidence level of intervals and bands.
            decimal: The file's decimal mark, if it is ambiguous.
            charset: The file's encoding, if it is not UTF-8, UTF-16 or Windows-1252.
        """
        named = {"start": start, "sigma": sigma, "fixed": fixed, "level": level, "decimal": decimal, "charset": charset}
        body = build_fit_request(formula, data, predict, {**named, **options})
        return ModelFit.of_report(FitReport.read(await self._transport.send("POST", "/v1/fit", body)))

    @remote_call
    async def sample(
        self,
        formula: str | os.PathLike[str],
        data: Any,
        start: Mapping[str, ArrayLike | Mapping[str, float]] | None = None,
        *,
        sigma: str | ArrayLike | None = None,
        fixed: Sequence[str] | Mapping[str, ArrayLike] = (),
        predict: Any = None,
        level: float = 0.95,
        decimal: DecimalMark | None = None,
        charset: str | None = None,
        **options: Unpack[ModelSampleOptions],
    ) -> ModelPosterior:
        """Draw from the posterior of a model, by the No-U-Turn sampler. The named arguments are those of `fit`."""
        named = {"start": start, "sigma": sigma, "fixed": fixed, "level": level, "decimal": decimal, "charset": charset}
        body = build_fit_request(formula, data, predict, {**named, **options, "return_draws": True})
        return ModelPosterior.of_report(PosteriorReport.read(await self._transport.send("POST", "/v1/sample", body)))

    @remote_call
    async def preview(
        self,
        data: str | os.PathLike[str],
        *,
        sheet: str | int | None = None,
        header: bool | None = None,
        charset: str | None = None,
    ) -> TablePreview:
        """Return the columns of a CSV file, a workbook or a table's text, with their first cells and their names."""
        body = {"data": to_wire_file(data), "sheet": sheet, "header": header, "charset": charset}
        return TablePreview.read(await self._transport.send("POST", "/v1/preview", body))

    @remote_call
    async def ops(self) -> dict[str, str]:
        """Return the signature and the meaning of each op that the server has, by the op's name."""
        reply = await self._transport.send("GET", "/v1/ops")
        return dict(reply["ops"])

    @remote_call
    async def close(self) -> None:
        """Close the connections. Sessions on a remote server remain; a private server stops, and loses its own."""
        await self._transport.close()
        if self._server:
            self._server.stop()

    async def _compute(self, route: str, **fields: Any) -> tuple[Any, NameTable]:
        table = NameTable()
        nodes = flatten_nodes([fields.pop("nodes", ())])
        pending = PendingNodes(table, [*nodes, *find_tensors(fields)])
        table.commit(pending)
        body = build_body(fields, table) | {"nodes": pending.json, "derivative": route}
        reply = await self._transport.send("POST", "/v1/evaluate", body)
        emit_warnings(reply)
        return reply, table


class Client(BaseClient[Session], Blocking):
    """A connection to a server, made by `gradwire.connect`. Threads may share it. Leaving a `with` block closes it."""

    _session_type = Session

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient[AsyncSession], Awaiting):
    """A `Client` whose calls are awaited, made by `gradwire.connect_async`. Leaving an `async with` block closes it."""

    _session_type = AsyncSession

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def connect(
    url: str | None = None, *, api_key: str | None = None, timeout: float | None = None, retry_for: float = 60
) -> Client:
    """Return a client for the server at `url`.

    Args:
        url: The server, such as "http://localhost:8000". Without one, a private server that stores nothing runs in
            this process until the client is closed. That needs the full `gradwire` package, not `gradwire-client`.
        api_key: The key, if the server requires one. Default: the environment variable GRADWIRE_API_KEY.
        timeout: How many seconds to wait for each reply. Default: no limit.
        retry_for: For how many seconds a call is retried after a lost connection, or while the server is busy.
    """
    return Client(url, api_key=api_key, timeout=timeout, retry_for=retry_for)


def connect_async(
    url: str | None = None, *, api_key: str | None = None, timeout: float | None = None, retry_for: float = 60
) -> AsyncClient:
    """Return a client whose calls are awaited. The arguments are those of `connect`."""
    return AsyncClient(url, api_key=api_key, timeout=timeout, retry_for=retry_for)
