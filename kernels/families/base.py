"""What a likelihood with one linear predictor must supply."""

from abc import ABC, abstractmethod
from typing import ClassVar

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels import quadrature
from fastapprox.kernels.link import Link, pointwise
from fastapprox.kernels.runtime.jit import frozen


class Family(ABC):
    """A log-concave likelihood in one linear predictor η.

    The loss leaves out terms that are free of η. Where ``y`` is a share of successes, it is the
    loss of one trial.
    """

    link: ClassVar[Link]

    @abstractmethod
    def response(self, eta: Array) -> Array:
        """E[y] given η, which must increase with η."""

    @abstractmethod
    def predictive(self, mean: Array, variance: Array) -> Array:
        """E[y] over a Gaussian η."""

    @abstractmethod
    def predictor_for(self, share: float, mass: float) -> float:
        """A finite η whose response is near ``share``, the mean of ``mass`` observations."""

    def terms(self, eta: Array, y: Array) -> Array:
        """Each row's loss and its two derivatives, of shape (3, n)."""
        out = np.empty((3, len(eta)))
        pointwise(self.link.address, frozen(eta), frozen(y), out)
        return out

    def expected(self, mean: Array, variance: Array, y: Array) -> Array:
        """Expectations of `terms` over a Gaussian η."""
        return quadrature.expected(self.link.address, mean, variance, y)

    def tilted(self, mean: Array, variance: Array, y: Array, power: Array) -> Array:
        """Match a Gaussian to N(η) exp(-power × loss); see `quadrature.tilted`."""
        return quadrature.tilted(self.link.address, mean, variance, y, power)
