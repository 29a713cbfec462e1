"""The spike-and-slab term of a prior, and EP's Gaussian site for each of its coefficients.

A site is exp(-λ w² / 2 - s w), held as the row (λ, s). With a cavity exp(-a w² / 2 + b w), the slab
N(0, σ²) has the posterior N(b v, v) for v = 1 / (a + 1 / σ²), and against the spike at zero it has
the Bayes factor √(v / σ²) exp(b² v / 2) (Hernández-Lobato, Hernández-Lobato and Suárez, 2015).
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.priors.terms import PriorTerm

# A site that asks for a negative precision gets this much of the slab's, and matches the mean only.
_LEAST_PRECISION = 0.1


class Matched(NamedTuple):
    """New sites, each coefficient's probability of the slab, and what they add to the evidence."""

    sites: Array
    inclusion: Array
    log_evidence: float


@dataclass(frozen=True, eq=False)
class Spiked(PriorTerm):
    """Independent coefficients that are N(0, ``slab``²) with ``probability``, and else zero."""

    probability: Array
    slab: Array

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds. The Gaussian that has them is where EP begins."""
        return np.sqrt(self.probability) * self.slab

    @property
    def first_sites(self) -> Array:
        """The sites of that Gaussian."""
        return np.outer(self.sds(np.empty(0)) ** -2, [1, 0])

    def matched(self, sites: Array, mean: Array, variance: Array) -> Matched:
        """EP's update, from the marginals of a posterior that has ``sites`` for this prior."""
        precision, slope = sites.T
        slab = self.slab**-2
        a = np.maximum(1 / variance - precision, 0)
        b = mean / variance + slope
        v = 1 / (a + slab)
        log_slab = np.log(self.probability) + (np.log(v * slab) + b * b * v) / 2
        log_integral = np.logaddexp(log_slab, log_spike := np.log1p(-self.probability))
        inclusion, exclusion = np.exp([log_slab, log_spike] - log_integral)
        tilted = inclusion * v * (1 + exclusion * b * b * v)
        new = np.maximum(1 / tilted - a, _LEAST_PRECISION * slab)
        # In the evidence, the prior takes the place of the normalised site beside each cavity.
        by_site = np.log(precision * variance) + mean**2 / variance - slope**2 / precision
        return Matched(
            np.stack([new, b - inclusion * b * v * (a + new)], 1),
            inclusion,
            float(np.sum(log_integral - by_site / 2)),
        )
