"""Passes over CSR rows with sorted, unique, unsigned column indices and int64 row starts.

The design is ``[1, X]``; sums over it have the intercept's entry first. Centring is the caller's.
"""

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.dense import add_rows, dots, run_length
from fastapprox.kernels.link import CURVATURE, RUN, SLOPE, copy, link_space, weighted_terms
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import (
    LANES,
    IndexPointer,
    Pointer,
    full,
    load,
    pointer,
    prefetch,
    scratch_space,
    store,
    total,
)

_CACHED = 2**17  # values
_SHORT = 8  # entries in a row
_AHEAD = 24  # entries between asking for a column's cache line and using it

_entry_space = scratch_space(RUN * _SHORT)  # a value for each entry of a run of short rows


@helper
def _dot(columns: IndexPointer, values: Pointer, first: int, last: int, slopes: Pointer) -> float:
    even = odd = 0.0
    for entry in range(first, last - 1, 2):
        even += values[entry] * slopes[columns[entry]]
        odd += values[entry + 1] * slopes[columns[entry + 1]]
    if (last - first) & 1:
        even += values[last - 1] * slopes[columns[last - 1]]
    return even + odd


@helper
def _add_row(
    columns: IndexPointer, values: Pointer, first: int, last: int, factor: float, out: Pointer
) -> None:
    for entry in range(first, last):
        out[columns[entry]] += factor * values[entry]


@helper
def _fetch(columns: Array, first: int, last: int, vector: Array) -> None:
    """Ask for what later rows will need of a vector that is too long for the cache."""
    if vector.size > _CACHED:
        index = pointer(columns, 0)
        for entry in range(first + 2 * _AHEAD, min(last + 2 * _AHEAD, columns.size)):
            prefetch(pointer(vector, 0), index[entry])


@helper
def _lengths(edges: IndexPointer, count: int) -> tuple[int, int]:
    """Those of the shortest and the longest row."""
    shortest = longest = edges[1] - edges[0]
    for i in range(count):
        shortest = min(shortest, edges[i + 1] - edges[i])
        longest = max(longest, edges[i + 1] - edges[i])
    return shortest, longest


@helper
def _add_dots(
    edges: IndexPointer, count: int, columns: Array, data: Pointer, slopes: Array, out: Pointer
) -> None:
    """Add each row's product with the slopes to ``out``.

    Short rows, as of factors, get no loop of their own, whose end the processor could not predict.
    """
    index = pointer(columns, 0)
    w = pointer(slopes, 0)
    shortest, longest = _lengths(edges, count)
    if longest > _SHORT:
        for i in range(count):
            _fetch(columns, edges[i], edges[i + 1], slopes)
            out[i] += _dot(index, data, edges[i], edges[i + 1], w)
    elif shortest == longest:
        for first in range(edges[0], edges[0] + longest):
            for i in range(count):
                out[i] += data[first + i * longest] * w[index[first + i * longest]]
    else:
        products = pointer(_entry_space(), -edges[0])
        for entry in range(edges[0], edges[count]):
            products[entry] = data[entry] * w[index[entry]]
        for i in range(count):
            sums = full(0.0)
            for j in range(0, _SHORT, LANES):
                sums += load(products, edges[i] + j, edges[i + 1] - edges[i] - j)
            out[i] += total(sums)


@helper
def _add_rows(
    edges: IndexPointer, count: int, columns: Array, data: Pointer, factors: Pointer, out: Array
) -> None:
    """Add each row times its factor to ``out``, after the intercept's entry; as `_add_dots`."""
    index = pointer(columns, 0)
    sums = pointer(out, 1)
    shortest, longest = _lengths(edges, count)
    if longest > _SHORT:
        for i in range(count):
            _fetch(columns, edges[i], edges[i + 1], out)
            _add_row(index, data, edges[i], edges[i + 1], factors[i], sums)
    elif shortest == longest:
        for first in range(edges[0], edges[0] + longest):
            for i in range(count):
                sums[index[first + i * longest]] += factors[i] * data[first + i * longest]
    else:
        repeated = pointer(_entry_space(), -edges[0])
        for i in range(count):
            for j in range(0, _SHORT, LANES):  # the next row overwrites what is too much
                store(repeated, edges[i] + j, LANES, full(factors[i]))
        for entry in range(edges[0], edges[count]):
            sums[index[entry]] += repeated[entry] * data[entry]


@kernel
def loss_gradient(
    starts: Array,
    columns: Array,
    values: Array,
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
    space = link_space()
    n = starts.size - 1
    loss = 0.0
    data = pointer(values, 0)
    for start in range(0, n, RUN):
        count = min(RUN, n - start)
        edges = pointer(starts, start)
        for i in range(count):
            space[i] = bias
        _add_dots(edges, count, columns, data, slopes, space)
        run_loss, slope = weighted_terms(link, start, count, y, weights, offset, space)
        loss += run_loss
        gradient[0] += slope
        _add_rows(edges, count, columns, data, pointer(space, SLOPE), gradient)
        if curvature.size:
            copy(pointer(space, CURVATURE), pointer(curvature, start), count)
    return loss


@kernel
def mixed_loss_gradient(
    starts: Array,
    columns: Array,
    values: Array,
    X: Array,
    dense_columns: Array,
    bias: float,
    slopes: Array,
    link: Array,
    y: Array,
    weights: Array,
    offset: Array,
    gradient: Array,
    curvature: Array,
) -> float:
    """`loss_gradient` for rows whose ``dense_columns`` are held apart, in ``X``."""
    n, d = X.shape
    space = link_space()
    loss = 0.0
    dense = np.zeros((3, d))
    run = run_length(d)
    data = pointer(values, 0)
    origin = pointer(dense, 0)
    dense_slopes = pointer(dense, d)
    sums = pointer(dense, 2 * d)
    for j in range(d):
        dense_slopes[j] = slopes[dense_columns[j]]
    for start in range(0, n, run):
        count = min(run, n - start)
        edges = pointer(starts, start)
        rows = pointer(X, start * d)
        dots(rows, count, d, origin, dense_slopes, bias, space)
        _add_dots(edges, count, columns, data, slopes, space)
        run_loss, slope = weighted_terms(link, start, count, y, weights, offset, space)
        loss += run_loss
        gradient[0] += slope
        add_rows(rows, count, d, origin, pointer(space, SLOPE), sums)
        _add_rows(edges, count, columns, data, pointer(space, SLOPE), gradient)
        if curvature.size:
            copy(pointer(space, CURVATURE), pointer(curvature, start), count)
    for j in range(d):
        gradient[1 + dense_columns[j]] += dense[2, j]
    return loss


@kernel
def take_rows(
    starts: Array, columns: Array, values: Array, rows: Array
) -> tuple[Array, Array, Array]:
    """The same three arrays, for these rows."""
    new_starts = np.zeros(len(rows) + 1, np.int64)
    for i, row in enumerate(rows):
        new_starts[i + 1] = new_starts[i] + starts[row + 1] - starts[row]
    new_columns = np.empty(new_starts[-1], np.uint32)
    new_values = np.empty(new_starts[-1])
    for i, row in enumerate(rows):
        soon = starts[rows[min(i + _AHEAD, len(rows) - 1)]]  # a sample's rows lie far apart
        prefetch(pointer(columns, 0), soon)
        prefetch(pointer(values, 0), soon)
        for k in range(new_starts[i + 1] - new_starts[i]):
            new_columns[new_starts[i] + k] = columns[starts[row] + k]
            new_values[new_starts[i] + k] = values[starts[row] + k]
    return new_starts, new_columns, new_values


@kernel
def times(
    starts: Array, columns: Array, values: Array, bias: Array, slopes: Array, out: Array
) -> None:
    """Fill ``out`` (n, k) with the design times k vectors: ``bias`` (k,), ``slopes`` (d, k)."""
    k = bias.size
    end = columns.size - 1
    index = pointer(columns, 0)
    data = pointer(values, 0)
    w = pointer(slopes, 0)
    if k == 1:
        out.fill(bias[0])
        for i in range(0, len(out), RUN):
            count = min(RUN, len(out) - i)
            _add_dots(pointer(starts, i), count, columns, data, slopes, pointer(out, i))
        return
    for i in range(starts.size - 1):
        for j in range(0, k, LANES):
            summed = load(pointer(bias, 0), j, k - j)
            for entry in range(starts[i], starts[i + 1]):
                prefetch(w, index[min(entry + _AHEAD, end)] * k + j)
                summed += data[entry] * load(w, index[entry] * k + j, k - j)
            store(pointer(out, i * k), j, k - j, summed)


@kernel
def transpose_times(
    starts: Array, columns: Array, values: Array, factors: Array, out: Array
) -> None:
    """Add the design's transpose times ``factors`` (n, k) to ``out`` (d + 1, k)."""
    k = factors.shape[1]
    end = columns.size - 1
    index = pointer(columns, 0)
    data = pointer(values, 0)
    sums = pointer(out, k)
    if k == 1:
        for i in range(0, len(factors), RUN):
            count = min(RUN, len(factors) - i)
            here = pointer(factors, i)
            summed = full(0.0)
            _add_rows(pointer(starts, i), count, columns, data, here, out)
            for j in range(0, count, LANES):
                summed += load(here, j, count - j)
            out[0, 0] += total(summed)
        return
    for i in range(starts.size - 1):
        for j in range(0, k, LANES):
            factor = load(pointer(factors, i * k), j, k - j)
            store(sums, j - k, k - j, load(sums, j - k, k - j) + factor)
            for entry in range(starts[i], starts[i + 1]):
                prefetch(sums, index[min(entry + _AHEAD, end)] * k + j)
                at = index[entry] * k + j
                store(sums, at, k - j, load(sums, at, k - j) + data[entry] * factor)


@kernel
def shift_squares(shift: Array, plain: Array, squares: Array) -> None:
    """Turn sums of x² into those of (x - shift)², by those of x. Both have the shape (d + 1, k)."""
    for j in range(len(shift)):
        for c in range(plain.shape[1]):
            squares[j + 1, c] += shift[j] * (shift[j] * plain[0, c] - 2 * plain[j + 1, c])


@kernel
def add_gram(starts: Array, columns: Array, values: Array, tau: Array, out: Array) -> None:
    """Add the lower triangle of Zᵀ diag(τ) Z to ``out``."""
    index = pointer(columns, 0)
    data = pointer(values, 0)
    stride = out.shape[1]
    for i in range(starts.size - 1):
        out[0, 0] += tau[i]
        for entry in range(starts[i], starts[i + 1]):
            line = pointer(out, (index[entry] + 1) * stride)
            factor = tau[i] * data[entry]
            line[0] += factor
            _add_row(index, data, starts[i], entry + 1, factor, pointer(line, 1))


@kernel
def add_product(
    starts: Array,
    columns: Array,
    values: Array,
    right_starts: Array,
    right_columns: Array,
    right_values: Array,
    out: Array,
) -> None:
    """Add the product of two sparse matrices to the dense ``out``."""
    index = pointer(right_columns, 0)
    data = pointer(right_values, 0)
    for i in range(starts.size - 1):
        for entry in range(starts[i], starts[i + 1]):
            first = right_starts[columns[entry]]
            last = right_starts[columns[entry] + 1]
            _add_row(index, data, first, last, values[entry], pointer(out, i * out.shape[1]))


@kernel
def quadratic_forms(
    starts: Array, columns: Array, values: Array, edge: Array, matrix: Array, out: Array
) -> None:
    """Fill ``out`` with zᵀ A z: A's first row is ``edge``; the rest ends ``matrix`` (lower)."""
    index = pointer(columns, 0)
    data = pointer(values, 0)
    stride = matrix.shape[1]
    skip = stride + 1 - edge.size
    for i in range(starts.size - 1):
        summed = 0.0
        for entry in range(starts[i], starts[i + 1]):
            j = index[entry]
            line = pointer(matrix, (j + skip) * stride + skip)
            across = edge[j + 1] + _dot(index, data, starts[i], entry, line)
            summed += data[entry] * (2 * across + data[entry] * line[j])
        out[i] = edge[0] + summed
