"""A precision as sparse entries plus a term of low rank, which is how centring leaves it."""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.pattern import Entries

_MOST_SHEARED = 2**24  # entries that a shear may add


class Split(NamedTuple):
    """P = A + V Vᵀ + N diag(weights) Nᵀ, which is positive definite without its last term.

    Attributes
    ----------
    entries : Entries
        A.
    thin : ndarray of shape (dim, k)
        V, which the factor takes in.
    outside : ndarray of shape (dim, rank)
        N, which is left to correct the inverse.
    weights : ndarray of shape (rank,)
    """

    entries: Entries
    thin: Array
    outside: Array
    weights: Array

    @classmethod
    def plain(cls, entries: Entries, thin: Array) -> "Split":
        """With no last term."""
        return cls(entries, thin, thin[:, :0], np.zeros(0))

    def plus(self, outside: Array, weights: Array) -> "Split":
        """With more of the last term."""
        return self._replace(
            outside=np.c_[self.outside, outside], weights=np.r_[self.weights, weights]
        )

    def sheared(self, *shifts: Array | None) -> "Split | None":
        """Where each intercept is θ₀ - (the sum of ``shifts``) · slopes; None if that fills A.

        Its last term must be empty.
        """
        given = [shift for shift in shifts if shift is not None]
        if not given:
            return self
        moved = np.concatenate([[0.0], sum(given[1:], given[0])])
        if len(given) > 1:  # shifts that should cancel must do so exactly
            moved[1:] *= np.abs(moved[1:]) > 1e-15 * sum(map(np.abs, given))
        if not moved.any():
            return self
        i, j, values = self.entries
        dim, rank = self.thin.shape
        p = len(moved)
        thin = self.thin + _each(moved, self.thin[::p]) if rank else self.thin
        first = np.zeros(dim, bool)
        first[::p] = True
        own = np.flatnonzero(first[i] | first[j])
        if not (first[i[own]] & first[j[own]]).all():
            entries = self.entries
            for intercept in range(0, dim, p):
                if (sheared := _shear(entries, intercept, moved)) is None:
                    return None
                entries = sheared
            return Split.plain(entries, thin)
        # Intercepts that are independent of the slopes go from A to V.
        corner = np.zeros((dim // p,) * 2)
        values = values.copy()
        moved[0] = 1
        for a, b, value in zip(i[own] // p, j[own] // p, values[own], strict=True):
            corner[max(a, b), min(a, b)] += value
        values[own] = 0
        if corner.any():
            thin = np.concatenate([thin, _each(moved, np.linalg.cholesky(corner))], axis=1)
        return Split.plain(Entries(i, j, values), thin)


def _each(vector: Array, factors: Array) -> Array:
    """The vector's outer product with each row of ``factors``, one below the other."""
    return (vector[:, None] * factors[:, None]).reshape(len(vector) * len(factors), -1)


def _shear(entries: Entries, intercept: int, moved: Array) -> Entries | None:
    """A + e cᵀ + c eᵀ, where e is the move and c is the intercept's column plus A₀₀ e / 2."""
    i, j, values = entries
    which = np.flatnonzero(moved)
    own = np.flatnonzero((i == intercept) | (j == intercept))
    if len(which) * (len(own) + len(which)) > _MOST_SHEARED:
        return None
    others = i[own] + j[own] - intercept
    column = values[own]
    column = np.r_[column, column[others == intercept].sum() * moved[which] / 2]
    others = np.r_[others, intercept + which]
    a = np.repeat(intercept + which, len(others))
    b = np.tile(others, len(which))
    added = np.outer(moved[which], column).ravel() * (1 + (a == b))
    return Entries(np.r_[i, a], np.r_[j, b], np.r_[values, added])
