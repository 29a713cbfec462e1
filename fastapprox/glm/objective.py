"""A regression's likelihood and prior together, in centred coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.curvature import Curvature
from fastapprox.design.rows import Rows
from fastapprox.gaussian.centring import Centring
from fastapprox.gaussian.implicit import Operator
from fastapprox.glm.likelihood import Likelihood
from fastapprox.glm.prior import Learning, Prior
from fastapprox.inference.model import Objective
from fastapprox.kernels import linalg


class Iterate(NamedTuple):
    """An `Evaluation` with the prior added. Constants are left out of ``loss``."""

    theta: Array
    loss: float
    gradient: Array
    tau: PerRow | None
    hessian: Array | None
    mass: float


@dataclass(frozen=True, eq=False)
class Regression(Objective):
    """An objective whose Hessian is the prior's precision plus Zᵀ W Z.

    Attributes
    ----------
    likelihood : Likelihood
    prior : Prior
    reach : ndarray of shape (dim,)
        The largest value in each coefficient's column of Z.
    names : sequence of str
        For error messages.
    learning : Learning or None
        Set if the prior's sds are only first guesses.
    density : ndarray of shape (d,) or None
        The share of rows in which each column of X is not zero.
    """

    likelihood: Likelihood
    prior: Prior
    reach: Array
    names: Sequence[str]
    centring: Centring
    learning: Learning | None = None
    density: Array | None = None

    def __post_init__(self) -> None:
        vars(self).update(dim=len(self.reach), proper=not self.prior.flat.any())

    @property
    def rows(self) -> Rows:
        """The design."""
        return self.likelihood.rows

    @property
    def predictors(self) -> int:
        """Linear predictors for each row."""
        return self.likelihood.terms.predictors

    @cached_property
    def constant(self) -> float:
        """What `evaluate` leaves out of the loss, so that it does not swamp small changes."""
        return self.likelihood.constant + self.prior.constant

    def baseline(self) -> Array:
        """No slopes, and intercepts that fit the responses."""
        theta = np.zeros(self.dim)
        if self.rows.intercept:
            theta[:: self.rows.p] = self.likelihood.intercepts()
        return theta

    def start(self) -> Array:
        """The prior's mean; but only a Gaussian prior knows better intercepts than the data."""
        theta = self.prior.mean.copy()
        if self.rows.intercept and self.prior.source is None:
            theta[:: self.rows.p] = self.likelihood.intercepts()
        return theta

    def evaluate(self, theta: Array, keep_tau: bool = False, dtype: Any = None) -> Iterate:
        """One pass over the rows. With a ``dtype`` to multiply in, it builds the Hessian too."""
        loss, gradient, tau, hessian, mass = self.likelihood.evaluate(theta, keep_tau, dtype)
        gap = theta - self.prior.mean
        pull = self.prior.precision.times(gap)
        if hessian is not None:
            self.prior.precision.add_precision(hessian)
        return Iterate(theta, loss + float(gap @ pull) / 2, gradient + pull, tau, hessian, mass)

    def operator(self, tau: PerRow) -> Operator:
        """The precision that these per-row curvatures give."""
        return Operator(self.prior.precision, Curvature(self.rows, tau))

    def loss_and_gradient(self, theta: Array) -> tuple[float, Array]:
        """The loss and its gradient at one point."""
        point = self.evaluate(theta)
        return point.loss + self.constant, point.gradient

    def at_draws(self, draws: Array, gradient: bool) -> tuple[Array, Array | None]:
        """The loss at each row of ``draws``, and if asked its gradient, shaped like ``draws``."""
        loss, gradients = self.likelihood.at_draws(draws, gradient)
        gaps = (draws - self.prior.mean).T
        pulls = self.prior.precision.times(gaps)
        loss += np.einsum("ij,ij->j", gaps, pulls) / 2 + self.constant
        return loss, None if gradients is None else gradients + pulls.T

    def hessian(self, theta: Array) -> Array:
        """The exact Hessian."""
        lower = self.evaluate(theta, dtype=np.float64).hessian
        assert lower is not None
        return linalg.mirror(lower)

    def hessian_times(self, theta: Array, vector: Array) -> Array:
        """The Hessian times a vector, in two passes."""
        return self.operator(self.evaluate(theta, keep_tau=True).tau).times(vector)
