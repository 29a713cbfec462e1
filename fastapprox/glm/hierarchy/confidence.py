"""Confidence intervals for hyperparameters that have no prior, and so are held at their mode.

The data see a group sd σ only through σ² + s², where s² is a level's sampling variance. In a
balanced normal model the estimate of that total is χ² with ν degrees of freedom, over ν, times its
true value. Here ν and s² are set to match the measured information and the levels' informed share
h = σ² / (σ² + s²). Unlike a normal interval for log σ, this one reaches zero where it should.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.inference.integration.points import normal_points
from fastapprox.kernels.hyper.mode import informed_share
from fastapprox.kernels.hyper.scoring import Scoring, Table
from fastapprox.priors.dispersion import Dispersion


class Information(NamedTuple):
    """What a fit found of its hyperparameters' precision.

    Attributes
    ----------
    scoring : Scoring
        At the peak.
    measured, steps, covariance : ndarray
        As in `Peak`.
    dispersion : Dispersion or None
    total : float
        The rows' summed weight.
    is_linear : bool
        Whether the responses are normal.
    """

    scoring: Scoring
    measured: Array
    steps: Array
    covariance: Array
    dispersion: Dispersion | None
    total: float
    is_linear: bool

    def inverse(self) -> Array:
        """The hyperparameters' covariance. Those that were not measured take Fisher's."""
        inverse = np.diag(1 / self.scoring.information)
        own = slice(len(self.covariance) - len(self.measured), None)
        scaled = self.covariance[own, own] * self.steps * self.steps[:, None]
        inverse[self.measured[:, None], self.measured] = scaled
        return inverse

    def shares(self) -> Array:
        """Each one's h."""
        information = self.scoring.information
        shares = np.array(list(map(informed_share, information, self.scoring.informed)))
        if dispersion := self.dispersion:
            # Unless it is all of a row's variance, each row has the information 2 h².
            partly = math.sqrt(information[-1] / (2 * self.total))
            shares[-1] = 1.0 if dispersion.essential else min(partly, 1.0)
        return shares


def confidence_draws(
    natural: Callable[[Array], Array], table: Table, found: Information, draws: Array
) -> Array | None:
    """Rows whose quantiles are those intervals, on the scale that users see; None if there is none.

    ``draws`` are the posterior's, in which each flat hyperparameter is at its mode.
    """
    from scipy.special import chdtri, ndtr

    is_flat = ~table.has_prior & (table.empirical == 0)
    at = np.flatnonzero(is_flat & (found.scoring.information > 1e-90))
    if not len(at):
        return None
    covariance = found.inverse()[at[:, None], at]
    shares = found.shares()[at]
    errors = np.sqrt(covariance.diagonal())
    correlations = covariance / errors / errors[:, None]
    scores = normal_points(len(errors), 2) @ np.linalg.cholesky(correlations).T
    # The information on log σ is 2 ν h².
    freedom = np.maximum(0.5 / (errors * shares) ** 2, 1.0)
    totals = freedom / chdtri(freedom, ndtr(scores))
    ratios = np.maximum(1 + (totals - 1) / shares, 1e-300)
    moves = np.where(table.is_scale[at] > 0, np.log(ratios) / 2, errors * scores)
    values = np.resize(draws, (len(scores), draws.shape[1]))
    values[:, at] = np.clip(values[:, at] + moves, table.low[at], table.high[at])
    return natural(values)
