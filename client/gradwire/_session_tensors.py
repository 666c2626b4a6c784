"""The calls that read and write the values of a session's inputs and parameters."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

from numpy.typing import ArrayLike

from gradwire._calls import remote_call
from gradwire._frames import DataFrame, frame_to_table, is_frame
from gradwire._options import (
    CallOptions,
    Refs,
    Values,
)
from gradwire._requests import to_wire_array
from gradwire._results import Arrays, emit_warnings
from gradwire._session_requests import SessionRequests
from gradwire_engine.core.dtypes import Array
from gradwire_server.files.columns import InputColumns
from gradwire_server.files.tables import DecimalMark
from gradwire_server.protocol.codecs import CSV, NPZ, SAFETENSORS, File
from gradwire_server.protocol.serialization import Ref

_MEDIA_TYPES = {".npz": NPZ, ".safetensors": SAFETENSORS}


class TensorCalls(SessionRequests):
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
            info = await SessionRequests.describe.coroutine(self)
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
        await SessionRequests.describe.coroutine(self)  # the shapes have changed
