"""Poisson regression."""

from typing import Any

from fastapprox._types import Array
from fastapprox.design.rows import Rows
from fastapprox.families.responses import RATES, log_factorial, read_counts
from fastapprox.glm.building.prior import AnyPrior, Stated
from fastapprox.glm.likelihoods.likelihood import Outcome
from fastapprox.glm.likelihoods.pointwise import LogLink
from fastapprox.glm.model import RegressionModel
from fastapprox.inference.noise import POISSON
from fastapprox.kernels.families.poisson import poisson, poisson_derivatives
from fastapprox.kernels.link import Link
from fastapprox.priors.stated import Flat, GroupPrior, Normal


class PoissonFamily(LogLink):
    """Counts whose variance is their mean."""

    name = "Poisson"
    ratio_name = "rate ratio"
    link = Link(poisson, poisson_derivatives)
    noise = POISSON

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
        As for `Logistic`, with a narrower default where counts are few.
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
        return Outcome(read_counts(y, "y", rows, RATES), constants=_constants)


def _constants(y: Array, trials: None) -> Array:
    return log_factorial(y)
