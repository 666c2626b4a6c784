"""How the time to a first gradient grows with a graph's nodes."""

import statistics
from typing import Any

from harness import heading, row, seconds, server

COUNTS = (1_000, 10_000, 100_000)
Nodes = list[dict[str, Any]]


def _node(name: str, op: str, *inputs: object) -> dict[str, Any]:
    return {"name": name, "op": op, "inputs": inputs}


def _parameter(name: str) -> dict[str, Any]:
    return {"name": name, "op": "parameter", "value": [0.5] * 4}


def deep(count: int) -> Nodes:
    """A chain, with links back to half its depth."""
    nodes = [
        _node(f"n{k}", "tanh", f"n{k - 1}") if k % 2 else _node(f"n{k}", "add", f"n{k - 1}", f"n{k // 2}")
        for k in range(1, count - 1)
    ]
    return [_parameter("n0"), *nodes, _node("y", "sum", f"n{count - 2}")]


def wide(count: int) -> Nodes:
    """Many parameters, which one node joins."""
    half = range(count // 2 - 1)
    nodes = [*(_parameter(f"p{k}") for k in half), *(_node(f"s{k}", "sin", f"p{k}") for k in half)]
    return [*nodes, _node("all", "stack", *(f"s{k}" for k in half)), _node("y", "sum", "all")]


def _first_gradient(nodes: Nodes) -> float:
    with server() as client:
        return seconds(lambda: client.backward("y", nodes=nodes))


def main() -> None:
    heading(["Seconds to a first gradient", *(f"{count:,} nodes" for count in COUNTS), "Worst tenfold"])
    for name, make in {"Deep": deep, "Wide": wide}.items():
        times: dict[int, list[float]] = {count: [] for count in COUNTS}
        for count in (*COUNTS, *COUNTS[1::-1], COUNTS[1]):  # the short ones on both sides of the long one
            times[count].append(_first_gradient(make(count)))
        small, medium, large = map(statistics.mean, times.values())
        row(name, small, medium, large, max(medium / small, large / medium))


if __name__ == "__main__":
    main()
