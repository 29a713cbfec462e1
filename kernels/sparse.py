"""Passes over CSR rows with sorted, unique, unsigned column indices and int64 row starts.

The design is ``[1, X]``; sums over it have the intercept's entry first. Centring is the caller's.
"""

from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.dense import add_rows, dots, run_length
from fastapprox.kernels.link import CURVATURE, RUN, SLOPE, copy, link_space, weighted_terms
from fastapprox.kernels.runtime.jit import kernel
from fastapprox.kernels.runtime.routines import helper
from fastapprox.kernels.simd import LANES, full, load, pointer, prefetch, store, total

_CACHED = 2**17  # values
_SHORT = 8  # entries in a row
_AHEAD = 24  # entries between asking for a column's cache line and using it


@helper
def _dot(columns: Any, values: Any, first: int, last: int, slopes: Any) -> float:
    even = odd = 0.0
    for entry in range(first, last - 1, 2):
        even += values[entry] * slopes[columns[entry]]
        odd += values[entry + 1] * slopes[columns[entry + 1]]
    if (last - first) & 1:
        even += values[last - 1] * slopes[columns[last - 1]]
    return even + odd


@helper
def _add_row(columns: Any, values: Any, first: int, last: int, factor: float, out: Any) -> None:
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
def _short_length(edges: Any, count: int) -> int:
    """The rows' length if it is small and the same in all, as with factors; else 0."""
    length, differences = edges[1] - edges[0], 0
    if length > _SHORT:
        return 0
    for i in range(count):
        differences |= edges[i + 1] - edges[i] - length
    return 0 if differences else length


@helper
def _add_dots(edges: Any, count: int, columns: Array, data: Any, slopes: Array, out: Any) -> None:
    """Add each row's product with the slopes to ``out``."""
    index, w, length = pointer(columns, 0), pointer(slopes, 0), _short_length(edges, count)
    # A loop over rows for each factor spares a loop for each row, and overlaps the cache misses.
    for first in range(edges[0], edges[0] + length):
        for i in range(count):
            out[i] += data[first + i * length] * w[index[first + i * length]]
    for i in range(0 if length else count):
        _fetch(columns, edges[i], edges[i + 1], slopes)
        out[i] += _dot(index, data, edges[i], edges[i + 1], w)


@helper
def _add_rows(edges: Any, count: int, columns: Array, data: Any, factors: Any, out: Array) -> None:
    """Add each row times its factor to ``out``, after the intercept's entry."""
    index, sums, length = pointer(columns, 0), pointer(out, 1), _short_length(edges, count)
    for first in range(edges[0], edges[0] + length):
        for i in range(count):
            sums[index[first + i * length]] += factors[i] * data[first + i * length]
    for i in range(0 if length else count):
        _fetch(columns, edges[i], edges[i + 1], out)
        _add_row(index, data, edges[i], edges[i + 1], factors[i], sums)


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
    space, n, loss, data = link_space(), starts.size - 1, 0.0, pointer(values, 0)
    for start in range(0, n, RUN):
        count, edges = min(RUN, n - start), pointer(starts, start)
        for i in range(count):
            space[i] = bias
        _add_dots(edges, count, columns, data, slopes, space)
        part, slope = weighted_terms(link, start, count, y, weights, offset, space)
        loss += part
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
    (n, d), space, loss = X.shape, link_space(), 0.0
    dense, run, data = np.zeros((3, d)), run_length(d), pointer(values, 0)
    origin, dense_slopes, sums = pointer(dense, 0), pointer(dense, d), pointer(dense, 2 * d)
    for j in range(d):
        dense_slopes[j] = slopes[dense_columns[j]]
    for start in range(0, n, run):
        count, edges, rows = min(run, n - start), pointer(starts, start), pointer(X, start * d)
        dots(rows, count, d, origin, dense_slopes, bias, space)
        _add_dots(edges, count, columns, data, slopes, space)
        part, slope = weighted_terms(link, start, count, y, weights, offset, space)
        loss += part
        gradient[0] += slope
        add_rows(rows, count, d, origin, pointer(space, SLOPE), sums)
        _add_rows(edges, count, columns, data, pointer(space, SLOPE), gradient)
        if curvature.size:
            copy(pointer(space, CURVATURE), pointer(curvature, start), count)
    for j in range(d):
        gradient[1 + dense_columns[j]] += dense[2, j]
    return loss


@kernel
def times(
    starts: Array, columns: Array, values: Array, bias: Array, slopes: Array, out: Array
) -> None:
    """Fill ``out`` (n, k) with the design times k vectors: ``bias`` (k,), ``slopes`` (d, k)."""
    k, end = bias.size, columns.size - 1
    index, data, w = pointer(columns, 0), pointer(values, 0), pointer(slopes, 0)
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
    k, end = factors.shape[1], columns.size - 1
    index, data, sums = pointer(columns, 0), pointer(values, 0), pointer(out, k)
    if k == 1:
        for i in range(0, len(factors), RUN):
            count, here, summed = min(RUN, len(factors) - i), pointer(factors, i), full(0.0)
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
def add_gram(starts: Array, columns: Array, values: Array, tau: Array, out: Array) -> None:
    """Add the lower triangle of Zᵀ diag(τ) Z to ``out``."""
    index, data, stride = pointer(columns, 0), pointer(values, 0), out.shape[1]
    for i in range(starts.size - 1):
        out[0, 0] += tau[i]
        for entry in range(starts[i], starts[i + 1]):
            line, factor = pointer(out, (index[entry] + 1) * stride), tau[i] * data[entry]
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
    index, data = pointer(right_columns, 0), pointer(right_values, 0)
    for i in range(starts.size - 1):
        for entry in range(starts[i], starts[i + 1]):
            first, last = right_starts[columns[entry]], right_starts[columns[entry] + 1]
            _add_row(index, data, first, last, values[entry], pointer(out, i * out.shape[1]))


@kernel
def quadratic_forms(
    starts: Array, columns: Array, values: Array, edge: Array, matrix: Array, out: Array
) -> None:
    """Fill ``out`` with zᵀ A z: A's first row is ``edge``; the rest ends ``matrix`` (lower)."""
    index, data, stride = pointer(columns, 0), pointer(values, 0), matrix.shape[1]
    skip = stride + 1 - edge.size
    for i in range(starts.size - 1):
        summed = 0.0
        for entry in range(starts[i], starts[i + 1]):
            j = index[entry]
            line = pointer(matrix, (j + skip) * stride + skip)
            across = edge[j + 1] + _dot(index, data, starts[i], entry, line)
            summed += data[entry] * (2 * across + data[entry] * line[j])
        out[i] = edge[0] + summed
