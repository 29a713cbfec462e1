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
from fastapprox.glm.likelihoods.family import Responses, response_column, weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.newton import Factoring
from fastapprox.glm.solvers.solver import Search, Steering
from fastapprox.kernels.runtime.jit import frozen

_RUN = 8  # rows are taken in runs, which share cache lines and pages
_MOST_ENTRIES = 2**23
_ENOUGH = 100  # sampled rows that give a fair idea of a feature's effect


def _rare_features(objective: Regression, stride: int) -> PerRow | None:
    """For each row, a number that is zero unless it has a feature that a sample would miss."""
    rows = objective.rows
    shares = objective.density
    if shares is None or not (few := (shares > 0) & (shares * rows.n < _ENOUGH * stride)).any():
        return None
    order = np.flatnonzero(few)[np.argsort(shares[few], kind="stable")]
    rare = order[np.cumsum(shares[order]) < 1 / 8]
    centre = objective.centring.centre
    probe = np.zeros(rows.p)
    probe[rows.intercept + rare] = 1 / np.maximum(objective.extent[rows.intercept + rare], 1e-300)
    if centre is not None and rows.intercept:
        probe[0] = centre @ probe[1:]
    return rows.times(probe)[:, 0]


def sampling_stride(objective: Regression) -> int | None:
    """How many rows each one of a sample would stand for; None if that is too few to pay."""
    rows = objective.rows
    wanted = max(min(rows.n / 16, _MOST_ENTRIES * rows.n / rows.work), 12 * objective.dim, 1000)
    return int(rows.n // wanted) if rows.n >= 4 * wanted and rows.work >= 3e5 else None


def sample_start(
    solver: Factoring, objective: Regression, theta: Array, stride: int
) -> tuple[Array, Steering | None]:
    """The mode and Hessian for a sample of the rows."""
    rows = objective.rows
    likelihood = objective.likelihood
    # Whether a second Hessian of the sample costs less than the passes that it saves.
    renew = solver.refresh_cost(objective) < 2 * stride
    # Not the objective itself, whose rows must not travel to a Dask worker.
    parts = objective.extent, objective.names, objective.centring, objective.prior
    family = likelihood.family
    total = likelihood.total
    share = likelihood.share
    usual = round(share[0]) if len(share) == 1 else -1
    rarity = abs(share[0] - usual) if usual in (0, 1) else 1.0
    # A sample's mode lies about this many sds from the true one, so it needs no more precision.
    noise = math.sqrt(objective.dim * stride)

    def pick(first: int, y: Array, _: Any, __: Any, features: Array | None) -> tuple[Array, Array]:
        y = response_column(y)
        starts = np.arange(0, len(y), _RUN * stride)
        rng = np.random.default_rng(first + len(y))  # or short blocks might all give no row
        starts += _RUN * rng.integers(stride, size=len(starts))
        chosen = (starts[:, None] + np.arange(_RUN)).ravel()
        groups = [(chosen[chosen < len(y)], stride)]
        if rarity < 0.05 and 0 < len(rare := np.flatnonzero(y != usual)) < len(y) / 10:
            step = 1 + 2 * stride * len(rare) // len(y)
            chosen = groups[0][0]
            groups = [(chosen[y[chosen] == usual], stride), (rare[::step], step)]
        if features is not None:
            whole = np.abs(features) > 1e-6
            groups = [(some[~whole[some]], step) for some, step in groups]
            groups.append((np.flatnonzero(whole), 1))
        if len(needed := family.indispensable(y)):
            groups = [*((some[~np.isin(some, needed)], step) for some, step in groups), (needed, 1)]
        factors = np.concatenate([np.full(len(some), float(step)) for some, step in groups])
        return np.concatenate([some for some, _ in groups]), factors

    def solve(rows: Rows, factors: Array, y: Array, weight: Any, offset: Any, rare: Any) -> Any:
        data = Responses(y, frozen(weighted(factors, weight)), offset)
        sample = Regression(Likelihood(rows, family, data, total, share), *parts)
        rough = Search(0.1 * noise if rare is None else 0.2, 30, keep_tau=renew)
        try:
            start = solver.first_guess(sample, theta) if rare is None else (theta, None)
            mode = solver.search(sample, *start, rough, with_hessian=False)
        except FitError:  # a sample can be separated or collinear where the whole is not
            return theta, None
        if not mode.converged or mode.steering is None:
            return theta, None
        if renew and mode.steering.pairs and (made := solver.invert(sample, mode.tau, None, 0.1)):
            return mode.theta, Steering(made[1])
        return mode.theta, mode.steering

    return rows.on_sample(pick, solve, *likelihood.data, _rare_features(objective, stride))
