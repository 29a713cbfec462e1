"""Room in the default prior for the dummies of a large factor, in two kinds of direction.

Independent dummies pin the reference level to the mean of the others, ever more tightly as they
grow in number. So the reference gets an effect of its own, which moves all the contrasts together.
In a product with the factor, it gets a slope of its own likewise.

They also say that the levels' effects are unrelated to the other columns, and so leave differences
between levels to those columns' slopes. But a factor is put in a model to adjust for just those. So
the effects may follow the other columns' means in each level, which is Mundlak's device, and the
slopes are then those within levels. Likewise the levels' slopes in a product may follow each
level's own slope of the other columns.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.curvature import Curvature
from fastapprox.design.inputs import Design
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.factored import Mixing
from fastapprox.gaussian.form import Precision, units
from fastapprox.glm.building.default_prior.dummies import LARGE, is_large, large_dummies
from fastapprox.glm.building.default_prior.intercept import default_intercept
from fastapprox.glm.building.default_prior.matched import refuse_matched_sets
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.priors.default_scale import DefaultSlopes
from fastapprox.priors.factor_levels import LearnedLevels, with_directions
from fastapprox.tabular.encoding import TermEncoding

# In all linear predictors together. Each direction costs a solve in every factorisation.
_MOST_DIRECTIONS = 64
_LEVELS_FOR_EACH = 3  # direction, which leaves enough to learn their sd from
_EVENTS_FOR_EACH = 12  # likewise. No learned scale shrinks a direction, so the data must pin it.
_MOST_BETWEEN = 0.9999  # of a variance
_ROUNDING = 1e-12  # likewise


class LargeFactors(NamedTuple):
    """The directions in which their slopes get room, once any products are centred.

    Attributes
    ----------
    columns : ndarray
        Their dummies, and those dummies' products.
    is_product : ndarray of shape (d,)
        Marks those products.
    references : ndarray of shape (d, runs)
        The moves by one prior sd of every level but the reference, under the fixed default.
    moves : ndarray of shape (d, k)
        Those along each of the other directions.
    """

    columns: Array
    is_product: Array
    references: Array
    moves: Array

    def precision(self, own: Array, sd: Array, mixing: Mixing | None = None) -> Precision:
        """That of the columns ``own``, under the fixed default ``sd`` and these directions."""
        directions = _not_zero(np.hstack([self.references, self.moves])[own])
        if mixing and not directions.size:
            return mixing.precision(sd[own])
        return with_directions(sd[own], directions, mixing)

    def learned_term(
        self, term: DefaultSlopes, own: Array, sd: Array, mixing: Mixing | None = None
    ) -> LearnedLevels:
        """The ``term`` of the columns ``own``, with these directions."""
        references = _not_zero(self.references[own])
        for_unit_scale = term.units / sd[own]
        for reference in references.T:
            reference *= np.median(for_unit_scale[reference != 0])
        return LearnedLevels(
            term.positions,
            term.hyperparameters,
            term.labels,
            term.units,
            extra_width=term.extra_width,
            rows=term.rows,
            scaled=references,
            owners=term.labels[(references != 0).argmax(0)],
            fixed=_not_zero(self.moves[own]),
            mixing=mixing,
        )


def _not_zero(directions: Array) -> Array:
    return directions[:, directions.any(0)]


def takes_intercept(encoding: TermEncoding, likelihood: Likelihood) -> bool:
    """Whether a large factor that is in no other term has a dummy for every level."""
    names = [factor.name for term in encoding.terms for factor in term]
    alone = (term[0] for term in encoding.terms if len(term) == 1)
    return likelihood.family.predictors <= _MOST_DIRECTIONS and any(
        is_large(each) and each.width == len(each.levels) and names.count(each.name) == 1
        for each in alone
    )


def _whitened_sums(likelihood: Likelihood, columns: ColumnStatistics, others: Array) -> Array:
    """Each column's weighted products with uncorrelated combinations of the ``others``.

    Those are centred, and have variance 1. For a dummy, the products are their sums in its level.
    """
    rows = likelihood.rows
    if not 0 < likelihood.family.predictors * len(others) <= _MOST_DIRECTIONS:
        return np.zeros((rows.d, 0))
    scale = columns.scale[others]
    picks = units(rows.p, others + rows.intercept) / scale
    products = Curvature(rows, likelihood.row_weights()).times(picks)[rows.intercept :]
    if not rows.intercept:  # so that no column is centred
        products -= columns.weight * np.outer(columns.mean, columns.mean[others] / scale)
    variances, axes = np.linalg.eigh(products[others] / scale[:, None] / columns.weight)
    varies = variances > _ROUNDING
    return products @ (axes[:, varies] / np.sqrt(variances[varies]))


def _along_means(sums: Array, counts: Array, total: float, most: int) -> Array:
    """Moves of the levels' effects, with the reference first. Each has mean 0 and sd 1.

    They follow the level means of the combinations that vary most between levels, which are the
    canonical variates. One that is constant within levels has its own slope to follow them, and a
    second would leave that undetermined.
    """
    sums = np.vstack([-sums.sum(0), sums])  # with the reference level first
    counts = np.append(total - counts.sum(), counts)
    means = sums / np.where(counts > _ROUNDING * total, counts, np.inf)[:, None]
    between, variates = np.linalg.eigh(means.T @ sums / total)
    variates = variates[:, (between > _ROUNDING) & (between < _MOST_BETWEEN)][:, ::-1]
    means = means @ variates[:, : min(most, len(means) // _LEVELS_FOR_EACH)]
    return np.linalg.qr(means - means.mean(0)).Q * math.sqrt(len(means))


def large_factors(
    design: Design,
    likelihood: Likelihood,
    columns: ColumnStatistics,
    sd: Array,
    chosen: Array,
    events: float,
    centred: Callable[[Array], Array],
) -> LargeFactors | None:
    """Among the ``chosen`` columns; None if there are none.

    ``sd`` has the fixed effects' under the fixed default. ``events`` are one linear predictor's.
    ``centred`` turns sums with the columns into those with the centred ones, at a dummy's scale.
    """
    if len(chosen) < LARGE or likelihood.family.predictors > _MOST_DIRECTIONS:
        return None
    rows = likelihood.rows
    found = large_dummies(design, likelihood.data.weight, columns, chosen, rows.intercept)
    alone, in_products, lows, steps = found
    if not (runs := alone + in_products):
        return None
    counts = (columns.mean - lows) / steps * columns.weight
    refuse_matched_sets(design, likelihood, found, counts)
    has_every_level = [math.isclose(counts[own].sum(), columns.weight) for own in runs]
    # Columns that a model has left out keep a mean of zero, so their levels are predicted as a
    # reference is. That must then stay at the mean of the others.
    is_free = np.logical_or(has_every_level, not design.is_narrowed)
    references = np.zeros((rows.d, len(runs)))
    typical = [float(np.median(sd[own] * steps[own])) for own in runs]
    for k, own in enumerate(runs):
        references[own, k] = is_free[k] * typical[k] / steps[own]

    dummies = np.sort(np.concatenate(runs))
    others = np.setdiff1d(np.flatnonzero(columns.nonzero[: len(sd)]), dummies)
    sums = _whitened_sums(likelihood, columns, others)
    most = max(int(events / _EVENTS_FOR_EACH / len(runs)), 1)
    moves = [np.zeros((rows.d, 0))]
    for k, own in enumerate(alone):
        in_levels = sums[own] / steps[own, None]
        effects = typical[k] * _along_means(in_levels, counts[own], columns.weight, most)
        along = effects[1:] - is_free[k] * effects[0]
        if not rows.intercept and has_every_level[k]:
            # Their common mean is then the linear predictor at the other columns' origin.
            at_origin = np.linalg.norm(columns.mean[others] * sd[others])
            common = math.hypot(*default_intercept(likelihood), at_origin)
            along = np.column_stack([along, np.full(len(own), common)])
        moves.append(np.zeros((rows.d, along.shape[1])))
        moves[-1][own] = along / steps[own, None]
    is_product = np.zeros(rows.d, bool)
    sums = centred(sums) if in_products else sums
    most = min(most, _MOST_DIRECTIONS // len(runs))
    for k, own in enumerate(in_products, len(alone)):
        is_product[own] = True
        sizes = columns.nonzero[own]
        apart = sums[own] - np.outer(sizes / max(sizes.sum(), 1e-300), sums[own].sum(0))
        effects = typical[k] * _along_means(apart, sizes, columns.weight, most)
        moves.append(np.zeros((rows.d, effects.shape[1])))
        moves[-1][own] = effects[1:] - effects[0]
    return LargeFactors(dummies, is_product, references, np.hstack(moves))
