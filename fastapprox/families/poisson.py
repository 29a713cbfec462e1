"""Poisson regression."""

import math
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.design.rows import Rows
from fastapprox.families.responses import log_factorial, read_counts
from fastapprox.glm.likelihood import Outcome
from fastapprox.glm.model import RegressionModel
from fastapprox.glm.pointwise import Pointwise
from fastapprox.glm.prior import AnyPrior, Stated
from fastapprox.inference.noise import POISSON
from fastapprox.kernels.families.poisson import poisson
from fastapprox.kernels.link import Link
from fastapprox.priors.stated import Flat, GroupPrior, Normal


class PoissonFamily(Pointwise):
    """E[y] = exp(η)."""

    name = "Poisson"
    prior_caps = 1.0, 1.0
    ratio_name = "rate ratio"
    link = Link(poisson)
    noise = POISSON

    def response(self, eta: Array) -> Array:
        """The rate."""
        return np.exp(eta)

    def predictive(self, mean: Array, variance: Array) -> Array:
        """The mean of a log-normal."""
        return np.exp(mean + variance / 2)

    def predictor_for(self, share: float, weight: float) -> float:
        """Log rate, with half an event added."""
        return math.log(share + 0.5 / weight)

    def expected(self, mean: Array, variance: Array, y: Array) -> Array:
        """In closed form: the terms at η + variance / 2, less that shift's effect on yη."""
        out = self.terms(mean + variance / 2, y)
        out[0] += y * variance / 2
        return out


class Poisson(RegressionModel):
    """Poisson regression with a log link.

    Parameters
    ----------
    X, intercept, intercept_prior, weights, group_prior
        As for `Logistic`.
    y : array_like of shape (n,)
        Counts.
    prior : Normal, Flat, LearnedNormal or Gaussian, optional
        As for `Logistic`, but the default sd is ``min(1, 1 / r)``.
    offset : array_like of shape (n,), optional
        The log of each row's exposure.
    """

    _family = PoissonFamily

    def __init__(
        self,
        X: Any,
        y: Any,
        *,
        prior: AnyPrior = None,
        intercept: bool = True,
        intercept_prior: Normal | Flat | None = None,
        weights: Any = None,
        offset: Any = None,
        group_prior: GroupPrior | Flat | None = None,
    ) -> None:
        self._build(
            X,
            y,
            intercept,
            Stated(prior, intercept_prior, group_prior),
            weights=weights,
            offset=offset,
        )

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        remedy = "For rates, pass the counts as y, with offset=np.log(exposure)."
        return Outcome(read_counts(y, "y", rows, remedy), constants=_constants)


def _constants(y: Array, trials: None) -> Array:
    return log_factorial(y)
