"""How far an update's rows contradict the earlier ones."""

from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np

from fastapprox._types import Array
from fastapprox.gaussian.form import Form, units
from fastapprox.gaussian.gaussian import Gaussian
from fastapprox.glm.building.groups import draws_by_name
from fastapprox.glm.objective import Regression
from fastapprox.glm.updating.quadratic import covariance_times, mean_of
from fastapprox.inference.conflict import Conflict, conflict_with
from fastapprox.inference.model import Fit
from fastapprox.inference.record import FitRecord
from fastapprox.kernels.hyper.scoring import NORMAL

MOST_COMPARED = 256  # fixed effects, beyond which their variances cost too much


def conflict_in_noise(objective: Regression, fit: Fit) -> Conflict:
    """By the change in the log of the noise's sd, if its prior is an earlier posterior."""
    dispersion = objective.likelihood.dispersion
    if not (dispersion and dispersion.prior and dispersion.density == NORMAL):
        return Conflict()
    move = float(dispersion.unconstrained(fit.hyper.mode[-1])) - dispersion.start
    return Conflict(abs(move) / dispersion.prior, 1)


def at_fitted_values(objective: Regression, fit: Fit) -> tuple[Regression, Fit]:
    """Given the hyperparameters, since a mixture's spread hides the precision that a batch adds."""
    if not fit.conditional:
        return objective, fit
    values, mean, form, _ = fit.conditional
    return replace(objective, prior=objective.prior_at(values)), replace(fit, mean=mean, form=form)


def conflict_with_prior(objective: Regression, fit: Fit) -> Conflict:
    """In the coefficients; or in a dispersion, which can take up all of a contradiction."""
    conflict = conflict_in_noise(objective, fit)
    if conflict.is_gross:
        return conflict
    objective, fit = at_fitted_values(objective, fit)
    # In any other form the two covariances do not differ by the batch's information alone.
    solve = partial(covariance_times, objective, fit) if fit.form.name == "full" else None
    observations = objective.rows.n * objective.predictors
    return conflict_with(objective.prior, mean_of(objective, fit), solve, observations)


def conflict_with_refitted(earlier: FitRecord, objective: Regression, fit: Fit) -> Conflict:
    """For a fit that had the rows of ``earlier`` too: the largest move in a fixed effect, in sds.

    Group effects are left out, since a new group sd moves them with no contradiction.
    """
    dispersion = objective.likelihood.dispersion
    if dispersion and dispersion.name in earlier.hyper.names:
        draws = dispersion.unconstrained(draws_by_name(earlier.hyper)[dispersion.name])
        # Under a flat prior there is one draw, and one that may vanish can be anywhere near zero.
        if dispersion.essential or np.ptp(draws):
            sd = max(draws.std(), (2 * (earlier.n_obs or 1)) ** -0.5)
            move = dispersion.unconstrained(fit.hyper.mode[-1]) - draws.mean()
            if (conflict := Conflict(abs(move) / sd, 1)).is_gross:
                return conflict

    q = cast(Gaussian, earlier.distribution)
    now = objective.fixed_effects
    predictor, column = np.divmod(now, objective.rows.p)
    before = predictor * (q.dim // objective.predictors) + column
    mean = np.zeros(q.dim)
    mean[before] = (fit.centring or objective.centring).to_user(fit.mean)[now]
    moves = (q._centring.from_user(mean) - q._theta)[before]
    # A column that was constant had a prior in arbitrary units.
    constant = cast(Any, earlier.predictor).constants.positions
    moves[np.isin(column - (objective.rows.p - objective.width), constant)] = 0
    if len(now) > MOST_COMPARED or q._form.solves_by_passes or fit.form.solves_by_passes:
        moves = moves[:1]  # the intercept's, if there is one
        variances = np.maximum(_first_variance(q._form), _first_variance(fit.form))
    else:
        variances = np.maximum(q._form.variances()[before], fit.form.variances()[now])
    return Conflict(float((abs(moves) / np.sqrt(variances)).max(initial=0)), 1)


def _first_variance(form: Form) -> Array:
    return form.solve(units(form.dim, np.arange(1)))[0]
