"""Computes the operators on small known arrays as a model is read. That is how exporters write their shapes.

A rule may raise `NotFolded`, and the operator is then recorded like any other.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.sizes import UNKNOWN, Size, at_least_zero, difference, floor_quotient, product, smaller, total
from gradwire_engine.onnx.operators.shapes import reshaped, slices, squeezed, unsqueezed
from gradwire_engine.onnx.values import dtype_of, from_sizes, read_type

MAX_ELEMENTS = 1024


class NotFolded(Exception):
    pass


def _small(shape: Sequence[Size]) -> tuple[int, ...]:
    sizes = tuple(size for size in shape if isinstance(size, int))
    if len(sizes) < len(shape) or math.prod(max(size, 1) for size in sizes) > MAX_ELEMENTS:
        raise NotFolded
    return sizes


def _elementwise(on_numbers: Callable[..., Any], on_sizes: Callable[..., Any] | None = None) -> Callable[..., Any]:
    def fold(*arrays: Array, **attributes: object) -> Any:
        _small(np.broadcast_shapes(*(x.shape for x in arrays)))
        if any(attributes.values()):
            raise NotFolded
        if all(x.dtype != object for x in arrays):
            return on_numbers(*arrays)
        if on_sizes is None:
            raise NotFolded
        results = np.asarray(np.frompyfunc(on_sizes, len(arrays), 1)(*arrays), object)
        return results.astype(bool) if all(isinstance(x, bool) for x in results.flat) else results

    return fold


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _divide_sizes(a: Size, b: Size) -> Size:
    """ONNX rounds toward 0, which is down only for what is not negative."""
    if at_least_zero(a) != a or (result := floor_quotient(a, b)) == UNKNOWN:
        raise NotFolded
    return result


def _is_less(a: Size, b: Size) -> bool:
    gap = difference(b, a)
    if gap != UNKNOWN and at_least_zero(gap) == 0:
        return False
    if gap != UNKNOWN and at_least_zero(difference(1, gap)) == 0:
        return True
    raise NotFolded


def _is_equal(a: Size, b: Size) -> bool:
    if a == b != UNKNOWN:
        return True
    if any(isinstance(x, int) and x < 0 and y in (UNKNOWN, at_least_zero(y)) for x, y in ((a, b), (b, a))):
        return False
    return not (_is_less(a, b) or _is_less(b, a))


def _cast(x: Array, dtype: str) -> Array:
    if x.dtype == object and dtype not in ("int32", "int64"):
        raise NotFolded
    return x if x.dtype == object else x.astype(dtype)


def _range(start: Array, limit: Array, delta: Array, stash_type: int = 1) -> Array:
    if object in (start.dtype, limit.dtype, delta.dtype):
        raise NotFolded
    (count,) = _small([max(math.ceil((limit.item() - start.item()) / delta.item()), 0)])
    return np.asarray(start + np.arange(count) * delta, start.dtype)


def _gather(x: Array, indices: Array, axis: int = 0) -> Any:
    if indices.dtype == object:
        raise NotFolded
    _small([*np.delete(x.shape, axis).tolist(), *indices.shape])
    return np.take(x, indices, axis)


def _concatenate(*parts: Array, axis: int) -> Array:
    _small([sum(x.size for x in parts)])
    return np.concatenate(parts, axis)


def _product(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
    if x.ndim != 1 or x.dtype not in (object, np.int64) or noop_with_empty_axes:
        raise NotFolded
    return from_sizes([product(x.tolist())] if keepdims else product(x.tolist()))


def _slice(x: Array, *bounds: Array | None, **named: Any) -> Any:
    if any(bound is not None and bound.dtype == object for bound in bounds):
        raise NotFolded
    return x[slices(x.shape, *(None if bound is None else bound.tolist() for bound in bounds), **named)]


def _listed(x: Any) -> Any:
    return None if x is None else np.ravel(x).tolist()


FOLDS: dict[str, Callable[..., Any]] = {
    "Add": _elementwise(np.add, lambda a, b: total([a, b])),
    "Sub": _elementwise(np.subtract, difference),
    "Mul": _elementwise(np.multiply, lambda a, b: product([a, b])),
    "Div": _elementwise(_divide, _divide_sizes),
    "Mod": _elementwise(np.mod, lambda a, b: difference(a, product([b, _divide_sizes(a, b)]))),
    "Neg": _elementwise(np.negative, lambda a: difference(0, a)),
    "Abs": _elementwise(np.abs, lambda a: total([at_least_zero(a), at_least_zero(difference(0, a))])),
    "Min": _elementwise(lambda *x: functools.reduce(np.minimum, x), lambda *x: functools.reduce(smaller, x)),
    "Max": _elementwise(
        lambda *x: functools.reduce(np.maximum, x),
        lambda *x: functools.reduce(lambda a, b: total([b, at_least_zero(difference(a, b))]), x),
    ),
    "Equal": _elementwise(np.equal, _is_equal),
    "Less": _elementwise(np.less, _is_less),
    "Greater": _elementwise(np.greater, lambda a, b: _is_less(b, a)),
    "LessOrEqual": _elementwise(np.less_equal, lambda a, b: not _is_less(b, a)),
    "GreaterOrEqual": _elementwise(np.greater_equal, lambda a, b: not _is_less(a, b)),
    "Where": _elementwise(np.where, lambda condition, a, b: a if condition else b),
    "Not": _elementwise(np.logical_not),
    "And": _elementwise(np.logical_and),
    "Or": _elementwise(np.logical_or),
    "Sqrt": _elementwise(np.sqrt),
    "Floor": _elementwise(np.floor),
    "Ceil": _elementwise(np.ceil),
    "Cast": lambda x, to, **_: _cast(x, read_type(to)),
    "CastLike": lambda x, like, **_: _cast(x, dtype_of(like)),
    "Range": _range,
    "Gather": _gather,
    "Slice": _slice,
    "ReduceProd": _product,
    "Concat": _concatenate,
    "Transpose": lambda x, perm=None: x.transpose(perm),
    "Reshape": lambda x, shape, allowzero=0: x.reshape(_small(reshaped(x.shape, shape.tolist(), allowzero))),
    "Squeeze": lambda x, axes=None: x.reshape(squeezed(x.shape, _listed(axes))),
    "Unsqueeze": lambda x, axes: x.reshape(unsqueezed(x.shape, _listed(axes))),
    "Expand": lambda x, shape: np.broadcast_to(x, _small(np.broadcast_shapes(x.shape, _small(shape.tolist())))),
    "ConstantOfShape": lambda shape, value=np.float32(0): np.full(_small(shape.tolist()), np.reshape(value, ())),  # noqa: B008
}
