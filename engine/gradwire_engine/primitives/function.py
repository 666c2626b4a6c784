"""`Function`, the form in which every construct with a body holds that body, and the base of those constructs.

A graph of tensors is open: any later node may use any of its values. A `Function` is a closed, immutable copy of a part
of such a graph, like a jaxpr. `close` makes one, and calling it adds its equations to the open graph again. So a pass
handles a body by calling it on new variables, treating the result like any other graph, and closing that.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal as Choice
from typing import NamedTuple, Protocol, TypeAlias

from gradwire_engine.core.sizes import format_shape
from gradwire_engine.core.tensor import Node, Tensor, TensorType, next_serial
from gradwire_engine.primitives.base import Literal, Placeholder, Primitive

Bits: TypeAlias = int
"""A set of positions, such as those of some parameters, with one bit for each."""
Hoisting: TypeAlias = Choice["all", "safe", "none"]
"""Which of the nodes that depend on no variable are left outside a function, to be computed once before it runs.

A body that may not run at all must keep what can fail, and a branch must keep everything.
"""


class Equation(NamedTuple):
    op: Primitive
    inputs: tuple[int, ...]
    types: tuple[TensorType, ...]


@dataclass(frozen=True, repr=False)
class Function:
    """Parameters, equations in order, and results. Functions with the same structure are equal.

    A value is known by its index. The parameters come first, and then the results of each equation.
    """

    parameters: tuple[TensorType, ...]
    equations: tuple[Equation, ...]
    results: tuple[int, ...]
    _derived: dict[Hashable, Function] = field(default_factory=dict, init=False, compare=False)
    _dependencies: dict[bool, list[Bits]] = field(default_factory=dict, init=False, compare=False)

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        """Inline the function: add its equations to the graph of these arguments, and return its results."""
        values = list(arguments)
        for op, inputs, types in self.equations:
            values += Node(op, [values[k] for k in inputs], types).outputs
        return [values[k] for k in self.results]

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return "\n".join(self.lines(set()))

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.parameters, self.equations, self.results))

    @functools.cached_property
    def types(self) -> list[TensorType]:
        """The type of each value."""
        return [*self.parameters, *(result for equation in self.equations for result in equation.types)]

    @property
    def result_types(self) -> list[TensorType]:
        return [self.types[k] for k in self.results]

    @functools.cached_property
    def can_fail(self) -> bool:
        return any(equation.op.can_fail for equation in self.equations)

    def numbered_equations(self) -> Iterator[tuple[int, Equation]]:
        """Yield each equation with the index of its first result."""
        starts = itertools.accumulate((len(x.types) for x in self.equations), initial=len(self.parameters))
        return zip(starts, self.equations, strict=False)

    def derive(self, key: Hashable, build: Callable[..., Sequence[Tensor]], types: Iterable[TensorType]) -> Function:
        """Trace a function that is made from this one, such as its derivative, only once for all of its call sites."""
        if key not in self._derived:
            self._derived[key], captured = trace(build, types, hoist="none")
            assert not captured
        return self._derived[key]

    # Dependencies

    def dependencies(self, values_only: bool) -> list[Bits]:
        """Return the parameters that each result depends on. See `Primitive.dependencies`."""
        if values_only not in self._dependencies:
            self._dependencies[values_only] = self._find_dependencies(values_only)
        return self._dependencies[values_only]

    def _find_dependencies(self, values_only: bool) -> list[Bits]:
        found = [1 << k for k in range(len(self.parameters))]
        for op, inputs, types in self.equations:
            of_inputs = [found[k] for k in inputs]
            found += [union(select(of_inputs, bits)) for bits in op.dependencies(len(inputs), len(types), values_only)]
        return [found[k] for k in self.results]

    def live_values(self, wanted: Sequence[bool]) -> set[int]:
        """Return the values that are needed to compute the wanted results."""
        live = set(itertools.compress(self.results, wanted))
        end = len(self.types)
        for op, inputs, types in reversed(self.equations):
            end -= len(types)
            needed = 0
            for k, bits in enumerate(op.dependencies(len(inputs), len(types), values_only=True), end):
                if k in live:
                    needed |= bits
            live.update(inputs if needed + 1 == 1 << len(inputs) else select(inputs, needed))
        return live

    # Printing

    def lines(self, shown: set[Function]) -> Iterator[str]:
        """Yield the function as text. A function in `shown` has been printed already, and is not printed again."""
        yield f"given {self.declare(range(len(self.parameters)))}".rstrip()
        yield from self.equation_lines(shown)
        yield f"yield {self.mention(self.results)}"

    def equation_lines(self, shown: set[Function]) -> Iterator[str]:
        for start, (op, inputs, types) in self.numbered_equations():
            if not isinstance(op, Literal):  # A literal is written out where it is used.
                yield f"{self.declare(range(start, start + len(types)))} = {op!r} {self.mention(inputs)}".rstrip()
            for function in op.functions if isinstance(op, HigherOrderPrimitive) else ():
                lines = ["as above"] if function in shown else function.lines(shown)
                shown.add(function)
                yield from ("  " + line for line in lines)

    def declare(self, values: Iterable[int]) -> str:
        return ", ".join(f"{self._names[k]}: {self.types[k][1]}{format_shape(self.types[k][0])}" for k in values)

    def mention(self, values: Iterable[int]) -> str:
        return " ".join(self._names[k] for k in values)

    @functools.cached_property
    def _names(self) -> list[str]:
        numbered = (f"v{number}" for number in itertools.count())
        names = [next(numbered) for _ in self.parameters]
        for op, _, types in self.equations:
            names += [str(op.value)] if isinstance(op, Literal) else [next(numbered) for _ in types]
        return names


class Closure(NamedTuple):
    function: Function
    captured: list[Tensor]
    """The tensors from outside that the function uses. They are its last parameters."""


def trace(build: Callable[..., Sequence[Tensor]], types: Iterable[TensorType], hoist: Hoisting = "all") -> Closure:
    """Call `build` on new variables of these types, and return what it computed as a function of them."""
    since = next_serial()
    variables = [Placeholder("", *parameter)() for parameter in types]
    return close(variables, build(*variables), hoist=hoist, since=since)


def close(
    variables: Sequence[Tensor],
    results: Sequence[Tensor],
    *,
    optional: Collection[Tensor] = (),
    hoist: Hoisting = "all",
    since: int | None = None,
) -> Closure:
    """Return the part of the graph between the variables and the results as a function.

    Any tensor can serve as a variable. The `optional` variables become parameters only if they are used, and then come
    first among the captured tensors. Nodes whose serial is below `since`, by default the oldest variable's, stay
    outside.
    """
    varying = {*variables, *optional}
    if since is None:
        since = min((x.node.serial for x in varying), default=next_serial())
    inside = []
    for node in _nodes_between(varying, results, since):
        is_kept = hoist == "none" or (hoist == "safe" and node.op_as(Primitive).can_fail)
        if is_kept or not varying.isdisjoint(node.inputs):
            inside.append(node)
            varying.update(node.outputs)

    # A literal is copied into the function, so that the passes can see its value there.
    defined = {*variables, *(y for node in inside for y in node.outputs)}.difference(optional)
    outer = [x for x in dict.fromkeys([*(x for node in inside for x in node.inputs), *results]) if x not in defined]
    literals = [x.node for x in outer if isinstance(x.node.op, Literal) and x not in optional]
    captured = [x for x in outer if x in optional]
    captured += [x for x in outer if x not in optional and not isinstance(x.node.op, Literal)]

    parameters = [*variables, *captured]
    index = {x: k for k, x in enumerate(parameters)}
    count = itertools.count(len(parameters))
    equations = []
    for node in (*literals, *inside):
        equations.append(
            Equation(node.op_as(Primitive), tuple([index[x] for x in node.inputs]), types_of(node.outputs))
        )
        for y in node.outputs:
            index.setdefault(y, next(count))  # A result that is also a variable stays the variable.
    return Closure(Function(types_of(parameters), tuple(equations), tuple(index[y] for y in results)), captured)


def _nodes_between(variables: set[Tensor], results: Sequence[Tensor], since: int) -> list[Node]:
    """Return the primitives' nodes behind `results`, inputs first, without going behind the variables."""
    nodes: set[Node] = set()
    pending = list(results)
    while pending:
        x = pending.pop()
        node = x.node
        is_computed = isinstance(node.op, Primitive) and not isinstance(node.op, Placeholder)
        if is_computed and node.serial >= since and x not in variables and node not in nodes:
            nodes.add(node)
            pending += node.inputs
    return sorted(nodes, key=lambda node: node.serial)


class Simplifier(Protocol):
    """What `simplify` offers to a primitive that rebuilds itself with simplified functions."""

    def inline(self, function: Function, arguments: Sequence[Tensor | None], wanted: Sequence[bool]) -> list[Tensor]:
        """Return the function's wanted results, simplified. An argument that they do not need may be None."""

    def build(self, op: Primitive, *inputs: Tensor) -> Tensor:
        """Apply a primitive to simplified inputs, and simplify the result."""

    def isolated(self) -> Simplifier:
        """Return a simplifier for a body that may not run, whose values nothing outside it may therefore reuse."""


class HigherOrderPrimitive(Primitive):
    """A primitive that holds functions. It brings its own rule for each pass, so the passes need not know it."""

    @property
    def functions(self) -> tuple[Function, ...]:
        raise NotImplementedError

    @property
    def can_fail(self) -> bool:
        return any(function.can_fail for function in self.functions)

    def rebuild(
        self, simplifier: Simplifier, inputs: Sequence[Tensor | None], wanted: Sequence[bool]
    ) -> Sequence[Tensor]:
        """Return the wanted results, computed with simplified functions. An input that they do not need may be None."""
        raise NotImplementedError


def types_of(tensors: Iterable[Tensor]) -> tuple[TensorType, ...]:
    return tuple([(x.shape, x.dtype) for x in tensors])


def to_bits(flags: Iterable[bool]) -> Bits:
    return sum(1 << k for k, flag in enumerate(flags) if flag)


def union(sets: Iterable[Bits]) -> Bits:
    return functools.reduce(operator.or_, sets, 0)


def select(items: Sequence[int], positions: Bits) -> Iterator[int]:
    while positions:
        lowest = positions & -positions
        yield items[lowest.bit_length() - 1]
        positions ^= lowest


# Lists in which None stands for a tensor that is zero, constant or not needed


def present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [x for x in tensors if x is not None]


def spread(tensors: Sequence[Tensor | None], is_present: Sequence[bool]) -> list[Tensor | None]:
    """Put the tensors at the marked positions, and None at the others."""
    remaining = iter(tensors)
    return [next(remaining) if flag else None for flag in is_present]


def or_else(tensors: Sequence[Tensor | None], defaults: Sequence[Tensor]) -> list[Tensor]:
    return [default if x is None else x for x, default in zip(tensors, defaults, strict=True)]
