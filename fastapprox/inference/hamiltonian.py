"""Hamiltonian Monte Carlo on many chains at once, exact in one step for a standard normal.

Leapfrog steps of size h conserve, for a standard normal, the energy whose kinetic part is
p² / 2(1 - h²/4). Drawing momenta with that variance therefore rotates the Gaussian part of a
whitened posterior exactly, by the angle 2 arcsin(h/2) a step, and leaves only the remainder to
cause an error. A quarter turn gives an independent draw.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.inference.target import Points, Target
from fastapprox.kernels.leapfrog import BLOCKED, DIVERGENT, acceptances, drift, kick, launch

SHORTEST_PATH = 1.7  # just over a quarter turn, whose overshoot makes up for rejections
WIDEST_ANGLE = 1.9
_MEAN_JITTER = 0.8  # of a uniform's fourth root


class Tuning(NamedTuple):
    """The sampler's settings.

    Attributes
    ----------
    angle : float
        The most that a step turns.
    path : float
        The mean angle of a whole trajectory.
    most_steps : int
    root : ndarray or None
        Of the inverse mass matrix: a vector if it is diagonal, and None for the identity.
    """

    angle: float = WIDEST_ANGLE
    path: float = SHORTEST_PATH
    most_steps: int = 8
    root: Array | None = None

    @property
    def steps(self) -> float:
        """In a trajectory of the mean length."""
        return min(self.path / (_MEAN_JITTER * self.angle), self.most_steps)


class Transition(NamedTuple):
    """Where the chains are after one iteration, and how each got there.

    Attributes
    ----------
    acceptance : ndarray
        Each proposal's probability.
    divergent : ndarray
        Whether the integrator broke down, as it does where the density is too steep for the step.
    blocked : ndarray
        Whether the trajectory ran calmly into a region of zero density, which no step would avoid.
    """

    points: Points
    acceptance: Array
    divergent: Array
    blocked: Array
    steps: int


def _times(root: Array | None, V: Array, transposed: bool = False) -> Array:
    if root is not None:
        V = root[:, None] * V if root.ndim == 1 else (root.T if transposed else root) @ V
    return np.ascontiguousarray(V)


@np.errstate(all="ignore")
def begin(target: Target, rng: np.random.Generator, chains: int) -> Points:
    """Draws from the approximation, moved towards its mean while their density is zero."""
    points = target.at(target.draw(rng, chains))
    for _ in range(40):
        if (finite := points.finite).all():
            return points
        points = target.at(points.position * np.where(finite, 1.0, -0.5))
    raise ValueError(
        "The log density or its gradient is not finite near the approximation's mean. Was it "
        "fitted to this model?"
    )


@np.errstate(all="ignore")
def transition(
    target: Target, start: Points, tuning: Tuning, rng: np.random.Generator
) -> Transition:
    """One trajectory for each chain, and Metropolis's test of it."""
    root = tuning.root
    chains = len(start.loss)
    # Varied lengths avoid resonance, and a rare short step frees a chain from a steep region.
    steps = max(1, round(tuning.steps * (0.6 + 0.8 * rng.random())))
    angle = min(tuning.angle, tuning.path / _MEAN_JITTER)
    jitters, tests = rng.random((2, chains))
    momentum = rng.standard_normal(start.position.shape)
    fates = np.zeros(chains, np.int8)
    sizes, energies = launch(angle, jitters, start.loss, momentum)
    end = start
    for step in range(steps):
        kick(momentum, _times(root, end.gradient, True), sizes, 1.0 if step else 0.5)
        state = sizes, end.loss, energies, fates
        end = target.at(drift(np.ascontiguousarray(end.position), _times(root, momentum), *state))
    kick(momentum, _times(root, end.gradient, True), sizes, 0.5)
    acceptance = acceptances(momentum, sizes, end.loss, energies, fates)
    points = start.replaced(tests < acceptance, end)
    return Transition(points, acceptance, fates == DIVERGENT, fates == BLOCKED, steps)
