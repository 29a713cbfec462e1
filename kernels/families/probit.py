"""The probit likelihood."""

import math

import numpy as np

from fastapprox.kernels.elementary import exp, log, log1p, polynomial
from fastapprox.kernels.log_gamma import LOG_ROOT_2PI
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import Vector, where

_MIDPOINT = 5.0  # t = (a - _MIDPOINT) / (a + _MIDPOINT) maps the half line to [-1, 1)


def _excess(a: float) -> float:
    """The hazard φ(a) / Φ(-a), less a; by continued fraction where that subtraction cancels."""
    if a < 2:
        return math.exp(-a * a / 2 - LOG_ROOT_2PI) / (math.erfc(a / math.sqrt(2)) / 2) - a
    value = 0.0
    for k in range(150, 0, -1):
        value = k / (a + value)
    return value


def _interpolate(degree: int = 26) -> list[float]:
    """(a + _MIDPOINT) × excess as a polynomial in t, good to 1e-14."""
    t = np.cos(np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1))
    values = [(a + _MIDPOINT) * _excess(a) for a in (_MIDPOINT * (1 + t) / (1 - t)).tolist()]
    return np.linalg.solve(np.vander(t, increasing=True), values).tolist()


_scaled_excess = polynomial(_interpolate())


@helper
def _hazards(a: Vector) -> tuple[Vector, Vector, Vector, Vector, Vector]:
    """For a ≥ 0: φ / Φ(-a), that less a, φ / Φ(a), Φ(-a), and -log φ."""
    inverse = 1.0 / (a + _MIDPOINT)
    excess = _scaled_excess((a - _MIDPOINT) * inverse) * inverse
    hazard = a + excess
    minus_log_density = 0.5 * a * a + LOG_ROOT_2PI
    density = exp(-minus_log_density)
    rarer = density / hazard
    return hazard, excess, density / (1.0 - rarer), rarer, minus_log_density


def probit(eta: Vector, y: Vector) -> tuple[Vector, Vector, Vector]:
    """Both outcomes' terms follow from the hazard at |η|, with no cancellation in either tail."""
    a = abs(eta)
    hazard, excess, reversed_hazard, rarer, minus_log_density = _hazards(a)
    positive = eta > 0.0
    y_rarer = where(positive, 1.0 - y, y)
    y_likelier = where(positive, y, 1.0 - y)
    loss = y_rarer * (minus_log_density + log(hazard)) - y_likelier * log1p(-rarer)
    slope = y_rarer * hazard - y_likelier * reversed_hazard
    curvature = y_rarer * hazard * excess + y_likelier * reversed_hazard * (reversed_hazard + a)
    return loss, where(positive, slope, -slope), curvature


def probit_derivatives(eta: Vector, y: Vector) -> tuple[Vector]:
    """The third derivative, from the hazard's own: hazard × excess."""
    a = abs(eta)
    hazard, excess, reversed_hazard, _, _ = _hazards(a)
    positive = eta > 0.0
    # Far out, the exact form cancels all its digits, and its leading term takes over.
    unlikely = where(a < 300.0, hazard * (excess * (excess + hazard) - 1.0), 2.0 / (a * a * a))
    likely = reversed_hazard * (1.0 - (reversed_hazard + a) * (2.0 * reversed_hazard + a))
    third = where(positive, 1.0 - y, y) * unlikely + where(positive, y, 1.0 - y) * likely
    return (where(positive, third, -third),)
