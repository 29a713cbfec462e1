"""The default prior on the slopes, in three steps.

1. A formula's products and powers are restated as those of centred variables (`products.py`).
2. Each of those columns gets an independent slope, whose sd is a *width* over the column's scale.
   The width grows with the events that inform the slope.
3. Combinations of them that nearly cancel get more room (`collinear.py`).

So the slopes are β = M⁻¹ D B z for standard normal z, where M, D and B come from those steps. Most
designs need neither M nor B, and keep independent slopes. Where those are too many for the data to
pin each one, their common scale is learned (`scales.py`). The dummies of a large factor get room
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
from fastapprox.glm.building.default_prior.learned import Crowding
from fastapprox.glm.building.default_prior.matched import refuse_few_matched_sets
from fastapprox.glm.building.default_prior.products import centred_products, spread_of
from fastapprox.glm.building.default_prior.sample import is_quick_in_full, sample_of, sample_size
from fastapprox.glm.building.default_prior.scales import Scales
from fastapprox.glm.building.default_prior.tied import Shear, mixing_of, tied_marks
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.kernels import default_prior as kernels
from fastapprox.priors.default_scale import OF_ALL_SLOPES, OF_OTHER_SLOPES, DefaultSlopes
from fastapprox.priors.known import FixedCorrelated
from fastapprox.priors.terms import PriorTerm
from fastapprox.tabular.encoding import TermEncoding
from fastapprox.tabular.factors import Categorical

_NARROW = 0.05  # an eigenvalue of the columns' correlations
_ROWS_TO_JUDGE = 5  # for each column, with which that holds in full
_LEAST_SHARE = 0.2  # of it, that holds with however few events
_MOST_WIDE_PRODUCTS = 1024
_EVENTS_TO_PIN = 5  # for each slope beside large factors, which then needs no learned scale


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
    learning : float
        As in `Prior`.
    """

    sd: Array
    tied: FixedCorrelated | None = None
    rest: PriorTerm | None = None
    own_scale: Array | None = None
    provisional: bool = False
    learning: float = 0.0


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
        self.events = likelihood.events / likelihood.family.predictors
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
        # Columns that near the rows in number are collinear by chance, but a table's are not.
        counts = self.events, math.inf if self._is_table(fixed) else likelihood.total, fixed
        caps = likelihood.family.prior_caps
        kernels.widths(tuple(self.spread), inclusion, counts, caps, likelihood.unit, widths, sd)
        return widths, sd

    def _is_table(self, fixed: int) -> bool:
        """Whether the formula has only factors, and the rows could fill half of their cells."""
        encoding = self.design.encoding
        if not isinstance(encoding, TermEncoding) or self.spread.varied[:fixed].any():
            return False
        sizes = {
            factor.name: len(factor.levels) if isinstance(factor, Categorical) else 2**factor.width
            for term in encoding.terms
            for factor in term
        }
        return math.prod(sizes.values()) <= 2 * self.likelihood.total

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
    crowding = Crowding.of(design, likelihood, columns, chosen)
    found = slopes.widenings(chosen, shear, sd, crowding)
    centred = partial(slopes.centred_sums, chosen, shear)
    refuse_few_matched_sets(design, likelihood, columns, chosen)
    large = large_factors(design, likelihood, columns, sd[:fixed], chosen, slopes.events, centred)

    prior = DefaultPrior(sd)
    if not (shear or found or large or crowding.learning):
        return prior
    scales = Scales(design, likelihood, columns, slopes.spread, widths, sd)
    free = chosen
    first = likelihood.rows.intercept
    if shear or found:
        is_tied = tied_marks(shear, found, len(chosen))
        own_scale = np.ones(len(sd), bool)
        if shear:
            own_scale[chosen[shear.entries.j]] = False
        prior = DefaultPrior(sd, None, None, own_scale, slopes.has_constant)
        if large:
            levels, learning = scales.for_tied_levels(chosen, is_tied, large, crowding)
            if levels:
                own = levels.positions - first
                mixing = mixing_of(shear, sd[chosen], found, chosen.searchsorted(own))
                rest = large.learned_term(levels, own, sd, mixing)
                return prior._replace(rest=rest, learning=learning)
        tied = chosen[is_tied]
        mixing = mixing_of(shear, sd[chosen], found, is_tied.nonzero()[0])
        block = large.precision(tied, sd, mixing) if large else mixing.precision(sd[tied])
        prior = prior._replace(tied=FixedCorrelated(tied + first, np.zeros(len(tied)), block))
        free = chosen[~is_tied]
        crowding = Crowding.of(design, likelihood, columns, free)

    if large and (slopes.pins_others(free, large) or not crowding.learning):
        free = free[scales.is_level(free, large)]
        crowding = crowding.of_levels(likelihood, len(large.columns))
        if crowding.learning or crowding.pooling:
            prior = prior._replace(rest=scales.for_levels(free, large, crowding))
    elif crowding.learning:
        name = OF_ALL_SLOPES if len(chosen) == fixed else OF_OTHER_SLOPES
        term, share_a_unit = scales.for_all(free, crowding, name)
        prior = prior._replace(rest=term, learning=crowding.learning)
        if term and share_a_unit:
            prior = prior._replace(own_scale=_not_empty(columns, as_index(free)))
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
