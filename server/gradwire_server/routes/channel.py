"""Endpoints over a WebSocket, for callers in a hot loop. Requests are answered in order, each in its own encoding."""

import asyncio
import logging
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, unquote

from fastapi import WebSocket, WebSocketDisconnect

from gradwire_engine.core.errors import GradwireError, GraphError
from gradwire_server.protocol.codecs import JSON, MSGPACK, decode, encode_json, encode_msgpack
from gradwire_server.protocol.messages import ChannelRequest, Encoding
from gradwire_server.protocol.problems import INTERNAL, Problem
from gradwire_server.routes.dispatch import SMALL_BODY, Call, dispatch, no_route
from gradwire_server.routes.table import ENDPOINTS, Events, Text
from gradwire_server.sessions.service import Service

logger = logging.getLogger("gradwire")


async def converse(service: Service, socket: WebSocket) -> None:
    await socket.accept()
    with suppress(WebSocketDisconnect):
        while (frame := await socket.receive())["type"] == "websocket.receive":
            if frame.get("bytes") is None:
                await socket.send_text((await _answer(service, frame["text"].encode(), JSON)).decode())
            else:
                await socket.send_bytes(await _answer(service, frame["bytes"], MSGPACK))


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
    path, _, query = request.path.partition("?")
    path, body = unquote(path), {} if request.body is None else request.body
    for endpoint in ENDPOINTS:
        if endpoint.method == request.method and (match := endpoint.pattern.match(path)):
            if Events in endpoint.replies:
                raise GraphError("events come only over HTTP; on the channel, ask for the job with ?wait=")
            return Call(endpoint, match.groupdict(), dict(parse_qsl(query, True)) if query else {}, lambda: body, size)
    raise no_route(request.method, path)
