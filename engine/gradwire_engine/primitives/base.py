"""The base class of primitives with its rules, and the two simplest primitives: `Placeholder` and `Literal`."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from gradwire_engine.core.dtypes import DType
from gradwire_engine.core.errors import GraphError, LimitError
from gradwire_engine.core.sizes import MAX_RANK, Shape, format_shape
from gradwire_engine.core.tensor import Node, Number, Op, Tensor, TensorType

Cotangents: TypeAlias = Sequence[Tensor | None]
"""A cotangent for each of some tensors, where None stands for zero."""
Tangents: TypeAlias = Sequence[Tensor | None]
"""A tangent for each of some tensors, where None stands for zero."""
Batches: TypeAlias = Sequence[Tensor | None]
"""For each input of a node, its values at all points of a batch along a new first axis, or None if it is constant."""

_MAX_ELEMENTS = 2**48  # This keeps every offset and stride far inside a 64-bit word.


class Primitive(Op):
    """An operation that the compiler can lower. Calling it on tensors adds a node to the program's graph.

    A subclass defines `infer_type`, `vjp` and `batch`. If it has several results, it defines `infer_types` and
    `joint_vjp` in place of the first two. It should be a frozen dataclass of its settings, so that equal primitives on
    the same inputs are computed only once.
    """

    def infer_type(self, *inputs: Tensor) -> TensorType:
        """Return the shape and dtype of the result, or raise if the inputs do not fit. Sizes may still be names."""
        raise NotImplementedError

    def infer_types(self, *inputs: Tensor) -> Sequence[TensorType]:
        """Return the shape and dtype of each result."""
        return [self.infer_type(*inputs)]

    def vjp(self, node: Node, g: Tensor, position: int) -> Tensor | None:
        """Return what the result's cotangent `g` adds to the cotangent of the input at `position`.

        The answer may keep axes along which that input was broadcast, since the reverse pass sums over those. None
        means zero. The answer must be linear in `g`, because forward mode is derived from it.
        """
        raise NotImplementedError(f"the primitive {self!r} has no derivative rule; give it a `vjp`")

    def joint_vjp(self, node: Node, cotangents: Cotangents, wanted: Sequence[bool]) -> Cotangents:
        """Like `vjp`, from the cotangents of all results to those of all inputs. Only the `wanted` ones are needed.

        Override this if the primitive has several results, or if its inputs' cotangents share work.
        """
        g = cotangents[0]
        return [self.vjp(node, g, k) if is_wanted and g is not None else None for k, is_wanted in enumerate(wanted)]

    def jvp(self, node: Node, tangents: Tangents) -> tuple[Sequence[Tensor], Tangents] | None:
        """Return the node's results and their tangents, or None to have forward mode transpose `joint_vjp`.

        The results may be new tensors with the same values, if the rule computes them along with the tangents.
        """
        return None

    def batch(self, node: Node, batches: Batches, size: int) -> Sequence[Tensor]:
        """Return the node's results at each of `size` points, along a new first axis.

        A result that is the same at all points may lack that axis. `layout.VectorizedPrimitive` has the usual rule.
        """
        raise NotImplementedError

    def dependencies(self, input_count: int, result_count: int, values_only: bool) -> Sequence[int]:
        """Return the inputs that each result depends on, with one bit for each input.

        With `values_only`, leave out the inputs that only a derivative needs.
        """
        return [(1 << input_count) - 1] * result_count

    @property
    def can_fail(self) -> bool:
        """Whether the primitive can stop a program, so that it must run only where the graph asks for it."""
        return False

    def apply(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Add a node on these inputs, and return all of its results."""
        types = self.infer_types(*inputs)
        for shape, _ in types:
            _check_size(shape)
        return Node(self, inputs, types).outputs

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self.apply(*inputs)[0]


@dataclass(frozen=True)
class Placeholder(Primitive):
    """A value that comes from outside: an argument that the program finds under `slot`, or a variable of a body."""

    slot: Hashable
    shape: Shape
    dtype: DType

    def infer_type(self, *inputs: Tensor) -> TensorType:
        return self.shape, self.dtype


@dataclass(frozen=True)
class Literal(Primitive):
    """A scalar. It is kept as bytes, so that NaN equals itself and -0 differs from 0."""

    data: bytes
    dtype: DType

    @functools.cached_property
    def value(self) -> Number:
        value: Number = np.frombuffer(self.data, self.dtype).item()
        return value

    def infer_type(self, *inputs: Tensor) -> TensorType:
        return (), self.dtype


def new_variable(like: Tensor, *, sliced: bool = False) -> Tensor:
    """Return a placeholder to build a body on. It has the type of `like`, or if `sliced` that of `like[0]`."""
    return Placeholder("", like.shape[1:] if sliced else like.shape, like.dtype)()


def literal(value: Number, dtype: DType) -> Tensor:
    return _encode(value, dtype, math.copysign(1, value) if value == 0 else 1)()


@functools.lru_cache(1024, typed=True)
def _encode(value: Number, dtype: DType, _sign_of_zero: float) -> Literal:
    """The last argument only keeps -0 and 0, which compare equal, apart in the cache."""
    try:
        with np.errstate(over="ignore"):
            return Literal(np.array(value, dtype).tobytes(), dtype)
    except OverflowError:
        raise GraphError(f"{value} does not fit {dtype}; widen the tensor with astype", code="wrong_type") from None


def literal_value(tensor: Tensor) -> Number | None:
    """Return the tensor's number if it is a `Literal`, and None otherwise."""
    return tensor.node.op.value if isinstance(tensor.node.op, Literal) else None


@functools.lru_cache(1024)
def _check_size(shape: Shape) -> None:
    if len(shape) > MAX_RANK:
        raise GraphError(f"the result would have {len(shape)} axes, and the limit is {MAX_RANK}")
    elements = 1
    for size in shape:
        if isinstance(size, int) and size:
            elements *= size
    if elements > _MAX_ELEMENTS:
        raise LimitError(f"shape {format_shape(shape)} has more than 2^48 elements")
