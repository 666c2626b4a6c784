"""Derivatives. Each is a node like any other, so derivatives nest to any order and can be part of a loss."""

from gradwire_engine.core.dtypes import FLOATS
from gradwire_engine.core.errors import GraphError
from gradwire_engine.core.operation import RecordedOp, op
from gradwire_engine.core.scope import current_scope
from gradwire_engine.core.tensor import Operand, Tensor, ancestors
from gradwire_engine.ops.operands import as_dtype, as_tensor
from gradwire_engine.primitives.layout import broadcast, full, reshape
from gradwire_engine.transforms.jacobians import directional_derivative, jacobian_matrix
from gradwire_engine.transforms.reverse import gradients
from gradwire_engine.transforms.slopes import elementwise_slopes


def _only_shape_needed(y: Tensor, x: Tensor) -> bool:
    """Return whether the call is only being checked, and if so check that `y` can be differentiated by `x`.

    In that phase the inputs are the caller's own nodes and not yet primitives, so an op returns zeros of its shape.
    """
    if current_scope().phase == "expanding":
        return False
    for role, tensor in (("y", y), ("x", x)):
        if tensor.dtype not in FLOATS:
            raise GraphError(f"{role} is {tensor.dtype}, and only floats have derivatives", code="not_differentiable")
    current_scope().variables.add(x)
    is_computed = isinstance(x.node.op, RecordedOp)
    if is_computed and x not in ancestors(y, since=x.node.serial):
        raise GraphError(
            "y is not computed from x; to differentiate by a part, give it a node and use that in y",
            code="not_differentiable",
        )
    return True


@op("gradient")
def grad(y: Operand, x: Tensor) -> Tensor:
    """The gradient of `sum(y)` with respect to `x`. If `y` is element-wise in `x`, this is each element's slope."""
    scope, y, x = current_scope(), as_tensor(y), as_tensor(x)
    slopes = elementwise_slopes(y, x, scope.expanded.values()) if scope.phase == "expanding" else None
    return vjp(y, x, 1) if slopes is None else slopes


@op()
def vjp(y: Operand, x: Tensor, cotangent: Operand) -> Tensor:
    """The vector-Jacobian product: the gradient of `sum(y * cotangent)` with respect to `x`, with the cotangent held
    fixed.
    """
    y, x = as_tensor(y), as_tensor(x)
    weights = broadcast(as_dtype(cotangent, y.dtype), y.shape)
    return full(x.shape, 0, x.dtype) if _only_shape_needed(y, x) else gradients(y, weights, [x])[0]


@op()
def jvp(y: Operand, x: Tensor, tangent: Operand) -> Tensor:
    """The Jacobian-vector product: the rate at which `y` changes as `x` moves along `tangent`."""
    y, x = as_tensor(y), as_tensor(x)
    direction = broadcast(as_dtype(tangent, x.dtype), x.shape)
    return full(y.shape, 0, y.dtype) if _only_shape_needed(y, x) else directional_derivative(y, [x], [direction])


@op()
def jacobian(y: Operand, x: Tensor) -> Tensor:
    """All first derivatives of `y` with respect to `x`. The result has the axes of `y` and then those of `x`."""
    y, x = as_tensor(y), as_tensor(x)
    if _only_shape_needed(y, x):
        return full(y.shape + x.shape, 0, x.dtype)
    return reshape(as_dtype(jacobian_matrix(y, [x]), x.dtype), y.shape + x.shape)


@op()
def hessian(y: Operand, x: Tensor) -> Tensor:
    """All second derivatives of `y` with respect to `x`. The result has the axes of `y` and then those of `x` twice."""
    y, x = as_tensor(y), as_tensor(x)
    if _only_shape_needed(y, x):
        return full(y.shape + x.shape + x.shape, 0, x.dtype)
    return jacobian(jacobian(y, x) if y.shape else grad(y, x), x)
