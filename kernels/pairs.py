"""The loss of dense rows at antithetic pairs of draws, mean ± offset.

A pair shares one product with the rows, which moves each linear predictor by ±x from its value at
the mean. So the loss splits into parts that are even and odd in x, and two things save time:

- Only x is multiplied out in float32, so its rounding is relative to the spread of the draws.
- With many rows x is small. Where |x| ≤ 1/2, a row's loss is read from the polynomial of degree 8
  that matches it and two derivatives at 0 and ±1/2: three calls of the link serve every draw. The
  links are analytic for |Im η| < 2.8, which keeps the error near 1e-7 of the row's quadratic term.
"""

from typing import NamedTuple

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.dense import transpose_times
from fastapprox.kernels.draws import GROUP, ROWS, Terms, grouped, ungrouped, zeros_for
from fastapprox.kernels.link import (
    CURVATURE,
    LOSS,
    SLOPE,
    WIDTH,
    call_link,
    copy,
    link_space,
    repeat_row,
    rows_from,
    y_space,
)
from fastapprox.kernels.runtime.jit import frozen, kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    full,
    load,
    pointer,
    prefetch,
    scratch_space,
    store,
    total,
    where,
)
from fastapprox.kernels.tiles import add_transposed, multiply

_NODE = 0.5  # the polynomial matches the loss at 0 and at plus and minus this
# The most that a row's terms may exceed their sum, in mean square, for float32 to serve: its
# rounding then stays under 1e-5 of the spread of a linear predictor.
_MOST_CANCELLATION = 2.0**14
_TINY = 1e-30  # smaller slopes would make slow subnormal numbers in float32
_AHEAD = 1024  # entries of X between asking for a cache line and using it
_series_space = scratch_space(9 * ROWS)


def _hermite(*powers: int) -> Array:
    """From a value and two derivatives at the node, to the coefficients of these powers."""
    k = np.array(powers)
    return np.linalg.inv([_NODE**k, k * _NODE ** (k - 1), k * (k - 1) * _NODE ** (k - 2)])


_ODD = _hermite(3, 5, 7)
_EVEN = _hermite(4, 6, 8)


@helper
def _pack(
    row: Pointer, d: int, centre: Pointer, mean: Pointer, scale: Pointer, out: Pointer
) -> tuple[float, float]:
    """Write a row of the design times ``scale``; return its linear predictor and its square."""
    eta = full(0.0)
    square = full(0.0)
    for j in range(0, d, LANES):
        prefetch(row, j + _AHEAD)
        value = load(row, j, d - j) - load(centre, j, d - j)
        eta += value * load(mean, j + 1, LANES)
        value *= load(scale, j + 1, LANES)
        square += value * value
        store(out, j + 1, LANES, value)
    out[0] = scale[0]
    return mean[0] + total(eta), scale[0] ** 2 + total(square)


@helper
def _both_sides(space: Pointer, at: int, apart: int) -> tuple[Vector, Vector]:
    """Half the sum and half the difference of two of the link's results."""
    above = load(space, at, LANES)
    below = load(space, at + apart, LANES)
    return 0.5 * (above + below), 0.5 * (above - below)


@helper
def _fit_series(link: Array, eta: Array, y: Pointer, rows: int, series: Pointer) -> None:
    """Put the coefficient of x ** k for row i at ``k * ROWS + i``."""
    space = link_space()
    ys = y_space()
    for i in range(0, ROWS, LANES):
        for side, step in enumerate((0.0, _NODE, -_NODE)):
            store(space, side * ROWS + i, LANES, load(pointer(eta, 0), i, LANES) + step)
    for side in range(3):
        target = rows_from(link, ys, side * ROWS)
        if rows < ROWS:  # the spare rows need valid values too
            repeat_row(link, y, target, ROWS)
        copy(y, target, rows * int(link[WIDTH]))
    call_link(link, 3 * ROWS, space, ys, space)
    for i in range(0, rows, LANES):
        c0 = load(space, LOSS + i, LANES)
        c1 = load(space, SLOPE + i, LANES)
        c2 = 0.5 * load(space, CURVATURE + i, LANES)
        even, odd = _both_sides(space, LOSS + ROWS + i, ROWS)
        odd_slope, even_slope = _both_sides(space, SLOPE + ROWS + i, ROWS)
        even_curvature, odd_curvature = _both_sides(space, CURVATURE + ROWS + i, ROWS)
        # What the terms up to x² leave of the value and two derivatives at the node.
        a = odd - c1 * _NODE
        b = odd_slope - c1
        c = odd_curvature
        e = even - c0 - c2 * _NODE**2
        f = even_slope - c2 * (2 * _NODE)
        g = even_curvature - 2.0 * c2
        for k, low in enumerate((c0, c1, c2)):
            store(series, k * ROWS + i, LANES, low)
            of_odd_power = _ODD[k, 0] * a + _ODD[k, 1] * b + _ODD[k, 2] * c
            store(series, (3 + 2 * k) * ROWS + i, LANES, of_odd_power)
            of_even_power = _EVEN[k, 0] * e + _EVEN[k, 1] * f + _EVEN[k, 2] * g
            store(series, (4 + 2 * k) * ROWS + i, LANES, of_even_power)


@helper
def _is_near(line: Pointer, count: int) -> bool:
    beyond = full(0.0)
    for j in range(0, count, LANES):
        beyond = where(abs(load(line, j, LANES)) > _NODE, 1.0, beyond)
    return total(beyond) == 0


@helper
def _add(out: Pointer, at: int, value: Vector) -> None:
    store(out, at, LANES, load(out, at, LANES) + value)


@helper
def _by_series(
    series: Pointer, weight: float, line: Pointer, count: int, losses: Pointer
) -> Vector:
    """Add a row's even and odd changes of loss, and overwrite x with the odd change of slope.

    Returns the even changes of slope, summed lane by lane.
    """
    c1 = weight * series[ROWS]
    c2 = weight * series[2 * ROWS]
    c3 = weight * series[3 * ROWS]
    c4 = weight * series[4 * ROWS]
    c5 = weight * series[5 * ROWS]
    c6 = weight * series[6 * ROWS]
    c7 = weight * series[7 * ROWS]
    c8 = weight * series[8 * ROWS]
    summed = full(0.0)
    factor = 2.0 if abs(c2) > _TINY else 0.0
    for j in range(0, count, LANES):
        x = load(line, j, LANES)
        s = x * x
        # Horner's rule, with each polynomial's derivative in s beside it.
        e3 = c6 + s * c8
        e2 = c4 + s * e3
        e1 = c2 + s * e2
        o2 = c5 + s * c7
        o1 = c3 + s * o2
        _add(losses, j, s * e1)
        _add(losses, GROUP + j, x * (c1 + s * o1))
        store(line, j, LANES, factor * x * (e1 + s * (e2 + s * (e3 + s * c8))))
        summed += s * (3.0 * o1 + (s + s) * (o2 + s * c7))
    return summed


@helper
def _by_link(
    link: Array,
    eta: float,
    y: Pointer,
    series: Pointer,
    weight: float,
    line: Pointer,
    count: int,
    losses: Pointer,
) -> Vector:
    """As `_by_series`, for a row that the draws move too far."""
    space = link_space()
    ys = y_space()
    width = count + -count % LANES  # rounded up to whole vectors
    summed = full(0.0)
    for j in range(0, count, LANES):
        for at, sign in ((j, 1.0), (width + j, -1.0)):
            store(space, at, LANES, eta + sign * load(line, j, LANES))
    repeat_row(link, y, ys, 2 * width)
    call_link(link, 2 * width, space, ys, space)
    for j in range(0, count, LANES):
        even, odd = _both_sides(space, LOSS + j, width)
        _add(losses, j, weight * (even - series[0]))
        _add(losses, GROUP + j, weight * odd)
        even, odd = _both_sides(space, SLOPE + j, width)
        store(line, j, LANES, where(abs(weight * odd) < _TINY, 0.0, weight * odd))
        summed += weight * (even - series[ROWS])
    return summed


@kernel
def _accumulate(
    X: Array,
    centre: Array,
    data: Terms,
    mean: Array,
    scale: Array,
    pairs: int,
    points: Array,
    packed: Array,
    moves: Array,
    losses: Array,
    mean_gradient: Array,
    sums: Array,
) -> tuple[float, float]:
    """Returns the loss at the mean, and what the even losses would be with no cancellation."""
    link, y, weights, offset = data
    n, d = X.shape
    stride = packed.shape[1]
    series = _series_space()
    eta = np.zeros(ROWS)
    squares = np.zeros(ROWS)
    slopes = np.zeros(ROWS)
    vectors = pointer(centre, 0), pointer(mean, 0), pointer(scale, 0)
    central = uncancelled = 0.0
    for start in range(0, n, ROWS):
        rows = min(ROWS, n - start)
        for i in range(rows):
            row = pointer(X, (start + i) * d)
            out = pointer(packed, i * stride)
            eta[i], squares[i] = _pack(row, d, vectors[0], vectors[1], vectors[2], out)
            eta[i] += offset[start + i] if offset.size else 0.0
        _fit_series(link, eta, rows_from(link, y, start), rows, series)
        slopes[:] = 0
        for group in range(len(points)):
            count = min(GROUP, pairs - group * GROUP)
            totals = pointer(losses, 2 * group * GROUP)
            multiply(packed, points[group], moves, rows, d + 1, count)
            for i in range(rows):
                line = pointer(moves, i * stride)
                own = pointer(series, i)
                weight = weights[start + i] if weights.size else 1.0
                if not weight > 0:  # it counts for nothing, even if its loss overflows
                    moves[i] = 0
                    continue
                if _is_near(line, count) and abs(own[8 * ROWS]) < np.inf:
                    summed = _by_series(own, weight, line, count, totals)
                else:
                    values = rows_from(link, y, start + i)
                    summed = _by_link(link, eta[i], values, own, weight, line, count, totals)
                slopes[i] += total(summed) / pairs
                if group == 0:
                    slopes[i] += weight * own[ROWS]
                    central += weight * own[0]
                    uncancelled += weight * abs(own[2 * ROWS]) * squares[i]
            if sums.size:
                add_transposed(packed, moves, sums[group], d + 1, rows, count)
        if sums.size:
            transpose_times(X[start : start + rows], centre, slopes[:rows], mean_gradient)
    return central, uncancelled


class Pairs(NamedTuple):
    """A loss at mean ± each of k offsets.

    Attributes
    ----------
    losses : ndarray of shape (2, k)
    mean_gradient : ndarray of shape (dim,)
        The average over all the draws.
    odd_gradients : ndarray of shape (dim, k)
        Half the difference within each pair.
    """

    losses: Array
    mean_gradient: Array
    odd_gradients: Array


def at_pairs(
    X: Array,
    centre: Array,
    mean: Array,
    offsets: Array,
    terms: Terms,
    gradient: bool,
    single: bool = True,
) -> Pairs:
    """``mean`` is (d + 1,) and ``offsets`` (d + 1, k). Gradients are zero unless asked for.

    With ``single``, products are in float32 unless cancellation or overflow forbids it.
    """
    size, pairs = offsets.shape
    # Scaled columns keep float32 within its range, whatever the units.
    scale = np.maximum(np.abs(offsets).max(1), 1e-300)
    vectors = [frozen(np.concatenate([v, np.zeros(LANES)])) for v in (mean, scale)]
    for dtype in (np.float32, np.float64) if single else (np.float64,):
        points = grouped(np.vstack([offsets / scale[:, None], np.zeros((LANES, pairs))]), dtype)
        sums = zeros_for((len(points) if gradient else 0, *points.shape[1:]))
        packed, moves = zeros_for((2, ROWS, points.shape[2]), dtype)
        losses = np.zeros((len(points), 2, GROUP))
        mean_gradient = np.zeros(size)
        central, uncancelled = _accumulate(
            X, centre, terms, *vectors, pairs, points, packed, moves, losses, mean_gradient, sums
        )
        even, odd = ungrouped(losses, (2, pairs))
        if uncancelled <= _MOST_CANCELLATION * even.mean() and np.isfinite(sums).all():
            break
    with np.errstate(invalid="ignore"):  # where one of a pair overflows, the other is lost too
        both = np.where(even < np.inf, even + [[1], [-1]] * odd + central, np.inf)
    odd_gradients = ungrouped(sums, offsets.shape) / scale[:, None] if gradient else 0 * offsets
    return Pairs(both, mean_gradient, odd_gradients)
