"""Runs the application under uvicorn: in the foreground, or on a thread of the caller's process."""

import socket
import threading
import time

import uvicorn

from gradwire_server.app import create_app
from gradwire_server.settings import Settings


def _server(settings: Settings, **logging: object) -> uvicorn.Server:
    # Idle connections outlive a client's, so that the server never closes one just as a request sets out on it.
    options: dict[str, object] = {
        "access_log": False,
        "ws": "websockets-sansio",
        "ws_per_message_deflate": False,
        "ws_ping_interval": None,
        "timeout_keep_alive": 120,
        "timeout_graceful_shutdown": 5,
    }
    return uvicorn.Server(uvicorn.Config(create_app(settings), settings.host, settings.port, **options, **logging))  # type: ignore[arg-type]


def serve(settings: Settings) -> None:
    _server(settings).run()


class PrivateServer:
    """A server on a free loopback port, which ends with its process or when it is stopped."""

    def __init__(self) -> None:
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._server = _server(Settings(linger=0), log_config=None)  # polling would hold the caller's interpreter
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
