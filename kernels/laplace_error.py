"""The error of Laplace's method on dense rows under a dense covariance, in one call.

`fastapprox.glm.diagnosing.laplace_error` has the mathematics, and serves all other cases.
``whitener`` is a triangular W with Σ = Wᵀ W, so that a row's variance is the squared length of W z.
"""

import math

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.link import THIRD, WIDTH, call_derivatives, derivative_space, y_space
from fastapprox.kernels.runtime.jit import kernel, portable
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import (
    LANES,
    Pointer,
    Vector,
    full,
    load,
    pointer,
    scratch_space,
    store,
    total,
)

_LEAST_SAMPLE = 120  # rows
_LEAST_ENTRIES = 1300  # so that a sample is large where few columns show its noise
LEAST_STRIDE = 4
MOST_STRIDE = 64
_NOISE_SHARE = 0.3
_BATCH = 4 * LANES  # rows that are held by columns; four sums at once hide the latency of adding
_batch_space = scratch_space(_BATCH)


@portable
def is_settled(error: float, noise: float, limit: float) -> bool:
    """Whether a random estimate is clearly under the limit, or is over it and precise."""
    if error > limit:
        return noise < min(_NOISE_SHARE * error, error - limit)
    return error + 2 * noise < limit


@helper
def _choose_rows(
    X: Array, centre: Array, suspects: Array, least: Array, stride: int, chosen: Array, signs: Array
) -> int:
    """Choose a row at random from each run of ``stride``, and return how many were chosen.

    Its sign says which half of the sample it is in. A row that is further than ``least`` from the
    centre in one of the ``suspects`` is always chosen, with a sign of zero.
    """
    n = len(X)
    count = 0
    state = 1
    for run in range((n + stride - 1) // stride):
        # A linear congruential generator of 31 bits. Its top 16 choose the row.
        state = (state * 1103515245 + 12345) & 0x7FFFFFFF
        drawn = run * stride + (((state >> 15) * stride) >> 16)
        first = run * stride if len(suspects) else drawn
        last = (run + 1) * stride if len(suspects) else drawn + 1
        for i in range(first, min(last, n)):
            extreme = False
            if 4 * len(suspects) > X.shape[1]:  # all columns, by vector instructions
                for j in range(X.shape[1]):
                    extreme |= abs(X[i, j] - centre[j]) > least[j]
            else:
                for j in suspects:
                    extreme |= abs(X[i, j] - centre[j]) > least[j]
            if extreme or i == drawn:
                chosen[count] = i
                signs[count] = 0 if extreme else 1 - 2 * (run % 2)  # +1 and -1 in turn
                count += 1
    return count


@helper
def _products(
    weights: Pointer, columns: Pointer, first: int, last: int
) -> tuple[Vector, Vector, Vector, Vector]:
    """Σ weights[k] columns[k] over a range of k, for a batch of rows."""
    a = b = c = d = full(0.0)
    for k in range(first, last):
        weight = weights[k]
        a += weight * load(columns, k * _BATCH, LANES)
        b += weight * load(columns, k * _BATCH + LANES, LANES)
        c += weight * load(columns, k * _BATCH + 2 * LANES, LANES)
        d += weight * load(columns, k * _BATCH + 3 * LANES, LANES)
    return a, b, c, d


@helper
def _store_batch(target: Pointer, parts: tuple[Vector, Vector, Vector, Vector]) -> None:
    for k in range(4):
        store(target, k * LANES, LANES, parts[k])


@helper
def _row_variances(whitener: Array, lower: bool, columns: Pointer, out: Pointer) -> None:
    p = len(whitener)
    a = b = c = d = full(0.0)
    for j in range(p):
        first = 0 if lower else j
        last = j + 1 if lower else p
        white = _products(pointer(whitener, j * p), columns, first, last)
        a += white[0] * white[0]
        b += white[1] * white[1]
        c += white[2] * white[2]
        d += white[3] * white[3]
    _store_batch(out, (a, b, c, d))


@helper
def _add_products(columns: Pointer, p: int, factors: Pointer, sums: Pointer) -> None:
    """Add each column times ``factors`` to its own vector of ``sums``."""
    for j in range(p):
        added = load(sums, j * LANES, LANES)
        for i in range(0, _BATCH, LANES):
            added += load(factors, i, LANES) * load(columns, j * _BATCH + i, LANES)
        store(sums, j * LANES, LANES, added)


@helper
def _sum_gradients(
    rows: tuple[Array, Array],
    link: Array,
    data: tuple[Array, Array, Array],
    gaussian: tuple[Array, Array, bool],
    sample: tuple[Array, Array, int],
    out: Array,
) -> None:
    """Put ½ Zᵀ (third derivative × variance) in ``out[0]``, and its noise in ``out[1]``."""
    X, centre = rows
    y, weights, offset = data
    theta, whitener, lower = gaussian
    chosen, signs, stride = sample
    p = len(theta)
    d = X.shape[1]
    width = int(link[WIDTH])
    batch = np.ones(p * _BATCH)  # an intercept's column stays so
    sums = np.zeros(2 * p * LANES)
    columns = pointer(batch, 0)
    slopes = pointer(batch, (p - d) * _BATCH)
    entries = pointer(X, 0)
    values = pointer(y, 0)
    space = derivative_space()
    responses = y_space()
    terms = _batch_space()
    noises = _batch_space()
    for start in range(0, len(chosen), _BATCH):
        count = min(_BATCH, len(chosen) - start)
        taken = pointer(chosen, start)
        for j in range(d):
            middle = centre[j]
            for i in range(count):
                slopes[j * _BATCH + i] = entries[taken[i] * d + j] - middle
        for j in range(width):
            for i in range(count):
                responses[i * width + j] = values[taken[i] * width + j]
        _store_batch(space, _products(pointer(theta, 0), columns, 0, p))
        if offset.size:
            for i in range(count):
                space[i] += offset[taken[i]]
        call_derivatives(link, count, space, responses, space)
        _row_variances(whitener, lower, columns, terms)
        for i in range(count):
            weight = weights[taken[i]] if weights.size else 1.0
            # A row of no weight counts for nothing, even if its loss overflowed.
            term = weight * space[THIRD + i] * terms[i] / 2 if weight > 0 else 0.0
            sign = signs[start + i]
            terms[i] = term * stride if sign else term
            noises[i] = term * stride * sign
        for i in range(count, _BATCH):
            terms[i] = 0.0
            noises[i] = 0.0
        _add_products(columns, p, terms, pointer(sums, 0))
        if stride > 1:
            _add_products(columns, p, noises, pointer(sums, p * LANES))
    for j in range(p):
        out[0, j] = total(load(pointer(sums, 0), j * LANES, LANES))
        out[1, j] = total(load(pointer(sums, 0), (p + j) * LANES, LANES))


@helper
def _sizes(gradient: Array, whitener: Array, centre: Array, sd: Array, out: Array) -> None:
    """The shift Σ g in sds: of each coefficient, of the reported intercept, and typically."""
    p = len(gradient)
    d = len(centre)
    out.fill(0)
    intercept_variance = 0.0
    for j in range(p):
        white = 0.0
        for k in range(p):
            white += whitener[j, k] * gradient[k]
        for k in range(p):
            out[k] += whitener[j, k] * white
        out[p + 1] += white * white
        if p > d:
            contrast = whitener[j, 0]
            for k in range(d):
                contrast -= whitener[j, k + 1] * centre[k]
            out[p] += contrast * white
            intercept_variance += contrast * contrast
    for k in range(p):
        out[k] = abs(out[k]) / sd[k]
    if p > d:
        out[p] = abs(out[p]) / math.sqrt(intercept_variance)
    out[p + 1] = math.sqrt(out[p + 1] / p)


@helper
def _largest(values: Array) -> tuple[float, int]:
    """The last of the largest values, and its position; NaN counts as infinite."""
    at = 0
    for k in range(len(values)):
        if math.isnan(values[k]):
            return math.inf, len(values) - 1
        if values[k] >= values[at]:
            at = k
    return values[at], at


@kernel
def estimate(
    rows: tuple[Array, Array],
    link: Array,
    data: tuple[Array, Array, Array],
    gaussian: tuple[Array, Array, bool],
    extent: Array,
    limit: float,
    most_rows: int,
) -> tuple[float, int]:
    """The error from ever larger samples, and the position in `_sizes` at which it is largest.

    The error is NaN if no sample of at most ``most_rows`` settles it.
    """
    X, centre = rows
    whitener = gaussian[1]
    n, d = X.shape
    p = len(whitener)
    sd = np.zeros(p)
    for j in range(p):
        for k in range(p):
            sd[k] += whitener[j, k] ** 2
    # A sample would miss the few rows that inform some column, so all of those are taken.
    suspects = np.empty(d, np.int64)
    least = np.full(d, np.inf)
    suspect_count = 0
    for k in range(p):
        sd[k] = math.sqrt(sd[k])
        if k >= p - d and extent[k] * sd[k] > limit:
            suspects[suspect_count] = k - (p - d)
            least[k - (p - d)] = limit / sd[k]
            suspect_count += 1

    chosen = np.empty(n, np.int64)
    signs = np.empty(n, np.int8)
    gradients = np.empty((2, p))
    sizes = np.empty(p + 2)
    stride = min(n // max(_LEAST_SAMPLE, _LEAST_ENTRIES // p), MOST_STRIDE)
    # To find those rows takes a pass, which is not needed if the others already pass the limit.
    suspects_used = 0
    while True:
        if stride < LEAST_STRIDE:
            stride = 1
            suspects_used = 0
        count = _choose_rows(X, centre, suspects[:suspects_used], least, stride, chosen, signs)
        if count > most_rows:
            return math.nan, 0
        _sum_gradients(rows, link, data, gaussian, (chosen[:count], signs, stride), gradients)
        _sizes(gradients[1], whitener, centre, sd, sizes)
        noise = _largest(sizes)[0]
        _sizes(gradients[0], whitener, centre, sd, sizes)
        error, at = _largest(sizes)
        settled = is_settled(error, noise, limit)
        if stride == 1 or (settled and (error > limit or suspects_used == suspect_count)):
            return error, at
        if suspects_used < suspect_count and error < limit + noise:
            suspects_used = suspect_count
        else:
            stride //= 4
