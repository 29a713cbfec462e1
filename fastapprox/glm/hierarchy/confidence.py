"""Confidence intervals for hyperparameters that have no prior, and so are held at their mode.

The data see a group sd σ only through σ² + s², where s² is a level's sampling variance. In a
balanced normal model the estimate of that total is χ² with ν degrees of freedom, over ν, times its
true value. Here ν and s² are set to match the measured information and the levels' informed share
h = σ² / (σ² + s²). Unlike a normal interval for log σ, this one reaches zero where it should.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fastapprox._types import Array
from fastapprox.inference.integration import normal_points
from fastapprox.kernels.hyper.scoring import Table


@dataclass(frozen=True)
class ConfidenceDraws:
    """Called, it gives draws whose quantiles are those intervals, on the scale that users see.

    Attributes
    ----------
    table : Table
    natural : callable
        From unconstrained values to that scale.
    draws : ndarray
        The posterior's, in which each flat hyperparameter is at its mode.
    positions : ndarray
        Of the flat ones that have an interval.
    covariance : ndarray
        The inverse of their information.
    shares : ndarray
        Their h.
    """

    table: Table
    natural: Callable[[Array], Array]
    draws: Array
    positions: Array
    covariance: Array
    shares: Array

    def __call__(self) -> Array:
        """Of shape (draws, hyperparameters)."""
        from scipy.special import chdtri, ndtr

        errors = np.sqrt(self.covariance.diagonal())
        correlations = self.covariance / errors / errors[:, None]
        scores = normal_points(len(errors), 2) @ np.linalg.cholesky(correlations).T
        # The information on log σ is 2 ν h².
        freedom = np.maximum(0.5 / (errors * self.shares) ** 2, 1.0)
        totals = freedom / chdtri(freedom, ndtr(scores))
        ratios = np.maximum(1 + (totals - 1) / self.shares, 1e-300)
        at = self.positions
        moves = np.where(self.table.is_scale[at] > 0, np.log(ratios) / 2, errors * scores)
        values = np.resize(self.draws, (len(scores), self.draws.shape[1]))
        values[:, at] = np.clip(values[:, at] + moves, self.table.low[at], self.table.high[at])
        return self.natural(values)
