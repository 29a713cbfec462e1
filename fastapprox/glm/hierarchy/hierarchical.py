"""A fit with hyperparameters: find their mode, measure the curvature there, and integrate."""

import math
import operator
from collections.abc import Sequence
from functools import partial

import numpy as np

from fastapprox._arguments import listing
from fastapprox._errors import FitError
from fastapprox._later import Later, changed, value_of
from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.glm.building.prior import as_used
from fastapprox.glm.hierarchy.axes import Axes, principal_axes
from fastapprox.glm.hierarchy.components import Components
from fastapprox.glm.hierarchy.confidence import Information, confidence_draws
from fastapprox.glm.hierarchy.evidence import Evidence
from fastapprox.glm.hierarchy.level_correction import corrector_for
from fastapprox.glm.hierarchy.mixture import ROUGH, averaged_fit
from fastapprox.glm.objective import Regression
from fastapprox.inference.integration.nodes import WIDE
from fastapprox.inference.model import Fit
from fastapprox.kernels.hyper.ascent import Trial
from fastapprox.kernels.hyper.mode import MOST_MEASURED, find_mode
from fastapprox.kernels.hyper.peak import Peak, measure_peak
from fastapprox.kernels.hyper.scoring import Table
from fastapprox.priors.hyper import Hyper
from fastapprox.priors.hyperparameters import Hyperparameter, central_values
from fastapprox.priors.prior import Prior

_BEYOND_ROUNDING = (
    "No fit was found beside the hyperparameters' mode. The precision is singular to rounding if "
    "a group sd is over a million times the noise, as when y is constant within each level or "
    "the columns give it exactly. Make such a factor a fixed effect, fit one row for each level, "
    "or drop any column that is made from y."
)
_ROUNDED_RATIO = 1e5
_SECOND_MODE = (
    "The data support a second fit nearly as well, with other group sds, and no Gaussian covers "
    "both. The usual cause is a column whose effect within levels is not that between them. Add "
    "its mean in each level as another column."
)
TWO_MODES = (
    "The hyperparameters have two modes of like height. Markov chains may stay in one of them, or "
    "weigh them wrongly."
)
_NEAR = 2.0  # sds
_MOST_FURTHER_STEPS = 4
_REACHED = 0.5  # in every unconstrained hyperparameter: a draw this near to a mode is in its basin
_HELD_NOTE = "This fit holds uncertain hyperparameters at their mode, so its sds are too small."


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


def _with_flat_at_mode(table: Table, draws: Array, mode: Array) -> Array:
    return np.where(table.has_prior, draws, np.clip(mode, table.low, table.high))


def _hyper(
    objective: Regression,
    table: Table,
    found: Information,
    mode: Array,
    draws: Later[Array],
    has_two_modes: bool,
    on_limits: tuple[str, ...],
) -> Hyper:
    natural = objective.natural
    return Hyper(
        [each.name for each in objective.hyperparameters],
        Later(natural, Later(np.clip, mode, table.low, table.high)),
        Later(natural, draws),
        Later(confidence_draws, natural, table, found, draws),
        (*on_limits, TWO_MODES) if has_two_modes else on_limits,
    )


def _prior_used(terms: Prior, width: int, table: Table, draws: Array) -> object:
    """A level's prior sd, averaged over the hyperparameters, is the root mean square of theirs."""
    return as_used(terms.at(central_values(table, draws, 2)), width)


def _swamps_noise(objective: Regression, table: Table, values: Array) -> bool:
    """Whether a group sd is so many times a linear model's noise sd that rounding shows.

    Each is in units of its first guess.
    """
    likelihood = objective.likelihood
    if not (objective.levels and likelihood.dispersion and likelihood.family.quadratic):
        return False
    *of_groups, of_noise = (values - table.start).tolist()
    return max(of_groups, default=of_noise) - of_noise > math.log(_ROUNDED_RATIO)


def _refuse_if_blocked(evidence: Evidence, top: Trial) -> None:
    """Raise if the search stopped where less noise would make the precision singular to rounding.

    The data then swamp the prior of columns that are collinear, and a fit there names those.
    """
    objective = evidence.objective
    if _swamps_noise(objective, evidence.table, evidence.hyperparameters_in(top.x)):
        raise FitError(_BEYOND_ROUNDING)
    noise = objective.likelihood.dispersion
    if noise and noise.essential and top.gradient[-1] < 0:
        quieter = top.x.copy()
        quieter[-1] = max(quieter[-1] - 1, noise.low)
        evidence.fit_at(quieter, top, evidence.mean(top), evidence.settings.tol)


def _misses_second_mode(peak: Peak, draws: Array | Later[Array]) -> bool:
    return bool(abs(value_of(draws) - peak.second_mode).max(1).min() > _REACHED)


def find_peak(evidence: Evidence) -> tuple[Peak, Trial]:
    """The search and the curvature at its end, run by Python."""
    mode = find_mode(evidence)
    evidence.corrector = corrector_for(evidence, mode.trial)
    peak, top = measure_peak(evidence, mode)
    # The step for a correction leaves out its curvature, and so falls short by a tenth or so.
    for _ in range(_MOST_FURTHER_STEPS):
        if (abs(top.x - mode.trial.x) * top.sds_per_unit < _NEAR).all():
            break
        mode = mode._replace(trial=evidence.evaluate(top.x, top, mode.accuracy))
        peak, top = measure_peak(evidence, mode)
    return peak, top


def fit_around(evidence: Evidence, peak: Peak, top: Trial) -> Fit:
    """The posterior of the coefficients and of the hyperparameters.

    A hyperparameter with a prior is averaged over. One without is fixed at its mode, but its
    uncertainty does count in the standard errors of maximum likelihood.
    """
    if not (peak.converged and math.isfinite(peak.value)):
        _refuse_if_blocked(evidence, top)
    if not math.isfinite(peak.value):
        raise FitError(_BEYOND_ROUNDING)
    axes = principal_axes(evidence, peak)
    narrow = axes._replace(wide_count=0)
    # Hundreds of fits around a point that is no mode would be wasted.
    if not (peak.converged and evidence.settings.integrates):
        return _fit_along(narrow, evidence, peak, top)
    if axes.wide_count and (is_superseded := evidence.settings.is_superseded):
        at_mode = _fit_along(narrow, evidence, peak, top)
        if is_superseded(evidence.objective, at_mode):
            return at_mode
    return _fit_along(axes, evidence, peak, top)


def _fit_along(axes: Axes, evidence: Evidence, peak: Peak, top: Trial) -> Fit:
    """With quadrature along the wide ones among these axes."""
    objective = evidence.objective
    table = evidence.table
    values = evidence.hyperparameters_in(peak.x)
    likelihood = objective.likelihood
    measurement = peak.measured, peak.steps, peak.covariance
    rows = likelihood.dispersion, likelihood.total, likelihood.family.quadratic
    found = Information(top.state.scoring, *measurement, *rows)
    try:
        fit, averaged = averaged_fit(Components(evidence, peak, top, axes), axes, found)
    except FitError:
        if _swamps_noise(objective, table, values):
            raise FitError(_BEYOND_ROUNDING) from None
        raise

    notes = fit.notes
    has_two_modes = evidence.has_hyperprior and len(peak.second_mode) > 0
    if has_two_modes and _misses_second_mode(peak, averaged):
        fit = changed(fit, warnings=(*fit.warnings, _SECOND_MODE))

    log_evidence = fit.log_evidence
    if evidence.has_hyperprior and not len(peak.measured):
        information = top.state.scoring.information[table.has_prior]
        log_evidence += (LOG_2PI - np.log(information)).sum() / 2
        has_one_value = np.ptp(value_of(averaged), axis=0)[table.has_prior] == 0
        if (information[has_one_value] < WIDE**-2).any():
            if table.has_prior.sum() > MOST_MEASURED:
                fit = changed(fit, warnings=(*fit.warnings, ROUGH))
            else:
                notes = (_HELD_NOTE, *notes)
    if evidence.has_flat:
        log_evidence = math.nan

    on_limits = Later(limit_notes, objective.hyperparameters, table, values)
    draws = Later(_with_flat_at_mode, table, averaged, values)
    # Bound by `partial`, the draws stay unread. A `Later` computes its own arguments.
    hyper = Later(partial(_hyper, objective, table, found, values, draws, has_two_modes), on_limits)
    used = None  # an earlier posterior is shown as it was given
    if objective.terms.hyperparameters and objective.leading_prior.sd is not None:
        used = Later(_prior_used, objective.terms, objective.width, table, draws)
    is_sole = peak.converged and peak.is_sole and table.has_prior.all()
    return changed(
        fit,
        prior=used,
        log_evidence=Later(operator.add, log_evidence, evidence.constant),
        converged=peak.converged and fit.converged,
        notes=Later(operator.add, on_limits, notes),
        hyper=hyper,
        hyper_covariance=Later(found.inverse),
        sole_mode=values if is_sole else None,
    )
