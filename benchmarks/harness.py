"""What the benchmarks share: starting a server, timing calls, and printing Markdown tables."""

import contextlib
import os
import re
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
from gradwire_engine.codegen import disk_cache

Repeater = Callable[[int], object]
"""A function that does some work a given number of times."""


class RunningServer(NamedTuple):
    url: str
    pid: int


@contextlib.contextmanager
def run_server(*command: str, **variables: str) -> Iterator[RunningServer]:
    """Run any server that takes `--port` as a subprocess, and wait until it answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": os.environ | variables}
    with httpx.Client(trust_env=False) as http, subprocess.Popen([*command, "--port", str(port)], **options) as process:
        try:
            while process.poll() is None:
                with contextlib.suppress(httpx.TransportError):
                    http.get(f"{url}/healthz")
                    break
                time.sleep(0.01)
            yield RunningServer(url, process.pid)
        finally:
            process.terminate()


@contextlib.contextmanager
def kernel_cache(*, has_kernels: bool = False) -> Iterator[dict[str, str]]:
    """Yield the variables for a process that finds the fixed kernels on disk, and by default no generated one."""
    disk_cache.FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as cache:
        for folder in disk_cache.FOLDER.parent.iterdir():
            if has_kernels or folder != disk_cache.FOLDER:
                (Path(cache) / folder.name).symlink_to(folder)
        yield {"NUMBA_CACHE_DIR": cache}


@contextlib.contextmanager
def run_gradwire(*, has_kernels: bool = False) -> Iterator[RunningServer]:
    """Run `gradwire serve` on a temporary data folder."""
    command = str(Path(sys.executable).with_name("gradwire"))
    with (
        tempfile.TemporaryDirectory() as data,
        kernel_cache(has_kernels=has_kernels) as variables,
        run_server(command, "serve", "--data", data, **variables) as server,
    ):
        yield server


@contextlib.contextmanager
def fresh_client() -> Iterator[gw.Client]:
    """Yield a client of a server that has just started."""
    with run_gradwire() as server, gw.connect(server.url) as client:
        yield client


def time_call(call: Callable[[], object]) -> float:
    """Return the seconds that one call takes."""
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def repeater(call: Callable[[], object]) -> Repeater:
    def run(count: int) -> None:
        for _ in range(count):
            call()

    return run


def time_interleaved(runs: Mapping[str, Repeater], samples: int = 7, seconds: float = 0.25) -> dict[str, float]:
    """Return the median seconds of one repetition of each run, over samples that last about `seconds` each.

    The runs alternate, so that a slow spell of the machine affects them all alike.
    """

    def calibrate(run: Repeater) -> int:
        count = 1
        run(count)  # a warm-up, which may compile
        while (elapsed := time_call(lambda: run(count))) < seconds / 2:  # noqa: B023 - called at once
            count *= 4
        return max(1, round(count * seconds / elapsed))

    counts = {name: calibrate(run) for name, run in runs.items()}
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(samples):
        for name, run in runs.items():
            time.sleep(0.03)  # lets the previous run's threads stop spinning
            times[name].append(time_call(lambda: run(counts[name])) / counts[name])  # noqa: B023 - called at once
    return {name: statistics.median(values) for name, values in times.items()}


def resident_mb(pid: int) -> float:
    return _status_mb(pid, "VmRSS")


def peak_growth_mb(pid: int, call: Callable[[], object]) -> float:
    """Return how far a process's resident memory rises, at its peak, during a call."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = resident_mb(pid)
    call()
    return _status_mb(pid, "VmHWM") - before


def _status_mb(pid: int, field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def print_heading(titles: Sequence[str]) -> None:
    print()
    print_row(*titles)
    print("|---|" + "--:|" * (len(titles) - 1))


def print_row(*cells: str | float) -> None:
    print("|", " | ".join(cell if isinstance(cell, str) else _format_number(cell) for cell in cells), "|", flush=True)


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.5 else f"{number:#.3g}"
