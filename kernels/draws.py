"""The loss of dense rows and its gradient at many draws, with the draws across a vector's lanes.

A run of rows goes through both products and the link while it is in cache. BLAS would spend much
of its time repacking matrices so thin.
"""

from typing import Any

import numpy as np

from fastapprox._types import Array
from fastapprox.kernels.dense import design
from fastapprox.kernels.linalg import tiles
from fastapprox.kernels.link import LOSS, NOTHING, SLOPE, call_link, link_space
from fastapprox.kernels.runtime.jit import helper, kernel
from fastapprox.kernels.simd import LANES, full, load, pointer, scratch_space, store
from fastapprox.kernels.tiles import TALL, WIDE, add_products, aligned_zeros, padded, set_products

FEWEST = 8  # fewer draws would leave lanes idle
_RUN = 128  # rows at a time
_GROUP = 96  # draws at a time: a whole number of tiles at any vector width
_y_space = scratch_space(_GROUP)


@helper
def _row_terms(
    link: int, eta: Any, count: int, y: float, weight: float, offset: float, loss: Any
) -> None:
    """Add one row's loss at each draw to ``loss``, and overwrite ``eta`` with its slopes."""
    space, ys = link_space(), _y_space()
    for j in range(0, count, LANES):
        store(ys, j, LANES, full(y))
        store(space, j, LANES, load(eta, j, LANES) + offset)
        store(eta, j, LANES, full(0.0))
    if weight > 0:  # a row of weight zero counts for nothing, even if its loss overflows
        call_link(link, count, space, ys, space)
        for j in range(0, count, LANES):
            store(loss, j, LANES, load(loss, j, LANES) + weight * load(space, LOSS + j, LANES))
            store(eta, j, LANES, weight * load(space, SLOPE + j, LANES))


@kernel
def _accumulate(
    X: Array,
    centre: Array,
    link: int,
    y: Array,
    weights: Array,
    offset: Array,
    draws: int,
    points: Array,
    packed: Array,
    eta: Array,
    loss: Array,
    sums: Array,
) -> None:
    n, d = X.shape
    stride = packed.shape[1]
    for start in range(0, n, _RUN):
        rows = min(_RUN, n - start)
        design(X[start : start + rows], centre, NOTHING, packed)
        for group in range(len(points)):
            count, first = min(_GROUP, draws - group * _GROUP), group * points[0].size
            for column in range(0, count, WIDE * LANES):
                wide = min(WIDE, (count - column + LANES - 1) // LANES)
                right = pointer(points, first + column)
                for top in range(0, rows, TALL):
                    tile = pointer(eta, top * stride + column)
                    set_products(pointer(packed, top * stride), right, tile, d + 1, stride, wide)
            for i in range(rows):
                weight = weights[start + i] if weights.size else 1.0
                shift = offset[start + i] if offset.size else 0.0
                line, totals = pointer(eta, i * stride), pointer(loss, group * _GROUP)
                _row_terms(link, line, count, y[start + i], weight, shift, totals)
            for column in range(0, count if sums.size else 0, WIDE * LANES):
                wide = min(WIDE, (count - column + LANES - 1) // LANES)
                right = pointer(eta, column)
                for top in range(0, d + 1, TALL):
                    tile = pointer(sums, first + top * stride + column)
                    add_products(pointer(packed, top), right, tile, rows, stride, wide)


def add_losses(
    X: Array,
    centre: Array,
    bias: Array,
    slopes: Array,
    terms: tuple[int, Array, Array, Array],
    loss: Array,
    gradient: Array | None,
) -> None:
    """Add to ``loss`` (k,) and ``gradient`` (d + 1, k); ``terms`` is link, y, weights, offset."""
    d, draws = slopes.shape
    stride = padded(max(d + 1, min(draws, _GROUP)))
    groups = tiles(draws, step=_GROUP)
    height = d + TALL - d % TALL
    points, sums = (
        aligned_zeros((count * height, stride)).reshape(count, height, stride)
        for count in (len(groups), 0 if gradient is None else len(groups))
    )
    for target, group in zip(points, groups, strict=True):
        width = group.stop - group.start
        target[0, :width], target[1 : d + 1, :width] = bias[group], slopes[:, group]
    packed, eta = aligned_zeros((_RUN, stride)), aligned_zeros((_RUN, stride))
    losses = np.zeros(len(groups) * _GROUP)
    _accumulate(X, centre, *terms, draws, points, packed, eta, losses, sums)
    loss += losses[:draws]
    if gradient is not None:
        for source, group in zip(sums, groups, strict=True):
            gradient[:, group] += source[: d + 1, : group.stop - group.start]
