"""Sweeps that learn a dispersion, and the prior's scales with it, by Fisher's scoring.

With about as many informed coefficients as rows, more noise and a wider prior explain nearly the
same. The evidence then has a ridge, on which separate updates crawl. So all move together, from the
residuals of a mean that has settled.

With h for the eigenvalues of the hat matrix, Fisher's information for normal noise is 2 Σ (1 - h)²
in the log of its sd, 2 Σ h² in that of the prior's, and 2 Σ h (1 - h) between them.
"""

import math
from dataclasses import replace

import numpy as np

from fastapprox._types import Array, PerRow
from fastapprox.design.curvature import Curvature
from fastapprox.glm.mean_field.point import MOST_PRODUCTS, Point
from fastapprox.glm.mean_field.scales import LONGEST_STEP, squares_and_informed
from fastapprox.glm.mean_field.sweeps import Outcome, Sweeper
from fastapprox.glm.objective import Regression
from fastapprox.inference.settings import Settings
from fastapprox.optimize.conjugate_gradients import conjugate_gradients
from fastapprox.priors.hyperparameters import limits, log_hyperprior, table_of

# The data are themselves like one probe, so four err by at most half a posterior sd. Where few
# coefficients are informed that sd is wide, and more keep γ to a percent or two.
_PROBES = 4, 16
_PROBED = 10_000
_RESIDUAL = 1e-4  # the share of its squared residual that a solve may leave
# A log sd's density has the factor sd. At a mode that this alone keeps from zero, the log density
# is log sd - c sd², whose curvature is 2.
_LEAST_INFORMATION = 2.0


def _signs(point: Point) -> PerRow | None:
    """Hutchinson's probes, with a sign for each row; None on the principal axes, which need none.

    The dispersion rests on Σ (1 - h). Where that is small the hat matrix is nearly diagonal, so
    these leave far less noise than signs for the coefficients would.
    """
    coordinates = point.passes.coordinates
    if coordinates.axes:
        return None
    count = int(np.clip(math.ceil(_PROBED / point.informed), *_PROBES))
    rows = coordinates.rows
    return rows.place(np.random.default_rng(0).choice([-1.0, 1.0], (rows.n, count)))


def _hat_traces(point: Point, signs: PerRow | None) -> tuple[float, float]:
    """Σ h, which is γ, and Σ h²."""
    scores = point.matched
    if signs is None:
        hat = 1 - point.prior.precisions[1] * scores.score_variances[1]
        return float(hat.sum()), float(hat @ hat)
    rows = point.passes.coordinates.rows
    count = signs.shape[1]
    probes = rows.transposed_times(rows.map(_signed_roots, (count,), point.rows.tau, signs))
    curvature = Curvature(rows, point.rows.tau)

    def times(moves: Array) -> Array:
        return curvature.times(moves) + point.prior.times(moves)

    variances = scores.variances()
    x = conjugate_gradients(times, variances, variances, probes, 0, 0, _RESIDUAL, MOST_PRODUCTS).x
    trace = float(np.vdot(probes, x)) / count
    square = trace - float(np.vdot(x, point.prior.times(x))) / count
    # By Jensen's inequality the field's number is a bound, which only the probes' noise can pass.
    excess = max(trace / point.informed, 1.0)
    return trace / excess, square / excess


def _signed_roots(tau: Array, signs: Array) -> Array:
    return signs * np.sqrt(tau)[:, None]


def _score(objective: Regression, point: Point, trace: float, square: float) -> tuple[Array, Array]:
    """The gradient of the hyperparameters' log posterior, and its information matrix."""
    values = point.field.values
    likelihood = point.passes.likelihood
    squares, informed = squares_and_informed(objective, point, point.field.mean)
    own = -point.rows.own_slope - likelihood.constant_at(values[-1])[1]
    _, slopes, curvatures = log_hyperprior(table_of(objective.hyperparameters), values)

    parts = informed / max(trace, informed.sum(), 1.0)
    # A count's noise is only partly the dispersion's, and tells that much less of it.
    typical = point.rows.own_information / (2 * likelihood.total)
    unexplained = max(likelihood.total - 2 * trace + square, (trace - square) ** 2 / max(square, 1))
    information = 2 * np.diag(np.append(parts * square, typical * unexplained))
    information[-1, :-1] = 2 * parts * math.sqrt(typical) * (trace - square)
    information[:-1, -1] = information[-1, :-1]
    information += np.diag(abs(curvatures) + _LEAST_INFORMATION)
    return np.append(squares - informed, own) + slopes, information


def _steps(objective: Regression, values: Array, gradient: Array, information: Array) -> Array:
    """Fisher's, in the variances, for those that do not press on a limit."""
    low, high = limits(objective.hyperparameters)
    free = np.ones(len(values), bool)
    while True:
        linear = np.zeros(len(values))
        linear[free] = np.linalg.solve(information[np.ix_(free, free)], gradient[free])
        pressing = ((values <= low) & (linear < 0)) | ((values >= high) & (linear > 0))
        if not pressing.any():
            break
        free &= ~pressing
    ratios = np.clip(1 + 2 * linear, *np.exp([-2 * LONGEST_STEP, 2 * LONGEST_STEP]))
    return np.log(ratios) / 2


def learn_dispersion(sweeper: Sweeper, start: Array, settings: Settings) -> tuple[Outcome, float]:
    """Sweep from these coefficients. Also gives the posterior sd of the dispersion's log."""
    objective = sweeper.objective
    sweeper = replace(sweeper, residual=_RESIDUAL)
    point = sweeper.evaluate(sweeper.first(start).field)
    signs = _signs(point)
    last_steps = np.zeros(len(point.field.values))
    damping = 1.0
    converged = False
    for _ in range(settings.max_iter or sweeper.passes.most_sweeps):
        point, distance = sweeper.step(point)
        trace, square = _hat_traces(point, signs)
        field = point.field._replace(scores=point.matched)
        point = sweeper.evaluate(field, trace / point.informed)
        gradient, information = _score(objective, point, trace, square)
        steps = _steps(objective, field.values, gradient, information)
        # Fisher's information can be far below the curvature, and its steps then swing to and fro.
        if steps @ last_steps < -(last_steps @ last_steps) / 2:
            damping /= 2
        last_steps = steps
        values = np.clip(field.values + damping * steps, *limits(objective.hyperparameters))
        distance = max(distance, float(abs(values - field.values).max()))
        settings.report(distance)
        point = sweeper.evaluate(sweeper.moved(point, field.mean, values), point.share)
        if converged := distance <= sweeper.tolerance(settings.tol):
            break
    sd = math.sqrt(np.linalg.inv(information)[-1, -1])
    return Outcome(point.field, point, converged), sd
