"""Measures how the time to a first gradient grows with the number of nodes, and with a derivative's order."""

import statistics
from typing import Any

from harness import fresh_client, print_heading, print_row, time_call

NODE_COUNTS = (1_000, 10_000, 100_000)
ORDERS = (2, 4, 8, 12)
Nodes = list[dict[str, Any]]


def _node(name: str, op: str, *inputs: object) -> dict[str, Any]:
    return {"name": name, "op": op, "inputs": inputs}


def _parameter(name: str) -> dict[str, Any]:
    return {"name": name, "op": "parameter", "value": [0.5] * 4}


def deep_graph(count: int) -> Nodes:
    """Return a chain in which every other node also uses the node at half its depth."""
    nodes = [
        _node(f"n{k}", "tanh", f"n{k - 1}") if k % 2 else _node(f"n{k}", "add", f"n{k - 1}", f"n{k // 2}")
        for k in range(1, count - 1)
    ]
    return [_parameter("n0"), *nodes, _node("y", "sum", f"n{count - 2}")]


def wide_graph(count: int) -> Nodes:
    """Return many independent parameters, which one node joins."""
    half = range(count // 2 - 1)
    nodes = [*(_parameter(f"p{k}") for k in half), *(_node(f"s{k}", "sin", f"p{k}") for k in half)]
    return [*nodes, _node("all", "stack", *(f"s{k}" for k in half)), _node("y", "sum", "all")]


def nested_derivative(order: int) -> Nodes:
    """Return a graph whose gradient is a formula's derivative of this order."""
    nodes = [_parameter("x"), {"name": "d0", "expr": "exp(-x^2 / 2) * sin(3 * x) / (1 + x^2)"}]
    nodes += [_node(f"d{k + 1}", "grad", f"d{k}", "x") for k in range(order - 1)]
    return [*nodes, _node("y", "sum", f"d{order - 1}")]


def _time_first_gradient(nodes: Nodes) -> float:
    with fresh_client() as client:
        return time_call(lambda: client.backward("y", nodes=nodes))


def main() -> None:
    print_heading(["Seconds to a first gradient", *(f"{count:,} nodes" for count in NODE_COUNTS), "Worst tenfold"])
    for name, make in {"Deep": deep_graph, "Wide": wide_graph}.items():
        times: dict[int, list[float]] = {count: [] for count in NODE_COUNTS}
        # The short runs come both before and after the long one, in case the machine's speed drifts.
        for count in (*NODE_COUNTS, *NODE_COUNTS[1::-1], NODE_COUNTS[1]):
            times[count].append(_time_first_gradient(make(count)))
        small, medium, large = map(statistics.mean, times.values())
        print_row(name, small, medium, large, max(medium / small, large / medium))
    print_heading(["Seconds to a first derivative", *(f"Order {order}" for order in ORDERS)])
    print_row("A formula of ten ops", *(_time_first_gradient(nested_derivative(order)) for order in ORDERS))


if __name__ == "__main__":
    main()
