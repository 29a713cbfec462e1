"""The default prior on the slopes, in three steps.

1. A formula's products and powers are restated as those of centred variables (`products.py`).
2. Each of those columns gets an independent slope, whose sd is a *width* over the column's scale.
   The width grows with the events that inform the slope.
3. Combinations of them that nearly cancel get more room (`collinear.py`).

So the slopes are β = M⁻¹ D B z for standard normal z, where M, D and B come from those steps. Most
designs need neither M nor B, and keep independent slopes. Where those are too many for the data to
pin each one, their common scale is learned (`learned.py`). The dummies of a large factor get room
in a few more directions (`factors.py`).
"""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import as_index
from fastapprox.design.inputs import Design
from fastapprox.design.pattern import Entries
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.glm.building.default_prior.collinear import Levels, Sample, Widening, widenings
from fastapprox.glm.building.default_prior.factors import (
    LargeFactors,
    large_factors,
    takes_intercept,
)
from fastapprox.glm.building.default_prior.learned import Crowding, default_scale, shared_unit
from fastapprox.glm.building.default_prior.products import centred_products, spread_of
from fastapprox.glm.building.default_prior.sample import is_quick_in_full, sample_of, sample_size
from fastapprox.glm.building.default_prior.tied import Shear, mixing_of, tied_marks
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.kernels import default_prior as kernels
from fastapprox.priors.default_scale import DefaultScale, DefaultSlopes
from fastapprox.priors.known import FixedCorrelated
from fastapprox.priors.terms import PriorTerm
from fastapprox.tabular.encoding import TermEncoding

_NARROW = 0.05  # an eigenvalue of the columns' correlations
_ROWS_TO_JUDGE = 5  # for each column, with which that holds in full
_LEAST_SHARE = 0.2  # of it, that holds with however few events
_MOST_WIDE_PRODUCTS = 1024
_EVENTS_TO_PIN = 25  # for each slope beside large factors, which then needs no learned scale
_DUMMY_SCALE = 0.5


class DefaultPrior(NamedTuple):
    """The default prior of a design.

    Attributes
    ----------
    sd : ndarray
        For each column of X; it holds for those outside ``tied``.
    tied : FixedCorrelated or None
        The term of the slopes that correlate.
    rest : PriorTerm or None
        The term of the others, if their scale is learned or they are a large factor's.
    own_scale : ndarray or None
        Marks the columns whose prior takes their own scale; None if all do. A product takes that of
        its centred variables, and an empty column may take that of the others.
    provisional : bool
        Whether ``tied`` rests on the scale of a variable that has yet to vary.
    """

    sd: Array
    tied: FixedCorrelated | None = None
    rest: PriorTerm | None = None
    own_scale: Array | None = None
    provisional: bool = False


class _Set(NamedTuple):
    """The marked columns share a learned sd, which is shown for a column of this ``scale``."""

    name: str
    marks: Array
    crowding: Crowding
    scale: float = 1.0


class _Slopes:
    """The steps of `default_prior`, with what they share.

    Attributes
    ----------
    spread : Spread
        Of the columns, once products are centred.
    products : Entries or None
        Those of M off its diagonal, among all the columns.
    has_constant : bool
        Whether a variable in those products is constant.
    events : float
        For each linear predictor.
    """

    def __init__(self, design: Design, likelihood: Likelihood, columns: ColumnStatistics) -> None:
        self.design = design
        self.likelihood = likelihood
        self.columns = columns
        family = likelihood.family
        self.events = likelihood.total * family.noise.events(likelihood.share) / family.predictors
        self.spread = spread_of(columns)
        self.products: Entries | None = None
        self.has_constant = False

    def centre_products(self, encoding: TermEncoding) -> None:
        """Unless dense ones so outnumber the rows that only independent slopes can be fitted."""
        rows = self.likelihood.rows
        intercept = rows.intercept or takes_intercept(encoding, self.likelihood)
        centred = centred_products(encoding.terms, intercept, self.columns, self.spread)
        products = centred.entries
        most = max(rows.n, _MOST_WIDE_PRODUCTS)
        if products is None or rows.sparse or len(set(products.j.tolist())) <= most:
            self.spread = centred.spread
            self.products = products
            self.has_constant = centred.has_constant

    def widths(self, fixed: int, inclusion: Array | None) -> tuple[Array, Array]:
        """Each slope's prior sd: for a column of scale 1, and for its own."""
        likelihood = self.likelihood
        widths = np.empty(len(self.spread.share))
        sd = np.empty(len(widths))
        inclusion = np.empty(0) if inclusion is None else inclusion
        counts = self.events, likelihood.total, fixed
        caps = likelihood.family.prior_caps
        kernels.widths(tuple(self.spread), inclusion, counts, caps, likelihood.unit, widths, sd)
        return widths, sd

    def beside_stated(self, sd: Array, chosen: Array) -> Array:
        """The sds, with room for the products that have a prior of the user's.

        A slope in a product is far from its centred version, whatever prior the product has. So
        it keeps the variance that the product would have added under the default.
        """
        assert self.products is not None
        i, j, values = self.products
        stated = np.ones(len(sd), bool)
        stated[chosen] = False
        return np.sqrt(sd**2 + np.bincount(i, stated[j] * (values * sd[j]) ** 2, len(sd)))

    def centred_sums(self, chosen: Array, shear: Shear | None, sums: Array) -> Array:
        """From Xᵀ V to the same for the centred columns, each scaled as a dummy is."""
        sums = sums.copy()
        if shear:
            sums[chosen] = shear.inverse.T @ sums[chosen]
        return sums / (2 * self.spread.scale[:, None])

    def _levels(self, count: int, crowding: Crowding) -> Levels | None:
        """Which eigenvalues of so many columns' correlations to raise, and how far.

        As the columns near the rows in number, chance alone makes them cancel, so the widening
        fades out. With few events it serves only the narrowest directions, since each is one more
        in which to fit noise. With plenty it raises an eigenvalue to 1, as Zellner's g-prior does.
        """
        rows = self.likelihood.total
        widening = crowding.widening
        if not (1 < count < rows and widening):
            return None
        narrow = _NARROW * widening * min((rows / count - 1) / (_ROWS_TO_JUDGE - 1), 1.0)
        plenty = min(self.events * (1 - count / rows) / count / kernels.PLENTY, 1.0)
        raised = max(narrow, plenty**2 * widening)
        return Levels(narrow * max(plenty, _LEAST_SHARE), raised)

    def widenings(
        self, chosen: Array, shear: Shear | None, sd: Array, crowding: Crowding
    ) -> list[Widening]:
        """Those of the ``chosen`` columns, once centred, given the sds of all the slopes."""
        places = np.arange(len(chosen))
        if not shear:  # which may fill an empty column
            places = self.columns.nonzero[chosen].nonzero()[0]
            chosen = chosen[places]
        if not (levels := self._levels(len(chosen), crowding)):
            return []
        y, weight, _ = self.likelihood.data
        rows = self.design.rows
        at = as_index(chosen)

        def found_in(size: int) -> list[Widening]:
            X, weights = sample_of(rows, chosen, size, y, weight)
            if not len(weights):
                return []
            X = X @ shear.inverse if shear else X
            sample = Sample(X, weights, self.likelihood.rows.intercept)
            return list(widenings(sample, self.spread.varied[at], sd[at], levels))

        size = sample_size(rows, chosen, self.columns)
        found = found_in(size)
        if found and size < rows.n and is_quick_in_full(rows, chosen):
            found = found_in(rows.n)  # so that the order of the rows cannot matter
        return [each._replace(columns=places[each.columns]) for each in found]

    def pins_others(self, free: Array, large: LargeFactors) -> bool:
        """Whether the data pin the slopes of the ``free`` columns that are no levels."""
        is_other = ~np.isin(free, large.columns) & (self.columns.nonzero[free] > 0)
        return bool(self.events >= _EVENTS_TO_PIN * np.count_nonzero(is_other))

    def levels_among(self, free: Array, large: LargeFactors) -> Array:
        """The empty columns that a model has left out are levels too, which have no row yet."""
        is_empty = self.columns.nonzero[free] == 0
        return free[np.isin(free, large.columns) | (is_empty & self.design.is_narrowed)]

    def learned(
        self, own: Array, sd: Array, widths: Array, sets: list[_Set]
    ) -> DefaultSlopes | None:
        """The term of the columns ``own``, whose fixed default ``sd`` holds outside the sets."""
        scales: list[DefaultScale] = []
        labels = np.full(len(own), -1)
        units = sd.copy()
        extra_width = np.ones(len(own))
        for name, marks, crowding, shown_for in sets:
            at = as_index(own[marks])
            variance = np.einsum("j,j,j->", self.spread.share[at], widths[at], widths[at])
            if not (spread := math.sqrt(variance) / self.likelihood.unit):
                continue
            occupied = widths[at][self.columns.nonzero[at] > 0]
            extra_width[marks] = np.maximum(widths[at] / np.median(occupied), 1)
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

    def levels(
        self, own: Array, sd: Array, widths: Array, large: LargeFactors, crowding: Crowding
    ) -> DefaultSlopes | None:
        """The term of the columns ``own``, with a scale for the levels and one for their slopes."""
        return self.learned(own, sd[own], widths, self._level_sets(own, large, crowding))

    def _level_sets(self, own: Array, large: LargeFactors, crowding: Crowding) -> list[_Set]:
        is_product = large.is_product[own]
        is_level = np.isin(own, self.levels_among(own, large))
        return [
            _Set("sd(levels)", is_level & ~is_product, crowding, _DUMMY_SCALE),
            _Set("sd(levels' slopes)", is_product, crowding, _DUMMY_SCALE),
        ]

    def tied_levels(
        self,
        chosen: Array,
        is_tied: Array,
        sd: Array,
        widths: Array,
        large: LargeFactors,
        crowding: Crowding,
    ) -> DefaultSlopes | None:
        """The term of all the ``chosen`` columns, if the levels are tied and need pooling.

        Only a model of classes does, where free levels inflate the other slopes. Other families
        keep a fixed scale here, under which the slopes are those within levels.
        """
        is_level = np.isin(chosen, large.columns)
        crowding = crowding.of_levels(self.likelihood, len(large.columns))
        if not (crowding.pooling and (is_level & is_tied).any()):
            return None
        sets = self._level_sets(chosen, large, crowding)
        is_other = ~(is_level | is_tied)
        of_others = Crowding.of(self.likelihood, self.columns, chosen[is_other])
        if of_others.learning:
            sets.append(_Set("sd(slopes)", is_other, of_others))
        return self.learned(chosen, sd[chosen], widths, sets)

    def with_learned(
        self, prior: DefaultPrior, free: Array, widths: Array, crowding: Crowding, name: str
    ) -> DefaultPrior:
        """With one learned scale for all the ``free`` columns."""
        at = as_index(free)
        shared = None
        if not isinstance(self.design.encoding, TermEncoding):  # whose variables have own units
            shared = shared_unit(self.spread.scale[at], self.columns, at, crowding)
        sd = prior.sd[at] if shared is None else widths[at] / shared
        term = self.learned(free, sd, widths, [_Set(name, np.ones(len(free), bool), crowding)])
        if term and shared is not None:
            prior = prior._replace(own_scale=_not_empty(self.columns, at))
        return prior._replace(rest=term)


def _not_empty(columns: ColumnStatistics, among: Array | slice) -> Array:
    """Marks all the columns but the empty ones ``among`` these."""
    marks = np.ones(len(columns.nonzero), bool)
    marks[among] = columns.nonzero[among] > 0
    return marks


def default_prior(
    design: Design,
    likelihood: Likelihood,
    columns: ColumnStatistics,
    chosen: Array,
    inclusion: Array | None,
) -> DefaultPrior:
    """The prior of the ``chosen`` columns of X, which are fixed effects.

    ``inclusion`` has each fixed effect's probability of being in the linear predictor, if any
    may not be.
    """
    slopes = _Slopes(design, likelihood, columns)
    if isinstance(design.encoding, TermEncoding):
        slopes.centre_products(design.encoding)
    fixed = design.rows.d - design.levels
    widths, sd = slopes.widths(fixed, inclusion)
    shear = None
    if slopes.products is not None:
        sd = slopes.beside_stated(sd, chosen)
        shear = Shear.among(slopes.products, chosen)
    crowding = Crowding.of(likelihood, columns, chosen)
    found = slopes.widenings(chosen, shear, sd, crowding)
    centred = partial(slopes.centred_sums, chosen, shear)
    large = large_factors(design, likelihood, columns, sd[:fixed], chosen, slopes.events, centred)

    prior = DefaultPrior(sd)
    free = chosen
    first = likelihood.rows.intercept
    if shear or found:
        is_tied = tied_marks(shear, found, len(chosen))
        own_scale = np.ones(len(sd), bool)
        if shear:
            own_scale[chosen[shear.entries.j]] = False
        prior = DefaultPrior(sd, None, None, own_scale, slopes.has_constant)
        if large and (levels := slopes.tied_levels(chosen, is_tied, sd, widths, large, crowding)):
            own = levels.positions - first
            mixing = mixing_of(shear, sd[chosen], found, chosen.searchsorted(own))
            return prior._replace(rest=large.learned_term(levels, own, sd, mixing))
        tied = chosen[is_tied]
        mixing = mixing_of(shear, sd[chosen], found, is_tied.nonzero()[0])
        block = large.precision(tied, sd, mixing) if large else mixing.precision(sd[tied])
        prior = prior._replace(tied=FixedCorrelated(tied + first, np.zeros(len(tied)), block))
        free = chosen[~is_tied]
        crowding = Crowding.of(likelihood, columns, free) if crowding.learning else crowding

    if large and slopes.pins_others(free, large):
        free = slopes.levels_among(free, large)
        crowding = crowding.of_levels(likelihood, len(large.columns))
        if crowding.learning or crowding.pooling:
            prior = prior._replace(rest=slopes.levels(free, sd, widths, large, crowding))
    elif crowding.learning:
        name = "sd(slopes)" if len(chosen) == fixed else "sd(other slopes)"
        prior = slopes.with_learned(prior, free, widths, crowding, name)
    return _with_room(prior, large, free, first) if large else prior


def _with_room(prior: DefaultPrior, large: LargeFactors, free: Array, first: int) -> DefaultPrior:
    """With these factors' directions among the ``free`` columns, which are not tied."""
    own = free[np.isin(free, large.columns)]
    if not len(own):
        return prior
    if isinstance(prior.rest, DefaultSlopes):
        return prior._replace(rest=large.learned_term(prior.rest, free, prior.sd))
    block = large.precision(own, prior.sd)
    return prior._replace(rest=FixedCorrelated(own + first, np.zeros(len(own)), block))
