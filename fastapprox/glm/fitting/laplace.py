"""Laplace's method for a regression."""

from fastapprox.gaussian.dense import Dense
from fastapprox.gaussian.form import Form
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.solver import (
    MOST_STEPS,
    Factorisation,
    Mode,
    Search,
    Solved,
    Solver,
    Steering,
    Warm,
)
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings


def first_mode(objective: Regression, solver: Solver, settings: Settings) -> tuple[Mode, Form]:
    """The mode, roughly and unreported, as the start of another method."""
    start = settings.start_or(objective.start)
    if isinstance(form := settings.start_form, Dense):  # other forms change coordinates
        point = objective.evaluate(start, keep_tau=True)
        # The form is that of a point just short of the mode, so each variance may be off by 2 tol.
        factor = Factorisation(form, log_det_error=2 * settings.tol * objective.dim)
        return Mode(start, point.loss, point.tau, Steering(factor), True, 0), form
    # With a factor to steer by, a few cheap steps more can save a whole sweep.
    return solver.mode(objective, start, Search(0.005 if solver.exact else 0.02, keep_tau=True))


def laplace(objective: Regression, solver: Solver, settings: Settings, warm: Warm | None) -> Solved:
    """The Gaussian at the mode, with the curvature there."""
    most = settings.max_iter or MOST_STEPS
    close = bool(warm and warm.close)
    search = Search(settings.tol, most, settings.report, close=close)
    start = settings.start_or(objective.start)
    mode, form = solver.mode(objective, start, search, warm.factor if warm else None)
    loss = mode.loss - objective.likelihood.log_jacobian(mode.theta)
    converged = mode.converged and form.solved
    fit = Fit(mode.theta, form, objective.log_integral(loss, form), converged, form.log_det_se / 2)
    return Solved(fit, Warm(mode.factor))
