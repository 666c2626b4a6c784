"""Symbolic tensors and the nodes that make them.

The same two classes make up both kinds of graph. A caller's graph has leaves and recorded calls of ops, and its sizes
may be names. A program's graph is expanded from it for one set of sizes, and has only primitives.
"""

from __future__ import annotations

import functools
import importlib
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import EllipsisType, ModuleType
from typing import TYPE_CHECKING, Any, Concatenate, Generic, NoReturn, ParamSpec, Self, TypeAlias, TypeVar, Union

import numpy as np

from gradwire_engine.core.context import current_context
from gradwire_engine.core.dtypes import Array, DType
from gradwire_engine.core.errors import GraphError
from gradwire_engine.core.sizes import Shape, format_shape


class _LazyOps:
    """Stands in for the package `ops`, and imports each of its modules on first use."""

    def __getattr__(self, name: str) -> ModuleType:
        if name.startswith("_"):  # Tools that inspect modules probe for names such as `__wrapped__`.
            raise AttributeError(name)
        module = importlib.import_module(f"gradwire_engine.ops.{name}")
        setattr(self, name, module)
        return module


# `a + b` is the op `add`, and ops are themselves written with tensors, so `Tensor`'s operators must call upward. This
# is the engine's only such link, and the import contract in pyproject.toml lists it. It is lazy because `ops` imports
# this module.
if TYPE_CHECKING:
    from gradwire_engine import ops
else:
    ops = _LazyOps()

Number: TypeAlias = bool | int | float
Operand: TypeAlias = Union["Tensor", Number, Array, np.number[Any]]
Index: TypeAlias = Union[int, slice, EllipsisType, "Tensor", Array, list[int], None]
TensorType: TypeAlias = tuple[Shape, DType]

_serials = itertools.count()  # One counter serves all graphs, because only the order of its numbers matters.
# Counting every node against the call's limit would be slow, so one node in this many is counted for them all. The
# number is prime so that threads which alternate are charged alike.
_NODES_PER_COUNT = 1021


class Op:
    """What a node applies to its inputs.

    In a caller's graph it is a `Leaf`, a `RecordedOp` or `BodyVariables`. In a program's graph it is a `Primitive`.
    """


OpT = TypeVar("OpT", bound=Op)


class Node:
    """One application of `op` to `inputs`.

    Each node has a higher `serial` than all that were made before it, so sorting by serial is a topological order.
    """

    __slots__ = ("inputs", "op", "outputs", "serial")

    def __init__(self, op: Op, inputs: Sequence[Tensor], types: Iterable[TensorType]) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.outputs = tuple([Tensor(self, shape, dtype) for shape, dtype in types])
        self.serial = next(_serials)
        if self.serial % _NODES_PER_COUNT == 0:
            current_context().count_primitives(_NODES_PER_COUNT)

    def op_as(self, kind: type[OpT]) -> OpT:
        """Return `op`, which the caller knows to be of this kind."""
        if not isinstance(self.op, kind):
            raise TypeError(f"expected a node of a {kind.__name__}, got one of a {type(self.op).__name__}")
        return self.op


P = ParamSpec("P")


class Method(Generic[P]):
    """A method of `Tensor`, in Python and in formulas. It applies an op, which by default has the method's name.

    `form` returns the function in `ops.methods` that reads the arguments. It is a lambda because `ops` loads later.
    """

    def __init__(self, form: Callable[[], Callable[Concatenate[str, Tensor, P], Tensor]], op: str = "") -> None:
        self._form, self._op = form, op

    def __set_name__(self, owner: type, name: str) -> None:
        self._op = self._op or name

    def __get__(self, x: Tensor | None, owner: type | None = None) -> Callable[P, Tensor]:
        function = functools.partial(self._form(), self._op)
        return function if x is None else functools.partial(function, x)


class Tensor:
    """A value in a graph. It has a shape and a type, but no numbers until a session computes it."""

    __slots__ = ("dtype", "name", "node", "shape")
    __array_ufunc__ = None  # This makes NumPy hand `array * tensor` to `__rmul__`.
    __hash__ = object.__hash__  # Tensors are keys by identity, although `==` builds a comparison.

    def __init__(self, node: Node, shape: Shape, dtype: DType) -> None:
        self.node = node
        self.shape = shape
        self.dtype = dtype
        self.name: str | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> Tensor:
        """The tensor with its axes in reverse order."""
        return ops.shapes.transpose(self)

    @property
    def mT(self) -> Tensor:
        """The tensor with its last two axes swapped."""
        return ops.shapes.matrix_transpose(self)

    @property
    def size(self) -> NoReturn:
        raise AttributeError("size is a number in NumPy, but a method in PyTorch; use .shape or .numel()")

    abs = Method(lambda: ops.methods.unary)
    sqrt = Method(lambda: ops.methods.unary)
    rsqrt = Method(lambda: ops.methods.unary)
    square = Method(lambda: ops.methods.unary)
    reciprocal = Method(lambda: ops.methods.unary)
    sign = Method(lambda: ops.methods.unary)
    floor = Method(lambda: ops.methods.unary)
    ceil = Method(lambda: ops.methods.unary)
    round = Method(lambda: ops.methods.unary)
    neg = Method(lambda: ops.methods.unary)
    exp = Method(lambda: ops.methods.unary)
    expm1 = Method(lambda: ops.methods.unary)
    log = Method(lambda: ops.methods.unary)
    log1p = Method(lambda: ops.methods.unary)
    log2 = Method(lambda: ops.methods.unary)
    log10 = Method(lambda: ops.methods.unary)
    sin = Method(lambda: ops.methods.unary)
    cos = Method(lambda: ops.methods.unary)
    tan = Method(lambda: ops.methods.unary)
    tanh = Method(lambda: ops.methods.unary)
    erf = Method(lambda: ops.methods.unary)
    sigmoid = Method(lambda: ops.methods.unary)
    relu = Method(lambda: ops.methods.unary)
    isnan = Method(lambda: ops.methods.unary)
    isfinite = Method(lambda: ops.methods.unary)
    detach = Method(lambda: ops.methods.unary)
    copy = Method(lambda: ops.methods.unary)
    clone = Method(lambda: ops.methods.unary, "identity")
    contiguous = Method(lambda: ops.methods.unary, "identity")
    t = Method(lambda: ops.methods.unary)
    numel = Method(lambda: ops.methods.unary)
    add = Method(lambda: ops.methods.binary)
    sub = Method(lambda: ops.methods.binary)
    mul = Method(lambda: ops.methods.binary)
    div = Method(lambda: ops.methods.binary)
    pow = Method(lambda: ops.methods.binary)
    maximum = Method(lambda: ops.methods.binary)
    minimum = Method(lambda: ops.methods.binary)
    matmul = Method(lambda: ops.methods.binary)
    mm = Method(lambda: ops.methods.binary)
    bmm = Method(lambda: ops.methods.binary)
    sum = Method(lambda: ops.methods.reduction)
    mean = Method(lambda: ops.methods.reduction)
    prod = Method(lambda: ops.methods.reduction)
    amax = Method(lambda: ops.methods.reduction)
    amin = Method(lambda: ops.methods.reduction)
    argmax = Method(lambda: ops.methods.reduction)
    argmin = Method(lambda: ops.methods.reduction)
    any = Method(lambda: ops.methods.reduction)
    all = Method(lambda: ops.methods.reduction)
    logsumexp = Method(lambda: ops.methods.reduction)
    std = Method(lambda: ops.methods.spread)
    var = Method(lambda: ops.methods.spread)
    norm = Method(lambda: ops.methods.norm)
    cumsum = Method(lambda: ops.methods.cumulative)
    softmax = Method(lambda: ops.methods.along_axis)
    log_softmax = Method(lambda: ops.methods.along_axis)
    argsort = Method(lambda: ops.methods.along_axis)
    unsqueeze = Method(lambda: ops.methods.along_axis)
    reshape = Method(lambda: ops.methods.to_shape)
    view = Method(lambda: ops.methods.to_shape)
    expand = Method(lambda: ops.methods.to_shape)
    flatten = Method(lambda: ops.methods.flatten)
    ravel = Method(lambda: ops.methods.flatten)
    squeeze = Method(lambda: ops.methods.squeeze)
    permute = Method(lambda: ops.methods.permute)
    swapaxes = Method(lambda: ops.methods.swap, "permute_dims")
    transpose = Method(lambda: ops.methods.transpose, "permute_dims")
    clip = Method(lambda: ops.methods.clip)
    clamp = Method(lambda: ops.methods.clip)
    dot = Method(lambda: ops.methods.dot)
    masked_fill = Method(lambda: ops.methods.masked_fill, "where")
    astype = Method(lambda: ops.methods.convert)
    to = Method(lambda: ops.methods.convert)
    float = Method(lambda: ops.methods.convert_to, "float32")
    double = Method(lambda: ops.methods.convert_to, "float64")
    long = Method(lambda: ops.methods.convert_to, "int64")
    if TYPE_CHECKING:  # `Method` cannot carry overloads.
        max: ops.methods.ExtremeMethod
        min: ops.methods.ExtremeMethod
    else:
        max = Method(lambda: ops.methods.extreme)
        min = Method(lambda: ops.methods.extreme)

    def named(self, name: str) -> Self:
        """Give the tensor the name that sessions will know it by."""
        if self.name not in (None, name):
            raise GraphError(f"{self.name!r} has its name already; identity(x).named({name!r}) gives it a second one")
        self.name = name
        return self

    def __add__(self, other: Operand) -> Tensor:
        return ops.arithmetic.add(self, other)

    def __radd__(self, other: Operand) -> Tensor:
        return ops.arithmetic.add(other, self)

    def __sub__(self, other: Operand) -> Tensor:
        return ops.arithmetic.subtract(self, other)

    def __rsub__(self, other: Operand) -> Tensor:
        return ops.arithmetic.subtract(other, self)

    def __mul__(self, other: Operand) -> Tensor:
        return ops.arithmetic.multiply(self, other)

    def __rmul__(self, other: Operand) -> Tensor:
        return ops.arithmetic.multiply(other, self)

    def __truediv__(self, other: Operand) -> Tensor:
        return ops.arithmetic.divide(self, other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return ops.arithmetic.divide(other, self)

    def __floordiv__(self, other: Operand) -> Tensor:
        return ops.arithmetic.floor_divide(self, other)

    def __rfloordiv__(self, other: Operand) -> Tensor:
        return ops.arithmetic.floor_divide(other, self)

    def __mod__(self, other: Operand) -> Tensor:
        return ops.arithmetic.remainder(self, other)

    def __rmod__(self, other: Operand) -> Tensor:
        return ops.arithmetic.remainder(other, self)

    def __pow__(self, other: Operand) -> Tensor:
        return ops.arithmetic.pow(self, other)

    def __rpow__(self, other: Operand) -> Tensor:
        return ops.arithmetic.pow(other, self)

    def __matmul__(self, other: Operand) -> Tensor:
        return ops.linalg.matmul(self, other)

    def __rmatmul__(self, other: Operand) -> Tensor:
        return ops.linalg.matmul(other, self)

    def __and__(self, other: Operand) -> Tensor:
        return ops.logic.bitwise_and(self, other)

    def __rand__(self, other: Operand) -> Tensor:
        return ops.logic.bitwise_and(other, self)

    def __or__(self, other: Operand) -> Tensor:
        return ops.logic.bitwise_or(self, other)

    def __ror__(self, other: Operand) -> Tensor:
        return ops.logic.bitwise_or(other, self)

    # mypy cannot know that NumPy's reflected comparisons defer to these, so it takes them to overlap.
    def __lt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return ops.logic.less(self, other)

    def __le__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return ops.logic.less_equal(self, other)

    def __gt__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return ops.logic.greater(self, other)

    def __ge__(self, other: Operand) -> Tensor:  # type: ignore[misc]
        return ops.logic.greater_equal(self, other)

    def __eq__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return ops.logic.equal(self, other)

    def __ne__(self, other: Operand) -> Tensor:  # type: ignore[override]
        return ops.logic.not_equal(self, other)

    def __neg__(self) -> Tensor:
        return ops.arithmetic.negative(self)

    def __pos__(self) -> Tensor:
        return self

    def __abs__(self) -> Tensor:
        return ops.arithmetic.abs(self)

    def __invert__(self) -> Tensor:
        return ops.logic.bitwise_invert(self)

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Tensor:
        return ops.indexing.subscript(self, index)

    def __iter__(self) -> Iterator[Tensor]:
        if not self.shape or isinstance(self.shape[0], str):
            raise GraphError(
                f"cannot iterate over shape {format_shape(self.shape)}: it needs a first axis of fixed size"
            )
        return (self[row] for row in range(self.shape[0]))

    def __bool__(self) -> NoReturn:
        raise GraphError("a tensor has no truth value while its graph is built; use where(condition, a, b), & and |")

    def __repr__(self) -> str:
        return f"Tensor({self.name + ': ' if self.name else ''}{self.dtype}{format_shape(self.shape)})"


def next_serial() -> int:
    """Return a number above the serial of every node so far, and below that of every later one."""
    return next(_serials)


def toposort(tensors: Iterable[Tensor], *, stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """Return the nodes that these tensors are computed from, inputs first.

    The search leaves out each node for which `stop` is true, and does not look at that node's inputs.
    """
    seen: set[Node] = set()
    pending = [tensor.node for tensor in tensors]
    while pending:
        node = pending.pop()
        if node not in seen and not (stop and stop(node)):
            seen.add(node)
            pending += [tensor.node for tensor in node.inputs]
    return sorted(seen, key=operator.attrgetter("serial"))


def ancestors(y: Tensor, since: int = 0) -> set[Tensor]:
    """Return `y` and the tensors that it is computed from, looking only at nodes whose serial is at least `since`."""
    nodes = toposort([y], stop=lambda node: node.serial < since)
    return {y, *(x for node in nodes for x in node.inputs)}
