"""Leave-one-out densities by refitting, for the few rows that cannot be divided out.

A row's density given the others is the evidence with it over the evidence without it. That ratio
averages over every hyperparameter, and both fits have the prior that all the rows set.
"""

import math
from dataclasses import replace

import numpy as np

from fastapprox._arguments import lazy_rng
from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.glm.engine import fit_regression
from fastapprox.glm.objective import Regression
from fastapprox.glm.updating.contradiction import conflict_in_noise
from fastapprox.inference.settings import Settings
from fastapprox.results.posterior import Posterior

_MOST_REFITS = 32
_MOST_WORK = 1e7  # values of X, over all the refits
_TOL = 0.01


def can_refit(objective: Regression, post: Posterior, count: int) -> bool:
    """Whether so many refits are quick, and their evidences are integrals and not maxima."""
    rows = objective.rows
    is_quick = rows.in_memory and count <= _MOST_REFITS and count * rows.work <= _MOST_WORK
    is_integrated = not objective.hyperparameters or post.hyper.sd.all()
    return bool(is_quick and is_integrated and post.covariance == "full")


def by_refits(objective: Regression, method: str, positions: Array) -> Array:
    """The log density of each of these rows given the others; NaN where those have no fit."""
    likelihood = objective.likelihood
    frequencies = likelihood.frequencies
    if frequencies is None:
        frequencies = np.ones(objective.rows.n)

    def log_evidence(changed: Array) -> float:
        reweighted = replace(objective, likelihood=likelihood.reweighted(changed))
        settings = Settings("full", _TOL, None, None, lazy_rng(0))
        try:
            fit = fit_regression(reweighted, method, settings)
        except FitError:  # as when the row alone informs a coefficient whose prior is flat
            return math.nan
        # An update's prior for a dispersion is log-normal, which the earlier rows' tails are not.
        if not fit.converged or conflict_in_noise(reweighted, fit).is_significant:
            return math.nan
        return fit.log_evidence

    def with_copies(row: int, copies: float) -> float:
        if copies == frequencies[row]:
            return whole
        changed = frequencies.copy()
        changed[row] = copies
        return log_evidence(changed)

    whole = log_evidence(frequencies)
    densities = []
    for row in positions:
        others = max(frequencies[row] - 1, 0.0)
        densities.append(with_copies(row, others + 1) - with_copies(row, others))
    return np.array(densities)
