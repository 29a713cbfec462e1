"""Coefficients whose prior is known, and correlated."""

from dataclasses import dataclass

from fastapprox._types import Array
from fastapprox.gaussian.form import Precision
from fastapprox.priors.terms import PriorTerm


@dataclass(frozen=True, eq=False)
class FixedCorrelated(PriorTerm):
    """Coefficients with a known mean, and the known precision ``block``."""

    mean: Array
    block: Precision

    @property
    def means(self) -> Array:
        """Its coefficients' means."""
        return self.mean

    def precision(self, values: Array) -> Precision:
        """Its precision."""
        return self.block
