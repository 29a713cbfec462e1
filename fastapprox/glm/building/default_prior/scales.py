"""Which default slopes share a learned scale, and the term that they make.

`learned.py` says whether a scale is learned, and within which limits.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import as_index
from fastapprox.design.inputs import Design
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.glm.building.default_prior.factors import LargeFactors
from fastapprox.glm.building.default_prior.learned import Crowding, default_scale, shared_unit
from fastapprox.glm.building.default_prior.products import Spread
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.priors.default_scale import OF_ALL_SLOPES, DefaultScale, DefaultSlopes
from fastapprox.tabular.encoding import TermEncoding

_DUMMY_SCALE = 0.5


class _Set(NamedTuple):
    """The marked columns share a learned sd, which is shown for a column of this ``scale``."""

    name: str
    marks: Array
    crowding: Crowding
    scale: float = 1.0


@dataclass(frozen=True, eq=False)
class Scales:
    """Makes terms with learned scales out of the fixed default.

    Attributes
    ----------
    design, likelihood, columns
    spread : Spread
        Of the columns, once products are centred.
    widths, sd : ndarray
        Each slope's fixed default: for a column of scale 1, and for its own.
    """

    design: Design
    likelihood: Likelihood
    columns: ColumnStatistics
    spread: Spread
    widths: Array
    sd: Array

    def for_all(
        self, free: Array, crowding: Crowding, name: str
    ) -> tuple[DefaultSlopes | None, bool]:
        """One scale for the ``free`` columns; and whether they share a unit, as words do."""
        at = as_index(free)
        shared = None
        if not isinstance(self.design.encoding, TermEncoding):  # whose variables have own units
            shared = shared_unit(self.spread.scale[at], self.columns, at, crowding)
        sd = self.sd[at] if shared is None else self.widths[at] / shared
        term = self._term(free, sd, [_Set(name, np.ones(len(free), bool), crowding)])
        return term, shared is not None

    def is_level(self, own: Array, large: LargeFactors) -> Array:
        """The empty columns that a model has left out are levels too, which have no row yet."""
        is_empty = self.columns.nonzero[own] == 0
        return np.isin(own, large.columns) | (is_empty & self.design.is_narrowed)

    def for_levels(
        self, own: Array, large: LargeFactors, crowding: Crowding
    ) -> DefaultSlopes | None:
        """A scale for the levels among the columns ``own``, and one for their slopes."""
        return self._term(own, self.sd[own], self._level_sets(own, large, crowding))

    def for_tied_levels(
        self, chosen: Array, is_tied: Array, large: LargeFactors, crowding: Crowding
    ) -> tuple[DefaultSlopes | None, float]:
        """One term for the tied columns and the levels, if those are tied and need pooling.

        Only a model of classes does, where free levels inflate the other slopes. Other families
        keep a fixed scale here, under which the slopes are those within levels. The term takes in
        the other ``chosen`` columns too, if their scale is learned. The number is their `learning`.
        """
        is_level = self.is_level(chosen, large)
        crowding = crowding.of_levels(self.likelihood, len(large.columns))
        if not (crowding.pooling and (is_level & is_tied).any()):
            return None, 0.0
        is_other = ~(is_level | is_tied)
        of_others = Crowding.of(self.design, self.likelihood, self.columns, chosen[is_other])
        own = chosen if of_others.learning else chosen[~is_other]
        sets = self._level_sets(own, large, crowding)
        if of_others.learning:
            sets.append(_Set(OF_ALL_SLOPES, is_other, of_others))
        return self._term(own, self.sd[own], sets), of_others.learning

    def _level_sets(self, own: Array, large: LargeFactors, crowding: Crowding) -> list[_Set]:
        is_product = large.is_product[own]
        return [
            _Set("sd(levels)", self.is_level(own, large) & ~is_product, crowding, _DUMMY_SCALE),
            _Set("sd(levels' slopes)", is_product, crowding, _DUMMY_SCALE),
        ]

    def _term(self, own: Array, sd: Array, sets: list[_Set]) -> DefaultSlopes | None:
        """That of the columns ``own``, whose fixed default ``sd`` holds outside the sets."""
        scales: list[DefaultScale] = []
        labels = np.full(len(own), -1)
        units = sd.copy()
        extra_width = np.ones(len(own))
        for name, marks, crowding, shown_for in sets:
            at = as_index(own[marks])
            widths = self.widths[at]
            variance = np.einsum("j,j,j->", self.spread.share[at], widths, widths)
            if not (spread := math.sqrt(variance) / self.likelihood.unit):
                continue
            occupied = widths[self.columns.nonzero[at] > 0]
            extra_width[marks] = np.maximum(widths / np.median(occupied), 1)
            default = float(occupied.mean()) / shown_for
            labels[marks] = len(scales)
            units[marks] /= default
            scales.append(default_scale(name, default, spread, crowding))
        if not scales:
            return None
        labels[labels < 0] = len(scales)
        positions = own + self.likelihood.rows.intercept
        # A dummy's share is four times that of its rows.
        rows = self.spread.share[own] * self.likelihood.total / 4
        return DefaultSlopes(
            positions, tuple(scales), labels, units, extra_width=extra_width, rows=rows
        )
