"""The standard errors of a `minimize` job whose loss is a negative log-likelihood, from the observed information."""

import math
from contextlib import suppress
from typing import Any

import numpy as np
from scipy import linalg, sparse

from gradwire_engine.core.dtypes import Array
from gradwire_engine.core.errors import LimitError
from gradwire_engine.solvers.minimize import Minimize
from gradwire_engine.solvers.search.base import Search
from gradwire_engine.solvers.search.inference import DENSE_MATRICES, report_covariance, summarize
from gradwire_engine.solvers.search.lagrangian import Lagrangian
from gradwire_engine.solvers.search.uncertainty import (
    MAX_FACTOR_WORK,
    Information,
    SparseInformation,
    Uncertainty,
    decompose_hessian,
)
from gradwire_engine.sparsity.cholesky import Elimination, Matrix

_MAX_ALWAYS_DENSE = 1000


def report(
    search: Search[Any], settings: Minimize, lagrangian: Lagrangian, multipliers: Array, normals: Array
) -> dict[str, Any]:
    """Return the result's fields. `normals` has a row for each active constraint, which counts as an equation."""
    point, warnings = search.best_point, []
    hessian = lagrangian.hessian(point, 1, multipliers)
    information: Information
    if hessian is None or not (
        len(normals) or (len(point) <= _MAX_ALWAYS_DENSE and search.can_hold_dense_matrices(DENSE_MATRICES))
    ):
        information = _factorize(hessian, len(point), search.eps)
        warnings = information.warnings
    elif len(normals):
        information = _WithinConstraints(hessian.toarray(), normals, search.eps)
        if len(normals) > np.sum(lagrangian.low == lagrangian.high):
            warnings.append("a bound or an inequality is active, and the standard errors treat it as an equation")
    else:
        information = decompose_hessian(hessian.toarray(), search.is_at_bound(search.eps**0.5), search.eps)
    uncertainty = Uncertainty(information, 1.0, None)
    summary = summarize(search, uncertainty, search.variables.label)
    return {
        "standard_errors": search.variables.unflatten(summary.standard_errors, fill=0.0),
        "covariance": report_covariance(search, uncertainty.covariance, settings.covariance),
        "undetermined": summary.undetermined,
        "warnings": warnings + summary.warnings,
    }


def _factorize(hessian: "Matrix | None", size: int, eps: float) -> SparseInformation:
    if hessian is not None:
        norms = np.sqrt(abs(hessian.diagonal()))
        norms[norms == 0] = 1
        scaling = sparse.diags_array(1 / norms)
        matrix = sparse.csr_array(scaling @ (hessian + hessian.T) @ scaling / 2)
        with suppress(LimitError):
            return SparseInformation((Elimination(matrix, MAX_FACTOR_WORK), matrix), norms, eps)
    return SparseInformation(None, np.ones(size), eps)


class _WithinConstraints:
    """The information along the directions that keep some equations (Aitchison and Silvey 1958)."""

    def __init__(self, hessian: Array, normals: Array, eps: float) -> None:
        roots = np.sqrt(abs(hessian.diagonal()))
        scales = 1 / np.where(roots > 0, roots, roots.max() or 1)
        lengths = np.linalg.norm(normals * scales, axis=1, keepdims=True)
        basis = linalg.null_space(normals * scales / np.where(lengths > 0, lengths, 1), rcond=eps**0.5)
        self._basis = scales[:, None] * np.where(abs(basis) > 10 * eps, basis, 0)
        self._inner = decompose_hessian(self._basis.T @ hessian @ self._basis, np.zeros(basis.shape[1], bool), eps)
        self.rank = self._inner.rank
        self.is_undetermined: Array = self.deviations(None) == math.inf

    def inverse(self, factor: float) -> Array:
        return np.asarray(self._basis @ self._inner.inverse(factor) @ self._basis.T)

    def deviations(self, gradients: Array | None) -> Array:
        return self._inner.deviations(self._basis if gradients is None else gradients @ self._basis)
