"""The HTTP transport: turns a request into an `EndpointCall`, and the reply or error into a response."""

import asyncio
import functools
import gzip
import io
import math
import re
import zlib
from collections.abc import AsyncIterator, Mapping
from typing import Any, Self, cast

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from starlette.datastructures import QueryParams
from starlette.types import Receive, Scope, Send

from gradwire_engine.core.errors import LimitError, format_bytes, quote
from gradwire_engine.core.limits import MemoryBudget
from gradwire_engine.core.memory import MemoryReservation
from gradwire_server.protocol.codecs import (
    JSON,
    MSGPACK,
    BodyBuffer,
    Bytes,
    File,
    decode,
    encode_json,
    encode_msgpack_chunks,
    estimate_decoded_bytes,
    is_msgpack,
    split_chunks,
)
from gradwire_server.protocol.params import UrlParams
from gradwire_server.protocol.problems import PROBLEM_JSON, CallerLeftError, Problem, UnreadableError, stopping_error
from gradwire_server.routes.auth import Authenticator
from gradwire_server.routes.dispatch import Dispatcher, EndpointCall, fingerprint
from gradwire_server.routes.monitoring import RequestContext
from gradwire_server.routes.table import Endpoint, Events, Text, allowed_methods, no_route_error
from gradwire_server.sessions.preconditions import entity_tag
from gradwire_server.settings import Settings
from gradwire_server.subprocesses.large_json import LARGE_JSON_BYTES, decode_large_json

# A browser may open an SVG drawing as a page of its own, where nothing in it must run.
_NO_ACTIVE_CONTENT = {"Content-Security-Policy": "default-src 'none'"}
_CHARSET = re.compile(r';\s*charset="?([^";\s]+)', re.IGNORECASE)
_COPIES_IN_MEMORY = 3  # These are the body, the decoder's buffer, and the decoded value.
_QUOTED_STRING = re.compile(r'"(?:[^"\\]|\\.)*"?')
_QUALITY = re.compile(r";\s*q\s*=\s*(\d*\.?\d+)")


class HttpRoute:
    """The ASGI application for one endpoint."""

    def __init__(self, endpoint: Endpoint, authenticator: Authenticator, dispatcher: Dispatcher) -> None:
        self._endpoint, self._authenticator, self._dispatcher = endpoint, authenticator, dispatcher

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = RequestContext.of(scope)
        try:
            response = await self._handle(scope, receive, request)
        except Exception as error:
            response = problem_response(request.record_error(error))
        except asyncio.CancelledError:  # uvicorn cancels the requests that outlast its graceful shutdown.
            response = problem_response(request.record_error(stopping_error()))
        await response(scope, receive, send)

    async def _handle(self, scope: Scope, receive: Receive, request: RequestContext) -> Response:
        endpoint, headers, path = self._endpoint, request.headers, scope["path_params"]
        request.route = endpoint.name
        tenant = "" if endpoint.is_public else self._authenticator.authenticate(headers)
        request.tenant = tenant or None
        request.session = path.get("id")
        query = dict(QueryParams(scope["query_string"])) if scope["query_string"] else {}
        with RequestBody(headers, self._dispatcher.settings, self._dispatcher.context.budget) as body:
            if endpoint.body_type:
                await body.receive(receive)
            call = EndpointCall(
                endpoint,
                path,
                query,
                tenant,
                headers,
                decode_body=functools.partial(body.decode, endpoint),
                body_bytes=body.size,
                wait_for_disconnect=functools.partial(wait_for_disconnect, receive),
                get_fingerprint=lambda: fingerprint(endpoint, path, query, body.content),
                scheme=request.scheme,
            )
            return await self._dispatcher.dispatch(call, functools.partial(self._encode, headers.get(b"accept", b"")))

    def _encode(self, accept: bytes, reply: object, query: UrlParams) -> Response:
        status = self._endpoint.status
        if reply is None:
            return Response(status_code=status)
        if isinstance(reply, Text):
            return Response(reply.content, status, _NO_ACTIVE_CONTENT, reply.media_type)
        if isinstance(reply, File):
            return _chunked_response(split_chunks(reply.content), status, reply.media_type)
        if isinstance(reply, Events):
            lines = (
                b"event: %s\ndata: %s\n\n" % (name.encode(), encode_json(data)) async for name, data in reply.stream
            )
            return StreamingResponse(lines, media_type="text/event-stream", headers={"Cache-Control": "no-store"})
        if _prefers_msgpack(accept):
            response = _chunked_response(encode_msgpack_chunks(reply), status, MSGPACK)
        else:
            response = Response(encode_json(reply, packed=query.tensors == "packed"), status, media_type=JSON)
        if self._endpoint.method == "GET":
            # The ETag is only for If-Match. A cache must not use it, since a reopened session starts at 1 again.
            response.headers.update({"Vary": "Accept", "Cache-Control": "no-store"})
            if self._endpoint.has_etag:
                response.headers["ETag"] = entity_tag(cast(Any, reply).version)
        return response


class RequestBody:
    """Receives and decodes a body within the limits. Its memory stays reserved until the `with` block ends."""

    def __init__(self, headers: Mapping[bytes, bytes], settings: Settings, budget: MemoryBudget) -> None:
        self._headers, self._settings = headers, settings
        self._reservation = MemoryReservation(budget=budget)
        self._is_compressed = headers.get(b"content-encoding", b"identity").lower() != b"identity"
        self.content: Bytes = b""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._reservation.__exit__()

    @property
    def size(self) -> float:
        return math.inf if self._is_compressed else len(self.content)

    async def receive(self, receive: Receive) -> None:
        length = self._headers.get(b"content-length")
        self._check_size(int(length or 0))
        self.content, has_more = await _receive_chunk(receive)
        if has_more:
            buffer = BodyBuffer(length.decode() if length else None)
            self._append(buffer, self.content)
            try:
                async with asyncio.timeout(self._settings.max_call_seconds):
                    while has_more:
                        chunk, has_more = await _receive_chunk(receive)
                        self._append(buffer, chunk)
            except TimeoutError:
                raise LimitError("the body took longer to arrive than a call may", code="too_slow") from None
            self.content = buffer.body
        self._check_size(len(self.content))

    def decode(self, endpoint: Endpoint) -> object:
        """Return plain data, or a `File` of a type that the endpoint takes. A large or compressed body is slow."""
        if self._is_compressed:
            self.content = self._decompress()
            self._is_compressed = False
        content_type = self._headers.get(b"content-type", b"").decode("latin-1") or JSON
        if endpoint.files and (media_type := content_type.partition(";")[0].strip().lower()) in endpoint.files:
            charset = _CHARSET.search(content_type)
            return File(self.content, media_type, charset[1] if charset else None)
        if len(self.content) > LARGE_JSON_BYTES and not is_msgpack(content_type):
            with MemoryReservation(estimate_decoded_bytes(self.content)):
                return decode_large_json(self.content)
        try:
            return decode(self.content, content_type, self._reservation) if self.content else {}
        except UnreadableError as error:
            if endpoint.files:
                error.detail += f"; for a file, the Content-Type is {' or '.join(endpoint.files)}"
            raise

    def _decompress(self) -> Bytes:
        coding = self._headers[b"content-encoding"].decode("latin-1").lower()
        if coding not in ("gzip", "x-gzip"):
            raise UnreadableError(f"the body's encoding is {quote(coding)}, and only gzip is known")
        buffer = BodyBuffer(None)
        try:
            with gzip.GzipFile(fileobj=io.BytesIO(self.content)) as file:
                while chunk := file.read(1 << 20):
                    self._append(buffer, chunk)
        except (OSError, EOFError, zlib.error) as error:
            raise UnreadableError(f"the body is not gzip: {error}") from None
        return buffer.body

    def _append(self, buffer: BodyBuffer, chunk: Bytes) -> None:
        self._check_size(buffer.size + len(chunk))
        self._reservation.add(_COPIES_IN_MEMORY * len(chunk))
        buffer.add(chunk)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_body):
            raise LimitError(
                f"the body has more than {format_bytes(limit)}, which is the limit; send tensors packed, or one by one"
            )


async def _receive_chunk(receive: Receive) -> tuple[bytes, bool]:
    """Return the next chunk of the body, and whether more follow."""
    message = await receive()
    if message["type"] != "http.request":
        raise CallerLeftError("the caller left before the body had arrived")
    return message["body"], message["more_body"]


async def wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


async def handle_unrouted(request: Request, _: Exception) -> Response:
    path = request.scope["path"]
    response = problem_response(RequestContext.of(request.scope).record_error(no_route_error(request.method, path)))
    if methods := allowed_methods(path):
        response.headers["Allow"] = ", ".join(methods)
    return response


def problem_response(problem: Problem, extra_fields: Mapping[str, object] = {}) -> Response:
    headers = {"Retry-After": str(problem.retry_after)} if problem.retry_after else {}
    if problem.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    content = encode_json({**problem.model_dump(exclude_none=True), **extra_fields})
    return Response(content, problem.status, headers, PROBLEM_JSON)


def _chunked_response(chunks: list[Bytes], status: int, media_type: str) -> Response:
    async def stream() -> AsyncIterator[Bytes]:
        for chunk in chunks:
            yield chunk

    if len(chunks) == 1:
        return Response(chunks[0], status, media_type=media_type)
    return StreamingResponse(stream(), status, {"Content-Length": str(sum(map(len, chunks)))}, media_type)


@functools.lru_cache(maxsize=64)
def _prefers_msgpack(accept: bytes) -> bool:
    """Choose the reply's encoding by the `Accept` header (RFC 9110, section 12.5.1).

    At equal quality, MessagePack wins only if the header names it. A caller who accepts neither gets JSON.
    """
    qualities: dict[str, float] = {}
    for entry in _QUOTED_STRING.sub("", accept.decode("latin-1").lower()).split(","):
        media_type = entry.partition(";")[0].strip()
        media_type = MSGPACK if is_msgpack(media_type) else media_type
        quality = _QUALITY.search(entry)
        qualities[media_type] = max(qualities.get(media_type, 0), float(quality[1]) if quality else 1)
    wildcard = qualities.get("application/*", qualities.get("*/*", 0))
    json, msgpack = qualities.get(JSON, wildcard), qualities.get(MSGPACK, wildcard)
    return msgpack > json or (msgpack == json > 0 and MSGPACK in qualities)
