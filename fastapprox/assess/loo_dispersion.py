"""Leave-one-out densities in which the dispersion, too, is learned without the row.

Let λ be the precision (1 / noise_sd², or the shape) over its value in the fit. Its posterior is
taken as a gamma distribution, and a row's log predictive density as a constant plus β log λ - γ λ.
Dividing the row out then leaves another gamma distribution. For a linear model under a flat prior
both forms are exact, and the result is Student's t of the externally studentised residual.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import digamma, gammaln, polygamma

from fastapprox._types import Array, PerRow
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.likelihoods.pointwise import cavity
from fastapprox.glm.objective import Regression
from fastapprox.results.posterior import Posterior

# The part of the gamma's shape or rate that is one row's is also the Pareto shape of the importance
# weights that would remove the row, so it has their usual limit.
_MOST_SHARE = 0.7
_LEAST_LEFT = 1e-6


class Precision(NamedTuple):
    """The gamma posterior of λ.

    Attributes
    ----------
    family : Dispersed
        At λ = 1.
    shape, rate : float
    data_share : float
        The power of 1 / λ with which a linear predictor's variance grows: 1 where the data alone
        decide the coefficients, and 0 where the prior does.
    """

    family: Dispersed
    shape: float
    rate: float
    data_share: float

    @classmethod
    def of(cls, objective: Regression, post: Posterior, variances: PerRow) -> "Precision | None":
        """None unless the fit learned a dispersion, and knows how well."""
        likelihood = objective.likelihood
        if not likelihood.dispersion:
            return None
        family = likelihood.dispersed
        draws = likelihood.dispersion.unconstrained(post.hyper._draws._points[-1])
        logs = -2 * (draws - family.own[0])
        if freedom := post._predictor.freedom:
            shape = freedom / 2
            rate = shape * (post.hyper.mode[-1] / math.exp(family.own[0])) ** 2
        elif np.ptp(logs):
            shape = _shape(float(logs.var()))
            rate = math.exp(digamma(shape) - logs.mean())
        else:
            return None
        data_share = 0.0
        if family.scales_loss:  # the rows' summed leverage counts the coefficients that they decide
            total = objective.rows.sum(
                lambda v, w: weighted(v, w).sum(), variances, likelihood.frequencies
            )
            data_share = min(family.loss_scale * float(total) / post.dim, 1.0)
        return cls(family, shape, rate, data_share)

    def correction(
        self, mean: Array, variance: Array, tau: Array, slope: Array, y: Array, part: Array
    ) -> tuple[Array, Array]:
        """What to add to each row's log density, and whether the row all but decides λ.

        The row's site has the curvature ``tau`` and this ``slope``, and ``part`` of it is left out.
        """
        gap, spread = cavity(variance, tau, slope)
        step = min(self.shape**-0.5, 1.0)

        def log_density(log_precision: float) -> Array:
            family = self.family.at(self.family.own[0] - log_precision / 2)
            scaled = spread * math.exp(-self.data_share * log_precision)
            integral = family.tilted(mean + gap, scaled, y, np.ones(len(y)))[0]
            return integral - family.constants(y, None)

        below, here, above = map(log_density, (-step, 0.0, step))
        gamma = (2 * here - below - above) / (2 * math.cosh(step) - 2)
        beta = ((above - below) / 2 + gamma * math.sinh(step)) / step

        def log_moment(power: Array) -> Array:
            """Of the row's density over that at λ = 1."""
            shape = np.maximum(self.shape + power * beta, _LEAST_LEFT)
            rate = np.maximum(self.rate + power * gamma, _LEAST_LEFT)
            whole = gammaln(self.shape) - self.shape * math.log(self.rate)
            return power * gamma + gammaln(shape) - shape * np.log(rate) - whole

        share = part * np.maximum(beta / self.shape, gamma / self.rate)
        return log_moment(1 - part) - log_moment(-part), share > _MOST_SHARE


def _shape(variance: float) -> float:
    """That of the gamma distribution whose log has this variance, by Newton's method."""
    shape = 0.5 + 1 / variance
    for _ in range(5):  # on the reciprocal of the trigamma function, which is nearly linear
        trigamma = polygamma(1, shape)
        shape += trigamma * (1 - trigamma / variance) / polygamma(2, shape)
    return float(shape)
