"""Runs the application under uvicorn: in the foreground, or on a thread of the caller's process."""

import logging
import signal
import socket
import sys
import threading
import time
from typing import Any

import uvicorn
from pydantic import SecretStr

from gradwire_engine.core.heap import share_one_heap
from gradwire_engine.model.warm_up import warm_up
from gradwire_server.app import Application
from gradwire_server.logs import log_to_stdout
from gradwire_server.sessions.service import Service
from gradwire_server.settings import Settings

logger = logging.getLogger("gradwire")

_LARGEST_FRAME = 16 << 20


class _Server(uvicorn.Server):
    def __init__(self, settings: Settings) -> None:
        self.service = Service(settings)
        warm_up()
        options: dict[str, Any] = {
            "access_log": False,
            "log_config": None,
            "ws": "websockets-sansio",
            "ws_max_size": min(_LARGEST_FRAME, settings.max_body),
            "ws_per_message_deflate": False,
            "ws_ping_interval": None,
            # Longer than a client's, so that the server never closes a connection just as a request sets out on it.
            "timeout_keep_alive": 120,
            "timeout_graceful_shutdown": 5,
        }
        super().__init__(uvicorn.Config(Application(self.service), settings.host, settings.port, **options))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for listener in (listener for server in self.servers for listener in server.sockets):
            logger.info("listening", extra=dict(zip(("host", "port"), listener.getsockname(), strict=False)))

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("stopping")
        self.service.drain()
        await super().shutdown(sockets)


def serve(settings: Settings) -> None:
    share_one_heap()
    log_to_stdout(settings.log_level)
    server = _Server(settings)
    sys.setswitchinterval(0.001)  # the event loop waits this long for each thread that compiles
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # uvicorn raises it again once it has shut down cleanly
    server.run()


class PrivateServer:
    """A server on a free loopback port, which ends with its process or when it is stopped."""

    def __init__(self, settings: Settings | None = None) -> None:
        """By default it stores nothing, and does not poll, which would hold the caller's interpreter."""
        settings = settings or Settings(host="127.0.0.1", data=None, api_keys=SecretStr(""), cors_origins=(), linger=0)
        self._server = _Server(settings)
        self.service = self._server.service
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
            time.sleep(0.005)

    def stop(self) -> None:
        self._server.should_exit = True
        self._thread.join()
