"""The `op` decorator, and how a call to an op is recorded in a caller's graph.

One decorated function defines a whole op. Its signature gives the op's JSON form, its validation, its function in
formulas and its schema. Its body gives the primitives, and runs in the phases that `Scope` describes.
"""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, ParamSpec, TypeAlias, TypeVar, cast, get_type_hints

import numpy as np
from pydantic import ConfigDict, create_model

from gradwire_engine.core.errors import GradwireError, GraphError, quote
from gradwire_engine.core.leaves import constant
from gradwire_engine.core.scope import current_scope, use_scope
from gradwire_engine.core.sizes import format_shape
from gradwire_engine.core.tensor import Node, Number, Op, Tensor
from gradwire_engine.core.validation import StrictSchema

P = ParamSpec("P")
Result: TypeAlias = Tensor | tuple[Tensor, ...]
R = TypeVar("R", bound=Result)
T = TypeVar("T")
Argument: TypeAlias = Tensor | Number | None

_MAX_INPUTS_SHOWN = 8  # in an error message

OPERATIONS: dict[str, "Operation"] = {}
"""Every op by its name. `op` adds to it while the package `ops` is imported, and nothing changes it afterwards."""
ALIASES: dict[str, str] = {}
"""The name of the op for each of its other spellings. It is filled in along with `OPERATIONS`."""
DEPRECATED = {
    "sd": "it divides by n, where R's sd divides by n - 1; write std(x), or std(x, correction=1) for R's",
    "variance": "it divides by n, where Python's and R's divide by n - 1; write var(x), or var(x, correction=1)",
    "chol": "it gives the lower factor, where R's and MATLAB's give the upper; write cholesky(a), or cholesky(a).mT",
    "order": "it counts from 0, where R's order counts from 1; write argsort(x)",
}
"""Spellings that mean something else in the language that they come from. They keep their results, and warn."""


class Attributes(StrictSchema):
    """The base of the schema that each op gets for its attributes."""

    # These classes have no source, and pydantic's search for their docstrings would slow an op's first use.
    model_config = ConfigDict(use_attribute_docstrings=False)
    field_word: ClassVar[str] = "attribute"


class Operation:
    """An op's body and signature. Positional parameters are a node's inputs, and keyword-only ones its attributes."""

    def __init__(self, name: str, body: Callable[..., Result], description: str, is_lazy: bool = False) -> None:
        self.name = name
        self.body = body
        self.description = description
        self.is_lazy = is_lazy
        """Whether the first input is a condition, and each of the other two is computed only if it is chosen."""
        parameters = [p for p in inspect.signature(body).parameters.values() if p.name != "self"]
        self.inputs = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        self.variadic = next((p for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self.keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        self.required_count = sum(p.default is p.empty for p in self.inputs)

    @functools.cached_property
    def attributes(self) -> type[Attributes]:
        """The schema of the op's attributes. It is made on first use, to keep importing quick."""
        hints = get_type_hints(self.body, include_extras=True)
        fields = {p.name: (hints[p.name], ... if p.default is p.empty else p.default) for p in self.keywords}
        return make_attribute_schema(self.name, fields)

    @property
    def signature(self) -> str:
        inputs = [p.name if p.default is p.empty else f"{p.name}=None" for p in self.inputs]
        if self.variadic:
            inputs.append(f"*{self.variadic.name}")
        return format_signature(self.name, inputs, self.attributes)

    def record(self, inputs: Sequence[object], keywords: Mapping[str, object]) -> Result:
        """Check a call and add it to the caller's graph."""
        attributes = dict(keywords)
        arguments = self.bind(inputs, attributes)
        if self.is_lazy and not isinstance(arguments[0], Tensor):
            arguments = (cast(Tensor, OPERATIONS["identity"].record(arguments[:1], {})), *arguments[1:])
        if attributes or self.keywords:
            validated = self.read_attributes(attributes)
            attributes = {name: getattr(validated, name) for name in attributes}
        return RecordedCall(self, functools.partial(self.body, **attributes), arguments, attributes).record()

    def read_attributes(self, attributes: Mapping[str, object]) -> Attributes:
        try:
            return self.attributes.read(attributes)
        except GraphError as error:
            raise GraphError(f"{self.name}: {error.detail}", code=error.code) from None

    def unpack_inputs(self, inputs: Sequence[T]) -> Sequence[T]:
        """Let an op with any number of inputs also take them as one list, as in NumPy's `concat([a, b])`."""
        if self.variadic and not self.inputs and len(inputs) == 1 and isinstance(inputs[0], list | tuple):
            return list(inputs[0])
        return inputs

    def bind(self, inputs: Sequence[object], keywords: dict[str, object]) -> tuple[Argument, ...]:
        """Return all of a call's inputs by position. Those that were given by name are removed from `keywords`."""
        inputs = self.unpack_inputs(inputs)
        given = [*inputs, *(keywords.pop(p.name, None) for p in self.inputs[len(inputs) :])]
        required = given if self.variadic else given[: self.required_count]
        has_too_many = not self.variadic and len(given) > len(self.inputs)
        if has_too_many or any(entry is None for entry in required):
            count = sum(entry is not None for entry in given)
            detail = f"{self.name} got {count} input{'' if count == 1 else 's'}, but its form is {self.signature}"
            if self.keywords and count > len(self.inputs):
                detail += "; attributes must be given by name"
            raise GraphError(detail, code="wrong_inputs")
        return tuple(map(as_argument, given))


class RecordedOp(Op):
    """The op of a computed node in a caller's graph. Each program expands it into primitives."""

    node_name: str | None
    """The name of the document's node for which the op was recorded. Errors and random streams use this name."""
    sizes: set[str]
    """The named sizes that the op's attributes use."""
    variables: set[Tensor]
    """The tensors that the op differentiates by."""

    @property
    def branches(self) -> Sequence[Tensor | None]:
        """For a `cond`, the two inputs between which its first chooses, with None for a bare number."""
        return ()

    @property
    def suffixes(self) -> list[str] | None:
        """What follows the node's name in the name of each result, such as ".h", or None if results have no names.

        The first result has the node's own name, so its suffix is empty.
        """
        return None

    def expand(self) -> tuple[Tensor, ...]:
        """Build the primitives for the current scope, whose `expanded` already has the node's inputs."""
        raise NotImplementedError


@dataclass(eq=False)
class RecordedCall(RecordedOp):
    """A call of an op or a layer. It holds enough to write the call as JSON, and to run its body in each program."""

    operation: Operation
    body: Callable[..., Result]
    """The operation's body, with the attributes already bound."""
    arguments: tuple[Argument, ...]
    attributes: Mapping[str, object]
    parameters: Mapping[str, Tensor] | None = None
    """A layer's parameters, which its body declares when it is first checked."""
    layer_name: str | None = None
    node_name: str | None = None
    ordinal: int = 0
    """How many calls were recorded for the same node before this one. A formula records several."""
    result_type: Callable[..., Result] = Tensor
    """`Tensor`, `tuple`, or the named tuple that the body returns."""
    sizes: set[str] = field(default_factory=set)
    variables: set[Tensor] = field(default_factory=set)

    def record(self) -> Result:
        """Run the body on named sizes to learn the types of its results, and return those of a new node."""
        scope = current_scope()
        self.node_name = scope.node_name
        self.ordinal = scope.call_count
        scope.call_count += 1
        with use_scope(scope.derive(phase="checking", used_sizes=self.sizes, variables=self.variables)):
            result = self._run_body(self.arguments)
        self.result_type = type(result)
        inputs = [argument for argument in self.arguments if isinstance(argument, Tensor)]
        inputs += (self.parameters or {}).values()
        return self._pack(Node(self, inputs, [(part.shape, part.dtype) for part in _as_tuple(result)]).outputs)

    def expand(self) -> tuple[Tensor, ...]:
        scope = current_scope()
        scope.node_name = self.node_name
        scope.call_count = self.ordinal
        scope.draw_count = 0
        arguments = [scope.expanded[x] if isinstance(x, Tensor) else x for x in self.arguments]
        return _as_tuple(self._run_body(arguments))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Text that is equal for two calls only if they compute the same function of their tensors."""
        numbers = [Tensor.__name__ if isinstance(x, Tensor) else x for x in self.arguments]
        with np.printoptions(threshold=sys.maxsize, floatmode="unique"):
            return repr([self.operation.name, self.attributes, numbers, list(self.parameters or ())])

    @property
    def branches(self) -> Sequence[Tensor | None]:
        if not self.operation.is_lazy:
            return ()
        return [x if isinstance(x, Tensor) else None for x in self.arguments[1:]]

    @property
    def suffixes(self) -> list[str] | None:
        fields = getattr(self.result_type, "_fields", None)
        return fields and ["", *(f".{part}" for part in fields[1:])]

    def _pack(self, outputs: tuple[Tensor, ...]) -> Result:
        """Return the node's outputs in the form in which the body returned its results."""
        if self.result_type is Tensor:
            return outputs[0]
        return outputs if self.result_type is tuple else self.result_type(*outputs)

    def _run_body(self, arguments: Sequence[Argument]) -> Result:
        """Run the body, and put the call with its inputs' shapes in front of any error's message."""
        try:
            return self.body(*arguments)
        except GradwireError as error:
            if error.node is None:
                pairs = zip(self.arguments, arguments, strict=True)
                shown = [_format_argument(recorded, actual) for recorded, actual in pairs if recorded is not None]
                error.detail = f"{self.operation.name}({', '.join(shown[:_MAX_INPUTS_SHOWN])}): {error.detail}"
            raise


def op(*aliases: str, lazy: bool = False) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Register a function as a public op, under its own name and under `aliases`.

    The function is written in primitives or other ops. While a caller builds a graph, calling it records one node.
    Inside another op's body, calling it simply runs its body.
    """

    def register(body: Callable[P, R]) -> Callable[P, R]:
        operation = OPERATIONS[body.__name__] = Operation(body.__name__, body, inspect.getdoc(body) or "", lazy)
        ALIASES.update(dict.fromkeys(aliases, operation.name))

        @functools.wraps(body)
        def call(*inputs: P.args, **attributes: P.kwargs) -> R:
            if current_scope().phase == "recording":
                return cast(R, operation.record(inputs, attributes))
            return body(*inputs, **attributes)

        return call

    return register


def deprecation_warnings(spellings: Iterable[str]) -> list[str]:
    """Return a warning for each of these spellings that is deprecated."""
    return [f"{word} is deprecated: {DEPRECATED[word]}" for word in dict.fromkeys(spellings) if word in DEPRECATED]


def deprecated(spelling: str, function: Callable[P, R]) -> Callable[P, R]:
    """Wrap an op's function so that it warns about this spelling."""

    @functools.wraps(function)
    def call(*inputs: P.args, **attributes: P.kwargs) -> R:
        warnings.warn(deprecation_warnings([spelling])[0], FutureWarning, stacklevel=2)
        return function(*inputs, **attributes)

    return call


def make_attribute_schema(name: str, fields: Mapping[str, Any]) -> type[Attributes]:
    """Return a schema with these fields. Each is a pair of its type and its default, with `...` for none."""
    return create_model(name, __base__=Attributes, **fields)


def format_signature(name: str, inputs: Sequence[str], attributes: type[StrictSchema]) -> str:
    """Return the op's call as it is written in a formula, such as `squeeze(x, axis=...)`."""
    keywords = [
        f"{key}={'...' if info.is_required() else repr(info.get_default(call_default_factory=True))}"
        for key, info in attributes.model_fields.items()
    ]
    return f"{name}({', '.join([*inputs, *keywords])})"


def as_argument(value: object) -> Argument:
    """Convert a caller's input for an op. An array or a list becomes a constant, and a number stays a number."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, Tensor | bool | int | float):
        return value
    if isinstance(value, np.ndarray | list):
        return constant(value)
    raise GraphError(f"an input must be a tensor, an array or a number, got {quote(value)}", code="wrong_inputs")


def _as_tuple(result: Result) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else result


def _format_argument(recorded: Argument, actual: Argument) -> str:
    """Show a tensor with the name that the caller gave it, and the shape that it has in this run of the body."""
    if isinstance(recorded, Tensor) and isinstance(actual, Tensor):
        return f"{recorded.name or actual.dtype}{format_shape(actual.shape)}"
    return quote(actual)
