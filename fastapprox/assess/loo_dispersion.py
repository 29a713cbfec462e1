"""Leave-one-out densities in which the dispersion, too, is learned without the row.

A row's density given the others is the harmonic mean, over the dispersion's posterior, of that
density at each dispersion. Here λ is the precision (1 / noise_sd², or the shape) over its value in
the objective.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import digamma, gammaln, logsumexp, ndtri, polygamma

from fastapprox._types import Array, PerRow
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.family import LeftOut, weighted
from fastapprox.glm.likelihoods.pointwise import cavity
from fastapprox.glm.objective import Regression
from fastapprox.results.posterior import Posterior

# The part of a gamma's shape or rate that is one row's is also the Pareto shape of the importance
# weights that would remove the row, so it has their usual limit.
_MOST_SHARE = 0.7
_LEAST_LEFT = 1e-6
_BINS = 12
_DRAWS = 1000
_WIDEST = 0.5  # sd of a log dispersion, beyond which no normal curve describes its likelihood
LEAST_EFFECTIVE = 0.2  # of the posterior's draws, once they are weighed to remove a row

LogDensity = Callable[[float], Array]  # each row's, at a log λ


def binned(values: Array, count: int) -> list[Array]:
    """The positions of the values in each of so many bins of equal width, but for empty ones."""
    bins = np.digitize(values, np.linspace(values.min(), values.max(), count + 1)[1:-1])
    return [np.flatnonzero(bins == each) for each in np.unique(bins)]


@dataclass(frozen=True)
class Precision(ABC):
    """The posterior of λ.

    Attributes
    ----------
    family : Dispersed
        At λ = 1.
    data_share : float
        The power of 1 / λ with which a linear predictor's variance grows: 1 where the data alone
        decide the coefficients, and 0 where the prior does.
    """

    family: Dispersed
    data_share: float

    def correction(
        self, mean: Array, variance: Array, terms: LeftOut, y: Array, part: Array
    ) -> tuple[Array, Array]:
        """What to add to ``terms.without``, and whether the row all but decides λ."""
        tau = np.where(variance > 0, terms.leverage / variance, 0.0)
        gap, spread = cavity(variance, tau, terms.slope[:, 0])

        def log_density(log_precision: float) -> Array:
            family = self.family.at(self.family.own[0] - log_precision / 2)
            scaled = spread * math.exp(-self.data_share * log_precision)
            integral = family.tilted(mean + gap, scaled, y, np.ones(len(y)))[0]
            return integral - family.constants(y, None)

        return self._removed(log_density, part)

    @abstractmethod
    def _removed(self, log_density: LogDensity, part: Array) -> tuple[Array, Array]:
        """`correction`, where ``part`` of each row's likelihood is taken out of the posterior."""


@dataclass(frozen=True)
class _Conjugate(Precision):
    """Where λ multiplies the loss: a gamma distribution, which reaches as far as an outlier needs.

    A row's log density is then near a constant plus β log λ - γ λ, and dividing that out leaves
    another gamma distribution. For a linear model under a flat prior this is exact, and gives
    Student's t of the externally studentised residual.
    """

    shape: float
    rate: float

    def _removed(self, log_density: LogDensity, part: Array) -> tuple[Array, Array]:
        step = min(self.shape**-0.5, 1.0)
        below, here, above = map(log_density, (-step, 0.0, step))
        gamma = (2 * here - below - above) / (2 * math.cosh(step) - 2)
        beta = ((above - below) / 2 + gamma * math.sinh(step)) / step

        def log_moment(power: Array) -> Array:
            """Of the row's density over that at λ = 1, but for a constant."""
            shape = np.maximum(self.shape + power * beta, _LEAST_LEFT)
            rate = np.maximum(self.rate + power * gamma, _LEAST_LEFT)
            return power * gamma + gammaln(shape) - shape * np.log(rate)

        share = part * np.maximum(beta / self.shape, gamma / self.rate)
        return log_moment(1 - part) - log_moment(-part), share > _MOST_SHARE


@dataclass(frozen=True)
class _Histogram(Precision):
    """For any other family: the draws of log λ, in bins."""

    centres: Array
    shares: Array

    def _removed(self, log_density: LogDensity, part: Array) -> tuple[Array, Array]:
        gains = np.array([log_density(centre) for centre in self.centres]) - log_density(0.0)

        def log_moment(power: Array) -> Array:
            return logsumexp(power * gains, axis=0, b=self.shares[:, None])

        effective = np.exp(2 * log_moment(-part) - log_moment(-2 * part))
        return log_moment(1 - part) - log_moment(-part), effective < LEAST_EFFECTIVE


def learned_precision(
    objective: Regression, post: Posterior, variances: PerRow
) -> Precision | None:
    """None unless the fit learned a dispersion."""
    likelihood = objective.likelihood
    if not likelihood.dispersion:
        return None
    family = likelihood.dispersed
    if post.hyper.sd[-1]:
        draws = likelihood.dispersion.unconstrained(post.hyper._draws._points[-1])
    else:  # a point estimate, whose error follows from the information in a typical row
        share = family.typical_share(likelihood.share[0])
        sd = min((2 * likelihood.total) ** -0.5 / share, _WIDEST)
        draws = family.own[0] + sd * ndtri((np.arange(_DRAWS) + 0.5) / _DRAWS)
    logs = -2 * (draws - family.own[0])
    if not family.scales_loss:
        bins = binned(logs, _BINS)
        centres = np.array([logs[members].mean() for members in bins])
        shares = np.array([len(members) for members in bins]) / len(logs)
        return _Histogram(family, 0.0, centres, shares)

    # The rows' summed leverage counts the coefficients that they decide.
    total = objective.rows.sum(lambda v, w: weighted(v, w).sum(), variances, likelihood.frequencies)
    data_share = min(family.loss_scale * float(total) / post.dim, 1.0)
    if freedom := post._predictor.freedom:
        shape = freedom / 2
        rate = shape * family.loss_scale * post.hyper.mode[-1] ** 2
    else:
        shape = _gamma_shape(float(logs.var()))
        rate = math.exp(digamma(shape) - logs.mean())
    return _Conjugate(family, data_share, shape, rate)


def _gamma_shape(variance: float) -> float:
    """That of the gamma distribution whose log has this variance, by Newton's method."""
    shape = 0.5 + 1 / variance
    for _ in range(5):  # on the reciprocal of the trigamma function, which is nearly linear
        trigamma = polygamma(1, shape)
        shape += trigamma * (1 - trigamma / variance) / polygamma(2, shape)
    return float(shape)
