"""The default prior on the slopes, in three steps.

1. A formula's products and powers are restated as those of centred variables (`products.py`).
2. Each of those columns gets an independent slope, whose sd is a *width* over the column's scale.
   The width grows with the events that inform the slope.
3. Combinations of them that nearly cancel get more room (`collinear.py`).

So the slopes are β = M⁻¹ D B z for standard normal z, where M, D and B come from those steps. Most
designs need neither M nor B, and keep independent slopes. Where those are too many for the data to
pin each one, their common scale is learned (`learned.py`).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.inputs import Design
from fastapprox.design.pattern import Entries
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.factored import MOST_DENSE, Factored, Matrix, square_matrix
from fastapprox.glm.building.default_prior.collinear import Sample, Widening, widenings
from fastapprox.glm.building.default_prior.learned import Crowding, learned_term, with_shared_unit
from fastapprox.glm.building.default_prior.products import Spread, centred_products
from fastapprox.glm.building.default_prior.sample import sample_of
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.kernels import default_prior as kernels
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.priors.known import FixedCorrelated
from fastapprox.priors.terms import SharedScales
from fastapprox.tabular.encoding import TermEncoding

_NARROW = 0.05  # an eigenvalue of the columns' correlations
_ROWS_TO_JUDGE = 5  # for each column, with which that holds in full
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
    """

    sd: Array
    tied: FixedCorrelated | None = None
    products: Array = np.arange(0)
    learned: SharedScales | None = None
    shared: Array = np.arange(0)


def _events(likelihood: Likelihood, count: float) -> float:
    """Those for each linear predictor, discounted to zero as ``count`` slopes use up the rows."""
    family = likelihood.family
    events = likelihood.total * family.noise.events(likelihood.share) / family.predictors
    return events * max(1 - count / likelihood.total, 0.0)


def events_per_coefficient(likelihood: Likelihood, share: Array, count: float) -> Array:
    """For each column, the events in the rows where it varies, over the coefficients in such a row.

    For d continuous columns that is about events / d, and for a factor the events in each level.
    It falls to zero as the ``count`` of fixed effects nears that of the rows.
    """
    return share * _events(likelihood, count)


def _widths(likelihood: Likelihood, spread: Spread, inclusion: Array) -> Array:
    """Each slope's prior sd, for a column of scale 1 and a linear predictor of unit 1."""
    slope_cap, predictor_cap = likelihood.family.prior_caps
    shares = spread.share[: len(inclusion)]
    variance = max(float(shares @ inclusion), 1e-300)  # of the linear predictor, at width 1
    count = float(np.sign(shares) @ inclusion)
    events = events_per_coefficient(likelihood, spread.share, count) / max(variance, 1.0)
    narrowest = min(slope_cap, predictor_cap / variance**0.5)
    widest = max(kernels.USUAL_WIDTH, predictor_cap)
    widths = np.empty(len(events))
    kernels.widths(frozen(events), frozen(spread.varied), narrowest, widest, widths)
    return widths


def _among(shear: Entries | None, chosen: Array) -> Entries | None:
    """The entries between the ``chosen`` columns, numbered by their places there."""
    if shear is None:
        return None
    inside = np.isin(shear.i, chosen) & np.isin(shear.j, chosen)
    i, j = np.searchsorted(chosen, [shear.i[inside], shear.j[inside]])
    return Entries(i, j, shear.values[inside]) if len(i) else None


def _identity_plus(size: int, parts: Sequence[tuple[Array, Array, Array]]) -> Matrix:
    """The identity plus the entries of these parts."""
    diagonal = np.arange(size), np.arange(size), np.ones(size)
    return square_matrix(size, *map(np.concatenate, zip(diagonal, *parts, strict=True)))


def _shears(shear: Entries | None, size: int) -> tuple[Matrix, Matrix]:
    """M and its inverse. M = I + N for a nilpotent N, so the series I - N + N² ... ends."""
    inverse = _identity_plus(size, [])
    if shear is None:
        return inverse, inverse
    nilpotent = square_matrix(size, *shear)
    power = -nilpotent
    while abs(power).sum():
        inverse = inverse + power
        power = -nilpotent @ power
    return _identity_plus(size, [shear]), inverse


def _stretch(found: Sequence[Widening], size: int, power: int) -> Matrix:
    """B, to this power."""
    parts = []
    for each in found:
        count = len(each.columns)
        values = each.excess(power).ravel()
        parts.append((each.columns.repeat(count), np.tile(each.columns, count), values))
    return _identity_plus(size, parts)


def _precision(
    tied: Array, shears: tuple[Matrix, Matrix], sd: Array, found: Sequence[Widening]
) -> Factored:
    """That of the ``tied`` slopes, which are independent of the others."""
    shear, inverse = shears
    root = (inverse * sd) @ _stretch(found, len(sd), 1)
    whitener = (_stretch(found, len(sd), -1) * (1 / sd)) @ shear
    log_det = np.log(sd[tied]).sum() + sum(np.log(each.stretches).sum() for each in found)
    marginal = np.sqrt((root * root).sum(1))[tied]
    whitener = whitener[tied][:, tied]
    if len(tied) <= MOST_DENSE < len(sd):
        whitener = whitener.toarray()
    return Factored(whitener, marginal, -float(log_det))


def _eigenvalue_levels(likelihood: Likelihood, count: int) -> Levels | None:
    """Which eigenvalues of so many columns' correlations to raise, and how far; None for none.

    As the columns near the rows in number, chance alone makes them cancel, so the widening fades
    out. With events in plenty it raises an eigenvalue to 1, as Zellner's g-prior does.
    """
    if not 1 < count < likelihood.total:
        return None
    narrow = _NARROW * min((likelihood.total / count - 1) / (_ROWS_TO_JUDGE - 1), 1.0)
    plenty = min(_events(likelihood, count) / count / kernels.PLENTY, 1.0)
    return Levels(narrow, max(narrow, plenty**2))


def _is_too_wide(shear: Entries, design: Design) -> bool:
    """Whether dense products so outnumber the rows that only independent slopes can be fitted."""
    most = max(design.rows.n, _MOST_WIDE_PRODUCTS)
    return not design.rows.sparse and len(np.unique(shear.j)) > most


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
    intercept = likelihood.rows.intercept
    scale = columns.scale
    spread = Spread(scale, np.square(columns.sd / scale), columns.varied)
    shear = None
    if isinstance(design.encoding, TermEncoding):
        centred, shear = centred_products(design.encoding, intercept, columns, spread)
        if shear is not None and _is_too_wide(shear, design):
            shear = None
        else:
            spread = centred
            shear = _among(shear, chosen)
    widths = likelihood.unit * _widths(likelihood, spread, inclusion)
    sd = widths / spread.scale
    crowding = Crowding.of(likelihood, columns, chosen)

    found: list[Widening] = []
    shears = None if shear is None else _shears(shear, len(chosen))
    if floor := _eigenvalue_floor(likelihood, len(chosen)) * crowding.widening:
        X, weights = sample_of(design.rows, chosen, likelihood.data.y, likelihood.data.weight)
        if len(weights):
            sample = Sample(X if shears is None else X @ shears[1], weights, intercept)
            own = spread.scale[chosen], spread.varied[chosen], sd[chosen]
            found = list(widenings(sample, *own, floor))
    default = DefaultPrior(sd)
    free = chosen
    if shear is not None or found:
        sheared = [] if shear is None else [shear.i, shear.j]
        tied = np.unique(np.concatenate([*sheared, *(each.columns for each in found)]))
        precision = _precision(tied, shears or _shears(None, len(chosen)), sd[chosen], found)
        term = FixedCorrelated(chosen[tied] + intercept, np.zeros(len(tied)), precision)
        default = DefaultPrior(sd, term, chosen[:0] if shear is None else chosen[shear.j])
        free = np.delete(chosen, tied)
    if not crowding.learning:
        return default

    if len(free) < len(chosen):
        crowding = Crowding.of(likelihood, columns, free)
    own_widths = widths[free]
    variance = float(spread.share[free] @ own_widths**2) / likelihood.unit**2
    if not (crowding.learning and variance):
        return default
    scale = spread.scale[free]
    if not isinstance(design.encoding, TermEncoding):  # whose variables have units of their own
        scale, empty = with_shared_unit(spread.scale, columns, free, crowding)
        default = default._replace(shared=free[empty])
    name = "sd(slopes)" if len(chosen) == len(inclusion) else "sd(other slopes)"
    sds = own_widths / scale
    learned = learned_term(name, free + intercept, sds, own_widths, variance**0.5, crowding)
    return default._replace(learned=learned)
