"""Linear algebra. Matrices lie in the last two axes, and leading axes broadcast."""

from gradwire_engine.core.operation import op
from gradwire_engine.core.sizes import mismatch, product, show
from gradwire_engine.core.tensor import Operand, Tensor
from gradwire_engine.ops.operands import numeric, promote, with_rank
from gradwire_engine.ops.reductions import sum
from gradwire_engine.primitives.layout import reshape
from gradwire_engine.primitives.reduction import MatMul


@op("dot", "mm", "bmm")
def matmul(a: Operand, b: Operand) -> Tensor:
    """`a @ b`. A vector counts as a row on the left and as a column on the right."""
    a, b = (with_rank(x, 1, "a factor") for x in numeric(a, b))
    right = b if b.ndim > 1 else reshape(b, (*b.shape, 1))
    columns = b.shape[-1:] if b.ndim > 1 else ()
    if right.ndim == 2:  # one tall product is quicker than a batch of short ones
        return reshape(MatMul()(reshape(a, (product(a.shape[:-1]), a.shape[-1])), right), a.shape[:-1] + columns)
    result = MatMul()(a if a.ndim > 1 else reshape(a, (1, *a.shape)), right)
    return reshape(result, result.shape[:-2] + a.shape[-2:-1] + columns)


@op()
def outer(a: Operand, b: Operand) -> Tensor:
    """The matrix of all products of two vectors' elements."""
    a, b = promote(a, b)
    if a.ndim != 1 or b.ndim != 1:
        raise mismatch(f"it needs two vectors, got shapes {show(a.shape)} and {show(b.shape)}")
    return a[:, None] * b


@op("inner")
def vecdot(a: Operand, b: Operand, *, axis: int = -1) -> Tensor:
    """The sum of `a * b` along `axis`."""
    a, b = numeric(a, b)
    return sum(a * b, axis=axis)
