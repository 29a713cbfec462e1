"""The bookkeeping of a Hamiltonian trajectory, for chains that lie along the last axis.

In NumPy these few sums would cost more than a small model's gradient.
"""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper

# What has become of a trajectory.
SOUND = 0
BLOCKED = 1
DIVERGENT = 2
_MOST_ERROR = 1000.0  # nats in the energy, beyond which the integrator has broken down


@helper
def _half_squares(momentum: Array) -> Array:
    squares = np.zeros(momentum.shape[1])
    for j in range(len(momentum)):
        for c in range(len(squares)):
            squares[c] += momentum[j, c] ** 2 / 2
    return squares


@kernel
def launch(angle: float, uniforms: Array, loss: Array, momentum: Array) -> tuple[Array, Array]:
    """Each chain's step size and energy. Standard normal momenta are scaled to suit the step."""
    sizes = np.empty(len(loss))
    energies = _half_squares(momentum)
    scales = np.empty(len(loss))
    for c in range(len(loss)):
        half = angle / 2 * uniforms[c] ** 0.25
        sizes[c] = 2 * math.sin(half)
        scales[c] = math.cos(half)
        energies[c] += loss[c]
    for j in range(len(momentum)):
        for c in range(len(loss)):
            momentum[j, c] *= scales[c]
    return sizes, energies


@kernel
def kick(momentum: Array, gradient: Array, sizes: Array, share: float) -> None:
    """Move the momenta down the gradient, by this share of a step."""
    for j in range(len(momentum)):
        for c in range(len(sizes)):
            momentum[j, c] -= share * sizes[c] * gradient[j, c]


@helper
def _inspect(loss: Array, energies: Array, fates: Array) -> None:
    """Mark the sound trajectories whose loss is now not finite, or far above their energy."""
    for c in range(len(loss)):
        if fates[c] == SOUND and not abs(loss[c]) < np.inf:
            fates[c] = BLOCKED
        elif fates[c] == SOUND and loss[c] - energies[c] > _MOST_ERROR:
            fates[c] = DIVERGENT


@kernel
def drift(
    position: Array, velocity: Array, sizes: Array, loss: Array, energies: Array, fates: Array
) -> Array:
    """The next positions. A chain that has failed waits, so that the model sees only numbers."""
    moved = np.empty(position.shape)
    checks = loss.copy()
    for j in range(len(position)):
        for c in range(len(sizes)):
            moved[j, c] = position[j, c] + sizes[c] * velocity[j, c]
            checks[c] += 0 * moved[j, c]  # NaN, unless it is finite
    _inspect(checks, energies, fates)
    for c in range(len(sizes)):
        if fates[c] != SOUND:
            for j in range(len(position)):
                moved[j, c] = position[j, c]
    return moved


@kernel
def acceptances(momentum: Array, sizes: Array, loss: Array, energies: Array, fates: Array) -> Array:
    """Metropolis's probability for the end of each trajectory."""
    ends = _half_squares(momentum)
    for c in range(len(sizes)):
        ends[c] = ends[c] / (1 - sizes[c] ** 2 / 4) + loss[c]
    _inspect(ends, energies, fates)
    for c in range(len(sizes)):
        ends[c] = math.exp(min(energies[c] - ends[c], 0.0)) if fates[c] == SOUND else 0.0
    return ends
