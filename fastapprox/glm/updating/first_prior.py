"""A regression's first prior, for the group levels that its chain of updates has by now."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fastapprox._later import Later, unread
from fastapprox._types import Array
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.block_diagonal import Repeated
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.groups import NewLevel
from fastapprox.glm.building.prior import Stated
from fastapprox.glm.objective import Regression
from fastapprox.inference.named_blocks import group_blocks
from fastapprox.priors.first import FirstPrior, Reach
from fastapprox.priors.prior import GaussianPrior
from fastapprox.priors.stated import Normal
from fastapprox.tabular.groups import GroupTerm


def first_reach(
    marks: Array, of_groups: bool, unit: float, columns: ColumnStatistics, fixed: int
) -> Reach:
    """With no drift yet. It follows the dense columns that vary, among the first so many."""
    is_followed = (columns.nonzero > columns.weight / 2) & (columns.high > columns.low)
    (followed,) = is_followed[:fixed].nonzero()
    then = np.column_stack([columns.mean[followed], columns.scale[followed]])
    return Reach(marks, of_groups, unit, unit, followed, then, then)


def as_first(
    objective: Regression,
    used: object,
    groups: Sequence[GroupTerm],
    stated: Stated,
    columns: ColumnStatistics,
) -> Later[FirstPrior | None] | None:
    """The prior that a model states, where ``used`` is the slopes' part as a fit learned it."""
    if objective.terms.spiked:
        return None
    size = objective.rows.p
    first_slope = size - objective.width
    first_effect = size - objective.levels
    centring = objective.centring
    unit = objective.likelihood.unit
    default_slopes = objective.terms.defaults
    default_intercept = stated.default_intercept
    default_groups = stated.groups is None
    is_default = stated.slopes is None and stated.intercept is None

    def first(prior: GaussianPrior, used: object) -> FirstPrior | None:
        if prior.sd is None:
            return None
        sd = prior.sd.copy()
        blocks = prior.blocks
        if isinstance(used, Normal):
            sd[first_slope:] = used.sd
            blocks = tuple((at + first_slope, block) for at, block in used._blocks)
        levels = tuple(len(term.levels) for term in groups)
        fixed = tuple(block for block in blocks if block[0][-1] < first_effect)
        marks = np.zeros(first_effect, bool)
        marks[:first_slope] = default_intercept
        marks[default_slopes] = True
        reach = first_reach(marks, default_groups, unit, columns, first_effect - first_slope)
        own_unit = unit if is_default else None
        return FirstPrior(prior.mean[:size], sd, centring, levels, fixed, own_unit, reach)

    return Later(first, unread(objective, "prior"), used)


def with_levels(
    first: FirstPrior,
    groups: Sequence[GroupTerm],
    unseen: Sequence[NewLevel],
    p: int,
    predictors: int,
) -> Gaussian:
    """A level that came later takes a new one's prior; ``p`` counts one predictor's entries."""
    mean = np.empty(p)
    sd = np.empty(p)
    old = np.ones(p, bool)
    correlated = list(first.blocks)
    for (term, block), count, level in zip(
        group_blocks(groups, p), first.levels, unseen, strict=True
    ):
        new = block[count:]
        old[new] = False
        mean[new] = level.mean
        sd[new] = np.sqrt(level.covariance.diagonal())
        if term.correlated and np.tril(level.covariance, -1).any():
            correlated.append((block.ravel(), Repeated(level.root, len(block))))
    mean[old] = first.mean
    sd[old] = first.sd
    centring = first.centring
    if centring.centre is not None and not old.all():  # group columns come last, and have no centre
        centre = np.pad(centring.centre, (0, p - len(first.sd)))
        centring = replace(centring, centre=centre, far=None)
    prior = GaussianPrior.from_blocks(np.tile(mean, predictors), sd, tuple(correlated))
    precision: Any = prior.precision
    return Gaussian._of(prior.mean, precision, centring)
