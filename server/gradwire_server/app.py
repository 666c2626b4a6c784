"""Assembles the application."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from gradwire_engine.model.warm_up import warm_up
from gradwire_engine.runtime.team import Team
from gradwire_server.protocol.messages import CHANNEL
from gradwire_server.routes import channel, http, openapi
from gradwire_server.routes.lingering import Lingering
from gradwire_server.routes.table import ENDPOINTS
from gradwire_server.sessions.service import Service
from gradwire_server.settings import Settings

_CALL_THREADS = 32


class _Application(FastAPI):
    def __init__(self, service: Service, settings: Settings, **options: Any) -> None:
        super().__init__(**options)
        self._service, self._settings = service, settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Ahead of the middleware, which every message would otherwise climb through twice.
        if scope["type"] == "websocket" and scope["path"] == CHANNEL:
            await channel.converse(self._service, Lingering(self._settings.linger), receive, send)
        else:
            await super().__call__(scope, receive, send)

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

    app = _Application(service, settings, title="gradwire", lifespan=lifespan, redoc_url=None)
    for endpoint in ENDPOINTS:
        app.add_route(endpoint.path, http.responder(endpoint, service), [endpoint.method])
    app.add_exception_handler(HTTPException, http.unrouted)
    app.add_exception_handler(Exception, http.fault)
    return app
