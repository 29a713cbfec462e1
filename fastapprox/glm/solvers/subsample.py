"""A start for the search on all rows, from a weighted sample of them.

The sample is spread evenly, since files come sorted. It favours a rare outcome, and takes every
row that has a rare feature: those few rows are all that some coefficients have to go on.
"""

import math
from typing import Any

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array, PerRow
from fastapprox.design.rows import Rows
from fastapprox.glm.likelihood import Likelihood, Responses, weighted
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.compiled import head_start
from fastapprox.glm.solvers.dense import factor_cost, factor_of, refresh_cost
from fastapprox.glm.solvers.newton import find_mode
from fastapprox.glm.solvers.search import Search
from fastapprox.glm.solvers.steering import Steering
from fastapprox.kernels.runtime.jit import frozen

_RUN = 8  # rows are taken in runs, which share cache lines and pages
_MOST_ENTRIES = 2**23
_ENOUGH = 100  # sampled rows that give a fair idea of a feature's effect


def _rare_features(objective: Regression, stride: int) -> PerRow | None:
    """For each row, a number that is zero unless it has a feature that a sample would miss."""
    rows, shares = objective.rows, objective.density
    if shares is None or not (few := (shares > 0) & (shares * rows.n < _ENOUGH * stride)).any():
        return None
    order = np.flatnonzero(few)[np.argsort(shares[few], kind="stable")]
    rare = order[np.cumsum(shares[order]) < 1 / 8]
    centre, probe = objective.centring.centre, np.zeros(rows.p)
    probe[rows.intercept + rare] = 1 / np.maximum(objective.reach[rows.intercept + rare], 1e-300)
    if centre is not None:
        probe[0] = centre @ probe[1:]
    return rows.times(probe)[:, 0]


def sample_start(
    objective: Regression, theta: Array, search: Search
) -> tuple[Array, Steering | None]:
    """The mode and Hessian for a sample of the rows, where that is much cheaper than all."""
    rows, likelihood, cost = objective.rows, objective.likelihood, refresh_cost(objective)
    wanted = max(min(rows.n / 16, _MOST_ENTRIES * rows.n / rows.work), 12 * objective.dim, 1000)
    stride = int(rows.n // wanted)
    if stride < 4 or rows.work < 3e5 or factor_cost(objective) > cost / 2:
        return head_start(objective, theta, search), None
    # Not the objective itself, whose rows must not travel to a Dask worker.
    parts = objective.prior, objective.reach, objective.names, objective.centring
    terms, total, share = likelihood.terms, likelihood.total, likelihood.share
    usual = round(share[0]) if len(share) == 1 else -1
    rarity = abs(share[0] - usual) if usual in (0, 1) else 1.0
    # A sample's mode lies about this many sds from the true one, so it needs no more precision.
    noise = math.sqrt(objective.dim * stride)

    def pick(first: int, y: Array, _: Any, __: Any, features: Array | None) -> tuple[Array, Array]:
        starts = np.arange(0, len(y), _RUN * stride)
        rng = np.random.default_rng(first + len(y))  # or short blocks might all give no row
        starts += _RUN * rng.integers(stride, size=len(starts))
        chosen = (starts[:, None] + np.arange(_RUN)).ravel()
        groups = [(chosen[chosen < len(y)], stride)]
        if rarity < 0.05 and 0 < len(rare := np.flatnonzero(y != usual)) < len(y) / 10:
            step, chosen = 1 + 2 * stride * len(rare) // len(y), groups[0][0]
            groups = [(chosen[y[chosen] == usual], stride), (rare[::step], step)]
        if features is not None:
            whole = np.abs(features) > 1e-6
            groups = [(some[~whole[some]], step) for some, step in groups]
            groups.append((np.flatnonzero(whole), 1))
        factors = np.concatenate([np.full(len(some), float(step)) for some, step in groups])
        return np.concatenate([some for some, _ in groups]), factors

    def solve(rows: Rows, factors: Array, y: Array, mass: Any, offset: Any, rare: Any) -> Any:
        data = Responses(y, frozen(weighted(factors, mass)), offset)
        sample = Regression(Likelihood(rows, terms, data, total, share), *parts)
        renew = cost < 2 * stride  # whether a second Hessian costs less than the passes it saves
        try:
            rough = Search(0.1 * noise if rare is None else 0.2, 30)
            start, guide = sample_start(sample, theta, rough) if rare is None else (theta, None)
            mode = find_mode(sample, start, guide, rough, keep_tau=renew, exact=False)
        except FitError:  # a sample can be separated or collinear where the whole is not
            return theta, None
        if not mode.converged or mode.steering is None:
            return theta, None
        if renew and mode.steering.age and (factor := factor_of(sample, mode.tau, None, 0.1)):
            return mode.theta, Steering(factor)
        mode.steering.age = 0
        return mode.theta, mode.steering

    return rows.on_sample(pick, solve, *likelihood.data, _rare_features(objective, stride))
