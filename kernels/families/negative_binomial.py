"""The negative binomial likelihood, for each unit of its shape."""

from typing import Any

from fastapprox.kernels.elementary import exp, log1p
from fastapprox.kernels.simd import where


def negative_binomial(eta: Any, y: Any) -> tuple[Any, Any, Any]:
    """The logistic loss of ``y`` successes and one failure; both arguments are over the shape.

    The share y / (1 + y) is never formed, since it would round away the failure of a huge count.
    """
    tail = exp(-abs(eta))
    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    positive = eta > 0.0
    loss = (1.0 + y) * log1p(tail) + where(positive, 1.0, y) * abs(eta)
    slope = where(positive, likelier - y * rarer, rarer - y * likelier)
    return loss, slope, (1.0 + y) * rarer * likelier
