"""A table of column statistics: how it is finished and merged, and what follows from it.

Each is one loop, where NumPy's dozen calls would be most of the cost of a small model.
"""

import math

from fastapprox._types import Array
from fastapprox.kernels import statistics as raw
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper

# The table's rows. SQUARES are about the mean, and VARIED is 1 for three or more values.
MEAN, SQUARES, LOW, HIGH, VARIED, NONZERO = range(6)
FIELDS = 6
FAR = 10  # a mean this many sds from zero is subtracted before any product is taken

Column = tuple[float, float, float, float, float, float]


@helper
def _column(table: Array, j: int) -> Column:
    return table[0, j], table[1, j], table[2, j], table[3, j], table[4, j], table[5, j]


@helper
def _store(column: Column, table: Array, j: int) -> None:
    table[0, j], table[1, j], table[2, j], table[3, j], table[4, j], table[5, j] = column


@helper
def _finished(sums: Array, weight: float) -> Column:
    """From one column's raw sums, over rows of this weight."""
    low = sums[raw.LOW]
    high = sums[raw.HIGH]
    if not weight > 0:
        weight = 1.0
        low = math.inf
        high = -math.inf
    offset = sums[raw.FIRST] / weight
    squares = sums[raw.SECOND] - offset * sums[raw.FIRST]
    if squares < 0:
        squares = 0.0
    return sums[raw.ORIGIN] + offset, squares, low, high, sums[raw.VARIED], sums[raw.NONZERO]


@helper
def _merged(first: Column, first_weight: float, second: Column, second_weight: float) -> Column:
    """Chan, Golub and LeVeque's update. A NaN survives it even in rows of no weight."""
    share = second_weight / (first_weight + second_weight) if second_weight > 0 else 0.0
    gap = second[MEAN] - first[MEAN]
    # 0 × gap keeps a NaN from the first set.
    mean = second[MEAN] + 0 * gap if share == 1 else first[MEAN] + share * gap
    squares = first[SQUARES] + second[SQUARES] + gap * (gap * share * first_weight)
    low = first[LOW] if first[LOW] < second[LOW] else second[LOW]
    high = first[HIGH] if first[HIGH] > second[HIGH] else second[HIGH]
    varied = first[VARIED] or second[VARIED]
    for value in (first[LOW], first[HIGH], second[LOW], second[HIGH]):
        if low < value < high:
            varied = 1.0
    return mean, squares, low, high, varied, first[NONZERO] + second[NONZERO]


@kernel
def finish_dense(sums: Array, weight: float, places: Array, table: Array) -> None:
    """Fill the table from the sums of `dense_statistics`; at ``places``, if there are any."""
    for j in range(sums.shape[1]):
        _store(_finished(sums[:, j], weight), table, places[j] if places.size else j)


@kernel
def finish_sparse(sums: Array, rows: int, weight: float, table: Array) -> None:
    """Fill a table of zeros from the sums of `sparse_statistics`, and the entries not stored."""
    for j in range(len(sums)):
        stored = sums[j, raw.FIELDS - 1]
        if stored == 0 and sums[j, raw.FIRST] == 0 and weight > 0:
            continue  # often most columns, whose memory is then never touched
        stored_weight = sums[j, raw.NONZERO]
        unstored_weight = weight - stored_weight
        zeros = 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
        if stored >= rows or not unstored_weight > 0:
            unstored_weight = 0.0
            zeros = 0.0, 0.0, math.inf, -math.inf, 0.0, 0.0
        entries = _finished(sums[j], stored_weight)
        _store(_merged(entries, stored_weight, zeros, unstored_weight), table, j)


@kernel
def merge(
    first: Array, first_weight: float, second: Array, second_weight: float, out: Array
) -> None:
    """The table of two sets of rows together."""
    for j in range(out.shape[1]):
        _store(_merged(_column(first, j), first_weight, _column(second, j), second_weight), out, j)


@kernel
def scales(table: Array, weight: float, out: Array) -> None:
    """A typical step in each column."""
    for j in range(len(out)):
        mean, squares, low, high, varied, nonzero = _column(table, j)
        if not high > low:
            out[j] = 1.0
        elif not varied:
            out[j] = (high - low) / 2
        else:
            out[j] = math.sqrt(squares / weight)
            if nonzero < weight / 2:
                mean_square = (squares + weight * mean * mean) / nonzero
                out[j] = max(out[j], math.sqrt(mean_square) / 2)


@kernel
def survey(table: Array) -> tuple[int, int, int]:
    """The first column that float64 cannot square, or -1; and how many are constant, and zero."""
    constant = 0
    zero = 0
    for j in range(table.shape[1]):
        mean, squares, low, high, _, _ = _column(table, j)
        span = high - low
        if not (squares < 1e280 and abs(mean) < 1e140 and (span > 1e-140 or span == 0)):
            return j, constant, zero
        if span == 0:
            constant += 1
            if mean == 0:
                zero += 1
    return -1, constant, zero


@kernel
def centres(
    table: Array,
    weight: float,
    count: int,
    beside_codes: bool,
    centre: Array,
    far: Array,
    extent: Array,
) -> None:
    """Centre the first ``count`` columns, and find each one's largest distance from its centre.

    ``centre`` and ``far`` start at zero. A centre is the mean, unless it is to be ``beside_codes``
    and one extreme value dwarfs the spread of all the others. That is usually a code for a missing
    value. A fit can leave its rows no curvature, and the mean is then so far from the rest that the
    column looks collinear with the intercept. Such a column all but attains the two-point bound,
    variance ≤ (high - mean) (mean - low).
    """
    for j in range(len(extent)):
        mean, squares, low, high, varied, _ = _column(table, j)
        if j < count and (low != 0 or high != 0):
            above = high - mean
            below = mean - low
            centre[j] = mean
            if beside_codes and varied and squares > 0.999 * weight * above * below:
                centre[j] = low if below < above else high
            far[j] = abs(centre[j]) > FAR * math.sqrt(squares / weight)
        extent[j] = max(high - centre[j], centre[j] - low)
