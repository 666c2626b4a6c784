"""Whole Jacobians, built by batching forward or reverse mode."""

import itertools
import math
from collections.abc import Sequence

from gradwire_engine.core.dtypes import promote_types
from gradwire_engine.core.errors import GraphError
from gradwire_engine.core.sizes import concrete_shape
from gradwire_engine.core.tensor import Tensor
from gradwire_engine.primitives.base import Tangents, literal, new_variable
from gradwire_engine.primitives.elementwise import cast
from gradwire_engine.primitives.function import HigherOrderPrimitive
from gradwire_engine.primitives.indexing import Iota
from gradwire_engine.primitives.layout import Assemble, Window, concatenate, reshape
from gradwire_engine.transforms.batching import dependents
from gradwire_engine.transforms.blocks import elements_per_point, map_points
from gradwire_engine.transforms.forward import push_forward
from gradwire_engine.transforms.reverse import gradients, instantiate_zeros

# A Jacobian is built column by column if it has at most this many columns, and a tensor of at least this many elements.
# It must have no loop or call, which each column would run again.
_MAX_UNROLLED_COLUMNS = 24
_MIN_ELEMENTS_TO_UNROLL = 4096


def directional_derivative(y: Tensor, inputs: Sequence[Tensor], tangents: Tangents) -> Tensor:
    """Return the tangent of `y`, given those of the inputs."""
    seeds = {x: tangent for x, tangent in zip(inputs, tangents, strict=True) if tangent is not None}
    return instantiate_zeros(push_forward([y], seeds).tangents, [y])[0]


def jacobian_matrix(y: Tensor, inputs: Sequence[Tensor]) -> Tensor:
    """Return a matrix with a row for each element of `y`, and a column for each element of the inputs.

    It batches reverse mode over the rows or forward mode over the columns, whichever are fewer.
    """
    rows = count_elements(y)
    columns = sum(map(count_elements, inputs))
    if rows < columns or not columns:
        cotangent = new_variable(y)
        row = flatten_all(gradients(y, cotangent, inputs))
        return map_points([row], [cotangent], rows, lambda indices: [basis_vectors(indices, y)])[0]

    direction = new_variable(flatten_all(inputs))
    tangents = unflatten_as(direction, inputs)
    column = flatten_all([directional_derivative(y, inputs, tangents)])
    has_bodies = any(isinstance(node.op, HigherOrderPrimitive) for node in dependents([y], inputs))
    if (
        columns <= _MAX_UNROLLED_COLUMNS
        and not has_bodies
        and max(elements_per_point([column], [direction])) >= _MIN_ELEMENTS_TO_UNROLL
    ):
        return _unroll_columns(y, inputs, rows)
    return map_points([column], [direction], columns, lambda indices: [basis_vectors(indices, direction)])[0].T


def compressed_jacobian(y: Tensor, inputs: Sequence[Tensor], colours: Tensor, count: int, *, reverse: bool) -> Tensor:
    """Return the sum of the Jacobian's columns of each colour, or with `reverse` of its rows, along a first axis."""
    seed = new_variable(flatten_all([y] if reverse else inputs))
    if reverse:
        product = flatten_all(gradients(y, reshape(seed, y.shape), inputs))
    else:
        product = flatten_all([directional_derivative(y, inputs, unflatten_as(seed, inputs))])

    def seeds(indices: Tensor | None) -> list[Tensor]:
        return [cast((Iota(count)() if indices is None else indices)[:, None] == colours, seed.dtype)]

    return map_points([product], [seed], count, seeds)[0]


def count_elements(x: Tensor) -> int:
    return math.prod(concrete_shape(x.shape))


def flatten_all(tensors: Sequence[Tensor]) -> Tensor:
    """Return the elements of all the tensors as one vector, in the widest of their types."""
    if not tensors:
        raise GraphError("a Jacobian or a Hessian needs at least one input in wrt", code="wrong_inputs")
    dtype = promote_types(*(x.dtype for x in tensors))
    return concatenate([cast(reshape(x, (count_elements(x),)), dtype) for x in tensors])


def unflatten(flat: Tensor, like: Sequence[Tensor], axis: int = -1) -> list[Tensor]:
    """Undo `flatten_all(like)` along one axis of `flat`. The other axes stay, and so does the type."""
    axis %= flat.ndim
    bounds = itertools.pairwise(itertools.accumulate(map(count_elements, like), initial=0))
    parts = []
    for x, (start, stop) in zip(like, bounds, strict=True):
        part = flat[(*[slice(None)] * axis, slice(start, stop))]
        parts.append(reshape(part, (*part.shape[:axis], *x.shape, *part.shape[axis + 1 :])))
    return parts


def unflatten_as(flat: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undo `flatten_all(like)` along the last axis of `flat`, types included."""
    return [cast(part, x.dtype) for part, x in zip(unflatten(flat, like), like, strict=True)]


def _unroll_columns(y: Tensor, inputs: Sequence[Tensor], rows: int) -> Tensor:
    """Build a Jacobian with a graph of its own for each column.

    The zeros in each column's direction then fold away, and all columns fuse into one pass over the data.
    """
    directions = [
        [_one_hot(x, index) if other is x else None for other in inputs]
        for x in inputs
        for index in itertools.product(*map(range, concrete_shape(x.shape)))
    ]
    return concatenate(
        [reshape(flatten_all([directional_derivative(y, inputs, tangents)]), (1, rows)) for tangents in directions]
    ).T


def basis_vectors(indices: Tensor | None, like: Tensor) -> Tensor:
    """Return the unit vectors with these indices, or all of them for None, each in the shape of `like`."""
    all_indices = Iota(count_elements(like))()
    vectors = cast((all_indices if indices is None else indices)[:, None] == all_indices, like.dtype)
    return reshape(vectors, (vectors.shape[0], *like.shape))


def _one_hot(like: Tensor, index: tuple[int, ...]) -> Tensor:
    return Assemble(like.shape, (Window((), index, ()),))(literal(1, like.dtype))
