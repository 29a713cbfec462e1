"""Gaussian VI for a regression.

At the optimum, a row's τ is its expected curvature (Opper and Archambeau, 2009). A sweep turns τ
into a covariance, finds the best mean under it, which is a convex problem, and reads off a new τ.
"""

import math
from dataclasses import replace

import numpy as np

from fastapprox._errors import FitError
from fastapprox._types import Array, PerRow
from fastapprox.gaussian.form import Form
from fastapprox.gaussian.implicit import Implicit
from fastapprox.glm import failures
from fastapprox.glm.laplace import Sites, first_mode, form_at
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.dense import Factor
from fastapprox.glm.solvers.solver import Solver, evidence
from fastapprox.glm.sweeps import Sweep, iterate
from fastapprox.inference.monte_carlo import monte_carlo_vi
from fastapprox.inference.settings import Fit, Settings

_WIDEST_START = 16.0  # a row's variance; from far wider, an exponential loss overflows
_IMPLICIT_TOL = 0.01  # below this, sweeps would chase the error of the estimated variances


def _sweep(
    objective: Regression,
    solver: Solver,
    tau: PerRow,
    mean: Array,
    made: tuple[Form | None, Factor | None],
    tol: float,
    variances: PerRow | None = None,
) -> Sweep | None:
    (form, factor), rows = made, objective.rows
    if form is None:
        return None
    variances = form.row_variances(rows) if variances is None else variances
    # Wide rows magnify an error in the mean, through τ and then from sweep to sweep.
    widest = float(rows.max(lambda v: v, variances))
    inner_tol = max(tol / (1 + 5 * math.sqrt(widest) + 10 * widest), tol / 1e4)
    smoothed = replace(objective, likelihood=objective.likelihood.smoothed(variances))
    try:
        mode = solver.refine(smoothed, mean, factor, inner_tol)
    except FitError:
        return None
    # The prior's expected loss has tr(P₀ Σ) = dim - Σ τ v.
    loss = mode.loss - float(rows.sum(np.dot, tau, variances)) / 2
    elbo = evidence(objective, loss, form)
    steering = factor if solver.covariance == "full" else mode.factor
    return Sweep(tau, mode.tau, variances, mode.theta, form, steering, elbo, None, mode.converged)


def _first_sweep(
    objective: Regression, solver: Solver, settings: Settings, warm: Sites | None
) -> Sweep:
    rows, tol = objective.rows, settings.tol
    if warm is None or settings.start is None:
        mode = first_mode(objective, solver, settings)
        tau, mean = mode.tau, mode.theta
        made: tuple[Form | None, Factor | None] = form_at(objective, solver, mode, tol), mode.factor
    else:
        tau, mean = warm.state, settings.start
        made = solver.form(objective, tau, warm.factor, tol)
    variances = made[0] and made[0].row_variances(rows)
    if warm is None and rows.max(lambda v: v, variances) > _WIDEST_START:
        tau = rows.map(lambda t, v: t + (v > _WIDEST_START) / _WIDEST_START, (), tau, variances)
        made, variances = solver.form(objective, tau, made[1], tol), None
    sweep = _sweep(objective, solver, tau, mean, made, tol, variances)
    if sweep is None and warm is not None:
        return _first_sweep(objective, solver, settings, None)
    if sweep is None:
        raise failures.singular(objective, mean, None)
    return sweep


def _debiased(objective: Regression, fit: Fit) -> Fit:
    """The expected loss is curved in a row's variance, so noise in the latter biases the ELBO."""
    assert isinstance(fit.form, Implicit)
    variances = fit.form.row_variances(objective.rows)
    noise = math.sqrt(2 / fit.form.estimates.factor.shape[1])
    below, middle, above = (
        objective.likelihood.smoothed(variances * (1 + side)).evaluate(fit.mean).loss
        for side in (-noise, 0, noise)
    )
    bias = (below + above) / 2 - middle
    error = math.hypot(fit.log_evidence_se, bias / 2)
    return replace(fit, log_evidence=fit.log_evidence - bias, log_evidence_se=error)


def vi(objective: Regression, solver: Solver, settings: Settings, warm: Sites | None) -> Fit:
    """The Gaussian with the highest ELBO."""
    if settings.draws is not None or objective.predictors > 1:
        mode = first_mode(objective, solver, settings)
        form = form_at(objective, solver, mode, settings.tol)
        return monte_carlo_vi(objective, mode.theta, form, settings)
    if solver.covariance == "implicit":
        settings = replace(settings, tol=max(settings.tol, _IMPLICIT_TOL))

    def sweep(tau: PerRow, last: Sweep) -> Sweep | None:
        made = solver.form(objective, tau, last.factor, settings.tol)
        return _sweep(objective, solver, tau, last.mean, made, settings.tol)

    def finish(last: Sweep) -> Sweep | None:
        form, factor = solver.form(objective, last.proposal, last.factor, settings.tol)
        return replace(last, state=last.proposal, form=form, factor=factor) if form else None

    first = _first_sweep(objective, solver, settings, warm)
    fit = iterate(
        objective.rows,
        sweep,
        first,
        settings,
        True,
        finish if solver.covariance == "full" else None,
    )
    return _debiased(objective, fit) if solver.covariance == "implicit" else fit
