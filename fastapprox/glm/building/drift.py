"""Whether a chain has moved so far that its Gaussian weighs the earlier rows wrongly.

A row enters the Gaussian with the curvature that it had at the time. That depends on the noise's
sd, and under a log link it changes by up to a factor of e for each unit of the linear predictor.
Small updates can add up to a large change, so a chain carries the sum.
"""

import math
from typing import NamedTuple

import numpy as np

from fastapprox.gaussian.form import units
from fastapprox.glm.building.contradiction import at_fitted_values, carried_move
from fastapprox.glm.building.quadratic import covariance_times, mean_of
from fastapprox.glm.objective import Regression
from fastapprox.inference.conflict import Conflict
from fastapprox.inference.model import Fit
from fastapprox.inference.noise import BINARY, CLASSES

_MOST_ERROR = 1.0  # posterior sds
_MOST_REWEIGHTING = 2.0  # a factor in the earlier rows' weight, which is one of 1.4 in their sds
# A change in the log of their weight, below which the error is a small part of the move itself.
_LEAST_REWEIGHTING = 0.1


class Drift(NamedTuple):
    """Changes since each row entered the Gaussian, averaged over the rows by their curvature.

    They have signs, so the moves that chance gives cancel.

    Attributes
    ----------
    predictor : float
        In the linear predictor.
    log_noise : float
        In the log of the noise's sd, or of its coefficient of variation.
    """

    predictor: float = 0.0
    log_noise: float = 0.0


def checked_drift(objective: Regression, fit: Fit, earlier: Drift) -> Drift | None:
    """The drift after this update. It raises if one fit to all the rows would end far from it."""
    family = objective.likelihood.family
    dispersion = objective.likelihood.dispersion
    if family.noise in (BINARY, CLASSES):  # sorted classes show in each batch, which lacks some
        return None
    if family.quadratic and not dispersion:
        return None
    log_noise = earlier.log_noise + carried_move(objective, fit)[0]
    given, at = at_fitted_values(objective, fit)

    # The intercept's column of a precision is the sum of the rows, each times its curvature.
    first = units(objective.dim, np.arange(1))
    column = given.prior.precision.times(first)[:, 0]
    curvature = float(column[0])
    share = min(curvature / float(at.form.times(first)[0, 0]), 1.0)
    predictor = 0.0
    if objective.rows.intercept and curvature > 0:
        step = mean_of(given, at) - given.prior.mean
        predictor = earlier.predictor + float(column @ step) / curvature

    move_in_sds = abs(predictor) * math.sqrt(curvature * share)
    if dispersion and _has_stale_dispersion(given, at, log_noise, move_in_sds):
        raise _refusal(dispersion.name)
    # The mean is off by half the mean square of the rows' changes. They vary about their mean by
    # about as much as its size, so the square of that stands for the half.
    reweighting = 0.0 if family.quadratic else abs(predictor)
    if reweighting > _LEAST_REWEIGHTING and reweighting * move_in_sds > _MOST_ERROR:
        raise _refusal("mean response")
    return Drift(share * predictor, share * log_noise)


def _has_stale_dispersion(given: Regression, at: Fit, move: float, move_in_sds: float) -> bool:
    """Whether this move in the log of the noise's sd overturns the earlier rows' weight.

    One fit would multiply their loss by some factor s. To first order that moves the mean by s - 1
    times the covariance times that loss's gradient, for which the prior's gradient stands.
    """
    likelihood = given.likelihood
    dispersion = likelihood.dispersion
    if not (move and dispersion and dispersion.prior):
        return False
    if not Conflict(abs(move) / dispersion.prior, 1).is_significant:
        return False
    wider = likelihood.dispersed.at(dispersion.start + max(move, 0))
    share = wider.typical_share(likelihood.share[0])  # of a row's variance that is the dispersion's
    factor = (1 - share + share * math.exp(-2 * abs(move))) ** math.copysign(1, move)
    if abs(math.log(factor)) >= math.log(_MOST_REWEIGHTING):
        return True
    shift = covariance_times(given, at, given.prior.penalty(mean_of(given, at))[1])
    shift_in_sds = (abs(shift) / np.sqrt(at.form.variances())).max()
    return abs(factor - 1) * max(shift_in_sds, move_in_sds) >= _MOST_ERROR


def _refusal(quantity: str) -> ValueError:
    return ValueError(
        f"These rows cannot update prior. They contradict its {quantity}, by which its Gaussian "
        "weighs the earlier rows, and it no longer has those rows. Check the units. If the rows "
        "are sorted, shuffle them, fit them all at once, or save a chain of up to 16 MB with "
        "save(path, keep_rows=True). If the truth drifts, pass prior=post.forget(keep)."
    )
