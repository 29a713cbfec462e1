"""An ordinal model's objective, and what leaving an observation out does to it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.special import logit

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Sums
from fastapprox.families.logistic import LogisticFamily
from fastapprox.families.ordinal.cutpoint_prior import log_normaliser
from fastapprox.families.ordinal.design import Factors
from fastapprox.families.ordinal.probabilities import Cutpoints, Logits, between, centred_rows
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.hierarchy.factorised import Factorised, RowSites
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.priors.prior import Prior


def marginal_cutpoints(weights: Array) -> Array:
    """Those that give the classes these weights. An empty one counts as half the lightest."""
    weights = np.where(weights > 0, weights, weights[weights > 0].min(initial=1) / 2)
    return logit(np.cumsum(weights)[:-1] / weights.sum())


@dataclass(eq=False, kw_only=True)
class OrdinalRegression(Regression):
    """Its likelihood has the `Factors`' rows, and ``observed`` has the user's, uncentred."""

    factors: Factors
    observed: Likelihood = field(repr=False)

    @property
    def observations(self) -> Likelihood:
        """The user's rows."""
        return self.observed

    def under(self, terms: Prior) -> Regression:
        """With this prior. The likelihood's constant holds the cutpoints' normaliser."""
        other = super().under(terms)
        assert self.prior.sd is not None
        assert other.prior.sd is not None
        if other.prior.sd[0] == self.prior.sd[0]:
            return other
        old, new = (
            log_normaliser(self.factors.count, float(sd), self.factors.concentration)
            for sd in (self.prior.sd[0], other.prior.sd[0])
        )
        constant = self.likelihood.constant + new - old
        return replace(other, likelihood=replace(self.likelihood, constant=constant))

    def _with_intercepts(self, theta: Array) -> Array:
        shift = self.observed.typical_offset()
        theta[: self.factors.count] = marginal_cutpoints(self.factors.weights) + shift
        return theta

    def losses_of(self, points: Array) -> Any:
        """A function of a block of observations, their ``y`` and offset: (rows, points) losses."""
        count = self.factors.count
        centring = self.centring
        theta = self.centring.from_user(points)
        edges = np.pad(theta[:count], ((1, 1), (0, 0)), constant_values=((-np.inf, np.inf), (0, 0)))
        # Chains may stray where a gap is shut, since the loss is finite there.
        gaps = -np.log(np.maximum(-np.expm1(-np.diff(edges, axis=0)), 1e-12))

        def losses(block: Block, y: Array, offset: Array | None) -> Array:
            eta = centred_rows(block, centring, count).times(theta)
            k = y.astype(np.intp)
            eta += 0.0 if offset is None else offset[:, None]
            return np.logaddexp(0, edges[k] - eta) + np.logaddexp(0, eta - edges[k + 1]) + gaps[k]

        return losses

    def left_out(
        self, q: Gaussian, method: str, most: float, skewed: Sequence[Factorised]
    ) -> tuple[PerRow, float, int]:
        """Pointwise terms, the in-sample density, and the rows whose leverage is over ``most``."""
        count = self.factors.count
        cutpoints = Cutpoints.of(q, count)
        theta = q._theta
        form = q._form
        centring = q._centring

        def step(total: Sums, block: Block, y: Array, copies: Any, offset: Any) -> Array:
            rows = centred_rows(block, centring, count)
            copies = np.ones(len(y)) if copies is None else copies
            eta = rows.times(theta)[:, 0] + (0.0 if offset is None else offset)
            logits = cutpoints.logits(rows, eta, form.row_variances(rows))
            with np.errstate(all="ignore"):  # a row of no weight may overflow
                without, within, leverage, sides = _divided_out(
                    method, logits, self.factors, y, np.minimum(copies, 1)
                )
                for each in skewed:
                    grouping = each.parts.grouping
                    without += each.gains(grouping.members(rows.times(grouping.picks)), sides)
            total[0] += float(weighted(within, copies).sum())
            total[1] += int(np.count_nonzero(leverage > most))
            return without

        work = Pass(step, lambda: Sums([0.0, 0]), (), cost=10, entries=2**20, extra=50)
        (within, decisive), pointwise = self.observed.rows.scan(work, *self.observed.data)
        return pointwise, within, decisive


def _divided_out(
    method: str, logits: Logits, factors: Factors, y: Array, part: Array
) -> tuple[Array, Array, Array, list[RowSites]]:
    """An observation's log densities without it and with it, its leverage, and its two sites.

    Those logistic sites go together. They bear on the log odds on each side of its class.
    """
    n, count = logits.mean.shape
    k = y.astype(np.intp)
    first = k == 0
    last = k == count
    sides = np.arange(n)[:, None], np.column_stack([k - 1, k]).clip(0, count - 1)
    mean = logits.mean[sides]
    variance = logits.variance[sides]
    gap_variance = np.r_[0, logits.gap_variance, 0][k]
    covariance = np.repeat((variance.sum(1) - gap_variance) / 2, 4).reshape(n, 2, 2)
    covariance[:, [0, 1], [0, 1]] = variance

    labels = np.tile([1.0, 0.0], n)
    is_bounded = np.column_stack([~first, ~last]).ravel() * 1.0
    powers = is_bounded * part.repeat(2)
    family = LogisticFamily()
    tau, slope = family.site(method, mean.ravel(), variance.ravel(), labels, powers)
    vectors = labels, is_bounded, powers, mean.ravel(), variance.ravel(), tau, slope
    sites = [RowSites(family, *(each[side::2] for each in vectors)) for side in range(2)]
    held = covariance * tau.reshape(n, 1, 2)
    half = np.trace(held, 0, 1, 2) / 2
    leverage = half + np.sqrt(np.maximum(half**2 - np.linalg.det(held), 0))
    held *= np.minimum(1, (1 - 1e-8) / leverage)[:, None, None]
    spread = np.linalg.solve(np.eye(2) - held, covariance)
    move = (spread @ slope.reshape(n, 2, 1))[..., 0]

    def log_density(mean: Array, variance: Array) -> Array:
        lower, upper = zip(mean.T.copy(), np.maximum(variance.T, 0).copy(), strict=True)
        return np.log(np.maximum(between(lower, upper, first, last), 1e-300))

    # The third factor, G = 1 - exp(-gap), is far from Gaussian in a small class, and close to
    # gamma. Leaving it out multiplies the density by 1 / (E G × E 1/G), which is then one less its
    # squared coefficient of variation, and takes off the covariance of log G with the sites.
    log_slope = np.where(first | last, 0.0, 1 / np.expm1(mean[:, 0] - mean[:, 1]))
    shape = np.maximum(factors.weights[k], 1) + factors.concentration
    variation = np.minimum(gap_variance * log_slope**2, 1 / shape)
    gap_part = np.log1p(-part * variation) + part * log_slope * (move[:, 0] - move[:, 1])
    without = log_density(mean + move, spread.diagonal(0, 1, 2)) + gap_part
    return without, log_density(mean, variance), leverage, sites
