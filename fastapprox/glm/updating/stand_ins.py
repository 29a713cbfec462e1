"""Artificial rows that tell how the earlier rows' quadratic changes as the posterior moves.

The earlier rows' Hessian is Σ τ z zᵀ, so it holds the mean and covariance of their columns, with
each row weighted by its curvature τ. Points from a Gaussian with those moments have the same
Hessian, and their loss is known everywhere. So the quadratic can be taken again at another point.

Under `Poisson` and `Gamma` that is exact for a move of the intercept or the shape, and for any move
if the columns are Gaussian. Nothing is stored: the points come from the posterior alone.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.likelihoods.pointwise import Pointwise

_PAIRS = 128  # of opposite points, beyond one pair for each column
_ROUNDING = 1e-12  # of a column's mean square, below which its variance is none
_MISCOUNT = 0.2  # in the log of the rows' number


class Expansion(NamedTuple):
    """Where rows are replaced by a quadratic.

    Attributes
    ----------
    mean : ndarray
    covariance : ndarray or None
        Over which VI and EP average the loss; None for Laplace's method.
    log_noise : float
        The log of the noise's sd, less that of the earlier posterior.
    """

    mean: Array
    covariance: Array | None
    log_noise: float

    def toward(self, other: "Expansion", share: float) -> "Expansion":
        """The expansion at this share of the way to ``other``."""
        covariance = self.covariance
        if covariance is not None and other.covariance is not None:
            covariance = covariance + share * (other.covariance - covariance)
        log_noise = self.log_noise + share * (other.log_noise - self.log_noise)
        return Expansion(self.mean + share * (other.mean - self.mean), covariance, log_noise)


@dataclass(frozen=True, eq=False)
class StandIns:
    """Rows whose loss has the gradient and the Hessian of the earlier rows' at ``before``.

    Attributes
    ----------
    likelihood : Likelihood
        The batch's, for its family and its dispersion.
    Z : ndarray of shape (points, dim)
    offset : float
    gradient : ndarray of shape (dim,)
    curvature : float
        Σ τ.
    before : Expansion
    """

    likelihood: Likelihood
    Z: Array
    offset: float
    gradient: Array
    curvature: float
    before: Expansion

    @classmethod
    def of(
        cls,
        likelihood: Likelihood,
        gradient: Array,
        hessian: Array,
        offset: float,
        before: Expansion,
    ) -> "StandIns":
        """The intercept comes first. It raises LinAlgError if the rows have no curvature."""
        if not hessian[0, 0] > 0:
            raise np.linalg.LinAlgError("the rows have no curvature")
        return cls(likelihood, _points(hessian), offset, gradient, hessian[0, 0], before)

    def counting(self, weight: float, covariance: Array) -> "StandIns":
        """Averaged over that share of ``covariance`` with which they have the rows' ``weight``.

        With few events the linear predictors are vague, and a row's curvature depends on how it
        was averaged by a factor of a thousand. A chain mixes methods, so only the count tells.
        """
        from scipy.optimize import brentq

        def averaged(share: float) -> StandIns:
            return replace(self, before=self.before._replace(covariance=share * covariance))

        def miscount(stand_ins: StandIns) -> float:
            return math.log(stand_ins._weight.sum() / weight)

        if abs(miscount(self)) < _MISCOUNT:
            return self
        ends = averaged(0.0), averaged(1.0)
        if miscount(ends[0]) * miscount(ends[1]) > 0:
            return min(ends, key=lambda end: abs(miscount(end)))
        return averaged(brentq(lambda share: miscount(averaged(share)), 0, 1, xtol=1e-3))

    def quadratic_at(self, at: Expansion) -> tuple[Array, Array]:
        """The gradient and the Hessian."""
        slope, tau = self._weight * self._derivatives(at)
        # Their responses have no noise, and a constant gradient stands for the real residuals. A
        # dispersion puts the same factor on that as on the curvatures.
        slope_before = self._weight * self._derivatives_before[0]
        reweighed = self._derivatives(self.before._replace(log_noise=at.log_noise))[1]
        factor = self._weight @ reweighed / self.curvature
        gradient = slope @ self.Z + factor * (self.gradient - slope_before @ self.Z)
        return gradient, self.Z.T @ (tau[:, None] * self.Z)

    def deviance_at(self, mean: Array) -> float:
        """Twice the rise in their loss, at the earlier dispersion."""
        family = self._family(self.before)
        before = family.terms(self._eta(self.before), self._y)[0]
        after = family.terms(self.Z @ mean + self.offset, self._y)[0]
        return 2 * float(self._weight @ (after - before))

    def unevenness(self, at: Expansion) -> float:
        """The sd of the loss's third derivative over its second, before and ``at``; at most 1.

        It is zero where a move of the intercept scales all the curvatures alike.
        """
        eta = np.append(self._eta(self.before), self._eta(at))
        table = self._family(at).derivatives(eta, np.tile(self._y, 2))
        ratios = np.divide(table[3], table[2], out=np.zeros(len(eta)), where=table[2] > 0)
        return min(float(ratios.std()), 1.0)

    @cached
    def _y(self) -> Array:
        return self._family(self.before).response(self._eta(self.before))

    @cached
    def _derivatives_before(self) -> Array:
        return self._derivatives(self.before)

    @cached
    def _weight(self) -> Array:
        """Each point's, with which all have the same share of Σ τ."""
        return self.curvature / len(self.Z) / self._derivatives_before[1]

    def _eta(self, at: Expansion) -> Array:
        return self.Z @ at.mean + self.offset

    def _family(self, at: Expansion) -> Pointwise:
        likelihood = self.likelihood
        if likelihood.dispersion:
            likelihood = likelihood.at(likelihood.dispersion.start + at.log_noise)
        return likelihood.pointwise

    def _derivatives(self, at: Expansion) -> Array:
        """Each row's slope and curvature, of shape (2, points)."""
        if at.covariance is None:
            return self._family(at).terms(self._eta(at), self._y)[1:]
        variances = np.maximum(np.vecdot(self.Z @ at.covariance, self.Z), 0)
        return self._family(at).expected(self._eta(at), variances, self._y)[1:]


@lru_cache(maxsize=1)
def _standard_points(d: int) -> Array:
    """Points that look standard normal, and have exactly its first three moments."""
    pairs = _PAIRS + d
    half = np.linalg.qr(np.random.default_rng(0).normal(size=(pairs, d)))[0] * math.sqrt(pairs)
    return np.vstack([half, -half])


def _points(hessian: Array) -> Array:
    """Rows, intercept first, whose summed products are proportional to ``hessian``."""
    products = hessian[1:, 1:] / hessian[0, 0]
    mean = hessian[0, 1:] / hessian[0, 0]
    covariance = products - np.outer(mean, mean)
    variances = covariance.diagonal()
    sds = np.sqrt(np.where(variances > _ROUNDING * abs(products.diagonal()), variances, 0))
    units = np.where(sds > 0, sds, np.inf)
    # The correlations' symmetric root, so that neither units nor rounding turn the points.
    values, axes = np.linalg.eigh(covariance / np.outer(units, units))
    root = (axes * np.sqrt(np.maximum(values, 0))) @ axes.T * sds
    points = mean + _standard_points(len(mean)) @ root
    return np.column_stack([np.ones(len(points)), points])
