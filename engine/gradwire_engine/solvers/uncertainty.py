"""How well a fit determines its parameters, and what is computed from them."""

import math

import numpy as np
from scipy import special

from gradwire_engine.core.dtypes import Array


class Uncertainty:
    """From the Jacobian at the solution. A direction along which the residuals do not change has no finite error."""

    def __init__(self, jacobian: Array, observations: int, squares: float, absolute_sigma: bool, eps: float) -> None:
        lengths = np.linalg.norm(jacobian, axis=0)
        self._units = np.where(lengths > 0, lengths, 1)  # so that no parameter's unit affects the rank
        _, strengths, directions = np.linalg.svd(jacobian / self._units)
        rank = int(np.sum(strengths > eps**0.75 * strengths[0]))
        self._spread, self._flat = directions[:rank].T / strengths[:rank], directions[rank:].T
        self._negligible, self._absolute = eps**0.4, absolute_sigma
        self.dof = observations - rank
        self._variance = 1.0 if absolute_sigma else squares / self.dof if self.dof else math.inf
        self.undetermined: Array = np.linalg.norm(self._flat, axis=1) > self._negligible

    def covariance(self) -> Array:
        matrix: Array = self._variance * (self._spread @ self._spread.T) / np.outer(self._units, self._units)
        matrix[self.undetermined, :] = matrix[:, self.undetermined] = math.nan
        matrix[self.undetermined, self.undetermined] = math.inf
        return matrix

    def standard_errors(self, slopes: Array) -> Array:
        """Of quantities with these gradients, a row each."""
        scaled = slopes / self._units
        unknown = np.linalg.norm(scaled @ self._flat, axis=1) > self._negligible * np.linalg.norm(scaled, axis=1)
        return np.where(unknown, math.inf, math.sqrt(self._variance) * np.linalg.norm(scaled @ self._spread, axis=1))

    def quantile(self, level: float) -> float:
        """How many standard errors a band of this level reaches to each side."""
        share = (1 + level) / 2
        return float(special.ndtri(share) if self._absolute else special.stdtrit(max(self.dof, 1), share))
