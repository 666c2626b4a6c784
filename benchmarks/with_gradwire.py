"""A workload as a job on a server."""

from types import SimpleNamespace

from harness import Repeated
from workloads import RATE, Workload

import gradwire as gw

# The layer declares weights of its own, of the same shapes.
FUNCTIONS = SimpleNamespace(**vars(gw), lstm=lambda x, _, from_state, *__: gw.nn.LSTM(from_state.shape[1])(x)[0])


def job(client: gw.Client, work: Workload) -> Repeated:
    sparse = work.lookups.values()
    tensors = {name: gw.parameter(name, value, sparse=name in sparse) for name, value in work.parameters.items()}
    tensors |= {name: gw.input(name, ["batch", *value.shape[1:]], value=value) for name, value in work.data.items()}
    tensors |= {name: gw.embedding(tensors[name], tensors[table]) for name, table in work.lookups.items()}
    loss = work.loss(FUNCTIONS, **tensors)
    session = client.session(loss, dtype=work.dtype)
    session.set_optimizer(getattr(gw.optim, work.optimizer)(lr=RATE))
    return lambda steps: session.train(loss, steps=steps, batch_size=work.batch_size, progress=False)
