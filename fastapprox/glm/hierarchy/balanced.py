"""A balanced normal model for the levels of an uncertain sd.

It gives that sd's posterior where the evidence is not measured, its skew where only the curvature
is, and its effect on the levels' variances. As in `confidence.py`, the model's evidence is

    -½ ν (log t + r / t),   with t = 1 - h + h σ² / σ₀².

At the search's end σ₀, its slope in log σ is ν h (r - 1), Fisher's information is 2 ν h², and the
informed count is ν h. One fit gives all three, and so ν, h and r.
"""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.glm.hierarchy.confidence import Information
from fastapprox.inference.integration.nodes import WIDE
from fastapprox.inference.integration.points import normal_points
from fastapprox.kernels.hyper.mode import informed_share
from fastapprox.kernels.hyper.scoring import Scoring, Table
from fastapprox.priors.hyperparameters import central_values, log_hyperprior
from fastapprox.priors.prior import Prior

_GRID = np.linspace(-9, 6, 601)  # of log σ / σ₀


def _averaged_sds(table: Table, among: Array) -> Array:
    """The positions of the prior's sds that have a hyperprior, among those that are marked."""
    is_sd = (table.floor_is_zero > 0) & (table.empirical == 0)
    return np.flatnonzero(is_sd & table.has_prior & among)


def uncertain_sds(table: Table, scoring: Scoring) -> Array:
    """The positions of those that Fisher's information leaves wide."""
    return _averaged_sds(table, scoring.information < WIDE**-2)


def _balanced_model(table: Table, scoring: Scoring, mode: Array, k: int) -> tuple[float, float]:
    """ν and h, for the sd at this position."""
    prior_curvature = log_hyperprior(table, mode)[2][k]
    informed = max(scoring.informed[k], 1e-12)
    share = max(informed_share(scoring.information[k] - prior_curvature, informed), 1e-6)
    # The intercept takes one level's worth from every share, so that count is ν + 1.
    freedom = max(informed / share - 1, informed)
    return freedom, informed / freedom


def _matching_ratio(share: float, ratios: Array, noise: Array | float) -> float:
    """The σ² / σ₀² at which a level's variance is its mean over draws of that and of the noise.

    ``noise`` is the variance of the noise over its central value. A level's precision is
    proportional to (1 - h) σ₀² / σ² + h / noise.
    """
    variance = np.mean(1 / ((1 - share) / ratios + share / noise))
    return (1 - share) / max(1 / variance - share, 1e-12)


def _level_counts(prior: Prior) -> Array:
    """For each of its sds, how many coefficients share it."""
    counts = np.ones(len(prior.hyperparameters))
    for term, own in prior.learned():
        sds = sum(each.is_scale for each in term.hyperparameters)
        counts[own] = prior.predictors * len(term.positions) / max(sds, 1)
    return counts


def matching_values(
    prior: Prior, table: Table, found: Information, mode: Array, draws: Array
) -> Array:
    """Central values, at which a level's variance is about its mean over the rows of ``draws``.

    An sd's value is near its root mean square where the rows say little of each level. It is not
    taken below its mean, since a level also shares the intercept's uncertainty, which grows faster
    in σ. But it is then lowered if the noise falls as it rises, since both cannot be large at once.
    """
    values = central_values(table, draws)
    counts = _level_counts(prior)
    for k in _averaged_sds(table, draws.std(0) > WIDE).tolist():
        # The levels' mean share. That of `_balanced_model` would be the best informed ones'.
        share = min(found.scoring.informed[k] / counts[k], 1 - 1e-6)
        ratios = np.exp(2 * (draws[:, k] - mode[k]))
        alone = _matching_ratio(share, ratios, 1.0)
        values[k] = max(values[k], mode[k] + math.log(alone) / 2)
        if found.is_linear and found.dispersion:
            noise = np.exp(2 * (draws[:, -1] - values[-1]))
            values[k] += min(math.log(_matching_ratio(share, ratios, noise) / alone), 0) / 2
    return values


def skewed(table: Table, found: Information, mode: Array, moves: Array) -> Array:
    """Gaussian ``moves`` from the mode, as rows, with each log sd's skew by Cornish and Fisher.

    The model's third derivative in log σ is 8 h - 6 times the rows' information. That
    overstates the skew of a group sd among counts or classes, which is small and so is left out.
    """
    is_skewed = (table.is_scale > 0) & found.is_linear
    if found.dispersion:
        is_skewed[-1] = True
    from_rows = 1 - log_hyperprior(table, mode)[2] / found.scoring.information
    bend = np.where(is_skewed, from_rows * (8 * found.shares() - 6) / 6, 0)
    squares = moves**2
    return moves + bend * (squares + 2 * squares.mean(0))


def balanced_draws(table: Table, scoring: Scoring, mode: Array, positions: Array) -> Array:
    """Equally weighted rows, where these sds vary independently and the rest are at ``mode``."""
    from scipy.special import ndtr

    prior_slopes = log_hyperprior(table, mode)[1]
    log_priors = log_hyperprior(table, mode[:, None] + _GRID)[0]
    quantiles = ndtr(normal_points(len(positions), 1))
    draws = np.tile(mode, (len(quantiles), 1))
    for k, own in zip(positions.tolist(), quantiles.T, strict=True):
        freedom, share = _balanced_model(table, scoring, mode, k)
        ratio = max(1 + (scoring.gradient[k] - prior_slopes[k]) / (freedom * share), 0.0)
        totals = 1 - share + share * np.exp(2 * _GRID)
        logs = log_priors[k] - freedom * (np.log(totals) + ratio / totals) / 2
        masses = np.exp(logs - logs.max())
        below = np.cumsum(masses) - masses / 2
        draws[:, k] += np.interp(own * masses.sum(), below, _GRID)
    return np.minimum(draws, table.high)
