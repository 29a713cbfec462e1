"""Negative binomial regression."""

import math
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.rows import Rows
from fastapprox.families.dispersed import ShapeModel, stirling_error
from fastapprox.families.responses import RATES, by_count, read_counts
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.likelihoods.pointwise import LogLink
from fastapprox.inference.noise import NEGATIVE_BINOMIAL
from fastapprox.kernels.families.negative_binomial import negative_binomial
from fastapprox.kernels.link import Link
from fastapprox.priors.dispersion import Dispersion

_POISSON = (
    "The counts show no overdispersion, so {} runs to infinity and this is the Poisson fit. "
    "fa.Poisson gives it directly."
)


def _log_ways(counts: Array, shape: Any) -> Array:
    """The log of Γ(count + shape) / (Γ(shape) count!), with the large terms cancelled by hand."""
    from scipy.special import xlog1py

    rising = (shape - 0.5) * np.log1p(counts / shape) + xlog1py(counts, (shape - 1) / (counts + 1))
    errors = stirling_error(counts + shape) - stirling_error(shape) - stirling_error(counts + 1)
    return rising + errors + 1 - (LOG_2PI + np.log1p(counts)) / 2


class NegativeBinomialFamily(LogLink, Dispersed):
    """E[y] = exp(η). The kernel takes the count and its mean over the shape."""

    name = "NegativeBinomial"
    noise = NEGATIVE_BINOMIAL
    ratio_name = "rate ratio"
    link = Link(negative_binomial)

    def standardised(self, y: Any, offset: Any, dispersion: Any) -> tuple[Any, Any]:
        """Both over the shape."""
        return y / dispersion, (np.zeros_like(y) if offset is None else offset) - np.log(dispersion)

    def constants(self, y: Array, power: Any) -> Array:
        """Minus the log of the number of ways."""
        shape = float(np.max(power, initial=0))  # which all rows share
        return -by_count(lambda counts: _log_ways(counts, shape), np.rint(y * shape))

    def summed_constants(self, y: Array, frequency: Array | None, dispersions: Array) -> Array:
        """From how often each count occurs, where they are few."""
        if y.max() < 30 * len(y):
            tally = np.bincount(y.astype(np.intp), frequency)
            y, frequency = np.flatnonzero(tally).astype(float), tally[tally != 0]
        return -weighted(_log_ways(y, dispersions[:, None]), frequency).sum(1)

    def noise_share(self, eta: Array) -> Array:
        """μ / (μ + shape)."""
        return self.terms(eta, np.zeros(len(eta)))[1]


class NegativeBinomial(ShapeModel):
    """Regression of overdispersed counts, with a log link. The variance is μ + μ² / shape.

    Parameters
    ----------
    X, y, prior, intercept, intercept_prior, weights, offset, group_prior
        As for `Poisson`.
    shape : float, optional
        By default it is learned, with 1 / √shape exponential of mean 1, or flat if ``prior`` is.
    """

    _family = NegativeBinomialFamily

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        return Outcome(read_counts(y, "y", rows, RATES))

    def _dispersion(self, likelihood: Likelihood) -> Dispersion:
        # At the floor, the dispersion adds a ten-thousandth to the largest count's variance.
        largest = float(likelihood.rows.max(lambda y: y, likelihood.data.y))
        limits = math.log(1e-4 / (1 + largest)) / 2, math.log(1e3)
        return Dispersion("shape", math.log(0.7), *limits, 1.0, exponent=-2, vanishing=_POISSON)
