"""Functions that a graph defines for itself, and calls of them.

A function takes any shapes, so its body is recorded once for each combination of argument types that it is called with.
That record is a node of its own, the definition, which each such call has as its last input. A program expands a
definition once, and inlines its first calls so that they fuse with their surroundings. The later calls share one copy.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Hashable, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar, cast, overload

import numpy as np

from gradwire_engine.core.dtypes import FLOATS, promote_types
from gradwire_engine.core.errors import GraphError, errors_at
from gradwire_engine.core.operation import RecordedOp, Result, as_argument
from gradwire_engine.core.scope import NameScope, current_scope, use_scope
from gradwire_engine.core.tensor import Node, Number, Operand, Tensor, TensorType, ancestors
from gradwire_engine.ops import logic
from gradwire_engine.ops.bodies import (
    DefinitionOp,
    NameOf,
    as_tensor_list,
    derive_key,
    record_body,
    with_fewest_integers,
)
from gradwire_engine.ops.operands import as_dtype
from gradwire_engine.primitives.base import literal
from gradwire_engine.primitives.function import Closure, trace, types_of, union
from gradwire_engine.primitives.layout import broadcast, full
from gradwire_engine.transforms.calls import Call, with_derivative

P = ParamSpec("P")
R = TypeVar("R", bound=Result)

_MAX_INLINED_EQUATIONS = 2000  # for all calls of one function together, after its first


class Outputs(NamedTuple):
    """What a function's body gives: its results, and their tangents if it has a derivative of its own."""

    results: Result
    tangents: Sequence[Tensor] = ()


@dataclass(eq=False)
class RecordedDefinition(DefinitionOp):
    """If the function has its own derivative, tangents follow the arguments in its body, and likewise the results."""

    op_name = "function"

    name: str
    has_derivative: bool
    returns_tuple: bool

    @property
    def arguments(self) -> Sequence[Tensor]:
        return self.body.variables[: len(self.body.variables) // (1 + self.has_derivative)]

    @property
    def results(self) -> Sequence[Tensor]:
        return self.body.results[: len(self.body.results) // (1 + self.has_derivative)]

    @functools.cached_property
    def outer_tensors(self) -> list[Tensor]:
        """The tensors from outside that the function uses, itself or through the functions that it calls."""
        groups = (
            x.node.op.outer_tensors if isinstance(x.node.op, RecordedDefinition) else [x] for x in self.body.captured
        )
        return list(dict.fromkeys(x for group in groups for x in group))

    def expand(self) -> tuple[Tensor, ...]:
        return (literal(False, "bool"),)  # Only the calls know the shapes to expand the body with.

    def attributes(self, name_of: NameOf) -> dict[str, Any]:
        def as_field(tensors: Sequence[Tensor]) -> str | list[str]:
            return list(map(name_of, tensors)) if self.returns_tuple else name_of(tensors[0])

        fields = {"args": list(map(name_of, self.arguments)), "result": as_field(self.results)}
        return fields | ({"jvp": as_field(self.body.results[len(self.results) :])} if self.has_derivative else {})

    def call(self, arguments: Sequence[Tensor], place: str) -> Sequence[Tensor]:
        """Return the program's results of one call. `place` tells the call's random draws from other calls'."""
        scope = current_scope()
        assert scope.key is not None
        key_type: TensorType = (int(scope.key.shape[0]) + 1,), "int64"
        captured = [scope.updates.get(x, scope.expanded[x]) for x in self.outer_tensors]
        cache_key = self, types_of(arguments), key_type, tuple(map(id, captured)), scope.check_finite
        if cache_key not in scope.functions:  # The entry holds the captured tensors, which keeps their ids unique.
            scope.functions[cache_key] = *self._trace(types_of(arguments), key_type), captured
        (function, outer), updated_leaves, _ = scope.functions[cache_key]

        draws = union(function.dependencies(values_only=False)) >> len(arguments) & 1
        inputs = [*arguments, derive_key(place) if draws else full(key_type[0], 0, "int64"), *outer]
        is_inlined = scope.inlined_equations[function] <= _MAX_INLINED_EQUATIONS
        scope.inlined_equations[function] += len(function.equations)
        results = function(*inputs) if is_inlined else Call(function).apply(*inputs)
        scope.updates.update(zip(updated_leaves, results[len(self.results) :], strict=True))
        return results[: len(self.results)]

    def _trace(self, types: Sequence[TensorType], key_type: TensorType) -> tuple[Closure, list[Tensor]]:
        """Return the body as a function of the arguments and a random key, and the running statistics that it updates.

        The statistics' new values follow the function's own results.
        """
        inner = current_scope().enter_body()

        def build(*variables: Tensor) -> list[Tensor]:
            *arguments, inner.key = variables
            if not self.has_derivative:
                return [*self.body.expand(arguments, inner), *inner.own_updates.values()]
            with errors_at(self.name):
                return list(with_derivative(expand_with_tangents, arguments))

        def expand_with_tangents(*variables: Tensor) -> list[Tensor]:
            outputs = self.body.expand(variables, inner)
            results, tangents = outputs[: len(self.results)], outputs[len(self.results) :]
            if inner.own_updates:
                raise GraphError("a function with a jvp cannot keep running statistics")
            return [
                *results,
                *(broadcast(as_dtype(t, y.dtype), y.shape) for y, t in zip(results, tangents, strict=True)),
            ]

        return trace(build, [*types, key_type], hoist="none"), list(inner.own_updates)


@dataclass(eq=False)
class RecordedFunctionCall(RecordedOp):
    """The op of a call. Its node's inputs are the arguments that are tensors, and then the definition."""

    definition: Tensor
    arguments: Sequence[Tensor | Number]
    node_name: str | None
    ordinal: int
    """How many calls were recorded for the same node before this one."""
    sizes: set[str] = field(default_factory=set)
    variables: set[Tensor] = field(default_factory=set)

    def expand(self) -> tuple[Tensor, ...]:
        expanded, definition = current_scope().expanded, self.definition.node.op_as(RecordedDefinition)
        arguments = [
            expanded[x] if isinstance(x, Tensor) else literal(x, variable.dtype)
            for x, variable in zip(self.arguments, definition.arguments, strict=True)
        ]
        return tuple(definition.call(arguments, f"{self.node_name}/{self.ordinal}"))


def record_call(
    name: str,
    build: Callable[..., Outputs],
    operands: Sequence[object],
    definitions: MutableMapping[Hashable, Tensor],
    *,
    has_derivative: bool,
) -> Result:
    """Record a call of a function. `definitions` holds those that its earlier calls have recorded.

    `build` takes a variable for each operand and, if the function has a derivative of its own, a tangent for each.
    """
    scope = current_scope()
    arguments = [as_argument(x) for x in operands]
    given = [x for x in arguments if x is not None]
    if len(given) < len(arguments):
        raise GraphError(f"{name} has no optional arguments, so none can be None", code="wrong_inputs")

    def define(as_integer: Collection[int]) -> Tensor:
        types = [_argument_type(x, given, k in as_integer) for k, x in enumerate(given)]
        return _record_definition(name, build, types, has_derivative)

    signature: Hashable = scope.in_loop, *(types_of([x]) if isinstance(x, Tensor) else type(x).__name__ for x in given)
    if signature not in definitions:
        definitions[signature] = with_fewest_integers(define, given)
    definition = definitions[signature]
    op = definition.node.op_as(RecordedDefinition)
    call = RecordedFunctionCall(definition, given, scope.node_name, scope.call_count)
    scope.call_count += 1
    results = Node(call, [*(x for x in given if isinstance(x, Tensor)), definition], types_of(op.results)).outputs
    return results if op.returns_tuple else results[0]


def _argument_type(x: Tensor | Number, arguments: Sequence[Tensor | Number], as_integer: bool) -> TensorType:
    """A bare number takes the float type of the tensors beside it, as it does in an op, so that it widens nothing."""
    if isinstance(x, Tensor):
        return x.shape, x.dtype
    floats = [other.dtype for other in arguments if isinstance(other, Tensor) and other.dtype in FLOATS]
    if isinstance(x, bool):
        return (), "bool"
    if as_integer:
        return (), "int64"
    return (), promote_types(*floats) if floats else current_scope().float_type


def _record_definition(
    name: str, build: Callable[..., Outputs], types: list[TensorType], has_derivative: bool
) -> Tensor:
    returns_tuple = False

    def build_list(*variables: Tensor) -> list[Tensor]:
        nonlocal returns_tuple
        given, tangents = build(*variables)
        returns_tuple = isinstance(given, tuple | list)
        results = as_tensor_list(given if isinstance(given, tuple | list) else [given], "the results")
        if not results:
            raise GraphError(f"{name} needs at least one result")
        if has_derivative:
            _check_derivative(name, results, tangents, variables[len(types) :])
        return [*results, *tangents]

    body = record_body(build_list, types * (1 + has_derivative), is_loop=False)
    return RecordedDefinition(body, (), name, has_derivative, returns_tuple).record([((), "bool")])[0]


def _check_derivative(
    name: str, results: Sequence[Tensor], tangents: Sequence[Tensor], given: Sequence[Tensor]
) -> None:
    if len(tangents) != len(results):
        raise GraphError(f"{name} has {len(results)} results, but its jvp gives {len(tangents)}")
    for result, tangent in zip(results, tangents, strict=True):
        broadcast(tangent, result.shape)
        if given and not ancestors(result, since=given[0].node.serial).isdisjoint(given):
            raise GraphError(f"only the jvp of {name} may use a tangent, and not its result")


# Python's forms, which take callables


class Block(Generic[P, R]):
    """A Python function that becomes a function of the graph. Make one with the decorator `function`."""

    def __init__(self, body: Callable[P, R], name: str, jvp: Callable[..., Any] | None) -> None:
        functools.update_wrapper(self, body)
        outer = current_scope().names
        self._body, self._jvp = body, jvp
        self._names = NameScope(f"{outer.prefix}{name}.", outer.members) if outer else NameScope(f"{name}.")
        self._definitions: dict[Hashable, dict[Hashable, Tensor]] = {}
        self._is_recording = False
        self.name = self._names.prefix.removesuffix(".")

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The parameters that the block and its own layers have declared so far, by their full names."""
        return self._names.parameters()

    def named(self, name: str) -> "Block[P, R]":
        """Return a block with the same code and parameters of its own, whose names begin with `name`."""
        return Block(self._body, name, self._jvp)

    def __call__(self, *arguments: P.args, **settings: P.kwargs) -> R:
        """Positional arguments are tensors or numbers. Keyword arguments are settings, and reach the code as is."""
        if self._is_recording:
            raise GraphError(f"{self.name} calls itself; use while_loop or scan to repeat something", code="cycle")
        key = self._as_key(settings)
        body: Callable[..., Result] = functools.partial(self._body, **settings)

        def build(*variables: Tensor) -> Outputs:
            with use_scope(current_scope().derive(names=replace(self._names, counts=Counter()))):
                results = body(*variables[: len(arguments)])
                if self._jvp is None:
                    return Outputs(results)
                tangents = self._jvp(*variables, **settings)
                return Outputs(
                    results, as_tensor_list(tangents if isinstance(tangents, list | tuple) else [tangents], "tangents")
                )

        self._is_recording = True
        try:
            definitions = self._definitions.setdefault(key, {})
            return cast(R, record_call(self.name, build, arguments, definitions, has_derivative=self._jvp is not None))
        finally:
            self._is_recording = False

    def _as_key(self, setting: object) -> Hashable:
        """Return a copy of a setting that is equal only for settings with the same types and contents."""
        if isinstance(setting, Tensor):
            raise GraphError(f"{self.name} takes tensors by position, and only settings by name", code="wrong_inputs")
        if isinstance(setting, np.ndarray):
            return setting.dtype, setting.shape, setting.tobytes()
        if isinstance(setting, dict | list | tuple):
            return type(setting), *map(self._as_key, setting.items() if isinstance(setting, dict) else setting)
        if not isinstance(setting, Hashable):
            raise GraphError(
                f"a setting of {self.name} is a {type(setting).__name__}, which cannot be hashed; pass its fields, "
                "or make it frozen",
                code="wrong_inputs",
            )
        return type(setting), setting


@overload
def function(
    body: Callable[P, R], /, *, name: str | None = None, jvp: Callable[..., Any] | None = None
) -> Block[P, R]: ...
@overload
def function(
    *, name: str | None = None, jvp: Callable[..., Any] | None = None
) -> Callable[[Callable[P, R]], Block[P, R]]: ...
def function(
    body: Callable[P, R] | None = None, /, *, name: str | None = None, jvp: Callable[..., Any] | None = None
) -> Block[P, R] | Callable[[Callable[P, R]], Block[P, R]]:
    """Make a Python function a reusable block, which is sent and compiled once however often it is called.

    The parameters and layers that it creates are named `NAME.weight` and so on, and all of its calls share them.
    `block.named("other")` gives a block with parameters of its own. `jvp(*arguments, *tangents)`, if given, replaces
    the derivative by the arguments in both modes.
    """

    def decorate(body: Callable[P, R]) -> Block[P, R]:
        own_name = getattr(body, "__name__", "")
        return Block(body, name or (own_name if own_name.isidentifier() else "function"), jvp)

    return decorate if body is None else decorate(body)


@overload
def cond(p: Operand, a: Callable[[], Sequence[Operand]], b: Callable[[], Sequence[Operand]]) -> tuple[Tensor, ...]: ...
@overload
def cond(p: Operand, a: Operand | Callable[[], Operand], b: Operand | Callable[[], Operand]) -> Tensor: ...
def cond(p: Operand, a: Any, b: Any) -> Result:
    """Return `a` if the one boolean `p` is true, and otherwise `b`.

    Only the chosen branch is computed, with whatever only it needs. A branch is a tensor, or a function without
    arguments that returns a tensor or a tuple of them.
    """
    (p,) = as_tensor_list([p], "a condition")
    a, b = (branch() if callable(branch) else branch for branch in (a, b))
    a, b = (tuple(x) if isinstance(x, list) and any(isinstance(y, Tensor) for y in x) else x for x in (a, b))
    if not (isinstance(a, tuple) or isinstance(b, tuple)):
        return logic.cond(p, a, b)
    if not (isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b)):
        raise GraphError("both branches must give one tensor, or tuples of the same length", code="wrong_inputs")
    return tuple(logic.cond(p, *pair) for pair in zip(a, b, strict=True))
