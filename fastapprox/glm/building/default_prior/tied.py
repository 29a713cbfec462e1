"""The precision of the slopes β = M⁻¹ D B z, of which `slopes.py` finds the three factors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.gaussian.factored import MOST_DENSE, Factored, Matrix, square_matrix
from fastapprox.gaussian.form import Precision
from fastapprox.gaussian.low_rank import updated
from fastapprox.glm.building.default_prior.collinear import Widening


class Shear(NamedTuple):
    """M, by its entries off the unit diagonal; and M⁻¹ as a whole matrix."""

    entries: Entries
    inverse: Matrix

    @classmethod
    def among(cls, entries: Entries, chosen: Array) -> "Shear | None":
        """The part between the ``chosen`` columns, numbered by their places there, if any."""
        places = np.full(max(entries.i.max(), entries.j.max()) + 1, -1)
        present = chosen[chosen < len(places)]
        places[present] = np.arange(len(present))
        i = places[entries.i]
        j = places[entries.j]
        if not (inside := (i >= 0) & (j >= 0)).any():
            return None
        own = Entries(i[inside], j[inside], entries.values[inside])

        # M = I + N, where N lowers a column's degree. So the series I - N + N² - ... ends.
        nilpotent = square_matrix(len(chosen), *own)
        inverse = _identity_plus(len(chosen), [])
        power = -nilpotent
        while abs(power).sum():
            inverse = inverse + power
            power = -nilpotent @ power
        return cls(own, inverse)


def _identity_plus(size: int, parts: Sequence[tuple[Array, Array, Array]]) -> Matrix:
    """The identity plus the entries of these parts."""
    diagonal = np.arange(size), np.arange(size), np.ones(size)
    return square_matrix(size, *map(np.concatenate, zip(diagonal, *parts, strict=True)))


def _stretch(found: Sequence[Widening], size: int, power: int) -> Matrix:
    """B, to this power."""
    parts = []
    for each in found:
        count = len(each.columns)
        values = each.excess(power).ravel()
        parts.append((each.columns.repeat(count), np.tile(each.columns, count), values))
    return _identity_plus(size, parts)


def tied_slopes(
    shear: Shear | None, sd: Array, found: Sequence[Widening], directions: Array | None
) -> tuple[Array, Precision]:
    """The slopes that M or B touches, and their precision. They are independent of the others.

    The centred slopes among them also vary along any ``directions``, whose columns are one sd long.
    """
    size = len(sd)
    touched = np.zeros(size, bool)
    log_det = 0.0
    for each in found:
        touched[each.columns] = True
        log_det += float(np.log(each.stretches).sum())
    root = _stretch(found, size, 1) * sd[:, None]
    whitener = _stretch(found, size, -1) * (1 / sd)
    if shear:
        touched[shear.entries.i] = True
        touched[shear.entries.j] = True
        root = shear.inverse @ root
        whitener = whitener @ _identity_plus(size, [shear.entries])

    tied = touched.nonzero()[0]
    log_det += float(np.log(sd[tied]).sum())
    marginal_sd = np.sqrt((root * root).sum(1))[tied]
    if size > MOST_DENSE:
        whitener = whitener.tocsr()
    whitener = whitener[tied][:, tied]
    if len(tied) <= MOST_DENSE < size:
        whitener = whitener.toarray()
    precision: Any = Factored(whitener, marginal_sd, -log_det)
    if directions is None:
        return tied, precision
    moves = (shear.inverse @ directions if shear else directions)[tied]
    return tied, updated(precision, moves, np.eye(moves.shape[1]))
