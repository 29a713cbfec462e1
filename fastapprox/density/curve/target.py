"""A bounded curve's posterior on the free scale, where a sampler meets no wall."""

import numpy as np

from fastapprox._types import Array
from fastapprox.density.bounds import Bounds
from fastapprox.density.curve.objective import CurveObjective
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.inference.target import Points, Target

_DISTANT = 1e4  # sds. No chain meets such a bound, and its transform would only cost digits.
_WIDEST = 1.5  # the most that a first guess at an sd may be on the free scale


class Freed(Target):
    """Chains move the logs and logits of a `Density`'s bounds, and give back the parameters."""

    def __init__(self, objective: CurveObjective, q: Gaussian) -> None:
        low, high = objective.function.box
        low = np.where(q.mean - low < _DISTANT * q.sd, low, -np.inf)
        high = np.where(high - q.mean < _DISTANT * q.sd, high, np.inf)
        self._objective = objective
        self.size = q.dim
        self._bounds = bounds = Bounds(low, high, objective.names)
        margin = np.minimum(q.sd, (high - low) / 2) / 2
        self._centre = bounds.free(np.clip(q.mean, low + margin, high - margin))
        sd = q.sd / bounds.slopes(self._centre)
        sd = np.where(np.isfinite(low) | np.isfinite(high), sd.clip(-_WIDEST, _WIDEST), sd)
        self._root = (sd / q.sd)[:, None] * q._factor("start")

    def at(self, position: Array) -> Points:
        """Evaluate at each column. The pulls are left at zero, since the bounds bias their mean."""
        bounds = self._bounds
        free = (self._root @ position).T + self._centre
        draws = bounds.constrain(free)
        loss, gradients = self._objective.at_draws(draws, True)
        assert gradients is not None
        gradient = -bounds.pull_back(free, -gradients) @ self._root
        return Points(position, loss - bounds.log_jacobian(free), gradient.T, draws.T, 0 * position)

    def draw(self, rng: np.random.Generator, chains: int) -> Array:
        """Positions drawn from the approximation."""
        return rng.standard_normal((self.size, chains))
