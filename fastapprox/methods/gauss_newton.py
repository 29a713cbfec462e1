"""Laplace's method with Gauss-Newton curvature, and sds learned by MacKay's updates.

A network's exact Hessian is indefinite away from a mode and nearly singular at one. The
Gauss-Newton matrix is the Hessian of the network linearised in its weights, and is neither.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.forms import Diagonal, Form, Full
from fastapprox.methods.descent import Point, descend
from fastapprox.methods.fit import Fit, Settings
from fastapprox.models.protocols import Layered

_MAX_ROUNDS = 200
_STEPS_A_ROUND = 100
# Learned sds are final once an update moves them by less than this many of their standard errors.
_SETTLED = 0.1


def laplace_evidence(loss: float, form: Form) -> float:
    """The log integral of the Gaussian that has this loss at its peak."""
    return float(0.5 * (form.dim * np.log(2 * np.pi) - form.log_det) - loss)


def gauss_newton_laplace(objective: Layered, settings: Settings) -> Fit:
    """Alternate descent on the weights with updates of the curvature and of the learned sds."""
    theta = objective.random_start(settings.rng) if settings.start is None else settings.start
    diagonal = settings.covariance == "diagonal"
    learning = bool(objective.learned) or objective.learns_noise
    precondition: Callable[[Array], Array] = partial(np.multiply, 1 / objective.n_rows)
    rounds = settings.max_iter or _MAX_ROUNDS
    damping, last_change = 1.0, np.zeros(len(objective.learned) + 1)
    for remaining in reversed(range(rounds)):
        aim = 0.02 if learning else settings.tol / 10
        point = descend_weights(objective, theta, precondition, aim, _STEPS_A_ROUND)
        theta, form = point.x, _curvature(objective, point.x, diagonal)
        precondition = form.solve
        distance = float(np.sqrt(point.gradient @ form.solve(point.gradient)))
        if learning:
            sds, change, errors = _mackay(objective, theta, form)
            moved = float(np.abs(change / errors).max())
            learning = moved > _SETTLED
            distance = max(distance, moved * learning)
        settings.report(distance)
        if distance < settings.tol or not remaining:
            break
        if learning:
            # Units that switch on and off in turn would make the updates cycle.
            damping = damping / 2 if change @ last_change < 0 else min(1.5 * damping, 1.0)
            sds, last_change = sds * np.exp(damping * change), change
            objective = objective.with_sds(sds[:-1], sds[-1])
    prior, predictor, notes = objective.outcome(linearised=True)
    evidence = laplace_evidence(point.loss, form)
    return Fit(theta, form, evidence, distance < settings.tol, 0.0, notes, prior, predictor)


def descend_weights(
    objective: Layered, theta: Array, precondition: Callable[[Array], Array], aim: float, steps: int
) -> Point:
    """Take quasi-Newton steps until one is shorter than ``aim`` sds."""
    point = Point.at(objective.loss_and_gradient, theta)
    for new, length in islice(descend(objective.loss_and_gradient, point, precondition), steps):
        point = new
        if length < aim:
            break
    return point


def _curvature(objective: Layered, theta: Array, diagonal: bool) -> Form:
    precision, prior = objective.gauss_newton(theta, diagonal), objective.prior
    if diagonal:
        return Diagonal((precision + prior.diagonal) ** -0.5)
    if prior.precision.ndim == 2:
        precision += prior.precision
    else:
        precision[np.diag_indices(objective.dim)] += prior.precision
    return Full.from_precision(precision)


def _sds(objective: Layered) -> Array:
    precisions = objective.prior.diagonal[[span.start for span in objective.learned]]
    return np.append(precisions**-0.5, objective.noise)


def _mackay(objective: Layered, theta: Array, form: Form) -> tuple[Array, Array, Array]:
    """The sds (the noise last), the change in their logs, and the standard errors of those.

    The evidence is stationary where each variance is a sum of squares over its degrees of freedom.
    """
    prior = objective.prior
    if prior.precision.ndim == 2 and isinstance(form, Full):
        determined = 1 - form.solve(prior.precision).diagonal()
    else:
        determined = 1 - form.variances() * prior.diagonal
    squares = [theta[span] @ theta[span] for span in objective.learned]
    squares.append(objective.squared_error(theta) if objective.learns_noise else 0.0)
    counts = [determined[span].sum() for span in objective.learned]
    # A diagonal counts correlated weights many times over, and so can exceed the rows.
    spare = 1.0 if isinstance(form, Full) else objective.n_rows / 2
    freedom = np.maximum([*counts, max(objective.n_rows - determined.sum(), spare)], 1e-8)
    old = _sds(objective)
    new = np.clip(np.sqrt(squares / freedom), old / 2, old * 2)
    change = np.log(_sds(objective.with_sds(new[:-1], new[-1])) / old)
    return old, change, (2 * np.maximum(freedom, 1)) ** -0.5
