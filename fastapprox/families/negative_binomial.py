"""Negative binomial regression."""

import math
from typing import Any

import numpy as np
from scipy.special import expit

from fastapprox._types import Array
from fastapprox.design.rows import Rows
from fastapprox.families.dispersed import ShapeModel
from fastapprox.families.responses import RATES, by_count, read_counts
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.likelihoods.pointwise import LogLink
from fastapprox.inference.noise import NEGATIVE_BINOMIAL
from fastapprox.kernels.families.negative_binomial import (
    negative_binomial,
    negative_binomial_constant,
    negative_binomial_derivatives,
)
from fastapprox.kernels.link import Link
from fastapprox.priors.dispersion import Dispersion

_POISSON = (
    "The counts show no overdispersion, so {} runs to infinity and this is the Poisson fit. "
    "fa.Poisson gives it directly."
)


class NegativeBinomialFamily(LogLink, Dispersed):
    """E[y] = exp(η), with the variance μ + μ² / shape."""

    name = "NegativeBinomial"
    noise = NEGATIVE_BINOMIAL
    ratio_name = "rate ratio"
    exponent = -2.0
    link = Link(
        negative_binomial, negative_binomial_derivatives, own=1, constant=negative_binomial_constant
    )

    def constants(self, y: Array, trials: Any) -> Array:
        """From a table, where the counts are small."""
        return by_count(lambda counts: self.constant_terms(counts)[0], y)

    def merged(self, y: Array, frequency: Array | None) -> Array:
        """How often each count occurs."""
        if y.max(initial=0) < 30 * len(y):
            places = y.astype(np.intp)
            counts = np.arange(y.max() + 1)
        else:
            counts, places = np.unique(y, return_inverse=True)
        totals = np.bincount(places, frequency)
        return np.array([counts[totals > 0], totals[totals > 0]])

    def noise_share(self, eta: Array) -> Array:
        """μ / (μ + shape)."""
        return expit(eta + 2 * self.own[0])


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
        exponent = NegativeBinomialFamily.exponent
        return Dispersion(
            "shape", math.log(0.7), *limits, 1.0, exponent=exponent, vanishing=_POISSON
        )
