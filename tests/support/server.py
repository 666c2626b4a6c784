"""`gradwire serve` as a process of its own."""

import contextlib
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx

COMMAND = str(Path(sys.executable).with_name("gradwire"))


@contextlib.contextmanager
def running_server(*options):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([COMMAND, "serve", "--port", str(port), *options]) as process:
        try:
            while not _is_ready(url):
                assert process.poll() is None, "the server ended before it was ready"
                time.sleep(0.02)
            yield url
        finally:
            process.terminate()


def _is_ready(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(f"{url}/healthz", trust_env=False).is_success
    return False
