"""From a regression and a method to a fit."""

import math
from dataclasses import replace

from fastapprox._errors import FitError
from fastapprox._later import changed
from fastapprox.gaussian.implicit import Implicit
from fastapprox.glm.compiled.route import fit_compiled
from fastapprox.glm.diagnosing.doubts import doubts_about
from fastapprox.glm.fitting.ep import ep
from fastapprox.glm.fitting.laplace import laplace
from fastapprox.glm.fitting.least_squares import condensed, least_squares
from fastapprox.glm.fitting.spike_slab import solve
from fastapprox.glm.fitting.vi import vi
from fastapprox.glm.hierarchy.evidence import Evidence, held_effects
from fastapprox.glm.hierarchy.hierarchical import find_peak, fit_around
from fastapprox.glm.hierarchy.joint_mode import JointEvidence, is_joint_mode_enough
from fastapprox.glm.hierarchy.marginal import MarginalEvidence
from fastapprox.glm.hierarchy.passes import EvidenceByPasses
from fastapprox.glm.hierarchy.steered import steered_evidence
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
_MOST_SOLVED = 16  # fixed effects, whose solves then cost no more than the fewest draws


def _in_priors_coordinates(objective: Regression) -> Regression:
    """The n x n form works in an earlier posterior's coordinates, so a search over fits must."""
    source = objective.prior.source
    rows = objective.rows
    if not (source and objective.hyperparameters and rows.d > (rows_spanned(objective) or rows.d)):
        return objective
    centring = source._centring
    extent = objective.extent.copy()
    if (shift := objective.centring.seen_from(centring).centre) is not None:
        extent[1:] += abs(shift)
    likelihood = objective.likelihood.centred(centring)
    prior = GaussianPrior.from_gaussian(source, centring)
    return replace(objective, likelihood=likelihood, prior=prior, extent=extent, centring=centring)


def _evidence(
    objective: Regression, solver: Solver, method: Method, settings: Settings
) -> Evidence | None:
    """What a search must maximise; None if there is nothing to learn and nothing to hold."""
    if steered := steered_evidence(objective, solver, method, settings):
        return steered
    if method is laplace and solver.correlated and len(held := held_effects(objective)):
        return MarginalEvidence(objective, solver, settings, held)
    if not objective.hyperparameters:
        return None
    joint = method is laplace and is_joint_mode_enough(objective, settings.tol)
    if joint and isinstance(solver, Factoring):
        return JointEvidence(objective, solver, settings)
    return EvidenceByPasses(objective, solver, method, settings)


def _fit_by_passes(given: Regression, name: str, settings: Settings) -> Fit:
    """For any storage, form and prior."""
    objective = given
    method = _METHODS[name]
    if objective.rows.work * objective.dim > 1e6:
        limit_blas()
    if objective.likelihood.family.quadratic and settings.draws is None:
        objective = condensed(objective)
        method = least_squares
        if (
            objective is not given
            and not objective.levels
            and (fit := fit_compiled(objective, name, settings))
        ):
            return fit
    objective = _in_priors_coordinates(objective)
    one_step = method is least_squares and not objective.terms.spiked
    solver = choose_solver(objective, "laplace" if one_step else name, settings)
    if settings.start is not None:
        start = given.centring.seen_from(objective.centring).to_user(settings.start)
        settings = replace(settings, start=start)

    if evidence := _evidence(objective, solver, method, settings):
        fit = fit_around(evidence, *find_peak(evidence))
    else:
        fit = solve(method, objective, solver, settings, None).fit
    form = fit.form.owned()
    if objective.levels and isinstance(form, Implicit):
        # Fixed effects correlate with the levels, so their estimated variances are the noisiest.
        form = form.with_exact_variances(objective.fixed_effects[:_MOST_SOLVED])
    return changed(fit, form=form, centring=fit.centring or objective.centring)


def refuse_exact_fit(objective: Regression, fit: Fit) -> None:
    """Raise, if the noise vanished in a family that has no posterior without it."""
    noise = objective.likelihood.dispersion
    if noise and noise.essential and fit.conditional:
        n = objective.rows.n
        may_be_saturated = noise.prior is None and objective.dim - objective.levels >= n
        saturated = may_be_saturated and objective.leading_prior.flat.sum() >= n
        if saturated or fit.conditional.values[-1] < noise.low + 1:
            raise FitError(noise.vanishing.format(noise.name))


def fit_regression(objective: Regression, name: str, settings: Settings) -> Fit:
    """Fit by the method of this name, with any hyperparameters that the model has."""
    if name != "ep":
        objective.terms.refuse_spikes(f"fa.{name}")
    if settings.start is not None and not objective.is_good_start(settings.start):
        settings = replace(settings, start=None)

    fit = fit_compiled(objective, name, settings) or _fit_by_passes(objective, name, settings)
    refuse_exact_fit(objective, fit)
    centring = fit.centring or objective.centring
    doubts = tuple(doubts_about(objective, name, settings, fit))
    error = math.hypot(fit.log_evidence_se, objective.leading_prior.precision.log_det_se / 2)
    return changed(fit, centring=centring, log_evidence_se=error, warnings=fit.warnings + doubts)
