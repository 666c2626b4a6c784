"""The parts of neural networks, as in `torch.nn.functional`."""

from gradwire_engine.core.operation import op
from gradwire_engine.core.scope import current_scope
from gradwire_engine.core.sizes import differ, mismatch, show
from gradwire_engine.core.tensor import Operand, Tensor
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.operands import Probability, floating, floats, with_rank
from gradwire_engine.primitives.random import uniform


@op()
def linear(x: Operand, weight: Operand, bias: Operand | None = None) -> Tensor:
    """`x @ weight.T + bias`, for a weight shaped [outputs, inputs]."""
    x, weight = floats(x, weight)
    if weight.ndim not in (1, 2) or differ(with_rank(x, 1).shape[-1], weight.shape[-1]):
        raise mismatch(
            f"the weight must have shape [outputs, {x.shape[-1] if x.shape else 1}], got {show(weight.shape)}"
        )
    return x @ weight.T if bias is None else x @ weight.T + bias


@op()
def dropout(x: Operand, *, p: Probability = 0.5) -> Tensor:
    """In training, zeroes each element with probability `p` and divides the rest by `1 - p`. Otherwise `x`."""
    x = floating(x)
    if not current_scope().training or p == 0:
        return x
    return where(uniform(x.shape, "float32") < p, 0, x * (1 / (1 - p) if p < 1 else 0))
