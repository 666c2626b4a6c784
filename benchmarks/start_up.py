"""Measures how soon a server is ready, how soon it answers for a new formula, and how long a command takes."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import print_heading, print_row, run_gradwire, time_call

import gradwire as gw

FUNCTIONS = ["sin", "cos", "tanh", "exp", "log1p", "sigmoid", "softplus", "sqrt", "atan", "erf"]


def random_formula(rng: np.random.Generator, point: object) -> list[dict[str, object]]:
    a, b, c, d, e = rng.choice(FUNCTIONS, 5)
    expr = f"sum({a}(x) * {b}(x) / (2 + {c}({d}(x))) - {e}(x))"
    return [{"name": "x", "op": "parameter", "value": point}, {"name": "y", "expr": expr}]


def _seconds_to_ready() -> float:
    start = time.perf_counter()
    with run_gradwire(has_kernels=True):
        return time.perf_counter() - start


def _seconds_to_fit(data: Path, **variables: str) -> float:
    command = [Path(sys.executable).with_name("gradwire"), "fit", data, "y ~ a * x + b"]
    return time_call(lambda: subprocess.run(command, check=True, capture_output=True, env=os.environ | variables))


def _seconds_for_formulas(*, has_kernels: bool) -> list[float]:
    rng = np.random.default_rng(0)
    graphs = [random_formula(rng, rng.random(1000)) for _ in range(20)]
    with run_gradwire(has_kernels=has_kernels) as server, gw.connect(server.url) as client:
        return [time_call(functools.partial(client.backward, "y", nodes=nodes)) for nodes in graphs]


def _print_times(title: str, seconds: list[float]) -> None:
    print_row(f"{title}, {len(seconds)} times", statistics.median(seconds) * 1e3, max(seconds) * 1e3)


def main() -> None:
    print_heading(["ms", "Median", "Worst"])
    _seconds_for_formulas(has_kernels=True)  # This fills the caches on disk.
    _print_times("From `gradwire serve` to ready", [_seconds_to_ready() for _ in range(5)])
    _print_times("The gradient of a new ten-op formula", _seconds_for_formulas(has_kernels=False))
    _print_times("The same after a restart", _seconds_for_formulas(has_kernels=True))
    with tempfile.TemporaryDirectory() as folder:
        (data := Path(folder) / "data.csv").write_text("x,y\n1,2.1\n2,3.9\n3,6.2\n")
        first = [_seconds_to_fit(data, NUMBA_CACHE_DIR=f"{folder}/{k}") for k in range(3)]
        later = [_seconds_to_fit(data, NUMBA_CACHE_DIR=f"{folder}/0") for _ in range(5)]
    _print_times("`gradwire fit` on three rows", later)
    _print_times("The same as a machine's first", first)


if __name__ == "__main__":
    main()
