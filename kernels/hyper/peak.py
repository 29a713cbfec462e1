"""The evidence's curvature at its mode, by differences of its analytic gradient.

An evidence may instead give the part in the held coefficients by a formula: see `differences`.
"""

import math
from typing import NamedTuple, Protocol

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.mode import MOST_MEASURED, Mode, Search, Searchable, fit_tolerance
from fastapprox.kernels.hyper.scoring import FLAT
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import (
    add_multiple,
    dot,
    eigen,
    largest,
    matrix_times,
    plus,
    times_matrix,
)

_LEAST_CURVATURE = 0.01  # along directions that are one first-guess sd long
_LEAST_INFORMATION = 0.02  # with less, a flat prior leaves a hyperparameter no Gaussian shape
_MOST_LOSS = 2.0  # nats, past which the last step is taken back


class Rates(NamedTuple):
    """Derivatives along some directions.

    Attributes
    ----------
    hessian : ndarray
        Minus the evidence's second derivatives.
    mean : ndarray
        The first derivatives of the fit's mean, as rows.
    correction : ndarray
        Those of the evidence's correction, which its gradient leaves out.
    found : bool
        False if a trial failed.
    """

    hessian: Array
    mean: Array
    correction: Array
    found: bool


class Peak(NamedTuple):
    """A parabola for the log evidence, in coordinates z with x = mode + Σ zᵢ directionᵢ.

    The first directions move the held coefficients alone, and each of the others moves one of the
    ``measured`` hyperparameters.

    Attributes
    ----------
    x, mean : ndarray
        The parabola's top, which is nearer the mode than the search came, and the fit's mean there.
    conditional_mean : ndarray
        The mean at the hyperparameters of the trial that stands for the peak. Under a narrow prior,
        one at others would be far from stationary, however near they were.
    value : float
        The log evidence at the top; NaN if a trial that the parabola needed failed.
    converged : bool
        Whether the search did.
    measured : ndarray
        Positions among the hyperparameters.
    steps : ndarray
        How far each of those moves in its direction.
    hessian, covariance : ndarray
        Minus the second derivatives in z, and their inverse.
    mean_rates : ndarray
        The derivatives in z of the fit's mean, as rows.
    correction_rates : ndarray
        Those of the evidence's correction.
    second_mode, is_sole
        As in `Mode`.
    """

    x: Array
    mean: Array
    conditional_mean: Array
    value: float
    converged: bool
    measured: Array
    steps: Array
    hessian: Array
    covariance: Array
    mean_rates: Array
    correction_rates: Array
    second_mode: Array
    is_sole: bool

    @property
    def held_count(self) -> int:
        """How many directions move the held coefficients."""
        return len(self.hessian) - len(self.measured)


class Measurable(Searchable, Protocol):
    """An evidence, as `measure_peak` uses it."""

    def held_directions(self, trial: Trial) -> Array:
        """Rows that move the held coefficients by one sd each."""

    def rates(self, mode: Mode, directions: Array) -> Rates:
        """The derivatives at the mode along these rows."""

    def displaced(self, x: Array, best: Trial, accuracy: float) -> tuple[Trial, Trial]:
        """Trials at the mode and at ``x`` near it, of which only the differences are wanted."""

    def fit_at(self, x: Array, near: Trial, guess: Array, tol: float) -> Trial:
        """A trial whose fit is within ``tol``. ``guess`` is an estimate of its mean."""

    def mean(self, trial: Trial) -> Array:
        """The coefficients' mean in a trial's fit."""

    def correction(self, trial: Trial) -> float:
        """A part of the log evidence that the trial's gradient leaves out."""


@routine
def _measurable(evidence: Measurable, best: Trial) -> Array:
    """The positions of the hyperparameters whose uncertainty a parabola can stand for."""
    table = evidence.search.table
    values = best.x[len(evidence.search.extent) :]
    information = best.state.scoring.information
    positions = np.empty(len(values), np.int64)
    count = 0
    for k in range(len(values)):
        inside = table.low[k] < values[k] < table.high[k] and information[k] > _LEAST_INFORMATION
        if not table.empirical[k] and (table.prior_kind[k] != FLAT or inside):
            positions[count] = k
            count += 1
    if not evidence.smooth or count > MOST_MEASURED:
        count = 0
    return positions[:count]


@routine
def _directions(evidence: Measurable, best: Trial, measured: Array) -> tuple[Array, Array]:
    """As rows, each about one sd long; and the lengths of those in the hyperparameters."""
    held = evidence.held_directions(best)
    first = len(evidence.search.extent)
    directions = np.zeros((len(held) + len(measured), len(best.x)))
    for i in range(len(held)):
        add_multiple(directions[i], 1.0, held[i])
    steps = np.empty(len(measured))
    for i in range(len(measured)):
        steps[i] = min(1 / math.sqrt(best.state.scoring.information[measured[i]]), 1.0)
        directions[len(held) + i, first + measured[i]] = steps[i]
    return directions, steps


@routine
def differences(
    evidence: Measurable, mode: Mode, directions: Array, excess: Array, known_rates: Array
) -> Rates:
    """Forward differences, from one more trial along each direction that is not known already.

    The first ``len(excess)`` directions are known. Each is one sd long under the loss's curvature
    alone, so their block of the Hessian is the identity plus ``excess``, which is given as a lower
    triangle. ``known_rates`` has the mean's derivatives along them.
    """
    best = mode.trial
    count = len(directions)
    rate = 1 / mode.spacing
    hessian = np.zeros((count, count))
    mean_rates = np.zeros((count, len(evidence.mean(best))))
    correction_rates = np.zeros(count)
    known = len(excess)
    for i in range(known):
        for j in range(i + 1):
            hessian[i, j] = hessian[j, i] = excess[i, j]
        hessian[i, i] += 1.0
        add_multiple(mean_rates[i], 1.0, known_rates[i])

    for i in range(known, count):
        x = plus(best.x, mode.spacing, directions[i])
        origin, trial = evidence.displaced(x, best, mode.accuracy)
        if not math.isfinite(trial.value):
            return Rates(hessian, mean_rates, correction_rates, False)
        gradient_falls = matrix_times(directions, plus(origin.gradient, -1.0, trial.gradient))
        for j in range(count):
            share = 1.0 if j < known else 0.5  # the other half comes from the trial along j
            hessian[i, j] += rate * gradient_falls[j] * share
            hessian[j, i] += rate * gradient_falls[j] * share
        add_multiple(mean_rates[i], rate, plus(evidence.mean(trial), -1.0, evidence.mean(origin)))
        correction = evidence.correction(origin)
        correction_rates[i] = rate * (evidence.correction(trial) - correction)
    return Rates(hessian, mean_rates, correction_rates, True)


@routine
def _definite(hessian: Array) -> tuple[Array, Array]:
    """The nearest matrix with no curvature under the least, and its inverse."""
    curvatures, axes = eigen(hessian)
    definite = np.zeros(hessian.shape)
    inverse = np.zeros(hessian.shape)
    for k in range(len(axes)):
        curvature = max(curvatures[k], _LEAST_CURVATURE)
        for i in range(len(axes)):
            add_multiple(definite[i], axes[k, i] * curvature, axes[k])
            add_multiple(inverse[i], axes[k, i] / curvature, axes[k])
    return definite, inverse


@routine
def _changes_sds(search: Search, move: Array) -> bool:
    """Whether this move in x may change a posterior sd by a share of over half the tolerance.

    That share is at most the change in a log sd, or half the change in a linear predictor.
    """
    held = len(search.extent)
    drift = largest(move[held:])
    for k in range(held):
        drift += abs(move[k]) * search.extent[k] / 2
    return drift > search.tol / 2


@routine
def _inside(search: Search, x: Array) -> Array:
    """A copy with each hyperparameter within its limits."""
    inside = x.copy()
    held = len(search.extent)
    for k in range(len(x) - held):
        inside[held + k] = min(max(x[held + k], search.table.low[k]), search.table.high[k])
    return inside


@routine
def measure_peak(evidence: Measurable, mode: Mode) -> tuple[Peak, Trial]:
    """Measure the curvature and take a last Newton's step.

    The trial that is returned is a new fit at the parabola's top if the step would change the sds,
    and otherwise the search's last.
    """
    search = evidence.search
    best = mode.trial
    measured = _measurable(evidence, best)
    directions, steps = _directions(evidence, best, measured)
    rates = evidence.rates(mode, directions)
    hessian, covariance = _definite(rates.hessian)

    step = matrix_times(covariance, matrix_times(directions, best.gradient))
    for_correction = matrix_times(covariance, rates.correction)
    # The search came far nearer, with or without the correction, so the parabola does not hold.
    if dot(step, step) > len(step) + 2 * dot(for_correction, for_correction):
        step.fill(0.0)
    add_multiple(step, 1.0, for_correction)
    move = times_matrix(step, directions)
    mean = plus(evidence.mean(best), 1.0, times_matrix(step, rates.mean))
    held_step = step.copy()
    held_step[len(step) - len(measured) :].fill(0.0)
    conditional = plus(evidence.mean(best), 1.0, times_matrix(held_step, rates.mean))
    value = best.value + dot(best.gradient, move) / 2 if rates.found else math.nan

    top = best
    x = plus(best.x, 1.0, move)
    if rates.found and _changes_sds(search, move):
        top = evidence.fit_at(_inside(search, x), best, mean, fit_tolerance(best, 3 * search.tol))
        # Under separation the evidence is level on one side and a wall on the other, so even a
        # small part of an sd can lose millions of nats. A trial's value also lacks what the
        # correction gains, which on large data is many nats.
        corrected = top.value + dot(for_correction, rates.correction)
        if corrected < best.value - best.error - _MOST_LOSS:
            top = best
            x = best.x
        mean = conditional = evidence.mean(top)
        value = top.value
    peak = Peak(
        x,
        mean,
        conditional,
        value,
        mode.converged,
        measured,
        steps,
        hessian,
        covariance,
        rates.mean,
        rates.correction,
        mode.second_mode,
        mode.is_sole,
    )
    return peak, top
