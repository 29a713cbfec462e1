"""Expectation propagation in a mean field, by the equations of Thouless, Anderson and Palmer.

A field credits a row's curvature to every coordinate as if the others were known. So its variance u
for the row is the posterior's only for some other curvature μ than the row's own τ. Exchanging one
for the other gives the row's true variance v, and the curvature t by which it informs the field:

    v = u / (1 + (τ - μ) u),    t = μ + (τ - μ) v / u.

What μ is depends on the field's coordinates:

- On the principal axes, the field would be exact if all rows had one curvature. Each axis's
  variance implies a value of that, and μ is their mean, weighted by the axes' shares of u.
- Along the columns, a row's t narrows each of its coefficients apart. Then μ is t times the sum of
  their squared shares of u. That is exact for a row of one entry, and tends to zero for a row of
  many. It takes any two columns to share few rows, and so fails for copies of common ones.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Sums
from fastapprox.gaussian.scores import Scores
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.likelihoods.pointwise import Pointwise
from fastapprox.glm.mean_field.costs import rotates
from fastapprox.glm.mean_field.passes import Expected, Passes
from fastapprox.glm.objective import Regression

_MOST_LEVERAGE = 0.98  # μ u, which at 1 would leave the row's cavity flat
_COMMON = 5  # rows that have a column
_MOST_COPIES = 0.25
_TINY = 1e-12
_MOST_STEPS = 20  # of the sites in one pass
_SETTLED = 0.2  # a site's change, in sds of its row


def _share_of_copies(objective: Regression) -> float:
    """Of the common columns, those that repeat another. Their products with any vector agree."""
    rows = objective.rows
    assert objective.density is not None
    is_common = objective.density * objective.likelihood.total >= _COMMON
    scrambled = rows.map(np.sin, (1,), rows.times(np.random.default_rng(0).normal(0, 1e3, rows.p)))
    products = rows.transposed_times(scrambled)[-len(is_common) :, 0][is_common]
    return 1 - len(np.unique(products)) / len(products) if len(products) else 0.0


def best_method(objective: Regression) -> str:
    """The more accurate of those that a mean field has for this model."""
    likelihood = objective.likelihood
    if objective.predictors > 1 or likelihood.dispersion or likelihood.family.quadratic:
        return "vi"
    return "ep" if rotates(objective) or _share_of_copies(objective) <= _MOST_COPIES else "vi"


def _along_columns(tau: Array, u: Array, concentration: Array) -> Array:
    """The μ that is ``concentration`` times its own t: the smaller root of a quadratic."""
    concentration = np.fmin(concentration, 1)
    middle = 1 + (1 - concentration) * tau * u
    discriminant = middle**2 - 4 * concentration * (1 - concentration) * tau * u
    return 2 * concentration * tau / (middle + np.sqrt(discriminant))


def _damped(precisions: Array, prior: Array, variances: Array) -> Array:
    """The rows' precisions for the next field, from their sums of t under these ``variances``.

    A t is convex in the variance, and has no lower bound. So a fall in a precision is taken as the
    rise in its variance that it is to first order, which is exact if one row informs it.
    """
    fall = 1 - (prior + precisions) * variances
    damped = 1 / (variances * (1 + np.maximum(fall, 0))) - prior
    return np.maximum(np.where(fall > 0, damped, precisions), 0)


def _settled(
    family: Pointwise, eta: Array, u: Array, mu: Array, tau: Array, slope: Array, data: Any
) -> tuple[Array, Array, Array]:
    """The rows' sites at these linear predictors, from a guess; and their losses.

    A loss is stationary in its site, so one step does where the guess is near. It is infinite for
    a row that does not settle. ``data`` has the last arguments of `Pointwise.matched_sites`.
    """
    tau = tau.copy()
    slope = slope.copy()
    losses = np.empty(len(eta))
    shares = np.ones(len(eta))
    last_steps = np.zeros(len(eta))
    at: Any = slice(None)
    for _ in range(_MOST_STEPS):
        ratio = 1 + (tau[at] - mu[at]) * u[at]
        v = u[at] / ratio
        own: Any = [each if each is None else each[at] for each in data]
        new = family.matched_sites(eta[at], v, tau[at], slope[at], *own)
        losses[at] = (np.log(ratio) + mu[at] * u[at]) / 2 - new.log_evidence
        change = abs(new.slope - slope[at]) * np.sqrt(v) + abs(new.tau - tau[at]) * v
        # The copies of a weighted row all move at once, and so can overshoot to and fro.
        step = new.slope - slope[at]
        shares[at] *= np.where(step * last_steps[at] < 0, 0.5, 1.0)
        last_steps[at] = step
        tau[at] += shares[at] * (new.tau - tau[at])
        slope[at] += shares[at] * step
        if not len(at := np.arange(len(eta))[at][~(change < _SETTLED)]):
            break
    losses[at] = np.inf
    return tau, slope, losses


@dataclass(frozen=True)
class SitePasses(Passes):
    """For one linear predictor. The loss is minus the rows' part of EP's log evidence."""

    most_sweeps: ClassVar[int] = 60  # after which VI takes over
    # A scale that still drifts after this many is on a ridge, along which the evidence is level.
    most_learning: ClassVar[int] = 20
    # The sweeps do not quite maximise EP's evidence, as μ moves too.
    slack: ClassVar[float] = 0.05

    @property
    def takes_share(self) -> bool:
        """A row's t allows for all its columns."""
        return False

    def steps_left(self, informed: float) -> float:
        """Curvatures fall as a scale grows, so its steps shrink slowly, and about 8 are left.

        But few informed coefficients place the scale only roughly, and then so may the sweeps.
        """
        return min(max(math.sqrt(informed) / 3, 2.0), 8.0)

    @cached
    def _sizes(self) -> Array:
        """The weighted sum of the rows' squares, along each coordinate."""
        read = self.coordinates.read

        def step(total: Array, block: Block, weight: Array | None) -> None:
            factors = weighted(np.ones(block.shape[0]), weight)
            total += read(block).squares_transposed(factors[:, None])[:, 0]

        size = self.coordinates.rows.p
        work = Pass(step, lambda: np.zeros(size))
        return self.coordinates.scan(work, 1, self.likelihood.data.weight)[0]

    def expected(
        self, mean: Array, scores: Scores, prior: Array, last: Expected | None
    ) -> Expected:
        """From the sites of the ``last`` pass, or else from those of VI."""
        family = self.likelihood.pointwise
        read = self.coordinates.read
        column = mean[:, None]
        variances = scores.score_variances[-1]
        is_rotated = self.coordinates.axes is not None
        spread = variances[:, None]
        if is_rotated:
            informed = np.maximum(1 - prior[-1] * variances, 0)
            spread = np.column_stack([variances, informed / np.maximum(self._sizes, _TINY)])

        def step(total: Sums, block: Block, sites: Any, count: Any, *data: Any) -> Array:
            y, weight, offset = data
            piece = read(block)
            eta = piece.times(column)[:, 0].astype(np.float64)
            if offset is not None:
                eta += offset
            products = piece.squares_times(spread).astype(np.float64)
            u = np.maximum(products[:, 0], _TINY)  # as a row of zeros has none
            if sites is None:
                _, slope, tau = weighted(family.expected(eta, u, y), weight)
            else:
                tau = sites[:, 0]
                slope = sites[:, 1] + tau * eta
            if is_rotated:
                mu = weighted(products[:, 1] / u, weight)
            else:
                mu = _along_columns(tau, u, piece.fourth_powers_times(spread**2)[:, 0] / u**2)
            mu = np.fmin(mu, _MOST_LEVERAGE / u)

            tau, slope, losses = _settled(family, eta, u, mu, tau, slope, (y, count, weight))
            ratio = 1 + (tau - mu) * u
            t = mu + (tau - mu) / ratio
            total[0] += float(losses.sum())
            if total[0] < np.inf:
                total[1] += piece.transposed(slope[:, None])
                total[2] += piece.squares_transposed(np.column_stack([tau, t]))
                total[3] += float(np.log(ratio).sum() - (t - mu) @ u)
            return np.column_stack([tau, slope - tau * eta])

        def zero() -> Sums:
            return Sums([0.0, np.zeros(column.shape), np.zeros((len(mean), 2)), 0.0])

        work = Pass(np.errstate(all="ignore")(step), zero, (2,), cost=8)
        vectors = last and last.sites, self.likelihood.frequencies, *self.likelihood.data
        (loss, gradient, squares, excess), sites = self.coordinates.scan(work, 1, *vectors)
        curvatures = np.tile(squares[:, 0], (2, 1))
        precisions = np.tile(_damped(squares[:, 1], prior[-1], variances), (2, 1))
        tau = self.coordinates.rows.map(lambda own: own[:, 0], (), sites)
        return Expected(loss, gradient[:, 0], curvatures, precisions, tau, 0.0, 0.0, sites, excess)
