"""Leave-one-out densities from a posterior's draws, by Pareto-smoothed importance sampling."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.assess.loo_dispersion import binned
from fastapprox.assess.pareto import smooth
from fastapprox.design.blocks import Block
from fastapprox.design.rows import Pass, Sums
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.objective import Regression
from fastapprox.results.result import Result

_MOST_KHAT = 0.7
_BINS = 64  # each about a tenth of the dispersion's sd wide
_EVEN = 0.7  # the effective share of the draws above which weights need no smoothing


def _log_means(logs: Array) -> Array:
    top = logs.max(1)
    return top + np.log(np.exp(logs - top[:, None]).mean(1))


def _by_dispersion(objective: Regression, post: Result) -> Iterator[tuple[Regression, Array]]:
    """The draws in narrow bins of a sampled dispersion, each with the objective at its mean."""
    points = post._held._points
    dispersion = objective.likelihood.dispersion
    if not dispersion or not post.hyper.sd[-1]:
        yield objective, points
        return
    values = dispersion.unconstrained(post.hyper._draws._points[-1])
    for members in binned(values, _BINS):
        likelihood = objective.likelihood.at(values[members].mean())
        yield replace(objective, likelihood=likelihood), points[:, members]


def left_out_of_draws(objective: Regression, post: Result) -> tuple[PerRow, float, int, PerRow]:
    """Pointwise terms, the in-sample density, and how many and which rows' weights fail."""
    likelihood = objective.observations
    count = post._held._points.shape[1]
    parts = [
        (given.losses_of(points), given.observations.constants)
        for given, points in _by_dispersion(objective, post)
    ]

    def losses_at_draws(block: Block, y: Array, offset: Array | None, trials: Array) -> Array:
        found = []
        for losses_of, constants in parts:
            losses = weighted(losses_of(block, y, offset).T, trials)
            found.append(losses + constants(y, trials) if constants else losses)
        return np.ascontiguousarray(np.vstack(found).T)

    def step(total: Sums, block: Block, y: Array, offset: Any, *counts: Any) -> Array:
        with np.errstate(all="ignore"):  # a row of no weight may overflow
            copies, trials = (np.ones(len(y)) if each is None else each for each in counts)
            losses = losses_at_draws(block, y, offset, trials)
            logs = weighted(losses.T, np.minimum(copies, 1)).T
            weights = np.exp(logs - logs.max(1, keepdims=True))
            failed = np.zeros(len(y), bool)
            for row in np.flatnonzero(weights.mean(1) ** 2 < _EVEN * np.square(weights).mean(1)):
                logs[row], khat = smooth(logs[row])
                failed[row] = khat > _MOST_KHAT
            total[0] += float(weighted(_log_means(-losses), copies).sum())
            total[1] += int(failed.sum())
            return np.column_stack([_log_means(logs - losses) - _log_means(logs), failed])

    extra = objective.predictors * count
    work = Pass(step, lambda: Sums([0.0, 0]), (2,), cost=count, entries=2**19, extra=extra)
    y, _, offset = likelihood.data
    vectors = y, offset, likelihood.frequencies, likelihood.trials
    (within, failed), found = likelihood.rows.scan(work, *vectors)
    return likelihood.rows.place(found[:, 0]), within, failed, found[:, 1]
