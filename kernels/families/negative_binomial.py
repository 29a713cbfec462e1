"""The negative binomial likelihood with a log link. Its own parameter is log(1 / √shape).

With the log odds x = η - log(shape), the loss is the logistic one of ``y`` successes and ``shape``
failures: y softplus(-x) + shape softplus(x).
"""

import math

from fastapprox.kernels.elementary import exp, log1p
from fastapprox.kernels.log_gamma import log_ways
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import Vector, where


@helper
def _logistic(x: Vector) -> tuple[Vector, Vector, Vector, Vector]:
    """σ(x), σ(-x), softplus(x) and softplus(-x), none by a subtraction."""
    tail = exp(-abs(x))
    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    least = log1p(tail)
    positive = x > 0.0
    return (
        where(positive, likelier, rarer),
        where(positive, rarer, likelier),
        least + where(positive, x, 0.0),
        least - where(positive, 0.0, x),
    )


def negative_binomial(eta: Vector, y: Vector, own: Vector) -> tuple[Vector, Vector, Vector]:
    """The loss without the log of the binomial coefficient."""
    shape = exp(-2.0 * own)
    p, q, failure_loss, success_loss = _logistic(eta + 2.0 * own)
    return shape * failure_loss + y * success_loss, shape * p - y * q, (shape + y) * p * q


def negative_binomial_derivatives(eta: Vector, y: Vector, own: Vector) -> tuple[Vector, ...]:
    """The own parameter multiplies the shape by exp(-2 own), and adds 2 own to x."""
    shape = exp(-2.0 * own)
    p, q, failure_loss, _ = _logistic(eta + 2.0 * own)
    slope = shape * p - y * q
    third = (shape + y) * p * q * (q - p)
    return (
        third,
        2.0 * (slope - shape * failure_loss),
        -2.0 * p * slope,
        2.0 * (third - shape * p * q),
        4.0 * (shape * (failure_loss - p) - p * slope),
    )


def negative_binomial_constant(y: float, own: float) -> tuple[float, float, float]:
    """Minus the log of the binomial coefficient. Log(shape) is -2 own."""
    value, slope, curvature = log_ways(y, math.exp(-2 * own))
    return -value, 2 * slope, -4 * curvature
