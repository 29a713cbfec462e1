"""Slopes that are independent but for a few directions, as the dummies of large factors are."""

from dataclasses import dataclass, field, replace

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.factored import Mixing
from fastapprox.gaussian.low_rank import LowRank
from fastapprox.kernels.hyper.scoring import Score
from fastapprox.priors.default_scale import DefaultSlopes
from fastapprox.priors.shared import Conflicts, SharedScales
from fastapprox.priors.terms import Moments


def with_directions(sd: Array, directions: Array, mixing: Mixing | None = None) -> LowRank:
    """The covariance diag(sd²) + U Uᵀ, for the ``directions`` U, before any ``mixing``."""
    axes, lengths, _ = np.linalg.svd(directions / sd[:, None], full_matrices=False)
    axes *= sd[:, None]
    if mixing is None:
        return LowRank(Diagonal(sd), axes, lengths**2)
    return LowRank(mixing.precision(sd), mixing.root @ axes, lengths**2)  # type: ignore[arg-type]


@dataclass(frozen=True, eq=False)
class LearnedLevels(DefaultSlopes):
    """Coordinates whose covariance is Σₖ σₖ² (diag(unitsₖ²) + Rₖ Rₖᵀ) + U Uᵀ. No sampler moves σ.

    The label after the last σ is that of coordinates whose sds are their ``units`` alone.

    Attributes
    ----------
    scaled, fixed : ndarray of shape (coefficients, directions)
        R and U.
    owners : ndarray
        The label of each column of R.
    mixing : Mixing or None
        From the coordinates to the coefficients, if those differ.
    """

    scaled: Array = field(kw_only=True)
    owners: Array = field(kw_only=True)
    fixed: Array = field(kw_only=True)
    mixing: Mixing | None = field(default=None, kw_only=True)

    @property
    def level_covariance(self) -> None:
        """Its coefficients are not independent."""

    @property
    def is_mixed(self) -> bool:
        """Whether it has a `mixing`."""
        return self.mixing is not None

    def taken(self, positions: Array, own: Array) -> SharedScales:
        """With its coefficients ``own`` at ``positions``."""
        assert self.mixing is None
        thin = replace(self, scaled=self.scaled[own], fixed=self.fixed[own])
        return DefaultSlopes.taken(thin, positions, own)

    def scaled_sds(self, values: Array) -> Array:
        """Each coordinate's scale, if it has one, times its unit."""
        return super().scaled_sds(np.append(values, 0.0))

    def _directions(self, values: Array) -> Array:
        scales = np.append(np.exp(values), 1.0)
        return np.hstack([scales[self.owners] * self.scaled, self.fixed])

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds."""
        variances = self.own_sds(values) ** 2
        directions = self._directions(values)
        if self.mixing:
            variances = self.mixing.variances(variances)
            directions = self.mixing.root @ directions
        return np.sqrt(variances + np.vecdot(directions, directions))

    def precision(self, values: Array) -> LowRank:  # type: ignore[override]
        """Its precision Q."""
        return with_directions(self.own_sds(values), self._directions(values), self.mixing)

    def _posterior(self, moments: Moments, V: Array) -> tuple[Array, Array, Array]:
        """The coordinates' `Moments.means` and variances, and their covariance times V."""
        at = self.positions
        means = moments.means(at)
        if not (mixing := self.mixing):
            return means, moments.variances[at], moments.covariance_times(at, V)
        whitener = mixing.whitener
        return (
            whitener @ means,
            mixing.coordinate_variances(lambda i, j: moments.covariances(at[i], at[j])),
            whitener @ moments.covariance_times(at, whitener.T @ V),
        )

    def conflicts(self, values: Array, moments: Moments) -> Conflicts:
        """Along its coordinates' `scaled_sds`, and after those along the columns of σ R.

        Over their own sds, the coordinates have the precision Q = I - A diag(lost) Aᵀ, where the
        orthonormal A spans the directions. Their posterior has the mean m and the covariance S.
        """
        sd = self.own_sds(values)[:, None]
        directions = self._directions(values) / sd
        A, lengths, _ = np.linalg.svd(directions, full_matrices=False)
        lost = lengths**2 / (1 + lengths**2)
        means, variances, SA = self._posterior(moments, A / sd)
        means = means / sd
        SA = SA / sd
        ASA = A.T @ SA

        L = A * lost
        pulls = means - L @ (A.T @ means)
        left = variances / sd[:, 0] ** 2 - np.vecdot(2 * SA - L @ ASA, L)
        scaled = self.scaled_sds(values) / sd[:, 0]
        pulls *= scaled[:, None]
        informed = scaled**2 * (1 - np.vecdot(L, A) - left)

        # A direction r lies in the span of A, and so does Q r.
        r = directions[:, : len(self.owners)].T @ A
        Qr = r / (1 + lengths**2)
        pulls = np.vstack([pulls, Qr @ (A.T @ means)])
        informed = np.append(informed, np.vecdot(Qr, r - Qr @ ASA))
        return Conflicts(moments.mean_squares(pulls), informed)

    def score(self, values: Array, moments: Moments) -> Score:
        """MacKay's, with a sum over the columns of R as well."""
        labels = np.append(self.labels, self.owners)
        m = moments.predictors

        def total(each: Array | None) -> Array:
            return m * np.bincount(labels, each)[: len(values)]

        squares, informed = map(total, self.conflicts(values, moments))
        informed = np.maximum(informed, 1e-12)
        # Both are as if all levels were informed alike.
        count = total(None)
        information = 2 * informed**2 / np.minimum(count, m * moments.rows)
        sds_per_unit = 1 + 2 * np.sqrt(abs(squares * (count - informed))) / count
        return Score(squares - informed, information, sds_per_unit, informed)
