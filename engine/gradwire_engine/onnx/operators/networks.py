"""Normalisation, dropout and recurrent networks."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from gradwire_engine.core.tensor import Tensor
from gradwire_engine.onnx.operators.table import operator
from gradwire_engine.onnx.values import Data, Float, Integer, UnsupportedError, fixed, spread_along
from gradwire_engine.ops import reductions, shapes
from gradwire_engine.ops.activations import relu, sigmoid
from gradwire_engine.ops.arithmetic import astype, rsqrt
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.loops import scan
from gradwire_engine.ops.networks import dropout, layer_norm, linear
from gradwire_engine.ops.normalization import instance_norm
from gradwire_engine.ops.transcendental import tanh

_Function: TypeAlias = Callable[..., Tensor]
_ACTIVATIONS: dict[str, _Function] = {"Sigmoid": sigmoid, "Tanh": tanh, "Relu": relu}


@operator("BatchNormalization")
def _batch_norm(
    x: Data, scale: Data, bias: Data, mean: Data, variance: Data, epsilon: float = 1e-5, momentum: float = 0.9,
    training_mode: int = 0, spatial: int = 1,
) -> Tensor:  # fmt: skip
    if training_mode or not spatial:
        raise UnsupportedError("training mode; export the model in evaluation mode" if spatial else "spatial=0")
    centre, factor, shift = (spread_along(y, 1, x.ndim) for y in (mean, scale * rsqrt(variance + epsilon), bias))
    return (x - centre) * factor + shift


@operator("InstanceNormalization")
def _instance_norm(x: Data, scale: Data, bias: Data, epsilon: float = 1e-5) -> Tensor:
    return instance_norm(x, weight=scale, bias=bias, eps=epsilon)


@operator("LayerNormalization")
def _layer_norm(
    x: Data, scale: Data, bias: Data | None = None, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Tensor]:
    axes = list(range(x.ndim)[axis:])
    mean = reductions.mean(x, axis=axes, keepdims=True)
    factor = rsqrt(reductions.var(x, axis=axes, keepdims=True) + epsilon)
    if len(axes) == 1:
        return [layer_norm(x, scale, bias, eps=epsilon), mean, factor]
    y = (x - mean) * factor * scale
    return [y if bias is None else y + bias, mean, factor]


@operator("Dropout")
def _dropout(x: Data, ratio: Float = 0.5, training_mode: Integer = 0, seed: int = 0) -> list[Tensor]:
    """A model that was exported in training mode drops elements in the calls that train."""
    if not training_mode:
        return [x, astype(shapes.ones_like(x), dtype="bool")]
    factors = dropout(shapes.ones_like(x), p=ratio)
    return [x * factors, factors != 0]


def _recur(
    cell: Callable[..., Sequence[Tensor]],
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None],
    states: Sequence[Tensor | None],
    activations: Sequence[str],
    direction: str,
    layout: int,
) -> list[Tensor]:
    """Run a cell over [time, batch, features]. It gets the direction, its activations, its input's terms, a function
    that gives the terms of a hidden state for some gates, and the states."""
    x, w, r, b, lengths = inputs
    if unknown := set(activations) - _ACTIVATIONS.keys():
        raise UnsupportedError(f"the activation {min(unknown)}")
    if layout:
        x, states = x.swapaxes(0, 1), [None if state is None else state.swapaxes(0, 1) for state in states]
    directions, width, hidden = map(fixed, r.shape)
    count = len(activations) // directions

    def run(k: int) -> list[Tensor]:
        functions = [_ACTIVATIONS[name] for name in activations[k * count :][:count]]
        weight, bias = r[k], None if b is None else b[k, width:]

        def recurrent(h: Tensor, gates: slice = slice(None)) -> Tensor:
            return linear(h, weight[gates], None if bias is None else bias[gates])

        def step(*variables: Tensor) -> tuple[Sequence[Tensor], list[Tensor]]:
            *old, terms, time = variables
            new = cell(k, functions, terms, recurrent, *old)
            if lengths is None:
                return new, [new[0]]
            is_inside = (time < lengths)[:, None]
            return [where(is_inside, *pair) for pair in zip(new, old, strict=True)], [where(is_inside, new[0], 0)]

        order = slice(None, None, -1 if k or direction == "reverse" else 1)
        terms = linear(x, w[k], None if b is None else b[k, :width])
        zeros = shapes.broadcast_to(astype(0, dtype=x.dtype), shape=[x.shape[1], hidden])
        initial = [zeros if state is None else state[k] for state in states]
        finals, (outputs,) = scan(step, initial, [terms[order], shapes.arange(stop=x.shape[0])[order]])
        return [outputs[order], *finals]

    outputs, *finals = zip(*map(run, range(directions)), strict=True)
    y = shapes.stack(*outputs, axis=1)
    return [y.permute(2, 0, 1, 3) if layout else y, *(shapes.stack(*parts, axis=layout) for parts in finals)]


@operator("RNN")
def _rnn(
    x: Data, w: Data, r: Data, b: Data | None = None, lengths: Data | None = None, h: Data | None = None,
    activations: Sequence[str] = (), direction: str = "forward", hidden_size: int = 0, layout: int = 0,
) -> list[Tensor]:  # fmt: skip
    def cell(k: int, f: Sequence[_Function], terms: Tensor, recurrent: _Function, h: Tensor) -> list[Tensor]:
        return [f[0](terms + recurrent(h))]

    return _recur(cell, (x, w, r, b, lengths), [h], activations or ["Tanh"] * 2, direction, layout)


@operator("GRU")
def _gru(
    x: Data, w: Data, r: Data, b: Data | None = None, lengths: Data | None = None, h: Data | None = None,
    activations: Sequence[str] = (), direction: str = "forward", hidden_size: int = 0, layout: int = 0,
    linear_before_reset: int = 0,
) -> list[Tensor]:  # fmt: skip
    gates, candidate = slice(2 * fixed(r.shape[2])), slice(2 * fixed(r.shape[2]), None)

    def cell(k: int, f: Sequence[_Function], terms: Tensor, recurrent: _Function, h: Tensor) -> list[Tensor]:
        update, reset = shapes.split(f[0](terms[:, gates] + recurrent(h, gates)), sections=2, axis=1)
        carried = reset * recurrent(h, candidate) if linear_before_reset else recurrent(reset * h, candidate)
        return [(1 - update) * f[1](terms[:, candidate] + carried) + update * h]

    return _recur(cell, (x, w, r, b, lengths), [h], activations or ["Sigmoid", "Tanh"] * 2, direction, layout)


@operator("LSTM")
def _lstm(
    x: Data, w: Data, r: Data, b: Data | None = None, lengths: Data | None = None, h: Data | None = None,
    c: Data | None = None, peepholes: Data | None = None, activations: Sequence[str] = (), direction: str = "forward",
    hidden_size: int = 0, layout: int = 0, input_forget: int = 0,
) -> list[Tensor]:  # fmt: skip
    def cell(k: int, f: Sequence[_Function], terms: Tensor, recurrent: _Function, h: Tensor, c: Tensor) -> list[Tensor]:
        *gates, candidate = shapes.split(terms + recurrent(h), sections=4, axis=1)

        def gate(n: int, c: Tensor) -> Tensor:
            return f[0](gates[n] if peepholes is None else gates[n] + shapes.split(peepholes[k], sections=3)[n] * c)

        c = (1 - gate(0, c) if input_forget else gate(2, c)) * c + gate(0, c) * f[1](candidate)
        return [gate(1, c) * f[2](c), c]

    activations = activations or ["Sigmoid", "Tanh", "Tanh"] * 2
    return _recur(cell, (x, w, r, b, lengths), [h, c], activations, direction, layout)
