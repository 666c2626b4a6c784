"""A small network that solves u'' + u = 0, u(0) = 0, u'(0) = 1, through a loss on its own derivatives."""

import numpy as np
import typer

import gradwire as gw


def main(url: str | None = None) -> None:
    t = gw.input("t", ["points"], value=np.linspace(0, 2 * np.pi, 64))
    u = gw.nn.Linear(1)(gw.tanh(gw.nn.Linear(16)(t[:, None] / np.pi - 1)))[:, 0]
    slope = gw.grad(u, t)  # each u depends on its own t alone, so this is u'
    loss = gw.mean((gw.grad(slope, t) + u) ** 2) + u[0] ** 2 + (slope[0] - 1) ** 2
    with gw.connect(url) as client, client.session(loss) as session:
        session.train(loss, gw.optim.Adam(lr=0.02), steps=2000)
        session.minimize(loss, max_iterations=2000)
        between = np.linspace(0, 2 * np.pi, 500)
        distance = abs(session.forward(u, inputs={t: between})[u] - np.sin(between)).max()
        print(f"greatest distance from sin(t): {distance:.5f}")


if __name__ == "__main__":
    typer.run(main)
