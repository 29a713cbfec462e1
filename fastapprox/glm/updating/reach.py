"""A default prior that follows a drift, once that outruns the rows from which it took its scales.

A chain that forgets keeps its first prior, so that a column which goes quiet returns to it. But
that prior was weak only near the first rows. It would hold down a y that grew a hundredfold, or a
local trend in a column such as time. So its default parts widen with y, and the intercepts' part
moves with such a column. A steady stream leaves them as they were.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.factored import Factored
from fastapprox.gaussian.low_rank import LowRank
from fastapprox.glm.building.groups import sd_names
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.updating.given_sds import GivenSds
from fastapprox.priors.first import FirstPrior, Reach
from fastapprox.tabular.groups import GroupTerm

_MOST_NARROWING = 3  # of a slope's prior, by the intercept's at a distant centre


def _scaled(block: Any, factor: float) -> Any:
    """From the precision of some coefficients, that of those times the factor."""
    if isinstance(block, LowRank):
        return LowRank(_scaled(block.base, factor), factor * block.directions, block.change)
    if isinstance(block, Factored):
        log_det = block.log_det_whitener - block.dim * math.log(factor)
        return Factored(block.whitener / factor, factor * block.sd, log_det)
    return Diagonal(factor * block.sd)


class Newcomers(NamedTuple):
    """A batch, as a chain's first prior meets it.

    Attributes
    ----------
    likelihood : Likelihood
    earlier_weight : float
        That of the rows before it, after any forgetting.
    centre : ndarray
        Its own, as in `Centring`.
    leading : int
        How many intercepts a linear predictor has.
    """

    likelihood: Likelihood
    earlier_weight: float
    centre: Array
    leading: int

    def within_reach(self, first: FirstPrior) -> FirstPrior:
        """The prior to go on with."""
        if not (reach := first.reach):
            return first
        if not (self.leading and reach.marks[0]):  # a stated intercept says nothing of y's level
            return self._rescaled(first, reach, self.likelihood.location)
        return self._recentred(self._rescaled(first, reach, float(first.mean[0])), reach)

    def _rescaled(self, first: FirstPrior, reach: Reach, about: float) -> FirstPrior:
        """With the default parts as wide as the responses' spread about this value asks."""
        batch = self.likelihood
        own = batch.family.spread(batch.rows, batch.data, batch.total, about)
        share = batch.total / (batch.total + self.earlier_weight)
        spread = math.sqrt(share * own**2 + (1 - share) * reach.spread**2)
        following = replace(reach, spread=spread)
        factor = following.factor / reach.factor
        if factor == 1:
            return replace(first, reach=following)
        sd = first.sd.copy()
        sd[np.flatnonzero(reach.marks)] *= factor
        blocks = tuple(
            (at, _scaled(block, factor) if reach.marks[at].all() else block)
            for at, block in first.blocks
        )
        return replace(first, sd=sd, blocks=blocks, reach=following)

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
    factors = np.where(np.isin(given.names, sds), following.reach.factor / first.reach.factor, 1)
    return replace(given, hyperpriors=factors * given.hyperpriors)
