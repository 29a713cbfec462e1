"""Laplace's method in the coefficients and the dispersion together, where nothing else is learned.

Under a flat prior that is maximum likelihood, with standard errors from the observed curvature.
With plenty of rows it is also, within ``tol``, what integrating over the dispersion would give, for
the price of one Hessian.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.design.blocks import Block
from fastapprox.design.rows import CACHED, Pass, Sums
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.gaussian.low_rank import updated
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.hierarchy.hierarchical import limit_notes
from fastapprox.glm.likelihoods.family import linear_predictor, weighted
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.newton import Factoring
from fastapprox.glm.solvers.solver import Search, Warm
from fastapprox.inference.integration import normal_points
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.runtime.jit import frozen
from fastapprox.priors.dispersion import Dispersion
from fastapprox.priors.hyper import Hyper

_MOST_ROUNDS = 60
_SAMPLE = 30_000  # rows that give a first guess at the dispersion


class _Slopes(NamedTuple):
    """The log posterior's derivatives in the dispersion.

    Attributes
    ----------
    gradient, observed, expected : float
        The first; and minus the second, as it is and roughly as it is expected to be.
    cross : ndarray
        The derivative of the loss's gradient in the coefficients.
    """

    gradient: float
    observed: float
    expected: float
    cross: Array


def _slopes(objective: Regression, theta: Array, value: float, stride: int = 1) -> _Slopes:
    """From every ``stride``-th row."""
    likelihood, rows = objective.likelihood, objective.rows
    family, dispersion = likelihood.dispersed.at(value), likelihood.dispersion
    assert dispersion is not None
    bias, slopes = rows.inward(theta)

    def step(total: Sums, block: Block, *data: Any) -> None:
        if stride > 1:
            block = block.ready(np.arange(0, block.shape[0], stride))
            data = tuple(v if v is None else frozen(v[::stride].copy()) for v in data)
        y, frequency, offset = data
        eta = linear_predictor(block, bias, slopes, offset)
        terms = weighted(family.derivatives(eta, y), frequency)
        counts, copies = family.merged(y, frequency)
        total[0] += terms.sum(1)
        total[1] += family.constant_terms(counts) @ copies
        total[2] += copies.sum(), weighted(y, frequency).sum()
        block.add_transposed(terms[5][:, None], total[3])

    def zero() -> Sums:
        return Sums([np.zeros(8), np.zeros(3), np.zeros(2), np.zeros((rows.d + 1, 1))])

    work = Pass(step, zero, cost=3 / stride, entries=4 * CACHED * min(stride, 4), extra=8)
    sums, constant, (count, tally), cross = rows.scan(work, *likelihood.data)[0]
    if not count:  # the sample holds only rows of no weight
        return _slopes(objective, theta, value)
    gradient = -stride * (sums[4] + constant[1])
    observed = stride * (sums[7] + constant[2])
    if dispersion.prior is not None:
        _, slope, bend = dispersion.log_prior(value)
        # Integrating the coefficients out leaves their determinant, which grows with the curvature.
        growth = sums[6] / sums[2]
        gradient, observed = gradient + slope - objective.dim * growth / 2, observed + bend
    expected = 2 * stride * count * family.typical_share(tally / count) ** 2
    return _Slopes(gradient, observed, expected, stride * rows.outward(cross)[:, 0])


def _step(dispersion: Dispersion, value: float, slopes: _Slopes) -> float:
    """Newton's near the mode, and else Fisher's scoring; within the limits."""
    if abs(slopes.gradient) < 0.2 * slopes.observed:
        step = slopes.gradient / slopes.observed
    else:
        step = min(dispersion.step(slopes.gradient, slopes.expected), 2.0)
    return float(np.clip(step, dispersion.low - value, dispersion.high - value))


def first_guess(
    objective: Regression, solver: Factoring, settings: Settings
) -> tuple[Array, float, Warm | None]:
    """Coefficients and a dispersion near the mode, from samples of the rows and no Hessian."""
    dispersion, stride = objective.likelihood.dispersion, 1 + objective.rows.n // _SAMPLE
    assert dispersion is not None
    theta, value = objective.start() if settings.start is None else settings.start, dispersion.start
    theta, steering = solver.first_guess(objective, theta, Search(1.0))
    if steering is None:
        return theta, value, None
    for _ in range(8):
        value += (step := _step(dispersion, value, _slopes(objective, theta, value, stride)))
        if not abs(step) > 0.03:
            break
    if not math.isfinite(value):
        return theta, dispersion.start, None
    given = objective.at(np.array([value]))
    theta, steering = solver.first_guess(given, theta, Search(1.0))
    mode = solver.refine(given, theta, steering.factor if steering else None, 3.0)
    value += _step(dispersion, value, _slopes(objective, mode.theta, value))
    return mode.theta, value, Warm(mode.factor)


def is_served(objective: Regression, tol: float) -> bool:
    """Whether the joint mode is what was asked for, or is likely to do as well."""
    dispersion = objective.likelihood.dispersion
    if dispersion is None or objective.terms.hyperparameters or objective.levels:
        return False
    return dispersion.prior is None or objective.dim < tol * objective.rows.n


def fit_joint_mode(objective: Regression, solver: Factoring, settings: Settings) -> Fit | None:
    """The fit; None if the dispersion has a prior, and proves too uncertain for a Gaussian."""
    dispersion, tol = objective.likelihood.dispersion, settings.tol
    assert dispersion is not None
    (theta, value, warm), low, high = first_guess(objective, solver, settings), -np.inf, np.inf
    for left in reversed(range(settings.max_iter or _MOST_ROUNDS)):
        quiet = replace(settings, start=theta, max_iter=None, report=lambda _: None)
        fit, warm = laplace(objective.at(np.array([value])), solver, quiet, warm)
        slopes = _slopes(objective, fit.mean, value)
        drift = -fit.form.solve(slopes.cross)  # how the mode follows the dispersion
        information = slopes.observed + drift @ slopes.cross
        step = _step(dispersion, value, slopes._replace(observed=information))
        # The sds change with the dispersion at most in proportion; the rest is second order.
        distance = max(abs(step), step**2 * math.sqrt(abs(information)))
        settings.report(distance)
        if distance <= tol / 2 or not left:
            break
        low, high = (value, high) if step > 0 else (low, value)
        if not low < value + step < high or (abs(step) > (high - low) / 2 and abs(step) > 0.2):
            step = (low + high) / 2 - value
        theta, value = fit.mean + drift * step * (abs(step) < 0.2), value + step

    inside = dispersion.low < value + step < dispersion.high and information > 0.02
    sd, values = information**-0.5 if inside else 0.0, np.array([value + step])
    draws, evidence = values[None], math.nan
    if dispersion.prior is not None:
        if not 0 < sd < math.sqrt(tol):
            return None
        draws = values + sd * normal_points(1, 1)
        evidence = fit.log_evidence + dispersion.log_prior(value)[0] + slopes.gradient * step / 2
        evidence += LOG_2PI / 2 + math.log(sd)
    return replace(
        fit,
        mean=fit.mean + drift * step,
        form=updated(fit.form, sd * drift[:, None], np.eye(1)),
        log_evidence=evidence,
        converged=fit.converged and distance <= tol / 2,
        notes=limit_notes((dispersion,), values),
        hyper=Hyper([dispersion.name], dispersion.natural(values), dispersion.natural(draws)),
    )
