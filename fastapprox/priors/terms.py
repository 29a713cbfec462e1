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
from fastapprox.kernels.hyper.scoring import Score
from fastapprox.priors.hyperparameters import Hyperparameter, Scale, joined_scores
from fastapprox.priors.level_covariance import LevelCovariance


@dataclass(frozen=True, eq=False)
class Moments:
    """A posterior's moments, as the terms see them: in one linear predictor's coefficients.

    Attributes
    ----------
    mean : ndarray
    form : Form
    corrected : ndarray
        What stands for one of the two means in a second moment. For VI and EP it is the mean.
        Laplace's evidence also has a determinant, with a gradient g in the mode. A change dQ in
        the prior's precision moves the mode m by -Σ dQ m, and so the evidence's gradient is
        -½ mᵀ dQ (m - 2 Σ g), besides the traces. That last factor is the corrected mean.
    predictors, rows : int
    """

    mean: Array
    form: Form
    corrected: Array
    predictors: int
    rows: int

    @cached_property
    def squares(self) -> Array:
        """Each coefficient's squared mean, averaged over the uncoupled linear predictors."""
        m = self.predictors
        return (self.corrected * uncoupled(self.mean, m)).reshape(m, -1).sum(0) / m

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

    @property
    def level_covariance(self) -> LevelCovariance | None:
        """If its coefficients are level after level of effects, the covariance that each has.

        The sampler and the compiled fit ask for it.
        """
        return None

    @property
    def is_group_term(self) -> bool:
        """Whether its levels are those of a factor, so that each row belongs to one."""
        return False

    @abstractmethod
    def sds(self, values: Array) -> Array:
        """Its coefficients' sds; infinite where it is flat."""

    def precision(self, values: Array) -> Precision | None:
        """Its precision; None if its coefficients are independent."""
        return None

    def score(self, values: Array, moments: Moments) -> Score:
        """The evidence's dependence on its hyperparameters."""
        return joined_scores(())

    def natural(self, values: Array) -> Array:
        """Hyperparameters (last axis) on the scale that users see."""
        return np.exp(values)

    def unconstrained(self, natural: Array) -> Array:
        """The inverse of `natural`."""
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
    """Independent coefficients, each with the sd among ``scales`` that its label picks.

    Each sd is multiplied by the coefficient's entry of ``units``.
    """

    scales: tuple[Scale, ...]
    labels: Array
    units: Array | float = 1.0

    @property
    def hyperparameters(self) -> tuple[Hyperparameter, ...]:
        """The log sds."""
        return self.scales

    @cached_property
    def level_covariance(self) -> LevelCovariance | None:
        """A diagonal one, if the labels come round in turn, as for ``(1 | g)`` and ``(x || g)``."""
        q = len(self.scales)
        if not q or len(self.labels) % q or (self.labels.reshape(-1, q) != np.arange(q)).any():
            return None
        return LevelCovariance(np.eye(q), units=self.units)

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds."""
        return np.exp(values)[self.labels] * self.units

    def score(self, values: Array, moments: Moments) -> Score:
        """MacKay's: the evidence is level where Σ mean² / prior variance = Σ informed share.

        A coefficient's informed share is the part of its prior variance that the data remove.
        """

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
        # A unit of log sd moves a mean by 2 × left × itself, and a log posterior sd by ``left``.
        leverage = np.zeros(len(self.scales))
        np.maximum.at(leverage, self.labels, np.maximum(2 * np.sqrt(abs(squares * left)), left))
        gradient = np.where(informed > 1e-12, total(squares) - informed, 0.0)
        return Score(gradient, information, leverage, informed)


class Uncorrelated(SharedScales):
    """Level after level of group effects, with an sd for each effect."""

    @property
    def is_group_term(self) -> bool:
        """It is."""
        return True
