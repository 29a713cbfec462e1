"""The logistic likelihood."""

import math
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.elementary import exp, log1p
from fastapprox.kernels.families.base import Family
from fastapprox.kernels.link import Link
from fastapprox.kernels.simd import where


def logistic(eta: Any, y: Any) -> tuple[Any, Any, Any]:
    """One exp(-|η|) serves all three terms, and none subtracts nearly equal numbers."""
    tail = exp(-abs(eta))
    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    positive = eta > 0.0
    against = where(positive, 1.0 - y, y)
    slope = against - rarer
    return log1p(tail) + against * abs(eta), where(positive, slope, -slope), rarer * likelier


class LogisticFamily(Family):
    """P(y = 1) = 1 / (1 + exp(-η))."""

    link = Link(logistic)

    def response(self, eta: Array) -> Array:
        """The sigmoid, which is the loss's slope at y = 0."""
        return self.terms(eta.ravel(), np.zeros(eta.size))[1].reshape(eta.shape)

    def predictive(self, mean: Array, variance: Array) -> Array:
        """The expected sigmoid, by quadrature of the rarer outcome so that it stays in [0, 1]."""
        rarer = self.expected(-np.abs(mean), variance, np.zeros(len(mean)))[1]
        return np.where(mean > 0, 1 - rarer, rarer)

    def predictor_for(self, share: float, mass: float) -> float:
        """Log odds, with half an observation added to each side."""
        return math.log((share * mass + 0.5) / ((1 - share) * mass + 0.5))
