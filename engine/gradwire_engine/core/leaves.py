"""Inputs, parameters and constants: the nodes that hold numbers."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from pydantic import AfterValidator, Field

from gradwire_engine.core.arrays import TensorData, read_array, restore_dropped_axes
from gradwire_engine.core.dtypes import DTYPES, FLOATS, Array, DType
from gradwire_engine.core.errors import GraphError, attach_node, errors_at, quote
from gradwire_engine.core.initializers import AnyInitializer
from gradwire_engine.core.memory import freeze
from gradwire_engine.core.scope import current_scope
from gradwire_engine.core.sizes import (
    MAX_RANK,
    UNKNOWN,
    NamedSize,
    Shape,
    Size,
    concrete_shape,
    format_shape,
    shape_error,
    shapes_differ,
)
from gradwire_engine.core.tensor import Node, Op, Tensor
from gradwire_engine.core.validation import StrictSchema


def _parse_size_name(name: str) -> str:
    if not name.isidentifier():
        raise ValueError(f"a size is a whole number or a name such as 'batch', got {quote(name)}")
    return NamedSize(name)


FixedSize: TypeAlias = Annotated[int, Field(ge=0, lt=2**48)]
SizeName: TypeAlias = Annotated[str, AfterValidator(_parse_size_name)]


class Leaf(StrictSchema, Op):
    """Each kind of leaf is both the schema of its JSON node and the op of that node in a caller's graph."""

    field_word: ClassVar[str] = "attribute"
    op_name: ClassVar[str]
    """The `op` of this kind of leaf in a JSON node."""

    value: TensorData = None
    dtype: DType | None = None
    """Default: the graph's."""

    def tensor(self, name: str | None) -> Tensor:
        """Check this leaf, and return a new tensor that stands for it."""
        dtype = self.dtype or self.default_dtype()
        leaf = self
        if self.value is not None:
            declared = [UNKNOWN if size is None else size for size in getattr(self, "shape", None) or ()]
            array = restore_dropped_axes(read_array(self.value, dtype), declared, self.value)
            leaf = self.with_value(freeze(array))
        tensor = Node(leaf, (), [(leaf.infer_shape(), dtype)]).outputs[0]
        tensor.name = name
        return tensor

    def default_dtype(self) -> DType:
        return current_scope().float_type

    def with_value(self, value: Array | None) -> Self:
        return self.model_copy(update={"value": value})

    def infer_shape(self) -> Shape:
        """Check that the leaf's fields agree with each other, and return its shape."""
        raise NotImplementedError

    def _reconcile_shape(self, declared: Sequence[Size] | None) -> Shape:
        """Return the declared shape, which the value must fit. The default is the value's shape, or else a scalar."""
        actual: Shape | None = None if self.value is None else self.value.shape
        if declared is None:
            return actual or ()
        if actual is not None and shapes_differ(declared, actual):
            raise shape_error(f"its shape is {format_shape(declared)}, but its value has shape {format_shape(actual)}")
        return tuple(declared)


class Input(Leaf):
    """Data. It comes with each call, or stays in the session."""

    op_name: ClassVar[str] = "input"

    shape: Annotated[Sequence[FixedSize | SizeName | None], Field(max_length=MAX_RANK)] | None = None
    """Whole numbers, names that each call binds, or null for any size. Default: that of `value`, else scalar."""
    column: str | Annotated[Sequence[str], Field(min_length=1)] | None = None
    """The header of the table's column that fills the input, or a list of headers for a matrix. Default: its name."""
    categories: Annotated[Sequence[str | int], Field(min_length=1)] | None = None
    """The labels in that column that stand for 0, 1 and so on. They make the default type int64."""

    def default_dtype(self) -> DType:
        return "int64" if self.categories else super().default_dtype()

    def infer_shape(self) -> Shape:
        if self.categories and len(set(map(str, self.categories))) < len(self.categories):
            raise GraphError("each of its categories may be listed only once")
        declared = None if self.shape is None else [UNKNOWN if size is None else size for size in self.shape]
        return self._reconcile_shape(declared)


class Parameter(Leaf):
    """State that an optimizer moves. It starts at `value`, or has a `shape` that `init` fills."""

    op_name: ClassVar[str] = "parameter"

    shape: Annotated[Sequence[FixedSize], Field(max_length=MAX_RANK)] | None = None
    init: AnyInitializer | None = None
    requires_grad: bool = True
    """False freezes the parameter, so that optimizers and the default `wrt` skip it."""
    sparse: bool = False
    """True restricts the parameter's gradient and its update to the rows that were looked up."""

    def infer_shape(self) -> Shape:
        if self.value is None and (self.shape is None or self.init is None):
            raise GraphError('a parameter needs a value, or a shape and an init such as {"kind": "zeros"}')
        shape = self._reconcile_shape(self.shape)
        if self.sparse and not shape:
            raise shape_error("a sparse parameter needs rows, but this is a scalar")
        if self.init:
            self.init.check(concrete_shape(shape))
        return shape


class LayerParameter(Parameter):
    """A parameter that a layer declares. It has no node of its own in a document."""

    zero_row: int | None = None
    """A row that starts as zeros, whatever `init` draws."""


class ConstantLeaf(Leaf):
    """A value that never changes."""

    op_name: ClassVar[str] = "constant"

    value: TensorData

    def infer_shape(self) -> Shape:
        if self.value is None:
            raise GraphError("a constant needs a value")
        return self._reconcile_shape(None)


LEAVES: dict[str, type[Leaf]] = {kind.op_name: kind for kind in (Input, Parameter, ConstantLeaf)}


def is_trainable(tensor: Tensor) -> bool:
    return isinstance(tensor.node.op, Parameter) and tensor.node.op.requires_grad and tensor.dtype in FLOATS


def is_sparse(tensor: Tensor) -> bool:
    return isinstance(tensor.node.op, Parameter) and tensor.node.op.sparse


def input(
    name: str,
    shape: Sequence[int | str | None] | None = None,
    *,
    dtype: DType | None = None,
    value: ArrayLike | None = None,
    column: str | Sequence[str] | None = None,
    categories: Sequence[str | int] | None = None,
) -> Tensor:
    """Data. A size may be a name, such as "batch", that each call binds anew.

    `column` is the header of the table's column that fills the input. `categories` are the labels in that column that
    stand for 0, 1 and so on.
    """
    dtype = dtype or _integer_dtype_of(value)
    return _make_leaf(Input, name, shape=shape, dtype=dtype, value=value, column=column, categories=categories)


def parameter(
    name: str,
    value: ArrayLike | None = None,
    *,
    shape: Sequence[int] | None = None,
    init: AnyInitializer | None = None,
    dtype: DType | None = None,
    requires_grad: bool = True,
    sparse: bool = False,
) -> Tensor:
    """State that an optimizer moves. It starts at `value`, or has a `shape` that `init` fills."""
    names = current_scope().names
    name = names.prefix + name if names else name
    tensor = _make_leaf(
        Parameter, name, value=value, shape=shape, init=init, dtype=dtype, requires_grad=requires_grad, sparse=sparse
    )
    if not names:
        return tensor
    first = names.members.setdefault(name, {"": tensor}).get("")
    if first is None or first.shape != tensor.shape:
        detail = f"the block has declared it already, and not with shape {format_shape(tensor.shape)}"
        raise attach_node(name, shape_error(f"{detail}; use the block's method named for a second set of parameters"))
    return first


def constant(value: ArrayLike, *, dtype: DType | None = None, name: str | None = None) -> Tensor:
    """A value that never changes. An array that is used as an op's input becomes one by itself."""
    return _make_leaf(ConstantLeaf, name, value=value, dtype=dtype or _integer_dtype_of(value))


def _make_leaf(kind: type[Leaf], name: str | None, **attributes: object) -> Tensor:
    with errors_at(name):
        return kind.read(attributes).tensor(name)


def _integer_dtype_of(value: object) -> DType | None:
    """Return the type of a NumPy array of integers or booleans, which keeps it. Anything else takes the graph's."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biu":
        return None
    return next((dtype for dtype in DTYPES if dtype == value.dtype.name), "int64")
