"""The logistic likelihood."""

from fastapprox.kernels.elementary import exp, log1p
from fastapprox.kernels.simd import Vector, where


def logistic(eta: Vector, y: Vector) -> tuple[Vector, Vector, Vector]:
    """One exp(-|η|) serves all three terms, and none subtracts nearly equal numbers."""
    tail = exp(-abs(eta))
    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    positive = eta > 0.0
    y_rarer = where(positive, 1.0 - y, y)  # the share of the outcome that η makes the rarer
    slope = y_rarer - rarer
    return log1p(tail) + y_rarer * abs(eta), where(positive, slope, -slope), rarer * likelier


def logistic_derivatives(eta: Vector, y: Vector) -> tuple[Vector]:
    """The third derivative is p (1 - p) (1 - 2p)."""
    tail = exp(-abs(eta))
    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    third = rarer * likelier * (rarer - likelier)
    return (where(eta > 0.0, third, -third),)
