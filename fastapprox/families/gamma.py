"""Gamma regression."""

import math
from typing import Any

import numpy as np

from fastapprox._arguments import refuse_where
from fastapprox._types import Array
from fastapprox.design.inputs import per_row_numbers
from fastapprox.design.rows import Rows
from fastapprox.families.dispersed import ShapeModel
from fastapprox.glm.likelihoods.dispersed import Dispersed
from fastapprox.glm.likelihoods.family import weighted
from fastapprox.glm.likelihoods.likelihood import Likelihood, Outcome
from fastapprox.glm.likelihoods.pointwise import LogLink
from fastapprox.inference.noise import GAMMA
from fastapprox.kernels.families.gamma import gamma, gamma_constant, gamma_derivatives
from fastapprox.kernels.link import Link
from fastapprox.priors.dispersion import Dispersion

_PERFECT = (
    "The columns predict y exactly, so {} is infinite and there is no posterior. Drop any column "
    "that is made from y, add rows, or give shape."
)


class GammaFamily(LogLink, Dispersed):
    """E[y] = exp(η), with a constant coefficient of variation."""

    name = "Gamma"
    noise = GAMMA
    ratio_name = "mean ratio"
    exponent = -2.0
    scales_loss = True
    link = Link(gamma, gamma_derivatives, own=1, constant=gamma_constant)

    def merged(self, y: Array, frequency: Array | None) -> Array:
        """The geometric mean."""
        count = len(y) if frequency is None else frequency.sum()
        mean_log = weighted(np.log(y), frequency).sum() / count if count else 0.0
        return np.array([[math.exp(mean_log)], [count]])

    def predictor_for(self, share: float, weight: float) -> float:
        """The log of the mean."""
        return math.log(share)

    def expected(self, mean: Array, variance: Array, y: Array) -> Array:
        """In closed form: the terms at η - variance / 2, with that shift put back in the loss."""
        out = self.terms(mean - variance / 2, y)
        out[0] += self.loss_scale * variance / 2
        return out


class Gamma(ShapeModel):
    """Gamma regression with a log link, for positive amounts. The variance is μ² / shape.

    Parameters
    ----------
    X, prior, intercept, intercept_prior, weights, offset, group_prior
        As for `Poisson`.
    y : array_like of shape (n,)
        Above zero.
    shape : float, optional
        By default it is learned, with 1 / √shape exponential of mean 1, or flat if ``prior`` is.
    """

    _family = GammaFamily

    def _read_outcome(self, y: Any, rows: Rows, trials: Any, classes: Any) -> Outcome:
        y = per_row_numbers(y, "y", rows, signed=True)
        remedy = (
            "A Gamma response must be positive. Model whether it is zero with fa.Logistic and the "
            "rest with fa.Gamma, or use fa.Linear."
        )
        refuse_where(y < 1e-300, y, "y", remedy)
        return Outcome(rows.place(y))

    def _dispersion(self, likelihood: Likelihood) -> Dispersion:
        limits = math.log(1e-5), math.log(1e2)
        words: Any = {"vanishing": _PERFECT, "essential": True}
        return Dispersion(
            "shape", math.log(0.7), *limits, 1.0, exponent=GammaFamily.exponent, **words
        )
