"""A likelihood's dispersion as a hyperparameter."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.priors.hyperparameters import Hyperparameter, Scale


@dataclass(frozen=True)
class Dispersion(Scale):
    """The log of the noise's sd, or of its coefficient of variation, which is 1 / √shape.

    Attributes
    ----------
    exponent : float
        The power of that sd which users see.
    vanishing : str
        What it means to end at the floor.
    essential : bool
        Whether there is no fit without some dispersion.
    """

    exponent: float = 1.0
    vanishing: str = ""
    essential: bool = False

    def natural(self, values: Any) -> Any:
        """On the scale that users see. Nothing changes below the floor, so that stands for all."""
        return np.exp(self.exponent * np.maximum(values, self.low))

    def unconstrained(self, natural: Array) -> Array:
        """The inverse of `natural`."""
        return np.log(natural) / self.exponent

    def at_limit(self, upper: bool) -> str:
        """What it means to end on a limit, with {} for its name."""
        if upper:
            return "{} ended at its limit, since y is far from all that the prior lets it be."
        return self.vanishing


@dataclass(frozen=True)
class CarriedDispersion(Dispersion):
    """Its prior is an earlier fit's posterior: normal about ``start``, with the sd ``prior``."""

    def log_prior(self, value: Any) -> tuple[Any, Any, Any]:
        """The log density, its slope, and minus its second derivative."""
        assert self.prior is not None
        z = (value - self.start) / self.prior
        constant = math.log(self.prior) + LOG_2PI / 2
        return -z * z / 2 - constant, -z / self.prior, np.full_like(z, self.prior**-2)


def integrable(hyperparameter: Hyperparameter) -> bool:
    """Whether its posterior is proper: it has a prior, or the likelihood vanishes at both ends."""
    essential = isinstance(hyperparameter, Dispersion) and hyperparameter.essential
    return essential or hyperparameter.prior is not None
