"""Whether counts vary more than a Poisson or binomial model allows.

The statistic is the score for a variance that grows with the mean's square (Dean, 1992). Unlike
Pearson's it stays calm where means are tiny, and it is zero for a single trial.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.rows import Rows
from fastapprox.gaussian.centring import Centring
from fastapprox.glm.diagnosing.samples import one_in_each_run
from fastapprox.glm.likelihoods.family import Family
from fastapprox.glm.objective import Regression
from fastapprox.inference.model import Fit
from fastapprox.inference.noise import BINARY, POISSON
from fastapprox.kernels.link import NOTHING
from fastapprox.kernels.overdispersion import score_sums

_SAMPLE = 10_000  # rows, which are plenty to see a ratio that matters
# The score's null distribution has a long tail where few rows count, so the bar is high.
_LEAST_SCORE = 5.0
_LEAST_EXCESS = 10.0
_LEAST_RATIO = 1.25
_MOST_PREDICTOR = 700.0


def _sums(
    family: Family, theta: Array, rows: Rows, factors: Array | None, y: Array, *vectors: Any
) -> tuple[float, float, float]:
    """See `kernels.overdispersion`. ``vectors`` are the offset, the trials and the frequencies."""
    offset, *counts = vectors
    eta = rows.times(theta)[:, 0]
    if offset is not None:
        eta += offset
    np.minimum(eta, _MOST_PREDICTOR, out=eta)  # a row of no weight may overflow
    trials, copies = (NOTHING if each is None else each for each in counts)
    return score_sums(family.response(eta), y, trials, copies)


def overdispersion(
    objective: Regression, mean: Array, centring: Centring | None = None
) -> tuple[str, ...]:
    """A sentence on the counts' spread about a fit's ``mean``, if it is clearly too wide.

    The mean is in the user's coordinates, unless it has a ``centring``.
    """
    likelihood = objective.likelihood
    family = likelihood.family
    counts = family.noise is POISSON
    if not counts and (family.noise is not BINARY or likelihood.trials is None):
        return ()
    if centring is not objective.centring:
        mean = objective.centring.seen_from(centring or Centring()).from_user(mean)

    rows = likelihood.rows
    stride = 1 + rows.n // _SAMPLE
    vectors = likelihood.data.y, likelihood.data.offset, likelihood.trials, likelihood.frequencies
    if stride == 1 and rows.in_memory:  # picking all the rows would copy them
        sums = _sums(family, mean, rows, None, *vectors)
    else:
        sums = rows.on_sample(
            partial(one_in_each_run, stride), partial(_sums, family, mean), *vectors
        )
    variance, excess, spread = sums
    least = max(_LEAST_SCORE * math.sqrt(spread), _LEAST_EXCESS, (_LEAST_RATIO - 1) * variance)
    if not excess > least or not variance:
        return ()
    ratio = 1 + excess / variance
    remedy = "Use fa.NegativeBinomial, or add" if counts else "Add"
    return (
        f"The counts are overdispersed: their variance is {ratio:,.1f} times what this model "
        f"allows, so its intervals should be about {math.sqrt(ratio):,.1f} times as wide. {remedy} "
        "an effect for each row, as (1 | row), where that column numbers the rows.",
    )


def overdispersion_of(objective: Regression, fit: Fit) -> tuple[str, ...]:
    """The same for a fit, unless it failed to converge, which would explain any spread."""
    if not fit.converged:
        return ()
    return overdispersion(objective, fit.mean, fit.centring or objective.centring)
