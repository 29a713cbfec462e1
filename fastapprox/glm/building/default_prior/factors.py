"""Room in the default prior for the dummies of a large factor, in two kinds of direction.

Independent dummies pin the reference level to the mean of the others, ever more tightly as they
grow in number. So the reference gets an effect of its own, which moves all the contrasts together.

They also say that the levels' effects are unrelated to the other columns, and so leave differences
between levels to those columns' slopes. But a factor is put in a model to adjust for just those. So
the effects may follow the other columns' means in each level, as in Mundlak (1978), and the slopes
are then those within levels.
"""

import math
from typing import NamedTuple, TypeGuard

import numpy as np

from fastapprox._types import Array
from fastapprox.design.curvature import Curvature
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.form import units
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.tabular.encoding import Encoding, TermEncoding
from fastapprox.tabular.factors import Categorical, Factor
from fastapprox.tabular.products import product_width

_LARGE = 32  # dummies
# In all linear predictors together. Each direction costs a solve in every factorisation.
_MOST_DIRECTIONS = 64
_INTERCEPT = 10.0  # its default sd
_ROUNDING = 1e-9  # of a level's mean, in its column's scale


class LargeFactors(NamedTuple):
    """Those whose dummies have independent default priors so far.

    Attributes
    ----------
    columns : ndarray
        Their dummies.
    references : ndarray of shape (d, factors)
        For each factor, a 1 at its dummies.
    moves : ndarray of shape (d, k)
        Of the dummies, by one prior sd along each of the other directions.
    """

    columns: Array
    references: Array
    moves: Array


def _is_large(factor: Factor) -> TypeGuard[Categorical]:
    return isinstance(factor, Categorical) and not factor.contrasts and factor.width >= _LARGE


def _dummies(encoding: TermEncoding, is_free: Array) -> list[Array]:
    """The columns of each large factor that stands alone in a term."""
    found = []
    stop = 0
    for term in encoding.terms:
        columns = np.arange(stop, stop + product_width(term))
        stop += len(columns)
        if len(term) == 1 and _is_large(term[0]) and is_free[columns].all():
            found.append(columns)
    return found


def takes_intercept(encoding: TermEncoding, likelihood: Likelihood) -> bool:
    """Whether a large factor that is in no other term has a dummy for every level."""
    names = [factor.name for term in encoding.terms for factor in term]
    alone = (term[0] for term in encoding.terms if len(term) == 1)
    return likelihood.family.predictors <= _MOST_DIRECTIONS and any(
        _is_large(each) and each.width == len(each.levels) and names.count(each.name) == 1
        for each in alone
    )


def _along_means(sums: Array, counts: Array, total: float) -> Array:
    """From the sums of centred columns in the levels that have dummies, to moves of those."""
    sums = np.vstack([-sums.sum(0), sums])  # with the reference level first
    counts = np.append(total - counts.sum(), counts)
    means = sums / np.where(counts > _ROUNDING * total, counts, np.inf)[:, None]
    axes, lengths, _ = np.linalg.svd(means - means.mean(0), full_matrices=False)
    root = math.sqrt(len(means))
    axes = axes[:, lengths > _ROUNDING * root]
    if 2 * axes.shape[1] > len(means):  # which would leave too few levels to learn their sd from
        axes = axes[:, :0]
    return root * (axes[1:] - axes[0])


def large_factors(
    encoding: Encoding | None,
    likelihood: Likelihood,
    columns: ColumnStatistics,
    sd: Array,
    free: Array,
    fixed: int,
) -> LargeFactors | None:
    """Among the ``free`` columns, which are some of the first ``fixed``; None if there are none.

    ``sd`` is each column's under the fixed default.
    """
    if len(free) < _LARGE or not isinstance(encoding, TermEncoding):
        return None
    rows = likelihood.rows
    factors = _dummies(encoding, np.isin(np.arange(fixed), free))
    predictors = likelihood.family.predictors
    if not factors or predictors > _MOST_DIRECTIONS:
        return None
    dummies = np.concatenate(factors)
    others = np.setdiff1d(np.arange(fixed), dummies)
    at_origin = float(np.linalg.norm(columns.mean[others] * sd[others]))
    if predictors * len(others) > _MOST_DIRECTIONS:
        others = others[:0]

    weights = likelihood.data.weight
    if weights is None:
        weights = rows.map(lambda y: np.ones(len(y)), (), likelihood.data.y)
    picks = units(rows.p, others + rows.intercept) / columns.scale[others]
    products = (Curvature(rows, weights).times(picks) if len(others) else picks)[rows.intercept :]
    counts = columns.mean * columns.weight
    if not rows.intercept:  # so that no column is centred
        products -= np.outer(counts, columns.mean[others] / columns.scale[others])
    references = np.zeros((rows.d, len(factors)))
    moves = []
    for k, own in enumerate(factors):
        references[own, k] = 1
        along = _along_means(products[own], counts[own], columns.weight)
        along *= np.median(sd[own])
        if not rows.intercept and math.isclose(counts[own].sum(), columns.weight):
            # Their common mean is then the linear predictor at the other columns' origin.
            common = math.hypot(_INTERCEPT * likelihood.unit, likelihood.location, at_origin)
            along = np.column_stack([along, np.full(len(own), common)])
        moves.append(np.zeros((rows.d, along.shape[1])))
        moves[-1][own] = along
    return LargeFactors(dummies, references, np.hstack(moves))
