"""The probit likelihood."""

import math
from typing import Any

import numpy as np

from fastapprox.kernels.elementary import exp, log, log1p, polynomial
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import where

_BEND = 5.0  # t = (a - _BEND) / (a + _BEND) maps the half line to [-1, 1)
_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)


def _excess(a: float) -> float:
    """The hazard φ(a) / Φ(-a), less a; by continued fraction where that subtraction cancels."""
    if a < 2:
        return math.exp(-a * a / 2 - _LOG_ROOT_2PI) / (math.erfc(a / math.sqrt(2)) / 2) - a
    value = 0.0
    for k in range(150, 0, -1):
        value = k / (a + value)
    return value


def _interpolate(degree: int = 26) -> list[float]:
    """(a + _BEND) × excess as a polynomial in t, good to 1e-14."""
    t = np.cos(np.pi * (np.arange(degree + 1) + 0.5) / (degree + 1))
    values = [(a + _BEND) * _excess(a) for a in (_BEND * (1 + t) / (1 - t)).tolist()]
    return np.linalg.solve(np.vander(t, increasing=True), values).tolist()


_scaled_excess = polynomial(_interpolate())


@helper
def _hazards(a: Any) -> tuple[Any, Any, Any, Any, Any]:
    """For a ≥ 0: φ / Φ(-a), that less a, φ / Φ(a), Φ(-a), and -log φ."""
    inverse = 1.0 / (a + _BEND)
    excess = _scaled_excess((a - _BEND) * inverse) * inverse
    hazard = a + excess
    surprise = 0.5 * a * a + _LOG_ROOT_2PI
    density = exp(-surprise)
    rarer = density / hazard
    return hazard, excess, density / (1.0 - rarer), rarer, surprise


def probit(eta: Any, y: Any) -> tuple[Any, Any, Any]:
    """Both outcomes' terms follow from the hazard at |η|, with no cancellation in either tail."""
    a = abs(eta)
    hazard, excess, reverse, rarer, surprise = _hazards(a)
    positive = eta > 0.0
    against = where(positive, 1.0 - y, y)
    along = where(positive, y, 1.0 - y)
    loss = against * (surprise + log(hazard)) - along * log1p(-rarer)
    slope = against * hazard - along * reverse
    curvature = against * hazard * excess + along * reverse * (reverse + a)
    return loss, where(positive, slope, -slope), curvature


def probit_derivatives(eta: Any, y: Any) -> tuple[Any]:
    """The third derivative, from the hazard's own: hazard × excess."""
    a = abs(eta)
    hazard, excess, reverse, _, _ = _hazards(a)
    positive = eta > 0.0
    # Far out, the exact form cancels all its digits, and its leading term takes over.
    unlikely = where(a < 300.0, hazard * (excess * (excess + hazard) - 1.0), 2.0 / (a * a * a))
    likely = reverse * (1.0 - (reverse + a) * (2.0 * reverse + a))
    third = where(positive, 1.0 - y, y) * unlikely + where(positive, y, 1.0 - y) * likely
    return (where(positive, third, -third),)
