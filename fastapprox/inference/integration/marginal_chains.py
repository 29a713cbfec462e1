"""Markov chains on the hyperparameters alone, where no quadrature rule fits their density.

Each step of a chain is a whole fit, so the chains are as short as will serve for a mean.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.inference.diagnostics import diagnose
from fastapprox.inference.hamiltonian import begin, transition
from fastapprox.inference.sampler import CHAINS
from fastapprox.inference.target import Points, Target
from fastapprox.inference.warm_up import warm_up

_WARM_UP_STEPS = 200
_LENGTH = 32  # of each chain

# From a place and the state of a fit near it: the log density, its gradient, and the new state.
Evaluate = Callable[[Array, Any], tuple[float, Array, Any]]


class _Marginal(Target):
    """Each chain's fit starts from its last one."""

    def __init__(self, evaluate: Evaluate, size: int, start: Any) -> None:
        self.size = size
        self._evaluate = evaluate
        self._states = [start] * CHAINS

    def at(self, position: Array) -> Points:
        loss = np.full(CHAINS, np.inf)
        gradient = np.zeros(position.shape)
        for chain, place in enumerate(position.T):
            try:
                log_density, slopes, state = self._evaluate(place, self._states[chain])
            except FitError:  # far out in a tail, as where the covariance is singular to rounding
                continue
            loss[chain] = -log_density
            gradient[:, chain] = -slopes
            self._states[chain] = state
        return Points(position, loss, gradient, position, np.empty((0, CHAINS)))

    def draw(self, rng: np.random.Generator, chains: int) -> Array:
        return rng.standard_normal((self.size, chains))


def sample_places(evaluate: Evaluate, size: int, start: Any) -> tuple[Array, float]:
    """Draws as rows, and the least effective sample size of a coordinate.

    The density should be roughly standard normal, and ``start`` is the state at its mode.
    """
    target = _Marginal(evaluate, size, start)
    rng = np.random.default_rng(0)
    points, tuning = warm_up(target, begin(target, rng, CHAINS), rng, _WARM_UP_STEPS, lambda: None)
    draws = np.empty((size, CHAINS, _LENGTH))
    for iteration in range(_LENGTH):
        points = transition(target, points, tuning, rng).points
        draws[:, :, iteration] = points.position
    return draws.reshape(size, -1).T, float(diagnose(draws).ess.min())


def bridged_log_integral(at_proposals: Array, at_draws: Array) -> float:
    """The log of a density's integral, by bridge sampling (Meng and Wong, 1996).

    Both arguments are logs of its ratio to a proposal's density: at points from that proposal, and
    at draws from the density itself.
    """
    from scipy.optimize import bisect
    from scipy.special import expit

    # Pooled, a point comes from the density with the chance expit(its log ratio - threshold). The
    # estimate is the threshold at which those chances add up to the number of draws.
    pooled = np.concatenate([at_proposals, at_draws])

    def excess(threshold: float) -> float:
        return expit(pooled - threshold).sum() - len(at_draws)

    # About as many points lie above it as there are draws. The extremes would be no bracket, since
    # a tail's log density may be -1e27.
    low, high = np.sort(pooled)[len(at_proposals) - 1 : len(at_proposals) + 1]
    threshold = bisect(excess, low - 10, high + 10)
    return threshold + math.log(len(at_draws) / len(at_proposals))
