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

SHORTEST_PATH = 1.7  # just over a quarter turn, whose overshoot makes up for rejections
WIDEST_ANGLE = 1.9
_MEAN_JITTER = 0.8  # of a uniform's fourth root
_DIVERGENT = 1000.0  # nats of error in the energy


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
    if root is None:
        return V
    return root[:, None] * V if root.ndim == 1 else (root.T if transposed else root) @ V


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
    dim, chains = start.position.shape
    # Varied lengths avoid resonance, and a rare short step frees a chain from a steep region.
    steps = max(1, round(tuning.steps * rng.uniform(0.6, 1.4)))
    size = 2 * np.sin(
        min(tuning.angle, tuning.path / _MEAN_JITTER) / 2 * rng.random(chains) ** 0.25
    )
    mass = 1 - size**2 / 4
    momentum = rng.standard_normal((dim, chains))
    energy = start.loss + np.einsum("ij,ij->j", momentum, momentum) / 2
    momentum *= np.sqrt(mass)
    end, sound, divergent = start, np.ones(chains, bool), np.zeros(chains, bool)
    for step in range(steps):
        momentum -= (size if step else size / 2) * _times(tuning.root, end.gradient, True)
        position = end.position + size * _times(tuning.root, momentum)
        sound &= np.isfinite(position.sum(0))
        # A chain that has failed waits at its start, so that the model sees only numbers.
        end = target.at(position if sound.all() else np.where(sound, position, start.position))
        sound &= np.isfinite(end.loss)
        divergent |= sound & (end.loss - energy > _DIVERGENT)
    momentum -= size / 2 * _times(tuning.root, end.gradient, True)
    error = end.loss + np.einsum("ij,ij->j", momentum, momentum) / (2 * mass) - energy
    sound &= np.isfinite(error)
    divergent |= sound & (error > _DIVERGENT)
    acceptance = np.where(sound, np.exp(-np.maximum(error, 0)), 0.0)
    points = start.replaced(rng.random(chains) < acceptance, end)
    return Transition(points, acceptance, divergent, ~sound & ~divergent, steps)
