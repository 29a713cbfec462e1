"""The logistic likelihood."""

from typing import Any

from fastapprox.kernels.elementary import exp, log1p
from fastapprox.kernels.simd import where


def logistic(eta: Any, y: Any) -> tuple[Any, Any, Any]:
    """One exp(-|η|) serves all three terms, and none subtracts nearly equal numbers."""
    tail = exp(-abs(eta))
    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    positive = eta > 0.0
    against = where(positive, 1.0 - y, y)
    slope = against - rarer
    return log1p(tail) + against * abs(eta), where(positive, slope, -slope), rarer * likelier


def logistic_derivatives(eta: Any, y: Any) -> tuple[Any]:
    """The third derivative is p (1 - p) (1 - 2p)."""
    tail = exp(-abs(eta))
    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    third = rarer * likelier * (rarer - likelier)
    return (where(eta > 0.0, third, -third),)
