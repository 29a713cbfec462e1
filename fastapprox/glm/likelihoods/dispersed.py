"""Families whose spread has a parameter of its own."""

from abc import abstractmethod
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.likelihoods.pointwise import Pointwise


class Dispersed(Pointwise):
    """A dispersion only changes what the kernel is given: a row's y, power and offset.

    The power takes the place of a binomial row's trials. So all that serves a `Pointwise` family
    serves this one, once the dispersion has a value.
    """

    def __init__(self, dispersion: float | None = None) -> None:
        self.dispersion = dispersion

    def power(self, dispersion: Any) -> Any:
        """What multiplies the kernel's loss."""
        return dispersion

    def standardised(self, y: Any, offset: Any, dispersion: Any) -> tuple[Any, Any]:
        """The kernel's ``y`` and offset."""
        return y, offset

    @abstractmethod
    def constants(self, y: Array, power: Any) -> Array:
        """What the kernel's loss leaves out, from the kernel's ``y``."""

    def noise_share(self, eta: Array) -> Any:
        """The part of each row's variance that is the dispersion's, from the kernel's η."""
        return 1.0

    def summed_constants(self, y: Array, frequency: Array | None, dispersions: Array) -> Array:
        """The rows' total of `constants` at each dispersion, from the observed ``y``."""
        powers = self.power(dispersions)[:, None]
        return weighted(self.constants(y, powers), frequency).sum(1)

    def typical_share(self, mean: float, dispersion: float) -> float:
        """`noise_share` in a row with this mean."""
        _, shift = self.standardised(np.zeros(1), np.zeros(1), dispersion)
        return float(np.min(self.noise_share(self.predictor_for(mean, 1e3) + shift)))
