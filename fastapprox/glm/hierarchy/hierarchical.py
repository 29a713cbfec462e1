"""A fit with hyperparameters: find their mode, measure the curvature there, and integrate."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fastapprox._arguments import listing
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.glm.building.prior import as_used
from fastapprox.glm.hierarchy.axes import principal_axes
from fastapprox.glm.hierarchy.components import Components
from fastapprox.glm.hierarchy.confidence import ConfidenceDraws
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.glm.hierarchy.level_correction import correction_for
from fastapprox.glm.hierarchy.mixture import averaged_fit
from fastapprox.glm.hierarchy.mode import Mode, find_mode, informed_shares
from fastapprox.glm.hierarchy.peak import Peak, measure_peak
from fastapprox.glm.objective import natural_values
from fastapprox.inference.integration import WIDE
from fastapprox.inference.model import Conditional, Fit
from fastapprox.kernels.hyper.scoring import FLAT, Table
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import Hyperparameter, central_values

_LEAST_INFORMATION = 0.02  # with less, a flat prior leaves a hyperparameter no Gaussian shape
_MOST_MEASURED = 50  # hyperparameters, each of which takes a fit to measure and several to average
_HELD_NOTE = "This fit holds the hyperparameters at their mode, so its sds are too small."


def limit_notes(
    hyperparameters: Sequence[Hyperparameter], table: Table, values: Array
) -> tuple[str, ...]:
    """Sentences on the hyperparameters that ended on a limit."""
    reasons: dict[str, list[str]] = {}
    ends = table.low.tolist(), table.high.tolist()
    for each, value, low, high in zip(hyperparameters, values.tolist(), *ends, strict=True):
        if not low + 1e-6 < value < high - 1e-6:
            reasons.setdefault(each.at_limit(value > each.start), []).append(each.name)
    return tuple(reason.format(listing(names)) for reason, names in reasons.items())


def _measurable(evidence: Evidence, mode: Mode) -> Array:
    """The positions of the hyperparameters whose uncertainty a parabola can stand for."""
    table = evidence.table
    values = evidence.hyperparameters_in(mode.trial.x)
    informed = mode.trial.state.scoring.information > _LEAST_INFORMATION
    inside = (table.low < values) & (values < table.high) & informed
    positions = np.flatnonzero(((table.density != FLAT) | inside) & (table.empirical == 0))
    return positions if evidence.smooth and len(positions) <= _MOST_MEASURED else positions[:0]


def _confidence(
    evidence: Evidence, mode: Mode, peak: Peak | None, draws: Array
) -> ConfidenceDraws | None:
    """For the flat hyperparameters. Those that were not measured take Fisher's information."""
    objective = evidence.objective
    table = evidence.table
    found = mode.trial.state.scoring
    has_interval = (table.density == FLAT) & (table.empirical == 0) & (found.information > 1e-90)
    if not has_interval.any():
        return None
    covariance = np.diag(1 / found.information)
    if peak:
        own = slice(peak.held_directions, None)
        scaled = peak.covariance[own, own] * peak.steps * peak.steps[:, None]
        covariance[peak.measured[:, None], peak.measured] = scaled
    shares = informed_shares(found)
    if dispersion := objective.likelihood.dispersion:
        # Unless it is all of a row's variance, each row has the information 2 h².
        partly = math.sqrt(found.information[-1] / (2 * objective.likelihood.total))
        shares[-1] = 1.0 if dispersion.essential else min(partly, 1.0)
    at = np.flatnonzero(has_interval)
    natural = partial(natural_values, objective.terms, dispersion)
    return ConfidenceDraws(table, natural, draws, at, covariance[at[:, None], at], shares[at])


def fit_hierarchical(evidence: Evidence) -> Fit:
    """The posterior of the coefficients and of the hyperparameters.

    A hyperparameter with a prior is averaged over. One without is held at its mode, but its
    uncertainty does count in the standard errors of maximum likelihood.
    """
    objective = evidence.objective
    table = evidence.table
    proper = table.density != FLAT
    mode = find_mode(evidence)
    measured = _measurable(evidence, mode)
    values = evidence.hyperparameters_in(mode.trial.x)
    if len(measured) or len(evidence.held):
        correction = correction_for(evidence, mode.trial)
        peak = measure_peak(evidence, mode, measured, correction)
        axes = principal_axes(evidence, peak, proper[measured] | evidence.maximises_jointly)
        components = Components(evidence, mode, peak, bool(axes.wide.any()), correction)
        fit, draws = averaged_fit(components, axes)
        values = np.clip(evidence.hyperparameters_in(peak.x), table.low, table.high)
        draws = np.where(proper, draws, values)
    else:
        peak = None
        fit = evidence.solved(mode.trial).fit
        conditional = Conditional(values, fit.mean, fit.form)
        fit = replace(fit, log_evidence=mode.trial.value, conditional=conditional)
        draws = values[None]

    notes = on_limits = limit_notes(objective.hyperparameters, table, values)
    log_evidence = fit.log_evidence
    if not len(measured) and proper.any():
        information = mode.trial.state.scoring.information[proper]
        log_evidence += (LOG_2PI - np.log(information)).sum() / 2
        if information.min() < WIDE**-2:
            notes += (_HELD_NOTE,)
    if not (proper | (table.empirical > 0)).all():
        log_evidence = math.nan

    names = [each.name for each in objective.hyperparameters]
    natural = objective.natural(np.vstack([values, draws]))
    # A level's prior sd, averaged over the hyperparameters, is the root mean square of theirs.
    prior = objective.prior_at(central_values(table, draws, 2))
    return replace(
        fit,
        prior=as_used(prior, objective.width),
        log_evidence=log_evidence,
        converged=mode.converged and fit.converged,
        notes=(*notes, *fit.notes),
        hyper=Hyper(
            names, natural[0], natural[1:], _confidence(evidence, mode, peak, draws), on_limits
        ),
    )
