"""Endpoints over a WebSocket, for callers in a hot loop. Requests are answered in order, each in its own encoding."""

import asyncio
import functools
import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote

from starlette.types import Receive, Send

from gradwire_engine.core.errors import GradwireError, GraphError
from gradwire_server.protocol.codecs import JSON, MSGPACK, decode, encode_json, encode_msgpack
from gradwire_server.protocol.messages import ChannelRequest, Encoding
from gradwire_server.protocol.problems import INTERNAL, Problem
from gradwire_server.routes.dispatch import SMALL_BODY, Call, dispatch, no_route
from gradwire_server.routes.lingering import Lingering
from gradwire_server.routes.table import ENDPOINTS, Endpoint, Events, Text
from gradwire_server.sessions.service import Service

_LONGEST_KEPT_PATH = 256

logger = logging.getLogger("gradwire")


async def converse(service: Service, lingering: Lingering, receive: Receive, send: Send) -> None:
    await receive()
    await send({"type": "websocket.accept"})
    with suppress(OSError):  # which is how ASGI says that the caller has left
        while (frame := await receive())["type"] == "websocket.receive":
            lingering.received()
            if frame.get("bytes") is None:
                reply = await _answer(service, frame["text"].encode(), JSON)
                await send({"type": "websocket.send", "text": reply.decode()})
            else:
                await send({"type": "websocket.send", "bytes": await _answer(service, frame["bytes"], MSGPACK)})
            lingering.replied()


async def _answer(service: Service, frame: bytes, media_type: str) -> bytes:
    identity: Any = None

    def encoded(status: int, body: object, packed: bool = False) -> bytes:
        message = {"id": identity, "status": status, "body": body.content if isinstance(body, Text) else body}
        return encode_json(message, packed=packed) if media_type == JSON else encode_msgpack(message)

    def success(reply: object, query: Encoding) -> bytes:
        return encoded(call.endpoint.status, reply, query.tensors == "packed")

    try:
        message = (
            decode(frame, media_type)
            if len(frame) <= SMALL_BODY
            else await asyncio.to_thread(decode, frame, media_type)
        )
        if isinstance(message, dict) and isinstance(message.get("id"), str | int | float):
            identity = message["id"]
        call = _routed(ChannelRequest.read(message), len(frame))
        return await dispatch(service, call, success)
    except GradwireError as error:
        problem = Problem.of(error)
    except Exception:
        logger.exception("a call on the channel failed")
        problem = INTERNAL
    return encoded(problem.status, problem)


def _routed(request: ChannelRequest, size: int) -> Call:
    route = _route if len(request.path) > _LONGEST_KEPT_PATH else _kept_route
    return Call(*route(request.method, request.path), lambda: {} if request.body is None else request.body, size)


def _route(method: str, target: str) -> tuple[Endpoint, Mapping[str, str], Mapping[str, str]]:
    path, _, query = target.partition("?")
    path = unquote(path)
    for endpoint in ENDPOINTS:
        if endpoint.method == method and (match := endpoint.pattern.match(path)):
            if Events in endpoint.replies:
                raise GraphError("events come only over HTTP; on the channel, ask for the job with ?wait=")
            return endpoint, match.groupdict(), dict(parse_qsl(query, True))
    raise no_route(method, path)


_kept_route = functools.lru_cache(maxsize=256)(_route)
