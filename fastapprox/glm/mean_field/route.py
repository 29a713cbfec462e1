"""The part that a mean field plays in a regression's fit: all of it, its start, or none."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastapprox._arguments import MOST_SQUARE, check_size, check_square_size
from fastapprox._later import changed
from fastapprox._types import Array, PerRow
from fastapprox.design.curvature import Curvature
from fastapprox.design.local import LocalRows
from fastapprox.design.rows import Rows
from fastapprox.gaussian.deferred import Deferred
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.gaussian.implicit import Operator
from fastapprox.gaussian.scores import Scored
from fastapprox.glm.building.prior import as_used
from fastapprox.glm.diagnosing.doubts import crowded
from fastapprox.glm.engine import fit_regression, refuse_exact_fit
from fastapprox.glm.hierarchy.hierarchical import limit_notes
from fastapprox.glm.mean_field import costs
from fastapprox.glm.mean_field.dispersion import learn_dispersion
from fastapprox.glm.mean_field.exact_ep import mended
from fastapprox.glm.mean_field.passes import Passes
from fastapprox.glm.mean_field.point import Field, Point
from fastapprox.glm.mean_field.sites import SitePasses, best_method
from fastapprox.glm.mean_field.sweeps import Sweeper
from fastapprox.glm.objective import Regression
from fastapprox.glm.solvers.choice import sparse_solver
from fastapprox.glm.solvers.dense import DenseSolver
from fastapprox.glm.solvers.solver import Solver
from fastapprox.inference.integration.points import normal_points
from fastapprox.inference.model import Conditional, Fit
from fastapprox.inference.settings import AUTO_FULL, Settings
from fastapprox.kernels.runtime.threads import limit_blas
from fastapprox.priors.default_scale import is_default_alone
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import log_hyperprior, table_of
from fastapprox.priors.prior import Prior

_MOST_VARIANCE_RATIO = 1.6  # at which the Kronecker form's sds are a fifth too small
_LOOSEST_LEARNING = 1e-3  # a tol
_FINE_RESIDUAL = 1e-7
_WORKING_VECTORS = 24  # of the coefficients' length, which the sweeps hold at once
_LOW_EVIDENCE = "The log evidence is a mean field's, which correlated columns leave low."


@dataclass(frozen=True)
class _Found:
    """Where the sweeps ended. ``values`` are the hyperparameters.

    ``dispersion_sd`` is the posterior sd of the last of those, if it is a dispersion.
    """

    objective: Regression
    sweeper: Sweeper
    field: Field
    point: Point
    values: Array
    dispersion_sd: float
    converged: bool

    @property
    def mean(self) -> Array:
        """The coefficients."""
        return self.sweeper.passes.coordinates.to_coefficients(self.field.mean)


def _held(objective: Regression, values: Array) -> Regression:
    """The objective at these hyperparameters, with nothing left to learn."""
    if not objective.hyperparameters:
        return objective
    given = objective.at(values)
    return replace(given, likelihood=changed(given.likelihood, dispersion=None), terms=Prior(()))


def _run(
    objective: Regression, passes: Passes, method: str, start: Array, settings: Settings
) -> _Found:
    """The sweeps of one method, which learn any hyperparameters."""
    kind = SitePasses if method == "ep" else Passes
    passes = kind(passes.coordinates, objective.likelihood, passes.point_sets)
    sweeper = Sweeper(objective, passes, averaged=method != "laplace")
    if sweeper.averaged and not (passes.coordinates.axes or objective.rows.intercept):
        # Columns that are not centred, and any cutpoints, cancel along a direction that the
        # field takes to be stiff. A rough solve would leave it out.
        sweeper = replace(sweeper, residual=sweeper.residual**2)
    if objective.prior.blocks and not passes.coordinates.axes:
        # Such a prior has room where columns cancel, as a factor's dummies do in all levels but the
        # reference. The gradient along that direction is tiny, however many sds are left to go.
        sweeper = replace(sweeper, residual=_FINE_RESIDUAL)
    sd = 0.0
    if objective.likelihood.dispersion:
        (field, point, converged), sd = learn_dispersion(sweeper, start, settings)
    else:
        field, point, converged = sweeper.run(start, settings)
    return _Found(objective, sweeper, field, point, field.values, sd, converged)


def _first_run(objective: Regression, settings: Settings, method: str) -> tuple[_Found, str]:
    """The sweeps that learn any scales, and their method: VI, if EP does not settle on those."""
    limit_blas()
    remedy = "Use fewer columns, or merge the rare classes."
    check_size(
        (_WORKING_VECTORS, objective.dim), f"A fit of {objective.dim:,} coefficients", remedy
    )
    passes = Passes.of(objective)
    start = objective.start()
    if settings.start is not None and objective.is_good_start(settings.start):
        start = settings.start
    if objective.hyperparameters:
        # A rough fit, as a sampler's start is, must still have the prior that any other would.
        settings = replace(settings, tol=min(settings.tol, _LOOSEST_LEARNING))
        if method == "laplace":  # as the mode would misjudge them
            method = best_method(objective)
    found = _run(objective, passes, method, start, settings)
    if method == "ep" and objective.hyperparameters and not (found.converged or settings.max_iter):
        return _run(objective, passes, "vi", start, settings), "vi"
    return found, method


def _sweep(objective: Regression, settings: Settings, method: str) -> _Found:
    """By this method, at the scales that the first run learns."""
    first, learner = _first_run(objective, settings, method)
    if learner == method:
        return first
    held = _held(objective, first.values)
    last = _run(held, first.sweeper.passes, method, first.mean, settings)
    converged = first.converged and last.converged
    return replace(
        first, sweeper=last.sweeper, field=last.field, point=last.point, converged=converged
    )


def _can_hold_rows(objective: Regression) -> bool:
    """Whether the rows are in memory, or would take less there than a full covariance may."""
    rows = objective.rows
    return rows.in_memory or rows.entries <= min(objective.dim, AUTO_FULL) ** 2


def _held_curvature(rows: Rows, tau: PerRow) -> Curvature:
    """With its own copy of the rows, in memory."""
    if isinstance(rows, LocalRows):
        return Curvature(rows.owned(), tau)
    return rows.on_sample(
        lambda _, tau: (slice(0, len(tau)), None), lambda rows, _, tau: Curvature(rows, tau), tau
    )


def _exact_solver(objective: Regression) -> Solver | None:
    """A solver whose one factorisation is affordable beside the mean field's fit."""
    budget = max(costs.BRIEF / 4, costs.mean_field_cost(objective))
    largest = AUTO_FULL
    if not _can_hold_rows(objective):  # which leaves no other way
        budget = float("inf")
        largest = MOST_SQUARE
    elif costs.rotates(objective):  # an implicit form would copy the rows, and leave EP untested
        budget = max(costs.LONG, 3 * budget)
    dense_cost = costs.factor_cost(objective, objective.dim)
    # The search for a sparse factor costs as much as one, and on wide data it mostly fails.
    search_budget = max(costs.BRIEF / 4, budget / 3)
    if solver := sparse_solver(objective, min(search_budget, dense_cost)):
        return solver
    return DenseSolver() if dense_cost <= budget and objective.dim <= largest else None


def _no_sound_form(objective: Regression) -> ValueError:
    """The refusal where only the field is left, whose sds may be far too small."""
    kronecker = ""
    if costs.rotates(objective):
        kronecker = ", the Kronecker form's sds are far too small on these rows"
    return ValueError(
        f"No form gives sound sds here: {objective.dim:,} coefficients have no full covariance "
        f"within reach{kronecker}, and this Dask X is too large to gather for the implicit form. "
        'Use an X in memory, or covariance="diagonal", which gives the means.'
    )


def _finished(found: _Found, settings: Settings) -> Fit:
    """The fit, with the field's own covariance if its sds will do, and else that of its sites."""
    sweeper = found.sweeper
    point = found.point
    objective = _held(found.objective, found.values)
    field = sweeper.passes.coordinates.form(found.field.scores)
    error = sweeper.log_evidence_se(point)
    fit = Fit(found.mean, field, sweeper.log_evidence(point), found.converged, error)
    if settings.covariance == "kronecker":
        return fit
    if objective.predictors > 1 and costs.rotates(objective):
        stalled = not found.converged and settings.max_iter is None
        if not stalled and sweeper.variance_ratio(point) <= _MOST_VARIANCE_RATIO:
            return fit
        # Correlations so strong bias the field's means too.
        if sweeper.averaged and not costs.is_slow(objective, "vi", costs.LONG):
            return fit_regression(objective, "vi", replace(settings, start=found.mean))

    solver = _exact_solver(objective)
    inverse = solver and solver.invert(objective, point.rows.tau, None, settings.tol)
    if solver and inverse:
        form = inverse[0]
        sites = point.rows.sites
        is_ep = found.converged and sites is not None
        if is_ep and (exact := mended(objective, solver, found.mean, sites, inverse, settings)):
            return exact
    elif _can_hold_rows(objective):
        overcounts = objective.predictors == 1 and sweeper.passes.takes_share
        for_rows = point.cavity_scores() if overcounts else field
        curvature = _held_curvature(objective.rows, point.rows.tau)
        form = Deferred(Operator(objective.prior.precision, curvature), for_rows)
        if settings.mean_field:  # which leaves the draws until an sd is read
            return replace(fit, form=form, notes=(_LOW_EVIDENCE,))
    else:
        raise _no_sound_form(objective)
    # For a quadratic loss, the determinants are all that the evidences differ by.
    prior = objective.prior.precision
    excess = field.log_det + point.rows.excess_log_det - form.log_det
    earlier_excess = prior.without_solves().log_det - prior.log_det
    evidence = fit.log_evidence + (excess - earlier_excess) / 2
    error = math.hypot(error, form.log_det_se / 2)
    return replace(fit, form=form, log_evidence=evidence, log_evidence_se=error)


def _with_learned(fit: Fit, found: _Found) -> Fit:
    """With the hyperparameters that the mean field learned. The coefficients are given those."""
    objective = found.objective
    hyperparameters = objective.hyperparameters
    if not hyperparameters:
        return fit
    table = table_of(hyperparameters)
    values = found.values
    draws = values[None]
    log_evidence = fit.log_evidence
    dispersion = objective.likelihood.dispersion
    if dispersion and values[-1] > dispersion.low:  # at its floor it is held
        moves = found.dispersion_sd * normal_points(1, 1)[:, 0]
        draws = np.tile(values, (len(moves), 1))
        draws[:, -1] += moves
        log_evidence += log_hyperprior(table, values)[0, -1]
        log_evidence += LOG_2PI / 2 + math.log(found.dispersion_sd)
    names = [each.name for each in hyperparameters]
    doubt = crowded(objective)
    fit = replace(
        fit,
        prior=as_used(objective.prior_at(values), objective.width),
        hyper=Hyper(names, objective.natural(values), objective.natural(draws)),
        conditional=Conditional(values, fit.mean, fit.form),
        log_evidence=log_evidence,
        converged=fit.converged and found.converged,
        notes=(*limit_notes(hyperparameters, table, values), *fit.notes),
        warnings=(*fit.warnings, doubt) if doubt else fit.warnings,
    )
    refuse_exact_fit(objective, fit)
    return fit


def _check_kronecker(objective: Regression) -> None:
    obstacle = costs.obstacle(objective)
    if not costs.rotates(objective):
        obstacle = "a large or very sparse X, or large factors"
    if obstacle:
        raise ValueError(f'covariance="kronecker" does not serve {obstacle}. Use "auto".')
    check_square_size(objective.rows.p, 'covariance="kronecker"', 'Use "auto", or fewer columns.')


def _is_whole_fit(objective: Regression, method: str, settings: Settings) -> bool:
    if settings.mean_field or settings.covariance == "kronecker":
        return True
    if settings.covariance != "auto" or method == "ep":
        return False
    classes = objective.predictors > 1
    if not objective.rows.sparse:
        return classes and costs.is_slow(objective, method, costs.LONG)
    # Otherwise the plain implicit form serves, but it has no VI for over two classes.
    source = objective.prior.source
    continues = source is not None and isinstance(source._form, Scored)
    learns = is_default_alone(objective.terms.hyperparameters)
    if not (continues or learns or (classes and method == "vi")):
        return False
    slow = continues or costs.is_slow(objective, method, costs.LONG)
    return slow and not costs.has_quick_factor(objective, costs.LONG)


def _starts_fit(objective: Regression, method: str) -> bool:
    """Whether a mean field should go first, to learn the default prior's scale or find the mode."""
    if not objective.hyperparameters:
        return _steers(objective, method) and costs.is_slow(objective, method, costs.BRIEF)
    learns = is_default_alone(objective.terms.hyperparameters)
    return learns and costs.is_slow(objective, method, costs.BRIEF)


def _without_mean_field(objective: Regression, method: str, settings: Settings) -> Fit:
    """The engine's fit. An exact form learns the default scale, as an implicit one is random."""
    if settings.covariance != "implicit" or not is_default_alone(objective.hyperparameters):
        return fit_regression(objective, method, settings)
    exact = fit_regression(objective, method, replace(settings, covariance="auto"))
    held = _held(objective, objective.unconstrained(exact.hyper.mode))
    return replace(fit_regression(held, method, settings), prior=exact.prior, hyper=exact.hyper)


def _steers(objective: Regression, method: str) -> bool:
    """On dense rows with many classes, the Kronecker form finds the mode far sooner than others."""
    return method == "laplace" and objective.predictors > 1 and not objective.rows.sparse


def fit_any_size(objective: Regression, method: str, settings: Settings) -> Fit:
    """Fit by the method of this name, with the help of a mean field where that would be slow."""
    if settings.covariance == "kronecker":
        _check_kronecker(objective)
    elif settings.draws is not None or costs.is_small(objective) or costs.obstacle(objective):
        return _without_mean_field(objective, method, settings)

    if _is_whole_fit(objective, method, settings):
        # Rotated rows may yet suit the Kronecker form, which only their fit can tell.
        if not (costs.rotates(objective) or _can_hold_rows(objective) or _exact_solver(objective)):
            raise _no_sound_form(objective)
        found = _sweep(objective, settings, method)
        return _with_learned(_finished(found, settings), found)

    if not _starts_fit(objective, method):
        return _without_mean_field(objective, method, settings)
    unlimited = replace(settings, max_iter=None)
    if _steers(objective, method):
        found = _sweep(objective, unlimited, method)
    else:
        found = _first_run(objective, unlimited, best_method(objective))[0]
    settings = replace(settings, start=found.mean, start_form=None)
    return _with_learned(fit_regression(_held(objective, found.values), method, settings), found)
