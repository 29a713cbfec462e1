"""The tilted moments of one row of any width or skew: find its mode and its edges, then sum."""

import math

from fastapprox._types import Array
from fastapprox.kernels.elementary import exp
from fastapprox.kernels.link import CURVATURE, LOSS, RUN, SLOPE, call_link, repeat_row, y_space
from fastapprox.kernels.quadrature.nodes import (
    evaluate,
    place_of,
    run_space,
    sinh_nodes,
    weighted_sum,
)
from fastapprox.kernels.runtime.routines import routine
from fastapprox.kernels.simd import (
    LANES,
    Pointer,
    full,
    load,
    pointer,
    store,
    total,
    where,
)

_KNEE = 16.0  # many trials, or a rare count, move the bend by up to about this much
_FALL = 26.0  # of the log density, from the mode to an edge


@routine
def _at_point(link: Array, eta: float, y: Pointer, space: Pointer) -> tuple[float, float, float]:
    space[0] = eta
    call_link(link, 1, space, y, space)
    return space[LOSS], space[SLOPE], space[CURVATURE]


@routine
def _mode(
    link: Array, mean: float, variance: float, y: Pointer, power: float, space: Pointer
) -> tuple[float, float, float]:
    """Mode, minus log density and sd there, by Newton steps kept inside a shrinking bracket."""
    low = -math.inf
    high = last = math.inf
    eta = min(mean, 300.0)
    height = width = 0.0
    for _ in range(300):
        loss, slope, curvature = _at_point(link, eta, y, space)
        height = power * loss + 0.5 * (eta - mean) * (eta - mean) / variance
        width = 1 / math.sqrt(power * curvature + 1 / variance)
        # The loss's slope only rises, so the mode lies between eta and this point.
        beyond = mean - power * slope * variance
        slope = power * slope + (eta - mean) / variance
        step = -slope * width * width
        if abs(step) < 1e-3 * min(width, 1.0):
            break
        if slope > 0:
            low = max(low, beyond)
            high = eta
        else:
            low = eta
            high = min(high, beyond)
        target = eta + step
        if not (low <= target <= high and abs(step) <= 0.5 * last):
            target = math.sinh(0.5 * (math.asinh(low) + math.asinh(high)))
        last = abs(target - eta)
        eta = target
    return eta, height, width


@routine
def tilt_wide(
    link: Array,
    mean: float,
    variance: float,
    y: Pointer,
    power: float,
    space: Pointer,
    out: Array,
    row: int,
) -> tuple[float, float, float]:
    """The three results of `tilted`. The own derivatives go in this ``row`` of ``out``."""
    ys = y_space()
    weights = run_space()
    for term in range(3, len(out)):
        out[term, row] = 0.0
    mode, height, width = _mode(link, mean, variance, y, power, space)
    if not (math.isfinite(height) and width > 1e-12 * abs(mode)):
        return math.nan, math.nan, math.nan
    low = high = 0.0
    for side in (-1.0, 1.0):
        distance = 7.5 * width
        while True:
            edge = mode + side * distance
            loss = _at_point(link, edge, y, space)[0]
            if not power * loss + 0.5 * (edge - mean) * (edge - mean) / variance < height + _FALL:
                break
            distance *= 1.4
        low = high
        high = math.asinh(edge / _KNEE)
    longest = 0.3 / (1 + math.log(max(power, 1.0)) / 10)  # many trials sharpen the bend
    step = min(longest / _KNEE, 0.6 * width / math.hypot(_KNEE, abs(mode) + 3 * width))
    if not high - low < 1e5 * step:  # only an extreme cavity; the caller then undoes its step
        return math.nan, math.nan, math.nan

    nodes = int((high - low) / step) + 2
    repeat_row(link, y, ys, min(RUN, nodes))
    integral = first = second = full(0.0)
    for done in range(0, nodes, RUN):
        count = min(RUN, nodes - done)
        sinh_nodes(_KNEE, low + done * step, step, count, space, weights)
        evaluate(link, len(out), count, ys, space)
        for i in range(0, count, LANES):
            eta = load(space, i, LANES)
            length = load(weights, i, count - i)
            drop = power * load(space, LOSS + i, LANES)
            drop += (eta - mean) * (eta - mean) * (0.5 / variance)
            weight = where(length > 0.0, exp(height - drop) * length, 0.0)
            integral += weight
            first += weight * (eta - mode)
            second += weight * (eta - mode) * (eta - mode)
            store(weights, i, LANES, weight)
        for term in range(3, len(out)):
            out[term, row] += weighted_sum(weights, pointer(space, place_of(term)), count)

    for term in range(3, len(out)):
        out[term, row] *= -power / total(integral)
    shift = total(first) / total(integral)
    tilted_variance = total(second) / total(integral) - shift * shift
    log_integral = math.log(total(integral) / math.sqrt(2 * math.pi * variance)) - height
    precision = max(1 / tilted_variance - 1 / variance, 0.0)
    return log_integral, (mean - mode - shift) / variance, precision
