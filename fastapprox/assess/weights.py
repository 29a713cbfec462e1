"""What Pareto-smoothed importance weights say of a posterior."""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.assess.errors import Estimates, margin
from fastapprox.assess.importance import weighed_pairs
from fastapprox.assess.pareto import smooth
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.model import Objective

_FIRST_PAIRS = 96
_USELESS = 4.0  # about the log weights' sd, at which one draw in e¹⁶ would be effective


class Weighed(NamedTuple):
    """Pairs of draws from a Gaussian, and what their weights imply.

    Attributes
    ----------
    offsets : ndarray of shape (dim, pairs)
    weights : ndarray of shape (2, pairs)
        Smoothed, with a mean of 1.
    log_mean, log_mean_se : float
        The log of the weights' mean before that: the evidence.
    """

    offsets: Array
    weights: Array
    estimates: Estimates
    khat: float
    log_mean: float
    log_mean_se: float
    kl: float

    @property
    def ess(self) -> float:
        """The effective number of draws."""
        return self.weights.size / float(np.square(self.weights).mean())

    @property
    def light_tail(self) -> bool:
        """Whether k-hat is small enough for so many draws."""
        return self.khat <= min(1 - 1 / math.log10(self.weights.size), 0.7)

    @property
    def enough(self) -> bool:
        """Whether a tenth of the draws are effective."""
        return self.ess >= 0.1 * self.weights.size

    @property
    def nearly_equal(self) -> bool:
        """Such weights have no tail to judge."""
        return self.ess >= 0.8 * self.weights.size


@np.errstate(all="ignore")
def _weighed(q: Gaussian, offsets: Array, raw: Array) -> Weighed:
    if raw.max() == -np.inf:
        raise ValueError("The model's density is zero at every draw. Was post fitted to it?")
    logs, khat = smooth(raw.ravel())
    pairs = raw.shape[1]
    weights = np.exp(logs - logs.max()).reshape(raw.shape)
    log_mean = float(logs.max() + math.log(weights.mean()))
    weights /= weights.mean()
    even = weights.mean(0)
    odd = (weights[0] - weights[1]) / 2
    squares = np.square(offsets)
    # Each is a ratio to the unweighted draws' own variance, whose noise thus cancels.
    variance = squares.mean(1)
    shift = offsets @ odd / pairs / np.sqrt(variance)
    second = squares @ even / pairs / variance
    ratio = np.sqrt(np.maximum(second - shift**2, 1e-12))
    # The mean of (x² - 1)² is 2, and the weights' deviations are taken as independent of it.
    noise = [squares @ odd**2 / variance, squares @ (even - 1) ** 2 / variance / 2]
    margins = margin(np.sqrt(noise) / pairs / ratio, pairs)
    estimates = Estimates(q.mean + shift * q.sd, ratio * q.sd, margins)
    kl = max(log_mean - float(raw.mean()), 0.0)
    return Weighed(offsets, weights, estimates, khat, log_mean, even.std() / math.sqrt(pairs), kl)


def weigh(
    objective: Objective, q: Gaussian, draws: int, sparing: bool, rng: np.random.Generator
) -> Weighed:
    """Weigh ``draws`` draws; if ``sparing``, stop once the weights are clearly good or useless."""
    pairs = (draws + 1) // 2
    done = 0
    offsets = np.empty((q.dim, pairs))
    raw = np.empty((2, pairs))
    while True:
        wanted = min(max(2 * done, _FIRST_PAIRS), pairs) if sparing else pairs
        for batch in weighed_pairs(objective, q, wanted - done, rng):
            part = slice(done, done := done + batch.offsets.shape[1])
            offsets[:, part] = batch.offsets
            raw[:, part] = batch.log_weights
        found = _weighed(q, offsets[:, :done], raw[:, :done])
        good = found.nearly_equal and found.estimates.resolves(q, 0.03)
        if done == pairs or good or np.subtract(*np.quantile(raw[:, :done], [0.9, 0.6])) > _USELESS:
            return found
