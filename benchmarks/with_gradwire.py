"""A workload as a job on a server."""

from types import SimpleNamespace

from harness import Repeated
from workloads import RATE, Workload

import gradwire as gw

# The layer declares weights of its own, of the same shapes.
FUNCTIONS = SimpleNamespace(**vars(gw), lstm=lambda x, _, from_state, *__: gw.nn.LSTM(from_state.shape[1])(x)[0])


def session(client: gw.Client, work: Workload, durable: bool = True) -> gw.Session:
    sparse = work.lookups.values()
    tensors = {name: gw.parameter(name, value, sparse=name in sparse) for name, value in work.parameters.items()}
    tensors |= {name: gw.input(name, ["batch", *value.shape[1:]], value=value) for name, value in work.data.items()}
    tensors |= {name: gw.embedding(tensors[name], tensors[table]) for name, table in work.lookups.items()}
    opened = client.session(work.loss(FUNCTIONS, **tensors).named("loss"), dtype=work.dtype, durable=durable)
    opened.set_optimizer(getattr(gw.optim, work.optimizer)(lr=RATE))
    return opened


def job(client: gw.Client, work: Workload, durable: bool = True) -> Repeated:
    opened = session(client, work, durable)
    return lambda steps: opened.train("loss", steps=steps, batch_size=work.batch_size, progress=False)
