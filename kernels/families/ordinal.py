"""The factors of an ordinal likelihood: σ(a) - σ(b) = σ(a) σ(-b) (1 - exp(b - a))."""

from fastapprox.kernels.elementary import exp, log, log1p
from fastapprox.kernels.families.logistic import logistic, logistic_derivatives
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import Vector, full, where

LEAST_GAP = 2.0  # in η; below it a parabola takes over, so that a Gaussian expectation exists


def ordinal(eta: Vector, y: Vector) -> tuple[Vector, Vector, Vector]:
    """The logistic loss where ``y`` is 0 or 1. A negative ``y`` marks a gap a - b of -y η."""
    is_gap = y < 0.0
    positive = eta > 0.0
    clamped = where(eta > LEAST_GAP, eta, LEAST_GAP)
    exponent = where(is_gap, -y * clamped, abs(eta))
    tail = exp(-exponent)

    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    y_rarer = where(positive, 1.0 - y, y)
    slope = where(positive, y_rarer - rarer, rarer - y_rarer)

    # 1 - exp(-exponent), by its series where the subtraction would cancel.
    gap_factor = where(
        exponent < 1e-4, exponent * (1.0 - exponent * (0.5 - exponent * (1 / 6))), 1.0 - tail
    )
    gap_factor = where(is_gap, gap_factor, 1.0)
    gap_slope = y * tail / gap_factor
    beyond = eta - clamped
    gap_curvature = gap_slope * y / gap_factor
    gap_loss = beyond * (gap_slope + 0.5 * gap_curvature * beyond) - log(gap_factor)
    return (
        where(is_gap, gap_loss, log1p(tail) + y_rarer * exponent),
        where(is_gap, gap_slope + gap_curvature * beyond, slope),
        where(is_gap, gap_curvature, rarer * likelier),
    )


def ordinal_derivatives(eta: Vector, y: Vector) -> tuple[Vector]:
    """The third derivative, which is zero on the parabola."""
    is_gap = y < 0.0
    exponent = where(is_gap, -y * eta, abs(eta))
    tail = exp(-exponent)
    likelier = 1.0 / (1.0 + tail)
    rarer = tail * likelier
    third = rarer * likelier * (rarer - likelier)
    ratio = y / where(
        exponent < 1e-4, exponent * (1.0 - exponent * (0.5 - exponent * (1 / 6))), 1.0 - tail
    )
    of_gap = where(eta > LEAST_GAP, ratio * ratio * ratio * tail * (1.0 + tail), 0.0)
    return (where(is_gap, of_gap, where(eta > 0.0, third, -third)),)


_logistic = helper(logistic)
_logistic_derivatives = helper(logistic_derivatives)
_ordinal = helper(ordinal)
_ordinal_derivatives = helper(ordinal_derivatives)


def many_classes(
    eta: Vector, y: Vector, share: Vector, own: Vector
) -> tuple[Vector, Vector, Vector]:
    """`ordinal`, but that the prior cancels ``own × share`` of a gap's loss.

    A logistic barrier takes that part's place, so that the gap still cannot close.
    """
    loss, slope, curvature = _ordinal(eta, y)
    barrier, barrier_slope, barrier_curvature = _logistic(eta, full(1.0))
    part = own * share
    return (
        loss + part * (barrier - loss),
        slope + part * (barrier_slope - slope),
        curvature + part * (barrier_curvature - curvature),
    )


def many_classes_derivatives(
    eta: Vector, y: Vector, share: Vector, own: Vector
) -> tuple[Vector, ...]:
    """Every term is linear in the own parameter."""
    loss, slope, curvature = _ordinal(eta, y)
    barrier, barrier_slope, barrier_curvature = _logistic(eta, full(1.0))
    third = _ordinal_derivatives(eta, y)[0]
    return (
        third + own * share * (_logistic_derivatives(eta, full(1.0))[0] - third),
        share * (barrier - loss),
        share * (barrier_slope - slope),
        share * (barrier_curvature - curvature),
        full(0.0),
    )
