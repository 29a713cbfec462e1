"""A default prior that widens as a drift outruns the rows from which it took its scales.

A chain that forgets keeps its first prior, so that a column which goes quiet returns to it. But
that prior was weak only near the first rows. It would hold down a y that grew a hundredfold, or a
local trend in a column such as time. So its default parts widen when a batch lies beyond their
reach. They never narrow, and a stream with no drift leaves them as they were.
"""

import math
from dataclasses import replace

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.diagonal import Diagonal
from fastapprox.gaussian.factored import Factored
from fastapprox.gaussian.form import Precision
from fastapprox.gaussian.low_rank import LowRank
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.priors.first import FirstPrior

_MOST_UNITS = 4  # from the prior's mean, at which a batch's responses may lie in the mean square
_MOST_NARROWING = 3  # of a slope's prior, by the intercept's at a distant centre


def _wider(block: Precision, factor: float) -> Precision:
    """That of the coefficients times the factor."""
    if isinstance(block, LowRank):
        base = _wider(block.base, factor)
        return replace(block, base=base, directions=factor * block.directions)  # type: ignore[arg-type]
    if isinstance(block, Factored):
        log_det = block.log_det_whitener - block.dim * math.log(factor)
        return Factored(block.whitener / factor, factor * block.sd, log_det)
    return Diagonal(factor * np.sqrt(block.variances()))


def _in_unit_of(batch: Likelihood, first: FirstPrior, has_intercept: bool) -> FirstPrior:
    """With the default parts in the unit of these responses, if that is far larger."""
    about = float(first.mean[0]) if has_intercept else batch.location
    spread = batch.family.spread(batch.rows, batch.data, batch.total, about)
    if spread <= _MOST_UNITS * first.unit:
        return first
    factor = spread / first.unit
    sd = first.sd.copy()
    sd[np.flatnonzero(first.defaults)] *= factor
    blocks = tuple(
        (at, _wider(block, factor) if first.defaults[at].all() else block)
        for at, block in first.blocks
    )
    return replace(first, sd=sd, blocks=blocks, unit=spread)


def _seen_from(centre: Array, first: FirstPrior, leading: int) -> FirstPrior:
    """With room in the intercepts for a line through this centre, whatever its slopes.

    Their prior holds at the first rows' centre, so it would tie every later line to that point.
    """
    count = len(first.defaults) - leading
    origin = first.centring.centre
    gaps = abs(centre[:count] - (0.0 if origin is None else origin[:count]))
    slopes = first.sd.copy()
    for at, block in first.blocks:  # a product's own sd is mostly cancelled by its lower terms
        slopes[at] = block.precision_diagonal() ** -0.5
    slopes = slopes[leading : leading + count]
    reach = np.max(gaps * np.where(slopes < np.inf, slopes, 0), initial=0) / _MOST_NARROWING
    if reach <= first.sd[0]:
        return first
    sd = first.sd.copy()
    sd[:leading] = reach
    return replace(first, sd=sd)


def within_reach(first: FirstPrior, batch: Likelihood, centre: Array, leading: int) -> FirstPrior:
    """The prior to go on with after this batch. It has ``leading`` intercepts."""
    if not first.defaults.any():
        return first
    has_intercept = bool(leading and first.defaults[0])
    first = _in_unit_of(batch, first, has_intercept)
    return _seen_from(centre, first, leading) if has_intercept else first
