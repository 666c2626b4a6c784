"""Measures the gradients of loops with a small state, beside the same gradients written by hand in numba."""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from harness import print_heading, print_row, repeater, time_interleaved

from gradwire_engine.graph.graph import Graph
from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Model
from gradwire_engine.model.queries import backward

LENGTH = 10_000


@numba.njit(error_model="numpy")
def garch(w: Any, data: Any) -> tuple[float, Any]:
    variances, variance, loss = np.empty(len(data)), 1.0, 0.0
    for t, x in enumerate(data):
        variances[t] = variance
        loss += math.log(variance) + x * x / variance
        variance = w[0] + w[1] * x * x + w[2] * variance
    adjoint = by_constant = by_shock = by_memory = 0.0
    for t in range(len(data) - 1, -1, -1):
        square, variance = data[t] ** 2, variances[t]
        by_constant += adjoint
        by_shock += adjoint * square
        by_memory += adjoint * variance
        adjoint = adjoint * w[2] + (1 - square / variance) / variance
    return loss, np.array([by_constant, by_shock, by_memory])


@numba.njit(error_model="numpy")
def hidden_markov(w: Any, data: Any) -> tuple[float, Any]:
    """The forward algorithm on logarithms. `w` has the logarithms of the transitions, and state `j` emits near `j`."""
    shares, state, previous = np.empty((len(data), 4, 4)), np.zeros(4), np.empty(4)
    for t, x in enumerate(data):
        for j in range(4):
            previous[j] = state[j]
        for j in range(4):
            largest, total = -math.inf, 0.0
            for i in range(4):
                largest = max(largest, previous[i] + w[i, j])
            for i in range(4):
                shares[t, i, j] = math.exp(previous[i] + w[i, j] - largest)
                total += shares[t, i, j]
            for i in range(4):
                shares[t, i, j] /= total
            state[j] = largest + math.log(total) - (x - j) ** 2
    adjoint, gradient = np.ones(4), np.zeros((4, 4))
    for t in range(len(data) - 1, -1, -1):
        for j in range(4):
            previous[j], adjoint[j] = adjoint[j], 0
        for i in range(4):
            for j in range(4):
                gradient[i, j] += shares[t, i, j] * previous[j]
                adjoint[i] += shares[t, i, j] * previous[j]
    return state.sum(), gradient


@numba.njit(error_model="numpy")
def oscillator(w: Any, data: Any) -> tuple[float, Any]:
    """Euler's steps of a driven Duffing oscillator, whose damping and two stiffnesses are `w`."""
    states, q, p, loss = np.empty((len(data), 2)), 0.0, 0.0, 0.0
    for t, x in enumerate(data):
        states[t, 0], states[t, 1] = q, p
        loss += q * q
        q, p = q + 0.01 * p, p + 0.01 * (x - w[0] * p - w[1] * q - w[2] * q**3)
    by_q = by_p = by_damping = by_linear = by_cubic = 0.0
    for t in range(len(data) - 1, -1, -1):
        q, p, force = states[t, 0], states[t, 1], -0.01 * by_p
        by_damping += force * p
        by_linear += force * q
        by_cubic += force * q**3
        by_q, by_p = by_q + 2 * q + force * (w[1] + 3 * w[2] * q * q), by_p + 0.01 * by_q + force * w[0]
    return loss, np.array([by_damping, by_linear, by_cubic])


def measure(title: str, by_hand: Callable[..., Any], w: Any, carry: dict[str, Any], loss: str, **body: str) -> None:
    """The body's node `a2` is the next value of the carry `a`, and the loop collects its node `term` if it has one."""
    data = np.random.default_rng(0).standard_normal(LENGTH)
    loop = {"name": "loop", "op": "scan", "carry": carry, "each": {"x": "data"}, "next": {a: f"{a}2" for a in carry}}
    loop |= {"body": [{"name": k, "expr": expr} for k, expr in body.items()], "collect": list(body.keys() & {"term"})}
    inputs = {"data": data, "levels": np.arange(4.0), "flat": np.zeros(4)}
    leaves = [{"name": name, "op": "input", "value": value} for name, value in inputs.items()]
    model = Model(Graph([{"name": "w", "op": "parameter", "value": w}, *leaves, loop, {"name": "y", "expr": loss}]))
    calls = {"gradwire": lambda: backward(model, "y", None, Feed()), "by hand": lambda: by_hand(w, data)}
    np.testing.assert_allclose(calls["gradwire"]().gradients["w"], by_hand(w, data)[1], rtol=1e-8)
    ours, theirs = time_interleaved({name: repeater(call) for name, call in calls.items()}).values()
    print_row(title, ours * 1e6, theirs * 1e6, ours / theirs)


def main() -> None:
    print_heading([f"µs for the gradient of {LENGTH:,} iterations", "gradwire", "By hand", "Ratio"])
    measure(
        "A GARCH variance",
        garch,
        np.array([0.2, 0.1, 0.7]),
        {"v": 1},
        "sum(loop.term)",
        v2="w[0] + w[1] * x^2 + w[2] * v",
        term="log(v) + x^2 / v",
    )
    measure(
        "A hidden Markov model of 4 states",
        hidden_markov,
        np.log(np.eye(4) * 0.6 + 0.1),
        {"a": "flat"},
        "sum(loop.a)",
        a2="logsumexp(a[:, None] + w, axis=0) - (x - levels)^2",
    )
    measure(
        "A Duffing oscillator",
        oscillator,
        np.array([0.5, 1.0, 0.3]),
        {"q": 0, "p": 0},
        "sum(loop.term)",
        q2="q + 0.01 * p",
        p2="p + 0.01 * (x - w[0] * p - w[1] * q - w[2] * q^3)",
        term="q^2",
    )


if __name__ == "__main__":
    main()
