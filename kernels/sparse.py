"""Passes over CSR rows with sorted, unique, unsigned column indices and int64 row starts.

The design is ``[1, X]``; sums over it have the intercept's entry first. Centring is the caller's.
"""

from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.dense import add_rows, dots, run_length
from fastapprox.kernels.link import CURVATURE, RUN, SLOPE, copy, link_space, weighted_terms
from fastapprox.kernels.runtime.jit import helper, kernel
from fastapprox.kernels.simd import LANES, load, pointer, prefetch, store

_CACHED = 2**17  # values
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


@kernel
def loss_gradient(
    starts: Array,
    columns: Array,
    values: Array,
    bias: float,
    slopes: Array,
    link: int,
    y: Array,
    weights: Array,
    offset: Array,
    gradient: Array,
    curvature: Array,
) -> float:
    """Return the loss, add to ``gradient``, and fill ``curvature`` unless it is empty."""
    space, n, loss = link_space(), starts.size - 1, 0.0
    index, data, w = pointer(columns, 0), pointer(values, 0), pointer(slopes, 0)
    for start in range(0, n, RUN):
        count, edges = min(RUN, n - start), pointer(starts, start)
        for i in range(count):
            _fetch(columns, edges[i], edges[i + 1], slopes)
            space[i] = bias + _dot(index, data, edges[i], edges[i + 1], w)
        part, slope = weighted_terms(link, start, count, y, weights, offset, space)
        loss += part
        gradient[0] += slope
        for i in range(count):
            _fetch(columns, edges[i], edges[i + 1], gradient)
            _add_row(index, data, edges[i], edges[i + 1], space[SLOPE + i], pointer(gradient, 1))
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
    link: int,
    y: Array,
    weights: Array,
    offset: Array,
    gradient: Array,
    curvature: Array,
) -> float:
    """`loss_gradient` for rows whose ``dense_columns`` are held apart, in ``X``."""
    (n, d), space, loss = X.shape, link_space(), 0.0
    index, data, w = pointer(columns, 0), pointer(values, 0), pointer(slopes, 0)
    dense, run = np.zeros((3, d)), run_length(d)
    origin, dense_slopes, sums = pointer(dense, 0), pointer(dense, d), pointer(dense, 2 * d)
    for j in range(d):
        dense_slopes[j] = slopes[dense_columns[j]]
    for start in range(0, n, run):
        count, edges, rows = min(run, n - start), pointer(starts, start), pointer(X, start * d)
        dots(rows, count, d, origin, dense_slopes, bias, space)
        for i in range(count):
            _fetch(columns, edges[i], edges[i + 1], slopes)
            space[i] += _dot(index, data, edges[i], edges[i + 1], w)
        part, slope = weighted_terms(link, start, count, y, weights, offset, space)
        loss += part
        gradient[0] += slope
        add_rows(rows, count, d, origin, pointer(space, SLOPE), sums)
        for i in range(count):
            _fetch(columns, edges[i], edges[i + 1], gradient)
            _add_row(index, data, edges[i], edges[i + 1], space[SLOPE + i], pointer(gradient, 1))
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
    for i in range(starts.size - 1):
        if k == 1:
            _fetch(columns, starts[i], starts[i + 1], slopes)
            out[i, 0] = bias[0] + _dot(index, data, starts[i], starts[i + 1], w)
            continue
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
    for i in range(starts.size - 1):
        if k == 1:
            out[0, 0] += factors[i, 0]
            _fetch(columns, starts[i], starts[i + 1], out)
            _add_row(index, data, starts[i], starts[i + 1], factors[i, 0], sums)
            continue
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
