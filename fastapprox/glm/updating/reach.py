"""A default prior that follows a drift, once that outruns the rows from which it took its scales.

A chain that forgets keeps its first prior, so that a column which goes quiet returns to it. But
that prior was weak only near the first rows. It would hold down a y that grew a hundredfold, the
slope of a column that shrank, or a local trend in a column such as time. So its default parts widen
while such a drift lasts, and the intercepts' part moves. A steady stream leaves them as they were.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.glm.building.groups import sd_names
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.updating.given_sds import GivenSds
from fastapprox.inference.names import Names
from fastapprox.priors.first import FirstPrior, Reach
from fastapprox.tabular.groups import GroupTerm

_MOST_NARROWING = 3  # of a slope's prior, by the intercept's at a distant centre
_SLACK = 3  # up to this factor in a scale, or so many scales in a mean, a drift changes nothing


def _of_responses(reach: Reach) -> float:
    """The factor by which all the default priors have widened."""
    return max(reach.spread / (_SLACK * reach.unit), 1.0)


class Newcomers(NamedTuple):
    """A batch, as a chain's first prior meets it.

    Attributes
    ----------
    likelihood : Likelihood
    columns : ColumnStatistics
    names : Names
    earlier_weight : float
        That of the rows before it, after any forgetting.
    """

    likelihood: Likelihood
    columns: ColumnStatistics
    names: Names
    earlier_weight: float

    @property
    def leading(self) -> int:
        """How many intercepts a linear predictor has."""
        return self.names.leading

    @property
    def centre(self) -> Array:
        """Its own, as in `Centring`. Cutpoints are subtracted, so theirs has the other sign."""
        return -self.columns.mean if self.names.cutpoints else self.columns.mean

    def within_reach(self, first: FirstPrior) -> FirstPrior:
        """The prior to go on with."""
        if not (reach := first.reach):
            return first
        if not (self.leading and reach.marks[0]):  # a stated intercept says nothing of y's level
            return self._rescaled(first, reach, self.likelihood.location)
        return self._recentred(self._rescaled(first, reach, float(first.mean[0])), reach)

    def _averaged_in(self, reach: Reach, about: float) -> Reach:
        """With these rows by their share of the weight, and their responses about this value."""
        batch = self.likelihood
        share = batch.total / (batch.total + self.earlier_weight)
        own = batch.family.spread(batch.rows, batch.data, batch.total, about)
        spread = math.sqrt(share * own**2 + (1 - share) * reach.spread**2)
        columns = self.columns.take(reach.columns)
        means, scales = reach.now.T
        # A column that has gone quiet keeps its scale, or its prior would widen without end.
        own_scales = np.where(columns.high > columns.low, columns.scale, scales)
        means = share * columns.mean + (1 - share) * means
        scales = np.sqrt(share * own_scales**2 + (1 - share) * scales**2)
        return replace(reach, spread=spread, now=np.column_stack([means, scales]))

    def _factors(self, first: FirstPrior, reach: Reach) -> Array:
        """By which each fixed effect's prior is wider than it was at first."""
        (first_means, first_scales), (means, scales) = reach.then.T, reach.now.T
        at = self.leading + reach.columns
        factors = np.ones(len(reach.marks))
        factors[at] = np.maximum(first_scales / (_SLACK * scales), 1)
        # What stands in for an intercept holds at the first rows, so it needs room for any slope
        # over the distance: the lower terms of a product, and everything if there is no intercept.
        distances = np.zeros(len(factors))
        distances[at] = abs(means - first_means) / (_SLACK * first_scales)
        if not self.leading:
            factors = np.maximum(factors, distances.max(initial=0))
        for tied, _ in first.blocks:
            factors[tied] = max(factors[tied].max(), distances[tied].max())
        return np.where(reach.marks, factors * _of_responses(reach), 1.0)

    def _rescaled(self, first: FirstPrior, reach: Reach, about: float) -> FirstPrior:
        """With the default parts as wide as the drift now asks."""
        following = self._averaged_in(reach, about)
        changes = self._factors(first, following) / self._factors(first, reach)
        return replace(first.widened(changes), reach=following)

    def _recentred(self, first: FirstPrior, reach: Reach) -> FirstPrior:
        """With the intercepts' prior at this batch's means of the columns that have gone far.

        The others stay, since a sparse form pays for each column that moves.
        """
        fixed = slice(self.leading, len(reach.marks))
        old = first.centring.centre
        old = np.zeros(len(first.sd) - self.leading) if old is None else old
        sd = first.sd.copy()
        for at, block in first.blocks:  # a product's own sd is mostly cancelled by its lower terms
            sd[at] = block.precision_diagonal() ** -0.5
        gaps = np.zeros(len(sd))
        count = len(gaps[fixed])
        gaps[fixed] = self.centre[:count] - old[:count]
        is_far = abs(gaps) * np.where(sd < np.inf, sd, 0) > _MOST_NARROWING * sd[0]
        if not is_far.any():
            return first
        for at, _ in first.blocks:  # so that a power moves with its variable
            is_far[at] = is_far[at].any()
        centre = old + (is_far * gaps)[self.leading :]
        centring = replace(first.centring, centre=centre, intercept_count=self.leading)
        return replace(first, centring=centring)


def with_hyperpriors_of(
    following: FirstPrior, first: FirstPrior, given: GivenSds, groups: Sequence[GroupTerm]
) -> GivenSds:
    """With the default priors of its sds widened, as from the ``first`` prior to the next."""
    if not (first.reach and following.reach):
        return given
    sds = ["noise_sd"]
    if first.reach.of_groups:
        sds += [name for term in groups for name in sd_names(term)]
    factor = _of_responses(following.reach) / _of_responses(first.reach)
    factors = np.where(np.isin(given.names, sds), factor, 1)
    return replace(given, hyperpriors=factors * given.hyperpriors)
