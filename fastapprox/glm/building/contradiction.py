"""How far an update's rows contradict the earlier ones, and whether it can still stand for all."""

import math
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.quadratic import covariance_times, mean_of
from fastapprox.glm.objective import Regression
from fastapprox.inference.conflict import Conflict, conflict_with
from fastapprox.inference.model import Fit
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.hyper.scoring import NORMAL
from fastapprox.priors.dispersion import Dispersion
from fastapprox.priors.hyper import Hyper

_MOST_COMPARED = 256  # fixed effects, beyond which their variances cost too much
_MOST_ERROR = 1.0  # posterior sds, from one update
_MOST_REWEIGHTING = 2.0  # a factor in the earlier rows' weight, which is one of 1.4 in their sds


def _carried_move(objective: Regression, fit: Fit) -> tuple[float, Conflict]:
    """The change in the log of the noise's sd, if its prior is an earlier posterior."""
    dispersion = objective.likelihood.dispersion
    if not (dispersion and dispersion.prior and dispersion.density == NORMAL):
        return 0.0, Conflict()
    move = float(dispersion.unconstrained(fit.hyper.mode[-1])) - dispersion.start
    return move, Conflict(abs(move) / dispersion.prior, 1)


def _at_fitted_values(objective: Regression, fit: Fit) -> tuple[Regression, Fit]:
    """Given the hyperparameters, since a mixture's spread hides the precision that a batch adds."""
    if not fit.conditional:
        return objective, fit
    values, mean, form = fit.conditional
    return replace(objective, prior=objective.prior_at(values)), replace(fit, mean=mean, form=form)


def conflict_with_prior(objective: Regression, fit: Fit) -> Conflict:
    """In the coefficients; or in a dispersion, which can take up all of a contradiction."""
    _, conflict = _carried_move(objective, fit)
    if conflict.is_gross:
        return conflict
    objective, fit = _at_fitted_values(objective, fit)
    # In any other form the two covariances do not differ by the batch's information alone.
    solve = partial(covariance_times, objective, fit) if fit.form.name == "full" else None
    observations = objective.rows.n * objective.predictors
    return conflict_with(objective.prior, mean_of(objective, fit), solve, observations)


def log_noise_draws(dispersion: Dispersion, hyper: Hyper) -> Array:
    """Of the log of the noise's sd, or of its coefficient of variation."""
    return dispersion.unconstrained(hyper._draws._points[hyper.names.index(dispersion.name)])


def conflict_with_refitted(earlier: FitRecord, objective: Regression, fit: Fit) -> Conflict:
    """For a fit that had the rows of ``earlier`` too: the largest move in a fixed effect, in sds.

    Group effects are left out, since a new group sd moves them with no contradiction.
    """
    dispersion = objective.likelihood.dispersion
    if dispersion and dispersion.name in earlier.hyper.names:
        draws = log_noise_draws(dispersion, earlier.hyper)
        # Under a flat prior there is one draw, and one that may vanish can be anywhere near zero.
        if dispersion.essential or np.ptp(draws):
            sd = max(draws.std(), (2 * (earlier.n_obs or 1)) ** -0.5)
            move = dispersion.unconstrained(fit.hyper.mode[-1]) - draws.mean()
            if (conflict := Conflict(abs(move) / sd, 1)).is_gross:
                return conflict

    q = cast(Gaussian, earlier.distribution)
    now = objective.fixed_effects
    if len(now) > _MOST_COMPARED or "implicit" in (q._form.name, fit.form.name):
        return Conflict()
    predictor, column = np.divmod(now, objective.rows.p)
    before = predictor * (q.dim // objective.predictors) + column
    mean = np.zeros(q.dim)
    mean[before] = (fit.centring or objective.centring).to_user(fit.mean)[now]
    moves = (q._centring.from_user(mean) - q._theta)[before]
    variances = np.maximum(q._form.variances()[before], fit.form.variances()[now])
    return Conflict(float((abs(moves) / np.sqrt(variances)).max(initial=0)), 1)


def refuse_stale_weights(objective: Regression, fit: Fit) -> None:
    """Raise if the earlier rows' Gaussian was made under a dispersion that this fit overturns.

    One fit would multiply their loss by some factor s. To first order that moves the mean by s - 1
    times the covariance times that loss's gradient, for which the prior's gradient stands.
    """
    move, conflict = _carried_move(objective, fit)
    if not conflict.is_significant:
        return
    likelihood = objective.likelihood
    assert likelihood.dispersion is not None
    wider = likelihood.dispersed.at(likelihood.dispersion.start + max(move, 0))
    share = wider.typical_share(likelihood.share[0])  # of a row's variance that is the dispersion's
    factor = (1 - share + share * math.exp(-2 * abs(move))) ** math.copysign(1, move)
    if abs(math.log(factor)) < math.log(_MOST_REWEIGHTING):
        given, at = _at_fitted_values(objective, fit)
        shift = covariance_times(given, at, given.prior.penalty(mean_of(given, at))[1])
        if abs(factor - 1) * (abs(shift) / np.sqrt(at.form.variances())).max() < _MOST_ERROR:
            return
    raise ValueError(
        f"These rows cannot update prior. They contradict its {likelihood.dispersion.name}, by "
        "which its Gaussian weighs the earlier rows, and it no longer has those rows. Check the "
        "units. If the rows are sorted, shuffle them, fit them all at once, or save a chain of up "
        "to 16 MB with save(path, keep_rows=True). If the truth drifts, pass "
        "prior=post.forget(keep)."
    )
