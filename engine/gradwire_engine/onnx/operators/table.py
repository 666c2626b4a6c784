"""The table of operators, and the conversion of a node's inputs and attributes to what its function asks for."""

import functools
import inspect
import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from gradwire_engine.onnx.values import UnsupportedError, Value, as_tensor

F = TypeVar("F", bound=Callable[..., Any])


class Operator:
    """A function may also ask for the model's `opset`, and the node's `output_count`. Inputs default to tensors."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._function, eval_str=True)

    def __call__(
        self, inputs: Sequence[Value | None], attributes: Mapping[str, object], **context: int
    ) -> Sequence[Value]:
        parameters = self._signature.parameters
        if unknown := attributes.keys() - parameters.keys():
            raise UnsupportedError(f"the attribute {min(unknown)}")
        call = self._signature.bind(*inputs, **attributes, **{k: x for k, x in context.items() if k in parameters})
        for name, value in call.arguments.items():
            parameter = parameters[name]
            convert = None if name in attributes and parameter.annotation is parameter.empty else _converter(parameter)
            if value is None:
                call.arguments[name] = None if parameter.default is parameter.empty else parameter.default
            elif convert:
                is_variadic = parameter.kind is parameter.VAR_POSITIONAL
                call.arguments[name] = tuple(map(convert, value)) if is_variadic else convert(value)
        results = self._function(*call.args, **call.kwargs)
        return results if isinstance(results, list | tuple) else [results]


def _converter(parameter: inspect.Parameter) -> Callable[[Any], Any] | None:
    if parameter.annotation is parameter.empty:
        return as_tensor
    for member in (parameter.annotation, *typing.get_args(parameter.annotation)):
        if typing.get_origin(member) is typing.Annotated:
            return typing.cast(Callable[[Any], Any], typing.get_args(member)[1])
    return None


OPERATORS: dict[str, Operator] = {}


def operator(*names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        OPERATORS.update(dict.fromkeys(names, Operator(function)))
        return function

    return register


def register_all(functions: Mapping[str, Callable[..., Any]]) -> None:
    OPERATORS.update({name: Operator(function) for name, function in functions.items()})
