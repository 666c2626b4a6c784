"""A recommender that keeps learning as ratings and users arrive, for MovieLens."""

import time
from pathlib import Path

import numpy as np
import typer

import gradwire as gw

FACTORS = 32


def main(data: Path, epochs: int = 20, workers: int = 2, url: str | None = None) -> None:
    """The data is comma-separated: a header, then a user, an item and a rating in each row."""
    ratings = np.loadtxt(data, delimiter=",", skiprows=1, usecols=(0, 1, 2), encoding="utf-8-sig", quotechar='"')
    ratings = np.random.default_rng(0).permutation(ratings)
    (user_ids, users), (item_ids, items) = (np.unique(ratings[:, k], return_inverse=True) for k in (0, 1))
    held_out = np.arange(len(ratings)) < len(ratings) // 10
    first_users = len(user_ids) * 9 // 10

    # Column 0 of each table is a bias, and the rest are factors.
    start = gw.init.Normal(std=0.03)
    of_users = gw.parameter("users", shape=[first_users, 1 + FACTORS], init=start, sparse=True)
    of_items = gw.parameter("items", shape=[len(item_ids), 1 + FACTORS], init=start, sparse=True)
    user, item = (gw.input(name, ["batch"], dtype="int64") for name in ("user", "item"))
    stars = gw.input("stars", ["batch"])

    def predicted(u: gw.Tensor, v: gw.Tensor) -> gw.Tensor:
        return ratings[~held_out, 2].mean() + u[..., 0] + v[..., 0] + gw.vecdot(u[..., 1:], v[..., 1:])

    u, v = gw.embedding(user, of_users), gw.embedding(item, of_items)
    error = gw.mse_loss(predicted(u, v), stars)
    loss = error + 0.08 * gw.mean(gw.sum(u**2 + v**2, axis=1))
    # For one user, whose rated items come as `item`.
    who = gw.input("who", dtype="int64")
    unseen = gw.index_add(predicted(of_users[who], of_items), item, -np.inf)
    _, top_ten = gw.topk(unseen, k=min(10, len(item_ids)))

    def rows(chosen: np.ndarray) -> dict[gw.Tensor, np.ndarray]:
        return {user: users[chosen], item: items[chosen], stars: ratings[chosen, 2]}

    with gw.connect(url) as client, client.session(loss, dtype="float32") as session:
        session.set_optimizer(gw.optim.Adagrad(lr=0.08, eps=0.005))
        began = time.perf_counter()
        for known in (first_users, len(user_ids)):  # the last tenth of the users arrives later
            session.grow({of_users: known})
            session.assign(rows(~held_out & (users < known)))
            session.train(loss, epochs=epochs, batch_size=128, workers=workers, parallel="hogwild")
        rmse = session.forward(error, inputs=rows(held_out))[error] ** 0.5
        print(f"RMSE {rmse:.3f} after {time.perf_counter() - began:.1f} s")

        newest = len(user_ids) - 1
        session.step(loss, inputs={user: [newest], item: [0], stars: [5]})  # a rating, as it arrives
        best = session.forward(top_ten, inputs={who: newest, item: [0, *items[users == newest]]})[top_ten]
        print(f"for user {user_ids[newest]:.0f}:", *item_ids[best].astype(int))


if __name__ == "__main__":
    typer.run(main)
