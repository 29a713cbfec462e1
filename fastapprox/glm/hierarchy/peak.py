"""The evidence's curvature at its mode, by differences of its exact gradient."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.glm.hierarchy.mode import Mode
from fastapprox.optimize.ascent import Trial

_LEAST_CURVATURE = 0.01  # along directions that are one first-guess sd long
_BEYOND_ROUNDING = (
    "The precision is singular to rounding at the hyperparameters' mode, as when a group sd is "
    "over a million times the noise. Make such a factor a fixed effect."
)

# What a trial's value is known to lack, which its gradient leaves out.
Correction = Callable[[Trial], float]


class Peak(NamedTuple):
    """A parabola for the log evidence, in coordinates z with x = mode + directions z.

    The first directions move the held coefficients alone, and each of the others moves one of the
    ``measured`` hyperparameters.

    Attributes
    ----------
    x, mean : ndarray
        The parabola's top, which is nearer the mode than the search came, and the fit's mean there.
    measured : ndarray
        Positions among the hyperparameters.
    steps : ndarray
        How far each of those moves in its direction.
    hessian, covariance : ndarray
        Minus the second derivatives in z, and their inverse.
    mean_rates : ndarray
        The derivatives in z of the fit's mean, as columns.
    """

    x: Array
    mean: Array
    measured: Array
    steps: Array
    hessian: Array
    covariance: Array
    mean_rates: Array

    @property
    def held_directions(self) -> int:
        """How many directions move the held coefficients."""
        return len(self.hessian) - len(self.measured)


def _differences(
    evidence: Evidence, mode: Mode, directions: Array, correction: Correction | None
) -> tuple[Array, Array, Array]:
    """Minus the Hessian along the directions, and the rates of the mean and of the correction."""
    best = mode.trial
    count = directions.shape[1]
    correction_rates = np.zeros(count)
    if known := evidence.curvature(best):
        return directions.T @ known[0] @ directions, known[1] @ directions, correction_rates

    mean = evidence.mean(best)
    at_mode = correction(best) if correction else 0.0
    gradients = np.empty((count, len(best.x)))
    means = np.empty((count, len(mean)))
    for i, x in enumerate(best.x + mode.spacing * directions.T):
        trial = evidence.displaced(x, best, mode.accuracy)
        if not trial.value > -np.inf:
            raise FitError(_BEYOND_ROUNDING)
        gradients[i] = trial.gradient
        means[i] = evidence.mean(trial)
        if correction:
            correction_rates[i] = (correction(trial) - at_mode) / mode.spacing
    hessian = (best.gradient - gradients) @ directions / mode.spacing
    return (hessian + hessian.T) / 2, (means - mean).T / mode.spacing, correction_rates


def measure_peak(
    evidence: Evidence, mode: Mode, measured: Array, correction: Correction | None
) -> Peak:
    """Measure the curvature in these hyperparameters, and take a last Newton's step."""
    best = mode.trial
    held = evidence.held_directions(best)
    first = len(evidence.held)
    count = held.shape[1]
    steps = np.minimum(best.state.scoring.information[measured] ** -0.5, 1.0)
    directions = np.zeros((len(best.x), count + len(measured)))
    directions[:first, :count] = held
    directions[first + measured, range(count, directions.shape[1])] = steps
    hessian, mean_rates, correction_rates = _differences(evidence, mode, directions, correction)

    curvatures, axes = np.linalg.eigh(hessian)
    curvatures = np.maximum(curvatures, _LEAST_CURVATURE)
    covariance = axes / curvatures @ axes.T
    step = covariance @ (best.gradient @ directions)
    if step @ step > len(step):  # the search came far nearer, so the parabola does not hold
        step = np.zeros(len(step))
    step += covariance @ correction_rates
    x = best.x + directions @ step
    mean = evidence.mean(best) + mean_rates @ step
    return Peak(x, mean, measured, steps, axes * curvatures @ axes.T, covariance, mean_rates)
