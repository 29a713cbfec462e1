"""Logistic regression."""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.families.binary import BinaryModel
from fastapprox.glm.likelihoods.pointwise import Pointwise
from fastapprox.inference.noise import BINARY
from fastapprox.kernels.families.logistic import logistic, logistic_derivatives
from fastapprox.kernels.link import Link


class LogisticFamily(Pointwise):
    """P(y = 1) = 1 / (1 + exp(-η))."""

    name = "Logistic"
    ratio_name = "odds ratio"
    link = Link(logistic, logistic_derivatives)
    noise = BINARY

    def response(self, eta: Array) -> Array:
        """The sigmoid, which is the loss's slope at y = 0."""
        return self.terms(eta.ravel(), np.zeros(eta.size))[1].reshape(eta.shape)

    def predictive(self, mean: Array, variance: Array) -> Array:
        """The expected sigmoid, by quadrature of the rarer outcome so that it stays in [0, 1]."""
        rarer = self.expected(-np.abs(mean), variance, np.zeros(len(mean)))[1]
        return np.where(mean > 0, 1 - rarer, rarer)

    def predictor_for(self, share: float, weight: float) -> float:
        """Log odds, with half an observation added to each side."""
        return math.log((share * weight + 0.5) / ((1 - share) * weight + 0.5))


class Logistic(BinaryModel):
    """Logistic regression. Coefficients are on the scale of ``X``, intercept first.

    Parameters
    ----------
    X : array_like, memory map, sparse matrix, data frame or Dask array of shape (n, d)
        It may not be copied, so leave it unchanged while the model is in use.
    y : array_like of shape (n,)
        Two labels; or with ``trials``, counts of successes.
    prior : Normal, Flat, LearnedNormal or Gaussian, optional
        On the slopes; a Gaussian, so any posterior, covers the intercept too. The default is weakly
        informative: normal, with an sd near 2.5 over each column's scale that narrows with many
        columns and widens with many rows. It allows for products and nearly collinear columns.
    intercept : bool
    intercept_prior : Normal or Flat, optional
        On the linear predictor at the column means. By default ``Normal(0, 10)``, or flat if
        ``prior`` is.
    weights : array_like of shape (n,), optional
        Frequencies: weight 3 equals the row three times.
    offset : array_like of shape (n,), optional
        Added to the linear predictor.
    trials : array_like of shape (n,), optional
        Like ``weights`` and ``offset``, it may be a scalar or name a column of a frame.
    classes : sequence, optional
        The two labels; the last is the one whose probability is modelled. By default, sorted,
        or in the order of an ordered categorical.
    group_prior : GroupPrior or Flat, optional
        On the sds and correlations of a formula's group effects. By default
        ``GroupPrior(autoscale=True)``, or flat if ``prior`` is.
    """

    _family = LogisticFamily
