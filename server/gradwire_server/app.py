"""Assembles the application."""

import asyncio
import functools
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.routing import WebSocketRoute

from gradwire_engine.model.warm_up import warm_up
from gradwire_engine.runtime.team import Team
from gradwire_server.protocol.messages import CHANNEL
from gradwire_server.routes import channel, http, openapi
from gradwire_server.routes.table import ENDPOINTS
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
        app.add_route(endpoint.path, http.responder(endpoint, service), [endpoint.method])
    app.router.routes.append(WebSocketRoute(CHANNEL, functools.partial(channel.converse, service)))
    app.add_exception_handler(HTTPException, http.unrouted)
    app.add_exception_handler(Exception, http.fault)
    return app
