"""What the benchmarks share."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx

import gradwire as gw


@contextlib.contextmanager
def server() -> Iterator[gw.Client]:
    """A client of `gradwire serve`, in a process of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [str(Path(sys.executable).with_name("gradwire")), "serve", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process, httpx.Client(trust_env=False) as http:
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    http.get(f"http://127.0.0.1:{port}/healthz")
                    break
                time.sleep(0.01)
            with gw.connect(f"127.0.0.1:{port}") as client:
                yield client
        finally:
            process.terminate()


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def seconds_each(run: Callable[[int], object]) -> float:
    """The best of three, each with enough repeats to last a third of a second."""
    count = 2
    run(count)
    while seconds(lambda: run(count)) < 0.33:  # noqa: B023 - called at once
        count *= 2
    return min(seconds(lambda: run(count)) for _ in range(3)) / count
