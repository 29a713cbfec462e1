"""Laplace's method for a regression."""

from typing import NamedTuple

from fastapprox._types import PerRow
from fastapprox.gaussian.form import Form
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.dense import Factor
from fastapprox.glm.solvers.search import MOST_STEPS, Mode, Search
from fastapprox.glm.solvers.solver import Solver, evidence, evidence_error, is_solved
from fastapprox.inference.settings import Fit, Settings


class Sites(NamedTuple):
    """A fit's per-row state and its steering, from which one under a nearby prior can start."""

    state: PerRow
    factor: Factor | None


def first_mode(objective: Regression, solver: Solver, settings: Settings) -> Mode:
    """The mode, roughly and unreported, as the start of another method."""
    start = objective.start() if settings.start is None else settings.start
    # With a factor to steer by, a few cheap steps more can save a whole sweep.
    search = Search(0.005 if solver.covariance == "full" else 0.02)
    return solver.mode(objective, start, search, near=None, keep_tau=True)


def form_at(objective: Regression, solver: Solver, mode: Mode, tol: float) -> Form:
    """The solver's form for the curvature at a mode."""
    if solver.covariance == "full":
        assert mode.factor is not None
        return mode.factor.form
    form = solver.form(objective, mode.tau, mode.factor, tol)[0]
    assert form is not None
    return form


def laplace(objective: Regression, solver: Solver, settings: Settings, warm: Sites | None) -> Fit:
    """The Gaussian at the mode, with the curvature there."""
    search = Search(settings.tol, settings.max_iter or MOST_STEPS, settings.report)
    start = objective.start() if settings.start is None else settings.start
    mode = solver.mode(
        objective, start, search, warm and warm.factor, objective.learning is not None
    )
    form = form_at(objective, solver, mode, settings.tol)
    return Fit(
        mode.theta,
        form,
        evidence(objective, mode.loss, form),
        mode.converged and is_solved(form),
        evidence_error(form),
        sites=Sites(mode.tau, mode.factor),
    )
