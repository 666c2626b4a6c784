"""Endpoints over HTTP."""

from collections.abc import AsyncIterator, Awaitable, Callable

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from gradwire_engine.core.errors import GradwireError
from gradwire_server.protocol.codecs import JSON, MSGPACK, Bytes, decode, encode_json, is_msgpack, msgpack_pieces
from gradwire_server.protocol.gathering import Gathering
from gradwire_server.protocol.messages import Encoding
from gradwire_server.protocol.problems import INTERNAL, PROBLEM_JSON, Problem
from gradwire_server.routes.dispatch import Call, dispatch, methods_of, no_route
from gradwire_server.routes.table import Endpoint, Events, Text
from gradwire_server.sessions.service import Service


def responder(endpoint: Endpoint, service: Service) -> Callable[[Request], Awaitable[Response]]:
    async def respond(request: Request) -> Response:
        body = await _body(request) if endpoint.body else b""

        def message() -> object:
            return decode(body, request.headers.get("content-type", JSON)) if body else {}

        def response(reply: object, query: Encoding) -> Response:
            if reply is None:
                return Response(status_code=endpoint.status)
            if isinstance(reply, Text):
                return Response(reply.content, endpoint.status, media_type=reply.media_type)
            if isinstance(reply, Events):
                lines = (
                    b"event: %s\ndata: %s\n\n" % (name.encode(), encode_json(data)) async for name, data in reply.stream
                )
                return StreamingResponse(lines, media_type="text/event-stream", headers={"Cache-Control": "no-store"})
            if is_msgpack(request.headers.get("accept", "")):
                return _in_pieces(msgpack_pieces(reply), endpoint.status, MSGPACK)
            return Response(encode_json(reply, packed=query.tensors == "packed"), endpoint.status, media_type=JSON)

        try:
            return await dispatch(
                service, Call(endpoint, request.path_params, request.query_params, message, len(body)), response
            )
        except GradwireError as error:
            return _refusal(Problem.of(error))

    return respond


async def _body(request: Request) -> Bytes:
    gathering = Gathering(request.headers.get("content-length"))
    async for piece in request.stream():
        gathering.add(piece)
    return gathering.body


def _in_pieces(pieces: list[Bytes], status: int, media_type: str) -> Response:
    async def stream() -> AsyncIterator[Bytes]:
        for piece in pieces:
            yield piece

    if len(pieces) == 1:
        return Response(pieces[0], status, media_type=media_type)
    return StreamingResponse(stream(), status, {"Content-Length": str(sum(map(len, pieces)))}, media_type)


async def unrouted(request: Request, _: Exception) -> Response:
    path = request.scope["path"]
    response = _refusal(Problem.of(no_route(request.method, path)))
    if methods := methods_of(path):
        response.headers["Allow"] = ", ".join(methods)
    return response


async def fault(request: Request, error: Exception) -> Response:
    return _refusal(INTERNAL)


def _refusal(problem: Problem) -> Response:
    return Response(encode_json(problem), problem.status, media_type=PROBLEM_JSON)
