"""The gamma likelihood with a log link. Its own parameter is log(1 / √shape)."""

import math

from fastapprox.kernels.elementary import exp, log
from fastapprox.kernels.log_gamma import LOG_ROOT_2PI, stirling_error
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import Vector


def gamma(eta: Vector, y: Vector, own: Vector) -> tuple[Vector, Vector, Vector]:
    """The shape times half the deviance, which stays small however large the shape is."""
    shape = exp(-2.0 * own)
    log_ratio = log(y) - eta
    ratio = exp(log_ratio)
    return shape * ((ratio - 1.0) - log_ratio), shape * (1.0 - ratio), shape * ratio


_gamma = helper(gamma)


def gamma_derivatives(eta: Vector, y: Vector, own: Vector) -> tuple[Vector, ...]:
    """Every term is proportional to exp(-2 own)."""
    loss, slope, curvature = _gamma(eta, y, own)
    return -curvature, -2.0 * loss, -2.0 * slope, -2.0 * curvature, 4.0 * loss


def gamma_constant(y: float, own: float) -> tuple[float, float, float]:
    """The loss where the mean is ``y``."""
    shape = math.exp(-2 * own)
    error, first, second = stirling_error(shape)
    value = math.log(y) + (LOG_ROOT_2PI + own + error)
    return value, 1 - 2 * shape * first, 4 * shape * (first + shape * second)
