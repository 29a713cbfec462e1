"""How a network predicts rows that it was not fitted to, and the scale that calibrates that."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp

from fastapprox._types import Array
from fastapprox.gaussian.form import LOG_2PI
from fastapprox.network.objective import NetworkObjective
from fastapprox.network.predictor import output_draws

_DRAWS = 64
_UNDER_ONE = 1 - 1e-6  # so that rounding takes no leverage to 1
# Prior sds of the logs of the scales about their last values, so that few rows move them little.
_NOISE_DRIFT = 0.25
_LOGIT_DRIFT = 0.5


class Forecast(NamedTuple):
    """Some rows' targets, and the moments of their outputs under a fit.

    ``optimism`` is the factor by which their squared errors fall short of new rows'.
    """

    y: Array
    mean: Array
    covariance: Array
    optimism: float = 1.0


class Calibration(NamedTuple):
    """The objective with the scale that predicts best, and a row's mean log density under it.

    ``log_factor`` is the log of what has multiplied a regression's sds.
    """

    objective: NetworkObjective
    log_density: float
    log_factor: float = 0.0


def left_out(objective: NetworkObjective, seen: Forecast) -> Forecast:
    """The forecast of rows that the fit has seen, with each left out of the linearised network.

    If a row's outputs have the mean f and covariance V, and its loss the slope g and Hessian W, one
    Newton step gives the covariance V' = (I - V W)⁻¹ V and the mean f + V' g.
    """
    y, mean, covariance, _ = seen
    roots = objective.likelihood.curvature_root(mean).swapaxes(0, 1) / objective.noise
    slope = objective.likelihood.slope(mean, y) / objective.noise**2
    leverage = _UNDER_ONE * covariance @ roots.mT @ roots
    covariance = np.linalg.solve(np.eye(y.shape[1]) - leverage, covariance)
    mean = mean + (covariance @ slope[..., None])[..., 0]
    if objective.predictor.anchor is not None:  # Earlier rows shaped the features.
        return Forecast(y, mean, covariance)
    # The features stay those that the row helped to shape, which matters more as leverages grow.
    # The power is empirical: it brings these errors into line with held-out ones on real tables.
    optimism = (1 - np.einsum("nkk->nk", leverage).mean()) ** -0.5
    return Forecast(y, mean, covariance, optimism)


def calibrate(objective: NetworkObjective, forecast: Forecast) -> Calibration:
    """Scale a regression's sds, or those of a classifier's logits."""
    if not len(forecast.y):
        return Calibration(objective, 0.0)
    scale = _scale_sds if objective.predictor.regression else _shrink_logits
    return scale(objective, forecast)


def _scale_sds(objective: NetworkObjective, forecast: Forecast) -> Calibration:
    """One factor on the noise's and the weights' sds scales the variances, and keeps the mode."""
    variances = forecast.covariance.ravel() + objective.noise**2
    square = forecast.optimism * np.mean((forecast.y - forecast.mean).ravel() ** 2 / variances)
    constant = np.log(variances).mean() + LOG_2PI

    def log_density(log_factor: float) -> float:
        return float(-log_factor - (square * math.exp(-2 * log_factor) + constant) / 2)

    if objective.known_noise is not None:
        return Calibration(objective, log_density(0.0))
    wanted = math.log(max(square, 1e-12)) / 2
    if last := objective.predictor.noise:
        centre = math.log(last / objective.noise)
        sd = _NOISE_DRIFT
        if objective.predictor.anchor is not None:
            # The features are the same, so each earlier row's information of 2 still holds.
            sd = (sd**-2 + 2 * objective.predictor.seen_rows) ** -0.5
        wanted = _posterior_mode(log_density, len(variances), centre, sd)
    log_factor = math.log(objective.at(objective.values + wanted).noise / objective.noise)
    scaled = objective.at(objective.values + log_factor)
    return Calibration(scaled, log_density(log_factor), log_factor)


def _shrink_logits(objective: NetworkObjective, forecast: Forecast) -> Calibration:
    """Where classes separate, the likelihood is flat at the mode and steep at the boundaries.

    A Gaussian with the mode's curvature then reaches far over them, unless its sds are shrunk.
    """
    offsets = output_draws(forecast.covariance, _DRAWS)

    def log_density(log_scale: float) -> float:
        outputs = forecast.mean + math.exp(log_scale) * offsets
        losses = objective.likelihood.loss(outputs[..., None, :], forecast.y[:, None])
        return float(logsumexp(-losses, axis=0).mean() - math.log(_DRAWS))

    centre = math.log(objective.predictor.shrinkage or 1.0)
    log_scale = _posterior_mode(log_density, len(forecast.y), centre, _LOGIT_DRIFT)
    variances = np.einsum("nkk->nk", forecast.covariance).mean(axis=1)
    seen = max(float(variances.max()), objective.predictor.seen_variance)
    predictor = replace(objective.predictor, shrinkage=math.exp(log_scale), seen_variance=seen)
    return Calibration(replace(objective, predictor=predictor), log_density(log_scale))


def _posterior_mode(log_density: Callable[[float], float], n: int, mean: float, sd: float) -> float:
    """Of a scale's log, given ``n`` rows with this mean log density, under a normal prior."""

    def loss(value: float) -> float:
        return ((value - mean) / sd) ** 2 / 2 - n * log_density(value)

    limits = mean - 20 * sd, mean + 20 * sd
    return float(minimize_scalar(loss, bounds=limits, options={"xatol": 0.005}).x)
