"""One-dimensional Gaussian integrals of any family's terms, for rows of any width.

Narrow rows take a Gauss-Hermite rule, with fewer nodes the narrower they are. A wide row would
step over the likelihood's bend, so it takes the trapezoid rule in t, where η = knee × sinh(t): fine
steps at the bend and long ones in the tails. Both converge exponentially; errors are below 1e-6,
or 1e-4 for a probit row of very many trials.

`expected_terms` and `tilted_terms` serve other kernels too. Each overwrites the first columns of
``out``. If that has rows after the third, they get derivatives in the family's own parameters.
"""

import functools
import math
from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.elementary import exp
from fastapprox.kernels.link import (
    COUNT,
    CURVATURE,
    LOSS,
    LOSS_BY_OWN,
    MOST_OWN,
    OWN_STRIDE,
    RUN,
    SLOPE,
    call_derivatives,
    call_link,
    copy,
    derivative_space,
    repeat_row,
    rows_from,
    y_space,
)
from fastapprox.kernels.runtime.jit import frozen, helper, kernel
from fastapprox.kernels.simd import LANES, full, load, pointer, scratch_space, store, total, where

_ORDERS = (2, 3, 4, 6, 10, 16, 24, 40)
_WIDEST = (0.004, 0.035, 0.1, 0.25, 0.5, 0.8, 1.1, 1.5)  # the sd that each order serves
_NARROW = _WIDEST[-1]
_GROUP = 64  # rows that share a rule
_run_space = scratch_space(RUN)
_sums_space = scratch_space((6 + MOST_OWN) * RUN)


@functools.cache
def rules() -> Array:
    """The nodes and weights of the Gauss-Hermite rules."""
    table = np.zeros((len(_ORDERS), 2, max(_ORDERS)))
    for rule, order in zip(table, _ORDERS, strict=True):
        nodes, weights = np.polynomial.hermite_e.hermegauss(order)
        rule[:, :order] = nodes, weights / weights.sum()
    return table


@helper
def _rule_for(width: float) -> int:
    rule = 0
    while rule < len(_WIDEST) - 1 and width > _WIDEST[rule]:
        rule += 1
    return rule


@helper
def _place(term: int) -> int:
    """Where the link leaves the integrand for this row of ``out``."""
    return LOSS + term * RUN if term < 3 else LOSS_BY_OWN + (term - 3) * OWN_STRIDE


@helper
def _evaluate(link: Array, terms: int, count: int, y: Any, space: Any) -> None:
    """The link at the η in ``space``, with all that so many rows of ``out`` need."""
    if terms > 3:
        call_derivatives(link, count, space, y, space)
    else:
        call_link(link, count, space, y, space)


@helper
def _hermite_nodes(count: int, mean: Any, sd: Any, node: float, space: Any) -> None:
    """Put each row's η at one node in ``space``."""
    for i in range(0, count, LANES):
        store(space, i, LANES, load(mean, i, count - i) + node * load(sd, i, count - i))


@helper
def _sinh_nodes(knee: float, t: float, step: float, count: int, space: Any, widths: Any) -> None:
    """Put η at ``count`` nodes from ``t`` in ``space``, and the lengths that they stand for."""
    for i in range(count):
        space[i] = t + i * step
    for i in range(0, count, LANES):
        grown = exp(load(space, i, count - i))
        store(space, i, LANES, 0.5 * knee * (grown - 1.0 / grown))
        store(widths, i, LANES, 0.5 * knee * step * (grown + 1.0 / grown))


@helper
def _weighted_sum(weights: Any, values: Any, count: int) -> float:
    """A node of no weight adds nothing, even if its value overflowed."""
    sums = full(0.0)
    for i in range(0, count, LANES):
        weight = load(weights, i, count - i)
        sums += where(weight > 0.0, weight * load(values, i, count - i), 0.0)
    return total(sums)


@helper
def _expect_wide(
    link: Array, mean: float, sd: float, y: Any, space: Any, out: Array, row: int
) -> None:
    ys = y_space()
    weights = _run_space()
    knee = 4.0
    # An exponential tail draws the integrand's peak up to sd² towards the bend.
    peak = mean - math.copysign(min(abs(mean), sd * sd, 38 * sd), mean)
    low = math.asinh((min(mean, peak) - 7.5 * sd) / knee)
    high = math.asinh((max(mean, peak) + 7.5 * sd) / knee)
    step = min(0.14, 0.7 * sd / math.hypot(knee, abs(mean) + 3 * sd))
    nodes = int((high - low) / step) + 2
    scale = 1 / (sd * math.sqrt(2 * math.pi))
    repeat_row(link, y, ys, min(RUN, nodes))
    for term in range(len(out)):
        out[term, row] = 0.0
    for done in range(0, nodes, RUN):
        count = min(RUN, nodes - done)
        _sinh_nodes(knee, low + done * step, step, count, space, weights)
        _evaluate(link, len(out), count, ys, space)
        for i in range(0, count, LANES):
            z = (load(space, i, count - i) - mean) * (1 / sd)
            store(weights, i, LANES, exp(-0.5 * z * z) * load(weights, i, LANES))
        for term in range(len(out)):
            out[term, row] += scale * _weighted_sum(weights, pointer(space, _place(term)), count)


@kernel
def expected_terms(link: Array, rules: Array, mean: Array, sd: Array, y: Array, out: Array) -> None:
    """The expected loss, slope and curvature; then the expected loss's own derivatives."""
    space = derivative_space()
    terms, stride = out.shape
    for start in range(0, mean.size, _GROUP):
        count = min(_GROUP, mean.size - start)
        widest = 0.0
        for i in range(start, start + count):
            if widest < sd[i] <= _NARROW:
                widest = sd[i]
        rule = _rule_for(widest)
        for k in range(_ORDERS[rule]):
            node = rules[rule, 0, k]
            _hermite_nodes(count, pointer(mean, start), pointer(sd, start), node, space)
            _evaluate(link, terms, count, rows_from(link, y, start), space)
            for term in range(terms):
                values = pointer(space, _place(term))
                sums = pointer(out, term * stride + start)
                for i in range(0, count, LANES):
                    before = load(sums, i, count - i) if k else full(0.0)
                    store(sums, i, count - i, before + rules[rule, 1, k] * load(values, i, LANES))
        for i in range(start, start + count):
            if _NARROW < sd[i] < math.inf and abs(mean[i]) < 1e6 * sd[i]:
                _expect_wide(link, mean[i], sd[i], rows_from(link, y, i), space, out, i)


def expected(link: Array, mean: Array, variance: Array, y: Array, by_own: bool = False) -> Array:
    """Expected loss, slope and curvature under each row's Gaussian, of shape (3, n).

    With ``by_own``, further rows have the expected loss's derivative in each own parameter.
    """
    out = np.empty((3 + int(link[COUNT]) if by_own else 3, len(mean)))
    expected_terms(link, rules(), frozen(mean), np.sqrt(variance), frozen(y.ravel()), out)
    return out


@helper
def _at_point(link: Array, eta: float, y: Any, space: Any) -> tuple[float, float, float]:
    space[0] = eta
    call_link(link, 1, space, y, space)
    return space[LOSS], space[SLOPE], space[CURVATURE]


@helper
def _tilted_mode(
    link: Array, mean: float, variance: float, y: Any, power: float, space: Any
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
    link: Array,
    mean: float,
    variance: float,
    y: Any,
    power: float,
    space: Any,
    out: Array,
    row: int,
) -> tuple[float, float, float]:
    """The log integral, the pull and the variance's shrinkage; own derivatives go in ``out``."""
    ys = y_space()
    widths = _run_space()
    for term in range(3, len(out)):
        out[term, row] = 0.0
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
    repeat_row(link, y, ys, min(RUN, nodes))
    integral = first = second = full(0.0)
    for done in range(0, nodes, RUN):
        count = min(RUN, nodes - done)
        _sinh_nodes(knee, low + done * step, step, count, space, widths)
        _evaluate(link, len(out), count, ys, space)
        for i in range(0, count, LANES):
            eta, length = load(space, i, count - i), load(widths, i, count - i)
            drop = power * load(space, LOSS + i, LANES) + (eta - mean) * (eta - mean) * (
                0.5 / variance
            )
            weight = where(length > 0.0, exp(height - drop) * length, 0.0)
            integral += weight
            first += weight * (eta - mode)
            second += weight * (eta - mode) * (eta - mode)
            store(widths, i, LANES, weight)
        for term in range(3, len(out)):
            out[term, row] += _weighted_sum(widths, pointer(space, _place(term)), count)
    for term in range(3, len(out)):
        out[term, row] *= -power / total(integral)
    shift = total(first) / total(integral)
    spread = total(second) / total(integral) - shift * shift
    log_integral = math.log(total(integral) / math.sqrt(2 * math.pi * variance)) - height
    return log_integral, (mean - mode - shift) / variance, spread / variance


@kernel
def tilted_terms(
    link: Array, rules: Array, mean: Array, sd: Array, y: Array, power: Array, out: Array
) -> None:
    """The three rows of `tilted`; then the log integral's own derivatives."""
    space = derivative_space()
    sums = _sums_space()
    own_sums = pointer(sums, 6 * RUN)
    own = len(out) - 3
    n = mean.size
    base, centre, sharpness = pointer(sums, 3 * RUN), pointer(sums, 4 * RUN), pointer(sums, 5 * RUN)
    for start in range(0, n, _GROUP):
        count, widest = min(_GROUP, n - start), 0.0
        means, sds, labels = pointer(mean, start), pointer(sd, start), rows_from(link, y, start)
        call_link(link, count, means, labels, space)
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
            for j in range(own):
                own_sums[j * RUN + i] = 0.0
        rule = _rule_for(widest)
        for k in range(_ORDERS[rule]):
            _hermite_nodes(count, means, sds, rules[rule, 0, k], space)
            _evaluate(link, len(out), count, labels, space)
            for i in range(0, count, LANES):
                times = load(pointer(power, start), i, count - i)
                rise = load(space, LOSS + i, LANES) - load(base, i, LANES)
                weight = rules[rule, 1, k] * exp(-times * rise)
                slope = times * (load(space, SLOPE + i, LANES) - load(centre, i, LANES))
                bend = times * load(space, CURVATURE + i, LANES) - slope * slope
                store(sums, i, LANES, load(sums, i, LANES) + weight)
                store(sums, RUN + i, LANES, load(sums, RUN + i, LANES) + weight * slope)
                store(sums, 2 * RUN + i, LANES, load(sums, 2 * RUN + i, LANES) + weight * bend)
                for j in range(own):
                    value = weight * load(space, _place(3 + j) + i, LANES)
                    store(own_sums, j * RUN + i, LANES, load(own_sums, j * RUN + i, LANES) + value)
        for i in range(count):
            row, variance = start + i, sds[i] * sds[i]
            if sharpness[i] <= _NARROW:
                # Derivatives of log Z, which unlike moments stay accurate as the width vanishes.
                extra = sums[RUN + i] / sums[i]
                bend = sums[2 * RUN + i] / sums[i] + extra * extra
                log_integral, shrink = math.log(sums[i]) - power[row] * base[i], 1 - bend * variance
                pull = power[row] * centre[i] + extra
                for j in range(own):
                    out[3 + j, row] = -power[row] * own_sums[j * RUN + i] / sums[i]
            else:
                log_integral, pull, shrink = _tilt_wide(
                    link, mean[row], variance, rows_from(link, y, row), power[row], space, out, row
                )
                bend = (1 - shrink) / variance
            out[0, row], out[1, row], out[2, row] = log_integral, pull, max(bend / shrink, 0.0)


def tilted(
    link: Array, mean: Array, variance: Array, y: Array, power: Array, by_own: bool = False
) -> Array:
    """Match a Gaussian to each row's N(η; mean, variance) × exp(-power × loss).

    Returns
    -------
    ndarray of shape (3, n)
        The log of its integral; the pull, such that its mean is ``mean - variance × pull``; and
        the precision that it has beyond ``1 / variance``. With ``by_own``, further rows have the
        log integral's derivative in each own parameter.
    """
    out = np.empty((3 + int(link[COUNT]) if by_own else 3, len(mean)))
    sd = np.sqrt(variance)
    tilted_terms(link, rules(), frozen(mean), sd, frozen(y.ravel()), frozen(power), out)
    return out
