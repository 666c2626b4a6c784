"""Assembles the application: each endpoint decodes, calls its handler off the event loop, and encodes."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException

from gradwire_engine.core.errors import GradwireError, LimitError, quote, suggestion
from gradwire_engine.model.warm_up import warm_up
from gradwire_engine.runtime.team import Team
from gradwire_server.protocol.codecs import JSON, MSGPACK, decode, encode_json, encode_msgpack, is_msgpack
from gradwire_server.protocol.problems import PROBLEM_JSON, Problem
from gradwire_server.routes import openapi
from gradwire_server.routes.table import ENDPOINTS, Endpoint, Events, Text
from gradwire_server.sessions.service import Service
from gradwire_server.settings import Settings

_CALL_THREADS = 32


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        return openapi.document()


def create_app(settings: Settings) -> FastAPI:
    service = Service(Team(settings.threads))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_CALL_THREADS, "gradwire-call"))
        warm_up()
        yield
        service.close()

    app = _Application(title="gradwire", lifespan=lifespan, redoc_url=None)
    for endpoint in ENDPOINTS:
        app.add_route(endpoint.path, _responder(endpoint, service), [endpoint.method])
    app.add_exception_handler(HTTPException, _no_route)
    app.add_exception_handler(Exception, _fault)
    return app


def _responder(endpoint: Endpoint, service: Service) -> Callable[[Request], Awaitable[Response]]:
    async def respond(request: Request) -> Response:
        body = await request.body() if endpoint.body else b""

        def arguments() -> dict[str, Any]:
            media_type = request.headers.get("content-type", JSON)
            return endpoint.arguments(
                service, request.path_params, query, lambda: decode(body or b"{}", media_type if body else JSON)
            )

        def response(reply: object) -> Response:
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
                return Response(encode_msgpack(reply), endpoint.status, media_type=MSGPACK)
            return Response(encode_json(reply, packed=query.tensors == "packed"), endpoint.status, media_type=JSON)

        try:
            query = endpoint.query.read(dict(request.query_params))
            if endpoint.is_async:
                return response(await endpoint.handler(**(await asyncio.to_thread(arguments) if body else arguments())))
            return await asyncio.to_thread(lambda: response(endpoint.handler(**arguments())))
        except GradwireError as error:
            return _refusal(Problem.of(error))
        except MemoryError:
            return _refusal(Problem.of(LimitError("the server has too little memory for this call")))

    return respond


def _refusal(problem: Problem, headers: dict[str, str] | None = None) -> Response:
    return Response(encode_json(problem), problem.status, headers, PROBLEM_JSON)


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = request.scope["path"]
    methods = [
        method for route in request.app.routes if route.path_regex.match(path) for method in sorted(route.methods)
    ]
    if methods:
        refusal = GradwireError(f"{quote(path)} takes {', '.join(methods)}, got {request.method}", code="wrong_method")
        return _refusal(Problem.of(refusal, error.status_code), {"Allow": ", ".join(methods)})
    session_id = [*path.split("/"), "", "", ""][3] or "{id}"
    paths = {endpoint.path.replace("{id}", session_id) for endpoint in ENDPOINTS}
    refusal = GradwireError(
        f"there is no route {quote(path)}{suggestion(path, paths) or '; see /docs'}", code="unknown_route"
    )
    return _refusal(Problem.of(refusal, error.status_code))


async def _fault(request: Request, error: Exception) -> Response:
    return _refusal(Problem.of(GradwireError("this is a fault in the server; its log has more", code="internal")))
