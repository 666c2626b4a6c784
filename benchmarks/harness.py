"""What the benchmarks share."""

import contextlib
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import httpx

import gradwire as gw

Repeated = Callable[[int], object]
"""Does its work that many times."""


class Served(NamedTuple):
    url: str
    pid: int


@contextlib.contextmanager
def listening(*command: str) -> Iterator[Served]:
    """A server that takes `--port`, in a process of its own."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with httpx.Client(trust_env=False) as http, subprocess.Popen([*command, "--port", str(port)], **quiet) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    http.get(f"http://127.0.0.1:{port}/healthz")
                    break
                time.sleep(0.01)
            yield Served(f"http://127.0.0.1:{port}", process.pid)
        finally:
            process.terminate()


@contextlib.contextmanager
def serving() -> Iterator[Served]:
    command = str(Path(sys.executable).with_name("gradwire"))
    with tempfile.TemporaryDirectory() as data, listening(command, "serve", "--data", data) as served:
        yield served


@contextlib.contextmanager
def server() -> Iterator[gw.Client]:
    with serving() as served, gw.connect(served.url) as client:
        yield client


def seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def repeated(call: Callable[[], object]) -> Repeated:
    def run(count: int) -> None:
        for _ in range(count):
            call()

    return run


def in_turns(runs: Mapping[str, Repeated], rounds: int = 7, span: float = 0.25) -> dict[str, float]:
    """The median seconds of one repeat of each. They take turns of about `span`, so a slow spell falls on all."""

    def enough(run: Repeated) -> int:
        count = 1
        run(count)
        while (taken := seconds(lambda: run(count))) < span / 2:  # noqa: B023 - called at once
            count *= 4
        return max(1, round(count * span / taken))

    counts = {name: enough(run) for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            time.sleep(0.03)  # until the last one's threads have stopped spinning
            times[name].append(seconds(lambda: run(counts[name])) / counts[name])  # noqa: B023
    return {name: statistics.median(each) for name, each in times.items()}


def figure(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.5 else f"{number:#.3g}"


def row(*cells: str | float) -> None:
    print("|", " | ".join(cell if isinstance(cell, str) else figure(cell) for cell in cells), "|", flush=True)


def heading(titles: Sequence[str]) -> None:
    print()
    row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1))
