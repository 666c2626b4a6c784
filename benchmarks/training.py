"""A training job, wire included, beside the same loop in PyTorch in this process: `training.py [NAME...]`."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from harness import seconds_each, server
from torch.nn import functional

import gradwire as gw

RATE = 1e-4
rng = np.random.default_rng(0)


@dataclass
class Workload:
    parameters: dict[str, np.ndarray]
    data: dict[str, np.ndarray]
    loss: Callable[..., Any]
    """Of `gradwire` or `torch.nn.functional`, then all tensors by name."""
    adam: bool = True
    batch_size: int | None = None


def classifier(sizes: list[int], rows: int, batch_size: int | None = None) -> Workload:
    parameters = {}
    for k in range(len(sizes) - 1):
        parameters[f"w{k}"] = rng.standard_normal((sizes[k + 1], sizes[k]), "float32") / sizes[k] ** 0.5
        parameters[f"b{k}"] = np.zeros(sizes[k + 1], "float32")

    def loss(nn: Any, x: Any, label: Any, **p: Any) -> Any:
        for k in range(len(sizes) - 1):
            x = nn.linear(nn.relu(x) if k else x, p[f"w{k}"], p[f"b{k}"])
        return nn.cross_entropy(x, label)

    data = {"x": rng.random((rows, sizes[0]), "float32"), "label": rng.integers(0, sizes[-1], rows)}
    return Workload(parameters, data, loss, batch_size=batch_size)


def convolutional() -> Workload:
    shapes = {"first": (16, 1, 5, 5), "second": (32, 16, 5, 5), "head": (10, 512)}
    parameters = {name: rng.standard_normal(shape, "float32") / 20 for name, shape in shapes.items()}

    def loss(nn: Any, x: Any, label: Any, first: Any, second: Any, head: Any) -> Any:
        for weight in (first, second):
            x = nn.relu(nn.max_pool2d(nn.conv2d(x, weight), kernel_size=2))
        return nn.cross_entropy(nn.linear(gw.flatten(x, start_axis=1) if nn is gw else x.flatten(1), head), label)

    return Workload(parameters, {"x": rng.random((64, 1, 28, 28), "float32"), "label": rng.integers(0, 10, 64)}, loss)


def logistic() -> Workload:
    data = {"x": rng.standard_normal((10_000, 20)), "t": rng.integers(0, 2, 10_000).astype(float)}
    return Workload(
        {"w": np.zeros(20)}, data, lambda nn, x, t, w: nn.binary_cross_entropy_with_logits(x @ w, t), adam=False
    )


def rosenbrock() -> Workload:
    def loss(nn: Any, w: Any) -> Any:
        return (gw if nn is gw else torch).sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2)

    return Workload({"w": np.zeros(1000)}, {}, loss, adam=False)


WORKLOADS: dict[str, Callable[[], Workload]] = {
    "64-128-10, batch 32": lambda: classifier([64, 128, 10], 32),
    "784-300-100-10, shuffled batches of 100": lambda: classifier([784, 300, 100, 10], 60_000, 100),
    "784-512-512-10, batch 256": lambda: classifier([784, 512, 512, 10], 256),
    "two 5 x 5 convolutions on 28 x 28, batch 64": convolutional,
    "logistic regression, 10,000 x 20": logistic,
    "Rosenbrock, 1,000 variables": rosenbrock,
}


def ours(client: gw.Client, work: Workload) -> float:
    tensors = {name: gw.parameter(name, value) for name, value in work.parameters.items()}
    tensors |= {name: gw.input(name, ["batch", *value.shape[1:]], value=value) for name, value in work.data.items()}
    loss = work.loss(gw, **tensors)
    with client.session(loss, dtype=next(iter(work.parameters.values())).dtype.name) as session:
        session.set_optimizer((gw.optim.Adam if work.adam else gw.optim.SGD)(lr=RATE))
        return seconds_each(lambda steps: session.train(loss, steps=steps, batch_size=work.batch_size, progress=False))


def pytorch(work: Workload) -> float:
    parameters = {name: torch.tensor(value, requires_grad=True) for name, value in work.parameters.items()}
    data = {name: torch.tensor(value) for name, value in work.data.items()}
    optimizer = (torch.optim.Adam if work.adam else torch.optim.SGD)(parameters.values(), RATE, fused=work.adam)

    def run(steps: int) -> None:
        batch = data
        for _ in range(steps):
            if work.batch_size:
                rows = torch.randint(len(data["x"]), [work.batch_size])
                batch = {name: value[rows] for name, value in data.items()}
            optimizer.zero_grad()
            work.loss(functional, **parameters, **batch).backward()
            optimizer.step()

    return seconds_each(run)


def main(words: list[str]) -> None:
    print("| Workload | gradwire, µs a step | PyTorch | Ratio |\n|---|--:|--:|--:|")
    with server() as client:
        for name, make in WORKLOADS.items():
            if not words or any(word in name for word in words):
                work = make()
                own, theirs = ours(client, work) * 1e6, pytorch(work) * 1e6
                print(f"| {name} | {own:,.1f} | {theirs:,.0f} | {theirs / own:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
