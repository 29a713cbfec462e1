"""Slopes that are independent but for a few directions, as the dummies of large factors are."""

import math
from dataclasses import dataclass, field, replace

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.exchangeable import uncoupling_root
from fastapprox.gaussian.low_rank import LowRank
from fastapprox.kernels.hyper.scoring import Score
from fastapprox.priors.shared import SharedScales
from fastapprox.priors.terms import Moments


def with_directions(sd: Array, directions: Array) -> LowRank:
    """The covariance diag(sd²) + U Uᵀ, for the ``directions`` U."""
    axes, lengths, _ = np.linalg.svd(directions / sd[:, None], full_matrices=False)
    return LowRank(Diagonal(sd), axes * sd[:, None], lengths**2)


@dataclass(frozen=True, eq=False)
class LearnedLevels(SharedScales):
    """Σ = σ² (diag(units²) + R Rᵀ) + U Uᵀ. No sampler moves σ.

    Attributes
    ----------
    scaled, fixed : ndarray of shape (coefficients, k)
        R and U.
    """

    scaled: Array = field(kw_only=True)
    fixed: Array = field(kw_only=True)

    @property
    def level_covariance(self) -> None:
        """Its coefficients are not independent."""

    def taken(self, positions: Array, own: Array) -> SharedScales:
        """With its coefficients ``own`` at ``positions``."""
        thin = replace(self, scaled=self.scaled[own], fixed=self.fixed[own])
        return SharedScales.taken(thin, positions, own)

    def _directions(self, values: Array) -> Array:
        return np.hstack([math.exp(values[0]) * self.scaled, self.fixed])

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds."""
        directions = self._directions(values)
        return np.sqrt(super().sds(values) ** 2 + np.vecdot(directions, directions))

    def precision(self, values: Array) -> LowRank:  # type: ignore[override]
        """Its precision Q."""
        return with_directions(super().sds(values), self._directions(values))

    def score(self, values: Array, moments: Moments) -> Score:
        """MacKay's, with A = Q - Q U Uᵀ Q in place of Q, since U does not move with σ.

        The gradient is mᵀ A m less the informed count, which is tr A (Σ - posterior covariance).
        """
        prior = self.precision(values)
        own = prior.base.variances()
        pulls = prior.times(self.fixed)
        # A is diag(1 / own) less the outer product of these columns.
        lost = prior.directions / own[:, None] * np.sqrt(prior.change / (1 + prior.change))
        m = moments.predictors
        thin = np.zeros((len(moments.mean) // m, lost.shape[1] + pulls.shape[1]))
        thin[self.positions] = np.hstack([lost, pulls])
        thin = np.kron(uncoupling_root(m), thin)

        squares = m * np.sum(moments.squares[self.positions] / own)
        squares -= (moments.corrected @ thin) @ (moments.mean @ thin)
        left = m * np.sum(moments.variances[self.positions] / own)
        left -= np.vdot(thin, moments.form.solve(thin))
        count = m * (len(own) - float(np.vdot(self.fixed, pulls)))
        informed = max(count - left, 1e-12)
        # Both are as if all levels were informed alike.
        information = 2 * informed**2 / min(count, m * moments.rows)
        sds_per_unit = 1 + 2 * math.sqrt(abs(squares * left)) / count
        parts = squares - informed, information, sds_per_unit, informed
        return Score(*(np.array([each]) for each in parts))
