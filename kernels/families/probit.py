"""The probit likelihood."""

import math
from typing import Any

import numpy as np

from fastapprox.kernels.elementary import exp, log, log1p, polynomial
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


def probit(eta: Any, y: Any) -> tuple[Any, Any, Any]:
    """Both outcomes' terms follow from the hazard at |η|, with no cancellation in either tail."""
    a = abs(eta)
    inverse = 1.0 / (a + _BEND)
    excess = _scaled_excess((a - _BEND) * inverse) * inverse
    hazard = a + excess
    surprise = 0.5 * a * a + _LOG_ROOT_2PI
    density = exp(-surprise)
    rarer = density / hazard
    pull = density / (1.0 - rarer)
    positive = eta > 0.0
    against, along = where(positive, 1.0 - y, y), where(positive, y, 1.0 - y)
    loss = against * (surprise + log(hazard)) - along * log1p(-rarer)
    slope = against * hazard - along * pull
    curvature = against * hazard * excess + along * pull * (pull + a)
    return loss, where(positive, slope, -slope), curvature
