"""Solves and factors tiny matrices in element-wise primitives, so that a loop's body can be one unrolled kernel.

The method is that of the fixed kernels, and so is the result of a failure, which is all NaN.
"""

import functools
import math

from gradwire_engine.core.tensor import Tensor
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives.base import literal
from gradwire_engine.primitives.layout import concatenate, full, slice_window

MAX_SIZE = 4


def _row(x: Tensor, index: int) -> Tensor:
    return slice_window(x.shape, x.ndim - 2, index, 1)(x)


def _columns(x: Tensor, first: int, count: int = 1) -> Tensor:
    return slice_window(x.shape, x.ndim - 1, first, count)(x)


def _nan_unless(conditions: list[Tensor], x: Tensor) -> Tensor:
    return e.where(functools.reduce(e.bitwise_and, conditions), x, literal(math.nan, x.dtype))


def solve(a: Tensor, b: Tensor, lower: bool | None) -> Tensor:
    """Gaussian elimination with partial pivoting, unless `a` is triangular, and then substitution."""
    size, columns = int(a.shape[-1]), int(b.shape[-1])
    rows = [concatenate([_row(a, k), _row(b, k)], a.ndim - 1) for k in range(size)]
    for k in range(size if lower is None else 0):
        for i in range(k + 1, size):
            is_larger = e.less(e.absolute(_columns(rows[k], k)), e.absolute(_columns(rows[i], k)))
            rows[k], rows[i] = e.where(is_larger, rows[i], rows[k]), e.where(is_larger, rows[k], rows[i])
        for i in range(k + 1, size):
            factor = e.divide(_columns(rows[i], k), _columns(rows[k], k))
            rows[i] = e.subtract(rows[i], e.multiply(factor, rows[k]))
    solved: dict[int, Tensor] = {}
    for k in range(size) if lower else reversed(range(size)):
        rest = _columns(rows[k], size, columns)
        for j, x in solved.items():
            rest = e.subtract(rest, e.multiply(x, _columns(rows[k], j)))
        solved[k] = e.divide(rest, _columns(rows[k], k))
    is_regular = [e.not_equal(_columns(row, k), literal(0, a.dtype)) for k, row in enumerate(rows)]
    return _nan_unless(is_regular, concatenate([solved[k] for k in range(size)], a.ndim - 2))


def cholesky(a: Tensor) -> Tensor:
    size, zero = int(a.shape[-1]), full((*a.shape[:-2], 1, 1), 0, a.dtype)
    factor = [[zero] * size for _ in range(size)]
    is_positive = []
    for j in range(size):
        for i in range(j, size):
            rest = _columns(_row(a, i), j)
            for k in range(j):
                rest = e.subtract(rest, e.multiply(factor[i][k], factor[j][k]))
            if i == j:
                is_positive.append(e.less(zero, rest))
            factor[i][j] = e.sqrt(rest) if i == j else e.divide(rest, factor[j][j])
    return _nan_unless(is_positive, concatenate([concatenate(row, a.ndim - 1) for row in factor], a.ndim - 2))
