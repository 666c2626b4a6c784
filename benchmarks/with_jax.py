"""A workload in JAX: a jitted step, or the whole loop inside XLA."""

from types import SimpleNamespace
from typing import Any

import jax
from harness import Repeated
from jax import lax
from jax import numpy as jnp
from workloads import RATE, Workload


def _lstm(x: Any, from_input: Any, from_state: Any, *biases: Any) -> Any:
    def advance(state: Any, driven: Any) -> Any:
        hidden, cell = state
        admit, keep, candidate, show = jnp.split(driven + hidden @ from_state.T, 4, axis=1)
        cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        return (hidden := jax.nn.sigmoid(show) * jnp.tanh(cell), cell), hidden

    start = jnp.zeros((len(x), from_state.shape[1]), x.dtype)
    return lax.scan(advance, (start, start), x.swapaxes(0, 1) @ from_input.T + sum(biases))[1].swapaxes(0, 1)


def _max_pool2d(x: Any, kernel_size: int) -> Any:
    window = (1, 1, kernel_size, kernel_size)
    return lax.reduce_window(x, -jnp.inf, lax.max, window, window, "VALID")


def _attention(*parts: Any, is_causal: bool) -> Any:
    return jax.nn.dot_product_attention(*(x.swapaxes(1, 2) for x in parts), is_causal=is_causal).swapaxes(1, 2)


FUNCTIONS = SimpleNamespace(
    **{name: getattr(jnp, name) for name in ("sum", "mean", "reshape", "permute_dims")},
    relu=jax.nn.relu,
    softplus=jax.nn.softplus,
    layer_norm=jax.nn.standardize,
    gelu=lambda x: jax.nn.gelu(x, approximate=False),
    linear=lambda x, weight, bias: x @ weight.T + bias,
    embedding=lambda indices, table: table[indices],
    conv2d=lambda x, weight: lax.conv(x, weight, (1, 1), "VALID"),
    cross_entropy=lambda logits, label: -jax.nn.log_softmax(logits)[jnp.arange(len(label)), label].mean(),
    max_pool2d=_max_pool2d,
    scaled_dot_product_attention=_attention,
    lstm=_lstm,
)


def _adam(x: Any, mean: Any, squares: Any, g: Any, count: Any) -> Any:
    mean, squares = mean + (g - mean) * 0.1, squares + (g * g - squares) * 0.001
    spread = jnp.sqrt(squares / (1 - 0.999**count)) + 1e-8
    return x - RATE / (1 - 0.9**count) * mean / spread, mean, squares


def _stepped(work: Workload, state: Any, data: Any) -> Any:
    """The state is a count, and each parameter with what its optimizer remembers."""
    count, slots = state[0] + 1, dict(state[1])
    parameters = {name: slot[0] for name, slot in slots.items()}
    if work.batch_size:
        chosen = jax.random.randint(jax.random.key(count.astype(int)), [work.batch_size], 0, len(data["x"]))
        data = {name: value[chosen] for name, value in data.items()}
    # Gradients by the rows that were looked up, since those by whole tables would be dense.
    variables = {name: parameters[table][data[name]] for name, table in work.lookups.items()} or parameters
    for name, g in jax.grad(lambda tensors: work.loss(FUNCTIONS, **data | tensors))(variables).items():
        if work.optimizer == "Adagrad":
            (table, squares), rows = slots[work.lookups[name]], data[name]
            squares = squares.at[rows].add(g * g)
            slots[work.lookups[name]] = table.at[rows].add(-RATE * g * lax.rsqrt(squares[rows] + 1e-20)), squares
        else:
            slots[name] = _adam(*slots[name], g, count) if work.optimizer == "Adam" else (slots[name][0] - RATE * g,)
    return count, slots


def loop(work: Workload, *, inside: bool) -> Repeated:
    jax.config.update("jax_enable_x64", work.dtype == "float64")
    memories = {"SGD": 0, "Adagrad": 1, "Adam": 2}[work.optimizer]
    slots = {k: (jnp.array(x), *(jnp.zeros_like(x) for _ in range(memories))) for k, x in work.parameters.items()}
    state, data = (jnp.float32(0), slots), jax.device_put(work.data)
    one = jax.jit(lambda state, data: _stepped(work, state, data), donate_argnums=0)
    many = jax.jit(
        lambda state, data, steps: lax.fori_loop(0, steps, lambda _, state: _stepped(work, state, data), state),
        donate_argnums=0,
    )

    def run(steps: int) -> None:
        nonlocal state
        for _ in range(1 if inside else steps):
            state = many(state, data, steps) if inside else one(state, data)
        jax.block_until_ready(state)

    return run
