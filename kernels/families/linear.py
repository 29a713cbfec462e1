"""The normal likelihood. The noise's log sd is its own parameter, or each row has a known sd."""

from fastapprox.kernels.elementary import exp
from fastapprox.kernels.log_gamma import LOG_ROOT_2PI
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import Vector, full


def linear(eta: Vector, y: Vector, own: Vector) -> tuple[Vector, Vector, Vector]:
    """Half the squared residual, over the noise's variance."""
    precision = exp(-2.0 * own)
    slope = precision * (eta - y)
    return 0.5 * slope * (eta - y), slope, precision


_linear = helper(linear)


def linear_derivatives(eta: Vector, y: Vector, own: Vector) -> tuple[Vector, ...]:
    """Every term is proportional to exp(-2 own)."""
    loss, slope, curvature = _linear(eta, y, own)
    return full(0.0), -2.0 * loss, -2.0 * slope, -2.0 * curvature, 4.0 * loss


def linear_constant(y: float, own: float) -> tuple[float, float, float]:
    """The normal density's constant, log(√(2π) sd), and its two derivatives in the log sd."""
    return LOG_ROOT_2PI + own, 1.0, 0.0


def known_sds(eta: Vector, y: Vector, sd: Vector) -> tuple[Vector, Vector, Vector]:
    """Half the squared residual, over the row's variance."""
    precision = 1.0 / (sd * sd)
    slope = precision * (eta - y)
    return 0.5 * slope * (eta - y), slope, precision


def known_sds_derivatives(eta: Vector, y: Vector, sd: Vector) -> tuple[Vector]:
    """The loss is quadratic."""
    return (full(0.0),)
