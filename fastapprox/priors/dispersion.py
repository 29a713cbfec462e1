"""A likelihood's dispersion as a hyperparameter."""

from typing import Any

import numpy as np

from fastapprox._immutable import immutable
from fastapprox._types import Array
from fastapprox.priors.hyperparameters import Hyperparameter, Scale


@immutable()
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

    floor_stands_for_zero = False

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


def integrable(hyperparameter: Hyperparameter) -> bool:
    """Whether its posterior is proper: it has a prior, or the likelihood vanishes at both ends."""
    essential = isinstance(hyperparameter, Dispersion) and hyperparameter.essential
    return essential or hyperparameter.prior is not None
