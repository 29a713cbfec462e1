"""Whether counts vary more than a Poisson or binomial model allows.

The statistic is the score for a variance that grows with the mean's square (Dean, 1992). Unlike
Pearson's it stays calm where means are tiny, and it is zero for a single trial.
"""

import math
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.rows import Rows
from fastapprox.gaussian.centring import Centring
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.objective import Regression
from fastapprox.inference.noise import BINARY, POISSON

_SAMPLE = 10_000  # rows, which are plenty to see a ratio that matters
# The score's null distribution has a long tail where few rows count, so the bar is high.
_LEAST_SCORE, _LEAST_EXCESS, _LEAST_RATIO = 5.0, 10.0, 1.25


def _parts(mean: Array, y: Array, trials: Array | None) -> Array:
    """Each row's variance, its excess over that, and the excess's variance if the model holds."""
    if trials is None:
        return np.stack([mean, (y - mean) ** 2 - y, 2 * mean**2])
    residual, variance = trials * (y - mean), trials * mean * (1 - mean)
    excess = residual**2 - variance - (1 - 2 * mean) * residual
    return np.stack([variance, excess, 2 * variance**2 * (1 - 1 / np.maximum(trials, 1))])


def overdispersion(
    objective: Regression, mean: Array, centring: Centring | None = None
) -> tuple[str, ...]:
    """A sentence on the counts' spread about a fit's ``mean``, if it is clearly too wide.

    The mean is in the user's coordinates, unless it has a ``centring``.
    """
    likelihood = objective.likelihood
    family, stride = likelihood.family, 1 + likelihood.rows.n // _SAMPLE
    counts = family.noise is POISSON
    if not counts and (family.noise is not BINARY or likelihood.trials is None):
        return ()
    theta = objective.centring.seen_from(centring or Centring()).from_user(mean)

    def pick(first: int, y: Array, *_: Any) -> tuple[Array, Array]:
        # One from each run of rows, at random, since data may have a period.
        chosen = np.arange(0, len(y), stride)
        if stride > 1:
            chosen += np.random.default_rng(first).integers(stride, size=len(chosen))
        return (chosen := chosen[chosen < len(y)]), np.ones(len(chosen))

    def summed(rows: Rows, _: object, y: Array, offset: Any, trials: Any, copies: Any) -> Array:
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            eta = rows.times(theta)[:, 0] + (0.0 if offset is None else offset)
            return weighted(_parts(family.response(eta), y, trials), copies).sum(1)

    vectors = likelihood.data.y, likelihood.data.offset, likelihood.trials, likelihood.frequencies
    if stride == 1 and likelihood.rows.in_memory:  # picking all the rows would copy them
        sums = summed(likelihood.rows, None, *vectors)
    else:
        sums = likelihood.rows.on_sample(pick, summed, *vectors)
    variance, excess, spread = sums.tolist()
    least = max(_LEAST_SCORE * math.sqrt(spread), _LEAST_EXCESS, (_LEAST_RATIO - 1) * variance)
    if not excess > least or not variance:
        return ()
    ratio, remedy = 1 + excess / variance, "Use fa.NegativeBinomial, or add" if counts else "Add"
    return (
        f"The counts are overdispersed: their variance is {ratio:,.1f} times what this model "
        f"allows, so its intervals should be about {math.sqrt(ratio):,.1f} times as wide. {remedy} "
        "an effect for each row, as (1 | row), where that column numbers the rows.",
    )
