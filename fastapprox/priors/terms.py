"""The terms of a prior. Each is a Gaussian on one block of coefficients, given its hyperparameters.

By Fisher's identity, the evidence's gradient in a hyperparameter is the posterior mean of the log
prior's. So a term needs only the first two moments of its own block to give its `Score`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.exchangeable import uncoupled
from fastapprox.gaussian.form import Form, Precision
from fastapprox.priors.hyperparameters import Hyperparameter, Scale, Score


@dataclass(frozen=True, eq=False)
class Moments:
    """A posterior's moments, as the terms see them: in one linear predictor's coefficients.

    Attributes
    ----------
    mean : ndarray
    form : Form
    tilted : ndarray
        The mean; for Laplace's method, corrected for the curvature that moves with the mode.
    predictors, rows : int
    """

    mean: Array
    form: Form
    tilted: Array
    predictors: int
    rows: int

    @cached_property
    def squares(self) -> Array:
        """Each coefficient's squared mean, averaged over the uncoupled linear predictors."""
        m = self.predictors
        return (self.tilted * uncoupled(self.mean, m)).reshape(m, -1).sum(0) / m

    @cached_property
    def variances(self) -> Array:
        """Each coefficient's variance, averaged likewise."""
        m, variances = self.predictors, self.form.variances()
        if m == 1:
            return variances
        return 2 * (variances.reshape(m, -1).sum(0) - self.form.summed_variances(m) / (m + 1)) / m


@dataclass(frozen=True, eq=False)
class PriorTerm(ABC):
    """A Gaussian on the coefficients at ``positions``, with ``values`` for its hyperparameters."""

    positions: Array

    @property
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        """What a fit is to learn of it."""
        return ()

    @property
    def means(self) -> Array | float:
        """Its coefficients' means."""
        return 0.0

    @abstractmethod
    def sds(self, values: Array) -> Array:
        """Its coefficients' sds; infinite where it is flat."""

    def precision(self, values: Array) -> Precision | None:
        """Its precision; None if its coefficients are independent."""
        return None

    def score(self, values: Array, moments: Moments) -> Score:
        """The evidence's dependence on its hyperparameters."""
        return Score.joined(())

    def natural(self, values: Array) -> Array:
        """Hyperparameters (last axis) on the scale that users see."""
        return np.exp(values)

    def unconstrained(self, natural: Array) -> Array:
        """The inverse of `natural`, for one set of values."""
        return np.log(natural)


@dataclass(frozen=True, eq=False)
class Fixed(PriorTerm):
    """Independent coefficients with known means and sds."""

    mean: Array
    sd: Array

    @property
    def means(self) -> Array:
        """Its coefficients' means."""
        return self.mean

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds; infinite where it is flat."""
        return self.sd


@dataclass(frozen=True, eq=False)
class SharedScales(PriorTerm):
    """Independent coefficients, each with the sd among ``scales`` that its label picks."""

    scales: tuple[Scale, ...]
    labels: Array
    units: Array | float = 1.0

    @property
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        """The log sds."""
        return self.scales

    def root(self, values: Array) -> Array:
        """The sds on the diagonal of a matrix, of shape (..., labels, labels)."""
        return np.exp(values)[..., None] * np.eye(len(self.scales))

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds."""
        return np.exp(values)[self.labels] * self.units

    def score(self, values: Array, moments: Moments) -> Score:
        """It is level where the squared means, in prior sds, sum to the informed count."""

        def total(each: Array) -> Array:
            return moments.predictors * np.bincount(self.labels, each, len(self.scales))

        prior = self.sds(values) ** 2
        squares = moments.squares[self.positions] / prior
        left = moments.variances[self.positions] / prior
        shares = np.clip(1 - left, 0, 1)
        informed = total(shares)
        # No more directions can be informed than there are rows.
        information = 2 * np.maximum(
            total(shares**2), informed**2 / (moments.rows * moments.predictors)
        )
        leverage = np.zeros(len(self.scales))
        np.maximum.at(leverage, self.labels, np.maximum(2 * np.sqrt(abs(squares * left)), left))
        return Score(
            (total(squares) - informed) * (informed > 1e-12), information, leverage, informed
        )
