"""Families with one linear predictor. Quadrature supplies what VI, EP and `loo` need of them."""

import math
from abc import abstractmethod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import TILED_COLUMNS, Block, DenseBlock
from fastapprox.design.rows import CACHED, Rows
from fastapprox.gaussian.gaussian import normal_quantile
from fastapprox.glm.likelihoods.family import (
    Family,
    LeftOut,
    OffsetAverage,
    Responses,
    offset_average,
    weighted,
)
from fastapprox.kernels import link, quadrature
from fastapprox.kernels.draws import FEWEST, add_losses, add_sparse_losses
from fastapprox.kernels.link import NOTHING, NOWHERE, Link
from fastapprox.kernels.responses import moments
from fastapprox.kernels.runtime.jit import frozen

_MOST_STEPS = 50
_MOST_LOG = 600.0  # whose exponential can still be summed


class Pointwise(Family):
    """A log-concave likelihood in one linear predictor η.

    The loss leaves out terms that are free of η. Where ``y`` is a share of successes, it is the
    loss of one trial.
    """

    link: ClassVar[Link]
    block_entries = 16 * CACHED  # the kernel keeps its own rows in cache

    @property
    def own(self) -> tuple[float, ...]:
        """The family's own parameters, on their hyperparameters' unconstrained scales."""
        return ()

    @property
    def handle(self) -> Array:
        """What kernels take as ``link``."""
        return self.link.handle(self.own)

    @property
    def integrand(self) -> Array:
        """The handle for integrals and draws. Its loss is less by the `log_jacobian`."""
        return self.handle

    @abstractmethod
    def response(self, eta: Array) -> Array:
        """E[y] given η, which must increase with η."""

    @abstractmethod
    def predictive(self, mean: Array, variance: Array) -> Array:
        """E[y] over a Gaussian η."""

    @abstractmethod
    def predictor_for(self, share: float, weight: float) -> float:
        """A finite η whose response is near ``share``, the mean of ``weight`` observations."""

    def terms(self, eta: Array, y: Array) -> Array:
        """Each row's loss and its two derivatives, of shape (3, n)."""
        out = np.empty((3, len(eta)))
        link.pointwise(self.handle, frozen(eta), frozen(y.ravel()), out)
        return out

    def derivatives(self, eta: Array, y: Array) -> Array:
        """`terms` and the third derivative; then four rows for each own parameter.

        Those are the derivatives in it of the three terms, and the loss's second derivative in it.
        """
        out = np.empty((4 + 4 * len(self.own), len(eta)))
        link.pointwise(self.handle, frozen(eta), frozen(y.ravel()), out)
        return out

    def expected(self, mean: Array, variance: Array, y: Array) -> Array:
        """Expectations of `terms` over a Gaussian η."""
        return quadrature.expected(self.integrand, mean, variance, y)

    def tilted(self, mean: Array, variance: Array, y: Array, power: Array) -> Array:
        """Match a Gaussian to N(η) exp(-power × loss); see `quadrature.tilted`."""
        return quadrature.tilted(self.integrand, mean, variance, y, power)

    def tally(self, y: Array, weight: Array | None) -> Array:
        """The weighted sum of ``y``."""
        return np.array([moments(y, NOTHING if weight is None else weight, NOTHING, 0.0)[0]])

    def intercepts(self, rows: Rows, data: Responses, share: Array, total: float) -> Array:
        """An intercept that fits the responses roughly, with no slopes."""
        level = self.predictor_for(float(share[0]), total)
        offset = data.offset
        if offset is None:
            return np.array([level])
        # Whether an offset's mean, its largest value or neither matters depends on the family.
        mean = offset_average(rows, data, total)(np.asarray)
        levels = level - np.array([0, mean, rows.max(lambda o: o, offset)])
        if np.ptp(levels) < 0.1:
            return levels[1:2]

        def losses(y: Array, weight: Array | None, offset: Array) -> Array:
            return np.array([weighted(self.terms(offset + a, y)[0], weight).sum() for a in levels])

        with np.errstate(over="ignore", invalid="ignore"):
            return levels[[np.nan_to_num(rows.sum(losses, *data), nan=np.inf).argmin()]]

    def at_point(
        self, block: Block, bias: Array, slopes: Array, data: Responses, gradient: Array, tau: bool
    ) -> tuple[float, Array]:
        """Add to ``gradient``; return the loss and, if asked, each row's curvature."""
        curvature = np.empty(len(data.y)) if tau else NOWHERE
        point = bias[0], frozen(slopes[:, 0]), self.handle
        return block.loss_gradient(*point, *data.arrays, gradient[:, 0], curvature), curvature

    def on_average(
        self, block: Block, eta: Array, variance: Array, data: Responses, gradient: Array
    ) -> tuple[float, Array]:
        """As `at_point`, but expected over linear predictors that have this mean and variance."""
        with np.errstate(over="ignore", invalid="ignore"):
            loss, slope, curvature = weighted(self.expected(eta, variance, data.y), data.weight)
            block.add_transposed(slope[:, None], gradient)
            return float(loss.sum()), curvature

    def at_draws(
        self, block: Block, bias: Array, slopes: Array, data: Responses, loss: Array, gradient: Any
    ) -> None:
        """Add to each draw's ``loss``, and to its ``gradient`` unless that is None."""
        terms: Any = self.integrand, *data.arrays
        if isinstance(block, DenseBlock) and len(bias) >= FEWEST and len(slopes) <= TILED_COLUMNS:
            add_losses(block.X, block.centre, bias, slopes, terms, loss, gradient)
        elif not isinstance(block, DenseBlock) and len(bias) >= FEWEST:
            parts = block.parted()
            arrays = *parts.sparse.arrays, parts.dense.X, parts.dense_columns
            add_sparse_losses(arrays, bias, slopes, terms, loss, gradient)
        else:
            block.through(
                bias, slopes, lambda e: link.at_draws(terms[0], e, *terms[1:], loss), gradient
            )

    def curvature_slope(self, mean: Array, variance: Array, data: Responses) -> Array:
        """The loss's third derivative, times the variance."""
        return weighted(variance * self.derivatives(mean, data.y)[3], data.weight)[:, None]

    def losses(self, eta: Array, y: Array) -> Array:
        """One trial's loss, less its constant, at linear predictors (n, 1, draws): (n, draws)."""
        return self.terms(eta.ravel(), y.repeat(eta.shape[2], 0))[0].reshape(len(y), -1)

    def predict(self, mean: Array, variance: Array) -> Array:
        """E[y] over a Gaussian η."""
        return self.predictive(mean, variance)

    def band(self, mean: Array, variance: Array, level: float) -> Array:
        """A central interval for E[y], of shape (n, 2)."""
        sides = normal_quantile(level) * np.array([-1, 1])
        return self.response(mean[:, None] + np.sqrt(variance)[:, None] * sides)

    def matched_site(
        self, mean: Array, variance: Array, tau: Array, slope: Array, y: Array, power: Array
    ) -> "Match":
        """EP's update of a site that has curvature ``tau``, and ``slope`` at ``mean``."""
        gap, spread = cavity(variance, tau, slope)
        tilted = self.tilted(mean + gap, spread, y, power)
        log_integral, pull, new_tau = np.where(power > 0, tilted, 0.0)
        return Match(new_tau, pull - new_tau * (gap - spread * pull), log_integral, gap, spread)

    def matched_sites(
        self,
        mean: Array,
        variance: Array,
        tau: Array,
        slope: Array,
        y: Array,
        frequencies: Array | None,
        weights: Array | None,
    ) -> "MatchedSites":
        """`matched_site` for rows that may have frequencies and weights.

        A row of frequency w is w identical sites, of which the cavity lacks one.
        """
        copies = np.ones(len(y)) if frequencies is None else np.maximum(frequencies, 1)
        power = copies if weights is None else weights / copies
        new = self.matched_site(mean, variance, tau / copies, slope / copies, y, power)
        widening = np.log(np.divide(new.spread, variance, out=np.ones(len(y)), where=variance > 0))
        log_evidence = copies * (new.log_integral + widening / 2) + new.gap * slope / 2
        return MatchedSites(copies * new.tau, copies * new.slope, log_evidence)

    def site(
        self, method: str, mean: Array, variance: Array, y: Array, power: Array
    ) -> tuple[Array, Array]:
        """Each row's curvature, and its slope at the mean, read back from a method's posterior."""
        terms = self.terms(mean, y) if method == "laplace" else self.expected(mean, variance, y)
        _, slope, tau = weighted(terms, power)
        for _ in range(_MOST_STEPS if method == "ep" else 0):
            new = self.matched_site(
                mean, variance, np.minimum(tau, 0.99 / variance), slope, y, power
            )
            change = abs(new.tau - tau) * new.spread + abs(new.slope - slope) * np.sqrt(new.spread)
            tau = new.tau
            slope = new.slope
            if change.max() < 1e-4:
                break
        return tau, slope

    def left_out(
        self, method: str, mean: Array, variance: Array, y: Array, trials: Array, part: Array
    ) -> LeftOut:
        """Divide out each row's site."""
        tau, slope = self.site(method, mean, variance, y, trials * part)
        gap, spread = cavity(variance, tau, slope)
        without = self.tilted(mean + gap, spread, y, trials)[0]
        within = self.tilted(mean, variance, y, trials)[0]
        return LeftOut(without, within, tau * variance, slope[:, None])


class LogLink(Pointwise):
    """E[y] = exp(η)."""

    prior_caps = 1.0, 1.0
    crowded = 25, 144

    def response(self, eta: Array) -> Array:
        """The rate."""
        return np.exp(eta)

    def predictive(self, mean: Array, variance: Array) -> Array:
        """The mean of a log-normal."""
        return np.exp(mean + variance / 2)

    def predictor_for(self, share: float, weight: float) -> float:
        """Log rate, with half an event added."""
        return math.log(share + 0.5 / weight)

    def typical_offset(self, average: OffsetAverage) -> float:
        """The log of the mean exposure."""
        mean = super().typical_offset(average)
        return mean + math.log(average(lambda offset: np.exp(np.minimum(offset - mean, _MOST_LOG))))


class MatchedSites(NamedTuple):
    """Some rows' new sites, and their terms of EP's log evidence under the old ones."""

    tau: Array
    slope: Array
    log_evidence: Array


class Match(NamedTuple):
    """A site that matches the tilted moments, the tilted log integral, and the `cavity`."""

    tau: Array
    slope: Array
    log_integral: Array
    gap: Array
    spread: Array


def cavity(variance: Array, tau: Array, slope: Array) -> tuple[Array, Array]:
    """How far the mean moves, and the new variance, when a site is divided out.

    The site has curvature ``tau``, and ``slope`` at the present mean.
    """
    # A row that alone informs a flat direction would leave an infinite variance.
    spread = variance / np.maximum(1 - tau * variance, 1e-8)
    return spread * slope, spread
