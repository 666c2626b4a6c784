"""What stands for a value of an ONNX model while it is read, and the forms in which an operator can ask for one."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias

import numpy as np
from onnx import TensorProto

from gradwire_engine import ops
from gradwire_engine.core.dtypes import DTYPE_NAMES, Array, DType
from gradwire_engine.core.errors import GraphError
from gradwire_engine.core.leaves import Parameter, constant
from gradwire_engine.core.sizes import UNKNOWN, Size, total
from gradwire_engine.core.tensor import Tensor

Value: TypeAlias = Tensor | Array
"""An array is known as the model is read. An array of objects holds int64 sizes, some of which are named."""
Body: TypeAlias = Callable[..., list[Value]]
"""A graph that is an attribute of a node. Calling it on its inputs records it."""

ELEMENT_TYPES: dict[DType, int] = {
    "bool": TensorProto.BOOL,
    "uint8": TensorProto.UINT8,
    "int32": TensorProto.INT32,
    "int64": TensorProto.INT64,
    "float32": TensorProto.FLOAT,
    "float64": TensorProto.DOUBLE,
}


class UnsupportedError(GraphError):
    """A valid model or graph that has no counterpart on the other side."""

    code = "unsupported"


def read_type(element_type: int) -> DType:
    for dtype, number in ELEMENT_TYPES.items():
        if number == element_type:
            return dtype
    raise UnsupportedError(f"the type {TensorProto.DataType.Name(element_type).lower()}")


def dtype_of(x: Value) -> DType:
    return x.dtype if isinstance(x, Tensor) else DTYPE_NAMES.get(x.dtype, "int64")


def from_sizes(sizes: Any) -> Array:
    array = np.array(sizes, object)
    return array if any(isinstance(size, str) for size in array.flat) else array.astype(np.int64)


def as_tensor(x: Value | Size | float) -> Tensor:
    if isinstance(x, Tensor):
        return x
    array = from_sizes(x) if isinstance(x, str) else np.asarray(x)
    if array.dtype != object:
        # A single number becomes a literal, with which the compiler can simplify.
        dtype = dtype_of(array)
        return constant(array, dtype=dtype) if array.ndim else ops.arithmetic.astype(array.item(), dtype=dtype)
    elements = [ops.shapes.arange(start=size, stop=total([size, 1])) for size in known_sizes(array)]
    return ops.shapes.reshape(ops.shapes.concat(*elements), shape=array.shape)


def known_array(x: Any) -> Array:
    """Return a value that decides a shape or an attribute. A float initializer counts with its declared value."""
    if not isinstance(x, Tensor):
        return np.asarray(x)
    if isinstance(x.node.op, Parameter):
        return np.asarray(x.node.op.value)
    raise UnsupportedError("a shape or a setting that depends on the data")


def known_sizes(x: Any) -> list[Size]:
    sizes: list[Size] = known_array(x).ravel().tolist()
    if UNKNOWN in sizes:
        raise UnsupportedError("a size that follows from no input's; give equal sizes one name")
    return sizes


def known_numbers(x: Any) -> list[Any]:
    if known_array(x).dtype == object:
        raise UnsupportedError("a setting that depends on a named size")
    return list(known_array(x).ravel().tolist())


def known_number(x: Any) -> Any:
    (number,) = known_numbers(x)
    return number


def fixed(size: Size) -> int:
    return int(known_number(from_sizes(size)))


def along(axis: int, rank: int, index: Any) -> tuple[Any, ...]:
    """Return a subscript that has this index on one axis."""
    return (*[slice(None)] * range(rank)[axis], index)


def spread_along(x: Tensor, axis: int, rank: int) -> Tensor:
    """Reshape a vector so that it broadcasts along one axis of a tensor of this rank."""
    return ops.shapes.reshape(x, shape=[-1, *[1] * (rank - range(rank)[axis] - 1)])


# An operator's annotations say how its inputs and attributes are converted.
Data: TypeAlias = Annotated[Tensor, as_tensor]
Sizes: TypeAlias = Annotated[Sequence[Size], known_sizes]
Integers: TypeAlias = Annotated[Sequence[int], known_numbers]
Floats: TypeAlias = Annotated[Sequence[float], known_numbers]
Integer: TypeAlias = Annotated[int, known_number]
Float: TypeAlias = Annotated[float, known_number]
