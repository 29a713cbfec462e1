"""From a regression and a method to a fit."""

import math
from dataclasses import replace

from fastapprox._errors import warn
from fastapprox.glm.doubts import doubts_about
from fastapprox.glm.ep import ep
from fastapprox.glm.evidence import Evidence
from fastapprox.glm.hierarchical import fit_hierarchical
from fastapprox.glm.laplace import laplace
from fastapprox.glm.marginal import MarginalEvidence, has_marginal_mode
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.choice import choose_solver
from fastapprox.glm.solvers.solver import Method
from fastapprox.glm.vi import vi
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.runtime.threads import limit_blas

_METHODS: dict[str, Method] = {"laplace": laplace, "vi": vi, "ep": ep}


def fit_regression(objective: Regression, name: str, settings: Settings) -> Fit:
    """Fit by the method of this name, with any hyperparameters that the model has."""
    solver, method = choose_solver(objective, name, settings), _METHODS[name]
    if objective.rows.work * objective.dim > 1e6:
        limit_blas()
    if settings.start is not None:  # From a poor start, Newton's method crawls.
        given, usual = (objective.evaluate(at).loss for at in (settings.start, objective.start()))
        settings = settings if given <= usual else replace(settings, start=None)

    if method is laplace and solver.correlated and has_marginal_mode(objective):
        fit = fit_hierarchical(MarginalEvidence(objective, solver, method, settings))
    elif objective.hyperparameters:
        fit = fit_hierarchical(Evidence(objective, solver, method, settings))
    else:
        fit = solver.run(method, objective, settings, None).fit

    doubts = tuple(doubts_about(objective, name, solver, fit))
    for doubt in doubts:
        warn(doubt)
    error = math.hypot(fit.log_evidence_se, objective.prior.precision.log_det_se / 2)
    return replace(fit, form=fit.form.owned(), log_evidence_se=error, notes=(*fit.notes, *doubts))
