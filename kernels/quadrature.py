"""One-dimensional Gaussian integrals of any family's terms, for rows of any width.

Narrow rows take a Gauss-Hermite rule, with fewer nodes the narrower they are. A wide row would
step over the likelihood's bend, so it takes the trapezoid rule in t, where η = knee × sinh(t): fine
steps at the bend and long ones in the tails. Both converge exponentially; errors are below 1e-6,
or 1e-4 for a probit row of very many trials.
"""

import functools
import math
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.elementary import exp
from fastapprox.kernels.link import CURVATURE, LOSS, RUN, SLOPE, call_link, copy, link_space
from fastapprox.kernels.runtime.jit import frozen, helper, kernel
from fastapprox.kernels.simd import LANES, full, load, pointer, scratch_space, store, total, where

_ORDERS = (2, 3, 4, 6, 10, 16, 24, 40)
_WIDEST = (0.004, 0.035, 0.1, 0.25, 0.5, 0.8, 1.1, 1.5)  # the sd that each order serves
_NARROW = _WIDEST[-1]
_GROUP = 64  # rows that share a rule
_run_space = scratch_space(RUN)
_sums_space = scratch_space(6 * RUN)


@functools.cache
def _rules() -> Array:
    rules = np.zeros((len(_ORDERS), 2, max(_ORDERS)))
    for rule, order in zip(rules, _ORDERS, strict=True):
        nodes, weights = np.polynomial.hermite_e.hermegauss(order)
        rule[:, :order] = nodes, weights / weights.sum()
    return rules


@helper
def _rule_for(width: float) -> int:
    rule = 0
    while rule < len(_WIDEST) - 1 and width > _WIDEST[rule]:
        rule += 1
    return rule


@helper
def _at_node(link: int, count: int, mean: Any, sd: Any, node: float, y: Any, space: Any) -> None:
    for i in range(0, count, LANES):
        store(space, i, LANES, load(mean, i, count - i) + node * load(sd, i, count - i))
    call_link(link, count, space, y, space)


@helper
def _sinh_nodes(
    link: int, y: float, knee: float, t: float, step: float, count: int, space: Any, widths: Any
) -> None:
    """The link at ``count`` nodes from ``t``, and the length that each stands for."""
    for i in range(count):
        space[i] = t + i * step
    for i in range(0, count, LANES):
        grown = exp(load(space, i, count - i))
        store(space, i, LANES, 0.5 * knee * (grown - 1.0 / grown))
        store(widths, i, LANES, 0.5 * knee * step * (grown + 1.0 / grown))
        store(space, LOSS + i, LANES, full(y))
    call_link(link, count, space, pointer(space, LOSS), space)


@helper
def _expect_wide(
    link: int, mean: float, sd: float, y: float, space: Any, widths: Any
) -> tuple[float, float, float]:
    knee = 4.0
    # An exponential tail draws the integrand's peak up to sd² towards the bend.
    peak = mean - math.copysign(min(abs(mean), sd * sd, 38 * sd), mean)
    low = math.asinh((min(mean, peak) - 7.5 * sd) / knee)
    high = math.asinh((max(mean, peak) + 7.5 * sd) / knee)
    step = min(0.14, 0.7 * sd / math.hypot(knee, abs(mean) + 3 * sd))
    nodes = int((high - low) / step) + 2
    loss = slope = curvature = full(0.0)
    for done in range(0, nodes, RUN):
        count = min(RUN, nodes - done)
        _sinh_nodes(link, y, knee, low + done * step, step, count, space, widths)
        for i in range(0, count, LANES):
            z = (load(space, i, count - i) - mean) * (1 / sd)
            weight = exp(-0.5 * z * z) * load(widths, i, count - i)
            loss += weight * load(space, LOSS + i, count - i)
            slope += weight * load(space, SLOPE + i, count - i)
            curvature += weight * load(space, CURVATURE + i, count - i)
    scale = 1 / (sd * math.sqrt(2 * math.pi))
    return total(loss) * scale, total(slope) * scale, total(curvature) * scale


@kernel
def _expected(link: int, rules: Array, mean: Array, sd: Array, y: Array, out: Array) -> None:
    space, widths, n = link_space(), _run_space(), mean.size
    for start in range(0, n, _GROUP):
        count, widest = min(_GROUP, n - start), 0.0
        for i in range(start, start + count):
            if widest < sd[i] <= _NARROW:
                widest = sd[i]
        rule = _rule_for(widest)
        means, sds, labels = pointer(mean, start), pointer(sd, start), pointer(y, start)
        for k in range(_ORDERS[rule]):
            _at_node(link, count, means, sds, rules[rule, 0, k], labels, space)
            for term in range(3):
                sums = pointer(out, term * n + start)
                for i in range(0, count, LANES):
                    value = rules[rule, 1, k] * load(space, LOSS + term * RUN + i, LANES)
                    store(sums, i, count - i, load(sums, i, count - i) + value)
        for i in range(start, start + count):
            if _NARROW < sd[i] < math.inf and abs(mean[i]) < 1e6 * sd[i]:
                terms = _expect_wide(link, mean[i], sd[i], y[i], space, widths)
                out[0, i], out[1, i], out[2, i] = terms


def expected(link: int, mean: Array, variance: Array, y: Array) -> Array:
    """Expected loss, slope and curvature under each row's Gaussian, of shape (3, n)."""
    out = np.zeros((3, len(mean)))
    _expected(link, _rules(), frozen(mean), np.sqrt(variance), frozen(y), out)
    return out


@helper
def _at_point(link: int, eta: float, y: float, space: Any) -> tuple[float, float, float]:
    space[0], space[LOSS] = eta, y
    call_link(link, 1, space, pointer(space, LOSS), space)
    return space[LOSS], space[SLOPE], space[CURVATURE]


@helper
def _tilted_mode(
    link: int, mean: float, variance: float, y: float, power: float, space: Any
) -> tuple[float, float, float]:
    """Mode, minus log density and sd there, by Newton steps kept inside a shrinking bracket."""
    low, high, eta, last = -math.inf, math.inf, min(mean, 300.0), math.inf
    height, width = 0.0, 0.0
    for _ in range(300):
        loss, slope, curvature = _at_point(link, eta, y, space)
        height = power * loss + 0.5 * (eta - mean) ** 2 / variance
        width = 1 / math.sqrt(power * curvature + 1 / variance)
        # The loss's slope only rises, so the mode lies between eta and this point.
        beyond = mean - power * slope * variance
        slope = power * slope + (eta - mean) / variance
        step = -slope * width * width
        if abs(step) < 1e-3 * min(width, 1.0):
            break
        if slope > 0:
            low, high = max(low, beyond), eta
        else:
            low, high = eta, min(high, beyond)
        target = eta + step
        if not (low <= target <= high and abs(step) <= 0.5 * last):
            target = math.sinh(0.5 * (math.asinh(low) + math.asinh(high)))
        eta, last = target, abs(target - eta)
    return eta, height, width


@helper
def _tilt_wide(
    link: int, mean: float, variance: float, y: float, power: float, space: Any, widths: Any
) -> tuple[float, float, float]:
    mode, height, width = _tilted_mode(link, mean, variance, y, power, space)
    if not (math.isfinite(height) and width > 1e-12 * abs(mode)):
        return math.nan, math.nan, math.nan
    knee = 16.0  # many trials, or a rare count, move the bend by up to about this much
    low = high = 0.0
    for side in (-1.0, 1.0):
        distance = 7.5 * width
        while True:
            edge = mode + side * distance
            loss = _at_point(link, edge, y, space)[0]
            if not power * loss + 0.5 * (edge - mean) ** 2 / variance < height + 26:
                break
            distance *= 1.4
        low, high = high, math.asinh(edge / knee)
    longest = 0.3 / (1 + math.log(max(power, 1.0)) / 10)  # many trials sharpen the bend
    step = min(longest / knee, 0.6 * width / math.hypot(knee, abs(mode) + 3 * width))
    if not high - low < 1e5 * step:  # only a wild cavity, which the caller takes back
        return math.nan, math.nan, math.nan
    nodes = int((high - low) / step) + 2
    integral = first = second = full(0.0)
    for done in range(0, nodes, RUN):
        count = min(RUN, nodes - done)
        _sinh_nodes(link, y, knee, low + done * step, step, count, space, widths)
        for i in range(0, count, LANES):
            eta, length = load(space, i, count - i), load(widths, i, count - i)
            drop = power * load(space, LOSS + i, LANES) + (eta - mean) * (eta - mean) * (
                0.5 / variance
            )
            weight = where(length > 0.0, exp(height - drop) * length, 0.0)
            integral += weight
            first += weight * (eta - mode)
            second += weight * (eta - mode) * (eta - mode)
    shift = total(first) / total(integral)
    spread = total(second) / total(integral) - shift * shift
    log_integral = math.log(total(integral) / math.sqrt(2 * math.pi * variance)) - height
    return log_integral, (mean - mode - shift) / variance, spread / variance


@kernel
def _tilted(
    link: int, rules: Array, mean: Array, sd: Array, y: Array, power: Array, out: Array
) -> None:
    space, widths, sums, n = link_space(), _run_space(), _sums_space(), mean.size
    base, centre, sharpness = pointer(sums, 3 * RUN), pointer(sums, 4 * RUN), pointer(sums, 5 * RUN)
    for start in range(0, n, _GROUP):
        count, widest = min(_GROUP, n - start), 0.0
        means, sds, labels = pointer(mean, start), pointer(sd, start), pointer(y, start)
        _at_node(link, count, means, sds, 0.0, labels, space)
        copy(pointer(space, LOSS), base, count)
        copy(pointer(space, SLOPE), centre, count)
        for i in range(count):
            # The width in units of the likelihood's own: its bend, slope and curvature.
            steep = power[start + i] * space[SLOPE + i]
            sharp = power[start + i] * space[CURVATURE + i]
            sharpness[i] = sds[i] * math.sqrt(2 + steep * steep + 6 * sharp)
            if widest < sharpness[i] <= _NARROW:
                widest = sharpness[i]
            sums[i] = sums[RUN + i] = sums[2 * RUN + i] = 0.0
        rule = _rule_for(widest)
        for k in range(_ORDERS[rule]):
            _at_node(link, count, means, sds, rules[rule, 0, k], labels, space)
            for i in range(0, count, LANES):
                times = load(pointer(power, start), i, count - i)
                rise = load(space, LOSS + i, LANES) - load(base, i, LANES)
                weight = rules[rule, 1, k] * exp(-times * rise)
                slope = times * (load(space, SLOPE + i, LANES) - load(centre, i, LANES))
                bend = times * load(space, CURVATURE + i, LANES) - slope * slope
                store(sums, i, LANES, load(sums, i, LANES) + weight)
                store(sums, RUN + i, LANES, load(sums, RUN + i, LANES) + weight * slope)
                store(sums, 2 * RUN + i, LANES, load(sums, 2 * RUN + i, LANES) + weight * bend)
        for i in range(count):
            row, variance = start + i, sds[i] * sds[i]
            if sharpness[i] <= _NARROW:
                # Derivatives of log Z, which unlike moments stay accurate as the width vanishes.
                extra = sums[RUN + i] / sums[i]
                bend = sums[2 * RUN + i] / sums[i] + extra * extra
                log_integral, shrink = math.log(sums[i]) - power[row] * base[i], 1 - bend * variance
                pull = power[row] * centre[i] + extra
            else:
                log_integral, pull, shrink = _tilt_wide(
                    link, mean[row], variance, y[row], power[row], space, widths
                )
                bend = (1 - shrink) / variance
            out[0, row], out[1, row], out[2, row] = log_integral, pull, max(bend / shrink, 0.0)


def tilted(link: int, mean: Array, variance: Array, y: Array, power: Array) -> Array:
    """Match a Gaussian to each row's N(η; mean, variance) × exp(-power × loss).

    Returns
    -------
    ndarray of shape (3, n)
        The log of its integral; the pull, such that its mean is ``mean - variance × pull``; and
        the precision that it has beyond ``1 / variance``.
    """
    out = np.empty((3, len(mean)))
    _tilted(link, _rules(), frozen(mean), np.sqrt(variance), frozen(y), frozen(power), out)
    return out
