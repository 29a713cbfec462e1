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
from fastapprox.glm.building.default_prior.learned import Crowding, learned_term, shared_unit
from fastapprox.glm.building.default_prior.products import centred_products, spread_of
from fastapprox.glm.building.default_prior.sample import is_quick_in_full, sample_of, sample_size
from fastapprox.glm.building.default_prior.tied import Shear, tied_slopes
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.kernels import default_prior as kernels
from fastapprox.priors.factor_levels import LearnedLevels, with_directions
from fastapprox.priors.known import FixedCorrelated
from fastapprox.priors.shared import SharedScales
from fastapprox.priors.terms import PriorTerm
from fastapprox.tabular.encoding import TermEncoding

_NARROW = 0.05  # an eigenvalue of the columns' correlations
_ROWS_TO_JUDGE = 5  # for each column, with which that holds in full
_LEAST_SHARE = 0.2  # of it, that holds with however few events
_MOST_WIDE_PRODUCTS = 1024
_EVENTS_TO_PIN = 25  # for each slope beside large factors, which then needs no learned scale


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

    def levels_among(self, free: Array, large: LargeFactors) -> Array | None:
        """The ``free`` columns that are levels, if the data pin the others' slopes.

        The empty columns that a model has left out are levels that have no row yet.
        """
        is_level = np.isin(free, large.columns)
        is_empty = self.columns.nonzero[free] == 0
        if self.events < _EVENTS_TO_PIN * np.count_nonzero(~is_level & ~is_empty):
            return None
        return free[is_level | (is_empty & self.design.is_narrowed)]

    def learned(
        self, name: str, free: Array, widths: Array, sd: Array, shown: Array, crowding: Crowding
    ) -> SharedScales | None:
        """The ``free`` columns' term with a learned scale, reported in the units of ``shown``."""
        at = as_index(free)
        variance = np.einsum("j,j,j->", self.spread.share[at], widths[at], widths[at])
        if not (spread := math.sqrt(variance) / self.likelihood.unit):
            return None
        positions = free + self.likelihood.rows.intercept
        width = float(shown[at].mean(where=self.columns.nonzero[at] > 0))
        return learned_term(name, positions, sd, width, spread, crowding)

    def with_learned(
        self, prior: DefaultPrior, free: Array, widths: Array, crowding: Crowding, name: str
    ) -> DefaultPrior:
        """With one learned scale for all the ``free`` columns: that for a column of scale 1."""
        at = as_index(free)
        shared = None
        if not isinstance(self.design.encoding, TermEncoding):  # whose variables have own units
            shared = shared_unit(self.spread.scale[at], self.columns, at, crowding)
        sd = prior.sd[at] if shared is None else widths[at] / shared
        term = self.learned(name, free, widths, sd, widths, crowding)
        if term and shared is not None:
            prior = prior._replace(own_scale=_not_empty(self.columns, at))
        return prior._replace(rest=term)


def _not_empty(columns: ColumnStatistics, among: Array | slice) -> Array:
    """Marks all the columns but the empty ones ``among`` these."""
    marks = np.ones(len(columns.nonzero), bool)
    marks[among] = columns.nonzero[among] > 0
    return marks


def _with_room(prior: DefaultPrior, large: LargeFactors, free: Array, first: int) -> DefaultPrior:
    """With these factors' directions among the ``free`` columns, which are not tied."""
    at = np.isin(free, large.columns)
    if not at.any():
        return prior
    sd = prior.sd[free]
    references = _not_zero(large.references[free])
    moves = _not_zero(large.moves[free])
    if isinstance(learned := prior.rest, SharedScales):
        units = np.broadcast_to(learned.units, sd.shape)
        scaled = references * np.median(units[at] / sd[at])
        given = learned.positions, learned.hyperparameters, learned.labels, units
        return prior._replace(rest=LearnedLevels(*given, scaled=scaled, fixed=moves))
    block = with_directions(sd[at], np.hstack([references, moves])[at])
    return prior._replace(rest=FixedCorrelated(free[at] + first, np.zeros(block.dim), block))


def _not_zero(directions: Array) -> Array:
    return directions[:, directions.any(0)]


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
    large = large_factors(design, likelihood, columns, sd[:fixed], chosen, slopes.events)

    prior = DefaultPrior(sd)
    free = chosen
    if shear or found:
        directions = np.hstack([large.references, large.moves])[chosen] if large else None
        tied, precision = tied_slopes(shear, sd[chosen], found, directions)
        positions = chosen[tied] + likelihood.rows.intercept
        term = FixedCorrelated(positions, np.zeros(len(tied)), precision)
        own_scale = np.ones(len(sd), bool)
        if shear:
            own_scale[chosen[shear.entries.j]] = False
        prior = DefaultPrior(sd, term, None, own_scale, slopes.has_constant)
        free = np.delete(chosen, tied)
        crowding = Crowding.of(likelihood, columns, free) if crowding.learning else crowding
    if large and (own := slopes.levels_among(free, large)) is not None:
        free = own
        crowding = crowding.of_levels(likelihood, len(large.columns))
        if len(free) and (crowding.learning or crowding.pooling):
            levels = slopes.learned(
                "sd(levels)", free, widths, sd[free], sd * large.steps, crowding
            )
            prior = prior._replace(rest=levels)
    elif crowding.learning:
        name = "sd(slopes)" if len(chosen) == fixed else "sd(other slopes)"
        prior = slopes.with_learned(prior, free, widths, crowding, name)
    return _with_room(prior, large, free, likelihood.rows.intercept) if large else prior
