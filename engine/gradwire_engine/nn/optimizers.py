"""Optimizers, with the arguments, defaults and arithmetic of `torch.optim`.

An optimizer is a validated group of settings that writes its update as ops, which are compiled into the step's program.
The model holds the state, which an optimizer reaches through `ParameterState`.
"""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Protocol, Self, TypeAlias

import numpy as np
from pydantic import Field, FiniteFloat, model_validator

from gradwire_engine.core.tensor import Tensor
from gradwire_engine.core.validation import ConfigSchema
from gradwire_engine.nn.schedules import AnySchedule
from gradwire_engine.ops.arithmetic import maximum, sign, sqrt
from gradwire_engine.ops.logic import where
from gradwire_engine.primitives.elementwise import cast

NonNegative: TypeAlias = Annotated[FiniteFloat, Field(ge=0)]
ClipThreshold: TypeAlias = Annotated[FiniteFloat, Field(gt=0)]
DecayRate: TypeAlias = Annotated[float, Field(ge=0, lt=1)]


class ParameterState(Protocol):
    """The state that an optimizer keeps for one parameter. Each entry has the parameter's shape, and starts at zero."""

    rate: Tensor
    """The learning rate of this step, as a float64."""
    count: Tensor
    """The number of updates to the parameter, including this one, as a float64."""

    def __getitem__(self, name: str) -> Tensor: ...

    def __setitem__(self, name: str, value: Tensor) -> None: ...


class Optimizer(ConfigSchema):
    """The settings that all optimizers share."""

    squares_gradients: ClassVar[bool] = True
    """Whether the state holds squared gradients, which the check for overflow must allow for."""

    kind: str
    lr: NonNegative = 1e-3
    weight_decay: NonNegative = 0.0
    l1: NonNegative = 0.0
    """Adds `l1 * sign(parameter)` to the clipped gradient."""
    clip_value: ClipThreshold | None = None
    """Clips each element of a gradient to within this distance of 0."""
    clip_norm: ClipThreshold | None = None
    """Scales the gradients down together to at most this norm, before `clip_value` applies."""
    maximize: bool = False
    parameters: Annotated[Sequence[str], Field(min_length=1)] | None = None
    """The names of the parameters to update, in which `*` stands for any text. Default: all that are not frozen."""
    schedule: AnySchedule | None = None
    groups: Annotated[Sequence[dict[str, Any]], Field(max_length=256)] | None = None
    """Each has `parameters`, and the settings that differ for them. Where groups overlap, the later setting wins."""

    @model_validator(mode="after")
    def _check_groups(self) -> Self:
        for k, group in enumerate(self.groups or ()):
            if shared := group.keys() & {"kind", "clip_norm", "schedule", "groups"}:
                raise ValueError(f"groups.{k}: {min(shared)} holds for the whole optimizer, so a group cannot set it")
            if not self.in_groups([k]).parameters:
                raise ValueError(f"groups.{k}: the field 'parameters' is missing")
        return self

    def in_groups(self, numbers: Sequence[int]) -> Self:
        """Return the settings for a parameter that is in these groups."""
        changes = {key: value for k in numbers for key, value in (self.groups or ())[k].items()}
        return self.read({**dict(self), "parameters": None, "groups": None, **changes}) if numbers else self

    def update(self, parameter: Tensor, gradient: Tensor, state: ParameterState) -> Tensor:
        """Return the parameter after one step. The caller has already clipped the gradient."""
        if self.maximize:
            gradient = -gradient
        if self.l1:
            gradient = gradient + self.l1 * sign(parameter)
        parameter, gradient = self._apply_weight_decay(parameter, gradient, state)
        return parameter - self._step(gradient, state)

    def _apply_weight_decay(self, parameter: Tensor, gradient: Tensor, state: ParameterState) -> tuple[Tensor, Tensor]:
        if self.weight_decay:
            gradient = gradient + self.weight_decay * parameter
        return parameter, gradient

    def _step(self, gradient: Tensor, state: ParameterState) -> Tensor:
        """Update the state, and return what to subtract from the parameter."""
        raise NotImplementedError


def _nonzero_eps(eps: float, like: Tensor) -> float:
    """Return `eps`, raised to the smallest normal number so that an `eps` of 0 does not divide 0 by 0."""
    return max(eps, float(np.finfo(like.dtype).tiny))


def _store_decaying(state: ParameterState, name: str, value: Tensor) -> Tensor:
    """Store and return a value that decays. Subnormals are flushed to 0, since some processors are slow on them."""
    state[name] = flushed = where(abs(value) < _nonzero_eps(0, value), 0, value)
    return flushed


def _update_average(state: ParameterState, name: str, value: Tensor, decay: float) -> Tensor:
    """Move an exponential moving average toward `value`, and return it."""
    return _store_decaying(state, name, decay * state[name] + (1 - decay) * value)


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    squares_gradients: ClassVar[bool] = False

    kind: Literal["sgd"] = "sgd"
    momentum: NonNegative = 0.0
    dampening: FiniteFloat = 0.0
    nesterov: bool = False

    @model_validator(mode="after")
    def _check_nesterov(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise ValueError("nesterov needs a momentum above 0, and no dampening")
        return self

    def _step(self, gradient: Tensor, state: ParameterState) -> Tensor:
        if self.momentum:
            weight: Tensor | int = 1
            if self.dampening:  # As in PyTorch, the first step, whose count is 1, is not dampened.
                weight = cast(where(state.count > 1, 1 - self.dampening, state.count), gradient.dtype)
            velocity = self.momentum * state["momentum_buffer"] + weight * gradient
            velocity = _store_decaying(state, "momentum_buffer", velocity)
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        return cast(state.rate, gradient.dtype) * gradient


class _AdamBase(Optimizer):
    betas: tuple[DecayRate, DecayRate] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    amsgrad: bool = False

    def _step(self, gradient: Tensor, state: ParameterState) -> Tensor:
        beta1, beta2 = self.betas
        mean = _update_average(state, "exp_avg", gradient, beta1)
        square = _update_average(state, "exp_avg_sq", gradient * gradient, beta2)
        if self.amsgrad:
            state["max_exp_avg_sq"] = square = maximum(state["max_exp_avg_sq"], square)
        rate = cast(state.rate / (1 - beta1**state.count), gradient.dtype)
        bias_correction = cast(1 / sqrt(1 - beta2**state.count), gradient.dtype)
        return rate * mean / (sqrt(square) * bias_correction + _nonzero_eps(self.eps, gradient))


class Adam(_AdamBase):
    """Adam, or AMSGrad if `amsgrad` is true."""

    kind: Literal["adam"] = "adam"


class AdamW(_AdamBase):
    """Adam with its weight decay applied to the parameter, not added to the gradient."""

    kind: Literal["adamw"] = "adamw"
    weight_decay: NonNegative = 0.01

    def _apply_weight_decay(self, parameter: Tensor, gradient: Tensor, state: ParameterState) -> tuple[Tensor, Tensor]:
        return parameter * cast(1 - state.rate * self.weight_decay, parameter.dtype), gradient


class Adagrad(Optimizer):
    """Adagrad, which divides each step by the root of the sum of all squared gradients so far."""

    kind: Literal["adagrad"] = "adagrad"
    lr: NonNegative = 0.01
    lr_decay: NonNegative = 0.0
    initial_accumulator_value: NonNegative = 0.0
    eps: NonNegative = 1e-10

    def _step(self, gradient: Tensor, state: ParameterState) -> Tensor:
        state["sum"] = total = state["sum"] + gradient * gradient
        rate = cast(state.rate / (1 + (state.count - 1) * self.lr_decay), gradient.dtype)
        return rate * gradient / (sqrt(total + self.initial_accumulator_value) + _nonzero_eps(self.eps, gradient))


class RMSprop(Optimizer):
    """RMSprop, which divides each step by the root of a moving average of the squared gradients."""

    kind: Literal["rmsprop"] = "rmsprop"
    lr: NonNegative = 0.01
    alpha: Annotated[float, Field(ge=0, le=1)] = 0.99
    eps: NonNegative = 1e-8
    momentum: NonNegative = 0.0
    centered: bool = False

    def _step(self, gradient: Tensor, state: ParameterState) -> Tensor:
        square = _update_average(state, "square_avg", gradient * gradient, self.alpha)
        if self.centered:  # Rounding can leave a steady gradient's variance just below 0.
            square = maximum(square - _update_average(state, "grad_avg", gradient, self.alpha) ** 2, 0)
        step = gradient / (sqrt(square) + _nonzero_eps(self.eps, gradient))
        if self.momentum:
            step = _store_decaying(state, "momentum_buffer", self.momentum * state["momentum_buffer"] + step)
        return cast(state.rate, gradient.dtype) * step


AnyOptimizer: TypeAlias = Annotated[SGD | Adam | AdamW | Adagrad | RMSprop, Field(discriminator="kind")]
