"""The prior of a curve's unknown noise sd: uniform on its log, or an earlier fit's posterior."""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array

# The uniform prior's length: all the sizes that float64 can tell from zero beside y.
_LOG_RANGE = -math.log(np.finfo(float).eps)


class NoisePrior(NamedTuple):
    """Conjugate: as if earlier residuals had these degrees of freedom and this sum of squares."""

    degrees: float = 0.0
    squares: float = 0.0

    @classmethod
    def like(cls, draws: Array) -> "NoisePrior":
        """With these sds' mean precision, and the variance of their log, 1 / (2 (degrees - 1))."""
        degrees = 1 + 0.5 / float(np.log(draws).var())
        return cls(degrees, degrees / float(np.mean(draws**-2.0)))

    @property
    def log_normaliser(self) -> float:
        """Of the log sd's density, which is proportional to exp(-squares / 2 sd²) / sd^degrees."""
        if not self.degrees:
            return -math.log(_LOG_RANGE)
        half = self.degrees / 2
        return math.log(2) + half * math.log(self.squares / 2) - math.lgamma(half)

    def log_density(self, sd: float) -> float:
        """Of the log sd."""
        return self.log_normaliser - self.degrees * math.log(sd) - self.squares / (2 * sd**2)

    def distance(self, sd: float) -> float:
        """How many of its own sds the log of this one lies from the prior's mode."""
        if not self.degrees:
            return 0.0
        return abs(math.log(sd**2 * self.degrees / self.squares)) * math.sqrt(self.degrees / 2)
