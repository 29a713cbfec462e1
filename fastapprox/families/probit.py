"""Probit regression."""

from statistics import NormalDist

import numpy as np

from fastapprox._types import Array
from fastapprox.families.binary import BinaryModel
from fastapprox.glm.likelihoods.pointwise import Pointwise
from fastapprox.inference.noise import BINARY
from fastapprox.kernels.families.probit import probit, probit_derivatives
from fastapprox.kernels.link import Link


class ProbitFamily(Pointwise):
    """P(y = 1) = Φ(η)."""

    name = "Probit"
    ratio_remarks = ("A probit model's exp(mean) is not an odds ratio.",)
    link = Link(probit, probit_derivatives)
    noise = BINARY

    def response(self, eta: Array) -> Array:
        """The normal distribution function, from the loss at y = 1."""
        return np.exp(-self.terms(eta.ravel(), np.ones(eta.size))[0]).reshape(eta.shape)

    def predictive(self, mean: Array, variance: Array) -> Array:
        """In closed form."""
        return self.response(mean / np.sqrt(1 + variance))

    def predictor_for(self, share: float, weight: float) -> float:
        """The normal quantile, with half an observation added to each side."""
        return NormalDist().inv_cdf(min((share * weight + 0.5) / (weight + 1), 1 - 1e-15))


class Probit(BinaryModel):
    """Probit regression.

    Parameters
    ----------
    X, y, prior, intercept, intercept_prior, weights, offset, trials, classes, group_prior
        As for `Logistic`.
    """

    _family = ProbitFamily
