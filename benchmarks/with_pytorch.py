"""A workload as a loop in PyTorch."""

import functools
import warnings
from types import SimpleNamespace

import torch
from harness import Repeated, repeated
from torch.nn import functional
from workloads import RATE, Workload

warnings.filterwarnings("ignore", "Sparse invariant checks")


def _lstm(x: torch.Tensor, *gates: torch.Tensor) -> torch.Tensor:
    start = x.new_zeros(1, len(x), gates[1].shape[1])
    return torch.lstm(x, (start, start), gates, True, 1, 0.0, True, False, True)[0]


FUNCTIONS = SimpleNamespace(
    **vars(functional)
    | {"sum": torch.sum, "mean": torch.mean, "reshape": torch.reshape, "lstm": _lstm}
    | {"permute_dims": lambda x, axes: x.permute(axes), "layer_norm": lambda x: functional.layer_norm(x, x.shape[-1:])}
)


def loop(work: Workload, *, compiled: bool = False) -> Repeated:
    parameters = {name: torch.tensor(value, requires_grad=True) for name, value in work.parameters.items()}
    data = {name: torch.tensor(value) for name, value in work.data.items()}
    fused = {"fused": True} if work.optimizer == "Adam" else {}
    optimizer = getattr(torch.optim, work.optimizer)(parameters.values(), RATE, **fused)
    loss = functools.partial(work.loss, FUNCTIONS)
    if compiled:
        torch.compiler.reset()
        loss = torch.compile(loss)

    def step() -> None:
        batch = data
        if work.batch_size:
            chosen = torch.randint(len(data["x"]), [work.batch_size])
            batch = {name: value[chosen] for name, value in data.items()}
        rows = {k: functional.embedding(batch[k], parameters[table], sparse=True) for k, table in work.lookups.items()}
        optimizer.zero_grad()
        loss(**parameters | batch | rows).backward()
        optimizer.step()

    return repeated(step)
