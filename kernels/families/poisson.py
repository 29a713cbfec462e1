"""The Poisson likelihood with a log link."""

import math
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.elementary import exp
from fastapprox.kernels.families.base import Family
from fastapprox.kernels.link import Link


def poisson(eta: Any, y: Any) -> tuple[Any, Any, Any]:
    """The loss without log y!."""
    rate = exp(eta)
    return rate - y * eta, rate - y, rate


class PoissonFamily(Family):
    """E[y] = exp(η)."""

    link = Link(poisson)

    def response(self, eta: Array) -> Array:
        """The rate."""
        return np.exp(eta)

    def predictive(self, mean: Array, variance: Array) -> Array:
        """The mean of a log-normal."""
        return np.exp(mean + variance / 2)

    def predictor_for(self, share: float, mass: float) -> float:
        """Log rate, with half an event added."""
        return math.log(share + 0.5 / mass)

    def expected(self, mean: Array, variance: Array, y: Array) -> Array:
        """In closed form: the terms at η + variance / 2, less that shift's effect on yη."""
        out = self.terms(mean + variance / 2, y)
        out[0] += y * variance / 2
        return out
