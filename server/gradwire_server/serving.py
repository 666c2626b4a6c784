"""Runs the application under uvicorn: in the foreground, or on a thread of the caller's process."""

import signal
import socket
import sys
import threading
import time
from importlib.util import find_spec
from typing import Any

import uvicorn

from gradwire_engine.core.errors import GradwireError
from gradwire_engine.model.queries import warm_up
from gradwire_server.app import Application
from gradwire_server.logs import logger
from gradwire_server.routes.dispatch import Dispatcher, LocalDispatcher
from gradwire_server.sessions.service import Service
from gradwire_server.settings import Settings
from gradwire_server.store.database import SessionStore
from gradwire_server.store.sqlite import SqliteStore
from gradwire_server.tuning import dedicate_process

_MAX_CHANNEL_MESSAGE_BYTES = 16 << 20
_START_POLL_SECONDS = 0.005


def _open_store(settings: Settings) -> SessionStore | None:
    if settings.database:
        from gradwire_server.store.postgres import PostgresStore  # imported late, because it would slow every start

        return PostgresStore(settings.database.get_secret_value())
    return SqliteStore(settings.data, sync=settings.sync) if settings.data else None


def _create_dispatcher(settings: Settings) -> Dispatcher:
    if settings.ray:
        if not find_spec("ray"):
            raise GradwireError("--ray needs gradwire's extra 'cluster'")
        from gradwire_server.cluster.replica import Replica  # imported late, because Ray is optional

        return Replica(settings)
    service = Service(settings, _open_store(settings))
    warm_up()
    return LocalDispatcher(service)


class _UvicornServer(uvicorn.Server):
    """uvicorn with gradwire's options. It logs its addresses, and drains the dispatcher before it stops."""

    def __init__(self, settings: Settings) -> None:
        self.dispatcher = _create_dispatcher(settings)
        options: dict[str, Any] = {
            "access_log": False,
            "log_config": None,
            "ws": "websockets-sansio",
            "ws_max_size": min(_MAX_CHANNEL_MESSAGE_BYTES, settings.max_body),
            "ws_per_message_deflate": False,
            "ws_ping_interval": None,
            # Longer than a client's, so that the server never closes a connection just as a client reuses it.
            "timeout_keep_alive": 120,
            "timeout_graceful_shutdown": 5,
        }
        super().__init__(uvicorn.Config(Application(self.dispatcher), settings.host, settings.port, **options))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for server in self.servers:
            for listener in server.sockets:
                host, port, *_ = listener.getsockname()
                logger.info("listening", extra={"host": host, "port": port})

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("stopping")
        self.dispatcher.drain()
        await super().shutdown(sockets)


def serve(settings: Settings) -> None:
    """Serve until SIGINT or SIGTERM. The process must be doing nothing else."""
    dedicate_process(settings)
    server = _UvicornServer(settings)
    # uvicorn raises the signal again after a clean shutdown. This handler makes the exit status 0.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    server.run()


class PrivateServer:
    """A server on a thread of this process, at a free loopback port. It runs until `stop`, or the process's exit."""

    def __init__(self, settings: Settings | None = None) -> None:
        self._server = _UvicornServer(settings or Settings.private())
        self.dispatcher = self._server.dispatcher
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="gradwire-server", daemon=True
        )
        self._thread.start()
        while not self._server.started:
            if not self._thread.is_alive():
                raise RuntimeError("the private server did not start")
            time.sleep(_START_POLL_SECONDS)

    def stop(self) -> None:
        self._server.should_exit = True
        self._thread.join()
