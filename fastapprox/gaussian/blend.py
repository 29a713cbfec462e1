"""A weighted average of two precisions."""

import math
from dataclasses import dataclass

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.form import Precision


@dataclass(frozen=True, eq=False)
class Blend(Precision):
    """P = keep × own + (1 - keep) × other, to serve as the prior inside an implicit form."""

    own: Precision
    other: Precision
    keep: float

    @property
    def dim(self) -> int:
        """Number of coefficients."""
        return self.own.dim

    @property
    def log_det(self) -> float:
        """Unknown: the form that holds this estimates its own."""
        return math.nan

    def times(self, V: Array) -> Array:
        """P V."""
        return self.keep * self.own.times(V) + (1 - self.keep) * self.other.times(V)

    def variances(self) -> Array:
        """An upper bound on the diagonal of Σ, which is all that conjugate gradients need."""
        return self.own.variances() / self.keep if self.keep else np.full(self.dim, np.inf)

    def precision_diagonal(self) -> Array:
        """The diagonal of P."""
        own = self.own.precision_diagonal()
        other = self.other.precision_diagonal()
        return self.keep * own + (1 - self.keep) * other

    def noise(self, rng: np.random.Generator, k: int) -> Array:
        """``k`` draws of mean zero whose covariance is P."""
        own = self.own.noise(rng, k)
        other = self.other.noise(rng, k)
        return math.sqrt(self.keep) * own + math.sqrt(1 - self.keep) * other
