"""Log-densities. All but the multivariate one work element by element. Outside its support each is minus infinity,
with gradients of 0, and for parameters that are not valid it is NaN. A count's support has only whole numbers.
"""

import math

from gradwire_engine.core.operation import op
from gradwire_engine.core.sizes import format_shape, shape_error, sizes_differ
from gradwire_engine.core.tensor import Operand, Tensor
from gradwire_engine.ops.linalg import cholesky
from gradwire_engine.ops.logic import where
from gradwire_engine.ops.operands import in_float64, nan_unless, promote_float, require_rank
from gradwire_engine.ops.reductions import sum
from gradwire_engine.primitives import densities
from gradwire_engine.primitives.elementwise import cast, chain, floor, log, log1p
from gradwire_engine.primitives.gamma import LOG_SQRT_2PI
from gradwire_engine.primitives.layout import broadcast
from gradwire_engine.primitives.linalg import Solve, diagonal_offsets

_NEARLY_INFINITE = 1e100  # With this many degrees of freedom, or this dispersion, a distribution is at its limit.


def _on_support(log_density: Tensor, *, outside: Tensor, valid: Tensor) -> Tensor:
    """Confine a formula to its support. A point of the boundary at which the density is 0 counts as outside."""
    return nan_unless(valid, where(outside | (log_density == -math.inf), -math.inf, log_density))


def _is_not_a_count(k: Tensor) -> Tensor:
    """A NaN is let through, so that the result is NaN."""
    return (k < 0) | (floor(k) < k) | (k == math.inf)


@op()
def normal_logpdf(x: Operand, loc: Operand, scale: Operand) -> Tensor:
    """The normal distribution with mean `loc` and standard deviation `scale`."""
    x, loc, scale = promote_float(x, loc, scale)
    return nan_unless(scale > 0, densities.minus_half_square((x - loc) / scale) - (log(scale) + LOG_SQRT_2PI))


@op()
def student_t_logpdf(x: Operand, df: Operand, loc: Operand, scale: Operand) -> Tensor:
    """Student's t distribution with `df` degrees of freedom, shifted by `loc` and stretched by `scale`."""

    def formula(x: Tensor, df: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
        df = where(df > _NEARLY_INFINITE, _NEARLY_INFINITE, df)
        return nan_unless((df > 0) & (scale > 0), densities.log_student_t((x - loc) / scale, df) - log(scale))

    return in_float64(formula, x, df, loc, scale)


@op()
def cauchy_logpdf(x: Operand, loc: Operand, scale: Operand) -> Tensor:
    """The Cauchy distribution with median `loc` and half-width `scale`."""
    x, loc, scale = promote_float(x, loc, scale)
    return nan_unless(scale > 0, -densities.log1p_square((x - loc) / scale) - (log(scale) + math.log(math.pi)))


@op()
def lognormal_logpdf(x: Operand, loc: Operand, scale: Operand) -> Tensor:
    """The distribution of a positive `x` whose logarithm is normal, with mean `loc` and standard deviation `scale`."""
    x, loc, scale = promote_float(x, loc, scale)
    log_x = log(x)
    return _on_support(normal_logpdf(log_x, loc, scale) - log_x, outside=x <= 0, valid=(scale > 0) & (loc == loc))


@op()
def exponential_logpdf(x: Operand, rate: Operand) -> Tensor:
    """The exponential distribution with mean `1 / rate`."""
    x, rate = promote_float(x, rate)
    return _on_support(log(rate) - rate * x, outside=x < 0, valid=rate > 0)


@op()
def gamma_logpdf(x: Operand, shape: Operand, rate: Operand) -> Tensor:
    """The gamma distribution with mean `shape / rate`."""

    def formula(x: Tensor, shape: Tensor, rate: Tensor) -> Tensor:
        z = rate * x
        log_density = densities.log_gamma_density(shape, z) + log(rate)
        return _on_support(log_density, outside=(x < 0) | (z == math.inf), valid=(shape > 0) & (rate > 0))

    return in_float64(formula, x, shape, rate)


@op()
def beta_logpdf(x: Operand, a: Operand, b: Operand) -> Tensor:
    """The beta distribution from 0 to 1, with mean `a / (a + b)`."""

    def formula(x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        valid = (a > 0) & (b > 0) & (x == x)
        return _on_support(densities.log_beta_density(a, b, x), outside=(x < 0) | (x > 1), valid=valid)

    return in_float64(formula, x, a, b)


@op()
def weibull_logpdf(x: Operand, shape: Operand, scale: Operand) -> Tensor:
    """The Weibull distribution, in which `(x / scale)^shape` is exponential with mean 1."""
    x, shape, scale = promote_float(x, shape, scale)
    z = x / scale
    log_density = log(shape / scale) + chain(shape - 1, log(z)) - z**shape
    return _on_support(log_density, outside=(x < 0) | (z == math.inf), valid=(shape > 0) & (scale > 0))


@op()
def uniform_logpdf(x: Operand, low: Operand, high: Operand) -> Tensor:
    """The uniform distribution from `low` to `high`, with both ends included."""
    x, low, high = promote_float(x, low, high)
    return _on_support(-log(high - low), outside=(x < low) | (x > high), valid=(low < high) & (x == x))


@op()
def poisson_logpmf(k: Operand, rate: Operand) -> Tensor:
    """The Poisson distribution with mean `rate`, which may be 0."""

    def formula(k: Tensor, rate: Tensor) -> Tensor:
        outside = _is_not_a_count(k) | (rate == math.inf)
        return _on_support(densities.log_poisson(k, rate), outside=outside, valid=rate >= 0)

    return in_float64(formula, k, rate)


@op()
def bernoulli_logpmf(k: Operand, p: Operand) -> Tensor:
    """The distribution that is 1 with probability `p`, and otherwise 0."""
    k, p = promote_float(k, p)
    log_mass = chain(k, log(p)) + chain(1 - k, log1p(-p))
    return _on_support(log_mass, outside=(k != 0) & (k != 1), valid=(p >= 0) & (p <= 1) & (k == k))


@op()
def binomial_logpmf(k: Operand, n: Operand, p: Operand) -> Tensor:
    """The number of successes in a whole number `n` of trials, each with probability `p`."""

    def formula(k: Tensor, n: Tensor, p: Tensor) -> Tensor:
        valid = (n >= 0) & ~_is_not_a_count(n) & (p >= 0) & (p <= 1)
        return _on_support(densities.log_binomial(k, n - k, p), outside=_is_not_a_count(k) | (k > n), valid=valid)

    return in_float64(formula, k, n, p)


@op()
def negative_binomial_logpmf(k: Operand, mean: Operand, dispersion: Operand) -> Tensor:
    """The negative binomial distribution with this mean, and the variance `mean + mean^2 / dispersion`."""

    def formula(k: Tensor, mean: Tensor, dispersion: Tensor) -> Tensor:
        dispersion = where(dispersion > _NEARLY_INFINITE, _NEARLY_INFINITE, dispersion)
        log_mass = densities.log_negative_binomial(k, mean, dispersion)
        outside = _is_not_a_count(k) | (mean == math.inf)
        return _on_support(log_mass, outside=outside, valid=(mean >= 0) & (dispersion > 0))

    return in_float64(formula, k, mean, dispersion)


@op()
def multivariate_normal_logpdf(x: Operand, mean: Operand, covariance: Operand) -> Tensor:
    """The normal distribution of the vectors along the last axis of `x`. Leading axes broadcast.

    Only the lower triangle of `covariance` is read, and the result is NaN if it is not positive definite.
    """

    def formula(x: Tensor, mean: Tensor, covariance: Tensor) -> Tensor:
        factor = cholesky(require_rank(covariance, 2, "the covariance"))
        deviation = require_rank(x, 1, "x") - mean
        if sizes_differ(deviation.shape[-1], factor.shape[-1]):
            size, got = deviation.shape[-1], format_shape(covariance.shape)
            raise shape_error(f"the covariance must be {size} by {size}, got shape {got}")
        is_diagonal, is_infinite = diagonal_offsets(factor) == 0, abs(deviation) == math.inf
        deviation = where(is_infinite, 0, deviation)
        if deviation.shape[:-1] == factor.shape[:-2]:
            z = Solve(lower=True)(factor, deviation[..., None])[..., 0]
        else:  # The factor is inverted once, so that many points cost one matrix product.
            whitening = Solve(lower=True)(factor, broadcast(cast(is_diagonal, factor.dtype), factor.shape))
            z = (deviation[..., None, :] @ whitening.mT)[..., 0, :]
        log_diagonal = log(sum(where(is_diagonal, factor, 0), axis=-1))
        terms = where(is_infinite, -math.inf, -0.5 * z * z)
        return sum(terms, axis=-1) - sum(log_diagonal + LOG_SQRT_2PI, axis=-1)

    return in_float64(formula, x, mean, covariance)
