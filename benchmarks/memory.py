"""A transformer's peak beside PyTorch's, and a server's memory as graphs come and go. For Linux."""

import multiprocessing
import os
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import with_gradwire
from harness import Repeated, heading, row, serving
from start_up import random_formula
from workloads import Workload, classifier, transformer

import gradwire as gw

GRAPHS = 5000


def megabytes(pid: int, field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) / 1024


def _peak(pid: int, start: Callable[[Workload], Repeated]) -> float:
    start(classifier([2, 2], 2))(1)  # each library loads some of itself on first use
    work = transformer()
    Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    idle = megabytes(pid)
    start(work)(10)
    return megabytes(pid, "VmHWM") - idle


def _pytorch_peak() -> float:
    import with_pytorch

    return _peak(os.getpid(), with_pytorch.loop)


def peaks() -> None:
    with serving() as served, gw.connect(served.url) as client:
        ours = _peak(served.pid, lambda work: with_gradwire.job(client, work))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        theirs = fresh.submit(_pytorch_peak).result()
    heading(["Peak MB over the idle process", "gradwire", "PyTorch", "Ratio"])
    row("Ten steps of the transformer", ours, theirs, ours / theirs)


def turnover() -> None:
    rng, levels = np.random.default_rng(0), []
    with serving() as served, gw.connect(served.url) as client:
        for count in range(1, GRAPHS + 1):
            point = rng.random(rng.integers(2, 50_000))
            with client.session(random_formula(rng, point)) as session:
                session.backward("y")
            if count % 1000 == 0:
                levels.append(megabytes(served.pid))
    heading(["After this many graphs", *(f"{count:,}" for count in range(1000, GRAPHS + 1, 1000))])
    row("Resident MB", *levels)


def main() -> None:
    peaks()
    turnover()


if __name__ == "__main__":
    main()
