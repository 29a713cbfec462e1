"""The part of their linear predictors that the rows of one level share, in a fit by sites.

Given all other coefficients, a level's effects have the precision of their prior plus Σ τ z zᵀ over
its rows. But the rest of each row's predictor, such as a crossed factor's effect, takes up part of
any move. So each τ counts only by the share that is left, which is exact if those rests are
independent. The effects are then written as standard normal along the axes that the rows inform
most. Those do not depend on the origin or the units of a slope's variable.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass
from fastapprox.gaussian.form import Precision
from fastapprox.glm.hierarchy.groupings import Grouping, Members
from fastapprox.glm.hierarchy.nesting import Tie, Totals
from fastapprox.glm.likelihoods.likelihood import Likelihood


def _along(axes: Array, members: Members) -> Array:
    """The rows' entries times their levels' axes."""
    return np.einsum("re,rea->ra", members.entries, axes[members.levels])


def _transmitted(given_others: Array, members: Members, tau: Array, variance: Array) -> Array:
    """The share of a move in its level's effects that stays in each row's linear predictor.

    The rest of that predictor, whose variance is r, moves back by τ r of it.
    """
    own = _along(given_others, members)
    rest = np.maximum(variance - np.vecdot(own, own), 0)
    return np.maximum(1 - tau * rest, 0)


class OwnParts(NamedTuple):
    """Of all the levels of one factor.

    Attributes
    ----------
    grouping : Grouping
    axes : ndarray of shape (levels, effects, axes)
        How far a level's effects move for one sd along each.
    given_others : ndarray
        The same if all other coefficients are held.
    variance : float
        What they add to a row's linear predictor, averaged within levels and then over them.
    information : float
        Fisher's, on the log of a common scale of the factor's effects.
    ties : list of Tie
        With the factors around it. Its effects then stand for its totals.
    """

    grouping: Grouping
    axes: Array
    given_others: Array
    variance: float
    information: float
    ties: list[Tie]

    @classmethod
    def of(
        cls,
        grouping: Grouping,
        likelihood: Likelihood,
        prior: Precision,
        sites: PerRow,
        variances: PerRow,
    ) -> "OwnParts":
        """``sites`` has the curvature of all a row's copies in its first column."""
        moments = partial(_level_moments, grouping, likelihood, sites, variances)
        given_others = Totals.of(grouping, prior, moments(None)[0]).axes
        of_rows, mean_squares = moments(given_others)
        _, axes, shares, ties = Totals.of(grouping, prior, of_rows)
        variance = (axes * (mean_squares @ axes)).sum((1, 2)).mean()
        information = 2 * np.square(shares).sum()
        return cls(grouping, axes, given_others, float(variance), float(information), ties)

    @property
    def axis_count(self) -> int:
        """As many as a level has effects, up to three."""
        return self.axes.shape[2]

    def loadings(self, members: Members, tau: Array, variance: Array) -> Array:
        """How far these rows' linear predictors move for one sd along each axis of their level."""
        shares = _transmitted(self.given_others, members, tau, variance)
        return shares[:, None] * _along(self.axes, members)


def _level_moments(
    grouping: Grouping,
    likelihood: Likelihood,
    sites: PerRow,
    variances: PerRow,
    given_others: Array | None,
) -> tuple[Array, Array]:
    """For each level, Σ τ z zᵀ over its rows' entries z, and the mean of z zᵀ.

    With the axes ``given_others``, each τ counts by its `_transmitted` share.
    """
    count = len(grouping.positions)
    effects = grouping.width
    members_of = grouping.reader(likelihood)

    def add(sums: Array, block: Block, sites: Array, variance: Array, copies: Array | None) -> None:
        members = members_of(block)
        copies = np.ones(len(sites)) if copies is None else copies
        tau = np.maximum(sites[:, 0], 0)
        if given_others is not None:
            tau *= _transmitted(given_others, members, tau / np.maximum(copies, 1), variance)
        entries = members.entries
        products = (entries[:, :, None] * entries[:, None]).reshape(len(entries), -1)
        values = np.column_stack([entries.any(1), products])
        members.add_by_level(values, tau, sums[0])
        members.add_by_level(values, copies, sums[1])

    work = Pass(add, lambda: np.zeros((2, count + 1, 1 + effects**2)), extra=3 * effects**2)
    sums = likelihood.rows.scan(work, sites, variances, likelihood.frequencies)[0]
    by_curvature, by_copies = sums[:, 1:]
    sizes = by_copies[:, :1]
    means = by_copies[:, 1:] / np.where(sizes > 0, sizes, 1)
    shape = count, effects, effects
    return by_curvature[:, 1:].reshape(shape), means.reshape(shape)
