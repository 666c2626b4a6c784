"""What a sparse step costs as its table grows, and what a second hogwild worker gains."""

import numpy as np
from harness import Repeated, heading, in_turns, row, server

import gradwire as gw

RATINGS = 100_000


def training(client: gw.Client, rows: int, workers: int) -> Repeated:
    rng = np.random.default_rng(0)
    user, item = (gw.input(name, ["batch"], value=rng.integers(0, rows, RATINGS)) for name in ("user", "item"))
    u, v = (gw.nn.Embedding(rows, 32, sparse=True)(ids) for ids in (user, item))
    loss = gw.mse_loss(gw.vecdot(u, v), gw.input("stars", ["batch"], value=rng.random(RATINGS)))
    session = client.session(loss, dtype="float32", durable=False)
    session.set_optimizer(gw.optim.Adagrad())
    return lambda steps: session.train(
        loss, steps=steps, batch_size=128, workers=workers, parallel="hogwild", progress=False
    )


def main() -> None:
    heading(["Rows in each table", "One worker, µs a step", "Two hogwild workers", "Gain"])
    for rows in (10_000, 100_000, 1_000_000):
        with server() as client:
            one, two = in_turns({str(workers): training(client, rows, workers) for workers in (1, 2)}).values()
        row(f"{rows:,}", one * 1e6, two * 1e6, one / two)


if __name__ == "__main__":
    main()
