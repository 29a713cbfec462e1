"""Independent coefficients that share learned sds."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fastapprox._cached import cached
from fastapprox._types import Array
from fastapprox.design.pattern import Entries
from fastapprox.kernels.hyper.scoring import Score
from fastapprox.priors.learned import LearnedTerm
from fastapprox.priors.level_covariance import LevelCovariance
from fastapprox.priors.matrices import Matrices
from fastapprox.priors.terms import Moments


class Conflicts(NamedTuple):
    """How a fit departs from its prior, along some moves g of the coefficients.

    The prior has the precision Q, and the posterior the mean m and the covariance Σ.

    Attributes
    ----------
    squares : ndarray
        (gᵀ Q m)². If g is one prior sd of an independent coefficient, that is its squared mean in
        those sds.
    informed : ndarray
        gᵀ (Q - Q Σ Q) g, which is what the prior expects of ``squares``. For such a coefficient, it
        is the share of its prior variance that the data remove.
    """

    squares: Array
    informed: Array


@dataclass(frozen=True, eq=False)
class SharedScales(LearnedTerm):
    """Independent coefficients, each with the log sd that its label picks.

    Each sd is multiplied by the coefficient's entry of ``units``.
    """

    labels: Array
    units: Array | float = 1.0

    @property
    def _units(self) -> Array:
        return np.broadcast_to(self.units, self.labels.shape)

    @cached
    def matrices(self) -> Matrices:
        """A diagonal one for each sd."""
        own = np.arange(len(self.labels))
        lower = Entries(own, own, self._units**-2.0)
        return Matrices(len(self.hyperparameters), len(own), lower, self.labels)

    @cached
    def _counts_and_log_units(self) -> tuple[Array, float]:
        counts = np.bincount(self.labels, minlength=len(self.hyperparameters))
        return counts, float(np.log(self._units).sum())

    def weights(self, values: Array) -> tuple[Array, Array]:
        """One over each variance, and log det Q."""
        counts, log_units = self._counts_and_log_units
        return np.exp(-2 * values), -2 * (values @ counts + log_units)

    @cached
    def level_covariance(self) -> LevelCovariance | None:
        """A diagonal one, if the labels come round in turn, as for ``(1 | g)`` and ``(x || g)``."""
        q = len(self.hyperparameters)
        if not q or len(self.labels) % q:
            return None
        if q > 1 and (self.labels.reshape(-1, q) != np.arange(q)).any():
            return None
        identity = np.eye(q)
        return LevelCovariance(identity, identity, units=self.units)

    def sds(self, values: Array) -> Array:
        """Its coefficients' sds."""
        return np.exp(values)[self.labels] * self.units

    def precision(self, values: Array) -> None:
        """None, since the sds tell all."""

    def taken(self, positions: Array, own: Array) -> "SharedScales":
        """With its coefficients ``own`` at ``positions``."""
        return replace(self, positions=positions, labels=self.labels[own], units=self._units[own])

    def _by_label(self, operation: np.ufunc, values: Array) -> Array:
        """For each sd, the operation's result over zero and its coefficients' values."""
        out = np.zeros(len(self.hyperparameters))
        if len(out) == 1:  # scattered to one place, each step would wait for the one before
            return operation.reduce(values, keepdims=True, initial=0.0)
        operation.at(out, self.labels, values)
        return out

    def conflicts(self, values: Array, moments: Moments) -> Conflicts:
        """Along one prior sd of each coefficient."""
        prior = self.sds(values) ** 2
        squares = moments.squares[self.positions] / prior
        left = moments.variances[self.positions] / prior
        return Conflicts(squares, 1 - left)

    def score(self, values: Array, moments: Moments) -> Score:
        """MacKay's: the evidence is level where the two sides of the `conflicts` have one sum."""

        def total(each: Array) -> Array:
            return moments.predictors * self._by_label(np.add, each)

        squares, shares = self.conflicts(values, moments)
        left = 1 - shares
        shares = np.clip(shares, 0, 1)
        informed = total(shares)
        # No more directions can be informed than there are rows.
        information = 2 * np.maximum(
            total(shares**2), informed**2 / (moments.rows * moments.predictors)
        )
        # A unit of log sd moves a mean by 2 × left × itself, and a log posterior sd by ``left``.
        moves = np.maximum(2 * np.sqrt(abs(squares * left)), left)
        sds_per_unit = self._by_label(np.maximum, moves)
        gradient = np.where(informed > 1e-12, total(squares) - informed, 0.0)
        return Score(gradient, information, sds_per_unit, informed)


class Uncorrelated(SharedScales):
    """Level after level of group effects, with an sd for each effect."""

    @property
    def is_group_term(self) -> bool:
        """It is."""
        return True
