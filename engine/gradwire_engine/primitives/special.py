"""The gamma function's logarithm, and its slope in plain arithmetic, which differentiates to any order."""

import math

from gradwire_engine.core.tensor import Tensor
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives.base import literal

_SHIFT = 12
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)


def digamma(x: Tensor) -> Tensor:
    """Reflected to the right of 0, shifted by the recurrence, and summed there by the asymptotic series."""
    wide = e.cast(x, "float64")
    reflected = wide < 0
    z = e.where(reflected, 1 - wide, wide)
    far = z + _SHIFT
    inverse_square, series = 1 / far**2, literal(0, "float64")
    for k, number in reversed(list(enumerate(_BERNOULLI, 1))):
        series = (series + number / (2 * k)) * inverse_square
    result = e.log(far) - 0.5 / far - series
    for k in reversed(range(_SHIFT)):
        result = result - 1 / (z + k)
    offset = math.pi * (wide - e.rint(wide))
    correction = e.where(offset == 0, literal(math.nan, "float64"), math.pi * e.cos(offset) / e.sin(offset))
    return e.cast(e.where(reflected, result - correction, result), x.dtype)


lgamma = e.Elementwise("lgamma", lambda x, y: digamma(x))
