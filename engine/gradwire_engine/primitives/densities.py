"""The logarithms of the densities that have gamma functions in them, in float64 and inside their supports.

The textbook formulas subtract terms that grow as `n log(n)`, so the values here use Stirling's formula, with the large
terms gathered into `_deviance`. The partials have formulas of their own, which are much cheaper.
"""

from gradwire_engine.core.tensor import Tensor
from gradwire_engine.primitives import elementwise as e
from gradwire_engine.primitives.gamma import (
    betaln,
    digamma_step,
    digamma_step_rest,
    lgamma,
    log_factorial_rest,
    log_minus_digamma,
)
from gradwire_engine.primitives.series import number, polynomial


def _deviance(count: Tensor, mean: Tensor, excess: Tensor) -> Tensor:
    """Return `count * log(count / mean) - excess`. The caller may know `excess`, `count - mean`, more exactly."""
    log_ratio = e.where(abs(excess) < mean / 2, e.log1p(excess / mean), e.log(count) - e.log(mean))
    return e.chain(count, log_ratio) - excess


def _binomial(k: Tensor, j: Tensor, p: Tensor, q: Tensor, excess: Tensor) -> Tensor:
    """Return the log-probability of `k` successes and `j` failures, whose chances are `p` and `q`.

    `excess` is `k` minus its mean.
    """
    n = k + j
    rests = log_factorial_rest(n) - log_factorial_rest(k) - log_factorial_rest(j)
    return rests - _deviance(k, n * p, excess) - _deviance(j, n * q, -excess)


def _log_binomial(k: Tensor, j: Tensor, p: Tensor) -> Tensor:
    return _binomial(k, j, p, 1 - p, k * (1 - p) - j * p)


def _binomial_slope(k: Tensor, j: Tensor, p: Tensor) -> Tensor:
    return e.chain_divide(k, p) - e.chain_divide(j, 1 - p)


def _log_negative_binomial(k: Tensor, mean: Tensor, r: Tensor) -> Tensor:
    p, q = mean / (mean + r), r / (mean + r)
    return _binomial(k, r, p, q, (k - mean) * q) - e.log1p(k / r)


def _dispersion_slope(k: Tensor, mean: Tensor, r: Tensor) -> Tensor:
    """Return `digamma(r + k) - digamma(r) - log1p(mean / r) - u`, whose terms of order `1 / r` cancel."""
    u = (k - mean) / (mean + r)
    series = polynomial(-u, [0, 0, *(-1 / power for power in range(2, 10))])
    return digamma_step_rest(r, k) + e.where(abs(u) < 0.01, series, e.log((k + r) / (mean + r)) - u)


def log1p_square(z: Tensor) -> Tensor:
    """Return `log(1 + z^2)`, without overflow."""
    return e.where(abs(z) > 1e9, 2 * e.log(abs(z)), e.log1p(z * z))


def _log_student_t(z: Tensor, df: Tensor) -> Tensor:
    return (df + 1) / -2 * log1p_square(z / e.sqrt(df)) - (e.log(df) / 2 + betaln.formula(df / 2, number(0.5)))


def _log_gamma_density(a: Tensor, x: Tensor) -> Tensor:
    k = a - 1
    return e.where(a < 2, e.chain(k, e.log(x)) - x - lgamma(a), log_poisson.formula(k, x))


def _log_beta_density(a: Tensor, b: Tensor, x: Tensor) -> Tensor:
    direct = e.chain(a - 1, e.log(x)) + e.chain(b - 1, e.log1p(-x)) - betaln.formula(a, b)
    return e.where((a < 2) | (b < 2), direct, _log_binomial(a - 1, b - 1, x) + e.log(a + b - 1))


minus_half_square = e.Composite("minus_half_square", lambda z: -0.5 * z * z, lambda z, y: -z)
log_poisson = e.Composite(
    "log_poisson",
    lambda k, rate: 0 - log_factorial_rest(k) - _deviance(k, rate, k - rate),
    lambda k, rate, y: log_minus_digamma(rate, k + 1),
    lambda k, rate, y: e.chain_divide(k, rate) - 1,
)
log_binomial = e.Composite(
    "log_binomial",
    _log_binomial,
    lambda k, j, p, y: e.log(p) + digamma_step(k + 1, j),
    lambda k, j, p, y: e.log1p(-p) + digamma_step(j + 1, k),
    lambda k, j, p, y: _binomial_slope(k, j, p),
)
log_negative_binomial = e.Composite(
    "log_negative_binomial",
    _log_negative_binomial,
    lambda k, mean, r, y: digamma_step(k + 1, r - 1) - e.log1p(r / mean),
    lambda k, mean, r, y: (e.chain_divide(k, mean) - 1) / (1 + mean / r),
    lambda k, mean, r, y: _dispersion_slope(k, mean, r),
)
log_student_t = e.Composite(
    "log_student_t",
    _log_student_t,
    lambda z, df, y: -(df + 1) * e.where(abs(z) > 1e100, 1 / z, z / (df + z * z)),
    lambda z, df, y: _dispersion_slope(number(0.5), z * z / 2, df / 2) / 2,
)
# This gamma distribution has a rate of 1.
log_gamma_density = e.Composite(
    "log_gamma_density",
    _log_gamma_density,
    lambda a, x, y: log_minus_digamma(x, a),
    lambda a, x, y: e.chain_divide(a - 1, x) - 1,
)
log_beta_density = e.Composite(
    "log_beta_density",
    _log_beta_density,
    lambda a, b, x, y: e.log(x) + digamma_step(a, b),
    lambda a, b, x, y: e.log1p(-x) + digamma_step(b, a),
    lambda a, b, x, y: _binomial_slope(a - 1, b - 1, x),
)
