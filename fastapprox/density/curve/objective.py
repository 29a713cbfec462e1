"""A curve's loss: with its noise sd known, or else integrated out.

An unknown sd has a conjugate prior, under which the likelihood integrates to a power of the
sum of squares. So the loss is that of the parameters alone, and it is exact.
"""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.density.curve.function import CurveFunction
from fastapprox.density.curve.noise_prior import NoisePrior
from fastapprox.density.curve.prior import PriorRows
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.inference.model import Objective
from fastapprox.optimize.differences import Differences
from fastapprox.priors.hyper import Hyper

_EPSILON = float(np.finfo(float).eps)
_BLOCK_SIZE = 2**15


class CurveObjective(Objective):
    """Minus the log of likelihood times prior; infinite outside the bounds.

    Attributes
    ----------
    noise : ndarray or None
        The known sd of each point.
    common_noise : float or None
        That, if it is the same for all.
    rounding : ndarray
        The rounding error of each point, below which no noise can be seen.
    """

    def __init__(
        self,
        function: CurveFunction,
        y: Array,
        noise: Array | None,
        prior: PriorRows,
        start: Array,
        names: tuple[str, ...],
        noise_prior: NoisePrior,
    ) -> None:
        self.noise_prior = noise_prior
        self.function = function
        self.y = y
        self.noise = noise
        self.prior = prior
        self.dim = len(start)
        self.names = names
        self._start = start
        self.proper = len(prior.rows) == self.dim
        self.rounding = _EPSILON * np.abs(y) + 1e-100
        self.common_noise = None if noise is None or np.ptp(noise) else float(noise[0])
        self._weights = np.ones(len(y)) if noise is None else noise**-2

    def start(self) -> Array:
        """The user's start."""
        return self._start.copy()

    @np.errstate(all="ignore")
    def at_draws(self, draws: Array, gradient: bool) -> tuple[Array, Array | None]:
        """The loss at each row of ``draws``, and if asked its gradient: 0 where it is infinite."""
        squares, gradients = self._squares(draws, gradient)
        losses, slopes = self._misfit(squares)
        white = self.prior.residuals(draws)
        losses += self.prior.constant + np.vecdot(white, white) / 2
        gradients = slopes[:, None] * gradients + white @ self.prior.rows
        undefined = ~(np.isfinite(losses) & np.isfinite(gradients).all(axis=1))
        losses[undefined] = np.inf
        gradients[undefined] = 0
        return losses, gradients if gradient else None

    @np.errstate(all="ignore")
    def hessian(self, theta: Array) -> Array:
        """The exact Hessian, which unlike the Gauss-Newton matrix may be indefinite."""
        differences = Differences(lambda points: self.at_draws(points, False)[0], None)
        loss = float(differences.loss(theta[None])[0])
        return differences.hessian(theta, loss, np.where(theta, np.abs(theta), 1.0))

    @np.errstate(all="ignore")
    def hyper_given(self, draws: Array, rng: np.random.Generator) -> Hyper:
        """The posterior of a learned noise sd, from draws of the parameters as rows."""
        if self.noise is not None:
            return Hyper()
        n = len(self.y) + self.noise_prior.degrees
        squares = self._squares(draws[:: max(1, len(draws) // 4000)], False)[0]
        squares = squares[np.isfinite(squares)] + self.noise_prior.squares
        sds = np.sqrt(squares / rng.chisquare(n, len(squares)))
        # The density of the log sd is a mixture over the draws. EM climbs to its mode.
        variance = float(np.median(squares)) / n
        for _ in range(50):
            logs = n * np.log(squares) / 2 - squares / (2 * variance)
            variance = float(np.average(squares, weights=np.exp(logs - logs.max()))) / n
        return Hyper(["noise_sd"], [variance**0.5], sds[:, None])

    def _squares(self, draws: Array, gradient: bool) -> tuple[Array, Array]:
        """The weighted sums of squared residuals, and if asked their gradients."""
        function = self.function
        low, high = self.function.box
        squares = np.full(len(draws), np.inf)
        gradients = np.zeros(draws.shape)
        inside = np.flatnonzero(((low <= draws) & (draws <= high)).all(axis=1))
        size = max(1, _BLOCK_SIZE // len(self.y))
        for rows in (inside[first : first + size] for first in range(0, len(inside), size)):
            values = function.at_draws(draws[rows])
            weighted = self._weights * (values - self.y)
            squares[rows] = np.vecdot(weighted, values - self.y)
            if gradient:
                gradients[rows] = 2 * function.pull_back(draws[rows], values, weighted)
        return np.maximum(squares, self._weights @ self.rounding**2), gradients

    def _misfit(self, squares: Array) -> tuple[Array, Array]:
        """Minus the log likelihood, and its slope in ``squares``."""
        n = len(self.y)
        if self.noise is not None:
            constant = n * LOG_2PI / 2 + np.log(self.noise).sum()
            return squares / 2 + constant, np.full(len(squares), 0.5)
        half = (n + self.noise_prior.degrees) / 2
        squares = squares + self.noise_prior.squares
        constant = n * LOG_2PI / 2 + math.log(2) - math.lgamma(half)
        return half * np.log(
            squares / 2
        ) + constant - self.noise_prior.log_normaliser, half / squares
