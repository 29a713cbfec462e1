"""Quadrature over each level's effect, with all other coefficients at a fit's mean.

One effect of a level has a coefficient in each of the m linear predictors. Given the others, the
fit has a Gaussian for those. The rule on it is spherical-radial (Genz and Monahan, 1999): Gauss's
nodes for the radius, along a few sets of orthogonal axes. Each level's axes are turned at random,
so that the rule's errors cancel over the levels. With m = 1 it is Gauss-Hermite quadrature.
"""

import math
from collections.abc import Callable, Iterator
from functools import cache
from itertools import product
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
def hermite_rule(axes: int, order: int) -> tuple[Array, Array]:
    """Gauss and Hermite's nodes for a standard normal, as rows, and their weights."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    grid = np.array(list(product(range(order), repeat=axes)))
    return nodes[grid], (weights / weights.sum())[grid].prod(1)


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


def log_means(logs: Array, weights: Array) -> Array:
    """The log of each row's weighted mean of exp(``logs``)."""
    largest = logs.max(1)
    return largest + np.log(np.exp(logs - largest[:, None]) @ weights / weights.sum())


def normalised(logs: Array, weights: Array) -> Array:
    """Each row's weights times exp(``logs``), scaled to sum to 1."""
    return weights * np.exp(logs - log_means(logs, weights)[:, None])


def learned_effects(objective: Regression) -> Iterator[Array]:
    """For each group effect whose sd is learned, its position in every level."""
    for term in objective.terms.partitions():
        if term.level_covariance:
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
    """One effect in every level, or a few, given all other coefficients.

    Attributes
    ----------
    likelihood : Likelihood
    mean : ndarray of shape (dim,)
    positions : ndarray of shape (levels, k)
        Each effect has one for each of the m linear predictors.
    roots : ndarray of shape (levels, k, k)
        Each takes a standard normal point to its level's offset from the mean.
    """

    likelihood: Likelihood
    mean: Array
    positions: Array
    roots: Array

    @classmethod
    def of(cls, likelihood: Likelihood, mean: Array, form: Form, effects: Array) -> "Levels":
        """For the effects with these positions in the first linear predictor, level by level.

        Of several, the first must have an entry in every row.
        """
        positions = effects[..., None] + np.arange(0, len(mean), likelihood.rows.p)
        positions = positions.reshape(len(effects), -1)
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
        return np.hstack([self._losses(points[part]) for part in self._parts(points)])

    def gradient(self, points: Array, weights: Array) -> Array:
        """A softmax loss's, summed over the points with each level's ``weights`` for them."""
        parts = self._parts(points)
        return np.sum([self._gradient(points[part], weights[:, part]) for part in parts], 0)

    def _parts(self, points: Array) -> list[slice]:
        return tiles(len(points), step=max(1, _MOST_OFFSETS // len(self.mean)))

    def _losses(self, points: Array) -> Array:
        family = self.likelihood.family

        def add(sums: Array, block: Block, eta: Array, y: Array, factors: Array) -> None:
            with np.errstate(all="ignore"):
                losses = np.fmin(family.losses(eta, y), _MOST_LOSS)
            block.add_transposed(factors[:, None] * losses, sums)

        sums = self._scan(add, points, len(points))
        return self.likelihood.rows.outward(sums)[self.positions[:, 0]]

    def _gradient(self, points: Array, weights: Array) -> Array:
        rows = self.likelihood.rows
        family = self.likelihood.family
        m = family.predictors
        table = np.zeros((rows.p, len(points)))
        table[self.positions[:, 0]] = weights
        at_table = rows.inward(table)

        def add(sums: Array, block: Block, eta: Array, y: Array, factors: Array) -> None:
            is_observed = y[:, None] == np.arange(1, m + 1)
            slopes = family.means(eta)[:, 1:] - is_observed[:, :, None]
            own_weights = factors[:, None] * block.times(*at_table)
            block.add_transposed(np.vecdot(slopes, own_weights[:, None]), sums)

        return rows.outward(self._scan(add, points, m), m)[:, 0]

    def _scan(self, add: Callable[..., None], points: Array, columns: int) -> Array:
        """The sums of ``add(sums, block, eta, y, factors)``, for linear predictors at the points.

        A factor is the row's weight over its entry in its level's column, since any product with
        that column multiplies by the entry.
        """
        rows = self.likelihood.rows
        m = self.likelihood.family.predictors
        at_points = rows.inward(self.mean[:, None] + self.offsets(points), m)
        picks = np.zeros(rows.p)
        picks[self.positions[:, 0]] = 1
        at_picks = rows.inward(picks)

        def step(sums: Array, block: Block, y: Array, weight: Array | None, offset: Array) -> None:
            eta = block.times(*at_points).reshape(len(y), m, -1)
            if offset is not None:
                eta += offset[:, None, None]
            entries = block.times(*at_picks)[:, 0]
            factors = np.divide(1, entries, out=np.zeros(len(y)), where=entries != 0)
            add(sums, block, eta, y, weighted(factors, weight))

        shape = rows.d + 1, columns
        width = m * len(points)
        work = Pass(step, lambda: np.zeros(shape), cost=width, entries=4 * CACHED, extra=3 * width)
        return rows.scan(work, *self.likelihood.data)[0]
