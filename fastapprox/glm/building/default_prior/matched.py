"""Matched sets, in which the design fixes the number of cases in each level of a factor.

Such rows are not independent. With an effect for each set, a binary model overstates every slope:
twice over for pairs. No prior mends that, since the likelihood itself is wrong.
"""

import numpy as np

from fastapprox._types import Array
from fastapprox.design.inputs import Design
from fastapprox.design.statistics import ColumnStatistics
from fastapprox.glm.building.default_prior.dummies import LARGE, Dummies, formula_terms
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.inference.names import Names
from fastapprox.inference.noise import BINARY
from fastapprox.tabular.factors import Categorical

_LEAST_SHARE = 0.95  # of the levels. Among like and independent rows, chance gives a half at most.
_MOST_ROWS = 20  # in a set, where the slopes are still a twentieth too large
_FEWEST_DUMMIES = 9  # whose pairs all have one case by a chance of 1 in 500 at most
_MOST_IN_FEW = 4  # rows in a set, where the slopes are a third too large
_ONE_CASE = (
    "has one case, as in a matched case-control study or a choice among alternatives. A binary "
    "model with an effect for each set overstates the slopes, twice over for pairs. For "
    "conditional logistic regression, fit the same columns by fa.Poisson with prior=fa.Flat(), "
    "and 1 for a case. Its intercepts, of which it may warn, mean nothing."
)
_SEVERAL_CASES = (
    "has the same number or share of cases, as in a matched case-control study. A binary model "
    "with an effect for each set overstates the slopes, by a third for sets of four. Such data "
    "need conditional logistic regression, as by statsmodels' ConditionalLogit. If only "
    "predictions matter, state a prior such as fa.LearnedNormal(autoscale=True)."
)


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
        if refusal := _refusal(events[own], counts[own] - events[own]):
            names = Names(design.names, design.rows.d, False)
            raise ValueError(f"Each level from {names[own[0]]!r} to {names[own[-1]]!r} {refusal}")


def refuse_few_matched_sets(
    design: Design, likelihood: Likelihood, columns: ColumnStatistics, chosen: Array
) -> None:
    """The same for a formula's smaller factors, if their sets are so small that the bias shows."""
    if likelihood.family.noise is not BINARY or len(chosen) < _FEWEST_DUMMIES:
        return
    counts = columns.mean * columns.weight
    runs = [
        own
        for (factor, *others), own in formula_terms(design)
        if not others and isinstance(factor, Categorical) and not factor.contrasts
        if _FEWEST_DUMMIES <= len(own) < LARGE and np.median(counts[own]).round() <= _MOST_IN_FEW
        if np.isin(own, chosen).all()
    ]
    dummies = Dummies(runs, [], np.zeros(len(counts)), np.ones(len(counts)))
    refuse_matched_sets(design, likelihood, dummies, counts)


def _events(design: Design, likelihood: Likelihood, dummies: Dummies) -> Array:
    """Those in each dummy's rows."""
    rows = design.rows
    y, weight, _ = likelihood.data
    in_rows = rows.map(lambda y, weight: weighted(y, weight)[:, None], (1,), y, weight)
    sums = rows.transposed_times(in_rows)[-rows.d :, 0]
    return (sums - dummies.lows * likelihood.total * likelihood.share[0]) / dummies.steps


def _refusal(events: Array, others: Array) -> str | None:
    """The rest of the message, if levels with these counts of each class are matched sets."""
    has_both = np.minimum(events, others) > 0.5

    def is_fixed(values: Array, usual: float) -> bool:
        return bool(np.mean(has_both & np.isclose(values, usual)) >= _LEAST_SHARE)

    if is_fixed(events, 1) or is_fixed(others, 1):  # either class may be the cases
        return _ONE_CASE
    shares = events / (events + others)  # which are all that frequency matching fixes
    if any(is_fixed(each, np.median(each)) for each in (events, others, shares)):
        return _SEVERAL_CASES
    return None
