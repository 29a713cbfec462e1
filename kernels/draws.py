"""The loss of rows and its gradient at many draws, with the draws across a vector's lanes.

A run of rows goes through both products and the link while it is in cache. BLAS would spend much
of its time repacking matrices so thin.
"""

import numpy as np
from numpy.typing import DTypeLike

from fastapprox._types import Array
from fastapprox.kernels.dense import design
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.link import (
    LOSS,
    NOTHING,
    RUN,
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
from fastapprox.kernels.simd import LANES, Pointer, full, load, pointer, store
from fastapprox.kernels.tiles import TALL, add_transposed, aligned_zeros, multiply, padded

FEWEST = 8  # fewer draws would leave lanes idle
ROWS = 64  # at a time
GROUP = 96  # draws at a time: a whole number of tiles at any vector width
Terms = tuple[Array, Array, Array, Array]  # link, y, weights, offset


def grouped(points: Array, dtype: DTypeLike = np.float64) -> Array:
    """The columns of ``points`` in groups, each padded to whole tiles and aligned."""
    size, draws = points.shape
    groups = tiles(draws, step=GROUP)
    stride = padded(max(size, min(draws, GROUP)), dtype)
    out = zeros_for((len(groups), size + -size % TALL, stride), dtype)
    for target, group in zip(out, groups, strict=True):
        target[:size, : group.stop - group.start] = points[:, group]
    return out


def zeros_for(shape: tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    """Aligned zeros for groups of columns."""
    return aligned_zeros((shape[0] * shape[1], shape[2]), dtype).reshape(shape)


def ungrouped(sums: Array, shape: tuple[int, ...]) -> Array:
    """The inverse of `grouped`."""
    return np.hstack(list(sums[:, : shape[0], :GROUP]))[:, : shape[1]]


@helper
def _terms(data: Terms, start: int, rows: int, eta: Array, count: int, loss: Pointer) -> None:
    """Add these rows' loss at each draw to ``loss``, and overwrite ``eta`` with its slopes."""
    link, y, weights, offset = data
    space = link_space()
    ys = y_space()
    width = count + -count % LANES  # rounded up to whole vectors
    for top in range(0, rows, RUN // width):  # as many rows as one call of the link takes
        height = min(RUN // width, rows - top)
        for i in range(height):
            line = pointer(eta, (top + i) * eta.shape[1])
            values = rows_from(link, y, start + top + i)
            repeat_row(link, values, rows_from(link, ys, i * width), width)
            shift = offset[start + top + i] if offset.size else 0.0
            for j in range(0, width, LANES):
                store(space, i * width + j, LANES, load(line, j, LANES) + shift)
        call_link(link, height * width, space, ys, space)
        for i in range(height):
            line = pointer(eta, (top + i) * eta.shape[1])
            here = pointer(space, i * width)
            weight = weights[start + top + i] if weights.size else 1.0
            for j in range(0, width, LANES):
                slope = full(0.0)
                if weight > 0:  # a row of weight zero counts for nothing, even if it overflows
                    slope = weight * load(here, SLOPE + j, LANES)
                    summed = load(loss, j, LANES) + weight * load(here, LOSS + j, LANES)
                    store(loss, j, LANES, summed)
                store(line, j, LANES, slope)


@kernel
def _dense(
    X: Array,
    centre: Array,
    data: Terms,
    draws: int,
    points: Array,
    packed: Array,
    eta: Array,
    loss: Array,
    sums: Array,
) -> None:
    n, d = X.shape
    for start in range(0, n, ROWS):
        rows = min(ROWS, n - start)
        design(X[start : start + rows], centre, NOTHING, packed)
        for group in range(len(points)):
            count = min(GROUP, draws - group * GROUP)
            multiply(packed, points[group], eta, rows, d + 1, count)
            _terms(data, start, rows, eta, count, pointer(loss, group * GROUP))
            if sums.size:
                add_transposed(packed, eta, sums[group], d + 1, rows, count)


def add_losses(
    X: Array,
    centre: Array,
    bias: Array,
    slopes: Array,
    terms: Terms,
    loss: Array,
    gradient: Array | None,
) -> None:
    """Add dense rows' terms to ``loss`` (k,) and to ``gradient`` (d + 1, k)."""
    points = grouped(np.vstack([bias, slopes]))
    sums = zeros_for((0 if gradient is None else len(points), *points.shape[1:]))
    packed, eta = zeros_for((2, ROWS, points.shape[2]))
    losses = np.zeros(len(points) * GROUP)
    _dense(X, centre, terms, len(bias), points, packed, eta, losses, sums)
    loss += losses[: len(bias)]
    if gradient is not None:
        gradient += ungrouped(sums, gradient.shape)


@kernel
def _sparse(
    starts: Array,
    columns: Array,
    values: Array,
    dense: Array,
    dense_columns: Array,
    data: Terms,
    bias: Array,
    slopes: Array,
    eta: Array,
    loss: Array,
    sums: Array,
) -> None:
    n = starts.size - 1
    draws = bias.size
    index = pointer(columns, 0)
    value = pointer(values, 0)
    for start in range(0, n, ROWS):
        rows = min(ROWS, n - start)
        edges = pointer(starts, start)
        for first in range(0, draws, GROUP):
            count = min(GROUP, draws - first)
            for i in range(rows):
                for j in range(0, count, 2 * LANES):  # two sums, so that neither waits
                    w = pointer(slopes, first + j)
                    b = pointer(bias, first + j)
                    one = load(b, 0, LANES)
                    two = load(b, LANES, LANES)
                    for entry in range(edges[i], edges[i + 1]):
                        one += value[entry] * load(w, index[entry] * draws, LANES)
                        two += value[entry] * load(w, index[entry] * draws + LANES, LANES)
                    for k, column in enumerate(dense_columns):
                        one += dense[start + i, k] * load(w, column * draws, LANES)
                        two += dense[start + i, k] * load(w, column * draws + LANES, LANES)
                    store(pointer(eta, i * GROUP), j, LANES, one)
                    store(pointer(eta, i * GROUP), j + LANES, LANES, two)
            _terms(data, start, rows, eta, count, pointer(loss, first))
            if not sums.size:
                continue
            for i in range(rows):
                line = pointer(eta, i * GROUP)
                _add_multiple(1.0, line, pointer(sums, first), count)
                for entry in range(edges[i], edges[i + 1]):
                    target = pointer(sums, (index[entry] + 1) * draws + first)
                    _add_multiple(value[entry], line, target, count)
                for k, column in enumerate(dense_columns):
                    target = pointer(sums, (column + 1) * draws + first)
                    _add_multiple(dense[start + i, k], line, target, count)


@helper
def _add_multiple(factor: float, source: Pointer, target: Pointer, count: int) -> None:
    for j in range(0, count, 2 * LANES):
        for at in (j, j + LANES):
            store(target, at, LANES, load(target, at, LANES) + factor * load(source, at, LANES))


def add_sparse_losses(
    arrays: tuple[Array, ...],
    bias: Array,
    slopes: Array,
    terms: Terms,
    loss: Array,
    gradient: Array | None,
) -> None:
    """As `add_losses`, for CSR rows and, after them in ``arrays``, dense columns and their places.

    A number of draws that 16 divides spares some copies.
    """
    spare = -len(bias) % (2 * LANES)  # draws that pad the last two vectors
    if spare:
        bias = np.pad(bias, (0, spare))
        slopes = np.pad(slopes, ((0, 0), (0, spare)))
    coefficients = 0 if gradient is None else len(slopes) + 1
    shape = (coefficients, len(bias))
    losses = np.zeros(len(bias))
    sums = np.zeros(shape) if spare or gradient is None else gradient
    points = (frozen(np.ascontiguousarray(part)) for part in (bias, slopes))
    _sparse(*map(frozen, arrays), terms, *points, aligned_zeros((ROWS, GROUP)), losses, sums)
    loss += losses[: len(loss)]
    if spare and gradient is not None:
        gradient += sums[:, :-spare]


@kernel
def packed_losses(
    packed: Array, data: Terms, points: Array, space: Array, loss: Array, gradient: Array
) -> None:
    """Add to ``loss`` and set ``gradient``, for packed rows and whole vectors of draws.

    ``space`` holds three aligned work arrays of at least ROWS rows, as long as those of ``packed``.
    """
    size, draws = points.shape
    n = len(data[1]) // int(data[0][WIDTH])
    right = space[0]
    eta = space[1]
    sums = space[2]
    for j in range(size):
        copy(pointer(points, j * draws), pointer(right, j * right.shape[1]), draws)
        for k in range(0, draws, LANES):
            store(pointer(sums, j * sums.shape[1]), k, LANES, full(0.0))
    for start in range(0, n, ROWS):
        rows = min(ROWS, n - start)
        multiply(packed[start:], right, eta, rows, size, draws)
        _terms(data, start, rows, eta, draws, pointer(loss, 0))
        add_transposed(packed[start:], eta, sums, size, rows, draws)
    for j in range(size):
        copy(pointer(sums, j * sums.shape[1]), pointer(gradient, j * draws), draws)
