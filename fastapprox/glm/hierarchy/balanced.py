"""The posterior of an uncertain sd, where the evidence is too noisy to be measured or integrated.

The evidence is taken to be that of a balanced normal model, as in `confidence.py`:

    -½ ν (log t + r / t),   with t = 1 - h + h σ² / σ₀².

At the search's end σ₀, its slope in log σ is ν h (r - 1), Fisher's information is 2 ν h², and the
informed count is ν h. One fit gives all three, and so ν, h and r.
"""

import numpy as np

from fastapprox._types import Array
from fastapprox.inference.integration import WIDE, normal_points
from fastapprox.kernels.hyper.mode import informed_share
from fastapprox.kernels.hyper.scoring import Scoring, Table
from fastapprox.priors.hyperparameters import log_hyperprior

_GRID = np.linspace(-9, 6, 601)  # of log σ / σ₀


def uncertain_sds(table: Table, scoring: Scoring) -> Array:
    """The positions of the prior's sds that have a hyperprior, and that the data leave wide."""
    is_sd = (table.floor_is_zero > 0) & (table.empirical == 0)
    return np.flatnonzero(is_sd & table.has_prior & (scoring.information < WIDE**-2))


def balanced_draws(table: Table, scoring: Scoring, mode: Array, positions: Array) -> Array:
    """Equally weighted rows, where these sds vary independently and the rest are at ``mode``."""
    from scipy.special import ndtr

    _, prior_slopes, prior_curvatures = log_hyperprior(table, mode)
    log_priors = log_hyperprior(table, mode[:, None] + _GRID)[0]
    quantiles = ndtr(normal_points(len(positions), 1))
    draws = np.tile(mode, (len(quantiles), 1))
    for k, own in zip(positions.tolist(), quantiles.T, strict=True):
        informed = max(scoring.informed[k], 1e-12)
        share = max(informed_share(scoring.information[k] - prior_curvatures[k], informed), 1e-6)
        # The intercept takes one level's worth from every share, so that count is ν + 1.
        freedom = max(informed / share - 1, informed)
        share = informed / freedom
        ratio = max(1 + (scoring.gradient[k] - prior_slopes[k]) / informed, 0.0)
        totals = 1 - share + share * np.exp(2 * _GRID)
        logs = log_priors[k] - freedom * (np.log(totals) + ratio / totals) / 2
        masses = np.exp(logs - logs.max())
        below = np.cumsum(masses) - masses / 2
        draws[:, k] += np.interp(own * masses.sum(), below, _GRID)
    return np.minimum(draws, table.high)
