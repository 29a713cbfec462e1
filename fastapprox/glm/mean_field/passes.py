"""The two passes of a mean-field fit: the rows' expected loss, and a product with its Hessian."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.special import ndtri

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Sums
from fastapprox.gaussian.scores import Scores
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.family import Responses, weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.likelihoods.pointwise import Pointwise
from fastapprox.glm.mean_field.coordinates import Coordinates
from fastapprox.glm.objective import Regression
from fastapprox.kernels.families.softmax_independent import (
    expected_terms,
    times_mixed_curvature,
    workspace,
)
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.kernels.simd import LANES

_POINT_SETS = 4096


class Expected(NamedTuple):
    """The rows' loss under a mean field.

    Attributes
    ----------
    loss : float
    gradient : ndarray of shape (dim,)
    curvatures, precisions : ndarray of shape (K, p)
        The curvature in each class's score along each coordinate, and what the field is to take
        for it. Only in EP do they differ.
    tau : per-row values
        As `Curvature` takes them.
    own_slope, own_information : float
        If a dispersion is learned, the loss's derivative in it, and Fisher's information for it
        given the coefficients.
    sites : per-row values or None
        In EP, each row's τ, and its site's slope at zero. See `sites.py`.
    excess_log_det : float
        What EP's estimate of the log determinant of the precision adds to the field's.
    """

    loss: float
    gradient: Array
    curvatures: Array
    precisions: Array
    tau: PerRow
    own_slope: float
    own_information: float
    sites: PerRow | None = None
    excess_log_det: float = 0.0


@functools.lru_cache(4)
def _points(classes: int, count: int) -> Array:
    """Sets of standard normal values: stratified, in opposite pairs, and each in its own order."""
    rng = np.random.default_rng(0)
    sets = _POINT_SETS + classes
    pairs = count // 2
    within = rng.permuted(np.tile((np.arange(sets) + 0.5) / sets, (pairs, 1)), axis=1).T
    sizes = ndtri(0.5 + (np.arange(pairs) + within) / count)
    half = rng.permuted(sizes, axis=1) * rng.choice([-1, 1], sizes.shape)
    return frozen(np.ascontiguousarray(np.hstack([half, -half])))


def _point_sets(objective: Regression) -> PerRow:
    """The first of each row's sets of points.

    Rows differ in their points, so that their errors cancel. The choice is a hash of the row's
    values, so it does not depend on the rows' order, nor on how they are divided into blocks.
    """
    rows = objective.rows
    extent = objective.extent[: rows.p]
    direction = np.random.default_rng(0).random(rows.p) / np.where(extent > 0, extent, 1)
    return rows.map(
        lambda mixed: np.floor(mixed[:, 0] * 1e5) % _POINT_SETS, (), rows.times(direction)
    )


def _one_predictor(
    family: Pointwise, mean: Array, variance: Array | None, data: Responses
) -> tuple[float, Array, Array, Array]:
    with np.errstate(over="ignore", invalid="ignore"):
        if variance is None:
            terms = family.terms(mean, data.y)
        else:
            terms = family.expected(mean, variance, data.y)
        loss, slope, tau = weighted(terms[:3], data.weight)
        return float(loss.sum()), slope[:, None], tau[:, None], tau


def _own_sums(family: Dispersed, mean: Array, variance: Array, data: Responses) -> Array:
    """A block's part of `Expected.own_slope` and `Expected.own_information`."""
    with np.errstate(over="ignore", invalid="ignore"):
        slope = family.expected_by_own(mean, variance, data.y)
        information = np.broadcast_to(2 * family.noise_share(mean) ** 2, mean.shape)
        return weighted(np.stack([slope, information]), data.weight).sum(1)


def _classes(
    eta: Array, variances: Array, data: Responses, sets: Array, count: int
) -> tuple[float, Array, Array, Array]:
    weight = frozen(np.ones(len(eta))) if data.weight is None else data.weight
    variances = variances.astype(eta.dtype, copy=False)
    curvatures = np.empty_like(variances)
    tau = np.empty(variances.shape)
    classes = variances.shape[1]
    points = _points(classes, count), sets.astype(np.int64)
    loss = expected_terms(
        eta, variances, data.y, weight, *points, curvatures, tau, workspace(classes)
    )
    return loss, eta, curvatures, tau


@dataclass(frozen=True)
class Passes:
    """A likelihood in a mean field's coordinates, with so many ``points`` for a row's classes."""

    coordinates: Coordinates
    likelihood: Likelihood
    point_sets: PerRow | None
    points: int = 16
    most_sweeps: ClassVar[int] = 200
    most_learning: ClassVar[int] = 200  # of those, that move the scales
    # The nats that a sweep may lose for each informed coefficient. On the fixed points, the
    # curvature is not quite the ELBO's slope in the variances.
    slack: ClassVar[float] = 0.005

    @classmethod
    def of(cls, objective: Regression) -> "Passes":
        """For this objective's likelihood."""
        sets = _point_sets(objective) if objective.predictors > 1 else None
        return cls(Coordinates.of(objective), objective.likelihood, sets)

    def at(self, values: Array) -> "Passes":
        """Given the hyperparameters, of which any dispersion is the last."""
        if not self.likelihood.dispersion:
            return self
        return replace(self, likelihood=self.likelihood.at(values[-1]))

    @property
    def takes_share(self) -> bool:
        """Whether the field overcounts columns that come together. See `scales.py`."""
        return self.coordinates.axes is None

    def steps_left(self, informed: float) -> float:
        """How many times a scale's latest step is left: they shrink by about half in a sweep."""
        return 2.0

    @property
    def loss_scale(self) -> float:
        """The factor that a dispersion puts on the loss, if that is all it does."""
        return self.likelihood.family.loss_scale

    def _columns(self, vector: Array) -> Array:
        return np.ascontiguousarray(vector.reshape(self.likelihood.family.predictors, -1).T)

    def expected(
        self, mean: Array, scores: Scores, prior: Array, last: Expected | None
    ) -> Expected:
        """The expectation under N(mean, scores).

        Only EP needs the ``prior``'s precisions, and the ``last`` pass.
        """
        return self._averaged(mean, scores)

    def at_mean(self, mean: Array) -> Expected:
        """The same with no variances."""
        return self._averaged(mean, None)

    def _averaged(self, mean: Array, scores: Scores | None) -> Expected:
        family = self.likelihood.family
        learned = self.likelihood.dispersed if self.likelihood.dispersion else None
        count = self.points if scores else max(LANES, 2)  # without variances, all points agree
        read = self.coordinates.read
        columns = self._columns(mean)
        p, predictors = columns.shape
        # With one linear predictor, the first class has no variance and the same curvature.
        classes = predictors + 1 if predictors > 1 else 1
        spread = None if scores is None else scores.score_variances[-classes:].T.copy()

        def step(total: Sums, block: Block, sets: Array, *vectors: Array) -> Array:
            piece = read(block)
            data = Responses(*vectors)
            eta = piece.times(columns)
            variances = None if spread is None else piece.squares_times(spread)
            if isinstance(family, Pointwise):
                mean = eta[:, 0].astype(np.float64)
                if data.offset is not None:
                    mean += data.offset
                variance = None if variances is None else variances[:, 0].astype(np.float64)
                loss, slopes, curvatures, tau = _one_predictor(family, mean, variance, data)
                if learned and variance is not None:
                    total[3] += _own_sums(learned, mean, variance, data)
            else:
                if variances is None:
                    variances = np.zeros((len(eta), classes))
                loss, slopes, curvatures, tau = _classes(eta, variances, data, sets, count)
            total[0] += loss
            if loss < np.inf:
                total[1] += piece.transposed(slopes)
                total[2] += piece.squares_transposed(curvatures)
            return tau

        def zero() -> Sums:
            return Sums([0.0, np.zeros((p, predictors)), np.zeros((p, classes)), np.zeros(2)])

        work = Pass(step, zero, family.tau_shape, cost=4)
        totals, tau = self.coordinates.scan(work, classes, self.point_sets, *self.likelihood.data)
        loss, gradient, precisions, own = totals
        precisions = np.broadcast_to(precisions.T, (predictors + 1, p))
        return Expected(loss, gradient.T.ravel(), precisions, precisions, tau, *own.tolist())

    def curvature_times(self, tau: PerRow, vector: Array, mixing: float = 0.0) -> Array:
        """Zᵀ W Z times a vector. Over two classes, `times_mixed_curvature` takes ``mixing``."""
        read = self.coordinates.read
        columns = self._columns(vector)

        def step(total: Array, block: Block, tau: Array, y: Array) -> None:
            piece = read(block)
            products = piece.times(columns)
            if tau.ndim == 1:
                products *= tau[:, None]
            else:
                times_mixed_curvature(frozen(tau), y, mixing, products)
            total += piece.transposed(products)

        work = Pass(step, lambda: np.zeros(columns.shape))
        y = self.likelihood.data.y
        return self.coordinates.scan(work, columns.shape[1], tau, y)[0].T.ravel()
