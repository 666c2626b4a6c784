"""How well the data determine a fit's variables: the Jacobian's rank, the covariance, and standard errors."""

import math
from typing import Protocol

import numpy as np
from scipy import special

from gradwire_engine.core.dtypes import Array
from gradwire_engine.solvers.search.gauss_newton import column_norms
from gradwire_engine.solvers.search.optimality import SEED
from gradwire_engine.sparsity.cholesky import Elimination, Factor, Matrix

MAX_FACTOR_WORK = 2e10
"""A sparse factorisation with more multiplications would take over a quarter of a minute."""


class Information(Protocol):
    """A decomposition of `J.T @ J`, or of a negative log-likelihood's Hessian. Its inverse is the covariance."""

    rank: int
    is_undetermined: Array

    def inverse(self, factor: float) -> Array:
        """Return the inverse times `factor^2`. The entries of undetermined variables mean nothing."""

    def deviations(self, gradients: Array | None) -> Array:
        """Return `sqrt(g @ inverse @ g)` for each row `g`, or for each variable. It is infinite if undetermined."""


class JacobianSvd:
    """A Jacobian's row space, along which the residuals change, and its numerical null space, along which they do not.

    Each column is first divided by its norm, so that no variable's unit affects the rank.
    """

    def __init__(self, jacobian: Array, eps: float) -> None:
        norms = column_norms(jacobian)
        self.column_norms = np.where(norms > 0, norms, 1)
        _, singular_values, right = np.linalg.svd(jacobian / self.column_norms)
        self.rank = int(np.sum(singular_values > eps**0.75 * singular_values.max(initial=0)))
        self.singular_values = singular_values[: self.rank]
        self.row_space = right[: self.rank].T
        self.null_space = right[self.rank :].T
        """Like `row_space`, this has orthonormal columns."""
        self.null_tolerance = eps**0.4
        """A unit vector's component in the null space is rounding, unless it is longer than this."""
        self.is_undetermined: Array = np.linalg.norm(self.null_space, axis=1) > self.null_tolerance

    def inverse(self, factor: float) -> Array:
        root, scales = self.row_space / self.singular_values, factor / self.column_norms
        return np.asarray(root @ root.T * scales * scales[:, None])

    def deviations(self, gradients: Array | None) -> Array:
        scaled = (np.eye(len(self.column_norms)) if gradients is None else gradients) / self.column_norms
        is_undetermined = _row_norms(scaled @ self.null_space) > self.null_tolerance * _row_norms(scaled)
        return np.where(is_undetermined, math.inf, _row_norms(scaled @ (self.row_space / self.singular_values)))


def decompose_hessian(hessian: Array, is_at_bound: Array, eps: float) -> JacobianSvd:
    """Decompose the observed information. A direction without clearly positive curvature is undetermined."""
    hessian = np.nan_to_num(hessian, nan=0, posinf=0, neginf=0)
    roots = np.sqrt(np.maximum(hessian.diagonal(), 0))
    scales = np.divide(1, roots, out=np.zeros_like(roots), where=roots > 0)
    scaled = hessian * scales * scales[:, None]
    if (
        np.linalg.eigvalsh(scaled) < 0
    ).any():  # Only a bound can hold a minimum there, so its variable counts as known.
        scaled[(is_at_bound | is_at_bound[:, None]) & ~np.eye(len(scaled), dtype=bool)] = 0
    values, vectors = np.linalg.eigh(scaled)
    values = np.where(values > eps**0.65 * values.max(initial=0), values, 0)
    return JacobianSvd(np.sqrt(values)[:, None] * vectors.T * roots, eps)


class SparseInformation:
    """A sparse matrix with a unit diagonal, which is the information divided by `outer(norms, norms)`.

    It is factorised with a tiny ridge. A quantity is undetermined if its variance changes with that ridge. Without a
    system, or if the matrix is not positive, every variance is NaN.
    """

    def __init__(
        self, system: tuple[Elimination, Matrix] | None, norms: Array, eps: float, root: "Matrix | None" = None
    ) -> None:
        """If the matrix is `root.T @ root`, that tells redundancy from weakness more finely."""
        self._norms, self._factors, ridge = norms, list[Factor](), _ridge(eps)
        variances, nullities = [], [0.0]
        for shift in (ridge, 10 * ridge):
            factor = system and Factor(*system, np.full(len(norms), shift))
            if factor is None or not factor.is_positive:
                break
            self._factors.append(factor)
            variances.append(factor.inverse_diagonal())
            nullities.append(shift * variances[-1].sum())  # Each eigenvalue adds `shift / (eigenvalue + shift)`.
            if nullities[-1] < 0.01:
                break
        self._deviations = _compare_variances(variances, len(norms)) / norms
        self.is_undetermined = np.isinf(self._deviations)
        nullity = nullities[:2][-1]
        self.rank = len(norms) - round(nullity)
        self.is_resolved = bool(variances) and nullities[-1] - nullity < 0.1 + 0.02 * nullity
        """Whether every eigenvalue is either clearly above the ridge, or as far below it as redundancy puts one."""
        if self.is_resolved and self.rank < len(norms) and root is not None:
            flat = np.random.default_rng(SEED).standard_normal(len(norms))
            for _ in range(3):  # inverse iteration
                flat = self._factors[0].solve(flat / np.linalg.norm(flat))
            self.is_resolved = bool(np.linalg.norm(root @ flat) <= eps**0.6 * np.linalg.norm(flat))

    @property
    def warnings(self) -> list[str]:
        if not self._factors:
            return ["there are no standard errors, since the information matrix is too large or not positive"]
        return (
            [] if self.is_resolved else ["the problem is too ill-conditioned for exact standard errors; add a penalty"]
        )

    def inverse(self, factor: float) -> Array:
        scales = factor / self._norms
        matrix = self._factors[0].solve(np.diag(scales)) if self._factors else np.full((len(scales),) * 2, math.nan)
        matrix *= scales
        return matrix

    def deviations(self, gradients: Array | None) -> Array:
        if gradients is None:
            return np.asarray(self._deviations)
        scaled = gradients / self._norms
        return _compare_variances(
            [(scaled * factor.solve(scaled)).sum(axis=1) for factor in self._factors], len(scaled)
        )


def factor_with_ridge(elimination: Elimination, matrix: Matrix, shift: Array, eps: float) -> Factor | None:
    """Factorise a semidefinite matrix with a unit diagonal, adding as little as rounding allows."""
    factors = (Factor(elimination, matrix, shift + _ridge(eps) * 100**attempt) for attempt in range(4))
    return next((factor for factor in factors if factor.is_positive), None)


def _ridge(eps: float) -> float:
    return float(max(1e-13, eps**1.5))


def _compare_variances(variances: list[Array], count: int) -> Array:
    """Return the standard deviations under the smallest ridge, or infinity where the largest lowers them."""
    if not variances:
        return np.full(count, math.nan)
    return np.where(variances[0] > 1.25 * variances[-1], math.inf, np.sqrt(variances[0]))


class Uncertainty:
    """The covariance `variance * pinv(information)` of the variables, and what follows from it.

    A quantity that changes along the information's null space has an infinite standard error.
    """

    def __init__(self, information: Information, variance: float, dof: int | None) -> None:
        """`variance` is that of one residual. `dof` is None if the variance is known rather than estimated."""
        self._information, self.variance = information, variance
        self.rank, self.is_undetermined = information.rank, information.is_undetermined
        self.dof = dof

    def covariance(self) -> Array:
        matrix, undetermined = self._information.inverse(math.sqrt(self.variance)), self.is_undetermined
        matrix[undetermined, :] = matrix[:, undetermined] = math.nan
        matrix[undetermined, undetermined] = math.inf
        return matrix

    def standard_errors(self, gradients: Array | None = None) -> Array:
        """Return the variables' errors, or by the delta method those of quantities with these rows of gradients."""
        deviations = self._information.deviations(gradients)
        return np.where(np.isinf(deviations), math.inf, math.sqrt(self.variance) * deviations)

    def critical_value(self, level: float) -> float:
        """Return how many standard errors a two-sided confidence interval of this level reaches to each side."""
        quantile = (1 + level) / 2
        return float(special.ndtri(quantile) if self.dof is None else special.stdtrit(max(self.dof, 1), quantile))

    def p_values(self, statistics: Array) -> Array:
        """Return the two-sided p-values of estimates that lie these many standard errors from their hypotheses."""
        tail = -abs(statistics)
        return np.asarray(2 * (special.ndtr(tail) if self.dof is None else special.stdtr(max(self.dof, 1), tail)))


def _row_norms(matrix: Array) -> Array:
    return np.asarray(np.hypot.reduce(matrix, axis=1, initial=0))
