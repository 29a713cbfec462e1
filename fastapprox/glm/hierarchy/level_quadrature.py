"""Quadrature over each level's effect, with all other coefficients at a fit's mean.

One effect of a level has a coefficient in each of the m linear predictors. Given the others, the
fit has a Gaussian for those. The rule on it is spherical-radial (Genz and Monahan, 1999): Gauss's
nodes for the radius, along a few sets of orthogonal axes. Each level's axes are turned at random,
so that the rule's errors cancel over the levels. With m = 1 it is Gauss-Hermite quadrature.
"""

import math
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import CACHED, Pass
from fastapprox.gaussian.form import Form, Precision
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.kernels.linalg import tiles

_RADII = 4
_MOST_OFFSETS = 2**22  # values of the coefficients at the points of one pass
_MOST_LOSS = 1e100  # in place of one that overflowed


def _rotations(count: int, m: int, seed: int) -> Array:
    """Uniformly random orthogonal matrices, but for the signs of their columns."""
    return np.linalg.qr(np.random.default_rng(seed).standard_normal((count, m, m))).Q


@cache
def spherical_radial_rule(m: int, frames: int) -> tuple[Array, Array]:
    """Points as rows, and their weights, for a standard normal in m dimensions."""
    from scipy.special import roots_genlaguerre

    # Half the squared radius has a gamma distribution.
    half_squares, weights = roots_genlaguerre(_RADII, m / 2 - 1)
    axes = _rotations(frames if m > 1 else 1, m, 0).reshape(-1, m)
    directions = np.vstack([axes, -axes])
    points = np.sqrt(2 * half_squares)[:, None, None] * directions
    weights = weights.repeat(len(directions))
    return points.reshape(-1, m), weights / weights.sum()


def learned_effects(objective: Regression) -> Iterator[Array]:
    """For each group effect whose sd is learned, its position in every level."""
    for term in objective.terms.terms:
        if term.is_group_term and term.level_covariance:
            yield from term.positions.reshape(-1, term.level_covariance.effects).T


def error_bound(objective: Regression, precision_diagonal: Array, effect: Array) -> float:
    """About the most standard errors by which a Gaussian for each level can move an estimate.

    Let v be a level's variance in its rows, and τ their curvature, which bounds the higher
    derivatives. To leading order its score errs by at most τ v² / 2, and has an sd of √2 τ v.
    """
    variances = objective.extent**2 / precision_diagonal
    own = variances.reshape(objective.predictors, -1)[:, effect]
    return math.sqrt(np.square(own).sum() / 8)


def level_blocks(precision: Precision, positions: Array) -> Array:
    """Each level's m × m block, in one product: no row or prior ties two levels together."""
    m = positions.shape[1]
    picks = np.zeros((precision.dim, m))
    picks[positions, np.arange(m)] = 1
    return precision.times(picks)[positions]


class Levels(NamedTuple):
    """One effect in every level, given all other coefficients.

    Attributes
    ----------
    likelihood : Likelihood
    mean : ndarray of shape (dim,)
    positions : ndarray of shape (levels, m)
    roots : ndarray of shape (levels, m, m)
        Each takes a standard normal point to its level's offset from the mean.
    """

    likelihood: Likelihood
    mean: Array
    positions: Array
    roots: Array

    @classmethod
    def of(cls, likelihood: Likelihood, mean: Array, form: Form, effect: Array) -> "Levels":
        """For the effect that has these positions in the first linear predictor."""
        positions = effect[:, None] + np.arange(0, len(mean), likelihood.rows.p)
        roots = np.linalg.inv(np.linalg.cholesky(level_blocks(form, positions))).mT
        count, m = positions.shape
        return cls(likelihood, mean, positions, roots @ _rotations(count, m, 1))

    def offsets(self, points: Array) -> Array:
        """As columns, the moves of all coefficients that put every level at each point."""
        offsets = np.zeros((len(self.mean), len(points)))
        offsets[self.positions] = self.roots @ points.T
        return offsets

    def losses(self, points: Array) -> Array:
        """That of each level's rows at each point, of shape (levels, points)."""
        parts = tiles(len(points), step=max(1, _MOST_OFFSETS // len(self.mean)))
        return np.hstack([self._losses(points[part]) for part in parts])

    def _losses(self, points: Array) -> Array:
        rows = self.likelihood.rows
        family = self.likelihood.family
        m = family.predictors
        at_points = rows.inward(self.mean[:, None] + self.offsets(points), m)
        picks = np.zeros(rows.p)
        picks[self.positions[:, 0]] = 1
        at_picks = rows.inward(picks)

        def add(sums: Array, block: Block, y: Array, weight: Array | None, offset: Array) -> None:
            eta = block.times(*at_points).reshape(len(y), m, -1)
            if offset is not None:
                eta += offset[:, None, None]
            with np.errstate(all="ignore"):
                losses = weighted(np.fmin(family.losses(eta, y), _MOST_LOSS).T, weight).T
            # The transposed product multiplies by each row's entry in its level's column.
            entries = block.times(*at_picks)
            shares = np.divide(losses, entries, out=np.zeros(losses.shape), where=entries != 0)
            block.add_transposed(shares, sums)

        shape = rows.d + 1, len(points)
        width = m * len(points)
        work = Pass(add, lambda: np.zeros(shape), cost=width, entries=4 * CACHED, extra=3 * width)
        return rows.outward(rows.scan(work, *self.likelihood.data)[0])[self.positions[:, 0]]
