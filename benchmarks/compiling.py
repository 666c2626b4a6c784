"""How the time to a first gradient grows with a graph's nodes."""

import functools
import statistics
from collections.abc import Callable
from typing import Any

from harness import heading, row, seconds, server

COUNTS = (1_000, 10_000, 100_000)
Nodes = list[dict[str, Any]]


def _node(name: str, op: str, *inputs: object) -> dict[str, Any]:
    return {"name": name, "op": op, "inputs": inputs}


def _parameter(name: str, width: int) -> dict[str, Any]:
    return {"name": name, "op": "parameter", "value": [0.5] * width}


def deep(count: int, width: int) -> Nodes:
    """A chain, with links back to half its depth."""
    nodes = [
        _node(f"n{k}", "tanh", f"n{k - 1}") if k % 2 else _node(f"n{k}", "add", f"n{k - 1}", f"n{k // 2}")
        for k in range(1, count - 1)
    ]
    return [_parameter("n0", width), *nodes, _node("y", "sum", f"n{count - 2}")]


def wide(count: int, width: int) -> Nodes:
    """Many parameters, which one node joins."""
    half = range(count // 2 - 1)
    nodes = [*(_parameter(f"p{k}", width) for k in half), *(_node(f"s{k}", "sin", f"p{k}") for k in half)]
    return [*nodes, _node("all", "stack", *(f"s{k}" for k in half)), _node("y", "sum", "all")]


def main() -> None:
    shapes: dict[str, Callable[[int, int], Nodes]] = {"Deep": deep, "Wide": wide}
    heading(["Seconds to a first gradient", *(f"{count:,} nodes" for count in COUNTS), "Worst tenfold"])
    for name, make in shapes.items():
        with server() as client:  # a new width makes a new graph
            rounds = [
                [seconds(functools.partial(client.backward, "y", nodes=make(count, width))) for count in COUNTS]
                for width in (4, 5, 6)
            ]
        times = [statistics.median(each) for each in zip(*rounds, strict=True)]
        row(name, *times, max(times[1] / times[0], times[2] / times[1]))


if __name__ == "__main__":
    main()
