"""From a regression and a method to a fit."""

import math
from dataclasses import replace

from fastapprox._errors import FitError
from fastapprox.glm.diagnosing.doubts import doubts_about
from fastapprox.glm.diagnosing.overdispersion import overdispersion
from fastapprox.glm.fitting.ep import ep
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.fitting.least_squares import condensed, least_squares
from fastapprox.glm.fitting.spike_slab import solve
from fastapprox.glm.fitting.vi import vi
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.glm.hierarchy.hierarchical import fit_hierarchical
from fastapprox.glm.hierarchy.joint_mode import fit_joint_mode, is_served
from fastapprox.glm.hierarchy.marginal import MarginalEvidence, has_marginal_mode
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.choice import choose_solver
from fastapprox.glm.solvers.newton import Factoring
from fastapprox.glm.solvers.solver import Method, Solver
from fastapprox.glm.solvers.subspace import rows_spanned
from fastapprox.inference.model import Fit
from fastapprox.inference.settings import Settings
from fastapprox.kernels.runtime.threads import limit_blas
from fastapprox.priors.prior import GaussianPrior

_METHODS: dict[str, Method] = {"laplace": laplace, "vi": vi, "ep": ep}


def _in_priors_coordinates(objective: Regression) -> Regression:
    """The n x n form works in an earlier posterior's coordinates, so a search over fits must."""
    source, rows = objective.prior.source, objective.rows
    if not (source and objective.hyperparameters and rows.d > (rows_spanned(objective) or rows.d)):
        return objective
    centring, extent = source._centring, objective.extent.copy()
    if (shift := objective.centring.seen_from(centring).centre) is not None:
        extent[1:] += abs(shift)
    rows = rows.centred(rows.intercept, centring.centre, centring.far)
    likelihood = replace(objective.likelihood, rows=rows)
    prior = GaussianPrior.from_gaussian(source, centring)
    return replace(objective, likelihood=likelihood, prior=prior, extent=extent, centring=centring)


def _fit(objective: Regression, solver: Solver, method: Method, settings: Settings) -> Fit:
    if method is laplace and solver.correlated and has_marginal_mode(objective):
        return fit_hierarchical(MarginalEvidence(objective, solver, method, settings))
    if not objective.hyperparameters:
        return solve(method, objective, solver, settings, None).fit
    fit = None
    if method is laplace and isinstance(solver, Factoring) and is_served(objective, settings.tol):
        fit = fit_joint_mode(objective, solver, settings)
    return fit or fit_hierarchical(Evidence(objective, solver, method, settings))


def fit_regression(objective: Regression, name: str, settings: Settings) -> Fit:
    """Fit by the method of this name, with any hyperparameters that the model has."""
    if name != "ep":
        objective.terms.refuse_spikes(f"fa.{name}")
    method, rows = _METHODS[name], objective.rows
    if rows.work * objective.dim > 1e6:
        limit_blas()
    given = objective
    if objective.likelihood.family.quadratic and settings.draws is None:
        objective, method = condensed(objective), least_squares
    objective = _in_priors_coordinates(objective)
    one_step = method is least_squares and not objective.terms.spiked
    solver = choose_solver(objective, "laplace" if one_step else name, settings)
    if settings.start is not None:  # From a poor start, Newton's method crawls.
        start = given.centring.seen_from(objective.centring).to_user(settings.start)
        theirs, usual = (objective.evaluate(at).loss for at in (start, objective.start()))
        settings = replace(settings, start=start if theirs <= usual else None)

    fit = _fit(objective, solver, method, settings)
    own, centring = objective.likelihood.dispersion, fit.centring or objective.centring
    if own and own.essential:
        saturated = own.prior is None and objective.prior.flat.sum() >= rows.n
        if saturated or own.unconstrained(fit.hyper.mode[-1]) < own.low + 1:
            raise FitError(own.vanishing.format(own.name))

    doubts = tuple(doubts_about(objective, name, solver, fit))
    notes = fit.notes + (overdispersion(given, fit.mean, centring) if fit.converged else ())
    error = math.hypot(fit.log_evidence_se, objective.prior.precision.log_det_se / 2)
    form = fit.form.owned()
    return replace(
        fit, form=form, centring=centring, log_evidence_se=error, notes=notes, warnings=doubts
    )
