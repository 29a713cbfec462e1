"""Weighted column statistics in one pass.

Sums are taken about a value from the column itself, so a large mean costs no accuracy. A NaN or an
infinity spoils its column's sums, which is how it is found.
"""

from fastapprox._types import Array
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import (
    LANES,
    Pointer,
    load,
    pointer,
    prefetch,
    store,
    total,
    where,
)

# What is kept for each column. VARIED is 1 once it has shown three different values.
ORIGIN, FIRST, SECOND, LOW, HIGH, VARIED, NONZERO = range(7)
FIELDS = 8  # padded to a cache line
_AHEAD = 24  # entries between asking for a column's cache line and using it
_CACHED = 2048  # entries of X in a run of rows, which stays in cache while its columns are summed


@helper
def _add_run(
    column: Pointer,
    d: int,
    left: int,
    weights: Array,
    rows: tuple[int, int],
    ahead: Pointer,
    at: Pointer,
    general: bool,
) -> None:
    """Add a range of rows of ``left`` columns. Unless ``general``, weights and VARIED are all 1."""
    origin = load(at, ORIGIN * d, left)
    nonzero = load(at, NONZERO * d, left)
    first = load(at, FIRST * d, left)
    second = load(at, SECOND * d, left)
    low = load(at, LOW * d, left)
    high = load(at, HIGH * d, left)
    varied = load(at, VARIED * d, left)
    for i in range(*rows):
        prefetch(ahead, (i - rows[0]) * left)
        weight = weights[i] if general and weights.size else 1.0
        x = load(column, i * d, left)
        weighted = weight * (x - origin)
        first += weighted
        second += weighted * (x - origin)
        if weight > 0:
            if general:
                varied = where((x != low) & (x != high) & (low != high), 1.0, varied)
            low = where(x < low, x, low)
            high = where(x > high, x, high)
            nonzero += where(x != 0.0, weight, 0.0)
    store(at, FIRST * d, left, first)
    store(at, SECOND * d, left, second)
    store(at, LOW * d, left, low)
    store(at, HIGH * d, left, high)
    store(at, VARIED * d, left, varied)
    store(at, NONZERO * d, left, nonzero)


@kernel
def weigh(weights: Array) -> tuple[int, float, int]:
    """How many weights are positive, their sum, and the place of the largest."""
    count = 0
    summed = 0.0
    heaviest = 0
    largest = 0.0
    for i in range(weights.size):
        summed += weights[i]
        if weights[i] > 0:
            count += 1
        if weights[i] > largest:
            largest = weights[i]
            heaviest = i
    return count, summed, heaviest


@kernel
def begin(X: Array, row: int, out: Array) -> None:
    """Set ORIGIN, LOW and HIGH to a row's values."""
    for j in range(X.shape[1]):
        out[ORIGIN, j] = out[LOW, j] = out[HIGH, j] = X[row, j]


@kernel
def dense_statistics(X: Array, weights: Array, out: Array) -> None:
    """Update ``out`` (FIELDS, d), whose ORIGIN, LOW and HIGH start at a row of positive weight."""
    n, d = X.shape
    run = max(8, _CACHED // max(d, 1))
    for start in range(0, n, run):
        stop = min(start + run, n)
        ahead = pointer(X, stop * d)
        for j in range(0, d, LANES):
            left = min(d - j, LANES)
            at = pointer(out, j)
            column = pointer(X, j)
            # Continuous columns have varied within one run, and then need half the instructions.
            if weights.size or total(load(at, VARIED * d, left)) < left:
                _add_run(column, d, left, weights, (start, stop), ahead, at, True)
            else:
                _add_run(column, d, left, weights, (start, stop), ahead, at, False)
            ahead = pointer(ahead, (stop - start) * left)


@kernel
def sparse_statistics(
    starts: Array, columns: Array, values: Array, weights: Array, out: Array
) -> None:
    """Update ``out`` (d, FIELDS), which starts at zero, with the non-zero entries alone.

    Its last field counts them.
    """
    last = starts[-1] - 1
    for i in range(starts.size - 1):
        weight = weights[i] if weights.size else 1.0
        for entry in range(starts[i], starts[i + 1]):
            # Many columns outgrow the cache, and the branches below would wait for each miss.
            ahead = pointer(out, columns[min(entry + _AHEAD, last)] * FIELDS)
            prefetch(ahead, 0)
            prefetch(ahead, FIELDS - 1)
            x = values[entry]
            at = pointer(out, columns[entry] * FIELDS)
            if weight == 0 or x == 0:
                at[FIRST] += 0 * x  # NaN, unless x is finite
                continue
            if at[NONZERO] == 0:
                at[ORIGIN] = at[LOW] = at[HIGH] = x
            elif x != at[LOW] and x != at[HIGH]:
                if at[LOW] != at[HIGH]:
                    at[VARIED] = 1.0
                at[LOW] = min(x, at[LOW])
                at[HIGH] = max(x, at[HIGH])
            at[FIRST] += weight * (x - at[ORIGIN])
            at[SECOND] += weight * (x - at[ORIGIN]) ** 2
            at[NONZERO] += weight
            at[FIELDS - 1] += 1
