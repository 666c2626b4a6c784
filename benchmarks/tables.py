"""What a sparse step costs as its table grows, and what a second hogwild worker gains."""

import numpy as np
from harness import seconds_each, server

import gradwire as gw

RATINGS = 100_000


def step_seconds(client: gw.Client, rows: int, workers: int) -> float:
    rng = np.random.default_rng(0)
    user, item = (gw.input(name, ["batch"], value=rng.integers(0, rows, RATINGS)) for name in ("user", "item"))
    u, v = (gw.nn.Embedding(rows, 32, sparse=True)(ids) for ids in (user, item))
    loss = gw.mse_loss(gw.vecdot(u, v), gw.input("stars", ["batch"], value=rng.random(RATINGS)))
    with client.session(loss, dtype="float32") as session:
        session.set_optimizer(gw.optim.Adagrad())
        return seconds_each(
            lambda steps: session.train(
                loss, steps=steps, batch_size=128, workers=workers, parallel="hogwild", progress=False
            )
        )


def main() -> None:
    print("| Rows in each table | One worker, µs a step | Two hogwild workers | Gain |\n|--:|--:|--:|--:|")
    with server() as client:
        for rows in (10_000, 100_000, 1_000_000):
            one, two = (step_seconds(client, rows, workers) * 1e6 for workers in (1, 2))
            print(f"| {rows:,} | {one:.1f} | {two:.1f} | {one / two:.2f} |")


if __name__ == "__main__":
    main()
