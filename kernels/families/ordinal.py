"""The factors of an ordinal likelihood: σ(a) - σ(b) = σ(a) σ(-b) (1 - exp(b - a))."""

from typing import Any

from fastapprox.kernels.elementary import exp, log, log1p
from fastapprox.kernels.families.logistic import logistic, logistic_derivatives
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import full, where

LEAST_GAP = 2.0  # in η; below it a parabola takes over, so that a Gaussian expectation exists


def ordinal(eta: Any, y: Any) -> tuple[Any, Any, Any]:
    """The logistic loss where ``y`` is 0 or 1. A negative ``y`` marks a gap a - b of -y η."""
    gap = y < 0.0
    positive = eta > 0.0
    inside = where(eta > LEAST_GAP, eta, LEAST_GAP)
    power = where(gap, -y * inside, abs(eta))
    tail = exp(-power)

    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    against = where(positive, 1.0 - y, y)
    slope = where(positive, against - rarer, rarer - against)

    rest = where(power < 1e-4, power * (1.0 - power * (0.5 - power * (1 / 6))), 1.0 - tail)
    rest = where(gap, rest, 1.0)
    pull = y * tail / rest
    beyond = eta - inside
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


_logistic = helper(logistic)
_logistic_derivatives = helper(logistic_derivatives)
_ordinal = helper(ordinal)
_ordinal_derivatives = helper(ordinal_derivatives)


def many_classes(eta: Any, y: Any, share: Any, own: Any) -> tuple[Any, Any, Any]:
    """`ordinal`, but that the prior cancels ``own × share`` of a gap's loss.

    A logistic wall takes that part's place, so that the gap still cannot close.
    """
    loss, slope, curvature = _ordinal(eta, y)
    wall, wall_slope, wall_curvature = _logistic(eta, full(1.0))
    part = own * share
    return (
        loss + part * (wall - loss),
        slope + part * (wall_slope - slope),
        curvature + part * (wall_curvature - curvature),
    )


def many_classes_derivatives(eta: Any, y: Any, share: Any, own: Any) -> tuple[Any, ...]:
    """Every term is linear in the own parameter."""
    loss, slope, curvature = _ordinal(eta, y)
    wall, wall_slope, wall_curvature = _logistic(eta, full(1.0))
    third = _ordinal_derivatives(eta, y)[0]
    return (
        third + own * share * (_logistic_derivatives(eta, full(1.0))[0] - third),
        share * (wall - loss),
        share * (wall_slope - slope),
        share * (wall_curvature - curvature),
        full(0.0),
    )
