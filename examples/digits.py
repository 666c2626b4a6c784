"""A 784-300-100-10 digit classifier with batch norm and dropout, for MNIST."""

import math
import time
from pathlib import Path

import typer
from mnist_file import load

import gradwire as gw

BATCH = 200


def shifted(images: gw.Tensor, reach: int) -> gw.Tensor:
    """Each image moved by its own random number of pixels, up to `reach` along each axis."""
    side = 28 + 2 * reach
    padded = gw.flatten(gw.pad(images, widths=[(0, 0), (reach, reach), (reach, reach)]), start_axis=1)
    down, right = (gw.astype(gw.random_uniform(shape=["batch", 1], high=2 * reach + 1), dtype="int64") for _ in "yx")
    pixels = gw.flatten(gw.arange(stop=28)[:, None] * side + gw.arange(stop=28))
    return gw.take_along_axis(padded, down * side + right + pixels)


def main(data: Path, epochs: int = 60, shift: int = 0, validate: bool = False, url: str | None = None) -> None:
    """With --validate, a sixth of the training rows is scored instead of the test set: choose settings that way."""
    images, digit = gw.input("images", ["batch", 28, 28], dtype="uint8"), gw.input("digit", ["batch"], dtype="int64")
    noise = 0.5 if shift else 1.0  # shifts do part of dropout's work
    layers = [gw.nn.Dropout(0.2 * noise)]
    for width in (300, 100):
        layers += [gw.nn.Linear(width, bias=False), gw.nn.BatchNorm1d(), gw.relu, gw.nn.Dropout(0.2 * noise)]
    layers.append(gw.nn.Linear(10))

    def network(x: gw.Tensor) -> gw.Tensor:
        x = gw.flatten(x, start_axis=1) / 255
        for layer in layers:
            x = layer(x)
        return x

    loss = gw.cross_entropy(network(shifted(images, shift) if shift else images), digit, label_smoothing=0.1)
    accuracy = gw.mean(gw.argmax(network(images), axis=1) == digit)

    train, test = load(data, "train"), load(data, "test")
    if validate:
        cut = len(train[0]) * 5 // 6
        train, test = (train[0][:cut], train[1][:cut]), (train[0][cut:], train[1][cut:])
    schedule = gw.optim.CosineAnnealingLR(T_max=epochs * math.ceil(len(train[0]) / BATCH))
    with gw.connect(url) as client, client.session(loss, dtype="float32") as session:
        start = time.perf_counter()
        session.assign({images: train[0], digit: train[1]})
        session.train(
            loss, gw.optim.AdamW(lr=5e-3, weight_decay=0.05, schedule=schedule), epochs=epochs, batch_size=BATCH
        )
        score = session.forward(accuracy, inputs={images: test[0], digit: test[1]})[accuracy]
        print(f"accuracy {score:.2%} after {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    typer.run(main)
