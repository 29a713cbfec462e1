"""A precision as sparse entries plus a term of low rank, which is how centring leaves it."""

from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.pattern import Entries

_MOST_SHEARED = 2**24  # entries that a shear may add


class Split(NamedTuple):
    """P = A + V Vᵀ, where A has ``entries`` and V is ``thin``, of shape (dim, k)."""

    entries: Entries
    thin: Array

    @classmethod
    def of(cls, lower: Any) -> "Split":
        """From the lower triangle as a SciPy sparse array."""
        listed = lower.tocoo(copy=False)
        entries = Entries(listed.row.astype(np.int64), listed.col.astype(np.int64), listed.data)
        return cls(entries, np.zeros((lower.shape[0], 0)))

    def sheared(self, *shifts: Array | None) -> "Split | None":
        """Where the intercept is θ₀ - (the sum of ``shifts``) · slopes; None if that fills it."""
        given = [shift for shift in shifts if shift is not None]
        if not given:
            return self
        moved = np.concatenate([[0.0], sum(given[1:], given[0])])
        if len(given) > 1:  # shifts that should cancel must do so exactly
            moved[1:] *= np.abs(moved[1:]) > 1e-15 * sum(map(np.abs, given))
        if not moved.any():
            return self
        (i, j, values), thin = self.entries, self.thin + moved[:, None] * self.thin[0]
        first = np.flatnonzero((i == 0) | (j == 0))
        others, column = i[first] + j[first], values[first]
        corner = column[others == 0].sum()
        if not others.any():  # an intercept that is independent of the slopes
            values, moved[0] = values.copy(), 1
            values[first] = 0
            more = np.sqrt(corner) * moved[:, None]
            return Split(Entries(i, j, values), np.hstack([thin, more]) if corner else thin)
        which = np.flatnonzero(moved)
        if len(which) * (len(first) + len(which)) > _MOST_SHEARED:
            return None
        # A gains e cᵀ + c eᵀ, where e is the move and c is A's first column plus A₀₀ e / 2.
        others, column = np.r_[others, which], np.r_[column, corner * moved[which] / 2]
        a, b = np.repeat(which, len(others)), np.tile(others, len(which))
        added = np.outer(moved[which], column).ravel() * (1 + (a == b))
        return Split(Entries(np.r_[i, a], np.r_[j, b], np.r_[values, added]), thin)
