"""Families whose spread has a parameter of its own."""

from abc import abstractmethod
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.family import weighted
from fastapprox.glm.pointwise import Pointwise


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

    def across(
        self, eta: Array, y: Any, frequency: Any, offset: Any, dispersions: Array
    ) -> tuple[Array, Array]:
        """Sums for each of some dispersions, and each row's change in slope from first to last.

        The sums, on the first axis, are of the whole loss, the curvature and `noise_share` squared.
        """
        sums, slopes, last = [], [], None
        for dispersion in dispersions.tolist():
            (z, shift), power = self.standardised(y, offset, dispersion), self.power(dispersion)
            if z is not last:  # where only the power changes, the kernel runs once
                at = eta if shift is None else eta + shift
                terms, last = self.terms(at, z), z
                loss, _, curvature = weighted(terms, frequency).sum(1)
                shares = np.broadcast_to(self.noise_share(at) ** 2, y.shape)
            constant, squares = (
                weighted(each, frequency).sum() for each in (self.constants(z, power), shares)
            )
            sums.append([power * loss + constant, power * curvature, squares])
            slopes.append((power, terms[1]))
        return np.transpose(sums), np.multiply(*slopes[-1]) - np.multiply(*slopes[0])
