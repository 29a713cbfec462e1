"""Fisher's scoring for hyperparameters: their priors, and the step that a gradient calls for."""

import math
from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.runtime.boxes import boxed
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.vectors import inverse, largest, matrix_times, product

# Priors, by what the unconstrained value is.
FLAT = 0
EXPONENTIAL = 1  # the log of an exponential variable, whose mean is the parameter
BETA = 2  # the atanh of a Beta(parameter, parameter) variable on (-1, 1)
NORMAL = 3  # normal about the start, with the parameter as its sd

_LEAST_INFORMATION = 1e-200
_RIDGES = (1e-3, 1e-2, 0.1, 0.3, 1.0)  # the shares of the coupling that are dropped, in turn


class Table(NamedTuple):
    """Hyperparameters as kernels take them: each field has a float for each.

    Attributes
    ----------
    prior_kind, parameter : ndarray
        Its prior: one of the constants above, and that prior's one parameter.
    start, low, high : ndarray
    is_scale : ndarray
        Whether it is the log of an sd.
    empirical : ndarray
        Whether it matters only through its effect on the coefficients.
    floor_is_zero : ndarray
        Whether its floor stands for zero, so that a search may lower it.
    """

    prior_kind: Array
    parameter: Array
    start: Array
    low: Array
    high: Array
    is_scale: Array
    empirical: Array
    floor_is_zero: Array

    @property
    def has_prior(self) -> Array:
        """Marks those whose prior is not flat."""
        return self.prior_kind != FLAT


class Score(NamedTuple):
    """What a fit says of the log evidence as a function of each hyperparameter.

    Attributes
    ----------
    gradient : ndarray
    information : ndarray
        Roughly, minus the second derivative.
    sds_per_unit : ndarray
        How far the posterior moves, in its sds, for each unit of the hyperparameter.
    informed : ndarray
        The effective number of coefficients, or rows, that inform it.
    coupling : ndarray
        The information matrix off its diagonal; of shape (0, 0) where all that is zero.
    """

    gradient: Array
    information: Array
    sds_per_unit: Array
    informed: Array
    coupling: Array = np.zeros((0, 0))


class Scoring(NamedTuple):
    """A `Score` with the hyperprior added, and what a search needs of it.

    Attributes
    ----------
    log_prior : float
    gradient, information, sds_per_unit, informed : ndarray
    gain : ndarray
        Each one's step for a unit of its gradient, if it moved alone.
    steps : ndarray
        The same as a matrix, with the coupling; of shape (0, 0) if there is none.
    sensitivity : float
        By how much an error in the fit is magnified in the hyperparameters.
    """

    log_prior: float
    gradient: Array
    information: Array
    sds_per_unit: Array
    informed: Array
    gain: Array
    steps: Array
    sensitivity: float


@routine
def log_prior(table: Table, k: int, value: float) -> tuple[float, float, float]:
    """The log density, its slope, and minus its second derivative."""
    parameter = table.parameter[k]
    if table.prior_kind[k] == EXPONENTIAL:
        ratio = math.exp(value) / parameter
        return value - math.log(parameter) - ratio, 1 - ratio, ratio
    if table.prior_kind[k] == BETA:
        cosh = math.cosh(value)
        constant = math.lgamma(parameter + 0.5) - math.lgamma(parameter) - math.log(math.pi) / 2
        log_density = constant - 2 * parameter * math.log(cosh)
        return log_density, -2 * parameter * math.tanh(value), 2 * parameter / cosh**2
    if table.prior_kind[k] == NORMAL:
        z = (value - table.start[k]) / parameter
        constant = math.log(parameter) + math.log(2 * math.pi) / 2
        return -z * z / 2 - constant, -z / parameter, 1 / parameter**2
    return 0.0, 0.0, 0.0


@kernel
def log_priors(table: Table, values: Array) -> Array:
    """For ``values`` (k, points), the log densities, slopes and curvatures: (3, k, points)."""
    count, points = values.shape
    box = boxed(table)
    out = np.empty((3, count, points))
    for k in range(count):
        for i in range(points):
            out[0, k, i], out[1, k, i], out[2, k, i] = log_prior(box, k, values[k, i])
    return out


@routine
def scoring_step(is_scale: bool, has_prior: bool, gradient: float, information: float) -> float:
    """Fisher's scoring step for one hyperparameter alone, shortened where it is long.

    A log sd's step is taken in the variance, in which the evidence is nearer to a parabola, and
    which can reach zero. A proper prior's Jacobian adds the log sd itself, which keeps it above.
    """
    if not is_scale:
        return math.asinh(gradient / information)
    jacobian = 1.0 if has_prior else 0.0
    # The ratio r of new to old variance solves  gradient - j + j / r = information (r - 1) / 2.
    half = 0.5 + (gradient - jacobian) / information
    ratio = half + math.hypot(half, math.sqrt(2 * jacobian / information))
    return math.log(max(ratio, 1e-3)) / 2


@routine
def _coupled_steps(score: Score, gradient: Array, gain: Array, blocked: Array) -> Array:
    """The inverse of the information's correlations, scaled by the gains.

    The coupling holds only nearby, so it is weakened until the matrix is positive definite and no
    step is longer than 1.
    """
    count = len(score.coupling)
    steps = np.zeros((count, count))
    for ridge in _RIDGES:
        for k in range(count):
            for m in range(k):
                scale = math.sqrt(score.information[k] * score.information[m])
                coupled = scale > 0 and not (blocked[k] or blocked[m])
                steps[k, m] = (1 - ridge) * score.coupling[k, m] / scale if coupled else 0.0
            steps[k, k] = 1.0
        steps, pivots = inverse(steps, count)
        for k in range(count):
            for m in range(count):
                steps[k, m] *= math.sqrt(gain[k] * gain[m])
        longest = 0.0
        for k, step in enumerate(matrix_times(steps, gradient)):
            if not blocked[k] and largest(score.coupling[k]) > 0:
                longest = max(longest, abs(step))
        if longest < 1 and pivots[-1] > 0:  # after a pivot that is not positive, all are NaN
            break
    return steps


@routine
def with_hyperprior(table: Table, values: Array, score: Score, levels: int) -> Scoring:
    """Add the hyperprior to the evidence's score at these values.

    ``levels`` counts the group effects, if the search moves held coefficients too. An error in the
    effects adds up over all of them in the determinant's gradient in those.
    """
    count = len(values)
    gradient = np.empty(count)
    information = np.empty(count)
    sds_per_unit = np.empty(count)
    gain = np.empty(count)
    blocked = np.zeros(count)
    total = 0.0
    sensitivity = 1.0
    most_sensitive = 100.0
    for k in range(count):
        log_density, slope, curvature = log_prior(table, k, values[k])
        total += log_density
        gradient[k] = score.gradient[k] + slope
        information[k] = max(score.information[k] + curvature, _LEAST_INFORMATION)
        gain[k] = 1 / information[k]
        if abs(gradient[k]) > 1e-9 * information[k]:
            has_prior = table.prior_kind[k] != FLAT
            step = scoring_step(table.is_scale[k] > 0, has_prior, gradient[k], information[k])
            gain[k] = step / gradient[k]

        sds_per_unit[k] = score.sds_per_unit[k]
        if not table.empirical[k]:  # it is reported, so it must be placed within tol of its own sd
            sds_per_unit[k] = max(sds_per_unit[k], math.sqrt(information[k]))
            most_sensitive = max(most_sensitive, math.sqrt(information[k]))
        on_floor = values[k] <= table.low[k] and gradient[k] < 0
        on_ceiling = values[k] >= table.high[k] and gradient[k] > 0
        if on_floor or on_ceiling:
            blocked[k] = 1.0
        else:
            # An error of e sds in the fit moves the gradient by a part of e × informed.
            sensitivity = max(sensitivity, score.informed[k] / 3 * gain[k] * sds_per_unit[k])
    return Scoring(
        total,
        gradient,
        information,
        sds_per_unit,
        score.informed,
        gain,
        _coupled_steps(score, gradient, gain, blocked),
        max(min(sensitivity, most_sensitive), 1 + math.sqrt(levels) / 3),
    )


@kernel
def scoring(table: Table, values: Array, score: Score, levels: int) -> Scoring:
    """`with_hyperprior`, for Python."""
    return with_hyperprior(boxed(table), values, boxed(score), levels)


@routine
def scored_step(found: Scoring, gradient: Array) -> Array:
    """The step for a gradient near the one that was scored."""
    if len(found.steps):
        return matrix_times(found.steps, gradient)
    return product(found.gain, gradient)


@routine
def dispersion_information(expected: float, gradient: float) -> float:
    """Fisher's information, or the observed one if that is larger as the variance tends to zero.

    The evidence is then linear in the variance, so its second derivative in the log sd is twice
    its gradient.
    """
    return max(expected, -2 * gradient)
