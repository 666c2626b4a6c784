"""The rate constants of A -> B -> C, fitted through `odeint` to measurements of B."""

import numpy as np
import typer

import gradwire as gw


def main(url: str | None = None) -> None:
    """The data are simulated, with rate constants of 0.9 and 0.25."""
    times = np.linspace(0.5, 12, 24)
    measured = 0.9 / (0.9 - 0.25) * (np.exp(-0.25 * times) - np.exp(-0.9 * times))
    measured += np.random.default_rng(0).normal(0, 0.005, times.size)

    k1, k2 = gw.parameter("k1", 0.5), gw.parameter("k2", 0.1)
    _, b = gw.odeint(lambda t, a, b: [-k1 * a, k1 * a - k2 * b], [1, 0], times, start=0)
    residuals = b - measured
    with gw.connect(url) as client, client.session(residuals) as session:
        print(session.least_squares(residuals, bounds={k1: (0, None), k2: (0, None)}))


if __name__ == "__main__":
    typer.run(main)
