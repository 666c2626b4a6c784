"""A small convolutional network, for MNIST."""

import math
import time
from pathlib import Path

import typer
from mnist_file import load

import gradwire as gw

BATCH = 50


def main(data: Path, epochs: int = 4, url: str | None = None) -> None:
    images, digit = gw.input("images", ["batch", 28, 28], dtype="uint8"), gw.input("digit", ["batch"], dtype="int64")
    x = images[:, None] / 255
    for channels in (16, 32):
        x = gw.relu(gw.max_pool2d(gw.nn.Conv2d(channels, 5)(x), kernel_size=2))
    x = gw.relu(gw.nn.Linear(128)(gw.flatten(x, start_axis=1)))
    logits = gw.nn.Linear(10)(gw.dropout(x, p=0.2))
    loss, accuracy = gw.cross_entropy(logits, digit, label_smoothing=0.05), gw.mean(gw.argmax(logits, axis=1) == digit)

    train, test = load(data, "train"), load(data, "test")
    schedule = gw.optim.CosineAnnealingLR(T_max=epochs * math.ceil(len(train[0]) / BATCH))
    with gw.connect(url) as client, client.session(loss, dtype="float32") as session:
        start = time.perf_counter()
        session.assign({images: train[0], digit: train[1]})
        session.train(loss, gw.optim.AdamW(lr=3e-3, schedule=schedule), epochs=epochs, batch_size=BATCH)
        score = session.forward(accuracy, inputs={images: test[0], digit: test[1]})[accuracy]
        print(f"accuracy {score:.2%} after {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    typer.run(main)
