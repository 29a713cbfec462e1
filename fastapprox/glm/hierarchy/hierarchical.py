"""A fit with hyperparameters: find their mode, measure the curvature there, and integrate.

The posterior is then a mixture of Gaussians. It is summed up by the one at the hyperparameters'
mean, with the mixture's own mean, the mixture's covariance for the fixed effects, and the spread of
the components' means as a term of low rank.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag

from fastapprox._arguments import listing
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI, units
from fastapprox.gaussian.low_rank import updated, with_marginal
from fastapprox.glm.building.prior import as_used
from fastapprox.glm.fitting.ep import ep
from fastapprox.glm.fitting.vi import vi
from fastapprox.glm.hierarchy.evidence import Evidence, State, is_noisy
from fastapprox.glm.hierarchy.level_correction import correction_for
from fastapprox.glm.solvers.solver import Solved, Warm
from fastapprox.inference.integration import Mixture, Node, integrate, normal_points, wide_axes
from fastapprox.inference.model import Fit
from fastapprox.optimize.ascent import Trial, ascend
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import Hyperparameter, limits, log_hyperprior

_MOST_ROUNDS = 200
_MOST_MATCHED = 200  # fixed effects whose covariance is the mixture's exactly
_ROUGH = 30  # times tol: a search may stop this far off if a Newton step is to follow
_LEAST_INFORMATION = 0.02  # with less, a flat prior leaves a hyperparameter no Gaussian shape


class _Peak(NamedTuple):
    """The hyperparameters' mode, and the Gaussian approximation to those that are uncertain.

    Attributes
    ----------
    values, mean : ndarray
        The mode, and the coefficients there.
    axes, slopes : ndarray
        A column for each principal axis: one sd along it, and how far the coefficients then move.
    wide : ndarray of bool
        The axes along which that approximation will not do.
    curvature : ndarray
        In the profiled coefficients, along their principal moves.
    """

    values: Array
    mean: Array
    axes: Array
    slopes: Array
    wide: Array
    curvature: Array


def _spacing(evidence: Evidence, best: Trial[State]) -> float:
    """The step of a difference of gradients, in sds. More data make the curvature more level."""
    if evidence.method in (vi, ep):  # whose fits are too costly to take to many digits
        return 0.3
    return min(max(1e-3 * math.sqrt(best.state.information.max(initial=0)), 0.01), 0.1)


def _differences(
    evidence: Evidence, best: Trial[State], directions: Array, moves: Array, accuracy: float
) -> tuple[Array, Array, Array]:
    """Along each direction, the rates of change in minus the gradient, the mean and the correction.

    ``moves`` foretells the mean's, for the first directions.
    """
    (fit, warm), spacing = best.state.solution, _spacing(evidence, best)
    lacking, count = evidence.lacking(best.x, best.state.solution), directions.shape[1]
    turns, slopes, pull = (
        np.empty((count, count)),
        np.empty((len(fit.mean), count)),
        np.empty(count),
    )
    for i, direction in enumerate(directions.T):
        near = best
        if i < moves.shape[1]:
            foretold = Solved(
                replace(fit, mean=fit.mean + spacing * moves[:, i]), warm._replace(close=True)
            )
            near = replace(best, state=best.state._replace(solution=foretold))
        trial = evidence.evaluate(best.x + spacing * direction, near, accuracy)
        turns[i] = (best.gradient - trial.gradient) @ directions
        slopes[:, i] = trial.state.solution.fit.mean - fit.mean
        pull[i] = evidence.lacking(trial.x, trial.state.solution) - lacking
    return (turns + turns.T) / (2 * spacing), slopes / spacing, pull / spacing


def _peak(evidence: Evidence, best: Trial[State], uncertain: Array, accuracy: float) -> _Peak:
    """Difference the exact gradient, and take a last Newton step."""
    first, mean = len(evidence.profiled), best.state.solution.fit.mean
    moves = evidence.principal_moves(best) if evidence.solver.exact else np.empty((len(mean), 0))
    sds, r = np.minimum(best.state.information**-0.5, 1.0), moves.shape[1]
    directions = block_diag(moves[evidence.profiled], np.diag(sds)[:, uncertain])
    hessian, slopes, pull = _differences(evidence, best, directions, moves, accuracy)
    sizes, turn = np.linalg.eigh(hessian)
    covariance = turn / np.maximum(sizes, 0.01) @ turn.T
    step = covariance @ (best.gradient @ directions)
    step *= np.abs(step).max(initial=0) < 1  # a longer one shows that the Hessian is not to be had
    step += covariance @ pull

    own = directions[first:, r:]
    axes, wide = wide_axes((own @ covariance[r:, r:] @ own.T)[uncertain][:, uncertain])
    along = covariance[:, r:] @ np.linalg.solve(covariance[r:, r:], axes / sds[uncertain, None])
    values, curvature = (best.x + directions @ step)[first:], np.linalg.inv(covariance)[:r, :r]
    return _Peak(values, mean + slopes @ step, own @ along[r:], slopes @ along, wide, curvature)


def _integrated(evidence: Evidence, peak: _Peak, warm: Warm, tol: float) -> tuple[Fit, Array]:
    """The mixture over the hyperparameters as one Gaussian, and draws of them."""
    objective, wide = evidence.objective, peak.wide
    low, high = limits(objective.hyperparameters)
    matched = objective.fixed_effects[: _MOST_MATCHED * wide.any()]
    columns = units(objective.dim, matched)

    solve = evidence.given if wide.any() else evidence.at_peak

    def given(values: Array, start: Array, warm: Warm, tol: float) -> tuple[Node, Solved]:
        inside = np.clip(values, low, high)  # past a limit, only the hyperprior still changes
        fit, _ = solution = solve(inside, start, warm, peak.curvature, tol)
        log_density = fit.log_evidence + log_hyperprior(objective.hyperparameters, values)[0].sum()
        log_density += evidence.lacking(inside, solution)
        covariance = fit.form.solve(columns)[matched] if columns.size else np.empty((0, 0))
        return Node(log_density, fit.mean, covariance, fit.converged, fit.inclusion), solution

    def conditional(place: Array, near: Any) -> tuple[Node, Any]:
        last, start, state = near or (0 * place, peak.mean, warm)
        start = start + peak.slopes[:, wide] @ (place - last) * (np.abs(last).max() < 2)
        node, solution = given(peak.values + peak.axes[:, wide] @ place, start, state, 3 * tol)
        return node, (place, node.mean, solution.warm)

    draws = peak.values + normal_points((~wide).sum(), 1) @ peak.axes[:, ~wide].T
    values, mixture = peak.values, None
    if wide.any():
        mixture = integrate(conditional, int(wide.sum()))
        draws = np.clip(draws + mixture.draws @ peak.axes[:, wide].T, low - 10, high)
        values = objective.unconstrained(objective.natural(draws).mean(0))
    centre, (fit, _) = given(values, peak.mean, warm, tol)
    mixture = mixture or Mixture([centre], np.ones(1), centre.log_density, draws)

    means = np.array([node.mean for node in mixture.nodes])
    mean, weights = mixture.weights @ means, mixture.weights
    within = np.tensordot(weights, [node.covariance for node in mixture.nodes], 1)
    form = with_marginal(fit.form, matched, within) if wide.any() else fit.form
    between = np.hstack([(means - mean).T * np.sqrt(weights), peak.slopes[:, ~wide]])
    volume = np.linalg.slogdet(peak.axes.T @ peak.axes)[1] + (~wide).sum() * LOG_2PI
    failed = weights @ [not node.converged for node in mixture.nodes]
    if fit.inclusion is not None:
        exclusion = weights @ (1 - np.array([node.inclusion for node in mixture.nodes]))
        fit = replace(fit, inclusion=np.clip(1 - exclusion, 0, 1))
    fit = replace(
        fit,
        mean=mean,
        form=updated(form, between, np.eye(between.shape[1])),
        log_evidence=mixture.log_integral + volume / 2,
        converged=bool(fit.converged and failed < 0.01),
    )
    return fit, draws


def limit_notes(hyperparameters: Sequence[Hyperparameter], values: Array) -> tuple[str, ...]:
    """Sentences on the hyperparameters that ended on a limit."""
    reasons: dict[str, list[str]] = {}
    for each, value in zip(hyperparameters, values.tolist(), strict=True):
        if not each.low + 1e-6 < value < each.high - 1e-6:
            reasons.setdefault(each.at_limit(value > each.start), []).append(each.name)
    return tuple(reason.format(listing(names)) for reason, names in reasons.items())


def fit_hierarchical(evidence: Evidence) -> Fit:
    """The posterior of the coefficients and of the hyperparameters."""
    objective, settings, first = evidence.objective, evidence.settings, len(evidence.profiled)
    hyperparameters, best = objective.hyperparameters, evidence.first()
    noisy = is_noisy(best.state.solution.fit)
    proper = np.array([each.prior is not None for each in hyperparameters], bool)
    flat = np.array([not each.empirical for each in hyperparameters], bool) & ~proper
    # Maximum likelihood's standard errors come from the curvature in all parameters together.
    uncertain = (proper | flat & bool(first)) & (evidence.solver.exact and not noisy)
    rough = uncertain.all() and evidence.solver.exact

    def accuracy(near: Trial[State]) -> float:
        return settings.tol * (10 * _spacing(evidence, near) if rough else 1)

    low, high = limits(hyperparameters)
    box = np.append(np.full(first, -np.inf), low), np.append(np.full(first, np.inf), high)
    tol = settings.tol * (20 if noisy else _ROUGH if rough else 1)
    most = settings.max_iter or _MOST_ROUNDS
    best, converged = ascend(evidence.evaluate, best, box, tol, accuracy, most, settings.report)
    if rival := evidence.rival(best):
        best, converged = ascend(
            evidence.evaluate, rival, box, tol, accuracy, most, settings.report
        )

    (fit, warm), mode = best.state.solution, best.x[first:]
    if correction := correction_for(evidence, fit):
        evidence, uncertain = replace(evidence, correction=correction), uncertain | flat
    inside = (low < mode) & (mode < high) & (best.state.information > _LEAST_INFORMATION)
    uncertain &= proper | inside
    draws = mode[None]
    if first or uncertain.any():
        peak = _peak(evidence, best, uncertain, accuracy(best))
        if (flat & uncertain).any():  # These stay at their mode, so nothing is integrated.
            peak = peak._replace(wide=peak.wide & False, slopes=peak.slopes * bool(first))
        fit, draws = _integrated(
            evidence, peak, warm, evidence.fit_tol(best.state, 3 * settings.tol)
        )
        mode, spread = np.clip(peak.values, low, high), proper & uncertain
        draws = np.where(spread, draws, mode) if spread.any() else mode[None]

    notes, log_evidence = limit_notes(hyperparameters, mode), fit.log_evidence
    if (held := proper & ~uncertain).any():
        notes += ("This fit holds the hyperparameters at their mode, so its sds are too small.",)
        log_evidence += (LOG_2PI - np.log(best.state.information[held])).sum() / 2
        log_evidence += 0 if first else log_hyperprior(hyperparameters, mode)[0].sum()
    names = [each.name for each in hyperparameters]
    # A level's prior sd, averaged over the hyperparameters, is the root mean square of theirs.
    averaged = objective.prior_at(mode + np.log(np.exp(2 * (draws - mode)).mean(0)) / 2)
    return replace(
        fit,
        prior=as_used(averaged, objective.width),
        log_evidence=math.nan if flat.any() else log_evidence,
        converged=converged and fit.converged,
        notes=(*notes, *fit.notes),
        hyper=Hyper(names, objective.natural(mode), objective.natural(draws)),
    )
