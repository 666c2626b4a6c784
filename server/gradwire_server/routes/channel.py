"""The channel: every endpoint over one WebSocket, for callers in a hot loop.

Requests are answered in order. A text frame holds JSON and a binary frame MessagePack, and its reply does the same.
"""

import asyncio
import functools
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote

from starlette.types import Message, Receive, Send

from gradwire_engine.core.errors import GraphError
from gradwire_engine.core.memory import MemoryReservation
from gradwire_server.protocol.codecs import JSON, MSGPACK, File, decode, encode_json, encode_msgpack
from gradwire_server.protocol.messages import ChannelRequest
from gradwire_server.protocol.params import UrlParams
from gradwire_server.routes.dispatch import MAX_NONBLOCKING_BODY_BYTES, Dispatcher, EndpointCall, fingerprint
from gradwire_server.routes.monitoring import RequestContext
from gradwire_server.routes.table import ENDPOINTS, Endpoint, Events, Text, no_route_error

_MAX_CACHED_PATH_LENGTH = 256
_MAX_READ_AHEAD_BYTES = 4 << 20
_FRAME_OVERHEAD_BYTES = 300
_DISCONNECT = "websocket.disconnect"
_NO_FILES = "files come only over HTTP"


class ChannelConnection:
    def __init__(
        self, dispatcher: Dispatcher, tenant: str, request: RequestContext, receive: Receive, send: Send
    ) -> None:
        self._dispatcher, self._tenant, self._request = dispatcher, tenant, request
        self._receive, self._send = receive, send
        self._read_ahead = deque[Message]()
        """The frames that arrived while a slow call was watching for a disconnect."""

    async def serve(self) -> None:
        request, busy_poll = self._request, BusyPoll(self._dispatcher.settings.linger)
        await self._receive()  # The first message is the handshake.
        await self._send({"type": "websocket.accept", "headers": [(b"x-request-id", request.id)]})
        with suppress(OSError):  # ASGI raises this on sending to a caller who has left.
            while True:
                frame = self._read_ahead.popleft() if self._read_ahead else await self._receive()
                if frame["type"] == _DISCONNECT:
                    return
                busy_poll.on_request()
                request.begin_call()
                if frame.get("bytes") is None:
                    reply = await self._handle(frame["text"].encode(), JSON)
                    await self._send({"type": "websocket.send", "text": reply.decode()})
                else:
                    await self._send({"type": "websocket.send", "bytes": await self._handle(frame["bytes"], MSGPACK)})
                self._dispatcher.metrics.observe(request)
                if request.error_code:  # Logging each success would be a third of a small call's work.
                    request.log()
                busy_poll.on_reply()

    async def _wait_for_disconnect(self) -> None:
        size = sum(map(_frame_bytes, self._read_ahead))
        while not self._read_ahead or self._read_ahead[-1]["type"] != _DISCONNECT:
            if size > _MAX_READ_AHEAD_BYTES:
                await asyncio.Future()  # Reading on would let the caller fill the server's memory, so stop watching.
            self._read_ahead.append(await self._receive())
            size += _frame_bytes(self._read_ahead[-1])

    async def _handle(self, frame: bytes, media_type: str) -> bytes:
        message_id: Any = None

        def encode(status: int, body: object, packed: bool = False) -> bytes:
            message = {"id": message_id, "status": status, "body": body.content if isinstance(body, Text) else body}
            return encode_json(message, packed=packed) if media_type == JSON else encode_msgpack(message)

        def encode_success(reply: object, query: UrlParams) -> bytes:
            if isinstance(reply, File):
                raise GraphError(_NO_FILES)
            return encode(call.endpoint.status, reply, query.tensors == "packed")

        try:
            if len(frame) <= MAX_NONBLOCKING_BODY_BYTES:
                message = decode(frame, media_type)
            else:
                # The local variable keeps the memory reserved until this method returns.
                reservation = MemoryReservation(len(frame), self._dispatcher.context.budget)
                work = functools.partial(decode, frame, media_type, reservation)
                message = await self._dispatcher.pool.run(work, self._tenant, "", self._wait_for_disconnect)
            if isinstance(message, dict) and isinstance(message.get("id"), (str, int, float)):
                message_id = message["id"]  # The id is read before validation, so that an error can carry it too.
            call = self._to_call(ChannelRequest.read(message), len(frame), media_type)
            return await self._dispatcher.dispatch(call, encode_success)
        except Exception as error:
            problem = self._request.record_error(error)
        return encode(problem.status, problem)

    def _to_call(self, message: ChannelRequest, size: int, media_type: str) -> EndpointCall:
        def get_body() -> object:
            return {} if message.body is None else message.body

        def get_fingerprint() -> bytes:
            """Hash the body as HTTP would carry it, so that a retry may come by either transport."""
            encode = encode_json if media_type == JSON else encode_msgpack
            return fingerprint(endpoint, path, query, b"" if message.body is None else encode(message.body))

        match_route = _match_route if len(message.path) > _MAX_CACHED_PATH_LENGTH else _match_route_cached
        endpoint, path, query = match_route(message.method, message.path)
        request = self._request
        request.route, request.status, request.session = endpoint.name, endpoint.status, path.get("id")
        given = message.headers
        headers = {name.lower().encode(): str(value).encode() for name, value in given.items()} if given else {}
        headers[b"host"] = request.headers.get(b"host", b"localhost")
        return EndpointCall(
            endpoint,
            path,
            query,
            self._tenant,
            headers,
            get_body,
            size,
            self._wait_for_disconnect,
            get_fingerprint,
            request.scheme,
        )


class BusyPoll:
    """Keeps the event loop polling between the calls of a hot loop, because a core that sleeps is slow to wake.

    The loop polls for `seconds` after a reply, but only if the request just answered arrived within that time.
    """

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = 0.0
        self._is_hot = self._is_polling = False

    def on_request(self) -> None:
        self._is_hot = time.perf_counter() < self._deadline
        self._deadline = 0

    def on_reply(self) -> None:
        self._deadline = time.perf_counter() + self._seconds
        if self._is_hot and not self._is_polling:
            self._poll()

    def _poll(self) -> None:
        self._is_polling = time.perf_counter() < self._deadline
        if self._is_polling:
            asyncio.get_running_loop().call_soon(self._poll)


def _frame_bytes(frame: Message) -> int:
    return _FRAME_OVERHEAD_BYTES + len(frame.get("bytes") or frame.get("text") or "")


def _match_route(method: str, target: str) -> tuple[Endpoint, Mapping[str, str], Mapping[str, str]]:
    """Return the endpoint, its path parameters and its query."""
    path, _, query = target.partition("?")
    path = unquote(path)
    for endpoint in ENDPOINTS:
        if endpoint.method == method and (match := endpoint.pattern.match(path)):
            if Events in endpoint.reply_types:
                raise GraphError("events come only over HTTP; on the channel, ask for the job with ?wait=")
            if endpoint.reply_types == (File,):
                raise GraphError(_NO_FILES)
            return endpoint, match.groupdict(), dict(parse_qsl(query, keep_blank_values=True))
    raise no_route_error(method, path)


_match_route_cached = functools.lru_cache(maxsize=256)(_match_route)
