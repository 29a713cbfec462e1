"""The moments of each row's tilted density, N(η; m, v) exp(-L(η)), where L is power × loss.

The rule is adaptive Gauss-Hermite quadrature (Liu and Pierce, 1994), with the rows side by side in
the vector lanes. A parabola for L, with slope g at c and curvature t, makes the density N(c, s²):

    c = m - v g,    s² = v / (1 + v t).

With η = c + s z, and R for L less the parabola, the exact density is φ(z) exp(-R). Stein's identity
gives its moments from R's derivatives in η:

    E[z] = -s E[R'],    Var[z] = 1 - s² (E[R''] - Var[R']).

The right sides stay accurate as the width vanishes, so they give the result. The left sides come
from the same nodes, and the gap between the two estimates the rule's error. A row whose gap is too
large takes a larger rule, or in the end `tilt_wide`. No row's result depends on another row.
"""

import math

import numpy as np
from numba import float64

from fastapprox._types import Array
from fastapprox.kernels.elementary import exp, log
from fastapprox.kernels.gather import gather, scatter
from fastapprox.kernels.link import (
    COUNT,
    CURVATURE,
    LOSS,
    RUN,
    SLOPE,
    WIDTH,
    call_link,
    derivative_space,
    rows_from,
    y_space,
)
from fastapprox.kernels.quadrature.nodes import (
    COLUMN,
    HANDLE,
    ORDERS,
    RESULTS,
    RULES,
    evaluate,
    place_of,
    rules,
    run_space,
)
from fastapprox.kernels.quadrature.tilted_wide import tilt_wide
from fastapprox.kernels.runtime.addresses import Addressed
from fastapprox.kernels.runtime.jit import frozen, kernel
from fastapprox.kernels.runtime.routines import helper, routine
from fastapprox.kernels.simd import (
    LANES,
    IndexPointer,
    Pointer,
    Vector,
    full,
    load,
    pointer,
    scratch_space,
    sqrt,
    store,
    total,
    where,
)
from fastapprox.kernels.vectors import largest

# The range of the gap that a caller may allow. Errors are at most about the gap.
_LEAST_GAP = 5e-7
_MOST_GAP = 1e-3
# For each order, the s up to which four in five logistic rows have the least gap, and the power of
# s by which their gap grows. These only pick the first rule to try.
_WIDEST = (0.02, 0.066, 0.2, 0.44, 0.62, 0.76, 0.87, 1.04, 1.19, 1.33, 1.55, 1.75, 2.5)
_GROWTH = (3.0, 4.0, 5.9, 9.0, 11.2, 13.0, 13.5, 14.0, 15.0, 16.0, 16.5, 17.0, 18.0)
_NO_RULE = sum(order * LANES <= RUN for order in ORDERS)  # a vector's nodes must fit in one run
_MOST_STEPS = 8
_LONGEST_STEP = 2.0  # in η. From further off, Newton's method diverges on the logistic loss.

# A table has these for each row of a run: m, √v and the power; the parabola's value at c, g and t;
# c and s; and the first rule to try.
_MEAN, _CAVITY_SD, _POWER, _VALUE, _SLOPE, _CURVATURE, _CENTRE, _SD, _RULE = range(0, 9 * RUN, RUN)
_table_space = scratch_space(9 * RUN)


@routine
def _limits(allowed: float, reach: float) -> Array:
    """The s up to which each rule is the first to try, for as long as that is below ``reach``."""
    widest = np.empty(_NO_RULE)
    for rule in range(_NO_RULE):
        widest[rule] = _WIDEST[rule] * math.exp(math.log(allowed / _LEAST_GAP) / _GROWTH[rule])
        if widest[rule] >= reach:
            return widest[:rule]
    return widest


@routine
def _fit_parabolas(
    link: Array, widest: Array, count: int, y: Pointer, table: Pointer, space: Pointer
) -> None:
    """Fill the table by Newton's steps towards each row's mode, from the η in ``space``."""
    for _ in range(_MOST_STEPS):
        call_link(link, count, space, y, space)
        moving = full(0.0)
        for i in range(0, count, LANES):
            eta = load(space, i, LANES)
            mean = load(table, _MEAN + i, LANES)
            cavity_sd = load(table, _CAVITY_SD + i, LANES)
            power = load(table, _POWER + i, LANES)
            slope = power * load(space, SLOPE + i, LANES)
            curvature = power * load(space, CURVATURE + i, LANES)
            variance = cavity_sd * cavity_sd
            shrinkage = 1.0 / (1.0 + variance * curvature)
            new_slope = shrinkage * (slope + curvature * (mean - eta))
            centre = mean - variance * new_slope
            step = centre - eta
            sd = cavity_sd * sqrt(shrinkage)
            value = power * load(space, LOSS + i, LANES) + 0.5 * step * (slope + new_slope)
            store(table, _VALUE + i, LANES, value)
            store(table, _SLOPE + i, LANES, new_slope)
            store(table, _CURVATURE + i, LANES, curvature)
            store(table, _CENTRE + i, LANES, centre)
            store(table, _SD + i, LANES, sd)

            # A step δ changes the curvature by a share of about δ. So the next one would change
            # the precision by a share of t s² δ, and move the centre by t s δ² / 2 sds.
            change = curvature * sd * abs(step) * (sd + abs(step))
            too_long = abs(step) > _LONGEST_STEP
            unsettled = where(too_long, 1.0, change) > 0.2
            step = where(too_long, where(step > 0.0, _LONGEST_STEP, -_LONGEST_STEP), step)
            store(space, i, LANES, where(unsettled, eta + step, eta))
            moving += where(unsettled, 1.0, 0.0)
            rule = full(0.0)
            for k in range(len(widest)):
                rule += where(sd > widest[k], 1.0, 0.0)
            store(table, _RULE + i, LANES, where(unsettled, _NO_RULE, rule))
        if total(moving) == 0:
            break


@helper
def _place_nodes(
    link: Array,
    nodes: Array,
    rows: IndexPointer,
    y: Pointer,
    table: Pointer,
    etas: Pointer,
    ys: Pointer,
) -> None:
    """For one vector of rows, put each node's vector of η in ``etas``, and their y in ``ys``."""
    centre = gather(pointer(table, _CENTRE), rows, 0)
    sd = gather(pointer(table, _SD), rows, 0)
    for k in range(len(nodes)):
        store(etas, k * LANES, LANES, centre + nodes[k] * sd)
    width = int(link[WIDTH])
    if width == 1:
        values = gather(y, rows, 0)
        for k in range(len(nodes)):
            store(ys, k * LANES, LANES, values)
    else:
        for i in range(len(nodes) * LANES):
            for j in range(width):
                ys[i * width + j] = y[rows[i % LANES] * width + j]


@routine
def _sum_nodes(
    nodes: Array,
    weights: Array,
    rows: IndexPointer,
    table: Pointer,
    space: Pointer,
    out: Array,
    start: int,
) -> Vector:
    """Put the results of one vector of rows in ``out``; return their gaps."""
    power = gather(pointer(table, _POWER), rows, 0)
    value = gather(pointer(table, _VALUE), rows, 0)
    slope = gather(pointer(table, _SLOPE), rows, 0)
    curvature = gather(pointer(table, _CURVATURE), rows, 0)
    sd = gather(pointer(table, _SD), rows, 0)
    mass = first = second = rest_first = rest_second = full(0.0)
    for k in range(len(nodes)):
        z = nodes[k]
        at = k * LANES
        move = z * sd
        rise = curvature * move
        remainder = power * load(space, LOSS + at, LANES) - value - move * (slope + 0.5 * rise)
        remainder_slope = power * load(space, SLOPE + at, LANES) - slope - rise
        remainder_curvature = power * load(space, CURVATURE + at, LANES) - curvature
        weight = weights[k] * exp(-remainder)
        store(space, at, LANES, weight)
        mass += weight
        first += weight * z
        second += weight * (z * z)
        rest_first += weight * remainder_slope
        rest_second += weight * (remainder_curvature - remainder_slope * remainder_slope)

    share = 1.0 / mass
    mean_z = first * share
    mean_rest_slope = rest_first * share
    extra_curvature = rest_second * share + mean_rest_slope * mean_rest_slope
    variance_z = 1.0 - sd * sd * extra_curvature
    cavity_sd = gather(pointer(table, _CAVITY_SD), rows, 0)
    variance = cavity_sd * cavity_sd
    shrinkage = 1.0 / (1.0 + variance * curvature)
    log_integral = 0.5 * (log(mass * mass * shrinkage) - variance * slope * slope) - value
    precision = curvature + extra_curvature / variance_z
    terms, stride = out.shape
    scatter(pointer(out, start), rows, 0, log_integral)
    scatter(pointer(out, stride + start), rows, 0, slope + shrinkage * mean_rest_slope)
    scatter(pointer(out, 2 * stride + start), rows, 0, where(precision < 0.0, 0.0, precision))
    for term in range(3, terms):
        summed = full(0.0)
        for at in range(0, len(nodes) * LANES, LANES):
            summed += load(space, at, LANES) * load(space, place_of(term) + at, LANES)
        scatter(pointer(out, term * stride + start), rows, 0, -power * share * summed)

    # The error oscillates with the bend's place among the nodes, and the two gaps are out of phase.
    # The mean's is the smaller, by about the number of nodes.
    gap = len(nodes) * abs(mean_z + sd * mean_rest_slope)
    gap += abs(second * share - mean_z * mean_z - variance_z)
    # With huge counts the loss's rounding alone makes a gap, though it hardly harms the result.
    return gap - 1e-15 * len(nodes) * (abs(value) + curvature)


@routine
def _apply_rule(
    link: Array,
    rule: Array,
    order: int,
    rows: Array,
    count: int,
    y: Pointer,
    table: Pointer,
    space: Pointer,
    out: Array,
    start: int,
    gaps: Pointer,
) -> None:
    """For the first ``count`` of ``rows``, which count from ``start``. Fills ``gaps`` too."""
    nodes = rule[0, :order]
    weights = rule[1, :order]
    ys = y_space()
    for i in range(count, count + -count % LANES):  # spare lanes repeat a row
        rows[i] = rows[0]
    at_once = RUN // (order * LANES) * LANES
    for done in range(0, count, at_once):
        end = min(done + at_once, count)
        used = 0
        for i in range(done, end, LANES):
            etas = pointer(space, used)
            _place_nodes(link, nodes, pointer(rows, i), y, table, etas, rows_from(link, ys, used))
            used += order * LANES
        evaluate(link, len(out), used, ys, space)
        for i in range(done, end, LANES):
            terms = pointer(space, (i - done) * order)
            gap = _sum_nodes(nodes, weights, pointer(rows, i), table, terms, out, start)
            store(gaps, i, LANES, gap)


@helper
def _enqueue(queues: Array, lengths: Array, rule: int, row: int) -> None:
    length = pointer(lengths, rule)
    pointer(queues, rule * RUN)[length[0]] = row
    length[0] += 1


@routine
def _larger_rule(rule: int, gap: float, allowed: float) -> int:
    """The rule to try after this one left too large a gap.

    Each gains about a digit on a smooth row. Less is counted on, so that few rows fail twice.
    """
    while rule < _NO_RULE and not gap <= allowed:
        rule += 1
        gap /= 3
    return rule


@routine
def row_error(tol: float, rows: float) -> float:
    """The error that each of so many rows may have, for a fit that is within ``tol``.

    At worst, errors in the rows' means move a coefficient by about their root sum of squares. They
    are a twentieth of the gap or less, since the variance's error is the larger.
    """
    return 3 * tol / math.sqrt(rows)


@kernel
def tilted_terms(
    link: Array,
    rules: Array,
    mean: Array,
    sd: Array,
    y: Array,
    power: Array,
    error: float,
    out: Array,
) -> None:
    """The three rows of `tilted`; then the log integral's own derivatives.

    ``error`` is what each row's tilted mean may be off in sds, and its variance as a share.
    """
    allowed = min(max(error, _LEAST_GAP), _MOST_GAP)
    widest = _limits(allowed, largest(sd))
    space = derivative_space()
    table = _table_space()
    gaps = run_space()
    queues = np.empty((_NO_RULE + 1, RUN), np.int64)  # the rows that wait for each rule
    lengths = np.empty(_NO_RULE + 1, np.int64)
    for start in range(0, len(mean), RUN):
        count = min(RUN, len(mean) - start)
        for i in range(0, count, LANES):  # spare lanes get zeros
            means = load(pointer(mean, start), i, count - i)
            store(space, i, LANES, means)
            store(table, _MEAN + i, LANES, means)
            store(table, _CAVITY_SD + i, LANES, load(pointer(sd, start), i, count - i))
            store(table, _POWER + i, LANES, load(pointer(power, start), i, count - i))
        ys = rows_from(link, y, start)
        _fit_parabolas(link, widest, count, ys, table, space)

        for rule in range(_NO_RULE + 1):
            lengths[rule] = 0
        for i in range(count):
            _enqueue(queues, lengths, int(table[_RULE + i]), i)
        for rule in range(_NO_RULE):
            waiting = lengths[rule]
            if not waiting:
                continue
            rows = queues[rule]
            order = ORDERS[rule]
            _apply_rule(link, rules[rule], order, rows, waiting, ys, table, space, out, start, gaps)
            for i in range(waiting):
                if not gaps[i] <= allowed:
                    _enqueue(queues, lengths, _larger_rule(rule, gaps[i], allowed), rows[i])
        for i in range(lengths[_NO_RULE]):
            row = start + queues[_NO_RULE, i]
            variance = sd[row] * sd[row]
            out[0, row], out[1, row], out[2, row] = tilt_wide(
                link, mean[row], variance, rows_from(link, y, row), power[row], space, out, row
            )


TILTED = Addressed(tilted_terms, HANDLE, RULES, COLUMN, COLUMN, COLUMN, COLUMN, float64, RESULTS)


def tilted(
    link: Array,
    mean: Array,
    variance: Array,
    y: Array,
    power: Array,
    by_own: bool = False,
    error: float = 0.0,
) -> Array:
    """Match a Gaussian to each row's N(η; mean, variance) × exp(-power × loss).

    An ``error``, as from `row_error`, allows fewer digits.

    Returns
    -------
    ndarray of shape (3, n)
        The log of its integral; the slope g, such that its mean is ``mean - variance × g``; and
        the precision that it has beyond ``1 / variance``. With ``by_own``, further rows have the
        log integral's derivative in each own parameter.
    """
    out = np.empty((3 + int(link[COUNT]) if by_own else 3, len(mean)))
    sd = frozen(np.sqrt(variance))
    tilted_terms(link, rules(), frozen(mean), sd, frozen(y.ravel()), frozen(power), error, out)
    return out
