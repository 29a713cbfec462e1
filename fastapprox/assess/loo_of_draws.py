"""Leave-one-out densities from a posterior's draws, by Pareto-smoothed importance sampling."""

from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.assess.pareto import smooth
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Sums
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.objective import Regression

_MOST_KHAT = 0.7
_EVEN = 0.7  # the effective share of the draws above which weights need no smoothing


def _log_means(logs: Array) -> Array:
    top = logs.max(1)
    return top + np.log(np.exp(logs - top[:, None]).mean(1))


def left_out_of_draws(objective: Regression, points: Array) -> tuple[PerRow, float, int]:
    """Pointwise terms, the in-sample density, and the number of rows whose weights fail."""
    likelihood, rows, m = objective.observations, objective.observations.rows, objective.predictors
    constants, count, losses_of = likelihood.constants, points.shape[1], objective.losses_of(points)

    def step(total: Sums, block: Block, y: Array, offset: Any, *counts: Any) -> Array:
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            copies, trials = (np.ones(len(y)) if each is None else each for each in counts)
            losses = weighted(losses_of(block, y, offset).T, trials).T
            logs = weighted(losses.T, np.minimum(copies, 1)).T
            weights = np.exp(logs - logs.max(1, keepdims=True))
            for row in np.flatnonzero(weights.mean(1) ** 2 < _EVEN * np.square(weights).mean(1)):
                logs[row], khat = smooth(logs[row])
                total[1] += khat > _MOST_KHAT
            constant = constants(y, trials) if constants else 0.0
            total[0] += float(weighted(_log_means(-losses) - constant, copies).sum())
            return _log_means(logs - losses) - _log_means(logs) - constant

    work = Pass(step, lambda: Sums([0.0, 0]), (), cost=count, entries=2**19, extra=m * count)
    y, _, offset = likelihood.data
    (within, failed), pointwise = rows.scan(
        work, y, offset, likelihood.frequencies, likelihood.trials
    )
    return pointwise, within, failed
