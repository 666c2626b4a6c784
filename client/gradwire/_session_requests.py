"""What all calls on a session share: its address, the names of its nodes, and how a request is sent.

A call may mention tensors that the session does not have yet. They are added to its graph before the call is sent.
"""

from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from gradwire._calls import remote_call
from gradwire._options import (
    Refs,
)
from gradwire._requests import as_list, build_body, find_tensors, flatten_nodes
from gradwire._results import emit_warnings
from gradwire._transport import Transport
from gradwire_engine.core.tensor import Tensor
from gradwire_server.protocol.messages import SessionInfo
from gradwire_server.protocol.serialization import JsonNode, NameTable, PendingNodes, Ref


class SessionRequests:
    def __init__(self, transport: Transport, session_id: str, table: NameTable) -> None:
        self.id = session_id
        """The session's id, with which `client.attach` finds it again."""
        self._transport = transport
        self._table = table
        self._path = f"/v1/sessions/{quote(session_id, safe='')}"

    @remote_call
    async def describe(self) -> SessionInfo:
        """Return the session's version, its step count, and each node's op, shape and type."""
        info = SessionInfo.read(await self._transport.send("GET", self._path))
        self._table.add_description(info)
        return info

    async def _request(self, method: str, route: str, /, **fields: Any) -> Any:
        """Add the nodes that `fields` mention to the session, send the fields to a route, and return the reply."""
        nodes = flatten_nodes([fields.pop("nodes", ())])
        await self._add_missing([*nodes, *find_tensors(fields)])
        if_version = fields.pop("if_version", None)
        body = build_body(fields, self._table)
        return await self._transport.send_hot(method, f"{self._path}/{route}", body, if_version)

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
