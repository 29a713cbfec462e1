"""The default prior on the slopes, in three steps.

1. A formula's products and powers are restated as those of centred variables (`products.py`).
2. Each of those columns gets an independent slope, whose sd is a *width* over the column's scale.
   The width grows with the events that inform the slope.
3. Combinations of them that nearly cancel get more room (`collinear.py`).

So the slopes are β = M⁻¹ D B z for standard normal z, where M, D and B come from those steps. Most
designs need neither M nor B, and keep independent slopes. Where those are too many for the data to
pin each one, their common scale is learned (`learned.py`).
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.inputs import Design
from fastapprox.design.pattern import Entries
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.glm.building.default_prior.collinear import Levels, Sample, Widening, widenings
from fastapprox.glm.building.default_prior.learned import Crowding, learned_term, with_shared_unit
from fastapprox.glm.building.default_prior.products import Spread, centred_products
from fastapprox.glm.building.default_prior.sample import sample_of
from fastapprox.glm.building.default_prior.tied import Shear, tied_slopes
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.kernels import default_prior as kernels
from fastapprox.priors.known import FixedCorrelated
from fastapprox.priors.shared import SharedScales
from fastapprox.tabular.encoding import TermEncoding

_NARROW = 0.05  # an eigenvalue of the columns' correlations
_ROWS_TO_JUDGE = 5  # for each column, with which that holds in full
_LEAST_SHARE = 0.2  # of it, that holds with however few events
_MOST_WIDE_PRODUCTS = 1024


class DefaultPrior(NamedTuple):
    """The default prior of a design.

    Attributes
    ----------
    sd : ndarray
        For each column of X; it holds for those outside ``tied``.
    tied : FixedCorrelated or None
        The term of the slopes that correlate.
    products : ndarray
        The columns whose scale is that of their centred variables, and not their own.
    learned : SharedScales or None
        The term of the independent slopes, if their scale is learned.
    shared : ndarray
        The empty columns that have taken the scale of the others.
    provisional : bool
        Whether ``tied`` rests on the scale of a variable that has yet to vary.
    """

    sd: Array
    tied: FixedCorrelated | None = None
    products: Array = np.arange(0)
    learned: SharedScales | None = None
    shared: Array = np.arange(0)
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
        scale = columns.scale
        self.spread = Spread(scale, columns.squares / (columns.weight * scale**2), columns.varied)
        self.products: Entries | None = None
        self.has_constant = False

    def centre_products(self, encoding: TermEncoding) -> None:
        """Unless dense ones so outnumber the rows that only independent slopes can be fitted."""
        rows = self.likelihood.rows
        centred = centred_products(encoding, rows.intercept, self.columns, self.spread)
        products = centred.entries
        most = max(rows.n, _MOST_WIDE_PRODUCTS)
        if products is None or rows.sparse or len(set(products.j.tolist())) <= most:
            self.spread = centred.spread
            self.products = products
            self.has_constant = centred.has_constant

    def widths(self, inclusion: Array) -> Array:
        """Each slope's prior sd, for a column of scale 1."""
        likelihood = self.likelihood
        out = np.empty(len(self.spread.share))
        counts = self.events, likelihood.total
        caps = likelihood.family.prior_caps
        kernels.widths(self.spread.share, self.spread.varied, inclusion, counts, caps, out)
        out *= likelihood.unit
        return out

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
        if not (levels := self._levels(len(chosen), crowding)):
            return []
        y, weight, _ = self.likelihood.data
        X, weights = sample_of(self.design.rows, chosen, self.columns, y, weight)
        if not len(weights):
            return []
        sample = Sample(X @ shear.inverse if shear else X, weights, self.likelihood.rows.intercept)
        return list(widenings(sample, self.spread.varied[chosen], sd[chosen], levels))

    def with_learned(
        self, prior: DefaultPrior, free: Array, widths: Array, crowding: Crowding, name: str
    ) -> DefaultPrior:
        """With a learned scale for the ``free`` columns, if they alone are too many to pin."""
        likelihood = self.likelihood
        spread = float(self.spread.share[free] @ widths**2) ** 0.5 / likelihood.unit
        if not (crowding.learning and spread):
            return prior
        if isinstance(self.design.encoding, TermEncoding):  # whose variables have own units
            sd = prior.sd[free]
        else:
            scale, empty = with_shared_unit(self.spread.scale, self.columns, free, crowding)
            prior = prior._replace(shared=free[empty])
            sd = widths / scale
        positions = free + likelihood.rows.intercept
        return prior._replace(learned=learned_term(name, positions, sd, widths, spread, crowding))


def default_prior(
    design: Design,
    likelihood: Likelihood,
    columns: ColumnStatistics,
    chosen: Array,
    inclusion: Array,
) -> DefaultPrior:
    """The prior of the ``chosen`` columns of X, which are fixed effects.

    ``inclusion`` has each fixed effect's probability of being in the linear predictor.
    """
    slopes = _Slopes(design, likelihood, columns)
    if isinstance(design.encoding, TermEncoding):
        slopes.centre_products(design.encoding)
    widths = slopes.widths(inclusion)
    sd = widths / slopes.spread.scale
    shear = None
    if slopes.products is not None:
        sd = slopes.beside_stated(sd, chosen)
        shear = Shear.among(slopes.products, chosen)
    crowding = Crowding.of(likelihood, columns, chosen)
    found = slopes.widenings(chosen, shear, sd, crowding)

    prior = DefaultPrior(sd)
    free = chosen
    if shear or found:
        tied, precision = tied_slopes(shear, sd[chosen], found)
        positions = chosen[tied] + likelihood.rows.intercept
        term = FixedCorrelated(positions, np.zeros(len(tied)), precision)
        products = chosen[shear.entries.j] if shear else chosen[:0]
        prior = DefaultPrior(sd, term, products, provisional=slopes.has_constant)
        free = np.delete(chosen, tied)
        crowding = Crowding.of(likelihood, columns, free) if crowding.learning else crowding
    if not crowding.learning:
        return prior
    name = "sd(slopes)" if len(chosen) == len(inclusion) else "sd(other slopes)"
    return slopes.with_learned(prior, free, widths[free], crowding, name)
