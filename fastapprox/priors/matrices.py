"""The fixed matrices Sₖ of a prior whose precision is Σ wₖ Sₖ."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.pattern import Entries, Pattern, pattern_of_entries
from fastapprox.gaussian.sparse import Sparse
from fastapprox.gaussian.split import Split


@dataclass(frozen=True, eq=False, kw_only=True)
class WeightedSum(Sparse):
    """It lists an entry even where a weight is zero, so that one pattern serves a whole search."""

    lower: Entries

    def sparse(self) -> Entries:
        """The entries of its lower triangle."""
        return self.lower


@dataclass(frozen=True, eq=False)
class Matrices:
    """``count`` symmetric matrices with ``size`` rows each.

    Attributes
    ----------
    count, size : int
    lower : Entries
        Those of all their lower triangles.
    owners : ndarray
        The matrix to which each entry belongs.
    """

    count: int
    size: int
    lower: Entries
    owners: Array

    @cached
    def _pattern(self) -> Pattern:
        return pattern_of_entries(self.size, self.lower)

    def entries(self, weights: Array) -> Entries:
        """The lower triangle of Σ wₖ Sₖ."""
        return self.lower._replace(values=weights[self.owners] * self.lower.values)

    def weighted(self, weights: Array) -> Sparse:
        """That sum, which is factored on first need."""
        pattern = self._pattern
        lower = self.entries(weights)
        split = Split.plain(lower, np.zeros((self.size, 0)))
        form = Sparse.from_gram(pattern, np.zeros(pattern.length), split, None)
        return WeightedSum(pattern, form.values, form.thin, form.apart, None, lower=lower)

    @cached
    def _stacked(self) -> Any:
        from scipy.sparse import csr_array

        i, j, values = self.lower
        off = i != j
        first = self.owners * self.size
        places = np.append(first + i, (first + j)[off]), np.append(j, i[off])
        shape = self.count * self.size, self.size
        return csr_array((np.append(values, values[off]), places), shape=shape)

    def times(self, V: Array) -> Array:
        """Sₖ V for each k, on a new first axis."""
        return (self._stacked @ V.reshape(self.size, -1)).reshape(self.count, *V.shape)

    def traces(self, entries: Array) -> Array:
        """Each tr(Sₖ A), for the symmetric A that has these values at the places of ``lower``."""
        i, j, values = self.lower
        return np.bincount(self.owners, np.where(i == j, 1, 2) * values * entries, self.count)
