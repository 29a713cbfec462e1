"""The default prior's scale for many slopes, in a chain that forgets and keeps no rows.

The first rows may have narrowed it, by learning it or to cancel inflation. Held there, it would
shrink slopes that grow later. So each update widens it by MacKay's step, if the posterior asks for
that beyond chance. A dense posterior takes the wider prior at once, and any other as it forgets.
"""

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from fastapprox._types import Array
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.predicting.predictor import RegressionPredictor
from fastapprox.glm.updating.pooling import is_dense
from fastapprox.priors.default_scale import OF_ALL_SLOPES, OF_OTHER_SLOPES
from fastapprox.priors.first import FirstPrior
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.prior import GaussianPrior

_FEWEST = 9  # slopes. The default prior of fewer is hardly narrowed.
# The linear predictor's prior sd, in its unit. Separable classes would widen it without end.
_MOST_SPREAD = 10.0


def _mackay_factor(q: Gaussian, own: Array, sd: Array, predictors: int, noise: float) -> float:
    """That on these slopes' prior sds which their means ask for, beyond chance; or else 1.

    Rows with weights w scatter a mean by only the share ``noise``, Σ w² / Σ w, of what it would
    seem from the posterior. If that were left out, a scale near the noise would never grow.
    """
    squares = (q._theta.reshape(predictors, -1)[:, own] / sd) ** 2
    informed = (1 - q._form.variances().reshape(predictors, -1)[:, own] / sd**2).clip(0)
    expected = informed * (informed + noise * (1 - informed))
    chance = math.sqrt(2) * np.linalg.norm(expected)  # the sd of the squares' sum
    if not chance or squares.sum() < expected.sum() + chance:
        return 1.0
    return math.sqrt(squares.sum() / expected.sum())


def _exchanged(q: Gaussian, old: Gaussian, new: Gaussian) -> Gaussian:
    """With one prior divided out and another multiplied in; may raise LinAlgError."""
    before, after = (GaussianPrior.from_gaussian(each, q._centring) for each in (old, new))
    gained, lost = np.zeros((2, q.dim, q.dim))
    q._form.add_precision(gained)
    after.precision.add_precision(gained)
    before.precision.add_precision(lost)
    form = Dense.from_precision(gained - lost)
    move = form.solve(before.penalty(q._theta)[1] - after.penalty(q._theta)[1])
    return Gaussian._of(q._theta + move, form, q._centring)


def relearned(
    q: Gaussian,
    first: FirstPrior,
    hyper: Hyper,
    earlier: RegressionPredictor,
    columns: ColumnStatistics,
    kept: float,
) -> tuple[Gaussian, FirstPrior, Hyper]:
    """``q``, ``first`` and ``hyper`` at the scale that ``q`` asks for, after it ``kept`` a share.

    ``columns`` are the new batch's.
    """
    if not (reach := first.reach) or len(reach.marks) < _FEWEST:
        return q, first, hyper
    # Σ w and Σ w² after forgetting. New rows add alike to both, so their difference is kept.
    weight = kept * earlier.weight
    squares = kept**2 * (earlier.weight - reach.discount)
    noise = squares / weight if weight else 0.0
    first = replace(first, reach=replace(reach, discount=weight - squares))
    is_learned = reach.marks.copy()
    is_learned[: earlier.leading] = False
    is_learned[first.dummies] = False
    own = np.flatnonzero(is_learned)
    if len(own) < _FEWEST:
        return q, first, hyper
    factor = _mackay_factor(q, own, first.sd[own], earlier.predictors, noise)
    at = own - earlier.leading
    spreads = (first.sd[own] * columns.scale[at])[columns.high[at] > columns.low[at]]
    if spread := float(np.linalg.norm(spreads)):
        factor = min(factor, _MOST_SPREAD * max(reach.unit, reach.spread) / spread)
    if factor <= 1:
        return q, first, hyper

    wider = first.widened(np.where(is_learned, factor, 1.0))
    # It fails if a drift has left the posterior with a wider prior than the first already.
    with suppress(np.linalg.LinAlgError):
        if is_dense(q._form):
            q = _exchanged(q, *map(earlier.first_gaussian, (first, wider)))
    return q, wider, hyper._scaled((OF_ALL_SLOPES, OF_OTHER_SLOPES), factor)
