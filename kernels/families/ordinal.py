"""The factors of an ordinal likelihood: σ(a) - σ(b) = σ(a) σ(-b) (1 - exp(b - a))."""

from typing import Any

from fastapprox.kernels.elementary import exp, log, log1p
from fastapprox.kernels.simd import where

LEAST_GAP = 2.0  # in η; below it a parabola takes over, so that a Gaussian expectation exists


def ordinal(eta: Any, y: Any) -> tuple[Any, Any, Any]:
    """The logistic loss where ``y`` is 0 or 1. A negative ``y`` marks a gap a - b of -y η."""
    gap, positive = y < 0.0, eta > 0.0
    inside = where(eta > LEAST_GAP, eta, LEAST_GAP)
    power = where(gap, -y * inside, abs(eta))
    tail = exp(-power)

    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    against = where(positive, 1.0 - y, y)
    slope = where(positive, against - rarer, rarer - against)

    rest = where(power < 1e-4, power * (1.0 - power * (0.5 - power * (1 / 6))), 1.0 - tail)
    rest = where(gap, rest, 1.0)
    pull, beyond = y * tail / rest, eta - inside
    bend = pull * y / rest
    return (
        where(
            gap, beyond * (pull + 0.5 * bend * beyond) - log(rest), log1p(tail) + against * power
        ),
        where(gap, pull + bend * beyond, slope),
        where(gap, bend, rarer * likelier),
    )


def ordinal_derivatives(eta: Any, y: Any) -> tuple[Any]:
    """The third derivative, which is zero on the parabola."""
    gap = y < 0.0
    power = where(gap, -y * eta, abs(eta))
    tail = exp(-power)
    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    third = rarer * likelier * (rarer - likelier)
    ratio = y / where(power < 1e-4, power * (1.0 - power * (0.5 - power * (1 / 6))), 1.0 - tail)
    of_gap = where(eta > LEAST_GAP, ratio * ratio * ratio * tail * (1.0 + tail), 0.0)
    return (where(gap, of_gap, where(eta > 0.0, third, -third)),)
