"""Passes over C-order float32 or float64 rows, centred as they are read.

The design is ``[1, X - centre]``; sums over it have the intercept's entry first.
"""

from fastapprox._types import Array
from fastapprox.kernels.link import CURVATURE, RUN, SLOPE, copy, link_space, weighted_terms
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    full,
    load,
    pointer,
    prefetch,
    store,
    total,
)

_CACHED = 2048  # entries of X that are read twice while they are in the first-level cache


@helper
def _fetch(rows: Pointer, at: int) -> None:
    """Ask for two vectors' worth of entries, a cache line at a time."""
    for line in range(0, 2 * LANES, 8):
        prefetch(rows, at + line)


@helper
def dots(
    rows: Pointer, count: int, d: int, centre: Pointer, slopes: Pointer, bias: float, out: Pointer
) -> None:
    """out[i] = bias + (row i - centre) · slopes. Four rows at once hide the latency of adding."""
    body = d - d % LANES
    ahead = count * d  # the first half of the next rows is fetched here, the second in `add_rows`
    for i in range(0, count, 4):
        # Past the last row, repeat it; ``out`` has room for the spare results.
        r0 = pointer(rows, i * d)
        r1 = pointer(rows, min(i + 1, count - 1) * d)
        r2 = pointer(rows, min(i + 2, count - 1) * d)
        r3 = pointer(rows, min(i + 3, count - 1) * d)
        c = load(centre, body, d - body)
        w = load(slopes, body, d - body)
        s0 = (load(r0, body, d - body) - c) * w
        s1 = (load(r1, body, d - body) - c) * w
        s2 = (load(r2, body, d - body) - c) * w
        s3 = (load(r3, body, d - body) - c) * w
        for j in range(0, body, LANES):
            _fetch(rows, ahead + i * d // 2 + 2 * j)
            c = load(centre, j, LANES)
            w = load(slopes, j, LANES)
            s0 += (load(r0, j, LANES) - c) * w
            s1 += (load(r1, j, LANES) - c) * w
            s2 += (load(r2, j, LANES) - c) * w
            s3 += (load(r3, j, LANES) - c) * w
        out[i] = bias + total(s0)
        out[i + 1] = bias + total(s1)
        out[i + 2] = bias + total(s2)
        out[i + 3] = bias + total(s3)


@helper
def _weighted_rows(
    rows: Pointer,
    d: int,
    j: int,
    width: int,
    centre: Pointer,
    factors: tuple[float, float, float, float],
) -> Vector:
    """Σ factors[i] (row i - centre) over four rows, in ``width`` columns from the j-th."""
    c = load(centre, j, width)
    f0, f1, f2, f3 = factors
    first = f0 * (load(rows, j, width) - c) + f1 * (load(rows, d + j, width) - c)
    return first + f2 * (load(rows, 2 * d + j, width) - c) + f3 * (load(rows, 3 * d + j, width) - c)


@helper
def add_rows(
    rows: Pointer, count: int, d: int, centre: Pointer, factors: Pointer, out: Pointer
) -> None:
    """Out += Σ factors[i] (row i - centre), while the second half of the next rows is fetched."""
    ahead = count * d + count * d // 2
    whole = count - count % 4
    body = d - d % LANES
    rest = load(out, body, d - body)  # stays in a register, since a masked store is slow
    for i in range(0, whole, 4):
        r = pointer(rows, i * d)
        four = (factors[i], factors[i + 1], factors[i + 2], factors[i + 3])
        for j in range(0, body, LANES):
            _fetch(rows, ahead + i * d // 2 + 2 * j)
            store(out, j, LANES, load(out, j, LANES) + _weighted_rows(r, d, j, LANES, centre, four))
        if body < d:
            _fetch(rows, ahead + i * d // 2 + 2 * body)
            rest += _weighted_rows(r, d, body, d - body, centre, four)
    store(out, body, d - body, rest)
    for i in range(whole, count):
        for j in range(d):
            out[j] += factors[i] * (rows[i * d + j] - centre[j])


@helper
def run_length(d: int) -> int:
    """How many rows stay in the first-level cache together."""
    return max(8, min(RUN, _CACHED // max(d, 1) // 8 * 8))


@kernel
def loss_gradient(
    X: Array,
    centre: Array,
    bias: float,
    slopes: Array,
    link: Array,
    y: Array,
    weights: Array,
    offset: Array,
    gradient: Array,
    curvature: Array,
) -> float:
    """Return the loss, add to ``gradient``, and fill ``curvature`` unless it is empty."""
    n, d = X.shape
    space = link_space()
    run = run_length(d)
    loss = 0.0
    for start in range(0, n, run):
        rows = pointer(X, start * d)
        count = min(run, n - start)
        dots(rows, count, d, pointer(centre, 0), pointer(slopes, 0), bias, space)
        run_loss, slope = weighted_terms(link, start, count, y, weights, offset, space)
        loss += run_loss
        gradient[0] += slope
        add_rows(rows, count, d, pointer(centre, 0), pointer(space, SLOPE), pointer(gradient, 1))
        if curvature.size:
            copy(pointer(space, CURVATURE), pointer(curvature, start), count)
    return loss


@kernel
def times(X: Array, centre: Array, bias: float, slopes: Array, out: Array) -> None:
    """Fill ``out`` with the design times one vector."""
    n, d = X.shape
    space = link_space()
    run = run_length(d)
    for start in range(0, n, run):
        count = min(run, n - start)
        dots(pointer(X, start * d), count, d, pointer(centre, 0), pointer(slopes, 0), bias, space)
        copy(space, pointer(out, start), count)


@kernel
def transpose_times(X: Array, centre: Array, factors: Array, out: Array) -> None:
    """Add the design's transpose times one vector to ``out``."""
    n, d = X.shape
    run = run_length(d)
    for start in range(0, n, run):
        count = min(run, n - start)
        here = pointer(factors, start)
        summed = full(0.0)
        for i in range(0, count, LANES):
            summed += load(here, i, count - i)
        out[0] += total(summed)
        add_rows(pointer(X, start * d), count, d, pointer(centre, 0), here, pointer(out, 1))


@kernel
def design(X: Array, centre: Array, factors: Array, out: Array) -> None:
    """Put the design in the corner of ``out``, each row times its factor if there are any."""
    n, d = X.shape
    for i in range(n):
        factor = factors[i] if factors.size else 1.0
        row = pointer(X, i * d)
        target = pointer(out, i * out.shape[1] + 1)
        out[i, 0] = factor
        for step in range(0, d, LANES):
            j = max(min(step, d - LANES), 0)  # the last vector overlaps, and so needs no mask
            prefetch(row, j + _CACHED // 4)
            value = load(row, j, d - j) - load(pointer(centre, 0), j, d - j)
            store(target, j, d - j, factor * value)


@kernel
def transpose(columns: Array, out: Array) -> None:
    """Copy a matrix that is stored by columns to C order, eight streams at a time."""
    n, d = columns.shape
    for first in range(0, d - d % 8, 8):
        for i in range(n):
            for j in range(8):
                out[i, first + j] = columns[i, first + j]
    for i in range(n):
        for j in range(d - d % 8, d):
            out[i, j] = columns[i, j]
