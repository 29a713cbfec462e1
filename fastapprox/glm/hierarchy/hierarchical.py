"""A fit with hyperparameters: find their mode, measure the curvature there, and integrate."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import FitError
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.glm.building.prior import as_used
from fastapprox.glm.hierarchy.axes import principal_axes
from fastapprox.glm.hierarchy.components import Components
from fastapprox.glm.hierarchy.confidence import ConfidenceDraws
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.glm.hierarchy.level_correction import correction_for
from fastapprox.glm.hierarchy.mixture import averaged_fit
from fastapprox.glm.objective import natural_values
from fastapprox.inference.integration import WIDE
from fastapprox.inference.model import Fit
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.mode import find_mode, informed_share
from fastapprox.kernels.hyper.peak import Peak, measure_peak
from fastapprox.kernels.hyper.scoring import FLAT, Table
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import Hyperparameter, central_values

_BEYOND_ROUNDING = (
    "The precision is singular to rounding at the hyperparameters' mode, as when a group sd is "
    "over a million times the noise. Make such a factor a fixed effect."
)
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


def _confidence(evidence: Evidence, peak: Peak, top: Trial, draws: Array) -> ConfidenceDraws | None:
    """For the flat hyperparameters. Those that were not measured take Fisher's information."""
    objective = evidence.objective
    table = evidence.table
    found = top.state.scoring
    has_interval = (table.density == FLAT) & (table.empirical == 0) & (found.information > 1e-90)
    if not has_interval.any():
        return None
    covariance = np.diag(1 / found.information)
    own = slice(peak.held_directions, None)
    scaled = peak.covariance[own, own] * peak.steps * peak.steps[:, None]
    covariance[peak.measured[:, None], peak.measured] = scaled
    shares = np.array(list(map(informed_share, found.information, found.informed)))
    if dispersion := objective.likelihood.dispersion:
        # Unless it is all of a row's variance, each row has the information 2 h².
        partly = math.sqrt(found.information[-1] / (2 * objective.likelihood.total))
        shares[-1] = 1.0 if dispersion.essential else min(partly, 1.0)
    at = np.flatnonzero(has_interval)
    natural = partial(natural_values, objective.terms, dispersion)
    return ConfidenceDraws(table, natural, draws, at, covariance[at[:, None], at], shares[at])


def find_peak(evidence: Evidence) -> tuple[Peak, Trial]:
    """The search and the curvature at its end, run by Python."""
    mode = find_mode(evidence)
    evidence.correction = correction_for(evidence, mode.trial) or evidence.correction
    return measure_peak(evidence, mode)


def fit_around(evidence: Evidence, peak: Peak, top: Trial) -> Fit:
    """The posterior of the coefficients and of the hyperparameters.

    A hyperparameter with a prior is averaged over. One without is held at its mode, but its
    uncertainty does count in the standard errors of maximum likelihood.
    """
    if not math.isfinite(peak.value):
        raise FitError(_BEYOND_ROUNDING)
    objective = evidence.objective
    table = evidence.table
    proper = table.density != FLAT
    axes = principal_axes(evidence, peak)
    fit, draws = averaged_fit(Components(evidence, peak, top, bool(axes.wide.any())), axes)
    values = np.clip(evidence.hyperparameters_in(peak.x), table.low, table.high)
    draws = np.where(proper, draws, values)

    notes = on_limits = limit_notes(objective.hyperparameters, table, values)
    log_evidence = fit.log_evidence
    if not len(peak.measured) and proper.any():
        information = top.state.scoring.information[proper]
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
        converged=peak.converged and fit.converged,
        notes=(*notes, *fit.notes),
        hyper=Hyper(
            names, natural[0], natural[1:], _confidence(evidence, peak, top, draws), on_limits
        ),
    )
