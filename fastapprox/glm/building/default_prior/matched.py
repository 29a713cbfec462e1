"""Matched sets, in which the design gives each level of a factor exactly one case.

Such rows are not independent. With an effect for each set, a binary model overstates every slope:
twice over for pairs. No prior mends that, since the likelihood itself is wrong.
"""

from collections.abc import Sequence

import numpy as np

from fastapprox._types import Array
from fastapprox.design.inputs import Design
from fastapprox.glm.building.default_prior.dummies import Dummies
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.inference.names import Names
from fastapprox.inference.noise import BINARY

_LEAST_SHARE = 0.95  # of the levels. Among like and independent rows, chance gives a half at most.
_MOST_ROWS = 10  # in a set, where the slopes are still a tenth too large


def refuse_matched_sets(
    design: Design, likelihood: Likelihood, dummies: Dummies, counts: Array
) -> None:
    """Raise if a large factor's levels are such sets. ``counts`` has each dummy's rows."""
    if likelihood.family.noise is not BINARY:
        return
    runs = [own for own in dummies.alone if np.median(counts[own]) <= _MOST_ROWS]
    if not runs:
        return
    events = _events(design, likelihood, dummies)
    for own in runs:
        own = own[counts[own] > 0]
        for cases in events[own], counts[own] - events[own]:  # either class may be the cases
            is_set = np.isclose(cases, 1) & (counts[own] > 1.5)
            if is_set.mean() >= _LEAST_SHARE:
                raise ValueError(_message(Names(design.names, design.rows.d, False), own))


def _events(design: Design, likelihood: Likelihood, dummies: Dummies) -> Array:
    """Those in each dummy's rows."""
    rows = design.rows
    y, weight, _ = likelihood.data
    in_rows = rows.map(lambda y, weight: weighted(y, weight)[:, None], (1,), y, weight)
    sums = rows.transposed_times(in_rows)[-rows.d :, 0]
    return (sums - dummies.lows * likelihood.total * likelihood.share[0]) / dummies.steps


def _message(names: Sequence[str], own: Array) -> str:
    return (
        f"Each level from {names[own[0]]!r} to {names[own[-1]]!r} has one case, as in a matched "
        "case-control study or a choice among alternatives. A binary model with an effect for each "
        "set overstates the slopes, twice over for pairs. For conditional logistic regression, fit "
        "the same columns by fa.Poisson with prior=fa.Flat(), and 1 for a case. Its intercepts, of "
        "which it may warn, mean nothing."
    )
