"""The slopes β = M⁻¹ D B z, of which `slopes.py` finds the three factors."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.gaussian.factored import MOST_DENSE, Matrix, Mixing, square_matrix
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


def _stretch(found: Sequence[Widening], sd: Array, power: int) -> Matrix:
    """D B D⁻¹, to this power."""
    parts = []
    for each in found:
        count = len(each.columns)
        own = sd[each.columns]
        values = (own[:, None] * each.excess(power) / own).ravel()
        parts.append((each.columns.repeat(count), np.tile(each.columns, count), values))
    return _identity_plus(len(sd), parts)


def tied_marks(shear: Shear | None, found: Sequence[Widening], size: int) -> Array:
    """Marks the slopes that M or B touches. They are independent of the others."""
    marks = np.zeros(size, bool)
    for each in found:
        marks[each.columns] = True
    if shear:
        marks[shear.entries.i] = True
        marks[shear.entries.j] = True
    return marks


def _part(matrix: Matrix, at: Array) -> Matrix:
    """These rows and columns, which are dense if they are few."""
    if isinstance(matrix, np.ndarray):
        return matrix[at][:, at]
    part = matrix.tocsr()[at][:, at]
    return part.toarray() if len(at) <= MOST_DENSE else part


def mixing_of(shear: Shear | None, sd: Array, found: Sequence[Widening], tied: Array) -> Mixing:
    """M⁻¹ D B D⁻¹, which leads from the independent coordinates D z to the ``tied`` slopes."""
    size = len(sd)
    root = _stretch(found, sd, 1)
    whitener = _stretch(found, sd, -1)
    if shear:
        root = shear.inverse @ root
        whitener = whitener @ _identity_plus(size, [shear.entries])
    log_det = sum(float(np.log(each.stretches).sum()) for each in found)
    return Mixing(_part(root, tied), _part(whitener, tied), -log_det)
